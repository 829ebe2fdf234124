"""Replacements for two PyMC distributions that sample well, but would give wrong values here.

`pm.CAR` leaves the constant Σ log(nᵢ / 2π) / 2 out of its log density, where nᵢ counts the
neighbours of site i. An evidence needs that constant. `pm.CustomDist(dist=...)` goes back to its
original parameters when it is resized, which undoes any substitution made in its graph. `repaired`
swaps both for corrected subclasses in a copy of the graph.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.multivariate import CARRV
from pymc.pytensorf import collect_default_updates
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random.utils import normalize_size_param

from pymc_composite._pymc.symbolic import substitute
from pymc_composite._pymc.upstream import (
    custom_dist_function,
    pymc_logprob,
    register_logprob,
    register_resize,
)


class NormalisedCARRV(CARRV):
    """`pm.CAR` with the normalising constant that PyMC leaves out."""


@register_logprob(NormalisedCARRV)
def _car_logprob(op: Any, values: Any, *inputs: Any, **kwargs: Any) -> Any:
    neighbours = inputs[3]
    if not isinstance(neighbours, pt.TensorVariable):
        neighbours = neighbours.toarray()
    constant = pt.log(neighbours.sum(axis=-1) / (2 * np.pi)).sum() / 2
    logp = pymc_logprob(CARRV)(op, values, *inputs, **kwargs) + constant
    return logp.reshape(()) if values[0].ndim == 1 else logp


class RebuildingRV(SymbolicRandomVariable):
    """A `CustomDist(dist=...)` that keeps its parameters when it is resized.

    PyMC's own goes back to those that it was first given, which undoes any substitution.
    """

    function: Callable[..., Variable]

    def make_node(self, *inputs: Any) -> Apply:
        """Run the user's function again if the parameters have other shapes."""
        size, *given = inputs
        parameters = [x for x in given if isinstance(x, pt.TensorVariable)]
        pairs = zip(self.input_types[1:], parameters, strict=False)
        if all(wanted.is_super(x.type) for wanted, x in pairs):
            return super().make_node(*inputs)
        return self.rebuild_rv(*parameters, size=size).owner

    def rebuild_rv(self, *parameters: Variable, size: Any = None, rng: Any = None) -> Variable:
        """Build the variable with these parameters and this size, and generators of its own."""
        return self.build(parameters, size, self.extended_signature)

    @classmethod
    def build(cls, parameters: Sequence[Variable], size: Any, signature: str) -> Variable:
        """Run the user's function, and wrap what it gives."""
        size = normalize_size_param(size)
        inner = [x.type() if isinstance(x, pt.TensorVariable) else x for x in (size, *parameters)]
        rv = cls.function(*inner[1:], inner[0])
        updates = collect_default_updates(inputs=inner, outputs=[rv])
        graph = {"inputs": [*inner, *updates], "outputs": [rv, *updates.values()]}
        op = cls(**graph, extended_signature=signature)
        return op(size, *parameters, *updates)


@register_resize(RebuildingRV)
def _resize_custom(op: RebuildingRV, rv: Any, new_size: Any, expand: bool = False) -> Variable:
    kept = tuple(rv.shape)[: rv.ndim - op.ndim_supp] if expand else ()
    size = pt.as_tensor((*new_size, *kept), dtype="int64", ndim=1)
    return op.rebuild_rv(*op.dist_params(rv.owner), size=size)


def repaired(graphs: Sequence[Variable], blockers: Collection[Variable] = ()) -> list[Variable]:
    """Replace the faulty distributions in `graphs`, looking no further than `blockers`."""
    graphs, blockers = list(graphs), list(blockers)
    # One at a time, for each is rebuilt on inputs that may hold another.
    while faulty := [n for n in toposort(graphs, blockers=blockers) if _is_faulty(n.op)]:
        node = faulty[0]
        if isinstance(node.op, CARRV):
            new = NormalisedCARRV().make_node(*node.inputs)
        else:
            new = _rebuilt(node)
        new.default_output().name = node.default_output().name
        graphs = substitute(graphs, dict(zip(node.outputs, new.outputs, strict=True)))
    return graphs


def repaired_dist(dist: Variable) -> Variable:
    """Repair an unnamed distribution, and leave the model's own variables in it as they are."""
    return repaired([dist], blockers=[v for v in ancestors([dist]) if v.name])[0]


def _is_faulty(op: Any) -> bool:
    is_repaired = isinstance(op, NormalisedCARRV | RebuildingRV)
    return isinstance(op, CARRV | CustomSymbolicDistRV) and not is_repaired


def _rebuilt(node: Apply) -> Apply:
    old, original = node.op, custom_dist_function(node.op)
    function = staticmethod(lambda *arguments: repaired([original(*arguments)])[0])
    own: Any = type(type(old).__name__, (RebuildingRV, type(old)), {"function": function})
    return own.build(old.dist_params(node), old.size_param(node), old.extended_signature).owner
