"""Choose pairs of sites."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from pymc_composite._support.arrays import as_floats
from pymc_composite.builders.sites import Sites
from pymc_composite.errors import require_count

MAX_PAIRS = 20_000_000
# On a regular grid, rounding must not decide which pairs lie at a given distance.
_ROUNDING = 1e-6


class SitePairs(np.ndarray):
    """Pairs that remember their sites' coordinates, so that `godambe(bandwidth=...)` has them."""

    coordinates: np.ndarray | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.coordinates = getattr(source, "coordinates", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # The results of arithmetic are no longer these pairs.
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def coordinates_behind(pairs: Any) -> np.ndarray | None:
    """Give the coordinates that `site_pairs` made these pairs from, if it did."""
    return pairs.coordinates if isinstance(pairs, SitePairs) else None


def site_pairs(
    sites: ArrayLike,
    *,
    max_distance: float | None = None,
    nearest: int | None = None,
    lags: ArrayLike | None = None,
) -> np.ndarray:
    """List pairs of sites: all of them, or those that meet every rule that is given.

    Parameters
    ----------
    sites : int or array_like
        Coordinates, of shape (sites, dimensions) or (sites,), or a number of evenly spaced sites
        on a line. Distances are Euclidean, so project longitudes and latitudes first.
    max_distance : float, optional
        Keep pairs this close or closer.
    nearest : int, optional
        Keep pairs in which either site is among the other's `nearest` neighbours.
    lags : array_like, optional
        Keep pairs whose coordinates differ by one of these: numbers on a line, vectors otherwise.

    Returns
    -------
    ndarray
        Positions, of shape (pairs, 2). Each pair comes once, with its earlier site first, sorted.
        They carry no labels, so `sites` must be in the order of the observations' columns.

    Examples
    --------
    >>> pmc.site_pairs(3).tolist()
    [[0, 1], [0, 2], [1, 2]]
    >>> pmc.site_pairs([0.0, 1.0, 5.0, 6.0], max_distance=2).tolist()
    [[0, 1], [2, 3]]
    """
    points = _coordinates(sites)
    count, found = len(points), []
    if max_distance is not None and not (isinstance(max_distance, Real) and max_distance >= 0):
        raise ValueError(f"`max_distance` is {max_distance!r}. Give a number, 0 or more.")
    tree = KDTree(points)
    max_distance = None if max_distance is None else max_distance * (1 + _ROUNDING)
    if nearest is not None:
        found.append(_nearest(tree, nearest))
    if lags is not None:
        found.append(_lagged(tree, lags))
    if not found and max_distance is None:
        _require_few(count * (count - 1) // 2)
        found.append(np.transpose(np.triu_indices(count, 1)))
    elif not found:
        _require_few((tree.count_neighbors(tree, max_distance) - count) // 2)
        found.append(tree.query_pairs(max_distance, output_type="ndarray"))

    keys = [np.unique(ends.min(axis=1) * count + ends.max(axis=1)) for ends in found]
    pairs = np.stack(np.divmod(np.intersect1d(keys[0], keys[-1], assume_unique=True), count), 1)
    keep = pairs[:, 0] != pairs[:, 1]
    if max_distance is not None and (nearest is not None or lags is not None):
        keep &= np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1) <= max_distance
    if not keep.any():
        raise ValueError("No pair of sites meets the rules. Check their units, or loosen them.")
    kept = pairs[keep].view(SitePairs)
    kept.coordinates = points
    return kept


def _coordinates(sites: Any) -> np.ndarray:
    given = np.arange(int(sites)) if isinstance(sites, Integral) else sites
    if len(points := Sites.read(given, "The sites").points) < 2:
        raise ValueError(
            f"The sites have shape {points.shape}. Give finite coordinates for at least two, as an "
            "array of shape (sites, dimensions)."
        )
    return points


def _nearest(tree: KDTree, nearest: int) -> np.ndarray:
    require_count(nearest, "nearest", 1)
    nearest = min(int(nearest), tree.n - 1)
    _require_few(tree.n * nearest // 2)
    others = tree.query(tree.data, nearest + 1)[1]
    # Where sites coincide, a site need not be first among its own neighbours.
    is_self = others == np.arange(tree.n)[:, None]
    is_self[~is_self.any(axis=1), -1] = True
    return np.stack([np.repeat(np.arange(tree.n), nearest), others[~is_self]], axis=1)


def _lagged(tree: KDTree, lags: Any) -> np.ndarray:
    lags = as_floats(lags, "`lags`")
    lags = lags.reshape(-1, 1) if tree.m == 1 else np.atleast_2d(lags)
    if lags.shape[1:] != (tree.m,) or not (np.isfinite(lags).all() and lags.any(axis=1).all()):
        raise ValueError(f"`lags` must list finite steps other than 0, each of {tree.m} numbers.")
    _require_few(tree.n * len(lags))
    found = [np.empty((0, 2), dtype=int)]
    for lag in lags:
        rounding = _ROUNDING * np.linalg.norm(lag)
        ends = KDTree(tree.data + lag).sparse_distance_matrix(tree, rounding, output_type="ndarray")
        found.append(np.stack([ends["i"], ends["j"]], axis=1))
    return np.concatenate(found)


def _require_few(count: int) -> None:
    if count > MAX_PAIRS:
        raise ValueError(
            f"That makes about {count:,} pairs, and the limit is {MAX_PAIRS:,}. Keep close pairs "
            "only, with a smaller `nearest` or `max_distance`: distant ones say little."
        )
