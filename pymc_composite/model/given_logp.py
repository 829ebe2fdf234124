"""A stand-in distribution whose log density is a tensor that the user computed."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.pytensorf import normalize_rng_param, resolve_shapes
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.utils import normalize_size_param

from pymc_composite._pymc.symbolic import current_shape, fixed_value, is_random, random_ancestors
from pymc_composite._pymc.upstream import register_logprob


class GivenLogpRV(SymbolicRandomVariable):
    """Scores any value with its one parameter. It has no data to simulate, so it draws NaN."""

    name = "given_logp"
    extended_signature = "[rng],[size],()->[rng],()"
    _print_name = ("GivenLogp", "\\operatorname{GivenLogp}")

    @classmethod
    def rv_op(cls, logp: pt.TensorVariable, *, size: Any = None, rng: Any = None) -> Any:
        """Build the variable."""
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        inputs = [rng.type(), size.type(), logp.type()]
        shape = inputs[2].shape if rv_size_is_none(size) else inputs[1]
        next_rng, noise = pt.random.uniform(size=shape, rng=inputs[0], return_next_rng=True)
        draws = pt.specify_shape(noise + np.nan, logp.type.shape) if logp.ndim else noise + np.nan
        return cls(inputs=inputs, outputs=[next_rng, draws])(rng, size, logp)


@register_logprob(GivenLogpRV)
def _given_logprob(op: Any, values: Any, rng: Any, size: Any, logp: Any, **kwargs: Any) -> Any:
    return logp.copy()


def given_logp(logp: pt.TensorVariable) -> tuple[pt.TensorVariable, Any]:
    """Wrap `logp` as a distribution, and give placeholder observations that track its shape.

    PyMC leaves whatever the observations depend on out of `constant_data`. So the placeholder is a
    checksum of those `pm.Data`, by which a fit can still tell that they have changed.
    """
    shape = resolve_shapes(tuple(logp.shape)) if logp.ndim else ()
    if random_ancestors(shape) or all(fixed_value(n) is not None for n in shape):
        return GivenLogpRV.rv_op(logp), np.zeros(current_shape(logp))
    data = [x.ravel() for x in graph_inputs(shape) if isinstance(x, SharedVariable) and x.ndim]
    checksum = sum((x * (2 + pt.cos(pt.arange(x.size, dtype="float64")))).sum() for x in data)
    return GivenLogpRV.rv_op(logp), pt.zeros(shape) + checksum


def is_given_logp(rv: Variable) -> bool:
    """Tell whether an observed variable is a log density, weighted or calibrated as may be."""
    inner = rv.owner.inputs[0]
    return isinstance(rv.owner.op, GivenLogpRV) or (is_random(inner) and is_given_logp(inner))
