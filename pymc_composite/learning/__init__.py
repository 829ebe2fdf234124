"""Weights learned from labelled cases, a classifier built on them, and explanations.

`classifier` and `table` need scikit-learn, so they are not imported here.
"""

from pymc_composite.learning.explanation import Explanation, explain
from pymc_composite.learning.learn_weights import learn_weights

__all__ = ["Explanation", "explain", "learn_weights"]
