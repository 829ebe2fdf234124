"""Likelihoods with kinks; tests and intervals from the adjusted likelihood."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_composite as pmc
from tests.helpers import sample


def godambe(**options):
    return pmc.godambe(progressbar=False, **options)


@pytest.mark.parametrize("seed", range(4))
def test_a_laplace_clue_beside_a_normal_one(seed):
    rng = np.random.default_rng(seed)
    with pm.Model():
        mu = pm.Normal("mu", 0, 10)
        clues = [
            pmc.Clue("a", pm.Normal.dist(mu, 3), rng.normal(0, 3, 400)),
            pmc.Clue("b", pm.Laplace.dist(mu, 1), rng.laplace(size=400)),
        ]
        pmc.CompositePotential("pool", clues, 1, normalize=False)
        # H rests on about 50 kinks, and so has an error of 13%.
        assert godambe().se["mu"] == pytest.approx((400 * (1 + 1 / 9)) ** -0.5, rel=0.35)


@pytest.mark.parametrize(("q", "weight"), [(0.5, 1), (0.9, 1), (0.5, 3e4), (0.5, 1e-3)])
def test_quantile_regression_has_its_textbook_errors(q, weight):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(4000), rng.normal(50, 2, 4000)])
    y = x @ [1, 2] + rng.normal(size=4000)
    with pm.Model():
        dist = pm.AsymmetricLaplace.dist(
            mu=x @ pm.Normal("b", 0, 100, shape=2), b=pm.HalfNormal("s"), q=q
        )
        pmc.CompositePotential("pool", pmc.Clue("y", dist, y), weight, normalize=False)
        fit = godambe()
    wanted = np.sqrt(q * (1 - q) * np.diag(np.linalg.inv(x.T @ x))) / stats.norm.pdf(
        stats.norm.ppf(q)
    )
    np.testing.assert_allclose(fit.se[:2], wanted, rtol=0.25)
    dual = optimize.linprog(-y, A_eq=x.T, b_eq=(1 - q) * x.sum(axis=0), bounds=(0, 1))
    assert (abs(fit.estimate[:2] + dual.eqlin.marginals) < 0.05 * wanted).all()


def test_the_maximum_of_a_laplace_likelihood_is_the_median():
    y = np.random.default_rng(0).normal(size=101)
    with pm.Model():
        pm.Laplace("y", pm.Normal("mu"), 1, observed=y)
        assert pmc.maximum_likelihood().estimate["mu"] == pytest.approx(np.median(y), abs=1e-3)


COUNTS = np.random.default_rng(0).negative_binomial(1, 0.4, (60, 2))


def test_the_adjusted_likelihood_ratio_and_its_interval():
    with pm.Model():
        pm.Poisson(
            "z", pm.HalfFlat("rate") * pm.math.stack([1, pm.HalfFlat("ratio")]), observed=COUNTS
        )
        fit = godambe()

    def statistic(ratio):
        def profile(r):
            return stats.poisson.logpmf(
                COUNTS, COUNTS.sum() / 60 / (1 + r) * np.array([1, r])
            ).sum()

        fall = profile(COUNTS[:, 1].sum() / COUNTS[:, 0].sum()) - profile(ratio)
        return 2 * fall * (fit.naive_se["ratio"] / fit.se["ratio"]) ** 2

    test = fit.test({"ratio": 1.5})
    assert (test.statistic, test.df) == pytest.approx((statistic(1.5), 1), rel=1e-5)
    law = stats.f(1, fit.df["ratio"])
    assert test.p_value == pytest.approx(law.sf(statistic(1.5)), rel=1e-4)
    limits = fit.interval(0.95, method="profile").loc["ratio"]
    assert list(map(statistic, limits)) == pytest.approx([law.ppf(0.95)] * 2, rel=1e-3)
    with pytest.raises(ValueError, match="strictly inside"):
        fit.test({"ratio": -1})
    with pytest.raises(ValueError, match="among 'rate', 'ratio'"):
        fit.test({"other": 1})


def test_one_share_of_a_simplex_can_be_tested_and_all_cannot():
    counts = np.random.default_rng(2).multinomial(8, [0.5, 0.3, 0.2], 50)
    with pm.Model():
        pm.Multinomial("counts", 8, pm.Dirichlet("p", np.ones(3)), observed=counts)
        fit = godambe()
    hits = counts[:, 0].sum()
    fall = stats.binom.logpmf(hits, 400, hits / 400) - stats.binom.logpmf(hits, 400, 0.4)
    wanted = 2 * fall * (fit.naive_se["p[0]"] / fit.se["p[0]"]) ** 2
    assert fit.test({"p[0]": 0.4}).statistic == pytest.approx(wanted, rel=1e-4)
    with pytest.raises(ValueError, match="tied"):
        fit.test({"p": [0.4, 0.4, 0.2]})


@pytest.mark.slow
def test_copies_of_the_data_leave_a_nested_bayes_factor_as_it_was():
    z = np.random.default_rng(0).normal(0.1, 1, 100)
    with pm.Model():
        pm.Normal("z", pm.Normal("mu", 0, 0.5), z.std(), observed=np.tile(z, (5, 1)).T)
        calibrated = pmc.calibrate(progressbar=False)
    idata = sample(calibrated, draws=8000)
    idata.update(pm.sample_prior_predictive(16000, calibrated, var_names=["mu"], random_seed=0))
    error = z.std() / 10
    wanted = stats.norm.pdf(z.mean(), 0, np.hypot(error, 0.5)) / stats.norm.pdf(z.mean(), 0, error)
    found = az.bayes_factor(idata, "mu", ref_vals=0)["mu"].sel(bf_type="BF10")
    assert float(found) == pytest.approx(wanted, rel=0.15)  # two kernel estimates, of 3% each
