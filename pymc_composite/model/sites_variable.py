"""What the random variables of the ready-made likelihoods have in common."""

from typing import Any

import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.pytensorf import normalize_rng_param

from pymc_composite._pymc.upstream import (
    register_logprob,
    register_resize,
    register_support_point,
)


class SitesRV(SymbolicRandomVariable):
    """A variable whose parameters go by site, and not term by term. It allows for its own gaps.

    Its inputs are a generator, the number of replicates, and the parameters.
    """

    default_output = 1
    term_axes = 0  # how many of the last axes make up one term of the log density

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Give the next state of the generator, and the draws."""
        raise NotImplementedError

    @classmethod
    def logp(cls, value: pt.TensorVariable, *parameters: Any) -> pt.TensorVariable:
        """Give the terms of the log density, with 0 for those that lack an observation."""
        raise NotImplementedError

    @classmethod
    def rv_op(cls, replicates: Any, *parameters: Any) -> pt.TensorVariable:
        """Build the variable."""
        count = pt.as_tensor(replicates).astype("int64")
        outer = [normalize_rng_param(None), count, *map(pt.as_tensor, parameters)]
        inner = [x.type() for x in outer]
        outputs = list(cls.draw(*inner))
        return cls(inner, outputs, ndim_supp=cls.term_axes, on_unused_input="ignore")(*outer)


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
    return op.rv_op(replicates, *parameters)


@register_support_point(SitesRV)
def _sites_support_point(op: SitesRV, rv: Any, *inputs: Any) -> Any:
    return pt.zeros(tuple(rv.shape), dtype=rv.dtype)


def at_sites(parameter: pt.TensorVariable, sites: Any) -> pt.TensorVariable:
    """Pick columns from a matrix over (replicate, site), unless all sites share its one column."""
    return parameter if parameter.broadcastable[1] else parameter[:, sites]
