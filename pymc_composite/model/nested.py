"""Nested effects in a calibrated model, which draw as before but are scored where they are read.

Their prior is part of the likelihood, so it is read at the moved parameters, and at the effects
plus a move of their own. A widened intercept takes the effects with it along a ridge, on which NUTS
would crawl. So the sampler works with the effects plus an offset that takes that regression out.
"""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.transforms import Transform

from pymc_composite._pymc.upstream import (
    register_logprob,
    register_resize,
    register_support_point,
)


class NestedRV(SymbolicRandomVariable):
    """The inputs are the plain distribution, the scored one, the move and the offset."""

    default_output = 0
    _print_name = ("Calibrated", "\\operatorname{Calibrated}")
    base: Transform | None = None  # the plain variable's transform

    @classmethod
    def rv_op(cls, plain: Any, scored: Any, move: Any, offset: Any) -> pt.TensorVariable:
        """Build the variable."""
        outer = plain, scored, move, offset
        inner, support = [x.type() for x in outer], plain.owner.op.ndim_supp
        op = cls(inner, [inner[0].copy()], ndim_supp=support, on_unused_input="ignore")
        return op(*outer)

    @classmethod
    def under(cls, base: Transform | None) -> Any:
        """Give the class for this transform. An op's own attributes would not be copied."""
        return cls if base is None else type(cls.__name__, (cls,), {"base": base})


class Moved(Transform):
    """From nested effects to their unconstrained values plus the offset."""

    name = "moved"

    def __init__(self, base: Transform | None) -> None:
        self.base, self.ndim_supp = base, getattr(base, "ndim_supp", 0)

    def forward(self, value: Any, plain: Any, scored: Any, move: Any, offset: Any) -> Any:
        """Give the sampler's values."""
        return (self.base.forward(value, *plain.owner.inputs) if self.base else value) + offset

    def backward(self, value: Any, plain: Any, scored: Any, move: Any, offset: Any) -> Any:
        """Give the effects."""
        return (
            self.base.backward(value - offset, *plain.owner.inputs) if self.base else value - offset
        )

    def log_jac_det(self, value: Any, plain: Any, scored: Any, move: Any, offset: Any) -> Any:
        """Give the plain transform's, for an offset changes no volume."""
        if self.base is None:
            return pt.zeros(tuple(value.shape)[: value.ndim - plain.owner.op.ndim_supp])
        return self.base.log_jac_det(value - offset, *plain.owner.inputs)


@register_logprob(NestedRV)
def _nested_logprob(
    op: NestedRV, values: Any, plain: Any, scored: Any, move: Any, *rest: Any, **_: Any
) -> Any:
    if (base := op.base) is None:
        return pm.logp(scored, values[0] + move)
    here, there = plain.owner.inputs, scored.owner.inputs
    free = base.forward(values[0], *here)
    terms = pm.logp(scored, base.backward(free + move, *there))
    volume = base.log_jac_det(free + move, *there) - base.log_jac_det(free, *here)
    return terms + volume.sum() / terms.size


@register_resize(NestedRV)
def _resize_nested(op: NestedRV, rv: Any, new_size: Any, expand: bool = False) -> Any:
    plain, scored = (change_dist_size(x, new_size, expand=expand) for x in rv.owner.inputs[:2])
    return op.rv_op(plain, scored, *rv.owner.inputs[2:])


@register_support_point(NestedRV)
def _nested_support_point(op: NestedRV, rv: Any, plain: Any, *rest: Any) -> Any:
    return support_point(plain)
