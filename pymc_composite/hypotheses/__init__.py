"""Discrete hypotheses, and the sub-model that the user's function declares for each."""

from pymc_composite.hypotheses.labels import read_hypotheses, under
from pymc_composite.hypotheses.problem import Problem, read_problem
from pymc_composite.hypotheses.sides import Side, compile_sides, flatten_sides
from pymc_composite.hypotheses.submodels import SubModel, SubModels

__all__ = [
    "Problem",
    "Side",
    "SubModel",
    "SubModels",
    "compile_sides",
    "flatten_sides",
    "read_hypotheses",
    "read_problem",
    "under",
]
