"""A random variable that draws as its distribution does, but whose log density is weighted."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point, support_point
from pymc.distributions.shape_utils import _change_dist_size, change_dist_size
from pymc.logprob.abstract import _logprob
from pytensor.gradient import disconnected_grad
from pytensor.tensor.random.op import RandomVariable

from pymc_composite.clues.given_logp import GivenLogpRV
from pymc_composite.clues.missing import missing_terms
from pymc_composite.symbolic import fixed_value, random_ancestors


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


@_logprob.register(WeightedRV)
def _weighted_logprob(op: WeightedRV, values: Any, dist: Any, weights: Any, **kwargs: Any) -> Any:
    return weighted_logp(dist, values[0], weights, op.ndim_supp)


@_change_dist_size.register(WeightedRV)
def _resize_weighted(op: WeightedRV, rv: Any, new_size: Any, expand: bool = False) -> Any:
    dist, weights = rv.owner.inputs
    return WeightedRV.rv_op(change_dist_size(dist, new_size, expand=expand), weights)


@_support_point.register(WeightedRV)
def _weighted_support_point(op: WeightedRV, rv: Any, dist: Any, weights: Any) -> Any:
    return support_point(dist)


def weighted_logp(
    dist: pt.TensorVariable, value: pt.TensorVariable, weights: Any, ndim_supp: int
) -> pt.TensorVariable:
    """Give the weighted elementwise log density: 0 where the weight is 0 or the value missing.

    The model's own variables in `dist` must already stand replaced by their values, or `pm.logp`
    would copy them.
    """
    weights = pt.as_tensor(weights)
    fixed = fixed_value(weights)
    missing = missing_terms(value, ndim_supp)
    if missing is None and fixed is not None and fixed.all():
        return weights * pm.logp(dist, value)

    value = pt.atleast_Nd(value, n=dist.ndim)
    ndim = value.ndim - ndim_supp
    present = np.True_ if missing is None else ~missing
    if not np.any(present if fixed is None else present & (fixed != 0)):
        return pt.zeros(tuple(value.shape)[:ndim], dtype=weights.dtype)

    # A switch alone mends the value but leaves NaN in the gradient, so each masked term is first
    # given arguments at which it is well defined.
    weights = pt.atleast_Nd(weights, n=ndim)
    counted = pt.neq(weights, 0) & present
    if _is_builtin(dist):
        if fixed is None or not fixed.all():
            dist = _borrow_parameters(dist, weights)
        harmless = disconnected_grad(support_point(dist))
    else:
        harmless = _first_where(value, counted, ndim)
    value = pt.switch(pt.shape_padright(counted, ndim_supp), value, harmless)
    return pt.switch(counted, weights * pm.logp(dist, value), 0)


def _is_builtin(dist: pt.TensorVariable) -> bool:
    """Tell whether the signature and the support point of `dist` can be relied on."""
    op = dist.owner.op
    return (
        isinstance(op, RandomVariable | SymbolicRandomVariable)
        and not isinstance(op, CustomDistRV | CustomSymbolicDistRV | GivenLogpRV)
        and op.signature is not None
        and not random_ancestors(dist.owner.inputs)
    )


def _borrow_parameters(dist: pt.TensorVariable, weights: pt.TensorVariable) -> pt.TensorVariable:
    """Give each member of weight 0 the parameters of one that counts.

    PyMC checks parameters for a whole variable at once, so one invalid cell would void them all.
    """
    varying = [axis - weights.ndim for axis, flat in enumerate(weights.broadcastable) if not flat]
    if len(varying) != 1:
        return dist
    counts = pt.neq(weights.ravel(), 0)
    source = pt.switch(counts, pt.arange(counts.shape[0]), pt.argmax(counts))
    node = dist.owner
    borrowed = {}
    for parameter, core in zip(node.op.dist_params(node), node.op.ndims_params, strict=True):
        axis = parameter.ndim - core + varying[0]
        if axis >= 0 and not parameter.broadcastable[axis]:
            taken = pt.take(parameter, source, axis=axis)
            borrowed[parameter] = pt.specify_shape(taken, parameter.type.shape)
    return node.op.make_node(*(borrowed.get(x, x) for x in node.inputs)).outputs[dist.index]


def _first_where(value: pt.TensorVariable, flags: pt.TensorVariable, ndim: int) -> Any:
    """Give the first observation that `flags` marks."""
    if ndim == 0:
        return value
    shape = tuple(value.shape)
    first = pt.argmax(pt.broadcast_to(flags, shape[:ndim]).ravel())
    return value.reshape((-1, *shape[ndim:]))[first]
