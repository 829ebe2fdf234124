"""Learned weights whose labels netCDF cannot hold, on their way to a file and back."""

from collections.abc import Hashable, Iterable
from typing import Any

import xarray as xr

from pymc_composite._support.labels import as_index, is_storable
from pymc_composite._support.literals import from_literal, to_literal


class LiteralWeights(xr.DataArray):
    """Keeps its labels in memory, and writes those that netCDF cannot hold as Python literals."""

    __slots__ = ()

    def to_netcdf(self, *args: Any, **options: Any) -> Any:
        """Save as a DataArray does. The attribute ``literal`` lists what was written as text."""
        stored, parts = xr.DataArray(self), _unstorable_parts(self)
        for name, coord in self.coords.items():
            if not coord.ndim and coord.dtype.kind not in "biufU":  # what a selection leaves behind
                stored = stored.assign_coords({name: to_literal(coord.values[()])})
        for part in parts:
            if part == "null":
                stored = stored.assign_attrs(null=to_literal(self.attrs["null"]))
            else:
                stored = stored.assign_coords({part: list(map(to_literal, self.indexes[part]))})
        return stored.assign_attrs(literal=" ".join(parts)).to_netcdf(*args, **options)


def savable(weights: xr.DataArray) -> xr.DataArray:
    """Give the same weights, with a `to_netcdf` that can write their labels."""
    return LiteralWeights(weights) if _unstorable_parts(weights) else weights


def with_own_labels(weights: Any, known: Iterable[Hashable] = ()) -> Any:
    """Undo `LiteralWeights.to_netcdf`. Objects of the user's own are found among the `known`."""
    if not isinstance(weights, xr.DataArray) or "literal" not in weights.attrs:
        return weights
    by_text = {to_literal(label): label for label in known}

    def read(text: str) -> Hashable:
        return by_text[text] if text in by_text else from_literal(text)

    weights = weights.copy()
    for part in weights.attrs.pop("literal").split():
        if part == "null":
            weights.attrs["null"] = read(weights.attrs["null"])
        elif part in weights.indexes:
            weights = weights.assign_coords({part: as_index(map(read, weights.indexes[part]))})
    return weights


def _unstorable_parts(weights: xr.DataArray) -> list[str]:
    parts = [
        str(dim)
        for dim, labels in weights.indexes.items()
        if not (is_storable(labels) or labels.dtype == bool)
    ]
    null = as_index([weights.attrs.get("null", 0)])
    return parts if is_storable(null) and null.dtype.kind != "M" else [*parts, "null"]
