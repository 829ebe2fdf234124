"""How the axes are weighed against each other when neighbours are chosen.

The nearest sites should be the most correlated, so each axis is measured in its length scale. Where
the model leaves the ratios of those free, they are estimated before the clue is built: by maximum
likelihood on some of the sites, with neighbours chosen again at each estimate until it settles.
The clue is then one fixed density for every sampler and optimiser, whatever the priors and units.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from scipy.optimize import least_squares

from pymc_composite._density import (
    Density,
    FlatModel,
    ModelParts,
    Objective,
    find_maximum,
    flatten,
    program_of,
)
from pymc_composite._pymc.symbolic import (
    current_shape,
    interpreted,
    is_discrete,
    random_ancestors,
    substitute,
    values_near_start,
)
from pymc_composite.likelihoods.fields.covariance import at_lags, axis_scales
from pymc_composite.likelihoods.fields.neighbours import Blocks, conditioning_sets, gap_patterns
from pymc_composite.likelihoods.fields.variable import (
    FieldParameters,
    VecchiaRV,
    distinct_places,
    empty_places,
)
from pymc_composite.model.binding import filled_constants
from pymc_composite.model.distributions import at_sites

# The estimate uses patches of near places, and places scattered over the whole region. Replicates
# are added up to about `_VALUES` observations.
_PATCHES, _PATCH_SIZE, _SCATTERED, _VALUES = 32, 50, 400, 5000
_NEAREST, _ROUNDS = 15, 4
_STEP = 0.25  # to which the ratios' logs to base 2 are rounded
_LARGEST_VARIABLE = 100  # one with more elements, such as a latent field, keeps its initial value
_FIRST_STRETCH = 4.0  # a search starts with this many length scales across each axis


@dataclass(frozen=True)
class FieldData:
    """What a field's likelihood is made from, apart from the neighbours."""

    values: np.ndarray  # (replicate, site)
    mu: Any  # these two broadcast to the values, and have two axes
    noise: Any
    cov: Any
    points: np.ndarray  # of the places
    place: np.ndarray  # of each site

    def blocks(self, stretched: np.ndarray, nearest: int) -> Blocks:
        """Choose neighbours by the distances between these points."""
        gaps = empty_places(gap_patterns(np.isnan(self.values), self.noise), self.place)
        # Gaps come last, so that only they are conditional on each other.
        return Blocks.of(conditioning_sets(stretched, 1 + gaps, nearest), self.points)

    def parameters(self, blocks: Blocks) -> FieldParameters:
        """Build the parameters of the field's `VecchiaRV` for these neighbours."""
        return FieldParameters.of(self.mu, self.cov, self.noise, self.points, self.place, blocks)


def in_length_scales(points: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    """Stretch the axes, and leave them exactly as they are if they share one length scale."""
    if scales is None or not 0 < scales.max() < np.inf:
        return points
    # An axis that the kernel ignores still breaks ties.
    return points * np.maximum(scales / scales.max(), 1e-9)


@dataclass(frozen=True)
class FreeAxes:
    """Axes whose length scales have free ratios. A stretch is a factor for each of them."""

    unit: np.ndarray  # the points, with each axis running from 0 to at most 1
    extents: np.ndarray  # the old lengths of the measured axes
    is_measured: np.ndarray  # whether the places vary in an axis, and the kernel reads it

    @property
    def even(self) -> np.ndarray:
        """The stretch that leaves the measured axes alone."""
        return np.where(self.is_measured, 1.0, 1e-9)

    def start_in_units(self, scales_at: Callable, start: np.ndarray) -> np.ndarray:
        """Move the `start`, since the likelihood is flat at length scales in the wrong units."""

        def misfit(move: np.ndarray) -> np.ndarray:
            return np.r_[self._logs(scales_at(start + move)) - np.log2(_FIRST_STRETCH), move / 20]

        return start + least_squares(misfit, 0 * start).x

    def restretched(self, scales: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, bool]:
        """Compute the stretch for these `axis_scales`, and tell if it is close to that `before`."""
        logs, stretch = self._logs(scales), self.even
        logs = np.maximum(logs, min(logs.max(), 0) - 5)  # few data may leave a length unbounded
        # Rounded, so that where the search began leaves no trace.
        stretch[self.is_measured] = 2 ** (np.round((logs - logs.max()) / _STEP) * _STEP)
        return stretch, bool(abs(np.log2(stretch / before)).max() < 1.5 * _STEP)

    def _logs(self, scales: np.ndarray) -> np.ndarray:
        scales = np.nan_to_num(scales[self.is_measured], nan=1.0)
        return np.log2(scales.clip(min=1e-300)) + np.log2(self.extents)


def first_metric(
    cov: Any, points: np.ndarray, values: np.ndarray, nearest: int
) -> tuple[np.ndarray, FreeAxes | None]:
    """Stretch the points by the initial length scales, and find any axes that need an estimate."""
    tried = values_near_start(axis_scales(cov, points))  # (point, part, axis)
    first = in_length_scales(points, *tried[:1].max(axis=1))
    tried = np.nan_to_num(tried)  # a length scale may start at 0
    rows = tried.reshape(-1, tried.shape[-1])
    rows = rows / rows.max(axis=1, keepdims=True, initial=1e-300)
    is_known = len(tried) < 2 or np.allclose(rows, rows[0], rtol=1e-4, atol=0)
    is_constant = np.nanmin(values) == np.nanmax(values)  # data yet to be simulated
    if is_known or is_constant or len(points) <= nearest + 1:
        return first, None

    # Axes that share a length scale share a unit. Rounding keeps that unit from breaking ties.
    ranges, is_tied = np.ptp(points, axis=0), (tried[1, :, None] == tried[1, ..., None]).all(0)
    extents = np.where(ranges > 0, (ranges * is_tied).max(axis=1), np.inf)
    unit = np.round((points - points.min(axis=0)) / extents, 12)
    is_measured = (ranges > 0) & (tried[1].max(axis=0) > 0)
    return first, FreeAxes(unit, extents[is_measured], is_measured) if is_measured.any() else None


def stretched_points(data: FieldData, nearest: int) -> np.ndarray:
    """Rescale the axes so that the nearest places are the most correlated."""
    first, axes = first_metric(data.cov, data.points, data.values, nearest)
    if axes is None:
        return first
    some, unit = _subsample(data, axes.unit)
    stretch = _estimated(some, replace(axes, unit=unit))
    return first if stretch is None else axes.unit * stretch


def _subsample(data: FieldData, unit: np.ndarray) -> tuple[FieldData, np.ndarray]:
    """Subsample the places and replicates for a quick estimate, along with their `unit` points."""
    rng = np.random.default_rng(0)
    places = np.flatnonzero(~empty_places(np.isnan(data.values), data.place).all(axis=0))
    if len(places) > _PATCHES * _PATCH_SIZE + _SCATTERED:
        places = places[np.lexsort(unit[places].T)]  # so that the user's order does not matter
        points, chosen = unit[places].T.copy(), [rng.choice(len(places), _SCATTERED, False)]
        # Patches of every shape, since it is not yet known which sites are near.
        for centre in rng.choice(len(places), _PATCHES, False):
            shape = 4.0 ** rng.uniform(-8, 8, len(points))
            distances = shape @ (points - points[:, [centre]]) ** 2
            chosen.append(np.argpartition(distances, _PATCH_SIZE)[:_PATCH_SIZE])
        places = places[np.concatenate(chosen)]
    sites = np.flatnonzero(np.isin(data.place, places))
    first, place = distinct_places(data.place[sites, None])
    places = data.place[sites[first]]

    counts = np.isfinite(data.values[:, sites]).sum(axis=1)
    rows = np.argsort(-counts, kind="stable")[: max(_VALUES // len(sites), 1)]
    mu, noise = (
        at_sites(x if x.broadcastable[0] else x[rows], sites) for x in (data.mu, data.noise)
    )
    some = FieldData(data.values[rows][:, sites], mu, noise, data.cov, data.points[places], place)
    return some, unit[places]


def _estimated(data: FieldData, axes: FreeAxes) -> np.ndarray | None:
    """Estimate the stretch of the axes, or return None if no fit succeeds."""
    stretch = axes.even
    blocks = data.blocks(axes.unit * stretch, _NEAREST)
    density_of, scales_at, start = _likelihood(data, blocks)
    starts = [axes.start_in_units(scales_at, start), start]
    for _ in range(_ROUNDS):
        ends = []
        for position in starts:
            try:
                ends.append(find_maximum(density_of(blocks, position), pairs=0))
            except ValueError:  # zero density all around, which the user's own fit will report
                continue
        if not ends:
            return None
        starts = [max(ends, key=lambda end: end.value).position]
        stretch, has_settled = axes.restretched(scales_at(starts[0]), stretch)
        if has_settled:
            break
        blocks = data.blocks(axes.unit * stretch, _NEAREST)
    return stretch


def _likelihood(data: FieldData, blocks: Blocks) -> tuple[Callable, Callable, np.ndarray]:
    """Compile the likelihood for any neighbours. Also return the axes' scales and the start."""
    # A covariate may be missing where the observation is, and NaN would reach the gradient.
    mu, noise = substitute([data.mu, data.noise], filled_constants([data.mu, data.noise]))
    p = replace(data, mu=mu, noise=noise).parameters(blocks)
    data_inputs = [p.sets.type(), p.entries.type(), pt.matrix(shape=(len(blocks.lags), None))]
    by_pair = at_lags(data.cov, data_inputs[2])
    p = p._replace(by_pair=by_pair, sets=data_inputs[0], entries=data_inputs[1])
    graphs = {"total": VecchiaRV.logp(pt.constant(data.values), *p).sum(), "/scales": p.axis_scales}
    example = blocks.sets, blocks.entries, blocks.lags
    flat = flattened(graphs, data_inputs, example)
    program = program_of(Objective.of(flat, flat.terms["total"], likelihood_only=True))
    scales_at = interpreted([flat.position], [flat.terms["/scales"]])

    def density_of(blocks: Blocks, start: np.ndarray) -> Density:
        density = program.density(start, (blocks.sets, blocks.entries, blocks.lags))
        return replace(density, compiles_batches=False, compiles_gradient=False)

    return density_of, lambda position: scales_at(position)[0], flat.start(example)


def flattened(
    graphs: dict[str, Any],
    data_inputs: list,
    example: tuple,
    observed: Mapping[str, tuple[Variable, Variable]] | None = None,
) -> FlatModel:
    """Write the graphs in terms of one vector, of only the variables that they depend on.

    The graphs include the axes' ``"/scales"``. Each of the `observed` is a variable with its data,
    and gives the terms of its log density.
    """
    model, observed = pm.modelcontext(None).root, observed or {}
    variables, data = ({name: pair[i] for name, pair in observed.items()} for i in range(2))
    above = set(ancestors([*graphs.values(), *variables.values()]))
    of_scales = set(random_ancestors([graphs["/scales"]]))
    fixed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    for rv in model.free_RVs:
        is_large = np.prod(current_shape(rv)) > _LARGEST_VARIABLE and rv not in of_scales
        if rv in above and (is_large or is_discrete(rv)):
            fixed[rv] = pt.constant(values_near_start(rv)[1])
    parts = replace(ModelParts.of(model), potentials=graphs, deterministics={})
    free = {name: rv for name, rv in parts.free.items() if rv in above}
    initvals = {name: x for name, x in parts.initvals.items() if name in free}
    parts = replace(parts, free=free, initvals=initvals, observed=variables, data=data)
    return flatten(parts.replaced(fixed).frozen(), data_inputs, example, limit=None)
