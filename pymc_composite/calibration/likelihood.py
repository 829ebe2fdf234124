"""The likelihood of a model, as a function of the parameters that reach it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors

from pymc_composite._density import (
    MAX_PARAMETERS,
    Density,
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
from pymc_composite._pymc.bambi import refuse_centred, uncentred
from pymc_composite._pymc.symbolic import interpreted, is_discrete, is_log, substitute, unchecked
from pymc_composite._pymc.types import Initvals, Potentials
from pymc_composite.calibration.changing_data import ChangingData
from pymc_composite.calibration.kinks import branches
from pymc_composite.calibration.unit_weights import WeightReader, weight_reader
from pymc_composite.errors import listing
from pymc_composite.likelihoods.unused_answers import unused_answers
from pymc_composite.model.calibrated import refuse_calibrated
from pymc_composite.model.record import PoolRecord, jointly_scored, read_records
from pymc_composite.model.scored import untempered

# Values for the data_inputs, or None for the model's own data.
type Arguments = Sequence[np.ndarray] | None


class Likelihood:
    """Graphs of `position`, which is unconstrained and leaves out any hyperparameters.

    The prior counts only by where it is zero. The `pm.Data` that `example` names are data_inputs.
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
        if shared := jointly_scored(model):
            raise ValueError(
                f"{listing(sorted(shared))} has one θ for all the data, and so no likelihood that "
                "is a sum of terms. Use `per_replicate=True`, or pool the clues under one θ."
            )
        self.model = model = untempered(model)
        self._options = potentials, initvals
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
        self.names = flat.parameters_of(counted)
        if not self.names:
            raise ValueError("No data bear on any parameter. Add observed variables or clues.")

        # Where the position lies in that of the whole model.
        self.active = np.concatenate([flat.spans[name] for name in self.names])
        self.whole_start = flat.start(self.data.current)
        self.position = pt.vector("position", shape=self.active.shape, dtype="float64")
        self.terms = dict(zip(counted, self._own([flat.terms[k] for k in counted]), strict=True))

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

    def changing(self, example: Any) -> "Likelihood":
        """Give the same likelihood, with a data_input for each `pm.Data` that `example` names."""
        return Likelihood(self.model, *self._options, example)

    def terms_at(self, position: np.ndarray, arguments: Arguments = None) -> dict[str, np.ndarray]:
        """Give each array of terms."""
        return dict(zip(self.terms, self._terms(position, *self.given(arguments)), strict=True))

    def density(self, arguments: Arguments = None, searches: float = 1) -> Density:
        """Give the log-likelihood. `searches` is about how often it will be maximised."""
        start = self.whole_start[self.active]
        return self._program.density(start, self.given(arguments), searches=searches)

    def constrain(
        self, positions: np.ndarray, arguments: Arguments = None
    ) -> dict[str, np.ndarray]:
        """Give each parameter on its natural scale, at each row of `positions`."""
        values = self._constrain(positions, *self.given(arguments))
        return dict(zip(self.names, values, strict=True))

    def natural(self, positions: np.ndarray, arguments: Arguments = None) -> np.ndarray:
        """Give rows of the same values, in the order of `labels`."""
        values = self.constrain(positions, arguments).values()
        return np.hstack([v.reshape(len(positions), -1) for v in values])

    def natural_basis(
        self, position: np.ndarray, basis: np.ndarray, arguments: Arguments = None
    ) -> np.ndarray:
        """Give the derivatives of the natural values along each axis of `basis`."""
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
        """Give these values of the data, or for None the model's own."""
        return self.data.current if arguments is None else arguments

    @cached_property
    def _terms(self) -> Any:
        terms = without_parameter_checks(list(self.terms.values()))
        return Kernel([self.position, *self.data_inputs], terms).function()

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

    def _own(self, graphs: list[pt.TensorVariable]) -> list[pt.TensorVariable]:
        whole = self.position
        if len(self.active) < len(self.whole_start):
            whole = pt.constant(self.whole_start)[self.active].set(self.position)
        return substitute(graphs, {self.flat.position: whole})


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
