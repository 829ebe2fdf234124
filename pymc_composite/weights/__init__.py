"""Weights and priors in every form that users write them, resolved to arrays in order."""

from pymc_composite.weights.class_prior import (
    PRIOR_INCOMPLETE,
    PRIOR_VARIES,
    learned_hypotheses,
    learned_log_prior,
    learned_positions,
    prior_or_learned,
    with_prior,
)
from pymc_composite.weights.index import ClueIndex
from pymc_composite.weights.learned import agreed_null, as_learned, choose_null, is_learned
from pymc_composite.weights.matrix import Projection, Weights, implied_null, resolve_weights
from pymc_composite.weights.priors import (
    DEFAULT_NULL,
    DefaultNull,
    Prior,
    locate_null,
    resolve_log_prior,
    single_log_prior,
)
from pymc_composite.weights.saving import reopened_weights, stored_weights, with_own_labels
from pymc_composite.weights.vector import UNIT_SUM_TOLERANCE, resolve_vector

__all__ = [
    "DEFAULT_NULL",
    "PRIOR_INCOMPLETE",
    "PRIOR_VARIES",
    "UNIT_SUM_TOLERANCE",
    "ClueIndex",
    "DefaultNull",
    "Prior",
    "Projection",
    "Weights",
    "agreed_null",
    "as_learned",
    "choose_null",
    "implied_null",
    "is_learned",
    "learned_hypotheses",
    "learned_log_prior",
    "learned_positions",
    "locate_null",
    "prior_or_learned",
    "reopened_weights",
    "resolve_log_prior",
    "resolve_vector",
    "resolve_weights",
    "single_log_prior",
    "stored_weights",
    "with_own_labels",
    "with_prior",
]
