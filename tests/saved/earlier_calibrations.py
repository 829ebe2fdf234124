"""Calibrated fits whose adjustment today's defaults would not make.

The files in ``calibrated-61b341c`` come from this script, run with that commit's library.
"""

import sys
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_composite as pmc

_RNG = np.random.default_rng(0)
CLUSTER, SITE = np.arange(96) // 8, np.arange(96) % 16
X = _RNG.normal(size=12)[CLUSTER] + _RNG.normal(size=96)
Y = 1 + 0.5 * X + _RNG.normal(0, 0.5, 12)[CLUSTER] + _RNG.normal(size=96)
Y_BY_SITE = Y + _RNG.normal(size=16)[SITE]
WEIGHTS = _RNG.uniform(300, 700, 96)


def regression(x=X, sample_weight=None):
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Flat("a") + pm.Flat("b") * x, pm.HalfNormal("sigma", 10))
        pmc.CompositePotential("pool", pmc.Clue("y", dist, Y), sample_weight=sample_weight)
    return model


def sites(x=X):
    with pm.Model() as model:
        level = pm.Normal("level", pm.Normal("a", 0, 10), pm.HalfNormal("tau", 2), shape=16)
        mean = level[SITE] + pm.Normal("b", 0, 10) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma", 10), observed=Y_BY_SITE)
    return model


# The model, and the options of `calibrate` beside the clusters.
FITS = {
    "plain_sandwich": (regression, {"small_sample": False}),
    "few_clusters": (regression, {}),
    "survey": (lambda: regression(sample_weight=WEIGHTS), {"small_sample": False}),
    "survey_magnitude": (lambda: regression(sample_weight=WEIGHTS), {"method": "magnitude"}),
    "shared_effects": (sites, {}),
}

if __name__ == "__main__":
    for name, (declare, options) in FITS.items():
        model = pmc.calibrate(declare(), clusters=CLUSTER, progressbar=False, **options)
        idata = pm.sample(400, chains=2, cores=1, model=model, random_seed=0, quiet=True)
        for group in [name for name in idata if name.startswith("warmup")]:
            del idata[group]
        idata["sample_stats"] = idata["sample_stats"].to_dataset()[["logp", "energy", "diverging"]]
        idata.to_netcdf(Path(sys.argv[1]) / f"{name}.nc")
        loo = pmc.loo(idata, model=model, pointwise=True, progressbar=False)
        np.savetxt(Path(sys.argv[1]) / f"{name}_loo.txt", [loo.elpd_i, loo.pareto_k], "%.5f")
        pmc.check_calibration(idata, model)["se"].to_csv(Path(sys.argv[1]) / f"{name}_se.csv")
