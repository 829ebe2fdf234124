"""The bivariate density of the Smith and Brown-Resnick processes (Hüsler and Reiss 1989).

It is the density of u and v, the logs of two unit Fréchet values. With x₁ and x₂ = a/2 ± (v - u)/a,
their distribution function is exp(-V), where V = Φ(x₁) exp(-u) + Φ(x₂) exp(-v). So the density is
exp(-V - u - v) (Φ(x₁) Φ(x₂) + exp(u) φ(x₂) / a). Taking u ≤ v leaves only x₂ to reach a far tail.
"""

import numpy as np
import pytensor.tensor as pt

from pymc_composite._numerics.elementary import LOG_PEAK, mills_ratio, quick_exp, quick_log
from pymc_composite._numerics.jit import vectorised
from pymc_composite._pymc.kernel_op import PointwiseOp


@vectorised
def _brown_resnick(arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    given = np.ascontiguousarray(arguments)
    values, slopes = np.empty(given.shape[1]), np.empty(given.shape)
    for i in range(len(values)):
        first, second, a = given[0, i], given[1, i], given[2, i]
        swapped = second < first
        u, v = (second if swapped else first), (first if swapped else second)
        inverse = 1 / a
        x1, x2 = a / 2 + (v - u) * inverse, a / 2 - (v - u) * inverse
        log_density2 = LOG_PEAK - x2 * x2 / 2
        density1, density2 = quick_exp(LOG_PEAK - x1 * x1 / 2), quick_exp(log_density2)
        ratio2, in_tail = mills_ratio(abs(x2)), x2 < 0
        below1 = 1 - density1 * mills_ratio(x1)
        below2 = density2 * ratio2 if in_tail else 1 - density2 * ratio2
        # In the tail, φ(x₂) is taken out of both terms of the sum before it can underflow.
        scaled2 = ratio2 if in_tail else below2
        exponent = u if in_tail else u + log_density2
        lesser = quick_exp(-abs(exponent))
        apart = below1 * scaled2 * (lesser if exponent > 0 else 1.0)
        together = inverse * (1.0 if exponent > 0 else lesser)
        log_sum = quick_log(apart + together) + (exponent if exponent > 0 else 0.0)
        log_sum += log_density2 if in_tail else 0.0
        rate1, rate2 = quick_exp(-u), quick_exp(-v)
        values[i] = log_sum - below1 * rate1 - below2 * rate2 - u - v

        share = apart / (apart + together)
        hazard1, hazard2 = density1 / below1, (1.0 if in_tail else density2) / scaled2
        by_gap = share * (hazard1 - hazard2)
        by_u = below1 * rate1 - 1 + ((1 - share) * x1 - by_gap) * inverse
        by_v = below2 * rate2 - 1 + ((1 - share) * x2 + by_gap) * inverse
        by_a = share * (hazard1 * x2 + hazard2 * x1) - (1 - share) * (x1 * x2 + 1)
        slopes[0, i], slopes[1, i] = (by_v if swapped else by_u), (by_u if swapped else by_v)
        slopes[2, i] = by_a * inverse - density1 * rate1
    return values, slopes


class BrownResnickDensity(PointwiseOp):
    """The log density, of u, v and a."""

    kernel = _brown_resnick

    def values(
        self, u: pt.TensorVariable, v: pt.TensorVariable, a: pt.TensorVariable
    ) -> pt.TensorVariable:
        """Give it by PyTensor's own operations."""
        x1, x2 = a / 2 + (v - u) / a, a / 2 - (v - u) / a
        log_below1, log_below2 = _log_normal_cdf(x1), _log_normal_cdf(x2)
        together = u + LOG_PEAK - x2**2 / 2 - pt.log(a)
        apart = log_below1 + log_below2
        log_sum = apart + pt.softplus(together - apart)
        return log_sum - pt.exp(log_below1 - u) - pt.exp(log_below2 - v) - u - v


def _log_normal_cdf(x: pt.TensorVariable) -> pt.TensorVariable:
    size = pt.switch(x < 0, -x, x)
    log_tail = LOG_PEAK - x**2 / 2 + pt.log(mills_ratio.py_func(size))
    return pt.switch(x < 0, log_tail, pt.log1p(-pt.exp(log_tail)))
