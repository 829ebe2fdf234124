"""Every estimator of one model, for any number of data sets, compiled once."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats

from pymc_composite._density import (
    Density,
    FlatModel,
    Objective,
    Program,
    Sampling,
    find_maximum,
    program_of,
    sample,
    sample_from,
)
from pymc_composite.calibration.adjustment import METHODS
from pymc_composite.calibration.analysis import analyse, maximum_of
from pymc_composite.calibration.calibrator import Calibrator
from pymc_composite.calibration.dependence import Dependence, read_dependence
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.units import Units
from pymc_composite.errors import listing

ESTIMATORS = ("maximum_likelihood", "sandwich", "map", "posterior", *METHODS)
# With more, a posterior is taken to be hierarchical, and its mode to be no guide.
_FEW_PARAMETERS, _MAX_R_HAT_OF_MANY = 20, 1.3


@dataclass(frozen=True)
class Study:
    """What all data sets share."""

    calibrator: Calibrator
    ci_prob: float
    reported: list[str]  # variables or deterministics
    _programs: dict[str, Program] = field(default_factory=dict)

    @property
    def likelihood(self) -> Likelihood:
        """With a data_input for each `pm.Data` that is simulated."""
        return self.calibrator.likelihood

    def posterior(self, estimator: str, arguments: list[np.ndarray]) -> Density:
        """Give the plain posterior of one data set."""
        if estimator not in self._programs:
            flat = self.likelihood.flat
            if estimator == "map":  # on the natural scale
                flat = replace(flat, log_prior=flat.log_prior - flat.log_jacobian)
            self._programs[estimator] = program_of(Objective.of(flat))
        return self._programs[estimator].density(
            self.likelihood.whole_start,
            arguments,
            searches=self.calibrator.searches,
            sampled=estimator != "map",
        )


@dataclass(frozen=True)
class SimulatedFit:
    """One data set. Each estimator raises a ValueError if it has no sound answer."""

    study: Study
    arguments: list[np.ndarray]
    dependence: dict[str, Any]  # those arguments of `godambe` that describe it
    sampling: Sampling

    def run(self, estimator: str) -> np.ndarray:
        """Give three rows: the estimate, and the two ends of its interval."""
        study, likelihood, tail = self.study, self.study.likelihood, (1 - self.study.ci_prob) / 2
        if estimator in ("maximum_likelihood", "sandwich"):
            return self._by_likelihood(estimator, tail)
        if estimator in METHODS:
            fit = study.calibrator.fit(
                self._units, self._dependence, estimator, self.sampling.stream_seed("pilot")
            )
            density, flat = study.calibrator.posterior.density(fit.adjustment, self.arguments)
        else:
            density, flat = study.posterior(estimator, self.arguments), likelihood.flat
        if estimator == "map":
            best = find_maximum(density)
            if fault := best.fault(lambda flags: "a parameter"):
                raise ValueError(fault)
            return self._reported(flat, best.position[None], density) * [[1], [np.nan], [np.nan]]
        if density.size <= _FEW_PARAMETERS:
            chains = sample(density, self.sampling)
            doubts = chains.doubts()
        else:
            longer = replace(self.sampling, tune=2 * self.sampling.tune)
            chains = sample_from(
                density, longer, likelihood.whole_start, np.full(density.size, 0.3)
            )
            # Among many effects, some always mix slowly in so short a run.
            doubts = chains.doubts() if chains.diagnostics["r_hat"] > _MAX_R_HAT_OF_MANY else []
        if doubts:
            raise ValueError(doubts[0])
        values = self._reported(flat, chains.rows, density)
        return np.vstack([values.mean(axis=0), np.quantile(values, [tail, 1 - tail], axis=0)])

    def _reported(self, flat: FlatModel, positions: np.ndarray, density: Density) -> np.ndarray:
        values = flat.constrain(positions, density.arguments)
        return np.hstack([values[name].reshape(len(positions), -1) for name in self.study.reported])

    def _by_likelihood(self, estimator: str, tail: float) -> np.ndarray:
        calibrator, likelihood = self.study.calibrator, self.study.likelihood
        if others := [name for name in self.study.reported if name not in likelihood.names]:
            raise ValueError(
                f"{listing(others)} is no parameter of the likelihood, so only a posterior has it."
            )
        df: Any = np.inf
        if estimator == "sandwich":
            analysis = analyse(
                self._units, self._dependence, calibrator.small_sample, searches=calibrator.searches
            )
            if isinstance(analysis, str):
                raise ValueError(analysis)
            best, spread = analysis.best, analysis.sandwich.spread
            df = analysis.df if analysis.uses_df else df
        else:
            best, _ = maximum_of(likelihood, self.arguments, calibrator.searches)
            if fault := best.fault(likelihood.names_of):
                raise ValueError(fault)
            spread = np.eye(len(best.position))
        root = likelihood.natural_basis(best.position, best.basis @ spread, self.arguments)
        reach = stats.t.isf(tail, df) * np.linalg.norm(root, axis=1)
        table = likelihood.natural(best.position[None], self.arguments) + np.outer(
            [0, -1, 1], reach
        )
        owners = np.array([label.partition("[")[0] for label in likelihood.labels])
        return np.hstack([table[:, owners == name] for name in self.study.reported])

    @cached_property
    def _units(self) -> Units:
        return Units.of(self.study.likelihood, self.arguments)

    @cached_property
    def _dependence(self) -> Dependence:
        if not self._units.are_replicates and all(x is None for x in self.dependence.values()):
            raise ValueError(
                "The model's data have one replicate, and a study takes J from several. Give its "
                "`pm.Data` more rows, or choose estimators that need no J."
            )
        return read_dependence(self._units, self.study.calibrator.small_sample, **self.dependence)
