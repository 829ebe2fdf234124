"""Derive a model's log density as graphs of one unconstrained vector.

Optimisers, samplers and integrators work on a vector x, called `position`, which joins the
transformed values of all continuous free variables. With θ(x) the values on their natural scale,
the log posterior is, up to a constant,

    log p(θ(x)) + log |det ∂θ/∂x| + Σ log p(yᵢ | θ(x)).

`ModelParts` reads the graphs out of a model, so that they can be rewritten while the user's model
stays as it is. `flatten` turns them into a `FlatModel`, which holds the first two terms as
`log_prior`, and the likelihood's terms unsummed, since scores and weights need them one by one.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import CircularTransform, Interval
from pymc.initial_point import make_initial_point_expression
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import replace_vars_in_graphs
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import graph_inputs

from pymc_composite._data.labels import in_order
from pymc_composite._data.tables import as_floats
from pymc_composite._density.caching import GraphStructure, in_place_of
from pymc_composite._density.priors import can_be_drawn, joint_states
from pymc_composite._pymc.repairs import repaired
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    interpreted,
    is_discrete,
    lowered,
    random_ancestors,
    substitute,
    vectorized,
)
from pymc_composite._pymc.types import Initvals
from pymc_composite.errors import listing

_GRAPH_FIELDS = ("free", "initvals", "observed", "data", "potentials", "deterministics")

# The curvature at the mode and the proposals' covariances are dense matrices, of this size squared.
MAX_PARAMETERS = 5000


@dataclass(frozen=True)
class ModelParts:
    """The graphs of a model, by kind of variable and by name."""

    free: dict[str, Variable]
    transforms: dict[str, Any]
    initvals: dict[str, Variable]
    observed: dict[str, Variable]
    data: dict[str, Variable]
    potentials: dict[str, Variable]
    deterministics: dict[str, Variable]
    # Added to the log prior, where a transform leaves it short of integrating to 1.
    log_normaliser: float = 0.0
    # The variables whose initial values came with the call, and not with the model.
    overridden: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, model: pm.Model, log_normaliser: float = 0.0, initvals: Mapping[str, Any] | None = None
    ) -> Self:
        """Read the graphs of `model`. `initvals` that name none of its variables are ignored."""
        given = {
            rv: _initial_value(model, rv, name, initvals[name])
            for rv in model.free_RVs
            for name in (rv.name, model.rvs_to_values[rv].name)
            if initvals and name in initvals
        }
        starts = {rv: model.rvs_to_initial_values.get(rv) for rv in model.free_RVs} | given
        return cls(
            free={rv.name: rv for rv in model.free_RVs},
            transforms={rv.name: _one_to_one(model.rvs_to_transforms[rv]) for rv in model.free_RVs},
            initvals={
                rv.name: pt.as_tensor(start).astype(rv.dtype)
                for rv, start in starts.items()
                if start is not None and not isinstance(start, str)
            },
            observed={rv.name: rv for rv in model.observed_RVs},
            data={rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs},
            potentials={variable.name: variable for variable in model.potentials},
            deterministics={variable.name: variable for variable in model.deterministics},
            log_normaliser=log_normaliser,
            overridden=frozenset(rv.name for rv in given),
        )

    @property
    def graphs(self) -> list[Variable]:
        """Every graph, in a fixed order."""
        return [graph for field in _GRAPH_FIELDS for graph in getattr(self, field).values()]

    @property
    def key(self) -> Hashable:
        """What two models must share, beside their graphs' structure, to be flattened as one."""
        names = tuple(tuple(getattr(self, field)) for field in _GRAPH_FIELDS)
        return names, cloudpickle.dumps(self.transforms), self.log_normaliser

    def replaced(self, replacements: Mapping[Variable, Variable]) -> Self:
        """Replace constants or variables in every graph. A replaced variable leaves the model."""
        graphs = self.graphs
        new = dict(zip(graphs, substitute(graphs, replacements), strict=True))
        gone = {name for name, rv in (self.free | self.observed).items() if rv in replacements}
        fields: dict[str, Any] = {
            field: {name: new[g] for name, g in getattr(self, field).items() if name not in gone}
            for field in _GRAPH_FIELDS
        }
        return replace(self, **fields)

    def frozen(self, others: Mapping[Variable, Variable] | None = None) -> Self:
        """Make each `pm.Data` a constant of its present value, unless `others` replaces it."""
        constants = GraphStructure(self.graphs).parameterise([{}]).replacements
        return self.replaced({**constants, **(others or {})})


def read_initvals(initvals: Initvals, model: pm.Model | None = None) -> dict[str, Any]:
    """Key starting values by name and, given the `model`, check that it has those variables."""
    if not isinstance(initvals, Mapping | None):
        raise TypeError("`initvals` must be one mapping from variables' names to their values.")
    named = {getattr(key, "name", key): value for key, value in (initvals or {}).items()}
    if model is not None:
        require_known_initvals(named, [v.name for v in model.free_RVs + model.value_vars])
    return named


def require_known_initvals(initvals: Mapping[str, Any], known: Sequence[str]) -> None:
    """Refuse starting values for anything but the `known` free variables."""
    if unknown := [name for name in initvals if name not in known]:
        raise ValueError(
            f"`initvals` names {listing(unknown)}, but the free variables are "
            f"{listing(name for name in dict.fromkeys(known) if not name.endswith('__'))}."
        )


def _initial_value(model: pm.Model, rv: Variable, name: str, given: Any) -> Any:
    what = f"The `initvals` of {name!r}"
    if name != rv.name:  # on the transformed scale, as `model.initial_point` gives it
        value = pt.as_tensor(as_floats(given, what))
        return model.rvs_to_transforms[rv].backward(value, *rv.owner.inputs)
    dims, shape = model.named_vars_to_dims.get(name, ()), current_shape(as_tensor(rv))
    value = in_order(given, [model.coords.get(dim) for dim in dims], dims, what)
    if value.shape != shape[len(shape) - value.ndim :] or not np.isfinite(value).all():
        raise ValueError(f"{what} must be finite, and of shape {shape}.")
    return np.broadcast_to(value, shape)


def _one_to_one(transform: Any) -> Any:
    # The circular transform repeats the density along the whole line, where it has no integral.
    return Interval(-np.pi, np.pi) if isinstance(transform, CircularTransform) else transform


@dataclass(frozen=True)
class FlatModel:
    """The terms of a model's log density, as graphs of the unconstrained vector `position`.

    They also depend on the `data_inputs`, which stand for constants that vary between uses, and on
    the values of any discrete variables, whose joint states are listed in `states`.
    """

    parts: ModelParts
    data_inputs: list[pt.TensorVariable]
    position: pt.TensorVariable
    log_prior: pt.TensorVariable  # with the transforms' Jacobian
    terms: dict[str, pt.TensorVariable]  # elementwise, for observed variables and potentials
    priors: dict[str, pt.TensorVariable]  # likewise for the free variables, with their Jacobians
    states: dict[Variable, np.ndarray]  # each discrete value variable in every joint state
    values: dict[str, Variable]  # the value variable of each free variable, transformed
    pieces: dict[Variable, Variable]  # each continuous value variable, as a slice of `position`
    shapes: dict[str, tuple[int, ...]]  # of the continuous values

    def start(self, arguments: Sequence[np.ndarray]) -> np.ndarray:
        """Compute PyMC's initial point as a position, given the values of the `data_inputs`."""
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
        """Compute the continuous variables and the deterministics at each row of `positions`."""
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
        return pt.concatenate(self.prior_pieces)

    @property
    def prior_pieces(self) -> list[pt.TensorVariable]:
        """Each continuous variable's part of the `prior_position`."""
        return [as_tensor(_forward(self.parts, k)).ravel() for k in self.shapes]

    def from_pieces(self, pieces: Sequence[pt.TensorVariable]) -> list[pt.TensorVariable]:
        """Build the continuous variables from each one's part of a position."""
        given = {
            self.values[name]: _as_value(piece.reshape(shape), self.values[name])
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }
        variables = [self.parts.free[name] for name in self.shapes]
        graphs = _in_terms_of_values(variables, self.parts, self.values)
        return lowered(substitute(lowered(graphs), given))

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
    """Derive the terms of the log density.

    `example` holds one value for each of the `data_inputs`, which is used to find the variables'
    shapes. `limit` is the most parameters allowed. It may be None if the caller makes no dense
    matrix of all the parameters.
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
        pieces[values[name]] = _as_value(piece, values[name])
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


def _as_value(piece: pt.TensorVariable, value: Variable) -> Variable:
    return in_place_of(value, piece.astype(value.dtype))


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
