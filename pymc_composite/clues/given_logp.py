"""A stand-in distribution whose log density is a tensor that the user computed."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import normalize_rng_param, resolve_shapes
from pytensor.tensor.random.utils import normalize_size_param

from pymc_composite._support.symbolic import current_shape, fixed_value, random_ancestors
from pymc_composite._support.upstream import register_logprob


class GivenLogpRV(SymbolicRandomVariable):
    """Scores any value with its one parameter. It has no data to simulate, so it draws NaN."""

    name = "given_logp"
    extended_signature = "[rng],[size],()->[rng],()"
    _print_name = ("GivenLogp", "\\operatorname{GivenLogp}")

    @classmethod
    def rv_op(cls, logp: pt.TensorVariable, *, size: Any = None, rng: Any = None) -> Any:
        """Build the variable."""
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        inputs = [rng.type(), size if rv_size_is_none(size) else size.type(), logp.type()]
        shape = inputs[2].shape if rv_size_is_none(size) else inputs[1]
        next_rng, noise = pt.random.uniform(size=shape, rng=inputs[0], return_next_rng=True)
        draws = pt.specify_shape(noise + np.nan, logp.type.shape) if logp.ndim else noise + np.nan
        if rv_size_is_none(size):
            inputs[1] = size.type()
        return cls(inputs=inputs, outputs=[next_rng, draws])(rng, size, logp)


@register_logprob(GivenLogpRV)
def _given_logprob(op: Any, values: Any, rng: Any, size: Any, logp: Any, **kwargs: Any) -> Any:
    return logp.copy()


def given_logp(logp: pt.TensorVariable) -> tuple[pt.TensorVariable, Any]:
    """Wrap `logp` as a distribution, and give placeholder observations that track its shape."""
    shape = resolve_shapes(tuple(logp.shape)) if logp.ndim else ()
    resizable = not random_ancestors(shape) and any(fixed_value(n) is None for n in shape)
    placeholder = pt.zeros(shape) if resizable else np.zeros(current_shape(logp))
    return GivenLogpRV.rv_op(logp), placeholder
