"""Conditional clues: closed forms, refits, and what must not change the answer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import pymc_composite as pmc
from pymc_composite import CompositeClassifier, CompositeWarning
from pymc_composite._pymc.progress import silent
from pymc_composite.learning import groups
from pymc_composite.learning.conditional import ConditionalClues
from pymc_composite.learning.families import Training
from pymc_composite.pooling.learning import cases as chunking
from pymc_composite.pooling.learning.minimise import CLUE_SD, HYPOTHESIS_SD, KIND_SD, KindPenalty
from tests.benchmarks.classifier_data import load

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def fit(X, y, sample_weight=None, **options):
    return CompositeClassifier(conditional=True, **options).fit(X, y, sample_weight)


def related(size=150, seed=0, gaps=0.0, mixed=False):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=size)
    noise = rng.normal(size=(size, 5)) + 2 * rng.normal(size=(size, 1))
    table = pd.DataFrame(noise + rng.normal(size=(3, 5))[y], columns=list("abcde"))
    if mixed:
        site = (y + rng.integers(2, size=size)) % 3
        table = table.assign(site=np.array(list("xyz"))[site], a=table["a"] + 2 * site)
    return table.mask(rng.random(table.shape) < gaps), y


@pytest.fixture(params=["all earlier columns", "a few"])
def parents(request, monkeypatch):
    if request.param == "a few":
        monkeypatch.setattr(groups, "MOST_IN_FULL", 0)
        monkeypatch.setattr(groups, "MOST_PARENTS", 2)


def normal_given(x, mean, covariance):
    """The law of the last entry given the others that are present."""
    seen = np.flatnonzero(~np.isnan(x[:-1]))
    slopes = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen, -1])
    variance = covariance[-1, -1] - slopes @ covariance[seen, -1]
    return mean[-1] + slopes @ (x - mean)[seen], np.sqrt(variance)


def moments(values, y, counts, ridge, borrowed, shares):
    """Each class's mean, with the shared covariance and with its own."""
    own = [counts * (y == k) for k in range(3)]
    sums = [np.atleast_2d(np.cov(values.T, aweights=w, ddof=0)) * w.sum() for w in own]
    shared = sum(sums) + np.diag(ridge)
    return [
        (
            np.average(values, axis=0, weights=w),
            shared / counts.sum(),
            (s + share * np.diag(ridge) + borrowed * shared) / (w.sum() + borrowed * counts.sum()),
        )
        for w, s, share in zip(own, sums, shares, strict=True)
    ]


@parametrize_with_checks([CompositeClassifier(shapes=False)])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_the_shared_normal_clues_are_linear_discriminant_analysis():
    X, y = related()
    fitted = fit(
        X, y, weights=np.repeat([0, 1, 0], 5), normalize=False, families="normal", smoothing=0
    )
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(X, y).predict_proba(X)
    assert_allclose(fitted.predict_proba(X), expected, atol=1e-6)


def test_a_clue_is_given_those_of_its_parents_that_are_present(parents):
    (X, y), new = related(), related(12, gaps=0.35)[0]
    fitted = fit(X, y, smoothing=0, shapes=False)
    found = fitted.log_likelihood(new).to_numpy()[:, 5:].reshape(12, 2, 5, 3)
    assert max(map(len, fitted.given_.values())) >= 2
    for at, (column, given) in enumerate(fitted.given_.items()):
        names = [*given, column]
        borrowed = (5 + (len(names) if groups.MOST_IN_FULL == 0 else 5) / 2) / 150
        laws = moments(
            X[names].to_numpy(), y, np.ones(150), np.zeros(len(names)), borrowed, [0] * 3
        )
        for case, kind, k in np.ndindex(12, 2, 3):
            x = new[names].to_numpy()[case]
            expected = stats.t.logpdf(x[-1], 5, *normal_given(x, laws[k][0], laws[k][1 + kind]))
            assert_allclose(found[case, kind, at, k], expected, atol=1e-5)


def test_training_cases_are_scored_as_by_fits_without_them(parents):
    X, y = related(40)
    counts = np.random.default_rng(0).choice([0.5, 1, 3], 40)
    first, training = fit(X, y, counts)._conditional, Training(y, counts, 3)
    values, shares = first.read(X), np.bincount(y, counts) / counts.sum()
    clues, (ridge, borrowed) = ConditionalClues.of_training(
        first.columns, first.variables, values, training, silent
    )
    pieces = clues.held_out_pieces(values, training, (ridge, borrowed), np.arange(40))
    ((_, squares, variances),) = pieces
    for case, (at, given) in ((i, p) for i in range(40) for p in enumerate(clues.groups.parents())):
        used, rest = [*given, at], counts - np.minimum(counts, 1) * (np.arange(40) == case)
        laws = moments(values[:, used], y, rest, ridge[used], borrowed[at % len(borrowed)], shares)
        for k, kind in np.ndindex(3, 2):
            mean, sd = normal_given(values[case, used], laws[k][0], laws[k][1 + kind])
            found = squares[case, k, kind, at], variances[case, k, kind, at]
            assert_allclose(found, [((values[case, at] - mean) / sd) ** 2, sd**2], atol=1e-9)


def test_gaps_in_training_do_not_blur_a_relation():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=4000)
    a = rng.normal(3 * y)
    X = pd.DataFrame({"a": a, "b": rng.normal(a - y, 0.1)})
    fitted = fit(X.mask(rng.random(X.shape) < 0.3), y, families="normal")
    found = fitted.log_likelihood(X[:1].assign(a=1.0, b=1.0)).sel(hypothesis=0)
    peak = stats.norm.logpdf(0, scale=0.1)
    assert_allclose(found.sel(clue=["b given a (shared)", "b given a (by class)"]), peak, atol=0.08)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("gaps", [0, 0.15])
def test_order_units_and_copies_of_columns_change_nothing(parents, seed, gaps):
    (X, y), rng = related(200, seed, gaps, mixed=True), np.random.default_rng(seed)
    changed = X.assign(again=X["a"], and_again=X["a"], other=X["c"], place=X["site"], same=1.0)
    for name in changed.columns.difference(["site", "place"]):
        changed[name] = (changed[name] + rng.normal(0, 50)) * rng.normal() * 10 ** rng.normal(0, 6)
    changed = changed[rng.permutation(changed.columns)]
    expected = fit(X[:150], y[:150]).predict_proba(X[150:])
    assert_allclose(fit(changed[:150], y[:150]).predict_proba(changed[150:]), expected, atol=1e-6)


def test_ties_in_the_order_are_broken_by_the_data():
    X, y = related()
    for k in range(3):  # the same values in each class, so that every moment agrees
        X.loc[y == k, "b"] = np.sort(X["a"][y == k])[X["b"][y == k].rank().astype(int) - 1]
    assert fit(X, y).given_ == fit(X.iloc[:, ::-1], y).given_


def test_a_copy_stands_in_for_a_missing_parent():
    X, y = related()
    fitted = fit(X.assign(copy=-X["a"]), y)
    whole, one = (fitted.log_likelihood(X.assign(a=a, copy=-X["a"])) for a in (X["a"], np.nan))
    assert_allclose(one[:, 1:], whole[:, 1:])


def test_a_sum_of_other_columns_does_no_harm():
    X, y = related(2300)
    losses = [
        log_loss(y[300:], fit(table[:300], y[:300]).predict_proba(table[300:]))
        for table in (X, X.assign(total=X["a"] + X["b"], rounded=X["c"].round(3)))
    ]
    assert losses[1] < 1.05 * losses[0]


def test_a_number_is_read_against_a_category():
    rng = np.random.default_rng(0)
    y, site = rng.integers(2, size=(2, 3000))
    X = pd.DataFrame({"level": rng.normal(2 * y + 2 * site), "site": np.array(["x", "y"])[site]})
    fitted = fit(X, y, families={"level": "normal"})
    exact = special.expit(2 * (X["level"] - 2 * site - 1))
    assert fitted.given_ == {"level": ["site"]}
    assert abs(fitted.predict_proba(X)[:, 1] - exact).mean() < 0.025
    with pytest.warns(CompositeWarning, match="'new'"):
        assert_allclose(*(fitted.predict_proba(X.assign(site=site)) for site in ("new", None)))


def test_classes_that_differ_only_in_a_correlation(parents):
    rng = np.random.default_rng(0)
    y, a = rng.integers(2, size=2000), rng.normal(size=2000)
    X = np.c_[a, rng.normal(0.9 * (2 * y - 1) * a, np.sqrt(0.19))]
    best = 0.5 + np.arcsin(0.9) / np.pi
    assert fit(X[:500], y[:500]).score(X[500:], y[500:]) > best - 0.03


@pytest.mark.parametrize(("columns", "gaps"), [(40, 0), (40, 0.3), (400, 0), (400, 0.3)])
def test_noise_gives_no_confidence(columns, gaps):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, columns)), np.arange(600) % 2
    X[rng.random(X.shape) < gaps] = np.nan
    assert log_loss(y[100:], fit(X[:100], y[:100]).predict_proba(X[100:])) < 1.2 * np.log(2)


def test_many_columns_are_each_given_their_few_relatives():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    X = rng.normal(size=(200, 100)).repeat(3, axis=1) + rng.normal(y[:, None], 0.5, (200, 300))
    pairs = [(i, j) for i, given in fit(X, y).given_.items() for j in given]
    assert sum(i // 3 == j // 3 for i, j in pairs) == 300
    assert len(pairs) < 330


@pytest.mark.parametrize("per_hypothesis", [True, False])
def test_explanations_add_up(per_hypothesis):
    X, y = related(gaps=0.2, mixed=True)
    fitted = fit(X, y, per_hypothesis=per_hypothesis)
    log_p = fitted.predict_log_proba(X)
    assert_allclose(pmc.pool(fitted.log_likelihood(X), fitted.weights_), log_p)
    for case in range(10):
        found = fitted.explain(X.iloc[case], between=(2, 0))
        assert found.log_odds == pytest.approx(log_p[case, 2] - log_p[case, 0])
        assert found.typicality.isna().sum() == X.iloc[case].isna() @ np.array([4] * 5 + [2])
    assert "bar" in pmc.plot_contributions(found, backend="none").viz
    mark = "square" if per_hypothesis else "bar"
    assert mark in pmc.plot_weights(fitted.weights_, backend="none").viz


def test_a_clue_never_takes_the_name_of_a_column():
    X, y = related()
    X = X[["a"]].assign(**{"a (shared)": "constant", "a (shape)": 0})
    added = ["a (shared)'", "a (by class)", "a (shape)'"]
    assert fit(X, y).weights_.indexes["clue"].tolist() == [*X, *added]


def test_a_case_that_only_breaks_a_relation_fits_no_class():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=4000)
    a = rng.normal(y)
    X = pd.DataFrame({"a": a, "b": rng.normal(a, 0.05)})
    fitted, odd = fit(X[:1000], y[:1000]), X[:1].assign(a=0.0, b=1.0)
    assert fitted.fits_none(X[1000:]).mean() < 0.015
    assert fitted.fits_none(odd).all()
    assert " given " in fitted.explain(odd).typicality.idxmin()
    assert not CompositeClassifier(conditional=False).fit(X, y).fits_none(odd).any()


@pytest.mark.parametrize("null", [None, 1])
def test_the_penalty_is_the_precision_of_its_three_terms(null):
    kinds, rivals = np.array([0, 0, 1, 1, 1, 3]), 1 if null is None else 3
    same = [np.equal.outer(x, x) for x in (kinds.repeat(rivals), np.arange(6).repeat(rivals))]
    covariance = KIND_SD**2 * same[0] + CLUE_SD**2 * same[1] + HYPOTHESIS_SD**2 * np.eye(6 * rivals)
    weights = np.random.default_rng(0).random((6, rivals))
    expected = np.linalg.solve(covariance, weights.ravel()).reshape(6, rivals)
    if null is not None:
        weights, expected = (np.insert(x, null, 0, axis=1) for x in (weights, expected))
    assert_allclose(KindPenalty(kinds, null)(weights), expected)


def test_the_other_options_keep_their_meaning():
    X, y = related()
    X = X.assign(copy=X["a"], same=0.0)
    assert_allclose(fit(X, y, unit_sum=True).weights_.sum("clue"), 1)
    assert (fit(X, y, lasso=5).weights_ == 0).sum() > (fit(X, y).weights_ == 0).sum()
    assert fit(X, y, ridge=[0.1, 1e5]).weights_.attrs["ridge"] == 0.1
    assert_allclose(fit(X, y, weights="equal").weights_, np.r_[[1] * 6, 0, [1] * 10] / 16)
    first = fit(X, y, held_out=False)
    assert_allclose(fit(X, y, weights=first.weights_).predict_proba(X), first.predict_proba(X))


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_chunks_and_a_class_of_one_case(gaps, monkeypatch):
    X, y = related(gaps=gaps, mixed=True)
    y[0] = 3
    expected = fit(X, y).predict_log_proba(X)
    monkeypatch.setattr(chunking, "CELLS_PER_CHUNK", 300)
    assert np.isfinite(expected).all()
    assert_allclose(fit(X, y).predict_log_proba(X), expected, atol=1e-6)


def test_a_table_without_numbers_has_no_conditional_clues():
    X, y = related(mixed=True)
    fitted = fit(X[["site"]].assign(same=1.0), y)
    assert fitted.given_ == {}
    assert fitted.score(X[["site"]].assign(same=1.0), y) > 0.45


def test_bad_input_is_named():
    X, y = related()
    fitted = fit(X, y, shapes=False)
    with pytest.raises(ValueError, match=r"'c' holds .*overflows"):
        fitted.predict(X.assign(c=1e120))
    assert fitted.fits_none(X.assign(c=1e200)).all()
    with pytest.raises(ValueError, match="True or False"):
        fitted.set_params(conditional="no").fit(X, y)
    with pytest.raises(MemoryError, match=r"\(20000, 800000, 5000\)"):
        fit(np.broadcast_to(0.0, (20_000, 200_000)), np.arange(20_000) % 5000)


@pytest.mark.parametrize(("name", "bar"), [("iris", 0.071), ("wine", 0.051), ("crabs", 0.108)])
def test_the_default_beats_tuned_logistic_regression(name, bar):
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    model = CompositeClassifier()
    assert -cross_val_score(model, *load(name), cv=folds, scoring="neg_log_loss").mean() < bar
