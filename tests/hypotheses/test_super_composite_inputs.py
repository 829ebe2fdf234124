"""Bad input to `SuperCompositeEvidence` names its cause and leaves the model as it was."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_composite as pmc
from tests import conjugate
from tests.conjugate import HYPOTHESES, W, Z
from tests.helpers import snapshot


def normal(theta, sd):
    return pmc.Clue("z", pm.Normal.dist(np.asarray(theta), sd), Z, clue_axis=1)


def other_name(theta):
    return normal(theta, pm.HalfNormal("sd" if theta[0] else "scale"))


def other_shape(theta):
    return normal(theta, pm.HalfNormal("sd", shape=2 if theta[0] else 1))


def other_prior(theta):
    return normal(theta, pm.HalfNormal("sd", 1 + theta[0]))


def other_data(theta):
    return conjugate.clues(theta, Z + theta[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"null": "nil"}, "'nil'"),
        ({"hypotheses": {"none": [0.0, 0.0]}}, "two"),
        ({"weights": np.full((2, 3), 0.5)}, r"\(2, 3\)"),
        ({"weights": pd.DataFrame(W, columns=["first", "second"])}, "'second'"),
        ({"weights": -W, "normalize": False}, "[Nn]egative"),
        ({"clues": other_name}, "same names and shapes.*hypothesis_odds"),
        ({"clues": other_shape}, "same names and shapes.*hypothesis_odds"),
        ({"clues": other_data}, "same data"),
        ({"prior": [0.5, 0.5]}, "prior"),
        ({"prior": np.ones((12, 3))}, "per_replicate=True"),
        ({"observed": ["none"] * 12}, "per_replicate=True"),
        ({"per_replicate": True, "observed": ["none"] * 11 + ["nil"]}, "unknown label 'nil'"),
        ({"per_replicate": True, "observed": ["none"] * 11}, "11 rows.*12 replicates"),
        ({"per_replicate": True, "prior": np.ones((5, 3))}, r"\(12, 3\)"),
        ({"per_replicate": True, "clues": other_prior}, "prior of 'sd'"),
        ({"name": "taken"}, "'taken' already exists"),
    ],
)
def test_refused(options, message):
    arguments = {"name": "h", "clues": conjugate.clues, "hypotheses": HYPOTHESES} | options
    with pm.Model() as model:
        pm.Normal("taken")
        before = snapshot(model)
        with pytest.raises(ValueError, match=message):
            pmc.SuperCompositeEvidence(**arguments, progressbar=False)
    assert snapshot(model) == before


@pytest.mark.parametrize("reaches", ["a clue", "a prior", "the weights"])
def test_with_a_matrix_an_outside_variable_is_refused_by_name(reaches):
    with pm.Model() as model:
        stray = pm.Beta("stray", 2, 2)
        clues, weights = {
            "a clue": (lambda theta: normal(theta, stray), W),
            "a prior": (lambda theta: normal(theta, pm.HalfNormal("sd", stray)), W),
            "the weights": (conjugate.clues, stray * W),
        }[reaches]
        before = snapshot(model)
        with pytest.raises(ValueError, match="'stray'"):
            pmc.SuperCompositeEvidence("h", clues, HYPOTHESES, weights=weights, progressbar=False)
    assert snapshot(model) == before
