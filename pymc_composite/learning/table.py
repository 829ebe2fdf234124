"""A classifier's input, checked by scikit-learn, with each column's type kept."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from pymc_composite._data.labels import require_unique, row_labels
from pymc_composite._data.tables import as_pandas, unmasked
from pymc_composite.errors import listing


def read_table(estimator: Any, X: Any, *, reset: bool) -> pd.DataFrame:
    """Read `X` as a DataFrame, without copying an array of numbers."""
    X = _as_pandas(X)
    if isinstance(X, pd.DataFrame) and X.size:
        require_unique(X.columns, "Column names")
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        return X if reset else _in_fitted_order(X, list(estimator.families_))
    X = unmasked(X)
    # NumPy would turn the numbers in a row of mixed types into text.
    dtype = object if isinstance(X, list | tuple) else None
    array = validate_data(estimator, X, reset=reset, dtype=dtype, ensure_all_finite=False)
    return pd.DataFrame(array, columns=getattr(estimator, "feature_names_in_", None), copy=False)


def read_target(y: Any, X: Any, size: int, sample_weight: Any) -> np.ndarray:
    """Read one label per row. As everywhere in scikit-learn, they go by position."""
    if y is None:
        raise ValueError("Fitting requires y to be passed, but the target y is None.")
    for name, given in {"y": y, "sample_weight": sample_weight}.items():
        if _is_shuffled(given, X):
            raise ValueError(
                f"`{name}` has the index of `X` in another order. Pass `{name}.loc[X.index]` to "
                f"match rows by label, or `{name}.to_numpy()` to match them by position."
            )
    y = as_pandas(y)
    if np.ma.is_masked(y) or pd.isna(np.asarray(y, dtype=object)).any():
        raise ValueError("Input y contains NaN: some cases have no label. Drop them.")
    # scikit-learn would turn nullable integers and booleans into floats.
    y = column_or_1d(y.to_numpy() if isinstance(y, pd.Series) else y, warn=True)
    with np.errstate(invalid="ignore"):  # it casts an infinite label before it refuses it
        check_classification_targets(y)
    if len(y) != size:
        raise ValueError(f"`X` has {size} rows and `y` has {len(y)}. Give one label per row.")
    return y


def _as_pandas(given: Any) -> Any:
    is_table = isinstance(given, xr.DataArray) and given.ndim in (1, 2)
    return given.to_pandas() if is_table else as_pandas(given)


def _in_fitted_order(X: pd.DataFrame, fitted: list) -> pd.DataFrame:
    """Check the names that are not text, which scikit-learn ignores."""
    names, serial = list(X.columns), list(range(len(fitted)))
    if set(names) == set(fitted):
        return X if names == fitted else X[fitted]
    if serial not in (names, fitted):
        raise ValueError(
            f"`X` has the columns {listing(names)}, but those in training were {listing(fitted)}. "
            "Rename them, or pass `X.to_numpy()` to go by position."
        )
    return X


def _is_shuffled(given: Any, X: Any) -> bool:
    own, rows = (
        row_labels(_as_pandas(x) if isinstance(x, xr.DataArray) else x) for x in (given, X)
    )
    return own is not None and rows is not None and not own.equals(rows) and set(own) == set(rows)
