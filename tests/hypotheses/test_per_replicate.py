"""A θ for each replicate, against quadrature over a single ψ."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import pymc_composite as pmc
from tests.helpers import assert_moments, assert_within_errors, sample, snapshot

rng = np.random.default_rng(0)
CLASSES = {"low": np.array([0.0, 0.0]), "mid": np.array([1.5, 0.5]), "high": np.array([2.0, 3.0])}
MEANS = np.array(list(CLASSES.values()))
TRUE = rng.integers(3, size=20)
Z = MEANS[TRUE] + rng.normal(0, 0.6, (20, 1)) + rng.normal(0, 0.5, (20, 2))
Z[4, 0] = np.nan
KNOWN = np.where(np.arange(20) < 5, TRUE, -1)
LABELS = [None if j < 0 else list(CLASSES)[j] for j in KNOWN]
PRIOR, W = np.array([0.5, 0.3, 0.2]), np.array([[0.9, 0.3], [0.1, 0.7]])
GRID = np.linspace(0.1, 3, 1500)


def table(z, slope=0.0):
    """Log-likelihoods by (grid point, replicate, clue, class). The second is given the first."""
    shifted = z - np.outer(np.nan_to_num(z[:, 0]), [0, slope])
    return np.nan_to_num(stats.norm.logpdf(shifted[..., None], MEANS.T, GRID[:, None, None, None]))


def mixtures(terms, w, prior=PRIOR):
    allowed = (KNOWN[:, None] < 0) | (KNOWN[:, None] == np.arange(3))
    return logsumexp(terms + np.where(allowed, np.log(prior), -np.inf)[:, None], axis=-1) @ w


def posterior(log_likelihood):
    return softmax(log_likelihood.sum(axis=1) + stats.halfnorm.logpdf(GRID))


def equation_7(terms, weights=W, prior=PRIOR):
    odds = ((terms[..., 1:] - terms[..., :1]) * weights).sum(axis=-2)
    return softmax(np.insert(odds, 0, 0, axis=-1) + np.log(prior), axis=-1)


def assert_means(draws, truth):
    error = az.mcse(draws.to_dataset(name="x"))["x"].values
    assert_within_errors(draws.mean(["chain", "draw"]).values, error, truth, slack=1e-4)


def declare(clues, hypotheses=CLASSES, **options):
    defaults = {"observed": LABELS, "prior": PRIOR, "per_replicate": True, "progressbar": False}
    return pmc.SuperCompositeEvidence("kind", clues, hypotheses, **defaults | options)


@pytest.fixture(scope="module")
def fitted():
    def clues(theta):
        return pmc.Clue("z", pm.Normal.dist(theta, pm.HalfNormal("sd")), Z, clue_axis=1)

    with pm.Model() as model:
        declare(clues, weights=W)
    return model, sample(model, target_accept=0.95)


def test_the_nuisance_is_learned_from_each_clues_own_mixture(fitted):
    p = posterior(mixtures(table(Z), W.mean(axis=1)))
    assert_moments(fitted[1]["posterior"]["sd"], p @ GRID, p @ GRID**2 - (p @ GRID) ** 2)


def test_class_probabilities_are_equation_7(fitted):
    p = posterior(mixtures(table(Z), W.mean(axis=1)))
    truth = np.tensordot(p, equation_7(table(Z)), 1)
    assert_means(fitted[1]["posterior"]["kind_probability"], truth)
    summary = pmc.hypothesis_summary(fitted[1])
    row = summary.loc[7, "mid"]
    assert_within_errors(row["probability"], row["probability_mcse"], truth[7, 1])


def test_new_replicates_are_predicted_and_the_model_is_unchanged(fitted):
    model, idata = fitted
    new, before = np.array([[1.0, 1.0], [np.nan, 2.0], [np.nan, np.nan]]), snapshot(model)
    frame = pd.DataFrame(new, index=["x", "y", "z"])[[1, 0]]
    predicted = pmc.predict(idata, {"z": frame}, model, progressbar=False)
    p = posterior(mixtures(table(Z), W.mean(axis=1)))
    truth = np.tensordot(p, equation_7(table(new)), 1)
    assert_means(predicted.isel(kind_replicate=[0, 1]), truth[:2])
    np.testing.assert_allclose(predicted.sel(kind_replicate="z").mean(["chain", "draw"]), PRIOR)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("observations", "message"),
    [({"y": Z}, "have no 'z'"), ({"z": Z[:, :1]}, "shape"), ({}, "have no 'z'")],
)
def test_bad_new_observations_are_refused(fitted, observations, message):
    with pytest.raises(ValueError, match=message):
        pmc.predict(fitted[1], observations, fitted[0])


def test_loo_leaves_out_a_replicate_with_its_label(fitted):
    terms = mixtures(table(Z), W.mean(axis=1))
    exact = -logsumexp(-terms, b=posterior(terms)[:, None], axis=0)
    result = pmc.loo(fitted[1], model=fitted[0], pointwise=True, progressbar=False)
    # The error of an importance sample, from the exact variance of its weights.
    squares = logsumexp(-2 * terms, b=posterior(terms)[:, None], axis=0)
    ess = az.ess(fitted[1], var_names="sd")["sd"].item()
    assert_within_errors(result.elpd_i, np.sqrt(np.expm1(squares + 2 * exact) / ess), exact)


@pytest.mark.slow
def test_a_conditional_clue_follows_the_new_observations():
    z, w = np.nan_to_num(Z), np.array([0.6, 0.4])

    def clues(theta):
        sd = pm.HalfNormal("sd")
        return [
            pmc.Clue("a", pm.Normal.dist(theta[0], sd), z[:, 0]),
            pmc.Clue(
                "b", pm.Normal.dist(theta[1] + 0.5 * pt.as_tensor(z[:, 0], name="a"), sd), z[:, 1]
            ),
        ]

    labels = pd.Series(LABELS, dtype="string")
    with pm.Model() as model:
        declare(clues, weights=w, observed=labels)
    idata, p = sample(model), posterior(mixtures(table(z, 0.5), w))
    new = np.array([[1.0, 1.0], [2.0, 2.5]])
    predicted = pmc.predict(idata, {"a": new[:, 0], "b": new[:, 1]}, model, progressbar=False)
    assert_means(predicted, np.tensordot(p, equation_7(table(new, 0.5), w[:, None]), 1))


@pytest.mark.slow
def test_new_columns_go_by_label():
    pair = pd.DataFrame([[1.0, 2], [2, 5], [3, 1]], columns=["u", "v"])

    def clues(theta):
        return [
            pmc.Clue("pair", pm.Normal.dist([theta, 0.0]), pair),
            pmc.Clue(
                "count", pm.Poisson.dist(theta * pt.as_tensor(pair["u"], name="u")), [1, 4, 2]
            ),
        ]

    with pm.Model() as model:
        declare(clues, [1.0, 2.0], observed=None, prior=[1, 1])
    idata = sample(model, draws=5, tune=5, compute_convergence_checks=False)
    new = {"pair": pd.DataFrame({"v": [9.0], "u": [3.0]}), "count": [5]}
    predicted = pmc.predict(idata, new, model, progressbar=False)[0, 0]
    terms = stats.norm.logpdf(3, [1, 2]) + stats.poisson.logpmf(5, [3, 6])
    np.testing.assert_allclose(predicted, [softmax(terms / 2)])


@pytest.mark.slow
def test_a_prior_with_an_unknown_slope_on_a_covariate():
    z, age = np.nan_to_num(Z), np.linspace(-1, 1, 20)
    slopes = np.linspace(-5, 5, 401)
    terms = stats.norm.logpdf(z[..., None], MEANS.T, 0.8)[None]

    def prior(slope, age):
        return softmax(np.multiply.outer(slope * age, [0, 1, 2]), axis=-1)

    with pm.Model() as model:
        trend = pm.Normal("slope") * pm.Data("age", age)
        declare(
            lambda theta: pmc.Clue("z", pm.Normal.dist(theta, 0.8), z, clue_axis=1),
            prior=pm.math.softmax(trend[:, None] * np.arange(3), axis=-1),
        )
    idata = sample(model)
    log_likelihood = [mixtures(terms, np.full(2, 0.5), prior(s, age)).sum() for s in slopes]
    p = softmax(log_likelihood + stats.norm.logpdf(slopes))
    assert_moments(idata["posterior"]["slope"], p @ slopes, p @ slopes**2 - (p @ slopes) ** 2)

    with pytest.raises(ValueError, match="'age'"):
        pmc.predict(idata, {"z": z[:2]}, model)
    predicted = pmc.predict(idata, {"z": z[:2], "age": [2.0, -2.0]}, model, progressbar=False)
    each = [equation_7(terms[0, :2], 0.5, prior(s, np.array([2, -2]))) for s in slopes]
    assert_means(predicted, np.tensordot(p, each, 1))


@pytest.mark.parametrize("labelled", [0, 2])
@pytest.mark.slow
def test_class_means_stay_aligned_from_clue_to_clue(labelled):
    rng = np.random.default_rng(1)
    truth = np.arange(120) % 2
    centres = np.array([[-2.0, 2.0, -2.0], [2.0, -2.0, 2.0]])
    z = centres[truth] + rng.normal(0, 0.7, (120, 3))

    def clues(theta):
        means = pm.Normal("means", 0, 3, shape=(2, 3))
        return pmc.Clue("z", pm.Normal.dist(means[theta], pm.HalfNormal("sd")), z, clue_axis=1)

    with pm.Model() as model:
        labels = [*truth[:labelled], *[None] * (120 - labelled)]
        declare(clues, [0, 1], prior=None, observed=labels, fit_weights=1 / 3)
    idata = sample(model, draws=400, chains=4)
    chosen = idata["posterior"]["kind_probability"].mean("draw").argmax("kind_hypothesis").values
    accuracy = (chosen == truth).mean(axis=1)
    assert (accuracy == 1).all() or (not labelled and (accuracy == 0).all())
    assert pmc.hypothesis_summary(idata)["reliable"].all()
