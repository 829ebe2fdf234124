"""A copula's joint draws, and its place in the rest of the workflow."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_composite as pmc
from tests import copulas
from tests.helpers import assert_moments, log_likelihood, sample
from tests.likelihoods.test_copula import MARGINS, visits, visits_by_definition

DRAWS = 4000


def assert_share(flags, probability):
    assert abs(flags.mean() - probability) < 4 * np.sqrt(probability * (1 - probability) / DRAWS)


@pytest.mark.parametrize("name", MARGINS)
def test_draws_have_their_margins_and_their_dependence(name):
    margin, describe, values = MARGINS[name]
    with pm.Model() as model:
        table = np.resize(values, (DRAWS, 2))
        clue = pmc.pairwise_copula("y", table, margins=margin(pm.Data("t", 1.4)), corr=0.6)
        pmc.CompositePotential("pool", clue)
    draws, normal = (
        pm.draw(model["y"], random_seed=1),
        stats.multivariate_normal(cov=0.6 + 0.4 * np.eye(2)),
    )
    for value in values:
        if (below := describe(1.4, value)[2]) < 1 - 1e-9:
            assert_share(draws[:, 1] <= value, below)
            assert_share((draws <= value).all(axis=1), normal.cdf([stats.norm.ppf(below)] * 2))


def test_long_draws_are_joint_within_groups_only():
    group, time = np.array([1, 0, 1, 0, 1, 2]), np.array([0, 0, 1, 3, 3, 0])
    with pm.Model() as model:
        clue = pmc.pairwise_copula(
            "y",
            np.arange(6.0),
            margins=pm.Normal.dist(np.arange(6), 2),
            corr=lambda i, j: 0.8 ** abs(time[i] - time[j]),
            groups=group,
            pairs=[[0, 2], [2, 4], [1, 3]],
        )
        pmc.CompositePotential("pool", clue)
    draws = pm.sample_prior_predictive(DRAWS, model, random_seed=1)["prior_predictive"]["y"][0]
    wanted = 0.8 ** abs(time[:, None] - time) * (group[:, None] == group)
    np.testing.assert_allclose(np.corrcoef(draws.T), wanted, atol=4 / DRAWS**0.5)
    np.testing.assert_allclose(draws.mean("draw"), np.arange(6), atol=8 / DRAWS**0.5)


def test_correlations_that_form_no_matrix_have_a_likelihood_but_no_draws():
    with pm.Model() as model:
        groups, corr = [0, 0, 1, 1, 1], pm.Flat("corr")
        clue = pmc.pairwise_copula(
            "y", [0, 1, 1, 0, 1], margins=pm.Bernoulli.dist(0.5), corr=corr, groups=groups
        )
        pmc.CompositePotential("pool", clue)
    same = 0.25 + np.arcsin(-0.7) / (2 * np.pi)
    wanted = 2 * np.log(0.5 - same) + np.log(same) / 2
    assert log_likelihood(model, corr=-0.7) == pytest.approx(wanted)
    with pytest.raises(ValueError, match="holds row 2 form no valid matrix"):
        pm.draw(pm.do(model, {"corr": -0.7})["y"])


def test_a_model_follows_its_data():
    first, second = (visits(0).dropna(), visits(0).dropna().assign(y=lambda d: 1 + d["y"], x=0.5))
    week = first["week"].to_numpy()
    with pm.Model() as model:
        y, x = (pm.Data(key, first[key].to_numpy()) for key in ("y", "x"))
        b, rho = pm.Flat("b"), pm.Flat("rho", initval=0.5)
        clue = pmc.pairwise_copula(
            "counts",
            y,
            margins=pm.Poisson.dist(2 * pm.math.exp(b * x)),
            corr=lambda i, j: rho ** abs(week[i] - week[j]),
            groups=first["child"],
        )
        pmc.CompositePotential("pool", clue)
    for data in first, second:
        pm.set_data({key: data[key].to_numpy() for key in ("y", "x")}, model)
        wanted = visits_by_definition(data, 0.3, 0.6)
        assert log_likelihood(model, b=0.3, rho=0.6) == pytest.approx(wanted, abs=1e-5)


COUNTS = np.array([[60, 25], [20, 45]])


def binary_pairs():
    """Two fair coins, whose agreements give the likelihood of their correlation in closed form."""
    table = pd.DataFrame(np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], COUNTS.ravel(), axis=0))
    with pm.Model() as model:
        corr = pm.Uniform("corr", -1, 1)
        clue = pmc.pairwise_copula("y", table, margins=pm.Bernoulli.dist(0.5), corr=corr)
        pmc.CompositePotential("pool", clue)
    return model


@pytest.mark.parametrize(
    "sampler", ["nutpie", *(pytest.param(x, marks=pytest.mark.slow) for x in ("pymc", "numpyro"))]
)
def test_the_posterior_and_its_predictions_follow_quadrature(sampler):
    grid = np.linspace(-0.999, 0.999, 999)
    agree = 0.5 + np.arcsin(grid) / np.pi
    mass = stats.binom.pmf(COUNTS.trace(), COUNTS.sum(), agree)
    model, mass = binary_pairs(), mass / mass.sum()
    idata = sample(model, nuts_sampler=sampler)
    assert_moments(idata["posterior"]["corr"], mass @ grid, np.cov(grid, aweights=mass, ddof=0))
    new = pm.sample_posterior_predictive(idata, model, random_seed=1, progressbar=False)
    draws = new["posterior_predictive"]["y"].to_numpy()
    shares = (draws[..., 0] == draws[..., 1]).mean(axis=-1)
    assert abs(shares.mean() - mass @ agree) < 4 * az.mcse(shares)


@pytest.mark.slow
def test_a_calibrated_fit_of_long_data_is_saved_scored_and_predicted(tmp_path):
    model = copulas.ohio()
    fit, calibrated = pmc.godambe(model, progressbar=False), pmc.calibrate(model, progressbar=False)
    pmc.save(sample(calibrated), tmp_path / "fit.nc")
    idata = pmc.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(az.summary(idata, round_to="none")["sd"], fit.se, rtol=0.1)

    # Leaving out a child costs the effective number of parameters, as in CLIC.
    plain = sample(model)
    score = pmc.loo(plain, model=model, progressbar=False)
    assert score.n_data_points == 537
    assert score.elpd == pytest.approx(-fit.clic / 2, abs=1)
    new = pm.sample_posterior_predictive(idata, calibrated, random_seed=1, progressbar=False)
    wheezes = new["posterior_predictive"]["resp"].to_numpy().reshape(-1, 537, 4).sum(axis=-1)
    # 355 children never wheezed. Independent draws would have about 280.
    assert abs((wheezes == 0).sum(axis=1).mean() - 355) < 15
