"""Which prior a pool uses, and how a prior for each case is lined up with the cases.

The first of these that exists is used:

1. the `prior` argument;
2. the prior of the model that made the table of log-likelihoods;
3. the prior that the weights were learned under;
4. the shares of the labels that the table's model was fitted to;
5. equal probabilities.

A table holds 2 or 4 as its coordinate ``prior``, whose attribute ``source`` tells them apart.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_composite._data.arrays import as_floats
from pymc_composite._data.labels import axis_labels, is_serial, is_shuffled
from pymc_composite._data.tables import table_axes
from pymc_composite.errors import listing
from pymc_composite.pooling.class_prior import learned_hypotheses, learned_log_prior
from pymc_composite.pooling.null_and_prior import resolve_log_prior


def choose_log_prior(
    prior: Any, table: Any, weights: Any, hypotheses: Sequence[Hashable]
) -> np.ndarray:
    """Resolve the log prior for a `table` whose last axes are clue and hypothesis."""
    if prior is None:
        prior = table_prior(table)
        if prior is None or prior.attrs.get("source") == "labels":
            learned = learned_log_prior(weights, hypotheses)
            if learned is not None:
                require_one_order(table, weights, hypotheses)
                return learned
    return resolve_log_prior(match_cases(prior, table), hypotheses)


def table_prior(table: Any) -> xr.DataArray | None:
    """Read the prior that a table carries, over its hypotheses and perhaps its cases."""
    if not isinstance(table, xr.DataArray) or "prior" not in table.coords or "prior" in table.dims:
        return None
    return table["prior"] if table.dims[-1] in table["prior"].dims else None


def match_cases(prior: Any, table: Any) -> Any:
    """Line a prior up with the cases of a DataArray, by dim name and label."""
    if not isinstance(table, xr.DataArray):
        return prior
    *cases, _, hypothesis = table.dims
    if len(axes := table_axes(prior) or []) == 2 and len(cases) == 1:
        # pandas' default index says nothing about the order.
        rows = {} if axes[0] is None or is_serial(axes[0]) else {cases[0]: axes[0]}
        columns = {} if axes[1] is None else {hypothesis: axes[1]}
        prior = xr.DataArray(as_floats(prior, "The prior"), rows | columns, [*cases, hypothesis])
    if not isinstance(prior, xr.DataArray) or prior.ndim == 1:
        return prior
    if not set(prior.dims) <= {*cases, hypothesis}:
        raise ValueError(f"The prior has dims {prior.dims}. Name them {(*cases, hypothesis)}.")
    for dim in cases:
        own, wanted = prior.indexes.get(dim), table.indexes.get(dim)
        if own is None or wanted is None or own.equals(wanted):
            continue
        if len(absent := wanted[~wanted.isin(own)]):
            raise ValueError(f"The prior has no row for case {listing(absent)}. Give one for each.")
        prior = prior.sel({dim: wanted})
    sizes = {dim: table.sizes[dim] for dim in cases if dim not in prior.dims}
    return prior.expand_dims(sizes).transpose(*cases, hypothesis)


def require_one_order(table: Any, weights: Any, hypotheses: Sequence[Hashable]) -> None:
    """Refuse a table without labels if the weights' labels are positions in another order."""
    learned = learned_hypotheses(weights)
    if table is not None and is_shuffled(learned, hypotheses) and axis_labels(table)[-1] is None:
        raise ValueError(
            f"The weights were learned for the hypotheses {listing(learned or ())}, and an array "
            f"without labels could be in that order or in the order {listing(hypotheses)}. Label "
            "its last axis, as a DataArray can."
        )
