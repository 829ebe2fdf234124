"""Choose how one data set is to be calibrated, for `calibrate` and `simulation_study` alike.

| The model has | Route |
|---|---|
| a likelihood with a sound sandwich of its own | `SandwichFit` |
| effects that all lie within clusters | `effects.nested` |
| shared effects, or any other need of its prior | `effects.shared` |

The choice follows from the model's structure and, failing that, from a search for the likelihood's
maximum. It is made, and anything impossible is refused, before any sampling.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_composite._density import MAX_PARAMETERS, Density, finite_start, resolve_seed
from pymc_composite._pymc.progress import Report, silent
from pymc_composite._pymc.types import Seed
from pymc_composite.calibration.adjustment import Adjustment
from pymc_composite.calibration.analysis import Analysis, analyse
from pymc_composite.calibration.dependence import Dependence, SmallSample
from pymc_composite.calibration.effects.coordinates import Coordinates
from pymc_composite.calibration.effects.fit import EffectsFit
from pymc_composite.calibration.effects.joint import Joint, JointGraphs
from pymc_composite.calibration.effects.nested import calibrate_nested
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.effects.roles import (
    FEWEST_EFFECTS,
    ordinary_point,
    refuse_tied,
    sort_variables,
    tied_effects,
)
from pymc_composite.calibration.effects.shared import calibrate_shared
from pymc_composite.calibration.effects.stretch import EffectsAdjustment
from pymc_composite.calibration.leverage import AMPLE_DF
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.posterior import AdjustedPosterior
from pymc_composite.calibration.scales import bias_of_scales, pull_on_scales
from pymc_composite.calibration.units import Units
from pymc_composite.errors import listing

# With more parameters, a hierarchical model's own maximum is not worth a search; and with many
# more, the clusters' Hessians would take long.
_SOME_PARAMETERS, _MANY_PARAMETERS = 12, 100
_FEWEST_CLUSTERS = 3
_PASSES = 1500  # over the data, about, for a model with effects


@dataclass(frozen=True)
class SandwichFit:
    """A likelihood that has a sandwich of its own."""

    analysis: Analysis
    method: str

    @property
    def adjustment(self) -> Adjustment:
        """What to do to the likelihood."""
        adjustment = Adjustment.of(self.method, self.analysis.widened)
        if not self.analysis.uses_df or adjustment.stretch is None:
            return adjustment
        shift = bias_of_scales(self.analysis, adjustment.stretch) - pull_on_scales(self.analysis)
        return adjustment._replace(shift=shift)


@dataclass(frozen=True)
class Calibrator:
    """What all the data sets of one model share. `searches` is about how many there are."""

    likelihood: Likelihood
    small_sample: SmallSample | None
    searches: float = 1
    _compiled: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def posterior(self) -> AdjustedPosterior:
        """The model under any adjustment."""
        return AdjustedPosterior(self.likelihood)

    @np.errstate(all="ignore")
    def fit(
        self,
        units: Units,
        dependence: Dependence,
        method: str,
        random_seed: Seed,
        report: Report = silent,
    ) -> SandwichFit | EffectsFit:
        """Calibrate one data set."""
        has_vectors = max(map(len, self.likelihood.flat.spans.values())) >= FEWEST_EFFECTS
        problem = self._problem(units, dependence) if has_vectors else None
        count = dependence.count(sum(units.counts.values()))
        obstacle = self._obstacle(dependence, method, count)
        # Under `Crossed` the fewest groups do not limit the rank of J.
        room = np.inf if dependence.source == "Crossed" else count
        route = "own sandwich" if problem is None else _route(problem, room, obstacle is None)
        cause = None if problem is None else _effects_of(problem)

        if route == "nested":
            assert problem is not None
            if not problem.roles.parameters:
                _refuse(cause, "No parameter is common to the clusters, so sample the plain model.")
            _refuse(cause, self._obstacle(dependence, method, count, needs_prior=False))
            return calibrate_nested(problem, dependence, self.small_sample, report)
        if route == "own sandwich":
            found = self._own_sandwich(units, dependence, method, obstacle, random_seed, report)
            if isinstance(found, SandwichFit):
                return found
            cause = cause or found
        _refuse(cause, obstacle)
        problem = problem or self._problem(units, dependence)
        return self._with_prior(problem, dependence, random_seed, report)

    def _own_sandwich(
        self,
        units: Units,
        dependence: Dependence,
        method: str,
        obstacle: str | None,
        random_seed: Seed,
        report: Report,
    ) -> SandwichFit | str:
        """Give the likelihood's own sandwich, or the reason why it will not do."""
        _require_few(len(self.likelihood.active))
        options: Any = {"searches": self.searches, "random_seed": random_seed, "report": report}
        analysis = analyse(units, dependence, self.small_sample, **options)
        if isinstance(analysis, str):
            return analysis
        # Effects that few clusters inform each would get wild errors, and their prior with them.
        if (
            not obstacle
            and self.likelihood.is_hierarchical
            and analysis.fewest_df < AMPLE_DF - 1e-6
        ):
            return "Some parameters rest on few clusters each."
        return SandwichFit(analysis, method)

    def _with_prior(
        self, problem: EffectsProblem, dependence: Dependence, random_seed: Seed, report: Report
    ) -> EffectsFit:
        joint, roles = problem.joint, problem.roles
        _require_few(len(joint.columns(roles.parameters)))
        key = Coordinates, *roles.nested
        if key not in self._compiled:
            self._compiled[key] = Coordinates.of(joint, problem.point, roles)
        coordinates = self._compiled[key]
        # To temper such effects' data would shift weight from the contrasts within clusters to
        # those between them, and so move the estimates.
        refuse_tied(tied_effects(joint, problem.point, roles))

        def posterior_of(adjustment: EffectsAdjustment) -> Density:
            return self.posterior.density(adjustment, joint.arguments)[0]

        # A fixed seed by default, so that a saved fit meets the same model again.
        seed = 0 if random_seed is None else resolve_seed(random_seed)
        return calibrate_shared(problem, coordinates, dependence, posterior_of, seed, report)

    def _problem(self, units: Units, dependence: Dependence) -> EffectsProblem:
        likelihood, key = self.likelihood, tuple(units.axes.items())
        if key not in self._compiled:
            self._compiled[key] = JointGraphs(likelihood.flat, units.axes, likelihood.data.current)
        graphs, arguments = self._compiled[key], likelihood.given(units.arguments)
        if not graphs.has_gradient:
            raise ValueError(
                "The log density has no gradient. Write it from functions that have one."
            )
        count = sum(units.counts.values())
        joint = Joint(graphs, arguments, count, _PASSES * self.searches)
        start = likelihood.whole_start.copy()
        if len(start) <= MAX_PARAMETERS and not joint.has_density(start):
            density = likelihood.density(units.arguments)
            start[likelihood.active] = finite_start(density, np.random.default_rng(0))[0]
        point = ordinary_point(joint, start)
        roles = sort_variables(joint, point, dependence.groupings(count))
        free = likelihood.flat.parts.free
        if named := [name for name in roles.nested if not isinstance(free[name], TensorVariable)]:
            raise ValueError(
                f"{listing(named)} comes from `pymc.dims`, whose log density cannot be adjusted. "
                "Declare these effects with PyMC's plain distributions."
            )
        return EffectsProblem(joint, point, roles, units.weights)

    def _obstacle(
        self, dependence: Dependence, method: str, count: float, needs_prior: bool = True
    ) -> str | None:
        """Say why a model with effects cannot be calibrated as asked, if it cannot."""
        opening = "To calibrate such a model,"
        if needs_prior and self.small_sample in (True, False):
            return f"{opening} leave `small_sample` out."
        if method != "curvature":
            return f"{opening} use `method='curvature'`."
        if dependence.source == "simulate":
            return f"{opening} say what depends on what with `clusters`, `window` or `bandwidth`."
        if count < _FEWEST_CLUSTERS:
            return f"{opening} it takes {_FEWEST_CLUSTERS} clusters at the very least."
        return None


def _route(
    problem: EffectsProblem, room: float, may_use_prior: bool
) -> Literal["own sandwich", "nested", "shared"]:
    """Choose by the model's structure. J is singular with `room` parameters or more."""
    roles = problem.roles
    size = len(problem.joint.columns(roles.parameters))
    needs_prior = bool(roles.shared) or size >= room
    if roles.nested:
        return "shared" if needs_prior or size > _MANY_PARAMETERS else "nested"
    return "shared" if needs_prior and may_use_prior and size > _SOME_PARAMETERS else "own sandwich"


def _effects_of(problem: EffectsProblem) -> str | None:
    """Say what effects a model has, to open a refusal with."""
    roles = problem.roles
    if roles.shared:
        return f"The model has effects that several clusters share: {listing(roles.shared)}."
    return (
        f"{listing(roles.nested)} has effects that lie within clusters." if roles.nested else None
    )


def _refuse(cause: str | None, obstacle: str | None) -> None:
    if obstacle:
        raise ValueError(f"{cause} {obstacle}")


def _require_few(size: int) -> None:
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {size} parameters that several clusters share, and the limit is "
            f"{MAX_PARAMETERS}. Effects that lie within clusters have no limit, so choose "
            "`clusters` that each hold whole effects."
        )
