"""Run a graph that is evaluated many times, in NumPy or compiled by Numba.

Compiling takes seconds to minutes, while most searches and integrals are over in less. So a
`Kernel` runs its graph as a sequence of NumPy calls, unless one of these holds:

1. NUTS will call it.
2. It has an operation that NumPy lacks, such as a `scan`.
3. Its calls will process more than `_WORTH_COMPILING` array elements in all (`repays_compiling`).

The rule uses no clock and no state of a cache, because the two backends round differently, and one
seed must give one answer.

The NumPy backend is the small `interpreter` below. PyTensor's own Python backend spends most of its
time on checks, applies some elementwise functions one number at a time, and keeps its values in
storage that threads cannot share. `tests/benchmarks/backends.py` compares all three.
"""

import math
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from typing import Any, Self

import cloudpickle
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.utils import import_func_from_string
from scipy import special

from pymc_composite._density.caching import GraphStructure, remembered
from pymc_composite._pymc.symbolic import substitute
from pymc_composite._pymc.upstream import numba_function

# The rewrites that make a graph stable and short, without those that tie it to one backend.
_SIMPLIFY = RewriteDatabaseQuery(
    include=["fast_run"],
    exclude=["cxx_only", "BlasOpt", "scan", "local_pow_to_nested_squaring"],
    position_cutoff=48,
)
# Work is counted in array elements. Compiling a graph takes about as long as NumPy takes to run it
# on this many. Both times grow with the number of nodes, so that drops out.
_WORTH_COMPILING = 30_000_000
# The overheads of one call, and of one iteration of a Python loop within it, in the same unit.
_CALL_OVERHEAD, _LOOP_OVERHEAD = 2000, 100
# Constants that stay in the compiled code. Others become inputs, so that new data reuse that code.
_FORMULA_CONSTANTS = (0, 1, -1, 2, 0.5, -0.5, np.inf, -np.inf)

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


def repays_compiling(calls: float, cells: float) -> bool:
    """Tell whether so many `calls`, each on arrays of `cells` elements, are worth compiling."""
    return calls * (_CALL_OVERHEAD + cells) > _WORTH_COMPILING


class Kernel:
    """A graph as a function of C-ordered, writable arrays, which returns a sequence of arrays.

    It can be called from several threads, and sent to another process.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        graph = FunctionGraph(list(inputs), list(outputs), clone=True)
        optdb.query(_SIMPLIFY).rewrite(graph)
        self._inputs, self._outputs, self._token = graph.inputs, graph.outputs, uuid.uuid4()

    def output(self, index: int) -> Self:
        """Make a kernel that computes only one of the outputs."""
        part = object.__new__(type(self))
        part._inputs, part._outputs = self._inputs, [self._outputs[index]]
        part._token = uuid.uuid4()
        return part

    @cached_property
    def loop_cost(self) -> float:
        """The cost of a call's Python loops, in array elements: inf if NumPy cannot run it."""
        return _LOOP_OVERHEAD * python_steps(self._outputs)

    def uses_numba(self, compiled: bool) -> bool:
        """Tell whether Numba was asked for, or is needed since NumPy lacks an operation."""
        return compiled or self.loop_cost == np.inf

    def function(self, compiled: bool = False) -> Callable[..., Sequence[np.ndarray]]:
        """Return the function: Numba's if it is to be `compiled` or must be, and else NumPy's."""
        return self._compiled if self.uses_numba(compiled) else self._interpreted

    @cached_property
    def _interpreted(self) -> Callable[..., Sequence[np.ndarray]]:
        return interpreter(self._inputs, self._outputs)

    @cached_property
    def _compiled(self) -> Callable[..., Sequence[np.ndarray]]:
        function, data = self.numba_form
        return partial(function, *data)

    @property
    def numba_form(self) -> tuple[Callable, list[np.ndarray]]:
        """Numba's own function, and the data that go before its other arguments.

        Graphs that differ only in their data share the function.
        """
        return numba_function(self._linked[0]), self._linked[1]

    @cached_property
    def _linked(self) -> tuple[Any, list[np.ndarray]]:
        """The compiled PyTensor function, with the data made inputs, and those data."""
        data_inputs = {constant: constant.type() for constant in _data_constants(self._outputs)}
        inputs, outputs = (
            [*data_inputs.values(), *self._inputs],
            substitute(self._outputs, data_inputs),
        )
        link = _without_fastmath(lambda: _numba_function(inputs, outputs))
        function = remembered(GraphStructure.of_function(inputs, outputs).content, link)
        return function, [np.array(constant.data, order="C") for constant in data_inputs]

    @cached_property
    def _pickled(self) -> bytes:
        # Every worker must round alike, so the graph travels after all its rewriting.
        return cloudpickle.dumps((self._inputs, self._outputs, self._linked))

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._token, self._pickled)


def _received(token: uuid.UUID, pickled: bytes) -> Kernel:
    """Unpickle a kernel, once in each process however many tasks carry it."""

    def load() -> Kernel:
        kernel = object.__new__(Kernel)
        kernel._inputs, kernel._outputs, kernel._linked = cloudpickle.loads(pickled)
        kernel._token, kernel._pickled = token, pickled
        return kernel

    return remembered(token, _without_fastmath(load), 2 * len(pickled))


def _numba_function(inputs: list[Variable], outputs: list[Variable]) -> Any:
    graph = FunctionGraph(inputs, outputs, clone=True)
    return pytensor.function(graph.inputs, graph.outputs, mode="NUMBA", on_unused_input="ignore")


def _without_fastmath[T](link: Callable[[], T]) -> Callable[[], T]:
    """Forbid Numba to reorder arithmetic, which it does differently afresh and from its cache."""
    return pytensor.config.change_flags(numba__fastmath=False)(link)


def _data_constants(outputs: Sequence[Variable]) -> list[Variable]:
    """List the constants that may come from the data, and are not shapes or part of a formula."""
    found: dict[Variable, None] = {}
    for node in toposort(outputs):
        for constant in (x for x in node.inputs if isinstance(x, pt.TensorConstant)):
            value = constant.data
            is_arithmetic = isinstance(node.op, Elemwise) or value.dtype.kind == "f"
            if (is_arithmetic or value.size > 4) and not (
                value.size == 1 and value in _FORMULA_CONSTANTS
            ):
                found[constant] = None
    return list(found)


def python_steps(outputs: Sequence[Variable]) -> float:
    """Count the iterations of Python loops in one call, or return inf if NumPy cannot run it."""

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
    """Turn a graph into a function that makes one NumPy call for each node.

    Its `python_steps` must be finite. Each intermediate array is freed after its last use.
    """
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
    """Return the inputs and outputs of an operation that is itself a graph, like `logsumexp`."""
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
