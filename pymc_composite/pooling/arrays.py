"""Pool arrays of log-likelihoods into a log posterior over hypotheses.

With l_i(θ) the likelihood of clue i and θ0 the null, hypothesis θj has the score

    Σ_i w_i log l_i(θj)                       for a weight vector (equation 2),
    Σ_i W_ij [log l_i(θj) - log l_i(θ0)]      for a weight matrix (equation 9).

Adding the log prior and normalising gives the posterior (equations 1 and 7). A term whose weight is
0 is left out, even if it is infinite or NaN, and so is a clue that is missing from a case.

Equations are numbered as in Roche, "Composite Bayesian inference", arXiv:1512.07678.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_composite._data.labels import axis_labels, require_unique
from pymc_composite._data.memory import require_memory
from pymc_composite._data.tables import as_floats
from pymc_composite.errors import listing
from pymc_composite.pooling.null import DefaultNull, null_position
from pymc_composite.pooling.weights import ClueIndex, resolve_weights


class ClueTable(NamedTuple):
    """Log-likelihoods of shape (..., clue, hypothesis), with their weights and labels."""

    values: np.ndarray
    weights: np.ndarray
    null: int
    clues: list[Hashable]
    hypotheses: list[Hashable]

    def pooled(self) -> np.ndarray:
        """Compute the pooled log-likelihood of each case and hypothesis, without the prior."""
        return pooled_log_likelihood(*self)


def read_clues(
    log_likelihood: Any,
    weights: Any,
    null: Hashable,
    normalize: bool | None,
    allow_negative: bool,
    unlabelled: Sequence[Hashable] = (),
) -> ClueTable:
    """Check and align the arguments of `pool`.

    If the table's hypotheses have no labels, they take those in `unlabelled`.
    """
    log_likelihood = clue_and_hypothesis_last(log_likelihood)
    values = as_floats(log_likelihood, "The log-likelihood", copy=False)
    if values.ndim < 2 or 0 in values.shape[-2:]:
        raise ValueError(
            f"The log-likelihood has shape {values.shape}, but needs shape (..., clue, hypothesis) "
            "with at least one of each."
        )
    clues, hypotheses = (
        list(range(size) if labels is None else labels)
        for labels, size in zip(axis_labels(log_likelihood)[-2:], values.shape[-2:], strict=True)
    )
    if hypotheses == list(range(len(unlabelled))):
        hypotheses = list(unlabelled)
    require_unique(hypotheses, "Hypothesis labels")
    null_at = null_position(null, hypotheses, weights)
    require_memory(values.shape, "Pooling the log-likelihood", "Pool some of the cases at a time.")
    resolved = resolve_weights(
        weights,
        ClueIndex.flat(clues),
        hypotheses,
        null_at,
        normalize=normalize,
        allow_negative=allow_negative,
        null_is_default=null is None or isinstance(null, DefaultNull),
    )
    return ClueTable(values, resolved, null_at, clues, hypotheses)


def clue_and_hypothesis_last(array: Any) -> Any:
    """Transpose a DataArray to (..., clue, hypothesis). Other input is taken to be in order."""
    if not isinstance(array, xr.DataArray) or array.ndim < 2:
        return array
    others = [dim for dim in array.dims if dim not in ("clue", "hypothesis")]
    hypothesis = "hypothesis" if "hypothesis" in array.dims else others.pop()
    clue = "clue" if "clue" in array.dims else others.pop()
    return array.transpose(*others, clue, hypothesis)


def pooled_log_likelihood(
    values: np.ndarray,
    weights: np.ndarray,
    null: int,
    clues: Sequence[Hashable],
    hypotheses: Sequence[Hashable],
) -> np.ndarray:
    """Compute equation 2 for a weight vector, or the ratios of equation 9 for a matrix."""
    if weights.ndim == 2 and (weights == weights[:, :1]).all():
        # With equal columns the null cancels, so it may have likelihood 0 without harm.
        weights = weights[:, 0]
    if weights.ndim == 1:
        columns = np.broadcast_to(weights[:, None], values.shape[-2:])
        absent = np.isnan(values).all(axis=-1, keepdims=True)
        return _weighted_sum(values, columns, absent, clues, hypotheses)

    columns = np.insert(weights, null, 0.0, axis=1)
    under_null = np.broadcast_to(values[..., [null]], values.shape)
    absent = np.isnan(values) & np.isnan(under_null)
    top = _weighted_sum(values, columns, absent, clues, hypotheses)
    bottom = _weighted_sum(under_null, columns, absent, clues, [hypotheses[null]] * len(hypotheses))
    with np.errstate(invalid="ignore"):
        return top - bottom


def log_posterior(log_odds: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
    """Apply Bayes' rule along the last axis, where odds may be zero or infinite."""
    with np.errstate(invalid="ignore"):
        joint = np.where(np.isneginf(log_prior), -np.inf, log_odds + log_prior)
    certain = np.isposinf(joint)
    if (undefined := np.isnan(joint).any(axis=-1) | (certain.sum(axis=-1) > 1)).any():
        raise ValueError(
            f"The data{_first_case(undefined)} are impossible under the null, so the odds against "
            "it do not rank the other hypotheses. Choose a `null` under which they are possible."
        )
    joint = np.where(certain.any(axis=-1, keepdims=True), np.where(certain, 0.0, -np.inf), joint)
    if (impossible := np.isneginf(joint).all(axis=-1)).any():
        raise ValueError(
            f"The data{_first_case(impossible)} are impossible under every hypothesis that the "
            "prior allows. Check the clues' likelihoods, or give the offending clue weight 0."
        )
    # SciPy's `log_softmax` may first import JAX, which takes longer than all the rest.
    joint = joint - joint.max(axis=-1, keepdims=True)
    return joint - np.log(np.exp(joint).sum(axis=-1, keepdims=True))


def _weighted_sum(
    values: np.ndarray,
    columns: np.ndarray,
    absent: np.ndarray,
    clues: Sequence[Hashable],
    hypotheses: Sequence[Hashable],
) -> np.ndarray:
    """Sum weight × value over the clues, skipping zero weights and `absent` values."""
    terms = np.where((columns == 0) | absent, 0.0, values)
    terms *= columns
    if not (usable := terms < np.inf).all():
        *_, i, j = where = tuple(np.argwhere(~usable)[0])
        raise ValueError(
            f"Clue {listing([clues[i]])} has log-likelihood {values[where]} under hypothesis "
            f"{listing([hypotheses[j]])}{_first_case(~usable.all(axis=(-2, -1)))}, where its "
            f"weight is {columns[i, j]:g}. Give it weight 0 there, with a weight matrix, or make "
            "it NaN under every hypothesis if it is missing."
        )
    return terms.sum(axis=-2)


def _first_case(flags: np.ndarray) -> str:
    """Name the first flagged case for an error message, if there are several cases."""
    return f" in case {np.argwhere(flags)[0].tolist()}" if flags.ndim else ""
