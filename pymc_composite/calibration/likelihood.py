"""The log-likelihood of a PyMC model, apart from its prior, as a function of a flat vector.

A sandwich needs the likelihood term by term, to sum scores within clusters, and in unconstrained
space, so that derivatives can be taken anywhere. `Likelihood` provides that, with the map back to
the natural scale on which results are reported. Simulation evaluates one likelihood on many data
sets, so chosen `pm.Data` can become inputs of the compiled functions.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor import scalar
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.math import Max, Min
from pytensor.tensor.shape import Shape, Shape_i

from pymc_composite._data.tables import as_floats
from pymc_composite._density import (
    MAX_PARAMETERS,
    Density,
    FlatModel,
    Kernel,
    Maximum,
    ModelParts,
    Objective,
    Program,
    element_labels,
    flatten,
    in_place_of,
    program_of,
    read_initvals,
    without_parameter_checks,
)
from pymc_composite._pymc.bambi import (
    bambi_facts,
    potential_roles,
    pymc_model,
    refuse_centred,
    uncentred,
)
from pymc_composite._pymc.symbolic import interpreted, is_discrete, is_log, substitute, unchecked
from pymc_composite._pymc.types import Initvals, Potentials
from pymc_composite.errors import listing
from pymc_composite.likelihoods.ordinal import unused_answers
from pymc_composite.model.calibrated import refuse_calibrated
from pymc_composite.model.interacting import interacting_part
from pymc_composite.model.latent import refuse_latent_fields
from pymc_composite.model.record import PoolRecord, counted_variables, jointly_scored, read_records
from pymc_composite.model.scored import untempered
from pymc_composite.model.weighted import unweighted


@dataclass(frozen=True)
class ChangingData:
    """Function inputs that stand for some `pm.Data`, and for the lengths of their dims.

    New data are passed as arguments, so the user's model is never changed.
    """

    model: pm.Model
    names: tuple[str, ...]
    data_inputs: dict[SharedVariable, pt.TensorVariable]

    @classmethod
    def of(cls, model: pm.Model, example: Any) -> Self:
        """Choose the data that `example`, one result of a simulator, names."""
        known = [v.name for v in model.data_vars if isinstance(v, SharedVariable)]
        if not isinstance(example, Mapping) or not set(example) <= set(known):
            raise ValueError(
                "`simulate` must return a mapping from names of the model's `pm.Data` "
                f"({listing(known) or 'it has none'}) to new values. Declare the observations as "
                "`pm.Data`, so that every use of them follows."
            )
        dims = [dim for name in example for dim in model.named_vars_to_dims.get(name, ())]
        shared = [*(model[name] for name in example), *(model.dim_lengths.get(d) for d in dims)]
        data_inputs = {
            v: pt.tensor(dtype=v.dtype, shape=(None,) * v.type.ndim)
            for v in shared
            if isinstance(v, SharedVariable)
        }
        return cls(model, tuple(example), data_inputs)

    @property
    def current(self) -> list[np.ndarray]:
        """The model's own values, in the order of `data_inputs`."""
        return [np.array(v.get_value(), dtype=v.dtype, order="C") for v in self.data_inputs]

    def like_the_model(self, data: Mapping[str, Any]) -> list[np.ndarray]:
        """Convert a data set as `arguments` does, and require the shapes of the model's own."""
        arguments = self.arguments(data)
        found, wanted = ([x.shape for x in values] for values in (arguments, self.current))
        if found != wanted:
            raise ValueError(f"`simulate` gave shapes {found}, but the data have {wanted}.")
        return arguments

    def arguments(self, data: Mapping[str, Any]) -> list[np.ndarray]:
        """Check one simulated data set, and put it in the order of `data_inputs`."""
        if set(data) != set(self.names) or not data:
            raise ValueError(f"`simulate` must return the same names each time, not {list(data)}.")
        values: dict[Any, Any] = {}
        for name, given in data.items():
            variable, array = self.model[name], as_floats(given, f"The simulated {name!r}")
            whole = is_discrete(variable)
            exact = np.isfinite(array).all() and (not whole or (array == array.round()).all())
            if array.ndim != variable.type.ndim or not exact:
                raise ValueError(
                    f"The simulated {name!r} must have {variable.type.ndim} axes, and hold finite "
                    f"numbers of type {variable.dtype}, as the model's does."
                )
            dims = self.model.named_vars_to_dims.get(name, ())
            values[variable] = array
            values |= dict(zip(map(self.model.dim_lengths.get, dims), array.shape, strict=False))
        return [np.array(values[v], dtype=v.dtype, order="C") for v in self.data_inputs]


class UnitWeights(NamedTuple):
    """The weights of every unit, for each observed variable in turn."""

    sample: np.ndarray
    clue: np.ndarray  # the typical weight of the clues
    by_row: np.ndarray  # the sample weights, or else any counts


type WeightReader = Callable[[Sequence[np.ndarray], Mapping[str, int]], UnitWeights]


def weight_reader(flat: FlatModel, names: Iterable[str], model: pm.Model) -> WeightReader:
    """Make the function from the data, and each variable's number of units, to the weights.

    `counts` are no survey weights: they are part of the likelihood, as repeated rows would be.
    """
    names, from_bambi, found = list(names), bambi_facts(model).weights, []
    counted = counted_variables(model)
    for name in names:
        rv = flat.parts.observed.get(name)
        clue, *sample = (rv is not None and unweighted(rv)[1]) or [pt.ones(())]
        found += [sample[0] if sample else pt.as_tensor(from_bambi.get(name, 1.0)), clue]
    evaluate = interpreted(flat.data_inputs, [x.ravel() + 0.0 for x in found])

    def read(arguments: Sequence[np.ndarray], counts: Mapping[str, int]) -> UnitWeights:
        values, sizes = evaluate(*arguments), [counts[name] for name in names]
        # In a single replicate the units are clues, and its one sample weight is common to them.
        by_row = np.concatenate([np.resize(*x) for x in zip(values[::2], sizes, strict=True)])
        sample = np.where(np.repeat([name in counted for name in names], sizes), 1.0, by_row)
        return UnitWeights(sample, np.repeat([*map(kish, values[1::2])], sizes), by_row)

    return read


def kish(weights: np.ndarray) -> float:
    """Compute Σw² / Σw, which is J over H for independent terms with these weights."""
    return float(weights @ weights / weights.sum()) if weights.any() else 0.0


# Values for `data_inputs`, or None for the model's own data.
type Arguments = Sequence[np.ndarray] | None


class Likelihood:
    """The likelihood's terms as graphs of `position`, and functions that evaluate them.

    `position` holds the unconstrained values of the parameters that the data depend on, and so
    leaves out any hyperparameters. The prior counts only by where it is zero.

    `example` is one simulated data set, whose `pm.Data` become inputs. Methods take values for
    those as `arguments`, where None means the model's own data.
    """

    def __init__(
        self,
        model: pm.Model,
        potentials: Potentials,
        initvals: Initvals,
        example: Any = None,
        limit: int | None = MAX_PARAMETERS,
    ) -> None:
        refuse_calibrated(model, "Use the model that it was made from.")
        refuse_centred(model)
        refuse_latent_fields(
            model,
            "likelihood to maximise or calibrate",
            "Use `pm.sample`: the field accounts for the dependence between the sites.",
        )
        if shared := jointly_scored(model):
            raise ValueError(
                f"{listing(sorted(shared))} has one θ for all the data, and so no likelihood that "
                "is a sum of terms. Use `per_replicate=True`, or pool the clues under one θ."
            )
        self.model = model = untempered(model)
        self._potentials, self._initvals = potentials, initvals
        self.data = ChangingData.of(model, {} if example is None else example)
        self.data_inputs = list(self.data.data_inputs.values())
        parts = ModelParts.of(model, initvals=read_initvals(initvals, model))
        _require_plain(parts)
        counted = [*parts.observed, *_read_potentials(model, potentials)]
        changing = {
            v: in_place_of(v, data_input) for v, data_input in self.data.data_inputs.items()
        }
        self.flat = flat = flatten(
            parts.frozen(changing), self.data_inputs, self.data.current, limit
        )
        if not (names := flat.parameters_of(counted)):
            raise ValueError("No data bear on any parameter. Add observed variables or clues.")
        self.whole_start = flat.start(self.data.current)
        self._choose_parameters(names)
        self.terms = dict(zip(counted, self._own([flat.terms[k] for k in counted]), strict=True))

    @classmethod
    def of(
        cls,
        model: Any,
        potentials: Potentials,
        initvals: Initvals,
        limit: int | None = MAX_PARAMETERS,
    ) -> Self:
        """Read the likelihood of a PyMC model, a Bambi model or, for None, the enclosing model."""
        inner = pymc_model(model)
        return cls(inner, potential_roles(model, inner, potentials), initvals, limit=limit)

    @cached_property
    def pools(self) -> list[PoolRecord]:
        """The record of each of the model's pools."""
        return read_records(self.model)

    @cached_property
    def clue_axes(self) -> dict[str, int | None]:
        """The axis of each array of terms that lists clues."""
        known = {k: axis for pool in self.pools for k, axis in pool.clue_axes.items()}
        return {name: known.get(name) for name in self.terms}

    @cached_property
    def read_weights(self) -> WeightReader:
        """The function from the data, and each variable's number of units, to their weights."""
        return weight_reader(self.flat, self.terms, self.model)

    @cached_property
    def labels(self) -> pd.Index:
        """Names for the parameters on their natural scale."""
        values = self.constrain(self.whole_start[self.active][None])
        return element_labels(self.model, {name: v.shape[1:] for name, v in values.items()})

    @cached_property
    def is_positive(self) -> np.ndarray:
        """Flags for the coordinates that are the logs of parameters."""
        flat = self.flat
        flags = [is_log(flat.parts.transforms[name]) for name in self.names]
        return np.repeat(flags, [len(flat.spans[name]) for name in self.names])

    @cached_property
    def is_hierarchical(self) -> bool:
        """Whether the prior of any parameter depends on a free variable."""
        free = self.flat.parts.free
        above = ancestors(x for name in self.names for x in free[name].owner.inputs)
        return not set(free.values()).isdisjoint(above)

    @cached_property
    def may_have_kinks(self) -> bool:
        """Whether the parameters pass through any operation that is not smooth."""
        return bool(self._branches)

    def has_kink_among(self, positions: np.ndarray, arguments: Arguments = None) -> bool:
        """Tell whether any such operation takes another branch at one row than at the first."""
        first, *others = (self._branches_at(x, *self.given(arguments)) for x in positions)
        return not all(all(map(np.array_equal, first, other)) for other in others)

    def columns(self, names: Sequence[str]) -> np.ndarray:
        """List where these variables lie in a position."""
        return np.searchsorted(self.active, np.concatenate([self.flat.spans[k] for k in names]))

    def changing(self, example: Any) -> "Likelihood":
        """Rebuild the likelihood with an input for each `pm.Data` that `example` names."""
        return Likelihood(self.model, self._potentials, self._initvals, example)

    def terms_at(self, position: np.ndarray, arguments: Arguments = None) -> dict[str, np.ndarray]:
        """Evaluate each observed variable's array of log-likelihood terms."""
        return dict(zip(self.terms, self._terms(position, *self.given(arguments)), strict=True))

    @cached_property
    def interacting(self) -> dict[str, Any]:
        """The operation of each variable whose rows interact."""
        parts = {name: interacting_part(rv) for name, rv in self.flat.parts.observed.items()}
        return {name: part.owner.op for name, part in parts.items() if part is not None}

    def separable_terms_at(
        self, position: np.ndarray, arguments: Arguments = None
    ) -> dict[str, np.ndarray]:
        """Evaluate the terms of those variables in the form that shows what each row reads."""
        found = self._separable_terms(position, *self.given(arguments))
        return dict(zip(self.interacting, found, strict=True))

    def density(self, arguments: Arguments = None, searches: float = 1) -> Density:
        """Bind the log-likelihood to data. It will be maximised about `searches` times."""
        start = self.whole_start[self.active]
        return self._program.density(start, self.given(arguments), searches=searches)

    def weighted_gradient(
        self, position: np.ndarray, weights: Sequence[np.ndarray], arguments: Arguments = None
    ) -> np.ndarray:
        """Differentiate the sum of the terms, each array of them times an array of weights."""
        return self._weighted_gradient(position, *weights, *self.given(arguments))[0]

    def constrain(
        self, positions: np.ndarray, arguments: Arguments = None
    ) -> dict[str, np.ndarray]:
        """Map each row of `positions` to the parameters on their natural scale, by name."""
        values = self._constrain(positions, *self.given(arguments))
        return dict(zip(self.names, values, strict=True))

    def natural(self, positions: np.ndarray, arguments: Arguments = None) -> np.ndarray:
        """Map each row of `positions` to a row of natural values, in the order of `labels`."""
        values = self.constrain(positions, arguments).values()
        return np.hstack([v.reshape(len(positions), -1) for v in values])

    def natural_basis(
        self, position: np.ndarray, basis: np.ndarray, arguments: Arguments = None
    ) -> np.ndarray:
        """Differentiate the natural values along each column of `basis`."""
        return self._jacobian(position, *self.given(arguments))[0] @ basis

    def names_of(self, coordinates: np.ndarray) -> str:
        """Name, for a message, the parameters that the flagged coordinates stand for."""
        origin, axes = np.zeros(len(self.active)), np.eye(len(self.active))[:, coordinates]
        return listing(self.labels[self.natural_basis(origin, axes).any(axis=1)])

    def fault_of(self, best: Maximum) -> str | None:
        """Say why a search of the model's own data found no peak, by its cause if that is known."""
        if not (fault := best.fault(self.names_of)):
            return None
        flagged = self.active[best.culprits]
        culprits = [name for name in self.names if np.isin(self.flat.spans[name], flagged).any()]
        return unused_answers(self.model, culprits) or fault

    @cached_property
    def _natural(self) -> list[pt.TensorVariable]:
        reported = uncentred({name: self.flat.natural[name] for name in self.names}, self.model)
        return self._own(list(reported.values()))

    def given(self, arguments: Arguments) -> Sequence[np.ndarray]:
        """Return `arguments`, or the model's own data if they are None."""
        return self.data.current if arguments is None else arguments

    @cached_property
    def _terms(self) -> Any:
        terms = without_parameter_checks(list(self.terms.values()))
        return Kernel([self.position, *self.data_inputs], terms).function()

    @cached_property
    def _separable_terms(self) -> Any:
        terms = [op.separable(self.terms[name]) for name, op in self.interacting.items()]
        return Kernel([self.position, *self.data_inputs], terms).function()

    @cached_property
    def _weighted_gradient(self) -> Any:
        terms = rewrite_pregrad(without_parameter_checks(list(self.terms.values())))
        weights = [pt.tensor(dtype="float64", shape=term.type.shape) for term in terms]
        total = pt.sum([(w * term).sum() for w, term in zip(weights, terms, strict=True)])
        inputs = [self.position, *weights, *self.data_inputs]
        return Kernel(inputs, [pt.grad(total, self.position)]).function()

    @cached_property
    def _branches(self) -> list[pt.TensorVariable]:
        return branches(unchecked(list(self.terms.values())), self.position)

    @cached_property
    def _branches_at(self) -> Any:
        return interpreted([self.position, *self.data_inputs], self._branches)

    @cached_property
    def _constrain(self) -> Any:
        rows = pt.matrix(shape=(None, len(self.active)), dtype="float64")
        stacked = vectorize_graph(self._natural, {self.position: rows})
        return interpreted([rows, *self.data_inputs], stacked)

    @cached_property
    def _jacobian(self) -> Any:
        row = pt.concatenate([graph.ravel() for graph in self._natural])
        jacobian = pt.jacobian(row, self.position, vectorize=True)
        return interpreted([self.position, *self.data_inputs], [jacobian])

    @cached_property
    def _program(self) -> Program:
        total = pt.sum([self.flat.terms[name].sum() for name in self.terms])
        whole = Objective.of(self.flat, total, likelihood_only=True)
        graphs = self._own([whole.target, whole.log_prior])
        return program_of(Objective(self.position, self.data_inputs, *graphs))

    def _choose_parameters(self, names: list[str]) -> None:
        self.names = names
        # Where the position lies in that of the whole model.
        self.active = np.concatenate([self.flat.spans[name] for name in names])
        self.position = pt.vector("position", shape=self.active.shape, dtype="float64")

    def _own(self, graphs: list[pt.TensorVariable]) -> list[pt.TensorVariable]:
        """Rewrite graphs of the whole model's position as graphs of the likelihood's own."""
        whole = self.position
        if len(self.active) < len(self.whole_start):
            whole = pt.constant(self.whole_start)[self.active].set(self.position)
        return substitute(graphs, {self.flat.position: whole})


def read_model(model: Any, options: dict[str, Any]) -> tuple[pm.Model, dict[str, Any]]:
    """Find the PyMC model that is meant, and the ``"potentials"`` that apply to it."""
    inner = pymc_model(model)
    return inner, {"potentials": potential_roles(model, inner, options["potentials"])}


def _read_potentials(model: pm.Model, roles: Any) -> list[str]:
    """Name the potentials that are part of the likelihood."""
    names = [potential.name for potential in model.potentials]
    given = dict.fromkeys(names, roles) if isinstance(roles, str) else roles or {}
    valid = isinstance(given, Mapping) and set(given.values()) <= {"prior", "likelihood"}
    if not valid or set(given) != set(names):
        raise ValueError(
            "A `pm.Potential` could be prior or likelihood, and the model has "
            f"{listing(names) or 'none'}. Pass `potentials='prior'` or `'likelihood'`, or a "
            "mapping from each name to one of these."
        )
    return [name for name in names if given[name] == "likelihood"]


def _require_plain(parts: ModelParts) -> None:
    """Refuse imputed and discrete variables, which cannot be differentiated as parameters."""
    gaps = [name for name in parts.free if name.endswith("_unobserved")]
    if imputed := [name.removesuffix("_unobserved") for name in gaps]:
        raise ValueError(
            f"PyMC imputes the missing values of {listing(imputed)}, which makes them parameters. "
            "Declare it as a `Clue`, whose missing terms drop out."
        )
    if discrete := [name for name, rv in parts.free.items() if is_discrete(rv)]:
        raise ValueError(
            f"{listing(discrete)} is discrete, so the likelihood has no derivative in it. Sum it "
            "out with `pm.Mixture`, or fix it with `pm.do`."
        )


def branches(graphs: list[Variable], position: Variable) -> list[Variable]:
    """Build flags that tell which branch is taken by each non-smooth operation on `position`."""
    varying, found = {position}, []
    for node in toposort(graphs):
        if varying.isdisjoint(node.inputs) or isinstance(node.op, Shape | Shape_i):
            continue
        varying.update(node.outputs)
        operation, first = getattr(node.op, "scalar_op", None), node.inputs[0]
        if isinstance(node.op, Max | Min):
            found.append(pt.eq(first, pt.math.makeKeepDims(first, node.outputs[0], node.op.axis)))
        elif isinstance(operation, scalar.Abs | scalar.Sign):
            found.append(first >= 0)
        elif isinstance(operation, scalar.Maximum | scalar.Minimum | scalar.Clip):
            found.append(pt.eq(first, node.outputs[0]))
        elif isinstance(operation, scalar.LT | scalar.GT | scalar.LE | scalar.GE):
            found.append(node.outputs[0])
    return found
