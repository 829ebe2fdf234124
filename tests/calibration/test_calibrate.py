"""Calibrated models and corrected draws, against the sandwich and against closed forms."""

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp

import pymc_composite as pmc
from tests.helpers import QUICK, assert_moments, log_likelihood, sample, snapshot

rng = np.random.default_rng(0)
Z = 1 + rng.normal(size=(80, 1)) + rng.normal(0, 0.5, (80, 4))
VARIANCE = ((Z - Z.mean()).sum(axis=1) ** 2).sum() / Z.size**2


def calibrate(model=None, **options):
    """To the plain sandwich. `test_few_clusters.py` has its corrections."""
    return pmc.calibrate(model, progressbar=False, small_sample=False, **options)


def two_parameters():
    with pm.Model() as model:
        mu, sd = pm.Normal("mu", 0, 10, initval=1.0), pm.HalfNormal("sd", 10)
        pm.Deterministic("ratio", mu / sd)
        clue = pmc.Clue("z", pm.Normal.dist(mu, sd), pm.Data("data", Z), clue_axis=1)
        pmc.CompositePotential("pool", clue, weights=1, normalize=False)
    return model


@pytest.fixture(scope="module")
def plain():
    model = two_parameters()
    return model, sample(model)


@pytest.fixture(scope="module")
def stretched():
    model = calibrate(two_parameters())
    return model, sample(model)


@pytest.mark.parametrize("method", ["magnitude", "curvature"])
@pytest.mark.slow
def test_an_informative_prior_is_untouched_and_loo_scores_without_calibration(method):
    with pm.Model() as model:
        clue = pmc.Clue("z", pm.Normal.dist(pm.Normal("mu", 0, 0.2), 1), Z, clue_axis=1)
        pmc.CompositePotential("pool", clue, weights=1, normalize=False)
    before, new = snapshot(model), calibrate(model, method=method)
    assert snapshot(model) == before
    assert log_likelihood(model, mu=0) == pytest.approx(stats.norm.logpdf(Z).sum())
    idata, variance = sample(new), 1 / (25 + 1 / VARIANCE)
    mean = variance * Z.mean() / VARIANCE
    assert_moments(idata["posterior"]["mu"], mean, variance)

    grid, power = np.linspace(0, 2, 2001)[:, None, None], 1 / VARIANCE / Z.size
    read_at = grid if method == "magnitude" else Z.mean() + power**0.5 * (grid - Z.mean())
    fitted = stats.norm.logpdf(Z, read_at).sum(axis=-1) * (power if method == "magnitude" else 1)
    without = stats.norm.logpdf(grid[..., 0], mean, variance**0.5) - fitted
    exact = logsumexp(without + stats.norm.logpdf(Z, grid).mean(-1), 0) - logsumexp(without, 0)
    pm.compute_log_likelihood(idata, model=new, progressbar=False)
    given = new if method == "curvature" else None
    found = pmc.loo(idata, model=given, pointwise=True, progressbar=False)
    np.testing.assert_allclose(found.elpd_i, exact, atol=0.03)


def test_the_magnitude_may_exceed_one():
    with pm.Model():
        pm.Normal("z", pm.Flat("mu"), 5, observed=Z)
        new = calibrate(method="magnitude")
    assert new.godambe.magnitude == pytest.approx(25 / VARIANCE / Z.size)
    assert new.godambe.magnitude > 1


def test_the_check_tells_a_calibrated_fit_from_a_plain_one(plain, stretched):
    with pytest.warns(pmc.CompositeWarning, match=r"'mu', 'sd' is 0\.5.* times the sandwich"):
        assert not pmc.check_calibration(plain[1], plain[0], progressbar=False)["agree"].any()
    table = pmc.check_calibration(stretched[1], stretched[0])
    assert (abs(table["sd"] - table["se"]) < 4 * table["sd_mcse"]).all()
    assert table.loc["mu", "se"] == pytest.approx(VARIANCE**0.5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # ArviZ divides by the variance
def test_a_stuck_chain_does_not_pass_the_check(stretched):
    stuck = az.from_dict({"posterior": {"mu": np.ones((2, 100)), "sd": np.ones((2, 100))}})
    with pytest.warns(pmc.CompositeWarning, match="is 0 times"):
        assert not pmc.check_calibration(stuck, stretched[0])["agree"].any()


def test_a_calibrated_model_draws_and_pickles_as_a_plain_one(stretched):
    model, idata = stretched
    assert list(az.summary(idata).index) == ["mu", "sd", "ratio"]
    fixed = idata["posterior"].to_dataset()[["mu", "sd"]] * 0 + 5
    drawn = pm.sample_posterior_predictive(fixed, model, random_seed=0, progressbar=False)
    assert_moments(drawn["posterior_predictive"]["z"][..., 0, 0], 5, 25)
    copy = cloudpickle.loads(cloudpickle.dumps(model))
    point = {"mu": 0.9, "sd_log__": 0.1}
    assert log_likelihood(copy, **point) == log_likelihood(model, **point)
    for other in Z[::-1], Z + 1e-13, Z[:40], np.r_[Z, Z]:
        copy.set_data("data", other)
        with pytest.raises(ValueError, match="Calibrate it again"):
            log_likelihood(copy, **point)


@pytest.mark.parametrize("function", [pmc.log_evidence, pmc.godambe, pmc.calibrate])
def test_a_calibrated_model_is_refused(stretched, function):
    with pytest.raises(ValueError, match="is calibrated"):
        function(stretched[0], progressbar=False)


@pytest.mark.slow
def test_constrained_parameters_hyperpriors_potentials_and_censoring():
    counts = np.random.default_rng(2).multinomial(2, [0.7, 0.2, 0.1], 80) * 4
    with pm.Model() as model:
        p = pm.Dirichlet("p", pm.HalfNormal("strength") * np.ones(3))
        low = pm.Uniform("low", -3, 3)
        pm.Multinomial("counts", 8, p, observed=counts)
        pm.Censored("z", pm.Normal.dist(low), None, 2, observed=np.minimum(Z[:, 0], 2))
        pm.Potential("more", -((Z[:, 1] - low) ** 2) / 2)
    new = calibrate(model, potentials="likelihood")
    data = new.compile_fn(new.datalogp, inputs=new.value_vars, mode=QUICK, on_unused_input="ignore")
    prior = [m.compile_fn(m.varlogp, mode=QUICK) for m in (model, new)]
    rng = np.random.default_rng(3)
    for _ in range(20):
        point = {k: v + rng.normal(0, 5, v.shape) for k, v in model.initial_point().items()}
        assert np.isfinite(data(point))
        assert prior[0](point) == prior[1](point)

    # Along `low`, it falls as a normal likelihood with the sandwich's precision would.
    fit = new.godambe
    shares, step = np.log(fit.estimate.to_numpy()[:3]), 1e-3
    heights = [
        data(point | {"p_simplex__": (shares - shares.mean())[:2], "low_interval__": logit})
        for x in fit.estimate["low"] + np.array([-step, 0, step])
        for logit in [np.array(np.log((3 + x) / (3 - x)))]
    ]
    precision = np.linalg.inv(fit.covariance.iloc[1:, 1:])[-1, -1]
    assert -np.diff(heights, 2)[0] / step**2 == pytest.approx(precision, rel=1e-3)


def test_the_open_faced_sandwich_corrects_existing_draws(plain):
    model, idata = plain
    wider = pmc.open_faced_sandwich(idata, model, small_sample=False, progressbar=False)
    posterior = wider["posterior"]
    assert_moments(posterior["mu"], Z.mean(), VARIANCE)
    np.testing.assert_allclose(posterior["ratio"], posterior["mu"] / posterior["sd"])
    assert pmc.check_calibration(wider, model, progressbar=False)["agree"].all()
    assert idata["posterior"]["mu"].std() < 0.6 * VARIANCE**0.5
    with pytest.raises(ValueError, match="corrected after sampling"):
        pmc.loo(wider, model=model)
    with pytest.raises(ValueError, match="calibrated already"):
        pmc.open_faced_sandwich(wider, model)


def conjugate(prior_mean, prior_sd, copies):
    """Exact draws of a mean, from data that are given so many times."""
    z = np.tile(Z[:, :1], copies)
    with pm.Model() as model:
        pm.Normal("z", pm.Normal("mu", prior_mean, prior_sd), Z[:, 0].std(), observed=z)
    precision = z.size / Z[:, 0].var() + prior_sd**-2
    mean = (z.sum() / Z[:, 0].var() + prior_mean / prior_sd**2) / precision
    draws = np.random.default_rng(0).normal(mean, precision**-0.5, (2, 1000))
    return az.from_dict({"posterior": {"mu": draws}}), model


# In the last two the prior is weak beside the copies, and strong beside the sandwich.
@pytest.mark.parametrize("case", [(1, 0.02, 4), (1, 0.12, 25), (-3, 0.6, 25)])
def test_the_open_faced_sandwich_refuses_a_prior_that_matters(case):
    with pytest.raises(ValueError, match=r"prior .*`pmc\.calibrate`"):
        pmc.open_faced_sandwich(*conjugate(*case), progressbar=False)


def test_the_open_faced_sandwich_takes_a_mild_prior():
    wider = pmc.open_faced_sandwich(*conjugate(0, 2, 25), small_sample=False, progressbar=False)
    precision = 80 / Z[:, 0].var() + 1 / 4
    mean = Z[:, 0].sum() / Z[:, 0].var() / precision
    assert_moments(wider["posterior"]["mu"], mean, 1 / precision)
