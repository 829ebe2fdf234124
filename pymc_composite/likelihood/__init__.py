"""A model's likelihood apart from its prior, and the maximum of it."""

from pymc_composite.likelihood.model import Likelihood, element_labels, read_potentials
from pymc_composite.likelihood.optimum import Optimum, maximise

__all__ = ["Likelihood", "Optimum", "element_labels", "maximise", "read_potentials"]
