"""Vecchia's likelihood against the exact multivariate normal."""

import cloudpickle
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.gp import cov as kernels
from scipy import stats
from scipy.spatial.distance import cdist

import pymc_composite as pmc
from tests.helpers import QUICK, log_likelihood, logp_and_gradient, snapshot

RNG = np.random.default_rng(0)
XY, Y = RNG.uniform(size=(20, 2)), RNG.normal(size=(3, 20))
GAPS = np.where(RNG.uniform(size=Y.shape) < 0.2, np.nan, Y)
FIXED = {"mu": 0.3, "cov": 2 * kernels.Matern32(2, 0.4), "nugget": 0.1}


class Cauchy(kernels.Covariance):
    """A user's own, which PyMC does not know to be stationary."""

    def full(self, X, Xs=None):
        return 1 / (1 + ((X[:, None] - (X if Xs is None else Xs)) ** 2).sum(axis=-1))


def pooled(observed=Y[0], locations=XY, weights=1, **options):
    with pm.Model() as model:
        clue = pmc.vecchia_normal("y", observed, locations=locations, **FIXED | options)
        pmc.CompositePotential("pool", clue, weights=weights, normalize=False)
    return model


def exact(observed, cov=FIXED["cov"], mu=0.3, nugget=0.1, xy=XY):
    matrix, total = pt.as_tensor(cov(xy)).eval(mode=QUICK), 0
    for row, mean, noise in zip(
        *np.broadcast_arrays(np.atleast_2d(observed), mu, nugget), strict=True
    ):
        seen = ~np.isnan(row)
        own = (matrix + np.diag(noise))[np.ix_(seen, seen)]
        total += stats.multivariate_normal.logpdf(row[seen], mean[seen], own) if seen.any() else 0
    return total


KERNELS = {
    "per axis": kernels.Matern52(2, [0.2, 0.9]),
    "inverse": kernels.Matern12(2, ls_inv=3.0),
    "sum": kernels.ExpQuad(2, 0.3) + 0.5 * kernels.RatQuad(2, 2.0, 0.7) + 0.2,
    "product": kernels.Exponential(2, 0.3, active_dims=[1]) * kernels.Periodic(2, 0.6, 1.0),
    "power": (kernels.Matern32(2, 0.5) + kernels.WhiteNoise(0.3)) ** 2,
    "kron": kernels.Kron([kernels.Cosine(1, 3.0), kernels.Circular(1, 1.0)]),
    "wrapped": kernels.WrappedPeriodic(kernels.Matern52(2, 0.5), 2.0),
    "rotated": kernels.WarpedInput(2, kernels.Matern32(2, 1), pt.dot, np.array([[2, 1], [0, 3.0]])),
    "own": Cauchy(2),
}


@pytest.mark.parametrize("name", KERNELS)
def test_with_every_neighbour_it_is_exact(name):
    cov = KERNELS[name]
    assert log_likelihood(pooled(cov=cov, nearest=19)) == pytest.approx(exact(Y[0], cov), abs=1e-6)


@pytest.mark.parametrize("axes", [1, 3, 6])
def test_any_number_of_dimensions(axes):
    xy, cov = np.random.default_rng(0).uniform(size=(20, axes)), kernels.Matern32(axes, 0.7)
    model = pooled(locations=xy.squeeze(), cov=cov, nearest=99)
    assert log_likelihood(model) == pytest.approx(exact(Y[0], cov, xy=xy))


@pytest.mark.parametrize(
    "observed",
    [Y, GAPS, GAPS[0], GAPS[:1], np.where(np.isnan(GAPS[0]), np.nan, Y), [Y[0], Y[0] * np.nan]],
)
@pytest.mark.parametrize("by_site", [False, True])
def test_replicates_and_gaps(observed, by_site):
    rows = np.ones(np.shape(observed)).cumsum(axis=0)
    options = {"mu": XY[:, 0] * rows, "nugget": XY[:, 1] / rows} if by_site else {}
    model = pooled(observed, nearest=19, **options)
    assert log_likelihood(model) == pytest.approx(exact(observed, **options))


def test_a_gap_is_as_if_its_site_were_not_there():
    seen = ~np.isnan(GAPS[0])
    with_gaps, without = pooled(GAPS[0], nearest=3), pooled(Y[0, seen], XY[seen], nearest=3)
    assert log_likelihood(with_gaps) == pytest.approx(log_likelihood(without))


def test_a_markov_process_needs_only_its_two_neighbours():
    x, cov = np.arange(20.0), kernels.Matern12(1, 3.0)
    model = pooled(locations=x, cov=cov, nugget=0, nearest=6)
    assert log_likelihood(model) == pytest.approx(
        exact(Y[0], cov, nugget=0, xy=x[:, None]), abs=1e-4
    )


def test_few_neighbours_come_close_in_any_units():
    rng = np.random.default_rng(0)
    xy, cov = rng.uniform(size=(400, 2)) * [1, 1000], kernels.Matern12(2, [0.2, 200])
    y = rng.multivariate_normal(np.full(400, 0.3), cov(xy).eval(mode=QUICK) + 0.1 * np.eye(400))
    assert log_likelihood(pooled(y, xy, cov=cov)) == pytest.approx(exact(y, cov, xy=xy), abs=2)


def hyperparameters():
    scale, lengths = pm.Normal("scale", 1), pm.Normal("lengths", 0.4, shape=2)
    cov = scale**2 * kernels.Matern32(2, lengths)
    return {"mu": XY @ pm.Normal("b", shape=2), "cov": cov, "nugget": pm.Normal("noise", 1) ** 2}


POINT = {"scale": 1.2, "lengths": [0.3, 0.6], "b": [0.4, -0.2], "noise": 0.5}


@pytest.mark.parametrize("mode", [QUICK, "JAX", pytest.param("NUMBA", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("observed", "by_row"), [(Y, [1, 1, 1]), (GAPS, [2, 0, 0.5])])
def test_gradient_is_that_of_the_exact_density(observed, by_row, mode):
    with pm.Model() as ours:
        clue = pmc.vecchia_normal("y", observed, locations=XY, nearest=19, **hyperparameters())
        pmc.CompositePotential("pool", clue, weights=0.7, normalize=False, sample_weight=by_row)
    with pm.Model() as theirs:
        p = hyperparameters()
        for i, seen in enumerate(~np.isnan(observed)):
            matrix = p["cov"](XY[seen]) + p["nugget"] * np.eye(seen.sum())
            lower = pt.linalg.cholesky(matrix)
            z = pt.linalg.solve_triangular(lower, observed[i, seen] - p["mu"][seen], lower=True)
            density = -(z**2 + np.log(2 * np.pi)).sum() / 2 - pt.log(pt.diag(lower)).sum()
            pm.Potential(
                f"y{i}", 0.7 * by_row[i] / np.mean(by_row, where=np.greater(by_row, 0)) * density
            )
    found, wanted = (
        logp_and_gradient(ours, mode, **POINT),
        logp_and_gradient(theirs, "JAX", **POINT),
    )
    assert_allclose(np.hstack(found), np.hstack(wanted), rtol=1e-7)


def test_second_derivatives():
    mu = pt.scalar("mu")
    clue = pmc.vecchia_normal("y", Y[0], locations=XY, nearest=19, **FIXED | {"mu": 0})
    slope = pt.grad(pm.logp(clue.dist, Y[0] - mu).sum(), mu)
    precision = np.linalg.inv(FIXED["cov"](XY).eval(mode=QUICK) + 0.1 * np.eye(20))
    assert pytensor.function([mu], pt.grad(slope, mu), QUICK)(0) == pytest.approx(-precision.sum())


@pytest.mark.filterwarnings("ignore:The RandomType SharedVariables")
@pytest.mark.parametrize("mode", [QUICK, "JAX"])
def test_forward_draws_are_whole_fields(mode):
    count = 4000
    model = pooled(np.tile(GAPS[0], (count, 1)), nearest=19)
    draws = pm.draw(model["y"], random_seed=0, mode=mode)
    lower = np.linalg.cholesky(FIXED["cov"](XY).eval(mode=QUICK) + 0.1 * np.eye(20))
    white = np.linalg.solve(lower, (draws - 0.3).T)
    assert_allclose(white @ white.T / count, np.eye(20), atol=4 * np.sqrt(2 / count))


def test_data_as_users_hold_them():
    names, order = [f"s{i}" for i in range(20)], np.random.default_rng(0).permutation(20)
    sites = pd.DataFrame(XY, names, ["east", "north"])
    wanted = log_likelihood(pooled(GAPS[0], mu=XY[:, 0], nearest=4))
    for observed, locations, mu in [
        (pd.Series(GAPS[0], names), sites.iloc[order], sites["east"][::-1]),
        (pl.Series(GAPS[0], nan_to_null=True), pl.DataFrame(XY), XY[:, 0].tolist()),
        (np.ma.masked_invalid(GAPS[0, order]), XY[order].tolist(), XY[order, 0]),
    ]:
        model = pooled(observed, locations, mu=mu, nearest=4)
        assert log_likelihood(model) == pytest.approx(wanted)


def test_a_mean_without_labels_is_refused_where_the_locations_are_in_another_order():
    names = [f"s{i}" for i in range(20)]
    sites = pd.DataFrame(XY, names, ["east", "north"])[::-1]
    with pytest.raises(ValueError, match="`mu` has no labels"):
        pooled(pd.Series(Y[0], names), sites, mu=pt.constant(2.0) * sites["east"].to_numpy())
    with pm.Model(coords={"site": names}) as model:
        clue = pmc.vecchia_normal(
            "y", pm.Data("data", Y[0], dims="site"), locations=sites, nearest=19, **FIXED
        )
        pmc.CompositePotential("pool", clue)
    assert log_likelihood(model) == pytest.approx(exact(Y[0]))


def test_new_data_and_a_pickled_model():
    with pm.Model() as model:
        clue = pmc.vecchia_normal("y", pm.Data("data", Y[:2]), locations=XY, nearest=19, **FIXED)
        pmc.CompositePotential("pool", clue)
        pm.set_data({"data": Y})
    model = cloudpickle.loads(cloudpickle.dumps(model))
    assert log_likelihood(model) == pytest.approx(exact(Y))
    assert pm.draw(model["y"], mode=QUICK).shape == Y.shape
    with pytest.raises(ValueError, match="now missing"):
        log_likelihood(pm.observe(pooled(), {"y": pt.constant(GAPS[0])}))


def test_a_covariate_may_be_missing_only_with_its_observation():
    with pm.Model() as model:
        options = FIXED | {"mu": pm.Normal("b") * (0 * GAPS[0] + 1), "nearest": 19}
        with pytest.raises(ValueError, match=r"at 6, 9, .* `mu` is NaN"):
            pmc.vecchia_normal("y", Y[0], locations=XY, **options)
        pmc.CompositePotential("pool", pmc.vecchia_normal("y", GAPS[0], locations=XY, **options))
    assert log_likelihood(model, b=0.3) == pytest.approx(exact(GAPS[0]))
    assert np.isfinite(logp_and_gradient(model, QUICK, b=0.3)[1]).all()


def test_sites_may_coincide_under_any_noise():
    xy = np.repeat(XY[:10], 2, axis=0)
    noisy = FIXED["cov"] + kernels.WhiteNoise(0.1**0.5)
    for options in {}, {"cov": noisy, "nugget": 0}:
        model = pooled(locations=xy, nearest=19, **options)
        assert log_likelihood(model) == pytest.approx(exact(Y[0], xy=xy))


def test_a_variance_that_cannot_be_has_zero_density():
    with pm.Model() as model:
        options = FIXED | {"nugget": pm.Normal("nugget", 1)}
        pmc.CompositePotential("pool", pmc.vecchia_normal("y", Y, locations=XY, **options))
    assert log_likelihood(model, nugget=-1e-9) == -np.inf


BAD = {
    "sites 3, 7 lie at one place": lambda: {"locations": XY[np.r_[:7, 3, 8:20]], "nugget": 0},
    "singular to rounding": lambda: {"cov": kernels.ExpQuad(2, 50.0), "nugget": 0},
    "singular to rounding error. Add": lambda: {
        "cov": kernels.ExpQuad(2, pm.modelcontext(None)["long"]),
        "nugget": 0,
    },
    "missing or infinite at 2": lambda: {"locations": np.insert(XY[1:], 2, np.nan, axis=0)},
    "observations are at 20 sites": lambda: {"locations": XY.T},
    "`input_dim=1`": lambda: {"cov": kernels.Matern32(1, 1)},
    "3 length scales for 2": lambda: {"cov": kernels.Matern32(2, [1, 2, 3])},
    "Linear kernel, which is not": lambda: {"cov": FIXED["cov"] + kernels.Linear(2, 0)},
    "WarpedInput kernel, which is not": lambda: {
        "cov": kernels.WarpedInput(2, FIXED["cov"], pt.power, 2)
    },
    "array of shape": lambda: {"cov": FIXED["cov"] * np.eye(20)},
    "must be a kernel": lambda: {"cov": np.eye(20)},
    "at 4, `nugget` is negative": lambda: {"nugget": 0.1 - (np.arange(20) == 4)},
    r"`mu` of clue 'y' has shape \(20, 1\)": lambda: {"mu": XY[:, :1]},
    "found once": lambda: {"locations": pytensor.shared(XY)},
    "`nearest` is 0": lambda: {"nearest": 0},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pm.Model() as model:
        pm.LogNormal("long", 4)
        before = snapshot(model)
        with pytest.raises((ValueError, TypeError), match=message):
            pmc.vecchia_normal("y", Y[0], **{"locations": XY} | FIXED | BAD[message]())
    assert snapshot(model) == before


def test_a_single_field_has_the_errors_of_generalised_least_squares():
    rng = np.random.default_rng(0)
    xy = rng.uniform(size=(1500, 2))
    x, matrix = rng.normal(size=1500), np.exp(-cdist(xy, xy) / 0.1) + 0.1 * np.eye(1500)
    y = x + np.linalg.cholesky(matrix) @ rng.normal(size=1500)
    with pm.Model():
        options = {"mu": pm.Normal("b") * x, "cov": kernels.Matern12(2, 0.1), "nugget": 0.1}
        pmc.CompositePotential("pool", pmc.vecchia_normal("y", y, locations=xy, **options))
        fit = pmc.godambe(progressbar=False).summary().loc["b"]
    weights = np.linalg.solve(matrix, x)
    error = (weights @ x) ** -0.5
    assert fit["estimate"] == pytest.approx(weights @ y * error**2, abs=error / 4)
    # The square of a product of two normals has a relative variance of 8.
    assert fit["se"] == pytest.approx(error, rel=4 * np.sqrt(8 / 1500) / 2)
