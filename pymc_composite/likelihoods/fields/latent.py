"""A latent Gaussian field under any distribution of the observations.

The field f has Vecchia's prior, at a cost that is linear in the number of places, and each
observation is drawn from dist(f) at its own place. This module reads and checks the input.
`first_fit.py` chooses the neighbours and the sampler's coordinates, and `latent_variable.py` holds
the field.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.gp.cov import BaseCovariance
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_composite._data.labels import axis_labels
from pymc_composite._data.memory import require_memory
from pymc_composite._data.stored_labels import storable_labels
from pymc_composite._data.tables import as_floats
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    is_random,
    random_ancestors,
    substitute,
    values_near_start,
)
from pymc_composite._pymc.types import TensorLike
from pymc_composite._pymc.upstream import print_as_distribution
from pymc_composite.errors import CompositeWarning, listing, require_count
from pymc_composite.likelihoods.fields.covariance import axes_in_use, white_noise
from pymc_composite.likelihoods.fields.first_fit import LatentModel, first_fit
from pymc_composite.likelihoods.fields.latent_variable import (
    FieldTransform,
    LatentField,
    LatentFieldRV,
    PlaceOrder,
)
from pymc_composite.likelihoods.fields.metric import first_metric
from pymc_composite.likelihoods.fields.neighbours import Blocks, conditioning_sets
from pymc_composite.likelihoods.fields.variable import (
    FieldParameters,
    distinct_places,
    empty_places,
)
from pymc_composite.likelihoods.fields.vecchia import default_nearest, read_sites, require_labelled
from pymc_composite.likelihoods.observations import Field, axis_coords
from pymc_composite.model.binding import bind_clues, filled_constants, holds_array_along
from pymc_composite.model.clue import Clue
from pymc_composite.model.latent import FIELD, PLACE, RESIDUAL
from pymc_composite.model.potential import taken_names
from pymc_composite.model.weighted import WeightedRV

_DEFAULT_DRAWS = 1000  # of one chain
_SLOW_TO_FIT = 5000  # places, from which the rough fit shows its progress


def vecchia_latent(
    name: str,
    observed: TensorLike,
    *,
    dist: Callable[[pt.TensorVariable], pt.TensorVariable],
    locations: ArrayLike,
    mu: TensorLike,
    cov: BaseCovariance,
    nearest: int | None = None,
    progressbar: bool = True,
) -> Clue:
    """Add a latent Gaussian field to the model, and make one clue of the data that depend on it.

    It is `pm.gp.Latent` for many sites: each place is conditional on its nearest earlier ones, so
    the cost is linear in their number. The field becomes the variable ``{name}_field``, with one
    value for each distinct place, in the order in which they first appear. The free variable is
    ``{name}_residual``, which is the field less `mu`. `pm.sample` needs no options for it, and
    `krige` draws the field at new sites.

    The model is first fitted roughly, which takes a few seconds. That chooses the neighbours, and
    coordinates in which the sampler moves easily.

    Parameters
    ----------
    name : str
        The clue's name.
    observed : array_like, Series, DataFrame or pm.Data
        One row for each observation, with NaN for a gap. Rows may share a place. Any further axes
        belong to the row, as the categories of a multinomial do.
    dist : callable
        Takes f, which has one value for each row, and returns an unnamed PyMC distribution:
        ``lambda f: pm.Poisson.dist(exposure * pm.math.exp(f))``. It may use other variables of the
        model, but each row only its own f.
    locations : array_like or DataFrame
        Of shape (row, coordinate), or (row,) on a line. Dates count in days. For longitude and
        latitude, pass the result of `sphere`.
    mu : tensor_like
        The mean of f: a scalar, or one per row as from a regression. Where the rows of one place
        differ in it, the field's value there is the average of their f.
    cov : pm.gp.cov kernel
        Any stationary kernel, with sums, products and powers. Nearness is measured in its length
        scales. `WhiteNoise` gives each place an independent effect.
    nearest : int, optional
        The number of neighbouring places. With one fewer than there are, the prior is exact. The
        default is that of `vecchia_normal`: 15, or 30 in space and time.
    progressbar : bool, default True
        Whether to show the progress of the rough fit, for 5,000 places or more.

    Returns
    -------
    Clue
        For `CompositePotential`. Its likelihood is a true one, and needs no calibration.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> xy = rng.uniform(size=(300, 2))
    >>> cases = rng.poisson(np.exp(1 + np.sin(6 * xy[:, 0])))
    >>> with pm.Model() as model:
    ...     cov = pm.HalfNormal("sd") ** 2 * pm.gp.cov.Matern32(2, pm.LogNormal("ls", -1))
    ...     field = {"locations": xy, "mu": pm.Normal("mu", 0, 3), "cov": cov}
    ...     counts = lambda f: pm.Poisson.dist(pm.math.exp(f))
    ...     clue = pmc.vecchia_latent("cases", cases, dist=counts, **field)
    ...     _ = pmc.CompositePotential("pool", clue)
    >>> model.free_RVs
    [sd, ls, mu, cases_residual]
    """
    if nearest is not None:
        require_count(nearest, "nearest", 1)
    model = pm.modelcontext(None)
    own = model.name_for(str(name))
    if taken := taken_names(model, [own + end for end in ("", FIELD, RESIDUAL, PLACE)]):
        raise ValueError(f"The name {listing(taken)} already exists in the model. Rename the clue.")
    rows, values = _read_rows(name, observed)
    sites, points, is_reordered = read_sites(rows, locations, cov, "first")
    in_use = points[:, axes_in_use(cov, points.shape[1])]
    first, place = distinct_places(in_use)
    nearest = nearest or default_nearest(in_use[first])
    _require_fitting_size(name, len(first), nearest)
    mean = rows.by_site(mu, "mu")
    if is_reordered:
        require_labelled(rows, {"mu": (mu, mean)})
    mean, is_known = _without_gaps(mean, rows)
    mean, offsets = _by_place(mean, place, is_known)

    # `dist` may add variables to the model, so it is called only once, before the field exists.
    stand_in = pytensor.shared(np.zeros(len(first)), shape=(len(first),))
    field = stand_in.copy()
    f = field if offsets is None and len(first) == len(place) else field[place]
    clue = _clue_of(name, observed, values, dist, f if offsets is None else f + offsets)
    if is_reordered:
        _require_no_arrays(clue, f, offsets)
    with warnings.catch_warnings(action="ignore", category=CompositeWarning):
        (bound,) = bind_clues(clue, model)  # the pool will give any warning

    # Gaps come last, so that only they are conditional on each other.
    stages = 1 + empty_places(~bound.present.reshape(1, len(place), -1).any(axis=-1), place)
    noise = pt.atleast_2d(white_noise(cov, points.shape[1]))

    def blocks_of(stretched: np.ndarray) -> Blocks:
        return Blocks.of(conditioning_sets(stretched, stages, nearest), points[first])

    def parameters(blocks: Blocks) -> FieldParameters:
        return FieldParameters.of(mean, cov, noise, points[first], np.arange(len(first)), blocks)

    with interruptible(), staged_progress(progressbar and len(first) >= _SLOW_TO_FIT) as report:
        report("Finding neighbours", 0)
        stretched, axes = first_metric(cov, points[first], values, nearest)
        blocks = blocks_of(stretched)
        likelihood = WeightedRV.rv_op(bound.dist, 1.0), bound.value
        rough = LatentModel.of(parameters(blocks), cov, stand_in, likelihood, place)
        _check_likelihood(rough, rows)
        fit, blocks = first_fit(rough, blocks, axes, blocks_of, report)
    p = parameters(blocks)
    latent = LatentField.of(p, PlaceOrder.of(blocks), rough.in_the_model(fit))
    rv = LatentFieldRV.rv_op(1, *p, *latent, labels=(sites.axes, sites.kinds))

    # Nothing above has touched the model, so bad input leaves it as it was.
    model.add_coord(own + PLACE, _place_labels(rows, first))
    model.register_rv(rv, name + RESIDUAL, dims=(own + PLACE,), default_transform=FieldTransform())
    print_as_distribution(rv)
    # In place, since a `pm.CustomDist` keeps its own hold on f.
    field.owner.inputs[0] = _add_field(name, mean + rv, np.bincount(place, is_known) > 0)
    return clue


def _read_rows(name: str, observed: Any) -> tuple[Field, np.ndarray]:
    """Describe the rows of the observations, and return that with all their values."""
    if isinstance(observed, Variable):
        if random_ancestors([observed]):
            raise ValueError(f"The observations of clue {name!r} are random. Pass data.")
        values = current_value(as_tensor(observed)).astype(float)
    else:
        values = as_floats(observed, f"The observations of clue {name!r}")
    if values.ndim < 2 or not values.size:
        return Field.read(name, observed), values
    if isinstance(observed, Variable):
        labels = axis_coords(observed, 0)
    else:
        labels = None if isinstance(observed, list) else axis_labels(observed)[0]
    is_gap = np.isnan(values).reshape(len(values), -1).all(axis=1)
    return Field.read(name, pd.Series(np.where(is_gap, np.nan, 0), labels)), values


def _require_fitting_size(name: str, places: int, nearest: int) -> None:
    if places < 2:
        raise ValueError(
            f"The rows of clue {name!r} lie at one place, in the axes that `cov` reads. A field "
            "needs two or more, and a kernel with a length scale."
        )
    width = min(nearest, places - 1)
    shape = places, width * (width + 1) // 2
    require_memory(shape, "The neighbours' covariances", "Lower `nearest`.", copies=4)
    # The sampler keeps the field, its residuals and z, for tuning too, and then copies them.
    remedy = "Round the `locations`, so that more rows share a place."
    require_memory((_DEFAULT_DRAWS, places), "One chain's draws of the field", remedy, copies=8)


def _without_gaps(mean: pt.TensorVariable, rows: Field) -> tuple[pt.TensorVariable, np.ndarray]:
    """Make `mu` a vector with a finite value in each row, and flag the rows where it is known."""
    mean = pt.atleast_1d(mean[0] if mean.ndim == 2 else mean)
    is_missing = np.isnan(values_near_start(mean))
    rows.refuse_sites(
        is_missing[:, None] & ~rows.gaps,
        "`mu` is NaN. Fill the gaps in its covariates, or set those observations to NaN",
    )
    is_known = ~np.broadcast_to(is_missing.any(axis=0), rows.shape[1]) | ~rows.gaps[0]
    if is_known.all():
        return mean, is_known
    (mean,) = substitute([mean], filled_constants([mean], pm.modelcontext(None).root.basic_RVs))
    return pt.switch(is_known, mean, mean[is_known].mean()), is_known


def _by_place(
    mean: pt.TensorVariable, place: np.ndarray, is_known: np.ndarray
) -> tuple[pt.TensorVariable, Any]:
    """Split `mu` into its known values' average at each place, and any offsets of the rows."""
    counts = np.bincount(place, is_known)
    if mean.broadcastable[0] or len(counts) == len(place):
        return mean, None
    average = pt.zeros(len(counts), "float64")[place].inc(is_known * mean) / counts.clip(min=1)
    return average, mean - average[place]


def _clue_of(name: str, observed: Any, values: np.ndarray, dist: Any, f: Any) -> Clue:
    """Call `dist`, and check that it gives a distribution with a row for each value of `f`."""
    example = "as in `dist=lambda f: pm.Poisson.dist(pm.math.exp(f))`"
    try:
        given = None if isinstance(dist, Variable | type) or not callable(dist) else dist(f)
    except (TypeError, ValueError) as error:
        error.add_note(
            f"`dist` was given a tensor of {len(values)} values, one for each row. Any column of a "
            "table that it uses must be an array, from `.to_numpy()`."
        )
        raise
    if not (isinstance(given, pt.TensorVariable) and is_random(given)):
        raise TypeError(
            f"The `dist` of clue {name!r} must be a function from the field to a distribution made "
            f"with `.dist()`, {example}."
        )
    if f not in ancestors([given]):
        raise ValueError(f"The `dist` of clue {name!r} ignores the field. Use it, {example}.")
    others = [rv for rv in pm.modelcontext(None).root.basic_RVs if rv is not given]
    if between := [rv.name for rv in others if f in ancestors([rv])]:
        raise ValueError(
            f"The `dist` of clue {name!r} makes {listing(between)} a random variable that depends "
            "on the field. Add an effect to f, as in `f + tau * z`, or a `WhiteNoise` to `cov`."
        )
    shape = current_shape(given)
    if len(shape) != values.ndim or shape[0] != len(values):
        raise ValueError(
            f"The `dist` of clue {name!r} has shape {shape}, but the observations have "
            f"{values.shape}. It is given one value for each row, and must keep those along its "
            f"first axis, {example}."
        )
    if given.owner.op.ndim_supp == given.ndim:
        raise ValueError(
            f"The `dist` of clue {name!r} is one joint distribution of all the rows. They must be "
            "independent given the field, so put their dependence in `cov`."
        )
    return Clue(name, given, observed)


def _require_no_arrays(clue: Clue, *own: Any) -> None:
    """Refuse arrays in `dist` that could follow the order of the locations or the observations."""
    if holds_array_along(clue, 0, [x for x in own if x is not None]):
        raise ValueError(
            f"The `locations` of clue {clue.name!r} are not in the order of its observations, and "
            "`dist` holds an array that could follow either. Put the locations and that array in "
            "the order of the observations, with `.loc`."
        )


@np.errstate(all="ignore")
def _check_likelihood(model: LatentModel, rows: Field) -> None:
    """Refuse observations that no field could give, and rows that read another place's value."""
    start, place = model.start, model.place
    mean = model.mean(start)
    tried = [model.terms(start, mean + shift) for shift in (0, 0.5, -0.5, 3, -3, 30, -30)]
    rows.refuse_sites(
        ~np.isfinite(tried)[:, None],
        "the observation is impossible under `dist`, whatever the field. Check the data or, if the "
        "range depends on another parameter, give that an `initval`",
    )
    # Beside the start, where a factor of the field may be 0.
    rng = np.random.default_rng(0)
    position, field = (x + rng.uniform(0.01, 0.1, len(x)) for x in (start, mean))
    terms = model.terms(position, field)
    # Any two places differ in some binary digit of their numbers.
    for digit in range(int(place.max()).bit_length()):
        for value in 0, 1:
            is_moved = (np.arange(len(field)) >> digit) % 2 == value
            moved = model.terms(position, field + 0.1 * is_moved)
            rows.refuse_sites(
                (~is_moved[place] & (abs(moved - terms) > 1e-11 * (1 + abs(terms))))[None],
                "`dist` reads the field at another row's place. It must act row by row, with no "
                "sum, mean or reordering of f. Put any intercept in `mu`",
            )


def _add_field(name: str, field: pt.TensorVariable, has_mean: np.ndarray) -> pt.TensorVariable:
    """Record the field, with NaN where its mean is unknown, and return it with finite values."""
    dims = (pm.modelcontext(None).name_for(name) + PLACE,)
    if has_mean.all():
        return pm.Deterministic(name + FIELD, field, dims=dims)
    recorded = pm.Deterministic(name + FIELD, pt.switch(has_mean, field, np.nan), dims=dims)
    return pt.switch(has_mean, recorded, field)


def _place_labels(rows: Field, first: np.ndarray) -> Any:
    """Name each place after its first row: by that row's label, or else by its position."""
    labels = None if rows.site_order is None else rows.site_order[first]
    return first if labels is None or not labels.is_unique else storable_labels(labels)
