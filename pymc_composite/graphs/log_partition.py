"""The log partition function as a differentiable PyTensor expression of the tables.

This is the transfer-matrix method, which on a chain is the forward algorithm. One table is carried
across the graph. Step t multiplies in the factors of the next variable, and sums over its states k:

    new[c] = log Σ_k exp(old[sources[t, k, c]] + Σ values[entries[:, t, k, c]]).

The index arrays are worked out beforehand, so the whole is one loop, and the time to compile it
does not grow with the graph. The log partition is the first cell after the last step. Its
derivative in a table entry is the probability of the states that select that entry, and one
backward pass finds all of those.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad, disconnected_type
from pytensor.graph.basic import Variable
from scipy.sparse import csgraph

from pymc_composite._numerics.jit import vectorised
from pymc_composite._pymc.kernel_op import KernelOp, is_connected
from pymc_composite.graphs.elimination import adjacency, banded_orders
from pymc_composite.graphs.structure import FlatGraph

# Stands for log 0, at which gradients would be NaN.
_LOG_ZERO = -1e30

# The variable that is summed out, the factors that enter, and the variables of the new table.
type Step = tuple[int, list[int], list[int]]


def symbolic_log_partition(
    layout: FlatGraph, observed: np.ndarray, order: Sequence[int] | None, limit: float
) -> pt.TensorVariable:
    """Build the log of the sum over all joint states that agree with `observed`."""
    given = [pt.as_tensor(factors.tables).astype("float64") for factors in layout.given]
    tables = pt.maximum(pt.concatenate([pt.zeros(0), *given]), _LOG_ZERO)
    unary = pt.as_tensor(np.maximum(layout.exclusions(observed), _LOG_ZERO))
    unary = unary[layout.unary_to].inc(tables[layout.unary_from])
    values = pt.concatenate([[0.0, _LOG_ZERO], unary, tables])
    indices = _indices(layout, _narrowest(layout, order, limit))
    total = ForwardBackward()(values, *indices)[0][0] + tables[layout.constant_from].sum()
    return pt.switch(total < _LOG_ZERO / 10, -np.inf, total)


def _narrowest(layout: FlatGraph, order: Sequence[int] | None, limit: float) -> list[Step]:
    """Choose the order whose index arrays take least memory, unless the user gave one."""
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


def _steps(layout: FlatGraph, order: list[int]) -> Iterator[Step]:
    by_variable = layout.incidence.tocsc()
    used: set[int] = set()
    carried: set[int] = set()
    for v in order:
        own = by_variable.indices[by_variable.indptr[v] : by_variable.indptr[v + 1]].tolist()
        factors = [f for f in own if f not in used]
        used.update(factors)
        carried = carried.union(*(layout.scopes[f] for f in factors)) - {v}
        yield v, factors, sorted(carried)


def _indices(layout: FlatGraph, steps: list[Step]) -> tuple[np.ndarray, np.ndarray]:
    """Build `sources`, of shape (step, state, cell), and `entries`, with a first axis of layers.

    Layer 0 is the unary term, and each further layer is one factor. Entries 0 and 1 of `values`
    are log 1 and log 0, which pad the steps that have fewer factors or states than the largest.
    """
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
        entries[0, t] = 1  # padded states have probability 0
        entries[0][here] = 2 + states_at[v] + state[v]
        for layer, f in enumerate(factors, 1):
            start = 2 + states_at[-1] + layout.structure.table_at[f]
            entries[layer][here] = start + cell(layout.scopes[f])
        before = after
    return sources, entries


@vectorised
def _forward_backward(
    values: np.ndarray, sources: np.ndarray, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    layers, steps, states, cells = entries.shape
    shares = np.empty((steps, cells, states))  # of each term in its sum
    old, new = np.zeros(cells), np.zeros(cells)
    for t in range(steps):
        for c in range(cells):
            top, total = -np.inf, 0.0
            for k in range(states):
                term = old[sources[t, k, c]]
                for layer in range(layers):
                    term += values[entries[layer, t, k, c]]
                shares[t, c, k], top = term, max(top, term)
            for k in range(states):
                shares[t, c, k] = np.exp(shares[t, c, k] - top)
                total += shares[t, c, k]
            for k in range(states):
                shares[t, c, k] /= total
            new[c] = top + np.log(total)
        old, new = new, old
    log_partition, gradient = np.full(1, old[0]), np.zeros(len(values))

    # The backward pass: `later` holds the probability of each cell after step t.
    later, earlier = np.zeros(cells), np.zeros(cells)
    later[0] = 1.0
    for t in range(steps - 1, -1, -1):
        for c in range(cells):
            for k in range(states):
                probability = later[c] * shares[t, c, k]
                earlier[sources[t, k, c]] += probability
                for layer in range(layers):
                    gradient[entries[layer, t, k, c]] += probability
            later[c] = 0.0
        later, earlier = earlier, later
    return log_partition, gradient


class ForwardBackward(KernelOp):
    """The log partition, as a vector of one, and its gradient in the `values`."""

    kernel = _forward_backward

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shapes of the log partition and of its gradient."""
        return [(1,), inputs[0]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Compute both by a scan, for JAX and for second derivatives."""
        values, sources, entries = inputs

        def step(source: Any, local: Any, carried: Any) -> Any:
            terms = carried[source] + local
            top = disconnected_grad(terms.max(axis=0))
            return top + pt.log(pt.exp(terms - top).sum(axis=0))

        sequences = [sources, values[entries].sum(axis=0)]
        start = pt.zeros(sources.type.shape[-1])
        carried = pytensor.scan(step, sequences, [start], return_updates=False)
        return [carried[-1, :1], pt.grad(carried[-1, 0], values)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Reuse the gradient from the backward pass, unless it is itself being differentiated."""
        if is_connected(cotangents[1]):
            return super().pullback(inputs, outputs, cotangents)
        return [cotangents[0][0] * outputs[1], disconnected_type(), disconnected_type()]
