"""Kriging: joint draws of a Gaussian field at new sites, given its observations or its draws.

For each posterior draw of the parameters, the new sites are drawn one after another, each from its
normal distribution given its nearest among the observed sites and the new ones drawn before it.
This extends Vecchia's approximation to the new sites, at a cost that is linear in their number.
For a latent field, its own draw at the fitted places stands for the observations.
"""

import math
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import in_order, is_serial, reordering
from pymc_composite._data.memory import require_memory
from pymc_composite._data.places import require_planar
from pymc_composite._data.stored_labels import storable_labels
from pymc_composite._density import resolve_seed, with_chains
from pymc_composite._pymc.progress import Report, interruptible, staged_progress
from pymc_composite._pymc.symbolic import as_tensor, current_value
from pymc_composite._pymc.types import Seed, TensorLike
from pymc_composite.analysis.fitted_values import FittedValues
from pymc_composite.analysis.maximum_likelihood import MaximumLikelihood
from pymc_composite.calibration.result import Godambe
from pymc_composite.errors import listing, require_count
from pymc_composite.likelihoods.fields.factorisation import VecchiaDraws
from pymc_composite.likelihoods.fields.latent_variable import LATENT_JITTER
from pymc_composite.likelihoods.fields.metric import in_length_scales
from pymc_composite.likelihoods.fields.neighbours import (
    GIVEN,
    IGNORED,
    Blocks,
    conditioning_sets,
    gap_patterns,
)
from pymc_composite.likelihoods.fields.variable import (
    FieldParameters,
    VecchiaRV,
    distinct_places,
    empty_places,
)
from pymc_composite.likelihoods.observations import checked_to_broadcast
from pymc_composite.likelihoods.sites import Sites
from pymc_composite.model.calibrated import CalibratedRV
from pymc_composite.model.latent import FIELD, latent_fields
from pymc_composite.model.potential import replicate_labels
from pymc_composite.model.weighted import WeightedRV

# To bound memory, a chunk holds about this many covariances, and this many values of fields.
_ENTRIES_AT_ONCE, _VALUES_AT_ONCE = 2**24, 2**23


@with_chains
def krige(
    idata: xr.DataTree | MaximumLikelihood | Godambe,
    locations: ArrayLike,
    *,
    mu: TensorLike | None = None,
    model: pm.Model | None = None,
    nearest: int = 30,
    draws: int | None = None,
    noise: bool = True,
    random_seed: Seed = None,
    name: str | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Draw a Gaussian field at new sites, jointly, once for each posterior draw.

    Each new site is conditional on its nearest among the observed sites and the earlier new ones.
    So sums, maxima and areas above a threshold have the right spread too.

    For `vecchia_latent` it draws f, the argument of `dist`. So take the exponential of the result
    for a Poisson rate, say.

    Parameters
    ----------
    idata : DataTree, MaximumLikelihood or Godambe
        The fit. An estimate is held fixed, so the draws then lack its uncertainty.
    locations : array_like or DataFrame
        Of shape (site, coordinate). Named columns are matched to those of the fit. Give dates
        where the fit had dates, and the result of `sphere` where it had that.
    mu : tensor_like, optional
        The mean at the new sites, as an expression of the model's variables. It is needed unless
        all sites share one mean.
    model : Model, optional
        The one that was fitted. By default the enclosing one.
    nearest : int, default 30
        The number of neighbouring places. More than in the fit pays, up to about 60.
    draws : int, optional
        Thin each chain evenly to so many. For an estimate it is the number of draws, or else 500.
    noise : bool, default True
        Whether to add the nugget, as a new observation would have it. A latent field's is its
        `WhiteNoise`, which all sites at one place share.
    random_seed : int or Generator, optional
        For the draws.
    name : str, optional
        The clue, if the model has several fields.
    progressbar : bool, default True
        Whether to show progress.

    Returns
    -------
    DataArray
        Over (chain, draw, site), or (chain, draw, replicate, site). The sites bear their
        coordinates, for `plot_field`, under names that netCDF can store. Dates with a zone come
        back in UTC.

    Examples
    --------
    >>> x = np.linspace(0, 10, 200)
    >>> y = np.sin(x) + np.random.default_rng(0).normal(0, 0.1, 200)
    >>> with pm.Model():
    ...     cov, nugget = pm.gp.cov.Matern52(1, pm.LogNormal("ls")), pm.HalfNormal("sd") ** 2
    ...     clue = pmc.vecchia_normal("y", y, locations=x, mu=0, cov=cov, nugget=nugget)
    ...     _ = pmc.CompositePotential("pool", clue)
    ...     new = pmc.krige(pmc.maximum_likelihood(), [1.5, 4.7], random_seed=0, progressbar=False)
    >>> new.mean(["chain", "draw"]).round().values
    array([ 1., -1.])
    """
    require_count(nearest, "nearest", 1)
    model = pm.modelcontext(model).root
    field = _field_of(model, name)
    p = field.parameters
    fitted = FittedValues.of(idata, model, draws)
    sites = _new_sites(locations, p.points, *field.labels)
    shape = (len(field.gaps), len(sites.points))
    mean = _new_mean(mu, p.mu, sites, shape, field.name)
    if noise and not p.noise.broadcastable[1]:
        raise ValueError(
            f"The nugget of {field.name!r} differs by site, and is not known at new ones. "
            "Pass `noise=False`, and add what noise they have."
        )
    require_memory((*fitted.shape, *shape), "The result", "Thin the posterior with `draws`.")

    rng = np.random.default_rng(resolve_seed(random_seed))
    with interruptible(), staged_progress(progressbar) as report:
        scales_at = fitted.function([], [p.axis_scales])
        scales = np.median([scales_at(i)[0] for i in range(fitted.count)], axis=0)
        values = _residuals(fitted, field, sites.points, scales, nearest, rng, report)
        if noise and field.is_latent:
            _add_place_effects(values[:, 0], fitted, field, sites.points, scales, rng)
        finish, has_nugget = fitted.function([], [mean, p.noise]), noise and not field.is_latent
        for i, own in enumerate(np.split(values, fitted.count)):
            mean_now, variance = finish(i)
            for one in own:
                one += mean_now + (rng.normal(0, np.sqrt(variance), shape) if has_nugget else 0)
    if np.isnan(values.sum()):
        raise ValueError(
            f"Some draws of {field.name!r} are NaN. Check `mu` for missing covariates, and that "
            "`cov` is a valid covariance in so many dimensions."
        )
    replicates = replicate_labels(model, field.name) if field.has_replicates else None
    return _labelled(values.reshape(*fitted.shape, *shape), fitted, sites, replicates, field)


class FittedField(NamedTuple):
    """A field of the model, with the values that kriging is conditional on."""

    name: str  # of its variable
    parameters: FieldParameters
    labels: tuple  # see `VecchiaRV`
    residuals: pt.TensorVariable  # the values less their mean, of shape (replicate, site)
    gaps: np.ndarray
    has_replicates: bool = False
    is_latent: bool = False


def _residuals(
    fitted: FittedValues,
    field: FittedField,
    new: np.ndarray,
    scales: np.ndarray,
    nearest: int,
    rng: np.random.Generator,
    report: Report,
) -> np.ndarray:
    """Draw the field less its mean and its noise, over (draw, replicate, new site)."""
    report("Finding neighbours", 0)
    p = field.parameters
    first, new_place = distinct_places(new[:, scales > 0])
    points, replicates = np.vstack([current_value(p.points), new[first]]), len(field.gaps)
    gaps, old = gap_patterns(field.gaps, p.noise), len(points) - len(first)
    stages = np.where(empty_places(gaps, current_value(p.place)), IGNORED, GIVEN)
    stages = np.pad(stages, [(0, 0), (0, len(first))], constant_values=1)
    sets = conditioning_sets(in_length_scales(points, scales), stages, nearest)

    seen = [p.noise + field.is_latent * LATENT_JITTER * p.variance, field.residuals]
    if p.has_repeats:
        seen = [p.readings(~gaps).noise_of_means, p.readings(~gaps).means(seen[1])]
    evaluate = fitted.function([p.lags], [p.by_pair, p.variance, *seen])
    result = rng.standard_normal((math.prod(fitted.shape), replicates, len(first)))
    chunks = np.array_split(sets, 1 + sets.size * sets.shape[1] // (2 * _ENTRIES_AT_ONCE))
    for done, chunk in enumerate(chunks):
        blocks = Blocks.of(chunk, points)
        for i, own in enumerate(np.split(result, fitted.count)):
            report("Kriging", (done + i / fitted.count) / len(chunks))
            by_pair, variance, noise, residuals = evaluate(i, blocks.lags)
            variances = np.full(stages.shape, variance)
            variances[:, :old] += noise
            for part in np.array_split(
                own, min(1 + len(own) * replicates * len(points) // _VALUES_AT_ONCE, len(own))
            ):
                known = np.broadcast_to(residuals, (len(part), replicates, old))
                values = np.concatenate([known, part], axis=-1).reshape(-1, stages.size)
                arrays = (
                    by_pair,
                    variances.ravel(),
                    values,
                    blocks.sets,
                    blocks.entries,
                    blocks.order,
                )
                part[:] = VecchiaDraws.run(*arrays)[0].reshape(len(part), replicates, -1)[..., old:]
    return result if len(first) == len(new) else result[..., new_place]


def _add_place_effects(
    values: np.ndarray,
    fitted: FittedValues,
    field: FittedField,
    new: np.ndarray,
    scales: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Add a latent field's white noise. A site at a fitted place takes the residual drawn there."""
    p = field.parameters
    old = current_value(p.points)
    place = distinct_places(np.vstack([old, new])[:, scales > 0])[1][len(old) :]
    is_old, evaluate = place < len(old), fitted.function([], [p.noise, field.residuals[0]])
    for i, own in enumerate(values):
        variance, residuals = evaluate(i)
        own += rng.normal(0, np.sqrt(variance.item()), place.max() + 1)[place]
        own[is_old] = residuals[place[is_old]]


def _field_of(model: pm.Model, name: str | None) -> FittedField:
    """Find the field of the clue with this `name`, or else the only one."""
    fields, count = {}, len(FieldParameters._fields)
    for rv in model.observed_RVs:
        dist = rv
        while isinstance(dist.owner.op, WeightedRV | CalibratedRV):
            dist = dist.owner.inputs[0]
        if isinstance(dist.owner.op, VecchiaRV):
            p, labels = FieldParameters(*dist.owner.inputs[2:]), dist.owner.op.labels
            observed = np.atleast_2d(current_value(model.rvs_to_values[rv]))
            known = observed - p.mu, np.isnan(observed)
            fields[rv.name] = FittedField(rv.name, p, labels, *known, has_replicates=rv.ndim > 1)
    for clue, rv in latent_fields(model).items():
        p, labels = FieldParameters(*rv.owner.inputs[2:][:count]), rv.owner.op.labels
        known = rv[None], np.zeros((1, p.points.type.shape[0]), dtype=bool)
        fields[clue] = FittedField(clue + FIELD, p, labels, *known, is_latent=True)
    if not fields:
        raise ValueError(
            "The model has no `pmc.vecchia_normal` clue, nor one of `pmc.vecchia_latent`. Pass the "
            "one that was fitted."
        )
    if name not in fields and (name is not None or len(fields) > 1):
        raise ValueError(f"Say which field to draw, with a `name` among {listing(fields)}.")
    return fields[name] if name else next(iter(fields.values()))


def _new_sites(
    locations: Any, old: pt.TensorVariable, axes: pd.Index | None, old_kinds: tuple[str, ...]
) -> Sites:
    """Read the new sites, with their axes in the order of the fitted ones."""
    sites = Sites.read(locations, "`locations`")
    if sites.points.shape[1] != old.type.shape[1]:
        raise ValueError(
            f"`locations` has shape {sites.points.shape}. Give one row for each site, with "
            f"{old.type.shape[1]} coordinates as in the fit."
        )
    order = reordering(sites.axes, axes, "`locations`")
    order = np.arange(len(sites.kinds)) if order is None else order
    points, kinds = sites.points[:, order], tuple(sites.kinds[i] for i in order)
    axes = sites.axes if axes is None else axes
    for i, (now, then) in enumerate(zip(kinds, old_kinds, strict=True)):
        if now != then:
            raise ValueError(
                f"Axis {i if axes is None else axes[i]!r} of `locations` holds {now}, but in the "
                f"fit it held {then}. Give the same kind."
            )
    together = pd.DataFrame(np.vstack([current_value(old), points]), columns=axes)
    require_planar(together, "`locations`, with those of the fit")
    return Sites(points, sites.labels, axes, kinds, sites.table.iloc[:, order])


def _new_mean(mu: Any, old: Any, sites: Sites, shape: tuple[int, int], name: str) -> Any:
    if mu is None and not old.broadcastable[-1]:
        raise ValueError(
            f"The mean of {name!r} differs by site. Give it at the new sites as `mu`, an "
            "expression of the model's variables such as `X_new @ model['beta']`."
        )
    if mu is not None and not isinstance(mu, Variable):
        mu = in_order(mu, [None, sites.labels], (), "`mu`")
    mean = old if mu is None else as_tensor(mu)
    return checked_to_broadcast(mean, "`mu`", shape)


def _labelled(
    values: np.ndarray,
    fitted: FittedValues,
    sites: Sites,
    replicates: pd.Index | None,
    field: FittedField,
) -> xr.DataArray:
    axes = [f"x{i}" for i in range(sites.points.shape[1])]
    if sites.axes is not None and not is_serial(sites.axes):
        axes = list(map(str, sites.axes))
    dims = ("chain", "draw", "replicate", "site")
    coords: dict = {}
    for axis, kind, column in zip(axes, sites.kinds, sites.points.T, strict=True):
        # What netCDF allows: no slash or control character, and a letter or digit first.
        key = re.sub(r"[/\x00-\x1f\x7f]|^\W|^$", "_", axis.strip())
        while key in (*dims, field.name, *coords):
            key += "_"
        if kind.startswith("dates"):
            column = np.round(column * 864e8).astype("datetime64[us]")
        coords[key] = ("site", column, {} if key == axis else {"long_name": axis})
    labels = {"replicate": replicates, "site": sites.labels}
    for (dim, own), size in zip(labels.items(), values.shape[2:], strict=True):
        coords[dim] = (
            pd.RangeIndex(size) if own is None or len(own) != size else storable_labels(own)
        )
    result = xr.DataArray(values, coords | fitted.coords, dims, name=field.name)
    return result if field.has_replicates else result.isel(replicate=0, drop=True)
