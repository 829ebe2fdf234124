"""How often 95% intervals hold the truth with random effects, few clusters or kinks.

Name the studies to run. `REPEATS` in the environment sets the number of data sets.
"""

import os
import sys
import warnings
from functools import partial

import numpy as np
from scipy import stats
from scipy.special import logit

import pymc_composite as pmc
from tests.studies import scenarios as s

REPEATS = int(os.environ.get("REPEATS", 300))


def binary(rate):
    truth = {"intercept": logit(rate), "treatment": 0, "effect": None, "tau": 0.6}
    return s.logistic(rate), partial(s.sites_model, binary=True), truth, 1


def quantile(q):
    truth = {"b": [1 + stats.norm.ppf(q), 0.5, 0]}
    return s.regression, partial(s.regression_model, quantile=q), truth, 50


# The data, the model, the truth and the size.
STUDIES = {
    "sites": (
        s.sites,
        s.sites_model,
        {"treatment": 0.5, "effect": None, "tau": 0.3, "sigma": 1},
        1,
    ),
    "spline": (s.spline, s.spline_model, {"treatment": 0.5, "curve": None, "steps": None}, 1),
    "own": (s.own, s.own_model, {"slope": 1, "treatment": 0.5, "effect": None}, 1),
    "logistic": binary(0.5),
    "rare": binary(0.12),
    "few-10": (s.regression, s.regression_model, {"b": [1, 0.5, 0], "sigma": 1}, 10),
    "few-15": (s.regression, s.regression_model, {"b": [1, 0.5, 0], "sigma": 1}, 15),
    "median": quantile(0.5),
    "quartile": quantile(0.75),
}


def coverage(name):
    simulate, declare, truth, size = STUDIES[name]
    example = simulate(size, np.random.default_rng(0))
    model = declare(example)
    wanted = {*truth, "cluster", *(variable.name for variable in model.data_vars)}
    table = pmc.simulation_study(
        lambda n, rng: {k: v for k, v in simulate(n, rng).items() if k in wanted},
        truth,
        model,
        sizes=size,
        estimators=["posterior", "curvature"],
        clusters="cluster",
        repeats=REPEATS,
        ci_prob=0.95,
        draws=300,
        random_seed=1,
        progressbar=False,
    ).reset_index()
    table["quantity"] = table["parameter"].str.replace(r"(?<!^b)\[.*", "", regex=True)
    groups = table.groupby(["quantity", "estimator"], sort=False)
    print(
        name,
        groups[["coverage", "bias", "width", "failed"]].mean().unstack().round(3).to_string(),
        flush=True,
    )


def size_of_tests():
    for count, correction in (10, "CR2"), (100, "CR2"), (100, False):
        rng, rejected = np.random.default_rng(1), []
        for _ in range(2 * REPEATS):
            data = s.regression(count, rng)
            options = {
                "clusters": data["cluster"],
                "small_sample": correction,
                "progressbar": False,
            }
            fit = pmc.godambe(s.regression_model(data), **options)
            tests = [
                fit.test({"b[2]": 0}),
                fit.test({"b[1]": 0.5, "b[2]": 0}),
                fit.test({"b[2]": 0}, "wald"),
            ]
            rejected.append([test.p_value < 0.05 for test in tests])
        print(
            f"{count} clusters, {correction}: one, two, Wald",
            np.mean(rejected, axis=0).round(3),
            flush=True,
        )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "J rests on", pmc.CompositeWarning)
    for name in sys.argv[1:] or [*STUDIES, "tests"]:
        size_of_tests() if name == "tests" else coverage(name)
