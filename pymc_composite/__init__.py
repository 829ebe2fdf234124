"""Composite likelihoods for PyMC: Bayesian inference when the full likelihood is out of reach."""

from importlib.metadata import version

from pymc_composite.clues import Clue
from pymc_composite.diagnostics import clue_contributions, loo, replicate_log_likelihood
from pymc_composite.distributions import CompositePotential
from pymc_composite.errors import CompositeWarning
from pymc_composite.evidence import Evidence, log_evidence
from pymc_composite.odds import HypothesisOdds, hypothesis_odds
from pymc_composite.pooling import pool
from pymc_composite.super_composite import (
    SuperCompositeEvidence,
    hypothesis_summary,
    nuisance_summary,
    predict,
)
from pymc_composite.weights import Projection

__version__ = version("pymc-composite")

__all__ = [
    "Clue",
    "CompositePotential",
    "CompositeWarning",
    "Evidence",
    "HypothesisOdds",
    "Projection",
    "SuperCompositeEvidence",
    "clue_contributions",
    "hypothesis_odds",
    "hypothesis_summary",
    "log_evidence",
    "loo",
    "nuisance_summary",
    "pool",
    "predict",
    "replicate_log_likelihood",
]
