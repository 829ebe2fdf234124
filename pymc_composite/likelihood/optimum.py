"""The maximum of a likelihood, and what is wrong with it if it is not a proper peak."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_composite.density import Density, Mode, find_mode

# Below this eigenvalue, at unit diagonal, rounding decides the inverse of a matrix.
_SINGULAR = 1e-11


@dataclass(frozen=True)
class Optimum:
    """The best point found."""

    position: np.ndarray
    value: float
    fault: str | None  # with its remedy


def maximise(density: Density, owners: Callable[[np.ndarray], str]) -> Optimum:
    """Climb, and judge where that ends. `owners` names the parameters of flagged coordinates."""
    with np.errstate(all="ignore"):
        mode = find_mode(density, np.random.default_rng(0), by_mass=False)
        position, running = _newton(density, mode)
        running |= _at_limit(density, position)
        value = float(density(position))
        if running.any():
            fault = (
                f"The optimum lies on the boundary, or at infinity: the likelihood keeps rising as "
                f"{owners(running)} nears its limit. Fix that parameter, widen its range, or "
                "simplify the model."
            )
        elif not mode.converged:
            fault = (
                "The optimiser did not converge. The likelihood may have a kink or an edge at its "
                "highest point, as when the support depends on a parameter. Otherwise rescale the "
                "parameters, or set `initval`."
            )
        elif (level := flat_directions(_curvature(density, position, mode.factor))).any():
            fault = singular_hessian(owners(level))
        else:
            fault = None
    return Optimum(position, value, fault)


def singular_hessian(names: str) -> str:
    """Say that the data do not pin down these parameters."""
    return (
        f"H is singular: the likelihood does not identify {names}. Remove redundant parameters, "
        "and integrate out any latent values, for only the prior would pin them down."
    )


def flat_directions(matrix: np.ndarray) -> np.ndarray:
    """Flag the coordinates that keep a symmetric matrix from being safely positive definite."""
    scale = np.sqrt(np.maximum(np.diag(matrix), 0))
    if not (scale > 0).all() or not np.isfinite(matrix).all():
        return ~(scale > 0) | ~np.isfinite(matrix).all(axis=0)
    values, vectors = np.linalg.eigh(matrix / np.outer(scale, scale))
    return (abs(vectors[:, values < _SINGULAR]) > 0.05).any(axis=1)


def _newton(density: Density, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
    """Refine by the gradient, which stays precise where a large sum has lost its last digits.

    Also flag coordinates along which whole steps only shrink the slope, as they do toward a limit.
    """
    position, none = mode.position, np.zeros(density.size, dtype=bool)
    covariance, gradient = mode.factor @ mode.factor.T, density.with_gradient(position)[1]
    for _ in range(2 if mode.peaked else 0):
        step = covariance @ gradient
        after = density.with_gradient(position + step)[1]
        if not abs(after @ step) < 0.1 * (gradient @ step):
            long = abs(step) > 1e-3 * (1 + abs(position))
            return position, long if gradient @ step > 1e-20 else none
        position, gradient = position + step, after
    return position, none


def _at_limit(density: Density, position: np.ndarray) -> np.ndarray:
    """Flag coordinates that may go much further out at no cost, but not back."""
    top = density(position)
    outward = density(position + np.diag(position + 5 * np.sign(position)))
    inward = density(position - np.diag(position))
    return (outward > top - 1e-7) & (inward < top - 1e-4)


def _curvature(density: Density, position: np.ndarray, factor: np.ndarray) -> np.ndarray:
    steps = 1e-5 * np.minimum(np.linalg.norm(factor, axis=1), 1 + abs(position))
    slopes = [
        density.with_gradient(position - step)[1] - density.with_gradient(position + step)[1]
        for step in np.diag(steps)
    ]
    curvature = np.array(slopes) / steps[:, None]
    # Differences are noisy, so the diagonal gives up as much as could be noise.
    return (curvature + curvature.T) / 2 - 1e-9 * np.diag(np.diag(curvature))
