"""The log odds that each of PyMC's plain distributions gives to a value or less.

PyMC's `logcdf` says little of an upper tail, since it rounds to 0 there, and that of most counts
underflows in the lower tail too. `ODDS` has a formula for each family in which that matters. The
parameters are those of the family's random variable, in its order. Every formula has a finite value
and gradient outside the support, where the log odds are ±`CERTAIN`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_composite.likelihoods.bivariate_normal import LogInterval
from pymc_composite.likelihoods.margins.incomplete import (
    GAMMA_LIMIT,
    CountQuantiles,
    beta_odds,
    gamma_odds,
)
from pymc_composite.likelihoods.margins.scores import CERTAIN, ScoreOfOdds

type Formula = Callable[..., pt.TensorVariable]

# A larger shape is as good as infinite, and its log gamma function would lose the tail's digits.
_LARGEST_SHAPE = 1e7
_TINY = 1e-300  # keeps the log of a mean of 0 finite
_ENDLESS = 1e100


def normal_odds(score: Any) -> pt.TensorVariable:
    """Compute log Φ(z) - log(1 - Φ(z))."""
    return LogInterval().of(-_ENDLESS, score) - LogInterval().of(score, _ENDLESS)


def bounded(odds: Any, is_below: Any, is_above: Any = np.False_) -> pt.TensorVariable:
    """Replace the log odds of values that lie below all of the support, or at its top or above."""
    return pt.switch(is_below, -CERTAIN, pt.switch(is_above, CERTAIN, odds))


def _of_survival(log_survival: Any) -> pt.TensorVariable:
    return pt.log1mexp(log_survival) - log_survival


def _logit(p: Any) -> pt.TensorVariable:
    return pt.log(p) - pt.log(1 - p)


def _above(low: float, formula: Formula) -> Formula:
    """Extend a formula for values above `low` to all values."""
    return lambda x, *rest: bounded(formula(pt.switch(x > low, x, low + 1), *rest), x <= low)


def _in_unit_interval(formula: Formula) -> Formula:
    def odds(x: Any, *rest: Any) -> pt.TensorVariable:
        return bounded(formula(pt.switch((x > 0) & (x < 1), x, 0.5), *rest), x <= 0, x >= 1)

    return odds


def _as_nearly_poisson(size: Any, p: Any) -> tuple[Any, Any]:
    """Cap the size of a negative binomial, and find the logit that keeps its mean."""
    capped = pt.minimum(size, _LARGEST_SHAPE)
    return capped, pt.log(size / capped) - _logit(p)


def _binomial(x: Any, trials: Any, p: Any) -> pt.TensorVariable:
    is_inside = (x >= 0) & (x < trials)
    a, b = (pt.switch(is_inside, shape, 1.0) for shape in (x + 1, trials - x))
    return bounded(-beta_odds(a, b, _logit(p), is_count=True), x < 0, x >= trials)


def _student(x: Any, a: Any, b: Any, mu: Any, sigma: Any) -> pt.TensorVariable:
    a, b = (pt.minimum(shape, _LARGEST_SHAPE) for shape in (a, b))
    return beta_odds(a, b, 2 * pt.arcsinh((x - mu) / (sigma * pt.sqrt(a + b))))


def _half_normal(x: Any, loc: Any, sigma: Any) -> pt.TensorVariable:
    return _above(0, lambda z: gamma_odds(0.5, 2 * pt.log(z) - np.log(2)))((x - loc) / sigma)


def _pareto(x: Any, alpha: Any, least: Any) -> pt.TensorVariable:
    return _above(1, lambda ratio: _of_survival(-alpha * pt.log(ratio)))(x / least)


def _categorical(x: Any, p: Any) -> pt.TensorVariable:
    is_counted = pt.arange(p.shape[-1]) <= x[..., None]
    below, above = (p * is_counted).sum(axis=-1), (p * ~is_counted).sum(axis=-1)
    is_none, is_all = pt.eq(below, 0), pt.eq(above, 0)
    return bounded(pt.log(below + is_none) - pt.log(above + is_all), is_none, is_all)


def _by_summing(logp: Formula, place: int) -> Formula:
    """Sum the probabilities of a count whose parameter at `place` is its largest value."""

    def odds(x: Any, *parameters: Any) -> pt.TensorVariable:
        top = parameters[place][..., None]
        counts = pt.arange(top.max() + 1)
        logs = logp(pt.minimum(counts, top), *(p[..., None] for p in parameters))
        below, above = (
            pt.logsumexp(pt.switch(flags & (counts <= top), logs, -CERTAIN), axis=-1)
            for flags in (counts <= x[..., None], counts > x[..., None])
        )
        return pt.maximum(below, -CERTAIN) - above

    return odds


def _by_type(table: dict[Any, Formula]) -> dict[type, Formula]:
    return {family.rv_type: formula for family, formula in table.items()}


ODDS = _by_type(
    {
        pm.Bernoulli: lambda x, p: bounded(-_logit(p), x < 0, x >= 1),
        pm.Beta: _in_unit_interval(lambda x, a, b: beta_odds(a, b, _logit(x))),
        pm.BetaBinomial: _by_summing(pm.BetaBinomial.logp, 0),
        pm.Binomial: _binomial,
        pm.Categorical: _categorical,
        pm.DiscreteWeibull: _above(-1, lambda x, q, k: _of_survival((x + 1) ** k * pt.log(q))),
        pm.Exponential: _above(0, lambda x, mean: _of_survival(-x / mean)),
        pm.Gamma: _above(0, lambda x, a, scale: gamma_odds(a, pt.log(x / scale))),
        pm.Geometric: _above(0, lambda x, p: _of_survival(x * pt.log(1 - p))),
        pm.HalfNormal: _half_normal,
        pm.HyperGeometric: _by_summing(pm.HyperGeometric.logp, 2),
        pm.InverseGamma: _above(0, lambda x, a, scale: -gamma_odds(a, pt.log(scale / x))),
        pm.Kumaraswamy: _in_unit_interval(lambda x, a, b: _of_survival(b * pt.log1p(-(x**a)))),
        pm.LogNormal: _above(0, lambda x, mu, sigma: normal_odds((pt.log(x) - mu) / sigma)),
        pm.Logistic: lambda x, mu, scale: (x - mu) / scale,
        pm.Moyal: lambda x, mu, sigma: -gamma_odds(0.5, (mu - x) / sigma - np.log(2)),
        pm.NegativeBinomial: _above(
            -1, lambda x, *p: -beta_odds(x + 1, *_as_nearly_poisson(*p), is_count=True)
        ),
        pm.Normal: lambda x, mu, sigma: normal_odds((x - mu) / sigma),
        pm.Pareto: _pareto,
        pm.Poisson: _above(-1, lambda x, mu: -gamma_odds(x + 1, pt.log(mu + _TINY), is_count=True)),
        pm.SkewStudentT: _student,
        pm.StudentT: lambda x, nu, mu, sigma: _student(x, nu / 2, nu / 2, mu, sigma),
        pm.Weibull: _above(0, lambda x, k, scale: _of_survival(-((x / scale) ** k))),
    }
)

# Normal scores that need no detour through the log odds.
SCORES = _by_type(
    {
        pm.LogNormal: lambda x, mu, sigma: (pt.log(x) - mu) / sigma,
        pm.Normal: lambda x, mu, sigma: (x - mu) / sigma,
    }
)

# The least value that has the given log odds or more, where PyMC has no `icdf` that serves.
QUANTILES = _by_type(
    {
        pm.Bernoulli: lambda odds, p: 1.0 * (odds > -_logit(p)),
        pm.Binomial: lambda odds, trials, p: CountQuantiles().of(odds, trials, _logit(p), 1),
        pm.Categorical: lambda odds, p: (
            (p.cumsum(axis=-1)[..., :-1] < pt.sigmoid(odds)[..., None]).sum(axis=-1) * 1.0
        ),
        pm.LogNormal: lambda odds, mu, sigma: pt.exp(mu + sigma * ScoreOfOdds().of(odds)),
        pm.NegativeBinomial: lambda odds, *p: CountQuantiles().of(odds, *_as_nearly_poisson(*p), 0),
        pm.Normal: lambda odds, mu, sigma: mu + sigma * ScoreOfOdds().of(odds),
        pm.Poisson: lambda odds, mu: CountQuantiles().of(
            odds, GAMMA_LIMIT, pt.log(mu) - np.log(GAMMA_LIMIT), 0
        ),
    }
)
