"""Max-stable pairs against differences of their distribution functions."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_composite as pmc
from tests import reference
from tests.helpers import QUICK, log_likelihood, logp_and_gradient, sample

PAIRS = pmc.site_pairs(3)
MAXIMA = np.random.default_rng(0).gumbel(30, 5, size=(6, 3))
LOC = np.array([28.0, 30, 33])
FAMILIES = {
    "Brown-Resnick": {"semivariogram": np.array([0.3, 1.0, 4.0])},
    "Schlather": {"corr": np.array([0.8, 0.1, -0.5])},
    "extremal t": {"corr": np.array([0.8, 0.1, -0.5]), "df": 3.5},
}


def distribution(z1, z2, semivariogram=None, corr=None, df=1):
    """Of two unit Fréchet values."""

    def share(ratio):
        if corr is None:
            a = np.sqrt(2 * semivariogram)
            return stats.norm.cdf(a / 2 + np.log(ratio) / a)
        return stats.t.cdf((ratio ** (1 / df) - corr) * np.sqrt((df + 1) / (1 - corr**2)), df + 1)

    return np.exp(-share(z2 / z1) / z1 - share(z1 / z2) / z2)


def by_differences(maxima, shape, dependence, step=1e-2):
    def at(first, second):
        moved = maxima[:, PAIRS] + np.array([first, second]) * step
        z = -1 / stats.genextreme.logcdf(moved, -shape, LOC[PAIRS], 6)
        return first * second * distribution(z[..., 0], z[..., 1], **dependence)

    return np.log(sum(at(i, j) for i in (1, -1) for j in (1, -1)) / (2 * step) ** 2)


def terms(maxima, **options):
    clue = pmc.pairwise_max_stable("z", maxima, pairs=PAIRS, **{"loc": LOC, "scale": 6} | options)
    return pm.logp(clue.dist, clue.observed).eval(mode=QUICK)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [-0.15, 0, 1e-5, 0.3])
def test_density(family, shape):
    maxima = np.where(np.eye(6, 3), np.nan, MAXIMA)
    wanted = np.nan_to_num(by_differences(maxima, shape, FAMILIES[family]))
    assert_allclose(terms(maxima, shape=shape, **FAMILIES[family]), wanted, rtol=2e-4)


def model_of(family, maxima=MAXIMA, data=np.asarray):
    with pm.Model() as model:
        x = pm.Normal("x", [0, 6, 0, 1], shape=4)
        dependence = {k: value * x[3] for k, value in FAMILIES[family].items()}
        margins = {"loc": LOC + x[0], "scale": x[1], "shape": x[2]}
        clue = pmc.pairwise_max_stable("z", data(maxima), pairs=PAIRS, **margins, **dependence)
        pmc.CompositePotential("pool", clue, weights=1, normalize=False)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", [QUICK, pytest.param("JAX", marks=pytest.mark.slow)])
def test_gradient_at_shape_zero(family, mode):
    model, x = model_of(family, np.where(np.eye(6, 3), np.nan, MAXIMA)), np.array([0.5, 6, 0, 1.1])
    logp = model.compile_logp(mode=QUICK)
    wanted = [(logp({"x": x + h}) - logp({"x": x - h})) / 2e-6 for h in 1e-6 * np.eye(4)]
    value, gradient = logp_and_gradient(model, mode, x=x)
    assert_allclose([value, *gradient], [logp({"x": x}), *wanted], rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_far_tails_stay_finite(family):
    model = model_of(family, np.array([[0, 30, 3000.0], [900, 901, -20]]))
    for strength in (1, 1e-3) if family == "Brown-Resnick" else (1, 1.249):
        assert np.isfinite(np.hstack(logp_and_gradient(model, QUICK, x=[0, 6, 0, strength]))).all()
    assert log_likelihood(model, x=[0, 6, -0.1, 1]) == -np.inf  # beyond the upper end


@pytest.mark.parametrize("family", FAMILIES)
def test_draws_have_the_distribution_function(family):
    count = 20_000
    clue = pmc.pairwise_max_stable("z", np.ones((count, 3)), pairs=PAIRS, **FAMILIES[family])
    draws = pm.draw(clue.dist, random_seed=0, mode=QUICK)
    for limits in (0.7, 0.9), (1, 6), (8, 2), (1e9, 1):
        share, wanted = (
            (draws < limits).all(axis=-1).mean(axis=0),
            distribution(*limits, **FAMILIES[family]),
        )
        assert (abs(share - wanted) < 4 * np.sqrt(wanted * (1 - wanted) / count)).all()


def test_new_data():
    model = model_of("Schlather", MAXIMA[:2], lambda x: pm.Data("data", x))
    pm.set_data({"data": MAXIMA}, model)
    wanted = by_differences(MAXIMA, 0.1, FAMILIES["Schlather"]).sum()
    assert log_likelihood(model, x=[0, 6, 0.1, 1]) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("either `semivariogram`", {}),
        ("either `semivariogram`", {"semivariogram": 1, "df": 2}),
        ("sites 'a', 'c' has a semivariogram of 0", {"semivariogram": [1, 0, 1]}),
        ("sites 'b', 'c' has a correlation of 1", {"corr": [0, 0, 1]}),
        ("at 'b', `scale` is not positive", {"corr": 0, "scale": [1, 0, 1]}),
        ("at 'c', a value lies outside", {"corr": 0, "loc": [0, 0, 99]}),
        (r"`corr` of clue 'z' has shape \(2,\)", {"corr": [0, 0]}),
    ],
)
def test_bad_input_is_named(message, options):
    with pytest.raises(ValueError, match=message):
        pmc.pairwise_max_stable(
            "z", pd.DataFrame(MAXIMA, columns=list("abc")), pairs=PAIRS, **options
        )


@pytest.mark.slow
def test_swiss_rainfall():
    wanted = reference.answers("designs")["brown_resnick"]["exact"]
    fit = pmc.godambe(reference.brown_resnick_model(), small_sample=False, progressbar=False)
    assert_allclose(fit.estimate, wanted["estimate"], rtol=1e-4)
    assert_allclose(fit.se, wanted["se"], rtol=2e-3)
    assert fit.log_likelihood == pytest.approx(wanted["log_likelihood"], abs=1e-3)


@pytest.mark.slow
def test_a_calibrated_posterior_has_the_sandwichs_spread():
    # Smith's process on a line, from storms with a normal profile.
    rng, x = np.random.default_rng(0), np.arange(6.0)
    centres, sizes = (
        rng.uniform(-5, 10, (150, 400, 1)),
        15 / rng.exponential(size=(150, 400, 1)).cumsum(1),
    )
    maxima, pairs = np.log((sizes * stats.norm.pdf(x, centres, 1.5)).max(axis=1)), pmc.site_pairs(x)
    with pm.Model():
        gamma = (np.diff(x[pairs])[:, 0] / pm.LogNormal("width")) ** 2 / 2
        margins = {"loc": pm.Normal("loc"), "shape": 0}
        clue = pmc.pairwise_max_stable("z", maxima, pairs=pairs, semivariogram=gamma, **margins)
        pmc.CompositePotential("pool", clue)
        calibrated = pmc.calibrate(small_sample=False, progressbar=False)
    idata = sample(calibrated)
    for name, truth in {"width": 1.5, "loc": 0}.items():
        draws = idata["posterior"][name]
        assert draws.std() == pytest.approx(calibrated.godambe.se[name], rel=0.12)
        assert abs(draws.mean() - truth) < 4 * draws.std()
    forward = pm.sample_posterior_predictive(idata.isel(draw=[0]), calibrated, progressbar=False)
    assert forward["posterior_predictive"]["z"].shape == (2, 1, 150, 15, 2)


def stations(shape, loc, scale, years=40):
    """Give maxima at three stations, two of which share all their storms."""
    rng = np.random.default_rng(0)
    return stats.genextreme.rvs(-shape, loc, scale, (years, 2), random_state=rng)[:, [0, 0, 1]]


@pytest.mark.parametrize(
    ("maxima", "free", "message"),
    [
        (stations(0.1, 40, 10), [], "far from their GEV margins"),
        (stations(0.1, 40, 10, years=6), [], "far from their GEV margins"),
        (stations(0.1, 40, 10) / 25.4, [], "far from their GEV margins"),
        (stats.rankdata(stations(0, 0, 1), axis=0) / 41, [], "far from their GEV margins"),
        (stations(0.1, 40, 10), ["scale", "shape"], "`loc` is 1"),
        (stations(0.1, 40, 10), ["loc", "shape"], "`scale` is 1"),
        (stations(0.1, 40, 10), ["loc", "scale"], "`shape` is 1"),
    ],
)
def test_margins_that_the_data_rule_out_are_refused(maxima, free, message):
    with pm.Model(), pytest.raises(ValueError, match=message):
        pmc.pairwise_max_stable(
            "z", maxima, pairs=PAIRS, corr=0.5, **{key: pm.LogNormal(key) for key in free}
        )


@pytest.mark.parametrize("years", [1, 16, 2000])
def test_margins_that_fit_are_taken(years):
    options = {"pairs": PAIRS, "corr": 0.5}
    rain = stations(0.1, 40, 10, years)
    pmc.pairwise_max_stable("z", rain, loc=41, scale=11, shape=0, **options)
    with pm.Model():
        free = pm.LogNormal("free")
        for margins in {}, {"loc": free}, {"shape": free}:
            pmc.pairwise_max_stable("z", stations(1, 1, 1, years), **margins, **options)
