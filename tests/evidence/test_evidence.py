"""`log_evidence` against closed forms and quadrature."""

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr
from scipy import integrate, stats

import pymc_composite as pmc
from tests.helpers import assert_within_errors, sample, snapshot


def evidence(model=None, **options):
    return pmc.log_evidence(model, **{"random_seed": 0, "progressbar": False} | options)


def assert_right(result, truth, largest_error=0.02):
    assert result.reliable
    assert 0 < result.mcse < largest_error
    assert_within_errors(result.value, result.mcse, truth)


def pooled_normal(weights, **options):
    with pm.Model() as model:
        clue = pmc.Clue("z", pm.Normal.dist(pm.Normal("mu"), 1), [1.0, 3.0], clue_axis=0)
        pmc.CompositePotential("pool", clue, weights, **options)
    return model


def binomial(successes=3):
    with pm.Model() as model:
        pm.Binomial("k", 10, pm.Beta("p", 1, 1), observed=successes)
    return model


@pytest.mark.parametrize("method", ["bridge", "importance", "smc"])
def test_stochastic_methods(method):
    model = pooled_normal([0.5, 0.5])
    before = snapshot(model)
    result = evidence(model, method=method)
    assert_right(result, -2.765512)
    assert result.method == method
    assert evidence(model, method=method).value == result.value
    assert evidence(model, method=method, random_seed=1).value != result.value
    assert snapshot(model) == before
    assert_right(evidence(binomial(), method=method), -2.397895)


def test_whole_weights_repeat_the_data():
    assert_right(evidence(pooled_normal([2, 1], normalize=False)), -5.824963)


def test_approximations_claim_no_error():
    laplace, maximum = (evidence(pooled_normal([0.5, 0.5]), method=m) for m in ("laplace", "max"))
    assert laplace.value == pytest.approx(-2.765512, abs=1e-6)
    assert maximum.value == pytest.approx(stats.norm.logpdf(1))
    for result in laplace, maximum:
        assert np.isnan(result.mcse)
        assert not result.reliable
        assert "approximate" in repr(result)


@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_draws_that_already_exist(sampler):
    idata = sample(binomial(), nuts_sampler=sampler)
    assert_right(evidence(binomial(), idata=idata), -2.397895)
    with pytest.raises(ValueError, match="data"):
        evidence(binomial(7), idata=idata)


def beta_draws(a, b, chains=4):
    draws = np.random.default_rng(0).beta(a, b, (chains, 1000))
    return az.from_dict({"posterior": {"p": draws}})


def test_draws_of_another_model_are_doubted():
    assert_right(evidence(binomial(), idata=beta_draws(4, 8)), -2.397895)
    with pytest.warns(pmc.CompositeWarning, match="do not follow this model"):
        assert not evidence(binomial(), idata=beta_draws(8, 4), method="bridge").reliable
    assert_right(evidence(binomial(), idata=beta_draws(8, 4)), -2.397895)


def test_bad_chains_are_doubted():
    idata = beta_draws(4, 8)
    idata["posterior"]["p"].values[0] *= 0.3
    idata["sample_stats"] = xr.Dataset({"diverging": idata["posterior"]["p"] > 0.7})
    with pytest.warns(pmc.CompositeWarning, match=r"R-hat is .* above 1.05.*divergences"):
        assert not evidence(binomial(), idata=idata, method="bridge").reliable


def test_a_bridge_cut_short_is_doubted():
    with pytest.warns(pmc.CompositeWarning, match="did not converge.*max_iterations"):
        assert not evidence(binomial(), max_iterations=1, method="bridge").reliable
    assert_right(evidence(binomial(), max_iterations=1), -2.397895)


def test_target_mcse():
    plain = evidence(binomial())
    assert_right(evidence(binomial(), target_mcse=plain.mcse / 2), -2.397895, plain.mcse / 2)
    with pytest.warns(pmc.CompositeWarning, match="limit of 8000 draws"):
        evidence(binomial(), method="importance", target_mcse=1e-12, max_draws=8000)


@pytest.mark.slow
def test_simplex():
    with pm.Model():
        pm.Categorical("z", pm.Dirichlet("p", np.ones(3)), observed=[0, 0, 1, 2])
        assert_right(evidence(), -5.192957)


def test_ordered_prior_is_normalised_or_refused():
    ordered = {"transform": pm.distributions.transforms.ordered, "initval": [-1, 1]}
    with pm.Model():
        pm.Normal("z", pm.Normal("x", shape=2, **ordered), observed=[0, 0])
        assert_right(evidence(), -2.531024)
    with pm.Model():
        pm.Normal("z", pm.Normal("x", [0, 1], **ordered), observed=[0, 0])
        with pytest.raises(ValueError, match="'x' cuts off"):
            evidence()
    with pm.Model():
        pm.Normal("x", transform=pm.distributions.transforms.log, initval=1)
        with pytest.raises(ValueError, match="'x' cuts off"):
            evidence()


def test_improper_prior():
    with pm.Model():
        pm.Normal("z", pm.Flat("mu"), observed=[1, 3])
        with pytest.raises(ValueError, match="'mu' is improper"):
            evidence()
        assert_right(evidence(allow_improper=["mu"]), stats.norm.logpdf(2, 0, 2**0.5))
        pm.Flat("idle")
        with pytest.raises(ValueError, match="'idle' is improper and no data"):
            evidence(allow_improper=["mu", "idle"])


def test_discrete_variables_are_summed_out():
    with pm.Model():
        k = pm.Bernoulli("k", 0.3)
        pm.Normal("z", 3 * k, observed=1)
        exact = evidence()
        assert (exact.value, exact.mcse, exact.reliable) == (pytest.approx(-1.684286), 0, True)
        pm.Normal("y", k + pm.Normal("mu"), observed=2)
        by_state = stats.norm.pdf(1, [0, 3]) * stats.norm.pdf(2, [0, 1], 2**0.5)
        assert_right(evidence(), np.log(by_state @ [0.7, 0.3]))


@pytest.mark.parametrize(
    "declare", [lambda: pm.Bernoulli("k", 0.3, shape=40), lambda: pm.Poisson("k", 3)]
)
def test_too_many_states(declare):
    with pm.Model():
        pm.Normal("z", declare().sum(), observed=1)
        with pytest.raises(ValueError, match="'k'"):
            evidence()


@pytest.mark.parametrize("method", ["bridge", "importance", "smc"])
def test_zero_density_is_not_a_fault(method):
    with pm.Model():
        mu = pm.Normal("mu")
        pm.Uniform("z", mu - 1, mu + 1, observed=0.5)
        assert_right(evidence(method=method), -1.163703)


def test_nan_density_is_reported():
    with pm.Model():
        pm.Potential("root", pm.math.log(pm.Normal("mu", 1, 1)))
        with pytest.warns(pmc.CompositeWarning, match="NaN"):
            assert not evidence().reliable


def test_several_modes():
    with pm.Model():
        pm.Normal("z", pm.Normal("x", 0.5, 2) ** 2, 0.5, observed=9)
        truth = integrate.quad(
            lambda x: stats.norm.pdf(x, 0.5, 2) * stats.norm.pdf(9, x**2, 0.5),
            -5,
            5,
            points=[-3, 3],
        )[0]
        assert_right(evidence(method="smc"), np.log(truth), largest_error=0.1)
        for method in "bridge", "importance":
            with pytest.warns(pmc.CompositeWarning, match="method='smc'"):
                assert not evidence(method=method).reliable


@pytest.mark.slow
@pytest.mark.parametrize("prior_mean", [0.5, 8.0])
def test_given_draws_that_miss_a_mode_are_doubted(prior_mean):
    with pm.Model():
        pm.Normal("z", pm.Normal("x", prior_mean, 2) ** 2, 0.5, observed=9)
        grid = np.linspace(-4, -2, 20_001)
        p = stats.norm.pdf(grid, prior_mean, 2) * stats.norm.pdf(9, grid**2, 0.5)
        draws = np.random.default_rng(0).choice(grid, (4, 500), p=p / p.sum())
        idata = az.from_dict({"posterior": {"x": draws}})
        with pytest.warns(pmc.CompositeWarning, match="several modes"):
            assert not evidence(idata=idata, method="bridge").reliable
        x = np.linspace(-4, 4, 80_001)
        joint = stats.norm.pdf(x, prior_mean, 2) * stats.norm.pdf(9, x**2, 0.5)
        assert_right(evidence(idata=idata), np.log(integrate.trapezoid(joint, x)), 0.1)


def test_importance_falls_back_on_heavy_tails():
    with pm.Model():
        pm.StudentT("x", 1.5, shape=2)
        result = evidence(method="importance", draws=4000)
    assert result.method == "bridge"
    assert result.diagnostics["pareto_k"] > 0.5
    assert_right(result, 0.0, largest_error=0.05)


def test_derived_distributions_and_data():
    with pm.Model():
        mu = pm.Truncated("mu", pm.Normal.dist(), lower=-1)
        z = pm.Data("z", [0.0, 0.0])
        pm.Censored("seen", pm.Normal.dist(mu, 1), None, 1, observed=z)
        pm.CustomDist(
            "size", mu, dist=lambda m, size: pm.math.exp(pm.Normal.dist(m, size=size)), observed=2.0
        )
        pm.set_data({"z": [0.3, 1.0]})
        result = evidence(method="importance")

    def joint(m):
        prior = stats.norm.pdf(m) / stats.norm.sf(-1)
        return (
            prior * stats.norm.pdf(0.3, m) * stats.norm.sf(1, m) * stats.norm.pdf(np.log(2), m) / 2
        )

    assert_right(result, np.log(integrate.quad(joint, -1, 9)[0]))


def test_named_dims():
    with pm.Model(coords={"site": ["a", "b"]}):
        mu = pmd.Normal("mu", dims="site")
        pmd.Normal("z", mu, 1, observed=pmd.as_xtensor([1.0, 2.0], dims=["site"]))
        truth = stats.norm.logpdf([1, 2], 0, 2**0.5).sum()
        assert_right(evidence(method="importance"), truth)
        draws = np.random.default_rng(0).normal([1, 0.5], 0.5**0.5, (2, 500, 2))
        shuffled = az.from_dict(
            {"posterior": {"mu": draws}}, dims={"mu": ["site"]}, coords={"site": ["b", "a"]}
        )
        assert_right(evidence(idata=shuffled), truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "harmonic"}, "Choose one of"),
        ({"draws": 5}, "64 or more"),
        ({"target_mcse": -1}, "positive"),
        ({"target_mcse": 0.1, "method": "laplace"}, "draws nothing"),
        ({"allow_improper": "q"}, "names 'q'"),
        ({"idata": beta_draws(4, 8), "method": "smc"}, "no use for `idata`"),
        ({"idata": az.from_dict({"posterior": {"q": np.ones((2, 99))}})}, "hold 'q'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        evidence(binomial(), **options)
