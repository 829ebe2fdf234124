"""Estimators of the evidence that are built on the posterior's mode, and need no MCMC.

With q the unnormalised posterior in d unconstrained dimensions, m its mode, and LLᵀ its inverse
curvature there:

- `laplace` gives log Z ≈ log q(m) + (d / 2) log 2π + log det L.
- `importance` corrects that, as the mean of q / g over points from a t distribution g with centre
  m and scale L. The points come in antithetic pairs, which cancels much of the effect of skew.
- `maximum` gives the maximum log-likelihood in place of an integral, for likelihood ratios.

The errors of `laplace` and `maximum` are unknown, and are reported as NaN.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import chdtri

from pymc_composite._density import (
    EXACT,
    MAX_PARETO_K,
    MIN_ESS,
    Density,
    find_maximum,
    find_mode,
    finite_start,
    has_jumps,
    pareto_k,
)
from pymc_composite.evidence.bridge import bridge
from pymc_composite.evidence.estimate import (
    BATCHES,
    Estimate,
    Settings,
    mode_doubts,
    split_undefined,
    undefined_doubts,
)
from pymc_composite.evidence.proposals import (
    heavy_tailed_log_density,
    points_per_batch,
    proposal_points,
)

# The proposal is refitted if a weight is this many times the mean, as with a skewed posterior, and
# if there are enough effective points per parameter to estimate a covariance.
_UNEVEN_WEIGHT = 8
_POINTS_PER_PARAMETER = 30


def laplace(density: Density, settings: Settings) -> Estimate:
    """Integrate the normal that matches the mode and curvature, in unconstrained space."""
    mode = find_mode(density, settings.rng("mode"), settings.chains, EXACT)
    if not mode.peaked or has_jumps(density, mode.position, mode.factor):
        raise ValueError(
            "The posterior has no peak to fit a normal to: its highest point is on a boundary, "
            "on a ridge, in a funnel or beside a jump. Use `method='bridge'`."
        )
    doubts = list(mode_doubts(mode))
    if not mode.regular:
        doubts.append(
            "The posterior is far from normal: one standard deviation from the mode, its log "
            "falls by less than 0.05 or more than 10. Use `method='bridge'`."
        )
    return Estimate(float(mode.log_mass), np.full(BATCHES, np.nan), "laplace", tuple(doubts))


def maximum(density: Density, settings: Settings) -> Estimate:
    """Maximise a likelihood in place of integrating it."""
    best = find_maximum(density, settings.rng("mode"), settings.chains)
    prior_scales = np.diag(finite_start(density, settings.rng("mode"))[1])
    if has_jumps(density, best.position, best.basis if best.shape == "peak" else prior_scales):
        raise ValueError(
            "The likelihood jumps, as at a change point, so no slope leads to its maximum. Use "
            "`method='smc'`, which integrates over the prior."
        )
    if not best.converged:
        raise ValueError(
            "The search for the maximum likelihood did not converge: it may be unbounded, or lie "
            "at an edge or a kink. Use `method='bridge'`, which integrates over the prior."
        )
    return Estimate(best.value, np.full(BATCHES, np.nan), "max")


@dataclass(frozen=True)
class _WeightedSample:
    """Antithetic points, of shape (2, batch, point, parameter), and their importance weights."""

    positions: np.ndarray
    log_weights: np.ndarray
    undefined: int

    @classmethod
    def of(
        cls, density: Density, centre: np.ndarray, factor: np.ndarray, count: int, seed: int
    ) -> Self:
        points = proposal_points(density.size, count, seed, True)
        offsets = points @ factor.T
        positions = centre + np.stack([offsets, -offsets])
        values, undefined = split_undefined(density(positions))
        log_weights = values - heavy_tailed_log_density(points) + np.log(np.diag(factor)).sum()
        # Far out in the proposal's tails, a NaN is only an overflow.
        near = undefined.any() and (points**2).sum(axis=-1) < chdtri(density.size, 1e-6)
        return cls(positions, log_weights, int((undefined & near).sum()))

    @cached_property
    def weights(self) -> np.ndarray:
        return np.exp(self.log_weights - self.log_weights.max())

    @property
    def ess(self) -> float:
        return float(self.weights.sum() ** 2 / (self.weights**2).sum())

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        points, weights = self.positions.reshape(self.weights.size, -1), self.weights.ravel()
        covariance = np.atleast_2d(np.cov(points.T, aweights=weights))
        return np.average(points, axis=0, weights=weights), np.linalg.cholesky(covariance)


def importance(density: Density, settings: Settings) -> Estimate:
    """Estimate by importance sampling, or by the bridge if the weights are too uneven.

    If a few weights dominate, the proposal is first refitted once to the weighted points.
    """
    mode = find_mode(density, settings.rng("mode"), settings.chains // 2 or 1)
    if not mode.regular:
        return bridge(density, settings, mode)

    settings.report("Importance sampling", 0.0)
    count = points_per_batch(settings.total_draws // 2)
    sample = _WeightedSample.of(
        density, mode.position, mode.factor, count, settings.stream_seed("points")
    )
    uneven = sample.weights.mean() * _UNEVEN_WEIGHT < 1
    if uneven and sample.ess >= _POINTS_PER_PARAMETER * density.size:
        sample = _WeightedSample.of(
            density, *sample.moments(), 2 * count, settings.stream_seed("refit")
        )

    k = pareto_k(sample.log_weights)
    if not (k <= MAX_PARETO_K and sample.ess >= MIN_ESS):
        fallback = bridge(density, settings, mode)
        return replace(fallback, diagnostics=fallback.diagnostics | {"pareto_k": k})

    batches = sample.weights.mean(axis=(0, 2))
    return Estimate(
        float(sample.log_weights.max() + np.log(batches.mean())),
        batches / batches.mean() - 1,
        "importance",
        (*mode_doubts(mode), *undefined_doubts(sample.undefined)),
        {"pareto_k": k, "ess": sample.ess, "draws": sample.weights.size},
    )
