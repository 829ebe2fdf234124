"""What any release saved still opens, and means what it meant."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_composite as pmc
from tests.saved.write import (
    HYPOTHESES,
    W,
    Z,
    awkward_array,
    cases,
    cases_with_gaps,
    cases_with_rare_values,
    cases_with_shapes,
    joint_model,
    pooled_model,
)

SAVED = Path(__file__).parents[1] / "saved"
needs_pandas_3 = pytest.mark.skipif(
    int(pd.__version__.split(".")[0]) < 3, reason="pandas 2 cannot open what pandas 3 pickled"
)


@pytest.fixture(params=sorted(SAVED.glob("v*")), ids=lambda p: p.name)
def folder(request):
    return request.param


@pytest.mark.parametrize(
    "path",
    sorted(path for path in SAVED.glob("*/*.nc") if path.stem != "array"),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_xarray_reads_the_same_numbers(path):
    loaded, plain = pmc.load(path), xr.load_datatree(path)
    if isinstance(loaded, xr.DataTree):
        xr.testing.assert_equal(loaded["posterior"].dataset, plain["posterior"].dataset)
    elif isinstance(loaded, xr.DataArray):
        xr.testing.assert_identical(loaded, xr.load_dataarray(path))
    else:
        xr.testing.assert_identical(
            type(loaded).from_datatree(plain).to_datatree(), loaded.to_datatree()
        )


def exact_log_bayes_factors():
    """With weights that sum to 1, the data speak through their weighted mean."""
    law = stats.norm(0, np.sqrt(0.25 + 1 / len(Z)))
    means = {label: Z.mean(axis=0) @ column for label, column in W.items()}
    return [0, *(law.logpdf(m - HYPOTHESES[k]) - law.logpdf(m) for k, m in means.items())]


@pytest.mark.parametrize("name", ["pool", "calibrated"])
def test_a_fit_needs_no_model(folder, name):
    idata = pmc.load(folder / f"{name}.nc")
    terms = stats.norm.logpdf(Z, idata["posterior"]["mu"].values[..., None, None])
    assert_allclose(pmc.replicate_log_likelihood(idata, weighted=False), terms.sum(axis=-1))
    assert pmc.clue_contributions(idata)["weight"].to_dict() == {"z[0]": 0.25, "z[1]": 0.75}
    assert pmc.loo(idata).n_data_points == len(Z)


def test_odds(folder):
    odds = pmc.load(folder / "odds.nc")
    assert (abs(odds.log_bayes_factor - exact_log_bayes_factors()) <= 4 * odds.mcse).all()
    assert odds.null == "none"
    assert "bias" in odds.submodel("large")["none"]["posterior"]


def test_odds_with_cases():
    odds = pmc.load(SAVED / "odds-v2" / "odds_with_cases.nc")
    terms = stats.poisson.logpmf([[3], [0]], [1, 2, 4])
    assert_allclose(odds.log_bayes_factor.sel(case=["Ann", "Bo"]), terms - terms[:, :1])


def test_a_joint_fit(folder):
    idata = pmc.load(folder / "joint.nc")
    table = pmc.hypothesis_summary(idata)
    assert_allclose(table["log_bayes_factor"], exact_log_bayes_factors(), atol=1e-3)
    assert len(pmc.nuisance_summary(idata)) == 4  # both sides of two ratios


def test_a_fit_per_replicate(folder):
    table = pmc.hypothesis_summary(pmc.load(folder / "per_replicate.nc"))
    assert_allclose(table["probability"].groupby(level=0).sum(), np.ones(len(Z)))


def test_a_fit_per_replicate_scores_new_cases(folder):
    idata = pmc.load(folder / "per_replicate.nc")
    found = pmc.predict(idata, {"z": Z[:3]}, joint_model(per_replicate=True), progressbar=False)
    assert_allclose(found, idata["posterior"]["effect_probability"][:, :, :3])


def test_clue_posteriors(folder):
    tree = pmc.load(folder / "clue_posteriors.nc")
    means = tree["clue_posterior"]["mu"].mean(["chain", "draw"])
    assert_allclose(means, Z.sum(axis=0) / (len(Z) + 1), atol=0.07)  # 4 errors
    assert "dist" in pmc.plot_clues(tree, backend="none").viz


def test_learned_weights_keep_their_scale_and_null(folder):
    weights = pmc.load(folder / "weights.nc")
    table = pd.DataFrame([[1.0, 0, 0], [0, 0, 2]], columns=list(HYPOTHESES))
    scores = [weights.sel(hypothesis="none")[0], 0, 2 * weights.sel(hypothesis="large")[1]]
    assert_allclose(pmc.pool(table, weights), special.log_softmax(scores))


def test_a_curvature_calibrated_fit(folder):
    idata = pmc.load(folder / "curvature.nc")
    # With one parameter the stretch is the naive error over the sandwich's.
    pooled = Z @ [0.25, 0.75]
    mu = idata["posterior"]["mu"].values[..., None, None]
    read_at = pooled.mean() + (mu - pooled.mean()) / pooled.std()
    terms = stats.norm.logpdf(Z, read_at) @ [0.25, 0.75]
    assert_allclose(pmc.replicate_log_likelihood(idata), terms)
    model = pmc.calibrate(pooled_model(), progressbar=False)
    assert pmc.loo(idata, model=model, progressbar=False).n_data_points == len(Z)
    assert pmc.check_calibration(idata, model)["agree"].all()


@needs_pandas_3
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickled_classifier(folder):
    classifier, (X, _) = pickle.loads((folder / "classifier.pickle").read_bytes()), cases()
    then = np.loadtxt(folder / "classifier_probabilities.txt")
    assert_allclose(classifier.predict_proba(X), then)
    explanation = classifier.explain(X.iloc[0])
    assert explanation.log_odds == pytest.approx(np.diff(np.log(np.sort(then[0])))[-1])
    assert classifier.fits_none(X.assign(t=50.0, n=50.0)).all()


@needs_pandas_3
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickled_classifier_saves_to_netcdf_and_refits(folder):
    classifier, (X, y) = pickle.loads((folder / "classifier.pickle").read_bytes()), cases()
    opened = pmc.CompositeClassifier.from_datatree(classifier.to_datatree())
    then = np.loadtxt(folder / "classifier_probabilities.txt")
    assert_allclose(opened.predict_proba(X), then)
    assert_allclose(classifier.fit(X, y).predict_proba(X), then, atol=1e-8)


def assert_predicts_as_it_did(classifier, path):
    X = (cases_with_shapes if "test" in classifier.families_ else cases_with_gaps)()[0]
    then = np.loadtxt(path.with_name(f"{path.stem}_probabilities.txt"))
    assert_allclose(classifier.predict_proba(X), then)
    assert classifier.classes_.tolist() == list("abc")
    assert classifier.families == {"n": "normal", "k": "count"}
    assert bool(classifier.given_) == bool(classifier.conditional)
    explanation = classifier.explain(X.iloc[0])
    assert explanation.log_odds == pytest.approx(np.diff(np.log(np.sort(then[0])))[-1])
    assert classifier.fits_none(X.assign(t=50.0, n=50.0)).all()


@pytest.mark.parametrize(
    "path",
    sorted(SAVED.glob("classifier*/*.nc")),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_a_classifier_in_netcdf(path):
    assert_predicts_as_it_did(pmc.load(path), path)


@needs_pandas_3
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(
    "path",
    sorted(SAVED.glob("pickled*/*.pickle")),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_a_pickled_classifier_of_each_mode(path):
    classifier = pickle.loads(path.read_bytes())
    assert_predicts_as_it_did(classifier, path)
    assert_predicts_as_it_did(type(classifier).from_datatree(classifier.to_datatree()), path)


@pytest.mark.parametrize("folder", sorted(SAVED.glob("checksummed*")), ids=lambda p: p.name)
def test_each_type_with_a_checksum(folder):
    xr.testing.assert_identical(pmc.load(folder / "array.nc"), awkward_array())

    table = pmc.clue_contributions(pmc.load(folder / "fit.nc"), model=pooled_model())
    assert table["weight"].to_dict() == {"z[0]": 0.25, "z[1]": 0.75}

    terms = stats.poisson.logpmf([[3], [0]], [1, 2, 4])
    assert_allclose(pmc.load(folder / "odds.nc").log_bayes_factor, terms - terms[:, :1])

    classifier, (X, _) = pmc.load(folder / "classifier.nc"), cases_with_rare_values()
    then = np.loadtxt(folder / "classifier_probabilities.txt")
    assert_allclose(classifier.predict_proba(X), then)
    weights = pmc.load(folder / "weights.nc")
    found = pmc.pool(classifier.log_likelihood(X), weights, prior=classifier.prior_)
    assert_allclose(np.exp(found), then)
