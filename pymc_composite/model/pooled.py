"""A categorical distribution by its log probabilities, which would often underflow."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import normalize_rng_param
from pytensor.tensor.random.utils import normalize_size_param

from pymc_composite._pymc.upstream import register_logprob, register_support_point


class PooledRV(SymbolicRandomVariable):
    """The position of θ."""

    name = "pooled"
    extended_signature = "[rng],[size],(m)->[rng],()"
    _print_name = ("Pooled", "\\operatorname{Pooled}")

    @classmethod
    def rv_op(cls, log_probability: pt.TensorVariable, *, size: Any = None, rng: Any = None) -> Any:
        """Build the variable."""
        outer = normalize_rng_param(rng), normalize_size_param(size), log_probability
        rng, size, logs = inputs = [x.type() for x in outer]
        size = None if rv_size_is_none(outer[1]) else size
        next_rng, draws = pt.random.categorical(
            pt.exp(logs), size=size, rng=rng, return_next_rng=True
        )
        return cls(inputs=inputs, outputs=[next_rng, draws])(*outer)


@register_logprob(PooledRV)
def _pooled_logprob(op: Any, values: Any, rng: Any, size: Any, logs: Any, **kwargs: Any) -> Any:
    is_value = pt.eq(values[0][..., None], pt.arange(logs.shape[-1]))
    inside = (values[0] >= 0) & (values[0] < logs.shape[-1])
    return pt.switch(inside, pt.switch(is_value, logs, 0.0).sum(axis=-1), -np.inf)


@register_support_point(PooledRV)
def _pooled_support_point(op: Any, rv: Any, rng: Any, size: Any, logs: Any) -> Any:
    return pt.full(rv.shape, logs.argmax(axis=-1))
