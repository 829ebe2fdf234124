"""The one way from a graph to a function: by NumPy or, where that repays its wait, by Numba."""

import uuid
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import cloudpickle
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise

from pymc_composite._density.cache import remembered
from pymc_composite._density.interpreter import interpreter, python_steps
from pymc_composite._density.structure import GraphStructure
from pymc_composite._pymc.symbolic import substitute
from pymc_composite._pymc.upstream import numba_function

# The rewrites that make a graph stable and short, without those that tie it to one backend.
_SIMPLIFY = RewriteDatabaseQuery(
    include=["fast_run"],
    exclude=["cxx_only", "BlasOpt", "scan", "local_pow_to_nested_squaring"],
    position_cutoff=48,
)
# In nanoseconds for each node of a graph: what Numba takes to compile it, on average over a cold
# and a warm disk cache, and what a NumPy call costs beyond about 1 for each cell of its arrays.
_COMPILING, _CALLING = 3e7, 2e3
_CELLS_PER_STEP = 100  # a turn of a loop in Python, spread over the nodes of a typical graph
_STRUCTURAL = (0, 1, -1, 2, 0.5, -0.5, np.inf, -np.inf)


def repays_compiling(calls: float, cells: float) -> bool:
    """Tell whether NumPy would take longer over these `calls`, on arrays of so many `cells`.

    No clock and no cache has a say. The two round differently, and one seed must give one answer.
    """
    return calls * (_CALLING + cells) > _COMPILING


class Kernel:
    """A function of C-ordered, writable arrays. It can be sent to another process."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        graph = FunctionGraph(list(inputs), list(outputs), clone=True)
        optdb.query(_SIMPLIFY).rewrite(graph)
        self._inputs, self._outputs, self._token = graph.inputs, graph.outputs, uuid.uuid4()

    def output(self, index: int) -> Self:
        """Give a kernel that computes only one of the outputs."""
        part = object.__new__(type(self))
        part._inputs, part._outputs = self._inputs, [self._outputs[index]]
        part._token = uuid.uuid4()
        return part

    @cached_property
    def loop_cost(self) -> float:
        """What the loops that NumPy leaves to Python cost, as a number of cells."""
        return _CELLS_PER_STEP * python_steps(self._outputs)

    def uses_numba(self, compiled: bool) -> bool:
        """Tell whether Numba was asked for, or is needed since NumPy lacks an operation."""
        return compiled or self.loop_cost == np.inf

    def function(self, compiled: bool = False) -> Callable[..., Sequence[np.ndarray]]:
        """Give the function, in Numba if it is to be `compiled` and otherwise in NumPy."""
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
        data_inputs = {constant: constant.type() for constant in _data_in(self._outputs)}
        inputs, outputs = (
            [*data_inputs.values(), *self._inputs],
            substitute(self._outputs, data_inputs),
        )
        link = _in_order(lambda: _numba_function(inputs, outputs))
        function = remembered(GraphStructure.of_function(inputs, outputs).content, link)
        return function, [np.array(constant.data, order="C") for constant in data_inputs]

    @cached_property
    def _pickled(self) -> bytes:
        # Every worker must round alike, so the graph travels after all its rewriting.
        return cloudpickle.dumps((self._inputs, self._outputs, self._linked))

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._token, self._pickled)


def _received(token: uuid.UUID, pickled: bytes) -> Kernel:
    def load() -> Kernel:
        kernel = object.__new__(Kernel)
        kernel._inputs, kernel._outputs, kernel._linked = cloudpickle.loads(pickled)
        kernel._token, kernel._pickled = token, pickled
        return kernel

    return remembered(token, _in_order(load), 2 * len(pickled))


def _numba_function(inputs: list[Variable], outputs: list[Variable]) -> Any:
    graph = FunctionGraph(inputs, outputs, clone=True)
    dfs_rewriter(_log1p_by_log).rewrite(graph)
    return pytensor.function(graph.inputs, graph.outputs, mode="NUMBA", on_unused_input="ignore")


@node_rewriter([pt.log1p])
def _log1p_by_log(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Use a plain logarithm, at half the cost, and put back what rounding took from 1 + x."""
    if node.inputs[0].dtype != "float64":
        return None
    x = scalar.float64()
    rounded = 1 + x
    lost = scalar.switch(abs(x) < 1, (x - (rounded - 1)) / rounded, 0.0)
    # As one operation, so that PyTensor does not turn it back.
    return [Elemwise(scalar.Composite([x], [scalar.log(rounded) + lost]))(*node.inputs)]


def _in_order[T](link: Callable[[], T]) -> Callable[[], T]:
    """Forbid Numba to reorder arithmetic, which it does differently afresh and from its cache."""
    return pytensor.config.change_flags(numba__fastmath=False)(link)


def _data_in(outputs: Sequence[Variable]) -> list[Variable]:
    """List the constants that may come from the data, and are not shapes or part of a formula."""
    found: dict[Variable, None] = {}
    for node in toposort(outputs):
        for constant in (x for x in node.inputs if isinstance(x, pt.TensorConstant)):
            value = constant.data
            is_arithmetic = isinstance(node.op, Elemwise) or value.dtype.kind == "f"
            if (is_arithmetic or value.size > 4) and not (value.size == 1 and value in _STRUCTURAL):
                found[constant] = None
    return list(found)
