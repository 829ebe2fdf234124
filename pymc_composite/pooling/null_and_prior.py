"""The null and the prior over a finite set of hypotheses."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_composite._data.arrays import as_floats
from pymc_composite._data.labels import axis_labels, label_order
from pymc_composite.errors import listing

# Probabilities of the hypotheses, in their order or by label.
type Prior = ArrayLike | Mapping[Any, float] | None


class DefaultNull(int):
    """The 0 that stands in a signature, so that it can be told from one that the user passed."""


DEFAULT_NULL = DefaultNull(0)


def locate_null(null: Hashable, hypotheses: Sequence[Hashable]) -> int:
    """Give the position of the hypothesis labelled `null`; None means the first."""
    if null is None:
        return 0
    if null not in hypotheses:
        raise ValueError(
            f"The null {listing([null])} is not a hypothesis. Choose one of {listing(hypotheses)}."
        )
    return list(hypotheses).index(null)


def resolve_log_prior(prior: Any, hypotheses: Sequence[Hashable]) -> np.ndarray:
    """Turn prior probabilities, known up to a factor, into logs in hypothesis order (last axis)."""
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
    """Resolve a prior that has one probability per hypothesis, and no more axes."""
    log_prior = resolve_log_prior(prior, labels)
    if log_prior.ndim > 1:
        raise ValueError(f"The prior has shape {log_prior.shape}. Give shape {(len(labels),)}.")
    return log_prior
