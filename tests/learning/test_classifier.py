"""The classifier: scikit-learn's contract, closed forms, awkward tables and published results."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn import datasets
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pymc_composite as pmc
from pymc_composite import CompositeClassifier
from pymc_composite.pooling.learning import cases as chunking
from tests import reference

WINE, CULTIVAR = datasets.load_wine(return_X_y=True, as_frame=True)
PLAIN = {"conditional": False, "shapes": False}
EXACT = {"families": "normal", "smoothing": 0, **PLAIN}
# The classes are N(0, 1) and N(2, 1), so that x = 2 has a log ratio of 2.
X, Y = np.array([[-1.0], [1.0], [1.0], [3.0]]), [0, 0, 1, 1]


def mixed_table(size=400):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=size)
    table = {
        "size": rng.normal(y),
        "colour": np.array(list("rgb"))[
            np.where(rng.random(size) < 0.6, y, rng.integers(3, size=size))
        ],
        "visits": rng.poisson(1 + 2 * y),
        "flag": rng.random(size) < 0.2 + 0.3 * y,
    }
    return pd.DataFrame(table), y


@parametrize_with_checks(
    [CompositeClassifier(), CompositeClassifier(**PLAIN), CompositeClassifier("equal")]
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), CompositeClassifier())
    grid = {"compositeclassifier__weights": ["equal", "learned"]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3).fit(WINE, CULTIVAR)
    assert search.best_params_ == {"compositeclassifier__weights": "learned"}


@pytest.mark.parametrize(("weights", "expected"), [("equal", 0.880797), ("naive", 0.999999998)])
def test_ten_copies_count_once_under_equal_weights(weights, expected):
    fitted = CompositeClassifier(weights, **EXACT).fit(X.repeat(10, axis=1), Y)
    other = fitted.predict_proba(np.full((1, 10), 2))[0, 0]
    assert other == pytest.approx(1 - expected, rel=1e-5 if weights == "equal" else 0.05)


def test_a_missing_clue_drops_out_and_the_other_weights_stay():
    fitted = CompositeClassifier([0.5, 0.5], prior=None, **EXACT).fit(X.repeat(2, axis=1), Y)
    found = fitted.predict_proba([[2, np.nan], [np.nan, np.nan]])[:, 1]
    assert_allclose(found, [0.731059, 0.5], atol=1e-6)


@pytest.mark.parametrize("extra", [[-1e6, 1e6, -1e6, 1e6], [7, 7, 7, 7]])
def test_a_wide_or_constant_feature_changes_nothing(extra):
    fitted = CompositeClassifier("naive", **EXACT).fit(np.c_[X, extra], Y)
    assert fitted.predict_proba([[2, 5]])[0, 1] == pytest.approx(0.880797, abs=1e-6)


def test_an_unseen_category_drops_out():
    table, y = mixed_table()
    fitted = CompositeClassifier().fit(table, y)
    with pytest.warns(pmc.CompositeWarning, match="'colour' drops out in 400 of 400.*'mauve'"):
        unseen = fitted.predict_proba(table.assign(colour="mauve"))
    assert_allclose(unseen, fitted.predict_proba(table.assign(colour=None)))
    assert not np.allclose(unseen, fitted.predict_proba(table))


def test_naive_weights_are_gaussian_naive_bayes():
    found = CompositeClassifier("naive", **EXACT).fit(WINE, CULTIVAR).predict_log_proba(WINE)
    expected = GaussianNB(var_smoothing=0).fit(WINE, CULTIVAR).predict_log_proba(WINE)
    assert_allclose(found, expected, atol=1e-5)


def test_each_family_is_its_scipy_distribution():
    table, y = mixed_table()
    table["visits"] *= 2  # overdispersed
    fitted = CompositeClassifier(families={"visits": "count"}, smoothing=0).fit(table, y)
    found, own = fitted.log_likelihood(table).sel(hypothesis=1), table[y == 1]
    t = stats.t(5, own["size"].mean(), own["size"].std(ddof=0))
    mean, variance = own["visits"].mean(), own["visits"].var(ddof=0)
    count = stats.nbinom(mean**2 / (variance - mean), mean / variance)
    shares = table["colour"].map(own["colour"].value_counts(normalize=True))
    assert_allclose(found.sel(clue="size"), t.logpdf(table["size"]))
    assert_allclose(found.sel(clue="visits"), count.logpmf(table["visits"]))
    assert_allclose(found.sel(clue="colour"), np.log(shares))


def test_weights_are_learned_from_fits_that_leave_each_case_out():
    table, y = mixed_table(120)
    options = {"families": {"visits": "count"}, "smoothing": 0, **PLAIN}
    table = table.drop(columns=["colour", "flag"])
    refits = [
        CompositeClassifier("naive", **options)
        .fit(table.drop(k), np.delete(y, k))
        .log_likelihood(table.loc[[k]])[0]
        for k in table.index
    ]
    found = CompositeClassifier(per_hypothesis=False, **options).fit(table, y).weights_
    assert_allclose(found, pmc.learn_weights(np.array(refits), y), atol=1e-5)


def test_units_names_and_dtypes_change_nothing():
    table, y = mixed_table()
    table.loc[::7, "size"] = np.nan
    expected = CompositeClassifier().fit(table, y).predict_proba(table)
    scaled = table.assign(size=table["size"] * 1e-9, visits=table["visits"] * 1e12 + 5, same=1.0)
    nullable = table.convert_dtypes().astype({"colour": "category"})
    for other in (scaled, nullable, table.to_numpy(), table.to_numpy().tolist()):
        found = CompositeClassifier().fit(other, np.array(list("zam"))[y]).predict_proba(other)
        assert_allclose(found[:, [2, 0, 1]], expected, atol=1e-7)


def test_a_class_of_one_case_is_no_obstacle():
    y = CULTIVAR.to_numpy().copy()
    y[0] = 3
    fitted = CompositeClassifier().fit(WINE, y)
    assert np.isfinite(fitted.predict_log_proba(WINE)).all()
    assert fitted.score(WINE, y) > 0.97


def test_chunks_change_nothing(monkeypatch):
    expected = CompositeClassifier().fit(WINE, CULTIVAR).predict_proba(WINE)
    monkeypatch.setattr(chunking, "CELLS_PER_CHUNK", 1000)
    assert_allclose(CompositeClassifier().fit(WINE, CULTIVAR).predict_proba(WINE), expected)


def test_a_given_matrix_is_equation_7():
    weights = {0: {"proline": 1.0}, 2: {"flavanoids": 0.5, "hue": 0.5}}
    fitted = CompositeClassifier(weights, prior=[1, 1, 1]).fit(WINE, CULTIVAR)
    values = fitted.log_likelihood(WINE)
    ratio = values - values.sel(hypothesis=1)
    third = ratio.sel(hypothesis=2, clue=["flavanoids", "hue"]).mean("clue")
    scores = np.c_[ratio.sel(hypothesis=0, clue="proline"), np.zeros(178), third]
    assert fitted.null_ == 1
    assert_allclose(fitted.predict_proba(WINE), special.softmax(scores, axis=1))


def test_an_explanation_adds_up_and_gives_tail_probabilities():
    fitted = CompositeClassifier(**EXACT).fit(WINE, CULTIVAR)
    found, log_p = fitted.explain(WINE.iloc[0]), fitted.predict_log_proba(WINE[:1])[0]
    assert found.log_odds == pytest.approx(log_p[found.between[0]] - log_p[found.between[1]])
    z = stats.zscore(WINE[CULTIVAR == 0].to_numpy())[0]
    assert_allclose(found.typicality, 2 * stats.norm.sf(abs(z)), rtol=1e-6)
    assert not found.fits_none
    assert "unusual under every" in repr(fitted.explain(WINE.iloc[0] * 3))


def test_few_ordinary_cases_are_flagged():
    table, y = mixed_table(6000)
    fitted = CompositeClassifier().fit(table[:3000], y[:3000])
    assert fitted.fits_none(table[3000:]).mean() < 0.015
    assert fitted.fits_none(table[3000:].assign(size=40)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "best"}, "Use 'learned'"),
        ({"weights": np.full((13, 2), 1 / 13)}, "Name it with `null=`"),
        ({"families": {"colour": "normal"}}, "names 'colour'"),
        ({"families": "poisson"}, "no family 'poisson'"),
        ({"families": "count"}, "'alcohol' is a count"),
        ({"null": 5}, "5"),
    ],
)
def test_a_refused_fit_leaves_the_earlier_one(options, message):
    fitted = CompositeClassifier().fit(WINE, CULTIVAR)
    expected = fitted.predict_proba(WINE)
    with pytest.raises(ValueError, match=message):
        fitted.set_params(**options).fit(WINE, CULTIVAR)
    assert_allclose(fitted.predict_proba(WINE), expected)


def test_shuffled_labels_are_refused():
    with pytest.raises(ValueError, match="another order"):
        CompositeClassifier().fit(WINE, CULTIVAR[::-1])


def test_columns_go_by_name_in_any_container():
    fitted, array = CompositeClassifier().fit(WINE, CULTIVAR), xr.DataArray(WINE)
    for case in WINE.iloc[0][::-1], array[0, ::-1]:
        assert fitted.explain(case).log_odds == fitted.explain(WINE[:1]).log_odds
    with pytest.raises(ValueError, match="same order"):
        CompositeClassifier().fit(array, CULTIVAR).predict(array[:, ::-1])
    years = WINE.set_axis(range(2000, 2013), axis=1)
    by_year = CompositeClassifier().fit(years, CULTIVAR)
    assert_allclose(by_year.predict_proba(years.iloc[:, ::-1]), fitted.predict_proba(WINE))
    with pytest.raises(ValueError, match="those in training"):
        by_year.predict(years.rename(columns=lambda year: year + 1))


def test_types_of_labels_and_categories():
    table = pd.DataFrame({"code": "no. " + CULTIVAR.astype(str), "note": None})
    fitted = CompositeClassifier().fit(table, (CULTIVAR > 0).astype("boolean"))
    assert isinstance(fitted.null_, bool)
    found = fitted.predict(table.assign(note="text, where training had only gaps"))
    np.testing.assert_array_equal(found, (CULTIVAR > 0).to_numpy(), strict=True)
    with pytest.raises(TypeError, match="no category would match"):
        fitted.predict(table.assign(code=CULTIVAR))


def test_the_published_wine():
    fitted = CompositeClassifier(
        per_hypothesis=False, held_out=False, class_weight="balanced", ridge=0.01, **EXACT
    ).fit(WINE, CULTIVAR)
    assert fitted.predict_proba(WINE)[73, 1] == pytest.approx(0.989, abs=5e-4)
    expected = reference.answers("wine")["confirmed"]
    assert fitted.weights_.to_series().to_dict() == pytest.approx(expected["weights"], abs=1e-3)
    found = fitted.explain(WINE.iloc[73], between=(1, 0)).contributions
    assert_allclose(found, expected["contributions_2_vs_1"], atol=0.006)


@pytest.mark.parametrize(
    ("name", "bar"), [("iris", 0.10), ("wine", 0.09), ("breast_cancer", 0.11), ("digits", 0.20)]
)
def test_cross_validated_log_loss_of_one_clue_per_column(name, bar):
    data = getattr(datasets, f"load_{name}")(return_X_y=True)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    scores = cross_val_score(CompositeClassifier(**PLAIN), *data, cv=folds, scoring="neg_log_loss")
    assert -scores.mean() <= bar


@pytest.mark.slow
def test_the_rest_works_without_scikit_learn():
    code = "import sys; sys.modules['sklearn'] = None; import pymc_composite as pmc; "
    code += "print(pmc.learn_weights.__name__); pmc.CompositeClassifier"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "learn_weights" in run.stdout
    assert "pymc-composite[sklearn]" in run.stderr
