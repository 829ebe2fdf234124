"""Input that would spoil a classifier in silence, or be blamed on something else."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import AdaBoostClassifier

import pymc_composite as pmc
from pymc_composite import CompositeClassifier
from pymc_composite._data import memory
from tests.learning.test_classifier import PLAIN, mixed_table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TABLE, Y = mixed_table()
SHARES = np.full(len(Y), 1 / len(Y))


@pytest.mark.parametrize("options", [{}, {"weights": "equal"}, PLAIN])
def test_the_scale_of_weights_that_are_not_counts_changes_nothing(options):
    def probabilities(sample_weight):
        return CompositeClassifier(**options).fit(TABLE, Y, sample_weight).predict_proba(TABLE)

    assert_allclose(probabilities(SHARES), probabilities(None), atol=1e-6)
    uneven = np.random.default_rng(0).exponential(size=len(Y))
    assert_allclose(probabilities(uneven / 1e12), probabilities(uneven * 1e3), atol=1e-6)


def test_shares_from_boosting_and_in_learn_weights():
    X = TABLE[["size", "visits"]]
    boosted = AdaBoostClassifier(CompositeClassifier(), n_estimators=1).fit(X, Y).estimators_[0]
    assert_allclose(boosted.weights_, CompositeClassifier().fit(X, Y).weights_, atol=1e-6)
    values = CompositeClassifier("equal").fit(TABLE, Y).log_likelihood(TABLE)
    found = pmc.learn_weights(values, Y, sample_weight=SHARES)
    assert_allclose(found, pmc.learn_weights(values, Y), atol=1e-6)
    found = pmc.learn_weights(values, Y, class_weight=dict(enumerate(1 / np.bincount(Y))))
    assert_allclose(found, pmc.learn_weights(values, Y, class_weight="balanced"), atol=1e-6)


def test_a_case_with_a_large_share_is_left_out_whole():
    """Otherwise what is left of it would make a column that names the cases look perfect."""
    rng = np.random.default_rng(0)
    shares, named = rng.exponential(size=len(Y)), TABLE.assign(name=TABLE.index.astype("category"))
    fitted = CompositeClassifier(min_frequency=1).fit(named, Y, shares)
    assert not fitted.weights_.sel(clue="name").any()


@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize("dtype", [object, "string"])
def test_numbers_held_as_text_are_numbers(conditional, dtype):
    numbers = TABLE.assign(size=TABLE["size"].mask(TABLE.index < 3))
    size = ["", "NA", None, *(f" {x!r}".replace("-", "−") for x in TABLE["size"][3:])]
    text = numbers.assign(size=pd.Series(size, dtype=dtype), visits=TABLE["visits"].astype(str))
    expected = CompositeClassifier(conditional=conditional).fit(numbers, Y).predict_proba(numbers)
    for training, new in (text, text), (text, numbers), (numbers, text):
        fitted = CompositeClassifier(conditional=conditional).fit(training, Y)
        assert_allclose(fitted.predict_proba(new), expected, atol=1e-6)
    with pytest.raises(TypeError, match="'size' must hold real numbers, but holds 'high'"):
        fitted.predict(text.assign(size=[*size[:-1], "high"]))


@pytest.mark.parametrize(
    "spoil", ["{:.2f}%".format, lambda x: f"({abs(x):.2f})", lambda x: f"{x:.2f}".replace(".", ",")]
)
def test_numbers_that_cannot_be_read_are_refused(spoil):
    plain = TABLE["size"].map("{:.2f}".format)
    for size in TABLE["size"].map(spoil), plain.where(TABLE.index > 0, "?"):
        with pytest.raises(ValueError, match=r"'size' seems to hold numbers as text.*`families`"):
            CompositeClassifier().fit(TABLE.assign(size=size), Y)


def test_codes_and_a_few_recurring_values_stay_categories():
    codes = {"zip": np.array(["02134", "10001", "94110"])[Y], "cylinders": (4 + 2 * Y).astype(str)}
    codes |= {"rooms": np.array(["1", "2", "3+"])[Y], "site": pd.Categorical(Y.astype(str))}
    fitted = CompositeClassifier().fit(pd.DataFrame(codes), Y)
    assert set(fitted.families_.values()) == {"categorical"}


@pytest.mark.parametrize(
    ("column", "change"),
    [("colour", str.upper), ("colour", " {}\xa0".format), ("flag", str), ("visits", str)],
)
def test_categories_match_however_they_are_spelled(column, change):
    fitted = CompositeClassifier(families={"visits": "categorical"}).fit(TABLE, Y)
    new = TABLE.assign(**{column: TABLE[column].map(change)})
    assert_allclose(fitted.predict_proba(new), fitted.predict_proba(TABLE))


def test_spelling_matters_where_training_shows_that_it_does():
    genes = pd.DataFrame({"gene": np.array(["AA", "Aa", "aa"])[Y]})
    fitted = CompositeClassifier().fit(genes, Y)
    assert fitted.score(genes, Y) == 1
    with pytest.warns(pmc.CompositeWarning, match="'aA'"):
        fitted.predict(pd.DataFrame({"gene": ["aA"]}))


def test_a_single_unseen_category_is_named():
    fitted = CompositeClassifier().fit(TABLE, Y)
    new = TABLE.assign(colour=["Y", *TABLE["colour"][1:]])
    for method in fitted.predict, fitted.log_likelihood, fitted.fits_none, fitted.explain:
        for rows in [1] if method == fitted.explain else [1, 400]:
            with pytest.warns(pmc.CompositeWarning, match=f"'colour'.* 1 of {rows} .*'Y'") as found:
                method(new[:rows])
            assert len(found) == 1


def test_new_values_are_scored_as_the_rare_ones_were_unless_there_are_too_many():
    towns = TABLE[["colour"]].copy()
    towns.loc[(Y == 0) & (towns.index < 200), "colour"] = None
    towns["colour"] = towns["colour"].fillna("village " + towns.index.to_series().astype(str))
    fitted = CompositeClassifier("equal", smoothing=0).fit(towns, Y)
    new = pd.DataFrame({"colour": [f"hamlet {i}" for i in range(50)]})
    share = (towns.index[Y == 0] < 200).mean()
    assert_allclose(np.exp(fitted.log_likelihood(new[:1])[0, 0]), [share, 0, 0], atol=1e-9)
    with pytest.warns(pmc.CompositeWarning, match="counts as a rare category in 50 of 50"):
        fitted.predict(new)


def test_a_table_with_only_rare_categories_is_refused():
    X, y = [["a"], ["a"], ["b"], ["b"]], [0, 0, 1, 1]
    with pytest.raises(ValueError, match="`min_frequency`"):
        CompositeClassifier().fit(X, y)
    assert CompositeClassifier(min_frequency=1).fit(X, y).score(X, y) == 1
    assert CompositeClassifier().fit(X, y, [3, 2, 4, 1]).score(X, y) == 1


def test_gaps_where_a_class_lacks_a_category():
    colour = pd.DataFrame({"colour": ["r", "r", "g", None, *"ggbb" * 10, None, None]})
    y = np.r_[[0] * 4, [1] * 42]
    found = CompositeClassifier(per_hypothesis=False, prior=[1, 1], min_frequency=1).fit(colour, y)
    own = found.log_likelihood(colour[:1])[0, 0, 1]
    assert np.exp(own) == pytest.approx(3 * (2 / 43) / (40 + 3))


@pytest.mark.parametrize("family", ["student_t", "normal"])
def test_a_value_that_overflows_is_named(family):
    fitted = CompositeClassifier(families={"size": family}, **PLAIN).fit(TABLE, Y)
    far = TABLE.assign(size=np.r_[np.nan, 1e200, TABLE["size"][2:]])
    with pytest.raises(ValueError, match=r"'size' holds 1e\+200.*overflows"):
        fitted.predict(far)
    assert fitted.fits_none(far)[1]
    large = TABLE.assign(size=TABLE["size"] * 1e200)
    same = CompositeClassifier(families={"size": family}, **PLAIN).fit(large, Y)
    assert_allclose(same.predict_proba(large), fitted.predict_proba(TABLE), atol=1e-6)


@pytest.mark.parametrize(("family", "scale"), [("count", 1e200), ("normal", 1e307)])
def test_a_column_that_overflows_in_training_is_named(family, scale):
    with pytest.raises(ValueError, match=r"'visits' holds .*overflows"):
        CompositeClassifier("equal", families=family).fit(TABLE[["visits"]] * scale, Y)


def test_arrays_too_big_for_any_machine_are_refused():
    X, y = np.broadcast_to(0.0, (20_000, 200_000)), np.arange(20_000) % 5000
    with pytest.raises(MemoryError, match=r"\(20000, 800000, 5000\).*GiB.*fewer rows"):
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
    monkeypatch.setattr("pymc_composite.pooling.learning.cases.CELLS_PER_CHUNK", 6000)
    assert fitted.score(X, Y) > 0.9
    with pytest.raises(MemoryError, match="Pass fewer rows"):
        fitted.log_likelihood(X)
