"""Between the generalised extreme value distribution and the standard Gumbel, through shape 0."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

# Below this, shape × value takes a series, whose slope in the shape does not cancel.
_SMALL = 1e-3
# From here down the log density is under -1e260, and would soon overflow.
_LOWEST = -600.0


def to_gumbel(value: Any, loc: Any, scale: Any, shape: Any) -> tuple[Any, Any]:
    """Give the standard Gumbel value, and the log of its slope in `value`.

    Outside the support the first is 0 and the second -inf, so that gradients stay finite. A missing
    `value` is taken as `loc`.
    """
    is_invalid, is_missing = scale <= 0, pt.isnan(value)
    scale = pt.switch(is_invalid, 1.0, scale)
    standard = pt.switch(is_missing, 0.0, value - loc) / scale
    t = shape * standard
    is_outside, is_small = t <= -1, abs(t) < _SMALL
    small = pt.switch(is_small, t, 0.0)
    series = standard * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    exact = pt.log1p(pt.switch(is_outside, 0.0, t)) / pt.switch(is_small, 1.0, shape)
    gumbel = pt.switch(is_small, series, exact)
    is_impossible = is_invalid | is_outside | (gumbel < _LOWEST)
    log_slope = pt.switch(is_impossible, -np.inf, -pt.log(scale) - shape * gumbel)
    return pt.switch(is_impossible, 0.0, gumbel), log_slope


def from_gumbel(gumbel: Any, loc: Any, scale: Any, shape: Any) -> pt.TensorVariable:
    """Give the value that has the same quantile."""
    is_zero = pt.eq(shape, 0)
    bent = pt.expm1(shape * gumbel) / pt.switch(is_zero, 1.0, shape)
    return loc + scale * pt.switch(is_zero, gumbel, bent)
