"""Maximise a log density by BFGS and Newton's method, and classify the point that is reached.

SciPy's optimisers do not serve here. Their line searches give up at the first -inf, which is an
ordinary value of a log density, and their tolerances depend on the units of the parameters and of
the function.

The inverse of the curvature H is held as a square root B, the *basis* (see `curvature`). With g the
gradient, a quasi-Newton step is BBᵀg, and convergence is judged by the squared Newton decrement
gᵀBBᵀg, which has no units and is about twice the distance in value from the maximum.

`bfgs` updates B from successive gradients. `polish` alternates that with measuring B by
differences. `maximum_near` then tells a proper peak from a boundary, a ridge or a kink.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from pymc_composite._density.curvature import (
    MAX_INFLATION,
    STEP,
    Differentiable,
    conditional_scales,
    curvature,
    inflation,
    value_scale,
    whiten,
)

# Tolerances for `Iterate.decrement`.
ROUGH, FINE = 1e-2, 1e-9
_ROUNDING = 1e-14  # the relative rounding error of a log density
_MAX_ROUNDS = 12
# Formulas of exp(x) can lose their accuracy for |x| between the first two of these: a Student t's
# constant becomes noisy as log ν grows. Beyond them it is smooth again, but wrong. So steps in this
# range are no longer than the third, and each is checked for noise.
_NOISY_FROM, _NOISY_TO, _NOISY_STRIDE = 11.0, 45.0, 3.0
_PENALTY_WEIGHT = 0.1

# With a step this many times the usual one, a kink shows far less curvature and a ridge far more.
_WIDER_STEP = 20


class Iterate(NamedTuple):
    """A point of the search, with the current estimate B of the inverse curvature's root."""

    position: np.ndarray
    value: float
    gradient: np.ndarray
    basis: np.ndarray

    @classmethod
    def at(cls, function: Differentiable, position: np.ndarray, basis: np.ndarray) -> "Iterate":
        """Evaluate `function` and its gradient at `position`."""
        return cls(position, *function.with_gradient(position), basis)

    @property
    def decrement(self) -> float:
        """The squared Newton decrement gᵀBBᵀg, relative to `value_scale`."""
        slope = self.gradient @ self.basis
        return float(slope @ slope) / value_scale(self.value)


@dataclass(frozen=True)
class Penalised:
    """A function plus a weak Cauchy log prior about `centre`.

    A likelihood can rise for ever along a plateau. The penalty keeps the first stage of a search
    from following it.
    """

    function: Differentiable
    centre: np.ndarray
    scales: np.ndarray
    unit: float

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Evaluate at many points, whose coordinates lie along the last axis."""
        return self.function(points) - self._penalty(points)[0]

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Evaluate the function and its gradient at one point."""
        (value, gradient), (penalty, slope) = (
            self.function.with_gradient(point),
            self._penalty(point),
        )
        return value - penalty, gradient - slope

    def _penalty(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z, weight = (points - self.centre) / self.scales, _PENALTY_WEIGHT * self.unit
        return weight * np.log1p(z**2).sum(axis=-1) / 2, weight * z / (1 + z**2) / self.scales


def bfgs(
    function: Differentiable,
    start: np.ndarray,
    basis: np.ndarray,
    tolerance: float,
    should_stop: Callable[[Iterate], bool] | None = None,
) -> Iterate:
    """Maximise by BFGS from `start`, with `basis` as the first guess at B.

    It stops when the decrement is below `tolerance`, when `should_stop` says so, or when no step
    increases the value.
    """
    here, radius = Iterate.at(function, start, basis), 3.0
    for _ in range(100 + 2 * start.size):
        slope, unit = here.gradient @ here.basis, value_scale(here.value)
        rise = float(slope @ slope)
        if not rise > max(tolerance * unit, _ROUNDING * abs(here.value)):
            break
        if should_stop is not None and should_stop(here):
            break
        first = min(1.0, radius * (unit / rise) ** 0.5)
        length, there = _line_search(function, here, here.basis @ slope, rise, first)
        if there is None and (here.basis is basis or rise < 1e-6 * unit):
            break
        if there is None:  # the updated basis may be at fault, so restart from the first one
            here = here._replace(basis=basis)
            continue
        # The BFGS update of B, in product form (Brodlie, Gourlay and Greenstadt 1973).
        change, new = slope - there.gradient @ here.basis, here.basis
        if (along := slope @ change) > 1e-12 * rise:
            update = slope * (length / (rise * along)) ** 0.5 - change / along
            new = new + (new @ slope)[:, None] * update
        here, radius = there._replace(basis=new), max(3, 3 * length * (rise / unit) ** 0.5)
    return here


def polish(
    function: Differentiable, here: Iterate, tolerance: float, step: float
) -> tuple[Iterate, bool]:
    """Alternate BFGS with measuring the curvature, until the decrement is below `tolerance`.

    Returns the last point, and whether the curvature there is positive definite. `step` is the
    length of the finite differences, in standard deviations.
    """
    for n_round in range(_MAX_ROUNDS):
        before = here
        here = bfgs(function, here.position, here.basis, FINE)
        unit = value_scale(here.value)
        whitening = whiten(function, here.position, here.basis, step * unit**0.5)
        measured = here._replace(basis=whitening.basis)
        here = _newton(function, measured) if whitening.definite else measured
        moved = (
            here.value - before.value > 1e-7 * unit or here.decrement < 1e-2 * measured.decrement
        )
        # The first round may have been held back by a basis that was only a guess.
        if not measured.decrement > tolerance or (n_round and not moved):
            break
    return here, whitening.definite


def _newton(function: Differentiable, here: Iterate) -> Iterate:
    """Take Newton steps judged by the gradient, which is more precise than a large sum's value."""
    for _ in range(3):
        if not 1e-20 < here.decrement < 1e-3:
            break
        there = Iterate.at(
            function, here.position + here.basis @ (here.gradient @ here.basis), here.basis
        )
        if not (there.decrement < 1e-2 * here.decrement and np.isfinite(there.value)):
            break
        here = there
    return here


def _line_search(
    function: Differentiable, here: Iterate, direction: np.ndarray, rise: float, length: float
) -> tuple[float, Iterate | None]:
    """Find a step that meets the weak Wolfe conditions, or at least increases the value.

    `rise` is the slope along `direction`, and `length` the first multiple of it to try. Returns the
    multiple and the new point, which is None if no step succeeded.
    """
    # No step may skip the range in which rounding noise can be detected.
    size = abs(here.position)
    room = np.maximum(size, _NOISY_FROM) + _NOISY_STRIDE - np.sign(direction) * here.position
    longest = 1 / (abs(direction) / room * (size < _NOISY_TO)).max()
    rounding = _ROUNDING * abs(here.value)
    low, high, length = 0.0, np.inf, min(length, longest)
    best: tuple[float, Iterate | None] = 0.0, None
    for _ in range(30):
        there = Iterate.at(function, here.position + length * direction, here.basis)
        slope, increase = there.gradient @ direction, there.value - here.value
        rises = 1e-4 * length * rise - rounding <= increase < np.inf and abs(slope) < np.inf
        if rises and _is_numerically_accurate(function, here, there):
            low, best = length, (length, there)
            if slope < 0.9 * rise or length >= longest:
                break
        else:
            high = length
        if low:
            length = min(3 * low, longest) if high == np.inf else (low + high) / 2
        else:
            parabola = rise * length / (rise * length - increase) / 2
            length *= min(max(parabola, 0.02), 0.5) if np.isfinite(increase) else 0.25
        if high < np.inf and (high - low) * rise < rounding:
            break
    return best


def _is_numerically_accurate(function: Differentiable, here: Iterate, there: Iterate) -> bool:
    """Tell whether the value at `there` is free of rounding noise, if a coordinate grew large."""
    if (size := abs(there.position)).max() < _NOISY_FROM:
        return True
    grown = (
        (size > _NOISY_FROM) & (size < _NOISY_TO + 5) & (size // 0.5 > abs(here.position) // 0.5)
    )
    if not grown.any():
        return True
    allowed_noise = min((there.value - here.value) / 10, 1e-5 * value_scale(there.value))
    # A cheap test first: two nearby values lie on one parabola with this value and slope.
    near, far = function(there.position + np.outer([1e-4, 2e-4], grown)) - there.value
    if abs(far - 4 * near + 2e-4 * there.gradient @ grown) < allowed_noise / 10:
        return True
    # High-order differences cancel a smooth function, and leave the noise (Moré and Wild 2011).
    values = function(there.position + np.outer(np.linspace(0, 0.01, 16), grown))
    noise = np.ptp(np.diff(values, 6)) / 2**6
    # A nearby edge of the support gives NaN, which does not count as noise.
    return not noise > max(allowed_noise, _ROUNDING * abs(values).max())


@dataclass(frozen=True)
class Maximum:
    """The point at which a search ended, and what kind of point it is.

    - "peak": a proper maximum, with positive definite curvature.
    - "boundary": the value keeps rising as some coordinates go to infinity.
    - "ridge": the value is constant along some direction, so the parameters are not identified.
    - "kink": anything else, such as a maximum at an edge of the support.
    """

    position: np.ndarray
    value: float
    basis: np.ndarray  # a square root of the inverse curvature, if this is a peak
    step: float  # the step for finite differences, as a multiple of the basis
    converged: bool  # the value can rise no further, though the point may be no peak
    shape: Literal["peak", "boundary", "ridge", "kink"]
    culprits: np.ndarray  # a mask of the coordinates that go to the boundary or along the ridge

    @property
    def differences(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The point, basis and step for finite differences, as `curvature` takes them."""
        return self.position, self.basis, self.step

    def fault(self, names: Callable[[np.ndarray], str]) -> str | None:
        """Explain why this is no peak, with the remedy, or return None if it is one.

        `names` turns a boolean mask of coordinates into their parameters' names.
        """
        if self.shape == "boundary":
            return (
                f"The optimum lies on the boundary, or at infinity: the likelihood keeps rising as "
                f"{names(self.culprits)} nears its limit. Fix that parameter, widen its range, or "
                "simplify the model."
            )
        if self.shape == "ridge":
            return (
                f"H is singular: the likelihood does not identify {names(self.culprits)}. Remove "
                "redundant parameters, and integrate out any latent values, for only the prior "
                "would pin them down."
            )
        if self.shape == "kink":
            return (
                "The optimiser did not converge. The likelihood may have a kink or an edge at its "
                "highest point, as when the support depends on a parameter. Otherwise give it a "
                "better start with `initvals`."
            )
        return None


def maximum_near(function: Differentiable, end: Iterate, tolerance: float) -> Maximum:
    """Finish the search from `end`, and classify the point.

    At a smooth peak the curvature does not depend on the step of the differences. So it is measured
    again with a wider step, and the two must agree within a factor of 2 in every direction.
    """
    no_coordinates, failures = np.zeros(len(end.position), dtype=bool), []
    for share in STEP, STEP / 30:  # the second serves a peak that is very flat and skewed
        end, definite = polish(function, end, tolerance, share)
        step = share * value_scale(end.value) ** 0.5
        found = Maximum(
            end.position,
            float(end.value),
            end.basis,
            step,
            end.decrement < 1e-4,
            "peak",
            no_coordinates,
        )
        wider = curvature(function, end.position, end.basis, _WIDER_STEP * step)
        values, axes = np.linalg.eigh(np.where(np.isfinite(wider), wider, np.eye(len(wider)) / 10))
        if definite and end.decrement < share**2 and values[0] > 0.5 and values[-1] < 2:
            return found
        # Find the coordinates of a ridge. A straight one has no curvature with the wider step, and
        # a curved one has too much.
        degenerate = (abs(values) < 1e-3) | (values > 2)
        loadings = abs(end.basis @ axes[:, degenerate]) / conditional_scales(end.basis)[:, None]
        culprits = inflation(end.basis) > MAX_INFLATION / 10
        culprits |= ~culprits.any() & (loadings > 0.05 * loadings.max(axis=0)).any(axis=1)
        if found.converged and culprits.any() and not _is_at_edge(function, end.position):
            failures.append(replace(found, shape="ridge", culprits=culprits))
        else:
            failures.append(replace(found, shape="kink", converged=False))
        if not (definite and values[-1] > 2):
            break
    if (unbounded := _unbounded_coordinates(function, end)).any():
        return replace(found, shape="boundary", culprits=unbounded)
    return failures[0]


def _is_at_edge(function: Differentiable, position: np.ndarray) -> bool:
    steps = 1e-6 * np.diag(1 + abs(position))
    return bool(np.isneginf(function(position + np.vstack([steps, -steps]))).any())


def _unbounded_coordinates(function: Differentiable, end: Iterate) -> np.ndarray:
    """Flag the coordinates whose growth does not lower the value, while shrinking them does."""
    reach = 1 + abs(end.position)
    uphill = end.basis @ (end.gradient @ end.basis) / reach
    together = np.nan_to_num([uphill / abs(uphill).max(), end.position / reach])
    # Try each coordinate alone, then several together, as when a regression separates its classes.
    for rays in np.diag(np.sign(end.position)), together[:1], together[1:]:
        values = function(end.position + np.multiply.outer([0, 0.1, -0.9], rays * reach))
        outward, inward = (values[0] - values[1:]) / value_scale(end.value)
        if (
            runs := (inward > 1e-6) & (outward < 1e-3 * np.minimum(inward, 1)) & (inward < np.inf)
        ).any():
            return (abs(rays[runs]) > 0.1).any(axis=0)
    return np.zeros(len(reach), dtype=bool)
