"""Which values each value of a field is conditional on, laid out for the Numba kernels.

A cell is the position of a value among all of them, in a flat array of shape (pattern, site). There
is one pattern unless the replicates differ in their gaps.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree

from pymc_composite._data.memory import require_memory
from pymc_composite._numerics.jit import vectorised
from pymc_composite.likelihoods.fields.ordering import coarse_to_fine, nearest_earlier

LANES = 32  # so many sets are factored side by side
IGNORED, GIVEN = -1, 0


def gap_patterns(gaps: np.ndarray, noise: Any) -> np.ndarray:
    """Give one row of `gaps` if all replicates can share their factorisations, or else all rows."""
    return gaps[:1] if noise.broadcastable[0] and (gaps == gaps[0]).all() else gaps


def conditioning_sets(points: np.ndarray, stages: np.ndarray, nearest: int) -> np.ndarray:
    """Give rows of cells in the order of drawing. The last of each is conditional on the others.

    `stages` has the shape (pattern, site). A site is `IGNORED`, or `GIVEN`, or else is drawn after
    those of all lower stages. A row that is short begins with -1.
    """
    width = min(nearest, int((stages != IGNORED).sum(axis=1).max()) - 1)
    require_memory((int((stages > GIVEN).sum()), width), "The neighbours", "Lower `nearest`.")
    sets = []
    for pattern, own in enumerate(stages):
        given = np.flatnonzero(own == GIVEN)
        drawn = [np.flatnonzero(own == stage) for stage in np.unique(own[own > GIVEN])]
        given = given[np.lexsort(points[given].T)]  # so that ties do not go by the user's order
        order = np.concatenate([given, *(sites[coarse_to_fine(points[sites])] for sites in drawn)])
        earlier = nearest_earlier(points[order], width, len(given))[:, ::-1]
        cells = np.append(order + pattern * len(points), -1).astype(np.int32)
        sets.append(np.column_stack([cells[earlier], cells[len(given) : -1]]))
    return np.concatenate(sets)


@dataclass(frozen=True)
class Blocks:
    """Conditioning sets in blocks, with the set as the last axis and -1 wherever there is none."""

    sets: np.ndarray  # (block, place in the set, lane): cells
    entries: np.ndarray  # (block, entry below the diagonal, lane): columns of `lags`
    order: np.ndarray  # of drawing, among the blocks' lanes end to end
    lags: np.ndarray  # (axis, pair), for each distinct pair of sites

    @classmethod
    def of(cls, sets: np.ndarray, points: np.ndarray) -> Self:
        """Lay out `conditioning_sets`, with sites that are close together also close in memory."""
        count, size = sets.shape
        shape = (count, size * (size - 1) // 2)
        require_memory(shape, "The neighbours' covariances", "Lower `nearest`.")
        by_place = KDTree(points).indices
        rank = np.argsort(by_place).astype(np.int32)
        rows = np.argsort(rank[sets[:, -1] % len(points)], kind="stable")
        padded = np.vstack([sets[rows], np.full((-count % LANES, size), -1, dtype=np.int32)])
        sites = np.where(padded < 0, -1, rank[padded % len(points)])
        entries, first, second = _distinct_pairs(sites, len(points), LANES)
        lags = np.array([axis[first] - axis[second] for axis in points[by_place].T])
        blocked = np.ascontiguousarray(padded.reshape(-1, LANES, size).swapaxes(1, 2))
        return cls(blocked, entries, np.argsort(rows).astype(np.int32), lags)


@vectorised
def _distinct_pairs(sites: np.ndarray, count: int, lanes: int) -> tuple:
    """Give each pair of sites one number, however many sets it is in. Also give its two sites."""
    rows, size = sites.shape
    # The places where each site stands, as linked lists.
    latest, before = np.full(count, -1), np.empty(sites.size, dtype=np.int64)
    for place, site in enumerate(sites.ravel()):
        if site >= 0:
            before[place], latest[site] = latest[site], place

    entries = np.full((rows // lanes, size * (size - 1) // 2, lanes), -1, dtype=np.int32)
    # The system gives memory only for the part of these that is written.
    first, second = np.empty(entries.size, dtype=np.int32), np.empty(entries.size, dtype=np.int32)
    met_by, number, found = np.full(count, -1), np.empty(count, dtype=np.int32), 0
    for site in range(count):
        place = latest[site]
        while place >= 0:
            row, i = divmod(place, size)
            for j in range(size):
                other = sites[row, j]
                if 0 <= other < site:
                    if met_by[other] != site:
                        met_by[other], number[other] = site, found
                        first[found], second[found] = site, other
                        found += 1
                    low, high = min(i, j), max(i, j)
                    entries[row // lanes, high * (high - 1) // 2 + low, row % lanes] = number[other]
            place = before[place]
    return entries, first[:found], second[:found]
