"""The nearest-neighbour likelihood of a Gaussian field (Vecchia 1988).

Any joint density is Π_s p(z_s | all earlier sites). Keeping only the m nearest of those earlier
sites gives another true density, close to the first, at a cost of n m³ in place of n³. This module
reads and checks the input. `metric.py` and `neighbours.py` choose the neighbours, and `variable.py`
holds the density.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.gp.cov import BaseCovariance
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import axis_labels, reordering
from pymc_composite._data.places import require_planar, sphere_axes
from pymc_composite._pymc.symbolic import current_value, fixed_value, values_near_start
from pymc_composite._pymc.types import TensorLike
from pymc_composite.errors import require_count
from pymc_composite.likelihoods.fields.covariance import (
    axes_in_use,
    require_stationary,
    white_noise,
)
from pymc_composite.likelihoods.fields.metric import FieldData, stretched_points
from pymc_composite.likelihoods.fields.variable import FieldParameters, VecchiaRV, distinct_places
from pymc_composite.likelihoods.observations import Field
from pymc_composite.likelihoods.sites import Sites
from pymc_composite.model.clue import Clue

# Twice the neighbours take four times the memory, which is then over a gigabyte.
_MANY_PLACES = 100_000


def vecchia_normal(
    name: str,
    observed: TensorLike,
    *,
    locations: ArrayLike,
    mu: TensorLike,
    cov: BaseCovariance,
    nugget: TensorLike = 0,
    nearest: int | None = None,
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
        Of shape (site, coordinate), or (site,) on a line. Dates count in days. For longitude and
        latitude, pass the result of `sphere`. Readings at one place need a nugget, and are one
        neighbour together.
    mu : tensor_like
        The mean: a scalar, one per site as from a regression, or of shape (replicate, site).
    cov : pm.gp.cov kernel
        Any stationary kernel, with sums, products and powers. Nearness is measured in its length
        scales. If the model leaves their ratios free, those are first estimated on some of the
        sites, which takes a few seconds.
    nugget : tensor_like, default 0
        The variance, not the sd, of independent noise. It takes the same shapes as `mu`.
    nearest : int, optional
        The number of neighbouring places. With one fewer than there are, this is the exact
        `MvNormal`. The default is 15, or 30 for up to 100,000 places that fill three dimensions or
        more, as in space and time. The surface of a `sphere` has two.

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
    if nearest is not None:
        require_count(nearest, "nearest", 1)
    field = Field.read(name, observed)
    sites, points, is_reordered = read_sites(field, locations, cov, "last")
    mean, given = field.by_site(mu, "mu"), pt.atleast_2d(field.by_site(nugget, "nugget"))
    if is_reordered:
        require_labelled(field, {"mu": (mu, mean), "nugget": (nugget, given)})
    field.refuse_sites(~(values_near_start(given) >= 0), "`nugget` is negative or NaN")
    field.refuse_sites(
        np.isnan(values_near_start(pt.atleast_2d(mean))) & ~field.gaps,
        "`mu` is NaN. Fill the gaps in its covariates, or set those observations to NaN",
    )

    noise = given + white_noise(cov, points.shape[1])
    is_exact = (values_near_start(noise) == 0).all(axis=0).any(axis=0)
    in_use = points[:, axes_in_use(cov, points.shape[1])]
    first, place = distinct_places(in_use, is_exact)
    nearest = nearest or default_nearest(in_use[first])
    values = current_value(pt.as_tensor(field.values))
    data = FieldData(values, pt.atleast_2d(mean), noise, cov, points[first], place)
    parameters = data.parameters(data.blocks(stretched_points(data, nearest), nearest))
    if (fixed := fixed_value(given)) is not None and not fixed.all():
        _check_without_nugget(field, parameters, points)

    is_single = len(field.labels) == 1 or (
        field.shape[0] == 1 and isinstance(field.values, np.ndarray)
    )
    if is_single:
        parameters = parameters._replace(mu=parameters.mu[0])
    dist = VecchiaRV.rv_op(field.shape[0], *parameters, labels=(sites.axes, sites.kinds))
    clue = Clue(name, dist, field.values[0] if is_single and len(field.labels) > 1 else observed)
    clue.labels = field.labels[-dist.ndim :]
    return clue


def read_sites(field: Field, locations: Any, cov: Any, axis: str) -> tuple[Sites, np.ndarray, bool]:
    """Read the sites that lie along this `axis` of the observations, and check the kernel there.

    Also return their points in the order of the observations, and whether that is a new order.
    """
    what = f"The `locations` of clue {field.name!r}"
    sites = Sites.read(locations, what)
    if len(sites.points) != field.shape[1]:
        raise ValueError(
            f"{what} have shape {sites.points.shape}, but the observations are at {field.shape[1]} "
            f"sites. Give one row for each site, which is the {axis} axis of the observations."
        )
    require_planar(sites.table, what)
    order = reordering(sites.labels, field.site_order, what)
    points = sites.points if order is None else sites.points[order]
    require_stationary(cov, points, f"`cov` of clue {field.name!r}")
    return sites, points, order is not None


def default_nearest(points: np.ndarray) -> int:
    """Choose 15 neighbours, or 30 in three dimensions, where 15 can visibly bias an estimate."""
    dimensions = (np.ptp(points, axis=0) > 0).sum() - bool(sphere_axes(points))
    return 30 if dimensions > 2 and len(points) <= _MANY_PLACES else 15


def require_labelled(field: Field, parameters: dict[str, tuple[Any, Any]]) -> None:
    """Refuse values by site that could follow the order of the locations or of the observations."""
    for key, (given, tensor) in parameters.items():
        is_bare = isinstance(given, Variable | list | tuple) or all(
            labels is None for labels in axis_labels(given)[-1:]
        )
        if is_bare and tensor.ndim and not tensor.broadcastable[-1]:
            raise ValueError(
                f"The `locations` of clue {field.name!r} are not in the order of its observations, "
                f"and `{key}` has no labels, so it could follow either. Put the locations and any "
                "covariates in the order of the observations, with `.loc`."
            )


def _check_without_nugget(field: Field, p: FieldParameters, points: np.ndarray) -> None:
    """Refuse sites whose value is fixed exactly by their neighbours, and name them."""
    gaps = field.gaps
    terms = VecchiaRV.logp(pt.constant(np.where(gaps, np.nan, 0)), *p._replace(mu=pt.zeros((1, 1))))
    is_singular = np.isneginf(values_near_start(terms))
    if not is_singular[:1].any():
        return
    for row, flags in zip(gaps, is_singular.all(axis=0), strict=True):
        _, place, counts = np.unique(points[~row], axis=0, return_inverse=True, return_counts=True)
        place = place.ravel()  # NumPy 2.0.0 gives it a second axis
        if len(shared := place[flags[~row] & (counts[place] > 1)]):
            names = field.names(np.flatnonzero(~row)[place == shared[0]])
            raise ValueError(
                f"In clue {field.name!r}, the sites {names} lie at one place, where the field has "
                "only one value. Add a `nugget`, or average their observations."
            )
    field.refuse_sites(
        is_singular[:1],
        "the neighbours' covariance is singular to rounding error. Add a `nugget`, even one of "
        "1e-6 times the variance, or take a rougher kernel or a shorter length scale",
    )
