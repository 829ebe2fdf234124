"""How NUTS sees ψ: where it starts, and in what units it moves."""

import copy
import functools
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise

from pymc_composite._pymc.upstream import register_logprob, register_support_point

# Forward draws of θ's position travel this far out in a normal's tail, where no sampler goes.
FORWARD = 1000.0


class CoordinateRV(SymbolicRandomVariable):
    """What NUTS samples in place of θ or ψ. It draws as its input, which is not its density."""

    default_output = 0
    is_coordinate = True

    @classmethod
    def rv_op(cls, draws: pt.TensorVariable) -> pt.TensorVariable:
        """Build the variable, whose shape must be static."""
        inner = draws.type()
        return cls([inner], [inner.copy()], ndim_supp=0)(draws)


class WhitenedRV(CoordinateRV):
    """Stands for ψ. The observed variables hold all of its density."""

    _print_name = ("Whitened", "\\operatorname{Whitened}")


class QuantileRV(CoordinateRV):
    """A standard normal from which θ is read. NUTS moves that more easily than a uniform."""

    _print_name = ("Quantile", "\\operatorname{Quantile}")


@register_logprob(WhitenedRV)
def _whitened_logprob(op: Any, values: Any, *inputs: Any, **kwargs: Any) -> Any:
    return pt.zeros_like(values[0])


@register_logprob(QuantileRV)
def _quantile_logprob(op: Any, values: Any, *inputs: Any, **kwargs: Any) -> Any:
    message = "A `SuperCompositeEvidence` cannot be sampled from its prior, as by SMC. Use NUTS."
    is_forward = (values[0] >= FORWARD) & pt.eq(values[0], pt.floor(values[0])) & (values[0] < 1e6)
    return (
        -(CheckAndRaise(ValueError, message)(values[0], ~is_forward) ** 2 + np.log(2 * np.pi)) / 2
    )


@register_support_point(CoordinateRV)
def _coordinate_support_point(op: Any, rv: Any, *inputs: Any) -> Any:
    return pt.zeros(rv.type.shape)


def starting_at(rv: Variable, start: np.ndarray) -> Variable:
    """Give the same random variable, with `start` as its support point.

    An initial value would do the same, but `pm.do` refuses a model that has one.
    """
    op = copy.copy(rv.owner.op)
    op.__class__, op.start = _with_own_start(op.__class__), start
    node = rv.owner.clone()
    node.op = op
    return node.outputs[rv.index]


@functools.cache
def _with_own_start(family: type) -> type:
    subclass = type(family.__name__, (family,), {})
    register_support_point(subclass)(lambda op, rv, *_: pt.constant(op.start.astype(rv.dtype)))
    return subclass


class Rescaled(Transform):
    """Another transform, or none, in units in which the sampler's jitter stays near `centre`."""

    def __init__(self, unscaled: Transform | None, centre: np.ndarray, scale: np.ndarray) -> None:
        self.unscaled, self.centre, self.scale = unscaled, centre, scale
        self.name = "rescaled" if unscaled is None else f"{unscaled.name}_rescaled"

    def forward(self, value: Any, *inputs: Any) -> Any:
        """From natural values."""
        free = value if self.unscaled is None else self.unscaled.forward(value, *inputs)
        return (free - self.centre) / self.scale

    def backward(self, value: Any, *inputs: Any) -> Any:
        """To natural values."""
        free = self.centre + self.scale * value
        return free if self.unscaled is None else self.unscaled.backward(free, *inputs)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """Give the log Jacobian of `backward`."""
        if self.unscaled is None:
            return pt.zeros_like(value) + np.log(self.scale)
        terms = self.unscaled.log_jac_det(self.centre + self.scale * value, *inputs)
        return terms + np.log(self.scale).sum() / terms.size
