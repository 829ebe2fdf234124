"""The nearest-neighbour likelihood of a Gaussian field (Vecchia 1988)."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.gp.cov import BaseCovariance

from pymc_composite._support.labels import aligned
from pymc_composite._support.symbolic import fixed_value, random_ancestors, values_near_start
from pymc_composite._support.types import TensorLike
from pymc_composite.builders.field import Field
from pymc_composite.builders.sites import Sites
from pymc_composite.clues import Clue
from pymc_composite.errors import require_count, warn
from pymc_composite.fields.conditioning import Blocks, conditioning_sets, gap_patterns
from pymc_composite.fields.covariance import at_lags, axis_scales, require_stationary
from pymc_composite.fields.variable import FieldParameters, VecchiaRV


def vecchia_normal(
    name: str,
    observed: TensorLike,
    *,
    locations: ArrayLike,
    mu: TensorLike,
    cov: BaseCovariance,
    nugget: TensorLike = 0,
    nearest: int = 15,
) -> Clue:
    """Make one clue of a Gaussian field, with each site conditional on its nearest earlier ones.

    The conditionals multiply to a true joint density, close to the field's own, at a cost that is
    linear in the number of sites. Forward draws are whole fields. `krige` predicts at new sites.

    Parameters
    ----------
    name : str
        The clue's name.
    observed : array_like, Series, DataFrame or pm.Data
        Of shape (site,), or (replicate, site) for independent fields. A missing value is left out,
        and no other is conditional on it.
    locations : array_like or DataFrame
        Of shape (site, coordinate), or (site,) on a line. Sites may coincide if there is a nugget.
    mu : tensor_like
        The mean: a scalar, one per site as from a regression, or of shape (replicate, site).
    cov : pm.gp.cov kernel
        Any stationary kernel, with sums, products and powers. Nearness is measured in its length
        scales at the model's initial point, so give axes in different units their own priors.
    nugget : tensor_like, default 0
        The variance, not the sd, of independent noise. It takes the same shapes as `mu`.
    nearest : int, default 15
        The number of neighbours. With one fewer than the sites, this is the exact `MvNormal`.

    Returns
    -------
    Clue

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> xy, height = rng.uniform(size=(500, 2)), rng.normal(size=500)
    >>> with pm.Model():
    ...     cov = pm.HalfNormal("sd") ** 2 * pm.gp.cov.Matern32(2, pm.LogNormal("ls", -1))
    ...     field = {"mu": pm.Normal("mu"), "cov": cov, "nugget": pm.HalfNormal("noise") ** 2}
    ...     pmc.vecchia_normal("height", height, locations=xy, **field)
    Clue('height', clues=1, replicates=500)
    """
    require_count(nearest, "nearest", 1)
    field, what = Field.read(name, observed), f"The `locations` of clue {name!r}"
    sites = Sites.read(locations, what)
    if len(sites.points) != field.shape[1]:
        raise ValueError(
            f"{what} have shape {sites.points.shape}, but the observations are at {field.shape[1]} "
            "sites. Give one row for each site, which is the last axis of the observations."
        )
    points = aligned(sites.points, sites.labels, field.sites, what)
    require_stationary(cov, points, f"`cov` of clue {name!r}")
    mean, nugget = field.by_site(mu, "mu"), pt.atleast_2d(field.by_site(nugget, "nugget"))
    field.refuse_sites(~(values_near_start(nugget) >= 0), "`nugget` is negative or NaN")
    gaps = _gaps(field, mean)

    scales = axis_scales(cov, points)
    patterns = gap_patterns(gaps, nugget)
    # Gaps come last, so that only they are conditional on each other.
    sets = conditioning_sets(
        in_length_scales(points, *values_near_start(scales)[:1]), 1 + patterns, nearest
    )
    blocks = Blocks.of(sets, points)
    lags, none = pt.constant(blocks.lags), pt.constant(np.zeros((points.shape[1], 1)))
    variance, total = (at_lags(cov, none, with_noise=x)[0] for x in (False, True))
    is_single = len(field.labels) == 1 or (
        field.shape[0] == 1 and isinstance(field.values, np.ndarray)
    )
    parameters = FieldParameters(
        pt.atleast_2d(mean)[0] if is_single else pt.atleast_2d(mean),
        at_lags(cov, lags),
        variance,
        nugget + (total - variance),
        pt.constant(blocks.sets),
        pt.constant(blocks.entries),
        pt.constant(blocks.order),
        lags,
        pt.constant(points),
        scales,
    )
    parameters.points.tag.axes = sites.axes
    if (fixed := fixed_value(nugget)) is not None and not fixed.all():
        _check_without_nugget(field, parameters, gaps, points)

    is_squeezed = is_single and len(field.labels) > 1
    dist = VecchiaRV.rv_op(field.shape[0], *parameters)
    clue = Clue(name, dist, field.values[0] if is_squeezed else observed)
    clue.labels = field.labels[-dist.ndim :]
    if gaps.any():
        clue.observed = np.where(gaps.reshape(clue.shape), np.nan, clue.observed)
    return clue


def in_length_scales(points: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    """Stretch the axes, and leave them exactly as they are if they share one length scale."""
    if scales is None or not 0 < scales.max() < np.inf:
        return points
    # An axis that the kernel ignores still breaks ties.
    return points * np.maximum(scales / scales.max(), 1e-9)


def _gaps(field: Field, mean: pt.TensorVariable) -> np.ndarray:
    """Flag the values that are missing, or whose mean is."""
    start = values_near_start(mean)
    lacks_mean = np.broadcast_to(np.isnan(start).all(axis=0) & (len(start) > 0), field.shape)
    if lacks_mean.all() or not isinstance(field.values, np.ndarray):
        field.refuse_sites(lacks_mean[None], "`mu` is NaN. Fill the gaps in its covariates")
    if (lost := lacks_mean & ~field.gaps).any():
        warn(
            f"{lost.sum()} observations of clue {field.name!r} drop out, at "
            f"{field.names(np.flatnonzero(lost.any(axis=0)))}, because `mu` is missing there. Set "
            "those observations to NaN if that is what you intend, or else fill the gaps."
        )
    return field.gaps | lacks_mean


def _check_without_nugget(field: Field, p: FieldParameters, gaps: np.ndarray, points: Any) -> None:
    """Name the sites that their neighbours fix exactly."""
    terms = VecchiaRV.logp(pt.constant(np.where(gaps, np.nan, 0)), *p._replace(mu=pt.zeros((1, 1))))
    is_singular = np.isneginf(values_near_start(terms))
    if not is_singular[:1].any():
        return
    for row, flags in zip(gaps, is_singular.all(axis=0), strict=True):
        _, place, counts = np.unique(points[~row], axis=0, return_inverse=True, return_counts=True)
        if len(shared := place[flags[~row] & (counts[place] > 1)]):
            names = field.names(np.flatnonzero(~row)[place == shared[0]])
            raise ValueError(
                f"In clue {field.name!r}, the sites {names} lie at one place, where the field has "
                "only one value. Add a `nugget`, or average their observations."
            )
    fault = (
        "the neighbours' covariance is singular to rounding error. Add a `nugget`, even one of "
        "1e-6 times the variance, or take a rougher kernel or a shorter length scale"
    )
    if not random_ancestors([terms]):
        field.refuse_sites(is_singular, fault)
    names = field.names(np.flatnonzero(is_singular[0].any(axis=0)))
    warn(f"In clue {field.name!r}, at {names} and at the initial point, {fault}.")
