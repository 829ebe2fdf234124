"""A copy of a model, with its likelihood adjusted to give the posterior the sandwich's width."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_composite._pymc.bambi import is_bambi
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.types import Clusters, Initvals, Potentials, Seed
from pymc_composite.calibration.adjustment import METHODS, adjusted_model
from pymc_composite.calibration.bambi import with_pymc_model
from pymc_composite.calibration.calibrator import Calibrator, SandwichFit
from pymc_composite.calibration.dependence import SmallSample
from pymc_composite.calibration.effects.fit import EffectsFit
from pymc_composite.calibration.effects.table import tabulated_effects
from pymc_composite.calibration.godambe import (
    Bandwidth,
    Locations,
    Neighbours,
    Simulate,
    read_options,
    tabulated,
)
from pymc_composite.calibration.groupings import Crossed
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.record import Calibration, Maximised
from pymc_composite.calibration.result import Godambe
from pymc_composite.calibration.scales import doubts_of_a_stretch
from pymc_composite.errors import listing, warn
from pymc_composite.model.record import CLUSTERS, CURVATURE, MAGNITUDE, RULES, RULES_VERSION


def calibrate(
    model: pm.Model | None = None,
    *,
    method: str = "curvature",
    clusters: Clusters | Crossed = None,
    strata: Clusters = None,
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
    clusters, strata, locations, bandwidth, neighbours, window, grid, simulate, simulations
        What J is estimated from, as for `godambe`.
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
    options = {
        "clusters": clusters,
        "strata": strata,
        "locations": locations,
        "bandwidth": bandwidth,
        "neighbours": neighbours,
        "window": window,
        "grid": grid,
        "simulate": simulate,
        "simulations": simulations,
        "potentials": potentials,
        "initvals": initvals,
    }
    with interruptible(), staged_progress(progressbar) as report:
        units, dependence = read_options(model, small_sample, options, limit=None)
        _refuse_dims(units.likelihood.model)
        fit = Calibrator(units.likelihood, small_sample).fit(
            units, dependence, method, random_seed, report
        )
        record, marker = _record(fit, units.likelihood)
        has_clusters = clusters is not None and units.are_replicates
        by_name = units.split(np.asarray(dependence.codes)) if has_clusters else {}
        markers = [marker, pt.constant(RULES_VERSION, name=RULES)]
        markers += [pt.constant(codes, name=CLUSTERS + name) for name, codes in by_name.items()]
        new = adjusted_model(units.likelihood, fit.adjustment, markers)
        new = _with_godambe(new, record.godambe)
    if new.godambe.doubts:
        warn(" ".join(new.godambe.doubts))
    return with_pymc_model(model, new) if is_bambi(model) else new


def _record(
    fit: SandwichFit | EffectsFit, likelihood: Likelihood
) -> tuple[Calibration, pt.TensorConstant]:
    """Give the record of a calibration, and the constant that marks the model and its draws."""
    observed = frozenset(rv.name for rv in likelihood.model.observed_RVs)
    if isinstance(fit, EffectsFit):
        result, sd = tabulated_effects(fit, likelihood)
        record = Calibration(result, sd, observed, adjustment=fit.adjustment)
        return record, record.marker(CURVATURE, np.append(1 / fit.magnitude, sd / result.naive_se))
    analysis, adjustment, wanted = fit.analysis, fit.adjustment, fit.analysis.widened
    result = tabulated(analysis)
    if adjustment.stretch is not None:
        result = replace(result, doubts=(*result.doubts, *doubts_of_a_stretch(analysis)))
    sd = pd.Series(np.linalg.norm(analysis.contrasts @ wanted.spread, axis=1), result.se.index)
    maximum = Maximised(
        tuple(likelihood.names), wanted.position, wanted.basis, analysis.contrasts, wanted.magnitude
    )
    record = Calibration(result, sd, observed, maximum)
    if fit.method == "magnitude":
        return record, record.marker(MAGNITUDE, adjustment.power)
    return record, record.marker(CURVATURE, adjustment.stretch)


def _refuse_dims(model: pm.Model) -> None:
    if named := [rv.name for rv in model.observed_RVs if not isinstance(rv, pt.TensorVariable)]:
        raise ValueError(
            f"{listing(named)} comes from `pymc.dims`, whose log density cannot be adjusted. "
            "Declare it as a `Clue`, with `.values` of its parameters."
        )


class CalibratedModel(pm.Model):
    """A model whose copies keep its sandwich errors."""

    godambe: Godambe

    def copy(self) -> pm.Model:
        """Copy the model, as `pm.Model.copy` does."""
        return _with_godambe(super().copy(), self.godambe)


def _with_godambe(model: pm.Model, fit: Godambe) -> pm.Model:
    if type(model) is pm.Model:
        model.__class__ = CalibratedModel
    model.godambe = fit
    return model
