"""Normal scores, z = Φ⁻¹(F), from the log odds of F or from its logarithm.

Both find the x ≥ 0 whose upper tail has a given logarithm t. Hastings's rational approximation is
within 0.0005 of it, and two of Halley's steps on log φ(x) + log M(x) = t reach rounding error,
where M is the Mills ratio. So a tail of exp(-10,000) has its score as exactly as one of 0.1.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_composite._numerics.elementary import LOG_PEAK, mills_ratio, quick_exp, quick_log
from pymc_composite._numerics.jit import inlined, vectorised
from pymc_composite._pymc.kernel_op import PointwiseCallbackOp
from pymc_composite.likelihoods.bivariate_normal import FAR

CERTAIN = 1e30  # stands for infinite log odds, whose derivatives would be NaN
_DEEPEST = FAR**2 / 2  # smaller tails all have the score of this one
_LOG_HALF = float(np.log(0.5))
_LEAST_REST = 1e-16  # that 1 - F can be known to, from log F


@inlined
def _first_guess(root: float) -> float:
    above = 2.515517 + root * (0.802853 + root * 0.010328)
    return root - above / (1 + root * (1.432788 + root * (0.189269 + root * 0.001308)))


@inlined
def _halley(x: float, ratio: float, log_ratio: float, log_tail: float) -> float:
    step = (LOG_PEAK - x * x / 2 + log_ratio - log_tail) * ratio
    return x + step / (1 + step * (1 / ratio - x) / 2)


@inlined
def _upper_score(log_tail: float) -> tuple[float, float]:
    """Find the x that has this upper tail, and the Mills ratio there."""
    x = _first_guess(np.sqrt(-2 * log_tail))
    ratio = mills_ratio(x)
    x = _halley(x, ratio, quick_log(ratio), log_tail)
    ratio = mills_ratio(x)
    return _halley(x, ratio, quick_log(ratio), log_tail), ratio


def _plain_upper_score(log_tail: Any) -> pt.TensorVariable:
    log_tail = pt.maximum(log_tail, -_DEEPEST)
    x = _first_guess.py_func(pt.sqrt(-2 * log_tail))
    for _ in range(2):
        ratio = mills_ratio.py_func(x)
        x = _halley.py_func(x, ratio, pt.log(ratio), log_tail)
    return x


@vectorised
def _score_of_odds(arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    given = np.ascontiguousarray(arguments[0])
    values, derivatives = np.empty(len(given)), np.empty((1, len(given)))
    for i in range(len(given)):
        size = _DEEPEST if abs(given[i]) > _DEEPEST else abs(given[i])
        total = 1 + quick_exp(-size)
        x, ratio = _upper_score(-size - quick_log(total))
        values[i] = x if given[i] > 0 else -x
        derivatives[0, i] = 0.0 if size == _DEEPEST else ratio / total
    return values, derivatives


class ScoreOfOdds(PointwiseCallbackOp):
    """Φ⁻¹(F) as a function of log F - log(1 - F)."""

    kernel = _score_of_odds

    def values(self, log_odds: Any) -> pt.TensorVariable:
        """Compute the score with PyTensor's own operations."""
        sign = pt.switch(log_odds > 0, 1.0, -1.0)
        return sign * _plain_upper_score(-pt.softplus(sign * log_odds))


@vectorised
def _score_of_log(arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    given = np.ascontiguousarray(arguments[0])
    values, derivatives = np.empty(len(given)), np.empty((1, len(given)))
    for i in range(len(given)):
        log_share = -_DEEPEST if given[i] < -_DEEPEST else given[i]
        share, is_low = quick_exp(log_share), log_share < _LOG_HALF
        rest = _LEAST_REST if 1 - share < _LEAST_REST else 1 - share
        x, ratio = _upper_score(log_share if is_low else quick_log(rest))
        values[i] = -x if is_low else x
        derivatives[0, i] = ratio if is_low else ratio * share / rest
    return values, derivatives


class ScoreOfLog(PointwiseCallbackOp):
    """Φ⁻¹(F) as a function of log F, for an event whose complement need not be known as well."""

    kernel = _score_of_log

    def values(self, log_share: Any) -> pt.TensorVariable:
        """Compute the score with PyTensor's own operations."""
        is_low = log_share < _LOG_HALF
        log_rest = pt.log(_LEAST_REST - pt.expm1(log_share))
        x = _plain_upper_score(pt.switch(is_low, log_share, log_rest))
        return pt.switch(is_low, -x, x)
