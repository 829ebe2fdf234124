"""`pairwise_normal` beside batched and exact `pm.MvNormal`, and `godambe` beside R.

The last needs the reference data, and `Rscript` with SpatialExtremes and lavaan on the PATH.
"""

import resource
import subprocess
import sys
import tempfile

import numpy as np
import pymc as pm
from scipy.spatial.distance import cdist

import pymc_composite as pmc
from tests import reference
from tests.benchmarks.timing import in_fresh_process, once, side_by_side

REPLICATES = 50

STATIONS = """xy <- as.matrix(read.csv("{stations}")[, c("x_km", "y_km")])
colnames(xy) <- c("lon", "lat"); library(SpatialExtremes)"""
# For each reference model: what R reads, and then what it is timed on.
IN_R = {
    "smith": (
        STATIONS + '; z <- as.matrix(read.csv("{frechet}")[, -1])',
        'fitmaxstab(z, xy, cov.mod = "gauss")',
    ),
    "brown_resnick": (
        STATIONS + '; z <- as.matrix(read.csv("{rain}"))',
        'fitmaxstab(z, xy, "brown", y ~ lon + lat, y ~ 1, y ~ 1)',
    ),
    "personality": (
        """z <- read.csv("{answers}"); k <- c("A", "C", "E", "N", "O"); library(lavaan)
        model <- sapply(k, function(f) paste0("f", f, " =~ ", paste0(f, 1:5, collapse = "+")))""",
        'cfa(model, z, ordered = TRUE, estimator = "PML", std.lv = TRUE, test = "none")',
    ),
}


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


def fit(name):
    print(
        once(
            lambda: pmc.godambe(
                getattr(reference, f"{name}_model")(), small_sample=False, progressbar=False
            )
        )[1]
    )


def speed():
    for sites in 2_000, 5_000, 10_000, 20_000:
        print(in_fresh_process(__spec__.name, "growth", sites), flush=True)
    compare("batched", 80)
    compare("exact", 2_000, 10)


def against_r(*names):
    files = {"stations": "swiss_stations", "frechet": "swiss_rain_frechet", "rain": "swiss_rain"}
    paths = {key: reference.path(f"{name}.csv") for key, name in files.items()}
    with tempfile.NamedTemporaryFile(suffix=".csv") as answers:
        reference.personality_answers().to_csv(answers.name, index=False)
        for name in names or IN_R:
            reading, fitting = IN_R[name]
            script = reading.format(answers=answers.name, **paths)
            script += f'; cat(system.time({fitting})[["elapsed"]])'
            # The first warms Numba's disk cache.
            ours = min(float(in_fresh_process(__spec__.name, "fit", name)) for _ in range(2))
            theirs = float(subprocess.check_output(["Rscript", "-e", script]).split()[-1])
            print(
                f"{name}: {ours:.1f} s, in R {theirs:.1f} s, {theirs / ours:.1f} times", flush=True
            )


if __name__ == "__main__":
    name, *rest = sys.argv[1:] or ["speed"]
    {f.__name__: f for f in (speed, against_r, growth, fit)}[name](*rest)
