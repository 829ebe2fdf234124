"""What fitting many fixed effects does to the other parameters.

Each effect is fitted from its own few rows, so its noise does not average out (Neyman and Scott's
incidental parameters). To first order it moves the others by the Newton step that their gradient
calls for, once that is averaged over the effects' sampling distribution. The step is 0 for the
coefficients of a normal or Poisson regression. For σ it is REML's correction, and for a logistic
regression it has the size of the coefficients' bias. A posterior, which integrates the effects out,
lies that step away from the maximum.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_composite._density import STEP, Differentiable, Maximum
from pymc_composite.calibration.fixed.absorb import Absorbed
from pymc_composite.calibration.units import Units

_PROBE = 0.01  # the length of the moves that measure the average, in errors
_MOST_USED = 0.9  # of the residuals, by the effects


@dataclass(frozen=True)
class Incidental:
    """The mean gradient that `count` effects cause, if each has the variance H⁻¹."""

    gradient: np.ndarray  # along the axes of `basis`
    basis: np.ndarray  # the directions that the clusters check
    count: int

    @classmethod
    def of(cls, units: Units, best: Maximum, checked: int, absorbed: Absorbed | None) -> Self:
        """Measure it for the absorbed effects, and for the lone axes that follow the `checked`."""
        end = len(best.position) - (absorbed.aliased_count if absorbed else 0)
        basis, lone = best.basis[:, :checked], list(best.basis[:, checked:end].T)
        scale = _PROBE * best.step / STEP
        gradient = _mean_gradient(
            units.likelihood.density(units.arguments), best.position, lone, scale
        )
        if absorbed is None:
            return cls(gradient @ basis, basis, len(lone))
        # The elements of one variable share no row, so one move serves them all.
        embed, count = absorbed.embed, len(lone) + int(absorbed.joint.block.is_finite.sum())
        whole = _mean_gradient(absorbed.density, embed.origin, absorbed.unit_moves(), scale)
        return cls((gradient + whole @ embed.slopes) @ basis, basis, count)

    def shift(self, variance: float) -> np.ndarray:
        """Compute the move of the position, for effects whose variance is that multiple of H⁻¹.

        If they use up a share x of the residuals, the first order takes x for -log(1 - x). So the
        step is enlarged by their ratio, which makes it exact for a normal's σ.
        """
        used = 2 * variance * (self.gradient @ self.gradient) / max(self.count, 1)
        used = np.clip(used, 1e-12, _MOST_USED)
        return self.basis @ self.gradient * variance * -np.log1p(-used) / used


def _mean_gradient(
    density: Differentiable, at: np.ndarray, moves: list[np.ndarray], scale: float
) -> np.ndarray:
    """Average the gradient's change, to second order, over independent normal `moves`."""
    total = np.zeros(len(at))
    here = density.with_gradient(at)[1] if moves else total
    for move in moves:
        total = total + sum(density.with_gradient(at + k * scale * move)[1] - here for k in (1, -1))
    return total / (2 * scale**2)
