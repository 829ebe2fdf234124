"""A table of features as clues: one fitted family for each column.

Scoring the Student's t columns is most of the work in a fit, so one compiled loop does them all.
Its numbers are those of `families.StudentT`, which takes over wherever a value may be refused.
A new category is named in a warning, unless rare ones were as common in training.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import stats

from pymc_composite._data.memory import require_memory
from pymc_composite._numerics.elementary import quick_log
from pymc_composite._numerics.jit import compiled
from pymc_composite._pymc.progress import Report, silent
from pymc_composite.errors import listing, warn
from pymc_composite.learning.families import (
    DEGREES_OF_FREEDOM,
    FAMILIES,
    LOG_T_PEAK,
    Categorical,
    Family,
    StudentT,
    Training,
    read_numbers,
)
from pymc_composite.learning.text import holds_numbers
from pymc_composite.pooling.learning.cases import row_chunks

_SAFE = 1e100  # standard deviations, far short of an overflow


class StudentBlock:
    """The varying Student's t clues of `table` whose columns hold plain numbers."""

    def __init__(self, clues: Sequence[Family], table: pd.DataFrame) -> None:
        plain = [isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in table.dtypes]
        chosen = {
            i: clue
            for i, clue in enumerate(clues)
            if isinstance(clue, StudentT) and clue.varies and plain[i]
        }
        self.positions = np.array(list(chosen), dtype=np.uint32)
        self._table = table if len(chosen) == len(clues) else table.iloc[:, self.positions]
        if chosen:
            self._centre, self._spread, smoothing = np.array(
                [(clue.centre, clue.spread, clue.smoothing) for clue in chosen.values()]
            ).T.copy()
            self._smoothing = smoothing[0]
            self._totals = np.stack([clue.totals for clue in chosen.values()], axis=-1)

    def standard(self, rows: slice) -> np.ndarray | None:
        """Compute the standard scores, unless there are none or one is out of reach."""
        if not len(self.positions):
            return None
        values = np.ascontiguousarray(self._table.iloc[rows].to_numpy(dtype=float))
        with np.errstate(over="ignore"):
            standard = (values - self._centre) / self._spread
        return None if (abs(standard) > _SAFE).any() else standard

    def fill(self, out: np.ndarray, rows: slice, left_out: Training | None) -> bool:
        """Write these rows of `out`, of shape (case, class, clue), and tell if that was done."""
        if (standard := self.standard(rows)) is None:
            return False
        truth, parts, out = np.full(len(standard), -1), np.zeros(len(standard)), out[rows]
        if left_out is not None:
            here = Training(left_out.truth[rows], left_out.counts[rows], left_out.classes)
            truth, parts = here.truth, here.own
        peak = LOG_T_PEAK - np.log(self._spread)
        _score(standard, truth, parts, self._totals, self._smoothing, peak, self.positions, out)
        return True


@compiled(inline="always", error_model="numpy")
def _shape(count: float, total: float, squares: float, smoothing: float) -> tuple[float, float]:
    mean = total / count if count > 1e-9 else 0.0
    return mean, (max(squares - mean * total, 0.0) + smoothing) / (count + smoothing)


@compiled(nogil=True, error_model="numpy", fastmath={"contract"})
def _score(
    standard: np.ndarray,
    truth: np.ndarray,
    parts: np.ndarray,
    totals: np.ndarray,
    smoothing: float,
    peak: np.ndarray,
    positions: np.ndarray,
    out: np.ndarray,
) -> None:
    nu, (_, classes, clues) = DEGREES_OF_FREEDOM, totals.shape
    shape = classes, clues
    mean, precision, top = np.empty(shape), np.empty(shape), np.empty(shape)
    for k in range(classes):
        for i in range(clues):
            mean[k, i], variance = _shape(
                totals[0, k, i], totals[1, k, i], totals[2, k, i], smoothing
            )
            precision[k, i], top[k, i] = 1 / (nu * variance), peak[i] - np.log(variance) / 2
    scores = np.empty(clues)
    for case in range(len(standard)):
        part = parts[case]
        for k in range(classes):
            if k == truth[case]:
                for i in range(clues):
                    x = standard[case, i]
                    centre, variance = _shape(
                        totals[0, k, i] - part,
                        totals[1, k, i] - part * x,
                        totals[2, k, i] - part * x * x,
                        smoothing,
                    )
                    tail = (nu + 1) / 2 * quick_log(1 + (x - centre) ** 2 / (nu * variance))
                    scores[i] = peak[i] - quick_log(variance) / 2 - tail
            else:
                for i in range(clues):
                    excess = (standard[case, i] - mean[k, i]) ** 2 * precision[k, i]
                    scores[i] = top[k, i] - (nu + 1) / 2 * quick_log(1 + excess)
            for i in range(clues):
                out[case, k, positions[i]] = scores[i]


_TOO_UNLIKELY = 1e-3


def describe_unseen(clue: Categorical, column: pd.Series) -> str | None:
    """Name the values of `column` that match no category, unless training had as many rare ones."""
    codes, found = clue.factorize(column)
    is_new = clue.look_up(found) < 0
    if not is_new.any():
        return None
    present = codes[codes >= 0]
    lost = int(is_new[present].sum())
    # As in Good and Turing's estimate: new categories are about as common as those seen once.
    rare = clue.overall[-1] if clue.has_rare else (clue.overall <= 1).sum()
    expected = min((rare + 1) / (clue.overall.sum() + 1), 1)
    if rare and stats.binom.sf(lost - 1, len(present), expected) >= _TOO_UNLIKELY:
        return None
    fate = "counts as a rare category" if clue.has_rare else "drops out"
    return (
        f"Column {listing([clue.name])} {fate} in {lost} of {len(present)} rows: it holds "
        f"{listing(found[is_new], 3)}, and training had {listing(clue.levels, 5)}."
    )


MANY_CASES, MANY_SCORES = 50_000, 2 * 10**7
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "empty")
_CATEGORIES = ("categorical", "string", "bytes", "boolean")
_WITH_TEXT = ("string", "mixed", "mixed-integer")


class Columns:
    """The clues of a table, fitted to labelled cases.

    A category is kept by name if its rows hold `min_frequency` of the `cases`.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        training: Training,
        families: Any,
        smoothing: float,
        cases: np.ndarray,
        min_frequency: int,
    ) -> None:
        self.classes = training.classes
        chosen = chosen_families(list(table.columns), families)
        self.kinds = {
            name: chosen.get(name) or _default_family(name, column, cases, min_frequency)
            for name, column in table.items()
        }
        self.clues: list[Family] = [
            Categorical(name, column, training, smoothing, _common(column, cases, min_frequency))
            if self.kinds[name] == "categorical"
            else FAMILIES[self.kinds[name]](name, column, training, smoothing)
            for name, column in table.items()
        ]
        self.varies = np.array([clue.varies for clue in self.clues])
        categorical = [kind == "categorical" for kind in self.kinds.values()]
        if not self.varies.any() and (table.loc[:, categorical].nunique() > 1).any():
            raise ValueError(
                f"No column is left to learn from, since no category has {min_frequency} cases. "
                "Lower `min_frequency`: 1 keeps every category, and a saved classifier lists them."
            )

    @classmethod
    def of_clues(cls, clues: Sequence[Family], classes: int) -> Self:
        """Gather clues that are already fitted."""
        columns, names = cls.__new__(cls), {family: name for name, family in FAMILIES.items()}
        columns.classes, columns.clues = classes, list(clues)
        columns.kinds = {clue.name: names[type(clue)] for clue in clues}
        columns.varies = np.array([clue.varies for clue in clues])
        return columns

    def log_likelihood(
        self,
        table: pd.DataFrame,
        left_out: Training | None = None,
        out: np.ndarray | None = None,
        report: Report = silent,
    ) -> np.ndarray:
        """Compute log-likelihoods by (case, clue, class), with NaN where a clue drops out.

        Training cases are scored as if `left_out`, or a clue that overfits would look good.
        """
        result = empty_scores(len(table), len(self.clues), self.classes) if out is None else out
        block, by_class = StudentBlock(self.clues, table), result.transpose(0, 2, 1)
        rest = np.setdiff1d(np.arange(len(self.clues)), block.positions)
        for rows in row_chunks(len(table), len(self.clues)):
            report("Scoring cases", rows.start / len(table))
            if not block.fill(by_class, rows, left_out):
                rest = np.arange(len(self.clues))
                break
        own = np.zeros(0) if left_out is None else left_out.own
        for done, i in enumerate(rest):
            report("Scoring cases", done / len(rest))
            clue, column = self.clues[i], table.iloc[:, i].array
            for rows in row_chunks(len(table), self.classes):
                result[rows, i] = (
                    clue.log_likelihood(column[rows])
                    if left_out is None
                    else clue.held_out_log_likelihood(column[rows], left_out.truth[rows], own[rows])
                )
        return result

    def log_typicality(self, table: pd.DataFrame) -> np.ndarray:
        """Compute the log tail probabilities, by (case, clue, class)."""
        result = empty_scores(len(table), len(self.clues), self.classes)
        for i, (clue, (_, column)) in enumerate(zip(self.clues, table.items(), strict=True)):
            result[:, i] = clue.log_typicality(column)
        return result

    def own_log_typicality(self, table: pd.DataFrame, truth: np.ndarray) -> np.ndarray:
        """Compute the log tails of training cases in their own class, of shape (case, clue)."""
        pairs = zip(self.clues, table.items(), strict=True)
        return np.array([clue.own_log_typicality(column, truth) for clue, (_, column) in pairs]).T

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """Compute standard scores and codes by (case, column), with NaN for what drops out."""
        result, rest = np.full(table.shape, np.nan), self.varies.copy()
        block = StudentBlock(self.clues, table)
        if (standard := block.standard(slice(None))) is not None:
            result[:, block.positions], rest[block.positions] = standard, False
        for i in np.flatnonzero(rest):
            result[:, i] = self.clues[i].encode(table.iloc[:, i])
        return result

    def warn_of_unseen(self, table: pd.DataFrame, used: np.ndarray) -> None:
        """Name the unknown categories in the `used` columns, unless training had as many."""
        found = [
            describe_unseen(clue, table.iloc[:, i])
            for i, clue in enumerate(self.clues)
            if type(clue) is Categorical and clue.varies and used[i]
        ]
        if lines := [line for line in found if line]:
            rest = [f"So do {len(lines) - 3} more columns."] if len(lines) > 3 else []
            remedy = "Spell them as in training, fit again, or set them to None to let them go."
            warn("\n".join([*lines[:3], *rest, remedy]))


def empty_scores(cases: int, clues: int, classes: int, to_learn: bool = False) -> np.ndarray:
    """Make room for scores, with a class's clues side by side as the learner reads them."""
    what = "The scores by case, column and class"
    require_memory((cases, clues, classes), what, "Pass fewer rows.")
    # Over so many cases, the rounding of single precision averages out far below the tolerance.
    single = to_learn and cases >= MANY_CASES and cases * clues * classes >= MANY_SCORES
    return np.empty((cases, classes, clues), np.float32 if single else float).transpose(0, 2, 1)


def _common(column: pd.Series, cases: np.ndarray, min_frequency: int) -> np.ndarray:
    codes, found = pd.factorize(np.asarray(column, dtype=object))
    return found[np.bincount(codes + 1, cases, len(found) + 1)[1:] >= min_frequency]


def chosen_families(names: list[Hashable], families: Any) -> dict[Hashable, str]:
    """Check the argument `families`, and map the columns that it names to theirs."""
    if families is None or isinstance(families, Mapping):
        chosen = dict(families or {})
    elif isinstance(families, str):
        chosen = dict.fromkeys(names, families)
    elif isinstance(families, list | tuple | np.ndarray) and len(families) == len(names):
        chosen = dict(zip(names, families, strict=True))
    else:
        raise ValueError(
            f"`families` must be one name, a list of {len(names)}, or a mapping by column."
        )
    if unknown := [name for name in chosen if name not in names]:
        raise ValueError(f"`families` names {listing(unknown)}. The columns are {listing(names)}.")
    if unknown := [kind for kind in chosen.values() if kind not in FAMILIES]:
        raise ValueError(f"There is no family {unknown[0]!r}. Choose from {listing(FAMILIES)}.")
    return chosen


def _default_family(name: Hashable, column: pd.Series, cases: np.ndarray, least: int) -> str:
    # Whole numbers are not taken for counts: a gap or a change of unit would make them floats.
    content = pd.api.types.infer_dtype(column.dropna() if column.dtype == object else column)
    if content in _NUMBERS or (content in _WITH_TEXT and holds_numbers(name, column)):
        return "binary" if _has_two_values(name, column, cases, least) else "student_t"
    if content in _CATEGORIES:
        return "categorical"
    raise TypeError(
        f"Column {listing([name])} holds {content} values, but the argument must be a string or a "
        "number throughout. Convert it, with NaN for gaps, or name it 'categorical' in `families`."
    )


def _has_two_values(name: Hashable, column: pd.Series, cases: np.ndarray, least: int) -> bool:
    """Tell whether there are just two, each of which has `least` cases and so may be stored."""
    if column.dtype.kind in "fiu" and column.iloc[:100].nunique() > 2:  # spares reading it all
        return False
    values = read_numbers(name, column)
    low, high = values == np.fmin.reduce(values), values == np.fmax.reduce(values)
    return bool(((low ^ high) | np.isnan(values)).all() and min(cases @ low, cases @ high) >= least)
