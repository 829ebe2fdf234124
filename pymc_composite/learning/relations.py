"""How each numeric column depends on those that it is conditioned on, its parents, in each class.

Each group of variables has a covariance that the classes share, and one for each class. Whitening
a case by either gives all its regression residuals at once. Leaving the case out of the fit changes
the sums of products by rank one, which the Sherman-Morrison formula undoes. A parent that is
missing is integrated out, as a Kalman filter does with a state that it has not seen.
"""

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
    """Compute each variable's mean by class, and its variance within classes."""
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
    """Compute inverse Cholesky factors from lower triangles, with the identity for padding."""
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


def residuals(
    values: np.ndarray,
    groups: Groups,
    relations: Relations,
    left_out: Training | None = None,
    totals: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute squared standard residuals and their variances, by (case, class, kind, column).

    The kinds are shared relations and the class's own. Cases that are `left_out` must have no gaps,
    and come with the `totals` of their classes.
    """
    classes = relations.means.shape[1]
    truth, part, rest = (
        np.zeros(len(values), dtype=int),
        np.zeros(len(values)),
        np.ones(len(values)),
    )
    if left_out is not None and totals is not None:
        truth, part = left_out.truth, left_out.own
        rest = totals[truth] - part
    borrowed = (relations.cases[:, :-1].sum(axis=1) / relations.cases[:, -1] - 1) / classes
    shape = len(values), classes, 2, len(groups.members) * groups.targets
    squares, variances = np.empty(shape), np.empty(shape)
    fit = relations.means, relations.whitening, relations.cases, borrowed
    _sweep(values, *groups, *fit, truth, part, rest, squares, variances)
    return squares, variances


@compiled(nogil=True, error_model="numpy")
def _sweep(
    values: np.ndarray,
    members: np.ndarray,
    sizes: np.ndarray,
    targets: int,
    means: np.ndarray,
    whitening: np.ndarray,
    cases: np.ndarray,
    borrowed: np.ndarray,
    truth: np.ndarray,
    part: np.ndarray,
    rest: np.ndarray,
    squares: np.ndarray,
    variances: np.ndarray,
) -> None:
    _, classes, width = means.shape
    x, removed, deviation = np.empty(width), np.zeros(width), np.empty(width)
    u, v, spread = np.zeros(width), np.empty(width), np.empty(width)
    gaps, work = np.empty(width, dtype=np.int64), np.empty((width + 2, width))
    for g in range(len(members)):
        size, first = sizes[g], sizes[g] - targets
        for case in range(len(values)):
            own, missing = truth[case], 0
            # The last case of a class leaves the overall mean, which is 0, and no products.
            is_last = rest[case] < 1e-9
            stretch = 0.0 if is_last else 1 + part[case] / rest[case]
            for i in range(size):
                x[i] = values[case, members[g, i]]
                removed[i] = x[i] - means[g, own, i]
                if np.isnan(x[i]):
                    gaps[missing] = i
                    missing += 1
            for kind in range(2):
                for k in range(classes):
                    model = k if kind else classes
                    rows = whitening[g, model]
                    for i in range(size):
                        deviation[i] = x[i] - means[g, k, i]
                    if k == own and part[case] > 0:
                        for i in range(size):
                            deviation[i] = x[i] if is_last else stretch * removed[i]
                    for a in range(missing):
                        deviation[gaps[a]] = 0.0
                    _multiply(rows, deviation, size, v)
                    for i in range(size):
                        spread[i] = 1.0
                    if missing:
                        _integrate_out(rows, gaps, missing, size, v, spread, work)
                    if part[case] > 0 and (kind or k == 0):
                        _multiply(rows, removed, size, u)
                    share = part[case] * (borrowed[g] + (k == own) if kind else 1.0)
                    count, loss = cases[g, model] - share, share * stretch
                    left, uv = 1.0, 0.0
                    for i in range(size):
                        # `left` is the share of the parents' determinant that remains.
                        after = max(left - loss * u[i] ** 2, 1e-12 * left)
                        if i >= first:
                            at, error = g * targets + i - first, left * v[i] + loss * u[i] * uv
                            squares[case, k, kind, at] = count * error**2 / (left * after)
                            scale = left * count * rows[i, i] ** 2
                            variances[case, k, kind, at] = spread[i] * after / scale
                        if not np.isnan(x[i]):
                            left, uv = after, uv + u[i] * v[i]


@compiled(nogil=True, fastmath={"contract", "reassoc"})
def _multiply(rows: np.ndarray, vector: np.ndarray, size: int, out: np.ndarray) -> None:
    for i in range(size):
        total = 0.0
        for j in range(i + 1):
            total += rows[i, j] * vector[j]
        out[i] = total


@compiled(nogil=True, error_model="numpy")
def _integrate_out(
    rows: np.ndarray,
    gaps: np.ndarray,
    missing: int,
    size: int,
    errors: np.ndarray,
    spread: np.ndarray,
    work: np.ndarray,
) -> None:
    """Turn `errors` that took each gap for 0 into those given the values seen, of this `spread`."""
    guess, gain, doubt, known = work[0], work[1], work[2:], 0
    for i in range(gaps[0], size):
        error, variance = errors[i], 1.0
        for a in range(known):
            total = 0.0
            for b in range(known):
                total += doubt[a, b] * rows[i, gaps[b]]
            gain[a] = total
            error += rows[i, gaps[a]] * guess[a]
            variance += rows[i, gaps[a]] * total
        if known < missing and gaps[known] == i:
            guess[known], doubt[known, known] = -error / rows[i, i], variance / rows[i, i] ** 2
            for a in range(known):
                doubt[a, known] = doubt[known, a] = -gain[a] / rows[i, i]
            errors[i], known = np.nan, known + 1
            continue
        errors[i], spread[i] = error / np.sqrt(variance), variance
        for a in range(known):
            step = gain[a] / variance
            guess[a] -= step * error
            for b in range(known):
                doubt[a, b] -= step * gain[b]
