"""The logarithm, the exponential and the normal Mills ratio, in forms that vectorise.

A loop that calls the C library's `log`, `exp` or `erfc` handles one number at a time. These
versions are plain arithmetic, so LLVM can use SIMD instructions on the loops of pairwise
likelihoods that call them. Each reduces its argument to a short interval, and sums a polynomial:

- log x = k log 2 + 2 artanh((m - 1) / (m + 1)), where x = 2ᵏ m and √½ ≤ m < √2.
- exp x = 2ᵏ exp r, where r = x - k log 2, by the Taylor series of exp r.
- (1 - Φ(x)) / φ(x) = P(t) / (x + 5), where t = (x - 5) / (x + 5) and P is a Chebyshev interpolant.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from pymc_composite._numerics.jit import inlined

_ROOT_HALF = int(np.float64(np.sqrt(0.5)).view(np.int64))
_LOG_2 = float(np.log(2))
# In two parts, of which the first can be multiplied by an exponent without rounding.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest whole number in the last bits
_EXP_SERIES = np.array([1 / math.factorial(k) for k in range(13)])
_MILLS_CENTRE = 5.0
LOG_2_PI = math.log(2 * math.pi)
LOG_PEAK = -LOG_2_PI / 2  # of the standard normal density


def _mills_on_interval(t: Any) -> Any:
    x = _MILLS_CENTRE * (1 + t) / (1 - t)
    return (x + _MILLS_CENTRE) * np.sqrt(np.pi / 2) * special.erfcx(x / np.sqrt(2))


_MILLS_SERIES = chebyshev.cheb2poly(chebyshev.chebinterpolate(_mills_on_interval, 21))


@inlined
def quick_log(x: float) -> float:
    """Compute log x to rounding error, for x over 1e-307. Infinity and NaN pass through."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _ROOT_HALF) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)  # from √½ to √2
    s = (mantissa - 1) / (mantissa + 1)
    # The log of the mantissa is 2 artanh(s), and nine terms of that series suffice.
    a = s * s
    b = a * a
    low = 1 + a * (1 / 3) + b * (1 / 5 + a * (1 / 7))
    high = 1 / 9 + a * (1 / 11) + b * (1 / 13 + a * (1 / 15) + b * (1 / 17))
    value = _LOG_2 * np.int32(exponent) + 2 * s * (low + b * b * high)
    return value if x < np.inf else x


@inlined
def quick_exp(x: float) -> float:
    """Compute exp x to rounding error, for x under 709. Below -708 the result is 0."""
    rounded = x * (1 / _LOG_2) + _ROUNDER
    exponent = rounded - _ROUNDER
    r = x - exponent * _LOG_2_HIGH - exponent * _LOG_2_LOW
    c, a = _EXP_SERIES, r * r
    b = a * a
    low = c[0] + r * c[1] + a * (c[2] + r * c[3])
    middle = c[4] + r * c[5] + a * (c[6] + r * c[7])
    high = c[8] + r * c[9] + a * (c[10] + r * c[11]) + b * c[12]
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    value = (low + b * (middle + b * high)) * power
    return 0.0 if x < -708 else value


@inlined
def mills_ratio(x: float) -> float:
    """Compute (1 - Φ(x)) / φ(x) of the standard normal, for a finite x of 0 or more."""
    inverse = 1 / (x + _MILLS_CENTRE)
    t = (x - _MILLS_CENTRE) * inverse
    c, a = _MILLS_SERIES, t * t
    # Written out, since a loop here would keep the caller's loop from being vectorised.
    even = c[10] + a * (c[12] + a * (c[14] + a * (c[16] + a * (c[18] + a * c[20]))))
    even = c[0] + a * (c[2] + a * (c[4] + a * (c[6] + a * (c[8] + a * even))))
    odd = c[11] + a * (c[13] + a * (c[15] + a * (c[17] + a * (c[19] + a * c[21]))))
    odd = c[1] + a * (c[3] + a * (c[5] + a * (c[7] + a * (c[9] + a * odd))))
    return (even + t * odd) * inverse
