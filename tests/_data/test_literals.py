"""Labels that netCDF cannot hold, in weights, odds and fits that are saved and opened."""

import datetime as dt
import enum

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_composite as pmc
from pymc_composite._data.stored_labels import from_literal, from_literals, to_literals
from pymc_composite._data.tables import as_index

TIMES = pd.date_range("2020-10-25 02:00", periods=3, freq="h", tz="UTC").tz_convert("Europe/Paris")
LABELS = {
    "tuples": [(0, "x"), (np.int64(1),), (dt.date(2020, 1, 1), -np.inf)],
    "mixed": [1, "1", 0.5],
    "none": ["a", None, "None"],
    "none and numbers": [1, None, 2],
    "zoned": list(TIMES),
    "times": list(TIMES.tz_localize(None)),
    "dates": [dt.date(2020, 1, day) for day in (1, 2, 3)],
    "intervals": list(pd.interval_range(0, 3)),
    "periods": list(pd.period_range("2020-01", periods=3, freq="M")),
    "spans": list(pd.to_timedelta([1, 2, 3], "h")),
}
Colour = enum.Enum("Colour", "RED GREEN BLUE")
PROBABILITIES = special.softmax(stats.norm.logpdf(2, [0, 1, 2]))


def clues(theta):
    return pmc.Clue("z", pm.Normal.dist(theta), 2.0)


def odds_of(labels):
    return pmc.hypothesis_odds(clues, dict(zip(labels, range(3), strict=True)), progressbar=False)


@pytest.mark.parametrize("labels", [*LABELS.values(), list(Colour)], ids=[*LABELS, "objects"])
def test_weights(labels, tmp_path):
    rng = np.random.default_rng(0)
    truth = np.arange(90) % 3
    z = rng.normal(truth[:, None], [1, 2, 3])
    # The middle hypothesis is the broadest, and so the null.
    values = stats.norm.logpdf(z[..., None], [0, 1, 2])
    coords = {"clue": as_index(labels), "hypothesis": as_index(labels)}
    array = xr.DataArray(values, coords, ["case", "clue", "hypothesis"])
    if None in labels:  # no case can bear that label, so only a clue does
        array = array.assign_coords(hypothesis=["x", "y", "z"])
    names = list(array.indexes["hypothesis"])
    for per_hypothesis in True, False:
        plain = pmc.learn_weights(values, truth, per_hypothesis=per_hypothesis)
        weights = pmc.learn_weights(array, [names[j] for j in truth], per_hypothesis=per_hypothesis)
        weights.to_netcdf(tmp_path / "weights.nc")
        assert list(weights.indexes["clue"]) == labels
        weights[0].to_netcdf(tmp_path / "row.nc")
        assert_allclose(xr.load_dataarray(tmp_path / "row.nc"), plain[0])
        loaded = xr.load_dataarray(tmp_path / "weights.nc")
        found = pmc.pool(array[:, ::-1, ::-1], loaded)
        assert_allclose(found[:, ::-1], pmc.pool(values, plain))


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_odds(labels, tmp_path):
    odds_of(labels).to_datatree().to_netcdf(tmp_path / "odds.nc")
    table = pmc.HypothesisOdds.from_datatree(xr.load_datatree(tmp_path / "odds.nc")).summary()
    assert list(table.index) == labels
    assert list(map(str, table.index[::2])) == list(map(str, labels[::2]))  # the same zone
    assert_allclose(table["probability"], PROBABILITIES)


def test_a_label_that_cannot_come_back_is_named():
    with pytest.raises(ValueError, match=r"Colour\.RED.* come back from a file as text"):
        odds_of(Colour).to_datatree()


def test_an_object_comes_back_only_if_it_is_known():
    labels = [Colour.RED, (1, None), "Colour.RED"]
    texts = to_literals(labels)
    assert from_literals(texts, known=Colour) == labels
    assert from_literals(texts) == [repr(Colour.RED), *labels[1:]]


def test_a_stored_label_is_never_run(tmp_path):
    text = f"open({str(tmp_path / 'made')!r}, 'w')"
    assert from_literal(text) == text
    assert not (tmp_path / "made").exists()


def test_kept_draws_with_zoned_times_for_coords(tmp_path):
    def clues(theta):
        return pmc.Clue("z", pm.Normal.dist(theta + pm.Normal("shift", dims="pair")), [1.0, 2.0])

    options = {"coords": {"pair": TIMES[:2]}, "method": "importance", "keep_draws": True}
    odds = pmc.hypothesis_odds(clues, [0.0, 1.0], random_seed=0, progressbar=False, **options)
    odds.to_datatree().to_netcdf(tmp_path / "odds.nc")
    draws = xr.load_datatree(tmp_path / "odds.nc")["draws/1/null/posterior"]
    assert list(pd.to_datetime(draws["pair"])) == list(TIMES[:2])


@pytest.mark.parametrize("kind", ["none", "zoned"])
def test_a_joint_fit(kind, tmp_path):
    hypotheses = dict(zip(LABELS[kind], range(3), strict=True))
    with pm.Model():
        pmc.SuperCompositeEvidence("kind", clues, hypotheses, progressbar=False)
        pm.sample(20, tune=5, chains=2, random_seed=0, quiet=True).to_netcdf(tmp_path / "fit.nc")
    table = pmc.hypothesis_summary(xr.load_datatree(tmp_path / "fit.nc"))
    assert list(table.index) == LABELS[kind]
    assert_allclose(table["probability"], PROBABILITIES)


def test_a_pool_labelled_by_zoned_times_and_none(tmp_path):
    z = pd.DataFrame(np.arange(6.0).reshape(3, 2), TIMES, as_index(["a", None]))
    with pm.Model():
        mu = pm.Normal("mu")
        wide = pmc.Clue("z", pm.Normal.dist(mu), z, dims=("time", "site"), clue_axis=1)
        other = pmc.Clue("y", pm.Normal.dist(mu), z["a"].tz_convert("UTC")[::-1], dims="time")
        pmc.CompositePotential("pool", [wide, other], {None: 0.75, "y": 0.25})
        pm.sample(20, tune=5, chains=1, random_seed=0, quiet=True).to_netcdf(tmp_path / "fit.nc")
    idata = xr.load_datatree(tmp_path / "fit.nc")
    assert idata["constant_data"]["pool_weights"].values.tolist() == [0, 0.75, 0.25]
    assert idata["observed_data"]["y"].values.tolist() == [0, 2, 4]
    assert idata["observed_data"]["site"].values.tolist() == ["a", "None"]
    assert list(pd.to_datetime(idata["observed_data"]["time"])) == list(TIMES)
