"""A model's likelihood apart from its prior, and the maximum of it."""

from pymc_composite.likelihood.model import Likelihood, element_labels
from pymc_composite.likelihood.optimum import maximise

__all__ = ["Likelihood", "element_labels", "maximise"]
