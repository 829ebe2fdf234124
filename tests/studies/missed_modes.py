"""How often an evidence is right if the posterior has two modes, and what one mode costs.

With no arguments it measures the default method. Name others to measure them, as in `bridge smc`.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd

import pymc_composite as pmc
from tests import two_modes

RUNS, ROUNDS = 300, 3


def families(size):
    rng = np.random.default_rng([2, size])
    two = [two_modes.two(size, rng) for _ in range(RUNS)]
    return two, [two_modes.one(size, rng) for _ in range(RUNS // 3)]


def counts(name):
    rows = {}
    for size in 1, 2, 3:
        method = None if name == "default" else name
        two, one = (two_modes.outcomes(family, method) for family in families(size))
        rows[size] = {
            "two: reliable and right": (two.reliable & ~two.wrong).sum(),
            "two: reliable and wrong": (two.reliable & two.wrong).sum(),
            "two: doubted": (~two.reliable).sum(),
            "one: doubted": (~one.reliable).sum(),
            "one: wrong": one.wrong.sum(),
            "one: by SMC": (one.method == "smc").sum(),
        }
    table = pd.DataFrame(rows)
    print(f"\n{name}, by dimension\n{table.assign(all=table.sum(axis=1))}", flush=True)


def cost_with_one_mode():
    """The default beside the bridge alone: the least processor time of interleaved rounds."""
    seconds = np.zeros((3, ROUNDS, 2))
    for i, j, k in np.ndindex(seconds.shape):
        family, began = families(i + 1)[1], time.process_time()
        two_modes.outcomes(family, [None, "bridge"][k])
        seconds[i, j, k] = time.process_time() - began
    default, bridge = seconds.min(axis=1).sum(axis=0)
    print(
        f"\none mode: default {default:.1f} s, bridge {bridge:.1f} s, {default / bridge:.2f} times"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", pmc.CompositeWarning)
    names = sys.argv[1:] or ["default"]
    for name in names:
        counts(name)
    if "default" in names:
        cost_with_one_mode()
