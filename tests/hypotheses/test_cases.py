"""Many cases in one call, against closed forms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_composite as pmc
from pymc_composite.hypotheses import weighted
from tests.helpers import assert_within_errors

RNG = np.random.default_rng(0)
GROUP = np.arange(60) % 3
TRAINING = RNG.normal(GROUP[:, None], 1, (60, 2))
CASES = pd.DataFrame(RNG.normal(1, 1, (8, 2)), [f"p{i}" for i in range(8)], ["a", "b"])
CASES.iloc[1, 0] = CASES.iloc[2, 1] = CASES.iloc[3] = np.nan
W = np.array([[0.9, 0.4], [0.1, 0.6]])


def clues(j, case, trained=True, stacked=False):
    mean = pm.Normal("mean", [[0], [1], [2]], 2, shape=(3, 2))
    if trained:
        pm.Normal("training", mean[GROUP], 1, observed=TRAINING)
    if stacked:
        return pmc.Clue("z", pm.Normal.dist(mean[j], 1), case, clue_axis=0)
    return [pmc.Clue(k, pm.Normal.dist(mean[j, i], 1), case[k]) for i, k in enumerate("ab")]


def exact(cases, weights=W, trained=True):
    count, sums = 20 * trained, trained * np.array([TRAINING[j::3].sum(axis=0) for j in range(3)])
    means, variance = (np.arange(3)[:, None] / 4 + sums) / (count + 0.25), 1 / (count + 0.25)
    z, columns = np.asarray(cases), [np.zeros(len(cases))]
    for j, w in enumerate(weights.T, 1):
        top, bottom = (stats.norm.logpdf(z, means[k], np.sqrt(variance + 1 / w)) for k in (j, 0))
        columns.append(np.nansum(top - bottom, axis=1))
    return np.transpose(columns)


def odds(function=clues, cases=CASES, **options):
    defaults = {"weights": W, "method": "importance", "random_seed": 0, "progressbar": False}
    return pmc.hypothesis_odds(function, range(3), cases=cases, **defaults | options)


@pytest.fixture(scope="module")
def found():
    return odds()


def test_one_set_of_draws_serves_cases_with_different_gaps(found):
    assert found.log_bayes_factor.dims == found.prior.dims == ("case", "hypothesis")
    assert_within_errors(found.log_bayes_factor, found.mcse, exact(CASES))
    assert set(found.summary()["method"]) == {"null", "shared draws"}
    assert found.reliable.all()
    np.testing.assert_allclose(
        found.with_prior([2, 1, 1]).probability.sel(case="p3"), [0.5, 0.25, 0.25]
    )


@pytest.mark.parametrize("stacked", [False, True])
def test_without_training_each_case_has_its_integrals_from_one_graph(stacked, monkeypatch):
    derived, flatten = [], weighted.flatten
    monkeypatch.setattr(weighted, "flatten", lambda *given: derived.append(1) or flatten(*given))
    with ThreadPoolExecutor(2) as executor:
        found = odds(lambda j, case: clues(j, case, False, stacked), executor=executor)
    assert_within_errors(found.log_bayes_factor, found.mcse, exact(CASES, trained=False))
    assert len(derived) == 1


def test_a_case_far_from_the_training_data_falls_back():
    cases = {"near": {"a": 1.0, "b": 0.5}, "far": {"a": 30.0, "b": -20.0}}
    found = odds(cases=cases)
    assert found.summary()["method"].xs(1, level="hypothesis").tolist() == [
        "shared draws",
        "importance",
    ]
    assert_within_errors(found.log_bayes_factor, found.mcse, exact(pd.DataFrame(cases).T))
    assert found.submodel(2, case="far")[2]["posterior"]["mean"][..., 2, 0].mean() > 2.3


def test_a_case_that_fails_costs_only_itself():
    def picky(j, case):
        return pmc.Clue("n", pm.Poisson.dist(1.0 + j), case)

    with pytest.warns(pmc.CompositeWarning, match=r"of those cases(.|\n)*\(1, 1\).*whole numbers"):
        found = odds(picky, [3, 2.5, 0], weights=None)
    terms = stats.poisson.logpmf([[3], [0]], [1, 2, 3])
    np.testing.assert_allclose(found.log_bayes_factor[[0, 2]], terms - terms[:, :1])
    assert found.probability.isnull().all("hypothesis").values.tolist() == [False, True, False]


def test_cases_are_saved(found, tmp_path):
    found.to_datatree().to_netcdf(tmp_path / "odds.nc")
    opened = pmc.HypothesisOdds.from_datatree(xr.load_datatree(tmp_path / "odds.nc"))
    pd.testing.assert_frame_equal(opened.summary(), found.summary())


@pytest.mark.parametrize(
    ("cases", "message"), [([], "empty"), (CASES.iloc[[0, 0]], "distinct"), ("ab", "DataFrame")]
)
def test_bad_cases(cases, message):
    with pytest.raises((ValueError, TypeError), match=message):
        odds(cases=cases)
