"""Every estimator of one model, for any number of data sets, compiled once."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor
from scipy import stats

from pymc_composite.calibration.adjustment import METHODS, Adjustment
from pymc_composite.calibration.changing_data import ChangingData
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.sandwich import Sandwich
from pymc_composite.calibration.units import Units
from pymc_composite.calibration.variability import clustered
from pymc_composite.engine import (
    Density,
    FlatModel,
    Maximum,
    ModelParts,
    Objective,
    Program,
    Sampling,
    find_maximum,
    flatten,
    in_place_of,
    program_of,
    sample,
)

ESTIMATORS = ("maximum_likelihood", "sandwich", "map", "posterior", *METHODS)


@dataclass(frozen=True)
class Study:
    """What all data sets share."""

    likelihood: Likelihood
    initvals: dict[str, Any]
    size: int  # the number of data sets
    ci_prob: float
    _programs: dict[str, Program] = field(default_factory=dict)

    @cached_property
    def units(self) -> Units:
        """The replicates, each a cluster, if there are several."""
        return Units.of(self.likelihood)

    def posterior(
        self, estimator: str, arguments: list[np.ndarray], adjustment: Adjustment | None
    ) -> Density:
        """Give the posterior of one data set. The numbers of any adjustment are inputs too."""
        numbers = [np.array(x, order="C") for x in adjustment or () if x is not None]
        if estimator not in self._programs:
            flat = self._adjusted(numbers) if numbers else self.likelihood.flat
            if estimator == "map":  # on the natural scale
                flat = replace(flat, log_prior=flat.log_prior - flat.log_jacobian)
            self._programs[estimator] = program_of(Objective.of(flat))
        program, start = self._programs[estimator], self.likelihood.whole_start
        sampled = estimator != "map"
        return program.density(start, arguments + numbers, searches=self.size, sampled=sampled)

    def _adjusted(self, example: list[np.ndarray]) -> FlatModel:
        """Flatten the very model that `calibrate` makes, with inputs in place of its numbers."""
        numbers = [pytensor.shared(x, shape=x.shape) for x in example]
        model = Adjustment(*numbers).applied_to(self.likelihood)
        data = ChangingData.of(model, dict.fromkeys(self.likelihood.data.names))
        slots = data.slots | {x: x.type() for x in numbers}
        parts = ModelParts.of(model, initvals=self.initvals)
        parts = parts.frozen({x: in_place_of(x, slot) for x, slot in slots.items()})
        return flatten(parts, list(slots.values()), data.current + example)


@dataclass(frozen=True)
class SimulatedFit:
    """One data set. Each estimator raises a ValueError if it has no sound answer."""

    study: Study
    arguments: list[np.ndarray]
    sampling: Sampling

    def run(self, estimator: str) -> np.ndarray:
        """Give three rows: the estimate, and the two ends of its interval."""
        likelihood, ci_prob = self.study.likelihood, self.study.ci_prob
        natural = partial(likelihood.natural, arguments=self.arguments)
        if estimator in ("maximum_likelihood", "sandwich"):
            best = self._maximum
            root = best.frame @ self._sandwich.spread if estimator == "sandwich" else best.frame
            se = np.linalg.norm(
                likelihood.natural_frame(best.position, root, self.arguments), axis=1
            )
            return natural(best.position[None]) + np.outer([0, *stats.norm.interval(ci_prob)], se)
        adjustment = Adjustment.of(estimator, self._sandwich) if estimator in METHODS else None
        density = self.study.posterior(estimator, self.arguments, adjustment)
        if estimator == "map":
            best = find_maximum(density)
            if fault := best.fault(lambda flags: "a parameter"):
                raise ValueError(fault)
            return natural(best.position[None, likelihood.active]) * [[1], [np.nan], [np.nan]]
        chains = sample(density, self.sampling)
        if doubts := chains.doubts():
            raise ValueError(doubts[0])
        values, tail = natural(chains.rows[:, likelihood.active]), (1 - ci_prob) / 2
        return np.vstack([values.mean(axis=0), np.quantile(values, [tail, 1 - tail], axis=0)])

    @cached_property
    def _maximum(self) -> Maximum:
        return self.study.likelihood.maximum(self.arguments, self.study.size)

    @cached_property
    def _sandwich(self) -> Sandwich:
        units = self.study.units
        if not units.are_replicates:
            raise ValueError(
                "The model's data have one replicate, and a study takes J from several. Give its "
                "`pm.Data` more rows, or choose estimators that need no J."
            )
        units.cluster_codes(None)  # refuses variables that differ in their rows
        best = self._maximum
        scores = units.scores(best, self.arguments)
        codes = np.concatenate([np.arange(len(terms)) for terms in scores.terms])
        sandwich = Sandwich(best.position, best.frame, clustered(scores, codes, small_sample=False))
        sandwich.require_sound(self.study.likelihood.names_of)
        return sandwich
