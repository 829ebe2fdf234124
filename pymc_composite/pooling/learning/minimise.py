"""Minimise the penalised cross-entropy, and choose the ridge by cross-validation.

The loss is convex and the weights have only bounds, so L-BFGS-B finds the minimum. Each round
rescales the weights by the loss's curvature, since clues differ greatly in their strength. The
ridge is plain or, for the classifier, one under which clues of one kind have like weights unless
the cases say otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize

from pymc_composite._pymc.progress import Report, silent
from pymc_composite.errors import warn
from pymc_composite.pooling.learning.cross_entropy import CrossEntropy, Slope

# The standard deviations of the three terms, at a ridge of 1.
KIND_SD, CLUE_SD, HYPOTHESIS_SD = 1.0, 0.25, 0.15
# More clues of a kind than this share the variance of so many, or some would get weight by luck.
FREE_CLUES = 50


@dataclass(frozen=True, eq=False)
class KindPenalty:
    """Each weight is a sum of three normal terms: for its kind, its clue, and its hypothesis.

    The terms are integrated out, which leaves a quadratic form in the weights.
    """

    kinds: np.ndarray  # of each clue, numbered from 0
    null: int | None

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """Multiply the weights by their precision."""
        free = np.arange(weights.shape[1]) != self.null
        of_clue = weights[:, free].mean(axis=1, keepdims=True)
        of_kind = np.bincount(self.kinds, of_clue[:, 0])[self.kinds, None] / self._sizes
        cell, clue, kind = self._variances(free.sum())
        return free * ((weights - of_clue) / cell + (of_clue - of_kind) / clue + of_kind / kind)

    def diagonal(self, columns: int) -> np.ndarray:
        """Approximate the precision of a clue's weight, when all the others are known."""
        rivals = columns - (self.null is not None)
        cell, clue, _ = self._variances(rivals)
        return (1 - 1 / rivals) / cell + 1 / (rivals * clue)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.bincount(self.kinds)[self.kinds, None]

    def _variances(self, rivals: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compute the covariance's eigenvalues: within a clue, within a kind, and of a kind."""
        share = np.minimum(FREE_CLUES / self._sizes, 1)
        cell = share * HYPOTHESIS_SD**2
        clue = cell + rivals * share * CLUE_SD**2
        return cell, clue, clue + rivals * self._sizes * KIND_SD**2


# On the gradient of the mean loss, in units of its curvature. Sampling error is far larger.
TOLERANCE = 1e-5
# Small problems go on to rounding error, so that equivalent inputs give the same weights.
FINE_TOLERANCE, SMALL = 1e-11, 300_000
ROUNDS, STEPS_PER_ROUND = 30, 150
# From this many log-likelihoods, and cases for each weight, early rounds read a share of the cases.
LARGE, CASES_PER_WEIGHT, SAMPLED_SHARE = 2 * 10**7, 20, 0.1

type Function = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Survey(NamedTuple):
    """The penalised loss around a point."""

    point: np.ndarray
    value: float
    gradient: np.ndarray
    scale: np.ndarray  # each variable's natural unit, inverted
    gap: float  # the largest step that the bounds allow, in those units
    doubt: np.ndarray  # of each case


@dataclass(frozen=True, eq=False)
class PenalisedLoss:
    """The mean penalised loss, as a function of variables that need only bounds.

    They are the weights themselves. With `unit_sum`, each column of them is divided by its sum.
    That keeps the minimum, adds no other, and still lets a weight be exactly 0.
    """

    entropy: CrossEntropy
    counts: np.ndarray
    ridge: float
    lasso: float
    unit_sum: bool
    by_kind: KindPenalty | None = None

    def weights(self, point: np.ndarray) -> np.ndarray:
        """Compute the weights that a point stands for."""
        return point / self._sums(point) if self.unit_sum else point

    def __call__(self, point: np.ndarray, slope: Slope | None = None) -> tuple[float, np.ndarray]:
        """Compute the value and the gradient, from the cross-entropy's `slope` if it is at hand."""
        w, size = self.weights(point), self.counts.sum()
        loss, gradient, *_ = slope or self.entropy(w, self.counts)
        pull = self.ridge * (w if self.by_kind is None else self.by_kind(w))
        value = (loss + (pull * w).sum() / 2 + self.lasso * w.sum()) / size
        gradient = (gradient + pull + self.lasso) / size
        if not self.unit_sum:
            return value, gradient
        # The sums are free to drift, so a spring holds them near 1.
        slack = (point.sum(axis=0) - 1) * self.entropy.bounds[1].any(axis=0)
        along = (gradient - (gradient * w).sum(axis=0)) / self._sums(point)
        return value + slack @ slack / 2, along + slack

    def survey(self, point: np.ndarray) -> Survey:
        """Measure all that a round of descent starts from."""
        slope = self.entropy(self.weights(point), self.counts, curved=True)
        stiffness = 1.0 if self.by_kind is None else self.by_kind.diagonal(point.shape[1])
        mean = (slope.curvature + self.ridge * stiffness) / self.counts.sum()
        scale = np.sqrt(mean + (1.0 if self.unit_sum else 1e-12))
        value, gradient = self(point, slope)
        step = point - np.clip(point - gradient / scale**2, *self.entropy.bounds)
        return Survey(point, value, gradient, scale, (abs(step) * scale).max(), slope.doubt)

    def start(self) -> np.ndarray:
        """Start from equal weights that sum to 1."""
        free = self.entropy.bounds[1] > 0
        return free / np.maximum(free.sum(axis=0), 1)

    @staticmethod
    def _sums(point: np.ndarray) -> np.ndarray:
        return np.maximum(point.sum(axis=0), 1e-100)


def minimise(
    objective: PenalisedLoss, report: Report, start: np.ndarray | None = None, fine: bool = True
) -> np.ndarray:
    """Find the best weights. Each round of L-BFGS-B takes its units from where the last ended."""
    lower, upper = objective.entropy.bounds
    goal = FINE_TOLERANCE if fine and objective.entropy.cases.values.size < SMALL else TOLERANCE
    point = objective.start() if start is None else start
    cases = np.count_nonzero(objective.counts)
    large = objective.entropy.cases.values.size >= LARGE and cases >= CASES_PER_WEIGHT * point.size
    # Only with `by_kind`, since another path would move other fits' weights within the tolerance.
    here = _approach_by_samples(objective, point, report) if large and objective.by_kind else None
    for _ in range(ROUNDS):
        (point, _, gradient, scale, gap, _), here = here or objective.survey(point), None
        if gap <= goal:
            break
        report("Learning weights", _share_done(gap, goal))
        function = objective if gap > TOLERANCE else _change_from(point, gradient, objective)
        point = _descend(
            function, point, scale, lower, upper, max(goal, TOLERANCE * (gap > TOLERANCE))
        )
    if gap > TOLERANCE:
        warn(
            f"The weights did not converge: the scaled gradient is {gap:.1g}, over {TOLERANCE:g}. "
            "Raise `ridge`, or look for clues with extreme log-likelihoods."
        )
    return objective.weights(point)


def best_ridge(
    objective: PenalisedLoss, ridges: Sequence[float], folds: int, report: Report
) -> float:
    """Choose the ridge whose weights best predict held-out cases."""
    truth, counts = objective.entropy.cases.truth, objective.counts
    # Dealing each hypothesis's cases out in turn balances the folds, and needs no seed.
    fold = pd.Series(truth).groupby([truth, counts > 0]).cumcount().to_numpy() % folds
    losses = dict.fromkeys(sorted(ridges, reverse=True), 0.0)
    for k in range(folds):
        report("Choosing the ridge", k / folds)
        training, weights = counts * (fold != k), None
        if not training.any():
            raise ValueError(
                "Each label has a single case, so none can be held out. Give a `ridge`."
            )
        for ridge in losses:
            trial = replace(objective, counts=training, ridge=ridge)
            weights = minimise(trial, silent, weights, fine=False)
            losses[ridge] += objective.entropy(weights, counts - training).loss
    return min(losses, key=lambda ridge: losses[ridge])


def _approach_by_samples(objective: PenalisedLoss, start: np.ndarray, report: Report) -> Survey:
    """Come near the minimum with few passes over all the cases, for as long as that pays.

    Cases whose class is beyond doubt hardly bend the loss. So each round minimises that of a
    sample of the doubtful ones, tilted to have the true gradient where the round starts.
    """
    bounds, counts = objective.entropy.bounds, objective.counts
    luck = np.random.default_rng(0).random(len(counts))
    rough = replace(objective, counts=counts * (luck < SAMPLED_SHARE / 2) / (SAMPLED_SHARE / 2))
    point = start
    for tolerance in (1e-2, 1e-3) if rough.counts.any() else ():
        point = _descend(rough, point, rough.survey(point).scale, *bounds, tolerance)
    here = objective.survey(point)
    for _ in range(ROUNDS):
        if here.gap <= TOLERANCE:
            break
        report("Learning weights", _share_done(here.gap, TOLERANCE))
        need = counts * np.sqrt(here.doubt + 1e-6)
        chance = np.minimum(SAMPLED_SHARE * np.count_nonzero(counts) * need / need.sum(), 1)
        sample = replace(objective, counts=counts / np.where(luck < chance, chance, np.inf))
        tilted, tolerance = _tilted(sample, counts.sum(), here), max(here.gap / 10, TOLERANCE)
        there = objective.survey(_descend(tilted, here.point, here.scale, *bounds, tolerance, 30))
        if not there.value < here.value:
            break
        here, last = there, here
        if here.gap > last.gap * 0.8:
            break
    return here


def _tilted(sample: PenalisedLoss, size: float, here: Survey) -> Function:
    factor = sample.counts.sum() / size
    tilt = here.gradient - factor * sample(here.point)[1]

    def tilted(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = sample(point)
        return factor * value + (tilt * (point - here.point)).sum(), factor * gradient + tilt

    return tilted


def _share_done(gap: float, goal: float) -> float:
    return float(np.clip(np.log(gap) / np.log(goal), 0, 1))


def _descend(
    function: Function,
    point: np.ndarray,
    scale: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    tolerance: float,
    steps: int = STEPS_PER_ROUND,
) -> np.ndarray:
    def scaled(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(x.reshape(scale.shape) / scale)
        return value, (gradient / scale).ravel()

    found = optimize.minimize(
        scaled,
        (point * scale).ravel(),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds((lower * scale).ravel(), (upper * scale).ravel()),
        options={
            "ftol": 0,
            "gtol": tolerance / 2,
            "maxiter": steps,
            "maxcor": 20,
            "maxls": 60,
        },
    )
    return np.clip(found.x.reshape(scale.shape) / scale, lower, upper)


def _change_from(origin: np.ndarray, slope: np.ndarray, function: Function) -> Function:
    """Near the minimum, values differ by less than their rounding. The trapezoid rule does not."""

    def change(point: np.ndarray) -> tuple[float, np.ndarray]:
        gradient = function(point)[1]
        return ((gradient + slope) * (point - origin)).sum() / 2, gradient

    return change
