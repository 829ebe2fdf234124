"""Elimination beside pgmpy and pyAgrum, and propagation beside plain NumPy, after a first call."""

import warnings

import numpy as np
import pyagrum
from pgmpy.inference import VariableElimination
from pgmpy.readwrite import BIFReader

import pymc_composite as pmc
from tests import reference
from tests.benchmarks.timing import once, side_by_side

STATES, SWEEPS = 4, 50
POTTS = 0.5 * np.eye(STATES)


def show(title, seconds):
    first = next(iter(seconds.values()))
    cells = (f"{name} {1e3 * s:.3g} ms ({s / first:.2g}×)" for name, s in seconds.items())
    print(f"{title}: {', '.join(cells)}", flush=True)


def alarm():
    file, graph = str(reference.path("alarm.bif")), reference.network("alarm")
    evidence = reference.answers("networks")["alarm"]["cases"][1]["evidence"]
    rest = [name for name in graph.variables if name not in evidence]
    pgmpy, network = VariableElimination(BIFReader(file).get_model()), pyagrum.loadBN(file)

    def ours():
        marginals = graph.eliminate(evidence).marginals
        return [marginals[name] for name in rest]

    def by_pgmpy():
        return [pgmpy.query([name], evidence, show_progress=False) for name in rest]

    def by_pyagrum():
        engine = pyagrum.LazyPropagation(network)
        engine.setEvidence(evidence)
        engine.makeInference()
        return [engine.posterior(name) for name in rest]

    show("alarm", side_by_side({"ours": ours, "pgmpy": by_pgmpy, "pyAgrum": by_pyagrum}, 5))


def grid_by_us(field):
    graph = pmc.FactorGraph()
    x = graph.add_variables("x", field.shape[:2], STATES)
    graph.add_factors(x, field)
    graph.add_factors([x[:-1], x[1:]], POTTS)
    graph.add_factors([x[:, :-1], x[:, 1:]], POTTS)
    result = graph.propagate(tolerance=0, max_iterations=SWEEPS, progressbar=False)
    return result.marginals["x"]


def grid_by_numpy(field):
    """Messages in logs, with a matrix product for the sum over states."""
    whole, early, late = slice(None), slice(None, -1), slice(1, None)
    moves = [((early,), (late,)), ((late,), (early,))]
    moves += [((whole, *source), (whole, *target)) for source, target in moves]
    incoming, table = np.zeros((4, *field.shape)), np.exp(POTTS)
    for _ in range(SWEEPS):
        total, old = field + incoming.sum(axis=0), incoming.copy()
        for k, (source, target) in enumerate(moves):
            cavity = total[source] - old[k ^ 1][source]
            message = np.exp(cavity - cavity.max(axis=-1, keepdims=True)) @ table
            message = np.log(message / message.sum(axis=-1, keepdims=True))
            incoming[k][target] = (message + old[k][target]) / 2
    belief = np.exp(field + incoming.sum(axis=0))
    return belief / belief.sum(axis=-1, keepdims=True)


def grids():
    field = np.random.default_rng(0).normal(size=(1024, 1024, STATES))
    small = field[:256, :256].copy()
    print(
        f"largest difference from NumPy: {abs(grid_by_us(small) - grid_by_numpy(small)).max():.1g}"
    )
    runs = {"ours": lambda: grid_by_us(small), "NumPy": lambda: grid_by_numpy(small)}
    show("256 × 256", side_by_side(runs, 3))
    for side in 256, 512, 1024:
        seconds = once(lambda side=side: grid_by_us(field[:side, :side]))[1]
        print(f"{side} × {side}: {seconds:.2f} s, {1e6 * seconds / side**2:.1f} µs per site")


def chain(length):
    graph = pmc.FactorGraph()
    x = graph.add_variables("x", length, STATES)
    graph.add_factors(x, np.random.default_rng(0).normal(size=(length, STATES)))
    graph.add_factors([x[:-1], x[1:]], POTTS)
    return graph.propagate().marginals["x"]


if __name__ == "__main__":
    # The sweeps are cut short on purpose.
    warnings.filterwarnings("ignore", "Loopy propagation did not converge", pmc.CompositeWarning)
    grids()
    chain(10)
    print(f"a chain of a million: {once(lambda: chain(10**6))[1]:.2f} s")
    alarm()
