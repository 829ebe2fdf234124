"""A quadratic approximation of the log posterior, about the mean of a short run of NUTS.

With shared effects the joint mode is no guide, since it can put their scale at 0. The mean of a
*pilot* run serves instead, and `Pilot` measures the curvature of the likelihood and of the prior
there.

The scales of non-centred effects are held at their means for this, so that z stands for the product
τz, which is what the adjustment reads. `Coordinates` finds those products in the model's graph, and
maps moves of z to moves of τz.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from arviz_stats.base import array_stats
from pytensor.graph.traversal import ancestors
from scipy import sparse

from pymc_composite._density import Chains, Kernel, in_place_of
from pymc_composite._pymc.symbolic import is_discrete, lowered, substitute
from pymc_composite.calibration.adjustment import AdjustedNames
from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.effects.directions import QuadraticPosterior
from pymc_composite.calibration.effects.joint import Joint
from pymc_composite.calibration.effects.marginal import LocalLikelihood, Marginal
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.effects.roles import Roles
from pymc_composite.calibration.matrices import inverse_root, matrix_power, pseudo_inverse

_MAX_R_HAT, _MAX_WITHOUT_EVENTS = 1.3, 0.15
_MAX_FULL = 60  # coefficients and scales that get a full J


@dataclass(frozen=True)
class Coordinates:
    """The coordinates that an `EffectsAdjustment` reads, as a function of the position."""

    layout: AdjustedNames
    function: Callable  # of a position and the data

    @classmethod
    def of(cls, joint: Joint, point: np.ndarray, roles: Roles) -> Self:
        """Find the non-centred effects, whose products with their scales become coordinates.

        A parameter counts as such a scale only if the data see it through the product alone, and
        the effects could make any change that it makes. Candidates that fail are dropped in turn.
        """
        parts, unit_axes = joint.flat.parts, tuple(joint.graphs.axes.items())
        variables = parts.free | parts.observed | parts.potentials
        scales = {
            name: effects
            for name, effects in roles.multiplied.items()
            if effects and set(effects).isdisjoint(roles.nested)
        }
        while True:
            scaled = [k for k in roles.parameters if any(k in each for each in scales.values())]
            plain = [k for k in roles.parameters if k not in scales and k not in scaled]
            layout = AdjustedNames(
                unit_axes, tuple(plain), tuple(roles.nested), tuple(scales), tuple(scaled)
            )
            products = layout.products(variables)
            found = cls(layout, _function(joint, layout, products))
            read = set(ancestors(products, blockers=parts.free.values()))
            if any(variables[name] in read for name in (*plain, *roles.nested)):
                unfit = set(scales)
            else:
                unfit = layout.bypasses(variables) | found._unmatched(joint, point)
            if not unfit:
                return found
            scales = {k: v for k, v in scales.items() if unfit.isdisjoint([k, *v])}

    @property
    def names(self) -> list[str]:
        """The variables whose values the sandwich is worked out in."""
        return [*self.layout.parameters, *self.layout.scaled]

    def at(self, joint: Joint, position: np.ndarray) -> np.ndarray:
        """Evaluate the coordinates, as one vector."""
        return self.function(position, *joint.arguments)[0]

    def slopes(self, joint: Joint, position: np.ndarray, columns: np.ndarray) -> sparse.csc_array:
        """Differentiate along each of `columns`, and keep only the entries that move."""
        values, entries, here = [], [], self.at(joint, position)
        for column in columns:
            there = position.copy()
            there[column] += 1e-4
            change = self.at(joint, there) - here
            entries.append(np.flatnonzero(change))
            values.append(change[entries[-1]] / (there[column] - position[column]))
        starts = np.cumsum([0, *map(len, entries)])
        shape = len(here), len(columns)
        return sparse.csc_array((np.concatenate(values), np.concatenate(entries), starts), shape)

    def _unmatched(self, joint: Joint, point: np.ndarray) -> set[str]:
        """Name the scales that change the products in a way that the effects cannot."""
        if not self.layout.scales:
            return set()
        slopes = self.slopes(joint, point, joint.columns(self.layout.scaled))
        inverse, found = pseudo_inverse((slopes.T @ slopes).toarray()), set()
        for name in self.layout.scales:
            there, span = point.copy(), joint.flat.spans[name]
            there[span] += np.linspace(1e-3, 2e-3, len(span))
            change = self.at(joint, there) - self.at(joint, point)
            miss = change - slopes @ (inverse @ (slopes.T @ change))
            if np.linalg.norm(miss) > 0.01 * np.linalg.norm(change):
                found.add(name)
        return found


def _function(joint: Joint, layout: AdjustedNames, products: list) -> Callable:
    """Compile the function from a position and the data to the coordinates."""
    flat = joint.flat
    natural = {rv: in_place_of(rv, flat.natural[name]) for name, rv in flat.parts.free.items()}
    parts = [flat.position[joint.columns(layout.parameters)]]
    parts += [product.ravel() for product in lowered(substitute(products, natural))]
    return Kernel([flat.position, *flat.data_inputs], [pt.concatenate(parts)]).function()


@dataclass(frozen=True)
class Pilot:
    """The draws of one pilot run, in which J was taken to be `assumed` times H."""

    problem: EffectsProblem
    coordinates: Coordinates
    dependence: Dependence
    chains: Chains
    assumed: float

    @cached_property
    def target(self) -> LocalLikelihood:
        """The likelihood whose sandwich is wanted."""
        return self._neighbourhood(self.problem.target)

    @cached_property
    def sampled(self) -> LocalLikelihood:
        """The likelihood that the adjusted model reads, along the same axes."""
        marginal, target = self.problem.sampled, self.target
        if marginal is target.marginal:
            return target
        near = LocalLikelihood.of(
            marginal, marginal.mode(*target.centre[:2]), self.columns, target.axes
        )
        return self._with_marginal_variances(near)

    @cached_property
    def posterior(self) -> QuadraticPosterior:
        """The target likelihood and the prior, to second order."""
        slopes, prior = self.prior(self.target.axes)
        return QuadraticPosterior(
            self.target.curvature, prior, slopes * (self.kinds != "effect"), self.assumed
        )

    @cached_property
    def columns(self) -> np.ndarray:
        """The places in a position of what the sandwich is worked out in."""
        return self.problem.joint.columns(self.coordinates.names)

    @cached_property
    def effects(self) -> list[str]:
        """The shared effects: vectors that have a scale, or a free variable in their prior."""
        roles, spans = self.problem.roles, self.problem.joint.flat.spans
        found = [k for k in self.coordinates.layout.parameters if k in roles.hierarchical]
        return [*(name for name in found if len(spans[name]) > 1), *self.coordinates.layout.scaled]

    @cached_property
    def kinds(self) -> np.ndarray:
        """For each of the `columns`: "spread", "scale", "coefficient" or "effect".

        The first three get a full block of J. It takes as many variables as the number of clusters
        allows, smallest first, and the others count as effects.
        """
        problem, spans = self.problem, self.problem.joint.flat.spans
        kinds = dict.fromkeys(self.coordinates.names, "effect")
        room = min(max(int(self.dependence.count(problem.joint.unit_count)) // 2, 2), _MAX_FULL)
        for name in sorted(set(kinds) - set(self.effects), key=lambda k: (len(spans[k]), k)):
            if name in problem.roles.spreads:
                kinds[name] = "spread"
            elif len(spans[name]) <= max(room, 1):
                kinds[name] = "scale" if problem.is_scale(name) else "coefficient"
                room -= len(spans[name])
        return np.repeat([*kinds.values()], [len(spans[name]) for name in kinds])

    @cached_property
    def slopes(self) -> Any:
        """The sparse Jacobian of the coordinates with respect to the `columns`."""
        return self.coordinates.slopes(self.problem.joint, self.chains.rows.mean(0), self.columns)

    @cached_property
    def inverse_gram(self) -> np.ndarray:
        """With the `slopes`, this takes a move of the coordinates back to the `columns`."""
        return pseudo_inverse((self.slopes.T @ self.slopes).toarray())

    @cached_property
    def _mean(self) -> np.ndarray:
        """The position at which the coordinates have their mean, with the scales at theirs."""
        joint, rows, at = self.problem.joint, self.chains.rows, self.coordinates.at
        mean = rows.mean(axis=0)
        miss = sum(at(joint, x) for x in rows) / len(rows) - at(joint, mean)
        # An effect whose mean scale is near 0 cannot make up for draws in which it is not.
        step = self.inverse_gram @ (self.slopes.T @ miss)
        mean[self.columns] += np.clip(step, *np.outer([-2, 2], rows[:, self.columns].std(axis=0)))
        return mean

    def prior(self, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Measure the prior's slopes and curvature along `axes`.

        The differences span whole posterior sds, so that a kinked prior such as Laplace's has a
        curvature too.
        """
        spread = self.chains.rows[:, self.columns].std(axis=0)
        slopes, curvature = self.problem.prior_derivatives(
            self._mean, self.columns, np.diag(spread)
        )
        turn = axes / spread[:, None]
        return slopes @ turn, turn.T @ matrix_power(curvature, 1) @ turn

    def _neighbourhood(self, marginal: Marginal) -> LocalLikelihood:
        """Take axes that each move one coordinate, by about its error given the others."""
        centre, columns = marginal.mode(self._mean), self.columns
        lengths = self.chains.rows[:, columns].std(axis=0)
        if marginal.is_kinked:
            weights = marginal.weights / self.assumed
            lengths = np.minimum(
                self.problem.step_lengths(centre.position, columns, lengths, weights), lengths
            )
        near = LocalLikelihood.of(marginal, centre, columns, np.diag(lengths))
        for _ in range(2 if marginal.is_kinked else 0):
            # Wide differences are noisy, and along the posterior's own axes that does least harm.
            root = inverse_root(near.curvature / self.assumed + self.prior(near.axes)[1])
            turned = LocalLikelihood.of(marginal, centre, columns, near.axes @ root)
            back = np.linalg.inv(root)
            near = replace(near, curvature=back.T @ turned.curvature @ back)
        return self._with_marginal_variances(near)

    def _with_marginal_variances(self, near: LocalLikelihood) -> LocalLikelihood:
        """Beside nested effects, take the curvature of σ and τ from the marginal likelihood."""
        variances, curvature = self.is_variance, near.curvature.copy()
        if near.marginal.blocks is None or not variances.any():
            return near
        axes, steps = np.eye(len(curvature))[:, variances], np.full(variances.sum(), 0.25)
        (own,) = near.expansion(axes, steps, lambda terms: terms.sum(keepdims=True))[1]
        curvature[variances], curvature[:, variances] = 0, 0
        curvature[np.ix_(variances, variances)] = own
        is_spread = self.kinds == "spread"
        curvature[np.ix_(is_spread, ~is_spread)] = curvature[np.ix_(~is_spread, is_spread)] = 0
        return replace(near, curvature=curvature)

    @cached_property
    def is_variance(self) -> np.ndarray:
        """Flags for the `columns` of σ, τ and their like. Ordered cutpoints are none."""
        flat, names = self.problem.joint.flat, self.coordinates.names
        is_ordered = [
            getattr(flat.parts.transforms[k], "name", "") in ("ordered", "zerosum") for k in names
        ]
        sizes = [len(flat.spans[name]) for name in names]
        return np.isin(self.kinds, ["spread", "scale"]) & ~np.repeat(is_ordered, sizes)

    def doubts(self) -> Iterator[str]:
        """List reasons not to trust the draws, or the spread of the effects."""
        near, some = self.target, np.linspace(0, self.problem.joint.unit_count - 1, 50).astype(int)
        draws, heights = [], []
        for position in self.chains.rows[::2]:
            # Terms are blind to the slow ridge between an intercept and its effects.
            terms = near.terms(near.marginal.mode(position, near.centre.scales))
            draws.append(terms[some])
            heights.append(terms.sum())
        chains = np.reshape(draws, (len(self.chains.positions), -1, len(some)))
        r_hat = np.median(
            array_stats.rhat(chains[..., np.ptp(draws, axis=0) > 0], 0, 1, method="split")
        )
        remedy = "Check that the plain model samples well and has one mode, or give `initvals`."
        if r_hat > _MAX_R_HAT:
            yield f"The pilot's chains disagree: R-hat is {r_hat:.2f}, above {_MAX_R_HAT}. {remedy}"
        elif not near.terms(near.centre).sum() > min(heights):
            yield f"The pilot's mean fits the data worse than any of its draws. {remedy}"
        if (share := self._share_without_events()) > _MAX_WITHOUT_EVENTS:
            yield (
                f"Events are rare: {share:.0%} of the effects see only one outcome, above "
                f"{_MAX_WITHOUT_EVENTS:.0%}. Their spread then comes out too large, and its 95% "
                "interval covers less. Merge small groups, or model the clusters' own effects."
            )

    def _share_without_events(self) -> float:
        """Compute the share of shared effects whose discrete data all pull one way."""
        joint, position = self.problem.joint, self.target.centre.position
        if not (self.effects and all(map(is_discrete, joint.flat.parts.observed.values()))):
            return 0.0
        columns, there = joint.columns(self.effects), position.copy()
        there[columns] += 1e-3
        signs = np.sign(joint.terms(there) - joint.terms(position))[joint.units]
        net, most = (
            abs(joint.gradient(position, joint.weights(w))[1][columns]) for w in (1, signs)
        )
        return np.isclose(net, most, rtol=1e-3, atol=0)[most > 0].sum() / max((most > 0).sum(), 1)
