"""How far each column is from what its parents predict, in each class.

Whitening a case gives all its residuals at once. Leaving the case out of the fit changes the sums
of products by rank one, which the Sherman-Morrison formula undoes. A parent that is missing is
integrated out, as a Kalman filter does with a state that it has not seen.
"""

import numpy as np

from pymc_composite._numerics.jit import compiled
from pymc_composite.learning.families import Training
from pymc_composite.learning.groups import Groups
from pymc_composite.learning.relations import Relations


def residuals(
    values: np.ndarray,
    groups: Groups,
    relations: Relations,
    left_out: Training | None = None,
    totals: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Give squared standard residuals and their variances, by (case, class, kind, column).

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
