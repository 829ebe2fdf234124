"""A classifier's input, checked by scikit-learn, with each column's type kept."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from pymc_composite.arrays import require_unique


def read_table(estimator: Any, X: Any, *, reset: bool) -> pd.DataFrame:
    """Give `X` as a DataFrame, without copying an array of numbers."""
    if isinstance(X, pd.DataFrame) and X.size:
        require_unique(X.columns, "Column names")
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        fitted = None if reset else list(estimator.families_)
        if fitted and list(X.columns) != fitted and set(X.columns) == set(fitted):
            return X[fitted]  # scikit-learn checks the order only of names that are text
        return X
    if isinstance(X, np.ma.MaskedArray):
        X = np.where(np.ma.getmaskarray(X), None, X.data)  # type: ignore[call-overload]
    # NumPy would turn the numbers in a row of mixed types into text.
    dtype = object if isinstance(X, list | tuple) else None
    array = validate_data(estimator, X, reset=reset, dtype=dtype, ensure_all_finite=False)
    return pd.DataFrame(array, columns=getattr(estimator, "feature_names_in_", None), copy=False)


def read_target(y: Any, X: Any, size: int, sample_weight: Any) -> np.ndarray:
    """Give one label per row. As everywhere in scikit-learn, they go by position."""
    if y is None:
        raise ValueError("Fitting requires y to be passed, but the target y is None.")
    for name, given in {"y": y, "sample_weight": sample_weight}.items():
        if _is_shuffled(given, X):
            raise ValueError(
                f"`{name}` has the index of `X` in another order. Pass `{name}.loc[X.index]` to "
                f"match rows by label, or `{name}.to_numpy()` to match them by position."
            )
    if np.ma.is_masked(y) or pd.isna(np.asarray(y, dtype=object)).any():
        raise ValueError("Input y contains NaN: some cases have no label. Drop them.")
    y = column_or_1d(y, warn=True)
    check_classification_targets(y)
    if len(y) != size:
        raise ValueError(f"`X` has {size} rows and `y` has {len(y)}. Give one label per row.")
    return y


def _is_shuffled(given: Any, X: Any) -> bool:
    if not (isinstance(given, pd.Series | pd.DataFrame) and isinstance(X, pd.DataFrame)):
        return False
    return not given.index.equals(X.index) and set(given.index) == set(X.index)
