"""Encode any xarray Dataset so that it comes back from a netCDF file unchanged.

netCDF refuses or alters some names, values and attributes: names with a slash, tuples, None,
booleans and dicts among them. Whatever it can hold is written as it is, so that xarray and ArviZ
read the file like any other. The rest is replaced by a storable form. The variable or group then
gets one more attribute, `ORIGINAL`, a Python literal with the names, dtype and attributes that
`decode` must restore.
"""

import re
from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.stored_labels import from_literal, survives, to_literal, to_literals
from pymc_composite._data.tables import as_index
from pymc_composite.errors import listing

ORIGINAL = "pymc_composite_original"
# Attribute names that netCDF reserves, or that make xarray change the values when reading.
_RESERVED = re.compile(
    r"_.*|CLASS|NAME|DIMENSION_LIST|REFERENCE_LIST|add_offset|bounds|calendar|coordinates|dtype"
    rf"|missing_value|scale_factor|{ORIGINAL}"
)
_TIME_UNITS = re.compile(r".*since.*|(day|hour|minute|(milli|micro|nano)?second)s")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def encode(dataset: xr.Dataset) -> xr.Dataset:
    """Rewrite whatever netCDF would refuse or change. Arrays of numbers are not copied."""
    stacked = {
        dim: list(index.names)
        for dim, index in dataset.indexes.items()
        if isinstance(index, pd.MultiIndex) and dim in dataset.dims
    }
    dataset = dataset.reset_index(list(stacked)) if stacked else dataset
    names = _storable_names(dataset)
    variables = {
        names[name]: _encode_variable(variable, names, f"the variable {name!r}")
        for name, variable in dataset.variables.items()
    }
    renamed = {new: old for old, new in names.items() if new != old}
    attrs = _encode_attrs(dataset.attrs, "a group", names=renamed, stacked=stacked)
    coords = {names[name]: variables.pop(names[name]) for name in dataset.coords}
    return xr.Dataset(variables, coords, attrs)


def decode(stored: xr.Dataset) -> xr.Dataset:
    """Undo `encode`. A Dataset that was never encoded is unchanged."""
    attrs, original = _decode_attrs(stored.attrs)
    names = original.get("names", {})
    variables = {name: _decode_variable(x, names) for name, x in stored.variables.items()}
    coords = {names.get(name, name): variables.pop(name) for name in stored.coords}
    dataset = xr.Dataset({names.get(name, name): x for name, x in variables.items()}, coords, attrs)
    for dim, levels in original.get("stacked", {}).items():
        dataset = dataset.set_index({dim: levels})
    return dataset


def _storable_names(dataset: xr.Dataset) -> dict[Hashable, str]:
    """Choose a distinct name that netCDF accepts for each variable and dim."""
    own = dict.fromkeys([*dataset.dims, *dataset.variables])
    names: dict[Hashable, str] = {}
    for name in own:
        # Coords other than dims are listed in one attribute, with spaces between them.
        is_listed = name in dataset.coords and name not in dataset.dims
        new = re.sub(r"[/\s]" if is_listed else "/", "_", _NOT_TEXT.sub("_", str(name)))
        while new in ("", ".") or (new != name and (new in own or new in names.values())):
            new += "_"
        names[name] = new
    return names


def _encode_variable(variable: xr.Variable, names: Mapping, owner: str) -> xr.Variable:
    # pandas' own types, such as times with a zone, have no NumPy equivalent.
    values = np.asarray(variable.data, None if isinstance(variable.dtype, np.dtype) else object)
    original: dict[str, Any] = {"dtype": values.dtype.str}
    if values.dtype.kind in "mM":
        values = values if _are_readable_times(values) else values.astype("int64")
    elif values.dtype == object and not values.size:
        values = values.astype(str)
    elif _is_native(values):
        original = {}
    else:
        texts = to_literals(values.flat)
        distinct = dict(zip(texts, values.flat, strict=True)).values()
        if lost := [item for item in distinct if not survives(item)]:
            raise _unstorable(f"The value {listing(lost, 1)} in {owner}")
        values, original["literal"] = np.array(texts, object).reshape(values.shape), True
    dims = [names[dim] for dim in variable.dims]
    return xr.Variable(dims, values, _encode_attrs(variable.attrs, owner, **original))


def _decode_variable(stored: xr.Variable, names: Mapping) -> tuple:
    (attrs, original), values = _decode_attrs(stored.attrs), stored.values
    if original.get("literal"):
        items = np.fromiter(map(cache(from_literal), map(str, values.flat)), object, values.size)
        values = items.reshape(values.shape)
    values = values.astype(original.get("dtype", values.dtype), copy=False)
    if isinstance(stored, xr.IndexVariable) and original.get("literal") and values.dtype == object:
        values = _as_labels(values)
    return tuple(names.get(dim, dim) for dim in stored.dims), values, attrs


def _as_labels(values: np.ndarray) -> Any:
    """Restore an index of periods, intervals or times with a zone. Keep any other as objects."""
    index = as_index(values)
    is_special = isinstance(index.dtype, pd.PeriodDtype | pd.IntervalDtype | pd.DatetimeTZDtype)
    return index if is_special else pd.Index(values, dtype=object, tupleize_cols=False)


def _is_native(values: np.ndarray) -> bool:
    if values.dtype.kind in "OUT":
        return all(map(_is_text, values.flat))
    return values.dtype.kind in "biuf"


def _are_readable_times(times: np.ndarray) -> bool:
    """Check whether xarray can write these times and read them back as nanoseconds.

    A 64-bit count of nanoseconds reaches about 9e9 seconds to either side of zero.
    """
    seconds = times[~np.isnat(times)].astype(f"{times.dtype.kind}8[s]").astype("int64")
    return bool(seconds.size and abs(seconds).max() < 9e9)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not _NOT_TEXT.search(value)


def _encode_attrs(attrs: Mapping, owner: str, **original: Any) -> dict:
    """Keep the attributes that netCDF holds. Pack the others, and `original`, in `ORIGINAL`."""
    plain = {key: value for key, value in attrs.items() if _is_plain(key, value)}
    original["attrs"] = {key: value for key, value in attrs.items() if key not in plain}
    for key, value in original["attrs"].items():
        if not survives((key, value)):
            raise _unstorable(f"The attribute {key!r} of {owner}, a {type(value).__name__},")
    original = {key: value for key, value in original.items() if value}
    if not survives(original):
        raise _unstorable(f"A name among {listing(original['names'].values())}")
    return plain | ({ORIGINAL: to_literal(original)} if original else {})


def _decode_attrs(stored: Mapping) -> tuple[dict, dict]:
    attrs = dict(stored)
    original = from_literal(attrs.pop(ORIGINAL, "{}"))
    return attrs | original.get("attrs", {}), original


def _is_plain(key: Any, value: Any) -> bool:
    """Check whether an attribute comes back from netCDF unchanged."""
    if not (_is_text(key) and key and "/" not in key) or _RESERVED.fullmatch(key):
        return False
    if isinstance(value, str):
        return _is_text(value) and not (key == "units" and _TIME_UNITS.fullmatch(value))
    # A sequence of one would come back as its item.
    if isinstance(value, list):
        return len(value) > 1 and all(map(_is_text, value))
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and len(value) > 1 and value.dtype.kind in "iuf"
    return isinstance(value, int | float | np.number) and np.asarray(value).dtype.kind in "iuf"


def _unstorable(what: str) -> ValueError:
    return ValueError(
        f"{what} would not come back from the file as it is. Delete it, or make it text, numbers, "
        "times, or tuples, lists and dicts of these."
    )
