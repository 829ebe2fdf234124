"""The classifier's cross-validated scores, and its time and memory on a large table."""

import resource
import sys

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pymc_composite import CompositeClassifier
from tests.benchmarks.timing import once

MODELS = {
    "composite": CompositeClassifier(progressbar=False),
    "composite, shared weights": CompositeClassifier(per_hypothesis=False, progressbar=False),
    "GaussianNB": GaussianNB(),
    "logistic regression": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
}


def scores(X, y):
    folds, rows = StratifiedKFold(5, shuffle=True, random_state=0), {}
    for name, model in MODELS.items():
        found = cross_validate(model, X, y, cv=folds, scoring=["neg_log_loss", "accuracy"])
        rows[name] = {
            "log loss": -found["test_neg_log_loss"].mean(),
            "accuracy": found["test_accuracy"].mean(),
            "fit, ms": 1000 * np.median(found["fit_time"]),
        }
    return pd.DataFrame(rows).T


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def large(cases=100_000, clues=100, classes=10):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=cases + 20_000)
    shared = rng.normal(size=(len(y), 20)).repeat(clues // 20, axis=1)  # groups of five clues
    X = rng.normal(0, 0.3, (classes, clues))[y] + 0.8 * shared + rng.normal(0, 0.6, shared.shape)
    del shared
    for name, model in MODELS.items():
        fit = once(lambda model=model: model.fit(X[:cases], y[:cases]))[1]
        p, predict = once(lambda model=model: model.predict_log_proba(X))
        loss = -p[np.arange(len(y)), y][cases:].mean()
        print(f"{name}: fit {fit:.1f} s, predict {predict:.1f} s, held-out log loss {loss:.3f}")
    print(f"peak memory of the whole process: {peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    names = ["iris", "wine", "breast_cancer", "digits"]
    tables = {name: scores(*getattr(datasets, f"load_{name}")(return_X_y=True)) for name in names}
    print(pd.concat(tables).round(3))
    large()
