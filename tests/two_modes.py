"""Posteriors with one or two normal modes under a standard normal prior. Each has evidence 1."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import pymc_composite as pmc


def two(size, rng):
    """Modes 2 to 20% as wide as the prior and within 2.5 sds, the smaller with 5 to 50%."""
    share = rng.uniform(0.05, 0.5)
    widths = np.exp(rng.uniform(np.log(0.02), np.log(0.2), (2, 1)))
    return rng.uniform(-2.5, 2.5, (2, size)), widths, np.array([share, 1 - share])


def one(size, rng):
    centres, widths, shares = two(size, rng)
    return centres[[0, 0]], widths[[0, 0]], shares


def clue(modes):
    centres, widths, shares = modes
    x = pm.Normal("x", shape=centres.shape[1])
    parts = pm.logp(pm.Normal.dist(centres, widths), x).sum(axis=1) + np.log(shares)
    return pmc.Clue.from_logp("z", pt.logsumexp(parts) - pm.logp(pm.Normal.dist(), x).sum())


def outcomes(family, method):
    """Weigh each posterior against a null that has no parameter, and evidence 1."""

    def clues(i):
        return pmc.Clue.from_logp("z", 0.0) if i < 0 else clue(family[i])

    odds = pmc.hypothesis_odds(
        clues, range(-1, len(family)), method=method, cores=1, random_seed=0, progressbar=False
    )
    table = odds.summary().iloc[1:]
    wrong = ~(table["log_bayes_factor"].abs() <= 5 * table["mcse"] + 1e-9)
    return pd.DataFrame({"reliable": table["reliable"], "wrong": wrong, "method": table["method"]})
