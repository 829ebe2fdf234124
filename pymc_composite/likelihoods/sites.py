"""Read the coordinates of sites, and choose pairs of sites.

A pairwise likelihood over all n(n - 1)/2 pairs is slow, and distant pairs say little about the
dependence. `site_pairs` finds those within a distance, among the nearest neighbours or at given
lags, with a k-d tree, and without ever forming the matrix of all distances.
"""

import datetime as dt
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from scipy.spatial import KDTree

from pymc_composite._data.labels import axis_labels
from pymc_composite._data.places import in_days, require_planar, time_kind
from pymc_composite._data.tables import as_floats, as_pandas, unmasked
from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite.errors import listing, require_count

type Pieces = Iterator[tuple[np.ndarray, np.ndarray]]  # the two ends of some pairs at a time

MAX_PAIRS = 20_000_000
# On a regular grid, rounding must not decide which pairs lie at a given distance.
_ROUNDING = 1e-6
# SciPy's searches do not heed Ctrl-C, so each one covers only this many sites.
_SITES_AT_ONCE = 512


@dataclass(frozen=True)
class Sites:
    """Points of shape (site, axis), with any labels that they came with. Times count in days."""

    points: np.ndarray
    labels: pd.Index | None
    axes: pd.Index | None
    kinds: tuple[str, ...]  # what each axis held: "numbers", or a `time_kind`
    table: pd.DataFrame  # the points as they were given, with dates still as dates

    @classmethod
    def read(cls, locations: Any, what: str, *, by_calendar: bool = False) -> Self:
        """Read an array or a table. A vector is sites on a line. `by_calendar` is `in_days`'s."""
        if isinstance(locations, Variable) and (locations := fixed_value(locations)) is None:
            raise TypeError(
                f"{what} must be an array or a table, since the neighbours are found once. To "
                "predict at other sites, use `pmc.krige`."
            )
        table = _as_table(locations, what)
        kinds, columns = [], []
        for _, column in table.items():
            kinds.append(time_kind(column) or "numbers")
            if kinds[-1] != "numbers":
                columns.append(in_days(column, by_calendar=by_calendar))
            elif pd.api.types.infer_dtype(column) == "string":
                raise TypeError(
                    f"{what} hold text, such as {listing(column.iloc[:2])}. Give numbers or dates: "
                    "`pd.to_numeric` and `pd.to_datetime` convert them."
                )
            else:
                columns.append(as_floats(column, what))
        points = np.column_stack(columns)
        is_bare = isinstance(locations, list | tuple)
        labels, axes, *_ = (*axis_labels(points if is_bare else locations), None)
        if len(lost := np.flatnonzero(~np.isfinite(points).all(axis=1))):
            names = listing(lost if labels is None else labels[lost])
            raise ValueError(
                f"{what} are missing or infinite at {names}. Give every site a place, or drop it."
            )
        return cls(points, labels, axes, tuple(kinds), table)


def _as_table(locations: Any, what: str) -> pd.DataFrame:
    """Copy the locations into columns that each keep their own type."""
    given = unmasked(as_pandas(locations))
    if isinstance(given, pd.MultiIndex):
        given = given.to_frame(index=False)
    elif not isinstance(given, pd.DataFrame | pd.Series | pd.Index):
        try:
            given = np.asarray(given)
        except ValueError as error:
            raise ValueError(f"{what} must have as many coordinates for every site.") from error
    if given.ndim not in (1, 2) or not given.size:
        raise ValueError(f"{what} have shape {given.shape}. Give shape (site, coordinate).")
    _, axes, *_ = (*axis_labels(given if isinstance(locations, list | tuple) else locations), None)
    table = pd.DataFrame(given, copy=True).reset_index(drop=True)
    return table if axes is None else table.set_axis(axes, axis=1)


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


def coordinates_of_pairs(pairs: Any) -> pd.DataFrame | None:
    """Look up the coordinates that `site_pairs` made these pairs from, if it made them."""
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
