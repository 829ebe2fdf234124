"""Choose the prior over the hypotheses, and align it with the hypotheses and the cases.

A pool uses the first of these that exists:

1. the `prior` argument;
2. the prior of the model that made the table of log-likelihoods;
3. the prior that the weights were learned under;
4. the shares of the labels that the table's model was fitted to;
5. equal probabilities.

A table holds 2 or 4 as its coordinate ``prior``, whose attribute ``source`` tells them apart.
Learned weights hold 3 because they were fitted so that prior × Π likelihood^weight predicts the
labels, and their pool is calibrated only with a prior that suits the cases.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pymc_composite._data.labels import axis_labels, is_serial, is_shuffled, label_order
from pymc_composite._data.tables import as_floats, table_axes
from pymc_composite.errors import listing
from pymc_composite.pooling.learned_weights import is_learned, learned_hypotheses, learned_positions

# Probabilities of the hypotheses, in their order or by label.
type Prior = ArrayLike | Mapping[Any, float] | None


def choose_log_prior(
    prior: Any, table: Any, weights: Any, hypotheses: Sequence[Hashable]
) -> np.ndarray:
    """Compute the log prior that applies to a `table` of shape (..., clue, hypothesis)."""
    if prior is None:
        prior = table_prior(table)
        if prior is None or prior.attrs.get("source") == "labels":
            learned = learned_log_prior(weights, hypotheses)
            if learned is not None:
                require_one_order(table, weights, hypotheses)
                return learned
    return resolve_log_prior(match_cases(prior, table), hypotheses)


def resolve_log_prior(prior: Any, hypotheses: Sequence[Hashable]) -> np.ndarray:
    """Normalise prior probabilities and take logs, with the last axis in hypothesis order."""
    m = len(hypotheses)
    if prior is None:
        return np.full(m, -np.log(m))
    labels: Any
    if isinstance(prior, Mapping):
        labels, values = list(prior), as_floats(list(prior.values()), "The prior")
    else:
        values = as_floats(prior, "The prior")
        labels = axis_labels(prior)[-1] if values.ndim else None
    if labels is not None:
        values = values[..., label_order(labels, hypotheses, "The prior")]
    if values.shape[-1:] != (m,):
        raise ValueError(
            f"The prior has shape {values.shape}. Give one probability for each of the {m} "
            "hypotheses, the null included, on its last axis."
        )
    total = values.sum(axis=-1, keepdims=True)
    if not (np.isfinite(values).all() and (values >= 0).all() and (total > 0).all()):
        raise ValueError(
            "The prior must hold probabilities, not their logs: finite, not negative and not all "
            "zero."
        )
    with np.errstate(divide="ignore"):
        return np.log(values / total)


def single_log_prior(prior: Any, labels: list[Hashable]) -> np.ndarray:
    """Apply `resolve_log_prior`, and refuse a prior that differs between cases."""
    log_prior = resolve_log_prior(prior, labels)
    if log_prior.ndim > 1:
        raise ValueError(f"The prior has shape {log_prior.shape}. Give shape {(len(labels),)}.")
    return log_prior


def learned_log_prior(weights: Any, hypotheses: Sequence[Hashable]) -> np.ndarray | None:
    """Read the log prior that `weights` were learned under, in the order of `hypotheses`.

    It is None for weights that record no prior. For a subset of the hypotheses, it is renormalised
    over that subset. A ValueError asks for `prior=` if the weights had a prior that cannot be
    reused.
    """
    if not is_learned(weights) or (prior := weights.attrs.get("prior")) is None:
        return None
    if isinstance(prior, str):
        raise ValueError(
            f"When these weights were learned {prior}, so they carry no prior for new cases. "
            "Pass `prior=`."
        )
    order = learned_positions(weights, hypotheses, len(prior))
    if order is None:
        learned = listing(learned_hypotheses(weights, hypotheses) or range(len(prior)))
        raise ValueError(
            f"The weights carry a prior over the hypotheses {learned}, but these are "
            f"{listing(hypotheses)}. Label them as when learning, or pass `prior=`."
        )
    return resolve_log_prior(np.asarray(prior)[order], hypotheses)


def prior_or_learned(prior: Any, weights: Any, hypotheses: Sequence[Hashable]) -> Any:
    """Return `prior` if it was given, and otherwise any probabilities that the weights record."""
    learned = learned_log_prior(weights, hypotheses) if prior is None else None
    return prior if learned is None else np.exp(learned)


def table_prior(table: Any) -> xr.DataArray | None:
    """Read the prior that a table carries, over its hypotheses and perhaps its cases."""
    if not isinstance(table, xr.DataArray) or "prior" not in table.coords or "prior" in table.dims:
        return None
    return table["prior"] if table.dims[-1] in table["prior"].dims else None


def match_cases(prior: Any, table: Any) -> Any:
    """Align a prior that has a row per case with the cases of a DataArray, by dim and label."""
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
    """Refuse an unlabelled table if the weights have its positions as labels, in another order.

    With weights learned for the hypotheses (1, 0), the table's first column could be either of
    them.
    """
    learned = learned_hypotheses(weights)
    if table is not None and is_shuffled(learned, hypotheses) and axis_labels(table)[-1] is None:
        raise ValueError(
            f"The weights were learned for the hypotheses {listing(learned or ())}, and an array "
            f"without labels could be in that order or in the order {listing(hypotheses)}. Label "
            "its last axis, as a DataArray can."
        )
