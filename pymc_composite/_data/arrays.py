"""Turn the containers that users hold into plain numbers."""

from typing import Any

import numpy as np
import pandas as pd

from pymc_composite._data.memory import require_memory
from pymc_composite._data.tables import as_pandas
from pymc_composite.errors import listing


def as_floats(values: Any, what: str, *, copy: bool = True) -> np.ndarray:
    """Give `values` as a float64 array, with NaN for None, NA, nulls and masked entries."""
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
    """Put None for the masked entries of a masked array, whatever it holds. Leave all else."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    return np.where(np.ma.getmaskarray(values), None, values.data)  # type: ignore[call-overload]
