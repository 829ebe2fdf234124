"""From a fit to a verdict, for conjugate clues whose every predictive density is known."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.special import softmax

import pymc_composite as pmc
from tests.helpers import QUICK, assert_moments, assert_within_errors, sample

RNG = np.random.default_rng(0)
TRUTH = np.arange(90) % 2
TABLE = pd.DataFrame(
    {"level": RNG.normal(TRUTH), "sign": 1.0 * (RNG.random(90) < 0.1 + 0.5 * TRUTH)}
)
TABLE.index, TABLE.iloc[[3, 85], 1] = [f"p{i}" for i in range(90)], np.nan
LABELS = pd.Series(np.where(TRUTH, "ill", "well"), TABLE.index, name="label")
KNOWN, NEW = TABLE[:80], TABLE[80:]
QUIET = {"progressbar": False}


def build(**options):
    def clues(j):
        mean, rate = pm.Normal("mean", 0, 2, shape=2), pm.Beta("rate", 1, 1, shape=2)
        return [
            pmc.Clue("level", pm.Normal.dist(mean[j], 1), KNOWN["level"]),
            pmc.Clue("sign", pm.Bernoulli.dist(rate[j]), KNOWN["sign"]),
        ]

    with pm.Model() as model:
        options = {"per_replicate": True, "observed": LABELS[:80], **options, **QUIET}
        pmc.SuperCompositeEvidence("kind", clues, {"well": 0, "ill": 1}, **options)
    return model


def exact(case, training):
    """The log predictive density of each clue under each class."""
    columns = []
    for label in "well", "ill":
        own = training[LABELS[training.index] == label]
        variance, rate = 1 / (len(own) + 0.25), (own["sign"].sum() + 1) / (own["sign"].count() + 2)
        level = stats.norm.logpdf(
            case["level"], own["level"].sum() * variance, (1 + variance) ** 0.5
        )
        columns.append([level, np.log(rate * case["sign"] + (1 - rate) * (1 - case["sign"]))])
    return np.transpose(columns)


@pytest.fixture(scope="module")
def fit():
    model = build()
    return model, sample(model, draws=2000)


def test_each_clue_learns_from_every_patient(fit):
    signs = KNOWN["sign"][TRUTH[:80] == 0]
    law = stats.beta(1 + signs.sum(), 1 + signs.count() - signs.sum())
    assert_moments(fit[1]["posterior"]["rate"][..., 0], law.mean(), law.var())


def test_training_cases_are_scored_as_by_refits(fit):
    table = pmc.clue_log_likelihood(fit[1], model=fit[0], **QUIET)
    wanted = np.array([exact(case, KNOWN.drop(name)) for name, case in KNOWN.iterrows()])
    assert table.dims == ("case", "clue", "hypothesis")
    assert list(table["case"]) == list(KNOWN.index)
    np.testing.assert_allclose(table, wanted, atol=4 * table.attrs["max_mcse"])
    kept_in = np.array([exact(case, KNOWN) for _, case in KNOWN.iterrows()])
    assert np.nanmax(abs(kept_in - wanted)) > 8 * table.attrs["max_mcse"]


def test_new_cases_from_the_table_to_an_explanation(fit):
    model, idata = fit
    weights = pmc.learn_weights(
        pmc.clue_log_likelihood(idata, model=model, **QUIET), LABELS[:80], per_hypothesis=True
    )
    table = pmc.clue_log_likelihood(idata, NEW.join(LABELS), model, **QUIET)
    np.testing.assert_allclose(
        table, [exact(case, KNOWN) for _, case in NEW.iterrows()], atol=4 * table.attrs["max_mcse"]
    )

    summary = pmc.hypothesis_summary(pmc.predict(idata, NEW, model, weights=weights, **QUIET))
    draws = idata["posterior"].to_dataset().stack(s=["chain", "draw"]).transpose("s", ...)
    terms = (
        stats.norm.logpdf(NEW.loc["p81", "level"], draws["mean"]),
        stats.bernoulli.logpmf(NEW.loc["p81", "sign"], draws["rate"]),
    )
    wanted = softmax(np.tensordot(weights.values[:, 0], terms, 1), axis=-1).mean(axis=0)
    assert summary.loc["p81", "probability"].tolist() == pytest.approx(wanted)
    assert (summary["probability_mcse"] > 0).all()
    explanation = pmc.explain(table.sel(case="p81"), weights)
    assert explanation.probability.tolist() == pytest.approx(wanted, abs=0.02)


def test_next_week_the_files_and_the_function_are_enough(fit, tmp_path):
    model, idata = fit
    weights = pmc.learn_weights(pmc.clue_log_likelihood(idata, model=model, **QUIET), LABELS[:80])
    idata.to_netcdf(tmp_path / "fit.nc")
    weights.to_netcdf(tmp_path / "weights.nc")
    script = (
        f"from {__name__} import *; import os; os.chdir(sys.argv[1]);"
        "fit, weights = xr.load_datatree('fit.nc'), xr.load_dataarray('weights.nc');"
        "pmc.predict(fit, NEW, build(), weights=weights).to_netcdf('new.nc')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    wanted = pmc.predict(idata, NEW, model, weights=weights, **QUIET)
    np.testing.assert_allclose(xr.load_dataarray(tmp_path / "new.nc"), wanted)


def copies(count):
    rng = np.random.default_rng(1)
    labels = rng.integers(3, size=count)
    z = rng.normal(labels[:, None], 1, (count, 2))[:, [0, 1, 1]] + rng.normal(0, 0.3, (count, 3))
    table = stats.norm.logpdf(z[..., None], np.arange(3))
    table[::7, 1] = np.nan
    return table, labels


@pytest.mark.parametrize("weights", [None, [0.2, 0.8, 0.0], [[1, 0.5], [0, 0.25], [0, 0.25]]])
def test_the_distribution_and_the_pool_of_tensors_are_the_pool_of_arrays(weights):
    import pytensor.tensor as pt

    (table, labels), prior, x = copies(20), [0.2, 0.3, 0.5], pt.tensor3()
    wanted = pmc.pool(table, weights, prior=prior, null=1)
    found = pmc.pool(x, weights, prior=prior, null=1).eval({x: table}, mode=QUICK)
    np.testing.assert_allclose(found, wanted)
    live = weights and pt.as_tensor(np.array(weights))
    theta = pmc.SuperCompositeEvidence.dist(table, live, prior=prior, null=1)
    np.testing.assert_allclose(pm.logp(theta, labels).eval(mode=QUICK), wanted[range(20), labels])
    share = (pm.draw(theta, 2000, random_seed=0, mode=QUICK)[:, 3] == 1).mean()
    assert_within_errors(share, np.sqrt(0.25 / 2000), np.exp(wanted[3, 1]))


def test_a_tiny_probability_keeps_its_log():
    theta = pmc.SuperCompositeEvidence.dist([[0.0, -5000]])
    assert pm.logp(theta, [1, 2]).eval(mode=QUICK).tolist() == [-5000, -np.inf]


@pytest.mark.slow
def test_a_posterior_over_the_weights_agrees_with_learning_them():
    table, labels = copies(3000)
    with pm.Model() as model:
        theta = pmc.SuperCompositeEvidence.dist(table, pm.HalfNormal("w", 2, shape=3))
        pmc.CompositePotential("pool", pmc.Clue("label", theta, labels))
    draws = sample(model)["posterior"]["w"]
    learned = pmc.learn_weights(table, labels, prior=np.ones(3))
    assert (
        abs(draws.mean(["chain", "draw"]).values - learned.values)
        < 0.3 * draws.std(["chain", "draw"]).values
    ).all()
