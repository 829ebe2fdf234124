"""Elimination on PyTensor tables, as one loop, so that compile time does not grow with the graph.

One table is carried across the graph. Each step multiplies in the factors of the next variable,
and sums that variable out. Which cell feeds which is worked out beforehand, as arrays of indices.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy.sparse import csgraph

from pymc_composite.graphs.forward_backward import ForwardBackward
from pymc_composite.graphs.layout import Layout
from pymc_composite.graphs.ordering import adjacency, banded_orders

# Stands for log 0, at which gradients would be NaN.
_NOTHING = -1e30

# The variable that goes, the factors that come in, and the variables of the table afterwards.
type Step = tuple[int, list[int], list[int]]


def symbolic_log_partition(
    layout: Layout, observed: np.ndarray, order: Sequence[int] | None, limit: float
) -> pt.TensorVariable:
    """Give the log of the sum over all states, as a graph of the tables."""
    given = [pt.as_tensor(factors.tables).astype("float64") for factors in layout.given]
    tables = pt.maximum(pt.concatenate([pt.zeros(0), *given]), _NOTHING)
    unary = pt.as_tensor(np.maximum(layout.exclusions(observed), _NOTHING))
    unary = unary[layout.unary_to].inc(tables[layout.unary_from])
    values = pt.concatenate([[0.0, _NOTHING], unary, tables])
    indices = _indices(layout, _narrowest(layout, order, limit))
    total = ForwardBackward()(values, *indices)[0][0] + tables[layout.constant_from].sum()
    return pt.switch(total < _NOTHING / 10, -np.inf, total)


def _narrowest(layout: Layout, order: Sequence[int] | None, limit: float) -> list[Step]:
    sizes, ids = layout.sizes.tolist(), np.arange(len(layout.sizes))
    if order is None:
        links = adjacency(layout)
        deep = csgraph.depth_first_order(links, 0, return_predecessors=False)[::-1]  # for trees
        orders = [*banded_orders(links, ids), np.r_[deep, np.setdiff1d(ids, deep)].tolist()]
    else:
        orders = [np.r_[np.setdiff1d(ids, order), order].astype(int).tolist()]
    plans, per_cell = [], 16 * len(sizes) * max(sizes)
    for candidate in orders:
        steps, widest, deepest = [], 1, 1
        for step in _steps(layout, candidate):
            steps.append(step)
            widest = max(widest, math.prod(sizes[v] for v in step[2]))
            deepest = max(deepest, len(step[1]) + 1)
            if (needed := per_cell * widest * (deepest + 2)) > limit:
                break
        plans.append((needed, steps))
    needed, steps = min(plans, key=lambda plan: plan[0])
    if needed > limit:
        raise ValueError(
            f"The exact log partition would need at least {needed:.3g} bytes, above "
            f"`max_memory={limit:.3g}`. Use a pseudo-likelihood instead: see `pmc.lattice_clue`."
        )
    return steps


def _steps(layout: Layout, order: list[int]) -> Iterator[Step]:
    by_variable = layout.incidence.tocsc()
    used: set[int] = set()
    carried: set[int] = set()
    for v in order:
        own = by_variable.indices[by_variable.indptr[v] : by_variable.indptr[v + 1]].tolist()
        factors = [f for f in own if f not in used]
        used.update(factors)
        carried = carried.union(*(layout.scopes[f] for f in factors)) - {v}
        yield v, factors, sorted(carried)


def _indices(layout: Layout, steps: list[Step]) -> tuple[np.ndarray, np.ndarray]:
    """Give, by (step, state, cell), the old cell to read, and by layer the `values` to add."""
    sizes, states_at = layout.sizes.tolist(), layout.structure.states_at
    shape = len(steps), max(sizes), max(math.prod(sizes[v] for v in step[2]) for step in steps)
    sources = np.zeros(shape, dtype=np.int32)
    entries = np.zeros((1 + max(len(step[1]) for step in steps), *shape), dtype=np.int32)
    before: list[int] = []
    for t, (v, factors, after) in enumerate(steps):
        grid = np.indices([sizes[u] for u in (v, *after)]).reshape(1 + len(after), sizes[v], -1)
        state = dict(zip((v, *after), grid, strict=True))

        def cell(scope: list[int], state: dict = state) -> Any:
            return np.ravel_multi_index([state[u] for u in scope], [sizes[u] for u in scope])

        here = np.s_[t, : grid.shape[1], : grid.shape[2]]
        sources[here] = cell(before) if before else 0
        entries[0, t] = 1  # padding counts for nothing
        entries[0][here] = 2 + states_at[v] + state[v]
        for layer, f in enumerate(factors, 1):
            start = 2 + states_at[-1] + layout.structure.table_at[f]
            entries[layer][here] = start + cell(layout.scopes[f])
        before = after
    return sources, entries
