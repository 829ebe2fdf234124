"""Turn a model's log density into functions, once for all models that share a structure.

There are three stages, each reused as far as it can be:

- An `Objective` is a graph: the log posterior, or the log-likelihood, of a position and some data.
- A `Program` holds the functions derived from it: the value at many points at once, and the value
  and gradient at one point. Deriving them is slow, so equal objectives share one program.
- A `Density` is a program bound to particular data. It is what optimisers and samplers call.

For example, 200 hypotheses that differ only in a mean have one program, with that mean as an input,
and 200 densities.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_composite._density.caching import GraphStructure, remembered
from pymc_composite._density.flat import FlatModel
from pymc_composite._density.kernel import Kernel, repays_compiling
from pymc_composite._pymc.symbolic import interpreted, substitute

# Points are evaluated in blocks of about this many array elements, to bound the memory used.
_CELLS_PER_BLOCK = 2**18


@dataclass(frozen=True)
class Objective:
    """The log of the function to be integrated or maximised, as a graph.

    `target` and `log_prior` depend on the unconstrained vector `position` and on the `data_inputs`.
    """

    position: pt.TensorVariable
    data_inputs: list[pt.TensorVariable]
    target: pt.TensorVariable
    log_prior: pt.TensorVariable

    @classmethod
    def of(
        cls,
        flat: FlatModel,
        log_likelihood: pt.TensorVariable | None = None,
        more_inputs: Sequence[pt.TensorVariable] = (),
        *,
        likelihood_only: bool = False,
    ) -> Self:
        """Build the log joint density or, with `likelihood_only`, the log-likelihood.

        The log-likelihood defaults to the sum of the model's terms. `more_inputs` lists any inputs
        of a given one that the model lacks. Discrete variables are summed out of the joint density,
        and maximised out of the likelihood.
        """
        if log_likelihood is None:
            log_likelihood = sum((term.sum() for term in flat.terms.values()), pt.zeros(()))
        # In a model with no free variable an invalid parameter is a mistake, so it gives NaN.
        log_prior, log_likelihood = without_parameter_checks(
            [flat.log_prior, log_likelihood], -np.inf if flat.parts.free else np.nan
        )
        inside = log_likelihood if likelihood_only else log_prior + log_likelihood
        target = pt.switch(pt.isneginf(log_prior), -np.inf, inside)
        if flat.states:
            states = {value: pt.constant(table) for value, table in flat.states.items()}
            target, log_prior = vectorize_graph([target, log_prior], states)
            target = target.max() if likelihood_only else pt.logsumexp(target)
            log_prior = pt.logsumexp(log_prior)
        return cls(
            flat.position, [*flat.data_inputs, *more_inputs], target.astype("float64"), log_prior
        )


@dataclass(frozen=True)
class Density:
    """An objective bound to its data, ready to evaluate. It can be sent to another process."""

    start: np.ndarray  # the initial position
    arguments: tuple[np.ndarray, ...]  # the values of the objective's data inputs
    batches: tuple[Kernel, Kernel]  # the objective and the log prior, each at many points at once
    cells: int  # the size of the largest array, as a measure of what one point costs
    gradient: Kernel | None  # the objective and its gradient at one point
    # Whether to ask for Numba for the objective's batches, and for its gradient. NUTS uses Numba
    # regardless, as does a kernel with an operation that NumPy lacks.
    compiles_batches: bool
    compiles_gradient: bool
    prior_points: np.ndarray | None = None  # draws from the prior, which only SMC needs

    @property
    def size(self) -> int:
        """The number of continuous parameters."""
        return self.start.size

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the objective at many points, whose coordinates lie along the last axis."""
        return self._evaluate(points, self.batches[0], self.compiles_batches)

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the log prior at many points, whose coordinates lie along the last axis."""
        return self._evaluate(points, self.batches[1], compiled=False)

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Evaluate the objective and its gradient at one point."""
        assert self.gradient is not None
        value, gradient = self.gradient.function(self.compiles_gradient)(point, *self.arguments)
        return float(value), gradient

    def _evaluate(self, points: np.ndarray, kernel: Kernel, compiled: bool) -> np.ndarray:
        rows = points.reshape(-1, self.size)
        function, values = kernel.function(compiled), np.empty(len(rows))
        # NumPy loops fastest along the points, and Numba would compile again for another order.
        order: Any = "C" if kernel.uses_numba(compiled) else "F"
        count = min(max(_CELLS_PER_BLOCK // self.cells, 1), 1024)
        for at in range(0, len(rows), count):
            block = np.array(rows[at : at + count], float, order=order)
            values[at : at + count] = function(block, *self.arguments)[0]
        return values.reshape(points.shape[:-1])


class Program:
    """The functions that evaluate one objective and its gradient, derived when first needed."""

    def __init__(self, objective: Objective, largest_constant: int) -> None:
        self.position, self.data_inputs = objective.position, objective.data_inputs
        self.outputs = rewrite_pregrad([objective.target, objective.log_prior])
        self.largest_constant = largest_constant

    def exact(self, arguments: Sequence[np.ndarray]) -> float:
        """Evaluate an objective that has no continuous parameter."""
        return float(self._exact(np.empty(0), *arguments)[0])

    def density(
        self,
        start: np.ndarray,
        arguments: Sequence[np.ndarray] = (),
        *,
        gradient: bool = True,
        searches: float = 1,
        points: float = 100,
        sampled: bool = False,
    ) -> Density:
        """Bind values to the `data_inputs`, and choose between NumPy and Numba.

        The choice rests on the work expected of this program over all its densities: `searches`
        searches for a mode, each followed by an evaluation at about `points` points. A density that
        is to be `sampled` by NUTS needs a compiled gradient anyway, so its searches use that too.
        `start` is the initial position, and `gradient` says whether one is needed.
        """
        cells = max(self.largest_constant, *(array.size for array in (start, *arguments)))
        kernel = self._gradient if gradient else None
        # A search and the evaluation after it make about 8 calls on batches. On a batch, Numba
        # saves only about a tenth of NumPy's time, so only that share of the elements counts.
        batch_cells = points / 8 * (0.1 * cells + self._batches[0].loop_cost)
        # BFGS and the finite differences need about this many gradients.
        gradient_calls = searches * (100 + 15 * start.size)
        gradient_cells = cells + (kernel.loop_cost if kernel else 0)
        return Density(
            start,
            tuple(arguments),
            self._batches,
            cells,
            kernel,
            compiles_batches=repays_compiling(8 * searches, batch_cells),
            compiles_gradient=sampled or repays_compiling(gradient_calls, gradient_cells),
        )

    @cached_property
    def has_gradient(self) -> bool:
        """Whether the objective can be differentiated."""
        try:
            return self._gradient is not None
        except ValueError:
            return False

    @cached_property
    def _exact(self) -> Callable:
        return interpreted([self.position, *self.data_inputs], self.outputs[:1])

    @cached_property
    def _batches(self) -> tuple[Kernel, Kernel]:
        rows = pt.matrix(shape=(None, *self.position.type.shape), dtype="float64")
        both = Kernel(
            [rows, *self.data_inputs], vectorize_graph(self.outputs, {self.position: rows})
        )
        return both.output(0), both.output(1)

    @cached_property
    def _gradient(self) -> Kernel:
        target = self.outputs[0]
        try:
            gradient = pt.grad(target, self.position, disconnected_inputs="ignore")
        except (NotImplementedError, NullTypeGradError) as error:
            raise ValueError(
                f"The log density has no gradient ({error}). Write it from functions that have "
                "one. Only `log_evidence` and `hypothesis_odds` do without, if no method is named."
            ) from error
        return Kernel([self.position, *self.data_inputs], [target, gradient])


def compile_all(objectives: Sequence[Objective]) -> list[tuple[Program, list[np.ndarray]]]:
    """Find a program for each objective, with one for all that differ only in their constants.

    Each program comes with the values of those constants for its objective. They are passed after
    the values of the objective's own `data_inputs`.
    """
    groups: dict[Hashable, list[tuple[int, GraphStructure]]] = defaultdict(list)
    for i, objective in enumerate(objectives):
        structure = _structure(objective)
        groups[structure.key].append((i, structure))

    programs = {}
    for members in groups.values():
        first, template = members[0]
        parameterised = template.parameterise(
            [template.variant(structure) for _, structure in members]
        )
        old = objectives[first]
        outputs = substitute([old.target, old.log_prior], parameterised.replacements)
        program = program_of(
            Objective(old.position, old.data_inputs + parameterised.data_inputs, *outputs)
        )
        for (i, _), arguments in zip(members, parameterised.arguments, strict=True):
            programs[i] = program, arguments
    return [programs[i] for i in range(len(objectives))]


def program_of(objective: Objective) -> Program:
    """Return the program of one objective, from the cache if an equal one was seen before."""
    structure = _structure(objective)
    largest = max((value.size for value in structure.values), default=1)
    nbytes = 3 * sum(value.nbytes for value in structure.values)  # rewrites add derived constants
    return remembered((Program, structure.content), lambda: Program(objective, largest), nbytes)


def _structure(objective: Objective) -> GraphStructure:
    inputs = [objective.position, *objective.data_inputs]
    return GraphStructure.of_function(inputs, [objective.target, objective.log_prior])


def without_parameter_checks(graphs: list, invalid: float = -np.inf) -> list:
    """Make invalid parameters give the value `invalid`, in place of raising an error.

    Many points are evaluated at once, and one invalid point must not fail the others.
    """

    @node_rewriter([CheckParameterValue])
    def to_switch(fgraph: object, node: pt.TensorVariable) -> list | None:
        if not node.op.can_be_replaced_by_ninf:
            return None
        logp, *conditions = node.inputs
        return [pt.switch(pt.all(conditions), logp, invalid).astype(logp.dtype)]

    return rewrite_graph(graphs, include=[], custom_rewrite=dfs_rewriter(to_switch), clone=True)
