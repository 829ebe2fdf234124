"""The PyTensor operations of a latent field, each a Numba kernel with another for its gradient.

A sweep visits one place after another. As a `scan` its gradient would cost the square of their
number, so under JAX these operations call their kernels back on the CPU. They have no second
derivatives.
"""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Variable

from pymc_composite._pymc.kernel_op import CallbackOp, is_connected
from pymc_composite._pymc.symbolic import is_discrete
from pymc_composite.likelihoods.fields import regressions, sweeps

_NO_DERIVATIVE = "A `vecchia_latent` field has first derivatives only, which is what NUTS needs."


class FieldOp(CallbackOp):
    """An operation whose real inputs come before its indices.

    The kernel of `gradient` takes the inputs, the outputs, and the slopes in the first `results`
    of those. Any further outputs only save it work. It returns the slopes in the real inputs.
    """

    gradient: type[CallbackOp] | None = None

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Run the gradient's kernel."""
        if self.gradient is None or any(map(is_connected, cotangents[self.results :])):
            raise NotImplementedError(_NO_DERIVATIVE)
        pairs = zip(outputs[: self.results], cotangents, strict=False)
        slopes = [given if is_connected(given) else pt.zeros_like(own) for own, given in pairs]
        indices = [disconnected_type() for x in inputs if is_discrete(x)]
        return [*self.gradient()(*inputs, *outputs, *slopes), *indices]


class RegressionGradients(FieldOp):
    """The gradient of `Regressions`."""

    kernel = regressions.regression_gradients

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shapes of the covariances and the variances."""
        return list(inputs[:2])


class Regressions(FieldOp):
    """The weights b of each place's neighbours, and its conditional variance d."""

    kernel, gradient, results = regressions.regressions, RegressionGradients, 2

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shapes of b, d and the two parts of the factors."""
        size = inputs[2][1]
        weights = inputs[1][0], None if size is None else size - 1
        return [weights, inputs[1], inputs[3], inputs[2]]


class SweepGradients(FieldOp):
    """The gradient of `Sweeps`."""

    kernel = sweeps.sweep_gradients

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shapes of the real inputs of `Sweeps`."""
        return list(inputs[:6])


class Sweeps(FieldOp):
    """The field's move δ from its start, with the precisions E and the slopes h behind it."""

    kernel, gradient, results = sweeps.swept, SweepGradients, 2

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return one value for each place, three times."""
        return [inputs[1]] * 3


class MeanGradients(FieldOp):
    """The gradient of `ConditionalMeans`."""

    kernel = sweeps.mean_gradients

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shapes of b and the values."""
        return list(inputs[:2])


class ConditionalMeans(FieldOp):
    """Each place's mean under the prior, given its neighbours."""

    kernel, gradient = sweeps.conditional_means, MeanGradients

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shape of the values."""
        return [inputs[1]]
