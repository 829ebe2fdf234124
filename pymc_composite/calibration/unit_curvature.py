"""Each unit's curvature at the maximum, by differences, and which parameters are scales.

The total Hessian at a maximum does not depend on how the parameters are transformed, but a single
unit's does: it gains that unit's score times the transform's second derivative. That part sums to 0
and is noise to any measure of leverage. So each coordinate is read along whichever path leaves less
of it: the unconstrained one, as for log σ or the logit of a probability, or the natural one, as for
a slope that its prior keeps positive.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_composite._density import Maximum
from pymc_composite.calibration.kinks import span_for
from pymc_composite.calibration.units import Units
from pymc_composite.calibration.variability import Variability

# With a larger error in its log, a parameter is too near 0 to be treated on the log scale.
_MOST_ERROR_OF_A_LOG = 0.5


@dataclass(frozen=True)
class UnitCurvature:
    """Directions are rows, in the basis of the maximum."""

    units: Units
    best: Maximum
    variability: Variability
    is_kinked: bool

    def along(self, directions: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each unit's curvature along each direction in turn."""
        steps, moves = self._moves(directions)
        detours = np.zeros_like(moves)
        if self.is_natural.any():
            detours = self._detours(moves) * self.is_natural
        for step, move, detour in zip(steps, moves, detours, strict=True):
            yield (self._falls(move) + self._slopes_along(detour)) / step**2

    @cached_property
    def slopes(self) -> np.ndarray:
        """The derivatives of each natural value along the unconstrained coordinates."""
        at = self.best.position
        return self.units.likelihood.natural_basis(at, np.eye(len(at)), self.units.arguments)

    @cached_property
    def is_natural(self) -> np.ndarray:
        """Flags for the coordinates that are read along their natural path."""
        return self._regressions < -1 / 2

    @cached_property
    def log_errors(self) -> np.ndarray:
        """The plain sandwich error of each coordinate that is a log, and 0 for the others."""
        basis = self.best.basis
        variances = ((basis @ self.variability.matrix) * basis).sum(axis=1)
        return np.sqrt(variances) * self.units.likelihood.is_positive

    @cached_property
    def is_scale(self) -> np.ndarray:
        """Flags for the logs of σ and its like, in a model that has other parameters too.

        A scale's score is a square less its mean, and its curvature a multiple of that square.
        """
        is_scale = self.units.likelihood.is_positive & (self._regressions > 1 / 2)
        return is_scale & (self.log_errors < _MOST_ERROR_OF_A_LOG) & (not is_scale.all())

    @cached_property
    def _regressions(self) -> np.ndarray:
        """Regress each coordinate's curvature on what the natural path would add to it.

        The slope is 2 for a normal's σ, 0 for a Poisson rate, and -1 for a positive coefficient.
        """
        _, moves = self._moves(np.linalg.inv(self.best.basis).T)
        found = np.zeros(len(moves))
        for k, (move, detour) in enumerate(zip(moves, self._detours(moves), strict=True)):
            # Where a transform is straight, only rounding is left.
            if abs(detour[k]) > 1e-7 * abs(move[k]) + 1e-13 * abs(self.best.position[k]):
                added = self._slopes_along(detour * (np.arange(len(moves)) == k))
                found[k] = self._falls(move) @ added / (added @ added) if added.any() else 0
        return found

    def _moves(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Choose the multiple of each direction to step by, and the move that this makes."""
        lengths = np.linalg.norm(directions, axis=1)
        steps = 10 * self.best.differences[2] / lengths
        if self.is_kinked:  # so far that each cluster has several kinks within reach
            variances = ((directions @ self.variability.matrix) * directions).sum(axis=1)
            steps = 2 * span_for(self.variability.count) * np.sqrt(variances) / lengths**2
        return steps, steps[:, None] * directions @ self.best.basis.T

    def _detours(self, moves: np.ndarray) -> np.ndarray:
        """Find the second difference of the natural values across each move, as a move."""
        at = self.best.position
        ends = np.vstack([at, at + moves, at - moves])
        values = self.units.likelihood.natural(ends, self.units.arguments)
        forward, back = np.split(values[1:] - values[0], 2)
        return (forward + back) @ self._inverse_slopes.T

    def _falls(self, move: np.ndarray) -> np.ndarray:
        at, top = self.best.position, self.units.scores(self.best).terms
        return 2 * top - self.units.terms(at + move) - self.units.terms(at - move)

    def _slopes_along(self, move: np.ndarray) -> np.ndarray:
        slopes = self.units.scores(self.best).slopes
        return slopes @ (self._whiten @ move) if move.any() else np.zeros(len(slopes))

    @cached_property
    def _whiten(self) -> np.ndarray:
        return np.linalg.inv(self.best.basis)

    @cached_property
    def _inverse_slopes(self) -> np.ndarray:
        lengths = np.linalg.norm(self.slopes, axis=0)
        return np.linalg.pinv(self.slopes / lengths) / lengths[:, None]
