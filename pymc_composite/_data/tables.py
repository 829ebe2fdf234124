"""Polars, Arrow and whatever else Narwhals reads, as the pandas objects that the rest takes."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa

# Narwhals would refuse pandas' repeated names, and takes long to rule the others out.
_READ_AS_THEY_ARE = (pd.Series, pd.DataFrame, np.ndarray, list, tuple, str, int, float)


def as_pandas(given: Any) -> Any:
    """Give a table or a column as pandas holds it, and anything else as it is.

    The result has an index whether or not `given` had one: ask `table_axes` for the labels.
    """
    table = _wrapped(given)
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    if isinstance(table, nw.DataFrame):
        return _converted(table)
    if not isinstance(table, nw.Series) or table.dtype == nw.Struct:
        return given
    # `Series.to_pandas` would fill the nulls of an Arrow dictionary with one of its values.
    column = _converted(table.to_frame()).iloc[:, 0].rename(table.name or None)
    return list(column) if table.dtype.is_nested() else column


def table_axes(given: Any) -> list[pd.Index | None] | None:
    """Give the labels on each axis of a table or a column, or None if `given` is neither."""
    if isinstance(given, pd.Series | pd.DataFrame):
        return list(given.axes)
    table = _wrapped(given)
    if isinstance(table, nw.Series):
        return None if table.dtype.is_nested() else [None]
    if not isinstance(table, nw.DataFrame | nw.LazyFrame):
        return None
    rows, columns = as_pandas(table.head(0) if isinstance(table, nw.LazyFrame) else table).axes
    # Only an Arrow table made from pandas has an index. Polars numbers columns that have no names.
    unnamed = list(columns) == [f"column_{i}" for i in range(len(columns))]
    return [None if rows.equals(pd.RangeIndex(len(rows))) else rows, None if unnamed else columns]


def as_list(given: Any) -> list:
    """Give the entries of a column, or of anything that can be iterated, as Python values."""
    column = _wrapped(given)
    if isinstance(column, nw.Series) and not column.dtype.is_nested():
        return column.to_list()
    values = as_pandas(given)
    values = values.to_numpy() if isinstance(values, pd.DataFrame) else values
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "Mm":
        return list(values)  # `tolist` would give nanoseconds as integers
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _wrapped(given: Any) -> Any:
    if isinstance(given, _READ_AS_THEY_ARE):
        return given
    # Narwhals takes Arrow only in chunks, and NumPy would drop a batch's names in silence.
    if isinstance(given, pa.RecordBatch | pa.Array):
        given = pa.chunked_array([given]) if isinstance(given, pa.Array) else pa.table(given)
    return nw.from_native(given, pass_through=True, allow_series=True)


def _converted(table: nw.DataFrame) -> pd.DataFrame:
    frame = table.to_pandas()
    # Polars gives dates as times, and Arrow as objects.
    dates = [name for name, kind in table.schema.items() if kind == nw.Date and name in frame]
    return frame.astype(dict.fromkeys(dates, "datetime64[us]")) if dates else frame
