"""A table of features as clues: one fitted family per column."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_composite._support.memory import require_memory
from pymc_composite.errors import listing, warn
from pymc_composite.learning.cases import row_chunks
from pymc_composite.learning.families import FAMILIES, Categorical, Family, Training
from pymc_composite.learning.unseen import describe_unseen

_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "empty")
_CATEGORIES = ("categorical", "string", "bytes", "boolean")


class Columns:
    """The clues of a table, fitted to labelled cases."""

    def __init__(
        self, table: pd.DataFrame, training: Training, families: Any, smoothing: float
    ) -> None:
        self.classes = training.classes
        self.kinds = _choose_families(table, families)
        self.clues = [
            FAMILIES[self.kinds[name]](name, column, training, smoothing)
            for name, column in table.items()
        ]
        self.varies = np.array([clue.varies for clue in self.clues])

    def log_likelihood(self, table: pd.DataFrame) -> np.ndarray:
        """Give an array of shape (case, clue, class), with NaN where a clue drops out."""
        return self._stack(table, lambda clue, column, _: clue.log_likelihood(column))

    def log_typicality(self, table: pd.DataFrame) -> np.ndarray:
        """Give the log tail probabilities, shaped likewise."""
        return self._stack(table, lambda clue, column, _: clue.log_typicality(column))

    def held_out_log_likelihood(self, table: pd.DataFrame, training: Training) -> np.ndarray:
        """Score the training cases as if each were new, or a clue that overfits would look good."""

        def score(clue: Family, column: np.ndarray, rows: slice) -> np.ndarray:
            return clue.held_out_log_likelihood(column, training.truth[rows], training.counts[rows])

        return self._stack(table, score)

    def warn_of_unseen(self, table: pd.DataFrame) -> None:
        """Warn where categories that training never saw look like a slip, not like rare ones."""
        found = [
            describe_unseen(clue, column)
            for clue, (_, column) in zip(self.clues, table.items(), strict=True)
            if isinstance(clue, Categorical) and clue.varies
        ]
        if lines := [line for line in found if line]:
            rest = [f"So do {len(lines) - 3} more columns."] if len(lines) > 3 else []
            remedy = "Spell them as in training, fit again, or set them to None to let them go."
            warn("\n".join([*lines[:3], *rest, remedy]))

    def _stack(
        self, table: pd.DataFrame, score: Callable[[Family, np.ndarray, slice], np.ndarray]
    ) -> np.ndarray:
        shape = len(table), len(self.clues), self.classes
        require_memory(shape, "The scores by case, column and class", "Pass fewer rows.")
        result = np.empty(shape)
        columns = [column.array for _, column in table.items()]
        for rows in row_chunks(*result.shape):
            for i, (clue, column) in enumerate(zip(self.clues, columns, strict=True)):
                result[rows, i] = score(clue, column[rows], rows)
        return result


def _choose_families(table: pd.DataFrame, families: Any) -> dict[Hashable, str]:
    names = list(table.columns)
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
    return {name: chosen.get(name) or _default_family(name, table[name]) for name in names}


def _default_family(name: Hashable, column: pd.Series) -> str:
    # Whole numbers are not taken for counts: a gap or a change of unit would make them floats.
    content = pd.api.types.infer_dtype(column.dropna() if column.dtype == object else column)
    if content in _NUMBERS:
        return "student_t"
    if content in _CATEGORIES:
        return "categorical"
    raise TypeError(
        f"Column {listing([name])} holds {content} values, but the argument must be a string or a "
        "number throughout. Convert it, with NaN for gaps, or name it 'categorical' in `families`."
    )
