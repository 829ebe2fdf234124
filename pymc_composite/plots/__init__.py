"""Pictures."""

from pymc_composite.plots.contributions import plot_contributions
from pymc_composite.plots.field import plot_field
from pymc_composite.plots.graph import plot_graph
from pymc_composite.plots.odds import plot_odds
from pymc_composite.plots.posteriors import plot_calibration, plot_clues
from pymc_composite.plots.weights import plot_weights

__all__ = [
    "plot_calibration",
    "plot_clues",
    "plot_contributions",
    "plot_field",
    "plot_graph",
    "plot_odds",
    "plot_weights",
]
