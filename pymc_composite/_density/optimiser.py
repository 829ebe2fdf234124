"""The one optimiser: BFGS and then Newton's method, in a basis that follows the curvature.

SciPy's line searches give up at the first -inf, which is an ordinary value here, and their
tolerances depend on the units of the parameters and of the function.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_composite._density.curvature import Surface, height_unit, whiten

# The height that may be left to climb, as a share of `height_unit`.
ROUGH, FINE = 1e-2, 1e-9
_ROUNDING = 1e-14
_MAX_ROUNDS = 12
# A parameter that is exponentiated can cost a formula its digits between these sizes. Past them
# the result is smooth again, and wrong: a Student t's constant is then lost altogether.
_NOISY_FROM, _NOISY_TO, _NOISY_STRIDE = 11.0, 45.0, 3.0
_PULL = 0.1


class Iterate(NamedTuple):
    """A point on the way up, and the basis that is thought to whiten the curvature there."""

    position: np.ndarray
    value: float
    gradient: np.ndarray
    basis: np.ndarray

    @classmethod
    def at(cls, surface: Surface, position: np.ndarray, basis: np.ndarray) -> "Iterate":
        """Evaluate `surface`."""
        return cls(position, *surface.with_gradient(position), basis)

    @property
    def gain(self) -> float:
        """About twice the height that is left to climb, as a share of `height_unit`."""
        slope = self.gradient @ self.basis
        return float(slope @ slope) / height_unit(self.value)


@dataclass(frozen=True)
class Penalised:
    """A surface with a faint pull toward `centre`, which keeps a search off any endless plateau."""

    surface: Surface
    centre: np.ndarray
    scales: np.ndarray
    unit: float

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Give the value at each point along the last axis."""
        return self.surface(points) - self._penalty(points)[0]

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the value and the gradient at one point."""
        (value, gradient), (penalty, slope) = (
            self.surface.with_gradient(point),
            self._penalty(point),
        )
        return value - penalty, gradient - slope

    def _penalty(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z, pull = (points - self.centre) / self.scales, _PULL * self.unit
        return pull * np.log1p(z**2).sum(axis=-1) / 2, pull * z / (1 + z**2) / self.scales


def bfgs(
    surface: Surface,
    start: np.ndarray,
    basis: np.ndarray,
    tolerance: float,
    arrived: Callable[[Iterate], bool] | None = None,
) -> Iterate:
    """Climb until the gain falls below `tolerance`, or it has `arrived`, or it is stuck."""
    here, radius = Iterate.at(surface, start, basis), 3.0
    for _ in range(100 + 2 * start.size):
        slope, unit = here.gradient @ here.basis, height_unit(here.value)
        rise = float(slope @ slope)
        if not rise > max(tolerance * unit, _ROUNDING * abs(here.value)):
            break
        if arrived is not None and arrived(here):
            break
        first = min(1.0, radius * (unit / rise) ** 0.5)
        length, there = _line_search(surface, here, here.basis @ slope, rise, first)
        if there is None and (here.basis is basis or rise < 1e-6 * unit):
            break
        if there is None:  # what it has learned of the curvature may be what holds it back
            here = here._replace(basis=basis)
            continue
        # The update in product form (Brodlie, Gourlay and Greenstadt 1973).
        change, new = slope - there.gradient @ here.basis, here.basis
        if (bend := slope @ change) > 1e-12 * rise:
            turn = slope * (length / (rise * bend)) ** 0.5 - change / bend
            new = new + (new @ slope)[:, None] * turn
        here, radius = there._replace(basis=new), max(3, 3 * length * (rise / unit) ** 0.5)
    return here


def polish(surface: Surface, here: Iterate, tolerance: float, step: float) -> tuple[Iterate, bool]:
    """Climb, and measure the curvature, until they agree. Also tell whether it is definite."""
    for done in range(_MAX_ROUNDS):
        before = here
        here = bfgs(surface, here.position, here.basis, FINE)
        unit = height_unit(here.value)
        whitening = whiten(surface, here.position, here.basis, step * unit**0.5)
        measured = here._replace(basis=whitening.basis)
        here = _newton(surface, measured) if whitening.definite else measured
        moved = here.value - before.value > 1e-7 * unit or here.gain < 1e-2 * measured.gain
        # The first round may have been held back by a basis that was only a guess.
        if not measured.gain > tolerance or (done and not moved):
            break
    return here, whitening.definite


def _newton(surface: Surface, here: Iterate) -> Iterate:
    """Refine by the gradient, which stays precise where a large sum has lost its last digits."""
    for _ in range(3):
        if not 1e-20 < here.gain < 1e-3:
            break
        there = Iterate.at(
            surface, here.position + here.basis @ (here.gradient @ here.basis), here.basis
        )
        if not (there.gain < 1e-2 * here.gain and np.isfinite(there.value)):
            break
        here = there
    return here


def _line_search(
    surface: Surface, here: Iterate, direction: np.ndarray, rise: float, length: float
) -> tuple[float, Iterate | None]:
    """Find a step that meets the weak Wolfe conditions, or at least one that rises."""
    # No step may leap across the sizes at which rounding shows, so as to be seen there.
    size = abs(here.position)
    room = np.maximum(size, _NOISY_FROM) + _NOISY_STRIDE - np.sign(direction) * here.position
    longest = 1 / (abs(direction) / room * (size < _NOISY_TO)).max()
    rounding = _ROUNDING * abs(here.value)
    low, high, length = 0.0, np.inf, min(length, longest)
    best: tuple[float, Iterate | None] = 0.0, None
    for _ in range(30):
        there = Iterate.at(surface, here.position + length * direction, here.basis)
        slope, risen = there.gradient @ direction, there.value - here.value
        rises = 1e-4 * length * rise - rounding <= risen < np.inf and abs(slope) < np.inf
        if rises and _is_clear_of_rounding(surface, here, there):
            low, best = length, (length, there)
            if slope < 0.9 * rise or length >= longest:
                break
        else:
            high = length
        if low:
            length = min(3 * low, longest) if high == np.inf else (low + high) / 2
        else:
            parabola = rise * length / (rise * length - risen) / 2
            length *= min(max(parabola, 0.02), 0.5) if np.isfinite(risen) else 0.25
        if high < np.inf and (high - low) * rise < rounding:
            break
    return best


def _is_clear_of_rounding(surface: Surface, here: Iterate, there: Iterate) -> bool:
    """Tell whether the formulas still hold their digits, where a step may have cost them."""
    if (size := abs(there.position)).max() < _NOISY_FROM:
        return True
    grown = (
        (size > _NOISY_FROM) & (size < _NOISY_TO + 5) & (size // 0.5 > abs(here.position) // 0.5)
    )
    if not grown.any():
        return True
    bearable = min((there.value - here.value) / 10, 1e-5 * height_unit(there.value))
    # Most often two more values lie on the parabola that the value and the slope begin.
    near, far = surface(there.position + np.outer([1e-4, 2e-4], grown)) - there.value
    if abs(far - 4 * near + 2e-4 * there.gradient @ grown) < bearable / 10:
        return True
    # High differences leave only the noise (Moré and Wild 2011).
    values = surface(there.position + np.outer(np.linspace(0, 0.01, 16), grown))
    noise = np.ptp(np.diff(values, 6)) / 2**6
    # An edge nearby shows as NaN, and is no rounding.
    return not noise > max(bearable, _ROUNDING * abs(values).max())
