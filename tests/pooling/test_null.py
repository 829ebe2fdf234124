"""Which hypothesis is the null, at every function that takes a weight matrix."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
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


VERBS = {
    "pool": lambda w, **null: np.exp(pmc.pool(TABLE, w, **null)),
    "explain": lambda w, **null: pmc.explain(TABLE, w, **null).probability,
    "graph": lambda w, **null: pmc.pooling_graph(TABLE, w, **null).eliminate().marginals["θ"],
    "add_pool": by_graph,
    "odds": lambda w, **null: pmc.hypothesis_odds(clues, THETAS, weights=w, **null).probability,
    "joint": by_joint,
}


def equation_7(matrix, null):
    ratios = TABLE.to_numpy() - TABLE.to_numpy()[:, [null]]
    return special.softmax((np.insert(matrix, null, 0, axis=1) * ratios).sum(axis=0))


@pytest.mark.parametrize("verb", VERBS.values(), ids=VERBS)
def test_a_matrix_that_could_mean_two_nulls_is_refused(verb):
    for weights in MATRIX, pmc.Projection([0, 1]):
        with pytest.raises(ValueError, match=r"first hypothesis, -1, or the one labelled 0.*null="):
            verb(weights)
    with pytest.raises(ValueError, match="null"):
        verb(pd.DataFrame(MATRIX))
    assert_allclose(verb(MATRIX[:, [0, 0]]), equation_7(MATRIX[:, [0, 0]], 2))


@pytest.mark.parametrize("null", [0, 1])
@pytest.mark.parametrize("verb", VERBS.values(), ids=VERBS)
def test_its_name_or_the_labels_of_the_columns_settle_it(verb, null):
    rivals = np.delete(THETAS, null).tolist()
    assert_allclose(verb(MATRIX, null=THETAS[null]), equation_7(MATRIX, null))
    for weights in (
        pd.DataFrame(MATRIX, columns=rivals),
        xr.DataArray(MATRIX.T, {"hypothesis": rivals}, ("hypothesis", "clue")),
    ):
        assert_allclose(verb(weights), equation_7(MATRIX, null))
    if null:  # the other keys could be clues as well
        assert_allclose(verb(dict(zip(rivals, MATRIX.T, strict=True))), equation_7(MATRIX, null))
    projection = pmc.Projection(dict(zip(rivals, [0, 1], strict=True)))
    assert_allclose(verb(projection), equation_7(np.eye(2), null))


@pytest.fixture(scope="module")
def learned():
    truth = np.arange(90) % 3
    z = np.random.default_rng(0).normal(truth[:, None] - 1, [1, 1])
    values = stats.norm.logpdf(z[..., None], THETAS)
    return pmc.learn_weights(values, truth, per_hypothesis=True, null=2)


@pytest.mark.parametrize("verb", VERBS.values(), ids=VERBS)
def test_a_null_of_0_does_not_give_way_to_learned_weights(verb, learned):
    for null in {}, {"null": 1}:
        assert_allclose(verb(learned, **null), equation_7(learned.values, 2))
    with pytest.raises(ValueError, match="against the null 1, not 0"):
        verb(learned, null=0)


def test_nor_does_it_as_a_position(learned):
    with pytest.raises(ValueError, match="against the null 'c', not 'a'"):
        pmc.pool(TABLE.set_axis(list("abc"), axis=1), learned, null=0)
