"""A copy that lets Numba know how an array is laid out."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.ops import DeepCopyOp
from pytensor.graph.basic import Apply


class ContiguousCopy(DeepCopyOp):
    """PyTensor's own copy, which every backend has, with a gradient."""

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> Sequence[Any]:
        """Give the shape of the input."""
        return shapes

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """Pass the gradient on."""
        return cotangents


def contiguous(values: pt.TensorVariable) -> pt.TensorVariable:
    """Give the same values, in an array that Numba takes to be contiguous.

    It takes a sum along an axis to have any layout, and then needs several times as long to
    compile a matrix product with it.
    """
    return ContiguousCopy()(values) if values.ndim else values
