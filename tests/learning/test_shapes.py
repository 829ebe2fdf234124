"""Shape clues: known risks, risks that must not fall, and what must not change the answer."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.model_selection import StratifiedKFold, cross_val_score

import pymc_composite as pmc
from pymc_composite import CompositeClassifier
from pymc_composite.learning.bins import deal, rank_edges, sample_by_class
from tests.benchmarks.classifier_data import load

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
# A column as a function of a normal variable, and what that variable adds to the log odds.
RISES = {
    "linear": (lambda z: z, lambda z: 1.5 * z),
    "skewed": (np.exp, lambda z: 1.5 * z),
    "threshold": (lambda z: z, lambda z: 3.0 * (z > 0.5) - 1),
    "point mass": (lambda z: np.maximum(z, 0) ** 2, lambda z: 2.5 * (z > 0) - 1.5),
}


def simulate(column, effect, size):
    """Correlated columns, their labels, and the true risk."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(size, 3)) + 0.7 * rng.normal(size=(size, 1))
    risk = expit(effect(z[:, 0]) + 0.7 * z[:, 1] - 0.5)
    X = pd.DataFrame({"a": column(z[:, 0]), "b": z[:, 1], "c": z[:, 2]})
    return X, rng.random(size) < risk, risk


def crossed(size):
    """The risk is 0.9 if either a test is positive or a level is high, and otherwise 0.1."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(size, 2)), columns=["a", "b"])
    X["test"] = rng.integers(2, size=size)
    return X, rng.random(size) < np.where((X["a"] > 0.3) ^ (X["test"] == 1), 0.9, 0.1)


def risk_along(fitted, X, column, values):
    """The risk of the median patient, as one column runs through the values."""
    middle = {
        name: x.median() if x.dtype.kind in "if" else x.mode().iloc[0] for name, x in X.items()
    }
    patients = pd.DataFrame([middle] * len(values)).assign(**{column: values})
    return fitted.predict_proba(patients)[:, 1]


@pytest.mark.parametrize("options", [{}, {"conditional": False, "shapes": False}])
@pytest.mark.parametrize(("negative", "positive"), [(0, 1), (2.5, -1.0), (1e-9, 2e-9)])
def test_a_two_valued_column_is_read_as_a_boolean_is(negative, positive, options):
    ill = np.arange(1000) < 500
    is_positive = np.arange(1000) % 500 < np.where(ill, 100, 5)
    fitted = CompositeClassifier(**options)
    fitted.fit(np.where(is_positive, positive, negative)[:, None], ill)
    beyond = positive + 5 * (positive - negative)
    found = fitted.predict_proba([[positive], [beyond], [negative], [np.nan]])[:, 1]
    assert fitted.families_ == {0: "binary"}
    assert_allclose(found, [100 / 105, 100 / 105, 400 / 895, 0.5], atol=0.015)
    boolean = CompositeClassifier(**options).fit(pd.DataFrame(is_positive), ill)
    assert_allclose(found[[0, 2]], boolean.predict_proba(pd.DataFrame([True, False]))[:, 1])


def test_a_binary_column_has_two_values():
    X, y = crossed(100)
    with pytest.raises(ValueError, match="'a' is binary, but holds"):
        CompositeClassifier(families={"a": "binary"}).fit(X, y)


@pytest.mark.parametrize(
    "shape", [*RISES.values(), (lambda z: z, lambda z: 2.5 * (abs(z) < 0.7) - 1)]
)
def test_the_true_risk_is_found(shape):
    """An error of 0.03 is about that of 30 free parameters in 4,000 cases."""
    X, y, risk = simulate(*shape, 8000)
    found = CompositeClassifier().fit(X[:4000], y[:4000]).predict_proba(X[4000:])[:, 1]
    assert abs(found - risk[4000:]).mean() < 0.03


@pytest.mark.parametrize("size", [150, 600, 4000])
@pytest.mark.parametrize("shape", RISES)
def test_a_risk_that_only_rises_never_falls(shape, size):
    X, y, _ = simulate(*RISES[shape], size)
    fitted, values = CompositeClassifier().fit(X, y), np.sinh(np.linspace(-6, 6, 500))
    for others in X, X + 1, X.assign(b=np.nan):
        risk = risk_along(fitted, others, "a", values)
        assert np.diff(risk).min() >= -1e-12
        assert risk[-1] - risk[0] > 0.3


def test_risk_rises_with_glucose_and_with_age():
    X, y = load("MASS/Pima.tr2")
    risk = risk_along(CompositeClassifier().fit(X, y), X, "glu", np.arange(0, 601))
    assert np.diff(risk).min() >= -1e-12
    assert risk[200] > 0.7

    X, y = load("survival/flchain")
    fitted, old = CompositeClassifier().fit(X, y), X["age"].between(85, 90)
    assert np.diff(risk_along(fitted, X, "age", np.arange(30, 130))).min() >= -1e-12
    # Of these 241 people 93% died, with a standard error of 1.6%.
    assert fitted.predict_proba(X[old])[:, 1].mean() == pytest.approx(y[old].mean(), abs=0.06)


def test_every_clue_is_flat_past_the_data_and_the_case_is_flagged():
    X, y = load("wine")
    fitted = CompositeClassifier().fit(X, y)
    near, far = (X.assign(proline=value) for value in (X["proline"].max() + 500, 1e200))
    assert_allclose(fitted.log_likelihood(near), fitted.log_likelihood(far))
    assert fitted.fits_none(far).all()
    assert (far["proline"] == 1e200).all()
    with pytest.raises(ValueError, match="'proline' holds infinity"):
        fitted.predict(X.assign(proline=np.inf))
    twice = X.iloc[[0, 0, 5]].assign(hue=[9, 9, None]).astype({"ash": object, "hue": "Float64"})
    assert_allclose(fitted.predict_proba(twice), fitted.predict_proba(twice.astype(float)))


def test_relations_hold_a_little_past_the_data():
    """The crabs are sorted by size, so the last fold has the largest of each kind."""
    assert cross_val_score(CompositeClassifier(), *load("crabs")).mean() > 0.92


def test_a_pair_is_found_and_explained():
    X, y = crossed(2000)
    fitted = CompositeClassifier().fit(X, y)
    new = pd.DataFrame({"a": [-1, 1, -1, 1.0], "b": 0.0, "test": [0, 0, 1, 1]})
    assert_allclose(fitted.predict_proba(new)[:, 1], [0.1, 0.9, 0.9, 0.1], atol=0.06)
    found, log_p = fitted.explain(new.iloc[1]), fitted.predict_log_proba(new)
    assert found.summary().index[0] in ("a with test (shape)", "test with a (shape)")
    assert found.log_odds == pytest.approx(log_p[1, 1] - log_p[1, 0])
    assert found.typicality["a (shape)"] == found.typicality["a"]
    assert fitted.explain(new.assign(test=np.nan)[1:2]).contributions[found.summary().index[0]] == 0
    alone = CompositeClassifier(conditional=False).fit(X, y).weights_["clue"].values
    assert alone.tolist() == [*X, "a (shape)", "b (shape)", "test (shape)"]


def test_row_order_counts_and_the_container_change_nothing():
    X, y = crossed(600)
    X = X.round(1).assign(site=np.array(list("xyz"))[np.digitize(X["b"] + y, [0, 1])])
    rng = np.random.default_rng(1)
    counts = rng.integers(4, size=600)
    expected = CompositeClassifier().fit(X, y, counts).predict_proba(X)
    rows = rng.permutation(np.arange(600).repeat(counts))
    repeated = CompositeClassifier().fit(X.iloc[rows, ::-1].to_numpy(), y[rows])
    assert_allclose(repeated.predict_proba(X.iloc[:, ::-1].to_numpy()), expected, atol=1e-6)


def test_class_weights_set_the_prior_of_the_shapes_too():
    X, y, risk = simulate(*RISES["threshold"], 4000)
    found = CompositeClassifier(class_weight={True: 4}).fit(X, y).predict_proba(X)[:, 1]
    assert abs(found - 4 * risk / (1 + 3 * risk)).mean() < 0.03


def test_given_weights_decide_which_clues_there_are(tmp_path):
    X, y = crossed(400)
    assert CompositeClassifier("naive").fit(X, y).weights_["clue"].values.tolist() == list(X)
    for options in {}, {"shapes": False}, {"conditional": False}:
        first = CompositeClassifier(**options).fit(X, y)
        pmc.save(first.weights_, tmp_path / "weights.nc")
        again = CompositeClassifier(pmc.load(tmp_path / "weights.nc")).fit(X, y)
        assert_allclose(again.predict_proba(X), first.predict_proba(X))
    with pytest.raises(ValueError, match="`shapes` must be 'auto', True or False"):
        CompositeClassifier(shapes="yes").fit(X, y)


def test_a_point_mass_has_a_bin_to_itself():
    values = np.r_[np.zeros(900), np.linspace(-1, -0.1, 20), np.linspace(0.1, 5, 380)]
    bins = np.digitize(values, rank_edges(values, np.ones(1300), 5))
    assert (bins == bins[0]).sum() == 900
    assert len(set(bins)) > 20


def test_folds_and_samples_keep_each_class_in_proportion():
    rng = np.random.default_rng(0)
    key, truth, counts = rng.random(500), rng.random(500) < 0.1, rng.integers(1, 9, 500)
    truth, counts = truth.astype(int), counts.astype(float)
    fold, shares = deal(key, truth, counts, 5, 5)
    assert_allclose(shares.sum(axis=0), counts)
    assert (shares[fold, np.arange(500)] > 0).all()
    assert np.ptp([np.bincount(truth, share) for share in shares], axis=0).max() <= 1
    rows, weights = sample_by_class(key, truth, counts, 300)
    assert_allclose(np.bincount(truth[rows], weights), np.bincount(truth, counts))
    assert truth[rows].sum() == truth.sum()


@pytest.mark.parametrize(
    ("name", "boosting"), [("DAAG/spam7", 0.315), ("modeldata/mlc_churn", 0.161)]
)
def test_log_loss_is_near_that_of_gradient_boosting(name, boosting):
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    scores = cross_val_score(CompositeClassifier(), *load(name), cv=folds, scoring="neg_log_loss")
    assert -scores.mean() < 1.1 * boosting
