"""Draws at new sites against the conditional normal."""

import importlib

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import pymc_composite as pmc
from tests import reference
from tests.helpers import sample

RNG = np.random.default_rng(0)
XY, NEW, Y = RNG.uniform(size=(15, 2)), RNG.uniform(size=(6, 2)), RNG.normal(size=(2, 15))
GAPS = np.where(RNG.uniform(size=Y.shape) < 0.3, np.nan, Y)
COUNT, QUIET = 2000, {"progressbar": False, "random_seed": 0}


def model_of(observed=Y[0], locations=XY, nugget=0.2, trend=True):
    with pm.Model() as model:
        b, cov = pm.Normal("b"), 2 * pm.gp.cov.Matern12(2, pm.LogNormal("ls"))
        options = {"mu": b * XY[:, 0] if trend else b, "cov": cov, "nugget": nugget}
        pmc.CompositePotential(
            "pool", pmc.vecchia_normal("y", observed, locations=locations, **options)
        )
    return model


def posterior(b, ls):
    draws = xr.Dataset({"b": (("chain", "draw"), b), "ls": (("chain", "draw"), ls)})
    return xr.DataTree.from_dict({"posterior": draws.assign_coords(draw=range(b.shape[1]))})


# Each chain stays at a point of its own.
B, LS = [1.0, -2.0], [0.5, 0.1]
STUCK = posterior(*(np.repeat(np.c_[x], COUNT, axis=1) for x in (B, LS)))


def assert_conditional(draws, row, b, ls, noise):
    seen = ~np.isnan(row)
    both = np.vstack([XY[seen], NEW])
    full, n = 2 * np.exp(-cdist(both, both) / ls), seen.sum()
    weights = np.linalg.solve(full[:n, :n] + 0.2 * np.eye(n), full[:n, n:]).T
    mean = b * NEW[:, 0] + weights @ (row[seen] - b * XY[seen, 0])
    lower = np.linalg.cholesky(full[n:, n:] - weights @ full[:n, n:] + 0.2 * noise * np.eye(6))
    white = np.linalg.solve(lower, (np.asarray(draws) - mean).T)
    assert_allclose(white.mean(axis=1), 0, atol=4 / np.sqrt(COUNT))
    assert_allclose(white @ white.T / COUNT, np.eye(6), atol=4 * np.sqrt(2 / COUNT))


@pytest.mark.parametrize(("observed", "noise"), [(GAPS[0], True), (Y, False), (GAPS, True)])
def test_draws_are_joint_and_follow_the_posterior(observed, noise):
    model = model_of(observed)
    draws = pmc.krige(STUCK, NEW, mu=model["b"] * NEW[:, 0], model=model, noise=noise, **QUIET)
    assert draws.dims == ("chain", "draw", *["replicate", "site"][-observed.ndim :])
    for chain, b, ls in zip(draws.to_numpy(), B, LS, strict=True):
        for i, row in enumerate(np.atleast_2d(observed)):
            assert_conditional(chain.reshape(COUNT, -1, 6)[:, i], row, b, ls, noise)


@pytest.mark.parametrize("fit", [pmc.maximum_likelihood, pmc.godambe])
def test_an_estimate_knows_the_covariates_that_it_was_fitted_to(fit):
    with pm.Model():
        mu, cov = pm.Normal("b") * pm.Data("x", XY[:, 0]), pm.gp.cov.Matern32(2, 0.3)
        clue = pmc.vecchia_normal("y", Y[0], locations=XY, mu=mu, cov=cov, nugget=0.5)
        pmc.CompositePotential("pool", clue)
        best = fit()
        assert pmc.krige(best, XY, mu=mu, draws=2, **QUIET).shape == (1, 2, 15)
        pm.set_data({"x": XY[:, 1]})
        with pytest.raises(ValueError, match="'x' is not what this estimate was fitted to"):
            pmc.krige(best, XY[::-1], mu=mu, **QUIET)


def test_an_estimate_and_work_in_pieces(monkeypatch):
    model = model_of(GAPS)
    best = pmc.MaximumLikelihood(pd.Series({"b": 1.0, "ls": 0.5}), 0, True, ())
    options = {"mu": model["b"] * NEW[:, 0], "model": model, "draws": COUNT, **QUIET}
    whole = pmc.krige(best, NEW, **options)
    assert_conditional(whole[0, :, 1], GAPS[1], 1.0, 0.5, True)
    module = importlib.import_module("pymc_composite.analysis.krige")
    monkeypatch.setattr(module, "_ENTRIES_AT_ONCE", 500)
    monkeypatch.setattr(module, "_VALUES_AT_ONCE", 5000)
    assert_allclose(pmc.krige(best, NEW, **options), whole)


def test_without_a_nugget_the_observed_sites_come_back():
    model = model_of(nugget=0, trend=False)
    draws = pmc.krige(STUCK, np.vstack([XY, XY]), model=model, draws=5, **QUIET)
    assert_array_equal(draws["draw"], np.arange(0, COUNT, COUNT // 5))
    assert_allclose(draws, np.tile(Y[0], (2, 5, 2)), atol=2e-4)


def test_labels_are_matched_and_kept(tmp_path):
    model = model_of(locations=pd.DataFrame(XY, columns=["x", "y"]), trend=False)
    new = pd.DataFrame(NEW, list("abcdef"), ["x", "y"])
    options = {"model": model, "draws": 3, **QUIET}
    draws = pmc.krige(STUCK, new[["y", "x"]], **options)
    assert_array_equal(draws, pmc.krige(STUCK, NEW, **options))
    draws.to_netcdf(tmp_path / "draws.nc")
    assert xr.load_dataarray(tmp_path / "draws.nc").sel(site="c")["y_"] == NEW[2, 1]
    with pytest.raises(ValueError, match="labelled 'lon', 'lat'"):
        pmc.krige(STUCK, new.set_axis(["lon", "lat"], axis=1), **options)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("Give it at the new sites as `mu`", lambda: {"mu": None}),
        (r"`mu` has shape \(15,\)", lambda: {"mu": XY[:, 0]}),
        ("no values of 'an unnamed", lambda: {"mu": pm.Normal.dist()}),
        ("missing covariates", lambda: {"mu": np.r_[np.nan, NEW[1:, 0]]}),
        ("2 coordinates as in the fit", lambda: {"locations": [0.5, 0.5]}),
        ("noise=False", lambda: {"model": model_of(nugget=XY[:, 0])}),
        ("has no `pmc.vecchia_normal`", lambda: {"model": pm.Model()}),
        ("`name` among 'y'", lambda: {"name": "z"}),
        (
            "Thin the posterior",
            lambda: {
                "idata": pmc.MaximumLikelihood(pd.Series(), 0, True, ()),
                "draws": 10**7,
                "locations": np.zeros((10**5, 2)),
            },
        ),
    ],
)
def test_bad_input_is_named(message, options):
    given = {"idata": STUCK, "locations": NEW, "mu": 0, "model": model_of(), "draws": 2}
    with pytest.raises((ValueError, MemoryError), match=message):
        pmc.krige(**given | options(), **QUIET)


@pytest.mark.slow
def test_calibrate_sample_save_and_krige(tmp_path):
    rng = np.random.default_rng(0)
    xy = rng.uniform(size=(700, 2))
    matrix = np.exp(-cdist(xy, xy) / 0.1) + 0.1 * np.eye(700)
    y = 3 * xy[:, 0] + np.linalg.cholesky(matrix) @ rng.normal(size=700)
    with pm.Model() as model:
        b, cov = pm.Normal("b", 0, 5), pm.gp.cov.Matern12(2, pm.LogNormal("ls", -2))
        options = {"locations": xy[:400], "mu": b * xy[:400, 0], "cov": cov, "nugget": 0.1}
        pmc.CompositePotential("pool", pmc.vecchia_normal("y", y[:400], **options))
    calibrated = pmc.calibrate(model, progressbar=False)
    idata = sample(calibrated, draws=300)
    pm.sample_posterior_predictive(idata, calibrated, extend_inferencedata=True, **QUIET)
    assert idata["posterior_predictive"]["y"].shape == (2, 300, 400)
    idata.to_netcdf(tmp_path / "fit.nc")
    saved = xr.load_datatree(tmp_path / "fit.nc")
    draws = pmc.krige(saved, xy[400:], mu=b * xy[400:, 0], model=calibrated, **QUIET)
    error, coverage = reference.predictive_scores(draws, y[400:])
    best = matrix[400:, :400] @ np.linalg.solve(matrix[:400, :400], y[:400] - 3 * xy[:400, 0])
    assert error < 1.02 * np.sqrt(np.mean((best + 3 * xy[400:, 0] - y[400:]) ** 2))
    assert coverage == pytest.approx(0.95, abs=4 * np.sqrt(0.95 * 0.05 / 300))


@pytest.mark.slow
def test_satellite_temperatures():
    model, hidden, mean = reference.satellite_model()
    best = pmc.maximum_likelihood(model)
    draws = pmc.krige(best, hidden[["lon", "lat"]], mu=mean, model=model, **QUIET)
    error, coverage = reference.predictive_scores(draws, hidden["temperature"])
    assert draws.sizes["site"] == 42_740
    assert error <= 1.58
    assert 0.93 <= coverage <= 0.97


@pytest.mark.parametrize("names", [["x/km", "x_km"], ["(east) ", ""], ["site", "site_"]])
def test_any_column_names_can_be_saved_and_drawn(names, tmp_path):
    model = model_of(locations=pd.DataFrame(XY, columns=names), trend=False)
    pmc.krige(STUCK, NEW, model=model, draws=3, **QUIET).to_netcdf(tmp_path / "draws.nc")
    draws = xr.load_dataarray(tmp_path / "draws.nc")
    axes = {x.attrs.get("long_name", k): x for k, x in draws.coords.items() if k != "site"}
    assert_array_equal(np.transpose([axes[name] for name in names]), NEW)
    if "x/km" in names:
        plot = pmc.plot_field(draws, axes=names, backend="matplotlib").viz["plot"].values.flat[0]
        assert [plot.get_xlabel(), plot.get_ylabel()] == names
