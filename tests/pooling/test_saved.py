"""Stored weights, with and without a prior and a record of their training cases.

The files in ``saved/weights-v2`` are `learned(False)` and `learned(True)`, written by `pmc.save`.
"""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_composite as pmc
from pymc_composite.pooling.priors import learned_log_prior
from tests.pooling.test_learn_weights import KINDS, cases, labelled

SAVED = Path(__file__).parents[1] / "saved"
VALUES, TRUTH = cases()


def learned(per_hypothesis):
    labels = np.array(KINDS)[TRUTH]
    return pmc.learn_weights(labelled(VALUES), labels, per_hypothesis=per_hypothesis)


@pytest.mark.parametrize("name", ["vector", "matrix"])
def test_saved_weights_keep_their_prior_and_give_a_prevalence(name, tmp_path):
    fresh, new = learned(name == "matrix"), labelled(cases(seed=1)[0])
    fresh.to_netcdf(tmp_path / "plain.nc")
    expected = pmc.estimate_prevalence(new, fresh, random_seed=0).quantile([0.1, 0.9], "draw")
    for weights in (
        pmc.load(SAVED / "weights-v2" / f"{name}.nc"),
        xr.load_dataarray(tmp_path / "plain.nc"),
    ):
        assert_allclose(np.exp(learned_log_prior(weights, KINDS)), np.bincount(TRUTH) / 300)
        found = pmc.estimate_prevalence(new, weights, random_seed=0).quantile([0.1, 0.9], "draw")
        assert_allclose(found.mean("chain"), expected.mean("chain"), atol=0.01)


@pytest.mark.parametrize("folder", ["v1", "checksummed-v1"])
def test_earlier_weights_carry_no_prior_and_no_record(folder):
    weights = pmc.load(SAVED / folder / "weights.nc")
    assert learned_log_prior(weights, KINDS) is None
    with pytest.raises(ValueError, match="earlier release"):
        pmc.estimate_prevalence(VALUES, weights)
