"""Correlated counts, answers and survival times with known margins, and the models to fit them."""

import numpy as np
import pymc as pm
from scipy import special, stats

import pymc_composite as pmc

VISITS = 5
COEFFICIENTS = np.array([0.5, -0.4, 0.3])
LAGS = abs(np.subtract.outer(range(VISITS), range(VISITS)))


def gaussian(people, rng):
    """Uniforms whose normal scores have a correlation of 0.6 from one visit to the next."""
    return special.ndtr(rng.multivariate_normal(np.zeros(VISITS), 0.6**LAGS, people)).ravel()


def clayton(people, rng):
    """Uniforms with Kendall's τ of 0.5 at every lag, whose low values come together."""
    ratios = rng.exponential(size=(people, VISITS)) / rng.gamma(0.5, size=(people, 1))
    return (1 + ratios.ravel()) ** -0.5


def _covariates(people, rng):
    """An intercept, each person's treatment, and a measurement that their visits half share."""
    person = np.arange(people * VISITS) // VISITS
    measured = (rng.normal(size=people)[person] + rng.normal(size=len(person))) / np.sqrt(2)
    return np.column_stack([np.ones(len(person)), person % 2, measured])


def outcomes(copula, binary):
    """Probit answers, or negative binomial counts with α = 2."""

    def simulate(people, rng):
        x, uniforms = _covariates(people, rng), copula(people, rng)
        eta = x @ COEFFICIENTS
        counts = stats.nbinom.ppf(uniforms, 2, 2 / (2 + np.exp(eta)))
        return {"x": x, "values": 1.0 * (uniforms > special.ndtr(-eta)) if binary else counts}

    return simulate


def copula_model(example, binary):
    person, visit = np.divmod(np.arange(len(example["values"])), VISITS)
    with pm.Model() as model:
        eta, rho = pm.Data("x", example["x"]) @ pm.Normal("b", 0, 3, shape=3), pm.Uniform("rho")
        if binary:
            margin = pm.Bernoulli.dist(pm.math.invprobit(eta))
        else:
            margin = pm.NegativeBinomial.dist(pm.math.exp(eta), pm.LogNormal("alpha", 1, 1))
        clue = pmc.pairwise_copula(
            "y",
            pm.Data("values", example["values"]),
            margins=margin,
            corr=lambda i, j: rho ** abs(visit[i] - visit[j]),
            groups=person,
        )
        pmc.CompositePotential("pool", clue)
    return model


def lifetimes(families, rng):
    """Relatives with proportional hazards and Clayton's dependence. A third are censored."""
    x = _covariates(families, rng)[:, 1:]
    death = np.sqrt(-np.log(clayton(families, rng)) / np.exp(x @ COEFFICIENTS[1:]))
    end, family = rng.uniform(0, 3, len(x)), np.arange(len(x)) // VISITS
    return {"x": x, "time": np.minimum(death, end), "event": 1.0 * (death < end), "cluster": family}


def cox_model(example):
    with pm.Model() as model:
        x, time, event = (pm.Data(key, example[key]) for key in ("x", "time", "event"))
        log_hazard = x @ pm.Normal("b", 0, 3, shape=2)
        pmc.CompositePotential(
            "pool", pmc.cox_partial("y", time, event=event, log_hazard=log_hazard)
        )
    return model
