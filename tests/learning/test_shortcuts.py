"""The quick ways through a fit give what the plain ways do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.metrics import log_loss

import pymc_composite as pmc
from pymc_composite import CompositeClassifier
from pymc_composite._numerics.elementary import quick_log
from pymc_composite.learning import columns, shapes, training
from pymc_composite.learning.families import log_t_tails
from pymc_composite.pooling.learning import minimise
from tests.learning.test_conditional import related


def test_the_logarithm():
    x = np.r_[np.logspace(-300, 300, 999), np.linspace(0.5, 2, 999), 1, np.inf, np.nan]
    assert_allclose([quick_log(value) for value in x], np.log(x), rtol=2e-15)


def test_the_tails_of_students_t():
    z = np.r_[np.linspace(-9, 9, 181), 1e3, 1e30, np.inf, np.nan]
    assert_allclose(log_t_tails(z), np.log(2) + stats.t.logsf(abs(z), 5), atol=1e-11)


def test_columns_scored_together_or_one_by_one():
    X, y = related(gaps=0.1, mixed=True)
    y[0], counts = 3, np.random.default_rng(0).choice([0.5, 1, 3], len(y))
    together, alone = (CompositeClassifier().fit(t, y, counts) for t in (X, X.astype(object)))
    assert_allclose(together.log_likelihood(X), alone.log_likelihood(X.astype(object)))
    assert_allclose(together.weights_, alone.weights_, atol=1e-8)


def test_learning_leaves_the_callers_array_alone():
    X, y = related()
    values = CompositeClassifier().fit(X, y).log_likelihood(X)
    before = values.copy(deep=True)
    pmc.learn_weights(values, y)
    assert_array_equal(values, before)


def test_single_precision_moves_no_probability(monkeypatch):
    X, y = related(3000, gaps=0.1)
    expected = CompositeClassifier().fit(X, y).predict_proba(X)
    monkeypatch.setattr(columns, "MANY_CASES", 0)
    monkeypatch.setattr(columns, "MANY_SCORES", 0)
    assert 0 < abs(CompositeClassifier().fit(X, y).predict_proba(X) - expected).max() < 1e-6


@pytest.mark.parametrize("options", [{}, {"unit_sum": True}, {"per_hypothesis": False}])
def test_a_start_from_samples_ends_at_the_same_weights(options, monkeypatch):
    X, y = related(3000)
    model = CompositeClassifier(shapes=False, **options)
    expected = model.fit(X, y).predict_proba(X)
    monkeypatch.setattr(minimise, "LARGE", 0)
    assert 0 < abs(model.fit(X, y).predict_proba(X) - expected).max() < 1e-6


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_samples_of_a_long_table_predict_about_as_well(gaps, monkeypatch):
    X, y = related(12_000, gaps=gaps, mixed=True)
    y[(y == 2) & (np.arange(len(y)) % 10 > 0)] = 1  # a rare class, which is kept whole
    (X, new), (y, answers) = (X[:6000], X[6000:]), np.split(y, 2)
    expected = CompositeClassifier().fit(X, y).predict_proba(new)
    for name, value in {"MANY_CELLS": 0, "SAMPLED_VALUES": 1, "SAMPLED_CASES": 3000}.items():
        monkeypatch.setattr(shapes, name, value)
    monkeypatch.setattr(training, "MANY_ROWS", 0)
    monkeypatch.setattr(training, "LEARNING_CASES", 2400)
    found = CompositeClassifier().fit(X, y).predict_proba(new)
    assert 0 < abs(log_loss(answers, found) / log_loss(answers, expected) - 1) < 0.03
    assert_allclose(found.mean(axis=0), expected.mean(axis=0), atol=0.01)
    if not gaps:  # with gaps, the conditional clues' folds go by position
        backwards = CompositeClassifier().fit(X[::-1], y[::-1]).predict_proba(new)
        assert_allclose(backwards, found, atol=1e-4)
