"""Calibrate a model that needs its prior: one with shared effects, a spline or shrinkage.

A short run of NUTS, the *pilot*, gives the posterior's centre, and `directions` gives J over H
there. A pilot of the plain model overfits, so it is run again with the likelihood tempered by the
common value c of that ratio, until c settles. The likelihood is then raised to the power 1 / c, and
stretched along the few directions whose ratio is not c.

A joint density to a power is no power of its marginal. So beside nested effects there is no power,
and the stretch does all the work.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from arviz_stats.base import array_stats
from scipy import linalg

from pymc_composite._support.progress import Report, relabelled
from pymc_composite._support.symbolic import is_discrete
from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.effects.coordinates import Coordinates
from pymc_composite.calibration.effects.directions import Directions, Quadratic
from pymc_composite.calibration.effects.fit import EffectsFit
from pymc_composite.calibration.effects.marginal import Marginal
from pymc_composite.calibration.effects.matrices import inverse_root, matrix_power, pseudo_inverse
from pymc_composite.calibration.effects.problem import EffectsProblem, Neighbourhood
from pymc_composite.calibration.effects.stretch import EffectsAdjustment
from pymc_composite.engine import Chains, Density, Sampling, sample_from, step_lengths

_PILOT = Sampling(draws=100, tune=150, chains=2, seed=0)
_MAX_PILOTS = 5
# In logs, between a pilot's c and the one that it calls for: to stop, and to warn.
_SETTLED, _UNSETTLED = 0.15, 0.5
_MAX_R_HAT, _MAX_WITHOUT_EVENTS = 1.3, 0.15
_MAX_FULL, _MAX_REPORTED = 60, 200


def calibrate_shared(
    problem: EffectsProblem,
    coordinates: Coordinates,
    dependence: Dependence,
    posterior_of: Callable[[EffectsAdjustment], Density],
    seed: int,
    report: Report,
) -> EffectsFit:
    """Give the adjustment, and the errors that it aims at."""
    is_tempered = problem.blocks is None
    # Weights far from 1, as a survey's are, would make the first pilot overfit or learn nothing.
    common = problem.typical_weight if is_tempered else 1.0
    adjustment = EffectsAdjustment(coordinates.layout, np.array(1 / common), problem.multipliers)
    centre, scales = problem.point, np.full(len(problem.point), 0.3)
    for done in range(1, _MAX_PILOTS + 1):
        sampling = replace(
            _PILOT, seed=seed, round=done, report=relabelled(report, f"Pilot {done}")
        )
        chains = sample_from(posterior_of(adjustment), sampling, centre, scales)
        centre, scales = chains.rows.mean(axis=0), np.maximum(chains.rows.std(axis=0), 1e-12) / 2
        report(f"Scores {done}", 0.0)
        pilot = _Pilot(problem, coordinates, dependence, chains, common)
        gap = abs(np.log(pilot.common / common))
        is_unweighted = done == 1 and problem.sampled is not problem.target
        if not is_unweighted and (gap < _SETTLED or (done > 1 and not pilot.found.is_rest_checked)):
            break
        common, adjustment = pilot.common, pilot.adjustment(is_final=False)
    doubts = [*pilot.found.doubts, *pilot.doubts(), *problem.doubts(pilot.sampled.centre)]
    if gap > _UNSETTLED and done == _MAX_PILOTS:
        doubts.append(
            f"The power of the likelihood still moved by a factor of {np.exp(gap):.1f} after "
            f"{_MAX_PILOTS} pilots, so the data cannot tell their dependence from the model's own "
            "effects. Give each effect more clusters, or model the dependence."
        )
    return pilot.fit(f"{pilot.found.source} and {done} pilots", tuple(doubts))


@dataclass(frozen=True)
class _Pilot:
    """Draws of the model with J taken to be `assumed` times H, and what follows from them."""

    problem: EffectsProblem
    coordinates: Coordinates
    dependence: Dependence
    chains: Chains
    assumed: float

    @cached_property
    def found(self) -> Directions:
        typical = self.problem.typical_weight
        return Directions.of(self.target, self.posterior, self._kinds, self.dependence, typical)

    @cached_property
    def common(self) -> float:
        """c. Beside nested effects it is often 1, and then most directions need no stretch."""
        common = self.found.common
        return 1.0 if self.problem.blocks and abs(np.log(common)) < _SETTLED else common

    @cached_property
    def target(self) -> Neighbourhood:
        return self._neighbourhood(self.problem.target)

    @cached_property
    def sampled(self) -> Neighbourhood:
        if self.problem.sampled is self.problem.target:
            return self.target
        marginal, (position, scales, _) = self.problem.sampled, self.target.centre
        near = Neighbourhood.of(
            marginal, marginal.mode(position, scales), self._columns, self.target.axes
        )
        return self._with_marginal_variances(near)

    @cached_property
    def posterior(self) -> Quadratic:
        near, is_fixed = self.target, self._kinds != "effect"
        slopes, prior = self._prior(near.axes)
        slopes = (np.linalg.solve(near.axes.T, slopes) * is_fixed) @ near.axes
        return Quadratic(near.curvature, prior, slopes, self.assumed)

    def adjustment(self, is_final: bool = True) -> EffectsAdjustment:
        """Give every direction the curvature 1 / J, about the likelihood's own peak."""
        problem, joint, near, found = self.problem, self.problem.joint, self.target, self.found
        power = 1.0 if problem.blocks else 1 / self.common
        adjustment = EffectsAdjustment(
            self.coordinates.layout, np.array(power), problem.multipliers
        )
        basis, variability = self._variability(found.widened if is_final else None)
        stretch = matrix_power(power * variability, -0.5, lowest=1e-3 * power * self.common)
        peak = source = self._peak(basis)
        if problem.blocks is not None:
            # The sampled likelihood has a curvature and a peak of its own, which the map undoes.
            own = basis.T @ self.sampled.curvature @ basis
            stretch = matrix_power(own, -0.5, lowest=1e-2) @ stretch
            source = self._sampled_peak(basis, matrix_power(own, -1, lowest=1e-2), stretch)
        shift, change = source - stretch @ peak, stretch - np.eye(len(stretch))
        is_moved = (abs(change) > 1e-6).any(axis=0) | (abs(shift) > 1e-6)
        basis, change, shift = basis[:, is_moved], change[is_moved][:, is_moved], shift[is_moved]
        if not basis.size:
            return adjustment

        position, slopes = near.centre.position, self._slopes
        read = np.linalg.solve(near.axes.T, near.curvature @ basis)
        write = slopes @ (near.axes @ basis)
        if problem.blocks is not None:
            follow = np.zeros((len(position), basis.shape[1]))
            follow[problem.blocks.columns] = self.sampled.regression @ basis
            write = np.vstack([write, follow[joint.columns(problem.roles.nested)]])
        return adjustment._replace(
            centre=self.coordinates.at(joint, position),
            read=slopes @ (self._inverse_gram @ read) @ change.T,
            write=np.ascontiguousarray(write.T),
            shift=write @ shift,
        )

    def fit(self, source: str, doubts: tuple[str, ...]) -> EffectsFit:
        """Approximate the calibrated posterior, with the shared effects' scales held still."""
        problem, near, found = self.problem, self.target, self.found
        roles, curvature, prior = problem.roles, near.curvature, self.posterior.prior

        def under(full: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Give the posterior's covariance, and the adjusted likelihood's slopes."""
            basis, variability = self._variability(full)
            read = curvature @ basis
            gains = read @ matrix_power(variability, -1, lowest=1e-3 * self.common)
            root = inverse_root(gains @ read.T + prior)
            return root @ root.T, gains @ self._peak(basis)

        covariance, (widened, slopes) = under(found.matrix)[0], under(found.widened)
        position = near.centre.position.copy()
        position[self._columns] += near.axes @ widened @ (slopes + self._prior(near.axes)[0])
        unchecked = found.full @ found.unchecked @ found.full.T
        if not found.is_rest_checked:
            unchecked = unchecked + found.rest @ found.rest.T
        gain, naive = covariance @ curvature / self.common, inverse_root(curvature + prior)
        axes = np.zeros((len(position), len(self._columns)))
        axes[self._columns] = near.axes
        spans, names = problem.joint.flat.spans, self.coordinates.layout.parameters
        return EffectsFit(
            self.adjustment(),
            [k for k in names if k not in self._effects and len(spans[k]) <= _MAX_REPORTED],
            position,
            axes,
            covariance,
            widened,
            naive @ naive.T,
            self.common * gain @ unchecked @ gain.T,
            roles.spreads,
            None if found.leverage is None else (found.leverage, gain @ found.full),
            found.df,
            None,
            [*roles.nested, *(() if found.is_rest_checked else self._effects)],
            1 / self.common,
            np.nan,
            source,
            doubts,
        )

    def doubts(self) -> Iterator[str]:
        draws = self._drawn.reshape(_PILOT.chains, -1, self._drawn.shape[1])
        draws = draws[..., np.ptp(draws, axis=(0, 1)) > 0]
        if (r_hat := np.median(array_stats.rhat(draws, 0, 1, method="split"))) > _MAX_R_HAT:
            yield (
                f"The pilot's chains disagree: R-hat is {r_hat:.2f}, above {_MAX_R_HAT}. The model "
                "may have several modes. Check that the plain model samples well, or give "
                "`initvals`."
            )
        if (share := self._share_without_events()) > _MAX_WITHOUT_EVENTS:
            yield (
                f"Events are rare: {share:.0%} of the effects see only one outcome, above "
                f"{_MAX_WITHOUT_EVENTS:.0%}. Their spread then comes out too large, and its 95% "
                "interval covers less. Merge small groups, or model the clusters' own effects."
            )

    def _share_without_events(self) -> float:
        """Give the share of shared effects whose discrete data all pull one way."""
        joint, position = self.problem.joint, self.target.centre.position
        if not (self._effects and all(map(is_discrete, joint.flat.parts.observed.values()))):
            return 0.0
        columns, there = joint.columns(self._effects), position.copy()
        there[columns] += 1e-3
        signs = np.sign(joint.terms(there) - joint.terms(position))[joint.units]
        net, most = (
            abs(joint.gradient(position, joint.weights(w))[1][columns]) for w in (1, signs)
        )
        return (
            float(np.mean(np.isclose(net, most, rtol=1e-3, atol=0)[most > 0])) if most.any() else 0
        )

    def _variability(self, full: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Give all the directions, and J in them: with no `full` block, c alone."""
        found = self.found
        basis, ratios = (
            np.hstack([found.full, found.rest]),
            np.full(found.rest.shape[1], self.common),
        )
        if full is None:
            own = self._kinds == "spread"  # a pilot leaves the nested effects' sds as they are
            return basis, np.diag(
                np.append(np.where(found.full[own].any(axis=0), 1, self.common), ratios)
            )
        return basis, linalg.block_diag(
            full, np.diag(np.where(found.is_special, found.ratios, ratios))
        )

    def _peak(self, basis: np.ndarray) -> np.ndarray:
        """Give how far the target's peak lies along all the directions, which is its slope."""
        slopes = self._gradient(self.target) @ basis
        slopes[: len(self.found.slopes)] = self.found.slopes
        return slopes

    def _sampled_peak(
        self, basis: np.ndarray, inverse: np.ndarray, stretch: np.ndarray
    ) -> np.ndarray:
        """Do so for the likelihood that is sampled, whose curvature has this `inverse`."""
        sampled, target, peak = self.sampled, self.target, self._peak(basis)

        def slope(near: Neighbourhood, k: int, at: np.ndarray) -> float:
            ends = (near.terms(near.moved(at + step * basis[:, k])).sum() for step in (0.1, -0.1))
            return np.subtract(*ends) / 0.2

        slopes, origin = (
            peak + (self._gradient(sampled) - self._gradient(target)) @ basis,
            0 * basis[:, 0],
        )
        for k in range(len(self.found.slopes) if sampled is not target else 0):
            slopes[k] = peak[k] + slope(sampled, k, origin) - slope(target, k, origin)
        # A variance sees the other parameters where they are read: nearer to their peak, and with
        # less spread, than the posterior has them. That leaves it smaller residuals.
        is_variance = abs(basis[self._is_variance]).sum(axis=0) > 1e-6
        read_at = basis @ ((inverse @ slopes - stretch @ peak) * ~is_variance)
        for k in np.flatnonzero(is_variance):
            from_spread = peak[k] - slope(target, k, origin)
            slopes[k] = slope(sampled, k, read_at) + from_spread / self.common
        return inverse @ slopes

    def _gradient(self, near: Neighbourhood) -> np.ndarray:
        gradient = self.problem.joint.gradient(near.centre.position, near.marginal.weights)[1]
        return gradient[self._columns] @ near.axes

    @cached_property
    def _columns(self) -> np.ndarray:
        return self.problem.joint.columns(self.coordinates.names)

    @cached_property
    def _effects(self) -> list[str]:
        """The shared effects: vectors that have a scale, or a free variable in their prior."""
        roles, spans = self.problem.roles, self.problem.joint.flat.spans
        found = [k for k in self.coordinates.layout.parameters if k in roles.hierarchical]
        return [*(name for name in found if len(spans[name]) > 1), *self.coordinates.layout.scaled]

    @cached_property
    def _kinds(self) -> np.ndarray:
        """Put as many variables in the full block as the clusters have room for, smallest first."""
        problem, spans = self.problem, self.problem.joint.flat.spans
        kinds = dict.fromkeys(self.coordinates.names, "effect")
        room = min(max(self.dependence.count(problem.joint.unit_count) // 2, 2), _MAX_FULL)
        for name in sorted(set(kinds) - set(self._effects), key=lambda k: (len(spans[k]), k)):
            if name in problem.roles.spreads:
                kinds[name] = "spread"
            elif len(spans[name]) <= max(room, 1):
                kinds[name] = "scale" if problem.is_scale(name) else "coefficient"
                room -= len(spans[name])
        return np.repeat([*kinds.values()], [len(spans[name]) for name in kinds])

    @cached_property
    def _drawn(self) -> np.ndarray:
        """Some of the coordinates at each draw."""
        joint, size = self.problem.joint, self._slopes.shape[0]
        some = np.unique(np.linspace(0, size - 1, 50).astype(int))
        return np.array([self.coordinates.at(joint, x)[some] for x in self.chains.rows[::2]])

    @cached_property
    def _slopes(self) -> np.ndarray:
        return self.coordinates.slopes(self.problem.joint, self.chains.rows.mean(0), self._columns)

    @cached_property
    def _inverse_gram(self) -> np.ndarray:
        return pseudo_inverse((self._slopes.T @ self._slopes).toarray())

    @cached_property
    def _mean(self) -> np.ndarray:
        """The position at which the coordinates have their mean, with the scales at theirs."""
        joint, rows, at = self.problem.joint, self.chains.rows, self.coordinates.at
        mean = rows.mean(axis=0)
        miss = sum(at(joint, x) for x in rows) / len(rows) - at(joint, mean)
        # An effect whose scale has all but vanished cannot make up for the draws in which it has not.
        step = self._inverse_gram @ (self._slopes.T @ miss)
        mean[self._columns] += np.clip(step, *np.outer([-2, 2], rows[:, self._columns].std(axis=0)))
        return mean

    def _prior(self, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Measure across whole standard deviations, where a Laplace prior has some hold."""
        spread = self.chains.rows[:, self._columns].std(axis=0)
        slopes, curvature = self.problem.prior_derivatives(
            self._mean, self._columns, np.diag(spread)
        )
        turn = axes / spread[:, None]
        return slopes @ turn, turn.T @ matrix_power(curvature, 1) @ turn

    def _neighbourhood(self, marginal: Marginal) -> Neighbourhood:
        """Take axes that each move one coordinate, by about its error given the others."""
        centre, columns, joint = marginal.mode(self._mean), self._columns, self.problem.joint
        lengths = self.chains.rows[:, columns].std(axis=0)
        if marginal.is_kinked:

            def heights(points: np.ndarray) -> np.ndarray:
                positions = np.tile(centre.position, (len(points), 1))
                positions[:, columns] = points
                return (
                    np.array([joint.terms(x) @ marginal.weights for x in positions]) / self.assumed
                )

            reach = step_lengths(heights, centre.position[columns], np.diag(lengths), fall=0.5)
            lengths = lengths * np.minimum(reach, 1)
        near = Neighbourhood.of(marginal, centre, columns, np.diag(lengths))
        for _ in range(2 if marginal.is_kinked else 0):
            # Wide differences are noisy, and along the posterior's own axes that does least harm.
            root = inverse_root(near.curvature / self.assumed + self._prior(near.axes)[1])
            turned, back = (
                Neighbourhood.of(marginal, centre, columns, near.axes @ root),
                np.linalg.inv(root),
            )
            near = replace(near, curvature=back.T @ turned.curvature @ back)
        return self._with_marginal_variances(near)

    def _with_marginal_variances(self, near: Neighbourhood) -> Neighbourhood:
        """Beside nested effects, take the curvature of σ and τ from the marginal likelihood."""
        if near.marginal.blocks is None:
            return near
        curvature = near.curvature.copy()
        variances = self._is_variance
        axes = np.eye(len(curvature))[:, variances]
        own = (
            near.expansion(axes, np.full(axes.shape[1], 0.25), lambda x: x.sum(keepdims=True))[1][0]
            if axes.size
            else 0
        )
        curvature[variances], curvature[:, variances] = 0, 0
        curvature[np.ix_(variances, variances)] = own
        is_spread = self._kinds == "spread"
        curvature[np.ix_(is_spread, ~is_spread)] = curvature[np.ix_(~is_spread, is_spread)] = 0
        return replace(near, curvature=curvature)

    @cached_property
    def _is_variance(self) -> np.ndarray:
        flat, names = self.problem.joint.flat, self.coordinates.names
        is_ordered = [
            getattr(flat.parts.transforms[k], "name", "") in ("ordered", "zerosum") for k in names
        ]
        sizes = [len(flat.spans[name]) for name in names]
        return np.isin(self._kinds, ["spread", "scale"]) & ~np.repeat(is_ordered, sizes)
