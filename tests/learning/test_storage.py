"""A classifier comes back from netCDF as it was."""

import datetime as dt
import enum

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from pymc_composite import CompositeClassifier
from tests.learning.test_classifier import mixed_table

TABLE, Y = mixed_table(90)
TABLE = TABLE.assign(size=TABLE["size"].mask(TABLE.index % 9 == 0), same=1.0, note=None)


@pytest.fixture
def reopen(tmp_path):
    def reopen(fitted):
        fitted.to_datatree().to_netcdf(tmp_path / "classifier.nc")
        with xr.open_datatree(tmp_path / "classifier.nc") as tree:
            return CompositeClassifier.from_datatree(tree)

    return reopen


def assert_alike(opened, fitted, X):
    assert_array_equal(opened.predict(X), fitted.predict(X), strict=True)
    assert_array_equal(opened.predict_proba(X), fitted.predict_proba(X))
    xr.testing.assert_identical(opened.weights_, fitted.weights_)
    xr.testing.assert_identical(opened.log_likelihood(X), fitted.log_likelihood(X))
    assert repr(opened.explain(X[:1])) == repr(fitted.explain(X[:1]))
    assert_array_equal(opened._novelty.log_levels, fitted._novelty.log_levels)
    assert vars(opened).keys() - {"_conditional"} == vars(fitted).keys() - {"_conditional"}
    for name in "null_", "families_", "given_", "n_features_in_":
        assert getattr(opened, name) == getattr(fitted, name)


@pytest.mark.parametrize(
    "options",
    [
        {},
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
    newer["classifier"].attrs["format_version"] = 2
    astray["conditional"]["members"].values[0, 0] = 99
    for other, message in [
        (xr.DataTree(), "not a saved"),
        ("classifier.nc", "load_datatree"),
        (newer, "version 2, and this release reads up to 1. Upgrade"),
        (tree.drop_nodes("conditional"), "incomplete"),
        (astray, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            CompositeClassifier.from_datatree(other)
