"""The log probability of a rectangle under the standard bivariate normal, with its derivatives.

Most rectangles take Plackett's identity: the probability under independence, plus the integral of
the corners' densities over the correlation. Its error is absolute, near 1e-15.

Improbable rectangles and strong correlations take a rotation instead. With X = αU + βV and
Y = αU - βV for independent U and V, the probability is the integral over V of that of an interval
of U. Nothing cancels there, so the error is relative, however far out the rectangle lies.

An orthant, as two binary values have, is a rectangle with one corner and a quarter of the work.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special

from pymc_composite._numerics.elementary import (
    LOG_2_PI,
    LOG_PEAK,
    mills_ratio,
    quick_exp,
    quick_log,
)
from pymc_composite._numerics.jit import inlined, vectorised
from pymc_composite._pymc.kernel_op import PointwiseCallbackOp, PointwiseOp
from pymc_composite._pymc.symbolic import as_tensor
from pymc_composite._pymc.types import TensorLike

FAR = 1e4  # stands for infinity, whose derivatives would be NaN
_ROOT_2_PI = float(np.sqrt(2 * np.pi))
# Gauss-Legendre nodes and weights on (0, 1). Plackett's integral takes more at each correlation.
_WEAK, _MODERATE, _STRONG, _ROTATED = (
    np.array(special.roots_sh_legendre(n)) for n in (6, 12, 24, 56)
)
_MOST_WEAK, _MOST_MODERATE, _MOST_STRONG = 0.25, 0.7, 0.925
_LEAST_PROBABLE = 1e-5
_DEPTH = 72.0  # of the squared distance, beyond which the integrand is lost in rounding
_BLOCK = 128


def bivariate_normal_logcdf(x: TensorLike, y: TensorLike, corr: TensorLike) -> pt.TensorVariable:
    """Compute the log of P(X ≤ x, Y ≤ y), for standard normals with correlation `corr`.

    It is differentiable in all three, and keeps about ten digits far into the tails.

    Parameters
    ----------
    x, y, corr : tensor_like
        They broadcast against each other. A `corr` outside (-1, 1) gives -inf.

    Returns
    -------
    TensorVariable

    Examples
    --------
    >>> float(np.exp(pmc.bivariate_normal_logcdf(0, 0, 0.5).eval()).round(6))
    0.333333
    """
    x, y = (pt.clip(as_tensor(limit), -FAR, FAR) for limit in (x, y))
    return LogRectangle().of(-FAR, x, -FAR, y, as_tensor(corr))


@inlined
def _interval(low: float, high: float) -> tuple[float, float]:
    """Compute an interval's distance from 0, and its normal probability over the density there."""
    flipped = low + high < 0
    near, far = (-high if flipped else low), (-low if flipped else high)
    distance = near if near > 0 else 0.0
    inner = mills_ratio(abs(near))
    beyond_near = inner if near > 0 else _ROOT_2_PI - quick_exp(-near * near / 2) * inner
    beyond_far = quick_exp((distance - far) * (distance + far) / 2) * mills_ratio(abs(far))
    return distance, beyond_near - beyond_far


@inlined
def _squared_distance(x: float, y: float, corr: float) -> float:
    return x * x + (y - corr * x) ** 2 / ((1 - corr) * (1 + corr))


@vectorised
def _by_plackett(block: np.ndarray, count: int, found: np.ndarray) -> None:
    strongest = 0.0
    for i in range(count):
        strongest = max(strongest, abs(block[4, i]))
    rule = _WEAK if strongest < _MOST_WEAK else _MODERATE if strongest < _MOST_MODERATE else _STRONG
    for i in range(count):
        gap1, ratio1 = _interval(block[0, i], block[1, i])
        gap2, ratio2 = _interval(block[2, i], block[3, i])
        found[0, i] = quick_exp(-(gap1 * gap1 + gap2 * gap2) / 2) * ratio1 * ratio2
        # The integral runs over t, where the correlation is 2t / (1 + t²).
        found[1, i] = block[4, i] / (1 + np.sqrt(1 - block[4, i] ** 2))
    for k in range(rule.shape[1]):
        node, weight = rule[0, k], rule[1, k]
        for i in range(count):
            a1, b1, a2, b2 = block[0, i], block[1, i], block[2, i], block[3, i]
            t = node * found[1, i]
            share = 1 / (1 + t * t)
            r = 2 * t * share
            curvature = -0.5 / (1 - r * r)
            corners = quick_exp(curvature * (a1 * a1 + a2 * (a2 - 2 * r * a1)))
            corners += quick_exp(curvature * (b1 * b1 + b2 * (b2 - 2 * r * b1)))
            corners -= quick_exp(curvature * (a1 * a1 + b2 * (b2 - 2 * r * a1)))
            corners -= quick_exp(curvature * (b1 * b1 + a2 * (a2 - 2 * r * b1)))
            found[0, i] += 2 * weight * share * found[1, i] * corners
    for i in range(count):
        is_sound = (found[0, i] > 2 * np.pi * _LEAST_PROBABLE) & (abs(block[4, i]) < _MOST_STRONG)
        found[0, i] = quick_log(found[0, i]) - LOG_2_PI if is_sound else np.nan


@vectorised
def _by_rotation(
    a1: float, b1: float, a2: float, b2: float, corr: float, terms: np.ndarray
) -> float:
    if corr < 0:
        a2, b2, corr = -b2, -a2, -corr
    alpha, beta = np.sqrt((1 + corr) / 2), np.sqrt((1 - corr) / 2)
    # The rectangle's likeliest point has one coordinate as near to 0 as it can be.
    x, y = min(max(0.0, a1), b1), min(max(0.0, a2), b2)
    given_x, given_y = min(max(corr * x, a2), b2), min(max(corr * y, a1), b1)
    by_x, by_y = _squared_distance(x, given_x, corr), _squared_distance(y, given_y, corr)
    least, peak = min(by_x, by_y), (x - given_x if by_x < by_y else given_y - y) / (2 * beta)
    # The limits of U are straight between the four corners.
    corners = a1 - b2, min(a1 - a2, b1 - b2), max(a1 - a2, b1 - b2), b1 - a2
    total = 0.0
    for piece in range(3):
        start, stop = corners[piece] / (2 * beta), corners[piece + 1] / (2 * beta)
        middle = beta * (start + stop)
        low, low_slope = (a2, beta) if middle > a1 - a2 else (a1, -beta)
        high, high_slope = (b1, -beta) if middle > b1 - b2 else (b2, beta)
        v = min(max(peak, start), stop)
        above, below = max(low + low_slope * v, 0.0), min(high + high_slope * v, 0.0)
        if v * v + ((above + below) / alpha) ** 2 > least + _DEPTH:
            continue
        fall = abs(v + (above * low_slope + below * high_slope) / alpha**2)
        reach = _DEPTH / (fall + np.sqrt(fall * fall + _DEPTH))
        start, stop = max(start, v - reach), min(stop, v + reach)
        for k in range(len(terms)):
            at = start + (stop - start) * _ROTATED[0, k]
            gap, ratio = _interval((low + low_slope * at) / alpha, (high + high_slope * at) / alpha)
            terms[k] = _ROTATED[1, k] * quick_exp((least - at * at - gap * gap) / 2) * ratio
        total += (stop - start) * terms.sum()
    return np.log(total) - least / 2 - LOG_2_PI if total > 0 else -np.inf


@vectorised
def _derivatives(block: np.ndarray, count: int, found: np.ndarray) -> None:
    """Fill rows 1 to 5 of `found` with the derivatives of the log probabilities in its row 0."""
    for i in range(count):
        found[5, i] = 0.0
    for side in range(4):
        other, sign = (2 if side < 2 else 0), (1.0 if side % 2 else -1.0)
        for i in range(count):
            x, corr = block[side, i], block[4, i]
            inverse = 1 / np.sqrt((1 - corr) * (1 + corr))
            low, high = block[other, i] - corr * x, block[other + 1, i] - corr * x
            low, high, level = low * inverse, high * inverse, -x * x / 2 - LOG_2_PI - found[0, i]
            gap, ratio = _interval(low, high)
            found[side + 1, i] = sign * quick_exp(level - gap * gap / 2) * ratio
            # Each corner lies on two sides.
            corners = quick_exp(level - high * high / 2) - quick_exp(level - low * low / 2)
            found[5, i] += sign * inverse * corners / 2


@vectorised
def _log_rectangle(arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    given = np.ascontiguousarray(arguments)
    values, derivatives = np.empty(given.shape[1]), np.empty(given.shape)
    block, found, terms = np.empty((5, _BLOCK)), np.empty((6, _BLOCK)), np.empty(_ROTATED.shape[1])
    for start in range(0, len(values), _BLOCK):
        count = min(_BLOCK, len(values) - start)
        for row in range(5):
            for i in range(count):
                block[row, i] = given[row, start + i]
        _by_plackett(block, count, found)
        for i in range(count):
            a1, b1, a2, b2, corr = block[0, i], block[1, i], block[2, i], block[3, i], block[4, i]
            if a1 >= b1 or a2 >= b2 or abs(corr) >= 1:
                found[0, i] = -np.inf
            elif np.isnan(found[0, i]) and not np.isnan(a1 + b1 + a2 + b2 + corr):
                found[0, i] = _by_rotation(a1, b1, a2, b2, corr, terms)
        _derivatives(block, count, found)
        for i in range(count):
            values[start + i] = found[0, i]
        for row in range(5):
            for i in range(count):
                derivatives[row, start + i] = 0.0 if found[0, i] == -np.inf else found[row + 1, i]
    return values, derivatives


class LogRectangle(PointwiseOp):
    """log P(a₁ < X < b₁, a₂ < Y < b₂), as a function of a₁, b₁, a₂, b₂ and the correlation."""

    kernel = _log_rectangle

    def values(self, a1: Any, b1: Any, a2: Any, b2: Any, corr: Any) -> pt.TensorVariable:
        """Compute the log probability with PyTensor's own operations, always by the rotation."""
        is_empty = (a1 >= b1) | (a2 >= b2) | (abs(corr) >= 1)
        harmless = zip((0.0, 1.0, 0.0, 1.0, 0.0), (a1, b1, a2, b2, corr), strict=True)
        a1, b1, a2, b2, corr = (pt.switch(is_empty, fill, x) for fill, x in harmless)
        a2, b2, corr = (pt.switch(corr < 0, -x, y) for x, y in ((b2, a2), (a2, b2), (corr, corr)))
        alpha, beta = pt.sqrt((1 + corr) / 2), pt.sqrt((1 - corr) / 2)
        x, y = pt.clip(0.0, a1, b1), pt.clip(0.0, a2, b2)
        given_x, given_y = pt.clip(corr * x, a2, b2), pt.clip(corr * y, a1, b1)
        by_x = _squared_distance.py_func(x, given_x, corr)
        by_y = _squared_distance.py_func(y, given_y, corr)
        least = pt.minimum(by_x, by_y)
        peak = pt.switch(by_x < by_y, x - given_x, given_y - y) / (2 * beta)

        inner = [
            pt.switch(a1 - a2 < b1 - b2, *ends) for ends in ((a1 - a2, b1 - b2), (b1 - b2, a1 - a2))
        ]
        corners = pt.stack([a1 - b2, *inner, b1 - a2]) / (2 * beta)
        start, stop = corners[:-1], corners[1:]
        by_a2, by_b1 = (beta * (start + stop) > kink for kink in (a1 - a2, b1 - b2))
        low, low_slope = pt.switch(by_a2, a2, a1), pt.switch(by_a2, beta, -beta)
        high, high_slope = pt.switch(by_b1, b1, b2), pt.switch(by_b1, -beta, beta)
        v = pt.clip(peak, start, stop)
        above, below = pt.maximum(low + low_slope * v, 0), pt.minimum(high + high_slope * v, 0)
        fall = abs(v + (above * low_slope + below * high_slope) / alpha**2)
        reach = _DEPTH / (fall + pt.sqrt(fall**2 + _DEPTH))
        start, stop = pt.maximum(start, v - reach), pt.minimum(stop, v + reach)

        nodes, weights = _ROTATED[..., None, None]
        at = start + (stop - start) * nodes
        gap, ratio = _plain_interval(
            (low + low_slope * at) / alpha, (high + high_slope * at) / alpha
        )
        terms = weights * (stop - start) * pt.exp((least - at**2 - gap**2) / 2) * ratio
        return pt.switch(is_empty, -np.inf, pt.log(terms.sum(axis=(0, 1))) - least / 2 - LOG_2_PI)


@vectorised
def _orthants_by_plackett(
    h: np.ndarray, k: np.ndarray, corr: np.ndarray, found: np.ndarray, ends: np.ndarray
) -> None:
    """Fill `found` with log probabilities, or with NaN where they need the rotation."""
    strongest = 0.0
    for i in range(len(h)):
        strongest = max(strongest, abs(corr[i]))
    rule = _WEAK if strongest < _MOST_WEAK else _MODERATE if strongest < _MOST_MODERATE else _STRONG
    for i in range(len(h)):
        tail1 = quick_exp(-h[i] * h[i] / 2) * mills_ratio(abs(h[i]))
        tail2 = quick_exp(-k[i] * k[i] / 2) * mills_ratio(abs(k[i]))
        found[i] = tail1 if h[i] < 0 else _ROOT_2_PI - tail1
        found[i] *= tail2 if k[i] < 0 else _ROOT_2_PI - tail2
        ends[i] = corr[i] / (1 + np.sqrt(1 - corr[i] ** 2))
    for j in range(rule.shape[1]):
        node, weight = rule[0, j], 2 * rule[1, j]
        for i in range(len(h)):
            t = node * ends[i]
            more, less = 1 + t * t, (1 - t * t) ** 2
            inverse = 1 / (more * less)
            form = (2 * t * h[i] * k[i] - more * (h[i] * h[i] + k[i] * k[i]) / 2) * more * more
            found[i] += weight * ends[i] * less * inverse * quick_exp(form * inverse)
    for i in range(len(h)):
        is_sound = (found[i] > 2 * np.pi * _LEAST_PROBABLE) & (abs(corr[i]) < _MOST_STRONG)
        found[i] = quick_log(found[i]) - LOG_2_PI if is_sound else np.nan


@vectorised
def _orthant_derivatives(
    h: np.ndarray, k: np.ndarray, corr: np.ndarray, logs: np.ndarray, found: np.ndarray
) -> None:
    for i in range(len(h)):
        inverse = 1 / np.sqrt((1 - corr[i]) * (1 + corr[i]))
        u, v = (k[i] - corr[i] * h[i]) * inverse, (h[i] - corr[i] * k[i]) * inverse
        corner = quick_exp(-(h[i] * h[i] + u * u) / 2 - LOG_2_PI - logs[i])
        tail1, tail2 = corner * mills_ratio(abs(u)), corner * mills_ratio(abs(v))
        side1 = quick_exp(LOG_PEAK - h[i] * h[i] / 2 - logs[i])
        side2 = quick_exp(LOG_PEAK - k[i] * k[i] / 2 - logs[i])
        found[0, i] = tail1 if u < 0 else side1 - tail1
        found[1, i] = tail2 if v < 0 else side2 - tail2
        found[2, i] = corner * inverse


@vectorised
def _log_orthant(arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    given = np.ascontiguousarray(arguments)
    values, derivatives = np.empty(given.shape[1]), np.empty(given.shape)
    found, terms = np.empty((3, _BLOCK)), np.empty(_ROTATED.shape[1])
    for start in range(0, len(values), _BLOCK):
        own = slice(start, start + _BLOCK)
        h, k, corr, logs = given[0, own], given[1, own], given[2, own], values[own]
        _orthants_by_plackett(h, k, corr, logs, found[0])
        for i in range(len(h)):
            if np.isnan(logs[i]) and not np.isnan(h[i] + k[i] + corr[i]):
                is_valid, low = abs(corr[i]) < 1, -2 * FAR
                logs[i] = (
                    _by_rotation(low, h[i], low, k[i], corr[i], terms) if is_valid else -np.inf
                )
        _orthant_derivatives(h, k, corr, logs, found)
        for row in range(3):
            slopes = derivatives[row, own]
            for i in range(len(h)):
                slopes[i] = 0.0 if logs[i] == -np.inf else found[row, i]
    return values, derivatives


class LogOrthant(PointwiseCallbackOp):
    """log P(X < h, Y < k), as a function of h, k and the correlation."""

    kernel = _log_orthant

    def values(self, h: Any, k: Any, corr: Any) -> pt.TensorVariable:
        """Compute the log probability as that of a rectangle."""
        low = pt.full_like(h, -2 * FAR)
        return LogRectangle().values(low, h, low, k, corr)


@vectorised
def _log_interval(arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    given = np.ascontiguousarray(arguments)
    values, derivatives = np.empty(given.shape[1]), np.empty(given.shape)
    for i in range(len(values)):
        low, high = given[0, i], given[1, i]
        gap, ratio = _interval(low, high)
        values[i] = LOG_PEAK - gap * gap / 2 + quick_log(ratio) if ratio > 0 else np.nan
        derivatives[0, i] = -quick_exp((gap - low) * (gap + low) / 2) / ratio
        derivatives[1, i] = quick_exp((gap - high) * (gap + high) / 2) / ratio
    return values, derivatives


class LogInterval(PointwiseCallbackOp):
    """log P(a < X < b) for one standard normal, as a function of a and b."""

    kernel = _log_interval

    def values(self, low: Any, high: Any) -> pt.TensorVariable:
        """Compute the log probability with PyTensor's own operations."""
        gap, ratio = _plain_interval(low, high)
        return LOG_PEAK - gap**2 / 2 + pt.log(ratio)


def _plain_interval(low: Any, high: Any) -> tuple[pt.TensorVariable, pt.TensorVariable]:
    flipped = low + high < 0
    near, far = pt.switch(flipped, -high, low), pt.switch(flipped, -low, high)
    distance = pt.switch(near > 0, near, 0.0)
    inner = mills_ratio.py_func(pt.switch(near > 0, near, -near))
    beyond_near = pt.switch(near > 0, inner, _ROOT_2_PI - pt.exp(-(near**2) / 2) * inner)
    beyond_far = pt.exp((distance - far) * (distance + far) / 2) * mills_ratio.py_func(abs(far))
    return distance, beyond_near - beyond_far
