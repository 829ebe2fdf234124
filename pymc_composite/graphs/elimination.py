"""Exact inference by variable elimination, and the choice of an order in which to eliminate.

To eliminate a variable, multiply the tables that hold it and sum it out. The result is a message:
a table over its neighbours, which goes to the bucket of the first of them to be eliminated. What
remains at the end is the partition function. A pass back through the same buckets gives every
marginal, the most probable state, or exact draws. All tables are in logs.

The cost is exponential in the largest number of neighbours, which depends on the order. The best
order is NP-hard to find, so `plan_elimination` tries the greedy minimum-fill order and two banded
ones. It counts the cells that each would need before any table is made.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csgraph

from pymc_composite.graphs.result import FlatSolution, require_possible
from pymc_composite.graphs.structure import FlatGraph

# A large graph is first planned on a patch of this many variables. If the patch does not fit in
# memory, the graph is refused at once: planning all of a 200 × 200 lattice takes 15 times as long.
_PATCH = 3000
# Below this many cells in all, a better order would save less time than the search for it takes.
_CHEAP = 10**5
# The fill of a variable with more neighbours is not counted. Its table could never be stored.
_MAX_NEIGHBOURS = 60

type Neighbours = dict[int, set[int]]
# Variables in their order of elimination, and a log table with an axis for each.
type Term = tuple[tuple[int, ...], np.ndarray]


class Elimination:
    """Sums out, or maximises over, the variables of `order` in turn. The `kept` ones remain.

    `fixed` holds the state of each observed variable, and -1 for the others.
    """

    def __init__(
        self,
        layout: FlatGraph,
        fixed: np.ndarray,
        order: Sequence[int],
        kept: Sequence[int] = (),
        *,
        maximum: bool = False,
    ) -> None:
        self.layout, self.fixed, self.order, self.kept = layout, fixed, order, tuple(kept)
        self.sizes = layout.sizes.tolist()
        self.rank = {v: i for i, v in enumerate([*order, *kept])}
        self.buckets: dict[int | None, list[Term]] = defaultdict(list)
        self._fill_buckets()
        reduce = np.maximum.reduce if maximum else np.logaddexp.reduce
        self.messages: dict[int, Term] = {}
        for v in order:
            scope, table = self._product(self.buckets[v])
            self.messages[v] = scope[1:], reduce(table, axis=0)
            self._put_in_bucket(self.messages[v])
        rest = [term for v in (None, *kept) for term in self.buckets[v]]
        self.remainder = self._product(rest)[1] + layout.constant
        self.log_total = float(reduce(self.remainder, axis=None))
        require_possible(self.log_total)

    def marginals(self) -> FlatSolution:
        """Compute the log marginals of all the variables, or only of the kept ones if any."""
        at = self.layout.structure.states_at
        logs = self.layout.exclusions(self.fixed)
        for axis, v in enumerate(self.kept):
            logs[at[v] : at[v + 1]] = _sum_onto(self.remainder, [axis]) - self.log_total
        children = defaultdict(list)
        for v, (scope, _) in self.messages.items():
            children[scope[0] if scope else None].append(v)
        returned: dict[int, Term] = {}
        for v in () if self.kept else reversed(self.order):
            scope, table = self._product(
                self.buckets[v] + ([returned.pop(v)] if v in returned else [])
            )
            own = _sum_onto(table, [0])
            logs[at[v] : at[v + 1]] = own - np.logaddexp.reduce(own)
            for child in children[v]:
                shared, sent = self.messages[child]
                total = _sum_onto(table, [scope.index(u) for u in shared])
                # Divide out the child's own message. Where that is 0 the child's table is 0 too,
                # so the quotient 0 / 0 may take any value.
                returned[child] = shared, total - np.where(sent == -np.inf, 0, sent)
        return FlatSolution(logs, self.log_total)

    def best(self) -> FlatSolution:
        """Choose each state given those of the variables that were eliminated after it."""
        states = self.fixed.copy()
        for v in reversed(self.order):
            rows = (table[:, *states[list(scope[1:])]] for scope, table in self.buckets[v])
            states[v] = np.argmax(sum(rows))
        return FlatSolution(states, self.log_total)

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw each state given those of the variables that were eliminated after it."""
        states = np.repeat(self.fixed[:, None], count, axis=1)
        for v in reversed(self.order):
            logs = rng.gumbel(size=(self.sizes[v], count))
            for scope, table in self.buckets[v]:
                logs += table[:, *states[list(scope[1:])]].reshape(self.sizes[v], -1)
            states[v] = logs.argmax(axis=0)
        return states

    def _fill_buckets(self) -> None:
        layout, fixed = self.layout, self.fixed.tolist()
        unary, at = layout.unary(np.full(len(fixed), -1)), layout.structure.states_at.tolist()
        terms = [([v], unary[at[v] : at[v + 1]]) for v in range(len(fixed))]
        for scope, start in zip(layout.scopes, layout.structure.table_at.tolist(), strict=True):
            shape = [self.sizes[v] for v in scope]
            terms.append((scope, layout.tables[start : start + math.prod(shape)].reshape(shape)))
        for scope, table in terms:
            table = table[tuple(slice(None) if fixed[v] < 0 else fixed[v] for v in scope)]
            free = [v for v in scope if fixed[v] < 0]
            axes = sorted(range(len(free)), key=lambda i: self.rank[free[i]])
            self._put_in_bucket((tuple(free[i] for i in axes), table.transpose(axes)))

    def _put_in_bucket(self, term: Term) -> None:
        self.buckets[term[0][0] if term[0] else None].append(term)

    def _product(self, terms: list[Term]) -> Term:
        scope = tuple(sorted({v for own, _ in terms for v in own}, key=self.rank.__getitem__))
        total = np.zeros([self.sizes[v] for v in scope])
        for own, table in terms:
            total += table.reshape([self.sizes[v] if v in own else 1 for v in scope])
        return scope, total


def _sum_onto(table: np.ndarray, axes: list[int]) -> np.ndarray:
    return np.logaddexp.reduce(table, axis=tuple(i for i in range(table.ndim) if i not in axes))


@dataclass(frozen=True)
class Ordering:
    """An elimination order, cut short where it passes the memory limit, and what it costs."""

    order: list[int]
    largest: int  # cells in the largest table
    stored: int  # cells in all the messages, which stay in memory

    @property
    def bytes(self) -> int:
        """The memory needed: two copies of the largest table, and each message both ways."""
        return 16 * (self.largest + self.stored)


def plan_elimination(
    layout: FlatGraph,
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
        plan = _cost_of(_neighbours(links, ids), order, sizes, limit)
    _require_fit(plan, limit)
    _require_fit(Ordering([], math.prod(sizes[v] for v in kept), 0), limit)
    return plan.order


def adjacency(layout: FlatGraph) -> Any:
    """Build a sparse array that links the variables which share a factor."""
    return (layout.incidence.T @ layout.incidence).tocsr()


def banded_orders(links: Any, ids: np.ndarray) -> list[list[int]]:
    """List the declared order and the reverse Cuthill-McKee one, which suit lattices."""
    within = links[ids][:, ids]
    return [ids.tolist(), ids[csgraph.reverse_cuthill_mckee(within, True)].tolist()]


def _best_plan(
    links: Any, ids: np.ndarray, sizes: list[int], kept: set[int], limit: float
) -> Ordering:
    neighbours = _neighbours(links, ids)
    plans = [_cost_of(neighbours, _minimum_fill(neighbours, sizes, kept), sizes, limit)]
    if plans[0].largest + plans[0].stored > _CHEAP or plans[0].bytes > limit:
        for order in banded_orders(links, ids):
            rest = (v for v in order if v not in kept)
            plans.append(_cost_of(_neighbours(links, ids), rest, sizes, limit))
    return min(plans, key=lambda plan: plan.bytes)


def _neighbours(links: Any, ids: np.ndarray) -> Neighbours:
    inside, at, others = set(ids.tolist()), links.indptr, links.indices
    return {v: inside.intersection(others[at[v] : at[v + 1]].tolist()) - {v} for v in ids.tolist()}


def _cost_of(
    neighbours: Neighbours, order: Iterable[int], sizes: list[int], limit: float
) -> Ordering:
    """Count the cells that `order` needs, removing each variable from `neighbours` in place."""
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


def _minimum_fill(neighbours: Neighbours, sizes: list[int], kept: set[int]) -> Iterator[int]:
    """Yield the variable whose elimination adds fewest links. The caller must then remove it."""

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
