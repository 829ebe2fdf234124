"""Learned weights against a plain optimiser, and their way into the rest of the library."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pymc_composite as pmc
from pymc_composite._data import memory

MEANS = np.array([[0.0, 1.5, 0.0], [0.0, 1.5, 0.0], [0.0, 0.0, 1.5], [0.0, 0.1, -0.1]])
CLUES, KINDS = list("abcd"), ["well", "flu", "cold"]


def cases(size=300, seed=0):
    """Clues a and b nearly repeat each other, c tells the third kind, and d almost nothing."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=size)
    noise = rng.normal(size=(size, 4))
    noise[:, 1] = 0.9 * noise[:, 0] + np.sqrt(0.19) * noise[:, 1]
    return stats.norm.logpdf((MEANS.T[truth] + noise)[..., None], MEANS), truth


def labelled(values):
    return xr.DataArray(
        values, {"clue": CLUES, "hypothesis": KINDS}, ("case", "clue", "hypothesis")
    )


def plain_loss(weights, values, truth, ridge, lasso=0.0):
    columns = np.c_[np.zeros(4), weights.reshape(4, -1) * np.ones(2)]
    scores = np.nansum(columns * (values - values[..., :1]), axis=1) + np.log(np.bincount(truth))
    fit = -special.log_softmax(scores, axis=1)[np.arange(len(truth)), truth].sum()
    return fit + ridge * (weights**2).sum() / 2 + lasso * weights.sum()


@pytest.mark.parametrize("per_hypothesis", [False, True])
@pytest.mark.parametrize(("unit_sum", "lasso"), [(False, 0.0), (False, 5.0), (True, 0.0)])
@pytest.mark.parametrize("seed", range(3))
def test_weights_are_those_of_a_plain_optimiser(per_hypothesis, unit_sum, lasso, seed):
    values, truth = cases(seed=seed)
    values[np.random.default_rng(seed).random(values.shape[:2]) < 0.1] = np.nan
    size = 8 if per_hypothesis else 4
    sums = {"type": "eq", "fun": lambda w: w.reshape(4, -1).sum(axis=0) - 1}
    best = optimize.minimize(
        lambda w: plain_loss(w, values, truth, 2.0, lasso) / 300,
        np.full(size, 0.25),
        method="SLSQP",
        bounds=[(0, None)] * size,
        constraints=[sums] if unit_sum else [],
        tol=1e-14,
    )
    options = {"per_hypothesis": per_hypothesis, "unit_sum": unit_sum, "lasso": lasso}
    found = pmc.learn_weights(values, truth, null=0, ridge=2.0, **options)
    assert_allclose(found.to_numpy().ravel(), best.x, atol=2e-4)


def test_independent_clues_earn_a_weight_of_one():
    values, truth = cases(20_000)
    assert_allclose(pmc.learn_weights(values[:, [0, 2]], truth), 1, atol=0.05)  # 4 errors


def test_sample_weights_repeat_cases_and_balancing_is_a_sample_weight():
    values, truth = cases()
    counts = np.random.default_rng(0).integers(4, size=300)
    repeated = pmc.learn_weights(values.repeat(counts, axis=0), truth.repeat(counts))
    assert_allclose(pmc.learn_weights(values, truth, sample_weight=counts), repeated, atol=1e-8)
    by_hand = pmc.learn_weights(values, truth, sample_weight=100 / np.bincount(truth)[truth])
    assert_allclose(pmc.learn_weights(values, truth, class_weight="balanced"), by_hand, atol=1e-8)


def test_cross_validation_picks_the_ridge_that_predicts_best():
    values, truth = cases()
    assert pmc.learn_weights(values, truth, ridge=[1e4, 1.0]).attrs["ridge"] == 1
    noise = np.random.default_rng(0).normal(size=(300, 60, 3))
    assert pmc.learn_weights(noise, truth, ridge="cv").attrs["ridge"] >= 100


def test_selection_keeps_the_informative_clues():
    values, truth = cases(2000)
    names = np.array(KINDS)[truth]
    sparse = pmc.learn_weights(labelled(values), names, lasso=30)
    assert sparse.sel(clue="d") == 0 < sparse.sel(clue="c")
    chosen = pmc.learn_weights(labelled(values), names, projection=True, null="well").idxmax("clue")
    assert chosen.sel(hypothesis="flu") in ("a", "b")
    assert chosen.sel(hypothesis="cold") == "c"


def test_labels_align_and_the_default_null_ignores_their_order():
    values, truth = cases()
    array = labelled(values).assign_coords(case=np.arange(300) + 7)
    names = pd.Series(np.array(KINDS)[truth], np.arange(300) + 7)
    expected = pmc.learn_weights(array, names, per_hypothesis=True)
    mixed = array.isel(hypothesis=[2, 0, 1], clue=[3, 1, 0, 2]).transpose("clue", ...)
    found = pmc.learn_weights(mixed, names.sample(frac=1, random_state=0), per_hypothesis=True)
    assert found.attrs["null"] == expected.attrs["null"]
    xr.testing.assert_allclose(found.reindex_like(expected), expected, atol=1e-8)


def test_boolean_hypotheses_are_saved_and_named_ones_need_their_names(tmp_path):
    values, truth = cases()
    array = labelled(values)[..., :2].assign_coords(hypothesis=[True, False])
    weights = pmc.learn_weights(array, truth != 1, per_hypothesis=True, null=False)
    weights.to_netcdf(tmp_path / "weights.nc")
    loaded = xr.load_dataarray(tmp_path / "weights.nc")
    shares = [np.mean(truth != 1), np.mean(truth == 1)]
    plain = pmc.pool(array, weights[:, 0].values, prior=shares, normalize=False)
    assert_allclose(pmc.pool(array, loaded), plain)
    named = pmc.learn_weights(values, np.array(KINDS)[truth], projection=True, hypotheses=KINDS)
    with pytest.raises(ValueError, match="Label them as when learning"):
        pmc.pool(values, named)


def test_a_clue_unknown_under_a_hypothesis_gets_no_weight_there():
    values, truth = cases()
    values[:, 0, 2] = np.nan
    weights = pmc.learn_weights(values, truth, per_hypothesis=True, null=0)
    assert weights[0, 1] == 0 < weights[0, 0]
    assert np.isfinite(pmc.pool(values, weights)).all()


def test_a_clue_that_rules_out_keeps_a_positive_weight():
    values, truth = cases()
    values[:, 3] = 0
    values[truth == 0, 3, 1] = -np.inf
    assert np.isneginf(pmc.pool(values, pmc.learn_weights(values, truth))[truth == 0, 1]).all()


@pytest.mark.parametrize("named", [False, True])
def test_a_learned_matrix_carries_its_scale_and_null_everywhere(named, tmp_path):
    values, truth = cases()
    names = {"clues": CLUES, "hypotheses": KINDS} if named else {}
    labels, null = (np.array(KINDS)[truth], "flu") if named else (truth, 1)
    pmc.learn_weights(values, labels, per_hypothesis=True, null=null, **names).to_netcdf(
        tmp_path / "weights.nc"
    )
    weights = xr.load_dataarray(tmp_path / "weights.nc")
    z = np.array([0.7, 0.9, 0.8, 0.0])
    one = stats.norm.logpdf(z[:, None], MEANS)
    ratios = (np.insert(weights.to_numpy(), 1, 0, axis=1) * (one - one[:, [1]])).sum(axis=0)
    expected = special.softmax(ratios + np.log(np.bincount(truth)))

    def clues(theta):
        return [pmc.Clue(c, pm.Normal.dist(theta[i], 1), z[[i]]) for i, c in enumerate(CLUES)]

    hypotheses = dict(zip(KINDS, MEANS.T, strict=True))
    given = {"weights": weights}
    odds = pmc.hypothesis_odds(clues, hypotheses, **given, progressbar=False)
    with pm.Model():
        joint = pmc.SuperCompositeEvidence("kind", clues, hypotheses, **given)
    assert_allclose(np.exp(pmc.pool(pd.DataFrame(one, CLUES, KINDS), weights)), expected)
    assert_allclose(odds.probability, expected)
    assert_allclose(pm.draw(joint), expected)
    graph = pmc.pooling_graph(pd.DataFrame(one, CLUES, KINDS), weights)
    assert_allclose(graph.propagate().marginals["θ"], expected)
    with pytest.raises(ValueError, match="learned against the null 'flu'"):
        pmc.hypothesis_odds(clues, hypotheses, weights=weights, null="cold")


@pytest.mark.slow
def test_a_hypothesis_that_no_clue_supports_has_odds_of_one():
    values, truth = cases()
    weights = pmc.learn_weights(values, truth, per_hypothesis=True, null=0)
    weights[:, 1] = 0

    def clues(theta):
        dist = pm.Normal.dist(theta, pm.HalfNormal("sigma"))
        return pmc.Clue("z", dist, np.ones((5, 4)) + np.eye(5, 4), clue_axis=1)

    odds = pmc.hypothesis_odds(
        clues, dict(enumerate(MEANS.T)), weights=weights, method="laplace", progressbar=False
    )
    assert odds.log_bayes_factor[2] == pytest.approx(0, abs=1e-6)


def test_a_learned_vector_weights_a_potential():
    values, truth = cases()
    weights = pmc.learn_weights(labelled(values), np.array(KINDS)[truth])
    z = pd.DataFrame([[0.1, 0.2, 0.3, 0.4]], columns=CLUES)[CLUES[::-1]]
    with pm.Model() as model:
        clue = pmc.Clue("z", pm.Normal.dist(), z, clue_axis=1)
        pmc.CompositePotential("pool", clue, weights=weights)
    expected = weights.to_numpy() @ stats.norm.logpdf([0.1, 0.2, 0.3, 0.4])
    assert model.compile_logp(mode="FAST_COMPILE")({}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ridge": -1}, "`ridge` must be"),
        ({"ridge": "auto"}, "`ridge` must be"),
        ({"lasso": 1, "unit_sum": True}, "Drop either"),
        ({"labels": np.zeros(300, int)}, "all have one label"),
        ({"labels": np.arange(300) % 3 + 1}, "not among the hypotheses"),
        ({"labels": [0, 1, 1, 1] + [None] * 296}, "Too few cases have a label.*1, 3, 0"),
        ({"labels": np.full(300, np.nan)}, "Too few cases have a label"),
        ({"prior": np.ones((299, 3))}, r"or \(300, 3\) for a prior per case"),
        ({"prior": np.eye(3)[np.arange(300) % 3]}, "probability 0 to the label of case"),
        ({"labels": [0, 1]}, "one for each of 300"),
        ({"labels": np.arange(300) % 2, "per_hypothesis": True}, "No case has the label 2"),
        ({"sample_weight": -np.ones(300)}, "not negative"),
        ({"log_likelihood": np.zeros((300, 3))}, "needs shape"),
        ({"log_likelihood": np.full((300, 1, 3), np.inf)}, r"\+inf"),
        ({"log_likelihood": np.eye(3)[cases()[1]][:, None], "ridge": 0}, "separate the labels"),
    ],
)
def test_bad_input_is_named(options, message):
    values, truth = cases()
    with pytest.raises(ValueError, match=message):
        pmc.learn_weights(**{"log_likelihood": values, "labels": truth} | options)


@pytest.mark.parametrize("options", [{}, {"unit_sum": True}, {"projection": True}])
def test_clues_that_contradict_the_labels_are_refused(options):
    values, truth = cases()
    for wrong in -values, np.roll(values, 1, axis=2):
        with pytest.raises(ValueError, match=r"favour the wrong hypotheses.*order 0, 1, 2"):
            pmc.learn_weights(wrong, truth, **options)


def test_clues_that_do_not_help_get_no_weight_and_leave_the_prior():
    values, truth = cases()
    weights = pmc.learn_weights(values, truth, lasso=1e4)
    assert not weights.any()
    assert_allclose(np.exp(pmc.pool(values[0], weights, prior=[2, 1, 1])), [0.5, 0.25, 0.25])

    # Each class's mean is 0, so leaving a case out always moves its own class away from it.
    z, truth = np.tile([-1.0, 1.0], 200), np.arange(400) // 200
    held_out = stats.norm.logpdf(z[:, None], -z[:, None] / 199 * np.eye(2)[truth])
    assert not pmc.learn_weights(held_out[:, None], truth).any()


def test_memory_is_checked_for_the_working_arrays_and_for_values_in_a_file(monkeypatch, tmp_path):
    values, truth = cases(20_000)
    labelled(values).to_netcdf(tmp_path / "values.nc")
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: 10**6)
    with pytest.raises(MemoryError, match=r"working space.*fewer cases or clues"):
        pmc.learn_weights(np.zeros((2, 1000, 2)), [0, 1])
    refusal = pytest.raises(MemoryError, match=r"^The log-likelihood, of shape \(20000, 4, 3\)")
    with xr.open_dataarray(tmp_path / "values.nc") as lazy, refusal:
        pmc.learn_weights(lazy, np.array(KINDS)[truth])


@pytest.mark.parametrize("seed", range(5))
def test_contributions_add_up_to_the_log_odds(seed):
    rng = np.random.default_rng(seed)
    values, weights = rng.normal(size=(5, 4)), rng.dirichlet(np.ones(5), 3).T
    values[0], prior, (a, b) = np.nan, rng.dirichlet(np.ones(4)), rng.permutation(4)[:2]
    found = pmc.explain(values, weights, between=(a, b), prior=prior, null=2)
    posterior = pmc.pool(values, weights, prior=prior, null=2)
    assert found.log_odds == pytest.approx(posterior[a] - posterior[b], abs=1e-12)
    assert found.prior_log_odds == pytest.approx(np.log(prior[a] / prior[b]))
    assert found.contributions[0] == 0
