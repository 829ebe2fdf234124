"""Weights in every form that users write them, resolved to arrays in clue order."""

from pymc_composite.weights.index import ClueIndex
from pymc_composite.weights.learned import as_learned, choose_null, is_learned
from pymc_composite.weights.matrix import Projection, resolve_weights
from pymc_composite.weights.vector import UNIT_SUM_TOLERANCE, resolve_vector

__all__ = [
    "UNIT_SUM_TOLERANCE",
    "ClueIndex",
    "Projection",
    "as_learned",
    "choose_null",
    "is_learned",
    "resolve_vector",
    "resolve_weights",
]
