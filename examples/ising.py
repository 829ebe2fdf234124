"""
An Ising model
==============

An Ising model's coupling, from its exact likelihood and from its pseudo-likelihood.
"""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy import ndimage
from scipy.special import expit

import pymc_composite as pmc

COUPLING, SIDE, LATTICES = 0.35, 6, 60


def simulate(rng):
    """Run Gibbs sampling on a checkerboard, for far longer than such small lattices need."""
    spins = rng.choice([-1.0, 1.0], (LATTICES, SIDE, SIDE))
    colour, cross = np.indices((SIDE, SIDE)).sum(axis=0) % 2, [[[0, 1, 0], [1, 0, 1], [0, 1, 0]]]
    for step in range(2000):
        around = ndimage.convolve(spins, cross, mode="constant")
        flips = np.where(rng.random(spins.shape) < expit(2 * COUPLING * around), 1, -1)
        spins = np.where(colour == step % 2, flips, spins)
    return spins


def exact(spins):
    agreement = (spins[:, 1:] * spins[:, :-1]).sum() + (spins[..., 1:] * spins[..., :-1]).sum()
    with pm.Model() as model:
        coupling, graph = pm.Normal("coupling"), pmc.FactorGraph()
        x = graph.add_variables("spin", (SIDE, SIDE), [-1, 1])
        for ends in (x[:-1], x[1:]), (x[:, :-1], x[:, 1:]):
            graph.add_factors(ends, coupling * np.outer([-1, 1], [-1, 1]))
        pm.Potential("lattices", coupling * agreement - LATTICES * graph.log_partition())
    return model


def pseudo(spins):
    with pm.Model() as model:
        coupling = pm.Normal("coupling")

        def given(around):
            # The clue observes 0 and 1, and a spin is twice that less 1.
            total = 2 * sum(around.sums) - sum(around.sums_of(1))
            return pm.Bernoulli.dist(logit_p=2 * coupling * total)

        clue = pmc.lattice_clue("up", given, spins > 0, offsets=[(1, 0), (0, 1)], border="free")
        pmc.CompositePotential("pool", clue, weights=1, normalize=False)
    return model


def main():
    spins = simulate(np.random.default_rng(0))
    models = {"exact": exact(spins), "pseudo-likelihood": pseudo(spins)}
    models["the same, calibrated"] = pmc.calibrate(models["pseudo-likelihood"])
    fits = {name: pm.sample(model=model, chains=2, random_seed=0) for name, model in models.items()}
    rows = {name: az.summary(fit, round_to=4).loc["coupling"] for name, fit in fits.items()}
    table = pd.DataFrame(rows).T[["mean", "sd", "r_hat"]]
    print(f"\n{LATTICES} lattices with a true coupling of {COUPLING}\n{table}")
    pmc.plot_calibration(fits)
    return table


if __name__ == "__main__":
    main()
