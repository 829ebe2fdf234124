"""Composite likelihoods for PyMC: Bayesian inference when the full likelihood is out of reach."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from pymc_composite._data.places import sphere
from pymc_composite._density import clear_caches
from pymc_composite.analysis.check_pairs import check_pairs
from pymc_composite.analysis.clues import clue_contributions, clue_posteriors
from pymc_composite.analysis.empirical_bayes import EmpiricalBayes, empirical_bayes
from pymc_composite.analysis.krige import krige
from pymc_composite.analysis.log_likelihood import replicate_log_likelihood
from pymc_composite.analysis.loo import loo
from pymc_composite.analysis.maximum_likelihood import MaximumLikelihood, maximum_likelihood
from pymc_composite.analysis.simulation_study import simulation_study
from pymc_composite.analysis.survival import survival_curves
from pymc_composite.calibration.calibrate import calibrate
from pymc_composite.calibration.comparison import compare_clic
from pymc_composite.calibration.dependence import Crossed
from pymc_composite.calibration.draws import check_calibration, open_faced_sandwich
from pymc_composite.calibration.godambe import godambe
from pymc_composite.calibration.inference import HypothesisTest
from pymc_composite.calibration.result import Godambe
from pymc_composite.calibration.surveys import ReplicateWeights
from pymc_composite.errors import CompositeWarning
from pymc_composite.evidence.log_evidence import Evidence, log_evidence
from pymc_composite.graphs.graph import FactorGraph
from pymc_composite.graphs.pooling_graph import pooling_graph
from pymc_composite.graphs.result import Beliefs, BestState
from pymc_composite.graphs.structure import Variables
from pymc_composite.hypotheses.joint.summary import (
    hypothesis_summary,
    nuisance_draws,
    nuisance_summary,
)
from pymc_composite.hypotheses.joint.variable import SuperCompositeEvidence
from pymc_composite.hypotheses.odds.hypothesis_odds import hypothesis_odds
from pymc_composite.hypotheses.odds.result import HypothesisOdds
from pymc_composite.hypotheses.replicates.clue_table import clue_log_likelihood
from pymc_composite.hypotheses.replicates.prediction import predict
from pymc_composite.likelihoods.bivariate_normal import bivariate_normal_logcdf
from pymc_composite.likelihoods.conditional import Neighbourhood, conditional_clue, lattice_clue
from pymc_composite.likelihoods.copula import pairwise_copula
from pymc_composite.likelihoods.cox import cox_partial
from pymc_composite.likelihoods.fields.latent import vecchia_latent
from pymc_composite.likelihoods.fields.vecchia import vecchia_normal
from pymc_composite.likelihoods.marginal import block_clues, pairwise_clue, pairwise_normal
from pymc_composite.likelihoods.max_stable import pairwise_max_stable
from pymc_composite.likelihoods.ordinal import pairwise_ordinal
from pymc_composite.likelihoods.sites import site_pairs
from pymc_composite.model.clue import Clue
from pymc_composite.model.potential import CompositePotential
from pymc_composite.plots.contributions import plot_contributions
from pymc_composite.plots.field import plot_field
from pymc_composite.plots.graph import plot_graph
from pymc_composite.plots.odds import plot_odds
from pymc_composite.plots.pairs import plot_pairs
from pymc_composite.plots.posteriors import plot_calibration, plot_clues
from pymc_composite.plots.survival import plot_survival
from pymc_composite.plots.weights import plot_weights
from pymc_composite.pooling.learning.explanation import Explanation, explain
from pymc_composite.pooling.learning.learn_weights import learn_weights
from pymc_composite.pooling.learning.prevalence import estimate_prevalence
from pymc_composite.pooling.pool import pool
from pymc_composite.pooling.weights import Projection
from pymc_composite.saving.results import load, save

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
    "ReplicateWeights",
    "SuperCompositeEvidence",
    "Variables",
    "bivariate_normal_logcdf",
    "block_clues",
    "calibrate",
    "check_calibration",
    "check_pairs",
    "clear_caches",
    "clue_contributions",
    "clue_log_likelihood",
    "clue_posteriors",
    "compare_clic",
    "conditional_clue",
    "cox_partial",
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
    "pairwise_copula",
    "pairwise_max_stable",
    "pairwise_normal",
    "pairwise_ordinal",
    "plot_calibration",
    "plot_clues",
    "plot_contributions",
    "plot_field",
    "plot_graph",
    "plot_odds",
    "plot_pairs",
    "plot_survival",
    "plot_weights",
    "pool",
    "pooling_graph",
    "predict",
    "replicate_log_likelihood",
    "save",
    "simulation_study",
    "site_pairs",
    "sphere",
    "survival_curves",
    "vecchia_latent",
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
