"""Every way to write a clue, through every verb, against SciPy on a grid of one parameter."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp, softmax

import pymc_composite as pmc
from tests.helpers import QUICK, assert_moments, assert_within_errors, logp_and_gradient, sample

COV = np.array([[1.5, 0.4], [0.4, 0.7]])
NOISE = np.random.default_rng(0).normal(0.3, 1.1, (30, 2))
GRID = np.linspace(-2.5, 2.5, 501)
SHIFTS = {"none": 0.0, "some": 0.6}


@dataclass
class Form:
    dist: Callable | None  # of the location
    logp: Callable  # of the location and the observations, by replicate
    z: np.ndarray

    def clue(self, mu, z=None):
        z = self.z if z is None else z
        if self.dist is None:
            return pmc.Clue.from_logp(
                "z", -((z - mu) ** 2) / 4.5 - np.log(1.5 * np.sqrt(2 * np.pi))
            )
        return pmc.Clue("z", self.dist(mu), z)

    def model(self, z=None):
        with pm.Model() as model:
            pmc.CompositePotential("pool", self.clue(pm.Normal("mu", 0, 0.5), z))
        return model

    def terms(self, shift=0.0):
        return np.array([self.logp(mu + shift, self.z) for mu in GRID])

    def log_joint(self, shift=0.0):
        return self.terms(shift).sum(axis=1) + stats.norm.logpdf(GRID, 0, 0.5) + np.log(0.01)


def normal(mu, z):
    return stats.norm.logpdf(z, mu, 1.5)


def custom_logp(value, mu):
    return -((value - mu) ** 2) / 4.5 - np.log(1.5 * np.sqrt(2 * np.pi))


FORMS = {
    "plain": Form(lambda mu: pm.Normal.dist(mu, 1.5), normal, NOISE[:, 0]),
    "custom_dist": Form(
        lambda mu: pm.CustomDist.dist(mu, dist=lambda m, size: pm.Normal.dist(m, 1.5, size=size)),
        normal,
        NOISE[:, 0],
    ),
    "custom_logp": Form(lambda mu: pm.CustomDist.dist(mu, logp=custom_logp), normal, NOISE[:, 0]),
    "from_logp": Form(None, normal, NOISE[:, 0]),
    "custom_transformed": Form(
        lambda mu: pm.CustomDist.dist(
            mu, dist=lambda m, size: pm.math.exp(m + pm.Normal.dist(0, 1.5, size=size))
        ),
        lambda mu, z: stats.lognorm.logpdf(z, 1.5, scale=np.exp(mu)),
        np.exp(NOISE[:, 0]),
    ),
    "censored": Form(
        lambda mu: pm.Censored.dist(pm.Normal.dist(mu, 1.5), lower=None, upper=1),
        lambda mu, z: np.where(z < 1, normal(mu, z), stats.norm.logsf(1, mu, 1.5)),
        np.minimum(NOISE[:, 0], 1),
    ),
    "truncated": Form(
        lambda mu: pm.Truncated.dist(pm.Logistic.dist(mu, 0.7), lower=-2.5),
        lambda mu, z: stats.logistic.logpdf(z, mu, 0.7) - stats.logistic.logsf(-2.5, mu, 0.7),
        NOISE[:, 0],
    ),
    "mixture": Form(
        lambda mu: pm.Mixture.dist([0.7, 0.3], [pm.Normal.dist(mu, 1.5), pm.Logistic.dist(mu, 1)]),
        lambda mu, z: np.log(0.7 * np.exp(normal(mu, z)) + 0.3 * stats.logistic.pdf(z, mu)),
        NOISE[:, 0],
    ),
    "multivariate": Form(
        lambda mu: pm.MvNormal.dist(mu * np.ones(2), COV),
        lambda mu, z: stats.multivariate_normal.logpdf(z - mu, cov=COV),
        NOISE,
    ),
    "random_walk": Form(
        lambda mu: pm.GaussianRandomWalk.dist(0, 2, init_dist=pm.Normal.dist(mu, 1.5), steps=1),
        lambda mu, z: normal(mu, z[:, 0]) + stats.norm.logpdf(z[:, 1], z[:, 0], 2),
        NOISE,
    ),
    "autoregression": Form(
        lambda mu: pm.AR.dist([0.4], 2, init_dist=pm.Normal.dist(mu, 1.5), steps=1),
        lambda mu, z: normal(mu, z[:, 0]) + stats.norm.logpdf(z[:, 1], 0.4 * z[:, 0], 2),
        NOISE,
    ),
}
QUIET = {"progressbar": False}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


def test_a_gap_drops_out(form):
    z = form.z.copy()
    z[3] = np.nan

    def total(mu):
        return np.delete(form.logp(mu, form.z), 3).sum() + stats.norm.logpdf(mu, 0, 0.5)

    value, gradient = logp_and_gradient(form.model(z), QUICK, mu=0.2)
    assert value == pytest.approx(total(0.2))
    assert gradient == pytest.approx((total(0.2001) - total(0.1999)) / 2e-4, rel=1e-5)


def test_calibration(form):
    best = optimize.minimize_scalar(lambda mu: -form.logp(mu, form.z).sum(), tol=1e-10).x
    below, at, above = (form.logp(best + step, form.z) for step in (-1e-3, 0, 1e-3))
    information = -(below - 2 * at + above).sum() / 1e-6
    se = np.linalg.norm((above - below) / 2e-3) / information
    calibrated = pmc.calibrate(form.model(), small_sample=False, **QUIET)
    assert calibrated.godambe.se["mu"] == pytest.approx(se, rel=1e-4)
    moved = best + (0.7 - best) / se / np.sqrt(information)
    wanted = form.logp(moved, form.z).sum() + stats.norm.logpdf(0.7, 0, 0.5)
    assert logp_and_gradient(calibrated, QUICK, mu=0.7)[0] == pytest.approx(wanted, rel=1e-5)


def test_evidence(form):
    found = pmc.log_evidence(form.model(), method="importance", random_seed=0, **QUIET)
    assert_within_errors(found.value, found.mcse, logsumexp(form.log_joint()), slack=1e-5)


def shifted(form):
    return lambda shift: form.clue(shift + pm.Normal("mu", 0, pm.Data("spread", 0.5)))


def log_odds(form):
    return logsumexp(form.log_joint(SHIFTS["some"])) - logsumexp(form.log_joint())


def test_odds(form):
    odds = pmc.hypothesis_odds(shifted(form), SHIFTS, method="importance", random_seed=0, **QUIET)
    assert_within_errors(odds.log_bayes_factor[1], odds.mcse[1], log_odds(form), slack=1e-5)


@pytest.mark.slow
def test_sampling_and_loo(form):
    model, shares = form.model(), softmax(form.log_joint())
    idata, mean = sample(model), shares @ GRID
    assert_moments(idata["posterior"]["mu"], mean, shares @ (GRID - mean) ** 2)
    left_out = -logsumexp(np.log(shares)[:, None] - form.terms(), axis=0)
    found = pmc.loo(idata, model=model, pointwise=True, **QUIET)
    # Four Monte Carlo errors of the most outlying replicate, whose term has an sd near 0.5.
    assert found.elpd_i.values == pytest.approx(left_out, abs=0.07)


@pytest.mark.slow
def test_hypotheses_in_a_model(form):
    with pm.Model() as model:
        pmc.SuperCompositeEvidence("shift", shifted(form), SHIFTS, **QUIET)
    row = pmc.hypothesis_summary(sample(model)).loc["some"]
    assert_within_errors(row["log_odds"], row["log_odds_mcse"], log_odds(form), slack=1e-5)


@pytest.mark.slow
def test_prediction(form):
    new, labels = form.z[[4, 9, 2]], ["none", "some"] * 15
    with pm.Model() as model:
        z = pm.Data("values", form.z) if form.dist is None else None
        pmc.SuperCompositeEvidence(
            "shift",
            lambda shift: form.clue(shift + pm.Normal("mu", 0, 0.5), z),
            SHIFTS,
            per_replicate=True,
            observed=labels,
            **QUIET,
        )
    idata = sample(model, draws=5, tune=20, compute_convergence_checks=False)
    found = pmc.predict(idata, {"values" if form.dist is None else "z": new}, model, **QUIET)
    for mu, probabilities in zip(idata["posterior"]["mu"].values[0], found[0], strict=True):
        wanted = softmax([form.logp(mu + shift, new) for shift in SHIFTS.values()], axis=0)
        assert probabilities.values == pytest.approx(wanted.T)
