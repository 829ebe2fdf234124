"""Compile log densities, once for all those that share a structure."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pytensor.tensor as pt
from cachetools import LRUCache
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_composite.density.flat import FlatModel
from pymc_composite.density.kernel import Kernel
from pymc_composite.density.structure import Outline, digest
from pymc_composite.symbolic import interpreted, substitute

# Points are evaluated in blocks of about this many array cells, which fit the processor's cache.
_CELLS_PER_BLOCK = 2**16

_PROGRAMS: LRUCache = LRUCache(maxsize=16)


@dataclass(frozen=True)
class Objective:
    """The log of what is to be integrated or maximised, as a graph of `position` and `slots`."""

    position: pt.TensorVariable
    slots: list[pt.TensorVariable]
    target: pt.TensorVariable
    log_prior: pt.TensorVariable

    @classmethod
    def of(
        cls,
        flat: FlatModel,
        log_likelihood: pt.TensorVariable | None = None,
        more_slots: Sequence[pt.TensorVariable] = (),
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
        return cls(flat.position, [*flat.slots, *more_slots], target.astype("float64"), log_prior)


@dataclass(frozen=True)
class Density:
    """A compiled objective with its slots filled in. It can be sent to another process."""

    start: np.ndarray
    arguments: tuple[np.ndarray, ...]
    batch: Kernel
    gradient: Kernel | None
    block: int
    prior_points: np.ndarray | None = None

    @property
    def size(self) -> int:
        """The number of continuous parameters."""
        return self.start.size

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Give the objective at each point along the last axis."""
        return self._evaluate(points, 0)

    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """Give the log prior at each point along the last axis."""
        return self._evaluate(points, 1)

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the objective and its gradient at one point."""
        assert self.gradient is not None
        value, gradient = self.gradient.call(point, *self.arguments)
        return float(value), gradient

    def _evaluate(self, points: np.ndarray, output: int) -> np.ndarray:
        rows = np.require(points.reshape(-1, self.size), float, ["C", "W"])
        values = np.empty(len(rows))
        for at in range(0, len(rows), self.block):
            block = slice(at, at + self.block)
            values[block] = self.batch.call(rows[block], *self.arguments)[output]
        return values.reshape(points.shape[:-1])


class Program:
    """The functions of one objective, each compiled when first needed."""

    def __init__(self, objective: Objective, largest_array: int) -> None:
        self.position, self.slots = objective.position, objective.slots
        self.outputs = rewrite_pregrad([objective.target, objective.log_prior])
        self.block = int(np.clip(_CELLS_PER_BLOCK // largest_array, 8, 256))

    def bind(
        self, start: np.ndarray, arguments: Sequence[np.ndarray], *, gradient: bool
    ) -> Density | float:
        """Fill in the slots. With no parameter left to vary, that gives the answer itself."""
        if not start.size:
            return float(self._exact(start, *arguments)[0])
        return self.density(start, arguments, gradient=gradient)

    def density(
        self, start: np.ndarray, arguments: Sequence[np.ndarray], *, gradient: bool = True
    ) -> Density:
        """Fill in the slots of an objective that has a parameter to vary."""
        assert start.size
        kernel = self._gradient if gradient else None
        return Density(start, tuple(arguments), self._batch, kernel, self.block)

    @cached_property
    def _exact(self) -> Callable:
        return interpreted([self.position, *self.slots], self.outputs[:1])

    @cached_property
    def _batch(self) -> Kernel:
        rows = pt.matrix(shape=(None, *self.position.type.shape), dtype="float64")
        return Kernel([rows, *self.slots], vectorize_graph(self.outputs, {self.position: rows}))

    @cached_property
    def _gradient(self) -> Kernel:
        target = self.outputs[0]
        try:
            gradient = pt.grad(target, self.position, disconnected_inputs="ignore")
        except (NotImplementedError, NullTypeGradError) as error:
            raise ValueError(
                "The log density has no gradient. Use `method='smc'`, or give `log_evidence` "
                "draws from another sampler as `idata`."
            ) from error
        return Kernel([self.position, *self.slots], [target, gradient])


def compile_all(objectives: Sequence[Objective]) -> list[tuple[Program, list[np.ndarray]]]:
    """Give each objective a program, and the arguments that follow those of its own slots."""
    groups: dict[Hashable, list[tuple[int, Outline]]] = defaultdict(list)
    for i, objective in enumerate(objectives):
        outline = _outline(objective)
        groups[outline.key].append((i, outline))

    programs = {}
    for members in groups.values():
        first, template = members[0]
        lifted = template.lift([template.variant(outline) for _, outline in members])
        old = objectives[first]
        outputs = substitute([old.target, old.log_prior], lifted.replacements)
        program = _program(Objective(old.position, old.slots + lifted.slots, *outputs))
        for (i, _), arguments in zip(members, lifted.arguments, strict=True):
            programs[i] = program, arguments
    return [programs[i] for i in range(len(objectives))]


def _program(objective: Objective) -> Program:
    outline = _outline(objective)
    key = outline.key, tuple(map(digest, outline.values))
    if key not in _PROGRAMS:
        sizes = [value.size for value in outline.values]
        # Data that may be resized are taken to be large.
        shapes = [v.type.shape for v in (objective.position, *objective.slots)]
        sizes += [_CELLS_PER_BLOCK if None in shape else int(np.prod(shape)) for shape in shapes]
        _PROGRAMS[key] = Program(objective, max(1, *sizes))
    return _PROGRAMS[key]


def _outline(objective: Objective) -> Outline:
    inputs = [objective.position, *objective.slots]
    named = {variable: (i, variable.type) for i, variable in enumerate(inputs)}
    return Outline([objective.target, objective.log_prior, *inputs], named)


def without_parameter_checks(graphs: list, invalid: float = -np.inf) -> list:
    """Turn the checks into switches. A check would fail a whole block for one bad point."""

    @node_rewriter([CheckParameterValue])
    def to_switch(fgraph: object, node: pt.TensorVariable) -> list | None:
        if not node.op.can_be_replaced_by_ninf:
            return None
        logp, *conditions = node.inputs
        return [pt.switch(pt.all(conditions), logp, invalid).astype(logp.dtype)]

    return rewrite_graph(graphs, include=[], custom_rewrite=dfs_rewriter(to_switch), clone=True)
