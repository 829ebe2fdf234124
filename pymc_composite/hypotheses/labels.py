"""The labels of the hypotheses, and their values of θ."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.labels import require_unique
from pymc_composite._data.tables import as_list, as_pandas, table_axes
from pymc_composite._pymc.progress import interruptible
from pymc_composite.errors import listing


def read_hypotheses(hypotheses: Any) -> dict[Hashable, Any]:
    """Give θ by label, from a mapping or from values that label themselves."""
    if isinstance(hypotheses, Mapping | pd.Series):
        pairs = [(_label(label), theta) for label, theta in hypotheses.items()]
    elif (
        isinstance(hypotheses, str | Set)
        or len(table_axes(hypotheses) or ()) == 2
        or not isinstance(hypotheses, Iterable)
    ):
        raise TypeError(
            f"`hypotheses` is a {type(hypotheses).__name__}. Give a mapping from label to θ, or a "
            "sequence of values of θ. For a DataFrame's rows, use `dict(frame.iterrows())`."
        )
    else:
        values = hypotheses.to_numpy() if isinstance(hypotheses, xr.DataArray) else hypotheses
        # A column with no index has nothing but its values to be labelled by.
        values = values if isinstance(values, np.ndarray) else as_list(values)
        pairs = [(_label(theta), theta) for theta in values]
    require_unique((label for label, _ in pairs), "Hypothesis labels")
    if len(pairs) < 2:
        raise ValueError(
            f"Odds need at least two hypotheses, the null and a rival, but there are {len(pairs)}."
        )
    return dict(pairs)


def label_cases(cases: Any) -> dict[Hashable, Any]:
    """Give each case by its label, from a table's rows, a mapping or a sequence."""
    cases = as_pandas(cases)
    if isinstance(cases, str | Set) or not isinstance(cases, Iterable):
        raise TypeError("`cases` must be a DataFrame with a row for each, a mapping or a sequence.")
    if isinstance(cases, pd.DataFrame):
        pairs = list(cases.iterrows())
    else:
        pairs = list(cases.items() if isinstance(cases, Mapping | pd.Series) else enumerate(cases))
    require_unique((label for label, _ in pairs), "The labels of the cases")
    if not pairs:
        raise ValueError("`cases` is empty. Give at least one.")
    return {_label(label): case for label, case in pairs}


def _label(theta: Any) -> Hashable:
    if isinstance(theta, np.ndarray | np.number | np.str_ | np.bool_):
        theta = theta.tolist()
    if isinstance(theta, list | tuple):
        return tuple(map(_label, theta))
    return theta if isinstance(theta, Hashable) else repr(theta)


@contextmanager
def under(label: Hashable) -> Iterator[None]:
    """Add the hypothesis to any error, but let Ctrl-C through."""
    try:
        with interruptible():
            yield
    except Exception as error:
        error.add_note(f"This was under hypothesis {listing([label])}.")
        raise
