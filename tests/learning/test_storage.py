"""A classifier comes back from netCDF as it was."""

import datetime as dt
import enum
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import pymc_composite as pmc
from pymc_composite import CompositeClassifier
from tests.learning.test_classifier import mixed_table
from tests.learning.test_shapes import crossed

TABLE, Y = mixed_table(90)
TABLE = TABLE.assign(size=TABLE["size"].mask(TABLE.index % 9 == 0), same=1.0, note=None)


@pytest.fixture
def reopen(tmp_path):
    def reopen(fitted):
        pmc.save(fitted, tmp_path / "classifier.nc")
        return pmc.load(tmp_path / "classifier.nc")

    return reopen


def assert_alike(opened, fitted, X):
    assert_array_equal(opened.predict(X), fitted.predict(X), strict=True)
    assert_array_equal(opened.predict_proba(X), fitted.predict_proba(X))
    xr.testing.assert_identical(opened.weights_, fitted.weights_)
    used = fitted._used_clues()
    scores = opened.log_likelihood(X)
    xr.testing.assert_identical(scores[:, used], fitted.log_likelihood(X)[:, used])
    assert scores[:, ~used].isnull().all()
    assert_array_equal(opened.explain(X[:1]).contributions, fitted.explain(X[:1]).contributions)
    assert_array_equal(opened.fits_none(X), fitted.fits_none(X))
    assert_array_equal(opened._novelty.log_levels, fitted._novelty.log_levels)
    assert vars(opened).keys() == vars(fitted).keys()
    for name in "null_", "families_", "given_", "n_features_in_":
        assert getattr(opened, name) == getattr(fitted, name)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"conditional": False},
        {"shapes": False},
        {"conditional": False, "shapes": False},
        {"lasso": 8.0},
        {"conditional": True, "families": {"visits": "count", "size": "normal"}, "null": 2},
        {"per_hypothesis": False, "ridge": np.array([0.1, 1]), "class_weight": {0: 2.0}},
        {"weights": "equal", "conditional": True, "prior": pd.Series({2: 0.5, 1: 0.3, 0: 0.2})},
        {"weights": {0: {"size": 1.0}, 2: {"flag": 0.5, "colour": 0.5}}, "smoothing": 0},
        {"weights": [2, 1, 1, 0, 0, 0], "normalize": True, "prior": [1, 2, 3]},
    ],
)
def test_it_predicts_explains_and_refits_as_before(options, reopen):
    fitted = CompositeClassifier(**options).fit(TABLE, Y)
    opened = reopen(reopen(fitted))
    assert_alike(opened, fitted, TABLE)
    assert_allclose(clone(opened).fit(TABLE, Y).predict_proba(TABLE), fitted.predict_proba(TABLE))


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["1", "é\n", "None"]),
        np.array(["a", "b", ""], dtype=object),
        np.array([True, False, True]),
        np.array([7, 200, 3], dtype=np.uint8),
        np.array([1.0, 2.0, -3.0], dtype=np.float32),
        np.array(["2020-01-01", "2021-01-01", "2022-01-01"], dtype="datetime64[us]"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_keep_their_type(labels, reopen):
    fitted = CompositeClassifier(conditional=True).fit(TABLE.to_numpy(), labels[Y])
    assert_alike(reopen(fitted), fitted, TABLE.to_numpy())


def test_odd_names_and_categories(reopen):
    levels = [("a", 1), dt.date(2020, 1, 1), "1", 1, pd.Interval(0, 1), b"x"]
    odd = [levels[2 * k + i % 2] for i, k in enumerate(Y[::-1])]
    X = TABLE[["size", "visits"]].assign(odd=odd).set_axis([2001, (1, "b"), 0.5], axis=1)
    fitted = CompositeClassifier(conditional=True, families={0.5: "categorical"}).fit(X, Y)
    assert_alike(reopen(fitted), fitted, X)


@pytest.mark.parametrize("options", [{}, {"weights": "equal"}, {"shapes": False}])
def test_no_rare_value_is_kept(options, reopen, tmp_path):
    rows = TABLE.index
    X = TABLE.assign(
        email=[f"person{i // 4}@example.org" for i in rows],
        job=[f"only-{i}" if i % 7 == 0 else ["nurse", "clerk", "clerk"][Y[i]] for i in rows],
    )
    shares = np.where(rows == 0, 50, 1) / 139
    for sample_weight in None, shares:
        fitted = CompositeClassifier(**options).fit(X, Y, sample_weight)
        assert_alike(reopen(fitted), fitted, X)
        for content in (tmp_path / "classifier.nc").read_bytes(), pickle.dumps(fitted):
            assert b"nurse" in content
            assert b"example.org" not in content
            assert b"only-" not in content


@pytest.mark.parametrize("in_one_group", [True, False])
def test_nothing_of_an_unused_column_is_saved(in_one_group, reopen, monkeypatch):
    if not in_one_group:
        monkeypatch.setattr("pymc_composite.learning.groups.MOST_IN_FULL", 0)
    rng = np.random.default_rng(1)
    X = TABLE.assign(near=TABLE["size"] + rng.normal(0, 0.1, 90), salary=rng.normal(5e4, 1e3, 90))
    clues = CompositeClassifier("equal", conditional=True).fit(X, Y).weights_["clue"].values
    weights = {name: 1.0 for name in clues if name.startswith(("size given", "near given"))}
    fitted = CompositeClassifier(weights, conditional=True, normalize=False).fit(X, Y)
    assert_alike(reopen(fitted), fitted, X)

    # Other salaries, and nothing else, must give the same file.
    other = clone(fitted).fit(X.assign(salary=2 * X["salary"] + (Y == 1) * 50), Y)
    for group in "columns", "conditional":
        xr.testing.assert_allclose(*(f.to_datatree()[group].to_dataset() for f in (fitted, other)))


def test_the_categories_of_a_column_of_weight_zero_are_not_saved(reopen, tmp_path):
    X = TABLE[["size"]].assign(faith=np.array(["quaker", "baptist"])[Y % 2])
    fitted = CompositeClassifier({"size": 1.0}).fit(X, Y)
    assert_alike(reopen(fitted), fitted, X.assign(faith="other", size=X["size"] * 9))
    assert b"quaker" not in (tmp_path / "classifier.nc").read_bytes()


def test_the_shapes_of_unused_columns_are_not_saved(reopen):
    X = TABLE.assign(salary=np.random.default_rng(1).normal(5e4, 1e3, 90))
    model = CompositeClassifier({"size (shape)": 1.0}, shapes=True)
    fitted, other = (clone(model).fit(X.assign(salary=s), Y) for s in (X["salary"], X.index**2))
    assert_alike(reopen(reopen(fitted)), fitted, X)
    for stored in fitted.to_datatree()["shapes"], other.to_datatree()["shapes"]:
        assert stored["edge_count"].values.nonzero()[0].tolist() == [0]
        assert stored.sizes["cell"] == stored.sizes["edge"] + 1
        assert np.isinf(stored["limits"][1:]).all()


def test_pairs_and_two_valued_columns(reopen):
    X, y = crossed(1000)
    fitted = CompositeClassifier().fit(X, y)
    assert (
        "a with test (shape)" in fitted.weights_["clue"]
        or "test with a (shape)" in fitted.weights_["clue"]
    )
    assert_alike(reopen(fitted), fitted, X.assign(a=3 * X["a"], test=X["test"] * 0.9))


@pytest.mark.parametrize("min_frequency", [1, 12])
def test_bins_and_limits_hold_no_cases_value(min_frequency):
    x = np.random.default_rng(0).lognormal(Y)
    fitted = CompositeClassifier(min_frequency=min_frequency).fit(x[:, None], Y)
    stored = fitted.to_datatree()["shapes"]
    edges = np.sort(stored["edges"].values * stored["sign"].values * x.std() + x.mean())
    assert np.bincount(np.digitize(x, edges)).min() >= max(min_frequency, 5)
    assert abs(x[:, None] - np.r_[edges, stored["limits"][0]]).min() > 1e-6


def test_what_would_not_come_back_is_refused():
    colour = enum.Enum("Colour", list("rgb"))
    X = TABLE.assign(colour=[colour[name] for name in TABLE["colour"]])
    with pytest.raises(ValueError, match=r"category .*Colour.*`pickle`"):
        CompositeClassifier(families={"colour": "categorical"}).fit(X, Y).to_datatree()
    with pytest.raises(NotFittedError):
        CompositeClassifier().to_datatree()


def test_other_newer_and_damaged_files_are_refused():
    tree = CompositeClassifier(conditional=True).fit(TABLE, Y).to_datatree()
    newer, astray = tree.copy(deep=True), tree.copy(deep=True)
    newer["classifier"].attrs["format_version"] = 4
    short = tree.copy(deep=True)
    short["shapes"] = short["shapes"].isel(cell=slice(1, None))
    astray["conditional"]["members"].values[0, 0] = 99
    for other, message in [
        (xr.DataTree(), "not a saved"),
        ("classifier.nc", "pmc.load"),
        (newer, "version 4, and this release reads up to 3. Upgrade"),
        (tree.drop_nodes("conditional"), "incomplete"),
        (tree.drop_nodes("shapes"), "incomplete"),
        (short, "damaged"),
        (astray, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            CompositeClassifier.from_datatree(other)
