"""A copy of a model, with its likelihood adjusted to give the posterior the sandwich's width."""

import pymc as pm
import pytensor.tensor as pt

from pymc_composite._support.types import Clusters, Initvals, Potentials, Seed
from pymc_composite.calibration.adjustment import METHODS, Adjustment
from pymc_composite.calibration.godambe import Neighbours, Simulate, analyse
from pymc_composite.calibration.result import Godambe
from pymc_composite.distributions.record import CURVATURE, MAGNITUDE
from pymc_composite.errors import listing


def calibrate(
    model: pm.Model | None = None,
    *,
    method: str = "curvature",
    clusters: Clusters = None,
    neighbours: Neighbours = None,
    window: int | tuple[int, ...] | None = None,
    grid: tuple[int, ...] | None = None,
    simulate: Simulate | None = None,
    simulations: int = 1000,
    small_sample: bool = False,
    potentials: Potentials = None,
    initvals: Initvals = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pm.Model:
    """Make a new model whose posterior intervals cover, by adjusting the likelihood alone.

    Parameters
    ----------
    model : Model, optional
        By default the enclosing one. It is not changed.
    method : {"curvature", "magnitude"}, default "curvature"
        ``"curvature"`` stretches the likelihood about its maximum, in unconstrained space, until
        it has the sandwich's covariance. ``"magnitude"`` raises it to one power, which keeps its
        shape but is right only on average over the parameters.
    clusters, neighbours, window, grid, simulate, simulations, small_sample : optional
        What J is estimated from, as for `godambe`.
    potentials, initvals, random_seed, progressbar : optional
        As for `godambe`.

    Returns
    -------
    Model
        With the same variables, priors and forward draws. Its ``godambe`` attribute is the result
        that the adjustment came from.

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
    model = pm.modelcontext(model).root
    if named := [rv.name for rv in model.observed_RVs if not isinstance(rv, pt.TensorVariable)]:
        raise ValueError(
            f"{listing(named)} comes from `pymc.dims`, whose log density cannot be adjusted. "
            "Declare it as a `Clue`, with `.values` of its parameters."
        )
    analysis = analyse(
        model,
        clusters=clusters,
        neighbours=neighbours,
        window=window,
        grid=grid,
        simulate=simulate,
        simulations=simulations,
        small_sample=small_sample,
        potentials=potentials,
        initvals=initvals,
        random_seed=random_seed,
        progressbar=progressbar,
    )
    adjustment = Adjustment.of(method, analysis.sandwich)
    if method == "magnitude":
        record = pt.constant(adjustment.power, name=MAGNITUDE)
    else:
        record = pt.constant(adjustment.stretch, name=CURVATURE)
    record.tag.godambe = analysis.result
    record.tag.observed = {rv.name for rv in model.observed_RVs}
    new = adjustment.applied_to(analysis.likelihood, record)
    return _with_godambe(new, analysis.result)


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
