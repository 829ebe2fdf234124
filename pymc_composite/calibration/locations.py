"""Estimators of J for units that are dependent only if they are close in time, space or a graph.

With s_i the score of unit i, each has the form

    J = Σ_i Σ_j k(i, j) s_i s_jᵀ.

For windows and distances, k is a product over the axes of Bartlett's triangular kernel, which keeps
J positive semi-definite (Newey and West 1987; Conley 1999). For neighbours, k is 1 for a unit with
itself or a neighbour, and otherwise 0.
"""

import datetime as dt
from typing import Any

import numpy as np
import pandas as pd
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from pymc_composite._data.labels import Rows, membership, read_positions, reordering, row_labels
from pymc_composite._data.places import as_times, require_planar
from pymc_composite._data.tables import as_floats, as_pandas
from pymc_composite._pymc.bambi import bambi_facts
from pymc_composite.calibration.units import Estimator, Scores, Units, Variability
from pymc_composite.errors import listing
from pymc_composite.likelihoods.sites import SitePairs
from pymc_composite.model.potential import geometry_of

MAX_CLOSE_PAIRS = 2 * 10**9
_PAIRS_AT_ONCE = 4 * 10**6


def by_window(units: Units, window: Any, grid: Any) -> Estimator:
    """Sum products of scores with Bartlett's weights, which fall to 0 just beyond the window."""
    lags, shape = np.atleast_1d(window), np.atleast_1d(units.count if grid is None else grid)
    if lags.dtype.kind not in "iu" or lags.ndim != 1 or (lags < 0).any():
        raise ValueError(f"`window` is {window!r}. Give the longest lag, a whole number.")
    if (
        shape.dtype.kind not in "iu"
        or shape.prod() != units.count
        or len(lags) not in (1, len(shape))
    ):
        raise ValueError(
            f"`window` is {window!r} and `grid` is {grid!r}. Give the shape in which the "
            f"{units.count} {units.kind} lie as `grid`, and one lag in all or one for each axis."
        )
    if grid is None:
        _refuse_scattered_sites(units, int(lags[0]))
        if (days := _steps_by_date(_labels_of(units))) is not None:
            return by_distance(days[:, None] / (lags + 1))
    _refuse_shuffled(units)
    lags = np.minimum(lags, shape)

    def estimate(found: Scores) -> Variability:
        scores, present = found.by_unit(units.count)
        smooth, reach = scores.reshape(*shape, -1), 1.0
        for axis, lag in enumerate(lags):
            weights = 1 - abs(np.arange(-lag, lag + 1)) / (lag + 1)
            smooth = ndimage.convolve1d(smooth, weights, axis, mode="constant")
            reach *= (weights**2).sum()
        matrix = scores.T @ smooth.reshape(scores.shape)
        return Variability(matrix, "windows", present.sum() / reach, df=present.sum() / reach)

    return estimate


def places_of(units: Units, locations: Any, bandwidth: Any) -> np.ndarray:
    """Find the coordinates of each unit, with the bandwidth as the unit of length."""
    if bandwidth is None:
        raise ValueError(
            "`locations` needs a `bandwidth`: the distance, or for dates the duration, "
            "beyond which units are independent."
        )
    geometry = _geometry(units)
    if locations is None:
        if geometry is None or geometry.coordinates is None:
            labels = _as_times(_labels_of(units))
            if labels is None:
                raise ValueError(
                    f"`bandwidth` needs the `locations` of the {units.count} {units.kind}."
                )
            return _in_bandwidths(labels, bandwidth)
        locations = geometry.coordinates
    table = as_pandas(locations)
    require_planar(table, "`locations`")
    is_by_site = geometry is not None and np.shape(table)[:1] == (geometry.site_count,)
    if is_by_site and (locations is geometry.coordinates or geometry.site_count != units.count):
        sites = Rows(geometry.site_count, "sites", row_labels(geometry.coordinates))
        table = sites.take(locations, "`locations`", "a place")
        return geometry.centres(_in_bandwidths(table, bandwidth))
    given = units.shared_rows.take(locations, "`locations`", "a place")
    return _in_bandwidths(given, bandwidth)


def by_distance(points: np.ndarray) -> Estimator:
    """Weigh two units by the product, over the axes, of max(0, 1 - distance)."""
    places, codes = np.unique(points, axis=0, return_inverse=True)
    tree, codes = KDTree(places), codes.ravel()  # NumPy 2.0.0 gives them a second axis
    some = places[:: max(len(places) // 1000, 1)]
    nearby = tree.query_ball_point(some, 1, p=np.inf, return_length=True).mean()
    if nearby * len(places) > MAX_CLOSE_PAIRS:
        raise ValueError(
            f"About {nearby * len(places):.1e} pairs of places lie within the bandwidth, and the "
            f"limit is {MAX_CLOSE_PAIRS:.0e}. Round the `locations` to a tenth of the bandwidth."
        )

    def estimate(found: Scores) -> Variability:
        scores, present = found.by_unit(len(points))
        scores, counts = membership(codes) @ scores, membership(codes) @ present
        matrix, overlap, stride = 0.0, 0.0, max(int(_PAIRS_AT_ONCE / nearby), 1)
        for at in range(0, len(places), stride):
            own = slice(at, at + stride)
            close = KDTree(places[own]).sparse_distance_matrix(tree, 1, np.inf, "ndarray")
            i, j = close["i"], close["j"]
            weights = (1 - abs(places[own][i] - places[j])).prod(axis=1)
            kernel = sparse.coo_array((weights, (i, j)), (len(places[own]), len(places)))
            matrix = matrix + scores[own].T @ (kernel @ scores)
            overlap += counts[own] @ (kernel @ counts)
        # For places that are spread evenly, this is the number of windows that fit.
        windows = counts.sum() ** 2 / overlap
        return Variability(np.asarray(matrix), "windows", windows, df=windows)

    return estimate


def _in_bandwidths(locations: Any, bandwidth: Any) -> np.ndarray:
    """Divide each column of coordinates or dates by its bandwidth."""
    table = pd.DataFrame(locations if np.ndim(locations) > 1 else {0: pd.Series(locations).array})
    several = isinstance(bandwidth, list | tuple) or np.ndim(bandwidth) > 0
    widths = list(bandwidth) if several else [bandwidth] * table.shape[1]
    if len(widths) != table.shape[1]:
        raise ValueError(f"Give one `bandwidth`, or one for each of the {table.shape[1]} axes.")
    columns = []
    for (_, column), width in zip(table.items(), widths, strict=True):
        times, is_duration = _as_times(column), isinstance(width, dt.timedelta | np.timedelta64)
        if is_duration != (times is not None):
            raise ValueError(
                f"`bandwidth` is {width!r}. Give a `pd.Timedelta` for dates, and a number for "
                "`locations` that are numbers. Convert dates held as text with `pd.to_datetime`."
            )
        width = pd.Timedelta(width) if is_duration else width
        length = width.total_seconds() if is_duration else as_floats(width, "`bandwidth`")
        if not 0 < length < np.inf:
            raise ValueError(f"`bandwidth` is {width!r}. Give a positive one.")
        offsets = as_floats(column, "`locations`") if times is None else times - times.min()
        columns.append(np.asarray(offsets / width, dtype=float))
    if not np.isfinite(columns).all():
        raise ValueError("`locations` has a missing or infinite value. Give every unit a place.")
    return np.transpose(columns)


def _as_times(values: Any) -> pd.Index | None:
    return None if values is None else as_times(pd.Series(values))


def _steps_by_date(labels: pd.Index | None) -> np.ndarray | None:
    """Place dated units on a line, in their usual step. Return None if their order will do."""
    times = _as_times(labels)
    if times is None or len(distinct := times.unique().sort_values()) < 3:
        return None
    if times.hasnans:
        raise ValueError("A replicate has no date, so `window` cannot place it. Give it one.")
    # Months and working days are regular, though they are not evenly spaced.
    local = (
        pd.Index(labels).unique().sort_values()
        if isinstance(labels, pd.DatetimeIndex)
        else distinct
    )
    if pd.infer_freq(local) is not None:
        return None if times.equals(distinct) else distinct.get_indexer(times).astype(float)
    return np.asarray((times - distinct[0]) / distinct.diff().to_series().median(), dtype=float)


def _labels_of(units: Units) -> pd.Index | None:
    """Take the units' own labels or, for a Bambi model, the index of its table."""
    index = bambi_facts(units.likelihood.model).rows
    return index if index is not None and len(index) == units.count else units.shared_rows.labels


def _geometry(units: Units) -> Any:
    """Look up the sites of the units, if they are clues that a builder made."""
    model = units.likelihood.model
    known = (geometry_of(model, k) for k, axis in units.axes.items() if axis is not None)
    return None if units.are_replicates else next(filter(None, known), None)


def _refuse_shuffled(units: Units) -> None:
    """Refuse units whose labels have an order, and are not in it."""
    labels = _labels_of(units)
    if labels is None or labels.is_monotonic_increasing or labels.is_monotonic_decreasing:
        return
    if labels.inferred_type == "string":  # which has an order only if it spells numbers or dates
        numbers = pd.to_numeric(labels, errors="coerce")
        times = pd.to_datetime(labels, errors="coerce", format="ISO8601", utc=True)
        labels = times if numbers.hasnans else numbers
        if labels.hasnans or labels.is_monotonic_increasing or labels.is_monotonic_decreasing:
            return
    raise ValueError(
        f"`window` runs along the {units.kind}, whose labels are not in order: {listing(labels)}. "
        "If those are their times, sort the data by them, or pass them as `locations` with a "
        "`bandwidth`. If the rows are in order already, use `.reset_index(drop=True)`."
    )


def _refuse_scattered_sites(units: Units, window: int) -> None:
    """Refuse a window over pairs of sites whose order in the list says little of their places."""
    geometry = _geometry(units)
    if geometry is not None and (span := geometry.typical_span()) > 3 * (window + 1):
        raise ValueError(
            f"`window` runs along the list of clues, in which those that share a site lie about "
            f"{span:.0f} apart, so it would miss their dependence. Pass `bandwidth`, a distance "
            "between sites, or `simulate`."
        )


def by_neighbours(units: Units, neighbours: Any) -> Estimator:
    """Sum the products of each unit's score with its own and with its neighbours'."""
    count = units.count
    if sparse.issparse(neighbours) and neighbours.shape == (count, count):
        neighbours = np.transpose(neighbours.nonzero())
    pairs = read_positions(neighbours, count, None, f"`neighbours`, as pairs of {units.kind},")
    if isinstance(neighbours, SitePairs) and neighbours.sites is not None:
        order = reordering(neighbours.sites.labels, units.shared_rows.labels, "`neighbours`")
        pairs = pairs if order is None else np.argsort(order)[pairs]
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(f"`neighbours` has shape {pairs.shape}. Give pairs, of shape (pairs, 2).")
    links = sparse.csr_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    links = (links + links.T + sparse.eye_array(count)).sign()

    def estimate(found: Scores) -> Variability:
        scores, present = found.by_unit(count)
        apart = present.sum() * count / links.sum()
        return Variability(scores.T @ (links @ scores), "neighbourhoods", apart, df=apart)

    return estimate
