"""The forward and backward passes over a graph's steps, as one compiled PyTensor operation.

At step t, cell c of the carried table becomes the log of a sum over the states k of the variable
that goes. Each term is the old cell ``sources[t, k, c]`` plus the ``values`` at
``entries[:, t, k, c]``. The log partition is the first cell after the last step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad, disconnected_type
from pytensor.graph.basic import Variable

from pymc_composite._numerics.jit import vectorised
from pymc_composite._pymc.kernel_op import KernelOp, is_connected


@vectorised
def _forward_backward(
    values: np.ndarray, sources: np.ndarray, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    layers, steps, states, cells = entries.shape
    shares = np.empty((steps, cells, states))  # of each term in its sum
    old, new = np.zeros(cells), np.zeros(cells)
    for t in range(steps):
        for c in range(cells):
            top, total = -np.inf, 0.0
            for k in range(states):
                term = old[sources[t, k, c]]
                for layer in range(layers):
                    term += values[entries[layer, t, k, c]]
                shares[t, c, k], top = term, max(top, term)
            for k in range(states):
                shares[t, c, k] = np.exp(shares[t, c, k] - top)
                total += shares[t, c, k]
            for k in range(states):
                shares[t, c, k] /= total
            new[c] = top + np.log(total)
        old, new = new, old
    log_partition, slopes = np.full(1, old[0]), np.zeros(len(values))

    # The slope in a value is the probability of the states that read it.
    later, earlier = np.zeros(cells), np.zeros(cells)
    later[0] = 1.0
    for t in range(steps - 1, -1, -1):
        for c in range(cells):
            for k in range(states):
                probability = later[c] * shares[t, c, k]
                earlier[sources[t, k, c]] += probability
                for layer in range(layers):
                    slopes[entries[layer, t, k, c]] += probability
            later[c] = 0.0
        later, earlier = earlier, later
    return log_partition, slopes


class ForwardBackward(KernelOp):
    """The log partition, as a vector of one, and its gradient in the `values`."""

    kernel = _forward_backward

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Give the shapes of the log partition and of its gradient."""
        return [(1,), inputs[0]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Compute both by a scan."""
        values, sources, entries = inputs

        def step(source: Any, local: Any, carried: Any) -> Any:
            terms = carried[source] + local
            top = disconnected_grad(terms.max(axis=0))
            return top + pt.log(pt.exp(terms - top).sum(axis=0))

        sequences = [sources, values[entries].sum(axis=0)]
        start = pt.zeros(sources.type.shape[-1])
        carried = pytensor.scan(step, sequences, [start], return_updates=False)
        return [carried[-1, :1], pt.grad(carried[-1, 0], values)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Scale the gradient that is at hand."""
        if is_connected(cotangents[1]):
            return super().pullback(inputs, outputs, cotangents)
        return [cotangents[0][0] * outputs[1], disconnected_type(), disconnected_type()]
