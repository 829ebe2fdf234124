"""One data set of a model with effects: its marginal likelihood, and the prior that is left.

The joint density is split in two. The data and the nested effects' prior make up the likelihood,
and everything else is the prior.

Survey weights give two versions of that likelihood. The *target* weighs each leaf's integral, and
its maximum and sandwich are the ones wanted. A sampler cannot raise an integral to a power, so in
the *sampled* one each leaf counts once, and the adjustment maps it to the target. If the leaves'
weights are equal, the two are the same object.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_composite._density import step_lengths
from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.effects.blocks import EffectBlocks, ScaledWeights, scaled_weights
from pymc_composite.calibration.effects.joint import Joint, weighted
from pymc_composite.calibration.effects.marginal import (
    MAX_COARSE,
    ConditionalMode,
    Marginal,
    is_piecewise_linear,
)
from pymc_composite.calibration.effects.roles import Roles
from pymc_composite.calibration.likelihood import UnitWeights, kish

_MAX_DEPARTURE, _MAX_DEPARTING = 0.2, 0.1  # in logs; and the share of leaves that may exceed it


@dataclass(frozen=True)
class EffectsProblem:
    """The joint density of one data set, with its variables sorted at `point`."""

    joint: Joint
    point: np.ndarray
    roles: Roles
    unit_weights: UnitWeights

    @cached_property
    def blocks(self) -> EffectBlocks | None:
        """How the nested effects meet, if there are any."""
        return EffectBlocks.of(self.joint, self.point, self.roles) if self.roles.nested else None

    @cached_property
    def sampled(self) -> Marginal:
        """The likelihood that the adjusted model reads. In it, each leaf counts once."""
        weights = self.joint.weights(1.0, self.roles.nested)
        if self.blocks is None:
            return Marginal(self.joint, None, weights, np.empty(0), self.is_kinked)
        weights, ones = weights * self.scaled.within, np.ones(len(self.blocks.columns))
        return Marginal(self.joint, self.blocks, weights, ones, self.is_kinked)

    @cached_property
    def target(self) -> Marginal:
        """The likelihood whose peak and sandwich are wanted. In it, leaves bear survey weights."""
        if self.blocks is None or np.allclose(self.scaled.between, 1):
            return self.sampled
        weights = self.sampled.weights * self.scaled.between
        return Marginal(self.joint, self.blocks, weights, self.scaled.effects, self.is_kinked)

    @cached_property
    def scaled(self) -> ScaledWeights:
        """The sample weights, by level."""
        assert self.blocks is not None
        return scaled_weights(self.joint, self.blocks, self.unit_weights.sample)

    def pooled_weights(self, dependence: Dependence) -> np.ndarray:
        """Compute the typical survey weight, Σw² / Σw, of each unit or of each plain cluster."""
        weights = self.scaled.between[self.joint.units] * (self.unit_weights.sample > 0)
        return dependence.pooled(weights**2) / np.maximum(dependence.pooled(weights), 1e-300)

    @property
    def multipliers(self) -> np.ndarray | None:
        """What each unit's term is multiplied by in the adjusted model."""
        within = self.sampled.weights[self.joint.units]
        return None if (within == 1).all() else within

    @cached_property
    def typical_weight(self) -> float:
        """J over H, if the terms were independent."""
        sample, clue, _ = self.unit_weights
        return kish(sample * clue * self.target.weights[self.joint.units])

    @cached_property
    def is_kinked(self) -> bool:
        """Whether the likelihood's exact Hessian says nothing of its shape."""
        roles, transforms = self.roles, self.joint.flat.parts.transforms
        vectors = [k for k in roles.parameters if len(self.joint.flat.spans[k]) > 1]
        names = [k for k in roles.nested or vectors or roles.parameters if transforms[k] is None]
        others = [k for k in names if k not in roles.multiplied]
        longest = sorted(others, key=lambda name: len(self.joint.flat.spans[name]))[-1:]
        return is_piecewise_linear(self.joint, self.point, self.joint.columns(longest))

    def is_scale(self, name: str) -> bool:
        """Tell whether a parameter is of σ's or τ's kind, in which no model is linear."""
        return name in self.roles.spreads or self.joint.flat.parts.transforms[name] is not None

    @cached_property
    def prior_weights(self) -> np.ndarray:
        """Weights that pick the prior of all but the nested effects, with any potentials."""
        roles, flat = self.roles, self.joint.flat
        others = [name for name in self.joint.graphs.priors if name in flat.terms]
        return self.joint.weights(0.0, [*roles.parameters, *roles.hyperparameters, *others])

    def log_prior(self, position: np.ndarray) -> float:
        """Evaluate the log prior of all but the nested effects."""
        return float(weighted(self.joint.terms(position), self.prior_weights).sum())

    def prior_derivatives(
        self, position: np.ndarray, columns: np.ndarray, axes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Measure that prior's slopes along `axes`, and its curvature across their length."""
        ends = np.empty((2, *axes.shape))
        for k, axis in enumerate(axes.T):
            for side, sign in enumerate((1, -1)):
                there = position.copy()
                there[columns] += sign * axis
                ends[side, :, k] = self.joint.gradient(there, self.prior_weights)[1][columns]
        curvature = axes.T @ np.nan_to_num(ends[1] - ends[0], posinf=0, neginf=0) / 2
        slopes = self.joint.gradient(position, self.prior_weights)[1][columns] @ axes
        return slopes, (curvature + curvature.T) / 2

    def step_lengths(
        self, position: np.ndarray, columns: np.ndarray, lengths: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Estimate the error of each of `columns` given all else, from guessed `lengths`."""

        def heights(points: np.ndarray) -> np.ndarray:
            there, found = position.copy(), []
            for point in points:
                there[columns] = point
                found.append(weighted(self.joint.terms(there), weights).sum())
            return np.array(found)

        return lengths * step_lengths(heights, position[columns], np.diag(lengths), fall=0.5)

    def in_model_order(self, regression: np.ndarray) -> np.ndarray:
        """Put rows for the nested effects, in their order of elimination, in that of the model."""
        assert self.blocks is not None
        order = np.argsort(self.blocks.columns)
        places = np.searchsorted(self.blocks.columns[order], self.joint.columns(self.roles.nested))
        return regression[order[places]]

    def doubts(self, mode: ConditionalMode) -> list[str]:
        """Check that the quadrature of the nested effects holds when its nodes are spread out."""
        near, wide = (self.sampled.departures(mode, reach) for reach in (1, 1.3))
        share = np.mean(~(abs(wide - near) < _MAX_DEPARTURE))
        remedy = "Their integrals are rough: check the draws with `pmc.check_calibration`."
        if share > _MAX_DEPARTING:
            return [
                f"{share:.0%} of the nested effects have a posterior far from normal, above "
                f"{_MAX_DEPARTING:.0%}. {remedy}"
            ]
        count = len(self.blocks.coarse_ranks) if self.blocks else 0
        if count > MAX_COARSE and not self.sampled.is_normal(mode):
            return [
                f"The data are not normal, and a cluster has {count} nested effects above its "
                f"finest level, more than {MAX_COARSE}. {remedy}"
            ]
        return []
