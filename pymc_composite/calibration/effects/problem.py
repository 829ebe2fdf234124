"""One data set of a model with effects, made ready for either route."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.effects.blocks import Blocks
from pymc_composite.calibration.effects.joint import Joint, weighted
from pymc_composite.calibration.effects.marginal import Conditional, Marginal, is_piecewise_linear
from pymc_composite.calibration.effects.roles import Roles
from pymc_composite.calibration.effects.weights import (
    ScaledWeights,
    UnitWeights,
    kish,
    scaled_weights,
)
from pymc_composite.calibration.leverage import pieced_together

_MAX_DEPARTURE, _MAX_DEPARTING = 1.0, 0.1


@dataclass(frozen=True)
class EffectsProblem:
    """`point` is any position that has a density."""

    joint: Joint
    point: np.ndarray
    roles: Roles
    unit_weights: UnitWeights

    @cached_property
    def blocks(self) -> Blocks | None:
        """How the nested effects meet, if there are any."""
        return Blocks.of(self.joint, self.point, self.roles) if self.roles.nested else None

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
        """Give the typical survey weight of each unit, or of each plain cluster."""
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
        sample, clue = self.unit_weights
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
        """Give that prior's log density."""
        return float(weighted(self.joint.terms(position), self.prior_weights).sum())

    def prior_derivatives(
        self, position: np.ndarray, columns: np.ndarray, axes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give its slopes along `axes`, and its curvature across their whole length."""
        ends = np.empty((2, *axes.shape))
        for k, axis in enumerate(axes.T):
            for side, sign in enumerate((1, -1)):
                there = position.copy()
                there[columns] += sign * axis
                ends[side, :, k] = self.joint.gradient(there, self.prior_weights)[1][columns]
        curvature = axes.T @ np.nan_to_num(ends[1] - ends[0], posinf=0, neginf=0) / 2
        slopes = self.joint.gradient(position, self.prior_weights)[1][columns] @ axes
        return slopes, (curvature + curvature.T) / 2

    def doubts(self, mode: Conditional) -> list[str]:
        """Check that the nested effects are near enough to normal for their quadrature."""
        share = np.mean(~(abs(self.sampled.departures(mode)) < _MAX_DEPARTURE))
        if share <= _MAX_DEPARTING:
            return []
        return [
            f"{share:.0%} of the nested effects have a posterior far from normal, above "
            f"{_MAX_DEPARTING:.0%}, so their integrals are rough. Check the calibrated draws with "
            "`pmc.check_calibration`, or give the effects a normal prior."
        ]


@dataclass(frozen=True)
class Neighbourhood:
    """The marginal likelihood near one position, as a function of a move along some `axes`."""

    marginal: Marginal
    centre: Conditional
    columns: np.ndarray
    axes: np.ndarray  # (column, axis)
    regression: np.ndarray  # (nested effect, axis)
    curvature: np.ndarray  # see `Marginal.derivatives`

    @classmethod
    def of(
        cls, marginal: Marginal, centre: Conditional, columns: np.ndarray, axes: np.ndarray
    ) -> "Neighbourhood":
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
        top = 2 * pool(self.terms(self.centre))
        for _ in range(8):
            moves, slopes = directions * steps, []

            def bends(rows: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
                falls = []
                for row in rows:
                    above, below = (pool(self.terms(self.moved(moves @ r))) for r in (row, -row))  # noqa: B023
                    falls.append(top - above - below)
                    if np.count_nonzero(row) == 1:
                        slopes.append((above - below) / 2)  # noqa: B023
                return np.transpose(falls)

            hessians = pieced_together(bends, len(steps))
            if np.isfinite(hessians).all():
                return np.transpose(slopes) / steps, hessians / np.outer(steps, steps)
            steps = steps / 4  # they left the range that the family allows
        raise ValueError(
            "The likelihood has an edge at its highest point, as when its support depends on a "
            "parameter, or a link lets a mean leave its range. Use a link such as the log."
        )

    @cached_property
    def _needs_quadrature(self) -> bool:
        return not self.marginal.is_normal(self.centre)
