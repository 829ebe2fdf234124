"""Base classes for PyTensor operations that run one of this library's Numba functions.

Some likelihoods are far quicker as a hand-written loop, the *kernel*, than as a graph. Each such
operation also has a *plain form*: the same function built from PyTensor's own operations. The plain
form is used under JAX, which cannot call Numba, and for any derivative that the kernel does not
supply. A `CallbackOp` is the exception: its plain form is missing or too slow to compile, so JAX
calls back to its kernel.
"""

import functools
import hashlib
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from numba.extending import is_jitted
from pytensor.compile.mode import get_mode, optdb
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter

from pymc_composite._numerics import elementary
from pymc_composite._pymc.symbolic import is_discrete, substitute


class KernelOp(Op):
    """An operation computed by a Numba function from arrays to a tuple of arrays.

    A subclass sets `kernel`, and defines `shapes` and `plain`. Integer inputs are indices and are
    cast to int32. All other inputs are float64, and so by default are the outputs.
    """

    __props__ = ()
    kernel: Any
    output_dtype = "float64"

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Compute the shapes of the outputs from those of the inputs."""
        raise NotImplementedError

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Build the same outputs from PyTensor's own operations."""
        raise NotImplementedError

    def make_node(self, *given: Any) -> Apply:
        """Apply the operation."""
        _register()
        tensors = map(pt.as_tensor, given)
        inputs = [x.astype("int32" if is_discrete(x) else "float64") for x in tensors]
        shapes = self.shapes(*(x.type.shape for x in inputs))
        return Apply(self, inputs, [pt.tensor(dtype=self.output_dtype, shape=x) for x in shapes])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Sequence[Any]]:
        """Compute the shapes of the outputs, for PyTensor's rewrites."""
        return [tuple(shape) for shape in self.shapes(*shapes)]

    @classmethod
    def run(cls, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """Run the kernel on arrays of its own types."""
        return _compiled(cls.kernel, arrays)(*arrays)

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list[list]) -> None:
        """Run the kernel from Python."""
        for cell, value in zip(storage, self.run(*inputs), strict=True):
            cell[0] = value

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Differentiate the plain form, which serves any higher derivative."""
        own = [x.type() for x in inputs]
        pairs = zip(self.plain(*own), cotangents, strict=True)
        known = {output: given for output, given in pairs if is_connected(given)}
        varying = [x for x in own if not is_discrete(x)]
        slopes = pt.grad(None, varying, known_grads=known, disconnected_inputs="ignore")
        found = iter(substitute(slopes, dict(zip(own, inputs, strict=True))))
        return [disconnected_type() if is_discrete(x) else next(found) for x in inputs]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Tell PyTensor that indices have no gradient."""
        return [[not is_discrete(x)] * len(node.outputs) for x in node.inputs]

    def __setstate__(self, state: dict) -> None:
        _register()
        self.__dict__.update(state)

    def __getstate__(self) -> dict:
        return {"pickled": True}  # an empty state would not reach `__setstate__`


class PointwiseOp(KernelOp):
    """A scalar function of a few numbers, applied to each column of a matrix.

    The kernel returns the values and their first derivatives together, since they share most work.
    """

    def values(self, *arguments: pt.TensorVariable) -> pt.TensorVariable:
        """Build the function from PyTensor's own operations."""
        raise NotImplementedError

    def of(self, *arguments: Any) -> pt.TensorVariable:
        """Apply the function to arguments that broadcast against each other."""
        full = pt.broadcast_arrays(*(pt.as_tensor(x).astype("float64") for x in arguments))
        values = self(pt.stack([x.ravel() for x in full]))[0]
        return values.reshape(tuple(full[0].shape), ndim=full[0].ndim)

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Compute the shapes of the values and of their derivatives."""
        return [inputs[0][1:], inputs[0]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Build the values and their derivatives from PyTensor's own operations."""
        count = len(inspect.signature(self.values).parameters)
        values = self.values(*(inputs[0][i] for i in range(count)))
        return [values, pt.grad(values.sum(), inputs[0])]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Apply the chain rule to the derivatives that the kernel has already computed."""
        if is_connected(cotangents[1]):
            return super().pullback(inputs, outputs, cotangents)
        return [cotangents[0] * outputs[1]]


class CallbackOp(KernelOp):
    """An operation whose kernel JAX calls. Any `pullback` is of its first `results` outputs."""

    results = 1


class PointwiseCallbackOp(CallbackOp, PointwiseOp):
    """A `PointwiseOp` whose kernel JAX calls, as its plain form would take minutes to compile."""


def is_connected(cotangent: Variable) -> bool:
    """Tell whether the cost depends on the output that this cotangent belongs to."""
    return not isinstance(cotangent.type, DisconnectedType)


def _compiled(kernel: Any, inputs: Sequence[Any]) -> Any:
    """Compile the kernel once for arrays of any layout, writable or not, and return it."""
    if not kernel.signatures:
        kinds = ((numba.from_dtype(np.dtype(x.dtype)), x.ndim) for x in inputs)
        kernel.compile(tuple(numba.types.Array(*kind, "A", readonly=True) for kind in kinds))
        kernel.disable_compile()
    return kernel


@node_rewriter([KernelOp])
def _to_plain_form(graph: Any, node: Apply) -> list[Variable] | None:
    if isinstance(node.op, CallbackOp):
        return _register_callbacks()
    own = [x.type() for x in node.inputs]
    return substitute(node.op.plain(*own), dict(zip(own, node.inputs, strict=True)))


@functools.cache
def _register() -> None:
    """Register with Numba and JAX at first use, so that importing the package changes nothing."""
    from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

    @register_funcify_and_cache_key(KernelOp)
    def for_numba(op: KernelOp, node: Apply, **_: Any) -> tuple[Callable, str]:
        kernel = _compiled(type(op).kernel, node.inputs)
        call = (lambda *x: kernel(*x)) if node.nout > 1 else (lambda *x: kernel(*x)[0])
        call.__name__ = kernel.__name__
        # PyTensor's cache holds a copy of the kernel, which must not outlive the kernel's source.
        callees = filter(is_jitted, kernel.py_func.__globals__.values())
        modules: dict[Any, None] = dict.fromkeys(
            [*(inspect.getmodule(f.py_func) for f in (kernel, *callees)), elementary]
        )
        source = kernel.__name__ + "".join(map(inspect.getsource, modules))
        return numba_njit(call), hashlib.sha256(source.encode()).hexdigest()

    optdb.register("pymc_composite_plain_forms", dfs_rewriter(_to_plain_form), "jax", position=0.1)


@functools.cache
def _register_callbacks() -> None:
    """Register with JAX once it is asked for, since it is optional and slow to import."""
    import jax
    from pytensor.link.jax.dispatch import jax_funcify

    @jax_funcify.register(CallbackOp)
    def for_jax(op: CallbackOp, node: Apply, **_: Any) -> Callable:
        dtype = jax.dtypes.canonicalize_dtype(op.output_dtype)
        varies = [not isinstance(x, Constant) for x in node.inputs]

        def on_host(*arrays: Any) -> list[np.ndarray]:
            sent = iter(arrays)  # each costs a transfer, so the constants stay here
            given = [
                np.asarray(next(sent) if flag else x.data, x.dtype)
                for x, flag in zip(node.inputs, varies, strict=True)
            ]
            return [x.astype(dtype, copy=False) for x in op.run(*given)]

        @jax.custom_vjp
        def call(*arrays: Any) -> list:
            kinds = [jax.ShapeDtypeStruct(x, dtype) for x in op.shapes(*map(np.shape, arrays))]
            sent = itertools.compress(arrays, varies)
            return jax.pure_callback(on_host, kinds, *sent, vmap_method="sequential")

        def forward(*arrays: Any) -> tuple[list, list]:
            results = call(*arrays)
            return results, [*arrays, *results]

        def backward(saved: list, cotangents: list) -> tuple:
            graph, has_gradient = _pullback_graph(node)
            found = iter(jax_funcify(graph)(*saved, *cotangents[: op.results]))
            return tuple(next(found) if flag else None for flag in has_gradient)

        call.defvjp(forward, backward)
        return call if node.nout > 1 else lambda *arrays: call(*arrays)[0]


def _pullback_graph(node: Apply) -> tuple[FunctionGraph, list[bool]]:
    """Build for JAX the map from a node's inputs, outputs and cotangents to its gradients.

    The flags tell which of the inputs have a gradient.
    """
    inputs, outputs = ([x.type() for x in group] for group in (node.inputs, node.outputs))
    cotangents = [x.type() for x in outputs[: node.op.results]]
    read = [
        x if isinstance(x, Constant) else own for x, own in zip(node.inputs, inputs, strict=True)
    ]
    unused = [DisconnectedType()() for _ in outputs[len(cotangents) :]]
    slopes = node.op.pullback(read, outputs, [*cotangents, *unused])
    flags = [isinstance(x, pt.TensorVariable) for x in slopes]
    gradients = list(itertools.compress(slopes, flags))
    graph = FunctionGraph([*inputs, *outputs, *cotangents], gradients)
    get_mode("JAX").optimizer.rewrite(graph)
    return graph, flags
