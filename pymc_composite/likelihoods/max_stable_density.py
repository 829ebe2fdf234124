"""Pairs of maxima from a max-stable process: their log densities and their draws.

Each maximum is first transformed from its generalised extreme value (GEV) margin to a standard
Gumbel value, log(1 + shape (z - loc) / scale) / shape. Call the two values of a pair u and v.

For the Smith and Brown-Resnick processes (Hüsler and Reiss 1989), let a = √(2γ) for the
semivariogram γ, and let x₁ and x₂ be a/2 ± (v - u)/a. The distribution function is exp(-V), where
V = Φ(x₁) exp(-u) + Φ(x₂) exp(-v). So the density is

    exp(-V - u - v) (Φ(x₁) Φ(x₂) + exp(u) φ(x₂) / a).

Taking u ≤ v leaves only x₂ to reach a far tail. The extremal t and Schlather processes have the
same form, with Student's t in place of the normal.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_composite._numerics.elementary import LOG_PEAK, mills_ratio, quick_exp, quick_log
from pymc_composite._numerics.jit import vectorised
from pymc_composite._pymc.kernel_op import PointwiseOp
from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite.model.distributions import SitesRV, at_sites

# Below this, shape × value takes a series, whose derivative in the shape is accurate.
_SMALL = 1e-3
# From here down the log density is under -1e260, and would soon overflow.
_LOWEST = -600.0

# A draw looks at this many storms, and misses the one that matters with a chance under 2⁻²⁴.
_STORMS = 24
# Student's distribution function is held constant beyond this, where its argument rounds to 1.
_LARGEST_T = 1e7
# Interpolating between degrees of freedom this far apart keeps 10 digits, and 6 in the derivative.
_GRID_STEP = 2.0**-14


def to_gumbel(value: Any, loc: Any, scale: Any, shape: Any) -> tuple[Any, Any]:
    """Transform a GEV value to a standard Gumbel one, and compute the log of the Jacobian.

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
    """Transform a standard Gumbel value to the GEV value with the same quantile."""
    is_zero = pt.eq(shape, 0)
    warped = pt.expm1(shape * gumbel) / pt.switch(is_zero, 1.0, shape)
    return loc + scale * pt.switch(is_zero, gumbel, warped)


class MaxStableRV(SitesRV):
    """Pairs of maxima, given the pairs, the three GEV parameters by site, and the dependence."""

    term_axes = 1

    @staticmethod
    def gumbel_logp(u: Any, v: Any, *dependence: Any) -> pt.TensorVariable:
        """Compute the log density of a pair with standard Gumbel margins."""
        raise NotImplementedError

    @staticmethod
    def storms(rng: Any, size: tuple, *dependence: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw the size of a storm at one site, over its size at the site where it was met."""
        raise NotImplementedError

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw by extremal functions (Dombry, Engelke and Oesting 2016)."""
        pairs, margins, dependence = parameters[0], parameters[1:4], parameters[4:]
        size = (1 + _STORMS, replicates, pairs.shape[0])
        rng, waits = pt.random.exponential(size=size, rng=rng, return_next_rng=True)
        rng, ratios = cls.storms(rng, size, *dependence)
        first, peaks = 1 / waits[0], 1 / waits[1:].cumsum(axis=0)
        # A storm that would exceed the first site's maximum there cannot have happened.
        second = pt.maximum(first * ratios[0], (peaks * (peaks * ratios[1:] < first)).max(axis=0))
        ends = [
            from_gumbel(pt.log(z), *(at_sites(x, pairs[:, end]) for x in margins))
            for end, z in enumerate([first, second])
        ]
        return rng, pt.stack(ends, axis=-1)

    @classmethod
    def logp(cls, value: pt.TensorVariable, *parameters: Any) -> pt.TensorVariable:
        """Transform the margins, once for each site if the data allow, and score the pairs."""
        pairs, margins, dependence = parameters[0], parameters[1:4], parameters[4:]
        value = pt.atleast_Nd(value, n=3)
        maxima, sites, columns = _by_site(value, pairs)
        gumbel, log_slope = to_gumbel(maxima, *(at_sites(x, sites) for x in margins))
        # By pair and then by replicate, so that what is gathered lies together in memory.
        first, second, gumbel, log_slope = columns[:, 0], columns[:, 1], gumbel.T, log_slope.T
        terms = cls.gumbel_logp(gumbel[first], gumbel[second], *(x.T for x in dependence))
        terms += log_slope[first] + log_slope[second]
        return pt.switch(pt.isnan(value[..., 0] + value[..., 1]).T, 0, terms).T


def _by_site(value: pt.TensorVariable, pairs: pt.TensorVariable) -> tuple[Any, Any, Any]:
    """Return the values in columns, the site of each column, and the two columns of each pair."""
    data, ends = fixed_value(value), fixed_value(pairs)
    if data is not None and ends is not None:
        sites, columns = np.unique(ends, return_inverse=True)
        maxima = np.full((len(data), len(sites)), np.nan)
        np.fmax.at(maxima.T, columns, np.moveaxis(data, 0, -1))
        if ((maxima[:, columns] == data) | np.isnan(data)).all():
            return pt.constant(maxima), sites, columns
    columns = pt.arange(pairs.size).reshape((-1, 2))
    return value.reshape((value.shape[0], -1)), pairs.ravel(), columns


class BrownResnickRV(MaxStableRV):
    """Pairs from a Brown-Resnick or Smith process, whose dependence is the semivariogram."""

    name = "brown_resnick"
    _print_name = ("BrownResnickPair", "\\operatorname{BrownResnickPair}")

    @staticmethod
    def gumbel_logp(u: Any, v: Any, *dependence: Any) -> pt.TensorVariable:
        """Compute the log density of a pair with standard Gumbel margins."""
        (gamma,) = dependence
        a = pt.sqrt(2 * pt.switch(gamma <= 0, 1.0, gamma))
        return BrownResnickDensity().of(u, v, a) + pt.switch(gamma <= 0, -np.inf, 0.0)

    @staticmethod
    def storms(rng: Any, size: tuple, *dependence: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw log-normal ratios."""
        (gamma,) = dependence
        rng, noise = pt.random.normal(size=size, rng=rng, return_next_rng=True)
        return rng, pt.exp(pt.sqrt(2 * gamma) * noise - gamma)


class ExtremalTRV(MaxStableRV):
    """Pairs from an extremal t process, with a correlation and degrees of freedom (Opitz 2013)."""

    name = "extremal_t"
    _print_name = ("ExtremalTPair", "\\operatorname{ExtremalTPair}")

    @staticmethod
    def student_cdf(x: Any, nu: Any) -> pt.TensorVariable:
        """Compute Student's distribution function."""

        def exact(nu: Any) -> pt.TensorVariable:
            return pt.betainc(nu / 2, nu / 2, (1 + x / pt.sqrt(x**2 + nu)) / 2)

        if fixed_value(nu) is not None:
            return exact(nu)
        # JAX has no gradient of `betainc` in its shapes. A parabola through a fine grid has one.
        nearest = pt.round(nu / _GRID_STEP)
        below, at, above = (exact((nearest + i) * _GRID_STEP) for i in (-1, 0, 1))
        offset = nu / _GRID_STEP - nearest
        return at + offset * (above - below + offset * (above - 2 * at + below)) / 2

    @classmethod
    def gumbel_logp(cls, u: Any, v: Any, *dependence: Any) -> pt.TensorVariable:
        """Compute the log density, which has Brown-Resnick's form with Student's t in it."""
        corr, df = dependence
        is_invalid = (abs(corr) >= 1) | (df <= 0)
        corr, df = pt.switch(abs(corr) >= 1, 0.0, corr), pt.switch(df <= 0, 1.0, df)
        nu, (u, v) = df + 1, (pt.switch(u < v, *ends) for ends in ((u, v), (v, u)))
        steepness, log_ratio = pt.sqrt(nu / ((1 - corr) * (1 + corr))), (u - v) / df
        ratio = pt.exp(log_ratio)
        x1 = pt.minimum(steepness * (1 / pt.maximum(ratio, 1 / _LARGEST_T) - corr), _LARGEST_T)
        x2 = steepness * (ratio - corr)
        below1, below2 = cls.student_cdf(x1, nu), pt.maximum(cls.student_cdf(x2, nu), 1e-300)
        level = pt.gammaln((nu + 1) / 2) - pt.gammaln(nu / 2) - pt.log(np.pi * nu) / 2
        together = (
            level + pt.log(steepness / df) + u + log_ratio - (nu + 1) / 2 * pt.log1p(x2**2 / nu)
        )
        apart = pt.log(below1 * below2)
        log_sum = apart + pt.softplus(together - apart)
        terms = log_sum - below1 * pt.exp(-u) - below2 * pt.exp(-v) - u - v
        return terms + pt.switch(is_invalid, -np.inf, 0.0)

    @staticmethod
    def storms(rng: Any, size: tuple, *dependence: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw powers of Student's t."""
        corr, df = dependence
        rng, noise = pt.random.t(df + 1, size=size, rng=rng, return_next_rng=True)
        return rng, pt.maximum(corr + pt.sqrt((1 - corr**2) / (df + 1)) * noise, 0) ** df


class SchlatherRV(ExtremalTRV):
    """The extremal t with one degree of freedom."""

    name = "schlather"
    _print_name = ("SchlatherPair", "\\operatorname{SchlatherPair}")

    @staticmethod
    def student_cdf(x: Any, nu: Any) -> pt.TensorVariable:
        """Compute Student's distribution function in its closed form for `nu` = 2."""
        return (1 + x / pt.sqrt(x**2 + 2)) / 2


@vectorised
def _brown_resnick(arguments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    given = np.ascontiguousarray(arguments)
    values, derivatives = np.empty(given.shape[1]), np.empty(given.shape)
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
        derivatives[0, i], derivatives[1, i] = (
            (by_v if swapped else by_u),
            (by_u if swapped else by_v),
        )
        derivatives[2, i] = by_a * inverse - density1 * rate1
    return values, derivatives


class BrownResnickDensity(PointwiseOp):
    """The Brown-Resnick log density as a function of u, v and a, by a Numba kernel."""

    kernel = _brown_resnick

    def values(
        self, u: pt.TensorVariable, v: pt.TensorVariable, a: pt.TensorVariable
    ) -> pt.TensorVariable:
        """Compute the log density with PyTensor's own operations."""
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
