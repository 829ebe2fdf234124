"""
A field from pairs of sites
===========================

A Gaussian field from pairs of neighbouring sites, with intervals that cover.
"""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy.spatial.distance import cdist

import pymc_composite as pmc

TRUTH = pd.Series({"mean": 10.0, "sd": 2.0, "range": 15.0})

# Forty years at 300 stations, with one reading in twenty lost.
rng = np.random.default_rng(0)
stations = rng.uniform(0, 100, (300, 2))
covariance = TRUTH["sd"] ** 2 * np.exp(-cdist(stations, stations) / TRUTH["range"])
readings = rng.multivariate_normal(np.full(300, TRUTH["mean"]), covariance, 40, method="cholesky")
readings[rng.random(readings.shape) < 0.05] = np.nan

pairs = pmc.site_pairs(stations, nearest=8)
distance = np.linalg.norm(stations[pairs[:, 0]] - stations[pairs[:, 1]], axis=1)


def main():
    with pm.Model() as model:
        mean, sd = pm.Normal("mean", 10, 10), pm.HalfNormal("sd", 5)
        corr = pm.math.exp(-distance / pm.LogNormal("range", np.log(20), 1))
        clue = pmc.pairwise_normal("readings", readings, mu=mean, sigma=sd, corr=corr, pairs=pairs)
        pmc.CompositePotential("pool", clue, weights=1, normalize=False)

    calibrated = pmc.calibrate(model)  # years are the independent replicates
    fits, tables = {}, {}
    for label, each in {"weights 1": model, "calibrated": calibrated}.items():
        fits[label] = pm.sample(model=each, chains=2, random_seed=0)
        tables[label] = az.summary(fits[label], round_to=3)[["mean", "sd"]].assign(truth=TRUTH)
    print(f"\n{len(pairs)} pairs\n{calibrated.godambe}\n\n{pd.concat(tables)}")
    pmc.plot_calibration(fits, godambe=calibrated.godambe)
    return tables


if __name__ == "__main__":
    main()
