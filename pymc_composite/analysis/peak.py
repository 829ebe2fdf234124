"""The top of an evidence that has no gradient, and how far noise may have moved it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import logsumexp, softmax

from pymc_composite._density import FINE, ROUGH, bfgs, curvature, slopes_along, step_lengths
from pymc_composite.analysis.profile import ImportanceSample, Profile

# A step must lower the log evidence by well over its rounding, yet stay near the top.
_FALL = 5e-3
# A bounded variable that can change by this much in logs, at so little cost, is not pinned down.
_LONGEST_STEP = 1.5


@dataclass(frozen=True)
class Differenced:
    """A function whose gradient comes from differences along the axes of `basis`."""

    height: Callable[[np.ndarray], float]
    basis: np.ndarray
    step: float = 1.0

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Give the value at each point along the last axis."""
        return np.apply_along_axis(self.height, -1, points)

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the value and the gradient at one point."""
        slopes = slopes_along(self, point, self.basis, self.step)
        return self.height(point), np.linalg.solve(self.basis.T, slopes)

    def rescaled(self, at: np.ndarray) -> Self:
        """Give each axis the length over which the function falls by a little."""
        return replace(self, basis=self.basis * step_lengths(self, at, self.basis.T, _FALL))


def highest_point(height: Callable[[np.ndarray], float], start: np.ndarray) -> np.ndarray:
    """Climb twice, since the right length of a difference is known only near the top."""
    surface = Differenced(height, np.eye(len(start)) / 100, step=0.05)
    for tolerance in ROUGH, FINE:
        surface = surface.rescaled(start)
        start = bfgs(surface, start, surface.basis / np.sqrt(2 * _FALL), tolerance).position
    return start


def peak_errors(profile: Profile, draws: ImportanceSample, position: np.ndarray) -> np.ndarray:
    """Carry the noise in the slope over to the natural values. Give NaN if there is no peak."""
    no_peak = np.full(profile.row(position).shape, np.nan)
    surface = Differenced(lambda at: logsumexp(draws.log_ratios(at)), np.eye(len(position)) / 100)
    # A ridge shows only along its own axis, so the second pass takes the axes of the first.
    axes = np.eye(len(position))
    for _ in range(2):
        surface = replace(surface, basis=surface.basis @ axes).rescaled(position)
        bend = curvature(surface, position, surface.basis, 1.0)
        if not np.isfinite(bend).all():
            return no_peak
        values, axes = np.linalg.eigh(bend)
    steps = surface.basis.T
    lowest = surface(position) - surface(position + np.vstack([steps, -steps])).max()
    if min(lowest, values[0]) < _FALL / 100 or (abs(steps) * profile.bounded > _LONGEST_STEP).any():
        return no_peak
    if profile.is_exact:
        return np.zeros_like(no_peak)

    log_weights = draws.log_ratios(position)
    slopes, change = (
        slopes_along(function, position, surface.basis, 1.0)
        for function in (draws.log_ratios, profile.row)
    )
    weights = softmax(log_weights) * log_weights.size
    moves = (weights[..., None] * np.nan_to_num(slopes)) @ np.linalg.solve(bend, change.T)
    return np.nan_to_num(array_stats.mcse(moves, chain_axis=0, draw_axis=1))
