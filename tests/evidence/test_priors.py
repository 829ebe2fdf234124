"""Priors whose density, as PyMC or the user wrote it, may not integrate to 1."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_composite as pmc
from tests.helpers import assert_within_errors

CHAIN = np.eye(6, k=1, dtype=int) + np.eye(6, k=-1, dtype=int)
Y = np.array([0.3, 0.9, 1.1, 0.2, -0.5, -0.8])


def evidence(**options):
    return pmc.log_evidence(method="importance", random_seed=0, progressbar=False, **options)


def car_covariance(alpha, tau):
    return np.linalg.inv(tau * (np.diag(CHAIN.sum(axis=0)) - alpha * CHAIN))


def test_a_car_prior_has_its_constant():
    with pm.Model():
        pm.Normal("y", pm.CAR("phi", np.zeros(6), CHAIN, 0.8, 2), 0.5, observed=Y)
        found = evidence()
    truth = stats.multivariate_normal.logpdf(Y, cov=car_covariance(0.8, 2) + np.eye(6) / 4)
    assert truth == pytest.approx(-6.190700)
    assert_within_errors(found.value, found.mcse, truth)


@pytest.mark.parametrize("y", [Y, np.array([Y, -Y[::-1], Y / 2])])
def test_a_car_clue_can_be_weighed_against_another_family(y):
    def clues(theta):
        car, normal = pm.CAR.dist(np.zeros(6), CHAIN, 0.8, 2), pm.MvNormal.dist(0, np.eye(6))
        return pmc.Clue("y", car if theta else normal, y)

    truth = np.sum(stats.multivariate_normal.logpdf(y, cov=car_covariance(0.8, 2)))
    odds = pmc.hypothesis_odds(clues, [0, 1], progressbar=False)
    assert odds.log_bayes_factor[1] == pytest.approx(truth - stats.norm.logpdf(y).sum())


def custom(dist):
    return lambda: pm.CustomDist("x", dist=lambda size: dist(pm.Normal.dist(size=size)))


@pytest.mark.parametrize(
    "declare",
    [
        lambda: pm.Mixture("x", [0.5, 0.5], [pm.DiracDelta.dist(0.0), pm.Normal.dist()]),
        lambda: pm.Mixture(
            "x", [0.5, 0.5], [pm.Censored.dist(pm.Normal.dist(), 0, None), pm.Normal.dist()]
        ),
        custom(lambda x: pt.clip(x, 0, np.inf)),
        custom(lambda x: pt.maximum(x, 0)),
        custom(pt.round),
    ],
)
def test_a_point_mass_is_refused(declare):
    with pm.Model():
        declare()
        with pytest.raises(ValueError, match="'x' has a point mass"):
            evidence()


def test_a_custom_prior_that_integrates_to_1_is_accepted():
    with pm.Model():
        scale = pm.Gamma("scale", 20, 10)
        pm.CustomDist("x", scale, logp=lambda x, s: -((x / s) ** 2) / 2 - pt.log(s * 2.506628275))
        pm.CustomDist("y", dist=lambda size: 2 * pm.Logistic.dist(size=size))
        found = evidence()
    assert_within_errors(found.value, found.mcse, 0)


@pytest.mark.parametrize(
    "logp",
    [lambda x, s: -(x**2) / 2, lambda x, s: -((x / s) ** 2) / 2 - np.log(2 * np.pi) / 2],
    ids=["no constant", "one that is right at the initial point"],
)
def test_a_custom_prior_that_does_not_is_refused(logp):
    with pm.Model():
        pm.CustomDist("x", pm.HalfNormal("scale"), logp=logp)
        with pytest.raises(ValueError, match=r"'x' integrates to .*allow_improper"):
            evidence()


def test_a_simulator_is_refused():
    with pm.Model():
        pm.Simulator("x", lambda rng, mu, size=None: rng.normal(mu, size=size), 0.0)
        with pytest.raises(ValueError, match="'x' is random"):
            evidence()


def test_scales_that_may_be_negative_are_refused():
    with pm.Model():
        pm.LKJCholeskyCov("x", eta=2, n=2, sd_dist=pm.Normal.dist(1, 1, shape=2))
        with pytest.raises(ValueError, match="allows negative values"):
            evidence()


def test_a_truncated_count_is_summed_out():
    with pm.Model():
        pm.Normal("y", pm.Truncated("n", pm.Poisson.dist(3), upper=9), 1, observed=4.2)
        found = evidence()
    prior = stats.poisson.pmf(range(10), 3) / stats.poisson.cdf(9, 3)
    assert found.value == pytest.approx(np.log(prior @ stats.norm.pdf(4.2, range(10))))
