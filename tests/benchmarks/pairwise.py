"""`pairwise_normal` beside hand-written pairs and the exact `pm.MvNormal`, and `godambe` beside R.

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


def mean_pair_logp(squares, products, sigma, corr):
    """The bivariate normal log density, from x² + y² and xy in standard units, over the pairs."""
    gap = 1 - corr**2
    level = -pm.math.log(2 * np.pi * sigma**2) - pm.math.log(gap) / 2
    return (level - (squares - 2 * corr * products) / (2 * gap)).mean(axis=-1)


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
        elif kind == "closed form":
            x, y = ((z[:, end] - mu) / sigma for end in pairs.T)
            pm.Potential("z", mean_pair_logp(x**2 + y**2, x * y, sigma, corr).sum())
        elif kind == "sufficient statistics":
            x, y = (z[:, end] for end in pairs.T)
            total, squares, products = (v.mean(axis=0) for v in (x + y, x**2 + y**2, x * y))
            squares = (squares - 2 * mu * total + 2 * mu**2) / sigma**2
            products = (products - mu * total + mu**2) / sigma**2
            pm.Potential("z", REPLICATES * mean_pair_logp(squares, products, sigma, corr))
        else:
            cov = sigma**2 * pm.math.exp(-cdist(xy, xy) / reach)
            pm.MvNormal("z", mu * np.ones(sites), cov, observed=z)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    function(point := np.full(3, 0.1))
    return lambda: function(point)


def compare(rivals, sites, nearest=None):
    calls = {kind: gradient(kind, sites, nearest) for kind in ("ours", *rivals)}
    for kind in set(rivals) - {"exact MvNormal"}:
        for theirs, ours in zip(calls[kind](), calls["ours"](), strict=True):
            np.testing.assert_allclose(theirs, ours, rtol=1e-6)
    seconds = side_by_side(calls, rounds=5)
    for kind, time in seconds.items():
        print(
            f"{sites} sites, {kind}: {1e3 * time:.3f} ms, {time / seconds['ours']:.2f} times ours"
        )


def by_hand():
    compare(["closed form", "sufficient statistics"], 80)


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
    by_hand()
    compare(["closed form", "sufficient statistics", "exact MvNormal"], 2_000, 10)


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
            times = [float(in_fresh_process(__spec__.name, "fit", name)) for _ in range(4)]
            outputs = [subprocess.check_output(["Rscript", "-e", script]) for _ in range(3)]
            ours, theirs = np.median(times[1:]), np.median([float(x.split()[-1]) for x in outputs])
            print(
                f"{name}: {ours:.1f} s, in R {theirs:.1f} s, {theirs / ours:.1f} times", flush=True
            )


if __name__ == "__main__":
    name, *rest = sys.argv[1:] or ["speed"]
    {f.__name__: f for f in (speed, by_hand, against_r, growth, fit)}[name](*rest)
