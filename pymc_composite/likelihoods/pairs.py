"""Choose pairs of sites."""

import datetime as dt
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from pymc_composite._data.places import in_days, require_planar
from pymc_composite.errors import require_count
from pymc_composite.likelihoods.sites import Sites

type Pieces = Iterator[tuple[np.ndarray, np.ndarray]]  # the two ends of some pairs at a time

MAX_PAIRS = 20_000_000
# On a regular grid, rounding must not decide which pairs lie at a given distance.
_ROUNDING = 1e-6
# SciPy's searches do not heed Ctrl-C, so each is about only so many sites.
_SITES_AT_ONCE = 512


class SitePairs(np.ndarray):
    """Pairs that remember their sites: the labels for the builders, the places for `godambe`."""

    sites: Sites | None = None
    is_counted = False  # the sites were given only by their number

    def __array_finalize__(self, source: Any) -> None:
        self.__dict__.update(getattr(source, "__dict__", {}))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # The results of arithmetic are no longer these pairs.
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce__(self) -> tuple:
        return np.ndarray.view, (np.asarray(self), SitePairs), self.__dict__

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)
        else:  # NumPy's own
            super().__setstate__(state)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def coordinates_behind(pairs: Any) -> pd.DataFrame | None:
    """Give the coordinates that `site_pairs` made these pairs from, if it did."""
    if not isinstance(pairs, SitePairs) or (sites := pairs.sites) is None:
        return None
    return sites.table if sites.labels is None else sites.table.set_axis(sites.labels)


def site_pairs(
    sites: ArrayLike,
    *,
    max_distance: float | dt.timedelta | None = None,
    nearest: int | None = None,
    lags: ArrayLike | None = None,
) -> np.ndarray:
    """List pairs of sites: all of them, or those that meet every rule that is given.

    Parameters
    ----------
    sites : int or array_like
        Coordinates, of shape (sites, dimensions) or (sites,), or a number of evenly spaced sites
        on a line. Dates count in days. For longitude and latitude, pass the result of `sphere`.
    max_distance : float or timedelta, optional
        Keep pairs this close or closer.
    nearest : int, optional
        Keep pairs in which either site is among the other's `nearest` neighbours.
    lags : array_like, optional
        Keep pairs whose coordinates differ by one of these: numbers or durations on a line,
        and vectors otherwise.

    Returns
    -------
    ndarray
        Positions, of shape (pairs, 2). Each pair comes once, with its earlier site first, sorted.
        They remember the labels of `sites`, and the builders refuse observations that have those
        in another order.

    Examples
    --------
    >>> pmc.site_pairs(3).tolist()
    [[0, 1], [0, 2], [1, 2]]
    >>> pmc.site_pairs([0.0, 1.0, 5.0, 6.0], max_distance=2).tolist()
    [[0, 1], [2, 3]]
    """
    given = np.arange(int(sites)) if isinstance(sites, Integral) else sites
    known = Sites.read(given, "The sites", by_calendar=True)
    points, count, found = known.points, len(known.points), []
    if count < 2:
        raise ValueError(
            f"The sites have shape {points.shape}. Give finite coordinates for at least two, as an "
            "array of shape (sites, dimensions)."
        )
    if max_distance is not None or nearest is not None:
        require_planar(known.table, "The sites")
    tree, reach = KDTree(points), _reach(max_distance, known)
    if nearest is not None:
        found.append(_nearest(tree, nearest))
    if lags is not None:
        found.append(_lagged(tree, lags))
    if not found:
        found.append(_all(count) if max_distance is None else _within(tree, reach))

    keys = [_sorted_keys(points, pieces, reach) for pieces in found]
    kept = keys[0] if len(keys) == 1 else np.intersect1d(keys[0], keys[1], assume_unique=True)
    if not len(kept):
        raise ValueError("No pair of sites meets the rules. Check their units, or loosen them.")
    pairs = np.stack(np.divmod(kept, count), axis=1).view(SitePairs)
    pairs.sites, pairs.is_counted = known, isinstance(sites, Integral)
    return pairs


def _reach(max_distance: Any, sites: Sites) -> float:
    if isinstance(max_distance, dt.timedelta | np.timedelta64) and "numbers" not in sites.kinds:
        max_distance = in_days(pd.Series([max_distance]))[0]
    if max_distance is None:
        return np.inf
    if isinstance(max_distance, np.timedelta64) or not (
        isinstance(max_distance, Real) and float(max_distance) >= 0
    ):
        raise ValueError(
            f"`max_distance` is {max_distance!r}. Give a number, 0 or more, or a duration if the "
            "sites are dates."
        )
    return float(max_distance) * (1 + _ROUNDING)


def _sorted_keys(points: np.ndarray, pieces: Pieces, reach: float) -> np.ndarray:
    """Write each distinct pair that is within `reach` as one number."""
    found = [np.empty(0, dtype=np.int64)]
    for one, other in pieces:
        keys = np.minimum(one, other).astype(np.int64) * len(points) + np.maximum(one, other)
        keep = one != other
        if reach < np.inf:
            keep &= np.linalg.norm(points[one] - points[other], axis=1) <= reach
        found.append(keys[keep])
    keys = np.sort(np.concatenate(found))
    return keys[np.diff(keys, prepend=-1) > 0]


def _patches(tree: KDTree) -> list[np.ndarray]:
    """Split the sites into runs that lie close together."""
    return np.array_split(tree.indices, 1 + tree.n // _SITES_AT_ONCE)


def _all(count: int) -> Pieces:
    _require_few(count * (count - 1) // 2)
    for site in range(count):
        yield np.full(count - site - 1, site), np.arange(site + 1, count)


def _within(tree: KDTree, reach: float) -> Pieces:
    patches, total = [(own, KDTree(tree.data[own])) for own in _patches(tree)], 0
    for own, patch in patches:
        total += patch.count_neighbors(tree, reach) - len(own)
        _require_few(total // 2)
    for own, patch in patches:
        close = patch.sparse_distance_matrix(tree, reach, output_type="ndarray")
        one, other = own[close["i"]], close["j"]
        yield one[one < other], other[one < other]


def _nearest(tree: KDTree, nearest: int) -> Pieces:
    require_count(nearest, "nearest", 1)
    nearest = min(int(nearest), tree.n - 1)
    _require_few(tree.n * nearest // 2)
    for own in _patches(tree):
        others = tree.query(tree.data[own], nearest + 1)[1]
        # Where sites coincide, a site need not be first among its own neighbours.
        is_self = others == own[:, None]
        is_self[~is_self.any(axis=1), -1] = True
        yield np.repeat(own, nearest), others[~is_self]


def _lagged(tree: KDTree, lags: Any) -> Pieces:
    steps = Sites.read(lags if np.ndim(lags) else [lags], "`lags`").points
    steps = steps.reshape(-1, 1) if tree.m == 1 else steps.T if np.ndim(lags) == 1 else steps
    if steps.shape[1:] != (tree.m,) or not steps.any(axis=1).all():
        raise ValueError(f"`lags` must list finite steps other than 0, each of {tree.m} numbers.")
    _require_few(tree.n * len(steps))
    for step in steps:
        rounding = _ROUNDING * np.linalg.norm(step)
        for own in _patches(tree):
            moved = KDTree(tree.data[own] + step)
            ends = moved.sparse_distance_matrix(tree, rounding, output_type="ndarray")
            yield own[ends["i"]], ends["j"]


def _require_few(count: int) -> None:
    if count > MAX_PAIRS:
        raise ValueError(
            f"That makes {count:,} pairs or more, and the limit is {MAX_PAIRS:,}. Keep close pairs "
            "only, with a smaller `nearest` or `max_distance`: distant ones say little."
        )
