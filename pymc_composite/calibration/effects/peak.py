"""The peak of a marginal likelihood, and the posterior around it.

The mode is found with the prior, which keeps an sd off 0, and a Newton step takes the prior off
again. The posterior of a coefficient is wider than H says, since it averages over τ. A sum over a
few values of each scale gives that width, as in INLA.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, special

from pymc_composite._data.memory import require_memory
from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.effects.local import LocalLikelihood
from pymc_composite.calibration.effects.marginal import Marginal
from pymc_composite.calibration.effects.matrices import matrix_power
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.effects.search import climbed

# Second differences span these many errors. A fit sits on kinks, which a short step would take for
# curvature.
_COEFFICIENT_STEP, _SCALE_STEP, _KINKED_STEP = 1.0, 0.25, 3.0
# With less of the posterior's curvature from the likelihood, the prior alone decides a direction.
_LEAST_SHARE = 0.02
_MAX_ROUNDS = 8
_NO_PEAK = (
    "With the nested effects integrated out, the posterior has no single peak that the search "
    "could reach. Parameters may trade off, or an sd may have an improper prior: check that the "
    "plain model samples well, or give `initvals`."
)


@dataclass(frozen=True)
class _Averaged:
    """The likelihood as the posterior sees it, averaged over the scales."""

    offset: np.ndarray  # of the posterior's mean from its mode
    covariance: np.ndarray  # H⁻¹, with the coefficients' part averaged
    extra: np.ndarray  # what the skew of the scales adds to the posterior's correlations


@dataclass(frozen=True)
class Peak:
    """The marginal posterior's mode, with derivatives along axes that about whiten it."""

    problem: EffectsProblem
    near: LocalLikelihood
    scale_count: int
    scores: np.ndarray  # (cluster or unit, axis)
    hessians: np.ndarray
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
        """Climb by Laplace's approximation, and finish by Newton's method with quadrature."""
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
        centre, axes = climbed(problem, marginal, columns, count, start)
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
                shares, turn = linalg.eigh(hessians.sum(axis=0), hessians.sum(axis=0) + prior)
                is_weak = shares < _LEAST_SHARE
                weak, duals = turn[:, is_weak], np.linalg.inv(turn)[is_weak].T
                borrowed = (duals * (1 - shares[is_weak])) @ duals.T
                scores, slopes = scores - scores @ weak @ duals.T, slopes - slopes @ weak @ duals.T
                return cls(
                    problem, near, count, scores, hessians, slopes, prior - borrowed, borrowed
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
        """To the likelihood's own peak, in the basis."""
        return self.scores.sum(axis=0) @ self._root

    @property
    def maximum(self) -> np.ndarray:
        """The parameters at that peak."""
        return self._mode + self.basis @ self._step

    @property
    def rise(self) -> float:
        """How much higher the likelihood is there."""
        return float(self._step @ self._step / 2)

    @property
    def whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores at that peak, and the Hessians, in the basis."""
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
        self, sampled: "Peak", stretch: np.ndarray, centre: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give the mean and covariance with the `sampled` likelihood stretched about `centre`."""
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
        """Give what a part of the likelihood's covariance comes to, under the prior."""
        axes, own = self.near.axes, self._curvature
        pull = axes @ np.linalg.solve(own + self.prior_curvature, own) @ np.linalg.inv(axes)
        return (pull @ covariance + covariance @ pull.T) / 2

    @property
    def _mode(self) -> np.ndarray:
        return self.near.centre.position[self.near.columns]
