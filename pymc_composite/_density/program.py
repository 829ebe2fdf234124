"""Compile log densities, once for all those that share a structure."""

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

from pymc_composite._density.cache import remembered
from pymc_composite._density.flat import FlatModel
from pymc_composite._density.kernel import Kernel, repays_compiling
from pymc_composite._density.structure import GraphStructure
from pymc_composite._pymc.symbolic import interpreted, substitute

# Points are evaluated in blocks of about this many array cells.
_CELLS_PER_BLOCK = 2**18


@dataclass(frozen=True)
class Objective:
    """The log of what is to be integrated or maximised, as a graph of `position` and the data."""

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
        """Give the joint density, or the likelihood, with the discrete variables eliminated."""
        if log_likelihood is None:
            log_likelihood = sum((term.sum() for term in flat.terms.values()), pt.zeros(()))
        # With nothing to vary, an invalid parameter is the user's slip and not a zero density.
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
    """An objective with its data_inputs filled in. It can be sent to another process."""

    start: np.ndarray
    arguments: tuple[np.ndarray, ...]
    batches: tuple[Kernel, Kernel]  # of the objective, and of the log prior
    cells: int  # of the largest array, as a measure of what one point costs
    gradient: Kernel | None
    # Whether Numba serves the batches, and the gradient for searches. It always serves NUTS.
    compiles_batches: bool
    compiles_gradient: bool
    prior_points: np.ndarray | None = None

    @property
    def size(self) -> int:
        """The number of continuous parameters."""
        return self.start.size

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Give the objective at each point along the last axis."""
        return self._evaluate(points, self.batches[0], self.compiles_batches)

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """Give the log prior at each point along the last axis."""
        return self._evaluate(points, self.batches[1], compiled=False)

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the objective and its gradient at one point."""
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
    """The functions of one objective, each derived when first needed."""

    def __init__(self, objective: Objective, largest_constant: int) -> None:
        self.position, self.data_inputs = objective.position, objective.data_inputs
        self.outputs = rewrite_pregrad([objective.target, objective.log_prior])
        self.largest_constant = largest_constant

    def exact(self, arguments: Sequence[np.ndarray]) -> float:
        """Give the value of an objective that has no parameter to vary."""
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
        """Fill in the data_inputs, and decide what to compile from the work that the program faces.

        That is about `searches` searches for a mode, each followed by the density at some `points`.
        One that is to be `sampled` is compiled in any case, so its searches may as well use that.
        """
        cells = max(self.largest_constant, *(array.size for array in (start, *arguments)))
        kernel = self._gradient if gradient else None
        for_batches, for_gradient = self._batches[0].loop_cost, kernel.loop_cost if kernel else 0
        return Density(
            start,
            tuple(arguments),
            self._batches,
            cells,
            kernel,
            # On many points at once NumPy is little slower than Numba, and with logarithms faster.
            repays_compiling(8 * searches, points / 8 * (0.1 * cells + for_batches)),
            sampled or repays_compiling(searches * (100 + 15 * start.size), cells + for_gradient),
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
    """Give each objective a program, and the arguments that follow those of its own data_inputs."""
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
    """Give the program of one objective. An equal one has the same."""
    structure = _structure(objective)
    largest = max((value.size for value in structure.values), default=1)
    nbytes = 3 * sum(value.nbytes for value in structure.values)  # rewriting derives more
    return remembered((Program, structure.content), lambda: Program(objective, largest), nbytes)


def _structure(objective: Objective) -> GraphStructure:
    inputs = [objective.position, *objective.data_inputs]
    return GraphStructure.of_function(inputs, [objective.target, objective.log_prior])


def without_parameter_checks(graphs: list, invalid: float = -np.inf) -> list:
    """Turn the checks into switches. A check would fail a whole block for one bad point."""

    @node_rewriter([CheckParameterValue])
    def to_switch(fgraph: object, node: pt.TensorVariable) -> list | None:
        if not node.op.can_be_replaced_by_ninf:
            return None
        logp, *conditions = node.inputs
        return [pt.switch(pt.all(conditions), logp, invalid).astype(logp.dtype)]

    return rewrite_graph(graphs, include=[], custom_rewrite=dfs_rewriter(to_switch), clone=True)
