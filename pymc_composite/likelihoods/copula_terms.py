"""The terms of a Gaussian copula's pairwise likelihood, from each value's normal scores.

A value y with a density becomes the point z = Φ⁻¹F(y). An atom, such as a count, becomes the
interval from a = Φ⁻¹F(y⁻) to b = Φ⁻¹F(y). With s² = 1 - ρ², and P the probability of an interval,
a pair's log[f(y₁, y₂) / (f(y₁) f(y₂))] is

| Pair | Term |
|---|---|
| two points | -log s - (ρ²(z₁² + z₂²) - 2ρz₁z₂) / (2s²) |
| a point and an atom | log[Φ((b₂ - ρz₁)/s) - Φ((a₂ - ρz₁)/s)] - log P₂ |
| two atoms | log of their rectangle under the bivariate normal - log P₁ - log P₂ |

Each P is taken from the same scores as its numerator, so that their rounding errors cancel. A
binary value's interval is a half-line, and two of those make an orthant, which is far quicker.

Arrays here have sites, or pairs, along their first axis, and any replicates along the second.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_composite._pymc.kernel_op import PointwiseCallbackOp
from pymc_composite._pymc.symbolic import is_discrete
from pymc_composite.likelihoods.bivariate_normal import FAR, LogInterval, LogOrthant, LogRectangle
from pymc_composite.likelihoods.margins.families import Margin, Parameters
from pymc_composite.likelihoods.margins.scores import ScoreOfLog

type Kind = Literal["point", "binary", "interval", "either"]

# Added to each interval, so that one whose ends have rounded to the same score is not empty.
_LEAST_WIDTH = 1e-8


class _LogRectangle(PointwiseCallbackOp, LogRectangle):
    """`LogRectangle`, which JAX calls as it does the margins' kernels."""


class Ends(NamedTuple):
    """What the pairs need to know of some values. A point lies at `high`."""

    logp: Any
    low: Any
    high: Any
    log_mass: Any  # of the interval, and 0 for a point
    is_atom: Any
    # A binary value is the half-line below `reach`, on an axis that points the way of `sign`.
    reach: Any
    sign: Any

    def at(self, sites: np.ndarray) -> Self:
        """Select some sites."""
        return type(self)(*(x[sites] for x in self))


def ends_of(margin: Margin, value: Any, parameters: Parameters) -> tuple[Kind, Ends]:
    """Compute the log densities and the scores of values that have one margin."""
    logp, zeros = margin.logp(value, parameters), pt.zeros_like(value, dtype="float64")
    if margin.is_whole and not is_discrete(value):  # beside continuous columns, in a `pm.Data`
        logp = pt.switch(pt.eq(value, pt.floor(value)), logp, -np.inf)
    if isinstance(getattr(margin, "op", None), pm.Bernoulli.rv_type):
        reach, is_one = ScoreOfLog().of(logp), pt.eq(value, 1)
        low, high = pt.switch(is_one, -reach, -2 * FAR), pt.switch(is_one, 2 * FAR, reach)
        return "binary", Ends(logp, low, high, logp, zeros + 1, reach, 1.0 - 2 * is_one)
    high, is_atom = margin.score(value, parameters), margin.is_atom(value, parameters)
    if is_atom is False:
        return "point", Ends(logp, zeros, high, zeros, zeros, zeros, zeros)
    low = margin.score(value, parameters, strict=True) - _LEAST_WIDTH
    if is_atom is True:
        return "interval", Ends(
            logp, low, high, LogInterval().of(low, high), zeros + 1, zeros, zeros
        )
    low = pt.switch(is_atom, low, high - 1)
    log_mass = pt.switch(is_atom, LogInterval().of(low, high), 0.0)
    return "either", Ends(logp, low, high, log_mass, zeros + is_atom, zeros, zeros)


def log_joint(kinds: Sequence[Kind], one: Ends, other: Ends, corr: Any) -> pt.TensorVariable:
    """Compute the term of each pair, before the `log_mass` of its two values is taken off."""
    match kinds:
        case "binary", "binary":
            return LogOrthant().of(one.reach, other.reach, one.sign * other.sign * corr)
        case "point", "point":
            return _two_points(one.high, other.high, corr)
        case "point", "binary" | "interval":
            return _point_and_atom(one.high, other, corr)
        case "binary" | "interval", "point":
            return _point_and_atom(other.high, one, corr)
        case "either", _:
            cases = (
                log_joint([kind, kinds[1]], one, other, corr) for kind in ("interval", "point")
            )
            return pt.switch(one.is_atom, *cases)
        case _, "either":
            return log_joint(kinds[::-1], other, one, corr)
    return _LogRectangle().of(one.low, one.high, other.low, other.high, corr)


def _two_points(x: Any, y: Any, corr: Any) -> pt.TensorVariable:
    gap = (1 - corr) * (1 + corr)
    return corr / gap * (x * y - corr / 2 * (x**2 + y**2)) - pt.log(gap) / 2


def _point_and_atom(point: Any, atom: Ends, corr: Any) -> pt.TensorVariable:
    scale = 1 / pt.sqrt((1 - corr) * (1 + corr))
    return LogInterval().of((atom.low - corr * point) * scale, (atom.high - corr * point) * scale)


@dataclass(frozen=True)
class PairedValues:
    """The values at all sites, and the pairs among them."""

    ends: Ends
    kinds: np.ndarray  # of each site
    pairs: np.ndarray
    present: np.ndarray  # whether each value was observed

    @property
    def weights(self) -> np.ndarray:
        """One over the larger number of partners of a pair's two values, or 0 if one is missing."""
        first, second = self.pairs.T
        is_whole = self.present[first] & self.present[second]
        partners = self._by_site(1.0 * is_whole)
        return is_whole / np.maximum(np.maximum(partners[first], partners[second]), 1)

    def own_terms(self) -> pt.TensorVariable:
        """Compute each value's log density, less what its pairs' denominators take from it."""
        terms = self.ends.logp - self._by_site(self.weights) * self.ends.log_mass
        return terms if self.present.all() else pt.switch(self.present, terms, 0.0)

    def pair_terms(self, corr: Any) -> Iterator[tuple[np.ndarray, pt.TensorVariable]]:
        """Yield the positions of the pairs of each kind, and their unweighted `log_joint`."""
        ends, (first, second) = self.ends, self.pairs.T
        if not self.present.all():
            fills = {"low": -1.0, "high": 0.0, "reach": 0.0}
            harmless = {k: pt.switch(self.present, getattr(ends, k), x) for k, x in fills.items()}
            ends = ends._replace(**harmless)
        for kinds in itertools.product(np.unique(self.kinds).tolist(), repeat=2):
            own = np.flatnonzero((self.kinds[first] == kinds[0]) & (self.kinds[second] == kinds[1]))
            if len(own):
                theirs = corr if corr.broadcastable[0] or len(own) == len(first) else corr[own]
                yield own, log_joint(kinds, ends.at(first[own]), ends.at(second[own]), theirs)

    def _by_site(self, by_pair: np.ndarray) -> np.ndarray:
        total = np.zeros(self.present.shape)
        for sites in self.pairs.T:
            np.add.at(total, sites, by_pair)
        return total
