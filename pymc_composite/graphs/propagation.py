"""Belief propagation: two passes on a forest, and sweeps until it settles on any other graph."""

from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np

from pymc_composite._numerics.jit import compiled
from pymc_composite._pymc.progress import staged_progress
from pymc_composite.errors import require_count, warn
from pymc_composite.graphs import messages
from pymc_composite.graphs.layout import Layout, Structure
from pymc_composite.graphs.mild_pairs import MildPairs
from pymc_composite.graphs.result import Solution, require_possible

# With fewer message entries than this, a run is over before a bar could be read.
_WORTH_A_BAR = 10**6


@dataclass(frozen=True)
class Sweeps:
    """How to run on a graph with cycles."""

    damping: float
    tolerance: float
    max_iterations: int
    progressbar: bool

    def __post_init__(self) -> None:
        if not (isinstance(self.damping, Real) and 0 <= self.damping < 1):
            raise ValueError(f"`damping` is {self.damping!r}. Give 0 or more, and below 1.")
        if not (isinstance(self.tolerance, Real) and self.tolerance >= 0):
            raise ValueError(f"`tolerance` is {self.tolerance!r}. Give 0 or more.")
        require_count(self.max_iterations, "max_iterations", 1)


class Propagation:
    """One run, under one set of evidence."""

    def __init__(self, layout: Layout, observed: np.ndarray) -> None:
        self.layout, self.graph, self.unary = layout, layout.structure, layout.unary(observed)
        self.order, self.roots = _breadth_first(self.graph)
        nodes = len(layout.sizes) + len(self.order)
        self.is_forest = len(self.graph.variable) == nodes - len(self.roots)
        self.store = messages.empty_store(self.graph, self.unary)
        require_possible(layout.constant + self._log_masses()[0].sum())

    def marginals(self, sweeps: Sweeps) -> Solution:
        """Run sum-product."""
        graph, tables, store = self.graph, self.layout.tables, self.store
        converged, iterations = True, 0
        if self.is_forest:
            log_partition = messages.pass_inward(graph, tables, store, self.order, False)
            log_partition += self._log_masses()[0][self.roots].sum()
            require_possible(log_partition)
            messages.pass_outward(graph, tables, store, self.order)
            masses, totals = self._log_masses()
        else:
            converged, iterations = self._settle(sweeps, maximum=False)
            masses, totals = self._log_masses()
            of_factors = messages.factor_log_masses(graph, tables, store)
            require_possible(of_factors + masses.sum())
            degrees = np.bincount(graph.variable, minlength=len(masses))
            log_partition = of_factors + (1 - degrees) @ masses  # Bethe's
        log_marginals = totals - np.repeat(masses, self.layout.sizes)
        log_partition = float(log_partition + self.layout.constant)
        return Solution(log_marginals, log_partition, self.is_forest, converged, iterations)

    def best(self, sweeps: Sweeps) -> Solution:
        """Run max-product, and read off one joint state."""
        graph, tables, converged, iterations = self.graph, self.layout.tables, True, 0
        if self.is_forest:
            require_possible(messages.pass_inward(graph, tables, self.store, self.order, True))
        else:
            converged, iterations = self._settle(sweeps, maximum=True)
        masses, totals = self._log_masses()
        require_possible(masses.sum())
        starts, states = graph.states_at[:-1], np.full(len(masses), -1)
        at_top = np.flatnonzero(
            totals == np.repeat(np.maximum.reduceat(totals, starts), self.layout.sizes)
        )
        states[self.roots] = (at_top[np.searchsorted(at_top, starts)] - starts)[self.roots]
        score = messages.decode(graph, tables, self.store, self.order, states)
        if score == -np.inf:
            raise ValueError(
                "Loopy max-product ended on no state that the hard zeros allow. There may be none. "
                "Use `loopy=False` if the graph is small enough."
            )
        score += self.unary[starts + states].sum() + self.layout.constant
        return Solution(states, float(score), self.is_forest, converged, iterations)

    def _log_masses(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the log of each variable's summed totals, and the totals."""
        totals = np.where(self.store.zeros > 0, -np.inf, self.store.finite)
        return _log_sums(totals, self.graph.states_at), totals

    def _settle(self, sweeps: Sweeps, maximum: bool) -> tuple[bool, int]:
        graph, store = self.graph, self.store
        mild = MildPairs(self.layout, self.unary) if MildPairs.applies(self.layout) else None
        in_logs = partial(messages.sweep, graph, self.layout.tables, self.unary, store)
        sweep = in_logs if mild is None else mild.sweep
        with staged_progress(sweeps.progressbar and len(store.messages) > _WORTH_A_BAR) as report:
            for count in range(1, sweeps.max_iterations + 1):
                if (change := sweep(float(sweeps.damping), maximum)) <= sweeps.tolerance:
                    break
                report("Propagating", count / sweeps.max_iterations)
        if mild is not None:
            np.log(mild.messages, out=store.messages)
            messages.add_up(graph, self.unary, store)
        if not (converged := change <= sweeps.tolerance):
            warn(
                f"Loopy propagation did not converge: after {count} sweeps a message still changed "
                f"by {change:.2g}, above {sweeps.tolerance:g}. Raise `max_iterations` or `damping`."
            )
        return bool(converged), count


@compiled()
def _log_sums(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    sums = np.empty(len(starts) - 1)
    for i in range(len(sums)):
        top, mass = values[starts[i] : starts[i + 1]].max(), 0.0
        for k in range(starts[i], starts[i + 1] if top > -np.inf else 0):
            mass += np.exp(values[k] - top)
        sums[i] = top + np.log(mass)
    return sums


@compiled()
def _breadth_first(graph: Structure) -> tuple[np.ndarray, np.ndarray]:
    """Give each factor with the edge by which it is reached, in order, and the roots."""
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
