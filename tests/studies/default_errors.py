"""How often `godambe`'s default intervals of 95% hold the truth, and its tests reject it at 5%.

Name the studies to run. `REPEATS` in the environment sets the number of data sets. The model is
compiled once, and each data set then goes through the two functions that `godambe` calls.
"""

import os
import sys
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm

import pymc_composite as pmc
from pymc_composite.calibration.analyse import analyse
from pymc_composite.calibration.dependence import read_dependence
from pymc_composite.calibration.godambe import tabulated
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.units import Units
from tests.studies.scenarios import regression

REPEATS = int(os.environ.get("REPEATS", 1000))


def unequal(count, rng):
    data = regression(count, rng)
    values = data["values"] - data["x"] @ [1, 0.5, 0]
    return data["x"], values, np.ones(len(values)), {"clusters": data["cluster"]}


def weighted(rng):
    """30 clusters of 10, half of them treated, with lognormal weights by cluster and by row."""
    cluster = np.arange(300) // 10
    x = np.column_stack([np.ones(300), cluster % 2, rng.normal(size=300)])
    values = (rng.normal(size=30)[cluster] + rng.normal(size=300)) / 2**0.5
    return (
        x,
        values,
        rng.lognormal(0, 1, 30)[cluster] * rng.lognormal(0, 0.3, 300),
        {"clusters": cluster},
    )


def survey(share, rng):
    """15 strata of 2 PSUs of 20. PSUs hold half the noise, and this `share` of six covariates."""
    psu, shares = np.arange(600) // 20, np.array([0.5, *6 * [share]])
    columns = rng.normal(0, shares**0.5, (30, 7))[psu] + rng.normal(
        0, (1 - shares) ** 0.5, (600, 7)
    )
    weights = 1000 * rng.uniform(0.5, 1.5, 15)[psu // 2] * rng.uniform(0.7, 1.3, 600)
    x = np.column_stack([np.ones(600), columns[:, 1:]])
    return x, columns[:, 0], weights, {"clusters": psu, "strata": psu // 2}


STUDIES = {f"clusters-{n}": partial(unequal, n) for n in (6, 12, 20, 100)} | {
    "weighted": weighted,
    "survey": partial(survey, 0),
    "survey-by-psu": partial(survey, 0.5),
}


def study(simulate, small_sample=None):
    """Every coefficient is 0, and σ is 1."""
    rng, names, rows = np.random.default_rng(1), ("x", "values", "weights"), []
    example = dict(zip(names, simulate(rng), strict=False))
    with pm.Model() as model:
        x, values, weights = (pm.Data(name, example[name]) for name in names)
        dist = pm.Normal.dist(x @ pm.Flat("b", shape=x.eval().shape[1]), pm.HalfFlat("sigma"))
        pmc.CompositePotential("pool", pmc.Clue("y", dist, values), sample_weight=weights)
    likelihood = Likelihood(model, None, None, example)
    for _ in range(REPEATS):
        *data, design = simulate(rng)
        units = Units.of(likelihood, likelihood.data.arguments(dict(zip(names, data, strict=True))))
        dependence = read_dependence(units, small_sample, **design)
        fit = tabulated(analyse(units, dependence, small_sample, searches=REPEATS))
        truth, limits = 1.0 * (fit.estimate.index == "sigma"), fit.interval(0.95)
        covers = (limits["lower"] < truth) & (truth < limits["upper"])
        slopes = dict.fromkeys(fit.estimate.index[1:-1], 0)
        rejects = {"one": fit.test({"b[2]": 0}).p_value < 0.05}
        if fit.df[list(slopes)].min() > len(slopes) - 1:
            rejects["all slopes"] = fit.test(slopes).p_value < 0.05
        rows.append({**covers, **rejects})
    table = pd.DataFrame(rows, dtype=float)
    return (100 * table.mean()).round(1).to_dict() | {"untested": int(table.isna().sum().sum())}


if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        print(name, study(STUDIES[name]), flush=True)
