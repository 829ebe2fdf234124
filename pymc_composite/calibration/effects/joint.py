"""A model's joint log density term by term, with the gradient of any weighted sum of the terms.

There is a term for each element of each prior, and one for each unit of the data. Choosing the
weights picks out the likelihood, the prior or one cluster, so these two compiled functions are all
that the rest of `effects` needs of a model.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError

from pymc_composite._density import FlatModel, Kernel, repays_compiling, without_parameter_checks
from pymc_composite._pymc.symbolic import interpreted, unchecked


class JointGraphs:
    """The graphs of the terms and of their gradient, for any data set of one model.

    `axes` names the terms that are the likelihood, each with the axis along which its units lie.
    """

    def __init__(
        self, flat: FlatModel, axes: Mapping[str, int | None], example: Sequence[np.ndarray]
    ) -> None:
        self.flat, self.axes = flat, dict(axes)
        self._inputs = [flat.position, *flat.data_inputs]
        priors = flat.priors | {k: term.sum() for k, term in flat.terms.items() if k not in axes}
        shapes = interpreted(self._inputs, [x.shape for x in unchecked(list(priors.values()))])
        self.priors: dict[str, np.ndarray] = {}
        self.prior_count = 0
        for name, shape in zip(priors, shapes(flat.start(example), *example), strict=True):
            self.priors[name] = self.prior_count + np.arange(math.prod(shape)).reshape(shape)
            self.prior_count += math.prod(shape)
        units = [
            term.sum(axis=tuple(set(range(term.ndim)) - {axis}))
            for term, axis in ((flat.terms[name], axis) for name, axis in axes.items())
        ]
        self._parts = [x.ravel().astype("float64") for x in (*priors.values(), *units)]

    @cached_property
    def terms(self) -> Kernel:
        """The terms, with no checks of parameters: a check would void a whole variable at once."""
        return Kernel(self._inputs, [pt.concatenate(unchecked(self._parts))])

    @cached_property
    def gradient(self) -> Kernel:
        """The terms, with -inf for invalid parameters, and the gradient of their weighted sum."""
        weights = pt.vector("weights", dtype="float64")
        (terms,) = rewrite_pregrad([pt.concatenate(without_parameter_checks(self._parts))])
        gradient = pt.grad(
            None, self.flat.position, known_grads={terms: weights}, disconnected_inputs="ignore"
        )
        return Kernel([weights, *self._inputs], [terms, gradient])

    @property
    def has_gradient(self) -> bool:
        """Whether every term can be differentiated."""
        try:
            return self.gradient is not None
        except (NotImplementedError, NullTypeGradError):
            return False


@dataclass(frozen=True)
class Joint:
    """The terms of one data set, end to end: those of the priors, and then those of the units."""

    graphs: JointGraphs
    arguments: Sequence[np.ndarray]
    unit_count: int
    calls: float  # about how often it will be evaluated

    @property
    def flat(self) -> FlatModel:
        """The model."""
        return self.graphs.flat

    @property
    def size(self) -> int:
        """The number of terms."""
        return self.graphs.prior_count + self.unit_count

    @property
    def units(self) -> slice:
        """Where the units lie among the terms."""
        return slice(self.graphs.prior_count, None)

    def terms(self, position: np.ndarray) -> np.ndarray:
        """Evaluate every term. One whose parameters are invalid is NaN, or meaningless."""
        return self.graphs.terms.function(self._is_compiled)(position, *self.arguments)[0]

    def gradient(self, position: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate every term, and the gradient of their weighted sum."""
        function = self.graphs.gradient.function(self._is_compiled)
        terms, gradient = function(weights, position, *self.arguments)
        return terms, gradient

    def has_density(self, position: np.ndarray) -> bool:
        """Tell whether every term and the gradient are finite."""
        return all(np.isfinite(x).all() for x in self.gradient(position, np.ones(self.size)))

    def weights(self, units: np.ndarray | float = 0.0, priors: Sequence[str] = ()) -> np.ndarray:
        """Make a weight for each term: `units` for the data, 1 for the named priors, and else 0."""
        weights = np.zeros(self.size)
        weights[self.units] = units
        for name in priors:
            weights[self.graphs.priors[name]] = 1
        return weights

    def columns(self, names: Sequence[str]) -> np.ndarray:
        """List the indices of these variables in a position."""
        return np.concatenate([np.empty(0, int), *(self.flat.spans[name] for name in names)])

    @cached_property
    def _is_compiled(self) -> bool:
        return repays_compiling(self.calls, self.size + self.graphs.terms.loop_cost)


def weighted(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiply terms by their weights. A term of weight 0 gives 0, whatever its value."""
    return np.where(weights != 0, terms, 0.0) * weights
