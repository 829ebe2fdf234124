"""Hold draws in unconstrained space, check their convergence, and fit a normal to them.

The checks are ArviZ's split R-hat and effective sample size, the number of divergences and, for
importance weights, Pareto k (Vehtari, Simpson, Gelman, Yao and Gabry 2024, "Pareto smoothed
importance sampling"). The weights have a finite variance only if k < 0.5. They are used here
unsmoothed and with a standard error, so the limit is 0.5, and not the 0.7 of smoothed weights.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from arviz_stats.base import array_stats

# A run checks thousands of short chains, on which the usual 1.01 would be passed by chance alone.
MAX_R_HAT = 1.05
MIN_ESS = 100
# Beyond this, importance weights have infinite variance, and their mean has no standard error.
MAX_PARETO_K = 0.5
# Pareto k is only noise unless some weight is at least this many times the mean.
_HEAVY_WEIGHT = 8

_SHRINKAGES = np.array([1e-9, 1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0])


@dataclass(frozen=True)
class Chains:
    """Posterior draws in unconstrained space, with the sampler's statistics."""

    positions: np.ndarray  # (chain, draw, parameter)
    stats: dict[str, np.ndarray] = field(default_factory=dict)  # (chain, draw)

    @property
    def rows(self) -> np.ndarray:
        """The positions, with the chains end to end."""
        return self.positions.reshape(-1, self.positions.shape[-1])

    @cached_property
    def diagnostics(self) -> dict[str, Any]:
        """The worst R-hat and effective sample size, and the number of divergences."""
        series = np.moveaxis(self.positions, -1, 0)
        # Chains that agree in location can still differ in spread.
        series = np.concatenate([series, abs(series - series.mean(axis=(1, 2), keepdims=True))])
        if series.shape[1] == 1:
            series = series[..., : series.shape[-1] // 2 * 2].reshape(len(series), 2, -1)
        diverging = self.stats.get("diverging", np.False_) & ~self.stats.get("at_wall", np.False_)
        return {
            "r_hat": float(array_stats.rhat(series, method="split").max()),
            "ess": float(array_stats.ess(series[: len(series) // 2], method="mean").min()),
            "divergences": int(diverging.sum()),
        }

    def doubts(self, for_modes: str = "look for several modes") -> list[str]:
        """Describe each failed check, with its value, threshold and remedy.

        `for_modes` is the remedy that the caller can offer for several modes.
        """
        r_hat, ess, divergences = self.diagnostics.values()
        doubts = []
        if not r_hat <= MAX_R_HAT:
            doubts.append(
                f"R-hat is {r_hat:.3f}, above {MAX_R_HAT}: the chains disagree. Sample for longer, "
                f"or {for_modes}."
            )
        if not ess >= MIN_ESS:
            doubts.append(
                f"The effective sample size is {ess:.0f}, below {MIN_ESS}. Raise `draws`, or "
                "reparameterise."
            )
        if divergences:
            doubts.append(
                f"There were {divergences} divergences, where there should be 0, so NUTS may have "
                "missed some of the mass. Reparameterise: non-centre any hierarchy."
            )
        return doubts


def pareto_k(log_weights: np.ndarray) -> float:
    """Estimate the Pareto shape of importance weights, or return -inf if none is large."""
    weights = np.exp(log_weights - log_weights.max()).ravel()
    if weights.mean() * _HEAVY_WEIGHT > 1:
        return -np.inf
    try:
        # ArviZ takes log-likelihoods, the negatives of log weights.
        return float(array_stats.psislw(-np.log(np.maximum(weights, 1e-300)))[1])
    except ValueError:  # too few distinct weights to fit
        return np.inf


def fit_normal(points: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a normal to draws, and return its mean and its covariance's Cholesky factor.

    Few draws give noisy correlations, so these are shrunk toward those of the covariance whose
    Cholesky factor is `basis`. The amount of shrinkage is chosen by two-fold cross-validation.
    """
    mean = points.mean(axis=0)
    white = np.linalg.solve(basis, (points - mean).T).T
    scale = white.std(axis=0, ddof=1)
    if not (scale > 0).all():
        raise ValueError("A parameter never moves in the draws. Check the sampler's run.")
    white /= scale
    first, second = np.array_split(white, 2)
    shrinkage = _SHRINKAGES[np.argmin(_losses(first, second) + _losses(second, first))]
    correlation = (1 - shrinkage) * _second_moment(white) + shrinkage * np.eye(len(mean))
    return mean, basis @ (scale[:, None] * np.linalg.cholesky(correlation))


def _losses(fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Compute the held-out normal deviance under each amount of shrinkage."""
    variances, axes = np.linalg.eigh(_second_moment(fitted))
    shrunk = np.outer(1 - _SHRINKAGES, np.maximum(variances, 0)) + _SHRINKAGES[:, None]
    return (np.log(shrunk) + ((held_out @ axes) ** 2).mean(axis=0) / shrunk).sum(axis=1)


def _second_moment(points: np.ndarray) -> np.ndarray:
    return points.T @ points / len(points)
