"""PyMC's and ArviZ's usual workflow, on a pool whose posterior is known."""

import subprocess
import sys

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pymc_composite as pmc
from tests.helpers import assert_moments, log_likelihood, sample

Z = np.random.default_rng(0).normal(1, 1, size=(6, 2))
W = np.array([0.25, 0.75])


def posterior(z=Z, weights=W):
    precision = 1 + len(z) * np.sum(weights)
    return (z @ weights).sum() / precision, 1 / precision


def build(normalize=None):
    with pm.Model(coords={"visit": ["v1", "v2"]}) as model:
        z = pm.Data("data", Z, dims=("patient", "visit"))
        clue = pmc.Clue("z", pm.Normal.dist(pm.Normal("mu"), 1), z, clue_axis="visit")
        pmc.CompositePotential("pool", clue, pm.Data("w", W, dims="visit"), normalize=normalize)
    return model


@pytest.fixture(scope="module")
def idata():
    return sample(build())


@pytest.mark.parametrize(
    "options",
    [
        {"nuts_sampler": "nutpie"},
        {"nuts_sampler": "pymc"},
        {"nuts_sampler": "nutpie", "backend": "jax"},
        {"nuts_sampler": "numpyro", "nuts": {"chain_method": "vectorized"}},
    ],
    ids=str,
)
def test_every_nuts_finds_the_posterior_and_records_the_pool(options):
    model = build()
    idata = sample(model, **options)
    assert_moments(idata.posterior["mu"], *posterior())
    assert_allclose(pmc.clue_contributions(idata, model=model, progressbar=False)["weight"], W)


def test_smc():
    idata = pm.sample_smc(2000, model=build(), chains=2, cores=1, random_seed=1, progressbar=False)
    mean, variance = posterior()
    # Resampling repeats particles, so allow for a quarter of the nominal sample size.
    assert abs(idata.posterior["mu"].mean() - mean) < 4 * np.sqrt(variance / 1000)


def test_find_map():
    point = pm.find_MAP(model=build(), progressbar=False, jitter=False, return_inferencedata=True)
    assert_allclose(point.posterior["mu"], posterior()[0], atol=1e-5)


def test_advi():
    fit = pm.fit(20_000, model=build(), random_seed=1, progressbar=False)
    mean, variance = posterior()
    # The last stochastic steps leave noise of about a tenth of the posterior sd.
    assert_allclose(fit.mean.eval(), mean, atol=0.3 * np.sqrt(variance))
    assert_allclose(fit.std.eval(), np.sqrt(variance), rtol=0.2)


def test_prior_predictive_draws_each_cell_from_its_own_distribution():
    draws = pm.sample_prior_predictive(2000, build(), random_seed=1).prior_predictive["z"]
    assert draws.dims == ("chain", "draw", "patient", "visit")
    assert_moments(draws[..., 0, 0], 0, 2)
    assert_moments(draws[..., 0, 0] - draws[..., 1, 1], 0, 2)


def test_set_data_with_a_new_length(idata):
    model = build()
    model.set_data("data", Z[:4])
    assert_allclose(log_likelihood(model, mu=0), (stats.norm.logpdf(Z[:4]) @ W).sum())
    new = pm.sample_posterior_predictive(idata, model, random_seed=1, progressbar=False)
    assert new.posterior_predictive["z"].shape[2:] == (4, 2)


def test_new_weights_need_no_recompiling_and_are_checked():
    model = build(normalize=True)
    compiled = model.compile_fn(model.observedlogp)
    for weights in ([3.0, 1.0], [0.0, 2.0]):
        model.set_data("w", weights)
        expected = (stats.norm.logpdf(Z) @ weights).sum() / sum(weights)
        assert_allclose(compiled({"mu": 0.0}), expected)
    model.set_data("w", [2.0, -1.0])
    with pytest.raises(ValueError, match="weights of 'pool' must be finite, not negative"):
        compiled({"mu": 0.0})
    with pytest.raises(ValueError, match="weights of 'pool' must be finite, not negative"):
        sample(model, nuts_sampler="pymc")


def test_set_data_cannot_truncate_counts():
    with pm.Model() as model:
        clue = pmc.Clue("z", pm.Poisson.dist(pm.Flat("mu")), pm.Data("data", [1.0, 2.0]))
        pmc.CompositePotential("pool", clue)
    model.set_data("data", [1.0, 2.5])
    with pytest.raises(ValueError, match="'z' is discrete"):
        log_likelihood(model, mu=1)


def test_do_and_observe():
    fixed = pm.do(build(), {"mu": 5.0})
    draws = pm.sample_prior_predictive(2000, fixed, random_seed=1).prior_predictive["z"]
    assert_moments(draws[..., 0, 0], 5, 1)
    other = pm.observe(build(), {"z": Z + 1})
    assert_allclose(log_likelihood(other, mu=0), (stats.norm.logpdf(Z + 1) @ W).sum())


def test_a_pickled_model_works_in_a_fresh_process():
    code = (
        "import pickle, sys; model = pickle.load(sys.stdin.buffer); "
        "print(model.compile_fn(model.observedlogp, mode='FAST_COMPILE')({'mu': 0.0}))"
    )
    run = subprocess.run(
        [sys.executable, "-c", code], input=cloudpickle.dumps(build()), capture_output=True
    )
    assert run.returncode == 0, run.stderr.decode()
    assert_allclose(float(run.stdout), (stats.norm.logpdf(Z) @ W).sum())


def test_summary_shows_the_parameters_alone(idata):
    assert list(az.summary(idata).index) == ["mu"]


def test_psense_sees_the_weighted_likelihood_once(idata):
    with build():
        idata = pm.compute_log_likelihood(idata.copy(), progressbar=False)
        pm.stats.compute_log_prior(idata, progressbar=False)
        pmc.loo(idata)
    by_hand = idata.copy()
    terms = stats.norm.logpdf(Z, idata.posterior["mu"].to_numpy()[..., None, None]) * W
    by_hand["log_likelihood"] = idata.log_likelihood.to_dataset().copy(data={"z": terms})
    assert_allclose(
        az.psense(idata, group="likelihood")["mu"], az.psense(by_hand, group="likelihood")["mu"]
    )


def test_netcdf_round_trip_needs_no_model(idata, tmp_path):
    model = build()
    expected = pmc.loo(idata, model=model, progressbar=False)
    pm.compute_log_likelihood(idata.copy(), model=model, progressbar=False).to_netcdf(
        tmp_path / "fit.nc"
    )
    loaded = xr.load_datatree(tmp_path / "fit.nc")
    assert_allclose(pmc.loo(loaded).elpd, expected.elpd)
    assert pmc.clue_contributions(loaded)["weight"].to_dict() == {"z[v1]": 0.25, "z[v2]": 0.75}
