"""Choose an order of elimination, or find out quickly that none will fit in memory."""

import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csgraph

from pymc_composite.graphs.layout import Layout

# A large graph is first tried on a patch: what the patch needs, the whole needs at least.
_PATCH = 3000
# Below this many cells in all, a better order would save less than looking for it costs.
_CHEAP = 10**5
_MAX_NEIGHBOURS = 60

type Neighbours = dict[int, set[int]]


@dataclass(frozen=True)
class Ordering:
    """An order, as far as it stays within the limit, and the cells of its tables."""

    order: list[int]
    largest: int
    stored: int  # the messages, which all stay in memory

    @property
    def bytes(self) -> int:
        """The memory needed: two copies of the largest table, and each message both ways."""
        return 16 * (self.largest + self.stored)


def plan_elimination(
    layout: Layout,
    free: np.ndarray,
    kept: Collection[int],
    order: Sequence[int] | None,
    limit: float,
) -> list[int]:
    """Order the `free` variables that are not `kept`, unless the user's `order` does."""
    links, sizes = adjacency(layout), layout.sizes.tolist()
    ids = np.flatnonzero(free)
    if order is None and len(ids) > 2 * _PATCH:
        reached = csgraph.breadth_first_order(links, ids[len(ids) // 2], return_predecessors=False)
        patch = np.sort(reached[free[reached]][:_PATCH])
        _require_fit(_best_plan(links, patch, sizes, set(), limit), limit)
    if order is None:
        plan = _best_plan(links, ids, sizes, set(kept), limit)
    else:
        plan = _follow(_neighbours(links, ids), order, sizes, limit)
    _require_fit(plan, limit)
    _require_fit(Ordering([], math.prod(sizes[v] for v in kept), 0), limit)
    return plan.order


def adjacency(layout: Layout) -> Any:
    """Give a sparse array that links the variables which share a factor."""
    return (layout.incidence.T @ layout.incidence).tocsr()


def banded_orders(links: Any, ids: np.ndarray) -> list[list[int]]:
    """Give orders that sweep across the graph, which suit chains and lattices."""
    within = links[ids][:, ids]
    return [ids.tolist(), ids[csgraph.reverse_cuthill_mckee(within, True)].tolist()]


def _best_plan(
    links: Any, ids: np.ndarray, sizes: list[int], kept: set[int], limit: float
) -> Ordering:
    neighbours = _neighbours(links, ids)
    plans = [_follow(neighbours, _least_fill(neighbours, sizes, kept), sizes, limit)]
    if plans[0].largest + plans[0].stored > _CHEAP or plans[0].bytes > limit:
        for order in banded_orders(links, ids):
            rest = (v for v in order if v not in kept)
            plans.append(_follow(_neighbours(links, ids), rest, sizes, limit))
    return min(plans, key=lambda plan: plan.bytes)


def _neighbours(links: Any, ids: np.ndarray) -> Neighbours:
    inside, at, others = set(ids.tolist()), links.indptr, links.indices
    return {v: inside.intersection(others[at[v] : at[v + 1]].tolist()) - {v} for v in ids.tolist()}


def _follow(
    neighbours: Neighbours, order: Iterable[int], sizes: list[int], limit: float
) -> Ordering:
    """Eliminate from `neighbours`, in place."""
    done: list[int] = []
    largest, stored = 1, 0
    for v in order:
        around = neighbours.pop(v)
        cells = math.prod(sizes[u] for u in around)
        largest, stored = max(largest, cells * sizes[v]), stored + cells
        if Ordering(done, largest, stored).bytes > limit:
            break
        done.append(v)
        for u in around:
            neighbours[u] |= around
            neighbours[u] -= {u, v}
    return Ordering(done, largest, stored)


def _least_fill(neighbours: Neighbours, sizes: list[int], kept: set[int]) -> Iterator[int]:
    """Yield whichever variable adds fewest links, as the caller goes on eliminating them."""

    def cost(v: int) -> tuple[float, float, int]:
        around = neighbours[v]
        if len(around) > _MAX_NEIGHBOURS:
            return np.inf, len(around), v
        fill = sum(len(around - neighbours[u]) - 1 for u in around)
        return fill, math.prod(sizes[u] for u in around), v

    costs = {v: cost(v) for v in neighbours if v not in kept}
    heap = sorted(costs.values())
    while heap:
        entry = heapq.heappop(heap)
        if costs.get(v := entry[-1]) != entry:
            continue
        del costs[v]
        near = neighbours[v]
        # New links also lower the cost of the neighbours' neighbours.
        beyond = [neighbours[u] for u in near if entry[0] and len(neighbours[u]) <= _MAX_NEIGHBOURS]
        touched = set(itertools.chain(near, *beyond))
        yield v
        for u in filter(costs.get, touched):
            if (new := cost(u)) != costs[u]:
                costs[u] = new
                heapq.heappush(heap, new)


def _require_fit(plan: Ordering, limit: float) -> None:
    if plan.bytes > limit:
        cells, needed = (
            f"{x:.3g}" if x < 1e300 else "over 1e300" for x in (plan.largest, plan.bytes)
        )
        raise ValueError(
            f"Exact elimination would need a table of at least {cells} cells, and {needed} bytes "
            f"in all, above `max_memory={limit:.3g}`. Use `propagate`, or "
            "`most_probable(loopy=True)`: they are approximate, but need no large table."
        )
