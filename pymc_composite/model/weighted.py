"""A random variable that draws from p(z), but whose log density is w log p(z).

This is how a clue enters a model: as an observed variable, so that predictive sampling and the
pointwise log-likelihood work, and with the power w of the composite likelihood.

A term is exactly 0 where w is 0 or z is missing. Multiplying by 0 is not enough, since 0 × -inf and
0 × NaN are NaN, in the value and in the gradient. So such terms are first given harmless arguments
and then masked. That costs time, and is skipped when constants show that nothing is masked.

A missing value is NaN in floats, and the smallest integer (`gap_mark`) in discrete data.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Switch
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable

from pymc_composite._pymc.symbolic import (
    current_value,
    fixed_value,
    is_discrete,
    known_value,
    random_ancestors,
)
from pymc_composite._pymc.upstream import (
    register_logprob,
    register_resize,
    register_support_point,
    stop_gradient,
)
from pymc_composite.model.clue import ClueLayout
from pymc_composite.model.distributions import GivenLogpRV, SitesRV
from pymc_composite.model.interacting import InteractingRV
from pymc_composite.model.scored import ScoredRV


class _Mask(Switch):
    """A switch between 0 and a product that has a factor of 0 wherever it is switched off.

    That factor already stops the gradient, and a second switch there would double its cost.
    """

    def pullback(self, inputs: Any, outputs: Any, gradients: Any) -> Any:
        flag, _, zero = super().pullback(inputs, outputs, gradients)
        return flag, gradients[0], zero


_masked = Elemwise(_Mask())


class WeightedRV(SymbolicRandomVariable):
    """The inputs are a distribution and weights that broadcast to its elementwise log density."""

    default_output = 0
    _print_name = ("Weighted", "\\operatorname{Weighted}")
    # Set for the observed variable of a clue. An Op is shared by every copy of its model.
    layout: ClueLayout | None = None
    may_stack = False  # see `stacking.py`

    @classmethod
    def rv_op(cls, dist: pt.TensorVariable, weights: Any) -> pt.TensorVariable:
        """Build the variable."""
        weights = pt.as_tensor(weights)
        inner = dist.type()
        op = cls([inner, weights.type()], [inner.copy()], ndim_supp=dist.owner.op.ndim_supp)
        return op(dist, weights)


@register_logprob(WeightedRV)
def _weighted_logprob(op: WeightedRV, values: Any, dist: Any, weights: Any, **kwargs: Any) -> Any:
    if any(isinstance(x.owner and x.owner.op, CheckAndRaise) for x in ancestors([weights])):
        known_value(weights)  # runs the checks of `pm.Data`, whose messages nutpie and JAX lose
    return weighted_logp(dist, values[0], weights, op.ndim_supp)


@register_resize(WeightedRV)
def _resize_weighted(op: WeightedRV, rv: Any, new_size: Any, expand: bool = False) -> Any:
    dist, weights = rv.owner.inputs
    resized = WeightedRV.rv_op(change_dist_size(dist, new_size, expand=expand), weights)
    resized.owner.op.layout, resized.owner.op.may_stack = op.layout, op.may_stack
    return resized


@register_support_point(WeightedRV)
def _weighted_support_point(op: WeightedRV, rv: Any, dist: Any, weights: Any) -> Any:
    return support_point(dist)


def unweighted(rv: Variable) -> tuple[Variable, list[Variable]]:
    """Split an observed variable into its distribution and its weights, outermost first."""
    weights = []
    while isinstance(rv.owner.op, WeightedRV):
        rv, weight = rv.owner.inputs
        weights.append(weight)
    return rv, weights


def weighted_logp(
    dist: pt.TensorVariable, value: pt.TensorVariable, weights: Any, ndim_supp: int
) -> pt.TensorVariable:
    """Compute the weighted elementwise log density: 0 where the weight is 0 or the value missing.

    The model's own variables in `dist` must already stand replaced by their values, or `pm.logp`
    would copy them.
    """
    weights = pt.as_tensor(weights)
    fixed = fixed_value(weights)
    inner, others = unweighted(dist)
    if isinstance(inner.owner.op, InteractingRV) and not all(weights.broadcastable):
        return inner.owner.op.logp(value, *inner.owner.inputs[2:], weights=pt.mul(weights, *others))
    allows_for_gaps = isinstance(inner.owner.op, ScoredRV | SitesRV)
    missing = None if allows_for_gaps else missing_terms(value, ndim_supp)
    if missing is None and fixed is not None and fixed.all():
        return weights * pm.logp(dist, value)
    if allows_for_gaps:
        return pt.switch(pt.eq(weights, 0), 0, weights * pm.logp(dist, value))

    value = pt.atleast_Nd(value, n=dist.ndim)
    ndim = value.ndim - ndim_supp
    present = np.True_ if missing is None else ~missing
    if not np.any(present if fixed is None else present & (fixed != 0)):
        return pt.zeros(tuple(value.shape)[:ndim], dtype=weights.dtype)

    # A switch alone mends the value but leaves NaN in the gradient, so each masked term is first
    # given arguments at which it is well defined, or else is cut off from the parameters.
    weights = pt.atleast_Nd(weights, n=ndim)
    weighed = np.True_ if fixed is not None and fixed.all() else pt.neq(weights, 0)
    counted = pt.as_tensor(weighed) & present
    if not _is_builtin(dist):
        harmless = _any_flagged(value, counted, ndim)
        value = pt.switch(pt.shape_padright(counted, ndim_supp), value, harmless)
        return pt.switch(counted, weights * pm.logp(dist, value), 0)
    is_scalar = not ndim_supp and not any(dist.owner.op.ndims_params)
    if isinstance(weighed, Variable):
        dist = _detach_unweighted(dist, weighed, every_parameter=is_scalar)
    if not is_scalar and isinstance(weighed, Variable):
        value = pt.switch(pt.shape_padright(counted, ndim_supp), value, _support_value(dist))
    elif missing is not None:
        value = _filled(dist, value, missing, ndim_supp)
    return _masked(counted, weights * present * pm.logp(dist, value), 0)


def _is_builtin(dist: pt.TensorVariable) -> bool:
    """Tell whether the signature and the support point of `dist` can be relied on."""
    op = dist.owner.op
    return (
        isinstance(op, RandomVariable | SymbolicRandomVariable)
        and not isinstance(op, CustomDistRV | CustomSymbolicDistRV | GivenLogpRV)
        and op.signature is not None
        and not random_ancestors(dist.owner.inputs)
    )


def _detach_unweighted(
    dist: pt.TensorVariable, weighed: pt.TensorVariable, every_parameter: bool
) -> Any:
    """Replace the parameters of members of weight 0 by those of one that counts, as constants.

    PyMC checks parameters for a whole variable at once, so one invalid cell would void them all.
    """
    varying = [axis - weighed.ndim for axis, flat in enumerate(weighed.broadcastable) if not flat]
    node, replaced = dist.owner, {}
    for parameter, core in zip(node.op.dist_params(node), node.op.ndims_params, strict=True):
        borrowed = parameter
        axis = parameter.ndim - core + varying[0] if len(varying) == 1 else -1
        if axis >= 0 and not parameter.broadcastable[axis]:
            borrowed = pt.expand_dims(pt.take(parameter, _last_flagged(weighed), axis=axis), axis)
        elif not every_parameter or fixed_value(parameter) is not None:
            continue
        if every_parameter and not is_discrete(borrowed):
            # JAX would ignore `stop_gradient`, but no backend differentiates a rounding.
            borrowed = pt.ceil(borrowed * 2.0**200) * 2.0**-200
        replaced[parameter] = pt.switch(pt.shape_padright(weighed, core), parameter, borrowed)
    return node.op.make_node(*(replaced.get(x, x) for x in node.inputs)).outputs[dist.index]


def _support_value(dist: pt.TensorVariable) -> pt.TensorVariable:
    return stop_gradient(support_point(dist))


def _filled(dist: Any, value: Any, missing: np.ndarray, ndim_supp: int) -> pt.TensorVariable:
    """Fill each gap with an observation that has the same parameters, or else a typical value."""
    node, data = dist.owner, current_value(value)
    missing = missing.reshape(data.shape[: data.ndim - ndim_supp])
    patterns = [
        parameter.broadcastable[: parameter.ndim - core]
        for parameter, core in zip(node.op.dist_params(node), node.op.ndims_params, strict=True)
    ]
    for axis in range(0 if ndim_supp else -missing.ndim, 0):
        is_shared = all(len(pattern) < -axis or pattern[axis] for pattern in patterns)
        if is_shared and not missing.all(axis).any():
            first = np.take_along_axis(data, missing.argmin(axis, keepdims=True), axis)
            return pt.constant(np.where(missing, first, data))
    return pt.switch(
        pt.shape_padright(missing, ndim_supp), _support_value(dist), np.nan_to_num(data)
    )


def _any_flagged(value: pt.TensorVariable, flags: pt.TensorVariable, ndim: int) -> Any:
    """Pick one of the observations that `flags` marks."""
    if ndim == 0:
        return value
    shape = tuple(value.shape)
    return value.reshape((-1, *shape[ndim:]))[_last_flagged(pt.broadcast_to(flags, shape[:ndim]))]


def _last_flagged(flags: pt.TensorVariable) -> pt.TensorVariable:
    """Find the last flag's flat position. `argmax` would take Numba six seconds to compile."""
    return (flags.ravel() * pt.arange(flags.size)).max()


def observed_tensor(name: str, observed: Any, dtype: str) -> pt.TensorVariable:
    """Convert observations to `dtype`, in such a way that `missing_terms` finds the gaps."""
    discrete = np.dtype(dtype).kind != "f"
    if not isinstance(observed, np.ndarray):
        if discrete and not is_discrete(observed):
            # `pm.set_data` may bring fractions later, and the cast would truncate them.
            check = CheckAndRaise(ValueError, f"Clue {name!r} is discrete: give whole numbers.")
            observed = check(observed, pt.all(pt.eq(observed, pt.round(observed))))
        return observed.astype(dtype)
    gaps = np.isnan(observed)
    if not discrete or not gaps.any():
        return pt.constant(observed.astype(dtype))
    marked = np.where(gaps, gap_mark(dtype), observed).astype(dtype)
    if not gaps.ndim:
        return pt.constant(marked)
    # PyMC reads an indexed assignment as a mask, and so stores NaN in `observed_data`.
    return pt.constant(marked)[np.nonzero(gaps)].set(marked[gaps])


def gap_mark(dtype: Any) -> int:
    """Return the integer that marks a missing value in discrete data."""
    return np.iinfo(dtype).min


def missing_terms(value: pt.TensorVariable, ndim_supp: int) -> np.ndarray | None:
    """Flag the terms of the log density that lack an observation; None if there are none."""
    data = fixed_value(value)
    if data is None or data.dtype.kind not in "fi":
        return None
    gaps = np.isnan(data) if data.dtype.kind == "f" else data == gap_mark(data.dtype)
    return gaps.any(axis=tuple(range(-ndim_supp, 0))) if gaps.any() else None
