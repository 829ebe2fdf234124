"""Belief propagation: sum-product for marginals, and max-product for the most probable state.

On a forest, one pass from the leaves to the roots and one back are exact. On a graph with cycles,
all messages are updated together in damped sweeps until they stop changing. The fixed points are
the stationary points of the Bethe free energy, so marginals and log partition are approximate.
With d_i the number of factors of variable i, that log partition is

    Σ_f log Z_f + Σ_i (1 - d_i) log Z_i,

where Z_f sums a factor times its incoming messages, and Z_i does the same for a variable.
"""

from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np

from pymc_composite._pymc.progress import staged_progress
from pymc_composite.errors import require_count, warn
from pymc_composite.graphs import message_kernels as kernels
from pymc_composite.graphs.result import FlatSolution, require_possible
from pymc_composite.graphs.structure import FlatGraph

# With fewer message entries than this, a run is over before a bar could be read.
_WORTH_A_BAR = 10**6
# Sweeps need no logs if a variable's factors together favour no state by more than this, in logs.
_MAX_LOG_RANGE = 300.0
# Up to this many states, a sweep is compiled for that very number, so that its inner loops are
# unrolled. That nearly halves its time with 4 states.
_FEW_STATES = 8


@dataclass(frozen=True)
class SweepSettings:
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


class LinearSweeps:
    """Loopy sweeps with no logarithms, for pairwise tables whose products cannot underflow.

    They have the same fixed points as the sweeps in logs, and are over ten times as fast. Each
    message is scaled to a mean of 1, and `products` holds their product at each state.
    """

    def __init__(self, layout: FlatGraph, unary: np.ndarray) -> None:
        self.graph = graph = layout.structure
        self.tables = np.exp(layout.tables - kernels.table_extremes(graph, layout.tables)[2])
        top = np.maximum.reduceat(unary, graph.states_at[:-1])
        self.unary = np.exp(unary - np.repeat(top, layout.sizes))
        self.messages, self.products = np.ones(graph.message_at[-1]), self.unary.copy()
        self._spare, self._workspace = np.empty_like(unary), np.empty((4, layout.sizes.max()))
        # Numba knows a tuple's length when it compiles. An empty one means any numbers of states.
        most = int(layout.sizes.max())
        self._states = (0,) * most if most <= _FEW_STATES and layout.sizes.min() == most else ()

    @staticmethod
    def applies(layout: FlatGraph) -> bool:
        """Tell whether every factor is a pair, and no product can leave the range of floats."""
        graph = layout.structure
        if (np.diff(graph.edges_at) != 2).any():
            return False
        low, high, _ = kernels.table_extremes(graph, layout.tables)
        with np.errstate(invalid="ignore"):
            return bool(
                np.bincount(graph.variable, np.repeat(high - low, 2)).max() <= _MAX_LOG_RANGE
            )

    def sweep(self, damping: float, maximum: bool) -> float:
        """Update every message, and return the largest relative change before damping."""
        old, new = self.products, self._spare
        new[:] = self.unary
        self.products, self._spare = new, old
        return kernels.pairwise_sweep(
            self.graph,
            self.tables,
            self.messages,
            old,
            new,
            self._workspace,
            self._states,
            damping,
            maximum,
        )


class Propagation:
    """One run of belief propagation, under one set of evidence."""

    def __init__(self, layout: FlatGraph, observed: np.ndarray) -> None:
        self.layout, self.graph, self.unary = layout, layout.structure, layout.unary(observed)
        self.order, self.roots = kernels.breadth_first(self.graph)
        nodes = len(layout.sizes) + len(self.order)
        self.is_forest = len(self.graph.variable) == nodes - len(self.roots)
        self.store = kernels.empty_store(self.graph, self.unary)
        require_possible(layout.constant + self._log_masses()[0].sum())

    def marginals(self, sweeps: SweepSettings) -> FlatSolution:
        """Run sum-product."""
        graph, tables, store = self.graph, self.layout.tables, self.store
        converged, iterations = True, 0
        if self.is_forest:
            log_partition = kernels.pass_inward(graph, tables, store, self.order, False)
            log_partition += self._log_masses()[0][self.roots].sum()
            require_possible(log_partition)
            kernels.pass_outward(graph, tables, store, self.order)
            masses, totals = self._log_masses()
        else:
            converged, iterations = self._iterate(sweeps, maximum=False)
            masses, totals = self._log_masses()
            of_factors = kernels.factor_log_masses(graph, tables, store)
            require_possible(of_factors + masses.sum())
            degrees = np.bincount(graph.variable, minlength=len(masses))
            log_partition = of_factors + (1 - degrees) @ masses  # the Bethe approximation
        log_marginals = totals - np.repeat(masses, self.layout.sizes)
        log_partition = float(log_partition + self.layout.constant)
        return FlatSolution(log_marginals, log_partition, self.is_forest, converged, iterations)

    def best(self, sweeps: SweepSettings) -> FlatSolution:
        """Run max-product, and read off one joint state."""
        graph, tables, converged, iterations = self.graph, self.layout.tables, True, 0
        if self.is_forest:
            require_possible(kernels.pass_inward(graph, tables, self.store, self.order, True))
        else:
            converged, iterations = self._iterate(sweeps, maximum=True)
        masses, totals = self._log_masses()
        require_possible(masses.sum())
        starts, states = graph.states_at[:-1], np.full(len(masses), -1)
        at_top = np.flatnonzero(
            totals == np.repeat(np.maximum.reduceat(totals, starts), self.layout.sizes)
        )
        states[self.roots] = (at_top[np.searchsorted(at_top, starts)] - starts)[self.roots]
        score = kernels.decode(graph, tables, self.store, self.order, states)
        if score == -np.inf:
            raise ValueError(
                "Loopy max-product ended on no state that the hard zeros allow. There may be none. "
                "Use `loopy=False` if the graph is small enough."
            )
        score += self.unary[starts + states].sum() + self.layout.constant
        return FlatSolution(states, float(score), self.is_forest, converged, iterations)

    def _log_masses(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute log Z_i for each variable, and the unnormalised log belief of each state."""
        totals = np.where(self.store.zeros > 0, -np.inf, self.store.finite)
        return kernels.log_sums(totals, self.graph.states_at), totals

    def _iterate(self, sweeps: SweepSettings, maximum: bool) -> tuple[bool, int]:
        """Sweep until the messages converge. Return whether they did, and the sweeps taken."""
        graph, store = self.graph, self.store
        linear = (
            LinearSweeps(self.layout, self.unary) if LinearSweeps.applies(self.layout) else None
        )
        in_logs = partial(kernels.sweep, graph, self.layout.tables, self.unary, store)
        sweep = in_logs if linear is None else linear.sweep
        with staged_progress(sweeps.progressbar and len(store.messages) > _WORTH_A_BAR) as report:
            for count in range(1, sweeps.max_iterations + 1):
                if (change := sweep(float(sweeps.damping), maximum)) <= sweeps.tolerance:
                    break
                report("Propagating", count / sweeps.max_iterations)
        if linear is not None:
            np.log(linear.messages, out=store.messages)
            kernels.add_up(graph, self.unary, store)
        if not (converged := change <= sweeps.tolerance):
            warn(
                f"Loopy propagation did not converge: after {count} sweeps a message still changed "
                f"by {change:.2g}, above {sweeps.tolerance:g}. Raise `max_iterations` or `damping`."
            )
        return bool(converged), count
