"""The one measure of curvature: differences of the gradient, along the axes of a basis.

A *basis* is a matrix whose columns are steps. At a peak, the basis that makes the curvature the
identity is a square root of the covariance. Kept in that form, nothing depends on the units of the
parameters, and nearly collinear ones cost half as many digits as they would in a Hessian.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

# Differences are taken across this share of a standard deviation.
STEP = 1e-3
# Beyond this ratio of a parameter's error to its error given the others, rounding decides both.
MAX_INFLATION = 1e10
_MAX_ZOOM, _MAX_PASSES = 1e4, 7


class Surface(Protocol):
    """A function to be maximised."""

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Give the value at each point along the last axis."""

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the value and the gradient at one point."""


@dataclass(frozen=True)
class Whitening:
    """A basis along whose axes the curvature is 1, or else -1 or too small to measure."""

    basis: np.ndarray
    definite: bool  # it is 1 along every axis


def height_unit(value: float) -> float:
    """Give the fall that counts as large: 1, unless `value` is far smaller or its rounding near."""
    size = abs(value)
    return min(max(1.0, 1e-7 * size), size) if 1e-14 < size < np.inf else 1.0


def slopes_along(
    function: Callable[[np.ndarray], np.ndarray], at: np.ndarray, basis: np.ndarray, step: float
) -> np.ndarray:
    """Differentiate `function` along each axis of `basis`, which become its last axis."""
    moves = np.ascontiguousarray(step * basis.T)
    above, below = (np.array([function(x) for x in points]) for points in (at + moves, at - moves))
    return np.moveaxis(above - below, 0, -1) / (2 * step)


def curvature(surface: Surface, at: np.ndarray, basis: np.ndarray, step: float) -> np.ndarray:
    """Give minus the Hessian in the coordinates of `basis`. It has NaN beside zero density."""

    def gradient(point: np.ndarray) -> np.ndarray:
        value, slope = surface.with_gradient(point)
        return slope if abs(value) < np.inf else slope * np.nan

    matrix = -basis.T @ slopes_along(gradient, at, basis, step)
    return (matrix + matrix.T) / 2


def whiten(surface: Surface, at: np.ndarray, basis: np.ndarray, step: float) -> Whitening:
    """Measure the curvature in `basis`, and again in the basis that it gives, until they agree."""
    for done in range(_MAX_PASSES):
        matrix = curvature(surface, at, basis, step)
        if (blocked := ~np.isfinite(np.diag(matrix))).any() or not np.isfinite(matrix).all():
            basis = basis * np.where(blocked | ~blocked.any(), 1e-3, 1)
            continue
        # At a unit diagonal, the smallest eigenvalues keep their digits.
        lengths = np.maximum(np.sqrt(abs(np.diag(matrix))), 1 / _MAX_ZOOM)
        values, axes = np.linalg.eigh(matrix / np.outer(lengths, lengths))
        zoom = (axes / np.maximum(np.sqrt(abs(values)), 1 / _MAX_ZOOM)) / lengths[:, None]
        turn, sizes, _ = np.linalg.svd(zoom)
        agrees = (abs(np.log(sizes)) < 1).all()
        # Along a curved ridge the curvature grows with the step, and whole corrections overshoot.
        power = 1.0 if agrees or done < _MAX_PASSES - 3 else 0.5
        basis = basis @ (turn * np.minimum(sizes, _MAX_ZOOM) ** power)
        if inflation(basis).max() > MAX_INFLATION:
            break
        if agrees:
            return Whitening(basis, bool(values[0] > 0))
    return Whitening(basis, False)


def conditional_scales(basis: np.ndarray) -> np.ndarray:
    """Give the standard deviation of each coordinate, given all the others."""
    rows = np.linalg.norm(basis, axis=1)
    return rows / inflation(basis)


def inflation(basis: np.ndarray) -> np.ndarray:
    """Give each coordinate's standard deviation over that given all the others."""
    try:
        inverse = np.linalg.inv(basis / np.linalg.norm(basis, axis=1, keepdims=True))
    except np.linalg.LinAlgError:
        return np.full(len(basis), 1e16)
    return np.linalg.norm(inverse, axis=0)


def lower_triangular(basis: np.ndarray) -> np.ndarray:
    """Rotate a basis into the Cholesky factor of its covariance."""
    upper = np.linalg.qr(basis.T, mode="r")
    return upper.T * np.sign(np.diag(upper))


def step_lengths(
    values: Callable[[np.ndarray], np.ndarray], at: np.ndarray, axes: np.ndarray, fall: float
) -> np.ndarray:
    """Find the multiple of each row of `axes` over which a function bends by about `fall`."""
    lengths, pending = np.ones(len(axes)), np.arange(len(axes))
    for _ in range(16):
        steps = lengths[pending, None] * axes[pending]
        found = values(at + np.vstack([0 * at, steps, -steps]))
        if not np.isfinite(found[0]):
            break
        ratio = abs(found[0] - found[1:].reshape(2, -1).mean(axis=0)) / fall
        ratio = np.where(np.isnan(ratio), np.inf, ratio)
        # A flat function has no scale to find.
        wrong = (ratio > 4) | ((ratio > 0) & (ratio < 1 / 4))
        pending = pending[wrong]
        lengths[pending] *= np.clip(ratio[wrong] ** -0.5, 0.1, 30)
        if not pending.size:
            break
    return lengths
