"""Odds for many patients of pbc in one call, and the clinic's held-out log loss.

Run as ``python -m tests.benchmarks.cases [odds] [clinic]``.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pymc_composite as pmc
from tests.benchmarks.timing import once

CLINIC = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "clinic.py"))
LABS, SIGNS, OUTCOMES, PATIENTS = (CLINIC[k] for k in ("LABS", "SIGNS", "OUTCOMES", "patients"))
KNOWN = PATIENTS.sample(200, random_state=0)
CLASSES = CLINIC["outcome"][KNOWN.index].map(OUTCOMES).to_numpy()


def seen(columns):
    values = KNOWN[columns].to_numpy()
    rows, at = np.nonzero(np.isfinite(values))
    return (CLASSES[rows], at), values[rows, at]


(LAB_AT, LAB_VALUES), (SIGN_AT, SIGN_VALUES) = seen(LABS), seen(SIGNS)


def clues(j, patient):
    mean = pm.Normal("mean", 0, 0.5, shape=(3, len(LABS)))
    scale = pm.LogNormal("scale", -0.3, 0.25, shape=(3, len(LABS)))
    rate = pm.Beta("rate", 1, 2, shape=(3, len(SIGNS)))
    pm.Normal("known_labs", mean[LAB_AT], scale[LAB_AT], observed=LAB_VALUES)
    pm.Bernoulli("known_signs", rate[SIGN_AT], observed=SIGN_VALUES)
    return [
        pmc.Clue("labs", pm.Normal.dist(mean[j], scale[j]), patient[LABS], clue_axis=0),
        pmc.Clue("signs", pm.Bernoulli.dist(rate[j]), patient[SIGNS], clue_axis=0),
    ]


def odds():
    new, rows = PATIENTS.drop(KNOWN.index), {}
    for count in 2, 1, 1, 200, 2000:  # the first two fill the disk's cache
        cases = new.sample(count, replace=count > len(new), random_state=0, ignore_index=True)
        pmc.clear_caches()
        found, seconds = once(
            lambda cases=cases: pmc.hypothesis_odds(
                clues, OUTCOMES, cases=cases, cores=1, random_seed=0, progressbar=False
            )
        )
        rows[count] = {"seconds": seconds, "largest mcse": found.mcse.max().item()}
        print(count, rows[count], found.summary()["method"].value_counts().to_dict(), flush=True)
    table = pd.DataFrame(rows).T.drop(2)
    print(table.assign(ratio=table["seconds"] / table.loc[1, "seconds"]).round(3))


def clinic():
    losses = [CLINIC["train_and_test"](seed)[-1] for seed in range(10)]
    table = pd.DataFrame(losses, columns=["clinic", "classifier"])
    print(table.eval("difference = clinic - classifier").agg(["mean", "sem"]).round(3))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["odds", "clinic"]:
        {"odds": odds, "clinic": clinic}[name]()
