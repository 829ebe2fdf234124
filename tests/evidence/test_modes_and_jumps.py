"""Posteriors on which NUTS alone would go wrong, or never end."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.special import logsumexp

import pymc_composite as pmc
from tests import two_modes
from tests.helpers import assert_within_errors


def evidence(method, seed=0):
    return pmc.log_evidence(method=method, random_seed=seed, progressbar=False)


@pytest.mark.parametrize("others", [0, 6])
def test_a_mode_in_the_tail_of_the_prior_is_never_missed(others):
    with pm.Model():
        pm.Normal("z", pm.Normal("x", 1, 1) ** 2, 0.1, observed=1)
        pm.Normal("others", shape=others) if others else None
        for seed in range(20):
            with pytest.warns(pmc.CompositeWarning, match="several modes"):
                evidence("importance", seed)
        found = evidence("smc")
    assert_within_errors(found.value, found.mcse, -1.4811, slack=1e-4)


def test_smc_weighs_a_mode_that_tempering_would_lose():
    centres, widths = np.array([[0.5, 0, -0.5], [-2, 2, 2]]), np.array([[0.2], [0.02]])
    with pm.Model():
        pmc.CompositePotential("pool", two_modes.clue((centres, widths, np.array([0.6, 0.4]))))
        found = evidence("smc")
    assert found.mcse < 0.05
    assert_within_errors(found.value, found.mcse, 0)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_two_modes_are_doubted_and_one_is_not(size):
    rng = np.random.default_rng([1, size])
    family = [make(size, rng) for make in (two_modes.two, two_modes.one) for _ in range(40)]
    with pytest.warns(pmc.CompositeWarning, match="several modes"):
        found = two_modes.outcomes(family, "importance")
    assert (found["reliable"] & found["wrong"]).sum() <= 1
    assert found["reliable"].iloc[40:].all()


@pytest.mark.parametrize("size", [1, 3])
def test_the_default_weighs_two_modes_and_leaves_one_to_the_bridge(size):
    rng = np.random.default_rng([1, size])
    family = [make(size, rng) for make in (two_modes.two, two_modes.one) for _ in range(8)]
    found = two_modes.outcomes(family, None)
    assert (found["reliable"] & ~found["wrong"]).all()
    assert (found["method"].iloc[8:] == "bridge").all()


TIMES = np.arange(100.0)
SERIES = np.random.default_rng(0).normal(TIMES > 60.5, 1)


@pytest.fixture
def change_point():
    with pm.Model() as model:
        pm.Normal("y", pt.switch(pm.Uniform("c", 0, 99) < TIMES, 1, 0), 1, observed=SERIES)
        yield model


@pytest.mark.parametrize("method", [None, "bridge", "importance"])
def test_a_change_point_goes_to_smc(change_point, method):
    terms = [stats.norm.logpdf(SERIES, c < TIMES).sum() for c in np.arange(99) + 0.5]
    found = evidence(method)
    assert (found.method, found.reliable) == ("smc", True)
    assert_within_errors(found.value, found.mcse, logsumexp(terms) - np.log(99))


@pytest.mark.parametrize("method", ["laplace", "max"])
def test_a_change_point_has_no_peak_to_climb(change_point, method):
    with pytest.raises(ValueError, match="jump"):
        evidence(method)
