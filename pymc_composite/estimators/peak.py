"""Whether a sampled evidence has a peak, and how far noise may have moved it."""

from collections.abc import Callable

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import logsumexp, softmax

from pymc_composite.estimators.profile import Anchor, Profile

# A step must lower the log evidence by well over its rounding, yet stay near the top.
_LEAST_FALL, _MOST_FALL = 1e-3, 2e-2
# A bounded variable that can change by this much in logs, at so little cost, is not pinned down.
_LONGEST_STEP = 1.5


def peak_errors(profile: Profile, anchor: Anchor, position: np.ndarray) -> np.ndarray:
    """Carry the noise in the slope over to the natural values. Give NaN if there is no peak."""
    log_weights = anchor.log_ratios(position)
    no_peak = np.full(profile.row(position).shape, np.nan)

    def fall(step: np.ndarray) -> float:
        return logsumexp(log_weights) - logsumexp(anchor.log_ratios(position + step))

    # A ridge shows only along its own axis, so the second pass takes the axes of the first.
    steps = np.eye(len(position)) / 100
    for last in False, True:
        steps = np.array([_rescaled(step, fall) for step in steps])
        curvature = np.array([[_bend(a, b, fall) for a in steps] for b in steps])
        if not np.isfinite(curvature).all():
            return no_peak
        values, axes = np.linalg.eigh(curvature)
        steps = steps if last else axes.T @ steps
    lowest = min(fall(step) for step in [*steps, *-steps])
    if (
        min(lowest, values[0]) < _LEAST_FALL / 20
        or (abs(steps) * profile.bounded > _LONGEST_STEP).any()
    ):
        return no_peak
    if profile.is_exact:
        return np.zeros_like(no_peak)

    slopes = [anchor.log_ratios(position + s) - anchor.log_ratios(position - s) for s in steps]
    change = np.array([profile.row(position + s) - profile.row(position - s) for s in steps])
    weights = softmax(log_weights) * log_weights.size
    moves = (weights * np.nan_to_num(slopes)).T @ np.linalg.solve(curvature, change)
    return np.nan_to_num(array_stats.mcse(moves, chain_axis=1, draw_axis=0))


def _rescaled(step: np.ndarray, fall: Callable[[np.ndarray], float]) -> np.ndarray:
    for _ in range(20):
        mean = (fall(step) + fall(-step)) / 2
        if _LEAST_FALL < mean < _MOST_FALL:
            break
        step = step * 3 if mean <= _LEAST_FALL else step / 2
    return step


def _bend(a: np.ndarray, b: np.ndarray, fall: Callable[[np.ndarray], float]) -> float:
    return fall(a + b) + fall(-a - b) - fall(a - b) - fall(b - a)
