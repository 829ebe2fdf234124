"""`CompositePotential` beside a hand-vectorised `pm.Potential`, and how it scales.

With the argument `loop`, clues written one by one beside the same clues along a `clue_axis`.
"""

import statistics
import sys
import time
import tracemalloc

import numpy as np
import pymc as pm
import pytensor

import pymc_composite as pmc
from tests.benchmarks.timing import once, side_by_side


def gradient(replicates, clues, kind="composite"):
    """Build and compile a model, and return a call of its log density and gradient."""
    rng = np.random.default_rng(0)
    z, weights = rng.normal(size=(replicates, clues)), rng.dirichlet(np.ones(clues))
    if kind == "10% missing":
        z[rng.random(z.shape) < 0.1] = np.nan
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Normal("mu", shape=clues), pm.HalfNormal("sigma", shape=clues))
        if kind == "by hand":
            pm.Potential("pool", (weights * pm.logp(dist, z)).sum())
        else:
            weights = pm.Data("w", weights) if kind == "pm.Data weights" else weights
            pmc.CompositePotential("pool", pmc.Clue("z", dist, z, clue_axis=1), weights)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    point = rng.normal(0, 0.1, 2 * clues)
    function(point)
    return lambda: function(point)


def build_and_sample(clues, as_loop):
    """Processor seconds from the empty model to the draws."""
    rng = np.random.default_rng(0)
    z, weights = rng.normal(size=(50, clues)), rng.dirichlet(np.ones(clues))
    start = time.process_time()
    with pm.Model():
        mu, sigma = pm.Normal("mu", shape=clues), pm.HalfNormal("sigma")
        if as_loop:
            pool = [pmc.Clue(f"z{i}", pm.Normal.dist(mu[i], sigma), z[:, i]) for i in range(clues)]
        else:
            pool = pmc.Clue("z", pm.Normal.dist(mu, sigma), z, clue_axis=1)
        pmc.CompositePotential("pool", pool, weights)
        pm.sample(chains=4, cores=1, random_seed=0, quiet=True)
    return time.process_time() - start


def loop(clues=300, rounds=3):
    print(f"Building {clues} clues of 50 replicates, and drawing 4 chains of 1,000")
    # The first round loads the libraries and fills the disk cache.
    seconds = [[build_and_sample(clues, x) for x in (False, True)] for _ in range(1 + rounds)]
    vectorised, looped = map(statistics.median, zip(*seconds[1:], strict=True))
    print(f"  first round: vectorised {seconds[0][0]:.1f} s, loop {seconds[0][1]:.1f} s")
    print(
        f"  median: vectorised {vectorised:.1f} s, loop {looped:.1f} s, {looped / vectorised:.2f}x"
    )


def peak_memory(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    print("Gradient at 1,000 replicates x 100 clues")
    kinds = ["by hand", "composite", "pm.Data weights", "10% missing"]
    calls = {kind: gradient(1000, 100, kind) for kind in kinds}
    np.testing.assert_allclose(calls["composite"]()[1], calls["by hand"]()[1])
    seconds = side_by_side(calls)
    for kind, taken in seconds.items():
        print(f"  {kind:16} {taken * 1e6:7.0f} us  {taken / seconds['by hand']:.2f}x")

    if sys.argv[1:] == ["gradient"]:
        return

    print("Building and compiling at 50 replicates, without the disk cache")
    with pytensor.config.change_flags(numba__cache=False):
        gradient(50, 7)
        for clues in (10, 100, 1000, 10_000):
            print(f"  {clues:6} clues {once(lambda n=clues: gradient(50, n))[1]:6.2f} s")

    print("Ten times the replicates, at 100 clues")
    sizes = (1000, 10_000, 100_000)
    seconds = side_by_side({n: gradient(n, 100) for n in sizes}, rounds=5)
    for n in sizes:
        memory = peak_memory(lambda n=n: gradient(n, 100))
        print(
            f"  {n:7} replicates {seconds[n] * 1e3:7.2f} ms, peak {memory / 1e6:6.1f} MB to build"
        )


if __name__ == "__main__":
    loop() if sys.argv[1:] == ["loop"] else main()
