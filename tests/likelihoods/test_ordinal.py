"""Ordinal pairs, and the bivariate normal under them, against SciPy and quadrature."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import pymc_composite as pmc
from tests import reference
from tests.helpers import QUICK, log_likelihood, logp_and_gradient, sample

PAIRS, CORR = pmc.site_pairs(3), np.array([0.6, -0.3, 0.95])
CUTS = [np.array([0.2]), np.array([-1.0, 0.1, 0.8]), np.array([-0.5, 0.5])]
RNG = np.random.default_rng(0)
ANSWERS = np.where(RNG.uniform(size=(12, 3)) < 0.15, np.nan, RNG.integers([2, 4, 3], size=(12, 3)))
AGE = RNG.normal(size=(12, 1))


def by_quadrature(lower, upper, other_lower, other_upper, corr):
    """The log probability of a rectangle, by integrating over its first side."""
    x = np.linspace(max(lower, min(upper, 0) - 40), min(upper, max(lower, 0) + 40), 2**18 + 1)
    ends = (np.c_[[other_upper, other_lower]] - corr * x) / np.sqrt(1 - corr**2)
    high, low = special.log_ndtr(np.where(ends[1] > 0, -ends[::-1], ends))
    logs = stats.norm.logpdf(x) + high + np.log1p(-np.exp(low - high))
    return logs.max() + np.log(integrate.romb(np.exp(logs - logs.max()), x[1] - x[0]))


def table_of(mu=0.0, corr=CORR):
    terms, means = np.zeros((12, 3)), np.broadcast_to(mu, (12, 3))
    for row, pair in np.ndindex(12, 3):
        if not np.isnan(answers := ANSWERS[row, PAIRS[pair]]).any():
            sides = [
                np.r_[-np.inf, CUTS[i], np.inf][[int(k), int(k) + 1]] - means[row, i]
                for i, k in zip(PAIRS[pair], answers, strict=True)
            ]
            terms[row, pair] = by_quadrature(*np.ravel(sides), corr[pair])
    return terms


def test_the_distribution_function_against_scipy_and_in_the_tails():
    rng = np.random.default_rng(0)
    x, y, corr = *rng.normal(0, 1.5, (2, 40)), np.tanh(rng.normal(0, 1.5, 40))
    wanted = [
        stats.multivariate_normal.cdf(point, cov=[[1, r], [r, 1]])
        for *point, r in zip(x, y, corr, strict=True)
    ]
    found = pmc.bivariate_normal_logcdf(x, y, corr).eval(mode=QUICK)
    assert_allclose(np.exp(found), wanted, atol=1e-9)
    wanted = [
        by_quadrature(-np.inf, a, -np.inf, b, r) for a, b, r in zip(4 * x, 4 * y, corr, strict=True)
    ]
    found = pmc.bivariate_normal_logcdf(4 * x, 4 * y, corr).eval(mode=QUICK)
    assert_allclose(found, wanted, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("mode", [QUICK, pytest.param("JAX", marks=pytest.mark.slow)])
def test_the_slopes_of_the_distribution_function(mode):
    point = pt.matrix(shape=(3, 30))
    value = pmc.bivariate_normal_logcdf(point[0], point[1], point[2])
    function = pytensor.function([point], [value, pt.grad(value.sum(), point)], mode)
    x, y, corr = given = np.random.default_rng(0).uniform(-1, 1, (3, 30)) * np.c_[[6, 6, 0.98]]
    logs, slopes = function(given)
    sd = np.sqrt(1 - corr**2)
    wanted = [
        stats.norm.logpdf(x) + stats.norm.logcdf(y, corr * x, sd),
        stats.norm.logpdf(y) + stats.norm.logcdf(x, corr * y, sd),
        stats.norm.logpdf(x) + stats.norm.logpdf(y, corr * x, sd),
    ]
    assert_allclose(slopes, np.exp(wanted - np.asarray(logs)), rtol=1e-6, atol=1e-9)


def model_of(observed=lambda: ANSWERS, covariate=0, weights=1):
    with pm.Model() as model:
        x = pm.Normal("x", [0, 1, 1])
        options = {"thresholds": [c * x[1] for c in CUTS], "corr": CORR * x[2] / 1.01}
        clue = pmc.pairwise_ordinal("a", observed(), pairs=PAIRS, mu=x[0] * covariate, **options)
        pmc.CompositePotential("pool", clue, weights=weights, normalize=False)
    return model


@pytest.mark.parametrize(
    ("covariate", "mode"),
    [
        (AGE, QUICK),
        *(pytest.param(np.array([1, 0, -2]), x, marks=pytest.mark.slow) for x in ("NUMBA", "JAX")),
    ],
)
def test_density_and_gradient(covariate, mode):
    weights, x = [2, 0, 0.5], np.array([0.4, 1, 1.01])
    model = cloudpickle.loads(cloudpickle.dumps(model_of(covariate=covariate, weights=weights)))
    total = (table_of(0.4 * covariate) * weights).sum()
    assert log_likelihood(model, x=x) == pytest.approx(total, rel=1e-8)
    logp = model.compile_logp(mode=QUICK)
    wanted = [(logp({"x": x + h}) - logp({"x": x - h})) / 2e-6 for h in 1e-6 * np.eye(3)]
    value, gradient = logp_and_gradient(model, mode, x=x)
    assert_allclose([value, *gradient], [logp({"x": x}), *wanted], rtol=1e-6)


def test_categoricals_booleans_and_new_data():
    codes = np.nan_to_num(ANSWERS, nan=-1).astype(int)
    table = pd.DataFrame(
        {
            "agrees": pd.array(ANSWERS[:, 0]).astype("boolean"),
            "often": pd.Categorical.from_codes(codes[:, 1], list("zyxw"), ordered=True),
            "stars": pd.array(ANSWERS[:, 2], "Int8"),
        }
    )
    x, terms = [0, 1, 1.01], table_of()
    assert log_likelihood(model_of(lambda: table), x=x) == pytest.approx(terms.sum())
    whole = ~np.isnan(ANSWERS).any(axis=1)
    model = model_of(lambda: pm.Data("data", codes[whole][:2]))
    pm.set_data({"data": codes[whole]}, model)
    assert log_likelihood(model, x=x) == pytest.approx(terms[whole].sum())
    assert log_likelihood(model, x=[0, -1, 1]) == log_likelihood(model, x=[0, 1, 2]) == -np.inf


def test_draws_have_the_probabilities():
    count, options = 20_000, {"thresholds": CUTS, "corr": CORR, "pairs": PAIRS, "mu": 0.3}
    clue = pmc.pairwise_ordinal("a", np.zeros((count, 3)), **options)
    draws = pm.draw(clue.dist, random_seed=0, mode=QUICK)
    shares = (draws[:, None] == ANSWERS[:, PAIRS]).all(axis=-1).mean(axis=0)
    wanted = np.exp(table_of(0.3)) * ~np.isnan(ANSWERS[:, PAIRS]).any(axis=-1)
    assert_allclose(shares, wanted, atol=4 * np.sqrt(0.25 / count))


TABLE = pd.DataFrame(ANSWERS, columns=list("abc"))


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("at 'b', an answer is not", {"observed": TABLE + np.array([0, 1, 0])}),
        ("at 'c', an answer is not", {"observed": TABLE / [1, 1, 2]}),
        ("categories of 'a' have no order", {"observed": TABLE.astype({"a": "category"})}),
        ("at 'b', the `thresholds` do not increase", {"thresholds": [[0], [1, 0, 2], [0, 1]]}),
        (r"has shape \(2,\). Give shape \(3, cuts\)", {"thresholds": np.zeros(2)}),
        ("sites 'a', 'b' has a correlation of 1", {"corr": [-1, 0, 0]}),
    ],
)
def test_bad_input_is_named(message, options):
    given = {"observed": TABLE, "thresholds": CUTS, "corr": CORR, "pairs": PAIRS}
    with pytest.raises(ValueError, match=message):
        pmc.pairwise_ordinal("a", **given | options)


@pytest.mark.slow
def test_five_factors_as_lavaan_has_them():
    wanted = pd.DataFrame(reference.answers("designs")["bfi"]["parameters"], ["estimate", "se"]).T
    found = pmc.godambe(
        reference.personality_model(), small_sample=False, progressbar=False
    ).summary()
    items, factors = reference.personality_answers().columns, np.array(list("ACENO"))
    loadings, upper = [f"f{item[0]} =~ {item}" for item in items], np.triu_indices(5, 1)
    between = [f"f{a} ~~ f{b}" for a, b in zip(*factors[np.array(upper)], strict=True)]
    wanted = wanted.loc[loadings + between + [f"{i} | t{k}" for i in items for k in range(1, 6)]]
    signs = np.sign(found["estimate"][:25:5].to_numpy() / wanted["estimate"][:25:5].to_numpy())
    signs = np.r_[signs.repeat(5), np.outer(signs, signs)[upper], np.ones(125)]
    assert_allclose(found["estimate"] * signs, wanted["estimate"], atol=2e-3)
    assert_allclose(found["se"], wanted["se"], atol=2e-3)


@pytest.mark.slow
def test_a_calibrated_posterior_has_the_sandwichs_spread():
    rng, pairs = np.random.default_rng(0), pmc.site_pairs(6)
    answers = rng.normal(size=(400, 1)) + rng.normal(size=(400, 6)) > 0.3 * np.sqrt(2)
    with pm.Model():
        options = {"thresholds": pm.Normal("cut") * np.ones((6, 1)), "corr": pm.Uniform("corr")}
        pmc.CompositePotential("pool", pmc.pairwise_ordinal("a", answers, pairs=pairs, **options))
        calibrated = pmc.calibrate(small_sample=False, progressbar=False)
    idata = sample(calibrated)
    for name, truth in {"cut": 0.3, "corr": 0.5}.items():
        draws = idata["posterior"][name]
        assert draws.std() == pytest.approx(calibrated.godambe.se[name], rel=0.12)
        assert abs(draws.mean() - truth) < 4 * draws.std()
    forward = pm.sample_posterior_predictive(idata.isel(draw=[0]), calibrated, progressbar=False)
    assert forward["posterior_predictive"]["a"].shape == (2, 1, 400, 15, 2)


def test_infinite_thresholds_are_refused_with_the_remedy():
    cuts = np.array([[0, np.inf], [-1, 1]])
    with pytest.raises(ValueError, match="give a list with the finite `thresholds`"):
        pmc.pairwise_ordinal("z", [[0, 2], [1, 1]], thresholds=cuts, corr=0.3, pairs=[[0, 1]])


def test_correlations_by_replicate_follow_their_labels():
    answers = pd.DataFrame([[0, 0], [0, 1], [1, 1]], index=list("abc"))
    corr = pd.DataFrame([0.1, -0.5, 0.8], index=answers.index).iloc[::-1]
    with pm.Model() as model:
        options = {"thresholds": np.zeros((2, 1)), "corr": corr, "pairs": [[0, 1]]}
        pmc.CompositePotential("pool", pmc.pairwise_ordinal("z", answers, **options))
    orthants = 1 / 4 + np.arcsin([0.1, 0.5, 0.8]) / (2 * np.pi)
    assert model.compile_logp(mode="FAST_COMPILE")({}) == pytest.approx(np.log(orthants).sum())


def test_one_binary_field_knows_where_its_pairs_lie():
    rng = np.random.default_rng(0)
    xy, z = rng.uniform(size=(400, 2)), rng.integers(2, size=400)
    with pm.Model():
        options = {"thresholds": np.zeros((400, 1)), "pairs": pmc.site_pairs(xy, nearest=2)}
        clue = pmc.pairwise_ordinal("z", z, corr=0.1, mu=pm.Normal("mu"), **options)
        pmc.CompositePotential("pool", clue)
        own, given = (
            pmc.godambe(bandwidth=0.15, progressbar=False, **more)
            for more in ({}, {"locations": xy})
        )
    assert own.se["mu"] == given.se["mu"]


def survey(unused, shared=False):
    """Nobody gives one of the four answers to the item 'b'."""
    rng, words = np.random.default_rng(0), ["never", "rarely", "often", "always"]
    codes = np.digitize(rng.normal(size=(200, 1)) + rng.normal(size=(200, 3)), [-1, 0, 1])
    codes[codes[:, 1] == unused, 1] = 1 if unused != 1 else 2
    columns = (pd.Categorical.from_codes(x, words, ordered=True) for x in codes.T)
    answers, ordered = (
        pd.DataFrame(dict(zip("abc", columns, strict=True))),
        pm.distributions.transforms.ordered,
    )
    with pm.Model() as model:
        cuts = pm.Normal("cuts", [-1, 0, 1], shape=(1 if shared else 3, 3), transform=ordered)
        options = {"thresholds": cuts * np.ones((3, 1)), "corr": pm.Uniform("corr"), "pairs": PAIRS}
        pmc.CompositePotential("pool", pmc.pairwise_ordinal("z", answers, **options))
    return model


@pytest.mark.parametrize("fit", [pmc.maximum_likelihood, pmc.godambe])
@pytest.mark.parametrize(("code", "word"), [(0, "never"), (2, "often"), (3, "always")])
def test_an_answer_that_nobody_gave_is_named(fit, code, word):
    with pytest.raises(ValueError, match=f"nobody gave the answer '{word}' to item 'b'"):
        fit(survey(code))


def test_an_answer_that_nobody_gave_does_no_harm_where_items_share_their_thresholds():
    assert pmc.maximum_likelihood(survey(3, shared=True)).reliable


@pytest.mark.slow
def test_an_answer_that_nobody_gave_has_a_posterior():
    top = sample(survey(3), draws=300)["posterior"]["cuts"][..., 1, 2]
    # With none of 200 in it, the answer's share is under 3% by any reckoning.
    assert stats.norm.sf(top).mean() < 0.03


def test_thresholds_must_start_in_order():
    with pm.Model(), pytest.raises(ValueError, match="`initval` that increases"):
        pmc.pairwise_ordinal(
            "a", ANSWERS, thresholds=pm.Normal("cuts", shape=(3, 3)), corr=0.3, pairs=PAIRS
        )
