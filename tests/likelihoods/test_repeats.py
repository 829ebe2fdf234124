"""Several readings at one place, against the exact multivariate normal."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pymc.gp import cov as kernels
from scipy.spatial.distance import cdist

import pymc_composite as pmc
from tests.helpers import QUICK, log_likelihood, logp_and_gradient
from tests.likelihoods.test_vecchia import FIXED, GAPS, XY, Y, exact, pooled

# Six places, so five neighbours are all that there are.
SITES = XY[[0, 1, 2, 0, 3, 1, 0, 4, 4, 0, 5, 2, 1, 1, 0, 2, 0, 1, 2, 0]]


@pytest.mark.parametrize("observed", [Y[0], Y, GAPS, GAPS[0], [Y[0], Y[0] * np.nan]])
@pytest.mark.parametrize("by_site", [False, True])
def test_readings_at_one_place_are_one_neighbour(observed, by_site):
    rows = np.ones(np.shape(observed)).cumsum(axis=0)
    nugget = np.where(np.arange(20) == 10, 0, XY[:, 1] ** 3) / rows
    options = {"mu": XY[:, 0] * rows, "nugget": nugget} if by_site else {}
    model = pooled(observed, SITES, nearest=5, **options)
    assert log_likelihood(model) == pytest.approx(exact(observed, xy=SITES, **options))


def test_one_place_and_an_axis_that_the_kernel_ignores():
    assert log_likelihood(pooled(Y, XY * 0)) == pytest.approx(exact(Y, xy=XY * 0))
    sites, cov = np.c_[SITES, np.arange(20)], 2 * kernels.Matern32(3, 0.4, active_dims=[0, 1])
    model = pooled(Y, sites, cov=cov, nearest=5)
    assert log_likelihood(model) == pytest.approx(exact(Y, xy=SITES))


@pytest.mark.parametrize(
    "mode", [QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in ("JAX", "NUMBA"))]
)
def test_gradient(mode):
    with pm.Model() as model:
        x = pm.Flat("x", shape=3)
        options = {"mu": x[0] * XY[:, 0], "cov": kernels.Matern32(2, x[1]), "nugget": x[2]}
        clue = pmc.vecchia_normal("y", GAPS, locations=SITES, nearest=5, **options)
        pmc.CompositePotential("pool", clue)

    def truth(x):
        return exact(GAPS, kernels.Matern32(2, x[1]), x[0] * XY[:, 0], x[2], SITES)

    at = np.array([0.5, 0.3, 0.6])
    wanted = [(truth(at + h) - truth(at - h)) / 2e-5 for h in 1e-5 * np.eye(3)]
    assert_allclose(np.hstack(logp_and_gradient(model, mode, x=at)), [truth(at), *wanted], 1e-6)
    assert log_likelihood(model, x=[0.5, 0.3, -1e-9]) == -np.inf


def test_new_data():
    with pm.Model() as model:
        clue = pmc.vecchia_normal("y", pm.Data("data", Y[:2]), locations=SITES, nearest=5, **FIXED)
        pmc.CompositePotential("pool", clue)
        pm.set_data({"data": Y})
    assert log_likelihood(model) == pytest.approx(exact(Y, xy=SITES))
    with pytest.raises(ValueError, match="now missing"):
        log_likelihood(pm.observe(pooled(Y, SITES), {"y": pm.math.constant(GAPS)}))


def test_data_whose_noise_differs_by_replicate():
    options = {"mu": 0.3, "nugget": np.c_[[0.1, 0.2, 0.5]]}
    with pm.Model() as model:
        data, given = pm.Data("data", Y), FIXED | options
        pmc.CompositePotential("pool", pmc.vecchia_normal("y", data, locations=SITES, **given))
    assert log_likelihood(model) == pytest.approx(exact(Y, xy=SITES, **options))
    assert np.isfinite(pm.draw(model["y"], mode=QUICK)).all()


def test_forward_draws_and_the_independence_of_their_terms():
    count, nugget = 4000, XY[:, 1]
    model = pooled(np.zeros((count, 20)), SITES, nugget=nugget, nearest=5)
    draws = pm.draw(model["y"], random_seed=0, mode=QUICK)
    lower = np.linalg.cholesky(FIXED["cov"](SITES).eval(mode=QUICK) + np.diag(nugget))
    white = np.linalg.solve(lower, (draws - 0.3).T)
    assert_allclose(white @ white.T / count, np.eye(20), atol=4 * np.sqrt(2 / count))
    # The sandwich takes the sites of one field as its units.
    terms = pm.logp(model["y"], draws).eval(mode=QUICK)
    assert_allclose(np.corrcoef(terms.T), np.eye(20), atol=4.5 / np.sqrt(count))


def test_kriging_from_many_readings_at_each_station():
    rng, count = np.random.default_rng(0), 4000
    stations, new = rng.uniform(size=(40, 2)), rng.uniform(size=(50, 2))
    sites = rng.permutation(np.repeat(stations, 40, axis=0))
    y = np.sin(5 * sites[:, 0]) + rng.normal(size=1600)
    y[rng.uniform(size=1600) < 0.1] = np.nan
    model = pooled(y, sites, cov=kernels.Matern12(2, 1.0), mu=0, nugget=1)
    fit = pmc.MaximumLikelihood(pd.Series(), 0, True, ())
    options = {"model": model, "noise": False, "draws": count, "progressbar": False}
    draws = pmc.krige(fit, np.vstack([new, new[:2]]), random_seed=0, **options)[0].to_numpy()
    assert_array_equal(draws[:, :2], draws[:, 50:])

    seen = sites[~np.isnan(y)]
    cross = np.exp(-cdist(seen, new))
    weights = np.linalg.solve(np.exp(-cdist(seen, seen)) + np.eye(len(seen)), cross)
    sd = np.sqrt(1 - (weights * cross).sum(axis=0))
    errors = (draws[:, :50] - y[~np.isnan(y)] @ weights) / sd
    # A twentieth of an sd is allowed for the neighbours that are left out.
    assert_allclose(errors.mean(axis=0), 0, atol=0.05 + 4 / np.sqrt(count))
    assert_allclose(errors.std(axis=0), 1, atol=4 / np.sqrt(2 * count))
