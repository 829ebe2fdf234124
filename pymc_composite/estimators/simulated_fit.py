"""Every estimator of one model, for any number of data sets, compiled once."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pytensor.tensor as pt
from scipy import stats

from pymc_composite.calibration.sandwich import Sandwich, require_invertible
from pymc_composite.calibration.units import Units
from pymc_composite.calibration.variability import clustered
from pymc_composite.density import Density, Objective, Program, compile_all, find_mode
from pymc_composite.density.derivatives import Derivatives
from pymc_composite.evidence import Settings, nuts
from pymc_composite.evidence.checks import chain_doubts
from pymc_composite.likelihood import Likelihood, maximise
from pymc_composite.symbolic import substitute

ESTIMATORS = ("maximum_likelihood", "sandwich", "map", "posterior", "magnitude", "curvature")


@dataclass(frozen=True)
class Programs:
    """What all data sets share."""

    likelihood: Likelihood

    @cached_property
    def units(self) -> Units:
        """The replicates, each a cluster, if there are several."""
        return Units.of(self.likelihood)

    @cached_property
    def posterior(self) -> Program:
        """The posterior, given a power, a centre, a map, and a factor for the Jacobian."""
        likelihood, flat = self.likelihood, self.likelihood.flat
        size = len(likelihood.active)
        more = [pt.tensor(dtype="float64", shape=s) for s in [(), (size,), (size, size), ()]]
        power, centre, stretch, jacobian = more
        moved = centre + (stretch * (flat.position[likelihood.active] - centre)).sum(axis=1)
        terms = substitute(list(likelihood.terms.values()), {likelihood.position: moved})
        extra = power * pt.sum([t.sum() for t in terms]) + (jacobian - 1) * flat.log_jacobian
        objective = Objective.of(replace(flat, log_prior=likelihood.whole_log_prior), extra, more)
        return compile_all([objective])[0][0]


@dataclass(frozen=True)
class Fit:
    """One data set. Each estimator raises a ValueError if it has no sound answer."""

    programs: Programs
    arguments: list[np.ndarray]
    settings: Settings
    ci_prob: float

    def run(self, estimator: str) -> np.ndarray:
        """Give three rows: the estimate, and the two ends of its interval."""
        likelihood = self.programs.likelihood
        natural = partial(likelihood.natural, arguments=self.arguments)
        if estimator in ("maximum_likelihood", "sandwich"):
            position, derivatives = self._maximum
            naive = np.linalg.inv(-derivatives.hessian)
            covariance = self._sandwich.covariance if estimator == "sandwich" else naive
            forward = likelihood.jacobian(position, self.arguments)
            se = np.sqrt(np.diag(forward @ covariance @ forward.T))
            steps = np.array([0, *stats.norm.interval(self.ci_prob)])
            return natural(position[None]) + np.outer(steps, se)
        density = self._posterior(estimator)
        if estimator == "map":
            optimum = maximise(density, lambda flags: "a parameter")
            if optimum.fault:
                raise ValueError(optimum.fault)
            values = natural(optimum.position[None, likelihood.active])
            return values * np.array([[1], [np.nan], [np.nan]])
        mode = find_mode(density, self.settings.rng("mode"))
        draws, diagnostics = nuts.sample(density, mode, self.settings)
        if doubt := next(chain_doubts(diagnostics), None):
            raise ValueError(doubt)
        values = natural(draws.positions.reshape(-1, density.size)[:, likelihood.active])
        tail = (1 - self.ci_prob) / 2
        return np.vstack([values.mean(axis=0), np.quantile(values, [tail, 1 - tail], axis=0)])

    @cached_property
    def _maximum(self) -> tuple[np.ndarray, Derivatives]:
        likelihood = self.programs.likelihood
        optimum = maximise(likelihood.density(self.arguments), likelihood.owners)
        if optimum.fault:
            raise ValueError(optimum.fault)
        derivatives = self.programs.units.differentiate(optimum.position, self.arguments)
        require_invertible(-derivatives.hessian, likelihood.owners)
        return optimum.position, derivatives

    @cached_property
    def _sandwich(self) -> Sandwich:
        if not self.programs.units.are_replicates:
            raise ValueError(
                "The model's data have one replicate, and a study takes J from several. Give its "
                "`pm.Data` more rows, or choose estimators that need no J."
            )
        self.programs.units.cluster_codes(None)  # refuses variables that differ in their rows
        position, derivatives = self._maximum
        codes = np.concatenate([np.arange(len(terms)) for terms in derivatives.terms])
        spread = clustered(derivatives, codes, small_sample=False)
        sandwich = Sandwich(position, -derivatives.hessian, spread)
        sandwich.require_sound(self.programs.likelihood.owners)
        return sandwich

    def _posterior(self, estimator: str) -> Density:
        likelihood = self.programs.likelihood
        size = len(likelihood.active)
        power, centre, stretch = 1.0, np.zeros(size), np.eye(size)
        if estimator == "magnitude":
            power = self._sandwich.magnitude
        elif estimator == "curvature":
            centre, stretch = self._sandwich.position, self._sandwich.curvature_map
        more = [np.array(x, float, order="C") for x in (power, centre, stretch, estimator != "map")]
        return self.programs.posterior.density(likelihood.whole_start, [*self.arguments, *more])
