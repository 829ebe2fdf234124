"""How often the 95% interval of `estimate_prevalence` holds a new clinic's true prevalence.

    python -m tests.studies.prevalence [REPEATS] [PART OF A NAME]

Each repeat draws new training cases, fits a normal or Bernoulli clue to each test as if the tests
were independent, scores the training cases as if left out, and learns the weights. For comparison,
"mixture" is the coverage of the likelihood Π_i Σ_j π_j L_ij with the same pool, for two classes.
"""

import sys
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import special, stats

import pymc_composite as pmc


@dataclass(frozen=True)
class Clinic:
    """Correlated normal tests, which may be skewed, cut at a threshold or missing."""

    training: int
    new: int
    prevalence: tuple[float, ...] = (0.85, 0.15)
    training_shares: tuple[float, ...] = (0.6, 0.4)
    kind: str = "normal"
    tests: int = 4
    separation: float = 1.0
    correlation: float = 0.5
    missing: tuple[float, ...] = (0.0, 0.0, 0.0)  # by class
    more_missing: float = 0.0  # at the new clinic
    options: dict = field(default_factory=dict)

    def draw(self, size, shares, rng):
        labels = rng.choice(len(shares), size, p=shares)
        rising = np.linspace(0.5, 1.5, self.tests)
        means = self.separation * np.array([0 * rising, rising, rising[::-1] * (rising < 1.1)])
        shared, own = rng.normal(size=(size, 1)), rng.normal(size=(size, self.tests))
        x = means[labels] + self.correlation**0.5 * shared + (1 - self.correlation) ** 0.5 * own
        x = {"normal": x, "skewed": np.exp(0.7 * x), "binary": 1.0 * (x > 0.7)}[self.kind]
        gaps = rng.random(x.shape) < np.array(self.missing)[labels, None]
        return np.where(gaps, np.nan, x), labels

    def tables(self, rng):
        """Score the training cases and the new ones."""
        x, labels = self.draw(self.training, self.training_shares, rng)
        new, _ = self.draw(self.new, self.prevalence, rng)
        if self.more_missing:
            new[rng.random(new.shape) < self.more_missing] = np.nan
        return *score(x, labels, new, self.kind == "binary"), labels


def score(x, labels, new, binary=False):
    """Fit a clue to each column. Score each training case without itself, and then the new ones."""
    member = (labels[:, None] == np.unique(labels))[:, None, :] & ~np.isnan(x)[..., None]
    powers = np.array([member * np.nan_to_num(x)[..., None] ** k for k in range(3)])

    def log_density(values, count, total, squares):
        values = values[..., None]
        if binary:
            p = (total + 1) / (count + 2)
            return values * np.log(p) + (1 - values) * np.log1p(-p)
        sd = np.sqrt((squares - total**2 / count) / (count - 1))
        return stats.norm.logpdf(values, total / count, sd)

    sums = powers.sum(axis=1, keepdims=True)
    return log_density(x, *(sums - powers)), log_density(new, *sums)


THREE = {"prevalence": (0.2, 0.1, 0.7), "training_shares": (0.5, 0.3, 0.2), "separation": 1.5}
CLINICS = {
    "normal": Clinic(200, 100),
    "normal, large clinic": Clinic(200, 5000),
    "normal, large training set": Clinic(2000, 100),
    "normal, both large": Clinic(2000, 5000),
    "skewed": Clinic(200, 1000, kind="skewed"),
    "skewed, both large": Clinic(2000, 5000, (0.3, 0.7), kind="skewed"),
    "binary": Clinic(200, 5000, kind="binary"),
    "one binary test": Clinic(200, 1000, kind="binary", tests=1, separation=3),
    "rare, sharp tests": Clinic(200, 5000, (0.98, 0.02), separation=2.5),
    "common, sharp tests": Clinic(200, 5000, (0.1, 0.9), separation=2.5),
    "rare in training": Clinic(200, 2000, (0.4, 0.6), (0.88, 0.12)),
    "weak tests": Clinic(500, 1000, (0.7, 0.3), separation=0.4),
    "40 tests": Clinic(200, 2000, tests=40, separation=0.3, correlation=0.02),
    "missing by class": Clinic(500, 2000, missing=(0.4, 0.1)),
    "3% more missing": Clinic(200, 2000, more_missing=0.03),
    "3 classes": Clinic(200, 100, **THREE),
    "3 classes, skewed, matrix": Clinic(
        2000, 5000, kind="skewed", options={"per_hypothesis": True}, **THREE
    ),
    "3 classes, binary, matrix": Clinic(
        300, 2000, kind="binary", options={"per_hypothesis": True}, **THREE
    ),
}


def mixture_interval(table, weights):
    grid = np.linspace(0, 1, 402)[1:-1]
    p = np.exp(pmc.pool(table, weights, prior=[1, 1]))
    cdf = special.softmax(np.log(p @ [1 - grid, grid]).sum(axis=0)).cumsum()
    return np.interp([0.025, 0.975], cdf, grid + grid[0] / 2)


def study(clinic, repeats, seed=0):
    """Report the least coverage among the classes, and the bias and width for class 1."""
    rng, truth = np.random.default_rng(seed), np.array(clinic.prevalence)
    covered, plain, errors, widths = [], [], [], []
    for _ in range(repeats):
        training, new, labels = clinic.tables(rng)
        weights = pmc.learn_weights(training, labels, **clinic.options)
        try:
            draws = pmc.estimate_prevalence(new, weights, chains=1, random_seed=rng)[0].to_numpy()
        except ValueError:
            continue
        low, high = np.quantile(draws, [0.025, 0.975], axis=0)
        covered.append((low <= truth) & (truth <= high))
        errors.append(draws[:, 1].mean() - truth[1])
        widths.append(high[1] - low[1])
        if len(truth) == 2:
            low, high = mixture_interval(new, weights)
            plain.append(low <= truth[1] <= high)
    return {
        "coverage": np.mean(covered, axis=0).min(),
        "mixture": np.mean(plain) if plain else np.nan,
        "bias": np.mean(errors),
        "width": np.mean(widths),
        "refused": 1 - len(covered) / repeats,
    }


if __name__ == "__main__":
    repeats, part = int(sys.argv[1]) if sys.argv[1:] else 250, "".join(sys.argv[2:])
    rows = {
        name: {"training": clinic.training, "new": clinic.new} | study(clinic, repeats, seed)
        for seed, (name, clinic) in enumerate(CLINICS.items())
        if part in name
    }
    print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string())
