"""The mode of the marginal posterior, and a normal approximation of the posterior around it.

The likelihood's own maximum may put an sd at 0, so the search is made with the prior, which keeps
it off 0. BFGS on Laplace's approximation gets near the mode, and Newton's method with quadrature
finishes. One more Newton step, without the prior, estimates the likelihood's own maximum.

The posterior of a coefficient is wider than H⁻¹, since it averages over τ. A sum over a few values
of each scale gives that width, as in INLA (Rue, Martino and Chopin 2009).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, special

from pymc_composite._data.memory import require_memory
from pymc_composite._density import bfgs, slopes_along
from pymc_composite._pymc.symbolic import is_log
from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.effects.joint import weighted
from pymc_composite.calibration.effects.marginal import ConditionalMode, LocalLikelihood, Marginal
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.effects.roles import sets_width
from pymc_composite.calibration.matrices import inverse_root, matrix_power

# Second differences span these many errors. A fit sits on kinks, which a short step would take for
# curvature.
_COEFFICIENT_STEP, _SCALE_STEP, _KINKED_STEP = 1.0, 0.25, 3.0
# With less of the posterior's curvature from the likelihood, the prior alone decides a direction.
_LEAST_SHARE = 0.02
_MAX_CLIMBS, _MAX_ROUNDS = 8, 8  # runs of BFGS, and Newton steps after them
_NO_PEAK = (
    "With the nested effects integrated out, the posterior has no single peak that the search "
    "could reach. Parameters may trade off, or an sd may have an improper prior: check that the "
    "plain model samples well, or give `initvals`."
)


@dataclass
class _LaplacePosterior:
    """The log marginal posterior by Laplace's approximation, in the form that `bfgs` takes."""

    problem: EffectsProblem
    near: LocalLikelihood  # of the highest point so far, from which the effects are predicted
    highest: float = -np.inf

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda point: self._height(self.at(point)), -1, points)

    def at(self, point: np.ndarray) -> ConditionalMode:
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

    def _height(self, near: ConditionalMode) -> float:
        terms = self.near.marginal.terms(near, by_quadrature=False)
        return terms.sum() + self.problem.log_prior(near.position)


def tight_start(problem: EffectsProblem) -> np.ndarray:
    """Choose a start with small spreads. Under a wide prior, effects can run to a false mode."""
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


def approach_mode(
    problem: EffectsProblem, marginal: Marginal, columns: np.ndarray, count: int, start: np.ndarray
) -> tuple[ConditionalMode, np.ndarray]:
    """Find a point near the mode by BFGS, and lower triangular axes that about whiten it.

    The first `count` columns are scales.
    """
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
        surface = _LaplacePosterior(problem, near)
        top = bfgs(surface, point, near.axes, 1e-3)
        centre = surface.at(top.position)
        if np.linalg.norm(np.linalg.solve(top.basis, top.position - point)) < 3:
            break
    return centre, near.axes


@dataclass(frozen=True)
class _Averaged:
    """The likelihood as the posterior sees it, averaged over the scales."""

    offset: np.ndarray  # of the posterior's mean from its mode
    covariance: np.ndarray  # H⁻¹, with the coefficients' part averaged
    extra: np.ndarray  # what the skew of the scales adds to the posterior's correlations


@dataclass(frozen=True)
class MarginalMode:
    """The marginal posterior's mode, with derivatives along axes that about whiten it."""

    problem: EffectsProblem
    near: LocalLikelihood
    scale_count: int
    scores: np.ndarray  # (cluster or unit, axis)
    hessians: np.ndarray  # (cluster or unit, axis, axis), with a minus sign
    prior_slopes: np.ndarray
    prior_curvature: np.ndarray
    # The prior's curvature where it alone decides. It counts as part of H, and not of the prior.
    borrowed: np.ndarray

    @classmethod
    def of(
        cls,
        problem: EffectsProblem,
        marginal: Marginal,
        names: list[str],
        dependence: Dependence,
        start: np.ndarray,
    ) -> Self:
        """Find the mode of the parameters `names`, among which the scales come first."""
        columns = problem.joint.columns(names)
        count = len(problem.joint.columns([name for name in names if problem.is_scale(name)]))
        shape = (
            len(dependence.pooled(np.ones(problem.joint.unit_count))),
            len(columns),
            len(columns),
        )
        require_memory(
            shape, "The Hessians", "Give plain `clusters`, or fewer parameters.", copies=6
        )
        steps = np.where(np.arange(len(columns)) < count, _SCALE_STEP, _COEFFICIENT_STEP)
        if marginal.is_kinked:
            is_spread = np.isin(columns, problem.joint.columns(problem.roles.spreads))
            steps = np.where(is_spread, 2 * _SCALE_STEP, _KINKED_STEP)
        centre, axes = approach_mode(problem, marginal, columns, count, start)
        for done in range(_MAX_ROUNDS):
            near = LocalLikelihood.of(marginal, centre, columns, axes)
            scores, hessians = near.expansion(np.eye(len(columns)), steps, dependence.pooled)
            slopes, prior = problem.prior_derivatives(centre.position, columns, axes * steps)
            slopes, prior = slopes / steps, prior / np.outer(steps, steps)
            values, turn = np.linalg.eigh(hessians.sum(axis=0) + prior)
            covariance = (turn / np.maximum(abs(values), 0.02)) @ turn.T
            step = covariance @ (scores.sum(axis=0) + slopes)
            length = np.linalg.norm(np.sqrt(abs(values)) * (step @ turn))
            # The search is given more room as it goes, for kinks leave its differences noisy.
            room = 1.5**done
            if length < 0.1 * room and values[0] > 0.5 / room and values[-1] < 2 * room:
                # Converged. Where the data say almost nothing, count the prior as likelihood.
                shares, turn = linalg.eigh(hessians.sum(axis=0), hessians.sum(axis=0) + prior)
                is_weak = shares < _LEAST_SHARE
                weak, duals = turn[:, is_weak], np.linalg.inv(turn)[is_weak].T
                borrowed = (duals * (1 - shares[is_weak])) @ duals.T
                scores, slopes = scores - scores @ weak @ duals.T, slopes - slopes @ weak @ duals.T
                return cls(
                    problem=problem,
                    near=near,
                    scale_count=count,
                    scores=scores,
                    hessians=hessians,
                    prior_slopes=slopes,
                    prior_curvature=prior - borrowed,
                    borrowed=borrowed,
                )
            centre = near.settled(step / max(length / 2, 1) / (1 + done / 4))
            axes = axes @ np.linalg.cholesky(covariance)
        raise ValueError(_NO_PEAK)

    @property
    def _curvature(self) -> np.ndarray:
        return self.hessians.sum(axis=0) + self.borrowed

    @cached_property
    def _root(self) -> np.ndarray:
        return np.linalg.cholesky(np.linalg.inv(self._curvature))

    @property
    def basis(self) -> np.ndarray:
        """A triangular square root of H⁻¹."""
        return self.near.axes @ self._root

    @property
    def undecided(self) -> np.ndarray:
        """The projection, in that basis, on the directions that the prior alone decides."""
        return matrix_power(self._root.T @ self.borrowed @ self._root, 1, highest=1)

    @cached_property
    def _step(self) -> np.ndarray:
        """The Newton step from the mode to the likelihood's own maximum, in the basis."""
        return self.scores.sum(axis=0) @ self._root

    @property
    def maximum(self) -> np.ndarray:
        """The parameters at the likelihood's own maximum."""
        return self._mode + self.basis @ self._step

    @property
    def rise(self) -> float:
        """How much higher the log-likelihood is at its maximum than at the mode."""
        return float(self._step @ self._step / 2)

    @property
    def whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """The clusters' scores at the likelihood's maximum, and their Hessians, in the basis."""
        hessians = self._root.T @ self.hessians @ self._root
        # A scale's Hessians are too noisy to share the step out by. Their diagonals are not.
        shares = np.maximum(np.einsum("gii->gi", hessians)[:, : self.scale_count], 0)
        scores, count = self.scores @ self._root, self.scale_count
        scores[:, count:] -= hessians[:, count:, count:] @ self._step[count:]
        scores[:, :count] -= shares / np.maximum(shares.sum(axis=0), 1e-300) * self._step[:count]
        return scores, hessians

    @cached_property
    def averaged(self) -> _Averaged:
        """Integrate along each scale's axis in turn, with the coefficients normal given it."""
        near, count, size = self.near, self.scale_count, len(self.near.columns)
        root = np.linalg.cholesky(np.linalg.inv(self._curvature + self.prior_curvature))
        axes, others = near.axes @ root, near.axes[:, count:]
        offset, extra, added = np.zeros(size), np.zeros((size, size)), np.zeros((size, size))
        prior, borrowed = (x[count:, count:] for x in (self.prior_curvature, self.borrowed))

        def height_and_covariance(move: np.ndarray) -> tuple[float, np.ndarray]:
            """Evaluate the scales' log marginal posterior, and the coefficients' H⁻¹ there."""
            there = near.settled(move)
            curvature = near.marginal.derivatives(there, near.columns, others)[1] + borrowed
            height = near.terms(there).sum() + self.problem.log_prior(there.position)
            if not (np.isfinite(height) and np.isfinite(curvature).all()):
                return -np.inf, np.zeros((size, size))
            inverse = others @ matrix_power(curvature, -1, lowest=1e-3) @ others.T
            return height - np.linalg.slogdet(curvature + prior)[1] / 2, inverse

        middle = height_and_covariance(np.zeros(size))
        slopes = self.scores.sum(axis=0) + self.prior_slopes  # what is left of the way to the mode
        for k in range(count):
            if 2 * (size + 3) * axes[k, k] ** 2 < 0.01:  # about what it would add to a variance
                continue
            nodes = {0.0: middle}
            for sign in 1, -1:
                for z in sign * 1.25 * np.arange(1, 9):
                    nodes[z] = height_and_covariance(z * root[:, k])
                    if nodes[z][0] < middle[0] - 6:
                        break
            heights, covariances = map(np.array, zip(*nodes.values(), strict=True))
            weights, places = special.softmax(heights), np.array(list(nodes))
            if abs(mean := weights @ places) > 2:
                raise ValueError(_NO_PEAK)
            offset += (mean - root[:, k] @ slopes) * axes[:, k]
            extra += (weights @ (places - mean) ** 2 - 1) * np.outer(axes[:, k], axes[:, k])
            added += np.tensordot(weights, covariances, 1) - middle[1]
        whiten = np.linalg.inv(self.basis)
        inflation = matrix_power(np.eye(size) + whiten @ added @ whiten.T, 1, lowest=0.5)
        errors = np.linalg.norm(axes, axis=1)
        return _Averaged(
            offset, self.basis @ inflation @ self.basis.T, extra / np.outer(errors, errors)
        )

    def posterior(
        self, sampled: "MarginalMode", stretch: np.ndarray, centre: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Approximate the posterior's mean and covariance under an adjusted likelihood.

        That is the `sampled` one, with its maximum moved to `centre` and its spread multiplied by
        `stretch`.
        """
        plain, whiten = sampled.averaged, np.linalg.inv(self.near.axes)
        root = whiten @ stretch
        precision = np.linalg.inv(root @ plain.covariance @ root.T)
        covariance = np.linalg.inv(precision + self.prior_curvature)
        peak = whiten @ (centre - self._mode)
        mean = covariance @ (precision @ peak + self.prior_slopes) + root @ plain.offset
        covariance = self.near.axes @ covariance @ self.near.axes.T
        errors = np.sqrt(np.diag(covariance))
        return self._mode + self.near.axes @ mean, covariance + plain.extra * np.outer(
            errors, errors
        )

    def shrunk(self, covariance: np.ndarray) -> np.ndarray:
        """Compute what a part of the likelihood's covariance comes to, once the prior is added."""
        axes, own = self.near.axes, self._curvature
        pull = axes @ np.linalg.solve(own + self.prior_curvature, own) @ np.linalg.inv(axes)
        return (pull @ covariance + covariance @ pull.T) / 2

    @property
    def _mode(self) -> np.ndarray:
        return self.near.centre.position[self.near.columns]
