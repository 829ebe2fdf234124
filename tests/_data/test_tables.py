"""Polars and Arrow give what pandas gives, at every entry point that takes data."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import pymc_composite as pmc
from pymc_composite._data.tables import as_pandas

TABLES = {
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "batch": pa.RecordBatch.from_pandas,
}
COLUMNS = {
    "polars": lambda values: pl.from_pandas(pd.Series(values)),
    "arrow": lambda values: pa.chunked_array([pa.array(pd.Series(values))]),
    "array": lambda values: pa.array(pd.Series(values)),
}
rng = np.random.default_rng(0)
Z = pd.DataFrame(rng.normal([2, 0], 1, (24, 2)), columns=["b", "a"])
KINDS = ["none", "flu", "cold"]
SCORES = pd.DataFrame(rng.normal(size=(2, 3)), columns=KINDS)
DAYS = [dt.date(2020, 1, day) for day in (1, 2, 3, 4)]


@pytest.fixture(params=TABLES)
def table(request):
    return TABLES[request.param]


@pytest.fixture(params=COLUMNS)
def column(request):
    return COLUMNS[request.param]


def log_likelihood(model):
    return model.observedlogp.eval(mode="FAST_COMPILE")


def test_nulls_stay_gaps_in_every_type(column):
    for values in [5, None, 7], ["z", None, "a"], [True, None, False]:
        for given in values, pd.Categorical(values):
            found = as_pandas(column(given))
            assert found.isna().tolist() == [False, True, False]
            assert found[[0, 2]].tolist() == values[::2]
    assert as_pandas(column(DAYS)).tolist() == list(map(pd.Timestamp, DAYS))


@pytest.mark.parametrize(("a", "b"), [("a", "b"), (0, 1)])
@pytest.mark.filterwarnings("ignore:The DataFrame has column names of mixed type")
def test_weights_land_on_the_columns_that_they_name(table, a, b):
    z = Z.mask(Z > 2.5).set_axis([str(b), str(a)], axis=1)
    with pm.Model(coords={"site": [a, b]}) as model:
        clue = pmc.Clue("z", pm.Normal.dist(), table(z), dims=("row", "site"), clue_axis="site")
        pmc.CompositePotential("pool", clue, {a: 0.9, b: 0.1})
    assert log_likelihood(model) == pytest.approx(np.nansum(stats.norm.logpdf(z) * [0.1, 0.9]))


def test_what_has_no_labels_goes_by_position(column):
    with pm.Model(coords={"site": ["a", "b"], "row": range(24)[::-1]}) as model:
        unnamed = pl.DataFrame(Z.to_numpy())
        clue = pmc.Clue("z", pm.Normal.dist(), unnamed, dims=("row", "site"), clue_axis=1)
        flags = pmc.Clue("flag", pm.Bernoulli.dist(0.2), column([True, None, False]))
        weights = {"z": column([0.5, 0.25]), "flag": pm.Data("w", 0.25)}
        pmc.CompositePotential("pool", [clue, flags], weights)
    expected = (stats.norm.logpdf(Z) @ [0.5, 0.25]).sum() + 0.25 * np.log(0.2 * 0.8)
    assert log_likelihood(model) == pytest.approx(expected)
    assert_array_equal(model["z"].tag.observations.eval(), Z)


def test_a_column_of_arrays_has_two_axes():
    assert pmc.Clue("z", pm.Normal.dist(), pl.Series(Z.to_numpy()), clue_axis=1).shape == Z.shape


def test_pool_explain_and_graphs(table, column):
    weights = pd.DataFrame({"cold": [0.2, 0.8], "flu": [1.0, 0.0]})
    ratios = SCORES.sub(SCORES["none"], axis=0) * weights.assign(none=0)[KINDS]
    expected = special.softmax(ratios.sum() + np.log([1, 2, 3]))
    given = table(SCORES), table(weights)
    prior = column([1, 2, 3])
    found = pmc.pool(*given, prior=prior)
    assert list(found.index) == KINDS
    assert_allclose(np.exp(found), expected)
    explanation = pmc.explain(*given, prior=prior, between=column(["cold", "flu"]))
    assert explanation.log_odds == pytest.approx(np.log(expected[2] / expected[1]))
    assert_allclose(pmc.pooling_graph(*given, prior=prior).eliminate().marginals["θ"], expected)

    graph = pmc.FactorGraph()
    graph.add_variable("kind", column(KINDS[::-1]))
    graph.add_pool("kind", *given)
    assert_allclose(graph.eliminate().marginals["kind"], special.softmax(ratios.sum())[::-1])


def test_a_prior_for_each_case(table):
    prior = pd.DataFrame({"cold": [0.5, 0.1], "none": [0.2, 0.2], "flu": [0.3, 0.7]})
    flat = xr.DataArray(
        np.zeros((2, 1, 3)), {"case": [1, 0], "hypothesis": KINDS}, ["case", "clue", "hypothesis"]
    )
    assert_allclose(np.exp(pmc.pool(flat, prior=table(prior))), prior[KINDS])


def test_factors_and_evidence(table, column):
    graph = pmc.FactorGraph()
    x, y = graph.add_variables("x", 3, ["a", "b"]), graph.add_variables("y", 3, ["a", "b"])
    graph.add_factors([x, y], table(np.log(pd.DataFrame({"b": [0.1, 0.6], "a": [0.9, 0.4]}))))
    found = graph.eliminate({"x": column(pd.Categorical(["a", None, "b"]))}).marginals["y"]
    assert_allclose(found[:, 0], [0.9, 0.65, 0.4])


@pytest.mark.parametrize("names", [["u", "v"], [False, True], DAYS[:2]], ids=str)
def test_learning(column, names):
    truth = np.arange(24) % 2
    values = stats.norm.logpdf((Z.to_numpy() + truth[:, None])[..., None], [1, 2])
    counts = 1 + np.arange(24) % 3
    expected = pmc.learn_weights(values, truth, sample_weight=counts)
    for hypotheses in names, column(names):
        found = pmc.learn_weights(
            values,
            column([names[j] for j in truth]),
            sample_weight=column(counts),
            clues=column(["b", "a"]),
            hypotheses=hypotheses,
        )
        assert_allclose(found.sel(clue=["b", "a"]), expected)


def test_the_classifier(table, column):
    rng = np.random.default_rng(1)
    y = rng.integers(2, size=80)
    noisy = [np.where(rng.random(80) < 0.7, y, rng.integers(2, size=80)) for _ in range(5)]
    X = pd.DataFrame(
        {
            "size": rng.normal(y),
            "flag": noisy[0] > 0,
            "gappy": pd.array(noisy[1] > 0, "boolean"),
            "text": np.array(["r", "g"])[noisy[2]],
            "code": pd.Categorical(np.array(["7", "3"])[noisy[3]]),
            "day": pd.to_datetime(DAYS)[noisy[4]],
        }
    )
    X.loc[::7, ["size", "gappy", "text", "code", "day"]] = None
    labels, options = np.array(["no", "yes"])[y], {"families": {"day": "categorical"}}
    expected = pmc.CompositeClassifier(**options).fit(X, labels, 1 + y)
    found = pmc.CompositeClassifier(**options).fit(table(X), column(labels), column(1 + y))
    assert found.families_ == expected.families_
    assert found.families_["flag"] == found.families_["gappy"] == "categorical"
    for fitted, new in (found, table(X)), (found, X), (expected, table(X)):
        assert_array_equal(fitted.predict_proba(new), expected.predict_proba(X))
    assert found.explain(table(X[:1])).log_odds == expected.explain(X.iloc[0]).log_odds


def test_hypotheses_and_their_weights(column):
    def clues(theta):
        return pmc.Clue("z", pm.Normal.dist(theta), column(Z["a"]))

    odds = pmc.hypothesis_odds(
        clues, column([0.0, 0.5]), weights=column([1.0]), prior=column([3, 1]), progressbar=False
    )
    scores = stats.norm.logpdf(Z[["a"]].to_numpy(), [0, 0.5]).sum(axis=0) + np.log([3, 1])
    assert_allclose(odds.probability.sel(hypothesis=[0, 0.5]), special.softmax(scores))


def test_a_table_is_no_list_of_hypotheses(table):
    with pytest.raises(TypeError, match="Give a mapping"):
        pmc.hypothesis_odds(print, table(Z))


def test_builders(table):
    pairs, blocks = pd.DataFrame({"from": ["a"], "to": ["b"]}), [["a", "b"]]
    with pm.Model() as model:
        pair = pmc.pairwise_clue("p", lambda x, y: x - 2 * y, table(Z), pairs=table(pairs))
        law = pm.MvNormal.dist([0, 2], np.eye(2))
        (block,) = pmc.block_clues("k", lambda sites: law, table(Z), blocks=blocks)
        pmc.CompositePotential("pool", [pair, block], {"p[a-b]": 0.5, "k[a-b]": 0.5})
    expected = (Z["a"] - 2 * Z["b"]).sum() + stats.norm.logpdf(Z, [2, 0]).sum()
    assert log_likelihood(model) == pytest.approx(expected / 2)
    assert_array_equal(pmc.site_pairs(table(Z), nearest=1), pmc.site_pairs(Z, nearest=1))


def test_clusters():
    groups = np.arange(24) // 2
    with pm.Model():
        pm.Normal("z", pm.Flat("mu"), observed=Z["a"].to_numpy())
        expected = (
            np.sqrt(((Z["a"] - Z["a"].mean()).groupby(groups).sum() ** 2).sum() * 12 / 11) / 24
        )
        names = pd.Categorical(groups.astype(str))
        days = [DAYS[0] + dt.timedelta(int(group)) for group in groups]
        forms = [make(values) for make in COLUMNS.values() for values in (names, days)]
        for clusters in [*forms, *(make(pd.DataFrame({"g": names})) for make in TABLES.values())]:
            found = pmc.godambe(clusters=clusters, progressbar=False)
            assert found.se["mu"] == pytest.approx(expected, rel=1e-4)
        with pytest.raises(ValueError, match="missing label"):
            pmc.godambe(clusters=COLUMNS["arrow"](pd.Categorical([None, *names[1:]])))


def test_known_labels_priors_and_new_observations():
    def clues(theta):
        return [pmc.Clue(c, pm.Normal.dist(theta), pl.from_pandas(Z[c])) for c in Z]

    prior = pd.DataFrame({"high": np.linspace(0.1, 0.9, 24)}).eval("low = 1 - high")
    known = pd.Categorical(["high", None, "low", None] * 6)
    options = {"per_replicate": True, "progressbar": False}
    for column, table in zip(COLUMNS.values(), TABLES.values(), strict=False):
        with pm.Model() as model:
            given = {"observed": column(known), "prior": table(prior), **options}
            pmc.SuperCompositeEvidence("kind", clues, {"low": 0, "high": 2}, **given)
        with pm.Model() as expected:
            given = {"observed": list(known), "prior": prior, **options}
            pmc.SuperCompositeEvidence("kind", clues, {"low": 0, "high": 2}, **given)
        found, wanted = (m.potentiallogp.eval(mode="FAST_COMPILE") for m in (model, expected))
        assert found == wanted
    idata = pm.sample(10, tune=5, chains=1, model=model, random_seed=0, quiet=True)
    log_odds = (2 * Z - 2).mean(axis=1) + special.logit(prior["high"])
    for table in TABLES.values():
        new = pmc.predict(idata, table(Z), model, prior=table(prior), progressbar=False)
        assert_allclose(new[0, 0, :, 1], special.expit(log_odds))


def test_a_simulation_study():
    def study(column):
        with pm.Model():
            pm.Normal("z", pm.Flat("mu"), observed=pm.Data("data", np.arange(5.0)))
            return pmc.simulation_study(
                lambda n, rng: {"data": column(rng.normal(size=n))},
                {"mu": 0},
                sizes=column([6]),
                repeats=3,
                random_seed=0,
                progressbar=False,
            )

    for column in COLUMNS.values():
        pd.testing.assert_frame_equal(study(column), study(pd.Series))
