"""A table as standardised variables, in an order that comes from the data alone.

Indicators of categories come first, and then the numeric columns, from the one that tells the
classes apart best. Copies of a column are one variable.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from pymc_composite.learning.columns import Columns
from pymc_composite.learning.families import Categorical, Count, Training

# A category needs this many cases, and to be among this many commonest, to have an indicator.
LEAST_CASES, MOST_CATEGORIES = 5, 20
NUMERIC = -1  # in place of a category's code
_ROUNDING = 1e-7


@dataclass(frozen=True, eq=False)
class ColumnVariables:
    """Where each variable comes from.

    By column: `original` is the position of the copy that stands for it, or -1 if it is constant,
    and `sign` is -1 if it runs the other way. By variable: `column` is such a position, and `level`
    the code of a category or `NUMERIC`.
    """

    original: np.ndarray
    sign: np.ndarray
    column: np.ndarray
    level: np.ndarray
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of_training(cls, columns: Columns, table: pd.DataFrame, training: Training) -> Self:
        """Find the copies, and put the rest in order."""
        clues, varying = columns.clues, np.flatnonzero(columns.varies).tolist()
        probe = np.random.default_rng(0).normal(size=len(table))

        def encoded(i: int) -> np.ndarray:
            return clues[i].encode(table.iloc[:, i])

        marks = np.array([_marks(clues[i], encoded(i), training, probe) for i in varying])
        ranks = np.array([_ranks(mark) for mark in marks.reshape(-1, 5).T])
        original, sign = np.full(len(clues), -1), np.ones(len(clues))
        found: list[tuple[int, int, float, float]] = []
        alike: dict[tuple, list[int]] = {}
        for at in np.lexsort(ranks[::-1]):
            i, rivals = varying[at], alike.setdefault(tuple(ranks[:, at]), [])
            for j in rivals:
                if direction := _direction(encoded(i), encoded(j)):
                    original[i], sign[i] = j, direction
                    break
            else:
                original[i] = i
                rivals.append(i)
                found += [(i, *variable) for variable in _variables(clues[i])]
        found.sort(key=lambda variable: variable[1] == NUMERIC)
        column, level, centre, spread = np.array(found).reshape(-1, 4).T
        return cls(original, sign, column.astype(int), level.astype(int), centre, spread)

    @property
    def indicators(self) -> int:
        """How many variables stand for categories."""
        return int((self.level != NUMERIC).sum())

    def read(self, encoded: np.ndarray) -> np.ndarray:
        """Turn what `Columns.encode` gives into an array by (case, variable), with NaN for gaps."""
        values, at = encoded.take(self.column, axis=1), np.arange(self.indicators)
        values[:, at] = self._standard(values[:, at], at)  # numbers are standard already
        copies = (self.original >= 0) & (self.original != np.arange(len(self.original)))
        for i in np.unique(self.original[copies]):
            at = np.flatnonzero(self.column == i)
            each = [
                self.sign[j] * self._standard(encoded[:, [j]], at)
                for j in np.flatnonzero(self.original == i)
            ]
            values[:, at] = np.ma.masked_invalid(each).mean(axis=0).filled(np.nan)
        return np.ascontiguousarray(values)

    def _standard(self, encoded: np.ndarray, at: Any) -> np.ndarray:
        level = self.level[at]
        values = np.where((level == NUMERIC) | np.isnan(encoded), encoded, encoded == level)
        return (values - self.centre[at]) / self.spread[at]


def _variables(clue: Any) -> list[tuple[int, float, float]]:
    """Compute the level, centre and spread of each variable of a column."""
    if not isinstance(clue, Categorical):
        return [(NUMERIC, 0.0, 1.0)]
    # Categories that tie for the last place all go without, since none has a better claim.
    bar = np.sort(np.r_[clue.overall, np.zeros(MOST_CATEGORIES)])[-MOST_CATEGORIES - 1]
    share = clue.overall / clue.overall.sum()
    levels = np.flatnonzero((clue.overall >= LEAST_CASES) & (clue.overall > bar))
    return [
        (level, share[level], np.sqrt(share[level] * (1 - share[level])))
        for level in levels.tolist()
    ]


def _marks(clue: Any, values: np.ndarray, training: Training, probe: np.ndarray) -> list[float]:
    """Compute a column's sort key: numbers that its name, place, unit and sign do not change."""
    seen = ~np.isnan(values)
    values, truth, counts = values[seen], training.truth[seen], training.counts[seen]
    counts = counts / training.counts.sum()
    sizes, totals = (np.bincount(truth, counts * x) for x in (1, values))
    between = (totals[sizes > 0] ** 2 / sizes[sizes > 0]).sum()
    # Only copies agree in a random sum of their values, so that settles any tie that is left.
    random_sum = abs(values @ probe[seen]) / np.sqrt(len(probe))
    # A count's own clue does change with its unit.
    unit = np.log(clue.centre) + np.pi * np.log(clue.spread) if isinstance(clue, Count) else 0.0
    family = sum(map(ord, type(clue).__name__))
    return [-between, np.log(counts @ (values * values) ** 2), random_sum, unit, family]


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank values, with those that differ only by rounding as equal."""
    order, ranks = np.argsort(values), np.zeros(len(values), dtype=int)
    ranks[order[1:]] = np.cumsum(np.diff(values[order]) > _ROUNDING)
    return ranks


def _direction(a: np.ndarray, b: np.ndarray) -> int:
    """Return 1 for copies, -1 for copies of opposite sign, and otherwise 0."""
    same = (s for s in (1, -1) if np.allclose(a, s * b, rtol=0, atol=1e-6, equal_nan=True))
    return next(same, 0)
