"""What follows a Cox fit: its curves, calibration and cross-validation."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy.special import logsumexp

import pymc_composite as pmc
from tests import reference
from tests.helpers import assert_moments, sample
from tests.survival import by_definition, cox_model, follow_up, lung

DATA = follow_up(0)
QUIET = {"random_seed": 1, "progressbar": False}


@pytest.fixture(scope="module")
def fitted():
    model = cox_model(DATA)
    return model, sample(model, draws=400)


def held_at(beta, draws=4000):
    return az.from_dict({"posterior": {"beta": np.broadcast_to(beta, (1, draws, len(beta)))}})


def test_curves_agree_with_those_of_r():
    wanted, model = (
        reference.answers("survival")["lung"]["curves"],
        cox_model(lung(), ["age", "female"]),
    )
    cases = {"male": model["beta"] @ np.array([60, 0]), "female": model["beta"] @ np.array([60, 1])}
    curves = pmc.survival_curves(sample(model), cases, times=wanted["times"], model=model, **QUIET)
    assert curves["case"].values.tolist() == ["male", "female"]
    # R's is the curve at the estimate, and its error is of first order, so both differ by O(1/n).
    errors = (curves.mean(["chain", "draw"]) - wanted["survival"]) / wanted["se"]
    assert abs(errors).max() < 0.2
    np.testing.assert_allclose(curves.std(["chain", "draw"]), wanted["se"], rtol=0.1)


def test_steps_are_gamma_variables_over_the_risk_of_their_own_stratum():
    beta, model = np.array([0.4, -0.7]), cox_model(DATA, ties="breslow")
    arguments = {"times": [0, 6, 13], "strata": [1, 0], "model": model, **QUIET}
    curves = pmc.survival_curves(held_at(beta), [0.3, 0.0], **arguments)
    for case, (stratum, eta) in enumerate([(1, 0.3), (0, 0.0)]):
        own = DATA[DATA["strata"] == stratum]
        events = own.query("event and time <= 6").groupby("time").size()
        risks = np.exp(own[["x", "z"]] @ beta - eta)
        totals = np.array(
            [risks[(own["entry"] < t) & (t <= own["time"])].sum() for t in events.index]
        )
        hazards = -np.log(curves[:, :, case, 1])
        assert_moments(hazards, (events / totals).sum(), (events / totals**2).sum())
    assert (curves.sel(time=0) == 1).all()
    assert curves.sel(time=13).isnull().all()


def test_cases_may_come_from_the_posterior_or_from_a_saved_fit(fitted, tmp_path):
    model, idata = fitted
    arguments = {"strata": 0, "model": model, **QUIET}
    wanted = pmc.survival_curves(idata, model["beta"][0] * np.array([0, 1]), **arguments)
    pmc.save(idata, tmp_path / "fit.nc")
    loaded = pmc.load(tmp_path / "fit.nc")
    eta = loaded["posterior"]["beta"][..., 0].drop_vars("beta_dim_0") * xr.DataArray([0, 1])
    xr.testing.assert_allclose(pmc.survival_curves(loaded, eta, **arguments), wanted)
    assert (wanted.diff("time") <= 0).all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"strata": None}, "has its own baseline"),
        ({"strata": 7}, "no rows in stratum 7"),
        ({"times": [400]}, "after the last follow-up"),
        ({"times": pd.to_timedelta([1], "D")}, "holds durations, but the fit had numbers"),
        ({"log_hazard": [0, np.nan]}, "not finite for case 1"),
        ({"log_hazard": pm.Normal.dist()}, "has no values of"),
    ],
)
def test_bad_requests_for_curves_are_refused(fitted, given, message):
    model, idata = fitted
    with pytest.raises((ValueError, TypeError), match=message):
        pmc.survival_curves(idata, model=model, **{"log_hazard": 0, "strata": 0} | given, **QUIET)


def test_the_plot_has_each_median_as_steps(fitted):
    model, idata = fitted
    curves = pmc.survival_curves(idata, {"low": -1, "$high$": 1}, strata=0, model=model, **QUIET)
    axes = pmc.plot_survival(curves, backend="matplotlib").viz["figure"].item().axes[0]
    for line, median in zip(axes.lines, curves.median(["chain", "draw"]), strict=True):
        np.testing.assert_allclose(line.get_ydata()[::2], median)
        np.testing.assert_allclose(line.get_xdata()[::2], curves["time"])
    with pytest.raises(ValueError, match="Keep their draws"):
        pmc.plot_survival(curves.mean(["chain", "draw"]))


@pytest.mark.parametrize("size", [1, 2])
def test_loo_equals_leaving_out_by_quadrature(size):
    data = follow_up(3, rows=40)
    model, clusters, grid = cox_model(data, ["x"]), np.arange(40) // size, np.linspace(-2, 2, 41)

    def log_evidence(rows):
        return logsumexp([by_definition(rows, b * rows["x"]) - b**2 / 200 for b in grid])

    whole = log_evidence(data)
    wanted = [whole - log_evidence(data[clusters != c]) for c in np.unique(clusters)]
    found = pmc.loo(sample(model), model=model, clusters=clusters, progressbar=False)
    # A row that is in no risk set has nothing to predict.
    np.testing.assert_allclose(found.elpd_i, [x for x in wanted if abs(x) > 1e-9], atol=0.05)


@pytest.mark.slow
def test_calibration_undoes_copied_rows_in_coefficients_and_curves():
    once = lung()[["time", "event", "age", "female"]]
    copied, found = once.loc[once.index.repeat(4)], []
    for data, clusters in (once, None), (copied.reset_index(), copied.index.to_numpy()):
        model = cox_model(data, ["age", "female"], "breslow")
        model = pmc.calibrate(model, clusters=clusters, progressbar=False) if len(found) else model
        idata = sample(model)
        curves = pmc.survival_curves(
            idata, 60 * model["beta"][0], times=[180, 365], model=model, **QUIET
        )
        both = np.concatenate([idata["posterior"]["beta"], curves[:, :, 0]], axis=-1)
        found.append((both.mean(axis=(0, 1)), both.std(axis=(0, 1))))
    (mean, sd), (calibrated_mean, calibrated_sd) = found
    assert abs((calibrated_mean - mean) / sd).max() < 0.2
    np.testing.assert_allclose(calibrated_sd, sd, rtol=0.15)


def frailty_model(data, centre):
    with pm.Model() as model:
        frailty = pm.Normal("frailty", 0, pm.HalfNormal("tau"), shape=len(set(centre)))
        log_hazard = pm.Normal("b") * data["x"].to_numpy() + frailty[centre]
        clue = pmc.cox_partial("y", data["time"], event=data["event"], log_hazard=log_hazard)
        pmc.CompositePotential("pool", clue)
    return model


def test_frailties_within_the_clusters_are_not_calibrated():
    data, centre = follow_up(1, rows=200), np.arange(200) // 8
    with pytest.raises(ValueError, match="'frailty'"):
        pmc.calibrate(frailty_model(data, centre), clusters=centre, progressbar=False)


@pytest.mark.parametrize("dummies", [[3], range(1, 18)], ids=["one", "all"])
def test_the_effect_of_one_cluster_has_no_error(dummies):
    data = lung().dropna(subset="inst")
    centre = pd.factorize(data["inst"])[0]
    columns = {f"centre {k}": centre == k for k in dummies}
    model = cox_model(data.assign(**columns), ["age", "female", *columns])
    fit = pmc.godambe(model, clusters=centre, progressbar=False)
    assert fit.not_calibrated == tuple(fit.se.index[2:])
    if len(dummies) > 1:  # R's coxph gives these, before any correction for few clusters
        np.testing.assert_allclose(fit.se[:2] / [0.007238, 0.136467], 1.06, atol=0.06)
