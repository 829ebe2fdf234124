"""Draws of the baseline hazard of a Cox model, given the log hazards of one posterior draw.

The cumulative baseline rises at each event time by about (events) / Σ risk, which is Breslow's
estimate, or by Efron's analogue. If the rows are independent, each step is that estimate times an
independent Gamma variable of mean 1 and variance 1 / (events). So it is Gamma(events, Σ risk).

With clusters the steps depend on each other, and on the coefficients. So each cluster's rows are
reweighted by one Gamma variable, as in a Bayesian bootstrap, and the steps are computed anew. To
first order that adds Σ_c (ξ_c - 1) M_c to the baseline, for the multipliers ξ and each cluster's
influence M_c on it, whose variance is the sandwich's. Three things complete it:

- The same multipliers would move the score by Σ_c (ξ_c - 1) U_c. They are tilted until that offsets
  the score at the draw, which gives the baseline its covariance with the coefficients.
- A multiplier cancels where its cluster is most of the risk set. There the step keeps that share of
  its own Gamma variance.
- The multipliers' variance is a little over 1, to allow for few clusters as Student's t does.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_composite._data.labels import membership
from pymc_composite._numerics.jit import vectorised
from pymc_composite.analysis.cox_left_out import (
    ENTERS,
    FAILS,
    KIND,
    ROW,
    TIME,
    changes_by_cluster,
)
from pymc_composite.calibration.leverage import first_order_df, t_ratio
from pymc_composite.likelihoods.cox_density import CoxTerms, event_times, tie_means
from pymc_composite.likelihoods.risk_sets import COUNTED, EVENT, STOP

# The directions in which the log hazards vary are found from so many draws.
_DRAWS_FOR_DIRECTIONS = 40
_STEP = 1e-3  # in posterior standard deviations

# From the position of a draw to its log hazards.
type LogHazards = Callable[[int], np.ndarray]


@vectorised
def _log_steps(
    log_hazard: np.ndarray, weights: np.ndarray, sets: np.ndarray, options: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the logs of Breslow's steps, and of the factors that make them Efron's."""
    found = event_times(log_hazard, weights, sets, options)
    steps, factors = np.full(len(found.size), -np.inf), np.zeros(len(found.size))
    for t in np.flatnonzero(found.size):
        at_risk = found.at_risk[t] if found.logs else np.log(found.at_risk[t])
        steps[t] = np.log(found.weight[t]) - at_risk - found.shift
        factors[t] = np.log(tie_means(found.tied[t], found.size[t])[1])
    return steps, factors


@dataclass(frozen=True)
class Baseline:
    """The data of one clue, with its log hazards at each of `count` posterior draws."""

    log_hazards: LogHazards
    count: int
    weights: np.ndarray
    sets: np.ndarray
    options: np.ndarray

    def independent_steps(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield the log of every step at each draw, for independent rows."""
        for i in range(self.count):
            steps, factors = _log_steps(self.log_hazards(i), self.weights, self.sets, self.options)
            yield steps + factors + _log_gamma(self._step_variances, rng)

    def clustered_steps(self, codes: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield the log of every step at each draw of a fit calibrated for these clusters."""
        some = np.unique(np.linspace(0, self.count - 1, _DRAWS_FOR_DIRECTIONS).astype(int))
        draws = np.array([self.log_hazards(i) for i in some])
        draws -= draws.mean(axis=1, keepdims=True)
        centre, member = draws.mean(axis=0), membership(codes)
        expected = member @ (self.weights * self.sets[:, EVENT] - self._terms(centre)[1])
        df = first_order_df(expected[:, None])[0]
        # Fitting the baseline takes one part in df + 1, and dividing by Σ ξ takes as much again.
        variance = t_ratio(df) ** 2 * (df + 2) / df
        axes, targets = self._tilts(centre, draws - centre, member, df, variance, rng)
        left = self._step_variances * self._concentrations(centre, codes)

        for i, target in enumerate(targets):
            logs, log_hazard = _log_gamma(np.full(len(axes), variance), rng), self.log_hazards(i)
            logs += axes @ (target - np.expm1(logs) @ axes)
            weights = self.weights * np.exp(np.maximum(logs, -50))[codes]
            factors = _log_steps(log_hazard, self.weights, self.sets, self.options)[1]
            steps = _log_steps(log_hazard, weights, self.sets, 0 * self.options)[0]
            yield steps + factors + _log_gamma(left, rng)

    def _terms(self, log_hazard: np.ndarray) -> tuple[np.ndarray, ...]:
        return CoxTerms.run(log_hazard, self.weights, self.sets, self.options)

    @cached_property
    def _step_variances(self) -> np.ndarray:
        """The variance of each step over its square: Σw² / (Σw)² of its events, or 1 / Σ counts."""
        is_event = self.sets[:, EVENT] == 1
        times, weights = self.sets[is_event, STOP], self.weights[is_event]
        squares = np.bincount(times, weights if self.options[COUNTED] else weights**2)
        return squares / np.maximum(np.bincount(times, weights), 1e-150) ** 2

    def _tilts(
        self,
        centre: np.ndarray,
        deviations: np.ndarray,
        member: np.ndarray,
        df: float,
        variance: float,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find orthonormal axes of the clusters' scores, and each draw's ξ - 1 along them."""
        _, sizes, directions = np.linalg.svd(deviations, full_matrices=False)
        count = min(int((sizes > 1e-6 * sizes[0]).sum()), int(df / 2))
        if not count:
            return np.empty((member.shape[0], 0)), np.empty((self.count, 0))
        directions = directions[:count] * sizes[:count, None] / len(deviations) ** 0.5
        above, below = (
            np.array([self._terms(centre + h * x)[0] for x in directions]) for h in (_STEP, -_STEP)
        )
        scores = member @ (above - below).T / (2 * _STEP)
        axes, lengths, turn = np.linalg.svd(scores, full_matrices=False)
        kept = lengths > 1e-4 * lengths[0]
        totals = np.array(
            [directions @ self._terms(self.log_hazards(i))[1] for i in range(self.count)]
        )
        targets = (totals.mean(axis=0) - totals) @ turn[kept].T / lengths[kept]
        # Where a prior narrows the draws, noise brings the multipliers to their variance.
        spreads, turn = np.linalg.eigh(targets.T @ targets / self.count)
        targets = targets @ turn * np.sqrt(variance / np.maximum(spreads, variance))
        noise = rng.normal(0, np.sqrt(np.maximum(variance - spreads, 0)), targets.shape)
        return axes[:, kept] @ turn, targets + noise

    def _concentrations(self, log_hazard: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Sum the squares of the clusters' shares of each risk set."""
        sets = self.sets.copy()
        sets[:, STOP] += sets[:, EVENT]
        changes = changes_by_cluster(sets, codes)
        changes = changes[changes[:, KIND] != FAILS]
        # Risks are clipped so that the running sums keep their digits. The result is only a guide.
        risks = self.weights * np.exp(np.clip(log_hazard - np.median(log_hazard), -5, 5))
        moves = np.where(changes[:, KIND] == ENTERS, 1, -1) * risks[changes[:, ROW]]
        squares, totals = (
            np.bincount(changes[:, TIME], x).cumsum()[: len(self._step_variances)]
            for x in (np.diff(moves.cumsum() ** 2, prepend=0), moves)
        )
        return np.clip(squares / np.maximum(totals, 1e-150) ** 2, 0, 1)


def _log_gamma(variances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the logs of Gamma variables of mean 1."""
    variances = np.maximum(variances, 1e-12)
    return np.log(np.maximum(rng.gamma(1 / variances, variances), 1e-300))
