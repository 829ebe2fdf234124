"""Recognise equal graphs, so that work on one can be reused for another.

PyTensor compares variables by identity, so two models built by the same code look unrelated.
`GraphStructure` computes a hashable key from a graph's operations and types, and lists its
constants separately. Graphs with one key differ only in those constants. Once the constants that
differ are made inputs, one compiled function serves them all. Users' functions can therefore run on
plain Python values, and even branch on them.

`remembered` is the library's one cache in memory. It holds derived graphs, compiled functions and
quasi-random points, and drops the least recently used beyond `MAX_BYTES`.
"""

import hashlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from cachetools import LRUCache
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarType
from pytensor.tensor.type import DenseTensorType
from pytensor.xtensor.type import XTensorType, as_xtensor

MAX_BYTES = 2**29
# About what a graph, or the machine code made from it, takes apart from its data.
_ENTRY_BYTES = 2**22

_entries: LRUCache = LRUCache(MAX_BYTES, getsizeof=lambda entry: entry[1])
# PyTensor's rewriting and linking are not safe in several threads at once.
_lock = threading.RLock()

# The constants in which a graph differs from a `GraphStructure`, by their index in its `values`.
type Variant = dict[int, np.ndarray]


def remembered[T](key: Hashable, make: Callable[[], T], nbytes: int = 0) -> T:
    """Return the cached result for `key`, calling `make` if there is none.

    `nbytes` is the size of the data that the result holds, which counts toward the cache's limit.
    """
    with _lock:
        entry = _entries.get(key) or (make(), _ENTRY_BYTES + nbytes)
        if entry[1] <= MAX_BYTES:
            _entries[key] = entry
        return entry[0]


def clear_caches() -> None:
    """Free the graphs, compiled functions and quasi-random points that are kept in memory.

    They take at most about 0.5 GB, and no result depends on them. The machine code on disk is
    PyTensor's, and the command ``pytensor-cache purge`` clears it.

    Examples
    --------
    >>> pmc.clear_caches()
    """
    with _lock:
        _entries.clear()


@dataclass(frozen=True)
class Parameterised:
    """The replacements that let one graph stand for several that differ in their constants."""

    replacements: dict[Variable, Variable]
    data_inputs: list[pt.TensorVariable]
    arguments: list[list[np.ndarray]]  # for each variant, the value of each data input


class GraphStructure:
    """A hashable description of `graphs`, apart from their constants and `pm.Data`.

    `key` describes the operations and types. `leaves` lists the constants and `pm.Data`, and
    `values` their present values. The walk stops at the `named` variables, which the key identifies
    by name alone.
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
        """Describe a function, whose inputs are identified by their order and type."""
        return cls([*outputs, *inputs], {x: (i, x.type) for i, x in enumerate(inputs)})

    @property
    def content(self) -> Hashable:
        """A key that covers the constants too."""
        return self.key, tuple(map(digest, self.values))

    def variant(self, other: "GraphStructure") -> Variant:
        """Return the constants in which `other`, a structure with the same key, differs."""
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
    """Convert `tensor` to the kind of type that `original` has, so that it can replace it."""
    if isinstance(original.type, ScalarType):
        return pt.scalar_from_tensor(tensor)
    if isinstance(original.type, XTensorType):
        return as_xtensor(tensor, dims=original.type.dims)
    return tensor


def digest(array: Any) -> Hashable:
    """Hash an array's shape, type and contents, for use in a cache key."""
    array = np.asarray(array)
    return array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest()
