"""Discrete hypotheses inside a PyMC model, with θ summed out, and what is read from its draws."""

from pymc_composite.super_composite.clue_table import clue_log_likelihood
from pymc_composite.super_composite.nuisance import nuisance_draws, nuisance_summary
from pymc_composite.super_composite.prediction import predict
from pymc_composite.super_composite.summary import hypothesis_summary
from pymc_composite.super_composite.variable import SuperCompositeEvidence

__all__ = [
    "SuperCompositeEvidence",
    "clue_log_likelihood",
    "hypothesis_summary",
    "nuisance_draws",
    "nuisance_summary",
    "predict",
]
