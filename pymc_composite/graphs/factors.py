"""Factors as they were given: arrays of them over arrays of variables."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import axis_labels, label_order
from pymc_composite._data.tables import as_floats
from pymc_composite.errors import listing
from pymc_composite.graphs.variables import Variables, are_states


@dataclass(frozen=True)
class Factors:
    """Factors of one shape."""

    name: str | None
    scopes: np.ndarray  # (factor, position)
    sizes: tuple[int, ...]
    tables: Any  # a flat array or tensor
    shared: bool  # whether one table serves all the factors

    @classmethod
    def of(cls, scope: list[Variables], log_table: Any, name: str | None) -> Self:
        """Check the table against the variables."""
        what = f"The table over {listing(group.name for group in scope)}"
        if not scope:
            raise ValueError("A factor needs at least one variable.")
        try:
            ids = np.broadcast_arrays(*(group.ids for group in scope))
        except ValueError as error:
            shapes = [group.shape for group in scope]
            raise ValueError(
                f"{what} joins arrays of shapes {shapes}. Slice them alike."
            ) from error
        if any((a == b).any() for a, b in itertools.combinations(ids, 2)):
            raise ValueError(
                f"{what} has one variable twice. Give its diagonal as a smaller table."
            )
        sizes = tuple(len(group.states) for group in scope)
        scopes, whole = np.stack(ids, axis=-1).reshape(-1, len(ids)), ids[0].shape + sizes
        symbolic = isinstance(log_table, Variable)
        log_table = _in_scope_order(log_table, scope, what)
        table: Any = pt.as_tensor(log_table) if symbolic else as_floats(log_table, what)
        shape = table.type.shape if symbolic else table.shape
        wanted = sizes if len(shape) == len(sizes) else whole
        if len(shape) != len(wanted) or any(
            a not in (None, b) for a, b in zip(shape, wanted, strict=True)
        ):
            choices = " or ".join(map(str, dict.fromkeys([sizes, whole])))
            raise ValueError(f"{what} has shape {shape}. Give shape {choices}.")
        if symbolic:
            table = pt.specify_shape(table, wanted)
        elif not (table < np.inf).all():
            raise ValueError(f"{what} holds NaN or +inf. Give logs, with -inf for a hard zero.")
        elif not isinstance(log_table, list | tuple):
            table = _in_state_order(table, axis_labels(log_table), scope, what)
        return cls(name, scopes, sizes, table.ravel(), wanted == sizes)

    @property
    def is_symbolic(self) -> bool:
        """Whether the tables are a tensor."""
        return isinstance(self.tables, Variable)


def _in_scope_order(table: Any, scope: list[Variables], what: str) -> Any:
    """Transpose a table whose axes are named after its variables."""
    if not isinstance(table, pd.DataFrame | xr.DataArray) or table.ndim < len(scope):
        return table
    names = table.dims if isinstance(table, xr.DataArray) else [axis.name for axis in table.axes]
    own, wanted = list(names[-len(scope) :]), [group.name for group in scope]
    if all(a == b or a not in wanted for a, b in zip(own, wanted, strict=True)):
        return table
    if len(set(own)) < len(wanted) or set(own) != set(wanted):
        raise ValueError(f"{what} has the axes {listing(own)}. Put them in the variables' order.")
    return table.transpose(..., *wanted) if isinstance(table, xr.DataArray) else table.T


def _in_state_order(table: np.ndarray, labels: list, scope: list[Variables], what: str) -> Any:
    for axis, group in enumerate(scope, table.ndim - len(scope)):
        if are_states(labels[axis], group):
            table = np.take(table, label_order(labels[axis], group.states, what), axis=axis)
    return table
