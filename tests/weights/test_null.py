"""Which hypothesis is the null, at every function that takes a weight matrix."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_composite as pmc

THETAS, Z = [-1, 0, 1], np.array([0.3, 0.9])
TABLE = pd.DataFrame(stats.norm.logpdf(Z[:, None], THETAS), columns=THETAS)
MATRIX = np.array([[0.9, 0.2], [0.1, 0.8]])


def clues(theta):
    return pmc.Clue("z", pm.Normal.dist(theta), Z, clue_axis=0)


def by_graph(weights, **null):
    graph = pmc.FactorGraph()
    graph.add_variable("θ", THETAS)
    graph.add_pool("θ", TABLE, weights, **null)
    return graph.eliminate().marginals["θ"]


def by_joint(weights, **null):
    with pm.Model() as model:
        pmc.SuperCompositeEvidence("t", clues, THETAS, weights=weights, progressbar=False, **null)
    return model["t_probability"].eval(mode="FAST_COMPILE")


# Each with the position of its default null.
VERBS = {
    "pool": (lambda w, **null: np.exp(pmc.pool(TABLE, w, **null)), 1),
    "explain": (lambda w, **null: pmc.explain(TABLE, w, **null).probability, 1),
    "graph": (lambda w, **null: pmc.pooling_graph(TABLE, w, **null).eliminate().marginals["θ"], 1),
    "add_pool": (by_graph, 1),
    "odds": (
        lambda w, **null: pmc.hypothesis_odds(clues, THETAS, weights=w, **null).probability,
        0,
    ),
    "joint": (by_joint, 0),
}


def equation_7(matrix, null):
    ratios = TABLE.to_numpy() - TABLE.to_numpy()[:, [null]]
    return special.softmax((np.insert(matrix, null, 0, axis=1) * ratios).sum(axis=0))


@pytest.mark.parametrize(("verb", "default"), VERBS.values(), ids=VERBS)
def test_the_two_defaults_stay_and_warn_where_they_differ(verb, default):
    for weights, matrix in (MATRIX, MATRIX), (pmc.Projection([0, 1]), np.eye(2)):
        with pytest.warns(pmc.CompositeWarning, match=f"null is taken to be {THETAS[default]},"):
            assert_allclose(verb(weights), equation_7(matrix, default))
    # Silence where the null is named, implied by the labels, or of no account.
    assert_allclose(verb(MATRIX, null=0), equation_7(MATRIX, 1))
    named = pd.DataFrame(MATRIX, columns=np.delete(THETAS, default))
    assert_allclose(verb(named), equation_7(MATRIX, default))
    assert_allclose(verb(MATRIX[:, [0, 0]]), equation_7(MATRIX[:, [0, 0]], 2))


@pytest.fixture(scope="module")
def learned():
    truth = np.arange(90) % 3
    z = np.random.default_rng(0).normal(truth[:, None] - 1, [1, 1])
    values = stats.norm.logpdf(z[..., None], THETAS)
    return pmc.learn_weights(values, truth, per_hypothesis=True, null=2)


@pytest.mark.parametrize("verb", [verb for verb, _ in VERBS.values()], ids=VERBS)
def test_a_null_of_0_does_not_give_way_to_learned_weights(verb, learned):
    for null in {}, {"null": 1}:
        assert_allclose(verb(learned, **null), equation_7(learned.values, 2))
    with pytest.raises(ValueError, match="against the null 1, not 0"):
        verb(learned, null=0)


def test_nor_does_it_as_a_position(learned):
    with pytest.raises(ValueError, match="against the null 'c', not 'a'"):
        pmc.pool(TABLE.set_axis(list("abc"), axis=1), learned, null=0)
