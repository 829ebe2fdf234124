"""A margin as a family of distributions, apart from its parameters.

`read_margin` splits an unnamed PyMC distribution into a `Margin` and the tensors that are its
parameters. Those become inputs of the copula's own random variable, so that calibration, `pm.do`
and `pm.Data` reach them as they reach any distribution's. Mixed, censored and truncated margins are
built from their parts, since PyMC's `logcdf` of the whole would lose the parts' tails.

A value either has a density or is an *atom*, with a probability of its own. A hurdle or censored
margin has values of both sorts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import TruncatedNormalRV
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.tensor.random.op import RandomVariable

from pymc_composite._pymc.symbolic import fixed_value, is_discrete
from pymc_composite._pymc.upstream import HurdleRV
from pymc_composite.likelihoods.margins.formulas import ODDS, QUANTILES, SCORES, bounded
from pymc_composite.likelihoods.margins.scores import CERTAIN, ScoreOfOdds

type Parameters = Sequence[pt.TensorVariable]

# A search for a quantile halves the range of its inverse hyperbolic sine so many times.
_WIDEST, _HALVINGS = 64.0, 64
# A log density under this may stand in for a tail that has been rounded away.
_REMOTE = -30.0


@dataclass(frozen=True)
class Margin:
    """A family of distributions of one number. Its methods are elementwise."""

    count: int  # of its parameters
    is_whole: bool  # whether it takes whole numbers only

    def logp(self, value: Any, parameters: Parameters) -> pt.TensorVariable:
        """Compute the log probability of an atom, or else the log density."""
        raise NotImplementedError

    def odds(self, value: Any, parameters: Parameters, strict: bool = False) -> pt.TensorVariable:
        """Compute the log odds of this value or less or, if `strict`, of less."""
        raise NotImplementedError

    def is_atom(self, value: Any, parameters: Parameters) -> Any:
        """Flag the values that are atoms. The result is a plain bool if all are alike."""
        return self.is_whole

    def score(self, value: Any, parameters: Parameters, strict: bool = False) -> pt.TensorVariable:
        """Compute Φ⁻¹ of the distribution function at the value or, if `strict`, just under it."""
        return ScoreOfOdds().of(self.odds(value, parameters, strict))

    def quantile(self, odds: Any, parameters: Parameters) -> pt.TensorVariable:
        """Find the least value that has these log odds or more, by bisection."""

        def at(x: Any) -> pt.TensorVariable:
            return pt.floor(pt.sinh(x)) if self.is_whole else pt.sinh(x)

        def halve(width: Any, high: Any, target: Any, *own: Any) -> Any:
            return pt.switch(self.odds(at(high - width), own) < target, high, high - width)

        widths = _WIDEST * 0.5 ** np.arange(_HALVINGS)
        start = pt.full_like(odds + self.odds(pt.zeros(()), parameters), _WIDEST)
        rest = [odds, *parameters]
        return at(pytensor.scan(halve, widths, start, rest, return_updates=False)[-1])


@dataclass(frozen=True)
class PlainMargin(Margin):
    """One of PyMC's own families, or a custom one."""

    op: Any
    is_guarded: bool = False  # whether values outside the support must keep a finite gradient

    def dist(self, parameters: Parameters) -> pt.TensorVariable:
        """Rebuild the distribution."""
        if isinstance(self.op, RandomVariable):
            return self.op.make_node(pt.random.shared_rng(seed=0), None, *parameters).outputs[1]
        return self.op.rebuild_rv(*parameters, size=None)

    def logp(self, value: Any, parameters: Parameters) -> pt.TensorVariable:
        """Ask PyMC."""
        if self.is_guarded:
            return _where_finite(self._logp, value, parameters)[0]
        return self._logp(value, parameters)

    def odds(self, value: Any, parameters: Parameters, strict: bool = False) -> pt.TensorVariable:
        """Use the family's formula if there is one, and otherwise PyMC's `logcdf`."""
        if self.is_whole:
            value = pt.ceil(value) - 1 if strict else pt.floor(value)
        if formula := ODDS.get(type(self.op)):
            return formula(value, *parameters)
        exact, is_exact = _where_finite(self._odds_by_pymc, value, parameters)
        # Where `logcdf` has rounded to 0 or underflowed, the density is the tail's leading term.
        is_upper = pm.logcdf(self.dist(parameters), value) > -1
        tail = _where_finite(self._logp, value + is_upper if self.is_whole else value, parameters)[
            0
        ]
        tail = tail if self.is_whole else pt.switch(tail < _REMOTE, tail, -CERTAIN)
        return pt.switch(is_exact, exact, pt.switch(is_upper, -tail, tail))

    def score(self, value: Any, parameters: Parameters, strict: bool = False) -> pt.TensorVariable:
        """Standardise a normal value directly."""
        formula = SCORES.get(type(self.op))
        return formula(value, *parameters) if formula else super().score(value, parameters, strict)

    def quantile(self, odds: Any, parameters: Parameters) -> pt.TensorVariable:
        """Use the family's formula, or PyMC's `icdf`, or else bisection."""
        if formula := QUANTILES.get(type(self.op)):
            return formula(odds, *parameters)
        try:
            return pm.icdf(self.dist(parameters), pt.sigmoid(odds)).astype("float64")
        except NotImplementedError:
            return super().quantile(odds, parameters)

    def _logp(self, value: Any, parameters: Parameters) -> pt.TensorVariable:
        dist = self.dist(parameters)
        return pm.logp(dist, value.astype(dist.dtype))

    def _odds_by_pymc(self, value: Any, parameters: Parameters) -> pt.TensorVariable:
        dist = self.dist(parameters)
        return pm.logcdf(dist, value) - pm.logccdf(dist, value)


@dataclass(frozen=True)
class PointMargin(Margin):
    """All the probability on one value."""

    def logp(self, value: Any, parameters: Parameters) -> pt.TensorVariable:
        """Return 0 at that value."""
        return pt.switch(pt.eq(value, parameters[0]), 0.0, -np.inf)

    def odds(self, value: Any, parameters: Parameters, strict: bool = False) -> pt.TensorVariable:
        """Compare with that value."""
        return bounded(CERTAIN, value <= parameters[0] if strict else value < parameters[0])

    def is_atom(self, value: Any, parameters: Parameters) -> Any:
        """Flag that value."""
        return self.is_whole or pt.eq(value, parameters[0])

    def quantile(self, odds: Any, parameters: Parameters) -> pt.TensorVariable:
        """Return that value."""
        return parameters[0] + pt.zeros_like(odds)


@dataclass(frozen=True)
class MixedMargin(Margin):
    """A mixture, a hurdle or an inflated count. The parameters are the weights, then the parts'.

    A single part holds all the components along its last axis.
    """

    parts: tuple[Margin, ...]

    def logp(self, value: Any, parameters: Parameters) -> pt.TensorVariable:
        """Sum over the components. At an atom, those that have only a density there add nothing."""
        logs, weights = self._each("logp", value, parameters), parameters[0]
        if not isinstance(is_atom := self.is_atom(value, parameters), bool):
            is_counted = pt.eq(self._each("is_atom", value, parameters), is_atom[..., None])
            logs = pt.switch(is_counted, logs, -np.inf)
        total = pt.logsumexp(pt.log(weights) + pt.maximum(logs, -CERTAIN), axis=-1)
        is_valid = pt.all(weights >= 0), pt.isclose(weights.sum(axis=-1), 1)
        total = pt.switch(total < -CERTAIN / 2, -np.inf, total)
        return check_parameters(total, *is_valid, msg="0 <= weights, sum(weights) == 1")

    def odds(self, value: Any, parameters: Parameters, strict: bool = False) -> pt.TensorVariable:
        """Sum each of the two tails over the components."""
        each, logs = self._each("odds", value, parameters, strict), pt.log(parameters[0])
        below, above = (pt.logsumexp(logs - pt.softplus(x), axis=-1) for x in (-each, each))
        return below - above

    def is_atom(self, value: Any, parameters: Parameters) -> Any:
        """Flag the atoms of any component."""
        if self.is_whole or all(
            part.is_atom(value, own) is False for part, own in self._split(parameters)
        ):
            return self.is_whole
        return self._each("is_atom", value, parameters).any(axis=-1)

    def quantile(self, odds: Any, parameters: Parameters) -> pt.TensorVariable:
        """Read the quantiles of a point and one other part from that part's own."""
        if len(self.parts) != 2 or not isinstance(self.parts[0], PointMargin):
            return super().quantile(odds, parameters)
        (_, (point,)), (part, own) = self._split(parameters)
        share, bounds = parameters[0][..., 1], []
        # The point lies between the quantiles that the part has with its mass below and above.
        for sign in -1, 1:
            level = pt.sigmoid(sign * odds) / share
            within = pt.switch(level < 1, sign * (pt.log(level) - pt.log1p(-level)), 0.0)
            bounds.append(pt.switch(level < 1, part.quantile(within, own), sign * np.inf))
        return pt.clip(point, *bounds)

    def _split(self, parameters: Parameters) -> list[tuple[Margin, Parameters]]:
        return list(zip(self.parts, by_margin(self.parts, parameters[1:]), strict=True))

    def _each(self, method: str, value: Any, parameters: Parameters, *more: Any) -> Any:
        """Apply a method of each component, and list the results along a last axis."""
        if len(self.parts) == 1:
            return getattr(self.parts[0], method)(value[..., None], parameters[1:], *more)
        found = [getattr(part, method)(value, own, *more) for part, own in self._split(parameters)]
        tensors = (pt.as_tensor(np.bool_(x) if isinstance(x, bool) else x) for x in found)
        return pt.stack(pt.broadcast_arrays(*tensors), axis=-1)


@dataclass(frozen=True)
class CensoredMargin(Margin):
    """Values beyond two limits are moved to them. The limits are the first two parameters."""

    base: Margin

    def logp(self, value: Any, parameters: Parameters) -> pt.TensorVariable:
        """Put each tail's probability on its limit."""
        low, high, *own = parameters
        below = -pt.softplus(-self.base.odds(value, own))
        above = -pt.softplus(self.base.odds(value, own, strict=True))
        inside = pt.switch(pt.eq(value, high), above, self.base.logp(value, own))
        inside = pt.switch(pt.eq(value, low), below, inside)
        return pt.switch((value < low) | (value > high), -np.inf, inside)

    def odds(self, value: Any, parameters: Parameters, strict: bool = False) -> pt.TensorVariable:
        """Keep the base's log odds between the limits."""
        low, high, *own = parameters
        beyond = (value <= low, value > high) if strict else (value < low, value >= high)
        return bounded(self.base.odds(value, own, strict), *beyond)

    def is_atom(self, value: Any, parameters: Parameters) -> Any:
        """Flag the limits, and the base's own atoms."""
        low, high, *own = parameters
        at_limit = pt.eq(value, low) | pt.eq(value, high)
        is_atom = self.base.is_atom(value, own)
        return at_limit if is_atom is False else is_atom is True or at_limit | is_atom

    def quantile(self, odds: Any, parameters: Parameters) -> pt.TensorVariable:
        """Clip the base's quantile."""
        return pt.clip(self.base.quantile(odds, parameters[2:]), *parameters[:2])


@dataclass(frozen=True)
class TruncatedMargin(Margin):
    """Values beyond two limits do not occur. The limits are the first two parameters."""

    base: Margin
    is_open: tuple[bool, bool]  # whether each limit is known to be infinite

    def logp(self, value: Any, parameters: Parameters) -> pt.TensorVariable:
        """Divide by the probability between the limits."""
        low, high, *own = parameters
        inside = self.base.logp(value, own) - _log_between(*self._ends(parameters))
        return pt.switch((value < low) | (value > high), -np.inf, inside)

    def odds(self, value: Any, parameters: Parameters, strict: bool = False) -> pt.TensorVariable:
        """Compare the probabilities between the value and each limit."""
        low, high, *own = parameters
        (first, last), at = self._ends(parameters), self.base.odds(value, own, strict)
        top = value - 1 if strict and self.is_whole else value
        is_below = (top < low if self.is_whole else top <= low) | (at <= first)
        odds = _log_between(first, at) - _log_between(at, last)
        return bounded(odds, is_below, (top >= high) | (at >= last))

    def quantile(self, odds: Any, parameters: Parameters) -> pt.TensorVariable:
        """Take the base's quantile at that share of the way between the limits."""
        first, last = self._ends(parameters)
        mass = _log_between(first, last)
        below = pt.logaddexp(-pt.softplus(-first), mass - pt.softplus(-odds))
        above = pt.logaddexp(-pt.softplus(last), mass - pt.softplus(odds))
        return pt.clip(self.base.quantile(below - above, parameters[2:]), *parameters[:2])

    def _ends(self, parameters: Parameters) -> list[Any]:
        """Compute the base's log odds just under the lower limit, and at the upper one."""
        ends = []
        for limit, sign, is_open in zip(parameters[:2], (-1, 1), self.is_open, strict=True):
            at = self.base.odds(pt.switch(pt.isinf(limit), 0.0, limit), parameters[2:], sign < 0)
            ends.append(pt.switch(np.True_ if is_open else pt.isinf(limit), sign * CERTAIN, at))
        return ends


def read_margin(dist: pt.TensorVariable) -> tuple[Margin, list[pt.TensorVariable]]:
    """Split an unnamed distribution of one number into its family and its parameters.

    Raises NotImplementedError, with the name of the family, if one lacks a `logcdf`.
    """
    node, op, is_whole = dist.owner, dist.owner.op, is_discrete(dist)
    if isinstance(op, MixtureRV | HurdleRV):
        parts, each = zip(*map(read_margin, node.inputs[2:]), strict=True)
        parameters = [node.inputs[1], *(x for own in each for x in own)]
        return MixedMargin(len(parameters), is_whole, tuple(map(_guarded, parts))), parameters
    if isinstance(op, DiracDeltaRV):
        return PointMargin(1, is_whole), [node.inputs[-1]]
    if isinstance(op, CensoredRV):
        base, own = read_margin(node.inputs[0])
        return CensoredMargin(2 + len(own), base.is_whole, base), [*node.inputs[1:], *own]
    if isinstance(op, TruncatedRV | TruncatedNormalRV):
        *inputs, low, high = node.inputs
        base, own = read_margin(
            op.base_rv_op.make_node(*inputs).default_output()
            if isinstance(op, TruncatedRV)
            else pm.Normal.dist(*inputs[2:])
        )
        is_open = _is_infinite(low), _is_infinite(high)
        return TruncatedMargin(2 + len(own), is_whole, base, is_open), [low, high, *own]
    parameters = [_without_padding(x) for x in op.dist_params(node)]
    margin = PlainMargin(len(parameters), is_whole, op)
    try:
        if isinstance(op, pm.Flat.rv_type | pm.HalfFlat.rv_type):
            raise NotImplementedError
        margin.odds(pt.vector()[0], [x.type() for x in parameters])
    except NotImplementedError as error:
        raise NotImplementedError(getattr(op, "name", None) or type(op).__name__) from error
    return margin, parameters


def by_margin(margins: Sequence[Margin], parameters: Parameters) -> list[Parameters]:
    """Split a list of the parameters of several margins into one for each."""
    ends = np.cumsum([margin.count for margin in margins])
    return [parameters[end - margin.count : end] for margin, end in zip(margins, ends, strict=True)]


def _is_infinite(limit: pt.TensorVariable) -> bool:
    value = fixed_value(limit)
    return value is not None and bool(np.isinf(value).all())


def _without_padding(parameter: pt.TensorVariable) -> pt.TensorVariable:
    """Drop the leading axes that PyTensor adds, which would hide the parameter from rewrites."""
    is_padded = parameter.owner and getattr(parameter.owner.op, "is_left_expand_dims", False)
    return parameter.owner.inputs[0] if is_padded else parameter


def _guarded(margin: Margin) -> Margin:
    """Prepare a continuous component for values that only the other components can take."""
    if isinstance(margin, PlainMargin):
        return replace(margin, is_guarded=not margin.is_whole)
    if isinstance(margin, CensoredMargin | TruncatedMargin):
        return replace(margin, base=_guarded(margin.base))
    return margin


def _log_between(low: Any, high: Any) -> pt.TensorVariable:
    """Compute log(F₂ - F₁) from two log odds, as F₂ (1 - F₁) (1 - odds₁ / odds₂)."""
    gap = pt.switch(low < high, low - high, -1.0)
    return pt.log1mexp(gap) - pt.softplus(-high) - pt.softplus(low)


def _where_finite(function: Callable, value: Any, parameters: Parameters) -> tuple[Any, Any]:
    """Evaluate a function, with -`CERTAIN` and no gradient where it is not finite. Flag the rest.

    A switch on the result alone would leave NaN in the gradient, so the arguments are switched too.
    """
    is_finite = abs(function(value, parameters)) < np.inf

    def guarded(x: Any) -> Any:
        if is_discrete(x) or fixed_value(x) is not None:
            return x
        # JAX would ignore `stop_gradient`, but no backend differentiates a rounding.
        return pt.switch(is_finite, x, pt.ceil(x * 2.0**200) * 2.0**-200)

    found = function(guarded(value), list(map(guarded, parameters)))
    return pt.switch(is_finite, found, -CERTAIN), is_finite
