"""A copula of binary answers, beside the multivariate probit with a latent variable for each.

Both have an intercept for each answer and a free correlation matrix. With the argument `covariate`,
each answer also has a slope on a measurement, so that no two people are alike.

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


def answers(has_covariate):
    rng = np.random.default_rng(0)
    x, loadings = rng.normal(size=(PEOPLE, 1)), rng.uniform(0.4, 0.8, ANSWERS)
    noise = loadings * rng.normal(size=(PEOPLE, 1))
    noise += np.sqrt(1 - loadings**2) * rng.normal(size=noise.shape)
    y = np.linspace(-1, 1, ANSWERS) + 0.4 * has_covariate * x + noise > 0
    return x if has_covariate else None, y


def parameters(x):
    b = pm.Normal("b", shape=(1 if x is None else 2, ANSWERS))
    factor = pm.LKJCorr("factor", n=ANSWERS, eta=2)
    corr = factor @ factor.T
    pm.Deterministic("corr", corr[UPPER])
    return b[0] if x is None else b[0] + b[1] * x, factor, corr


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


def main(has_covariate):
    rates, tables = [], []
    for build in copula, latent:
        start, model = cpu_seconds(), build(*answers(has_covariate))
        options = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
        idata = pm.sample(model=model, var_names=["b", "corr"], **options)
        seconds = cpu_seconds() - start
        tables.append(az.summary(idata, var_names=["b", "corr"], round_to="none"))
        rates.append((ess := tables[-1]["ess_bulk"].min()) / seconds)
        print(f"{build.__name__}: {seconds:.0f} s, lowest ESS {ess:.0f}", flush=True)
    ours, theirs = tables
    print(f"ratio {rates[0] / rates[1]:.1f}")
    print(f"means differ by {(abs(ours['mean'] - theirs['mean']) / theirs['sd']).max():.2f} sd")
    print("ratios of sds", (ours["sd"] / theirs["sd"]).quantile([0, 0.5, 1]).round(2).tolist())


if __name__ == "__main__":
    main("covariate" in sys.argv)
