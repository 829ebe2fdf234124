"""The calibration of a likelihood that has a sandwich of its own, with or without fixed effects.

With no fixed effects, `adjustment.Adjustment.of` says all there is. With them, only the checked
axes are stretched, and the effects follow along their regression, so that they keep the model's own
width given the other parameters. The posterior integrates the effects out, which moves σ away from
its maximum and flattens the likelihood, as REML does. So the stretch is made about that moved
centre, and for the curvature there.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import linalg

from pymc_composite._density import Density, curvature
from pymc_composite.calibration.adjustment import AdjustedNames, Adjustment, EffectsAdjustment
from pymc_composite.calibration.fixed.absorb import Absorbed
from pymc_composite.calibration.godambe import tabulated
from pymc_composite.calibration.likelihood import kish
from pymc_composite.calibration.matrices import matrix_power
from pymc_composite.calibration.record import Calibration, Maximised
from pymc_composite.calibration.result import doubt_of_unchecked
from pymc_composite.calibration.sandwich import Analysis
from pymc_composite.calibration.scales import (
    bias_of_scales,
    doubts_of_a_stretch,
    prior_shift_of_scales,
)
from pymc_composite.model.calibrated import CalibrationMarker
from pymc_composite.model.record import CURVATURE, MAGNITUDE

# A prior is weak if, in every checked direction, and on average over any fixed effects, it has
# under this share of the data's precision.
_WEAK_PRIOR = 0.25


@dataclass(frozen=True)
class SandwichFit:
    """An analysis, and the method by which the likelihood is to be adjusted to it."""

    analysis: Analysis
    method: str

    @cached_property
    def adjustment(self) -> Adjustment | EffectsAdjustment:
        """The adjustment to the widened sandwich, with the small-sample shift of any scales."""
        analysis = self.analysis
        if self.method == "magnitude":
            return Adjustment.of(self.method, analysis.widened)
        if analysis.has_fixed_effects:
            found = self._beside_fixed_effects()
        else:
            found = Adjustment.of(self.method, analysis.widened)
        if analysis.uses_df:
            shift = bias_of_scales(analysis, found.stretch, found.power)
            shift -= prior_shift_of_scales(analysis)
            found = found._replace(shift=shift if found.shift is None else found.shift + shift)
        return _with_effects_following(found, analysis.absorbed) if analysis.absorbed else found

    @property
    def has_weak_prior(self) -> bool:
        """Whether the prior, the effects' included, adds little to what the clusters say."""
        analysis, absorbed = self.analysis, self.analysis.absorbed
        wanted, density = analysis.widened, analysis.likelihood.density(analysis.units.arguments)
        moves = (wanted.basis @ wanted.spread).T
        # Along an aliased direction the prior is all that there is.
        moves = moves[: len(moves) - (absorbed.aliased_count if absorbed else 0)]
        checked, aside = np.split(_bends(density, analysis.position, moves), [analysis.checked])
        # A prior that shrinks the effects makes them random ones, and moves the other estimates.
        shares = [*checked, aside.sum() / max(len(aside), 1)]
        if absorbed:
            bends = _bends(absorbed.density, absorbed.embed.origin, np.array(absorbed.unit_moves()))
            shares += list(bends / [len(x.columns) for x in absorbed.effects])
        return bool((np.array(shares) < _WEAK_PRIOR).all())

    def marker(self, observed: frozenset[str]) -> CalibrationMarker:
        """Record the calibration, in the constant that marks the model and its draws."""
        analysis, adjustment, wanted = self.analysis, self.adjustment, self.analysis.widened
        result = tabulated(analysis)
        doubts = doubts_of_a_stretch(analysis) if self.method == "curvature" else []
        # That each cluster's own effect has no error is no surprise, as with nested effects.
        unchecked = result.se.index[~analysis.is_checked]
        if 0 < len(unchecked) < analysis.variability.count / 2 and not analysis.absorbed:
            doubts.append(doubt_of_unchecked(unchecked))
        result = replace(result, doubts=(*result.doubts, *doubts))
        sd = pd.Series(np.linalg.norm(analysis.contrasts @ wanted.spread, axis=1), result.se.index)
        if isinstance(adjustment, EffectsAdjustment):
            ratios = sd / np.linalg.norm(analysis.contrasts, axis=1)
            values = np.append(1 / result.magnitude, ratios[analysis.is_checked])
            record = Calibration(result, sd, observed, adjustment=adjustment)
            return CalibrationMarker(CURVATURE, values, record)
        names = tuple(analysis.likelihood.names)
        maximum = Maximised(
            names, wanted.position, wanted.basis, analysis.contrasts, wanted.magnitude
        )
        record = Calibration(result, sd, observed, maximum)
        if self.method == "magnitude":
            return CalibrationMarker(MAGNITUDE, adjustment.power, record)
        return CalibrationMarker(CURVATURE, adjustment.stretch, record)

    def _beside_fixed_effects(self) -> Adjustment:
        """Stretch the checked axes alone. The power undoes the scale of any sample weights."""
        analysis, (at, basis, step) = self.analysis, self.analysis.best.differences
        count, weight = analysis.checked, kish(analysis.units.weights.sample)
        centre = at + analysis.incidental.shift(weight)
        density = analysis.likelihood.density(analysis.units.arguments)
        own = curvature(density, centre, basis[:, :count], step) / weight
        wanted = analysis.widened.matrix[:count, :count]
        block = matrix_power(own, -0.5, lowest=1e-2 / weight) @ matrix_power(wanted, -0.5)
        stretch = basis @ linalg.block_diag(block, np.eye(len(at) - count)) @ np.linalg.inv(basis)
        return Adjustment(np.array(1 / weight), centre, stretch, analysis.position - centre)


def _with_effects_following(found: Adjustment, absorbed: Absorbed) -> EffectsAdjustment:
    """Extend a map of the other parameters to the absorbed effects, along their regression."""
    embed, units, size = absorbed.embed, absorbed.whole, len(found.centre)
    read = np.zeros(embed.slopes.shape)
    read[embed.columns] = (found.stretch - np.eye(size)).T
    return EffectsAdjustment(
        AdjustedNames(tuple(units.axes.items()), tuple(units.likelihood.names)),
        found.power,
        centre=embed(found.centre),
        read=read,
        write=np.ascontiguousarray(embed.slopes.T),
        shift=-embed.slopes @ found.stretch @ found.shift,
    )


def _bends(density: Density, at: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Compute the prior's precision along each move, in units of that move."""
    above, below = (density.log_prior(at + sign * moves / 10) for sign in (1, -1))
    return 100 * (2 * density.log_prior(at) - above - below)
