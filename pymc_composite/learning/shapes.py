"""Shape clues: a smoothed histogram of each column on the rank scale, and of a few pairs.

A bell curve cannot follow a point mass, skew or a threshold, and the ratio of two of them turns
back in the tails. A shape clue is a table of log likelihood ratios over bins of about equal counts,
so it takes any shape that the data show, and is flat past them. Its values are log-likelihoods up
to a term that all classes share, which cancels in every pool. `boosting` fits the tables.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from pymc_composite._pymc.progress import Report
from pymc_composite.learning.bins import (
    LEAST_CASES,
    MISSING,
    category_bins,
    deal,
    orientation,
    rank_edges,
)
from pymc_composite.learning.boosting import Design, Folds, fit_tables
from pymc_composite.learning.columns import Columns
from pymc_composite.learning.families import Categorical, Count, Training, read_numbers
from pymc_composite.learning.variables import ColumnVariables
from pymc_composite.pooling.learning.cases import row_chunks

FOLDS = 5
# From so many cells by (case, column, class) there are two folds. Together they read a sample of
# about so many values by (case, column), or of so many cases if that is more.
MANY_CELLS, SAMPLED_VALUES, SAMPLED_CASES = 2 * 10**6, 10**6, 5000
# Limits lie outside the training values on a grid of this many sds, and so are no case's value.
LIMIT_GRID, LIMIT_MARGIN = 0.125, 0.01


@dataclass(frozen=True, eq=False)
class Binning:
    """How each column is read, by column.

    `original` is the copy that stands for it, and `sign` turns its standard scores to that copy's
    orientation. `edges` are those of the original's bins, or for categories the bin of each.
    """

    columns: Columns
    original: np.ndarray
    sign: np.ndarray
    edges: list[np.ndarray]

    def is_ordered(self, column: int) -> bool:
        """Tell numbers from categories."""
        return not isinstance(self.columns.clues[column], Categorical)

    def size(self, column: int) -> int:
        """Count a column's bins. The -1 that pads a term has one."""
        if column < 0:
            return 1
        edges = self.edges[column]
        return len(edges) + 1 if self.is_ordered(column) else int(edges.max(initial=0)) + 1

    def values(self, encoded: np.ndarray, column: int) -> np.ndarray:
        """Read a column from the `encoded` table. Its copies fill its gaps."""
        values = self.sign[column] * encoded[:, column]
        for copy in np.flatnonzero(self.original == column):
            if copy != column:
                values = np.where(np.isnan(values), self.sign[copy] * encoded[:, copy], values)
        return values

    def codes(self, values: np.ndarray, column: int) -> np.ndarray:
        """Find the bin of each value."""
        found, seen = np.full(len(values), MISSING, dtype=np.uint8), ~np.isnan(values)
        edges, values = self.edges[column], values[seen]
        found[seen] = (
            np.searchsorted(edges, values) if self.is_ordered(column) else edges[values.astype(int)]
        )
        return found


class Folded(NamedTuple):
    """The tables of each fold, and for each training row a fold that left it out and its key.

    Only equal rows share a key, which puts the rows in an order that the data alone decide.
    """

    tables: list[np.ndarray]
    fold: np.ndarray
    key: np.ndarray


@dataclass(frozen=True, eq=False)
class ShapeClues:
    """A table by (cell, class) for each row of `terms`, which holds two columns, or one and -1.

    `limits`, by (column, end), lie just outside the training values.
    """

    binning: Binning
    terms: np.ndarray
    tables: list[np.ndarray]
    limits: np.ndarray
    names: list[str]

    @classmethod
    def of_training(
        cls,
        columns: Columns,
        variables: ColumnVariables,
        encoded: np.ndarray,
        training: Training,
        factors: np.ndarray,
        least_cases: int,
        with_pairs: bool,
        report: Report,
    ) -> tuple[Self, Folded]:
        """Fit them, with the `factors` on each class's cases and `least_cases` in every bin."""
        report("Fitting shapes", 0)
        encoded = np.asfortranarray(encoded)
        binning, key = _bin(columns, variables, encoded, training, least_cases)
        at = [i for i in np.unique(variables.original[columns.varies]) if binning.size(i) > 1]
        fold, sample, folds = _choose_folds(key, training, factors, len(at))
        terms = np.zeros((0, 2), dtype=int)
        tables: list[np.ndarray] = []
        if at:
            design = Design(
                np.array([binning.codes(encoded[sample, i] * binning.sign[i], i) for i in at]),
                np.array([binning.size(i) for i in at]),
                np.array([binning.is_ordered(i) for i in at]),
                training.truth[sample],
            )
            terms, tables = fit_tables(design, folds, training.classes, with_pairs, report)
            terms = np.r_[at, -1][terms]
            # The columns' own come in the table's order, and then the pairs, strongest first.
            order = np.argsort(np.where(terms[:, 1] < 0, terms[:, 0], np.inf), kind="stable")
            terms, tables = terms[order], [tables[i] for i in order]
        means = [by_fold.mean(axis=0) for by_fold in tables]
        names = _name_clues(list(columns.kinds), terms)
        clues = cls(binning, terms, means, _limits(columns, encoded), names)
        return clues, Folded(tables, fold, key)

    def within_limits(self, table: pd.DataFrame, margin: float = 0.0) -> pd.DataFrame:
        """Clip the numbers to the limits, widened by `margin` times the distance between them."""
        limited = np.isfinite(self.limits).any(axis=1)
        is_plain = [isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in table.dtypes]
        values = np.zeros(table.shape)
        values[:, limited & is_plain] = table.loc[:, limited & is_plain].to_numpy(dtype=float)
        # Reading one column at a time is slow, but converts text and refuses infinity.
        for i in np.flatnonzero(limited & ~(is_plain & ~np.isinf(values).any(axis=0))):
            values[:, i] = read_numbers(self.binning.columns.clues[i].name, table.iloc[:, i])
        low, high = self.limits[limited].T
        extra = margin * (high - low)
        numbers = pd.DataFrame(values[:, limited].clip(low - extra, high + extra), table.index)
        order = np.argsort(np.r_[np.flatnonzero(limited), np.flatnonzero(~limited)])
        clipped = pd.concat([numbers, table.loc[:, ~limited]], axis=1, ignore_index=True)
        return clipped.iloc[:, order].set_axis(table.columns, axis=1)

    def log_likelihood(
        self, encoded: np.ndarray, out: np.ndarray, folded: Folded | None = None
    ) -> None:
        """Write the scores to `out`, by (case, clue, class), with NaN for gaps.

        Training cases are scored under the tables of the fold that left each out.
        """
        if not len(self.terms):
            return
        tables, fold = ([x[None] for x in self.tables], 0) if folded is None else folded[:2]
        codes = {
            i: self.binning.codes(self.binning.values(encoded, i), i)
            for i in np.unique(self.terms[self.terms >= 0])
        }
        starts = np.r_[0, np.cumsum([values.shape[1] for values in tables])]
        gap = np.full((len(tables[0]), 1, out.shape[2]), np.nan)
        flat = np.concatenate([*tables, gap], axis=1).astype(out.dtype)
        cells = np.empty((len(self.terms), len(out)), dtype=np.int32)
        for t, (a, b) in enumerate(self.terms):
            first, second = codes[a].astype(int), codes[b] if b >= 0 else 0
            cell = starts[t] + first * self.binning.size(b) + second
            cell[(first == MISSING) | (second == MISSING)] = starts[-1]
            cells[t] = fold * flat.shape[1] + cell
        for rows in row_chunks(*out.shape):
            out[rows] = flat.reshape(-1, out.shape[2]).take(cells[:, rows].T, axis=0)

    def reads(self) -> Iterator[np.ndarray]:
        """Yield the columns that each clue reads."""
        return (term[term >= 0] for term in self.terms)


def _bin(
    columns: Columns,
    variables: ColumnVariables,
    encoded: np.ndarray,
    training: Training,
    least_cases: int,
) -> tuple[Binning, np.ndarray]:
    """Bin the distinct columns, and find each row's key."""
    truth, counts, _ = training
    # Weights that are not counts must not let one heavy case fill a bin.
    cases = counts if (counts % 1 == 0).all() else np.ones(len(counts))
    sign, edges = variables.sign.copy(), [np.zeros(0)] * len(columns.clues)
    binning = Binning(columns, variables.original, sign, edges)
    key = np.zeros(len(truth))
    clues: list[Any] = columns.clues
    for i in np.unique(variables.original[columns.varies]).tolist():
        values = encoded[:, i]
        if binning.is_ordered(i):
            sign[variables.original == i] *= orientation(values, counts)
            values = mark = sign[i] * values
            edges[i] = rank_edges(values, cases, max(least_cases, LEAST_CASES))
        else:
            edges[i], level = category_bins(clues[i].overall), np.nan_to_num(values).astype(int)
            own = clues[i].table[level, truth]
            mark = np.log1p(clues[i].overall[level]) + np.log1p(own) / np.pi + 0 * values
        key += np.where(np.isnan(mark), 0.0, mark * (1 + mark / np.e))
    return binning, key


def _choose_folds(
    key: np.ndarray, training: Training, factors: np.ndarray, columns: int
) -> tuple[np.ndarray, np.ndarray, Folds]:
    """Find a fold that left each row out, the rows that the folds read, and their counts there."""
    truth, counts, classes = training
    values = len(truth) * columns
    used = FOLDS if values * classes < MANY_CELLS else 2
    parts = used * max(1, min(round(values / SAMPLED_VALUES), len(truth) // SAMPLED_CASES))
    part, shares = deal(key, truth, counts, parts, used)
    sample = np.flatnonzero(shares.any(axis=0))
    sample = sample[np.argsort(part[sample], kind="stable")]  # each fold then skips one stretch
    held_out = np.ascontiguousarray(shares[:, sample] * factors[truth[sample]])
    return part % used, sample, Folds(held_out.sum(axis=0) - held_out, held_out)


def _limits(columns: Columns, encoded: np.ndarray) -> np.ndarray:
    limits = np.tile([-np.inf, np.inf], (len(columns.clues), 1))
    clues: list[Any] = columns.clues
    for i, clue in enumerate(clues):
        if clue.varies and not isinstance(clue, Categorical):
            reach = np.array([-np.nanmin(encoded[:, i]), np.nanmax(encoded[:, i])])
            reach = np.ceil((reach + LIMIT_MARGIN) / LIMIT_GRID) * LIMIT_GRID
            low, high = clue.centre + clue.spread * reach * [-1, 1]
            limits[i] = (np.floor(low), np.ceil(high)) if isinstance(clue, Count) else (low, high)
    return limits


def _name_clues(columns: list[Hashable], terms: np.ndarray) -> list[str]:
    taken, names = set(columns), []
    for term in terms:
        name = " with ".join(str(columns[i]) for i in term if i >= 0) + " (shape)"
        while name in taken:
            name += "'"
        taken.add(name)
        names.append(name)
    return names
