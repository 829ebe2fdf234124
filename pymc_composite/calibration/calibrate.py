"""`calibrate`: a copy of a model, adjusted so that its posterior has the sandwich's width.

`calibrate` reads the model and its dependence, has a `Calibrator` find the adjustment, and applies
that to a copy of the model. `simulation_study` uses the same `Calibrator` for each of its data
sets. There are three routes:

| The model has | H and J come from |
|---|---|
| a sound sandwich of its own, fixed effects or not | `analyse` |
| effects that all lie within clusters | `effects.nested` |
| shared effects, or any other need of its prior | `effects.shared` |

The choice follows from the model's structure and, failing that, from a search for the likelihood's
maximum. It is made, and anything impossible is refused, before any sampling.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_composite._density import MAX_PARAMETERS, Density, finite_start, resolve_seed
from pymc_composite._pymc.bambi import is_bambi
from pymc_composite._pymc.progress import Report, interruptible, silent, staged_progress
from pymc_composite._pymc.types import Clusters, Initvals, Potentials, Seed
from pymc_composite.calibration.adjustment import (
    METHODS,
    AdjustedPosterior,
    EffectsAdjustment,
    adjusted_model,
)
from pymc_composite.calibration.analyse import analyse
from pymc_composite.calibration.dependence import (
    Bandwidth,
    Crossed,
    Dependence,
    Locations,
    Neighbours,
    Simulate,
    SmallSample,
    column_values,
    read_dependence,
)
from pymc_composite.calibration.effects.fit import EffectsFit, tabulated_effects
from pymc_composite.calibration.effects.interacting import own_effects, separable_graphs
from pymc_composite.calibration.effects.joint import Joint, JointGraphs
from pymc_composite.calibration.effects.nested import calibrate_nested
from pymc_composite.calibration.effects.pilot import Coordinates
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.effects.roles import (
    FEWEST_EFFECTS,
    ordinary_point,
    refuse_tied,
    sort_variables,
    tied_effects,
)
from pymc_composite.calibration.effects.shared import calibrate_shared
from pymc_composite.calibration.leverage import AMPLE_DF
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.record import CalibratedModel, Calibration
from pymc_composite.calibration.sandwich_fit import SandwichFit
from pymc_composite.calibration.surveys import LonelyPSU, Population, ReplicateWeights
from pymc_composite.calibration.units import Units
from pymc_composite.errors import listing, warn
from pymc_composite.model.calibrated import CalibrationMarker
from pymc_composite.model.record import CLUSTERS, CURVATURE, RULES, RULES_VERSION

# With more parameters, a hierarchical model's own maximum is not worth a search; and with many
# more, the clusters' Hessians would take long.
_SOME_PARAMETERS, _MANY_PARAMETERS = 12, 100
_FEWEST_CLUSTERS = 3
_PASSES = 1500  # over the data, about, for a model with effects


def calibrate(
    model: pm.Model | None = None,
    *,
    method: str = "curvature",
    clusters: Clusters | Crossed = None,
    strata: Clusters = None,
    population: Population = None,
    lonely_psu: LonelyPSU = "refuse",
    replicates: ReplicateWeights | None = None,
    locations: Locations = None,
    bandwidth: Bandwidth = None,
    neighbours: Neighbours = None,
    window: int | tuple[int, ...] | None = None,
    grid: tuple[int, ...] | None = None,
    simulate: Simulate | None = None,
    simulations: int = 1000,
    small_sample: SmallSample | None = None,
    potentials: Potentials = None,
    initvals: Initvals = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pm.Model:
    """Make a new model whose posterior intervals cover, by adjusting the likelihood alone.

    Random effects that lie within clusters count as part of the likelihood, and every coefficient,
    sd and correlation is calibrated. A model with effects that clusters share, or with a spline, is
    calibrated through short pilot runs of NUTS.

    Parameters
    ----------
    model : Model or bambi.Model, optional
        By default the enclosing one. It is not changed.
    method : {"curvature", "magnitude"}, default "curvature"
        ``"curvature"`` stretches the likelihood about its maximum, in unconstrained space, until
        it has the sandwich's covariance. ``"magnitude"`` raises it to one power, which keeps its
        shape but is right only on average over the parameters.
    clusters, strata, population, lonely_psu, replicates
        The groups, or the survey's design, that J is estimated from, as for `godambe`.
    locations, bandwidth, neighbours, window, grid, simulate, simulations
        The other ways to estimate J, as for `godambe`.
    small_sample : {None, False, True, "CR2", "CR3"}, default None
        As for `godambe`. Wherever its intervals are Student's t, the posterior is widened until its
        95% intervals are those. False and True take the sandwich as it stands, and are refused for
        a model that needs pilots.
    potentials, initvals, progressbar : optional
        As for `godambe`.
    random_seed : int or Generator, optional
        For `simulate`, and for the pilots, whose default is a fixed seed.

    Returns
    -------
    Model or bambi.Model
        With the same variables, priors and forward draws. Its ``godambe`` attribute is the
        `Godambe` that the adjustment came from, which lists what is ``not_calibrated``.

    Notes
    -----
    The adjustment depends on the data, so the pool is no longer externally Bayesian, and its
    evidence means nothing: `log_evidence` refuses it. New data call for a new calibration.

    References
    ----------
    Pauli, Racugno and Ventura (2011). Bayesian composite marginal likelihoods. Statistica Sinica
    21, 149-164.

    Ribatet, Cooley and Davison (2012). Bayesian inference from composite likelihoods, with an
    application to spatial extremes. Statistica Sinica 22, 813-845.

    Examples
    --------
    Four copies of 50 values say no more than the 50 do:

    >>> z = np.random.default_rng(0).normal(size=(50, 1)).repeat(4, axis=1)
    >>> with pm.Model():
    ...     _ = pm.Normal("z", pm.Flat("mu"), 1, observed=z)
    ...     calibrated = pmc.calibrate(progressbar=False)
    >>> idata = pm.sample(model=calibrated, random_seed=0, quiet=True)
    >>> round(float(idata["posterior"]["mu"].std() / z.std() * np.sqrt(50)), 1)
    1.0
    """
    if method not in METHODS:
        raise ValueError(f"`method` is {method!r}. Choose one of {listing(METHODS)}.")
    with interruptible(), staged_progress(progressbar) as report:
        units = Units.of(Likelihood.of(model, potentials, initvals, limit=None))
        dependence = read_dependence(
            units,
            small_sample,
            clusters=column_values(model, clusters),
            strata=column_values(model, strata),
            population=column_values(model, population),
            lonely_psu=lonely_psu,
            replicates=column_values(model, replicates),
            locations=column_values(model, locations),
            bandwidth=bandwidth,
            neighbours=neighbours,
            window=window,
            grid=grid,
            simulate=simulate,
            simulations=simulations,
        )
        _refuse_dims(units.likelihood.model)
        fit = Calibrator(units.likelihood, small_sample).fit(
            units, dependence, method, random_seed, report
        )
        marker = _marker(fit, units.likelihood)
        has_clusters = clusters is not None and units.are_replicates
        by_name = units.split(np.asarray(dependence.codes)) if has_clusters else {}
        markers = [marker, pt.constant(RULES_VERSION, name=RULES)]
        markers += [pt.constant(codes, name=CLUSTERS + name) for name, codes in by_name.items()]
        new = adjusted_model(units.likelihood, fit.adjustment, markers, cls=CalibratedModel)
        new.godambe = marker.calibration.godambe
    if new.godambe.doubts:
        warn(" ".join(new.godambe.doubts))
    if not is_bambi(model):
        return new
    from pymc_composite.calibration.bambi_model import CalibratedBambiModel

    return CalibratedBambiModel(model, new)


@dataclass(frozen=True)
class Calibrator:
    """Calibrates data sets of one model, and keeps what it compiles for the next.

    `searches` is about how many data sets there will be, which decides what is worth compiling.
    """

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
        """Choose the route for one data set, and find its adjustment."""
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
        # Fixed effects, or many coefficients, need no pilots unless their prior matters.
        if route == "own sandwich" or (problem is not None and _has_fixed_priors(problem)):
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
        """Estimate the likelihood's own sandwich, or say why it will not do."""
        analysis = analyse(
            units,
            dependence,
            self.small_sample,
            searches=self.searches,
            random_seed=random_seed,
            report=report,
        )
        if isinstance(analysis, str):
            return analysis
        # Effects that few clusters inform each would get wild errors, and their prior with them.
        if (
            not obstacle
            and self.likelihood.is_hierarchical
            and analysis.fewest_df < AMPLE_DF - 1e-6
        ):
            return "Some parameters rest on few clusters each."
        fit = SandwichFit(analysis, method)
        if analysis.has_fixed_effects and method != "curvature":
            return "The model has parameters that one cluster alone informs."
        # Of more coefficients than clusters, pilots pool the errors, and so give steadier ones.
        if not (obstacle or analysis.is_full_rank or analysis.has_fixed_effects):
            return "The clusters are fewer than the parameters."
        if not analysis.is_full_rank and not fit.has_weak_prior:
            return "The clusters do not inform every parameter, and the prior is not weak."
        return fit

    def _with_prior(
        self, problem: EffectsProblem, dependence: Dependence, random_seed: Seed, report: Report
    ) -> EffectsFit:
        """Calibrate by pilot runs, for a model that needs its prior."""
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
        """Sort the model's variables into effects and parameters, under this dependence."""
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
        if ("separable", key) not in self._compiled:
            example = likelihood.data.current
            self._compiled["separable", key] = separable_graphs(graphs.flat, units.axes, example)
        if separable := self._compiled["separable", key]:
            probe = replace(joint, graphs=separable, calls=1)
            _refuse_frailties(own_effects(probe, point, dependence.groupings(count)))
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


def _has_fixed_priors(problem: EffectsProblem) -> bool:
    """Tell whether no prior or scale of any effects is learned."""
    roles = problem.roles
    return not (roles.shared or roles.spreads or roles.multiplied or roles.hyperparameters)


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


def _refuse_frailties(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"{listing(names)} gives clusters effects of their own, which cannot be integrated out "
            "one by one where clusters share risk sets, as in `cox_partial`. A frailty models the "
            "dependence, so sample that model as it is. To calibrate, leave those effects out, or "
            "make them the `strata` of `cox_partial`."
        )


def _require_few(size: int) -> None:
    if size > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {size} parameters that several clusters share, and the limit is "
            f"{MAX_PARAMETERS}. Effects that lie within clusters have no limit, so choose "
            "`clusters` that each hold whole effects."
        )


def _marker(fit: SandwichFit | EffectsFit, likelihood: Likelihood) -> CalibrationMarker:
    """Record a calibration, in the constant that marks the model and its draws."""
    observed = frozenset(rv.name for rv in likelihood.model.observed_RVs)
    if isinstance(fit, SandwichFit):
        return fit.marker(observed)
    result, sd, ratios = tabulated_effects(fit, likelihood)
    record = Calibration(result, sd, observed, adjustment=fit.adjustment)
    return CalibrationMarker(CURVATURE, np.append(1 / fit.magnitude, ratios), record)


def _refuse_dims(model: pm.Model) -> None:
    if named := [rv.name for rv in model.observed_RVs if not isinstance(rv, pt.TensorVariable)]:
        raise ValueError(
            f"{listing(named)} comes from `pymc.dims`, whose log density cannot be adjusted. "
            "Declare it as a `Clue`, with `.values` of its parameters."
        )
