"""Estimate the evidence by Warp-III bridge sampling.

The unnormalised posterior q is centred, scaled and made symmetric, with a mean m and a Cholesky
factor L fitted to half of the draws. This keeps its integral Z, and brings it close to the standard
normal φ:

    q̃(z) = det L · (q(m + Lz) + q(m - Lz)) / 2.

With r = q̃ / φ, n₁ effective draws from the posterior and n₂ points from φ, the optimal bridge
estimate is the fixed point of

    Z = mean over points of r / (n₁r + n₂Z)  ÷  mean over draws of 1 / (n₁r + n₂Z).

The draws in this formula are the other half, since reusing those that fitted m and L biases Z.

See Meng and Wong (1996) for the bridge, and Meng and Schilling (2002) for the warp.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import log_expit

from pymc_composite._density import Chains, Density, Mode, find_mode, fit_normal, has_jumps, sample
from pymc_composite.evidence.estimate import (
    BATCHES,
    Estimate,
    Settings,
    mode_doubts,
    split_undefined,
    standard_error,
    undefined_doubts,
)
from pymc_composite.evidence.proposals import normal_log_density, points_per_batch, proposal_points
from pymc_composite.evidence.smc import smc

_TOLERANCE = 1e-10
# Two bridges on the same draws may differ by this many standard errors.
_MAX_MISFIT = 5
# Past this the two samples barely overlap, and the error is itself unreliable.
_MAX_MCSE = 0.2


def bridge(density: Density, settings: Settings, mode: Mode | None = None) -> Estimate:
    """Sample with NUTS, then bridge. NUTS cannot cross jumps, so leave those to SMC."""
    mode = mode or find_mode(density, settings.rng("mode"), settings.chains)
    if has_jumps(density, mode.position, mode.factor):
        return smc(density, settings, mode)
    result = bridge_draws(density, settings, sample(density, settings, mode), mode)
    return replace(result, doubts=(*mode_doubts(mode), *result.doubts))


def bridge_draws(
    density: Density, settings: Settings, draws: Chains, mode: Mode | None = None
) -> Estimate:
    """Fit the warp to the first half of each chain, and bridge with the second."""
    fitting, held_out = np.array_split(draws.positions, 2, axis=1)
    basis = mode.factor if mode is not None and mode.regular else np.eye(density.size)
    mean, factor = fit_normal(fitting.reshape(-1, density.size), basis)
    log_volume = np.log(np.diag(factor)).sum()

    def log_ratio(z: np.ndarray) -> tuple[np.ndarray, int]:
        offsets = z @ factor.T
        both, undefined = split_undefined(density(mean + np.stack([offsets, -offsets])))
        warped = np.logaddexp(*both) + log_volume - np.log(2)
        return warped - normal_log_density(z), int(undefined.sum())

    settings.report("Bridge", 0.0)
    count = points_per_batch(3 * held_out[..., 0].size)
    points = proposal_points(density.size, count, settings.stream_seed("points"), False)
    at_points, undefined_at_points = log_ratio(points)
    at_draws, undefined_at_draws = log_ratio((held_out - mean) @ np.linalg.inv(factor).T)
    if not np.isfinite(at_draws).all():
        raise ValueError("The model gives zero density to some of the draws. Pass its own draws.")
    if not np.isfinite(at_points).any():
        raise ValueError("The proposal fitted to the draws has missed the posterior's support.")

    ratios = _LogRatios(at_draws, at_points, _effective_size(at_draws))
    value, iterations, change = ratios.solve(settings.max_iterations)
    deviations = ratios.estimate(value)[1]
    diagnostics = draws.diagnostics | {
        "draws": draws.positions[..., 0].size,
        "iterations": iterations,
        "converged": change < _TOLERANCE,
        "undefined": undefined_at_points + undefined_at_draws,
    }
    doubts = (
        *draws.doubts("use `method='smc'` if there are several modes"),
        *undefined_doubts(diagnostics["undefined"]),
        *_bridge_doubts(ratios, value, iterations, change, float(standard_error(deviations))),
    )
    return Estimate(value, deviations, "bridge", doubts, diagnostics, draws)


@dataclass(frozen=True)
class _LogRatios:
    """The values of log r, at the posterior's draws and at the proposal's points."""

    at_draws: np.ndarray  # (chain, draw)
    at_points: np.ndarray  # (batch, point)
    effective_draws: float

    def solve(self, max_iterations: int) -> tuple[float, int, float]:
        """Iterate to the fixed point. Return log Z, the iterations taken and the last change."""
        value, change, iteration = float(np.median(self.at_draws)), np.inf, 0
        while iteration < max_iterations and not change < _TOLERANCE:
            top, bottom = self._terms(value)
            step = _log_mean(top) - _log_mean(bottom)
            value, change, iteration = value + step, abs(step), iteration + 1
            # The value itself is known only to its last digits.
            change = 0.0 if change < 4 * np.spacing(abs(value)) else change
        return value, iteration, change

    def estimate(self, guess: float) -> tuple[float, np.ndarray]:
        """Take one step of the iteration from `guess`. Return log Z and its batches' deviations."""
        top, bottom = self._terms(guess)
        above, below = _log_mean(top), _log_mean(bottom)
        from_points = np.exp(top - above).mean(axis=1) - 1
        terms = np.exp(bottom - below)
        from_draws = np.array([part.mean() for part in np.array_split(terms.ravel(), BATCHES)]) - 1
        # Batches of a chain are too short to show all its autocorrelation.
        if (naive := standard_error(from_draws)) > 0:
            from_draws *= terms.std() / np.sqrt(_effective_size(terms)) / naive
        return guess + above - below, from_points - from_draws

    def _terms(self, guess: float) -> tuple[np.ndarray, np.ndarray]:
        balance = np.log(self.effective_draws / self.at_points.size)
        top = log_expit(self.at_points - guess + balance) - balance
        return top, log_expit(guess - self.at_draws - balance)


def _bridge_doubts(
    ratios: _LogRatios, value: float, iterations: int, change: float, mcse: float
) -> Iterator[str]:
    if not change < _TOLERANCE:
        yield (
            f"The bridge did not converge: its step was {change:.2g} after {iterations} "
            f"iterations, above {_TOLERANCE}. Raise `max_iterations`."
        )
    if not mcse < _MAX_MCSE:
        yield (
            f"The error is {mcse:.2g}, above {_MAX_MCSE}: the proposal barely overlaps the "
            "posterior. Raise `draws`, or reparameterise to make the posterior more nearly normal."
        )
    # Every bridge has the same limit if, and only if, the draws follow this density.
    (low, low_batches), (high, high_batches) = map(ratios.estimate, (value - 1, value + 4))
    misfit = abs(high - low) / (standard_error(high_batches - low_batches) + 1e-9)
    if misfit > _MAX_MISFIT:
        yield (
            f"The draws do not follow this model: two bridges differ by {misfit:.1f} errors, above "
            f"{_MAX_MISFIT}. Use converged NUTS draws of this very model, with these data."
        )


def _log_mean(log_terms: np.ndarray) -> float:
    peak = log_terms.max()  # SciPy's `logsumexp` would cost more than the rest of the iteration
    return float(peak + np.log(np.exp(log_terms - peak).mean()))


def _effective_size(series: np.ndarray) -> float:
    ess = float(array_stats.ess(series - series.mean(), method="mean"))
    return ess if np.isfinite(ess) else series.size
