"""Pairs of maxima as random variables: their densities, and their draws."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite.likelihoods.brown_resnick import BrownResnickDensity
from pymc_composite.likelihoods.gev import from_gumbel, to_gumbel
from pymc_composite.model.sites_variable import SitesRV, at_sites

# A draw looks at this many storms, and misses the one that matters with a chance under 2⁻²⁴.
_STORMS = 24
# Student's distribution function is taken as level from here on, where its argument rounds to 1.
_LARGEST_T = 1e7
# Interpolating between degrees of freedom this far apart is right to 10 digits, and its slope to 6.
_GRID_STEP = 2.0**-14


class MaxStableRV(SitesRV):
    """Its parameters are the pairs, the three margins by site, and the dependence by pair."""

    term_axes = 1

    @staticmethod
    def gumbel_logp(u: Any, v: Any, *dependence: Any) -> pt.TensorVariable:
        """Give the log density of a pair with standard Gumbel margins."""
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
    """Give the values in columns, the site of each column, and the two columns of each pair."""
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
    """Its dependence is the semivariogram."""

    name = "brown_resnick"
    _print_name = ("BrownResnickPair", "\\operatorname{BrownResnickPair}")

    @staticmethod
    def gumbel_logp(u: Any, v: Any, *dependence: Any) -> pt.TensorVariable:
        """Give the log density."""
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
    """Its dependence is the correlation and the degrees of freedom (Opitz 2013)."""

    name = "extremal_t"
    _print_name = ("ExtremalTPair", "\\operatorname{ExtremalTPair}")

    @staticmethod
    def student_cdf(x: Any, nu: Any) -> pt.TensorVariable:
        """Give Student's distribution function."""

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
        """Give the log density, of the same form as Brown-Resnick's with Student's t in it."""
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
        """Give it in the closed form that it has for two degrees of freedom."""
        return (1 + x / pt.sqrt(x**2 + 2)) / 2
