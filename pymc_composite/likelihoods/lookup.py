"""Terms that are read from a short table, so that their sum needs only how often each is read."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile.mode import optdb
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.math import Sum

from pymc_composite._numerics.jit import vectorised
from pymc_composite._pymc.kernel_op import KernelOp
from pymc_composite._pymc.symbolic import fixed_value


@vectorised
def _look_up(table: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray]:
    entries, places = np.ascontiguousarray(table), np.ascontiguousarray(cells).ravel()
    terms = np.empty(len(places))
    for i in range(len(places)):
        terms[i] = entries[np.uint32(places[i])]
    return (terms.reshape(cells.shape),)


class Lookup(KernelOp):
    """`table[cells]`, for a matrix of `cells` in which no two columns share an entry."""

    kernel = _look_up

    def make_node(self, *given: Any) -> Apply:
        """Apply the operation."""
        _register()
        return super().make_node(*given)

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Give the shape of the terms."""
        return [inputs[1]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Give them by PyTensor's own indexing."""
        return [inputs[0][inputs[1]]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Add up the cotangents of each entry."""
        return [pt.zeros_like(inputs[0])[inputs[1]].inc(cotangents[0]), disconnected_type()]


@node_rewriter([Lookup])
def _sum_by_counts(graph: Any, node: Apply) -> dict[Variable, Variable] | None:
    """Follow the terms through their weights to their sum, and count in place of adding."""
    table, cells = node.inputs[0], fixed_value(node.inputs[1])
    terms = node.outputs[0]
    factors: list[Variable] = []
    while cells is not None and len(clients := graph.clients[terms]) == 1:
        user, place = clients[0]
        if isinstance(user.op, Sum) and not user.outputs[0].ndim:
            total = _counted(table, cells, factors)
            return None if total is None else {user.outputs[0]: total}
        more = _factors_of(user, place)
        if more is None or user.outputs[0].broadcastable != terms.broadcastable:
            break
        terms, factors = user.outputs[0], factors + more
    return None


def _factors_of(node: Apply, place: int) -> list[Variable] | None:
    """Give what `node` multiplies one of its inputs by, if that is all that it does."""
    operation = getattr(node.op, "scalar_op", None)
    if isinstance(operation, scalar.Mul):
        return [x for i, x in enumerate(node.inputs) if i != place]
    if isinstance(operation, scalar.Switch) and place:
        other, is_on = fixed_value(node.inputs[3 - place]), pt.neq if place == 1 else pt.eq
        return None if other is None or other.any() else [is_on(node.inputs[0], 0)]
    return None


def _counted(table: Any, cells: np.ndarray, factors: list[Variable]) -> Variable | None:
    if (size := table.type.shape[0]) is None:
        return None
    by_term, by_entry, column = np.ones(cells.shape), [], np.zeros(size, dtype=int)
    column[cells] = np.arange(cells.shape[1])
    for factor in factors:
        if (value := fixed_value(factor)) is not None:
            by_term = by_term * value
        elif factor.broadcastable[0]:
            by_entry.append(factor[0] if factor.broadcastable[1] else factor[0, column])
        else:
            return None
    counts = pt.mul(np.bincount(cells.ravel(), by_term.ravel(), size), 1.0, *by_entry)
    return pt.switch(pt.eq(counts, 0), 0, counts * table).sum()


@functools.cache
def _register() -> None:
    """Do so at first use. PyMC and nutpie apply this group of rewrites before any gradient."""
    optdb["stabilize"].register("pymc_composite_sum_by_counts", _sum_by_counts, "fast_run")
