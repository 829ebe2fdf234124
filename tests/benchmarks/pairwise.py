"""`pairwise_normal` beside batched and exact `pm.MvNormal`, and `godambe` beside SpatialExtremes.

The last needs the reference data, and `Rscript` with SpatialExtremes on the PATH.
"""

import resource
import subprocess
import sys

import numpy as np
import pymc as pm
from scipy.spatial.distance import cdist

import pymc_composite as pmc
from tests import reference
from tests.benchmarks.timing import once, side_by_side

REPLICATES = 50

FIT_IN_R = """
z <- as.matrix(read.csv("{}")[, -1]); xy <- as.matrix(read.csv("{}")[, c("x_km", "y_km")])
cat(system.time(SpatialExtremes::fitmaxstab(z, xy, cov.mod = "gauss"))[["elapsed"]])
"""


def gradient(kind, sites, nearest=None):
    rng = np.random.default_rng(0)
    xy, z = rng.uniform(0, sites**0.5, (sites, 2)), rng.normal(size=(REPLICATES, sites))
    pairs = pmc.site_pairs(xy, nearest=nearest)
    with pm.Model() as model:
        mu, sigma, reach = pm.Normal("mu"), pm.LogNormal("sigma"), pm.LogNormal("range")
        corr = pm.math.exp(-np.linalg.norm(np.diff(xy[pairs], axis=1)[:, 0], axis=1) / reach)
        if kind == "ours":
            clue = pmc.pairwise_normal("z", z, mu=mu, sigma=sigma, corr=corr, pairs=pairs)
            pmc.CompositePotential("pool", clue)
        elif kind == "batched":
            cov = sigma**2 * (np.eye(2) + corr[:, None, None] * (1 - np.eye(2)))
            pm.MvNormal("z", mu * np.ones(2), cov, observed=z[:, pairs])
        else:
            cov = sigma**2 * pm.math.exp(-cdist(xy, xy) / reach)
            pm.MvNormal("z", mu * np.ones(sites), cov, observed=z)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    function(point := np.full(3, 0.1))
    return lambda: function(point)


def compare(rival, sites, nearest=None):
    seconds = side_by_side({k: gradient(k, sites, nearest) for k in ("ours", rival)}, rounds=5)
    print(
        f"{sites} sites: {1e3 * seconds['ours']:.3f} ms, {rival} MvNormal "
        f"{1e3 * seconds[rival]:.1f} ms, {seconds[rival] / seconds['ours']:.0f} times",
        flush=True,
    )


def growth(sites):
    seconds = side_by_side({"ours": gradient("ours", int(sites), 10)}, rounds=5)["ours"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{sites} sites, 10 nearest: {1e3 * seconds:.2f} ms, process peak {peak:.2f} GB")


def smith():
    print(once(lambda: pmc.godambe(reference.smith_model(), progressbar=False))[1])


def in_fresh_process(*arguments):
    command = [sys.executable, "-m", __spec__.name, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def speed():
    for sites in 2_000, 5_000, 10_000, 20_000:
        print(in_fresh_process("growth", sites), flush=True)
    compare("batched", 80)
    compare("exact", 2_000, 10)


def against_r():
    in_fresh_process("smith")  # warms Numba's disk cache
    script = FIT_IN_R.format(*map(reference.path, ["swiss_rain_frechet.csv", "swiss_stations.csv"]))
    ours = min(float(in_fresh_process("smith")) for _ in range(3))
    theirs = min(float(subprocess.check_output(["Rscript", "-e", script])) for _ in range(3))
    print(f"Smith model: godambe {ours:.2f} s, fitmaxstab {theirs:.2f} s")


if __name__ == "__main__":
    name, *rest = sys.argv[1:] or ["speed"]
    {f.__name__: f for f in (speed, against_r, growth, smith)}[name](*rest)
