"""Choose the neighbours that each site of a field is conditional on.

The sites are put in order from coarse to fine, and each is conditional on its nearest earlier ones.
Early sites then have distant neighbours, which carry the long-range dependence. `Blocks` lays these
conditioning sets out for the Numba kernels of `cholesky.py`.

A pattern is a set of sites with missing values. All replicates share one pattern, and so their
neighbours, unless they differ in their gaps or their noise. A cell is the position of a value in
the flattened array of shape (pattern, site). A lane is a set's position within its block.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree

from pymc_composite._data.memory import require_memory
from pymc_composite._numerics.jit import vectorised

_FINEST_LEVEL = 40
_CELLS_PER_QUERY = 2**19

LANES = 32  # this many sets are factored side by side
IGNORED, GIVEN = -1, 0


def coarse_to_fine(points: np.ndarray) -> np.ndarray:
    """Order the sites so that each run of them is spread evenly among the earlier ones.

    A grid is halved again and again, and each cell that is still empty takes its most central site.
    That is nearly as good as the maximin order (Guinness 2018), and much quicker to find. It does
    not depend on the order in which the sites are given.
    """
    rng = np.random.default_rng(0)
    shuffled = np.lexsort(points.T)[rng.permutation(len(points))]
    scaled = points[shuffled] - points.min(axis=0)
    scaled /= (1 + 1e-9) * (scaled.max() or 1)
    mixers = rng.integers(2**62, size=points.shape[1]) | 1  # one number then tells cells apart
    levels, active = np.full(len(points), _FINEST_LEVEL), np.arange(len(points))
    for level in range(_FINEST_LEVEL):
        within, cells = np.modf(scaled[active] * 2.0**level)
        off_centre = ((within - 0.5) ** 2).sum(axis=1)
        off_centre[levels[active] < level] = -1  # a site that was taken keeps its cell
        _, cell, counts = np.unique(
            cells.astype(np.int64) @ mixers, return_inverse=True, return_counts=True
        )
        chosen = active[np.lexsort((off_centre, cell))[np.cumsum(counts) - counts]]
        levels[chosen] = np.minimum(levels[chosen], level)
        if not len(active := active[counts[cell] > 1]):
            break
    return shuffled[np.argsort(levels, kind="stable")]


def nearest_earlier(points: np.ndarray, nearest: int, first: int = 0) -> np.ndarray:
    """Find, for each point from `first` on, the nearest ones before it, padded with -1."""
    found = np.full((len(points) - first, nearest), -1, dtype=np.int32)
    start = first
    while start < len(points) and nearest:
        # Most points of this tree are earlier than any that it is asked about.
        end = min(max(start + start // 4, start + 64), len(points))
        tree, asked = KDTree(points[:end]), nearest + nearest // 2 + 4
        waiting = tree.indices[tree.indices >= start]  # close together, to spare the cache
        while len(waiting):
            asked, short = min(asked, end), []
            for own in np.array_split(waiting, 1 + len(waiting) * asked // _CELLS_PER_QUERY):
                others = tree.query(points[own], asked)[1].reshape(len(own), asked)
                is_earlier = others < own[:, None]
                rank = is_earlier.cumsum(axis=1)
                rows, columns = np.nonzero(is_earlier & (rank <= nearest))
                found[own[rows] - first, rank[rows, columns] - 1] = others[rows, columns]
                short.append(own[rank[:, -1] < np.minimum(own, nearest)])
            waiting, asked = np.concatenate(short), 2 * asked
        start = end
    return found


def gap_patterns(gaps: np.ndarray, noise: Any) -> np.ndarray:
    """Keep one row of `gaps` if all replicates can share their factorisations, or else all rows."""
    return gaps[:1] if noise.broadcastable[0] and (gaps == gaps[0]).all() else gaps


def conditioning_sets(points: np.ndarray, stages: np.ndarray, nearest: int) -> np.ndarray:
    """List sets of cells in the order of drawing. The last of each is conditional on the others.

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
    """Assign a number to each distinct pair of sites in a set, and list the two sites of each."""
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
