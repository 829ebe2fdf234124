"""The point estimators and the simulation study, against closed forms."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_composite as pmc
from tests.helpers import assert_within_errors, sample, snapshot

HITS, W = np.array([[1, 1], [1, 0], [0, 0], [1, 0], [1, 1]]), np.array([0.75, 0.25])


def test_the_three_estimators_of_a_weighted_coin():
    with pm.Model() as model:
        clue = pmc.Clue("hits", pm.Bernoulli.dist(pm.Beta("p", 2, 3)), HITS, clue_axis=1)
        pmc.CompositePotential("pool", clue, weights=W)
        best = pmc.maximum_likelihood()
        mode = pm.find_MAP(progressbar=False, jitter=False, return_inferencedata=True)
    heads = (HITS @ W).sum()
    assert best.estimate["p"] == pytest.approx(heads / 5)
    assert best.log_likelihood == pytest.approx((stats.bernoulli.logpmf(HITS, heads / 5) @ W).sum())
    assert mode["posterior"]["p"].item() == pytest.approx((heads + 1) / 8, abs=1e-4)
    draws = sample(model)["posterior"]["p"].values
    assert_within_errors(draws.mean(), az.mcse(draws), (heads + 2) / 10)


def test_a_maximum_on_the_boundary_is_given_with_a_warning():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 2, 2), observed=np.zeros(30))
    with pytest.warns(pmc.CompositeWarning, match="boundary"):
        best = pmc.maximum_likelihood(model)
    assert best.estimate["p"] < 1e-6
    assert not best.reliable


def empirical_bayes(names, **options):
    return pmc.empirical_bayes(names, **{"random_seed": 0, "progressbar": False} | options)


def test_empirical_bayes_of_a_composite_model_ignores_the_hyperprior():
    z = np.random.default_rng(0).normal(2, 2, (12, 1)) + np.array([-0.3, 0.3])
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("m", 0, 0.1), pm.HalfNormal("tau", 0.5), shape=12)
        pmc.CompositePotential(
            "pool", pmc.Clue("z", pm.Normal.dist(effect[:, None]), z, clue_axis=1)
        )
        before, fit = snapshot(model), empirical_bayes(["tau", "m"])
    truth = [z.mean(), np.sqrt(z.mean(axis=1).var() - 1)]
    np.testing.assert_allclose(fit.estimate[["m", "tau"]], truth, atol=1e-4)
    assert snapshot(model) == before


def test_empirical_bayes_is_not_laplaces_approximation():
    # Barely overdispersed, so that Laplace's approximation runs off to the Poisson limit.
    counts = np.random.default_rng(1).negative_binomial(0.8, 0.3, 30)
    with pm.Model():
        rate = pm.Gamma("rate", pm.HalfNormal("a", 2), pm.HalfNormal("b", 2), shape=30)
        pm.Poisson("counts", rate, observed=counts)
        fit = empirical_bayes(["a", "b"])

    def depth(x):
        return -stats.nbinom.logpmf(counts, np.exp(x[0]), 1 / (1 + np.exp(-x[1]))).sum()

    truth = np.exp(optimize.minimize(depth, [0, 0]).x)
    assert_within_errors(fit.estimate, fit.mcse, truth)
    assert (fit.mcse < 0.1 * truth).all()


def test_empirical_bayes_names_a_boundary_and_bad_names():
    with pm.Model():
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=4)
        pm.Normal("z", effect, 1, observed=[0.1, -0.2, 0.3, 0.0])
        with pytest.warns(pmc.CompositeWarning, match="boundary"):
            assert not empirical_bayes("tau").reliable
        with pytest.raises(ValueError, match=r"Choose among.*'tau'"):
            empirical_bayes("z")


def test_empirical_bayes_with_nothing_to_integrate_is_maximum_likelihood():
    with pm.Model():
        pm.Poisson("z", pm.Exponential("rate", 5), observed=[1, 2, 6])
        fit = empirical_bayes("rate")
    assert fit.estimate["rate"] == pytest.approx(3, abs=1e-4)
    assert fit.mcse["rate"] == 0


@pytest.mark.slow
def test_a_study_of_copies_and_of_shrinkage():
    def simulate(size, rng):
        return {"data": rng.normal(1, 1, (size, 1)).repeat(4, axis=1)}

    with pm.Model(coords={"row": range(3)}):
        data = pm.Data("data", np.zeros((3, 4)), dims=("row", "copy"))
        clue = pmc.Clue("z", pm.Normal.dist(pm.Normal("mu", 0, 0.5), 1), data, clue_axis=1)
        pmc.CompositePotential("pool", clue, weights=1, normalize=False)
        names = ["maximum_likelihood", "sandwich", "map", "posterior", "magnitude", "curvature"]
        table = pmc.simulation_study(
            simulate,
            {"mu": 1.0},
            sizes=[40, 160],
            estimators=names,
            repeats=60,
            ci_prob=0.9,
            draws=300,
            random_seed=0,
            progressbar=False,
        ).droplevel("parameter")
    for (name, size), row in table.iterrows():
        precision = {"map": 4 * size, "posterior": 4 * size, "magnitude": size, "curvature": size}
        kept = 1 / (1 + 4 / precision.get(name, np.inf))
        assert_within_errors(row["bias"], row["bias_mcse"], kept - 1)
        assert_within_errors(row["variance"], row["variance_mcse"], kept**2 / size)
    naive = 2 * stats.norm.cdf(stats.norm.ppf(0.95) / 2) - 1
    for name, truth in {"maximum_likelihood": naive, "sandwich": 0.9}.items():
        error = np.sqrt(truth * (1 - truth) / 60)
        assert_within_errors(table.loc[name, "coverage"], error, truth)
    assert table.loc["map", "coverage"].isna().all()
    assert data.get_value().shape == (3, 4)


def test_a_study_counts_its_failures_and_finds_the_mode_on_the_natural_scale():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 2, 2), observed=pm.Data("data", np.array([0, 1])))
    turns = iter([1, 0, 1, 1, 0])
    with pytest.warns(pmc.CompositeWarning, match=r"fits failed.*boundary"):
        table = pmc.simulation_study(
            lambda size, rng: {"data": np.arange(size) < next(turns)},
            {"p": 0.0},
            model,
            sizes=8,
            estimators=["sandwich", "map"],
            repeats=4,
            progressbar=False,
        )
    assert table["failed"].tolist() == [2, 0]
    np.testing.assert_allclose(table["bias"], [1 / 8, (0.1 + 0.2) / 2], rtol=1e-5)


@pytest.mark.slow
def test_a_study_with_limits_that_follow_the_data_and_a_labelled_truth():
    z = np.random.default_rng(0).normal([5, 8], 1, (30, 2))
    with pm.Model(coords={"side": ["left", "right"]}):
        data = pm.Data("data", np.arange(6.0).reshape(3, 2))
        pm.Normal("z", pm.Uniform("mu", data.min(), data.max(), dims="side"), observed=data)
        truth = {"mu": pd.Series({"right": 8, "left": 5})}
        table = pmc.simulation_study(
            lambda *_: {"data": z}, truth, sizes=30, repeats=2, ci_prob=0.9, progressbar=False
        )
    np.testing.assert_allclose(table["bias"], z.mean(axis=0) - [5, 8], atol=1e-6)
    width = 2 * stats.t.ppf(0.95, 29) * z.std(axis=0, ddof=1) / 30**0.5
    np.testing.assert_allclose(table["width"], width, rtol=1e-5)


@pytest.mark.slow
def test_a_study_of_one_realisation_needs_no_j_for_maximum_likelihood():
    z = np.array([1.0, 2.0, 6.0])
    with pm.Model():
        clue = pmc.Clue("z", pm.Normal.dist(pm.Flat("mu")), pm.Data("data", 0 * z), clue_axis=0)
        pmc.CompositePotential("pool", clue)
        arguments = lambda *_: {"data": z}, {"mu": 1}
        options = {"sizes": 3, "repeats": 2, "progressbar": False}
        table = pmc.simulation_study(*arguments, estimators="maximum_likelihood", **options)
        with pytest.raises(ValueError, match="need no J"):
            pmc.simulation_study(*arguments, estimators="sandwich", **options)
    assert table["bias"].item() == pytest.approx(2)
