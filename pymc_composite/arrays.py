"""Turn the containers that users hold into plain numbers and labels."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite.errors import listing


def as_floats(values: Any, what: str, *, copy: bool = True) -> np.ndarray:
    """Give `values` as a float64 array, with NaN for None, pandas' NA and masked entries."""
    if isinstance(values, np.ma.MaskedArray):
        result = np.full(values.shape, np.nan)
        present = ~np.ma.getmaskarray(values)
        result[present] = as_floats(values.data[present], what)
        return result
    try:
        if isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values)):
            return np.stack([as_floats(row, what) for row in values])
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{what} must be a rectangular array. Pad short rows with NaN.") from error
    if array.dtype.kind == "O":
        # float() would parse text, and "007" is a label rather than a number.
        if not any(isinstance(item, str | bytes) for item in array.flat):
            try:
                return np.where(pd.isna(array), np.nan, array).astype(float)
            except (TypeError, ValueError):
                pass
    elif array.dtype.kind in "biuf":
        return array.astype(float, copy=copy)
    raise TypeError(
        f"{what} must hold real numbers, but holds {listing(array.ravel()[:3])}. "
        "Convert them first; `pandas.factorize` gives codes for categories."
    )


def unmasked(values: Any) -> Any:
    """Put None for the masked entries of a masked array, whatever it holds. Leave all else."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    return np.where(np.ma.getmaskarray(values), None, values.data)  # type: ignore[call-overload]


def axis_labels(values: Any) -> list[pd.Index | None]:
    """Give the labels on each axis of `values`: None for an axis that has none."""
    if isinstance(values, pd.Series | pd.DataFrame):
        return list(values.axes)
    if isinstance(values, xr.DataArray):
        return [values.indexes.get(dim) for dim in values.dims]
    return [None] * np.ndim(values)


def as_index(labels: Iterable[Hashable]) -> pd.Index:
    """Make a flat index, in which a tuple is one label."""
    return pd.Index(list(labels), tupleize_cols=False)


def storable_labels(labels: Iterable[Hashable]) -> list[Any]:
    """Keep labels that netCDF can store, and write the others (tuples, mixed types) as text."""
    index = as_index(labels)
    if index.inferred_type in ("string", "integer", "floating") or index.dtype.kind == "M":
        return list(index)
    return [", ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in index]


def require_unique(labels: Iterable[Hashable], what: str) -> None:
    """Refuse repeated labels."""
    index = as_index(labels)
    if index.has_duplicates:
        repeated = listing(index[index.duplicated()].unique())
        raise ValueError(f"{what} must be distinct, but {repeated} is repeated. Rename or drop it.")


def label_order(given: Iterable[Hashable], wanted: Sequence[Hashable], what: str) -> np.ndarray:
    """Find where each `wanted` label stands among the `given` ones, which must be the same set."""
    given = list(given)
    require_unique(given, f"The labels of {what}")
    position = {label: i for i, label in enumerate(given)}
    known = set(wanted)
    if unknown := [label for label in given if label not in known]:
        raise ValueError(
            f"{what} has the unknown label {listing(unknown)}. Use the labels {listing(wanted)}, "
            "or pass a plain array in that order."
        )
    if absent := [label for label in wanted if label not in position]:
        raise ValueError(f"{what} has no entry for {listing(absent)}. Give one for each label.")
    return np.array([position[label] for label in wanted], dtype=int)


def is_serial(labels: pd.Index) -> bool:
    """Tell whether `labels` are pandas' default 0, 1, 2, ..., which may not be labels at all."""
    return labels.equals(pd.RangeIndex(len(labels)))


def read_positions(given: Any, count: int, labels: pd.Index | None, what: str) -> np.ndarray:
    """Read an array of positions among `count` items, or of the items' `labels`."""
    array = np.asarray(given)
    if array.dtype.kind in "fO" and pd.api.types.infer_dtype(array.ravel()) != "string":
        numbers = as_floats(array, what)
        array = numbers.astype(int) if (numbers == np.round(numbers)).all() else numbers
    named = labels is not None and labels.is_unique and not is_serial(labels)
    by_label = labels.get_indexer(array.ravel()) if named and labels is not None else np.array([-1])
    in_range = array.dtype.kind in "iu" and ((array >= 0) & (array < count)).all()
    if (by_label >= 0).all():
        if in_range and (by_label != array.ravel()).any():
            raise ValueError(
                f"{what} could be positions or labels, which are both whole numbers here. Pass the "
                "data as a plain array to mean positions, or make the labels text."
            )
        return by_label.reshape(array.shape)
    if array.size and not in_range:
        choices = f", or the labels {listing(labels)}" if named and labels is not None else ""
        raise ValueError(f"{what} must be positions from 0 to {count - 1}{choices}.")
    return array.astype(int)
