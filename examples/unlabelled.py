"""
Learning without labels
=======================

The data alone inform ψ: with no labels, its posterior closes in on the truth.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import pymc_composite as pmc

# The disease raises the first marker by an unknown amount, and the second by half as much.
TRUTH = pd.Series({"effect": 2.5, "noise": 1.0, "prevalence": 0.3})
RESPONSE = np.array([1.0, 0.5])


def simulate(count, rng):
    ill = rng.random((count, 1)) < TRUTH["prevalence"]
    # The markers are strongly correlated, and the model is never told.
    errors = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], count)
    return ill * TRUTH["effect"] * RESPONSE + TRUTH["noise"] * errors


def posterior(markers):
    def clues(ill):
        effect, noise = pm.LogNormal("effect", 0.5, 0.7), pm.LogNormal("noise", 0, 0.7)
        dist = pm.Normal.dist(ill * effect * RESPONSE, noise)
        return pmc.Clue("markers", dist, markers, clue_axis=1)

    with pm.Model():
        share = pm.Beta("prevalence", 2, 2)
        states = {"well": 0.0, "ill": 1.0}
        pmc.SuperCompositeEvidence(
            "state", clues, states, prior=[1 - share, share], per_replicate=True
        )
        idata = pm.sample(500, chains=2, var_names=list(TRUTH.index), random_seed=0)
    draws = idata["posterior"].to_dataset()[list(TRUTH.index)].to_dataframe()
    return draws.agg(["mean", "std"]).unstack()


def main():
    markers = simulate(10_000, np.random.default_rng(0))
    table = pd.DataFrame({n: posterior(markers[:n]) for n in (100, 1000, 10_000)}).T
    print(f"\nPosteriors by the number of unlabelled replicates. The truth is {TRUTH.to_dict()}.")
    print(table.round(3))

    _, axes = plt.subplots(1, 3, figsize=(8, 2.6), layout="constrained")
    for ax, (name, truth) in zip(axes, TRUTH.items(), strict=True):
        ax.errorbar(table.index, table[name, "mean"], 2 * table[name, "std"], fmt="o")
        ax.axhline(truth, color="0.6")
        ax.set(title=f"{name} ± 2 sd", xscale="log", xlabel="replicates")
    return table


if __name__ == "__main__":
    main()
