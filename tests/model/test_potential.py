"""The weighted log density: its value, its gradient, and terms that drop out."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_composite as pmc
from tests.helpers import QUICK, assert_moments, log_likelihood, logp_and_gradient, sample

COV = np.array([[1.0, 0.4], [0.4, 2.0]])
POSITIVE = np.array([0.4, 1.0, 0.7])

# name: (distribution given mu, observations, the same log density from SciPy)
FAMILIES = {
    "continuous": (
        lambda mu: pm.Gamma.dist(2, pt.exp(mu)),
        POSITIVE,
        lambda z, mu: stats.gamma.logpdf(z, 2, scale=np.exp(-mu)),
    ),
    "discrete": (
        lambda mu: pm.Poisson.dist(pt.exp(mu)),
        np.array([1.0, 0, 4]),
        lambda z, mu: stats.poisson.logpmf(z, np.exp(mu)),
    ),
    "multivariate": (
        lambda mu: pm.MvNormal.dist(mu * np.ones(2), COV),
        np.array([[0.1, 1], [2, -1], [0.5, 0.5]]),
        lambda z, mu: stats.multivariate_normal.logpdf(z, [mu, mu], COV),
    ),
    "censored": (
        lambda mu: pm.Censored.dist(pm.Normal.dist(mu, 1), None, 1),
        POSITIVE,
        lambda z, mu: np.where(z < 1, stats.norm.logpdf(z, mu), stats.norm.logsf(1, mu)),
    ),
    "truncated": (
        lambda mu: pm.Truncated.dist(pm.Logistic.dist(mu, 1), lower=0),
        POSITIVE,
        lambda z, mu: stats.logistic.logpdf(z, mu) - stats.logistic.logsf(0, mu),
    ),
    "mixture": (
        lambda mu: pm.NormalMixture.dist([0.3, 0.7], pt.stack([mu, 2]), 1),
        POSITIVE,
        lambda z, mu: special.logsumexp(stats.norm.logpdf(z[:, None], [mu, 2]), 1, [0.3, 0.7]),
    ),
    "custom graph": (
        lambda mu: pm.CustomDist.dist(
            mu, dist=lambda m, size: pt.exp(pm.Normal.dist(m, size=size))
        ),
        POSITIVE,
        lambda z, mu: stats.lognorm.logpdf(z, 1, scale=np.exp(mu)),
    ),
    "custom logp": (
        lambda mu: pm.CustomDist.dist(
            mu, logp=lambda z, m: pm.logp(pm.Normal.dist(m), pt.log(z)) - pt.log(z)
        ),
        POSITIVE,
        lambda z, mu: stats.lognorm.logpdf(z, 1, scale=np.exp(mu)),
    ),
}


def pooled(make_clues, weights=None, normalize=None):
    with pm.Model() as model:
        pmc.CompositePotential("pool", make_clues(pm.Normal("mu")), weights, normalize=normalize)
    return model


def assert_density(model, likelihood, mode=None, at=0.3):
    def posterior(mu):
        return stats.norm.logpdf(mu) + likelihood(mu)

    value, gradient = logp_and_gradient(model, mode, mu=at)
    assert_allclose(value, posterior(at))
    assert_allclose(gradient, (posterior(at + 1e-6) - posterior(at - 1e-6)) / 2e-6, atol=1e-6)


def two_normals(mu):
    return pmc.Clue("z", pm.Normal.dist(mu, 1), [1, 3], clue_axis=0)


def test_half_weights_give_the_conjugate_posterior_and_an_untempered_predictive():
    model = pooled(two_normals, [0.5, 0.5])
    idata = sample(model)
    assert_moments(idata.posterior["mu"], 1, 0.5)
    new = pm.sample_posterior_predictive(idata, model, random_seed=1, progressbar=False)
    assert_moments(new.posterior_predictive["z"][..., 0], 1, 1.5)


def test_whole_weights_repeat_observations():
    model = pooled(two_normals, [2, 1], normalize=False)
    assert_density(model, lambda mu: stats.norm.logpdf([1, 1, 3], mu).sum())
    assert_moments(sample(model).posterior["mu"], 1.25, 0.25)


@pytest.mark.parametrize("gap", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_distribution_serves_as_a_clue(family, gap):
    make, z, reference = FAMILIES[family]
    observed = z.copy()
    if gap:
        observed.flat[0], z = np.nan, z[1:]
    model = pooled(lambda mu: pmc.Clue("z", make(mu), observed), 0.4, normalize=False)
    assert_density(model, lambda mu: 0.4 * reference(z, mu).sum())


@pytest.mark.parametrize("family", FAMILIES)
def test_any_distribution_takes_a_zero_weight_on_an_undefined_member(family):
    make, z, reference = FAMILIES[family]
    observed = z.copy()
    observed[0] = -5
    model = pooled(lambda mu: pmc.Clue("z", make(mu), observed, clue_axis=0), [0, 0.3, 0.7])
    assert_density(model, lambda mu: reference(z[1:], mu) @ [0.3, 0.7])


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
@pytest.mark.parametrize("changeable", [False, True])
def test_zero_weight_removes_an_impossible_term(changeable, mode):
    with pm.Model() as model:
        mu = pm.Normal("mu")
        clues = [
            pmc.Clue("a", pm.Normal.dist(mu, 1), 1),
            pmc.Clue("b", pm.Uniform.dist(mu - 1, mu + 1), 5),
        ]
        pmc.CompositePotential("pool", clues, pm.Data("w", [1.0, 0]) if changeable else [1, 0])
    assert_allclose(log_likelihood(model, mu=0), -1.418939, atol=1e-6)
    assert_density(model, lambda mu: stats.norm.logpdf(1, mu), mode)


def test_zero_weight_removes_a_member_with_invalid_parameters():
    z = np.array([[0.2, 1.0], [0.5, 2.0]])
    model = pooled(lambda mu: pmc.Clue("z", pm.Normal.dist(mu, [0, 2]), z, clue_axis=1), [0, 1])
    assert_density(model, lambda mu: stats.norm.logpdf(z[:, 1], mu, 2).sum())


def test_a_missing_count_is_stored_as_missing_and_not_imputed():
    model = pooled(lambda mu: pmc.Clue("z", pm.Poisson.dist(pt.exp(mu)), [1, np.nan, 2]))
    assert [rv.name for rv in model.free_RVs] == ["mu"]
    assert_density(model, lambda mu: stats.poisson.logpmf([1, 2], np.exp(mu)).sum(), "JAX")
    idata = pm.sample_prior_predictive(5, model, random_seed=0)
    assert_allclose(idata.observed_data["z"], [1, np.nan, 2])


def test_counts_beyond_32_bits_are_kept():
    model = pooled(lambda mu: pmc.Clue("z", pm.Geometric.dist(1e-10), [5_000_000_000]))
    assert_allclose(log_likelihood(model, mu=0), stats.geom.logpmf(5_000_000_000, 1e-10))


@pytest.mark.parametrize("clue_axis", [None, 0, 1, 2, -1])
def test_each_axis_plays_its_role(clue_axis):
    z = np.random.default_rng(0).normal(size=(3, 3, 3))
    weights = np.array([1.0] if clue_axis is None else [0.2, 0.3, 0.5])
    model = pooled(lambda mu: pmc.Clue("z", pm.Normal.dist(mu), z, clue_axis=clue_axis), weights)
    terms = stats.norm.logpdf(z, 0.3)
    expected = terms if clue_axis is None else np.moveaxis(terms, clue_axis, -1) @ weights
    assert_allclose(log_likelihood(model, mu=0.3), expected.sum())


def test_conditional_clues_of_weight_one_give_the_joint_density():
    z = np.random.default_rng(0).normal(size=(5, 2))

    def chain_rule(mu):
        given_first = pm.Normal.dist(mu + 0.4 * (z[:, 0] - mu), np.sqrt(2 - 0.16))
        return [pmc.Clue("a", pm.Normal.dist(mu), z[:, 0]), pmc.Clue("b", given_first, z[:, 1])]

    model = pooled(chain_rule, 1, normalize=False)
    assert_density(model, lambda mu: stats.multivariate_normal.logpdf(z, [mu, mu], COV).sum())


def test_a_missing_condition_drops_its_term():
    x = np.array([0.5, np.nan, 2])

    def expected(mu):
        return stats.norm.logpdf([1, 3], mu * x[[0, 2]]).sum()

    assert_density(pooled(lambda mu: pmc.Clue("z", pm.Normal.dist(mu * x), [1, None, 3])), expected)
    with pytest.warns(pmc.CompositeWarning, match="1 observations of clue 'z' drop out"):
        model = pooled(lambda mu: pmc.Clue("z", pm.Normal.dist(mu * x), [1, 2, 3]))
    assert_density(model, expected)


def test_from_logp_with_members_and_a_gap():
    z = np.array([[0.1, 1], [np.nan, -1], [0.5, 2]])
    model = pooled(lambda mu: pmc.Clue.from_logp("z", -((z - mu) ** 2), clue_axis=1), [0.2, 0.8])
    assert_density(model, lambda mu: -np.nansum((z - mu) ** 2 * [0.2, 0.8]))
    prior = pm.sample_prior_predictive(3, model, random_seed=0)
    assert prior.prior_predictive["z"].isnull().all()
    assert prior.prior["mu"].notnull().all()


def test_from_logp_follows_resized_data():
    model = pooled(lambda mu: pmc.Clue.from_logp("z", -((pm.Data("x", [1.0, 2]) - mu) ** 2)))
    model.set_data("x", [1.0, 2, 4])
    assert_allclose(log_likelihood(model, mu=0), -21)


def test_pools_share_a_model_with_each_other_and_with_ordinary_data():
    with pm.Model() as model:
        mu = pm.Normal("mu")
        single = pmc.CompositePotential("first", two_normals(mu))
        with pm.Model("inner"):
            clues = [pmc.Clue(name, pm.Normal.dist(mu, 2), [0.5]) for name in "ab"]
            several = pmc.CompositePotential("second", clues, {"b": 1})
        pm.Normal("y", mu, 3, observed=[2.0])
    assert single is model["z"]
    assert several == {"a": model["inner::a"], "b": model["inner::b"]}
    expected = stats.norm.logpdf([1, 3, 0.5, 2], 0, [1, 1, 2, 3]) @ [0.5, 0.5, 1, 1]
    assert_allclose(log_likelihood(model, mu=0), expected)
    assert "Weighted(Normal(mu, 1)" in model.str_repr()


def test_unnamed_distribution_weights_its_density_but_not_its_draws():
    weighted = pmc.CompositePotential.dist(pm.Normal.dist([0, 5], 2), [0.25, 0])
    expected = [0.25 * stats.norm.logpdf(1, 0, 2), 0]
    assert_allclose(pm.logp(weighted, [1, 1]).eval(mode=QUICK), expected)
    assert_moments(pm.draw(weighted, 2000, random_seed=0)[None, :, 1], 5, 4)
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(2,\)"):
        pmc.CompositePotential.dist(pm.Normal.dist([0, 5]), [[1], [1]])
