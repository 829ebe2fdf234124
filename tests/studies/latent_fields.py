"""Simulation-based calibration of `vecchia_latent`, and the coverage of its field.

Each data set is drawn from the prior with the exact Gaussian process, in NumPy. If the posterior is
right, the rank of each true value among its draws is uniform (Talts and others 2018).

    python -m tests.studies.latent_fields poisson 100
"""

import sys

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats
from scipy.spatial.distance import cdist

import pymc_composite as pmc

SEEN, HIDDEN = 100, 50
FAMILIES = {
    "poisson": (lambda f: stats.poisson(np.exp(f)), lambda f: pm.Poisson.dist(pm.math.exp(f))),
    "binary": (lambda f: stats.bernoulli(special.expit(f)), lambda f: pm.Bernoulli.dist(logit_p=f)),
}


def one_data_set(family, seed):
    """Return the true values' ranks, as shares, and what else is counted."""
    rng, (law, dist) = np.random.default_rng(seed), FAMILIES[family]
    truth = {"mu": rng.normal(0.5, 1), "sd": rng.lognormal(0, 0.4), "ls": rng.lognormal(-1.7, 0.4)}
    xy = rng.uniform(size=(SEEN + HIDDEN, 2))
    lags = np.sqrt(3) * cdist(xy, xy) / truth["ls"]
    root = np.linalg.cholesky((1 + lags) * np.exp(-lags))
    f = truth["mu"] + truth["sd"] * root @ rng.normal(size=len(xy))
    y = law(f[:SEEN]).rvs(random_state=rng)

    with pm.Model():
        cov = pm.LogNormal("sd", 0, 0.4) ** 2 * pm.gp.cov.Matern32(2, pm.LogNormal("ls", -1.7, 0.4))
        field = {"locations": xy[:SEEN], "mu": pm.Normal("mu", 0.5, 1), "cov": cov}
        pmc.CompositePotential("pool", pmc.vecchia_latent("y", y, dist=dist, **field))
        # PyMC's own NUTS on the C backend, which compiles soonest for new data.
        options = {"nuts_sampler": "pymc", "backend": "c", "quiet": True}
        idata = pm.sample(200, tune=200, chains=1, random_seed=seed, **options)
        new = pmc.krige(idata, xy[SEEN:], random_seed=seed, progressbar=False).to_numpy()[0]
    posterior = idata["posterior"].isel(chain=0)
    draws = np.hstack([posterior["y_field"].to_numpy(), new])

    def features(x):
        return {
            "one fitted site": x[..., 0],
            "one new site": x[..., -1],
            "the highest value": x.max(axis=-1),
            "log-likelihood": law(x[..., :SEEN]).logpmf(y).sum(axis=-1),
        }

    found, truth = (
        {k: posterior[k].to_numpy() for k in truth} | features(draws),
        truth | features(f),
    )
    ranks = {k: ((x < truth[k]).sum() + rng.uniform()) / (len(x) + 1) for k, x in found.items()}
    low, high = np.quantile(draws, [0.025, 0.975], axis=0, method="weibull")
    inside = (low < f) & (f < high)
    divergences = idata["sample_stats"]["diverging"].sum().item()
    counts = {"fitted": inside[:SEEN].mean(), "new": inside[SEEN:].mean(), "diverged": divergences}
    return ranks, counts


def main(family, count):
    results = [one_data_set(family, seed) for seed in range(int(count))]
    ranks, counts = (pd.DataFrame(rows) for rows in zip(*results, strict=True))
    for name, column in ranks.items():
        fifths = np.histogram(column, 5, (0, 1))[0]
        print(f"{name}: by fifths {fifths}, p = {stats.kstest(column, 'uniform').pvalue:.3f}")
    for sites in "fitted", "new":
        mean, error = counts[sites].mean(), counts[sites].sem()
        print(f"95% intervals at {sites} sites cover {mean:.1%} ± {error:.1%}")
    print(f"{counts['diverged'].sum()} divergences, in {(counts['diverged'] > 0).sum()} fits")


if __name__ == "__main__":
    main(*sys.argv[1:])
