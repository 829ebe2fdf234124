"""Reasons to doubt an estimate. Each gives the value, the threshold and the remedy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from arviz_stats.base import array_stats

from pymc_composite.density import Mode
from pymc_composite.evidence.estimate import Draws

# A run checks thousands of short chains, on which the usual 1.01 would be passed by chance alone.
MAX_R_HAT = 1.05
MIN_ESS = 100
# Beyond this the weights have no variance, and so no standard error.
MAX_PARETO_K = 0.5
# The shape of the tail is noise where no weight stands this far above the mean.
_HEAVY_WEIGHT = 8


def chain_diagnostics(draws: Draws) -> dict[str, Any]:
    """Give the worst R-hat and effective sample size, and the number of divergences."""
    series = np.moveaxis(draws.positions, -1, 0)
    # Chains that agree in location can still differ in spread.
    series = np.concatenate([series, abs(series - series.mean(axis=(1, 2), keepdims=True))])
    if series.shape[1] == 1:
        series = series[..., : series.shape[-1] // 2 * 2].reshape(len(series), 2, -1)
    diverging = draws.stats.get("diverging", np.False_) & ~draws.stats.get("at_wall", np.False_)
    return {
        "r_hat": float(array_stats.rhat(series, method="split").max()),
        "ess": float(array_stats.ess(series[: len(series) // 2], method="mean").min()),
        "divergences": int(diverging.sum()),
    }


def chain_doubts(diagnostics: dict[str, Any]) -> Iterator[str]:
    """Judge what `chain_diagnostics` gave."""
    if not diagnostics["r_hat"] <= MAX_R_HAT:
        yield (
            f"R-hat is {diagnostics['r_hat']:.3f}, above {MAX_R_HAT}: the chains disagree. Sample "
            "for longer, or use `method='smc'` if there are several modes."
        )
    if not diagnostics["ess"] >= MIN_ESS:
        yield (
            f"The effective sample size is {diagnostics['ess']:.0f}, below {MIN_ESS}. Raise "
            "`draws`, or reparameterise."
        )
    if diagnostics["divergences"]:
        yield (
            f"There were {diagnostics['divergences']} divergences, where there should be 0, so "
            "NUTS may have missed some of the mass. Reparameterise: non-centre any hierarchy."
        )


def pareto_k(log_weights: np.ndarray) -> float:
    """Give the tail index of importance weights, or -inf where they have no tail to speak of."""
    weights = np.exp(log_weights - log_weights.max()).ravel()
    if weights.mean() * _HEAVY_WEIGHT > 1:
        return -np.inf
    try:
        # ArviZ takes log-likelihoods, the negatives of log weights.
        return float(array_stats.psislw(-np.log(np.maximum(weights, 1e-300)))[1])
    except ValueError:  # too few distinct weights to fit
        return np.inf


def weight_doubts(k: float, remedy: str) -> Iterator[str]:
    """Judge what `pareto_k` gave."""
    if not k <= MAX_PARETO_K:
        yield f"Pareto k is {k:.2f}, above {MAX_PARETO_K}: a few points decide the value. {remedy}"


def undefined_doubts(count: int) -> Iterator[str]:
    """Report points at which the density is NaN or infinite."""
    if count:
        yield (
            f"The log density is NaN or +inf at {count} points near the posterior, where it should "
            "be at 0; they were taken as zero density. Bound the parameter, or return -inf there."
        )


def mode_doubts(mode: Mode) -> Iterator[str]:
    """Report a second mode, which neither NUTS nor a single proposal can be trusted to weigh."""
    if mode.rival is not None:
        yield (
            f"The posterior has several modes: a second one has about {np.exp(mode.rival):.2g} "
            "times the mass of the first, above 0.001. Use `method='smc'`."
        )


def split_undefined(log_density: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the values with -inf for NaN and +inf, and flags for where those were."""
    undefined = ~(log_density < np.inf)
    return np.where(undefined, -np.inf, log_density), undefined
