"""Read new cases as users hold them: a table, a mapping, records, or one case as a Series."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.labels import aligned, axis_labels
from pymc_composite._data.stored_labels import as_text
from pymc_composite._data.tables import as_floats, as_index, as_pandas
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    is_discrete,
)
from pymc_composite.errors import listing
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.replicates.covariates import (
    NamedArray,
)
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.clue import replicate_axis
from pymc_composite.model.distributions import is_given_logp

type Cases = Mapping[Any, Any] | pd.DataFrame | pd.Series | xr.Dataset | Sequence[Mapping]


class ArrayLayout(NamedTuple):
    """How a model holds an array."""

    shape: tuple[int, ...]
    rows: int | None  # the axis of the replicates
    labels: Sequence[pd.Index | None]
    dims: Sequence[str | None]


_COLUMN = ArrayLayout((1,), 0, [None], ())


class CaseReader:
    """Picks arrays by name from what the user gave, and holds them to one order of the cases."""

    def __init__(self, given: Cases) -> None:
        self.count: int | None = None
        self.labels: pd.Index | None = None
        self.absent: dict[str, list] = {}  # the columns for want of which an array was not read
        given = as_pandas(given)
        if isinstance(given, list | tuple) and given and all(isinstance(x, Mapping) for x in given):
            given = pd.DataFrame(given)
        if isinstance(given, pd.Series) and given.name is not None:
            self.count, self.labels = 1, as_index([given.name])
        if not isinstance(given, Mapping | xr.Dataset | pd.DataFrame | pd.Series):
            raise TypeError(
                "Give the new cases as a table, as a mapping from names to values, or one case as "
                "a Series."
            )
        self.given: Any = given

    def key(self, name: Hashable) -> Hashable | None:
        """Find a name, or the text that a file or a Polars table would have for it."""
        return next((key for key in (name, as_text(name)) if key in self.given), None)

    def clue(self, clue: BoundClue, by_columns: bool) -> np.ndarray | None:
        """Read a clue's observations: its members' columns, or else all under its own name."""
        rows, what = replicate_axis(clue.present.ndim, clue.clue_axis), f"clue {clue.name!r}"
        if is_given_logp(clue.dist):
            if clue.name in self.given:
                raise ValueError(
                    f"Clue {clue.name!r} is a log density, with its observations built in. Declare "
                    "them as `pm.Data` in the model, and give the new ones under that name."
                )
            return None
        layout = ArrayLayout(current_shape(clue.value), rows, clue.labels, clue.dims or ())
        values = self._by_name(clue.name, members_of(clue) if by_columns else [], layout, what)
        if values is None:
            return None
        self.count = self.count or (1 if rows is None else None)
        return checked(values[None] if rows is None else values, clue)

    def array(self, name: str, array: NamedArray, problem: Problem) -> np.ndarray | None:
        """Read a named array, whole or by the labels of its columns."""
        model, shape = problem.outside.model, current_shape(as_tensor(array.variable))
        assert model is not None
        dims = model.named_vars_to_dims.get(name) or [None] * len(shape)
        name = name if name in self.given else name.rpartition("::")[2]  # a nested model's prefix
        if array.rows is None:
            if name not in self.given:
                return None
            whole = as_floats(self.given[name], f"The new {name!r}")
            if np.isnan(whole).any():
                raise ValueError(
                    f"{name!r} is missing, and the model has one value of it for all its cases. To "
                    "average over it, build the model with a row for each case, even for one."
                )
            if whole.ndim != len(shape):
                raise ValueError(f"The new {name!r} has shape {whole.shape}, not one like {shape}.")
            return whole
        labels = [None if (x := model.coords.get(dim)) is None else as_index(x) for dim in dims]
        columns = labels[1 - array.rows] if len(shape) == 2 else None
        layout = ArrayLayout(shape, array.rows, labels, dims)
        values = self._by_name(name, [] if columns is None else list(columns), layout, repr(name))
        if values is not None and np.isinf(values).any():
            raise ValueError(f"The new {name!r} must be finite, with NaN where it is missing.")
        return values

    def lacking(self, name: str) -> ValueError:
        """Make the error for an array that was needed, and not given."""
        absent = listing(self.absent[name if name in self.absent else name.rpartition("::")[2]])
        return ValueError(
            f"The new cases have no {absent}. Give it by that name, as NaN if it is missing."
        )

    def whole(self, values: np.ndarray) -> np.ndarray:
        """Repeat a lone NaN, which stands for a gap in every case."""
        assert self.count is not None
        return np.array(np.broadcast_to(values, (self.count, *values.shape[1:])))

    def _by_name(
        self, name: str, columns: list, layout: ArrayLayout, what: str
    ) -> np.ndarray | None:
        if columns and all(self.key(column) is not None for column in columns):
            read = [self._read(self.given[self.key(k)], _COLUMN, listing([k])) for k in columns]
            return np.stack(np.broadcast_arrays(*read), axis=1)
        if name in self.given:
            return self._read(self.given[name], layout, what)
        self.absent[name] = [column for column in columns if self.key(column) is None] or [name]
        return None

    def _read(self, given: Any, layout: ArrayLayout, what: str) -> np.ndarray:
        shape, rows, known, dims = layout
        what = f"The new data of {what}"
        if isinstance(given, xr.DataArray) and set(given.dims) == set(dims):
            given = given.transpose(*dims)
        values = as_floats(given, what)
        labels = [None] * values.ndim if isinstance(given, list | tuple) else axis_labels(given)
        others = _without(shape, rows)
        if rows is not None and not values.ndim and np.isnan(values):
            self.count = self.count or (1 if self._is_one_case() else None)
            return np.full((1, *others), np.nan)
        if rows is not None and values.shape == others:  # one case, with no axis for the cases
            values, labels = np.expand_dims(values, rows), [*labels[:rows], None, *labels[rows:]]
        if values.ndim != len(shape) or _without(values.shape, rows) != others:
            wanted = tuple("n" if axis == rows else n for axis, n in enumerate(shape))
            raise ValueError(f"{what} have shape {values.shape}. Give shape {wanted}.")
        for axis, (own, order) in enumerate(zip(labels, known, strict=True)):
            if axis != rows and own is not None:
                order = pd.RangeIndex(len(own)) if order is None else order
                values = aligned(values, own, order, what, axis)
        if rows is None:
            return values
        self.count = values.shape[rows] if self.count is None else self.count
        if values.shape[rows] != self.count or not self.count:
            raise ValueError(
                f"{what} have {values.shape[rows]} cases, and the others {self.count}. Give each "
                "the same rows, at least one, with NaN where it is missing."
            )
        self.labels = labels[rows] if self.labels is None else self.labels
        return np.moveaxis(aligned(values, labels[rows], self.labels, what, rows), rows, 0)

    def _is_one_case(self) -> bool:
        return all(np.ndim(self.given[key]) == 0 for key in self.given.keys())  # noqa: SIM118


def members_of(clue: BoundClue) -> list:
    """List the labels of the columns of a clue that is a table."""
    rows = replicate_axis(clue.present.ndim, clue.clue_axis)
    labels = clue.labels[1 - rows] if len(clue.labels) == 2 and rows is not None else None
    return [] if labels is None else list(labels)


def checked(values: np.ndarray, clue: BoundClue) -> np.ndarray:
    """Refuse observations that the clue's distribution could not score."""
    present, discrete = values[~np.isnan(values)], is_discrete(clue.dist)
    if np.isinf(present).any() or (discrete and (present != present.round()).any()):
        raise ValueError(
            f"The new data of clue {clue.name!r} must be {'whole' if discrete else 'finite'} "
            "numbers, with NaN where they are missing."
        )
    return values


def _without(shape: tuple[int, ...], rows: int | None) -> tuple[int, ...]:
    return tuple(n for axis, n in enumerate(shape) if axis != rows)
