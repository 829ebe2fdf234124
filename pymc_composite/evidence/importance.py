"""Importance sampling from a heavy-tailed Laplace fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import chdtri

from pymc_composite._density import MAX_PARETO_K, MIN_ESS, Density, find_mode, pareto_k
from pymc_composite.evidence import checks
from pymc_composite.evidence.bridge import bridge
from pymc_composite.evidence.estimate import Estimate, Settings
from pymc_composite.evidence.points import (
    heavy_tailed_log_density,
    points_per_batch,
    proposal_points,
)

# A skewed posterior has its mass away from its mode, and then a few weights decide the error.
_UNEVEN_WEIGHT = 8
_POINTS_PER_PARAMETER = 30


@dataclass(frozen=True)
class _Sample:
    """Opposite pairs of points, of shape (2, batch, point, parameter), and their weights."""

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
        values, undefined = checks.split_undefined(density(positions))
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
    """Weigh Sobol points, refit once if that helps, and hand bad weights over to the bridge."""
    mode = find_mode(density, settings.rng("mode"), settings.chains // 2 or 1)
    if not mode.regular:
        return bridge(density, settings, mode)

    settings.report("Importance sampling", 0.0)
    count = points_per_batch(settings.total_draws // 2)
    sample = _Sample.of(density, mode.position, mode.factor, count, settings.stream_seed("points"))
    uneven = sample.weights.mean() * _UNEVEN_WEIGHT < 1
    if uneven and sample.ess >= _POINTS_PER_PARAMETER * density.size:
        sample = _Sample.of(density, *sample.moments(), 2 * count, settings.stream_seed("refit"))

    k = pareto_k(sample.log_weights)
    if not (k <= MAX_PARETO_K and sample.ess >= MIN_ESS):
        fallback = bridge(density, settings, mode)
        return replace(fallback, diagnostics=fallback.diagnostics | {"pareto_k": k})

    batches = sample.weights.mean(axis=(0, 2))
    return Estimate(
        float(sample.log_weights.max() + np.log(batches.mean())),
        batches / batches.mean() - 1,
        "importance",
        (*checks.mode_doubts(mode), *checks.undefined_doubts(sample.undefined)),
        {"pareto_k": k, "ess": sample.ess, "draws": sample.weights.size},
    )
