"""Put sites in an order from coarse to fine, and find the nearest earlier ones of each."""

import numpy as np
from scipy.spatial import KDTree

_FINEST_LEVEL = 40
_CELLS_PER_QUERY = 2**19


def coarse_to_fine(points: np.ndarray) -> np.ndarray:
    """Give an order in which each stretch of sites is spread evenly among the earlier ones.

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
    """Give, for each point from `first` on, the nearest ones before it, padded with -1."""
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
