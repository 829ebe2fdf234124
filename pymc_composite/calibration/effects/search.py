"""Climb to the mode of the marginal posterior, by Laplace's approximation and BFGS."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from pymc_composite._density import bfgs, slopes_along
from pymc_composite._pymc.symbolic import is_log
from pymc_composite.calibration.effects.joint import weighted
from pymc_composite.calibration.effects.local import LocalLikelihood
from pymc_composite.calibration.effects.marginal import Conditional, Marginal
from pymc_composite.calibration.effects.matrices import inverse_root
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.effects.roles import sets_width

_MAX_CLIMBS = 8


@dataclass
class _Laplace:
    """The marginal posterior by Laplace's approximation, as a surface for the optimiser."""

    problem: EffectsProblem
    near: LocalLikelihood  # of the highest point so far, from which the effects are predicted
    highest: float = -np.inf

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda point: self._height(self.at(point)), -1, points)

    def at(self, point: np.ndarray) -> Conditional:
        near = self.near
        return near.settled(np.linalg.solve(near.axes, point - near.centre.position[near.columns]))

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        marginal, columns, axes = self.near.marginal, self.near.columns, self.near.axes
        if not np.isfinite(height := self._height(centre := self.at(point))):
            return -np.inf, np.zeros(len(point))
        near, origin = LocalLikelihood.of(marginal, centre, columns, axes), np.zeros(len(point))
        slopes = slopes_along(
            lambda move: np.array(self._height(near.moved(move))),
            origin,
            np.eye(len(point)),
            min(marginal.span, 0.5),
        )
        if height > self.highest:
            self.near, self.highest = near, height
        return height, np.linalg.solve(axes.T, slopes)

    def _height(self, near: Conditional) -> float:
        terms = self.near.marginal.terms(near, by_quadrature=False)
        return terms.sum() + self.problem.log_prior(near.position)


def tight_start(problem: EffectsProblem) -> np.ndarray:
    """Hold the effects tight at first. Under a wide prior they can run to a false mode."""
    joint, roles, marginal, point = problem.joint, problem.roles, problem.target, problem.point

    def fit_at(position: np.ndarray) -> float:
        terms = weighted(joint.terms(marginal.mode(position).position), marginal.weights)
        return np.nan_to_num(terms[joint.units].sum(), nan=np.inf, neginf=np.inf)

    for name in roles.spreads:
        is_positive = is_log(joint.flat.parts.transforms[name])
        if is_positive and (
            name in roles.multiplied or sets_width(joint, point, name, roles.nested)
        ):
            move = 2.0 * np.isin(np.arange(len(point)), joint.flat.spans[name])
            point = min(point - move, point + move, key=fit_at)  # it may be an sd or a precision
    return point


def climbed(
    problem: EffectsProblem, marginal: Marginal, columns: np.ndarray, count: int, start: np.ndarray
) -> tuple[Conditional, np.ndarray]:
    """Give a point near the mode, and triangular axes. The first `count` columns are scales."""
    centre, weights = marginal.mode(start), marginal.weights + problem.prior_weights
    for _ in range(_MAX_CLIMBS):
        point = centre.position[columns]
        lengths = problem.step_lengths(centre.position, columns, np.ones(len(columns)), weights)
        lengths[:count] = np.minimum(lengths[:count], 0.5)
        near = LocalLikelihood.of(marginal, centre, columns, np.diag(lengths))
        prior = problem.prior_derivatives(centre.position, columns, near.axes)[1]
        # The scales keep their lengths, since the joint density says little of their marginal.
        root = inverse_root(np.nan_to_num(near.curvature + prior)[count:, count:])
        turn = linalg.block_diag(np.eye(count), root)
        near = replace(near, axes=near.axes @ turn, regression=near.regression @ turn)
        surface = _Laplace(problem, near)
        top = bfgs(surface, point, near.axes, 1e-3)
        centre = surface.at(top.position)
        if np.linalg.norm(np.linalg.solve(top.basis, top.position - point)) < 3:
            break
    return centre, near.axes
