"""The distribution of one column in each class, fitted in closed form.

A family's parameters are functions of sums over a class's cases. So a case can be scored under a
fit that leaves it out, at no extra cost: its own terms are taken off the sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from pymc_composite._data.memory import require_memory
from pymc_composite._data.tables import as_floats
from pymc_composite.errors import listing
from pymc_composite.learning.text import plain_spelling, with_numbers_read

DEGREES_OF_FREEDOM = 5.0
LOG_T_PEAK = float(stats.t.logpdf(0, DEGREES_OF_FREEDOM))
# Stands in for a smoothing of 0, so that a class that never varied keeps a finite density.
_LEAST_SMOOTHING = 1e-9


class Training(NamedTuple):
    """The class of each training case, how much it counts, and the number of classes."""

    truth: np.ndarray
    counts: np.ndarray
    classes: int

    @property
    def own(self) -> np.ndarray:
        """What leaving each case out takes off its count.

        A whole count stands for so many cases, of which one goes. Any other is one case's weight.
        """
        return np.where(self.counts % 1 == 0, np.minimum(self.counts, 1), self.counts)


class Family(ABC):
    """One column's clue. Values are encoded as floats, with NaN for those that are missing."""

    def __init__(self, name: Hashable, column: Any, training: Training, smoothing: float) -> None:
        self.name, self.smoothing = name, max(smoothing, _LEAST_SMOOTHING)
        values = self._read(column)
        seen = ~np.isnan(values)
        kept = slice(None) if seen.all() else seen
        values, truth, counts = values[kept], training.truth[kept], training.counts[kept]
        # Differences at the level of rounding, such as 0.1 + 0.2 beside 0.3, are none.
        with self._refusing_overflow(values):
            self.varies = bool(seen.any() and np.ptp(values) > 1e-15 * abs(values).max())
            if self.varies:
                self._fit(values, Training(truth, counts, training.classes))

    def log_likelihood(self, column: Any) -> np.ndarray:
        """Score each value under each class: shape (case, class), and NaN where it drops out."""
        with self._refusing_overflow(column):
            return self._scored(column, self._log_density)

    def log_typicality(self, column: Any) -> np.ndarray:
        """Compute the log probability of a value at least as extreme, by (case, class)."""
        with np.errstate(over="ignore"):  # a value that far out has probability 0
            return self._scored(column, self._log_tail)

    def encode(self, column: Any) -> np.ndarray:
        """Compute standard scores, or the codes of categories, with NaN for gaps."""
        return self._read(column)

    def own_log_typicality(self, column: Any, truth: np.ndarray) -> np.ndarray:
        """Compute the log tail probability of each training value in its own class."""
        if not self.varies:
            return np.full(len(truth), np.nan)
        values = self._read(column)[:, None]
        with np.errstate(over="ignore"):
            logs = self._log_tail(values, self._sums(values, truth[:, None]))
        return logs[np.arange(len(truth)), truth if logs.shape[1] > 1 else 0]

    def held_out_log_likelihood(
        self, column: Any, truth: np.ndarray, part: np.ndarray
    ) -> np.ndarray:
        """Score training values as if each, to the extent of its `part`, were new to its class."""
        scores = self.log_likelihood(column)
        if self.varies:
            values, rows = self._read(column), np.arange(len(truth))
            own = self._sums(values[:, None], truth[:, None])[:, :, 0]
            rest = own - part * self._terms(values)
            with self._refusing_overflow(values):
                scores[rows, truth] = self._log_density(values, rest)
            scores[self._seen_once(values, part)] = np.nan
        return scores

    @contextmanager
    def _refusing_overflow(self, column: Any) -> Iterator[None]:
        """Name the value, which would otherwise pass for impossible or for missing."""
        try:
            with np.errstate(over="raise"):
                yield
        except FloatingPointError as error:
            values = self._read(column)
            raise ValueError(
                f"Column {listing([self.name])} holds {values[np.nanargmax(abs(values))]:.3g}, "
                "which is too large, or too far from the training values, for its density to be "
                "computed: it overflows. If it stands for a gap, use NaN. Otherwise rescale the "
                "column or take its log."
            ) from error

    def _scored(self, column: Any, score: Callable[..., np.ndarray]) -> np.ndarray:
        if not self.varies:  # not even read, for a column of gaps gave no type to go by
            return np.full((len(column), 1), np.nan)
        values = self._read(column)[:, None]
        return score(values, self._sums(values))

    def _read(self, column: Any) -> np.ndarray:
        return read_numbers(self.name, column)

    def _fit(self, values: np.ndarray, training: Training) -> None:
        truth, counts, classes = training
        self.totals = np.array(
            [np.bincount(truth, counts * t, classes) for t in self._terms(values)]
        )

    def _sums(self, values: np.ndarray, classes: np.ndarray | None = None) -> np.ndarray:
        """Select the sums that bear on these values, of shape (sum, case, class) once broadcast."""
        return self.totals[:, None] if classes is None else self.totals[:, classes]

    def _seen_once(self, values: np.ndarray, part: np.ndarray) -> np.ndarray:
        return np.zeros(len(values), dtype=bool)

    @abstractmethod
    def _terms(self, values: np.ndarray) -> np.ndarray:
        """Compute what each case adds to its class's sums, of shape (sum, case)."""

    @abstractmethod
    def _log_density(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _log_tail(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray: ...


class _ByMoments(Family):
    """Sums are of standardised values, so that no unit or offset costs any digits."""

    def _fit(self, values: np.ndarray, training: Training) -> None:
        self.centre = np.average(values, weights=training.counts)
        reach = abs(values - self.centre).max()
        squares = ((values - self.centre) / reach) ** 2
        self.spread = reach * np.sqrt(np.average(squares, weights=training.counts))
        super()._fit(values, training)

    def encode(self, column: Any) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self._standard(self._read(column))

    def _standard(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.spread

    def _terms(self, values: np.ndarray) -> np.ndarray:
        standard = self._standard(values)
        return np.array([np.ones_like(standard), standard, standard * standard])

    def _moments(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the class's mean, and its variance shrunk toward the overall one, which is 1."""
        count, total, squares = sums
        mean = total / np.where(count > 1e-9, count, np.inf)
        scatter = np.maximum(squares - mean * total, 0)
        return mean, (scatter + self.smoothing) / (count + self.smoothing)


class Normal(_ByMoments):
    """A mean and a variance per class."""

    def _z(self, values: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, variance = self._moments(sums)
        sd = np.sqrt(variance)
        return (self._standard(values) - mean) / sd, np.log(sd) + np.log(self.spread)

    def _log_density(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray:
        z, log_sd = self._z(values, sums)
        return -0.5 * z**2 - (log_sd + 0.5 * np.log(2 * np.pi))

    def _log_tail(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return np.log(2) + special.log_ndtr(-abs(self._z(values, sums)[0]))


class StudentT(Normal):
    """The normal's location and scale with heavy tails, so that one odd value cannot decide."""

    def _log_density(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray:
        z, log_scale = self._z(values, sums)
        nu = DEGREES_OF_FREEDOM
        return LOG_T_PEAK - log_scale - (nu + 1) / 2 * np.log1p(z**2 / nu)

    def _log_tail(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return log_t_tails(self._z(values, sums)[0])


class Count(_ByMoments):
    """Negative binomial, which becomes Poisson where the variance is no more than the mean."""

    def _read(self, column: Any) -> np.ndarray:
        values = super()._read(column)
        if (bad := (values < 0) | (values % 1 > 0)).any():
            raise ValueError(
                f"Column {listing([self.name])} is a count, but holds {listing(values[bad], 3)}. "
                "Give whole numbers of 0 or more, or choose another family."
            )
        return values

    def _fit(self, values: np.ndarray, training: Training) -> None:
        super()._fit(values, training)
        self._shape(self.totals)  # any overflow is met while fitting

    def _shape(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The mean is shrunk too, or a class of zeros would rule every other count out.
        mean = self.centre + self.spread * sums[1] / (sums[0] + self.smoothing)
        mean = np.maximum(mean, 1e-12 * self.centre)
        excess = np.maximum(self.spread**2 * self._moments(sums)[1] / mean - 1, 1e-6)
        return mean / excess, 1 / (1 + excess)

    def _log_density(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray:
        size, p = self._shape(sums)
        ways = -special.betaln(size, values + 1) - np.log(size + values)
        return ways + size * np.log(p) + values * np.log1p(-p)

    def _log_tail(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray:
        law = stats.nbinom(*self._shape(sums))
        with np.errstate(divide="ignore"):
            return np.log(np.minimum(2 * np.minimum(law.cdf(values), law.sf(values - 1)), 1))


class Categorical(Family):
    """Frequencies per class, shrunk toward the overall ones.

    Only the values that are `common` are kept, as `levels`. If training had others, they share one
    last, nameless category, as does any new value. If it had none, a new value drops out.
    """

    def __init__(
        self, name: Hashable, column: Any, training: Training, smoothing: float, common: Iterable
    ) -> None:
        self.levels = {level: i for i, level in enumerate(common)}
        super().__init__(name, column, training, smoothing)

    @property
    def has_rare(self) -> bool:
        """Whether there is a category for the rare values."""
        return len(self.table) > len(self.levels)

    def factorize(self, column: Any) -> tuple[np.ndarray, np.ndarray]:
        """Split a column into codes and distinct values, of a type that can match a category."""
        codes, found = pd.factorize(np.asarray(column, dtype=object))
        is_other_type = len(found) and _are_text(found).isdisjoint(_are_text(self.levels))
        if is_other_type and (self.look_up(found) < 0).all():
            raise TypeError(
                f"Column {listing([self.name])} holds {listing(found, 3)}, but in training held "
                f"{listing(self.levels, 3)}, so no category would match. Convert it to that type."
            )
        return codes, found

    def look_up(self, found: np.ndarray) -> np.ndarray:
        """Find each value among the `levels`, however it is spelled, or give -1."""
        codes = np.array([self.levels.get(value, -1) for value in found], dtype=int)
        if (unknown := np.flatnonzero(codes < 0)).size:
            loose = {plain_spelling(level): code for level, code in self.levels.items()}
            # Where training had both "AA" and "Aa", the spelling matters.
            if len(loose) == len(self.levels):
                codes[unknown] = [loose.get(plain_spelling(found[at]), -1) for at in unknown]
        return codes

    def _read(self, column: Any) -> np.ndarray:
        if hasattr(self, "table"):
            codes, found = self.factorize(column)
            other = len(self.levels) if self.has_rare else np.nan
        else:  # the training values, before the fit
            codes, found = pd.factorize(np.asarray(column, dtype=object))
            other = len(self.levels)
        known = self.look_up(found)
        # The last entry serves the code -1, of a missing value.
        return np.r_[np.where(known < 0, other, known), np.nan][codes]

    def _fit(self, values: np.ndarray, training: Training) -> None:
        shape = int(values.max()) + 1, training.classes
        what = f"The counts of column {listing([self.name])} by category and class"
        require_memory(shape, what, "Drop the column, or merge its rare categories.")
        self.table = np.zeros(shape)
        np.add.at(self.table, (values.astype(int), training.truth), training.counts)
        self.sizes, self.overall = self.table.sum(axis=0), self.table.sum(axis=1)

    def _terms(self, values: np.ndarray) -> np.ndarray:
        return np.tile(~np.isnan(values), (2, 1)).astype(float)  # a gap adds nothing

    def _sums(self, values: np.ndarray, classes: np.ndarray | None = None) -> np.ndarray:
        classes = np.arange(len(self.sizes)) if classes is None else classes
        return np.array(
            np.broadcast_arrays(self.sizes[classes], self.table[_rows(values), classes])
        )

    def _seen_once(self, values: np.ndarray, part: np.ndarray) -> np.ndarray:
        return self.overall[_rows(values)] <= part

    def _log_density(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray:
        # As many pseudo-cases as categories: Laplace's rule, where they are equally common.
        pseudo = self.smoothing * len(self.table)
        share = self.overall[_rows(values)] / self.overall.sum()
        return np.log((sums[1] + pseudo * share) / (sums[0] + pseudo)) + 0 * values

    def _log_tail(self, values: np.ndarray, sums: np.ndarray) -> np.ndarray:
        levels = np.arange(len(self.table), dtype=float)[:, None]
        p = np.exp(self._log_density(levels, self._sums(levels)))
        cumulative = np.sort(p, axis=0).cumsum(axis=0)
        no_likelier = np.take_along_axis(
            cumulative, stats.rankdata(p, "max", axis=0).astype(int) - 1, 0
        )
        return np.log(np.minimum(no_likelier[_rows(values[:, 0])], 1)) + 0 * values


class Binary(Categorical):
    """A column of two numbers, such as a test coded 0 and 1, fitted as a boolean is.

    A new value counts as the nearer of the two.
    """

    def __init__(self, name: Hashable, column: Any, training: Training, smoothing: float) -> None:
        values = read_numbers(name, column)
        if len(levels := pd.unique(values[~np.isnan(values)])) > 2:
            raise ValueError(
                f"Column {listing([name])} is binary, but holds {listing(levels, 3)}. Give two "
                "values, or choose another family."
            )
        super().__init__(name, column, training, smoothing, levels.tolist())

    def _read(self, column: Any) -> np.ndarray:
        values = read_numbers(self.name, column)
        first, second = [*self.levels, 0.0, 0.0][:2]
        is_second = (values > first / 2 + second / 2) == (second > first)
        return np.where(np.isnan(values), np.nan, is_second & (len(self.levels) == 2))


def read_numbers(name: Hashable, column: Any) -> np.ndarray:
    """Convert a column to floats, with NaN for gaps, and refuse what is no finite number."""
    if isinstance(getattr(column, "array", column), pd.arrays.NumpyExtensionArray):
        column = np.asarray(column)  # spares a search for what kind of table it is
    values = as_floats(with_numbers_read(name, column), f"Column {listing([name])}")
    if np.isinf(values).any():
        raise ValueError(f"Column {listing([name])} holds infinity. NaN marks a gap.")
    return values


def log_t_tails(z: np.ndarray) -> np.ndarray:
    """Compute the log probability that Student's t is at least as far from 0."""
    # Five degrees of freedom have a closed form, which is quick but loses digits far out.
    angle = np.arctan2(np.sqrt(DEGREES_OF_FREEDOM), abs(z))
    sine = np.sin(angle)
    tails = (angle - sine * np.cos(angle) * (1 + 2 / 3 * sine**2)) * (2 / np.pi)
    far = abs(z) > 6
    tails[far] = 2 * special.stdtr(DEGREES_OF_FREEDOM, -abs(z[far]))
    with np.errstate(divide="ignore"):
        return np.log(tails)


def _are_text(levels: Iterable) -> set[bool]:
    return {isinstance(level, str) for level in levels}


def _rows(codes: np.ndarray) -> np.ndarray:
    return np.nan_to_num(codes).astype(int)


FAMILIES: dict[str, type[Family]] = {
    "normal": Normal,
    "student_t": StudentT,
    "categorical": Categorical,
    "binary": Binary,
    "count": Count,
}
