"""Climb a log density.

SciPy's line searches give up at the first -inf, which is an ordinary value here, and a step of
theirs costs several times the density itself.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_composite.density.program import Density


@dataclass(frozen=True)
class Climb:
    """Where a climb ended."""

    position: np.ndarray
    value: float
    gain: float  # about twice the height that is left to climb
    covariance: np.ndarray  # a rough inverse of the curvature


def climb(
    density: Density,
    position: np.ndarray,
    covariance: np.ndarray,
    tolerance: float,
    arrived: Callable[[np.ndarray], bool] | None = None,
) -> Climb:
    """Run BFGS until the gain falls below `tolerance`, or it has `arrived`, or it is stuck."""
    value, gradient = density.with_gradient(position)
    gain = np.inf
    for _ in range(200 + 2 * position.size):
        direction = covariance @ gradient
        gain = float(gradient @ direction)
        if not gain > tolerance or (arrived is not None and arrived(position)):
            break
        found = _line_search(density, position, value, direction, gain)
        if found is None:
            break
        step, value, new_gradient = found
        change = gradient - new_gradient
        position, gradient = position + step, new_gradient
        if (curvature := step @ change) > 0:
            moved = covariance @ change / curvature
            half = step[:, None] * (step * ((1 + change @ moved) / (2 * curvature)) - moved)
            covariance = covariance + half + half.T
    return Climb(position, value, gain, covariance)


def _line_search(
    density: Density, position: np.ndarray, value: float, direction: np.ndarray, gain: float
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """Find a step that meets the weak Wolfe conditions, or at least one that rises."""
    low, high, best = 0.0, np.inf, None
    length = min(1.0, 3 / gain**0.5)
    for _ in range(40):
        step = length * direction
        new_value, gradient = density.with_gradient(position + step)
        slope = gradient @ direction
        if not (value + 1e-4 * length * gain <= new_value < np.inf and abs(slope) < np.inf):
            high = length
        else:
            best = step, new_value, gradient
            if slope < 0.9 * gain:
                break
            low = length
        length = 3 * low if high == np.inf else (low + high) / 2 if low else high / 4
    return best
