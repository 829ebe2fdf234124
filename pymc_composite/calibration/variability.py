"""J, the variance of the score, from whatever the user knows about the dependence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_composite._data.labels import read_positions, reordering
from pymc_composite._density import Maximum, curvature
from pymc_composite._pymc.progress import Report
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.units import Scores, Units
from pymc_composite.likelihoods.pairs import SitePairs

_BATCHES = 25
_MAX_SCORE_BIAS = 0.25  # in sds, beyond five Monte Carlo errors


@dataclass(frozen=True)
class Variability:
    """J in the basis of the maximum, where H is the identity, and what it rests on."""

    matrix: np.ndarray
    source: str
    count: float  # about how many independent scores went into it
    cluster_terms: np.ndarray | None = None  # each cluster's log-likelihood
    cluster_labels: pd.Index | None = None
    jackknife: np.ndarray | None = None  # J without each batch of simulations in turn
    # What the design gives every parameter. Under plain clusters each has its own.
    df: float | None = None
    doubts: tuple[str, ...] = ()
    raw: np.ndarray | None = None  # the sum of products, if `matrix` had to be made positive


type Estimator = Callable[[Scores], Variability]


def by_neighbours(units: Units, neighbours: Any) -> Estimator:
    """Sum the products of each unit's score with its own and with its neighbours'."""
    count = units.count
    if sparse.issparse(neighbours) and neighbours.shape == (count, count):
        neighbours = np.transpose(neighbours.nonzero())
    pairs = read_positions(neighbours, count, None, f"`neighbours`, as pairs of {units.kind},")
    if isinstance(neighbours, SitePairs) and neighbours.sites is not None:
        order = reordering(neighbours.sites.labels, units.shared_rows.labels, "`neighbours`")
        pairs = pairs if order is None else np.argsort(order)[pairs]
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(f"`neighbours` has shape {pairs.shape}. Give pairs, of shape (pairs, 2).")
    links = sparse.csr_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    links = (links + links.T + sparse.eye_array(count)).sign()

    def estimate(found: Scores) -> Variability:
        scores, present = found.by_unit(count)
        apart = present.sum() * count / links.sum()
        return Variability(scores.T @ (links @ scores), "neighbourhoods", apart, df=apart)

    return estimate


def by_simulation(
    likelihood: Likelihood,
    best: Maximum,
    data_sets: Iterator,
    count: int,
    report: Report,
) -> Variability:
    """Give the J that, with the data's own H, makes the sandwich of the simulated data sets.

    One realisation's H can be far from the mean of theirs, and their scores go only with that mean.
    """
    size, at = len(best.position), best.position[None]
    scores, curvatures = np.empty((count, size)), np.zeros((_BATCHES, size, size))
    batch = np.arange(count) % _BATCHES
    for i in range(count):
        report("Simulating", i / count)
        arguments = likelihood.data.like_the_model(next(data_sets))
        if not i and (likelihood.natural(at, arguments) != likelihood.natural(at)).any():
            raise ValueError(
                "A parameter's limits depend on the data that `simulate` changes, so the estimate "
                "would move with them. Give its prior fixed limits."
            )
        density = likelihood.density(arguments, searches=count / 20)
        value, gradient = density.with_gradient(best.position)
        scores[i] = gradient @ best.basis
        curvatures[batch[i]] += curvature(density, *best.differences)
        if not (np.isfinite(value) and np.isfinite(curvatures[batch[i]]).all()):
            raise ValueError("`simulate` gave data that are impossible under the model. Check it.")

    def without(left_out: int) -> np.ndarray:
        kept = batch != left_out
        mean = curvatures[np.arange(_BATCHES) != left_out].sum(axis=0) / kept.sum()
        return np.atleast_2d(np.cov(np.linalg.solve(mean, scores[kept].T)))

    bias = np.max(abs(scores.mean(axis=0)) / scores.std(axis=0))
    if bias > (most := max(_MAX_SCORE_BIAS, 5 / count**0.5)):
        raise ValueError(
            f"The mean of the simulated scores lies {bias:.2g} of their sds from 0, above "
            f"{most:.2g}. Make `simulate` draw from the model's clues, at the parameters that it "
            "is given."
        )
    jackknife = np.array([without(b) for b in range(_BATCHES)])
    return Variability(without(-1), "simulations", count, jackknife=jackknife, df=np.inf)
