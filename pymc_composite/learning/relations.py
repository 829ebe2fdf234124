"""How the variables of each group relate: a covariance that classes share, and one for each."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pymc_composite._numerics.jit import compiled
from pymc_composite.learning.families import Training
from pymc_composite.learning.groups import Groups

# The cases' worth of shared relations in a class's own: so many, and so many more per variable.
BORROWED_CASES, BORROWED_PER_VARIABLE = 5.0, 0.5
# Per unit of `smoothing`. More would drown the small residuals of columns that are nearly alike.
RIDGE_CASES = 0.1
_MOST_STEPS, _SETTLED = 20, 0.02


class Shrinkage(NamedTuple):
    """What is added to the sums of products.

    The shared ones get `ridge` on their diagonal, by variable. A class's own get its part of that,
    and `borrowed` times the shared ones, by group.
    """

    ridge: np.ndarray
    borrowed: np.ndarray

    @classmethod
    def of_training(
        cls, values: np.ndarray, groups: Groups, training: Training, smoothing: float
    ) -> Self:
        """Set amounts that are worth a number of cases, and so fade as the cases grow."""
        within, cases = _moments_alone(values, training)[1], training.counts.sum()
        # The last term keeps a column that is a sum of others clear of rounding error.
        ridge = RIDGE_CASES * smoothing * (within + 1) + 1e-9 * cases
        return cls(ridge, (BORROWED_CASES + BORROWED_PER_VARIABLE * groups.sizes) / cases)


@dataclass(frozen=True, eq=False)
class Relations:
    """By group: `means` over (class, member), and two arrays over each class and then the shared.

    `whitening` inverts the Cholesky factor of the sums of products, and `cases` is what those sums
    are divided by.
    """

    means: np.ndarray
    whitening: np.ndarray
    cases: np.ndarray

    @classmethod
    def of_training(
        cls, values: np.ndarray, groups: Groups, training: Training, shrinkage: Shrinkage
    ) -> Self:
        """Estimate them, with gaps filled in by expectation-maximisation."""
        truth, counts, classes = training
        members, sizes, _ = groups
        totals, identity = np.bincount(truth, counts, classes), np.eye(members.shape[1])
        own_cases = totals + shrinkage.borrowed[:, None] * totals.sum()
        cases = np.c_[own_cases, np.full(len(members), totals.sum())]
        means, variances = _moments_alone(values, training)
        means = np.ascontiguousarray(means[:, members].transpose(1, 0, 2))
        ridge = (shrinkage.ridge[members][..., None] * identity)[:, None]
        precision = identity / (variances + shrinkage.ridge / totals.sum())[members][:, None, None]
        precision = precision.repeat(classes, axis=1)
        last = np.inf
        for _ in range(_MOST_STEPS):
            sums, products = _expected_sums(values, members, sizes, truth, counts, means, precision)
            step = sums / np.maximum(totals, 1e-300)[:, None]
            means += step
            products -= sums[..., None] * step[..., None, :]
            shared = products.sum(axis=1, keepdims=True) + ridge
            products += ridge * (totals / totals.sum())[:, None, None]
            products += shrinkage.borrowed[:, None, None, None] * shared
            whitening = _invert_factors(np.concatenate([products, shared], axis=1), sizes)
            log_scales = np.log(np.einsum("...ii->...i", whitening))
            if abs(log_scales - last).max() < _SETTLED or not np.isnan(values).any():
                break
            own, last = whitening[:, :-1], log_scales
            precision = own.swapaxes(2, 3) @ own * own_cases[..., None, None]
        return cls(means, whitening, cases)


def _moments_alone(values: np.ndarray, training: Training) -> tuple[np.ndarray, np.ndarray]:
    """Give each variable's mean by class, and its variance within classes."""
    truth, counts, classes = training
    means, squares, cases = np.zeros((classes, values.shape[1])), 0.0, 0.0
    for k in range(classes):
        own, weights = values[truth == k], counts[truth == k]
        gaps = np.isnan(own)
        seen = weights @ ~gaps if gaps.any() else weights.sum()
        own[gaps] = 0.0
        means[k] = weights @ own / np.maximum(seen, 1e-300)
        own -= means[k]
        own[gaps] = 0.0
        squares, cases = squares + weights @ np.square(own, out=own), cases + seen
    return means, squares / np.maximum(cases, 1e-300)


@compiled(nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
def _expected_sums(
    values: np.ndarray,
    members: np.ndarray,
    sizes: np.ndarray,
    truth: np.ndarray,
    counts: np.ndarray,
    means: np.ndarray,
    precision: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Sum each class's deviations from `means`, and the lower triangle of their products."""
    width = members.shape[1]
    sums, products = np.zeros(means.shape), np.zeros(precision.shape)
    deviation, pull = np.empty(width), np.empty(width)
    gaps, doubt = np.empty(width, dtype=np.int64), np.empty((width, width))
    for g in range(len(members)):
        size = sizes[g]
        for case in range(len(values)):
            k, count, missing = truth[case], counts[case], 0
            if count == 0:
                continue
            for i in range(size):
                deviation[i] = values[case, members[g, i]] - means[g, k, i]
                if np.isnan(deviation[i]):
                    deviation[i], gaps[missing] = 0.0, i
                    missing += 1
            for a in range(missing):
                total = 0.0
                for i in range(size):
                    total += precision[g, k, gaps[a], i] * deviation[i]
                pull[a] = total
                for b in range(missing):
                    doubt[a, b] = precision[g, k, gaps[a], gaps[b]]
            if missing:
                _invert(doubt, missing)
            for a in range(missing):
                for b in range(missing):
                    deviation[gaps[a]] -= doubt[a, b] * pull[b]
                    products[g, k, gaps[a], gaps[b]] += count * doubt[a, b] * (b <= a)
            for i in range(size):
                term = count * deviation[i]
                sums[g, k, i] += term
                for j in range(i + 1):
                    products[g, k, i, j] += term * deviation[j]
    return sums, products


@compiled(nogil=True, error_model="numpy")
def _invert(matrix: np.ndarray, size: int) -> None:
    """Invert the positive definite corner of a matrix in place, by Gauss and Jordan's method."""
    for pivot in range(size):
        inverse, matrix[pivot, pivot] = 1 / matrix[pivot, pivot], 1.0
        for j in range(size):
            matrix[pivot, j] *= inverse
        for i in range(size):
            if i != pivot:
                factor, matrix[i, pivot] = matrix[i, pivot], 0.0
                for j in range(size):
                    matrix[i, j] -= factor * matrix[pivot, j]


@compiled(nogil=True, error_model="numpy")
def _invert_factors(products: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Give inverse Cholesky factors from lower triangles, with the identity for padding."""
    result, along = np.zeros(products.shape), np.empty(products.shape[3])
    for g in range(len(products)):
        for k in range(products.shape[1]):
            matrix, rows = products[g, k], result[g, k]
            for i in range(len(rows)):
                rows[i, i] = 1.0
            for i in range(sizes[g]):
                rest = matrix[i, i]
                for j in range(i):
                    along[j] = 0.0
                    for m in range(j + 1):
                        along[j] += rows[j, m] * matrix[i, m]
                    rest -= along[j] ** 2
                    for m in range(j + 1):
                        rows[i, m] -= along[j] * rows[j, m]
                for m in range(i + 1):
                    rows[i, m] /= np.sqrt(rest)
    return result
