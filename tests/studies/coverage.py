"""How often 95% intervals hold the truth, for 60 replicates of 10 correlated normal clues."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm

import pymc_composite as pmc

CLUES, REPLICATES, DATA_SETS = 10, 60, 400
TRUTH = {"mu": 1.0, "sigma": 2.0}
FITS = {1.0: ["posterior", "magnitude", "curvature"], 1 / CLUES: ["posterior"]}


def simulate(correlation, weight, size, rng):
    shared, own = rng.normal(size=(size, 1)), rng.normal(size=(size, CLUES))
    noise = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own
    return {"data": TRUTH["mu"] + TRUTH["sigma"] * noise, "weight": weight}


def main():
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Normal("mu", 0, 10), pm.HalfNormal("sigma", 10))
        data = pm.Data("data", np.zeros((REPLICATES, CLUES)))
        clue = pmc.Clue("z", dist, data, clue_axis=1)
        pmc.CompositePotential("pool", clue, weights=pm.Data("weight", 1.0), normalize=False)
    tables = {
        (correlation, weight): pmc.simulation_study(
            partial(simulate, correlation, weight),
            TRUTH,
            model,
            sizes=REPLICATES,
            estimators=estimators,
            repeats=DATA_SETS,
            ci_prob=0.95,
            random_seed=seed,
        )
        for seed, correlation in enumerate([0.0, 0.5, 0.9])
        for weight, estimators in FITS.items()
    }
    table = pd.concat(tables, names=["correlation", "weight"]).droplevel("size")
    coverage = table["coverage"].unstack(["parameter", "correlation"]).sort_index(axis=1)
    coverage["overall", ""] = coverage.mean(axis=1)
    print(coverage.round(3).to_string())
    print(f"{table['failed'].sum() // len(TRUTH)} fits failed")


if __name__ == "__main__":
    main()
