"""The two sides of each ratio, as objectives with θ and the weights as inputs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size

from pymc_composite._density import (
    FlatModel,
    Objective,
    Parameterised,
    Program,
    compile_all,
    flatten,
)
from pymc_composite._pymc.interrupts import interruptible
from pymc_composite._pymc.symbolic import as_tensor, building_many, substitute, vectorized
from pymc_composite._pymc.upstream import stop_gradient
from pymc_composite.hypotheses.problem import Problem, under
from pymc_composite.hypotheses.submodels import SubModel, Template
from pymc_composite.model.axes import along_clue_axis, by_replicate_and_clue
from pymc_composite.model.weighted import WeightedRV

# A sub-model, and the weights of each clue's members.
type Request = tuple[SubModel, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class WeightedSubModel:
    """One sub-model under one column of weights."""

    flat: FlatModel
    objective: Objective
    start: np.ndarray
    arguments: list[np.ndarray]
    clue_terms: pt.TensorVariable  # the weighted clues' part of the objective
    clues: list[str]  # whose weights fill the objective's data_inputs after those of `flat`


def flatten_sides(
    requests: Mapping[Any, Request],
    *,
    likelihood_only: bool = False,
    given: Parameterised | None = None,
) -> dict[Any, WeightedSubModel | Exception]:
    """Derive each template's log density once. A side that cannot be derived gives its error.

    The random variables that are `given` become the last data_inputs of each flat model.
    """
    keys_of: dict[Template, list[Hashable]] = defaultdict(list)
    for key, (submodel, _) in requests.items():
        keys_of[submodel.template].append(key)
    groups = list(keys_of.values())
    sides: dict[Hashable, WeightedSubModel | Exception] = {}
    with building_many():
        while groups:
            keys = groups.pop(0)
            try:
                with interruptible():
                    together = _flatten_together(
                        [requests[key] for key in keys], likelihood_only, given
                    )
                sides.update(zip(keys, together, strict=True))
            except Exception as error:
                # PyMC needs some values, such as a power's exponent, to be constants.
                if len(keys) > 1:
                    groups += [[key] for key in keys]
                else:
                    sides[keys[0]] = error
    return sides


def compile_sides(sides: Sequence[WeightedSubModel]) -> list[tuple[Program, list[np.ndarray]]]:
    """Give each side a program, shared wherever that is possible, and all its arguments."""
    objectives = {id(side.objective): side.objective for side in sides}
    programs = dict(zip(objectives, compile_all(list(objectives.values())), strict=True))
    pairs = (programs[id(side.objective)] for side in sides)
    return [(p, side.arguments + more) for side, (p, more) in zip(sides, pairs, strict=True)]


def _flatten_together(
    requests: Sequence[Request], likelihood_only: bool, given: Parameterised | None
) -> list[WeightedSubModel]:
    template = requests[0][0].template
    parameterised = template.structure.parameterise([submodel.variant for submodel, _ in requests])
    if given is not None:
        parameterised = Parameterised(
            parameterised.replacements | given.replacements,
            parameterised.data_inputs + given.data_inputs,
            [arguments + given.arguments[0] for arguments in parameterised.arguments],
        )
    parts = template.parts.replaced(parameterised.replacements)
    observed, data = dict(parts.observed), dict(parts.data)
    tables, data_inputs = {}, {}
    for name, clue in template.clues.items():
        size = len(clue.members or [0])
        table = np.array([w[name] if w[name].any() else np.zeros(size) for _, w in requests])
        if not table.any():
            del observed[name], data[name]
            continue
        tables[name], data_inputs[name] = table, pt.vector(shape=(size,), dtype="float64")
        # Masking single members slows the density, so it is done only where some side needs it.
        masked = (table.any(axis=1) != table.all(axis=1)).any()
        mask = pt.neq(data_inputs[name], 0).astype("float64") if masked else np.ones(size)
        observed[name] = WeightedRV.rv_op(
            change_dist_size(observed[name], clue.present.shape),
            along_clue_axis(mask, clue.present.ndim, clue.clue_axis),
        )

    flat = flatten(
        replace(parts, observed=observed, data=data),
        parameterised.data_inputs,
        parameterised.arguments[0],
    )
    log_likelihood = clue_terms = pt.zeros((), dtype="float64")
    for name, term in flat.terms.items():
        if name in data_inputs:
            sums = by_replicate_and_clue(term, template.clues[name].clue_axis).sum(axis=0)
            term = (data_inputs[name] * sums).sum()
            if not tables[name].any(axis=1).all():
                term = _only_if(pt.neq(data_inputs[name], 0).any(), term, flat.position)
            clue_terms = clue_terms + term
        log_likelihood = log_likelihood + term.sum()
    objective = Objective.of(
        flat, log_likelihood, list(data_inputs.values()), likelihood_only=likelihood_only
    )
    return [
        # Finding the start also refuses sub-models that differ in shape.
        WeightedSubModel(
            flat,
            objective,
            flat.start(arguments),
            [*arguments, *(table[i] for table in tables.values())],
            clue_terms,
            list(tables),
        )
        for i, arguments in enumerate(parameterised.arguments)
    ]


def _only_if(
    wanted: pt.TensorVariable, term: pt.TensorVariable, position: pt.TensorVariable
) -> pt.TensorVariable:
    """Give `term` or else 0, keeping the NaN of an unwanted term out of the gradient too."""
    gate = pt.switch(wanted, position, stop_gradient(position))
    return pt.switch(wanted, substitute([term], {position: gate})[0], 0.0)


@dataclass(frozen=True)
class Stack:
    """Sides in order. Any variables from outside are either integrated too, or given."""

    problem: Problem
    sides: list[WeightedSubModel]
    given: dict[
        pt.TensorVariable, pt.TensorVariable
    ]  # the outside variable of each such data_input

    @classmethod
    def of(
        cls, problem: Problem, hypotheses: Sequence[int], columns: np.ndarray, *, given: bool
    ) -> Self:
        """Derive one side for each hypothesis, under the matching row of `columns`."""
        requests = {
            i: (problem.submodel(j), problem.clues.split(column))
            for i, (j, column) in enumerate(zip(hypotheses, columns, strict=True))
        }
        parameterised = problem.outside.as_data_inputs() if given else None
        flattened, sides = flatten_sides(requests, given=parameterised), []
        for i, j in enumerate(hypotheses):
            side = flattened[i]
            if isinstance(side, Exception):
                with under(problem.labels[j]):
                    raise side
            sides.append(side)
        if len({side.flat.position.type.shape for side in sides}) > 1:
            raise ValueError(
                "The nuisance parameters have a different number of free dimensions under "
                "different hypotheses. Use `hypothesis_odds`, which lets them differ."
            )
        data_inputs = [] if parameterised is None else parameterised.data_inputs
        variables = map(as_tensor, problem.outside.variables)
        return cls(problem, sides, dict(zip(data_inputs, variables, strict=False)))

    @property
    def size(self) -> int:
        """The length of a position."""
        return self.sides[0].flat.position.type.shape[0]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The continuous variables and deterministics that every side has, with their shape."""
        found = []
        for side in {id(side.flat): side for side in self.sides}.values():
            own = side.arguments[: len(side.flat.data_inputs)]
            values = side.flat.constrain(side.start[None], own) if side.flat.natural else {}
            found.append({name: value.shape[1:] for name, value in values.items()})
        return {k: v for k, v in found[0].items() if all(other.get(k) == v for other in found)}

    def evaluate_one(
        self, outputs: Callable[[WeightedSubModel], list], position: pt.TensorVariable, index: int
    ) -> list[pt.TensorVariable]:
        """Give the `outputs` of one side, which may not depend on its weights."""
        side = self.sides[index]
        inputs = dict(zip(side.flat.data_inputs, map(pt.constant, side.arguments), strict=False))
        return substitute(outputs(side), inputs | self.given | {side.flat.position: position})

    def evaluate(
        self,
        outputs: Callable[[WeightedSubModel], list[pt.TensorVariable]],
        positions: pt.TensorVariable,
        weights: pt.TensorVariable | None = None,
    ) -> list[pt.TensorVariable]:
        """Give the `outputs` of each side along a new first axis.

        `positions` is one vector for all the sides, or a row for each, as `weights` is.
        """
        groups = defaultdict(list)
        for i, side in enumerate(self.sides):
            groups[id(side.objective)].append(i)
        blocks = []
        for members in groups.values():
            rows = slice(None) if len(groups) == 1 else np.array(members)
            side = self.sides[members[0]]
            inputs = {
                data_input: pt.constant(np.stack([self.sides[i].arguments[k] for i in members]))
                for k, data_input in enumerate(side.flat.data_inputs)
                if data_input not in self.given
            }
            inputs[side.flat.position] = positions[rows] if positions.ndim == 2 else positions
            if weights is not None:
                by_clue = self.problem.clues.split(weights[rows].T)
                data_inputs = side.objective.data_inputs[len(side.flat.data_inputs) :]
                inputs |= {
                    s: by_clue[name].T for s, name in zip(data_inputs, side.clues, strict=True)
                }
            blocks.append(vectorized(outputs(side), inputs, len(members)))
        order = np.argsort(np.concatenate(list(groups.values())))
        joined = [
            parts[0] if len(parts) == 1 else pt.concatenate(parts)[order]
            for parts in zip(*blocks, strict=True)
        ]
        return substitute(joined, self.given)
