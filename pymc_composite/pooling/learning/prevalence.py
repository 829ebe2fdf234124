"""The prevalence of each hypothesis among new cases that have no labels.

Let f be a case's pooled probabilities under an equal prior, with mean μ_j and covariance Σ_j among
the n_j training cases of class j. If only the prevalence π differs at the new clinic, the mean of f
over its N cases is about normal, with

    mean        m(π) = Σ_j π_j μ_j,
    covariance  V(π) = Σ_j π_j [Σ_j + (μ_j - m)(μ_j - m)ᵀ] / N  +  Σ_j π_j² Σ_j / n_j.

That density is the likelihood of π. The first term is the luck of the new cases, and the second
that of the training cases, which no number of new ones removes. For one binary test this is the
usual correction of its positive rate for its sensitivity and specificity.

The mixture likelihood Π_i Σ_j π_j L_ij lacks the second term, and is biased unless the pool is
exactly calibrated. Here poor calibration costs only a wider interval.

Draws of a few shares that sum to 1, from a density with one mode that is cheap to evaluate.

The shares are written as logs of ratios to the last one. A multivariate t is fitted to the density
there by rounds of importance sampling, and then proposes for an independence Metropolis sampler.
So all proposals are scored in one call, and there is no model to compile.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special, stats

from pymc_composite._data.labels import label_order, row_labels
from pymc_composite._data.tables import as_floats, as_index
from pymc_composite._pymc.types import Seed
from pymc_composite.errors import listing, require_count, warn
from pymc_composite.pooling.arrays import clue_and_hypothesis_last, read_clues
from pymc_composite.pooling.learned_weights import (
    learned_hypotheses,
    learned_positions,
    with_own_labels,
)
from pymc_composite.pooling.learning.cases import row_chunks
from pymc_composite.pooling.learning.training_record import (
    FEWEST_CASES,
    Features,
    TrainingRecord,
    case_features,
    read_record,
)
from pymc_composite.pooling.null import DEFAULT_NULL
from pymc_composite.pooling.priors import require_one_order
from pymc_composite.pooling.weights import ClueIndex

# The chance that the checks refuse a clinic that does differ only in its prevalence.
FALSE_ALARMS = 0.001
# Rare errors may not have occurred in training. So each class's covariance is taken as if this many
# cases of the other classes had been among its own, as "plus four" does for a proportion.
PSEUDO_CASES = 1.5


def estimate_prevalence(
    log_likelihood: ArrayLike,
    weights: xr.DataArray,
    *,
    concentration: ArrayLike | Mapping[Any, float] = 1.0,
    draws: int = 1000,
    chains: int = 4,
    random_seed: Seed = None,
) -> xr.DataArray:
    """Estimate how common each hypothesis is in the population that unlabelled cases come from.

    The cases' mean pooled probabilities are matched to a mixture of their means in the training
    classes. The posterior allows for the luck of both the new and the training cases, and the pool
    need not be calibrated. It assumes that cases of one class look alike in both populations.

    Parameters
    ----------
    log_likelihood : array_like or DataArray
        Shape (case, clue, hypothesis), scored by the same clues as the training cases. A clue may
        be missing, as NaN, about as often as it was in those. A prior on the table plays no part.
    weights : DataArray
        From `learn_weights`, with at least 10 labelled cases of each hypothesis. Those should have
        been scored by clues that were not fitted to them, as `clue_log_likelihood` does.
    concentration : float, sequence, mapping or Series, default 1.0
        Of the Dirichlet prior on the prevalence, for all the hypotheses or for each. 1 is uniform.
    draws, chains : int, default 1000 and 4
        The number of draws in each chain, and of chains.
    random_seed : int or Generator, optional
        For the draws.

    Returns
    -------
    DataArray
        Posterior draws named ``prevalence``, with dims ``(chain, draw, hypothesis)``.

    Raises
    ------
    ValueError
        If the weights hold no record of their training cases, or if the new cases are unlike any
        mixture of the training classes, in their scores or in which clues are missing. A change
        that moves every clue as a change of prevalence would cannot be seen.

    Warns
    -----
    CompositeWarning
        If the chains mix poorly.

    Examples
    --------
    Half the training cases are ill, but only a fifth of the new ones:

    >>> from scipy.stats import norm
    >>> rng = np.random.default_rng(0)
    >>> def scored(ill):
    ...     tests = rng.normal(ill[:, None], size=(len(ill), 3))
    ...     return norm.logpdf(tests[..., None], [0, 1])
    >>> ill = np.arange(2000) % 2
    >>> weights = pmc.learn_weights(scored(ill), ill)
    >>> new = scored(rng.binomial(1, 0.2, size=2000))
    >>> prevalence = pmc.estimate_prevalence(new, weights, random_seed=0)
    >>> prevalence.mean(["chain", "draw"]).to_numpy().round(1)
    array([0.8, 0.2])
    """
    require_count(draws, "draws", 1)
    require_count(chains, "chains", 1)
    record = read_record(weights)
    features, clues, hypotheses, order = _score(log_likelihood, weights, len(record.sizes))
    alpha = _read_concentration(concentration, hypotheses)[np.argsort(order)]

    mean, size = features.scores.mean(axis=0), len(features.scores)
    log_density = partial(_log_density, record, mean, size)
    shares = sample_shares(log_density, alpha, chains, draws, np.random.default_rng(random_seed))
    # The checks are about the data, so they use neither the user's prior nor their seed.
    flat = sample_shares(log_density, np.ones(len(alpha)), 1, 500, np.random.default_rng(0))[0]
    _require_same_classes(record, features, flat, clues)
    _require_possible_mean(record, mean, size, flat)
    coords = {"chain": range(chains), "draw": range(draws), "hypothesis": as_index(hypotheses)}
    return xr.DataArray(shares[..., order], coords, tuple(coords), name="prevalence")


def _score(
    log_likelihood: Any, weights: xr.DataArray, count: int
) -> tuple[Features, list[Hashable], list[Hashable], np.ndarray]:
    """Compute the features, with clues and hypotheses in the order that they had in learning.

    Also list the clues in that order, the table's hypotheses, and where each of those then stood.
    """
    table = clue_and_hypothesis_last(log_likelihood)
    read = read_clues(table, weights, DEFAULT_NULL, None, False)
    if read.values.ndim != 3 or len(read.values) < FEWEST_CASES:
        raise ValueError(
            f"The log-likelihood has shape {read.values.shape}, but needs shape (case, clue, "
            f"hypothesis), with at least {FEWEST_CASES} cases."
        )
    order = learned_positions(weights, read.hypotheses, count)
    if order is None or len(order) != count:
        raise ValueError(
            "The weights were learned for the hypotheses "
            f"{listing(learned_hypotheses(weights) or range(count))}, but these are "
            f"{listing(read.hypotheses)}. Score the new cases under the same ones."
        )
    require_one_order(table, weights, read.hypotheses)
    labels, index = (
        with_own_labels(weights, read.clues).indexes.get("clue"),
        ClueIndex.flat(read.clues),
    )
    clues = list(range(len(weights))) if labels is None else [index.locate(x).start for x in labels]

    back, pooled, parts = np.argsort(order), read.pooled(), []
    for rows in row_chunks(*read.values.shape):
        values = read.values[rows][:, clues][:, :, back]
        parts.append(case_features(values, pooled[rows][:, back], weights.to_numpy()))
    features = parts[0]._replace(
        scores=np.concatenate([part.scores for part in parts]),
        checks=np.concatenate([part.checks for part in parts]),
    )
    return features, [read.clues[i] for i in clues], read.hypotheses, order


def _read_concentration(given: Any, hypotheses: Sequence[Hashable]) -> np.ndarray:
    what = "`concentration`"
    values = as_floats(list(given.values()) if isinstance(given, Mapping) else given, what)
    labels = list(given) if isinstance(given, Mapping) else row_labels(given)
    if labels is not None and values.ndim == 1:
        values = values[label_order(labels, hypotheses, what)]
    if (
        values.shape not in ((), (len(hypotheses),))
        or not (np.isfinite(values) & (values > 0)).all()
    ):
        raise ValueError(
            f"{what} must be a positive number, or one for each of {listing(hypotheses)}."
        )
    return np.broadcast_to(values, len(hypotheses))


def _misfit(
    record: TrainingRecord, mean: np.ndarray, size: int, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the squared Mahalanobis distance of `mean` from m(π), and log det V(π), by row."""
    # The probabilities sum to 1, so the last adds nothing.
    means, within = record.means[:, :-1], record.covariances[:, :-1, :-1]
    count, sizes = len(means), record.sizes[:, None, None]
    apart = means[:, None] - means
    others = (within.sum(axis=0) - within + np.einsum("jka,jkb->jab", apart, apart)) / (count - 1)
    # The factor is the variance of Student's t, as the covariances are estimates too.
    of_means = (within + PSEUDO_CASES * others / sizes) / sizes * (sizes - 1) / (sizes - 3)

    distance, log_det = np.empty((2, len(shares)))
    for rows in row_chunks(len(shares), count, count):
        pi = shares[rows]
        expected = pi @ means
        between = means - expected[:, None]
        of_case = np.tensordot(pi, within, 1) + (pi[:, None] * between.transpose(0, 2, 1)) @ between
        # The jitter serves hypotheses that the pool cannot tell apart, whose shares keep the prior.
        covariance = of_case / size + np.tensordot(pi**2, of_means, 1) + 1e-13 * np.eye(count - 1)
        gap = mean[:-1] - expected
        distance[rows] = (gap * np.linalg.solve(covariance, gap[..., None])[..., 0]).sum(axis=1)
        log_det[rows] = np.linalg.slogdet(covariance)[1]
    return distance, log_det


def _log_density(
    record: TrainingRecord, mean: np.ndarray, size: int, shares: np.ndarray
) -> np.ndarray:
    distance, log_det = _misfit(record, mean, size, shares)
    return -(distance + log_det) / 2


def _require_same_classes(
    record: TrainingRecord, features: Features, shares: np.ndarray, clues: Sequence[Hashable]
) -> None:
    """Test that each check's residual has mean 0, as it does at any prevalence."""
    slopes, pi, size = record.slopes, shares.mean(axis=0), len(features.scores)
    residuals = features.checks - features.scores @ slopes
    sizes = record.sizes[:, None]
    # The last term is 0 unless the pool cannot tell some classes apart.
    of_means = (
        record.check_variances / sizes
        + (PSEUDO_CASES / sizes) ** 2
        + (record.check_means - record.means @ slopes) ** 2
    )
    of_case = np.maximum(residuals.var(axis=0, ddof=1), pi @ record.check_variances)
    error = np.sqrt((of_case + PSEUDO_CASES / size) / size + (shares**2).mean(axis=0) @ of_means)
    gap = residuals.mean(axis=0)
    excess = abs(gap) / error
    failed = excess > stats.t.isf(FALSE_ALARMS / (2 * len(gap)), record.sizes.min() - 1)
    # Losing every clue in a share r of the cases moves the estimate by less than r.
    failed &= ~features.is_gap | (abs(gap) > shares.std(axis=0).min() / 2)
    if not failed.any():
        return

    # Missing clues move the other checks too, so they are named first, and then single clues.
    at = max(
        np.flatnonzero(failed), key=lambda i: (features.is_gap[i], features.clue[i] >= 0, excess[i])
    )
    named = None if features.clue[at] < 0 else listing([clues[features.clue[at]]])
    if features.is_gap[at]:
        raise ValueError(
            f"{f'Clue {named} is' if named else 'The clues are'} missing in "
            f"{features.checks[:, at].mean():.0%} of the new cases, where the training cases "
            f"suggest {pi @ record.check_means[:, at]:.0%}. The pool then errs at other rates than "
            "it did in training, which would bias the prevalence. Learn the weights again without "
            "such clues, or, if the gaps are unrelated to the hypotheses, with as many of them "
            "made NaN in the training table."
        )
    remedy = "Drop that clue from both tables and learn the weights again, or " if named else ""
    raise ValueError(
        "The new cases are unlike any mixture of the training classes: "
        f"{f'the scores of clue {named}' if named else 'their pooled scores'} are "
        f"{excess[at]:.1f} standard errors from what the prevalence implies. A test may be run "
        "differently there, or the cases may be of another kind. "
        + f"{remedy}learn from labelled cases of the new clinic.".capitalize()
    )


def _require_possible_mean(
    record: TrainingRecord, mean: np.ndarray, size: int, shares: np.ndarray
) -> None:
    """Refuse a mean score that would need a share below 0."""
    distance, dims = _misfit(record, mean, size, shares)[0].min(), len(mean) - 1
    if distance > dims * stats.f.isf(FALSE_ALARMS, dims, record.sizes.min() - 1):
        raise ValueError(
            "The new cases are unlike any mixture of the training classes: their mean pooled "
            f"probabilities are {np.sqrt(distance):.1f} standard errors beyond those of any "
            "prevalence. Check that they were scored by the same clues, in the same units, or "
            "learn from labelled cases of the new clinic."
        )


DEGREES_OF_FREEDOM = 5
ROUNDS, POINTS_PER_SHARE = 60, 500
# Importance weights are flattened until this share of the points is effective.
EFFECTIVE_SHARE = 0.1
WARM_UP, MOST_STEPS_PER_DRAW = 200, 50


def sample_shares(
    log_likelihood: Callable[[np.ndarray], np.ndarray],
    concentration: np.ndarray,
    chains: int,
    draws: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw by (chain, draw, share) under a Dirichlet prior. The likelihood takes rows of shares."""

    def propose(proposal: Any, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        points = proposal.rvs(size, random_state=rng).reshape(size, -1)
        logs = special.log_softmax(np.c_[points, np.zeros(size)], axis=1)
        # The Jacobian of the log ratios is the product of the shares, so α - 1 becomes α.
        target = log_likelihood(np.exp(logs)) + logs @ concentration
        return points, np.exp(logs), target - proposal.logpdf(points)

    # Start from the prior's own moments.
    centre = special.digamma(concentration[:-1]) - special.digamma(concentration[-1])
    spread = special.polygamma(1, concentration)
    shape, settled = np.diag(spread[:-1]) + spread[-1], 0
    for _ in range(ROUNDS):
        proposal = stats.multivariate_t(centre, shape, DEGREES_OF_FREEDOM)
        points, _, log_weights = propose(proposal, POINTS_PER_SHARE * len(concentration))
        power = 1.0
        while _efficiency(power * log_weights) < EFFECTIVE_SHARE:
            power *= 0.7
        if (settled := settled + (power == 1)) == 3:
            break
        weights = special.softmax(power * log_weights)
        centre, shape = weights @ points, np.atleast_2d(np.cov(points.T, aweights=weights))

    steps = min(int(np.ceil(2 / _efficiency(log_weights))), MOST_STEPS_PER_DRAW)
    result, repeats = np.empty((chains, draws, len(concentration))), 0
    for chain in range(chains):
        _, shares, log_weights = propose(proposal, WARM_UP + steps * draws)
        kept = _metropolis(log_weights, rng)[WARM_UP::steps]
        result[chain], repeats = shares[kept], repeats + (np.diff(kept) == 0).sum()
    if repeats > max(chains * draws / 2, 10):
        warn(
            f"The chains mix poorly: {repeats / (chains * draws):.0%} of the draws repeat the one "
            "before, which is over 50%. Raise `draws` or `concentration`, or merge hypotheses."
        )
    return result


def _efficiency(log_weights: np.ndarray) -> float:
    """Kish's effective sample size, as a share of the points."""
    return 1 / (len(log_weights) * (special.softmax(log_weights) ** 2).sum())


def _metropolis(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Accept or reject each proposal in turn, and list the one that is held after each."""
    logs, slack = log_weights.tolist(), rng.exponential(size=len(log_weights)).tolist()
    held = [0]
    for i in range(1, len(logs)):
        held.append(i if logs[i] + slack[i] > logs[held[-1]] else held[-1])
    return np.array(held)
