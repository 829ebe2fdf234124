"""What is saved comes back as it was, and other programs can read it."""

import copy
import datetime as dt
import pickle

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_equal
from xarray.testing import assert_identical

import pymc_composite as pmc
from pymc_composite._data.tables import as_index
from tests._data.test_literals import LABELS, Colour, odds_of
from tests.saved.write import pooled_model

ATTRS = {
    "none": None,
    "flag": True,
    "numpy flag": np.False_,
    "nested": {"a": [1, np.float32(0.5), None], 2: {"b": (np.nan, "é")}},
    "one": ["chain"],
    "two": ["chain", "draw"],
    "empty": [],
    "blank": "",
    "numbers": [1, 2],
    "matrix": np.eye(2),
    "huge": 2**100,
    "when": dt.date(2020, 1, 1),
    "a/b": "x\0y",
    "NAME": "claimed by HDF5",
    "scale_factor": 10,
    "_FillValue": 1.0,
    "units": "days since 2020-01-01",
    3: b"\xff",
}
VALUES = {
    "booleans": np.array([True, False, True]),
    "small": np.arange(3, dtype=np.uint8),
    "half": np.arange(3, dtype=np.float16),
    "complex": np.array([1j, 2 - 1j, 3]),
    "text": np.array(["", "é", "a\nb"]),
    "text and None": np.array(["1", None, "None"], dtype=object),
    "text with gaps": np.array(["a", np.nan, "b\0"], dtype=object),
    "bytes": np.array([b"a", b"\xff", b""]),
    "seconds": np.array(["2020-01-01", "NaT", "2020-01-01T00:00:01"], "M8[s]"),
    "nanoseconds": np.array([0, 1, 2**62], "M8[ns]"),
    "centuries": np.array(["1066-10-14", "1600-01-01", "2500-01-01"], "M8[s]"),
    "no times": np.array(["NaT"] * 3, "M8[ns]"),
    "spans": np.array([1, "NaT", 3], "m8[ms]"),
    "no spans": np.array(["NaT"] * 3, "m8[ns]"),
    "ragged": np.array([[0.5, np.nan], [1.0], []], dtype=object),
    "nothing": np.array([], dtype=object),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.nc"


@pytest.fixture
def reopen(path):
    def reopen(result):
        pmc.save(result, path)
        loaded = pmc.load(path)
        assert type(loaded) is type(result)
        return loaded

    return reopen


def test_attributes(reopen):
    group = xr.Dataset({"x": ("i", [1.0, 2.0], ATTRS)}, attrs=ATTRS)
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs=ATTRS), "a/b": group}, name="fit")
    loaded = reopen(tree)
    for owner in loaded, loaded["a/b"], loaded["a/b/x"], tree["a/b"]:
        assert_equal(owner.attrs, ATTRS)
        assert owner.attrs["flag"] is True
    assert loaded["a/b/x"].values.tolist() == [1, 2]
    assert loaded.name == "fit"


@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
def test_values(values, reopen):
    dataset = xr.Dataset({"x": ("i", values)})
    dataset = dataset.assign(first=dataset["x"][0]) if len(values) else dataset
    loaded = reopen(dataset)
    assert repr(loaded["x"].values) == repr(dataset["x"].values)
    assert loaded.equals(dataset) or values.dtype == object


@pytest.mark.parametrize(
    "labels",
    [*map(as_index, LABELS.values()), pd.CategoricalIndex(list("bac"))],
    ids=[*LABELS, "categories"],
)
def test_coords(labels, reopen):
    array = xr.DataArray([1.0, 2.0, 3.0], {"pair": labels}, "pair")
    loaded = reopen(array)
    assert list(loaded.indexes["pair"]) == list(array.indexes["pair"])
    assert loaded.sel(pair=[labels[2]]).item() == 3


@pytest.mark.parametrize("name", [None, "kg/ha", "x/km", "", 7, ("a", 1)])
def test_names(name, reopen, path):
    coords = {key: ("a/b", [i, 9]) for i, key in enumerate(["x/km", "x_km", "y in km", 0, "."])}
    array = xr.DataArray([1.0, 2.0], coords, "a/b", name)
    assert_identical(reopen(array), array)
    assert xr.load_dataarray(path).values.tolist() == [1, 2]


def test_stacked_draws_and_parts_of_a_tree(reopen):
    tree = az.from_dict({"posterior": {"mu": np.arange(6.0).reshape(2, 3)}})
    assert_identical(reopen(az.extract(tree)), az.extract(tree))
    tree["posterior/more"] = xr.Dataset({"nu": ("chain", [1, 2])})
    assert_identical(reopen(tree), tree)
    assert_identical(reopen(tree["posterior/more"]).dataset, tree["posterior/more"].dataset)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (xr.Dataset(attrs={"model": {"a": object()}}), "attribute 'model' of a group, a dict"),
        (xr.Dataset(coords={"colour": list(Colour)}), "Colour.RED.* variable 'colour'"),
        (xr.Dataset({Colour.RED: 1}), "name among .*Colour.RED"),
    ],
)
def test_an_object_of_the_users_own_is_refused(result, message, path):
    with pytest.raises(ValueError, match=message):
        pmc.save(result, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_odds(labels, reopen):
    odds = odds_of(labels)
    pd.testing.assert_frame_equal(reopen(odds).summary(), odds.summary(), check_index_type=False)


def test_odds_with_labels_of_the_users_own_are_refused_and_pickle_whole(path):
    odds = odds_of(Colour)
    with pytest.raises(ValueError, match=r"Colour\.RED.* as text.*cloudpickle"):
        pmc.save(odds, path)
    assert list(pickle.loads(pickle.dumps(odds)).summary().index) == list(Colour)


@pytest.mark.parametrize("kind", ["tuples", "mixed", "zoned", "times", "text", "objects"])
def test_learned_weights(kind, path):
    labels = (LABELS | {"text": list("abc"), "objects": list(Colour)})[kind]
    truth = np.arange(90) % 3
    values = -((np.random.default_rng(0).normal(truth, 1, (3, 90)).T[..., None] - [0, 1, 2]) ** 2)
    coords = {"clue": as_index(labels), "hypothesis": as_index(labels)}
    array = xr.DataArray(values, coords, ["case", "clue", "hypothesis"])
    weights = pmc.learn_weights(array, [labels[j] for j in truth], per_hypothesis=True)
    pmc.save(weights, path)
    pmc.save(pmc.load(path), path)
    for opened in pmc.load(path), xr.load_dataarray(path):
        assert_allclose(pmc.pool(array[:, ::-1], opened), pmc.pool(array, weights))
    if kind != "objects":
        assert_identical(pmc.load(path), weights)


def test_a_fit_stays_as_it_was_and_arviz_reads_it(reopen, path):
    idata = pm.sample(50, tune=20, chains=2, model=pooled_model(), random_seed=0, quiet=True)
    idata["posterior"].attrs |= {"checked": False, "seed": None}
    before = copy.deepcopy(idata)
    assert_identical(reopen(idata), before)
    assert_identical(idata, before)
    with az.from_netcdf(path) as opened:
        pd.testing.assert_frame_equal(az.summary(opened), az.summary(idata))


@pytest.mark.slow
def test_fits_by_smc_and_by_bambi(reopen):
    import bambi as bmb

    quiet = {"chains": 2, "cores": 1, "random_seed": 0, "progressbar": False}
    smc = pm.sample_smc(200, model=pooled_model(), **quiet)
    for name, stats in reopen(smc)["sample_stats"].items():
        assert_equal(stats.values.tolist(), smc["sample_stats"][name].values.tolist())
    table = pd.DataFrame({"y": np.sin(np.arange(30)), "x": range(30), "g": list("abc") * 10})
    fit = bmb.Model("y ~ I(x * 2) + (1|g)", table).fit(30, 30, **quiet)
    assert_identical(reopen(fit), fit)
