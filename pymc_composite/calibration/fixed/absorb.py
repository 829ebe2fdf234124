"""Absorb effects by index: maximise them out, and leave a likelihood of the other parameters.

In that `ProfiledLikelihood` the effects follow the other parameters φ along their regression,
a = â + B (φ - φ̂). It has the profile likelihood's value, scores and H at the maximum, which is all
that a sandwich needs. For a normal regression it is the within transformation, and exact
everywhere.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from pymc_composite._density import (
    MAX_PARAMETERS,
    STEP,
    Density,
    Maximum,
    slopes_along,
    value_scale,
)
from pymc_composite._pymc.progress import Report
from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.fixed.indexed import FEWEST_LEVELS, IndexedEffects
from pymc_composite.calibration.fixed.newton import JointMaximum, maximise
from pymc_composite.calibration.likelihood import Arguments, Likelihood
from pymc_composite.calibration.surveys import intersection
from pymc_composite.calibration.units import Units
from pymc_composite.errors import listing

# Beside absorbed effects, a variable that clusters share is still reported up to this size.
_MOST_REPORTED = 200


@dataclass(frozen=True)
class Embedding:
    """The linear map from the other parameters to the whole position, effects included."""

    origin: np.ndarray  # the whole position at the maximum
    columns: np.ndarray  # where the other parameters lie in it
    slopes: np.ndarray  # (coordinate of the whole position, other parameter)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """Map a position, or each row of several."""
        return self.origin + (positions - self.origin[self.columns]) @ self.slopes.T


@dataclass(frozen=True)
class _ProfiledDensity:
    """A `Density` of the whole position, as a function of the other parameters."""

    whole: Density
    embed: Embedding

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.whole(self.embed(points))

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        return self.whole.log_prior(self.embed(points))

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.whole.with_gradient(self.embed(point))
        return value, gradient @ self.embed.slopes


class ProfiledLikelihood(Likelihood):
    """The likelihood of the variables in `names`, with all the others following them."""

    def __init__(
        self, whole: Likelihood, names: list[str], embed: Embedding, density: Density
    ) -> None:
        self.model, self.data, self.data_inputs = whole.model, whole.data, whole.data_inputs
        self.flat, self.terms, self.whole_start = whole.flat, whole.terms, whole.whole_start
        self._choose_parameters(names)
        self.whole, self.embed, self._density = whole, embed, _ProfiledDensity(density, embed)

    def terms_at(self, position: np.ndarray, arguments: Arguments = None) -> dict[str, np.ndarray]:
        """Evaluate each observed variable's array of log-likelihood terms."""
        return self.whole.terms_at(self.embed(position), arguments)

    def separable_terms_at(
        self, position: np.ndarray, arguments: Arguments = None
    ) -> dict[str, np.ndarray]:
        """Evaluate the separable form of the terms whose rows interact."""
        return self.whole.separable_terms_at(self.embed(position), arguments)

    def density(self, arguments: Arguments = None, searches: float = 1) -> Any:
        """Return the log-likelihood of the data that the effects were fitted to."""
        return self._density

    def weighted_gradient(
        self, position: np.ndarray, weights: Sequence[np.ndarray], arguments: Arguments = None
    ) -> np.ndarray:
        """Differentiate the sum of the terms, each array of them times an array of weights."""
        gradient = self.whole.weighted_gradient(self.embed(position), weights, arguments)
        return gradient @ self.embed.slopes


@dataclass(frozen=True)
class Absorbed:
    """The effects that were maximised out, and the likelihood that is left."""

    effects: list[IndexedEffects]
    whole: Units  # with the effects as parameters
    density: Density  # likewise
    joint: JointMaximum
    units: Units  # of a `ProfiledLikelihood`
    embed: Embedding
    best: Maximum  # whose basis ends with the aliased directions

    @property
    def names(self) -> list[str]:
        """The absorbed variables."""
        return [x.name for x in self.effects]

    @property
    def aliased_count(self) -> int:
        """The number of directions that the effects can undo."""
        return int(self.joint.profile.is_aliased.sum())

    def unit_moves(self) -> list[np.ndarray]:
        """Make, for each variable, the move of every element by its own error."""
        block, moves, start = self.joint.block, [], 0
        errors = np.where(block.is_finite, block.matrix.diagonal(), np.inf) ** -0.5
        for x in self.effects:
            moves.append(
                x.moved(np.zeros_like(self.embed.origin), errors[start:][: len(x.columns)])
            )
            start += len(x.columns)
        return moves

    def leverage_correction(self, dependence: Dependence, best: Maximum, power: float) -> Any:
        """Compute what CR2 or CR3 adds to the units' scores, for effects that span clusters.

        The rows that an effect has in one cluster hold a share λ of its curvature, so the fit
        shrinks their residuals' mean. Multiplying that mean by (1 - λ)^`power` restores it.
        """
        groupings = dependence.groupings(len(self.effects[0].element))
        at, basis, step = self.embed.origin, self.embed.slopes @ best.basis, best.step
        added: Any = 0.0
        for x, own in zip(self.effects, self.joint.block.derivatives, strict=True):
            if any(map(x.is_nested, groupings)):
                continue
            cells = reduce(intersection, groupings, x.element)
            slope, curvature = (np.bincount(cells, v)[cells] for v in (own.slopes, own.curvatures))
            shares = curvature / np.bincount(x.element, own.curvatures)[x.element]
            is_shared = (shares > 0) & (shares < 1 - 1e-6)
            mean_residual = slope / curvature * ((1 - shares) ** power - 1)
            below, above = (
                slopes_along(self.whole.terms, x.moved(at, sign * own.step), basis, 10 * step)
                for sign in (-1, 1)
            )
            cross = (below - above) / (2 * own.step)
            added = added + cross * np.where(is_shared, mean_residual, 0)[:, None]
        return added


def absorb(units: Units, dependence: Dependence, report: Report) -> Absorbed | str | None:
    """Absorb any effects by index that need it, or say why that failed. None means there are none.

    They need it if they lie within clusters, or if the model is too large for dense matrices.
    """
    likelihood = units.likelihood
    effects = _effects_to_absorb(units, dependence)
    if not effects:
        return None
    absorbed = listing(x.name for x in effects)
    names = [name for name in likelihood.names if name not in {x.name for x in effects}]
    if not names:
        return f"{absorbed} has fixed effects, and no parameter is common to the clusters."
    columns = likelihood.columns(names)
    if len(columns) > MAX_PARAMETERS:
        return None
    # The search takes few enough passes that compiling would cost more than it saves.
    density = replace(likelihood.density(units.arguments), compiles_gradient=False)
    joint = maximise(units, effects, density, report)
    if joint is None:
        return (
            f"The search for the maximum did not converge, with the fixed effects {absorbed}. It "
            "needs a smooth likelihood with one interior maximum in the other parameters. Look for "
            "a covariate that separates the outcomes, or give a better start with `initvals`."
        )
    slopes = joint.profile.directions / np.diag(joint.profile.directions[columns])
    embed = Embedding(joint.position, columns, slopes)
    profiled = replace(units, likelihood=ProfiledLikelihood(likelihood, names, embed, density))
    best = _classified(profiled, joint, columns, _has_finite_effects(effects, joint))
    if fault := best.fault(profiled.likelihood.names_of):
        return fault
    return Absorbed(effects, units, density, joint, profiled, embed, best)


def _effects_to_absorb(units: Units, dependence: Dependence) -> list[IndexedEffects]:
    likelihood = units.likelihood
    names = [k for k in likelihood.names if len(likelihood.flat.spans[k]) >= FEWEST_LEVELS]
    # Effects whose prior is learned are random ones, and to fix them would be another model.
    if not names or dependence.estimator is None or likelihood.is_hierarchical:
        return []
    at = likelihood.whole_start[likelihood.active]
    terms = units.terms(at)
    found = [x for name in names if (x := IndexedEffects.find(units, name, at, terms))]
    groupings = dependence.groupings(len(terms))
    nested = [x.name for x in found if any(map(x.is_nested, groupings))]
    if not nested and len(at) <= MAX_PARAMETERS:
        return []
    return [x for x in found if x.name in nested or len(x.columns) > _MOST_REPORTED]


def _has_finite_effects(effects: list[IndexedEffects], joint: JointMaximum) -> np.ndarray:
    """Flag the units that read no effect which has gone to infinity."""
    ends = np.cumsum([len(x.columns) for x in effects])
    by_variable = zip(effects, np.split(joint.block.is_finite, ends[:-1]), strict=True)
    return np.all([np.append(is_finite, True)[x.element] for x, is_finite in by_variable], axis=0)


def _classified(
    units: Units, joint: JointMaximum, columns: np.ndarray, counts: np.ndarray
) -> Maximum:
    """Check that the likelihood falls both ways along each direction that is not aliased.

    Along an aliased one it must stay level. If it does not, the ridge is curved, as it is between
    non-centred effects and their scale. Only the units flagged in `counts` are summed, since an
    infinite effect would make up for any move, and is held at a finite value here.
    """
    at, basis, unit = (
        joint.position[columns],
        joint.profile.basis[columns],
        value_scale(joint.value),
    )
    top, steps = units.terms(at)[counts], (unit**0.5, -(unit**0.5))
    falls = np.array(
        [[(top - units.terms(at + step * x)[counts]).sum() for step in steps] for x in basis.T]
    )
    is_aliased, shape = joint.profile.is_aliased, "peak"
    is_wrong = is_aliased & ~(abs(falls).max(axis=1) < 0.01 * unit)
    if is_wrong.any():
        shape = "ridge"
    elif (is_wrong := ~is_aliased & (falls < 0.02 * unit).any(axis=1)).any():
        shape = "boundary"
    culprits = (abs(joint.profile.axes[:, is_wrong]) > 0.2).any(axis=1)
    return Maximum(at, joint.value, basis, STEP * unit**0.5, True, shape, culprits)  # type: ignore[arg-type]
