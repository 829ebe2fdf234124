"""What the library's own NumPy backend, and its C callback for nutpie, save over the public means.

The model is a sub-model of `tests.benchmarks.odds`. Each CPU time is the median of rounds.
"""

import time
from statistics import median

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
from nutpie.compiled_pyfunc import from_pyfunc
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph

import pymc_composite as pmc
from pymc_composite._density import (
    Kernel,
    ModelParts,
    Objective,
    Sampling,
    find_mode,
    flatten,
    program_of,
    sample,
)
from tests.benchmarks.odds import THETA, clues

ROUNDS = 3


def seconds(work, calls=1, rounds=ROUNDS):
    times = []
    for _ in range(rounds):
        start = time.process_time()
        for _ in range(calls):
            work()
        times.append((time.process_time() - start) / calls)
    return median(times)


def compare_backends(name, variable, outputs, value, calls):
    kernel = Kernel([variable], outputs)
    python = Mode(linker="py", optimizer="fast_run").excluding("fusion", "cxx_only", "BlasOpt")
    makers = {
        "PyTensor's Python": lambda: pytensor.function([variable], outputs, mode=python),
        "NumPy": lambda: kernel.function(compiled=False),
        "Numba": lambda: kernel.function(compiled=True),
    }
    for backend, make in makers.items():
        start = time.process_time()
        function = make()
        function(value)
        wait = time.process_time() - start
        each = seconds(lambda function=function: function(value), calls)
        print(f"{name:12}{backend:20}{wait:8.2f} s at first {1e3 * each:10.3f} ms a call")


def sample_python_function(density, mode):
    function = density.gradient.function(compiled=True)

    def log_density(z):
        value, gradient = function(mode.position + mode.factor.dot(z))
        return float(value), gradient.dot(mode.factor)

    model = from_pyfunc(
        density.size,
        lambda: log_density,
        lambda *seeds: lambda z: {"z": z},
        [np.dtype("float64")],
        [(density.size,)],
        ["z"],
    )
    options = {"cores": 1, "progress_bar": False, "return_raw_trace": True}
    nutpie.sample(model, draws=1000, tune=300, chains=4, seed=0, target_accept=0.65, **options)


def main():
    with pm.Model() as model:
        pmc.CompositePotential("pool", clues(THETA[1]))
    flat = flatten(ModelParts.of(model).frozen())
    program, start = program_of(Objective.of(flat)), flat.start(())
    position, target = program.position, program.outputs[0]
    compare_backends("gradient", position, [target, pt.grad(target, position)], start, 500)
    rows = pt.matrix(shape=(None, start.size))
    points = np.random.default_rng(0).normal(size=(1000, start.size))
    compare_backends("1000 points", rows, [vectorize_graph(target, {position: rows})], points, 10)

    density = program.density(start, sampled=True)
    mode = find_mode(density, np.random.default_rng(0))
    sampling = Sampling(draws=1000, tune=300, chains=4, seed=0)
    samplers = {
        "C callback": lambda: sample(density, sampling, mode),
        "from_pyfunc": lambda: sample_python_function(density, mode),
    }
    for name, run in samplers.items():
        print(f"{'NUTS':12}{name:20}{seconds(run, rounds=1):8.2f} s at first", end=" ")
        print(f"{1e3 * seconds(run):10.3f} ms a call")


if __name__ == "__main__":
    main()
