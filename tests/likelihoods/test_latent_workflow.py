"""Sampling a latent field, and what is asked of the fit."""

import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pymc.gp import cov as kernels
from scipy import special, stats

import pymc_composite as pmc
from tests.helpers import QUICK, assert_moments, sample
from tests.likelihoods.test_latent import FIXED, XY, F, X, Y, add_field, counts, matern, pooled

NEW = np.array([[0.5, 0.5], [0.52, 0.5], [2.0, 2.0]])
QUIET = {"random_seed": 0, "progressbar": False}
COUNT = 4000


def fit_with(**values):
    """A fit in which every draw is the same."""
    draws = {k: np.broadcast_to(x, (1, COUNT, *np.shape(x))) for k, x in values.items()}
    return az.from_dict({"posterior": draws}, dims={"y_residual": ["y_place"]})


AT_F = fit_with(y_residual=F - FIXED["mu"])


def assert_normal(draws, mean, cov):
    whitened = np.linalg.solve(np.linalg.cholesky(cov), (np.asarray(draws)[0] - mean).T)
    assert abs(whitened.mean(axis=1)).max() < 4 / np.sqrt(COUNT)
    assert abs(np.cov(whitened) - np.eye(len(cov))).max() < 4 * np.sqrt(2 / COUNT)


def conditional(residuals, noise=0.0):
    weights = np.linalg.solve(matern(XY, XY) + noise * np.eye(12), matern(XY, NEW)).T
    return weights @ residuals, matern(NEW, NEW) - weights @ matern(XY, NEW)


def test_kriging_draws_from_the_conditional_normal():
    with pm.Model() as model:
        slope = pm.Normal("slope")
        pmc.CompositePotential("pool", add_field(mu=slope * X))
    fit, x = fit_with(y_residual=F - 0.2 * X, slope=0.2), np.array([1.0, -1.0, 3.0])
    with pytest.raises(ValueError, match="differs by site"):
        pmc.krige(fit, NEW, model=model)
    draws = pmc.krige(fit, NEW, mu=slope * x, model=model, **QUIET)
    mean, cov = conditional(F - 0.2 * X)
    assert_normal(draws, 0.2 * x + mean, cov)


def test_the_effect_of_a_place_is_shared_by_all_its_sites():
    model = pooled(cov=FIXED["cov"] + kernels.WhiteNoise(0.3))
    mean, cov = conditional(F - 1, 0.09)
    smooth = pmc.krige(AT_F, NEW, model=model, noise=False, **QUIET)
    assert_normal(smooth, 1 + mean, cov)
    draws = pmc.krige(AT_F, np.vstack([NEW, NEW[0], XY[5]]), model=model, **QUIET).to_numpy()
    assert_normal(draws[..., :3], 1 + mean, cov + 0.09 * np.eye(3))
    assert_allclose(draws[..., 3], draws[..., 0])
    assert_allclose(draws[..., 4], F[5])


def test_fields_are_told_apart_by_their_clues_names():
    with pm.Model() as model:
        clues = [add_field(), add_field(name="other", mu=model["y_field"])]
        pmc.CompositePotential("pool", clues, weights=1, normalize=False)
    fit = fit_with(y_residual=F - 1, other_residual=-2 * F)
    with pytest.raises(ValueError, match="among 'y', 'other'"):
        pmc.krige(fit, XY, model=model)
    assert_allclose(pmc.krige(fit, XY, model=model, name="y", draws=1, **QUIET)[0, 0], F)
    other = pmc.krige(fit, XY, mu=model["y_field"], model=model, name="other", draws=1, **QUIET)
    assert_allclose(other[0, 0], -F)


def test_space_and_time_are_kriged_and_mapped_in_degrees():
    lon, lat = np.tile([179.0, -179.5, 179.5, -179.0], 3), np.tile([-17, -18, -18.5, -16.5], 3)
    dates = np.repeat(pd.date_range("2024-01-01", periods=3, freq="7D"), 4)
    sites = pmc.sphere(lon, lat).assign(date=dates)
    in_space = kernels.Matern32(4, 200.0, active_dims=[0, 1, 2])
    model = pooled(locations=sites, cov=in_space * kernels.Matern12(4, 10.0, active_dims=[3]))
    later = sites[:4].assign(date=pd.Timestamp("2024-01-20"))
    draws = pmc.krige(AT_F, later, model=model, **QUIET)
    # The kernel is Markov in time, so only the last date matters.
    share, points = np.exp(-5 / 10), sites.iloc[:4, :3].to_numpy()
    assert_normal(draws, 1 + share * (F[8:] - 1), (1 - share**2) * matern(points, points, 200, 1))
    axis = pmc.plot_field(np.exp(draws), backend="matplotlib").viz["plot"].values.ravel()[0]
    assert (axis.get_xlabel(), axis.get_ylabel()) == ("longitude", "latitude")


@pytest.mark.parametrize("change", [0, 1])
def test_predictive_draws_follow_the_fitted_field_and_the_present_covariates(change):
    with pm.Model():
        x = pm.Data("x", X)
        pmc.CompositePotential("pool", add_field(mu=pm.Normal("slope") * x))
        fit = fit_with(y_residual=F - 0.5 * X, y_field=F, slope=0.5)
        fit["constant_data"] = xr.Dataset({"x": ("row", X)})
        pm.set_data({"x": X + change})
        options = {"compile_kwargs": {"mode": QUICK}, "freeze_vars": ["y_residual"], **QUIET}
        draws = pm.sample_posterior_predictive(fit, **options)["posterior_predictive"]["y"]
    rate = np.exp(F + 0.5 * change)
    assert abs((draws.mean(["chain", "draw"]) - rate) / np.sqrt(rate / COUNT)).max() < 4


def test_the_observations_follow_a_field_that_is_set():
    draws = pm.draw(pm.do(pooled(), {"y_field": F})["y"], COUNT, random_seed=0, mode=QUICK)
    assert abs((draws.mean(axis=0) - np.exp(F)) / np.sqrt(np.exp(F) / COUNT)).max() < 4


def small_model(y, dist, is_exact):
    with pm.Model() as model:
        cov = pm.LogNormal("sd", 0, 0.3) ** 2 * kernels.Matern32(2, pm.LogNormal("ls", -1, 0.5))
        mu = pm.Normal("level") + pm.Normal("slope") * X
        if is_exact:
            field = pm.Deterministic("y_field", mu + pm.gp.Latent(cov_func=cov).prior("g", XY))
            model.register_rv(dist(field), "y", observed=y)
        else:
            pmc.CompositePotential("pool", add_field(y, dist=dist, mu=mu, cov=cov))
    return model


def presences(f):
    return pm.Bernoulli.dist(logit_p=f)


@pytest.mark.slow
@pytest.mark.parametrize(("y", "dist"), [(Y, counts), (Y > 3, presences)])
def test_with_every_neighbour_the_posterior_is_that_of_gp_latent(y, dist):
    ours = sample(small_model(y, dist, False), draws=4000)
    theirs = sample(small_model(y, dist, True), draws=4000, target_accept=0.95)
    names = ["level", "slope", "sd", "ls", "y_field"]
    ours, theirs = (az.summary(x, var_names=names, round_to="none") for x in (ours, theirs))
    for key in "mean", "sd":
        error = np.hypot(ours[f"mcse_{key}"].to_numpy(), theirs[f"mcse_{key}"].to_numpy())
        assert (abs(ours[key].to_numpy() - theirs[key].to_numpy()) < 4 * error).all()


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["pymc", "numpyro"])
def test_normal_data_give_the_conjugate_posterior(sampler):
    model = pooled(F, dist=lambda f: pm.Normal.dist(f, 0.3))
    options = {"draws": 500, "tune": 200, "nuts_sampler": sampler, "chains": 1}
    draws = sample(model, **options)["posterior"]["y_field"].to_numpy()
    gain = matern(XY, XY) @ np.linalg.inv(matern(XY, XY) + 0.09 * np.eye(12))
    for i in 0, 5, 11:
        assert_moments(draws[..., i], 1 + gain[i] @ (F - 1), 0.09 * gain[i, i])


@pytest.mark.slow
def test_a_saved_fit_serves_a_model_that_is_built_again(tmp_path):
    model = small_model(Y > 3, presences, False)
    fit = sample(model, draws=200)
    pmc.save(fit, tmp_path / "fit.nc")
    loaded, expected = (
        pmc.load(tmp_path / "fit.nc"),
        pmc.krige(fit, NEW, mu=0, model=model, **QUIET),
    )
    for again in small_model(Y > 3, presences, False), cloudpickle.loads(cloudpickle.dumps(model)):
        xr.testing.assert_allclose(pmc.krige(loaded, NEW, mu=0, model=again, **QUIET), expected)
    with pytest.raises(ValueError, match="not what these draws were fitted to"):
        pmc.krige(loaded, NEW, mu=0, model=small_model(Y > 4, presences, False))


@pytest.mark.slow
def test_loo_is_right_for_weak_data_and_refused_for_strong():
    model = pooled(F, dist=lambda f: pm.Normal.dist(f, 2))
    found = pmc.loo(sample(model), model=model, pointwise=True, progressbar=False)
    precision = np.linalg.inv(matern(XY, XY) + 4 * np.eye(12))
    sd = np.diag(precision) ** -0.5
    exact = stats.norm(0, sd).logpdf(precision @ (F - 1) * sd**2)
    assert_allclose(found.elpd_i, exact, atol=0.02)

    model = pooled(F, dist=lambda f: pm.Normal.dist(f, 0.01))
    with pytest.raises(ValueError, match="gives their data away"):
        pmc.loo(sample(model), model=model, progressbar=False)


@pytest.mark.slow
def test_many_sparse_counts_are_sampled_with_no_tuning():
    """A rate that varies ten-thousandfold, with a parameter in `dist`, against its true values."""
    rng = np.random.default_rng(4)
    xy = rng.uniform(size=(300, 2))
    f = rng.multivariate_normal(np.zeros(300), matern(xy, xy, 0.2, 4))
    y = rng.negative_binomial(5, special.expit(np.log(5) - f))
    with pm.Model() as model:
        cov = pm.HalfNormal("sd", 3) ** 2 * kernels.Matern32(2, pm.LogNormal("ls", -2))
        alpha, field = pm.Gamma("alpha", 2, 0.3), {"locations": xy, "mu": 0, "cov": cov}
        clue = add_field(y, dist=lambda f: pm.NegativeBinomial.dist(pm.math.exp(f), alpha), **field)
        pmc.CompositePotential("pool", clue)
    fit = sample(model, draws=500)
    assert not fit["sample_stats"]["diverging"].any()
    assert fit["sample_stats"]["n_steps"].mean() < 32
    summary = az.summary(fit, var_names=["sd", "ls", "alpha"], round_to="none")
    assert (summary["ess_bulk"] > 150).all()
    assert (abs(summary["mean"] - [2, 0.2, 5]) < 4 * summary["sd"]).all()
