"""Exact second derivatives of a sum of terms, and the first derivatives of each term."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError

from pymc_composite.density.program import without_parameter_checks
from pymc_composite.symbolic import interpreted


@dataclass(frozen=True)
class Derivatives:
    """At one position. The lists have an entry for each vector of terms."""

    terms: list[np.ndarray]
    scores: list[np.ndarray]  # (term, parameter)
    hessian: np.ndarray


class Differentiator:
    """Takes one pass per parameter, however many terms there are.

    With each term multiplied by a weight of 1, the slope along a direction has a column of the
    Hessian as its gradient in the position, and every term's own slope as that in the weights.
    These few passes cost far less than compiling them would.
    """

    def __init__(
        self,
        position: pt.TensorVariable,
        slots: Sequence[pt.TensorVariable],
        terms: Sequence[pt.TensorVariable],
    ) -> None:
        terms = rewrite_pregrad(without_parameter_checks(list(terms)))
        ones = [pt.vector(dtype="float64") for _ in terms]
        total = pt.sum([(weights * term).sum() for weights, term in zip(ones, terms, strict=True)])
        direction = position.type()
        try:
            slope = (pt.grad(total, position) * direction).sum()
            outputs = pt.grad(slope, [position, *ones], disconnected_inputs="ignore")
        except (NotImplementedError, NullTypeGradError) as error:
            raise ValueError(
                f"PyTensor has no second derivative of this likelihood ({error}). Fix the "
                "parameter concerned, or write the log density from simpler functions."
            ) from error
        self._terms = interpreted([position, *slots], terms)
        self._pass = interpreted([position, direction, *ones, *slots], outputs)

    def __call__(self, position: np.ndarray, arguments: Sequence[np.ndarray]) -> Derivatives:
        """Differentiate, with these values in the slots."""
        terms = self._terms(position, *arguments)
        ones = [np.ones(len(term)) for term in terms]
        passes = [self._pass(position, axis, *ones, *arguments) for axis in np.eye(len(position))]
        hessian, *scores = (np.stack(column, axis=-1) for column in zip(*passes, strict=True))
        return Derivatives(terms, scores, (hessian + hessian.T) / 2)
