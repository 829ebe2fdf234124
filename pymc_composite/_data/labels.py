"""The one set of rules by which labelled input is lined up.

1. Two axes have the same labels if they are equal as sets, as they stand or else as text: 308 is
   "308", and a tuple is the text that netCDF stores for it. They are then matched by label.
2. Where labels are a choice among known ones, such as clues or hypotheses, any others are refused.
3. Data may also go by position: where either side has no labels, has pandas' default 0, 1, 2, ...,
   or has labels of another kind, such as dates beside names. Otherwise they are refused too.

The rows of a Polars or Arrow table have no labels.
"""

import datetime as dt
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.arrays import as_floats
from pymc_composite._data.literals import to_literal
from pymc_composite._data.tables import as_list, as_pandas, table_axes
from pymc_composite.errors import listing

type Labels = pd.Index | Sequence[Hashable]


def axis_labels(values: Any) -> list[pd.Index | None]:
    """Give the labels on each axis of `values`: None for an axis that has none."""
    if (axes := table_axes(values)) is not None:
        return axes
    if isinstance(values, xr.DataArray):
        return [values.indexes.get(dim) for dim in values.dims]
    return [None] * np.ndim(as_pandas(values))


def row_labels(values: Any) -> pd.Index | None:
    """Give the labels on the first axis, of a container that need not be an array."""
    if isinstance(values, xr.DataArray) and values.ndim:
        return axis_labels(values)[0]
    return (table_axes(values) or [None])[0]


def as_index(labels: Iterable[Hashable]) -> pd.Index:
    """Make a flat index, in which a tuple is one label."""
    if isinstance(labels, pd.Index) and isinstance(labels.dtype, np.dtype) and labels.dtype != "O":
        return labels.rename(None)
    items = list(labels) if isinstance(labels, np.ndarray) else as_list(labels)
    # pandas would turn None into NaN.
    dtype = object if any(item is None for item in items) else None
    return pd.Index(items, dtype=dtype, tupleize_cols=False)


def is_storable(labels: Iterable[Hashable]) -> bool:
    """Tell whether netCDF gives these labels back as they are."""
    index = as_index(labels)
    if index.inferred_type == "string":
        return all(isinstance(label, str) and "\0" not in label for label in index)
    return isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM"


def storable_labels(labels: Iterable[Hashable]) -> list[Any]:
    """Keep labels that netCDF can store, and write the others as text that tells them apart."""
    index = as_index(labels)
    if is_storable(index):
        return list(index)
    texts = list(map(as_text, index))
    distinct = len(set(texts)) == len(set(index)) and is_storable(texts)
    return texts if distinct else list(map(to_literal, index))


def as_text(label: Hashable) -> str:
    """Give the text that stands for a label in a fit's coords."""
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def positions_by_label(labels: Iterable[Hashable]) -> dict[Hashable, int]:
    """Give each label's position. A date answers for its midnight, as tables hold either."""
    positions = {label: i for i, label in enumerate(labels)}
    aliases: dict[Hashable, int] = {}
    for label, i in positions.items():
        if isinstance(label, dt.date | np.datetime64) and not pd.isna(time := pd.Timestamp(label)):
            midnight = time.tz is None and time == time.normalize()
            aliases |= dict.fromkeys([time, time.date()] if midnight else [time], i)
    return aliases | positions


def require_unique(labels: Iterable[Hashable], what: str) -> None:
    """Refuse repeated labels."""
    labels = list(labels)
    # An index takes a hundred times as long to make, and hundreds of sub-models come this way.
    if all(type(label) in (str, int) for label in labels) and len(set(labels)) == len(labels):
        return
    index = as_index(labels)
    if index.has_duplicates:
        repeated = listing(index[index.duplicated()].unique())
        raise ValueError(f"{what} must be distinct, but {repeated} is repeated. Rename or drop it.")


def is_serial(labels: Labels) -> bool:
    """Tell whether `labels` are pandas' default 0, 1, 2, ..., which may not be labels at all."""
    return as_index(labels).equals(pd.RangeIndex(len(labels)))


def same_labels(one: Labels | None, other: Labels | None) -> bool:
    """Tell whether two axes have the same labels, in any order (rule 1)."""
    if one is None or other is None or len(one) != len(other):
        return False
    return as_index(one).equals(as_index(other)) or _comparable(one, other) is not None


def is_shuffled(one: Labels | None, other: Labels | None) -> bool:
    """Tell whether two axes have the same labels in different orders."""
    if one is None or other is None or len(one) != len(other):
        return False
    forms = None if as_index(one).equals(as_index(other)) else _comparable(one, other)
    return forms is not None and forms[0] != forms[1]


def label_order(given: Iterable[Hashable], wanted: Labels, what: str) -> np.ndarray:
    """Find where each `wanted` label stands among the `given` ones (rules 1 and 2)."""
    given = list(given)
    require_unique(given, f"The labels of {what}")
    if (forms := _comparable(given, wanted, directed=True)) is not None:
        position = {label: i for i, label in enumerate(forms[0])}
        return np.array([position[label] for label in forms[1]], dtype=int)
    known, present = set(wanted), set(given)
    if unknown := [label for label in given if label not in known]:
        raise ValueError(
            f"{what} has the unknown label {listing(unknown)}. Use the labels {listing(wanted)}, "
            "or pass a plain array in that order."
        )
    absent = [label for label in wanted if label not in present]
    raise ValueError(f"{what} has no entry for {listing(absent)}. Give one for each label.")


def reordering(given: Labels | None, wanted: Labels | None, what: str) -> np.ndarray | None:
    """Give the order that turns data's labels into `wanted`, or None to keep theirs (rule 3)."""
    if given is None or wanted is None:
        return None
    if as_index(given).equals(as_index(wanted)):
        return None
    if (forms := _comparable(given, wanted, directed=True)) is not None:
        return None if forms[0] == forms[1] else label_order(given, wanted, what)
    kinds = {_kind(_zoned_like(*pair)) for pair in ((given, wanted), (wanted, given))}
    if is_serial(given) or is_serial(wanted) or len(kinds) > 1:
        return None
    raise ValueError(
        f"{what} is labelled {listing(given)}, where the model's coords or the other clues have "
        f"{listing(wanted)}. Reindex it to those labels, or pass `.to_numpy()` to go by position."
    )


def aligned(
    values: np.ndarray, given: Labels | None, wanted: Labels | None, what: str, axis: int = 0
) -> np.ndarray:
    """Apply `reordering` to one axis of `values`."""
    order = reordering(given, wanted, what)
    return values if order is None else np.take(values, order, axis=axis)


def in_order(
    given: Any, labels: Sequence[Labels | None], dims: Sequence[Hashable], what: str
) -> np.ndarray:
    """Give floats whose axes follow the last of these `labels` and `dims`, if they have any."""
    if isinstance(given, xr.DataArray) and given.ndim and set(given.dims) <= set(dims):
        if set(given.dims) != set(dims[-given.ndim :]):
            raise ValueError(f"{what} has dims {given.dims}. Broadcast it to {tuple(dims)}.")
        given = given.transpose(*dims[-given.ndim :])
    array = as_floats(given, what)
    own = axis_labels(array if isinstance(given, list | tuple) else given)
    for axis in range(-min(len(own), len(labels)), 0):
        array = aligned(array, own[axis], labels[axis], what, axis)
    return array


def read_positions(given: Any, count: int, labels: pd.Index | None, what: str) -> np.ndarray:
    """Read an array of positions among `count` items, or of the items' `labels`."""
    array = np.asarray(as_pandas(given))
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


def _comparable(one: Labels, other: Labels, directed: bool = False) -> tuple[list, list] | None:
    """Give both in a form in which they are the same set, if there is one.

    If `directed`, the text "1", "0" also answers to the `other`'s 0, 1: in Polars and Arrow that
    is the only way to name columns by number.
    """
    ours: list = list(_zoned_like(one, other))
    theirs: list = list(_zoned_like(other, one))
    if set(ours) == set(theirs):
        return ours, theirs
    if is_serial(one) or (is_serial(other) and not directed):
        return None
    ours, theirs = (list(map(str, storable_labels(labels))) for labels in (ours, theirs))
    return (ours, theirs) if set(ours) == set(theirs) else None


def _zoned_like(labels: Labels, other: Labels) -> Labels:
    """Read the text of times with a zone, if the `other` labels are such times, in any zone."""
    if not (len(other) and getattr(other[0], "tzinfo", None) and _kind(labels) == "string"):
        return labels
    times = pd.to_datetime(as_index(labels), utc=True, format="ISO8601", errors="coerce")
    return labels if times.hasnans else times


def _kind(labels: Labels) -> str:
    kind = as_index(labels).inferred_type
    return kind if kind in ("integer", "floating", "datetime64") else "string"
