"""How often 95% intervals hold the truth with random effects, few clusters, kinks or copulas.

Name the studies to run. `REPEATS` in the environment sets the number of data sets, and
`ESTIMATORS` picks "posterior" or "curvature" alone.
"""

import os
import sys
from functools import partial

import numpy as np
from scipy import stats
from scipy.special import logit

import pymc_composite as pmc
from tests.studies import dependent_outcomes as d
from tests.studies import scenarios as s

REPEATS = int(os.environ.get("REPEATS", 300))
ESTIMATORS = os.environ.get("ESTIMATORS", "posterior curvature").split()


def binary(rate):
    truth = {"intercept": logit(rate), "treatment": 0, "effect": None, "tau": 0.6}
    return s.logistic(rate), partial(s.sites_model, binary=True), truth, 1


def quantile(q):
    truth = {"b": [1 + stats.norm.ppf(q), 0.5, 0]}
    return s.regression, partial(s.regression_model, quantile=q), truth, 50


def trial(count, binary):
    truth = {"b": [-0.3, 0.5, 0.4]}
    # The patients' intercepts take up the clinics' effects, and σ takes up their trends.
    between, within = (0, 0) if binary else (0.16 * 20 / 27 / 4, 0.16 * 20 / 27)
    truth |= {"tau": (1 - between) ** 0.5} | ({} if binary else {"sigma": (0.49 + within) ** 0.5})
    return s.trial(binary), partial(s.intercepts_model, binary=binary), truth, count


def copula(dependence, binary):
    truth = {"b": d.COEFFICIENTS} | ({"rho": 0.6} if dependence is d.gaussian else {})
    return (
        d.outcomes(dependence, binary),
        partial(d.copula_model, binary=binary),
        truth,
        100 if binary else 60,
    )


# What τ and σ estimate when the patients' slopes are left out: those have a variance of 1, and
# the times one of 24 / 49 about each patient's mean.
OWN = {"tau": (0.64 - 3 / 49) ** 0.5, "sigma": (0.57 + 24 / 49) ** 0.5}
# What depends on what, where that is not said by clusters alone.
DESIGNS = {"series": {"window": 29}, "survey": {"clusters": "cluster", "strata": "stratum"}}
DESIGNS |= {
    name: {} for name in ("copula-binary", "copula-counts", "clayton-binary", "clayton-counts")
}
# The data, the model, the truth and the size.
STUDIES = {
    "sites": (
        s.sites,
        s.sites_model,
        {"treatment": 0.5, "effect": None, "tau": 0.3, "sigma": 1},
        1,
    ),
    "spline": (s.spline, s.spline_model, {"treatment": 0.5, "curve": None, "steps": None}, 1),
    "own": (s.own, s.own_model, {"slope": 1, "treatment": 0.5, "effect": None, **OWN}, 1),
    "trial-12": trial(12, binary=False),
    "trial-40": trial(40, binary=False),
    "binary-trial-12": trial(12, binary=True),
    "binary-trial-40": trial(40, binary=True),
    "meta": (s.meta, s.meta_model, {"b": [0.4, 0.1, 0], "tau": 0.5}, 25),
    "panel": (s.panel, s.intercepts_model, {"b": [1, 0.5, 0.3], "tau": 1, "sigma": 1}, 1),
    "series": (s.series, s.series_model, {"slope": 0.5, "curve": None, "tau": 0.7, "sigma": 1}, 1),
    "survey": (s.survey, s.intercepts_model, {"b": [1, 0.5, 0], "tau": 0.7, "sigma": 1.09**0.5}, 1),
    "logistic": binary(0.5),
    "rare": binary(0.12),
    "few-10": (s.regression, s.regression_model, {"b": [1, 0.5, 0], "sigma": 1}, 10),
    "few-15": (s.regression, s.regression_model, {"b": [1, 0.5, 0], "sigma": 1}, 15),
    "median": quantile(0.5),
    "quartile": quantile(0.75),
    "copula-binary": copula(d.gaussian, binary=True),
    "copula-counts": copula(d.gaussian, binary=False),
    "clayton-binary": copula(d.clayton, binary=True),
    "clayton-counts": copula(d.clayton, binary=False),
    "cox": (d.lifetimes, d.cox_model, {"b": d.COEFFICIENTS[1:]}, 60),
}


def coverage(name):
    simulate, declare, truth, size = STUDIES[name]
    example = simulate(size, np.random.default_rng(0))
    model = declare(example)
    wanted = {*truth, "cluster", "stratum", *(variable.name for variable in model.data_vars)}
    table = pmc.simulation_study(
        lambda n, rng: {k: v for k, v in simulate(n, rng).items() if k in wanted},
        truth,
        model,
        sizes=size,
        estimators=ESTIMATORS,
        repeats=REPEATS,
        ci_prob=0.95,
        draws=300,
        random_seed=1,
        progressbar=False,
        **DESIGNS.get(name, {"clusters": "cluster"}),
    ).reset_index()
    table["quantity"] = table["parameter"].str.replace(r"(?<!^b)\[.*", "", regex=True)
    groups = table.groupby(["quantity", "estimator"], sort=False)
    print(
        name,
        groups[["coverage", "bias", "width", "failed"]].mean().unstack().round(3).to_string(),
        flush=True,
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        coverage(name)
