"""Composite likelihoods for PyMC: Bayesian inference when the full likelihood is out of reach."""

from importlib.metadata import version

from pymc_composite.clues import Clue
from pymc_composite.diagnostics import clue_contributions, loo, replicate_log_likelihood
from pymc_composite.distributions import CompositePotential
from pymc_composite.errors import CompositeWarning
from pymc_composite.pooling import pool
from pymc_composite.weights import Projection

__version__ = version("pymc-composite")

__all__ = [
    "Clue",
    "CompositePotential",
    "CompositeWarning",
    "Projection",
    "clue_contributions",
    "loo",
    "pool",
    "replicate_log_likelihood",
]
