"""A Poisson panel with firm and year effects and two-way clusters, beside pyfixest's `fepois`.

It needs `pyfixest`. Each fit is the first in a fresh process, and is timed from the table to the
errors, model building included. The times are CPU times, so run it on one thread.
"""

import json
import resource
import statistics
import sys
import time

import numpy as np
import pandas as pd

from tests.benchmarks.timing import in_fresh_process

ROWS, FIRMS, YEARS, ROUNDS = 10**6, 20_000, 20, 3


def panel():
    rng = np.random.default_rng(0)
    firm, year = rng.integers(FIRMS, size=ROWS), rng.integers(YEARS, size=ROWS)
    a, b = rng.normal(0, 1.2, FIRMS), rng.normal(0, 0.3, YEARS)
    x = rng.normal(size=(ROWS, 2)) + np.column_stack([a[firm] / 2, b[year]])
    # Slopes that vary by year and by firm make the scores depend on each other both ways.
    by_year, by_firm = rng.normal(0.3, 0.05, YEARS), rng.normal(-0.2, 0.1, FIRMS)
    slopes = np.column_stack([by_year[year], by_firm[firm]])
    y = rng.poisson(np.exp(a[firm] + b[year] + (x * slopes).sum(axis=1)))
    return pd.DataFrame({"y": y, "x1": x[:, 0], "x2": x[:, 1], "firm": firm, "year": year})


def ours():
    import pymc as pm

    import pymc_composite as pmc

    def fit(table):
        firm, year = table["firm"].to_numpy(), table["year"].to_numpy()
        with pm.Model():
            effects = pm.Flat("a", shape=FIRMS)[firm] + pm.Flat("b", shape=YEARS)[year]
            eta = effects + table[["x1", "x2"]].to_numpy() @ pm.Flat("beta", shape=2)
            pm.Poisson("y", pm.math.exp(eta), observed=table["y"])
            found = pmc.godambe(clusters=pmc.Crossed(firm, year), progressbar=False)
        return found.estimate, found.se

    return fit


def pyfixest():
    import pyfixest as pf

    def fit(table):
        plain = pf.ssc(k_adj=False, G_adj=False)
        found = pf.fepois("y ~ x1 + x2 | firm + year", table, {"CRV1": "firm + year"}, ssc=plain)
        return found.coef(), found.se()

    return fit


def one(name):
    fit, table, start = globals()[name](), panel(), time.process_time()
    estimate, se = fit(table)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([time.process_time() - start, peak, list(estimate), list(se)]))


def main():
    runs = {"ours": [], "pyfixest": []}
    for _ in range(ROUNDS):
        for name, found in runs.items():
            found.append(json.loads(in_fresh_process(__spec__.name, name).splitlines()[-1]))
    seconds = {name: statistics.median(run[0] for run in found) for name, found in runs.items()}
    for name, ((_, peak, estimate, se), *_) in runs.items():
        print(f"{name}: {seconds[name]:.1f} s, {peak:.2f} GB, estimate {estimate}, se {se}")
    print(f"ratio {seconds['ours'] / seconds['pyfixest']:.2f}")


if __name__ == "__main__":
    one(sys.argv[1]) if sys.argv[1:] else main()
