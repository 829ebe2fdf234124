"""Conditional clues (equation 11): each numeric column given earlier ones, in two kinds."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from pymc_composite._data.memory import require_memory
from pymc_composite._numerics.elementary import quick_log
from pymc_composite._numerics.jit import compiled
from pymc_composite._pymc.progress import Report
from pymc_composite.errors import listing
from pymc_composite.learning.columns import Columns
from pymc_composite.learning.families import (
    DEGREES_OF_FREEDOM,
    LOG_T_PEAK,
    Training,
    log_t_tails,
)
from pymc_composite.learning.groups import Groups, choose_groups
from pymc_composite.learning.relations import Relations, Shrinkage, residuals
from pymc_composite.learning.variables import ColumnVariables
from pymc_composite.pooling.learning.cases import row_chunks

KINDS = ("shared", "by class")
_PARENTS_NAMED = 2
_FARTHEST = 1e100  # standard deviations

# Rows, and their squared standard residuals and variances by (case, class, kind, column).
type Piece = tuple[slice | np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class ConditionalClues:
    """The clues with shared relations, in the order of the variables, and then those by class.

    If they are `linear`, the shared clues are normal whatever the family, so that their log ratios
    are linear in the columns.
    """

    columns: Columns
    variables: ColumnVariables
    groups: Groups
    relations: Relations
    names: list[str]
    linear: bool = False

    @classmethod
    def of_training(
        cls,
        columns: Columns,
        variables: ColumnVariables,
        values: np.ndarray,
        training: Training,
        report: Report,
    ) -> tuple[Self, Shrinkage]:
        """Fit them to the `values` of the variables."""
        groups = choose_groups(values, variables.indicators, training, report)
        count, width = groups.members.shape
        require_memory(
            (count, training.classes + 1, width, width),
            "The relations between columns in each class",
            "Fit on fewer columns or classes, or pass `conditional=False`.",
            copies=5,
        )
        smoothing = columns.clues[0].smoothing
        shrinkage = Shrinkage.of_training(values, groups, training, smoothing)
        relations = Relations.of_training(values, groups, training, shrinkage)
        names = _name_clues(list(columns.kinds), variables, groups, relations)
        return cls(columns, variables, groups, relations, names), shrinkage

    @property
    def targets(self) -> np.ndarray:
        """The positions of the columns that have conditional clues."""
        return self.variables.column[self.variables.indicators :]

    def given(self) -> dict[Hashable, list[Hashable]]:
        """List the columns that each is conditioned on, in their order."""
        names, column = list(self.columns.kinds), self.variables.column
        return {
            names[target]: [names[i] for i in dict.fromkeys(column[parents])]
            for target, parents in zip(self.targets, self.groups.parents(), strict=True)
        }

    def read(self, table: pd.DataFrame, clip: bool = False) -> np.ndarray:
        """Compute the variables. Those that would overflow are refused, or clipped."""
        values = self.variables.read(self.columns.encode(table))
        if clip:
            return values.clip(-_FARTHEST, _FARTHEST)
        for i in self.variables.column[(abs(values) > _FARTHEST).any(axis=0)]:
            raise ValueError(
                f"Column {listing([table.columns[i]])} holds a value so far from the training "
                "values that the density of other columns given it overflows. If it stands for a "
                "gap, use NaN. Otherwise rescale the column or take its log."
            )
        return values

    def pieces(self, values: np.ndarray) -> Iterator[Piece]:
        """Yield the residuals of new cases."""
        for rows in self._chunks(len(values)):
            yield rows, *residuals(values[rows], self.groups, self.relations)

    def held_out_pieces(
        self, values: np.ndarray, training: Training, shrinkage: Shrinkage, wanted: np.ndarray
    ) -> Iterator[Piece]:
        """Yield the residuals of the `wanted` training cases, under relations fitted without them.

        The rows that are yielded are positions in `wanted`.
        """
        truth, counts, classes = training
        if not np.isnan(values).any():
            totals = np.bincount(truth, counts, classes)
            for rows in self._chunks(len(wanted)):
                at = wanted[rows]
                left_out = Training(truth[at], counts[at], classes)
                yield rows, *residuals(values[at], self.groups, self.relations, left_out, totals)
            return
        # A case also shapes what fills the others' gaps, and only a refit takes that away.
        folds = min(10 if values.size < 100_000 else 3, len(values))
        fold = np.argsort(np.argsort(truth, kind="stable")) % folds
        for k in range(folds):
            others = Training(truth, counts - (fold == k) * training.own, classes)
            refit = Relations.of_training(values, self.groups, others, shrinkage)
            held = np.flatnonzero(fold[wanted] == k)
            for rows in self._chunks(len(held)):
                yield held[rows], *residuals(values[wanted[held[rows]]], self.groups, refit)

    def log_density(self, squares: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Turn residuals into log-likelihoods of shape (case, clue, class)."""
        normal = np.r_[self._is_normal | self.linear, self._is_normal]
        rows = (x.reshape(-1, len(normal)) for x in (squares, variances))
        logs = _log_density(*rows, normal, np.tile(self._log_units, len(KINDS)))
        return logs.reshape(*squares.shape[:2], -1).transpose(0, 2, 1)

    def log_typicality(self, squares: np.ndarray) -> np.ndarray:
        """Turn residuals into log tail probabilities, shaped likewise."""
        z, normal = np.sqrt(squares), self._is_normal
        logs = log_t_tails(z)
        logs[..., normal] = np.log(2) + special.log_ndtr(-z[..., normal])
        return logs.reshape(*logs.shape[:2], -1).transpose(0, 2, 1)

    @cached_property
    def _is_normal(self) -> np.ndarray:
        return np.array(list(self.columns.kinds.values()))[self.targets] == "normal"

    @cached_property
    def _log_units(self) -> np.ndarray:
        clues: list[Any] = self.columns.clues
        return np.log([clues[i].spread if clues[i].varies else np.nan for i in self.targets])

    def _chunks(self, cases: int) -> Iterator[slice]:
        return row_chunks(cases, len(KINDS), len(self.targets), self.columns.classes)


def _name_clues(
    columns: list[Hashable], variables: ColumnVariables, groups: Groups, relations: Relations
) -> list[str]:
    """Name each clue by its column, the parents that move it most, and its kind."""
    stems = []
    for at, parents in enumerate(groups.parents()):
        slopes = relations.whitening[at // groups.targets, -1, len(parents), : len(parents) + 1]
        order = np.argsort(-abs(slopes[:-1] / slopes[-1]).round(8), kind="stable")
        given = [str(columns[i]) for i in dict.fromkeys(variables.column[parents[order]])]
        if len(given) > _PARENTS_NAMED + 1:
            given[_PARENTS_NAMED:] = [f"{len(given) - _PARENTS_NAMED} more"]
        listed = " and ".join(filter(None, [", ".join(given[:-1]), *given[-1:]]))
        target = columns[variables.column[variables.indicators + at]]
        stems.append(f"{target} given {listed}" if given else str(target))
    taken, names = set(columns), []
    for name in (f"{stem} ({kind})" for kind in KINDS for stem in stems):
        while name in taken:
            name += "'"
        taken.add(name)
        names.append(name)
    return names


@compiled(nogil=True, error_model="numpy", fastmath={"contract"})
def _log_density(
    squares: np.ndarray, variances: np.ndarray, normal: np.ndarray, log_units: np.ndarray
) -> np.ndarray:
    logs, nu = np.empty(squares.shape), DEGREES_OF_FREEDOM
    for row in range(len(logs)):
        for i in range(len(normal)):
            heavy = LOG_T_PEAK - (nu + 1) / 2 * quick_log(1 + squares[row, i] * (1 / nu))
            light = -(squares[row, i] + np.log(2 * np.pi)) / 2
            log_scale = quick_log(variances[row, i]) / 2 + log_units[i]
            logs[row, i] = (light if normal[i] else heavy) - log_scale
    return logs
