"""Pool the log-likelihoods of several clues, as arrays or as tensors."""

from pymc_composite.pooling.arrays import (
    clue_and_hypothesis_last,
    log_posterior,
    pooled_log_likelihood,
    read_clues,
)
from pymc_composite.pooling.pool import pool
from pymc_composite.pooling.priors import (
    choose_log_prior,
    match_cases,
    require_one_order,
    table_prior,
)
from pymc_composite.pooling.tensors import (
    checked_weights,
    has_tensors,
    symbolic_log_posterior,
    symbolic_log_prior,
    symbolic_scores,
)

__all__ = [
    "checked_weights",
    "choose_log_prior",
    "clue_and_hypothesis_last",
    "has_tensors",
    "log_posterior",
    "match_cases",
    "pool",
    "pooled_log_likelihood",
    "read_clues",
    "require_one_order",
    "symbolic_log_posterior",
    "symbolic_log_prior",
    "symbolic_scores",
    "table_prior",
]
