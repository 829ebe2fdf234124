"""Learned weights whose labels netCDF cannot hold, on their way to a file and back."""

from collections.abc import Hashable, Iterable
from typing import Any

import xarray as xr

from pymc_composite._data.labels import as_index, is_storable
from pymc_composite._data.literals import from_literal, to_literal


class LiteralWeights(xr.DataArray):
    """Keeps its labels in memory, and writes those that netCDF cannot hold as Python literals."""

    __slots__ = ()

    def to_netcdf(self, *args: Any, **options: Any) -> Any:
        """Save as a DataArray does."""
        return stored_weights(self).to_netcdf(*args, **options)


def stored_weights(weights: xr.DataArray) -> xr.DataArray:
    """Write such labels as literals. The attribute ``literal`` lists the parts that have them."""
    stored, parts = xr.DataArray(weights), _unstorable_parts(weights)
    for name, coord in weights.coords.items():
        if not coord.ndim and not _is_storable_scalar(coord):  # what a selection leaves behind
            stored = stored.assign_coords({name: to_literal(coord.values[()])})
    for part in parts:
        if part == "null":
            stored = stored.assign_attrs(null=to_literal(weights.attrs["null"]))
        else:
            stored = stored.assign_coords({part: list(map(to_literal, weights.indexes[part]))})
    return stored.assign_attrs(literal=" ".join(parts)) if parts else stored


def reopened_weights(stored: xr.DataArray) -> xr.DataArray:
    """Undo `stored_weights`, unless a label is an object that only its owner can supply."""
    weights = with_own_labels(stored)
    again = stored_weights(weights)
    is_whole = again.equals(stored) and again.attrs.get("null") == stored.attrs.get("null")
    same_parts = again.attrs.get("literal", "") == stored.attrs.get("literal", "")
    return savable(weights) if is_whole and same_parts else stored


def savable(weights: xr.DataArray) -> xr.DataArray:
    """Give the same weights, with a `to_netcdf` that can write their labels."""
    return LiteralWeights(weights) if _unstorable_parts(weights) else weights


def with_own_labels(weights: Any, known: Iterable[Hashable] = ()) -> Any:
    """Read the literals back. Objects of the user's own are found among the `known`."""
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


def _is_storable_scalar(coord: xr.DataArray) -> bool:
    return coord.dtype.kind in "biufU" or isinstance(coord.values[()], str)


def _unstorable_parts(weights: xr.DataArray) -> list[str]:
    parts = [
        str(dim)
        for dim, labels in weights.indexes.items()
        if not (is_storable(labels) or labels.dtype == bool)
    ]
    null = as_index([weights.attrs.get("null", 0)])
    return parts if is_storable(null) and null.dtype.kind != "M" else [*parts, "null"]
