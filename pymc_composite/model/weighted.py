"""A random variable that draws as its distribution does, but whose log density is weighted."""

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
from pymc_composite.model.given_logp import GivenLogpRV
from pymc_composite.model.missing import missing_terms
from pymc_composite.model.scored import ScoredRV
from pymc_composite.model.sites_variable import SitesRV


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
    return WeightedRV.rv_op(change_dist_size(dist, new_size, expand=expand), weights)


@register_support_point(WeightedRV)
def _weighted_support_point(op: WeightedRV, rv: Any, dist: Any, weights: Any) -> Any:
    return support_point(dist)


def unweighted(rv: Variable) -> tuple[Variable, list[Variable]]:
    """Give the distribution inside an observed variable, and the weights around it."""
    weights = []
    while isinstance(rv.owner.op, WeightedRV):
        rv, weight = rv.owner.inputs
        weights.append(weight)
    return rv, weights


def weighted_logp(
    dist: pt.TensorVariable, value: pt.TensorVariable, weights: Any, ndim_supp: int
) -> pt.TensorVariable:
    """Give the weighted elementwise log density: 0 where the weight is 0 or the value missing.

    The model's own variables in `dist` must already stand replaced by their values, or `pm.logp`
    would copy them.
    """
    weights = pt.as_tensor(weights)
    fixed = fixed_value(weights)
    allows_for_gaps = isinstance(unweighted(dist)[0].owner.op, ScoredRV | SitesRV)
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
        harmless = _one_where(value, counted, ndim)
        value = pt.switch(pt.shape_padright(counted, ndim_supp), value, harmless)
        return pt.switch(counted, weights * pm.logp(dist, value), 0)
    is_scalar = not ndim_supp and not any(dist.owner.op.ndims_params)
    if isinstance(weighed, Variable):
        dist = _cut_off(dist, weighed, every_parameter=is_scalar)
    if not is_scalar and isinstance(weighed, Variable):
        value = pt.switch(pt.shape_padright(counted, ndim_supp), value, _typical(dist))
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


def _cut_off(dist: pt.TensorVariable, weighed: pt.TensorVariable, every_parameter: bool) -> Any:
    """Give each member of weight 0 the parameters of one that counts, without their gradient.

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


def _typical(dist: pt.TensorVariable) -> pt.TensorVariable:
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
    return pt.switch(pt.shape_padright(missing, ndim_supp), _typical(dist), np.nan_to_num(data))


def _one_where(value: pt.TensorVariable, flags: pt.TensorVariable, ndim: int) -> Any:
    """Give an observation that `flags` marks."""
    if ndim == 0:
        return value
    shape = tuple(value.shape)
    return value.reshape((-1, *shape[ndim:]))[_last_flagged(pt.broadcast_to(flags, shape[:ndim]))]


def _last_flagged(flags: pt.TensorVariable) -> pt.TensorVariable:
    """Give a flat position. `argmax` would do, but Numba takes six seconds to compile it."""
    return (flags.ravel() * pt.arange(flags.size)).max()
