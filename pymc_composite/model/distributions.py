"""Random variables that PyMC lacks, each with its draws and its log density.

- `GivenLogpRV` lets a log density that the user computed be an observed variable.
- `PooledRV` is a categorical distribution given by log probabilities, which do not underflow.
- `SitesRV` is the base of the ready-made likelihoods, whose parameters are given by site.
"""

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
from pymc_composite._pymc.upstream import (
    register_logprob,
    register_resize,
    register_support_point,
)


class GivenLogpRV(SymbolicRandomVariable):
    """A variable whose log density is its one parameter, whatever its value. It draws NaN."""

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
    """Wrap `logp` as a distribution, and make placeholder observations that track its shape.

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
    """Tell whether an observed variable is a `GivenLogpRV`, under any weights or calibration."""
    inner = rv.owner.inputs[0]
    return isinstance(rv.owner.op, GivenLogpRV) or (is_random(inner) and is_given_logp(inner))


class PooledRV(SymbolicRandomVariable):
    """The index of the hypothesis θ, given the log probability of each hypothesis."""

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


class SitesRV(SymbolicRandomVariable):
    """A variable with parameters by site, whose log density handles missing values itself.

    Its inputs are a generator, the number of replicates, and the parameters.
    """

    default_output = 1
    term_axes = 0  # how many of the last axes make up one term of the log density
    needs_whole_terms = True  # whether a term drops out if it lacks any of its values
    labels: Any = None  # what the builder knows of the sites beyond numbers; see each subclass

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw the replicates, and return the generator's next state with them."""
        raise NotImplementedError

    @classmethod
    def logp(cls, value: pt.TensorVariable, *parameters: Any) -> pt.TensorVariable:
        """Compute the terms of the log density, with 0 for those that lack an observation."""
        raise NotImplementedError

    @classmethod
    def rv_op(cls, replicates: Any, *parameters: Any, labels: Any = None) -> pt.TensorVariable:
        """Build the variable."""
        count = pt.as_tensor(replicates).astype("int64")
        outer = [normalize_rng_param(None), count, *map(pt.as_tensor, parameters)]
        inner = [x.type() for x in outer]
        outputs = list(cls.draw(*inner))
        op = cls(inner, outputs, ndim_supp=cls.term_axes, on_unused_input="ignore")
        op.labels = labels
        return op(*outer)


@register_logprob(SitesRV)
def _sites_logprob(op: SitesRV, values: Any, rng: Any, count: Any, *rest: Any, **_: Any) -> Any:
    return op.logp(values[0], *rest)


@register_resize(SitesRV)
def _resize_sites(op: SitesRV, rv: Any, new_size: Any, expand: bool = False) -> Any:
    _, replicates, *parameters = rv.owner.inputs
    if expand and len(new_size):
        raise NotImplementedError(f"A {op.name} takes no further axes. Give it more replicates.")
    if not expand and len(new_size) == 2:
        replicates = new_size[0]
    return op.rv_op(replicates, *parameters, labels=op.labels)


@register_support_point(SitesRV)
def _sites_support_point(op: SitesRV, rv: Any, *inputs: Any) -> Any:
    return pt.zeros(tuple(rv.shape), dtype=rv.dtype)


def at_sites(parameter: pt.TensorVariable, sites: Any) -> pt.TensorVariable:
    """Pick columns from a matrix over (replicate, site), unless all sites share its one column."""
    return parameter if parameter.broadcastable[1] else parameter[:, sites]
