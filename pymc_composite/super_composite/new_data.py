"""Put new replicates in place of the fitted ones, in the clues and in their parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_composite._support.arrays import as_floats
from pymc_composite._support.labels import aligned, axis_labels, row_labels
from pymc_composite._support.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    is_discrete,
    substitute,
)
from pymc_composite._support.tables import as_pandas
from pymc_composite.clues import BoundClue
from pymc_composite.clues.axes import replicate_axis
from pymc_composite.clues.given_logp import GivenLogpRV
from pymc_composite.engine import in_place_of
from pymc_composite.errors import listing
from pymc_composite.hypotheses import Problem
from pymc_composite.super_composite.classes import Replicates
from pymc_composite.super_composite.forward import present_values


@dataclass(frozen=True)
class NewData:
    """New observations of each clue that counts, and new values of any `pm.Data`."""

    problem: Problem
    fitted_count: int
    replicates: Replicates
    observed: dict[str, np.ndarray]
    data: dict[Variable, Variable]
    # Every feature that a clue observes, as a column: as it was fitted, and new.
    features: tuple[np.ndarray, np.ndarray]
    has_gaps: bool

    @classmethod
    def read(cls, given: Any, problem: Problem, counted: list[BoundClue]) -> Self:
        """Check and align what the user gave, which must cover the `counted` clues."""
        null = problem.submodel(problem.null)
        clues = null.template.clues
        shared = {v.name: v for v in problem.outside.data if isinstance(v, SharedVariable)}
        given = as_pandas(given)
        if isinstance(given, pd.Series):
            raise TypeError(
                "A Series could be one case or one clue. For one case give a table of one row, as "
                "`table.loc[[label]]` is, and for one clue `{name: series}`."
            )
        if isinstance(given, pd.DataFrame):
            given = _columns_by_clue(given, clues, shared)
        if not isinstance(given, Mapping | xr.Dataset):
            raise TypeError(
                "Give the new observations as a mapping from clue name to values, or a table."
            )
        if unknown := [key for key in given if key not in clues and key not in shared]:
            raise ValueError(
                f"{listing(unknown)} is neither a clue ({listing(clues)}) nor a `pm.Data` of the "
                "model."
            )
        aligner = _NewRows()
        values = {
            key: aligner.clue(clues[key], value) if key in clues else aligner.data(str(key), value)
            for key, value in given.items()
        }
        if aligner.count is None:
            raise ValueError(f"There are no new observations. Give them for {listing(clues)}.")
        data = {
            shared[key]: in_place_of(shared[key], pt.constant(_like(value, shared[key])))
            for key, value in values.items()
            if key not in clues
        }
        observed = {c.name: _observations(c, values, data, aligner.count) for c in counted}
        seen = [c for c in clues.values() if c.name in values | observed and not _is_given_logp(c)]
        old = [
            _columns(np.where(present_values(c), current_value(c.value), np.nan), c) for c in seen
        ]
        new = [_columns((values | observed)[c.name], c) for c in seen]
        return cls(
            problem,
            Replicates.of(counted).count,
            Replicates(aligner.count, None, aligner.labels),
            observed,
            data,
            (np.hstack(old), np.hstack(new)) if seen else (np.empty((0, 0)),) * 2,
            any(np.isnan(value).any() for value in values.values()),
        )

    def for_clue(
        self, clue: BoundClue, replacements: dict[Variable, Variable], parameters: Sequence
    ) -> pt.TensorVariable:
        """Give the clue's distribution for the new replicates, after other `replacements`."""
        axis = replicate_axis(clue.present.ndim, clue.clue_axis)
        ndim = len(current_shape(clue.value))
        shape = ((1,) * ndim + current_shape(clue.dist))[-ndim:] if ndim else ()
        (dist,) = substitute([clue.dist], replacements)
        varies = axis is not None and shape[axis] > 1
        return self._moved(dist, varies, parameters, f"The parameters of clue {clue.name!r} hold")

    def for_prior(self, log_prior: pt.TensorVariable) -> pt.TensorVariable:
        """Give the log prior for the new replicates."""
        return self._moved(
            log_prior, log_prior.ndim == 2, self.problem.outside.variables, "The prior holds"
        )

    def _moved(
        self, graph: Variable, varies: bool, parameters: Sequence, what: str
    ) -> pt.TensorVariable:
        """Replace every array that has an entry per fitted replicate."""
        replacements = dict(self.data)
        for root in graph_inputs([graph], blockers=parameters) if varies else ():
            if root in replacements or root in parameters or not getattr(root, "ndim", 0):
                continue
            if self.fitted_count not in current_shape(as_tensor(root)):
                continue
            # Anything else is an array that differs between hypotheses.
            known = isinstance(root, Constant | SharedVariable)
            found = self._follow(current_value(root)) if known else None
            if found is None:
                which = f"{root.name!r}" if isinstance(root, SharedVariable) else "an array"
                raise ValueError(
                    f"{what} {which} with an entry for each fitted replicate, and its new values "
                    "are unknown. Declare it as `pm.Data` in the model, and give them under its "
                    "name."
                )
            replacements[root] = in_place_of(root, pt.constant(_like(found, root)))
        return substitute([graph], replacements)[0]

    def _follow(self, array: np.ndarray) -> np.ndarray | None:
        """Give the new values of an array whose every column is a feature that a clue observes."""
        axis, (old, new) = array.shape.index(self.fitted_count), self.features
        rows = np.moveaxis(array, axis, 0)
        columns = []
        for column in rows.reshape(len(rows), -1).T if old.size else ():
            same = ((old == column[:, None]) | np.isnan(old)).all(axis=0) & ~np.isnan(old).all(
                axis=0
            )
            candidates = new[:, same]
            # Features that were equal by chance, and now differ, leave it open which was meant.
            if (
                not same.any()
                or (np.fmax.reduce(candidates, 1) > np.fmin.reduce(candidates, 1)).any()
            ):
                return None
            columns.append(np.fmax.reduce(candidates, axis=1))
        return (
            np.moveaxis(np.stack(columns, 1).reshape(-1, *rows.shape[1:]), 0, axis)
            if columns
            else None
        )


class _NewRows:
    """Holds all the new arrays to one number and order of replicates."""

    def __init__(self) -> None:
        self.count: int | None = None
        self.labels: pd.Index | None = None

    def clue(self, clue: BoundClue, given: Any) -> np.ndarray:
        what = f"The new data of clue {clue.name!r}"
        if isinstance(given, xr.DataArray) and set(given.dims) == set(clue.dims or ()):
            given = given.transpose(*clue.dims or ())
        values, fitted = as_floats(given, what), current_shape(clue.value)
        rows = replicate_axis(clue.present.ndim, clue.clue_axis)
        pairs = enumerate(zip(values.shape, fitted, strict=False))
        if values.ndim != len(fitted) or any(a != b for i, (a, b) in pairs if i != rows):
            wanted = tuple("n" if i == rows else size for i, size in enumerate(fitted))
            raise ValueError(f"{what} have shape {values.shape}. Give shape {wanted}.")
        present = values[~np.isnan(values)]
        discrete = is_discrete(clue.dist)
        if np.isinf(present).any() or (discrete and (present != present.round()).any()):
            kind = "whole" if discrete else "finite"
            raise ValueError(f"{what} must be {kind} numbers, with NaN where they are missing.")
        labels = [None] * values.ndim if isinstance(given, list) else axis_labels(given)
        for axis, (own, known) in enumerate(zip(labels, clue.labels, strict=True)):
            if axis != rows and own is not None:
                order = pd.RangeIndex(len(own)) if known is None else known
                values = aligned(values, own, order, what, axis)
        return values if rows is None else self._rows(values, labels[rows], rows, what)

    def data(self, name: str, given: Any) -> np.ndarray:
        values = as_floats(given, f"The new {name!r}")
        if values.ndim and (self.count is None or len(values) == self.count):
            return self._rows(values, row_labels(given), 0, f"The new {name!r}")
        return values

    def _rows(
        self, values: np.ndarray, labels: pd.Index | None, axis: int, what: str
    ) -> np.ndarray:
        self.count = values.shape[axis] if self.count is None else self.count
        if values.shape[axis] != self.count or not self.count:
            raise ValueError(
                f"{what} have {values.shape[axis]} replicates, and the others {self.count}. Give "
                "each the same rows, at least one, with NaN where it is missing."
            )
        self.labels = labels if self.labels is None else self.labels
        return aligned(values, labels, self.labels, what, axis)


def _columns_by_clue(table: pd.DataFrame, clues: Mapping[str, BoundClue], shared: Mapping) -> dict:
    """Pick each clue's column, or its members' columns, from a table that may hold others."""
    picked = {name: table[name] for name in (*clues, *shared) if name in table}
    for name, clue in clues.items():
        members = clue.labels[1] if len(clue.labels) == 2 else None
        if name not in picked and members is not None and set(members) <= set(table):
            picked[name] = table[list(members)]
    return picked


def _observations(clue: BoundClue, values: dict, data: dict, count: int) -> np.ndarray:
    if _is_given_logp(clue):
        if clue.name in values:
            raise ValueError(
                f"Clue {clue.name!r} is a log density, with its observations built in. Declare "
                "them as `pm.Data` in the model, and give the new ones under that name."
            )
        rows = replicate_axis(clue.present.ndim, clue.clue_axis)
        return np.zeros([count if i == rows else n for i, n in enumerate(clue.present.shape)])
    if clue.name in values:
        return values[clue.name]
    if set(graph_inputs([clue.value])) & set(data):
        return current_value(substitute([clue.value], data)[0]).astype(float)
    raise ValueError(
        f"There are no new observations of clue {clue.name!r}. Give NaN if all are missing."
    )


def _is_given_logp(clue: BoundClue) -> bool:
    return isinstance(clue.dist.owner.op, GivenLogpRV)


def _columns(values: np.ndarray, clue: BoundClue) -> np.ndarray:
    axis = replicate_axis(clue.present.ndim, clue.clue_axis)
    rows = values[None] if axis is None else np.moveaxis(values, axis, 0)
    return rows.reshape(len(rows), -1)


def _like(values: np.ndarray, variable: Variable) -> np.ndarray:
    """Restore an integer type, which an index needs, where that loses nothing."""
    whole = is_discrete(variable) and (values == values.round()).all()
    return values.astype(variable.dtype if variable.dtype == "bool" else int) if whole else values
