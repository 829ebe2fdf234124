"""A latent field's density against the exact Gaussian process, and the input that it takes."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pymc.gp import cov as kernels
from scipy import stats
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist

import pymc_composite as pmc
from pymc_composite._data import memory
from pymc_composite.likelihoods.fields.latent_variable import LATENT_JITTER
from pymc_composite.likelihoods.fields.variable import FieldParameters
from tests.helpers import QUICK, snapshot

RNG = np.random.default_rng(0)
XY, X = RNG.uniform(size=(12, 2)), RNG.normal(size=12)
Y = RNG.poisson(4, 12).astype(float)
F = RNG.normal(1.3, 0.4, 12)
FIXED = {"mu": 1.0, "cov": 0.5 * kernels.Matern32(2, 0.4)}


def counts(f):
    return pm.Poisson.dist(pm.math.exp(f))


def matern(one, other, length=0.4, variance=0.5):
    lags = np.sqrt(3) * cdist(one, other) / length
    return variance * (1 + lags) * np.exp(-lags)


def prior_matrix(xy=XY, length=0.4, variance=0.5):
    return matern(xy, xy, length, variance) + LATENT_JITTER * variance * np.eye(len(xy))


def add_field(observed=Y, name="y", **options):
    defaults = FIXED | {"dist": counts, "locations": XY}
    return pmc.vecchia_latent(name, observed, **defaults | options)


def pooled(observed=Y, **options):
    with pm.Model() as model:
        pmc.CompositePotential("pool", add_field(observed, **options))
    return model


@pytest.fixture(scope="module")
def free_model():
    """Parameters in the mean, the kernel and the distribution, and fewer neighbours than places."""
    with pm.Model() as model:
        cov = pm.HalfNormal("sd") ** 2 * kernels.Matern32(2, pm.LogNormal("ls", -1))
        mu, shift = pm.Normal("slope") * X, pm.Normal("shift")
        clue = add_field(dist=lambda f: counts(f + shift), mu=mu, cov=cov, nearest=4)
        pmc.CompositePotential("pool", clue)
    return model


def terms_at(model, field, mean=1.0):
    """The log prior of the field and the terms of the likelihood, at the field's own values."""
    plain = pm.model.transform.conditioning.remove_value_transforms(model)
    terms = plain.logp([plain["y_residual"], plain["y"]], sum=False)
    return plain.compile_fn(terms, inputs=plain.value_vars, mode=QUICK)(
        {"y_residual": field - mean}
    )


def flat_functions(model, mode=None):
    """The log density with its gradient, and the field, as functions of one vector."""
    start = model.initial_point()
    ends = np.cumsum([x.size for x in start.values()])
    (field,) = model.replace_rvs_by_values([model["y_field"]])
    outputs = [model.logp(), model.dlogp(), field]
    function = model.compile_fn(outputs, inputs=model.value_vars, mode=mode)

    def evaluate(x):
        pieces = zip(start.items(), np.split(x, ends[:-1]), strict=True)
        return function({key: piece.reshape(like.shape) for (key, like), piece in pieces})

    return evaluate, np.random.default_rng(1).normal(0, 0.5, ends[-1])


def test_with_every_neighbour_the_prior_is_exact():
    prior, terms = terms_at(pooled(), F)
    assert_allclose(prior, stats.multivariate_normal(np.ones(12), prior_matrix()).logpdf(F))
    assert_allclose(terms, stats.poisson(np.exp(F)).logpmf(Y))


def test_with_few_neighbours_the_prior_is_that_of_vecchia_normal():
    options = {"locations": XY, "nugget": 0.5 * LATENT_JITTER, "nearest": 3}
    expected = pm.logp(pmc.vecchia_normal("f", F, **FIXED, **options).dist, F).sum()
    assert_allclose(terms_at(pooled(nearest=3), F)[0], expected.eval(mode=QUICK))


def test_the_sampled_density_has_the_jacobian_of_the_map_to_the_field():
    model = pooled(nearest=4)
    evaluate, z = flat_functions(model, QUICK)
    value, _, field = evaluate(z)
    jacobian = np.array([evaluate(z + step)[2] - field for step in np.eye(12)])  # the map is linear
    expected = sum(x.sum() for x in terms_at(model, field)) + np.linalg.slogdet(jacobian)[1]
    assert_allclose(value, expected)
    rv = model["y_residual"]
    back = model.rvs_to_transforms[rv].forward(pt.constant(field - 1), *rv.owner.inputs)
    assert_allclose(back.eval(mode=QUICK), z)


@pytest.mark.parametrize("mode", [QUICK, pytest.param("JAX", marks=pytest.mark.slow)])
def test_the_gradient_is_that_of_differences(free_model, mode):
    evaluate, point = flat_functions(free_model, mode)
    expected = approx_fprime(point, lambda x: float(evaluate(x)[0]), 1e-7)
    assert_allclose(evaluate(point)[1], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_jax_differentiates_the_density_itself(free_model):
    jax = pytest.importorskip("jax")
    from pymc.sampling.jax import get_jaxified_logp

    evaluate, point = flat_functions(free_model, QUICK)
    gradient = jax.grad(get_jaxified_logp(free_model))([*point[:4], point[4:]])
    assert_allclose(np.hstack(gradient), evaluate(point)[1])


@pytest.mark.parametrize("level", [-1, 1.5, 6])
def test_the_coordinates_are_nearly_standard_normal_under_the_posterior(level):
    """Then the gradient is -z. The prior's own coordinates miss that by a factor of hundreds."""
    rng = np.random.default_rng(2)
    xy = rng.uniform(size=(200, 2))
    f = rng.multivariate_normal(np.full(200, level), prior_matrix(xy))
    evaluate, _ = flat_functions(pooled(rng.poisson(np.exp(f)), locations=xy, mu=level), QUICK)
    z = rng.normal(size=200)
    assert np.std(evaluate(z)[1] + z) < 0.5


def test_forward_draws_have_the_prior_covariance():
    count = 4000
    draws = pm.draw(pooled()["y_field"], count, random_seed=0, mode=QUICK)
    whitened = np.linalg.solve(np.linalg.cholesky(prior_matrix()), (draws - 1).T)
    assert abs(whitened.mean(axis=1)).max() < 4 / np.sqrt(count)
    assert abs(np.cov(whitened) - np.eye(12)).max() < 4 * np.sqrt(2 / count)


def test_rows_share_places_with_covariates_exposures_and_gaps():
    place = np.array([0, 1, 1, 2, 3, 0, 4, 4, 4, 5, 6, 6])
    exposure, y, mu = np.arange(1, 13) / 4, Y.copy(), X.copy()
    y[[2, 9]] = np.nan  # one of two rows at a place, and a whole place
    model = pooled(y, locations=XY[place], mu=mu, dist=lambda f: counts(f + np.log(exposure)))
    assert model.coords["y_place"] == (0, 1, 3, 4, 6, 9, 10)
    average = np.bincount(place, mu) / np.bincount(place)
    prior, terms = terms_at(model, F[:7], average)
    assert_allclose(prior, stats.multivariate_normal(average, prior_matrix(XY[:7])).logpdf(F[:7]))
    rates = exposure * np.exp(mu + (F[:7] - average)[place])
    assert_allclose(terms, np.nan_to_num(stats.poisson(rates).logpmf(y)))


def test_a_covariate_may_be_missing_only_where_the_observation_is():
    x, y = X.copy(), Y.copy()
    x[3] = np.nan
    with pm.Model() as model:
        slope = pm.Normal("slope")
        with pytest.raises(ValueError, match="at 3, `mu` is NaN"):
            add_field(y, mu=slope * x)
        y[3] = np.nan
        pmc.CompositePotential("pool", add_field(y, mu=slope * x))
    evaluate, point = flat_functions(model, QUICK)
    value, gradient, field = evaluate(point)
    assert np.isfinite([value, *gradient]).all()
    assert (np.isnan(field) == np.isnan(x)).all()


def test_a_missing_covariate_does_not_enter_the_field_at_its_place():
    y, mu = (np.where(np.arange(12) == 3, np.nan, x) for x in (Y, X))
    model = pooled(y, mu=mu, locations=XY[np.arange(12) // 2])
    mean = model["y_field"].eval({model["y_residual"]: np.zeros(6)}, mode=QUICK)
    assert_allclose(mean, np.nanmean(mu.reshape(6, 2), axis=1))


def test_a_row_may_hold_several_values():
    table = RNG.multinomial(9, [0.2, 0.3, 0.5], 12)

    def shares(f):
        return pm.Multinomial.dist(9, pt.special.softmax(f[:, None] * np.arange(3), axis=1))

    p = np.exp(F[:, None] * np.arange(3))
    expected = stats.multinomial.logpmf(table, 9, p / p.sum(axis=1, keepdims=True))
    assert_allclose(terms_at(pooled(table, dist=shares), F)[1], expected)


@pytest.mark.parametrize(
    ("dist", "logp"),
    [
        (
            lambda f: pm.CustomDist.dist(f, logp=lambda y, f: -abs(y - f)),
            lambda f: -abs(Y - f),
        ),
        (
            lambda f: pm.CustomDist.dist(f, dist=lambda f, size: 2 * pm.Normal.dist(f, size=size)),
            lambda f: stats.norm(2 * f, 2).logpdf(Y),
        ),
        (
            lambda f: pm.Poisson.dist(pm.Deterministic("rate", pm.math.exp(f))),
            lambda f: stats.poisson(np.exp(f)).logpmf(Y),
        ),
        (lambda f: pm.Poisson.dist(f), lambda f: stats.poisson(f).logpmf(Y)),
        (lambda f: pm.Normal.dist(0, pm.math.exp(f)), lambda f: stats.norm(0, np.exp(f)).logpdf(Y)),
    ],
)
def test_any_distribution_reads_the_field_of_the_model(dist, logp):
    assert_allclose(terms_at(pooled(dist=dist), F)[1], logp(F))


def test_white_noise_gives_each_place_an_effect():
    model = pooled(cov=FIXED["cov"] + kernels.WhiteNoise(0.3))
    law = stats.multivariate_normal(np.ones(12), prior_matrix() + 0.09 * np.eye(12))
    assert_allclose(terms_at(model, F)[0], law.logpdf(F))


def test_tables_give_the_same_as_arrays():
    names = list("abcdefghijkl")
    table = pd.DataFrame(XY, names, ["east", "north"])
    expected = terms_at(pooled(nearest=4), F)
    labelled = pooled(pd.Series(Y, names).astype("Int64"), locations=table[::-1], nearest=4)
    assert labelled.coords["y_place"] == tuple(names)
    polars = pooled(pl.Series(Y), locations=pl.DataFrame(XY), nearest=4)
    array = pooled(xr.DataArray(Y, {"plot": names}), locations=table, nearest=4)
    for model in labelled, polars, array:
        assert_allclose(np.hstack(terms_at(model, F)), np.hstack(expected))


def test_neighbours_follow_the_fitted_length_scales_and_not_the_units():
    rng = np.random.default_rng(3)
    xy = rng.uniform(size=(300, 2))
    f = rng.multivariate_normal(np.full(300, 3), prior_matrix(xy * [1, 0.1], 0.1))
    y = rng.poisson(np.exp(f))

    def lags(unit):
        with pm.Model() as model:
            length = pm.LogNormal("ls", 0, 5, shape=2)
            add_field(y, locations=xy * [1, unit], mu=3, cov=kernels.Matern32(2, length))
        found = FieldParameters(*model["y_residual"].owner.inputs[2:14]).lags
        return np.median(abs(found.data), axis=1) / [1, unit]

    for across, along in lags(1), lags(1000):
        assert 4 < along / across < 25  # the true ratio is 10


LABELLED = pd.Series(Y, list("abcdefghijkl"))
BACKWARD = pd.DataFrame(XY, LABELLED.index)[::-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": kernels.Linear(2, 0)}, "not stationary"),
        ({"cov": kernels.Matern32(3, 1)}, "input_dim=3"),
        ({"cov": kernels.Matern32(2, 1), "locations": 0 * XY}, "lie at one place"),
        ({"locations": XY[:5]}, "one row for each site"),
        ({"mu": np.zeros(5)}, r"has shape \(5,\)"),
        ({"nearest": 0}, "nearest"),
        ({"dist": pm.Poisson}, "must be a function"),
        ({"dist": pm.Poisson.dist(1)}, "must be a function"),
        ({"dist": pm.math.exp}, "must be a function"),
        ({"dist": lambda f: pm.Poisson.dist(1, shape=12)}, "ignores the field"),
        ({"dist": lambda f: counts(f[:, None])}, r"has shape \(12, 1\)"),
        ({"dist": lambda f: counts(f.sum())}, r"has shape \(\)"),
        ({"dist": lambda f: pm.MvNormal.dist(f, np.eye(12))}, "one joint distribution"),
        ({"dist": lambda f: counts(f[::-1])}, "another row's place"),
        ({"dist": lambda f: counts(f - f.mean())}, "another row's place"),
        ({"dist": lambda f: pm.Bernoulli.dist(logit_p=f)}, "impossible under `dist`"),
        ({"observed": Y + 0.5}, "is discrete"),
        ({"observed": LABELLED, "locations": BACKWARD, "mu": X}, "could follow either"),
        (
            {"observed": LABELLED, "locations": BACKWARD, "dist": lambda f: counts(f + X)},
            "could follow either",
        ),
        ({"name": "level"}, "already exists"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model_alone(options, message):
    with pm.Model() as model:
        pm.Normal("level")
        before = snapshot(model)
        with pytest.raises((TypeError, ValueError), match=message):
            add_field(**options)
    assert snapshot(model) == before


def test_locations_follow_the_coords_of_data_with_several_values_in_a_row():
    table, options = np.column_stack([Y, Y]), {"dist": lambda f: counts(f[:, None])}
    with pm.Model(coords={"plot": LABELLED.index, "visit": [1, 2]}) as model:
        data = pm.Data("table", table, dims=("plot", "visit"))
        pmc.CompositePotential("pool", add_field(data, locations=BACKWARD, **options))
    assert_allclose(terms_at(model, F)[0], terms_at(pooled(table, **options), F)[0])


def test_the_field_must_reach_the_observations_directly():
    with pm.Model(), pytest.raises(ValueError, match="'noisy' a random variable that depends"):
        add_field(dist=lambda f: counts(pm.Normal("noisy", f)))


@pytest.mark.filterwarnings("ignore:Operation with TensorVariable")
def test_a_column_that_pandas_cannot_multiply_is_explained():
    with pytest.raises((TypeError, ValueError), match="to_numpy"):
        pooled(dist=lambda f: pm.Poisson.dist(LABELLED * pm.math.exp(f)))


def test_draws_that_cannot_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 2**27)
    xy = np.random.default_rng(0).uniform(size=(20_000, 2))
    with pytest.raises(MemoryError, match="draws of the field"):
        pooled(np.zeros(20_000), locations=xy)


@pytest.mark.parametrize(
    "call",
    [
        pmc.godambe,
        pmc.calibrate,
        pmc.maximum_likelihood,
        pmc.log_evidence,
        pmc.clue_posteriors,
        lambda model: pmc.empirical_bayes("sd", model=model),
        lambda model: pmc.simulation_study(lambda *_: {}, {"sd": 1}, model, sizes=12),
        lambda _: pmc.hypothesis_odds(lambda level: add_field(mu=level), [0, 1]),
    ],
)
def test_what_needs_the_field_integrated_out_says_so(free_model, call):
    with pytest.raises(ValueError, match="'y_field' is a latent field"):
        call(free_model)
