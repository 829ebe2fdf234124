"""Discrete hypotheses inside a PyMC model, with θ summed out, and what is read from its draws."""

from pymc_composite.super_composite.prediction import predict
from pymc_composite.super_composite.summary import hypothesis_summary, nuisance_summary
from pymc_composite.super_composite.variable import SuperCompositeEvidence

__all__ = ["SuperCompositeEvidence", "hypothesis_summary", "nuisance_summary", "predict"]
