"""Pictures."""

from pymc_composite.plots.graph import plot_graph

__all__ = ["plot_graph"]
