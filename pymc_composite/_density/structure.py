"""Recognise graphs that differ only in their constants, and turn those constants into inputs.

Users' functions run on plain Python values, so that they may branch on them. What those values
became is then read off the graphs.
"""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarType
from pytensor.tensor.type import DenseTensorType
from pytensor.xtensor.type import XTensorType, as_xtensor

# The constants in which one graph differs from an structure, by their position in it.
type Variant = dict[int, np.ndarray]


@dataclass(frozen=True)
class Parameterised:
    """How to make one graph stand for several."""

    replacements: dict[Variable, Variable]
    data_inputs: list[pt.TensorVariable]
    arguments: list[list[np.ndarray]]  # for each variant, the value of each data_input


class GraphStructure:
    """The structure of `graphs`, as `key`, apart from their constants and `pm.Data`.

    The walk stops at the `named` variables, which the key knows by their names alone.
    """

    def __init__(
        self, graphs: Sequence[Variable], named: Mapping[Variable, Hashable] | None = None
    ) -> None:
        self.leaves: list[Variable] = []
        self.values: list[np.ndarray] = []
        seen = {variable: ("named", name) for variable, name in (named or {}).items()}
        steps: list[Hashable] = []
        places: dict[Variable, Hashable] = dict(seen)

        def place(variable: Variable) -> Hashable:
            if variable not in places:
                places[variable] = len(steps)
                steps.append(self._describe_root(variable))
            return places[variable]

        for node in toposort(graphs, blockers=list(seen)):
            inputs = tuple(map(place, node.inputs))
            places.update({output: (len(steps), i) for i, output in enumerate(node.outputs)})
            steps.append((node.op, inputs, tuple(output.type for output in node.outputs)))
        outputs = tuple(map(place, graphs))
        self.key: Hashable = (tuple(steps), outputs)

    @classmethod
    def of_function(cls, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Self:
        """GraphStructure a function, whose inputs are known by their order and type."""
        return cls([*outputs, *inputs], {x: (i, x.type) for i, x in enumerate(inputs)})

    @property
    def content(self) -> Hashable:
        """A key that covers the constants too."""
        return self.key, tuple(map(digest, self.values))

    def variant(self, other: "GraphStructure") -> Variant:
        """Give the constants in which `other`, of the same key, differs."""
        pairs = enumerate(zip(self.values, other.values, strict=True))
        return {i: theirs for i, (ours, theirs) in pairs if ours.tobytes() != theirs.tobytes()}

    def parameterise(self, variants: Sequence[Variant]) -> Parameterised:
        """Make an input of each constant that differs among `variants`, and freeze the rest."""
        parameterised = Parameterised({}, [], [[] for _ in variants])
        changed = set().union(*variants)
        for i, leaf in enumerate(self.leaves):
            if i not in changed and isinstance(leaf, Constant):
                continue
            first, *others = values = [variant.get(i, self.values[i]) for variant in variants]
            if all(value is first or value.tobytes() == first.tobytes() for value in others):
                tensor = pt.constant(first, dtype=leaf.dtype)
            else:
                tensor = pt.tensor(dtype=leaf.dtype, shape=first.shape)
                parameterised.data_inputs.append(tensor)
                for arguments, value in zip(parameterised.arguments, values, strict=True):
                    arguments.append(value)
            parameterised.replacements[leaf] = in_place_of(leaf, tensor)
        return parameterised

    def _describe_root(self, root: Variable) -> Hashable:
        numeric = isinstance(root.type, DenseTensorType | XTensorType | ScalarType)
        if not (numeric and isinstance(root, Constant | SharedVariable)):
            return root.signature() if isinstance(root, Constant) else root.type
        data = root.data if isinstance(root, Constant) else root.get_value(borrow=True)
        value = np.array(data, dtype=root.dtype, order="C")
        self.leaves.append(root)
        self.values.append(value)
        # PyMC takes an infinite constant to mean that there is no bound.
        return root.type, value.shape, digest(np.isinf(value)) if np.isinf(value).any() else None


def in_place_of(original: Variable, tensor: pt.TensorVariable) -> Variable:
    """Give `tensor` the kind of type that `original` has."""
    if isinstance(original.type, ScalarType):
        return pt.scalar_from_tensor(tensor)
    if isinstance(original.type, XTensorType):
        return as_xtensor(tensor, dims=original.type.dims)
    return tensor


def digest(array: Any) -> Hashable:
    """Give a short stand-in for an array, for use as a key."""
    array = np.asarray(array)
    return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest()
