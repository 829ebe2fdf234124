"""How often an evidence is both reliable and wrong, if the posterior has two modes."""

import sys
import warnings

import numpy as np
import pandas as pd

import pymc_composite as pmc
from tests import two_modes

RUNS = 300

if __name__ == "__main__":
    warnings.simplefilter("ignore", pmc.CompositeWarning)
    rows = {}
    for method in sys.argv[1:] or ["bridge", "importance", "smc"]:
        for size in 1, 2, 3:
            rng = np.random.default_rng([2, size])
            two = two_modes.outcomes([two_modes.two(size, rng) for _ in range(RUNS)], method)
            one = two_modes.outcomes([two_modes.one(size, rng) for _ in range(RUNS // 3)], method)
            rows[method, size] = {
                "two: reliable and wrong": (two.reliable & two.wrong).sum(),
                "two: reliable and right": (two.reliable & ~two.wrong).sum(),
                "two: doubted": (~two.reliable).sum(),
                "one: doubted": (~one.reliable).sum(),
                "one: wrong": one.wrong.sum(),
            }
            print(method, size, {key: int(n) for key, n in rows[method, size].items()}, flush=True)
    print(pd.DataFrame(rows).T)
