"""Log-likelihoods by replicate and by clue, and cross-validation, on sampled fits."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pymc_composite as pmc
from pymc_composite.model.record import constants_of
from tests.helpers import sample

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(20, 1)) + RNG.normal(0, 0.3, size=(20, 3))
Z[2, 1] = np.nan
W = np.array([0.5, 1.5, 1.0])


def build(weights=lambda: W, z=Z, extra=None):
    with pm.Model(coords={"patient": [f"p{i}" for i in range(len(z))]}) as model:
        dist = pm.Normal.dist(pm.Normal("mu"), 1)
        clues = [
            pmc.Clue("pair", dist, z[:, :2].T, dims=("side", "patient"), clue_axis=0),
            pmc.Clue("single", dist, z[:, 2], dims="patient"),
        ]
        pmc.CompositePotential("pool", clues, weights(), normalize=False)
        if extra is not None:
            pm.Normal("extra", model["mu"], 1, observed=Z[:, 0], **extra)
    return model


def terms(idata):
    return np.nan_to_num(stats.norm.logpdf(Z, idata.posterior["mu"].to_numpy()[..., None, None]))


@pytest.fixture(scope="module", params=["from the model", "stored"])
def fit(request):
    model = build()
    idata = sample(model, draws=4000)
    if request.param == "stored":
        return pm.compute_log_likelihood(idata, model=model, progressbar=False), {}
    return idata, {"model": model, "progressbar": False}


def test_loo_matches_refitting_without_each_replicate(fit):
    idata, options = fit
    grid = np.linspace(-3, 3, 4001)
    fitted = np.nan_to_num(stats.norm.logpdf(Z, grid[:, None, None])) @ W
    without = np.exp(stats.norm.logpdf(grid)[:, None] + fitted.sum(1, keepdims=True) - fitted)
    exact = np.log((without * np.exp(fitted / W.sum())).sum(0) / without.sum(0))

    result = pmc.loo(idata, pointwise=True, **options)
    assert result.elpd_i.dims == ("patient",)
    # A score moves by its slope in mu times the error of mu's mean, inflated by the ratios.
    slope = np.nanmax(abs(Z - np.nanmean(Z)))
    assert_allclose(result.elpd_i, exact, atol=4 * 1.5 * slope * az.mcse(idata)["mu"].item())
    assert abs(result.elpd - exact.sum()) < 0.2 * result.p  # far from the in-sample score
    assert len(az.compare({"a": result, "b": result})) == 2


def test_weighted_and_unweighted_log_likelihoods_are_distinct(fit):
    idata, options = fit
    weighted = pmc.replicate_log_likelihood(idata, **options)
    plain = pmc.replicate_log_likelihood(idata, weighted=False, **options)
    assert_allclose(weighted, terms(idata) @ W)
    assert_allclose(plain, terms(idata).sum(-1))
    assert weighted.name != plain.name
    assert plain["patient"][3] == "p3"


def test_contributions(fit):
    idata, options = fit
    table = pmc.clue_contributions(idata, **options)
    assert list(table.index) == ["pair[0]", "pair[1]", "single"]
    by_clue = terms(idata).sum(2)
    assert_allclose(table["unweighted"], by_clue.mean((0, 1)))
    assert_allclose(table["contribution"], by_clue.mean((0, 1)) * W)
    assert_allclose(table["mcse"].iloc[2], az.mcse(by_clue[..., 2]))


def test_unweighted_terms_of_a_zero_weight_need_the_model():
    model = build(lambda: {"single": 2 * pm.Data("w", 0.5)})
    idata = pm.compute_log_likelihood(sample(model), model=model, progressbar=False)
    assert_allclose(pmc.clue_contributions(idata)["weight"], [0, 0, 1])
    with pytest.raises(ValueError, match="Pass `model=`"):
        pmc.replicate_log_likelihood(idata, weighted=False)
    plain = pmc.replicate_log_likelihood(idata, weighted=False, model=model, progressbar=False)
    assert_allclose(plain, terms(idata).sum(-1))

    model.set_data("w", 0.7)
    with pytest.raises(ValueError, match="'w' is not what these draws were fitted to"):
        pmc.replicate_log_likelihood(idata, weighted=False, model=model)


def test_ordinary_data_joins_a_replicate_only_when_that_is_clear():
    unnamed, named = build(extra={}), build(extra={"dims": "patient"})
    idata = sample(unnamed)
    with pytest.raises(ValueError, match="'pool', 'extra' share their replicates"):
        pmc.loo(idata, model=unnamed)
    with unnamed:
        assert_allclose(pmc.replicate_log_likelihood(idata, var_names="pool"), terms(idata) @ W)
    with named:
        idata = sample(named)
        assert_allclose(pmc.replicate_log_likelihood(idata), terms(idata) @ (W + np.eye(3)[0]))


def test_loo_skips_a_replicate_with_no_data_and_refuses_other_data():
    z = Z.copy()
    z[5] = np.nan
    model = build(z=z)
    idata = sample(model)
    assert pmc.loo(idata, model=model, progressbar=False).n_data_points == 19
    with pytest.raises(ValueError, match="'pair', 'single' is not what"):
        pmc.loo(idata, model=build())


@pytest.mark.slow
def test_draws_go_by_label_and_those_of_a_larger_model_are_refused():
    z, mu = np.array([[1.0, 5.0], [2.0, 7.0]]), np.random.default_rng(0).normal(size=(1, 4, 2))
    with pm.Model(coords={"site": ["a", "b"]}) as model:
        pm.Normal("z", pm.Normal("mu", dims="site"), observed=z)
    idata = az.from_dict(
        {"posterior": {"mu": mu[..., ::-1]}, "observed_data": {"z": z}},
        coords={"site": ["b", "a"]},
        dims={"mu": ["site"]},
    )
    result = pmc.replicate_log_likelihood(idata, model=model, progressbar=False)
    assert_allclose(result, stats.norm.logpdf(z, mu[..., None, :]).sum(axis=-1))

    idata["posterior"]["slope"] = idata["posterior"]["mu"]
    with pytest.raises(ValueError, match="'slope', which the model does not"):
        pmc.replicate_log_likelihood(idata, model=model, progressbar=False)


def line(x, family=pm.Normal):
    with pm.Model() as model:
        family("z", pm.Normal("a") + pm.Normal("b") * x, pm.HalfNormal("scale"), observed=Z[:, 0])
    return model


@pytest.mark.parametrize("sampler", ["nutpie", "pymc", "numpyro"])
@pytest.mark.slow
def test_draws_of_another_model_with_the_same_names_are_refused(sampler):
    model = line(Z[:, 2])
    idata = sample(model, nuts_sampler=sampler, draws=400).sel(draw=slice(50, None, 2))
    idata["posterior"]["sum"] = idata["posterior"]["a"] + idata["posterior"]["b"]
    assert pmc.replicate_log_likelihood(idata, model=model, progressbar=False).shape[-1] == 20
    del idata["posterior"]["sum"]
    for other in line(Z[::-1, 2]), line(Z[:, 2], pm.Laplace):
        for function in pmc.loo, pmc.check_calibration, pmc.open_faced_sandwich:
            with pytest.raises(ValueError, match="not this model's"):
                function(idata, model=other, progressbar=False)


def test_one_field_has_no_replicate_to_leave_out():
    with pm.Model() as model:
        cov, places = pm.gp.cov.Matern32(1, 3), np.arange(20.0)
        clue = pmc.vecchia_normal("z", Z[:, 0], locations=places, mu=pm.Normal("mu"), cov=cov)
        pmc.CompositePotential("pool", clue)
    groups = {"posterior": {"mu": np.zeros((2, 50))}, "observed_data": {"z": Z[:, 0]}}
    with pytest.raises(ValueError, match=r"one field.*`pmc\.krige`"):
        pmc.loo(az.from_dict(groups), model=model)
    recorded = az.from_dict(groups)
    recorded["constant_data"] = constants_of(model)
    with pytest.raises(ValueError, match="one field"):
        pmc.loo(recorded)


def test_a_log_density_is_refused_once_its_data_have_changed():
    with pm.Model() as model:
        logp = pm.logp(pm.Normal.dist(pm.Normal("mu"), 1), pm.Data("z", Z[:, 0]))
        pmc.CompositePotential("pool", pmc.Clue.from_logp("clue", logp))
    idata = sample(model)
    assert pmc.loo(idata, model=model, progressbar=False).n_data_points == len(Z)
    for other in Z[:, 0] + 1, Z[::-1, 0]:
        pm.set_data({"z": other}, model=model)
        with pytest.raises(ValueError, match="not what these draws were fitted to"):
            pmc.loo(idata, model=model, progressbar=False)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_imputed_cells_are_not_taken_for_replicates():
    with pm.Model() as model:
        pm.Normal("z", pm.Normal("mu"), 1, observed=Z)
    with pytest.raises(ValueError, match="Declare it as a `Clue`"):
        pmc.loo(sample(model, draws=100), model=model, progressbar=False)


@pytest.mark.parametrize("dims", [["draw"], ["sample"], ["draw", "chain"]])
def test_other_sample_dims_change_nothing(fit, dims):
    idata, options = fit
    wanted = pmc.loo(idata, **options).elpd
    with az.rc_context({"data.sample_dims": dims}):
        assert pmc.loo(idata, **options).elpd == wanted


def test_long_data_leave_out_the_clusters_that_wide_data_have_as_rows(tmp_path):
    z = np.random.default_rng(1).normal(size=(40, 1)) + np.random.default_rng(2).normal(
        size=(40, 3)
    )
    child, fits = np.tile(np.arange(40), 3), []
    for observed, clusters in (z, None), (z.T.ravel(), child):
        with pm.Model():
            pm.Normal("z", pm.Normal("mu"), 1.4, observed=observed)
            model = pmc.calibrate(clusters=clusters, method="magnitude", progressbar=False)
        fits.append(pm.compute_log_likelihood(sample(model), model=model, progressbar=False))
    fits[1].to_netcdf(tmp_path / "fit.nc")
    wide, long = (
        pmc.loo(x, pointwise=True) for x in (fits[0], xr.load_datatree(tmp_path / "fit.nc"))
    )
    assert_allclose(long.elpd_i, wide.elpd_i, atol=0.05)
    assert pmc.loo(fits[1], clusters=range(120)).n_data_points == 120
    named = pmc.loo(fits[1], clusters=[f"child {i}" for i in child], pointwise=True)
    assert named.elpd_i.sel(cluster="child 7") == long.elpd_i[7]
