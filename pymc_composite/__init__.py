"""Composite likelihoods for PyMC: Bayesian inference when the full likelihood is out of reach."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from pymc_composite._support.places import sphere
from pymc_composite.builders import (
    Neighbourhood,
    bivariate_normal_logcdf,
    block_clues,
    conditional_clue,
    lattice_clue,
    pairwise_clue,
    pairwise_max_stable,
    pairwise_normal,
    pairwise_ordinal,
    site_pairs,
)
from pymc_composite.calibration import (
    Crossed,
    Godambe,
    HypothesisTest,
    calibrate,
    check_calibration,
    compare_clic,
    godambe,
    open_faced_sandwich,
)
from pymc_composite.clues import Clue
from pymc_composite.diagnostics import (
    clue_contributions,
    clue_posteriors,
    loo,
    replicate_log_likelihood,
)
from pymc_composite.distributions import CompositePotential
from pymc_composite.engine import clear_caches
from pymc_composite.errors import CompositeWarning
from pymc_composite.estimators import (
    EmpiricalBayes,
    MaximumLikelihood,
    empirical_bayes,
    maximum_likelihood,
    simulation_study,
)
from pymc_composite.evidence import Evidence, log_evidence
from pymc_composite.fields import krige, vecchia_normal
from pymc_composite.graphs import Beliefs, BestState, FactorGraph, Variables, pooling_graph
from pymc_composite.learning import Explanation, estimate_prevalence, explain, learn_weights
from pymc_composite.odds import HypothesisOdds, hypothesis_odds
from pymc_composite.plots import (
    plot_calibration,
    plot_clues,
    plot_contributions,
    plot_field,
    plot_graph,
    plot_odds,
    plot_weights,
)
from pymc_composite.pooling import pool
from pymc_composite.saving import load, save
from pymc_composite.super_composite import (
    SuperCompositeEvidence,
    clue_log_likelihood,
    hypothesis_summary,
    nuisance_draws,
    nuisance_summary,
    predict,
)
from pymc_composite.weights import Projection

__version__ = version("pymc-composite")

__all__ = [
    "Beliefs",
    "BestState",
    "Clue",
    "CompositePotential",
    "CompositeWarning",
    "Crossed",
    "EmpiricalBayes",
    "Evidence",
    "Explanation",
    "FactorGraph",
    "Godambe",
    "HypothesisOdds",
    "HypothesisTest",
    "MaximumLikelihood",
    "Neighbourhood",
    "Projection",
    "SuperCompositeEvidence",
    "Variables",
    "bivariate_normal_logcdf",
    "block_clues",
    "calibrate",
    "check_calibration",
    "clear_caches",
    "clue_contributions",
    "clue_log_likelihood",
    "clue_posteriors",
    "compare_clic",
    "conditional_clue",
    "empirical_bayes",
    "estimate_prevalence",
    "explain",
    "godambe",
    "hypothesis_odds",
    "hypothesis_summary",
    "krige",
    "lattice_clue",
    "learn_weights",
    "load",
    "log_evidence",
    "loo",
    "maximum_likelihood",
    "nuisance_draws",
    "nuisance_summary",
    "open_faced_sandwich",
    "pairwise_clue",
    "pairwise_max_stable",
    "pairwise_normal",
    "pairwise_ordinal",
    "plot_calibration",
    "plot_clues",
    "plot_contributions",
    "plot_field",
    "plot_graph",
    "plot_odds",
    "plot_weights",
    "pool",
    "pooling_graph",
    "predict",
    "replicate_log_likelihood",
    "save",
    "simulation_study",
    "site_pairs",
    "sphere",
    "vecchia_normal",
]


def __dir__() -> list[str]:
    return [*globals(), "CompositeClassifier"] if find_spec("sklearn") else list(globals())


def __getattr__(name: str) -> Any:
    """Load `CompositeClassifier` on first use, for scikit-learn is optional."""
    if name != "CompositeClassifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from pymc_composite.learning.classifier import CompositeClassifier
    except ModuleNotFoundError as error:
        error.add_note("It needs scikit-learn: pip install 'pymc-composite[sklearn]'")
        raise
    return CompositeClassifier
