"""What is reported of a likelihood that has no peak."""

import numpy as np
import pymc as pm
import pytest

import pymc_composite as pmc

X = np.linspace(-1, 1, 40)


def test_an_estimate_that_runs_off_is_infinite_and_one_at_a_limit_is_not():
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("a") + pm.Normal("b") * X, observed=X > 0.5)
        pm.Normal("z", pm.Normal("c"), observed=X + 2)
        with pytest.warns(pmc.CompositeWarning, match="keeps rising"):
            best = pmc.maximum_likelihood()
    assert best.estimate.tolist() == pytest.approx([-np.inf, np.inf, 2])
    with pm.Model():
        pm.Normal("z", pm.HalfNormal("mu"), observed=X - 2)
        with pytest.warns(pmc.CompositeWarning, match="boundary"):
            assert pmc.maximum_likelihood().estimate["mu"] == pytest.approx(0, abs=1e-6)


def test_an_arbitrary_estimate_is_refused():
    with pm.Model():
        pm.Normal("z", pm.Normal("a") + pm.Normal("b"), observed=X)
        with pytest.raises(ValueError, match="does not identify 'a', 'b'"):
            pmc.maximum_likelihood()
