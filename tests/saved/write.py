"""Save a small result of each kind into a new folder, as fixtures for later releases.

A folder whose name starts with ``classifier`` gets only the classifiers in netCDF, one with
``pickled`` gets their pickles, and one with ``checksummed``
gets one small result of each type that `save` takes.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import stats

import pymc_composite as pmc

Z = np.random.default_rng(0).normal(0.5, 1, (24, 1)) + np.random.default_rng(1).normal(size=(24, 2))
HYPOTHESES = {"none": 0.0, "small": 0.3, "large": 0.6}
W = {"small": [0.25, 0.75], "large": [0.5, 0.5]}
QUIET = {"random_seed": 0, "progressbar": False}


def pooled_model():
    with pm.Model() as model:
        clue = pmc.Clue("z", pm.Normal.dist(pm.Normal("mu"), 1), Z, clue_axis=1)
        pmc.CompositePotential("pool", clue, weights=[0.25, 0.75])
    return model


def clues(theta):
    return pmc.Clue("z", pm.Normal.dist(theta + pm.Normal("bias", 0, 0.5), 1), Z, clue_axis=1)


def joint_model(**options):
    with pm.Model() as model:
        pmc.SuperCompositeEvidence("effect", clues, HYPOTHESES, weights=W, **options)
    return model


def fit(model, log_likelihood=True):
    idata = pm.sample(250, chains=2, model=model, **QUIET)
    if log_likelihood:
        pm.compute_log_likelihood(idata, model=model, progressbar=False)
    for group in [name for name in idata if name.startswith("warmup")]:
        del idata[group]
    return idata


def cases():
    """A column for each family of clue, and a class for each row."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=90)
    colour = np.array(["red", "green", "blue"])[np.where(rng.random(90) < 0.7, y, 0)]
    columns = {"t": rng.normal(y), "n": rng.normal(-y), "k": rng.poisson(1 + y), "colour": colour}
    return pd.DataFrame(columns), np.array(list("abc"))[y]


def classifier():
    return pmc.CompositeClassifier(families={"n": "normal", "k": "count"}).fit(*cases())


def odds_with_cases():
    def counts(rate, case):
        return pmc.Clue("n", pm.Poisson.dist(rate), case)

    return pmc.hypothesis_odds(counts, [1.0, 2.0, 4.0], cases={"Ann": 3, "Bo": 0}, **QUIET)


def cases_with_gaps():
    X, y = cases()
    return X.assign(copy=-X["n"], same=1.0).mask(
        np.random.default_rng(1).random((90, 6)) < [0.1, 0, 0.1, 0.1, 0, 0]
    ), y


def cases_with_rare_values():
    X, y = cases()
    return X.assign(
        name=[f"case {i}" for i in X.index],
        colour=X["colour"].mask(X["t"] > 2, X["t"].map("shade {}".format)),
    ), y


def awkward_array():
    pairs = pd.Index([(0, "a"), (1, None)], tupleize_cols=False)
    times = np.array(["1600-01-01", "NaT"], "M8[s]")
    coords = {"pair": pairs, "x/km": ("pair", [0.5, 1.5]), "seen on": ("pair", times)}
    attrs = {"checked": True, "seed": None, "options": {"a": [1]}, "scale_factor": 2}
    return xr.DataArray([1.0, 2.0], coords, "pair", "kg/ha", attrs)


def write_checksummed(folder):
    idata = pm.sample(20, tune=50, chains=2, model=pooled_model(), **QUIET)
    pmc.save(idata.filter(lambda node: "warmup" not in node.path), folder / "fit.nc")
    pmc.save(awkward_array(), folder / "array.nc")
    pmc.save(odds_with_cases(), folder / "odds.nc")
    X, y = cases_with_rare_values()
    pmc.save(fitted := classifier().fit(X, y), folder / "classifier.nc")
    pmc.save(fitted.weights_, folder / "weights.nc")
    np.savetxt(folder / "classifier_probabilities.txt", fitted.predict_proba(X))


def cases_with_shapes():
    """Also a test coded 0 and 1, which reverses what a column says."""
    X, y = cases_with_gaps()
    test = np.arange(90) % 2
    X = X.assign(test=test, crossed=(2 * test - 1) * (y == "a") - (2 * test - 1) * (y != "a"))
    return X.assign(crossed=X["crossed"] + np.random.default_rng(2).normal(0, 0.3, 90)), y


def write_classifiers(folder):
    X, y = cases_with_shapes()
    modes = {
        "default": {},
        "conditional": {"shapes": False},
        "plain": {"conditional": False, "shapes": False},
    }
    for name, options in modes.items():
        fitted = classifier().set_params(**options).fit(X, y)
        if folder.name.startswith("pickled"):
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(fitted))
        else:
            pmc.save(fitted, folder / f"{name}.nc")
        np.savetxt(folder / f"{name}_probabilities.txt", fitted.predict_proba(X))


def results():
    odds = pmc.hypothesis_odds(clues, HYPOTHESES, weights=W, keep_draws=True, **QUIET)
    table = stats.norm.logpdf(Z[..., None], [-1, 0.5, 2])
    labels = np.array(list(HYPOTHESES))[np.digitize(Z.mean(axis=1), [0, 1])]
    return {
        "pool": fit(pooled_model()),
        "calibrated": fit(pmc.calibrate(pooled_model(), method="magnitude", progressbar=False)),
        "curvature": fit(pmc.calibrate(pooled_model(), progressbar=False)),
        "joint": fit(joint_model(), log_likelihood=False),
        "per_replicate": fit(joint_model(per_replicate=True), log_likelihood=False),
        "clue_posteriors": pmc.clue_posteriors(pooled_model(), draws=250, chains=2, **QUIET),
        "odds": odds,
        "odds_with_cases": odds_with_cases(),
        "weights": pmc.learn_weights(
            table, labels, hypotheses=list(HYPOTHESES), per_hypothesis=True, null="small"
        ),
    }


def write_results(folder):
    for name, result in results().items():
        pmc.save(result, folder / f"{name}.nc")
    (folder / "classifier.pickle").write_bytes(pickle.dumps(classifier()))
    np.savetxt(folder / "classifier_probabilities.txt", classifier().predict_proba(cases()[0]))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    writers = {
        "classifier": write_classifiers,
        "pickled": write_classifiers,
        "checksummed": write_checksummed,
    }
    writers.get(folder.name.split("-")[0], write_results)(folder)
