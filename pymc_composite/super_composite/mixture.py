"""Formulas for a θ per replicate, on a log-likelihood of shape (hypothesis, replicate, clue)."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_composite.pooling.tensors import pooled_scores


def mean_column(weights: Any) -> Any:
    """Give the weights by which ψ is learned."""
    return weights.mean(axis=1) if weights.ndim == 2 else weights


def mixture_terms(
    log_likelihood: pt.TensorVariable, log_prior: pt.TensorVariable, allowed: Any
) -> pt.TensorVariable:
    """Give each clue's own mixture over the hypotheses that are `allowed` for each replicate.

    Each is a true marginal likelihood, so their weighted sum is consistent for ψ. A mixture of
    pooled likelihoods would instead merge the classes.
    """
    log_prior = pt.switch(allowed, log_prior, -np.inf)
    return pt.logsumexp(log_likelihood + log_prior.T[..., None], axis=0)


def class_probabilities(
    log_likelihood: pt.TensorVariable, log_prior: pt.TensorVariable, weights: Any, null: int
) -> pt.TensorVariable:
    """Give equation 1 or 7, of shape (replicate, hypothesis)."""
    scores = pooled_scores(log_likelihood.transpose(1, 2, 0), pt.as_tensor(weights), null)
    return pt.special.softmax(scores + log_prior, axis=-1)
