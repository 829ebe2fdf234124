"""The marginal likelihood near one position, and its derivatives there by differences."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pymc_composite._density import slopes_along
from pymc_composite.calibration.effects.marginal import Conditional, Marginal
from pymc_composite.calibration.leverage import pieced_together

AT_EDGE = (
    "The likelihood has an edge near its highest point, as when its support depends on a "
    "parameter, or a link lets a mean leave its range. Use a link such as the log."
)


@dataclass(frozen=True)
class LocalLikelihood:
    """A *move* is a step along each of the `axes`, which are directions of the `columns`."""

    marginal: Marginal
    centre: Conditional
    columns: np.ndarray
    axes: np.ndarray  # (column, axis)
    regression: np.ndarray  # (nested effect, axis)
    curvature: np.ndarray  # see `Marginal.derivatives`

    @classmethod
    def of(
        cls, marginal: Marginal, centre: Conditional, columns: np.ndarray, axes: np.ndarray
    ) -> Self:
        """Measure how the nested effects follow."""
        return cls(marginal, centre, columns, axes, *marginal.derivatives(centre, columns, axes))

    def offset(self, move: np.ndarray) -> np.ndarray:
        """Give a move as a change of the position, in which the nested effects follow."""
        offset = np.zeros(len(self.centre.position))
        offset[self.columns] = self.axes @ move
        if self.marginal.blocks is not None:
            offset[self.marginal.blocks.columns] = self.regression @ move
        return offset

    def moved(self, move: np.ndarray) -> Conditional:
        """Give the position after a move."""
        return self.centre._replace(position=self.centre.position + self.offset(move))

    def settled(self, move: np.ndarray) -> Conditional:
        """Do so for a long move, after which the effects' mode must be found again."""
        return self.marginal.mode(*self.moved(move)[:2])

    def terms(self, near: Conditional) -> np.ndarray:
        """Give each unit's term."""
        return self.marginal.terms(near, self._needs_quadrature)

    def has_peak(self, move: np.ndarray) -> bool:
        """Tell whether the likelihood is still falling, both ways, at three and six such moves."""
        heights = [self.terms(self.settled(k * move)).sum() for k in (3, 6, -3, -6)]
        return not (heights[1] > heights[0] - 1 or heights[3] > heights[2] - 1)

    def expansion(
        self, directions: np.ndarray, steps: np.ndarray, pool: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give the slopes and minus the Hessian of pooled terms, along columns of `directions`."""
        top, size = 2 * pool(self.terms(self.centre)), len(steps)

        def terms(multiples: np.ndarray) -> np.ndarray:
            return pool(self.terms(self.moved((directions * steps) @ multiples)))

        def falls(rows: np.ndarray) -> np.ndarray:
            return np.transpose([top - terms(row) - terms(-row) for row in rows])

        for _ in range(8):
            if np.isfinite(hessians := pieced_together(falls, size)).all():
                slopes = slopes_along(terms, np.zeros(size), np.eye(size), 1)
                return slopes / steps, hessians / np.outer(steps, steps)
            steps = steps / 4  # they left the range that the family allows
        raise ValueError(AT_EDGE)

    @cached_property
    def _needs_quadrature(self) -> bool:
        return not self.marginal.is_normal(self.centre)
