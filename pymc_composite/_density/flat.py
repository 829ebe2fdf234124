"""A model's log density as graphs of one unconstrained vector."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import replace_vars_in_graphs
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import graph_inputs

from pymc_composite._density.discrete import joint_states
from pymc_composite._density.normalization import can_be_drawn
from pymc_composite._density.parts import ModelParts
from pymc_composite._density.structure import in_place_of
from pymc_composite._pymc.repairs import repaired
from pymc_composite._pymc.symbolic import (
    as_tensor,
    interpreted,
    is_discrete,
    lowered,
    random_ancestors,
    substitute,
    vectorized,
)
from pymc_composite.errors import listing

# The mode's curvature and the proposals are dense matrices.
MAX_PARAMETERS = 5000


@dataclass(frozen=True)
class FlatModel:
    """Graphs of `position` and `data_inputs`, and of the discrete values that `states` lists."""

    parts: ModelParts
    data_inputs: list[pt.TensorVariable]
    position: pt.TensorVariable
    log_prior: pt.TensorVariable  # with the transforms' Jacobian
    terms: dict[str, pt.TensorVariable]  # elementwise, for observed variables and potentials
    priors: dict[str, pt.TensorVariable]  # likewise for the free variables, with their Jacobians
    states: dict[Variable, np.ndarray]
    values: dict[str, Variable]  # of the free variables, transformed
    pieces: dict[Variable, Variable]  # where each continuous value lies in `position`
    shapes: dict[str, tuple[int, ...]]  # of the continuous values

    def start(self, arguments: Sequence[np.ndarray]) -> np.ndarray:
        """Give PyMC's initial point."""
        start = self._join(self._initial_values(*arguments))
        for name in self.parts.overridden & set(self.shapes):
            if not np.isfinite(start[self.spans[name]]).all():
                raise ValueError(f"The `initvals` of {name!r} must lie strictly inside its range.")
        # Equal values under an ordered transform come out infinite.
        return np.where(np.isfinite(start), start, 0.0)

    def prior_points(self, arguments: Sequence[np.ndarray], count: int) -> np.ndarray:
        """Draw from the prior, with NaN for a value that a transform rules out."""
        draw = _initial_values(self.parts, self.data_inputs, from_prior=True)
        return np.array([self._join(draw(*arguments)) for _ in range(count)])

    def constrain(self, positions: np.ndarray, arguments: Sequence[np.ndarray]) -> dict:
        """Give the continuous variables and the deterministics at each row of `positions`."""
        names, evaluate = self._natural_values
        values = evaluate(positions, *arguments)
        return dict(zip(names, values, strict=True))

    def unconstrain(self, draws: dict[str, np.ndarray]) -> np.ndarray:
        """Turn draws of every free variable, along their first axis, into rows of positions."""
        parts = self.parts
        single = {
            name: pt.tensor(dtype=rv.dtype, shape=draws[name].shape[1:])
            for name, rv in parts.free.items()
        }
        natural = {rv: in_place_of(rv, single[name]) for name, rv in parts.free.items()}
        natural |= {rv: parts.data[name] for name, rv in parts.observed.items()}
        forward = [_forward(parts, name) for name in self.shapes]
        forward = replace_vars_in_graphs(forward, natural)
        row = pt.concatenate([value.ravel() for value in lowered(forward)])
        stacked = {
            v: pt.tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in single.values()
        }
        evaluate = interpreted(list(stacked.values()), [vectorize_graph(row, stacked)])
        return evaluate(*(draws[name].astype(v.dtype) for name, v in single.items()))[0]

    def parameters_of(self, names: Sequence[str]) -> list[str]:
        """List the continuous variables that these observed variables and potentials depend on."""
        parts = self.parts
        graphs = [parts.potentials[name] for name in names if name in parts.potentials]
        graphs += [x for k in names if k in parts.observed for x in parts.observed[k].owner.inputs]
        reached = set(graph_inputs(_in_terms_of_values(graphs, parts, self.values)))
        return [name for name in self.shapes if self.values[name] in reached]

    @property
    def prior_position(self) -> pt.TensorVariable:
        """A position drawn from the prior, as a graph of the random variables and the data."""
        return pt.concatenate([as_tensor(_forward(self.parts, k)).ravel() for k in self.shapes])

    @cached_property
    def spans(self) -> dict[str, np.ndarray]:
        """Where each continuous variable lies in a position."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        return dict(zip(self.shapes, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))

    @cached_property
    def log_jacobian(self) -> pt.TensorVariable:
        """The part of `log_prior` that is due to the transforms."""
        terms = [
            as_tensor(transform.log_jac_det(self.values[name], *rv.owner.inputs)).sum()
            for name, rv in self.parts.free.items()
            if (transform := self.parts.transforms[name]) is not None
        ]
        graphs = _in_terms_of_values([sum(terms, pt.zeros(()))], self.parts, self.values)
        return lowered(substitute(lowered(graphs), self.pieces))[0]

    @cached_property
    def _initial_values(self) -> Callable:
        return _initial_values(self.parts, self.data_inputs)

    @cached_property
    def natural(self) -> dict[str, pt.TensorVariable]:
        """The continuous variables and the deterministics, as graphs of `position`."""
        parts = self.parts
        wanted = {name: parts.free[name] for name in self.shapes} | parts.deterministics
        graphs = _in_terms_of_values(list(wanted.values()), parts, self.values)
        graphs = lowered(substitute(lowered(graphs), self.pieces))
        return {
            name: graph
            for name, graph in zip(wanted, graphs, strict=True)
            if not random_ancestors([graph]) and not set(graph_inputs([graph])) & set(self.states)
        }

    @cached_property
    def _natural_values(self) -> tuple[list[str], Callable]:
        known = self.natural
        rows = pt.matrix(shape=(None, *self.position.type.shape), dtype="float64")
        stacked = vectorized(list(known.values()), {self.position: rows}, rows.shape[0])
        return list(known), interpreted([rows, *self.data_inputs], stacked)

    def _join(self, values: Sequence[np.ndarray]) -> np.ndarray:
        named = dict(zip(self.parts.free, values, strict=True))
        if any(named[name].shape != shape for name, shape in self.shapes.items()):
            raise ValueError("Sub-models that were flattened together differ in shape.")
        return np.concatenate([np.empty(0), *(named[name].ravel() for name in self.shapes)])


def flatten(
    parts: ModelParts,
    data_inputs: Sequence[pt.TensorVariable] = (),
    example: Sequence[np.ndarray] = (),
    limit: int | None = MAX_PARAMETERS,
) -> FlatModel:
    """Derive the log density. `example` holds values of the `data_inputs`, to find the shapes with.

    A caller that makes no dense matrix of all the parameters can lift the `limit` on their number.
    """
    initial = _initial_values(parts, data_inputs)(*example)
    shapes = {name: value.shape for name, value in zip(parts.free, initial, strict=True)}
    discrete = {name: rv for name, rv in parts.free.items() if is_discrete(rv)}
    states = joint_states(discrete, shapes) if discrete else {}
    shapes = {name: shape for name, shape in shapes.items() if name not in discrete}
    size = sum(map(math.prod, shapes.values()))
    if limit is not None and size > limit:
        raise ValueError(
            f"The model has {size} continuous parameters, and the limit is {limit}. "
            "Integrate some of them out in the model."
        )

    values = {name: _forward(parts, name).type(name=name) for name in parts.free}
    position = pt.vector("position", shape=(size,), dtype="float64")
    pieces, offset = {}, 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape)
        piece = position[offset:end].reshape(shape) if shape else position[offset]
        pieces[values[name]] = in_place_of(values[name], piece.astype(values[name].dtype))
        offset = end

    logps = _log_densities(parts, values)
    graphs = lowered(substitute(lowered(list(logps.values())), pieces))
    terms = dict(zip(logps, graphs, strict=True))
    if noisy := [name for name, term in terms.items() if random_ancestors([term])]:
        raise ValueError(
            f"The log density of {listing(noisy)} is random: it holds minibatches, a simulator or "
            "another model's variables. Use the whole data, and this model's own variables."
        )
    log_prior = pt.constant(np.float64(parts.log_normaliser))
    priors = {name: terms.pop(name) for name in parts.free}
    for prior in priors.values():
        log_prior = log_prior + prior.sum()
    stacked = {values[name]: table for name, table in states.items()}
    return FlatModel(
        parts,
        list(data_inputs),
        position,
        log_prior,
        terms,
        priors,
        stacked,
        values,
        pieces,
        shapes,
    )


def _log_densities(parts: ModelParts, values: dict[str, Variable]) -> dict[str, Variable]:
    variables = parts.free | parts.observed
    variables = dict(zip(variables, repaired(list(variables.values())), strict=True))
    logps = []
    if variables:
        # PyMC tells the terms apart by their values, so two may not share one.
        data = {name: value.copy() for name, value in parts.data.items()}
        logps = transformed_conditional_logp(
            list(variables.values()),
            rvs_to_values={rv: (values | data)[name] for name, rv in variables.items()},
            rvs_to_transforms={variables[name]: parts.transforms[name] for name in parts.free},
        )
    logps += _in_terms_of_values(list(parts.potentials.values()), parts, values)
    return dict(zip([*variables, *parts.potentials], logps, strict=True))


def _in_terms_of_values(
    graphs: list[Variable], parts: ModelParts, values: dict[str, Variable]
) -> list[Variable]:
    if not graphs:
        return []
    variables = parts.free | parts.observed
    return replace_rvs_by_values(
        graphs,
        rvs_to_values={rv: (values | parts.data)[name] for name, rv in variables.items()},
        rvs_to_transforms={rv: parts.transforms.get(name) for name, rv in variables.items()},
    )


def _forward(parts: ModelParts, name: str) -> Variable:
    rv, transform = parts.free[name], parts.transforms[name]
    return rv if transform is None else transform.forward(rv, *rv.owner.inputs)


def _initial_values(
    parts: ModelParts, data_inputs: Sequence[pt.TensorVariable], from_prior: bool = False
) -> Callable:
    # PyMC copies the inputs of the graph, so they are known afterwards by their names.
    named = {
        f"data_input/{i}": data_input.type(name=f"data_input/{i}")
        for i, data_input in enumerate(data_inputs)
    }
    parts = parts.replaced(dict(zip(data_inputs, named.values(), strict=True)))
    strategies: dict[str, Any] = dict(parts.initvals)
    if from_prior:
        strategies |= {name: "prior" for name in parts.free if can_be_drawn(name, parts.free)}
    values = make_initial_point_expression(
        free_rvs=list(parts.free.values()),
        rvs_to_transforms={rv: parts.transforms[name] for name, rv in parts.free.items()},
        initval_strategies={parts.free[name]: strategy for name, strategy in strategies.items()},
        return_transformed=True,
    )
    copies = {root: named[root.name] for root in graph_inputs(values) if root.name in named}
    return interpreted(list(named.values()), substitute(values, copies))
