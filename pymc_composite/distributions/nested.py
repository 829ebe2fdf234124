"""Nested effects in a calibrated model, which draw as they did but are scored where they have moved.

Their prior is part of the likelihood, so it is read at the moved parameters, and at the effects
plus a move of their own. The sampler works with those moved effects. It then meets the geometry of
the plain model, and not the long ridge along which the effects follow a widened intercept.
"""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.transforms import Transform

from pymc_composite._support.upstream import (
    register_logprob,
    register_resize,
    register_support_point,
)


class NestedRV(SymbolicRandomVariable):
    """The inputs are the plain distribution, the scored one, and a move in unconstrained space."""

    default_output = 0
    _print_name = ("Calibrated", "\\operatorname{Calibrated}")
    base: Transform | None = None  # the plain variable's transform

    @classmethod
    def rv_op(cls, plain: Any, scored: Any, move: Any) -> pt.TensorVariable:
        """Build the variable."""
        inner, support = [x.type() for x in (plain, scored, move)], plain.owner.op.ndim_supp
        op = cls(inner, [inner[0].copy()], ndim_supp=support, on_unused_input="ignore")
        return op(plain, scored, move)

    @classmethod
    def under(cls, base: Transform | None) -> Any:
        """Give the class for a variable of this transform. An op's own attributes are not copied."""
        return cls if base is None else type(cls.__name__, (cls,), {"base": base})


class Moved(Transform):
    """From nested effects to their unconstrained values, where the likelihood reads them."""

    name = "moved"

    def __init__(self, base: Transform | None) -> None:
        self.base, self.ndim_supp = base, getattr(base, "ndim_supp", 0)

    def forward(self, value: Any, plain: Any, scored: Any, move: Any) -> Any:
        """Give the sampler's values."""
        return (self.base.forward(value, *plain.owner.inputs) if self.base else value) + move

    def backward(self, value: Any, plain: Any, scored: Any, move: Any) -> Any:
        """Give the effects."""
        return self.base.backward(value - move, *plain.owner.inputs) if self.base else value - move

    def log_jac_det(self, value: Any, plain: Any, scored: Any, move: Any) -> Any:
        """Give the plain transform's, for a move changes no volume."""
        if self.base is None:
            return pt.zeros_like(value)
        return self.base.log_jac_det(value - move, *plain.owner.inputs)


@register_logprob(NestedRV)
def _nested_logprob(op: NestedRV, values: Any, plain: Any, scored: Any, move: Any, **_: Any) -> Any:
    if (base := op.base) is None:
        return pm.logp(scored, values[0] + move)
    here, there = plain.owner.inputs, scored.owner.inputs
    free = base.forward(values[0], *here)
    terms = pm.logp(scored, base.backward(free + move, *there))
    volume = base.log_jac_det(free + move, *there) - base.log_jac_det(free, *here)
    return terms + volume.sum() / terms.size


@register_resize(NestedRV)
def _resize_nested(op: NestedRV, rv: Any, new_size: Any, expand: bool = False) -> Any:
    dists = (change_dist_size(dist, new_size, expand=expand) for dist in rv.owner.inputs[:2])
    return op.rv_op(*dists, rv.owner.inputs[2])


@register_support_point(NestedRV)
def _nested_support_point(op: NestedRV, rv: Any, plain: Any, *rest: Any) -> Any:
    return support_point(plain)
