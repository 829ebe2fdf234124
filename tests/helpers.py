"""Shared by the tests: quiet sampling, and comparisons scaled by Monte Carlo error."""

import arviz as az
import numpy as np
import pymc as pm

# Graphs that are evaluated a handful of times are not worth compiling.
QUICK = "FAST_COMPILE"


def sample(model, **kwargs):
    options = {"draws": 1000, "tune": 500, "chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
    return pm.sample(model=model, **options | kwargs)


def log_likelihood(model, **point):
    function = model.compile_fn(
        model.observedlogp, inputs=model.value_vars, on_unused_input="ignore", mode=QUICK
    )
    with np.errstate(all="ignore"):
        return float(function(as_arrays(point)))


def logp_and_gradient(model, mode=None, **point):
    function = model.compile_fn([model.logp(), model.dlogp()], inputs=model.value_vars, mode=mode)
    return function(as_arrays(point))


def as_arrays(point):
    return {name: np.asarray(value, dtype=float) for name, value in point.items()}


def assert_moments(draws, mean, variance):
    """The mean and sd of `draws` lie within four Monte Carlo errors of the truth."""
    draws = np.asarray(draws)
    assert abs(draws.mean() - mean) < 4 * az.mcse(draws, method="mean")
    assert abs(draws.std() - np.sqrt(variance)) < 4 * az.mcse(draws, method="sd")


def snapshot(model):
    return dict(model.named_vars), dict(model.coords), list(model.basic_RVs), list(model.data_vars)


def assert_within_errors(value, mcse, truth, errors=4, slack=1e-6):
    """`slack` covers the rounding of the truth."""
    assert np.all(abs(np.asarray(value) - truth) <= errors * np.asarray(mcse) + slack)
