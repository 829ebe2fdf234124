"""Discrete hypotheses, and the sub-model that the user's function declares for each."""

from pymc_composite.hypotheses.labels import label_cases, read_hypotheses, under
from pymc_composite.hypotheses.problem import Problem, read_problem, read_problems
from pymc_composite.hypotheses.sides import Side, compile_sides, flatten_sides
from pymc_composite.hypotheses.submodels import SubModel, SubModels

__all__ = [
    "Problem",
    "Side",
    "SubModel",
    "SubModels",
    "compile_sides",
    "flatten_sides",
    "label_cases",
    "read_hypotheses",
    "read_problem",
    "read_problems",
    "under",
]
