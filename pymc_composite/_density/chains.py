"""Draws in unconstrained space, and the reasons to doubt them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from arviz_stats.base import array_stats

# A run checks thousands of short chains, on which the usual 1.01 would be passed by chance alone.
MAX_R_HAT = 1.05
MIN_ESS = 100
# Beyond this importance weights have no variance, and so no standard error.
MAX_PARETO_K = 0.5
# The shape of the tail is noise where no weight stands this far above the mean.
_HEAVY_WEIGHT = 8


@dataclass(frozen=True)
class Chains:
    """Posterior draws."""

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
        """Give each value, threshold and remedy. `for_modes` is what the caller can offer."""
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
    """Give the tail index of importance weights, or -inf where they have no tail to speak of."""
    weights = np.exp(log_weights - log_weights.max()).ravel()
    if weights.mean() * _HEAVY_WEIGHT > 1:
        return -np.inf
    try:
        # ArviZ takes log-likelihoods, the negatives of log weights.
        return float(array_stats.psislw(-np.log(np.maximum(weights, 1e-300)))[1])
    except ValueError:  # too few distinct weights to fit
        return np.inf
