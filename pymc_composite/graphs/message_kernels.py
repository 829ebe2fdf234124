"""The compiled loops of belief propagation, which `propagation` drives.

The message from factor f to variable i is, with a maximum in place of the sum for max-product,

    m_fi(x_i) = Σ over the other variables of f(x) Π_{j ≠ i} m_jf(x_j).

Only these messages are stored. The message m_jf from a variable is the product of all that j has
received, divided by the one from f. Most kernels work in logs, on factors of any arity. A term of
-inf could not be subtracted again, so each state's total counts such terms apart from the rest.
`pairwise_sweep` works without logs, for the graphs that `LinearSweeps` accepts.
"""

from typing import NamedTuple

import numpy as np

from pymc_composite._numerics.jit import compiled
from pymc_composite.graphs.structure import GraphIndex

# The lowest finite log message. Around a cycle of hard constraints one could fall without end.
_FLOOR = -1e12


class MessageStore(NamedTuple):
    """The messages on every edge, their totals at every state, and some workspace."""

    messages: np.ndarray
    finite: np.ndarray  # for each state, the sum of its finite log terms
    zeros: np.ndarray  # for each state, the number of its terms that are -inf
    incoming: np.ndarray  # messages to one factor, of shape (position in the factor, state)
    top: np.ndarray  # the running maximum of a log-sum-exp, and then the outgoing message
    mass: np.ndarray  # its running sum
    cell: np.ndarray  # the state of each of the factor's variables, at one entry of its table


def empty_store(graph: GraphIndex, unary: np.ndarray) -> MessageStore:
    """Start with uniform messages."""
    shape = np.diff(graph.edges_at).max(initial=1), np.diff(graph.states_at).max(initial=1)
    workspace = (
        np.empty(shape),
        np.empty(shape),
        np.empty(shape),
        np.zeros(shape[0], dtype=np.int64),
    )
    is_zero = np.isneginf(unary)
    return MessageStore(
        np.zeros(graph.message_at[-1]), np.where(is_zero, 0, unary), is_zero.astype(int), *workspace
    )


@compiled(inline="always")
def _size(graph: GraphIndex, edge: int) -> int:
    return graph.message_at[edge + 1] - graph.message_at[edge]


@compiled(inline="always")
def _add_to_total(store: MessageStore, state: int, value: float) -> None:
    if value == -np.inf:
        store.zeros[state] += 1
    else:
        store.finite[state] += value


@compiled()
def _gather_incoming(graph: GraphIndex, store: MessageStore, factor: int) -> int:
    """Put the messages to `factor` in ``incoming``, and return the size of its table."""
    first, cells = graph.edges_at[factor], 1
    for edge in range(first, graph.edges_at[factor + 1]):
        cells *= _size(graph, edge)
        for k in range(_size(graph, edge)):
            state = graph.states_at[graph.variable[edge]] + k
            own = store.messages[graph.message_at[edge] + k]
            is_zero = own == -np.inf
            rest = store.finite[state] - (0.0 if is_zero else own)
            store.incoming[edge - first, k] = -np.inf if store.zeros[state] > is_zero else rest
    return cells


@compiled(inline="always")
def _next_cell(graph: GraphIndex, store: MessageStore, first: int, arity: int) -> None:
    """Advance ``cell`` in row-major order. After the last cell it is back at 0."""
    for i in range(arity - 1, -1, -1):
        store.cell[i] += 1
        if store.cell[i] < _size(graph, first + i):
            return
        store.cell[i] = 0


@compiled()
def _compute_message(
    graph: GraphIndex,
    tables: np.ndarray,
    store: MessageStore,
    factor: int,
    edge: int,
    maximum: bool,
) -> float:
    """Put the message along `edge` in its row of ``top``, less its maximum, which is returned.

    `_gather_incoming` must have run for this factor.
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
    graph: GraphIndex,
    tables: np.ndarray,
    store: MessageStore,
    factor: int,
    edge: int,
    maximum: bool,
) -> float:
    peak = _compute_message(graph, tables, store, factor, edge, maximum)
    for k in range(_size(graph, edge)):
        value = store.top[edge - graph.edges_at[factor], k]
        store.messages[graph.message_at[edge] + k] = value
        _add_to_total(store, graph.states_at[graph.variable[edge]] + k, value)
    return peak


@compiled()
def pass_inward(
    graph: GraphIndex, tables: np.ndarray, store: MessageStore, order: np.ndarray, maximum: bool
) -> float:
    """Send from the leaves of a forest to its roots. Return the sum of the log normalisers."""
    scale = 0.0
    for step in range(len(order) - 1, -1, -1):
        factor, parent = order[step, 0], order[step, 1]
        _gather_incoming(graph, store, factor)
        scale += _send(graph, tables, store, factor, parent, maximum)
    return scale


@compiled()
def pass_outward(
    graph: GraphIndex, tables: np.ndarray, store: MessageStore, order: np.ndarray
) -> None:
    """Send back from the roots to the leaves."""
    for step in range(len(order)):
        factor, parent = order[step, 0], order[step, 1]
        _gather_incoming(graph, store, factor)
        for edge in range(graph.edges_at[factor], graph.edges_at[factor + 1]):
            if edge != parent:
                _send(graph, tables, store, factor, edge, False)


@compiled()
def add_up(graph: GraphIndex, unary: np.ndarray, store: MessageStore) -> None:
    """Recompute each state's total from its unary term and its messages."""
    store.finite[:], store.zeros[:] = 0.0, 0
    for state in range(len(unary)):
        _add_to_total(store, state, unary[state])
    for edge in range(len(graph.variable)):
        for k in range(_size(graph, edge)):
            state = graph.states_at[graph.variable[edge]] + k
            _add_to_total(store, state, store.messages[graph.message_at[edge] + k])


@compiled()
def sweep(
    graph: GraphIndex,
    tables: np.ndarray,
    unary: np.ndarray,
    store: MessageStore,
    damping: float,
    maximum: bool,
) -> float:
    """Update every message, and return the largest change in logs before damping."""
    change = 0.0
    for factor in range(len(graph.table_at)):
        _gather_incoming(graph, store, factor)
        first = graph.edges_at[factor]
        for edge in range(first, graph.edges_at[factor + 1]):
            _compute_message(graph, tables, store, factor, edge, maximum)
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
def factor_log_masses(graph: GraphIndex, tables: np.ndarray, store: MessageStore) -> float:
    """Compute Σ_f log Z_f, where Z_f sums a factor times its incoming messages."""
    total = 0.0
    for factor in range(len(graph.table_at)):
        _gather_incoming(graph, store, factor)
        edge, mass = graph.edges_at[factor], -np.inf
        total += _compute_message(graph, tables, store, factor, edge, False)
        for k in range(_size(graph, edge)):
            mass = np.logaddexp(mass, store.top[0, k] + store.incoming[0, k])
        total += mass
    return total


@compiled()
def decode(
    graph: GraphIndex,
    tables: np.ndarray,
    store: MessageStore,
    order: np.ndarray,
    states: np.ndarray,
) -> float:
    """Fill in the `states` that are -1 after max-product, and return the sum of the tables there.

    Working outward from the roots, each choice is given those before it, so that ties are broken
    consistently.
    """
    score = 0.0
    for factor in order[:, 0]:
        cells, first = _gather_incoming(graph, store, factor), graph.edges_at[factor]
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


@compiled()
def table_extremes(
    graph: GraphIndex, tables: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find each factor's lowest and highest entry, and for every entry the highest in its table."""
    low, high, shift = np.empty(len(graph.table_at)), np.empty(len(graph.table_at)), tables.copy()
    for f, start in enumerate(graph.table_at):
        if f and start == graph.table_at[f - 1]:
            low[f], high[f] = low[f - 1], high[f - 1]
            continue
        a, b, c = graph.message_at[2 * f : 2 * f + 3]
        end = start + (b - a) * (c - b)
        low[f], high[f] = tables[start:end].min(), tables[start:end].max()
        shift[start:end] = high[f]
    shift[shift == -np.inf] = 0.0
    return low, high, shift


@compiled(error_model="numpy", fastmath=True)
def pairwise_sweep(
    graph: GraphIndex,
    tables: np.ndarray,
    messages: np.ndarray,
    old: np.ndarray,
    new: np.ndarray,
    workspace: np.ndarray,
    states: tuple[int, ...],
    damping: float,
    maximum: bool,
) -> float:
    """Update every message of a pairwise graph, and return the largest relative change.

    `old` holds the product at each state. `new` starts as the unary terms, and ends as the next
    product. The length of `states`, unless 0, is the number of states of every variable.
    """
    # Unsigned indices spare Numba its test for negative ones, which would double the time.
    index, change = np.uint64, 0.0
    from_second, outgoing = workspace[0], workspace[1:].ravel()
    for f in range(len(graph.table_at)):
        at, middle = index(graph.message_at[2 * f]), index(graph.message_at[2 * f + 1])
        rows, columns = middle - at, index(graph.message_at[2 * f + 2]) - middle
        if len(states):
            rows = columns = index(len(states))
        first = index(graph.states_at[index(graph.variable[2 * f])])
        second = index(graph.states_at[index(graph.variable[2 * f + 1])])
        for j in range(columns):
            from_second[j], outgoing[rows + j] = old[second + j] / messages[middle + j], 0.0
        for i in range(rows):
            from_first, row = (
                old[first + i] / messages[at + i],
                index(graph.table_at[f]) + i * columns,
            )
            total = 0.0
            for j in range(columns):
                back, forth = tables[row + j] * from_second[j], tables[row + j] * from_first
                total = max(total, back) if maximum else total + back
                there = outgoing[rows + j]
                outgoing[rows + j] = max(there, forth) if maximum else there + forth
            outgoing[i] = total
        for start, size, state in (index(0), rows, first), (rows, columns, second):
            total = 0.0
            for k in range(size):
                total += outgoing[start + k]
            scale = size / total
            for k in range(size):
                fresh, stale = scale * outgoing[start + k], messages[at + start + k]
                if abs(fresh - stale) > change * fresh:
                    change = abs(fresh - stale) / fresh
                messages[at + start + k] = mixed = fresh + damping * (stale - fresh)
                new[state + k] *= mixed
    return change


@compiled()
def log_sums(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Compute the log-sum-exp of each segment of `values`."""
    sums = np.empty(len(starts) - 1)
    for i in range(len(sums)):
        top, mass = values[starts[i] : starts[i + 1]].max(), 0.0
        for k in range(starts[i], starts[i + 1] if top > -np.inf else 0):
            mass += np.exp(values[k] - top)
        sums[i] = top + np.log(mass)
    return sums


@compiled()
def breadth_first(graph: GraphIndex) -> tuple[np.ndarray, np.ndarray]:
    """List the factors breadth first, each with the edge that reaches it, and list the roots."""
    variables, factors = len(graph.states_at) - 1, len(graph.table_at)
    # Each variable's edges, as a linked list.
    head, following = np.full(variables, -1), np.empty_like(graph.variable)
    factor_of = np.empty_like(graph.variable)
    for factor in range(factors - 1, -1, -1):
        for edge in range(graph.edges_at[factor], graph.edges_at[factor + 1]):
            following[edge], factor_of[edge] = head[graph.variable[edge]], factor
            head[graph.variable[edge]] = edge

    order, queue = np.empty((factors, 2), np.int64), np.empty(variables, np.int64)
    is_root, seen, used = (
        np.zeros(variables, np.bool_),
        np.zeros(variables, np.bool_),
        np.zeros(factors, np.bool_),
    )
    done = queued = ordered = 0
    for root in range(variables):
        if not seen[root]:
            is_root[root], seen[root], queue[queued] = True, True, root
            queued += 1
        while done < queued:
            edge = head[queue[done]]
            done += 1
            while edge >= 0:
                factor = factor_of[edge]
                if not used[factor]:
                    used[factor], order[ordered, 0], order[ordered, 1] = True, factor, edge
                    ordered += 1
                    for other in range(graph.edges_at[factor], graph.edges_at[factor + 1]):
                        if not seen[graph.variable[other]]:
                            seen[graph.variable[other]], queue[queued] = True, graph.variable[other]
                            queued += 1
                edge = following[edge]
    return order, np.flatnonzero(is_root)
