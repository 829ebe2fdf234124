"""Maximise a likelihood that has effects by index, by Newton's method with sparse algebra.

With a the effects and φ the few other parameters, the effects' maximum follows φ with the slope
B = -H_aa⁻¹ H_aφ. The columns of W = (I, B) are then the directions of the profile likelihood, whose
curvature is the Schur complement S = WᵀHW, and a Newton step splits into one for φ along W and one
for the effects alone. HW is measured from the exact gradient, at two passes over the data for each
of φ. What it leaves in the effects' rows corrects B, so that W is refined at each iteration.

A parameter is *aliased* if the effects can undo any change in it, as with an intercept beside an
effect for every firm. That is an eigenvalue of 0 in S, and no fault: the rest are still estimated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_composite._density import STEP, Density, slopes_along, step_lengths, value_scale
from pymc_composite._pymc.progress import Report
from pymc_composite.calibration.fixed.indexed import EffectsCurvature, IndexedEffects
from pymc_composite.calibration.units import Units

_MAX_ITERATIONS = 100
_CONVERGED = 1e-11  # the Newton decrement
# Eigenvalues of S, over the curvature with the effects held still: the least that is not aliased,
# and the least that sets the length of a direction.
_ALIASED, _SHALLOWEST = 1e-12, 1e-8


@dataclass(frozen=True)
class Profile:
    """The directions W and the curvature S of the profile likelihood, at one position.

    Each column of W moves one parameter, by its error with all else held still.
    """

    directions: np.ndarray
    values: np.ndarray  # the eigenvalues of S, largest first
    axes: np.ndarray

    @property
    def is_aliased(self) -> np.ndarray:
        """Flags for the eigenvalues that are 0."""
        return abs(self.values) < _ALIASED

    @property
    def basis(self) -> np.ndarray:
        """Moves of the whole position along which S is the identity, or 0 if they are aliased."""
        lengths = np.where(self.is_aliased, _SHALLOWEST, abs(self.values)) ** -0.5
        return self.directions @ self.axes * lengths

    def remeasured(
        self,
        density: Density,
        at: np.ndarray,
        rows: np.ndarray,
        block: EffectsCurvature,
        unit: float,
    ) -> Self:
        """Measure S at a new position, and correct W. The effects are the `rows` of a position."""
        lengths = np.maximum(abs(self.values), _SHALLOWEST) ** -0.5
        moves = self.directions @ self.axes * lengths
        for step in STEP * unit**0.5 * np.array([1, 1e-2, 1e-4]):
            products = -slopes_along(lambda x: density.with_gradient(x)[1], at, moves, step)
            if np.isfinite(products).all():
                break
        products = np.nan_to_num(products)
        correction = -block.solve(products[rows])
        schur = moves.T @ products + products[rows].T @ correction
        moves[rows] += correction
        back = self.axes.T / lengths[:, None]
        directions, schur = moves @ back, back.T @ (schur + schur.T) @ back / 2
        held = abs(np.diag(schur)) + (directions[rows] * (block.matrix @ directions[rows])).sum(0)
        scale = np.minimum(np.where(held > 0, held, 1) ** -0.5, 30)
        values, axes = np.linalg.eigh(schur * np.outer(scale, scale))
        order = np.argsort(-abs(values))
        return type(self)(directions * scale, values[order], axes[:, order])

    def agrees_with(self, earlier: Self) -> bool:
        """Tell whether S has settled, and is positive but for any aliasing."""
        now, then = (np.maximum(x.values, _ALIASED) for x in (self, earlier))
        return bool((self.values > -_ALIASED).all() and np.allclose(now, then, rtol=0.05, atol=0))


@dataclass(frozen=True)
class JointMaximum:
    """The maximum over the effects and the other parameters together."""

    position: np.ndarray
    value: float
    profile: Profile
    block: EffectsCurvature


def maximise(
    units: Units, effects: Sequence[IndexedEffects], density: Density, report: Report
) -> JointMaximum | None:
    """Search from the initial point. Return None if the search does not converge."""
    at, steps = density.start, [1e-3] * len(effects)
    rows = np.concatenate([x.columns for x in effects])
    profile, decrement, is_slow = None, np.inf, True
    for done in range(_MAX_ITERATIONS):
        report("Maximising", 0.2 + 0.4 * done / (done + 4))
        for k, x in enumerate(effects if is_slow else ()):
            at, steps[k] = _climb(units, x, at, steps[k])
        value, gradient = density.with_gradient(at)
        block, unit = EffectsCurvature.at(units, effects, at, steps), value_scale(value)
        steps = [x.step for x in block.derivatives]
        if not (np.isfinite(gradient).all() and np.isfinite(block.matrix.data).all()):
            return None
        earlier = profile or _first_profile(units, at, rows)
        profile = earlier.remeasured(density, at, rows, block, unit)
        basis = profile.basis[:, ~profile.is_aliased]
        move = basis @ (gradient @ basis)
        move[rows] += block.solve(gradient[rows, None])[:, 0]
        before, decrement = decrement, gradient @ move / unit
        if abs(decrement) < _CONVERGED and profile.agrees_with(earlier):
            is_left = abs(gradient[rows][~block.is_finite]) > 1e-6 * unit
            return None if is_left.any() else JointMaximum(at, value, profile, block)
        # So near the top, rounding would decide a line search.
        length = 1.0 if abs(decrement) < 1e-4 else _line_search(units, at, move, value)
        at, is_slow = at + length * move, length != 1 or decrement > max(before / 4, 1e-4)
    return None


def _first_profile(units: Units, at: np.ndarray, rows: np.ndarray) -> Profile:
    """Guess that the effects do not follow the other parameters."""
    others = np.setdiff1d(np.arange(len(at)), rows)
    axes = np.zeros((len(others), len(at)))
    axes[np.arange(len(others)), others] = 1

    def heights(points: np.ndarray) -> np.ndarray:
        return np.array([units.terms(x).sum() for x in points])

    fall = value_scale(heights(at[None])[0]) / 2
    lengths = step_lengths(heights, at, axes * 1e-2, fall) * 1e-2 / np.sqrt(2 * fall)
    return Profile(axes.T * lengths, np.ones(len(others)), np.eye(len(others)))


def _line_search(units: Units, at: np.ndarray, move: np.ndarray, value: float) -> float:
    """Shorten a move until it goes uphill."""
    for length in 4.0 ** -np.arange(30):
        if units.terms(at + length * move).sum() > value:
            return length
    return 0.0


def _climb(
    units: Units, effects: IndexedEffects, at: np.ndarray, step: float
) -> tuple[np.ndarray, float]:
    """Move each effect toward its own maximum, by a Newton step with a line search of its own.

    One line search for all would go at the pace of the worst. An effect that has no maximum, such
    as that of a firm whose counts are all 0, is taken so far that its rows no longer matter.
    """
    terms = units.terms(at)
    found = effects.derivatives(units, at, terms, step)
    curvatures = effects.total(abs(found.curvatures))
    trial = effects.total(found.slopes) / np.where(curvatures > 0, curvatures, np.inf)
    best, move = effects.total(terms), np.zeros(len(trial))
    least, is_active = 1e-15 * abs(best).mean(), abs(trial) > found.step
    is_growing = is_active
    for done in range(30):
        if not is_active.any():
            break
        heights = effects.total(units.terms(effects.moved(at, np.where(is_active, trial, move))))
        gains = is_active & (heights > best + least)
        move, best = np.where(gains, trial, move), np.where(gains, heights, best)
        is_growing = is_growing if done else gains
        # A first step that gained is lengthened, and any other is shortened, while it pays.
        is_active = np.where(is_growing, gains, is_active & (gains | (move == 0)))
        trial = trial * np.where(is_growing, 3, 1 / 3)
        is_active &= abs(trial) > found.step
    return effects.moved(at, move), found.step
