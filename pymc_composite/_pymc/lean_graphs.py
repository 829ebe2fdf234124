"""Forms of common operations that give the same values, and that Numba compiles sooner.

Before `pm.sample` takes its first step, Numba compiles each node of the log density and of its
gradient, at about half a second a node and several seconds for some. A mixture over classes is made
of operations whose usual gradients are among the slowest:

- The gradient of a concatenation is a `Split`, where slices would do.
- That of `logsumexp` is taken through the maximum that steadies it, whose terms then cancel.
- `means[j]`, vectorised over j, is a loop, and its gradient has a copy of `means` for each j.
- PyMC's simplex transform has two concatenations and a `logsumexp`.

`tests/benchmarks/first_answer.py` measures the wait.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import SimplexTransform
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.scalar import UnaryScalarOp
from pytensor.tensor.basic import Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_composite._pymc.symbolic import fixed_value, is_discrete
from pymc_composite._pymc.upstream import LogSumExp

# The positions are a constant of the graph, and Numba does not cache one with a large constant.
_MOST_POSITIONS = 10_000


class _Positive(UnaryScalarOp):
    """+x, which no rewrite removes, so that a sum of it or of its gradient joins its loop."""

    name, nfunc_spec = "positive", ("positive", 1, 1)

    def impl(self, x: Any) -> Any:
        return x

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [self(cotangents[0])]

    def c_code(self, node: Apply, name: str, inputs: Any, outputs: Any, sub: Any) -> str:
        return f"{outputs[0]} = {inputs[0]};"


_positive = Elemwise(_Positive())


class _SlicedJoin(Join):
    """A concatenation whose gradient is taken by slices."""

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        ends = accumulate((x.shape[self.axis] for x in inputs), initial=0)
        before = (slice(None),) * self.axis
        return [
            _positive(pt.specify_shape(cotangents[0][(*before, slice(*span))], x.type.shape))
            for x, span in zip(inputs, pairwise(ends), strict=True)
        ]


class _LogSumExp(LogSumExp):
    """log Σ exp(x), whose gradient exp(x - log Σ exp(x)) reuses its value."""

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        total, slope = (pt.expand_dims(x[0], self.axis) for x in (outputs, cotangents))
        return [slope * pt.exp(inputs[0] - pt.switch(pt.isneginf(total), 0.0, total))]


def logsumexp(values: pt.TensorVariable, axis: int) -> pt.TensorVariable:
    """Compute `pt.logsumexp` along one axis. Its gradient is 0 where all the values are -inf."""
    return _LogSumExp(axis=(axis % values.ndim,))(values)


def concatenate(pieces: Sequence[pt.TensorVariable], axis: int = 0) -> pt.TensorVariable:
    """Compute `pt.concatenate`, for floats and an `axis` that is not negative."""
    return _SlicedJoin(axis)(*pieces) if len(pieces) > 1 else pieces[0]


class LeanSimplex(SimplexTransform):
    """PyMC's simplex transform for `count` shares: the softmax of (z₁, …, zₙ, -Σz)."""

    def __init__(self, count: int) -> None:
        self.count = count

    def forward(self, value: Any, *inputs: Any) -> Any:
        """Map shares to their centred logs, without the last."""
        centring = np.eye(self.count)[:-1] - 1 / self.count
        return (centring * pt.log(value)[..., None, :]).sum(axis=-1)

    def backward(self, value: Any, *inputs: Any) -> Any:
        """Map those back to shares."""
        completion = np.vstack([np.eye(self.count - 1), -np.ones(self.count - 1)])
        shares = pt.exp((completion * pt.as_tensor(value)[..., None, :]).sum(axis=-1))
        return _positive(shares / shares.sum(axis=-1, keepdims=True))

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """Compute the log Jacobian of `backward`."""
        return np.log(self.count) + pt.log(self.backward(value)).sum(axis=-1)


def lean(graph: pt.TensorVariable) -> pt.TensorVariable:
    """Copy a graph, with the lean forms of its concatenations and of its indexing."""
    rewriter = dfs_rewriter(_sliced_join, _flat_index)
    return rewrite_graph(graph, include=[], custom_rewrite=rewriter, clone=True)


@node_rewriter([Join])
def _sliced_join(graph: Any, node: Apply) -> list[Variable] | None:
    if type(node.op) is not Join or any(map(is_discrete, node.inputs)):
        return None
    return [concatenate(node.inputs, node.op.axis)]


@node_rewriter([AdvancedSubtensor, Blockwise])
def _flat_index(graph: Any, node: Apply) -> list[Variable] | None:
    """Replace fixed indices into a small array by positions in its flattened form."""
    table, *indices = node.inputs
    is_indexing = isinstance(getattr(node.op, "core_op", node.op), Subtensor | AdvancedSubtensor)
    if not is_indexing or table.ndim < 2 or None in table.type.shape:
        return None
    if (size := math.prod(table.type.shape)) > _MOST_POSITIONS:
        return None
    numbered = pt.constant(np.arange(size).reshape(table.type.shape))
    positions = fixed_value(node.op(numbered, *indices))
    if positions is None or positions.size > _MOST_POSITIONS:
        return None
    if np.array_equal(positions.ravel(), np.arange(size)):
        return [table.reshape(positions.shape)]
    return [table.ravel()[positions]]
