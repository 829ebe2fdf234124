"""How often ±2 reported errors hold the truth, over 100 seeds."""

import sys
import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_composite as pmc
from tests import reference

SEEDS = range(100)
COUNTS = np.array([0, 1, 0])
Z = np.random.default_rng(0).normal(0.2, 1.5, 25)


def skewed(exposure):
    return pmc.Clue("z", pm.Poisson.dist(exposure * pm.Gamma("rate", 0.7, 1, shape=3)), COUNTS)


def bounded(trials):
    return pmc.Clue("z", pm.Binomial.dist(trials, pm.Beta("p", 0.8, 1, shape=3)), COUNTS)


def fifty_dimensional(shift):
    sd = pm.math.sqrt(pm.InverseGamma("variance", 6, 5, shape=25))
    location = pm.Normal("location", shift, sd)
    return pmc.Clue("z", pm.Normal.dist(location, sd), Z)


# The clues, θ under the null and under its rival, and the exact log evidence.
TARGETS = {
    "skewed": (skewed, [1.0, 3.0], lambda t: stats.nbinom.logpmf(COUNTS, 0.7, 1 / (1 + t)).sum()),
    "bounded": (bounded, [4, 12], lambda n: stats.betabinom.logpmf(COUNTS, n, 0.8, 1).sum()),
    "50-dimensional": (
        fifty_dimensional,
        [0.0, 0.5],
        lambda shift: stats.t.logpdf(Z, 12, shift, np.sqrt(2 * 5 / 6)).sum(),
    ),
}


def single(clues, thetas, truth, **options):
    with pm.Model():
        pmc.CompositePotential("pool", clues(thetas[0]))
        result = pmc.log_evidence(**options)
    return result.value - truth(thetas[0]), result.mcse, result.reliable


def ratio(clues, thetas, truth, **options):
    row = pmc.hypothesis_odds(clues, thetas, cores=1, **options).summary().iloc[1]
    return row.log_bayes_factor - truth(thetas[1]) + truth(thetas[0]), row.mcse, row.reliable


def coverage(method):
    rows = {}
    for name, target in TARGETS.items():
        for kind in single, ratio:
            runs = [kind(*target, method=method, random_seed=s, progressbar=False) for s in SEEDS]
            error, mcse, reliable = np.array(runs, dtype=float).T
            rows[name, kind.__name__] = {
                "covered": np.mean(abs(error) < 2 * mcse),
                "RMSE": np.sqrt(np.mean(error**2)),
                "mean mcse": mcse.mean(),
                "reliable": reliable.mean(),
            }
    table = pd.DataFrame(rows).T
    print(f"\n{method}: {table['covered'].mean():.1%} overall\n{table.round(4)}", flush=True)


def radiata():
    truths = reference.answers("evidence")["radiata_pine"]["confirmed"]["log_z"]
    for column, truth in zip(["density", "adjusted_density"], truths, strict=True):
        model, errors = reference.radiata_model(column), []
        for rng in np.random.default_rng(0).spawn(len(SEEDS)):
            draws = reference.radiata_exact_draws(column, 4000, rng)
            idata = az.from_dict({"posterior": {k: v[None] for k, v in draws.items()}})
            result = pmc.log_evidence(model, idata=idata, random_seed=rng, progressbar=False)
            errors.append(result.value - truth)
        print(f"radiata pine, {column}: RMSE {np.sqrt(np.mean(np.square(errors))):.5f}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pmc.CompositeWarning)
    for name in sys.argv[1:] or ["bridge", "importance", "smc", "radiata"]:
        try:
            radiata() if name == "radiata" else coverage(name)
        except pytest.skip.Exception as reason:
            print(f"{name} skipped: {reason}")
