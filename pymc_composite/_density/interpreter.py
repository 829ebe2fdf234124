"""Run a graph as a list of NumPy calls, which costs nothing to compile.

PyTensor's own Python backend spends several times as long on checks as on arithmetic, and keeps
its values in storage that threads cannot share.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor import scalar
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.utils import import_func_from_string
from scipy import special

# Elementwise operations for which PyTensor names no NumPy function.
_UFUNCS: dict[type, Callable[..., Any]] = {
    scalar.Cast: lambda x: x,
    scalar.Identity: lambda x: x,
    scalar.Clip: np.clip,
    scalar.Second: lambda shape, x: np.broadcast_arrays(shape, x)[1],
    scalar.Softplus: partial(np.logaddexp, 0),
    scalar.Log1mexp: lambda x: np.where(x < -0.7, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    scalar.TriGamma: partial(special.polygamma, 1),
}


def python_steps(outputs: Sequence[Variable]) -> float:
    """Count the turns of the loops in Python that a call would take: infinity if it cannot run."""

    def steps(node: Apply) -> float:
        op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
        if (inner := _inner_graph(node)) is not None:
            return python_steps(inner[1])
        if isinstance(op, Elemwise):
            return 0 if _ufunc(op) else np.inf
        if isinstance(op, HasInnerGraph) or type(op).perform is Op.perform:
            return np.inf
        if op is node.op or node.op.gufunc_spec or getattr(op, "gufunc_spec", None):
            return 0
        batch = node.outputs[0].type.shape[: node.op.batch_ndim(node)]
        # An axis of unknown length holds either points or data that may be resized.
        return math.prod(length or 10 for length in batch)

    return sum(map(steps, toposort(outputs)))


def interpreter(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Callable[..., list]:
    """Make the function of a graph whose `python_steps` are finite."""
    nodes = list(toposort(outputs))
    variables = [*inputs, *(v for node in nodes for v in (*node.inputs, *node.outputs)), *outputs]
    place = {variable: i for i, variable in enumerate(dict.fromkeys(variables))}
    blank = [v.data if isinstance(v, Constant) else None for v in place][len(inputs) :]
    last_use = {v: node for node in nodes for v in node.inputs if v not in outputs}
    steps = [
        (
            _operation(node),
            [place[v] for v in node.inputs],
            [place[v] for v in node.outputs],
            [place[v] for v in node.inputs if last_use.get(v) is node],
        )
        for node in nodes
    ]

    def run(*arguments: np.ndarray) -> list:
        values = [*arguments, *blank]
        with np.errstate(all="ignore"):  # as a decorator, this would keep `run` from being pickled
            for operation, sources, targets, spent in steps:
                results = operation(*[values[i] for i in sources])
                for i, result in zip(targets, results, strict=False):
                    values[i] = result
                for i in spent:
                    values[i] = None
        return [values[place[output]] for output in outputs]

    return run


def _inner_graph(node: Apply) -> tuple[list[Variable], list[Variable]] | None:
    """Give the inputs and outputs of an operation that is itself a graph, such as `logsumexp`."""
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if not isinstance(op, OpFromGraph):
        return None
    if op is node.op:
        return op.inner_inputs, op.inner_outputs
    inner = op.fgraph.unfreeze()
    batched = {x: outer.type() for x, outer in zip(inner.inputs, node.inputs, strict=True)}
    return list(batched.values()), vectorize_graph(inner.outputs, batched)


def _ufunc(op: Elemwise) -> Callable[..., Any] | None:
    spec = getattr(op.scalar_op, "nfunc_spec", None)
    return import_func_from_string(spec[0]) if spec else _UFUNCS.get(type(op.scalar_op))


def _operation(node: Apply) -> Callable[..., Sequence]:
    op, dtype = node.op, getattr(node.outputs[0], "dtype", None)
    if isinstance(op, Elemwise):
        ufunc: Any = _ufunc(op)
        # NumPy would take the logarithm of a small integer type in half precision.
        if isinstance(ufunc, np.ufunc) and np.dtype(dtype).kind == "f":
            ufunc = partial(ufunc, dtype=dtype)
        if isinstance(op.scalar_op, scalar.Add | scalar.Mul):
            # Scalars first, so that they cost no pass over an array.
            return lambda *xs: [np.asarray(reduce(ufunc, sorted(xs, key=np.size)), dtype)]
        return lambda *xs: [np.asarray(ufunc(*xs), dtype)]
    if (inner := _inner_graph(node)) is not None:
        return interpreter(*inner)
    if isinstance(op, CAReduce):
        total = partial(op.ufunc.reduce, axis=op.axis, dtype=op.acc_dtype or dtype)
        return lambda x: [np.asarray(total(x), dtype)]
    if isinstance(op, Blockwise):
        op.prepare_node(node, None, None, impl="py")

    def perform(*xs: Any) -> list:
        storage: list[list] = [[None] for _ in node.outputs]
        op.perform(node, xs, storage)
        return [cell[0] for cell in storage]

    return perform
