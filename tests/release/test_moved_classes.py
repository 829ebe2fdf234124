"""A pickled classifier still opens after a class that it names has moved to another module."""

import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pymc_composite as pmc
from tests.saved.moved_classes import CLUES, WEIGHTS, cases

FOLDER = Path(__file__).parents[1] / "saved" / "moved-classes-61b341c"
pytestmark = [
    pytest.mark.skipif(
        int(pd.__version__.split(".")[0]) < 3, reason="pandas 2 cannot open what pandas 3 pickled"
    ),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]


@pytest.mark.parametrize("load", [pickle.load, joblib.load], ids=["pickle", "joblib"])
@pytest.mark.parametrize(("name", "module"), [("learned", "saving"), ("projection", "matrix")])
def test_it_predicts_as_it_did(name, module, load):
    path = FOLDER / f"{name}.pickle"
    assert f"pymc_composite.weights.{module}".encode() in path.read_bytes()
    with path.open("rb") as file:
        classifier = load(file)
    assert classifier.weights == WEIGHTS[name]
    then = np.loadtxt(FOLDER / f"{name}_probabilities.txt")
    assert_allclose(classifier.predict_proba(cases()[0]), then)


def test_its_weights_still_write_their_labels(tmp_path):
    weights = pickle.loads((FOLDER / "learned.pickle").read_bytes()).weights_
    weights.to_netcdf(tmp_path / "weights.nc")
    reopened = pmc.load(tmp_path / "weights.nc")
    assert list(reopened.indexes["clue"]) == CLUES
    assert_allclose(reopened, weights)
