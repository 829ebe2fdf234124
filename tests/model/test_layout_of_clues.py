"""What a builder knows of a clue's replicates and sites stays with every copy of the model."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal
from pymc.model.fgraph import clone_model
from pymc.model.transform.optimization import freeze_dims_and_data
from pytensor.graph.traversal import ancestors

import pymc_composite as pmc
from pymc_composite.model.potential import geometry_of, replicate_labels
from pymc_composite.model.weighted import unweighted

ANSWERS = pd.DataFrame([[0, 1, 1], [1, 0, 1]], ["ann", "bo"], list("xyz"))
PLACES = pd.DataFrame({"east": [0.0, 1, 2], "day": pd.date_range("2020", periods=3)}, list("xyz"))


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        mu, pairs = pm.Normal("mu") * pm.Data("x", np.ones(3)), pmc.site_pairs(3)
        items = pmc.pairwise_ordinal("a", ANSWERS, thresholds=mu[:, None], corr=0.3, pairs=pairs)
        cov = pm.gp.cov.Matern32(2, 1.0)
        field = pmc.vecchia_normal("f", ANSWERS, locations=PLACES, mu=mu, cov=cov, nugget=1)
        pmc.CompositePotential("pool", [items, field])
    return model


@pytest.mark.parametrize(
    "copy",
    [
        clone_model,
        freeze_dims_and_data,
        lambda model: pm.do(model, {"mu": 0.5}),
        lambda model: cloudpickle.loads(cloudpickle.dumps(model)),
    ],
)
def test_labels_and_places_survive(model, copy):
    new = copy(model)
    assert list(replicate_labels(new, "a")) == list(replicate_labels(new, "f")) == ["ann", "bo"]
    assert_array_equal(geometry_of(new, "a").groups, [[0, 1], [0, 2], [1, 2]])
    (items, answers), (axes, kinds) = (unweighted(new[k])[0].owner.op.labels for k in "af")
    assert (list(items), answers) == (list("xyz"), [range(2)] * 3)
    assert (list(axes), kinds[0]) == (["east", "day"], "numbers")


def test_a_plain_variable_has_neither():
    with pm.Model() as model:
        pm.Normal("z", observed=[1.0, 2.0])
    assert (replicate_labels(model, "z"), geometry_of(model, "z")) == (None, None)


def test_a_covariate_keeps_its_name_when_its_gaps_are_filled():
    with pm.Model():
        dist = pm.Normal.dist(pm.Normal("b") * pt.constant([1.0, np.nan], name="age"))
        z = pmc.CompositePotential("pool", pmc.Clue("z", dist, [0.5, np.nan]))
    (age,) = (x for x in ancestors([z]) if x.name == "age")
    assert_array_equal(age.data, [1, 1])
