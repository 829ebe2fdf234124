"""Weights learned from labelled cases, and a classifier, explanations and prevalences from them.

`classifier` and `table` need scikit-learn, so they are not imported here.
"""

from pymc_composite.learning.explanation import Explanation, explain
from pymc_composite.learning.learn_weights import learn_weights
from pymc_composite.learning.prevalence import estimate_prevalence

__all__ = ["Explanation", "estimate_prevalence", "explain", "learn_weights"]
