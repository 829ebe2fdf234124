"""A copula of binary answers, beside the multivariate probit with a latent variable for each.

Both have a probit regression for each answer, with one covariate, and a free correlation matrix.
The figure is the lowest bulk effective sample size, over the coefficients and the correlations, per
second of processor time. That includes building, compiling and, for the copula, calibrating.
"""

import sys

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_composite as pmc
from tests.benchmarks.timing import cpu_seconds

PEOPLE, ANSWERS = 5000, 8
UPPER = np.triu_indices(ANSWERS, 1)


def answers():
    rng = np.random.default_rng(0)
    x, loadings = rng.normal(size=(PEOPLE, 1)), rng.uniform(0.4, 0.8, ANSWERS)
    noise = loadings * rng.normal(size=(PEOPLE, 1))
    noise += np.sqrt(1 - loadings**2) * rng.normal(size=noise.shape)
    return x, np.linspace(-1, 1, ANSWERS) + 0.4 * x + noise > 0


def parameters(x):
    b = pm.Normal("b", shape=(2, ANSWERS))
    factor = pm.LKJCorr("factor", n=ANSWERS, eta=2)
    corr = factor @ factor.T
    pm.Deterministic("corr", corr[UPPER])
    return b[0] + b[1] * x, factor, corr


def copula(x, y):
    with pm.Model():
        eta, _, corr = parameters(x)
        margins = pm.Bernoulli.dist(pm.math.invprobit(eta))
        pmc.CompositePotential("pool", pmc.pairwise_copula("y", y, margins=margins, corr=corr))
        return pmc.calibrate(progressbar=False)


def latent(x, y):
    """Each latent normal is a positive size, with the sign of its answer."""
    with pm.Model() as model:
        eta, factor, _ = parameters(x)
        z = (2 * y - 1) * pm.HalfFlat("size", shape=y.shape)
        white = (z - eta) @ pt.linalg.inv(factor).T
        pm.Potential("normal", -(white**2).sum() / 2 - PEOPLE * pt.log(factor.diagonal()).sum())
    return model


def main(*names):
    rates, means = {}, {}
    for name in names or ("copula", "latent"):
        start, model = cpu_seconds(), globals()[name](*answers())
        options = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
        idata = pm.sample(model=model, var_names=["b", "corr"], **options)
        seconds = cpu_seconds() - start
        table = az.summary(idata, var_names=["b", "corr"], round_to="none")
        rates[name], means[name] = table["ess_bulk"].min() / seconds, table[["mean", "sd"]]
        print(f"{name}: {seconds:.0f} s, lowest ESS {table['ess_bulk'].min():.0f}", flush=True)
    if len(rates) == 2:
        ours, theirs = means.values()
        print(f"ratio {rates['copula'] / rates['latent']:.1f}")
        print(f"means differ by {(abs(ours['mean'] - theirs['mean']) / theirs['sd']).max():.2f} sd")
        print("ratios of sds", (ours["sd"] / theirs["sd"]).quantile([0, 0.5, 1]).round(2).tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
