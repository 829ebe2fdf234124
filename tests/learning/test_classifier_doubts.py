"""Input that would spoil a classifier in silence, or be blamed on something else."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import AdaBoostClassifier

import pymc_composite as pmc
from pymc_composite import CompositeClassifier
from pymc_composite._support import memory
from tests.learning.test_classifier import mixed_table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TABLE, Y = mixed_table()
SHARES = np.full(len(Y), 1 / len(Y))


@pytest.mark.parametrize("weights", ["learned", "equal"])
def test_shares_for_counts_earn_a_warning_whose_remedy_works(weights):
    expected = CompositeClassifier(weights, held_out=False).fit(TABLE, Y).predict_proba(TABLE)
    mended = CompositeClassifier(weights, held_out=False, ridge=1 / 400, smoothing=1 / 400)
    with pytest.warns(pmc.CompositeWarning, match="400 cases count as 1,.* by 400") as caught:
        mended.fit(TABLE, Y, SHARES)
    assert len(caught) == 1
    assert_allclose(mended.predict_proba(TABLE), expected, atol=1e-4)


def test_shares_from_boosting_and_in_learn_weights():
    with pytest.warns(pmc.CompositeWarning, match="counts how many times"):
        AdaBoostClassifier(CompositeClassifier("equal"), n_estimators=1).fit(TABLE[["size"]], Y)
    values = CompositeClassifier("equal").fit(TABLE, Y).log_likelihood(TABLE)
    inverse = dict(enumerate(1 / np.bincount(Y)))
    for name, shares in {"sample_weight": SHARES, "class_weight": inverse}.items():
        with pytest.warns(pmc.CompositeWarning, match=f"^`{name}`"):
            pmc.learn_weights(values, Y, **{name: shares})


@pytest.mark.parametrize(
    ("rows", "change", "message"),
    [
        (400, str.upper, "400 of 400 rows"),
        (1, " {} ".format, "where training had"),
        (400, lambda colour: colour.replace("r", "R"), "holds 'R', where training had 'r'"),
        (400, {"r": "red", "g": "green", "b": "b"}.get, "over half"),
    ],
)
def test_categories_that_are_spelled_otherwise(rows, change, message):
    fitted = CompositeClassifier().fit(TABLE, Y)
    new = TABLE.assign(colour=TABLE["colour"].map(change))[:rows]
    methods = [fitted.predict, fitted.log_likelihood, fitted.fits_none]
    for method in methods if rows > 1 else [*methods, fitted.explain]:
        with pytest.warns(pmc.CompositeWarning, match=f"'colour'.*{message}") as caught:
            method(new)
        assert len(caught) == 1


def test_new_categories_are_no_surprise_where_they_are_rare_or_usual():
    names = TABLE.assign(name=[f"case {i}" for i in TABLE.index])
    fitted = CompositeClassifier().fit(names[:200], Y[:200])
    new = names[200:].copy()
    new.loc[[200, 201], "colour"] = ["mauve", "teal"]
    gaps = new.assign(name=None, colour=new["colour"].where(new.index > 201))
    assert_allclose(fitted.predict_proba(new), fitted.predict_proba(gaps))


def test_gaps_where_a_class_lacks_a_category():
    colour = pd.DataFrame({"colour": ["r", "r", "g", None, *"ggbb" * 10, None, None]})
    y = np.r_[[0] * 4, [1] * 42]
    found = CompositeClassifier(per_hypothesis=False, prior=[1, 1]).fit(colour, y)
    own = found.log_likelihood(colour[:1])[0, 0, 1]
    assert np.exp(own) == pytest.approx(3 * (2 / 43) / (40 + 3))


@pytest.mark.parametrize("family", ["student_t", "normal"])
def test_a_value_that_overflows_is_named(family):
    fitted = CompositeClassifier(families={"size": family}).fit(TABLE, Y)
    far = TABLE.assign(size=np.r_[np.nan, 1e200, TABLE["size"][2:]])
    with pytest.raises(ValueError, match=r"'size' holds 1e\+200.*overflows"):
        fitted.predict(far)
    assert fitted.fits_none(far)[1]
    large = TABLE.assign(size=TABLE["size"] * 1e200)
    same = CompositeClassifier(families={"size": family}).fit(large, Y)
    assert_allclose(same.predict_proba(large), fitted.predict_proba(TABLE), atol=1e-6)


@pytest.mark.parametrize(("family", "scale"), [("count", 1e200), ("normal", 1e307)])
def test_a_column_that_overflows_in_training_is_named(family, scale):
    with pytest.raises(ValueError, match=r"'visits' holds .*overflows"):
        CompositeClassifier("equal", families=family).fit(TABLE[["visits"]] * scale, Y)


def test_arrays_too_big_for_any_machine_are_refused():
    X, y = np.broadcast_to(0.0, (20_000, 200_000)), np.arange(20_000) % 5000
    with pytest.raises(MemoryError, match=r"\(20000, 200000, 5000\).*GiB.*fewer rows"):
        CompositeClassifier().fit(X, y)
    for zero in 0.0, np.float32(0):
        values = np.broadcast_to(zero, (4, 10**6, 10**6))
        with pytest.raises(MemoryError, match="GiB are free"):
            pmc.learn_weights(values, [0, 1, 0, 1])
        with pytest.raises(MemoryError, match="GiB are free"):
            pmc.pool(values)


def test_what_works_in_chunks_needs_no_such_room(monkeypatch):
    X = np.random.default_rng(0).normal(Y[:, None], size=(400, 20))
    fitted = CompositeClassifier("equal").fit(X, Y)
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: 100_000)
    monkeypatch.setattr("pymc_composite.learning.cases.CELLS_PER_CHUNK", 6000)
    assert fitted.score(X, Y) > 0.9
    with pytest.raises(MemoryError, match="Pass fewer rows"):
        fitted.log_likelihood(X)
