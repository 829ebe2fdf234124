"""A copy of a model, with its likelihood adjusted to give the posterior the sandwich's width."""

from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_composite.calibration.godambe import Analysis, analyse
from pymc_composite.density.structure import in_place_of
from pymc_composite.distributions.calibrated import CalibratedRV, checked_power
from pymc_composite.distributions.record import CURVATURE, MAGNITUDE
from pymc_composite.errors import listing
from pymc_composite.symbolic import as_tensor, current_value, substitute

METHODS = ("curvature", "magnitude")


def calibrate(
    model: pm.Model | None = None,
    *,
    method: str = "curvature",
    clusters: Any = None,
    **options: Any,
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
    clusters, **options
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
    analysis = analyse(model, clusters=clusters, **options)
    # PyMC's own `clone_model` refuses initial values and nested models.
    new = cloudpickle.loads(cloudpickle.dumps(model))
    sandwich = analysis.sandwich
    record: Any
    if method == "magnitude":
        name, record, power, moved = MAGNITUDE, sandwich.magnitude, sandwich.magnitude, {}
    else:
        name, record, power = CURVATURE, sandwich.curvature_map, 1.0
        moved = _stretched(new, analysis)

    counted = [new[key] for key in analysis.likelihood.terms]
    holds = _data_are_unchanged([*counted, *(new.rvs_to_values[rv] for rv in new.observed_RVs)])
    # Other observed variables stand for their data, and are not to be copied.
    kept = {rv: rv for rv in new.basic_RVs} | moved
    for variable in counted:
        plain = variable.owner.clone().outputs[variable.index]
        plain.name = None
        (scored,) = substitute([plain], kept)
        if variable in new.observed_RVs:
            # Resizing gives each its own random generator.
            plain, scored = (change_dist_size(dist, (), expand=True) for dist in (plain, scored))
            _redefine(variable, CalibratedRV.rv_op(plain, scored, np.float64(power), holds))
        else:
            _redefine(variable, (checked_power(power, holds) * scored).astype(scored.dtype).copy())
    new.register_data_var(pt.constant(np.asarray(record), name=name))
    new.godambe = analysis.result
    return new


def _stretched(new: pm.Model, analysis: Analysis) -> dict[Variable, Variable]:
    """Give, for each parameter, the value at which the likelihood is to be read."""
    likelihood, centre = analysis.likelihood, analysis.sandwich.position
    variables, pieces = [new[name] for name in likelihood.names], []
    for name, rv in zip(likelihood.names, variables, strict=True):
        transform = likelihood.flat.parts.transforms[name]
        free = rv if transform is None else transform.forward(rv, *rv.owner.inputs)
        pieces.append(as_tensor(free).ravel())
    offset = pt.specify_shape(pt.concatenate(pieces), len(centre)) - centre
    position = centre + (analysis.sandwich.curvature_map * offset).sum(axis=1)
    values = substitute(likelihood.natural_graphs, {likelihood.position: position})
    pairs = zip(variables, values, strict=True)
    return {rv: in_place_of(rv, value.astype(rv.dtype)) for rv, value in pairs}


def _data_are_unchanged(graphs: list[Variable]) -> pt.TensorVariable:
    """Compare the `pm.Data` with what they are now. `pm.set_data` may even resize them."""
    flags = [pt.constant(np.True_)]
    for root in graph_inputs(graphs):
        if isinstance(root, SharedVariable) and root.name and hasattr(root, "dtype"):
            values = as_tensor(root).ravel()
            then = np.array(current_value(values))
            # Padded, so that the slice has a fixed length, as JAX needs.
            now = pt.concatenate([values, then])[: then.size]
            same = pt.isclose(now, then, rtol=0, atol=0, equal_nan=True)
            flags.append(pt.eq(values.size, then.size) & same.all())
    return pt.all(flags)


def _redefine(variable: Variable, value: Variable) -> None:
    """Make `variable` compute `value`, so that every record of it in our own copy stays valid."""
    variable.owner = variable.index = None
    Apply(value.owner.op, value.owner.inputs, [variable])
