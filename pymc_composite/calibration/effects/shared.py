"""Calibrate a model that needs its prior: one with shared effects, a spline or shrinkage.

A short run of NUTS, the *pilot*, gives the posterior's centre, and `directions` gives J over H
there. A pilot of the plain model overfits, so it is run again with the likelihood tempered by the
common value c of that ratio, until c settles. The likelihood is then raised to the power 1 / c, and
stretched along the few directions whose ratio is not c.

If the model has nested effects too, a power of the joint density would not be that power of the
marginal likelihood. So there is then no power, and the stretch does all the work.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_composite._density import Density, Sampling, sample_from
from pymc_composite._pymc.progress import Report, relabelled
from pymc_composite.calibration.adjustment import EffectsAdjustment
from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.effects.directions import Directions
from pymc_composite.calibration.effects.fit import EffectsFit
from pymc_composite.calibration.effects.marginal import LocalLikelihood
from pymc_composite.calibration.effects.pilot import Coordinates, Pilot
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.matrices import inverse_root, matrix_power

_PILOT = Sampling(draws=100, tune=150, chains=2, seed=0)
_MAX_PILOTS = 5
# In logs, between a pilot's c and the one that it calls for: to stop, and to warn.
_SETTLED, _UNSETTLED = 0.15, 0.5
_MAX_REPORTED = 200  # elements of one variable


def calibrate_shared(
    problem: EffectsProblem,
    coordinates: Coordinates,
    dependence: Dependence,
    posterior_of: Callable[[EffectsAdjustment], Density],
    seed: int,
    report: Report,
) -> EffectsFit:
    """Run pilots until c settles, and find the adjustment and the errors that it aims at."""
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
        pilot = Pilot(problem, coordinates, dependence, chains, common)
        stretch = _PilotAdjustment(pilot)
        gap = abs(np.log(stretch.common / common))
        is_unweighted = done == 1 and problem.sampled is not problem.target
        if not is_unweighted and (
            gap < _SETTLED or (done > 1 and not stretch.found.is_rest_checked)
        ):
            break
        common, adjustment = stretch.common, stretch.adjustment(is_final=False)
    doubts = [*stretch.found.raw.doubts, *pilot.doubts(), *problem.doubts(pilot.sampled.centre)]
    if gap > _UNSETTLED and done == _MAX_PILOTS:
        doubts.append(
            f"The power of the likelihood still moved by a factor of {np.exp(gap):.1f} after "
            f"{_MAX_PILOTS} pilots, so the data cannot tell their dependence from the model's own "
            "effects. Give each effect more clusters, or model the dependence."
        )
    raw = stretch.found.raw
    return stretch.fit(f"{raw.count:.0f} {raw.source} and {done} pilots", tuple(doubts))


@dataclass(frozen=True)
class _PilotAdjustment:
    """The adjustment that one pilot calls for."""

    pilot: Pilot

    @cached_property
    def found(self) -> Directions:
        """The estimate of J at the pilot's mean."""
        typical = self.pilot.problem.typical_weight
        return Directions.of(
            self.pilot.target,
            self.pilot.posterior,
            self.pilot.kinds,
            self.pilot.dependence,
            typical,
        )

    @cached_property
    def common(self) -> float:
        """The common ratio. Beside nested effects it is often 1, which needs no stretch."""
        common = self.found.common
        return 1.0 if self.pilot.problem.blocks and abs(np.log(common)) < _SETTLED else common

    def adjustment(self, is_final: bool = True) -> EffectsAdjustment:
        """Build the map that turns the curvature H into HJ⁻¹H, about the likelihood's maximum.

        For the next pilot, J is taken to be c times H. Only the final map uses all of its estimate.
        """
        problem, near, found = self.pilot.problem, self.pilot.target, self.found
        power = 1.0 if problem.blocks else 1 / self.common
        adjustment = EffectsAdjustment(
            self.pilot.coordinates.layout, np.array(power), problem.multipliers
        )
        basis, variability = self._variability(found.widened if is_final else None)
        stretch = matrix_power(power * variability, -0.5, lowest=1e-3 * power * self.common)
        peak = source = self._peak(basis)
        if problem.blocks is not None:
            # The sampled likelihood has a curvature and a peak of its own, which the map undoes.
            own = basis.T @ self.pilot.sampled.curvature @ basis
            stretch = matrix_power(own, -0.5, lowest=1e-2) @ stretch
            source = self._sampled_peak(basis, matrix_power(own, -1, lowest=1e-2), stretch)
        shift, change = source - stretch @ peak, stretch - np.eye(len(stretch))
        # Only the few directions that the map changes go into the model, as `read` and `write`.
        is_moved = (abs(change) > 1e-6).any(axis=0) | (abs(shift) > 1e-6)
        basis, change, shift = basis[:, is_moved], change[is_moved][:, is_moved], shift[is_moved]
        if not basis.size:
            return adjustment

        position, slopes = near.centre.position, self.pilot.slopes
        read = np.linalg.solve(near.axes.T, near.curvature @ basis)
        write = slopes @ (near.axes @ basis)
        if problem.blocks is not None:
            write = np.vstack(
                [write, problem.in_model_order(self.pilot.sampled.regression @ basis)]
            )
        return adjustment._replace(
            centre=self.pilot.coordinates.at(problem.joint, position),
            read=slopes @ (self.pilot.inverse_gram @ read) @ change.T,
            write=np.ascontiguousarray(write.T),
            shift=write @ shift,
        )

    def fit(self, source: str, doubts: tuple[str, ...]) -> EffectsFit:
        """Approximate the calibrated posterior, with the shared effects' scales held still."""
        problem, near, found = self.pilot.problem, self.pilot.target, self.found
        roles, curvature, prior = problem.roles, near.curvature, self.pilot.posterior.prior

        def under(full: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Compute the posterior's covariance, and the adjusted likelihood's slopes."""
            basis, variability = self._variability(full)
            read = curvature @ basis
            gains = read @ matrix_power(variability, -1, lowest=1e-3 * self.common)
            root = inverse_root(gains @ read.T + prior)
            return root @ root.T, gains @ self._peak(basis)

        covariance, (widened, slopes) = under(found.matrix)[0], under(found.widened)
        position = near.centre.position.copy()
        position[self.pilot.columns] += (
            near.axes @ widened @ (slopes + self.pilot.prior(near.axes)[0])
        )
        unchecked = found.full @ found.unchecked @ found.full.T
        if not found.is_rest_checked:
            unchecked = unchecked + found.rest @ found.rest.T
        gain, naive = covariance @ curvature / self.common, inverse_root(curvature + prior)
        axes = np.zeros((len(position), len(self.pilot.columns)))
        axes[self.pilot.columns] = near.axes
        spans, names = problem.joint.flat.spans, self.pilot.coordinates.layout.parameters
        effects = self.pilot.effects
        return EffectsFit(
            adjustment=self.adjustment(),
            reported=[k for k in names if k not in effects and len(spans[k]) <= _MAX_REPORTED],
            position=position,
            axes=axes,
            covariance=covariance,
            widened=widened,
            naive=naive @ naive.T,
            unchecked=self.common * gain @ unchecked @ gain.T,
            spreads=roles.spreads,
            leverage=None if found.leverage is None else (found.leverage, gain @ found.full),
            df=found.raw.df or found.raw.count - 1,
            correction=None,
            uncalibrated=[*roles.nested, *(() if found.is_rest_checked else effects)],
            magnitude=float(1 / self.common),
            log_likelihood=np.nan,
            source=source,
            doubts=doubts,
        )

    def _variability(self, full: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Assemble all the directions, and J in them. With no `full` block, J is c alone."""
        found = self.found
        basis, ratios = np.hstack([found.full, found.rest]), np.full(len(found.ratios), self.common)
        if full is None:  # a pilot leaves the nested effects' sds as they are
            is_spread = found.full[self.pilot.kinds == "spread"].any(axis=0)
            full = np.diag(np.where(is_spread, 1, self.common))
        else:
            ratios = np.where(found.is_special, found.ratios, ratios)
        return basis, linalg.block_diag(full, np.diag(ratios))

    def _peak(self, basis: np.ndarray) -> np.ndarray:
        """Find how far the target's maximum lies along each direction.

        H is the identity in these directions, so that distance is the slope.
        """
        slopes = self._gradient(self.pilot.target) @ basis
        slopes[: len(self.found.slopes)] = self.found.slopes
        return slopes

    def _sampled_peak(
        self, basis: np.ndarray, inverse: np.ndarray, stretch: np.ndarray
    ) -> np.ndarray:
        """Find the maximum of the sampled likelihood, whose curvature has this `inverse`."""
        sampled, target, peak = self.pilot.sampled, self.pilot.target, self._peak(basis)

        def slope(near: LocalLikelihood, k: int, at: np.ndarray) -> float:
            ends = (near.terms(near.moved(at + step * basis[:, k])).sum() for step in (0.1, -0.1))
            return np.subtract(*ends) / 0.2

        origin = np.zeros(len(basis))
        slopes = peak + (self._gradient(sampled) - self._gradient(target)) @ basis
        for k in range(len(self.found.slopes) if sampled is not target else 0):
            slopes[k] = peak[k] + slope(sampled, k, origin) - slope(target, k, origin)
        # A variance sees the other parameters where they are read: nearer to their peak, and with
        # less spread, than the posterior has them. That leaves it smaller residuals.
        is_variance = abs(basis[self.pilot.is_variance]).sum(axis=0) > 1e-6
        read_at = basis @ ((inverse @ slopes - stretch @ peak) * ~is_variance)
        for k in np.flatnonzero(is_variance).tolist():
            from_spread = peak[k] - slope(target, k, origin)
            slopes[k] = slope(sampled, k, read_at) + from_spread / self.common
        return inverse @ slopes

    def _gradient(self, near: LocalLikelihood) -> np.ndarray:
        gradient = self.pilot.problem.joint.gradient(near.centre.position, near.marginal.weights)[1]
        return gradient[self.pilot.columns] @ near.axes
