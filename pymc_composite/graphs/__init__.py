"""Factor graphs over discrete variables: elimination, and belief propagation."""

from pymc_composite.graphs.graph import FactorGraph
from pymc_composite.graphs.population_code import pooling_graph
from pymc_composite.graphs.result import Beliefs, BestState
from pymc_composite.graphs.variables import Variables

__all__ = ["Beliefs", "BestState", "FactorGraph", "Variables", "pooling_graph"]
