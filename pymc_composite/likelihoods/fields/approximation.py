"""Approximate the log-likelihood of each place of a latent field by a quadratic.

The distribution may be any, so only its log density l is used. With h = √3 times the field's
posterior sd at a place, the slope at f is (l(f + h) - l(f - h))/2h, and the precision is
(2l(f) - l(f + h) - l(f - h))/h², or 0 if that is negative. These are the three-point Gauss-Hermite
averages of the derivatives over the posterior, so a kink does no harm. They are taken at the mean
of the whole field given its parameters, which Newton's method finds. The prior keeps that finite at
a count of 0 and for binary data, where a place's own likelihood has no peak.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from pymc_composite.likelihoods.fields.latent_variable import PlaceOrder, Quadratic
from pymc_composite.likelihoods.fields.operations import Sweeps

# From the field to the log-likelihood of each place.
type ByPlace = Callable[[np.ndarray], np.ndarray]

_LARGEST_SD = 1.0  # an average of exp f over a wider range would be all tail
_DRAWS = 4  # from which the field's sd is estimated
_NEWTON_STEPS, _HALVINGS, _LEAST_RISE = 50, 40, 0.1
_NUDGE = 1e-6


@dataclass(frozen=True)
class FieldPrior:
    """A field's prior at fixed parameters. Its methods take and return values by place."""

    mu: np.ndarray
    b: np.ndarray
    d: np.ndarray
    ordering: PlaceOrder

    @cached_property
    def root(self) -> sparse.csr_array:
        """The matrix R that turns residuals into standard normal values, so that Q = RᵀR."""
        (count, width), places = self.b.shape, self.ordering.places
        entries = np.column_stack([-self.b, np.ones(count)]) / np.sqrt(self.d)[:, None]
        columns = np.column_stack([places[self.ordering.neighbours], places])
        starts = np.arange(count + 1) * (width + 1)
        return sparse.csr_array((entries.ravel(), columns.ravel(), starts), (count, count))

    def solve(self, precision: np.ndarray, slope: np.ndarray) -> np.ndarray:
        """Compute (Q + W)⁻¹ slope by conjugate gradients, which the sweeps precondition."""
        shape, root, none = self.root.shape, self.root, np.zeros_like(slope)
        matrix = LinearOperator(shape, lambda x: root.T @ (root @ x) + precision * x, dtype=float)
        inverse = LinearOperator(shape, lambda x: self._swept(x, precision, none), dtype=float)
        return cg(matrix, slope, rtol=0.01, maxiter=30, M=inverse)[0]

    def sd(self, precision: np.ndarray) -> np.ndarray:
        """Estimate the field's posterior sd, roughly."""
        normal = np.random.default_rng(0).normal(size=(_DRAWS, len(precision)))
        return np.sqrt(np.mean([self._swept(0 * z, precision, z) ** 2 for z in normal], axis=0))

    def _swept(self, slope: np.ndarray, precision: np.ndarray, z: np.ndarray) -> np.ndarray:
        places, turns, neighbours, _ = self.ordering
        by_turn = np.zeros_like(z), slope[places], precision[places]
        return Sweeps.run(self.b, self.d, *by_turn, z, neighbours)[0][turns]


@dataclass(frozen=True)
class Averages:
    """The log-likelihood of each place, averaged over `width` to either side of the field."""

    log_likelihood: ByPlace
    width: np.ndarray

    def at(self, field: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compute the average, its slope, and minus its curvature."""
        low, middle, high = (self.log_likelihood(field + i * self.width) for i in (-1, 0, 1))
        is_inside = np.isfinite(low + middle + high)  # a place at an edge of its range says nothing
        rise, fall = (np.where(is_inside, x, 0) for x in (high - low, 2 * middle - high - low))
        return middle - fall / 6, rise / (2 * self.width), fall / self.width**2


def fitted_quadratic(
    log_likelihood: ByPlace, prior: FieldPrior, before: Quadratic
) -> tuple[Quadratic, np.ndarray]:
    """Find the quadratic by Newton's method from that `before`, and the width of its averages."""
    field, precision = before.centre, before.precision
    is_possible = np.isfinite(log_likelihood(field))

    def height(values: np.ndarray, at: np.ndarray) -> float:
        return values[is_possible].sum() - ((prior.root @ (at - prior.mu)) ** 2).sum() / 2

    for _ in range(_NEWTON_STEPS):
        width = np.sqrt(3) * np.minimum(prior.sd(precision), _LARGEST_SD)
        averages = Averages(log_likelihood, width)
        values, slope, curvature = averages.at(field)
        found = Quadratic(field, slope, precision := curvature.clip(min=0))
        gradient = slope - prior.root.T @ (prior.root @ (field - prior.mu))
        step, level = prior.solve(precision, gradient), height(values, field)
        if not step @ gradient > _LEAST_RISE:
            break
        tries = (field + step / 2**i for i in range(_HALVINGS))
        if (
            field := next((x for x in tries if height(averages.at(x)[0], x) > level), None)
        ) is None:
            break
    return found, width


def centre_shifts(
    log_likelihood_at: Callable[[np.ndarray], ByPlace],
    position: np.ndarray,
    columns: np.ndarray,
    centre: np.ndarray,
    width: np.ndarray,
) -> np.ndarray:
    """Compute how far each centre must move, per unit of a parameter, for its slope to stay.

    The parameters are those `columns` of the `position` that the distribution reads beside the
    field. For an intercept the answer is -1, and without it the two could hardly move.
    """

    def slope(at: np.ndarray, field: np.ndarray) -> np.ndarray:
        return Averages(log_likelihood_at(at), width).at(field)[1]

    shifts, nudge = np.zeros((len(centre), len(columns))), 1e-3 * width
    bend = (slope(position, centre - nudge) - slope(position, centre + nudge)) / (2 * nudge)
    inverse = bend / (bend**2 + (1e-3 * abs(bend).mean()) ** 2)  # 0 where the likelihood is flat
    for i, column in enumerate(columns):
        step = np.zeros(len(position))
        step[column] = _NUDGE * max(abs(position[column]), 1)
        change = slope(position + step, centre) - slope(position - step, centre)
        shifts[:, i] = inverse * change / (2 * step[column])
    return np.where(np.isfinite(shifts), shifts, 0)
