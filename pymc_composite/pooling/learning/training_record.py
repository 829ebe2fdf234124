"""What learned weights remember of how each class's training cases were scored.

A case's score f is its vector of pooled probabilities under an equal prior. It is bounded, so its
mean settles quickly, however skewed the clues are. If only the prevalence π differs at a new
clinic, the mean of f there is Σ π_j μ_j, where μ_j is its mean in class j, whether or not the pool
is calibrated. The record holds each μ_j and the covariance around it.

The same holds for any other feature g of a case, which gives a check. With b such that
E[g | class j] = b · μ_j in every class, g - b · f has mean 0 at any prevalence. The record holds b
and the residual's variance for a few features: the shape of the scores, each clue's own verdict,
and which clues are missing.

It is kept as JSON in the weights' attribute ``training``, and holds no single case.

Each training case's pooled scores under weights that were learned without it.

Weights fit the noise of their own cases, so those cases look better separated than new ones will.
Refitting without each is approximated by one Newton step from the optimum. With X the case's log
ratios for the weights that are not at a bound, p its probabilities, y its label as an indicator,
a its weight in the loss, and H the Hessian of the penalised loss, its scores s become

    s + Q (I - a W Q)⁻¹ a (p - y),    where Q = X H⁻¹ Xᵀ and W = diag(p) - p pᵀ.

The step is exact for a quadratic loss, needs no folds and no seed, and reads the cases three times.
"""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import linalg

from pymc_composite.pooling.arrays import log_posterior, pooled_log_likelihood
from pymc_composite.pooling.learned_weights import is_learned
from pymc_composite.pooling.learning.cases import are_whole, row_chunks
from pymc_composite.pooling.learning.cross_entropy import RULED_OUT, TOKEN_WEIGHT, CrossEntropy

FORMAT = 1
# Fewer cases of a class give too rough a covariance, and their mean says too much about each.
FEWEST_CASES = 10
# Beyond these the record would be large, or slower to make than the weights.
MOST_HYPOTHESES, MOST_WEIGHTS = 20, 2000
WATCHED_CLUES = 20


class Features(NamedTuple):
    """The scores of some cases, and the features that check them. All lie between 0 and 1."""

    scores: np.ndarray  # (case, hypothesis)
    checks: np.ndarray  # (case, check)
    clue: np.ndarray  # the clue that each check is about, or -1 for all together
    is_gap: np.ndarray  # whether each check counts missing values


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """Moments of the training cases' scores. The first axis of each array is the true class."""

    sizes: np.ndarray  # the effective number of cases
    means: np.ndarray  # (class, hypothesis)
    covariances: np.ndarray  # (class, hypothesis, hypothesis)
    check_means: np.ndarray  # (class, check)
    check_variances: np.ndarray  # (class, check), of the residuals

    @property
    def slopes(self) -> np.ndarray:
        """The b of each check, by (hypothesis, check)."""
        return _slopes(self.means, self.check_means)


def with_record(
    weights: xr.DataArray, entropy: CrossEntropy, unit_sum: bool, projection: bool
) -> xr.DataArray:
    """Attach the record to weights that were just learned, or the reason that there is none."""
    cases, values = entropy.cases, weights.to_numpy()
    # `class_weight` says nothing of how many cases were seen.
    factors = np.broadcast_to(cases.factors, len(cases.names))
    given = cases.counts / np.where(factors > 0, factors, 1)[cases.truth]
    # Whole weights are counts of cases. Others are survey weights, with Kish's effective size.
    copies = np.maximum(given.round(), 1) if are_whole(given) else np.ones(len(given))
    totals = np.bincount(cases.truth, given, len(factors))
    squares = np.bincount(cases.truth, given**2 / copies, len(factors))
    sizes = totals**2 / np.where(totals > 0, squares, 1)
    stored: dict = {"format": FORMAT, "checksum": _checksum(weights)}
    if obstacle := _obstacle(values, sizes, projection):
        return weights.assign_attrs(training=json.dumps(stored | {"obstacle": obstacle}))

    pooled = held_out_scores(entropy, values, weights.attrs["ridge"], unit_sum, 1 / copies)
    record = _summarise(cases.values, pooled, values, cases.truth, given, sizes)
    stored |= {field.name: getattr(record, field.name).tolist() for field in fields(record)}
    return weights.assign_attrs(training=json.dumps(stored, separators=(",", ":")))


def read_record(weights: object) -> TrainingRecord:
    """Read the record back, or say why these weights cannot give an honest prevalence."""
    if not (
        isinstance(weights, xr.DataArray) and is_learned(weights) and "training" in weights.attrs
    ):
        raise ValueError(
            "These weights hold no record of how labelled cases were scored, so nothing shows how "
            "often the pool errs. Weights that are set by hand, taken from a classifier or saved "
            "by an earlier release have none. Get them from `learn_weights`."
        )
    stored = json.loads(weights.attrs["training"])
    if stored["format"] > FORMAT:
        raise ValueError("These weights were learned by a later release. Upgrade pymc-composite.")
    if stored["checksum"] != _checksum(weights):
        raise ValueError(
            "The weights were changed or reordered after learning, so their record of the training "
            "cases no longer fits them. Pass them as `learn_weights` gave them."
        )
    if "obstacle" in stored:
        raise ValueError(f"These weights cannot give an honest prevalence. {stored['obstacle']}")
    return TrainingRecord(*(np.array(stored[field.name]) for field in fields(TrainingRecord)))


def case_features(values: np.ndarray, pooled: np.ndarray, weights: np.ndarray) -> Features:
    """Compute them from log-likelihoods by (case, clue, hypothesis), and from their pool."""
    count = values.shape[2]
    # Of two probabilities, one says all.
    distinct = slice(1 if count == 2 else 0, None)
    scores = np.exp(log_posterior(pooled, np.zeros(count)))
    # A flattened pool still moves where the probabilities are all but 0 or 1.
    flattened = np.exp(log_posterior(pooled / 4, np.zeros(count)))
    shape = np.c_[scores[:, distinct] ** 2, flattened[:, distinct]]

    heaviest = weights.reshape(len(weights), -1).max(axis=1)
    watched = np.argsort(-heaviest.round(6), kind="stable")[:WATCHED_CLUES]
    watched = watched[heaviest[watched] > 0]
    own = np.nan_to_num(values[:, watched], nan=-1e300, neginf=-1e300)
    own = np.exp(own - own.max(axis=2, keepdims=True))
    verdicts = (own / own.sum(axis=2, keepdims=True))[:, :, distinct]
    missing = np.all([np.isnan(values[:, :, j]) for j in range(count)], axis=0)

    per_clue = np.repeat(watched, verdicts.shape[2])
    checks = np.c_[
        shape,
        verdicts.reshape(len(values), -1),
        missing[:, watched],
        missing @ heaviest / heaviest.sum(),
    ]
    clue = np.r_[np.full(shape.shape[1], -1), per_clue, watched, -1]
    return Features(scores, checks, clue, np.arange(len(clue)) >= len(clue) - len(watched) - 1)


def _summarise(
    values: np.ndarray,
    pooled: np.ndarray,
    weights: np.ndarray,
    truth: np.ndarray,
    counts: np.ndarray,
    sizes: np.ndarray,
) -> TrainingRecord:
    """Take the moments by class, reading a few cases at a time."""
    count = len(sizes)
    moments = []
    for j in range(count):
        members = np.flatnonzero((truth == j) & (counts > 0))
        mean = squares = products = np.zeros(())
        for chunk in row_chunks(len(members), *values.shape[1:]):
            rows = members[chunk]
            found = case_features(values[rows], pooled[rows], weights)
            both, share = np.c_[found.scores, found.checks], counts[rows] / counts[members].sum()
            mean, squares = mean + share @ both, squares + share @ both**2
            products = products + (share * found.scores.T) @ both
        moments.append((mean, squares, products))
    means, squares, products = map(np.array, zip(*moments, strict=True))

    unbiased = (sizes / (sizes - 1))[:, None]
    variances = unbiased * (squares - means**2)
    with_scores = unbiased[:, :, None] * (products - means[:, :count, None] * means[:, None, :])
    covariances, across = with_scores[:, :, :count], with_scores[:, :, count:]
    slopes = _slopes(means[:, :count], means[:, count:])
    residual = variances[:, count:] + (slopes * (covariances @ slopes - 2 * across)).sum(axis=1)
    return TrainingRecord(
        sizes, means[:, :count], covariances, means[:, count:], np.maximum(residual, 0)
    )


def _slopes(means: np.ndarray, check_means: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(means, check_means, rcond=1e-6)[0]


def _obstacle(weights: np.ndarray, sizes: np.ndarray, projection: bool) -> str | None:
    """Name what stands in the way of a record, and its remedy."""
    if projection:
        return (
            "A projection picks the clues that did best on the training cases, which therefore "
            "flatter it. Learn them again without `projection`."
        )
    if sizes.min() < FEWEST_CASES - 1e-6:
        return (
            f"A hypothesis had only {int(sizes.min() + 1e-6)} labelled cases, and each needs "
            f"{FEWEST_CASES} to show how often the pool errs. Label more, or estimate the "
            "prevalence in a model, as a random prior of `SuperCompositeEvidence`."
        )
    if not weights.any():
        return "Every weight is 0, so the clues say nothing about it. Find clues that do."
    if len(sizes) > MOST_HYPOTHESES:
        return f"There are more than {MOST_HYPOTHESES} hypotheses. Merge some, and learn again."
    if (weights > TOKEN_WEIGHT).sum() > MOST_WEIGHTS:
        return f"More than {MOST_WEIGHTS} of them are positive. Keep fewer, with `lasso`."
    return None


def _checksum(weights: xr.DataArray) -> int:
    """Tell weights apart, since xarray keeps attributes through arithmetic and selection."""
    return zlib.crc32(weights.to_numpy().astype("<f8").tobytes())


# For each hypothesis, the positions among the free weights of those in its score, and their ratios.
type Design = list[tuple[np.ndarray, np.ndarray]]


def held_out_scores(
    entropy: CrossEntropy, weights: np.ndarray, ridge: float, unit_sum: bool, own_share: np.ndarray
) -> np.ndarray:
    """Approximate the left-out log-likelihoods by (case, hypothesis), which hold no prior.

    `own_share` is the part of each case's count that is left out: 1, unless it stands for several.
    Cases that do not count get NaN.
    """
    cases, count = entropy.cases, len(entropy.cases.names)
    clues, columns = np.nonzero(weights.reshape(len(weights), -1) > TOKEN_WEIGHT)
    hessian, scores = ridge * np.eye(len(clues)), _scores(entropy, weights)
    for rows, p, design in _by_chunk(entropy, scores, clues, columns):
        mean, root = np.zeros((len(rows), len(clues))), np.sqrt(cases.counts[rows, None])
        for j, (at, ratios) in enumerate(design):
            scaled = root * np.sqrt(p[:, [j]]) * ratios
            hessian[np.ix_(at, at)] += scaled.T @ scaled
            mean[:, at] += root * p[:, [j]] * ratios
        hessian -= mean.T @ mean
    inverse = _inverse(hessian, columns if unit_sum else None)

    for rows, p, design in _by_chunk(entropy, scores, clues, columns):
        q = np.empty((len(rows), count, count))
        for j, (at, ratios) in enumerate(design):
            solved = ratios @ inverse[at]
            for k, (other_at, other) in enumerate(design):
                q[:, j, k] = np.einsum("ij,ij->i", solved[:, other_at], other)
        a = (cases.counts * own_share)[rows, None, None]
        curvature = p[:, :, None] * (np.eye(count) - p[:, None, :])
        residual = (p - np.eye(count)[cases.truth[rows]])[:, :, None]
        # Without a ridge, a case that alone informs a weight has a leverage of exactly 1.
        damped = (1 + 1e-9) * np.eye(count) - a * curvature @ q
        scores[rows] += (q @ np.linalg.solve(damped, a * residual))[:, :, 0]
    return scores


def _scores(entropy: CrossEntropy, weights: np.ndarray) -> np.ndarray:
    """Pool the cases that count, as `pool` would."""
    cases, null = entropy.cases, entropy.null or 0
    counted, clues = np.flatnonzero(cases.counts), range(len(weights))
    scores = np.full((len(cases.truth), len(cases.names)), np.nan)
    for chunk in row_chunks(len(counted), *cases.values.shape[1:]):
        rows = counted[chunk]
        scores[rows] = pooled_log_likelihood(cases.values[rows], weights, null, clues, cases.names)
    return scores


def _by_chunk(
    entropy: CrossEntropy, scores: np.ndarray, clues: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, Design]]:
    """Yield the positions, probabilities and design of the cases that count."""
    cases, null = entropy.cases, entropy.null
    counted, count = np.flatnonzero(cases.counts), len(cases.names)
    if null is None:
        used = [np.arange(len(clues))] * count
    else:
        used = [np.flatnonzero(columns + (columns >= null) == j) for j in range(count)]
    for chunk in row_chunks(len(counted), max(cases.values.shape[1:]), count):
        rows = counted[chunk]
        values = cases.values[rows]
        log_prior = entropy.log_prior if entropy.log_prior.ndim == 1 else entropy.log_prior[rows]
        reference = values[np.arange(len(rows)), :, cases.truth[rows] if null is None else null]
        p, design = np.exp(log_posterior(scores[rows], log_prior)), []
        for j, at in enumerate(used):
            with np.errstate(invalid="ignore"):
                ratios = values[:, clues[at], j] - reference[:, clues[at]]
            # A missing clue adds nothing, and a small step moves no verdict that is certain.
            matters = (abs(ratios) < RULED_OUT) & (p[:, [j]] > 0) & (p[:, [j]] < 1)
            design.append((at, np.where(matters, ratios, 0.0)))
        yield rows, p, design


def _inverse(hessian: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
    """Invert the Hessian, for steps that keep the sum of each of the `columns`, if any."""
    if not len(hessian):
        return hessian
    if columns is None:
        return linalg.pinvh(hessian)
    free = linalg.null_space((np.unique(columns)[:, None] == columns).astype(float))
    return free @ _inverse(free.T @ hessian @ free, None) @ free.T
