"""Loopy sweeps with no logarithms, for pairwise tables that are too mild to underflow.

They are several times quicker, and have the same fixed points.
"""

import numpy as np

from pymc_composite._numerics.jit import compiled
from pymc_composite.graphs.layout import Layout, Structure

# The most by which all of a variable's factors together may favour one state, in logs.
_MILD = 300.0
# Up to this many states, loops cost more than their arithmetic unless they are unrolled.
_FEW_STATES = 8


class MildPairs:
    """Messages of mean 1, and their products at each state."""

    def __init__(self, layout: Layout, unary: np.ndarray) -> None:
        self.graph = graph = layout.structure
        self.tables = np.exp(layout.tables - _extremes(graph, layout.tables)[2])
        top = np.maximum.reduceat(unary, graph.states_at[:-1])
        self.unary = np.exp(unary - np.repeat(top, layout.sizes))
        self.messages, self.products = np.ones(graph.message_at[-1]), self.unary.copy()
        self._spare, self._room = np.empty_like(unary), np.empty((4, layout.sizes.max()))
        # Numba knows a tuple's length when it compiles. An empty one means any numbers of states.
        most = int(layout.sizes.max())
        self._states = (0,) * most if most <= _FEW_STATES and layout.sizes.min() == most else ()

    @staticmethod
    def applies(layout: Layout) -> bool:
        """Tell whether every factor is a pair, and no product can leave the range of floats."""
        graph = layout.structure
        if (np.diff(graph.edges_at) != 2).any():
            return False
        low, high, _ = _extremes(graph, layout.tables)
        with np.errstate(invalid="ignore"):
            return bool(np.bincount(graph.variable, np.repeat(high - low, 2)).max() <= _MILD)

    def sweep(self, damping: float, maximum: bool) -> float:
        """Renew every message at once, and give the largest relative change that was called for."""
        old, new = self.products, self._spare
        new[:] = self.unary
        self.products, self._spare = new, old
        return _sweep(
            self.graph,
            self.tables,
            self.messages,
            old,
            new,
            self._room,
            self._states,
            damping,
            maximum,
        )


@compiled()
def _extremes(graph: Structure, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each factor's lowest and highest entry, and for every entry the highest in its table."""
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
def _sweep(
    graph: Structure,
    tables: np.ndarray,
    messages: np.ndarray,
    old: np.ndarray,
    new: np.ndarray,
    room: np.ndarray,
    states: tuple[int, ...],
    damping: float,
    maximum: bool,
) -> float:
    # Unsigned indices spare Numba its test for negative ones, which would double the time.
    index, change = np.uint64, 0.0
    from_second, outgoing = room[0], room[1:].ravel()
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
