"""The classifier's cross-validated scores, and its time and memory on long and on wide tables.

Name any of `scores`, `large`, `long` and `wide` to run only those.
Times are of the CPU, on one thread.
"""

import resource
import sys
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

from pymc_composite import CompositeClassifier
from tests.benchmarks.classifier_data import (
    DEVELOPMENT,
    HELD_OUT,
    LARGE_DEVELOPMENT,
    LARGE_HELD_OUT,
    load,
)

OURS = {
    "default": CompositeClassifier(progressbar=False),
    "without shapes": CompositeClassifier(shapes=False, progressbar=False),
}


def score(model, X, y):
    """Minus the log loss. A fold may lack a rare class, which "neg_log_loss" does not allow."""
    return -log_loss(y, model.predict_proba(X), labels=model.classes_)


def tuned_logistic_regression():
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    # Some tables are sorted, so folds taken in order would mislead the search.
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    search = LogisticRegressionCV(Cs=17, cv=folds, scoring=score, max_iter=2000)
    return make_pipeline(columns, search)


def baselines(large):
    """Boosting's defaults overfit a few thousand rows, so it also runs with early stopping."""
    boosting = partial(HistGradientBoostingClassifier, random_state=0)
    if not large:
        return {"logistic": tuned_logistic_regression(), "boosting": boosting()}
    early = boosting(early_stopping=True, learning_rate=0.05, max_iter=1000, max_leaf_nodes=15)
    return {"boosting": boosting(), "stopped early": early}


def cross_validated_loss(model, name):
    X, y = load(name)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="sklearn")
        return -cross_val_score(model, X, y, cv=folds, scoring=score, error_score="raise").mean()


def table_of_losses(names, large):
    models = (OURS | baselines(large)).items()
    return pd.DataFrame({key: {x: cross_validated_loss(m, x) for x in names} for key, m in models})


def scores():
    for title, names in {"held out": HELD_OUT, "development": DEVELOPMENT}.items():
        losses = table_of_losses(names, large=False)
        ratios = losses.div(losses["logistic"], axis=0)
        losses.loc["geometric mean, over logistic"] = np.exp(np.log(ratios).mean())
        losses.loc["median, over logistic"] = ratios.median()
        print(title, losses.round(3).to_string(), sep="\n")


def large():
    for title, names in {"held out": LARGE_HELD_OUT, "development": LARGE_DEVELOPMENT}.items():
        losses = table_of_losses(names, large=True)
        losses["ratio"] = losses["default"] / losses[["boosting", "stopped early"]].min(axis=1)
        print(title, losses.round(3).to_string(), sep="\n")


def simulate(cases, clues, classes=10):
    """Normal columns in groups of five, correlated at 0.64 within each class."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=cases)
    shared = rng.normal(size=(cases, clues // 5)).repeat(5, axis=1)
    X = rng.normal(0, 0.3, (classes, clues))[y] + 0.8 * shared + rng.normal(0, 0.6, shared.shape)
    return X, y


def fit_times(models, X, y, rounds=3):
    """The median of interleaved rounds, so that load hits all alike and compiling is left out."""
    times = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            start = time.process_time()
            model.fit(X, y)
            times[name].append(time.process_time() - start)
    return {name: np.median(seconds) for name, seconds in times.items()}


def long(cases=100_000):
    X, y = simulate(cases + 20_000, 100)
    models = OURS | {"logistic": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))}
    times = fit_times(models, X[:cases], y[:cases])
    for name, model in models.items():
        loss = -model.predict_log_proba(X[cases:])[np.arange(20_000), y[cases:]].mean()
        ratio = times[name] / times["logistic"]
        print(f"{name}: fit {times[name]:.2f} s ({ratio:.1f}x), held-out log loss {loss:.4f}")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(f"peak memory of the whole process: {peak:.2f} GB")


def wide(cases=1000):
    few = fit_times(OURS, *simulate(cases, 500))
    many = fit_times(OURS, *simulate(cases, 5000), rounds=1)
    for name in OURS:
        growth = many[name] / few[name]
        print(
            f"{name}: {few[name]:.2f} s at 500 columns, {many[name]:.2f} at 5,000 ({growth:.1f}x)"
        )


if __name__ == "__main__":
    parts = {"scores": scores, "large": large, "long": long, "wide": wide}
    with threadpool_limits(1):
        for part in sys.argv[1:] or parts:
            parts[part]()
