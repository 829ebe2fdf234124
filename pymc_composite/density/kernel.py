"""A compiled function that is cheap to call, and is linked once in each process it is sent to."""

import threading
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import cloudpickle
import numpy as np
import pytensor
from cachetools import LRUCache, cached
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorConstant

from pymc_composite.symbolic import substitute

_LINKING = threading.Lock()


class Kernel:
    """Holds a Numba function of C-ordered, writable arrays.

    For one seed to give one answer, every worker must round alike. So what travels is the graph
    after rewriting, and Numba may not reorder arithmetic, which it does differently when it
    compiles afresh and when it reads its cache.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._token = uuid.uuid4()
        large = [v for v in graph_inputs(outputs) if _is_large_constant(v)]
        self._constants = [np.array(constant.data, order="C") for constant in large]
        slots = {constant: constant.type() for constant in large}
        inputs, outputs = [*slots.values(), *inputs], substitute(outputs, slots)
        with _LINKING, pytensor.config.change_flags(numba__fastmath=False):
            self._function = pytensor.function(
                inputs, outputs, mode="NUMBA", on_unused_input="ignore"
            )

    @cached_property
    def call(self) -> Callable[..., Any]:
        """The function without PyTensor's checks and storage, which threads could not share."""
        if "_function" not in vars(self):
            with _LINKING, pytensor.config.change_flags(numba__fastmath=False):
                self._function = _link(self._token, self._pickled)
        return partial(self._function.vm.jit_fn, *self._constants)

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self._function)

    def __getstate__(self) -> dict[str, Any]:
        return {"_token": self._token, "_pickled": self._pickled, "_constants": self._constants}


def _is_large_constant(variable: Variable) -> bool:
    """Numba cannot cache a function that has such an array built in."""
    return isinstance(variable, TensorConstant) and variable.data.nbytes > 10**6


@cached(LRUCache(maxsize=64), key=lambda token, pickled: token)
def _link(token: uuid.UUID, pickled: bytes) -> Any:
    return cloudpickle.loads(pickled)
