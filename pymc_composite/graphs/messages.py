"""Numba kernels that pass messages in log space, over factors of any arity.

Only messages from factors are stored. One from a variable is the total that it has received, less
that factor's own part. Since -inf cannot be taken away again, totals count such terms apart.
"""

from typing import NamedTuple

import numpy as np

from pymc_composite._numerics.jit import compiled
from pymc_composite.graphs.layout import Structure

# Around a cycle of hard constraints a message can fall without end.
_FLOOR = -1e12


class MessageStore(NamedTuple):
    """The messages on every edge, their totals at every state, and room to work."""

    messages: np.ndarray
    finite: np.ndarray
    zeros: np.ndarray
    incoming: np.ndarray  # (position in a factor, state)
    top: np.ndarray
    mass: np.ndarray
    cell: np.ndarray


def empty_store(graph: Structure, unary: np.ndarray) -> MessageStore:
    """Give uniform messages."""
    shape = np.diff(graph.edges_at).max(initial=1), np.diff(graph.states_at).max(initial=1)
    room = np.empty(shape), np.empty(shape), np.empty(shape), np.zeros(shape[0], dtype=np.int64)
    dead = np.isneginf(unary)
    return MessageStore(
        np.zeros(graph.message_at[-1]), np.where(dead, 0, unary), dead.astype(int), *room
    )


@compiled(inline="always")
def _size(graph: Structure, edge: int) -> int:
    return graph.message_at[edge + 1] - graph.message_at[edge]


@compiled(inline="always")
def _deliver(store: MessageStore, state: int, value: float) -> None:
    if value == -np.inf:
        store.zeros[state] += 1
    else:
        store.finite[state] += value


@compiled()
def _read(graph: Structure, store: MessageStore, factor: int) -> int:
    """Fill in what each variable tells `factor`, and give the size of its table."""
    first, cells = graph.edges_at[factor], 1
    for edge in range(first, graph.edges_at[factor + 1]):
        cells *= _size(graph, edge)
        for k in range(_size(graph, edge)):
            state = graph.states_at[graph.variable[edge]] + k
            own = store.messages[graph.message_at[edge] + k]
            dead = own == -np.inf
            rest = store.finite[state] - (0.0 if dead else own)
            store.incoming[edge - first, k] = -np.inf if store.zeros[state] > dead else rest
    return cells


@compiled(inline="always")
def _next_cell(graph: Structure, store: MessageStore, first: int, arity: int) -> None:
    """Count on in row-major order. After the last cell, the count is back at 0."""
    for i in range(arity - 1, -1, -1):
        store.cell[i] += 1
        if store.cell[i] < _size(graph, first + i):
            return
        store.cell[i] = 0


@compiled()
def _compose(
    graph: Structure, tables: np.ndarray, store: MessageStore, factor: int, edge: int, maximum: bool
) -> float:
    """Put the message along `edge` in its row of ``top``, less its highest value, and give that.

    `_read` must have run for this factor.
    """
    first = graph.edges_at[factor]
    arity, to, size, cells = graph.edges_at[factor + 1] - first, edge - first, _size(graph, edge), 1
    for i in range(arity):
        cells *= _size(graph, first + i)
    top, mass = store.top, store.mass
    for k in range(size):
        top[to, k], mass[to, k] = -np.inf, 0.0
    for at in range(graph.table_at[factor], graph.table_at[factor] + cells):
        value, k = tables[at], store.cell[to]
        for i in range(arity):
            if i != to:
                value += store.incoming[i, store.cell[i]]
        if value > top[to, k]:
            mass[to, k] = 1.0 if maximum else 1.0 + mass[to, k] * np.exp(top[to, k] - value)
            top[to, k] = value
        elif value > -np.inf and not maximum:
            mass[to, k] += np.exp(value - top[to, k])
        _next_cell(graph, store, first, arity)
    peak = -np.inf
    for k in range(size):
        top[to, k] += np.log(mass[to, k])
        peak = max(peak, top[to, k])
    for k in range(size if peak > -np.inf else 0):
        top[to, k] -= peak
    return peak


@compiled()
def _send(
    graph: Structure, tables: np.ndarray, store: MessageStore, factor: int, edge: int, maximum: bool
) -> float:
    peak = _compose(graph, tables, store, factor, edge, maximum)
    for k in range(_size(graph, edge)):
        value = store.top[edge - graph.edges_at[factor], k]
        store.messages[graph.message_at[edge] + k] = value
        _deliver(store, graph.states_at[graph.variable[edge]] + k, value)
    return peak


@compiled()
def pass_inward(
    graph: Structure, tables: np.ndarray, store: MessageStore, order: np.ndarray, maximum: bool
) -> float:
    """Send from the leaves of a forest to its roots. Give the log of the scale taken out."""
    scale = 0.0
    for step in range(len(order) - 1, -1, -1):
        factor, parent = order[step, 0], order[step, 1]
        _read(graph, store, factor)
        scale += _send(graph, tables, store, factor, parent, maximum)
    return scale


@compiled()
def pass_outward(
    graph: Structure, tables: np.ndarray, store: MessageStore, order: np.ndarray
) -> None:
    """Send back from the roots to the leaves."""
    for step in range(len(order)):
        factor, parent = order[step, 0], order[step, 1]
        _read(graph, store, factor)
        for edge in range(graph.edges_at[factor], graph.edges_at[factor + 1]):
            if edge != parent:
                _send(graph, tables, store, factor, edge, False)


@compiled()
def add_up(graph: Structure, unary: np.ndarray, store: MessageStore) -> None:
    """Work out the totals afresh."""
    store.finite[:], store.zeros[:] = 0.0, 0
    for state in range(len(unary)):
        _deliver(store, state, unary[state])
    for edge in range(len(graph.variable)):
        for k in range(_size(graph, edge)):
            state = graph.states_at[graph.variable[edge]] + k
            _deliver(store, state, store.messages[graph.message_at[edge] + k])


@compiled()
def sweep(
    graph: Structure,
    tables: np.ndarray,
    unary: np.ndarray,
    store: MessageStore,
    damping: float,
    maximum: bool,
) -> float:
    """Renew every message at once, and give the largest change that was called for, in logs."""
    change = 0.0
    for factor in range(len(graph.table_at)):
        _read(graph, store, factor)
        first = graph.edges_at[factor]
        for edge in range(first, graph.edges_at[factor + 1]):
            _compose(graph, tables, store, factor, edge, maximum)
            for k in range(_size(graph, edge)):
                new, old = store.top[edge - first, k], store.messages[graph.message_at[edge] + k]
                if new == -np.inf:
                    change = max(change, 1.0 if old > new else 0.0)
                else:
                    new = max(new, _FLOOR)
                    change = max(change, abs(new - old) / max(1.0, -new))
                    new += damping * (old - new)
                store.messages[graph.message_at[edge] + k] = new
    add_up(graph, unary, store)
    return change


@compiled()
def factor_log_masses(graph: Structure, tables: np.ndarray, store: MessageStore) -> float:
    """Add up, over the factors, the log of each one's sum under its incoming messages."""
    total = 0.0
    for factor in range(len(graph.table_at)):
        _read(graph, store, factor)
        edge, mass = graph.edges_at[factor], -np.inf
        total += _compose(graph, tables, store, factor, edge, False)
        for k in range(_size(graph, edge)):
            mass = np.logaddexp(mass, store.top[0, k] + store.incoming[0, k])
        total += mass
    return total


@compiled()
def decode(
    graph: Structure, tables: np.ndarray, store: MessageStore, order: np.ndarray, states: np.ndarray
) -> float:
    """Fill in the `states` that are -1, outward, each given those before, so that ties agree.

    Give the sum of the tables there.
    """
    score = 0.0
    for factor in order[:, 0]:
        cells, first = _read(graph, store, factor), graph.edges_at[factor]
        arity, best, best_at = graph.edges_at[factor + 1] - first, -np.inf, -1
        for at in range(cells):
            value = tables[graph.table_at[factor] + at]
            for i in range(arity):
                known, k = states[graph.variable[first + i]], store.cell[i]
                value += store.incoming[i, k] if known < 0 else 0.0 if known == k else -np.inf
            if value > best:
                best, best_at = value, at
            _next_cell(graph, store, first, arity)
        if best_at < 0:
            return -np.inf
        score += tables[graph.table_at[factor] + best_at]
        for edge in range(first + arity - 1, first - 1, -1):
            best_at, states[graph.variable[edge]] = divmod(best_at, _size(graph, edge))
    return score
