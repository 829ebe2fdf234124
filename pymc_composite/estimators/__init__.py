"""Point estimators, and how they behave as the sample grows."""

from pymc_composite.diagnostics import clue_posteriors  # users import it from here too
from pymc_composite.estimators.empirical_bayes import EmpiricalBayes, empirical_bayes
from pymc_composite.estimators.maximum_likelihood import MaximumLikelihood, maximum_likelihood
from pymc_composite.estimators.study import simulation_study

__all__ = [
    "EmpiricalBayes",
    "MaximumLikelihood",
    "clue_posteriors",
    "empirical_bayes",
    "maximum_likelihood",
    "simulation_study",
]
