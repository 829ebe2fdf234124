"""A logarithm that the compiler can apply to several numbers at once, unlike the C library's."""

import numpy as np

from pymc_composite._support.jit import compiled

_ROOT_HALF = int(np.float64(np.sqrt(0.5)).view(np.int64))
_LOG_2 = float(np.log(2))


@compiled(inline="always", error_model="numpy")
def quick_log(x: float) -> float:
    """Give the log, to rounding error, of a number over 1e-307. Infinity and NaN pass through."""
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
