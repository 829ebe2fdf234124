"""Data and weights as users hold them, and the input that must be refused."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pymc_composite as pmc
from tests.helpers import log_likelihood, snapshot

COORDS = {"patient": ["ann", "bob", "cy"], "visit": ["v1", "v2"]}
COUNTS = np.array([[1, 4], [np.nan, 0], [3, 7]])
FRAME = pd.DataFrame(COUNTS, index=COORDS["patient"], columns=COORDS["visit"])
RATES = np.array([[1.0, 2], [3, 4], [5, 6]])
EXPECTED = np.nansum(stats.poisson.logpmf(COUNTS, RATES) * [0.2, 0.8])


def visits_likelihood(observed, make_weights):
    with pm.Model(coords=COORDS) as model:
        rates = pm.HalfFlat("rates", dims=("patient", "visit"), default_transform=None)
        clue = pmc.Clue("z", pm.Poisson.dist(rates), observed, dims=list(COORDS), clue_axis="visit")
        pmc.CompositePotential("pool", clue, make_weights())
    return log_likelihood(model, rates=RATES)


@pytest.mark.parametrize(
    "observed",
    [
        [[1, 4], [None, 0], [3, 7]],
        COUNTS.astype("float32"),
        np.ma.masked_equal([[1, 4], [-99, 0], [3, 7]], -99),
        list(np.ma.masked_equal([[1, 4], [-99, 0], [3, 7]], -99)),
        FRAME.astype("Int64"),
        FRAME.astype({"v1": "Float32", "v2": "uint8"}),
        FRAME.iloc[[2, 0, 1], ::-1],
        pd.DataFrame(COUNTS),
        xr.DataArray(COUNTS, COORDS).isel(patient=[1, 2, 0]).T,
    ],
)
def test_every_form_of_data_agrees(observed):
    assert_allclose(visits_likelihood(observed, lambda: [0.2, 0.8]), EXPECTED)


@pytest.mark.parametrize(
    "make_weights",
    [
        lambda: np.float32([0.2, 0.8]),
        lambda: {"z": [0.2, 0.8]},
        lambda: {"z": {"v2": 0.8, "v1": 0.2}},
        lambda: {"z[v2]": 0.8, "z[v1]": 0.2},
        lambda: pd.Series({"v2": 0.8, "v1": 0.2}, dtype="Float64"),
        lambda: xr.DataArray([0.8, 0.2], {"visit": ["v2", "v1"]}),
        lambda: pm.Data("w", [0.2, 0.8]),
        lambda: pm.Data("w", [0.8, 0.2], dims="order", coords={"order": ["v2", "v1"]}),
        lambda: {"v2": (w := pm.Data("w", 0.8)), "v1": 1 - w},
        lambda: {"v2": pm.Data("w", 0.8), "v1": 0.2},
        lambda: [0.2, pm.Data("w", 0.8)],
    ],
)
def test_every_form_of_weights_agrees(make_weights):
    assert_allclose(visits_likelihood(COUNTS, make_weights), EXPECTED, rtol=1e-6)


def test_a_frame_labels_its_members_and_is_copied():
    frame = FRAME.copy()
    with pm.Model() as model:
        clue = pmc.Clue("z", pm.Poisson.dist(pm.Flat("rate")), frame, clue_axis=1)
        pmc.CompositePotential("pool", clue, {"v2": 3}, normalize=True)
    frame.iloc[:] = 0
    assert model.coords["pool_clue"] == ("z[v1]", "z[v2]")
    assert_allclose(log_likelihood(model, rate=2), stats.poisson.logpmf([4, 0, 7], 2).sum())


def test_series_in_different_orders_are_matched_by_replicate():
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Flat("mu"))
        clues = [pmc.Clue("a", dist, FRAME["v1"]), pmc.Clue("b", dist, FRAME["v2"][::-1])]
        pmc.CompositePotential("pool", clues)
    assert_allclose(model.rvs_to_values[model["b"]].data, FRAME["v2"])


@pytest.mark.parametrize(
    "pair",
    [
        lambda a, b: [(a[::-1], None), (b, "patient")],
        lambda a, b: [(a[::-1], None), (b.to_numpy(), "patient")],
        lambda a, b: [(a, None), (b[::-1], "new")],
        lambda a, b: [(a.set_axis([7, 8, 9]), None), (b.set_axis(["7", "8", "9"])[::-1], None)],
        lambda a, b: [(a.reset_index(drop=True), None), (a, None), (b[::-1], None)],
    ],
)
def test_replicates_are_matched_whichever_clue_has_dims(pair):
    given = pair(FRAME["v2"], FRAME["v2"])
    with pm.Model(coords=COORDS) as model:
        clues = [normal(0, f"z{i}", z, dims=dims) for i, (z, dims) in enumerate(given)]
        pmc.CompositePotential("pool", clues)
    for variable in model.observed_RVs:
        assert_allclose(model.rvs_to_values[variable].data, FRAME["v2"])


@pytest.mark.parametrize(
    "covariate",
    [
        lambda x: pm.Data("x", x, dims="patient"),
        lambda x: pm.Deterministic("x", pm.Flat("slope") * x, dims="patient"),
    ],
)
def test_observations_are_not_moved_away_from_a_covariate_with_dims(covariate):
    frame = FRAME[::-1].fillna(0)
    with pm.Model(coords=COORDS):
        clue = normal(covariate(frame["v1"]), observed=frame["v2"], dims="patient")
        with pytest.raises(ValueError, match="unlabelled array"):
            pmc.CompositePotential("pool", clue)


def test_labels_without_dims_may_not_contradict_the_parameters():
    with pm.Model(coords=COORDS):
        clue = normal(pm.Flat("mu", dims="patient"), observed=FRAME["v2"][::-1])
        with pytest.raises(ValueError, match=r"'patient'.*give it `dims`"):
            pmc.CompositePotential("pool", clue)


def test_gaps_in_any_parameter_drop_their_terms():
    x, z = pt.constant([1.0, np.nan, 2.0]), np.array([3.0, 4.0, 5.0])
    with pm.Model() as masked:
        squares = (x - pm.Flat("b")) ** 2
        pmc.CompositePotential("pool", pmc.Clue.from_logp("z", pt.where(pt.isnan(x), 0, -squares)))
    assert_allclose(log_likelihood(masked, b=0), -5)

    for make_dist, truth in [
        (lambda b: pm.Poisson.dist(x + b), stats.poisson.logpmf([3, 5], [2, 3]).sum()),
        (lambda b: pm.Uniform.dist(x, 9 + b), -np.log(9 * 8)),
        (
            lambda b: pm.Normal.dist(b * pt.where(pt.isnan(x), 0, x)),
            stats.norm.logpdf([2, 3]).sum(),
        ),
    ]:
        with pm.Model() as model, pytest.warns(pmc.CompositeWarning, match="1 observations"):
            pmc.CompositePotential("pool", pmc.Clue("z", make_dist(pm.Flat("b")), z))
        assert_allclose(log_likelihood(model, b=1), truth)


def normal(mu, name="z", observed=(1.0, 2.0, 3.0), **options):
    return pmc.Clue(name, pm.Normal.dist(mu, 1), observed, **options)


def three(mu):
    return [normal(mu, name, dims="row") for name in "abc"]


def foreign(mu):
    with pm.Model(model=None):
        return normal(pm.Normal("other"))


def copied_variables(mu):
    censored = pm.Censored.dist(pm.Normal.dist(mu), None, 1)
    return pmc.Clue.from_logp("z", pm.logp(censored, 0.5, warn_rvs=False))


@pytest.mark.parametrize(
    ("make_clues", "weights", "message"),
    [
        (lambda mu: pmc.Clue("z", mu, 1.0), None, r"'z'.*'mu'.*\.dist\(\)"),
        (lambda mu: pmc.Clue("z", mu + 1, 1.0), None, "'z'.*from_logp"),
        (three, np.ones((3, 1)) / 3, r"\(3, 1\).*\(3,\)"),
        (three, [2, 1, 1], "normalize=True.*normalize=False"),
        (three, [0.5, np.nan, 0.5], "NaN.*'b'"),
        (three, [1, 1, -1], "negative.*'c'"),
        (three, 0, "all zero"),
        (three, {"a": 0.5, "d": 0.5}, "unknown clue 'd'"),
        (three, pd.Series({"a": 1.0}), "no entry for clue 'b', 'c'"),
        (three, pd.Series([0.5, 0.5, 0], ["a", "a", "b"]), "'a' more than once"),
        (three, ["0.2", "0.3", "0.5"], "real numbers"),
        (lambda mu: [normal(mu), normal(mu)], None, "'z' is repeated"),
        (lambda mu: [normal(mu, dims="row"), normal(mu, "mu")], None, "'mu' already exists"),
        (lambda mu: [], None, "no clues"),
        (lambda mu: [pm.Normal.dist(mu)], None, "`Clue` objects"),
        (lambda mu: normal(mu, observed=[]), None, "'z' has no data"),
        (lambda mu: normal(mu, observed=[None, None]), None, "no data.*'z'"),
        (lambda mu: normal(mu, observed=[1, np.inf]), None, "'z'.*infinite"),
        (lambda mu: normal(mu, observed=["1", "2"]), None, "'z' must hold real numbers"),
        (lambda mu: normal(mu, observed=[[1, 2], [3]]), None, "'z' must be a rectangular"),
        (lambda mu: normal(mu, observed=mu + 1), None, "'z' are random"),
        (lambda mu: normal(mu * np.ones((3, 1))), None, r"'z'.*\(3, 1\).*\(3,\)"),
        (lambda mu: normal(mu * np.ones(3), observed=np.ones((3, 1))), None, r"\(3,\).*\(3, 1\)"),
        (lambda mu: normal(mu, clue_axis=1), None, "'z' has `clue_axis=1`"),
        (lambda mu: normal(mu, clue_axis="visit"), None, "'z' has `clue_axis='visit'`"),
        (lambda mu: normal(mu, dims="visit"), None, "'z' has 3 entries along 'visit'"),
        (lambda mu: normal(mu, dims=("a", "b")), None, "'z' has dims"),
        (lambda mu: normal(mu, "a/b"), None, "netCDF"),
        (lambda mu: pmc.Clue("z", pm.Poisson.dist(mu), [1, 2.5]), None, "'z' is discrete.*2.5"),
        (
            lambda mu: normal(mu, observed=FRAME["v2"].rename({"cy": "di"}), dims="patient"),
            None,
            "'z' is labelled.*'di'",
        ),
        (
            lambda mu: normal(mu * np.arange(3), observed=FRAME["v2"][::-1], dims="patient"),
            None,
            "'z'.*unlabelled array",
        ),
        (
            lambda mu: normal(mu * np.arange(2), observed=FRAME.iloc[:, ::-1], dims=list(COORDS)),
            None,
            "Axis 1 of clue 'z'.*unlabelled array",
        ),
        (foreign, None, "'z' depends on 'other'"),
        (copied_variables, None, "'z'.*gradient would be wrong"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(make_clues, weights, message):
    with pm.Model(coords=COORDS) as model:
        mu = pm.Normal("mu")
        before = snapshot(model)
        with pytest.raises((ValueError, TypeError), match=message):
            pmc.CompositePotential("pool", make_clues(mu), weights)
    assert snapshot(model) == before


def test_random_weights_are_refused():
    with pm.Model(), pytest.raises(ValueError, match="random variable 'w'"):
        pmc.CompositePotential("pool", three(0), pm.Dirichlet("w", np.ones(3)))


def test_dozens_of_clues_earn_a_hint_only_if_they_cannot_be_stacked():
    with pm.Model(), pytest.warns(pmc.CompositeWarning, match="24 separate clues.*clue_axis"):
        pmc.CompositePotential("pool", [normal(pm.Normal(f"mu{i}"), f"z{i}") for i in range(24)])
    with pm.Model() as model:
        pmc.CompositePotential("pool", [normal(0, f"z{i}") for i in range(24)])
    assert len(model.observed_RVs) == 24
