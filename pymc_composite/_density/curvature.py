"""Measure the curvature of a log density by central differences of its gradient.

The curvature H is minus the Hessian. Differences need no graph of second derivatives, which can
take minutes to compile, but they are accurate only if each step suits the function's scale in that
direction. Steps are therefore taken along the columns of a matrix B, the *basis*, which gives BᵀHB.
`whiten` corrects B until BᵀHB is the identity. Then BBᵀ = H⁻¹, so at a peak B is a square root of
the Laplace covariance, and each column is one standard deviation long.

Results are kept as B, and H is never formed. They are then independent of the parameters' units,
and nearly collinear parameters lose half as many digits, since B has the square root of H's
condition number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

# The step of the finite differences, in standard deviations.
STEP = 1e-3
# Beyond this `inflation`, parameters are collinear to within rounding error.
MAX_INFLATION = 1e10
_MAX_RESCALING = 1e4  # the most by which one pass of `whiten` stretches the basis
_MAX_PASSES = 7


class Differentiable(Protocol):
    """A function to be maximised, with its gradient."""

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Evaluate at many points, whose coordinates lie along the last axis."""

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Evaluate the function and its gradient at one point."""


@dataclass(frozen=True)
class Whitening:
    """A basis B in which the curvature BᵀHB is the identity, if the point is a peak.

    Otherwise some of its eigenvalues are -1, or are too small to measure.
    """

    basis: np.ndarray
    definite: bool  # whether H was shown to be positive definite; False too if `whiten` gave up


def value_scale(value: float) -> float:
    """Return the change in a log density of this `value` that counts as large.

    Tolerances are multiples of it. It is 1 for an ordinary log density. Where the clues' weights
    make the value less than 1, it is the value's size. Where the value is above 1e7, it is 1e-7 of
    that, so that tolerances stay above rounding error.
    """
    size = abs(value)
    return min(max(1.0, 1e-7 * size), size) if 1e-14 < size < np.inf else 1.0


def slopes_along(
    function: Callable[[np.ndarray], np.ndarray], at: np.ndarray, basis: np.ndarray, step: float
) -> np.ndarray:
    """Differentiate `function` along each column of `basis`, by central differences.

    The steps are `step` times the columns. The result has one more axis than the function's value,
    the last, which runs over the columns.
    """
    moves = np.ascontiguousarray(step * basis.T)
    above, below = (np.array([function(x) for x in points]) for points in (at + moves, at - moves))
    return np.moveaxis(above - below, 0, -1) / (2 * step)


def curvature(
    function: Differentiable, at: np.ndarray, basis: np.ndarray, step: float
) -> np.ndarray:
    """Compute BᵀHB, where B is `basis` and H is minus the Hessian at the point `at`.

    An entry is NaN if one of its steps reached a point of zero density.
    """

    def gradient(point: np.ndarray) -> np.ndarray:
        value, slope = function.with_gradient(point)
        return slope if abs(value) < np.inf else slope * np.nan

    matrix = -basis.T @ slopes_along(gradient, at, basis, step)
    return (matrix + matrix.T) / 2


def whiten(function: Differentiable, at: np.ndarray, basis: np.ndarray, step: float) -> Whitening:
    """Find a basis in which the curvature is the identity, starting from the guess `basis`.

    Each pass measures M = BᵀHB, and replaces B by B |M|^(-1/2), up to a rotation. It stops once a
    pass changes no length by more than a factor of e, since the steps then suited the function.
    """
    for n_pass in range(_MAX_PASSES):
        matrix = curvature(function, at, basis, step)
        if (undefined := ~np.isfinite(np.diag(matrix))).any() or not np.isfinite(matrix).all():
            # Steps left the support. Shorten those that did or, if that is unclear, all of them.
            basis = basis * np.where(undefined | ~undefined.any(), 1e-3, 1)
            continue
        # Scaling to a unit diagonal first keeps the smallest eigenvalues accurate.
        lengths = np.maximum(np.sqrt(abs(np.diag(matrix))), 1 / _MAX_RESCALING)
        values, axes = np.linalg.eigh(matrix / np.outer(lengths, lengths))
        correction = (axes / np.maximum(np.sqrt(abs(values)), 1 / _MAX_RESCALING)) / lengths[
            :, None
        ]
        rotation, sizes, _ = np.linalg.svd(correction)
        agrees = (abs(np.log(sizes)) < 1).all()
        # Along a curved ridge the curvature grows with the step, and a full correction would
        # overshoot. So the last passes, if still unsettled, apply only its square root.
        power = 1.0 if agrees or n_pass < _MAX_PASSES - 3 else 0.5
        basis = basis @ (rotation * np.minimum(sizes, _MAX_RESCALING) ** power)
        if inflation(basis).max() > MAX_INFLATION:
            break
        if agrees:
            return Whitening(basis, bool(values[0] > 0))
    return Whitening(basis, False)


def conditional_scales(basis: np.ndarray) -> np.ndarray:
    """Compute each coordinate's standard deviation given the others, under the covariance BBᵀ."""
    rows = np.linalg.norm(basis, axis=1)
    return rows / inflation(basis)


def inflation(basis: np.ndarray) -> np.ndarray:
    """Compute the ratio of each coordinate's marginal standard deviation to its conditional one.

    This is the square root of the variance inflation factor, under the covariance BBᵀ.
    """
    try:
        inverse = np.linalg.inv(basis / np.linalg.norm(basis, axis=1, keepdims=True))
    except np.linalg.LinAlgError:
        return np.full(len(basis), 1e16)
    return np.linalg.norm(inverse, axis=0)


def lower_triangular(basis: np.ndarray) -> np.ndarray:
    """Compute the Cholesky factor of BBᵀ by a QR decomposition, without forming BBᵀ."""
    upper = np.linalg.qr(basis.T, mode="r")
    return upper.T * np.sign(np.diag(upper))


def step_lengths(
    values: Callable[[np.ndarray], np.ndarray], at: np.ndarray, axes: np.ndarray, fall: float
) -> np.ndarray:
    """Find the length scale of a function f along each row v of `axes`, with no gradient.

    It is the t at which the second difference |f(x) - (f(x + tv) + f(x - tv)) / 2| equals `fall`,
    within a factor of 4. For a normal log density and a `fall` of 0.5, t is about one standard
    deviation. `values` evaluates f at many points, and x is `at`.
    """
    lengths, pending = np.ones(len(axes)), np.arange(len(axes))
    for _ in range(16):
        steps = lengths[pending, None] * axes[pending]
        found = values(at + np.vstack([0 * at, steps, -steps]))
        if not np.isfinite(found[0]):
            break
        ratio = abs(found[0] - found[1:].reshape(2, -1).mean(axis=0)) / fall
        ratio = np.where(np.isnan(ratio), np.inf, ratio)
        # A ratio of exactly 0 means a linear function, which has no scale to find.
        wrong = (ratio > 4) | ((ratio > 0) & (ratio < 1 / 4))
        pending = pending[wrong]
        lengths[pending] *= np.clip(ratio[wrong] ** -0.5, 0.1, 30)
        if not pending.size:
            break
    return lengths
