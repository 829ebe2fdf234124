"""The log odds of the incomplete beta and gamma functions, and the quantiles of counts.

PyMC takes the log of these functions after they have underflowed, and JAX cannot differentiate them
in their shapes. Here the tail that lies away from the mode is integrated in log space. On the logit
scale u, a beta variable has the log-concave density xᵃ (1 - x)ᵇ / B(a, b). From u to u + t its log
falls by

    D(t) = (a + b) log(1 + x (eᵗ - 1)) - a t,

so the tail is the density at u times ∫ exp(-D(t)) dt. Gauss-Legendre quadrature takes that up to
where D is `_DEPTH`, and the same nodes give the derivatives. The gamma function is the limit of a
large b, with x = value / b. For a small count, a is a whole number and one tail is a short sum.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from pymc_composite._numerics.elementary import quick_exp, quick_log
from pymc_composite._numerics.jit import compiled, inlined, vectorised
from pymc_composite._pymc.kernel_op import KernelOp, PointwiseCallbackOp

GAMMA_LIMIT = 1e30  # the b at which the beta function is the gamma function
_LOG_LIMIT = math.log(GAMMA_LIMIT)
_DEPTH = 30.0
_LONGEST = 600.0  # beyond this t, D is a straight line and eᵗ would soon overflow
# The nodes are squared, since a small shape gives a long tail that bends only at its start.
_ROOTS, _ROOT_WEIGHTS = special.roots_sh_legendre(48)
_NODES, _WEIGHTS = _ROOTS**2, 2 * _ROOTS * _ROOT_WEIGHTS
# A quantile is found by adding up probabilities from 0, for at most so many steps and log odds.
_MOST_STEPS, _MOST_ODDS = 2000, 20.0
_LARGEST_COUNT = 2.0**53
# A tail is summed if it has at most so many terms, and leaves the other tail at least this much.
_MOST_TERMS, _LEAST_LEFT = 60, 1e-4

ONLY_NUMBA = "Joint draws of a copula cannot be made by JAX. Draw them with the default backend."


def beta_odds(a: Any, b: Any, logit: Any, is_count: bool = False) -> pt.TensorVariable:
    """Compute the log odds that a Beta(a, b) variable lies below the x that has this `logit`."""
    log_beta = pt.gammaln(a) + pt.gammaln(b) - pt.gammaln(a + b)
    return (CountOdds if is_count else BetaOdds)().of(a, b, logit, log_beta)


def gamma_odds(a: Any, log_x: Any, is_count: bool = False) -> pt.TensorVariable:
    """Compute the log odds that a Gamma(a, 1) variable lies below x."""
    log_beta = pt.gammaln(a) - a * _LOG_LIMIT
    return (CountOdds if is_count else BetaOdds)().of(a, GAMMA_LIMIT, log_x - _LOG_LIMIT, log_beta)


@inlined
def _growth(t: float, x: float) -> tuple[float, float]:
    """Compute L = log(1 + x (eᵗ - 1)), and its derivative in x."""
    held = _LONGEST if t > _LONGEST else t
    series = t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24))))
    rise = series if abs(t) < 1e-3 else quick_exp(held) - 1
    total = 1 + x * rise
    inverse = 1 / total
    # The second term restores what the sum lost to rounding.
    return quick_log(total) + (x * rise - (total - 1)) * inverse + (t - held), rise * inverse


@vectorised
def _beta_odds_at(
    a: float, b: float, logit: float, log_beta: float, work: np.ndarray
) -> tuple[float, float, float, float, float]:
    """Compute the log odds, and their derivatives in the four arguments."""
    is_flipped = logit > 0
    if is_flipped:  # so that x is at most a half, and keeps its digits
        a, b, logit = b, a, -logit
    log_rest = -math.log1p(math.exp(logit))
    x = math.exp(logit + log_rest)
    slope = (a + b) * x - a
    side = 1.0 if slope > 0 else -1.0
    # The reach of a parabola, a bound for when D grows like eᵗ, and then Newton's steps.
    reach = 2 * _DEPTH / (abs(slope) + np.sqrt(slope**2 + 2 * _DEPTH * (a + b) * x * (1 - x)))
    if side > 0:
        level = (_DEPTH + a * reach) / (a + b)
        reach = min(reach, level + math.log1p(level / x))
    for _ in range(2):
        growth, by_x = _growth(side * reach, x)
        fall = (a + b) * growth - a * side * reach
        reach += (_DEPTH - fall) / (side * (slope + (a + b) * x * (1 - x) * by_x))
    for k in range(len(_NODES)):
        t = side * reach * _NODES[k]
        work[1, k], work[2, k] = _growth(t, x)
        work[0, k] = _WEIGHTS[k] * quick_exp(a * t - (a + b) * work[1, k])
    total = mean_t = mean_growth = 0.0
    for k in range(len(_NODES)):
        total += work[0, k]
        mean_t += work[0, k] * _NODES[k]
        mean_growth += work[0, k] * work[1, k]
    log_tail = a * logit + (a + b) * log_rest - log_beta + math.log(total * reach)
    rest = max(-math.expm1(log_tail), 1e-300)
    sign = side if is_flipped else -side
    by_b = log_rest - mean_growth / total
    by_a, scale = by_b + logit + side * reach * mean_t / total, sign / rest
    by_a, by_b = (by_b, by_a) if is_flipped else (by_a, by_b)
    odds = sign * (log_tail - math.log(rest))
    return odds, scale * by_a, scale * by_b, 1 / (total * reach * rest), -scale


@vectorised
def _beta_odds(given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, slopes = np.empty(given.shape[1]), np.empty(given.shape)
    work = np.empty((3, len(_NODES)))
    for i in range(len(values)):
        found = _beta_odds_at(given[0, i], given[1, i], given[2, i], given[3, i], work)
        values[i], slopes[0, i], slopes[1, i], slopes[2, i], slopes[3, i] = found
    return values, slopes


class BetaOdds(PointwiseCallbackOp):
    """The log odds of the incomplete beta function, given a, b, the logit of x and log B(a, b)."""

    kernel = _beta_odds

    def values(self, a: Any, b: Any, logit: Any, log_beta: Any) -> pt.TensorVariable:
        """Compute the log odds with PyTensor's own operations."""
        is_flipped = logit > 0
        a, b, logit = (pt.switch(is_flipped, *x) for x in ((b, a), (a, b), (-logit, logit)))
        x = pt.sigmoid(logit)
        slope, bend = (a + b) * x - a, (a + b) * x * (1 - x)
        side = pt.switch(slope > 0, 1.0, -1.0)

        def fall(t: Any) -> tuple[Any, Any]:
            held = pt.minimum(t, _LONGEST)
            rise = pt.expm1(held)
            return (a + b) * (pt.log1p(x * rise) + (t - held)) - a * t, rise / (1 + x * rise)

        reach = 2 * _DEPTH / (side * slope + pt.sqrt(slope**2 + 2 * _DEPTH * bend))
        level = (_DEPTH + a * reach) / (a + b)
        bound = level + pt.log1p(level / pt.switch(slope > 0, x, 1.0))
        reach = pt.switch((slope > 0) & (bound < reach), bound, reach)
        for _ in range(2):
            depth, by_x = fall(side * reach)
            reach += (_DEPTH - depth) / (side * (slope + bend * by_x))
        total = (_WEIGHTS[:, None] * pt.exp(-fall(side * reach * _NODES[:, None])[0])).sum(axis=0)
        log_tail = a * logit - (a + b) * pt.softplus(logit) - log_beta + pt.log(total * reach)
        return pt.switch(is_flipped, side, -side) * (log_tail - pt.log(-pt.expm1(log_tail)))


@vectorised
def _count_odds(given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sum P(Beta > x) = (1 - x)ᵇ Σ_k C(b + k - 1, k) xᵏ over k < a, or else integrate."""
    values, slopes = np.empty(given.shape[1]), np.zeros(given.shape)
    work = np.empty((3, len(_NODES)))
    for i in range(len(values)):
        a, b, logit = given[0, i], given[1, i], given[2, i]
        log_rest = -np.logaddexp(0.0, logit)
        x, term, total, harmonic, by_b = math.exp(logit + log_rest), 1.0, 0.0, 0.0, 0.0
        if a <= _MOST_TERMS and (a + b) * x < 1e4:  # so that no term overflows
            for k in range(int(a)):
                total, by_b = total + term, by_b + term * harmonic
                term, harmonic = term * (b + k) * x / (k + 1), harmonic + 1 / (b + k)
            log_tail = b * log_rest + math.log(total)
            left = -math.expm1(log_tail)
            if left > _LEAST_LEFT:
                values[i] = math.log(left) - log_tail
                slopes[1, i] = -(log_rest + by_b / total) / left
                slopes[2, i] = a * term / (total * left)
                continue
        found = _beta_odds_at(a, b, logit, given[3, i], work)
        values[i], slopes[1, i], slopes[2, i], slopes[3, i] = found[0], found[2], found[3], found[4]
    return values, slopes


class CountOdds(BetaOdds):
    """`BetaOdds` where a is a whole number from the data, and so needs no derivative."""

    kernel = _count_odds


@compiled(error_model="numpy")
def _by_adding(target: float, size: float, logit: float, is_binomial: bool) -> float:
    """Add up probabilities until they reach the target, or return -1 if that will not do."""
    odds = math.exp(logit)
    mass = math.exp(-size * math.log1p(odds))
    left = 1 / (1 + math.exp(-target))
    if abs(target) < _MOST_ODDS and mass > 1e-300:
        for k in range(_MOST_STEPS):
            if (left := left - mass) <= 0:
                return k
            mass *= odds / (k + 1) * (size - k if is_binomial else (size + k) / (1 + odds))
    return -1


@compiled(error_model="numpy")
def _by_halving(target: float, size: float, logit: float, is_binomial: bool) -> float:
    work, low, high = np.empty((3, len(_NODES))), -1.0, size if is_binomial else _LARGEST_COUNT
    while high - low > 1:
        k = np.floor(np.sqrt(low + 2) * np.sqrt(high + 2)) - 2
        k = min(max(k, low + 1), high - 1)
        a, b = k + 1, size - k if is_binomial else size
        rise = a * _LOG_LIMIT if b == GAMMA_LIMIT else math.lgamma(a + b) - math.lgamma(b)
        is_below = -_beta_odds_at(a, b, logit, math.lgamma(a) - rise, work)[0] < target
        low, high = (k, high) if is_below else (low, k)
    return high


@compiled(error_model="numpy")
def _count_quantiles(given: np.ndarray) -> tuple[np.ndarray]:
    counts = np.empty(given.shape[1])
    for i in range(len(counts)):
        target, size, logit, is_binomial = given[0, i], given[1, i], given[2, i], given[3, i] > 0
        if np.isnan(logit) or not size >= 0:
            raise ValueError("A margin of a copula has an invalid parameter, and cannot be drawn.")
        counts[i] = _by_adding(target, size, logit, is_binomial)
        if counts[i] < 0:
            counts[i] = _by_halving(target, size, logit, is_binomial)
    return (counts,)


class CountQuantiles(KernelOp):
    """The least count whose distribution function has the given log odds, or more.

    The rows of the input are those log odds, a size, a logit, and whether the count is binomial.
    If not it is negative binomial, with the mean size × exp(logit).
    """

    kernel = _count_quantiles

    def of(self, *arguments: Any) -> pt.TensorVariable:
        """Apply the function to arguments that broadcast against each other."""
        full = pt.broadcast_arrays(*(pt.as_tensor(x).astype("float64") for x in arguments))
        counts = self(pt.stack([x.ravel() for x in full]))
        return counts.reshape(tuple(full[0].shape), ndim=full[0].ndim)

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shape of the counts."""
        return [inputs[0][1:]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Refuse JAX, which has no loop that runs until it is done."""
        raise NotImplementedError(ONLY_NUMBA)
