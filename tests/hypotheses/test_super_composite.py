"""One θ for all the data: Figures 4 and 5, against closed forms and `hypothesis_odds`."""

import pickle

import arviz as az
import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import expit, softmax

import pymc_composite as pmc
from tests import conjugate
from tests.conjugate import HYPOTHESES, W, Z
from tests.helpers import assert_moments, assert_within_errors, sample


def declare(*args, **options):
    return pmc.SuperCompositeEvidence("h", *args, progressbar=False, **options)


def fit(*args, **options):
    with pm.Model() as model:
        declare(*args, **options)
    return sample(model)


def assert_probabilities(idata, truth):
    table = pmc.hypothesis_summary(idata)
    assert table["reliable"].all()
    np.testing.assert_allclose(table["probability"], truth, atol=0.02)
    assert_within_errors(table["probability"], table["probability_mcse"], truth, slack=1e-4)


def assert_agrees_with_odds(idata, *args, **options):
    odds = pmc.hypothesis_odds(*args, cores=1, random_seed=0, progressbar=False, **options)
    table = pmc.hypothesis_summary(idata)
    combined = np.hypot(table["log_odds_mcse"], odds.mcse.values)
    assert_within_errors(table["log_bayes_factor"], combined, odds.log_bayes_factor.values)


@pytest.fixture(scope="module")
def overlapping():
    with pm.Model() as model:
        declare(conjugate.clues, HYPOTHESES, weights=W)
    return model, sample(model)


def test_figure_5_matches_the_closed_form(overlapping):
    model, idata = overlapping
    truth = softmax(conjugate.log_bayes_factors(HYPOTHESES, W))
    assert_probabilities(idata, truth)
    assert_agrees_with_odds(idata, conjugate.clues, HYPOTHESES, weights=W)
    assert not model.discrete_value_vars
    assert list(idata["posterior"]["h_hypothesis"].values) == list(HYPOTHESES)
    for j, probability in enumerate(truth):
        hits = (idata["posterior"]["h"] == j).values.astype(float)
        assert_within_errors(hits.mean(), az.mcse(hits), probability)


def test_nuisance_given_each_hypothesis_is_its_conjugate_posterior(overlapping):
    table = pmc.nuisance_summary(overlapping[1])
    for (label, theta), w in zip(list(HYPOTHESES.items())[1:], W.T, strict=True):
        for given, means in [(label, theta), ("none", HYPOTHESES["none"])]:
            exact = stats.invgamma(3 + len(Z) / 2, scale=2 + ((Z - means) ** 2 @ w).sum() / 2)
            row = table.loc[given, f"variance[{label}]"]
            assert_within_errors(row["mean"], row["mcse"], exact.mean())


def test_draws_survive_netcdf_and_the_model_survives_pickling(overlapping, tmp_path):
    model, idata = overlapping
    idata.to_netcdf(tmp_path / "fit.nc")
    stored = az.from_netcdf(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(pmc.hypothesis_summary(stored), pmc.hypothesis_summary(idata))
    pd.testing.assert_frame_equal(pmc.nuisance_summary(stored), pmc.nuisance_summary(idata))
    assert pickle.loads(cloudpickle.dumps(model)).point_logps() == model.point_logps()


def test_pymcs_own_nuts_needs_no_special_step(overlapping):
    idata = sample(overlapping[0], nuts_sampler="pymc")
    assert_probabilities(idata, softmax(conjugate.log_bayes_factors(HYPOTHESES, W)))


@pytest.mark.slow
def test_hypotheses_that_pull_the_nuisance_far_apart():
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 0.5, (60, 3))
    noise[:, 1] = noise[:, 0] + rng.normal(0, 0.02, 60)
    z = np.array([5, 5, 0]) + noise
    hypotheses = {"none": np.zeros(3), **dict(zip("abc", 5 * np.eye(3), strict=True))}
    truth = softmax(conjugate.log_bayes_factors(hypotheses, np.eye(3), z))
    assert truth[1:3].min() > 0.1

    def clues(theta):
        return conjugate.clues(theta, z)

    idata = fit(clues, hypotheses, weights=np.eye(3))
    assert_probabilities(idata, truth)
    assert_agrees_with_odds(idata, clues, hypotheses, weights=np.eye(3))


@pytest.mark.slow
def test_the_prior_of_the_nuisance_may_depend_on_theta():
    hypotheses, z = {"calm": (0.0, 2.0), "wild": (0.4, 9.0)}, Z[:, :1]

    def clues(theta):
        sd = pm.math.sqrt(pm.InverseGamma("variance", 3, theta[1]))
        return pmc.Clue("z", pm.Normal.dist(theta[0], sd), z, clue_axis=1)

    idata = fit(clues, hypotheses, weights=[[1.0]])
    evidence = [conjugate.log_evidence(m, np.ones(1), z, scale=s) for m, s in hypotheses.values()]
    assert_probabilities(idata, softmax(evidence))
    assert_agrees_with_odds(idata, clues, hypotheses, weights=[[1.0]])


def test_it_is_a_ratio_of_integrals_and_not_the_integral_of_a_ratio():
    z = np.array([0.9, 1.9, -0.2, 0.6])
    # The ratio is exp(gain / variance), and its prior mean is a gamma's generating function.
    gain = (z**2 - (z - 1) ** 2).sum() / 2
    wrong = expit(3 * np.log(2 / (2 - gain)))
    hypotheses = {"off": [0.0], "on": [1.0]}
    truth = softmax(conjugate.log_bayes_factors(hypotheses, np.ones((1, 1)), z[:, None]))
    assert abs(wrong - truth[1]) > 0.05
    idata = fit(lambda theta: conjugate.clues(theta, z[:, None]), hypotheses, weights=[[1.0]])
    assert_probabilities(idata, truth)


def test_figure_4_has_one_nuisance_and_takes_a_prior_and_any_null():
    w, prior = np.array([0.7, 0.3]), {"both": 0.5, "none": 0.3, "first": 0.2}
    idata = fit(conjugate.clues, HYPOTHESES, weights=w, prior=prior, null="first")
    evidence = np.array([conjugate.log_evidence(theta, w) for theta in HYPOTHESES.values()])
    truth = softmax(evidence + np.log([prior[label] for label in HYPOTHESES]))
    assert_probabilities(idata, truth)
    assert_agrees_with_odds(idata, conjugate.clues, HYPOTHESES, weights=w, null="first")

    scales = [2 + ((Z - theta) ** 2 @ w).sum() / 2 for theta in HYPOTHESES.values()]
    given = stats.invgamma(3 + len(Z) / 2, scale=scales)
    mean = truth @ given.mean()
    assert_moments(idata["posterior"]["variance"], mean, truth @ given.moment(2) - mean**2)


def test_with_no_nuisance_it_is_equation_7_even_with_negative_weights():
    weights = np.array([[1.2, 0.4], [-0.2, 0.6]])

    def clues(theta):
        return pmc.Clue("z", pm.Normal.dist(np.asarray(theta), 1), Z, clue_axis=1)

    idata = fit(clues, HYPOTHESES, weights=weights, allow_negative=True)
    sums = np.array([stats.norm.logpdf(Z, theta).sum(axis=0) for theta in HYPOTHESES.values()])
    truth = softmax([0, *((sums[1:] - sums[0]) * weights.T).sum(axis=1)])
    np.testing.assert_allclose(pmc.hypothesis_summary(idata)["probability"], truth)


@pytest.mark.slow
def test_a_random_prior_learns_from_theta_and_from_other_data():
    with pm.Model() as model:
        share = pm.Dirichlet("share", np.ones(3))
        pm.Multinomial("census", 6, share, observed=[3, 2, 1])
        declare(conjugate.clues, HYPOTHESES, weights=W, prior=share)
    idata, counts = sample(model), np.array([4, 3, 2])
    truth = softmax(conjugate.log_bayes_factors(HYPOTHESES, W) + np.log(counts))
    assert_probabilities(idata, truth)
    for j, mean in enumerate((counts + truth) / 10):
        draws = idata["posterior"]["share"].values[..., j]
        assert_within_errors(draws.mean(), az.mcse(draws), mean)


@pytest.mark.slow
def test_a_prior_from_covariates_and_weights_follow_set_data():
    with pm.Model() as model:
        age, weights = pm.Data("age", 0.0), pm.Data("weights", W)
        declare(conjugate.clues, HYPOTHESES, weights=weights, prior=[1, pm.math.exp(age), 1])
        pm.set_data({"age": 1.0, "weights": W[::-1]})
    truth = softmax(conjugate.log_bayes_factors(HYPOTHESES, W[::-1]) + np.array([0, 1, 0]))
    assert_probabilities(sample(model), truth)


@pytest.mark.slow
def test_with_a_vector_the_nuisance_may_be_declared_outside():
    w = np.array([0.5, 0.5])
    with pm.Model() as model:
        sd = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
        declare(
            lambda theta: pmc.Clue("z", pm.Normal.dist(np.asarray(theta), sd), Z, clue_axis=1),
            HYPOTHESES,
        )
    truth = softmax([conjugate.log_evidence(theta, w) for theta in HYPOTHESES.values()])
    assert_probabilities(sample(model), truth)


@pytest.mark.slow
def test_bounded_and_simplex_nuisance():
    counts, hits = np.array([7, 2, 1]), 3
    hypotheses = {"even": ([2.0, 2, 2], 4.0), "loaded": ([6.0, 1, 1], 1.5)}

    def clues(theta):
        faces, p = pm.Dirichlet("faces", np.array(theta[0])), pm.Beta("p", theta[1], 2)
        return [
            pmc.Clue("counts", pm.Multinomial.dist(10, faces), counts),
            pmc.Clue("hits", pm.Binomial.dist(5, p), hits),
        ]

    idata = fit(clues, hypotheses, weights=[[1.0], [1.0]], normalize=False)
    evidence = [
        stats.dirichlet_multinomial.logpmf(counts, alpha, 10) + stats.betabinom.logpmf(3, 5, a, 2)
        for alpha, a in hypotheses.values()
    ]
    assert_probabilities(idata, softmax(evidence))
    np.testing.assert_allclose(idata["posterior"]["faces"].sum("faces_dim_0"), 1)


@pytest.mark.slow
def test_hierarchical_nuisance_with_dims_and_a_function_that_branches():
    y = np.array([0.9, 1.4, -0.3, 0.8])

    def clues(theta):
        centre = pm.Normal("centre") if theta == "free" else 0 * pm.Normal("centre")
        effects = pm.Normal("effect", centre, 0.5, dims="site")
        return pmc.Clue("y", pm.Normal.dist(effects, 1), y, dims="site")

    with pm.Model(coords={"site": list("abcd")}) as model:
        declare(clues, ["zero", "free"])
    idata = sample(model)
    evidence = [stats.multivariate_normal.logpdf(y, cov=1.25 * np.eye(4) + v) for v in (0, 1)]
    assert_probabilities(idata, softmax(evidence))
    assert idata["posterior"]["effect"].dims == ("chain", "draw", "site")
    assert ("free", "effect[c]") in pmc.nuisance_summary(idata).index


@pytest.mark.slow
def test_conditional_clues_give_the_joint_likelihood():
    def clues(theta):
        sd = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
        return [
            pmc.Clue("first", pm.Normal.dist(theta[0], sd), Z[:, 0]),
            pmc.Clue("second", pm.Normal.dist(theta[1] + 0.5 * Z[:, 0], sd), Z[:, 1]),
        ]

    residuals = Z - np.outer(Z[:, 0], [0, 0.5])
    truth = softmax(conjugate.log_bayes_factors(HYPOTHESES, W, residuals))
    assert_probabilities(fit(clues, HYPOTHESES, weights=W), truth)


@pytest.mark.slow
def test_two_of_them_share_a_model_under_prefixes():
    with pm.Model() as model:
        for prefix, weights in {"left": W, "right": W[::-1]}.items():
            with pm.Model(prefix):
                declare(conjugate.clues, HYPOTHESES, weights=weights)
    idata = sample(model)
    with pytest.raises(ValueError, match="'left::h', 'right::h'"):
        pmc.hypothesis_summary(idata)
    table = pmc.hypothesis_summary(idata, "right::h")
    truth = conjugate.log_bayes_factors(HYPOTHESES, W[::-1])
    assert_within_errors(table["log_odds"], table["log_odds_mcse"], truth)
    assert len(pmc.nuisance_summary(idata, "left::h")) == 4


@pytest.mark.slow
def test_a_posterior_with_two_modes_is_sent_to_hypothesis_odds():
    def clues(theta):
        return pmc.Clue("z", pm.Normal.dist(pm.Normal("root", theta, 3) ** 2, 0.2), [4.0, 4.1])

    with pm.Model() as model, pytest.warns(pmc.CompositeWarning, match="hypothesis_odds"):
        declare(clues, [0.0, 0.5])
    with pytest.warns(pmc.CompositeWarning, match="may not cross"):
        assert not pmc.hypothesis_summary(sample(model, draws=200))["reliable"].any()
