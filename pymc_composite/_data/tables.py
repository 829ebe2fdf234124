"""Convert the containers that users pass into pandas objects, lists and arrays of floats.

The rest of the library handles only NumPy, pandas and xarray. Polars, Arrow and any other table
that Narwhals reads are converted here, and every spelling of a missing value (None, NA, a null, a
masked entry) becomes NaN.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa

from pymc_composite._data.memory import require_memory
from pymc_composite.errors import listing

# These bypass Narwhals, which refuses repeated column names and is slow to reject a non-table.
_NATIVE_TYPES = (pd.Series, pd.DataFrame, np.ndarray, list, tuple, str, int, float)


def as_pandas(given: Any) -> Any:
    """Convert a table to a DataFrame and a column to a Series. Other values pass through.

    The result always has an index, even if `given` had no labels. Use `table_axes` to read the
    labels that were really there.
    """
    table = _to_narwhals(given)
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    if isinstance(table, nw.DataFrame):
        return _to_data_frame(table)
    if not isinstance(table, nw.Series) or table.dtype == nw.Struct:
        return given
    # `Series.to_pandas` would fill the nulls of an Arrow dictionary with one of its values.
    column = _to_data_frame(table.to_frame()).iloc[:, 0].rename(table.name or None)
    return list(column) if table.dtype.is_nested() else column


def table_axes(given: Any) -> list[pd.Index | None] | None:
    """Read the labels on each axis of a table or a column, with None for an unlabelled axis.

    The result is None if `given` is neither a table nor a column.
    """
    if isinstance(given, pd.Series | pd.DataFrame):
        return list(given.axes)
    table = _to_narwhals(given)
    if isinstance(table, nw.Series):
        return None if table.dtype.is_nested() else [None]
    if not isinstance(table, nw.DataFrame | nw.LazyFrame):
        return None
    rows, columns = as_pandas(table.head(0) if isinstance(table, nw.LazyFrame) else table).axes
    # Only an Arrow table made from pandas has an index. Polars numbers columns that have no names.
    unnamed = list(columns) == [f"column_{i}" for i in range(len(columns))]
    return [None if rows.equals(pd.RangeIndex(len(rows))) else rows, None if unnamed else columns]


def as_list(given: Any) -> list:
    """Convert a column, or any other iterable, to a list of Python values."""
    column = _to_narwhals(given)
    if isinstance(column, nw.Series) and not column.dtype.is_nested():
        return column.to_list()
    values = as_pandas(given)
    values = values.to_numpy() if isinstance(values, pd.DataFrame) else values
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "Mm":
        return list(values)  # `tolist` would give nanoseconds as integers
    return values.tolist() if hasattr(values, "tolist") else list(values)


def as_index(labels: Iterable[Hashable]) -> pd.Index:
    """Build a flat pandas Index, in which a tuple is one label and None stays None."""
    if isinstance(labels, pd.Index) and isinstance(labels.dtype, np.dtype) and labels.dtype != "O":
        return labels.rename(None)
    items = list(labels) if isinstance(labels, np.ndarray) else as_list(labels)
    # pandas would turn None into NaN.
    dtype = object if any(item is None for item in items) else None
    return pd.Index(items, dtype=dtype, tupleize_cols=False)


def as_floats(values: Any, what: str, *, copy: bool = True) -> np.ndarray:
    """Convert `values` to a float64 array, with NaN for None, NA, nulls and masked entries.

    `what` names the argument in error messages. Text is refused, even if it spells a number.
    """
    values = as_pandas(values)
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
        if copy or array.dtype != float:
            require_memory(array.shape, what, "Pass a part of it at a time.")
        return array.astype(float, copy=copy)
    raise TypeError(
        f"{what} must hold real numbers, but holds {listing(array.ravel()[:3])}. "
        "Convert them first; `pandas.factorize` gives codes for categories."
    )


def unmasked(values: Any) -> Any:
    """Replace the masked entries of a masked array by None. Other values pass through."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    return np.where(np.ma.getmaskarray(values), None, values.data)  # type: ignore[call-overload]


def _to_narwhals(given: Any) -> Any:
    if isinstance(given, _NATIVE_TYPES):
        return given
    # Narwhals takes only chunked Arrow data, and NumPy would silently drop a batch's column names.
    if isinstance(given, pa.RecordBatch | pa.Array):
        given = pa.chunked_array([given]) if isinstance(given, pa.Array) else pa.table(given)
    return nw.from_native(given, pass_through=True, allow_series=True)


def _to_data_frame(table: nw.DataFrame) -> pd.DataFrame:
    frame = table.to_pandas()
    # Polars converts dates to datetime64 and Arrow converts them to objects. Use the former.
    dates = [name for name, kind in table.schema.items() if kind == nw.Date and name in frame]
    return frame.astype(dict.fromkeys(dates, "datetime64[us]")) if dates else frame
