"""The log density of a sub-model under one column of weights.

For a hypothesis θ and weights w, that is

    log p(ψ | θ) + log p(training data | ψ) + Σ_i w_i log p(z_i | θ, ψ),

as a function of ψ in unconstrained space. Its exponential integrates to the composite evidence
(equation 12). The odds of a rival are a ratio of two such integrals, its own and the null's, both
under the rival's weights. The code calls the numerator and the denominator the two *sides* of the
ratio, and each is a `WeightedSubModel`.

Sides that share a template share one graph. Its inputs are ψ, the constants that differ between the
sub-models, and the weights, so it is derived and compiled once. `hypothesis_odds` calls that
function for one side at a time. `SuperCompositeEvidence` needs all the sides in a single graph,
which a `Stack` builds.
"""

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
    ModelParts,
    Objective,
    Parameterised,
    Program,
    compile_all,
    flatten,
)
from pymc_composite._pymc.progress import interruptible
from pymc_composite._pymc.symbolic import as_tensor, building_many, substitute, vectorized
from pymc_composite._pymc.upstream import stop_gradient
from pymc_composite.hypotheses.problem import Problem, naming_hypothesis
from pymc_composite.hypotheses.submodels import SubModel, Template
from pymc_composite.model.clue import along_clue_axis, by_replicate_and_clue
from pymc_composite.model.weighted import WeightedRV

# A sub-model, and the weights of each clue's members.
type WeightingRequest = tuple[SubModel, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class WeightedSubModel:
    """One sub-model under one column of weights: a shared graph, and this side's inputs to it."""

    flat: FlatModel  # the sub-model's terms, as graphs of the unconstrained position
    objective: Objective  # their weighted sum
    start: np.ndarray  # PyMC's initial point, as a position
    arguments: list[np.ndarray]  # a value for each of `flat.data_inputs`, and then the weights
    clue_terms: pt.TensorVariable  # Σ_i w_i log p(z_i | θ, ψ) alone
    clues: list[str]  # the clues whose weights end `arguments`, in that order


def weight_submodels(
    requests: Mapping[Any, WeightingRequest],
    *,
    likelihood_only: bool = False,
    given: Parameterised | None = None,
) -> dict[Any, WeightedSubModel | Exception]:
    """Derive the weighted log density of each request, or return the error that prevented it.

    With `likelihood_only` the prior of ψ is left out, for maximum likelihood. `given` replaces
    random variables of an enclosing model by inputs, which come last among each flat model's
    `data_inputs`; the density is then conditional on them.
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
                    together = _weight_together(
                        [requests[key] for key in keys], likelihood_only, given
                    )
                sides.update(zip(keys, together, strict=True))
            except Exception as error:
                # PyMC needs some values, such as a power's exponent, to be constants. A request
                # that is derived alone keeps all its constants, so try them one by one.
                if len(keys) > 1:
                    groups += [[key] for key in keys]
                else:
                    sides[keys[0]] = error
    return sides


def compile_weighted(sides: Sequence[WeightedSubModel]) -> list[tuple[Program, list[np.ndarray]]]:
    """Compile the sides, once for each distinct graph, and pair each with all its arguments."""
    objectives = {id(side.objective): side.objective for side in sides}
    programs = dict(zip(objectives, compile_all(list(objectives.values())), strict=True))
    pairs = (programs[id(side.objective)] for side in sides)
    return [(p, side.arguments + more) for side, (p, more) in zip(sides, pairs, strict=True)]


def _weight_together(
    requests: Sequence[WeightingRequest], likelihood_only: bool, given: Parameterised | None
) -> list[WeightedSubModel]:
    """Derive one graph for requests that share a template, and the inputs' values for each."""
    template = requests[0][0].template
    parameterised = template.structure.parameterise([submodel.variant for submodel, _ in requests])
    if given is not None:
        parameterised = Parameterised(
            parameterised.replacements | given.replacements,
            parameterised.data_inputs + given.data_inputs,
            [arguments + given.arguments[0] for arguments in parameterised.arguments],
        )
    tables = _weight_tables(template, [weights for _, weights in requests])
    weight_inputs = {
        name: pt.vector(shape=table.shape[1:], dtype="float64") for name, table in tables.items()
    }
    parts = template.parts.replaced(parameterised.replacements)
    parts = _without_unweighted_terms(parts, template, tables, weight_inputs)
    flat = flatten(parts, parameterised.data_inputs, parameterised.arguments[0])

    log_likelihood = clue_terms = pt.zeros((), dtype="float64")
    for name, term in flat.terms.items():
        if name in weight_inputs:  # a clue; training data and potentials keep weight 1
            by_member = by_replicate_and_clue(term, template.clues[name].clue_axis).sum(axis=0)
            term = (weight_inputs[name] * by_member).sum()
            if not tables[name].any(axis=1).all():  # some request gives the whole clue weight 0
                term = _zero_unless(pt.neq(weight_inputs[name], 0).any(), term, flat.position)
            clue_terms = clue_terms + term
        log_likelihood = log_likelihood + term.sum()
    objective = Objective.of(
        flat, log_likelihood, list(weight_inputs.values()), likelihood_only=likelihood_only
    )
    return [
        WeightedSubModel(
            flat=flat,
            objective=objective,
            start=flat.start(arguments),  # this raises if the sub-models differ in shape
            arguments=[*arguments, *(table[i] for table in tables.values())],
            clue_terms=clue_terms,
            clues=list(tables),
        )
        for i, arguments in enumerate(parameterised.arguments)
    ]


def _weight_tables(
    template: Template, weights: Sequence[Mapping[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Arrange the weights as (request, member), for each clue to which some request gives any."""
    tables = {}
    for name, clue in template.clues.items():
        # A clue of weight 0 may have other members here than in the sub-model that indexed it.
        zeros = np.zeros(len(clue.members or [0]))
        table = np.array([w[name] if w[name].any() else zeros for w in weights])
        if table.any():
            tables[name] = table
    return tables


def _without_unweighted_terms(
    parts: ModelParts,
    template: Template,
    tables: Mapping[str, np.ndarray],
    weight_inputs: Mapping[str, pt.TensorVariable],
) -> ModelParts:
    """Drop the clues that never have a weight, and mask the members whose weight is 0.

    Multiplying by 0 would not do: such a term may be NaN or -inf. `WeightedRV` masks it safely,
    and it leaves out missing observations too.
    """
    observed, data = dict(parts.observed), dict(parts.data)
    for name, clue in template.clues.items():
        if name not in tables:
            del observed[name], data[name]
            continue
        table = tables[name]
        # Masking single members slows the density, so it is done only if some request needs it.
        is_needed = (table.any(axis=1) != table.all(axis=1)).any()
        has_weight = pt.neq(weight_inputs[name], 0).astype("float64")
        mask = has_weight if is_needed else np.ones(table.shape[1])
        observed[name] = WeightedRV.rv_op(
            change_dist_size(observed[name], clue.present.shape),
            along_clue_axis(mask, clue.present.ndim, clue.clue_axis),
        )
    return replace(parts, observed=observed, data=data)


def _zero_unless(
    wanted: pt.TensorVariable, term: pt.TensorVariable, position: pt.TensorVariable
) -> pt.TensorVariable:
    """Return `term` if it is `wanted` and 0 otherwise, with a gradient that is then 0 too.

    A switch on the value alone would still multiply the term's gradient by 0, and that may be NaN.
    The second switch, on the position, cuts the gradient off before it gets there.
    """
    gate = pt.switch(wanted, position, stop_gradient(position))
    return pt.switch(wanted, substitute([term], {position: gate})[0], 0.0)


@dataclass(frozen=True)
class Stack:
    """A list of sides, to be evaluated together in one graph.

    Sides that share a template are vectorised over their inputs, so the size of the graph does not
    grow with the number of hypotheses.
    """

    problem: Problem
    sides: list[WeightedSubModel]
    # For each input that replaces a variable of the enclosing model, that variable.
    given: dict[pt.TensorVariable, pt.TensorVariable]

    @classmethod
    def of(
        cls, problem: Problem, hypotheses: Sequence[int], columns: np.ndarray, *, given: bool
    ) -> Self:
        """Derive one side for each of `hypotheses`, under the matching row of `columns`.

        If `given`, the densities are conditional on the variables of the enclosing model. Otherwise
        those variables come first in each position, and their priors count.
        """
        requests = {
            i: (problem.submodel(j), problem.clues.split(column))
            for i, (j, column) in enumerate(zip(hypotheses, columns, strict=True))
        }
        parameterised = problem.outside.as_data_inputs() if given else None
        flattened, sides = weight_submodels(requests, given=parameterised), []
        for i, j in enumerate(hypotheses):
            side = flattened[i]
            if isinstance(side, Exception):
                with naming_hypothesis(problem.labels[j]):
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
        """The length of a position, the unconstrained vector of free variables."""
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
        """Evaluate the `outputs` of one side at `position`. They may not depend on its weights."""
        side = self.sides[index]
        inputs = dict(zip(side.flat.data_inputs, map(pt.constant, side.arguments), strict=False))
        return substitute(outputs(side), inputs | self.given | {side.flat.position: position})

    def evaluate(
        self,
        outputs: Callable[[WeightedSubModel], list[pt.TensorVariable]],
        positions: pt.TensorVariable,
        weights: pt.TensorVariable | None = None,
    ) -> list[pt.TensorVariable]:
        """Evaluate the `outputs` of every side, stacked along a new first axis.

        `outputs` picks graphs from a side. `positions` is one vector for all the sides, or has a
        row for each. `weights` has a row for each, and is needed if the outputs depend on them.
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
                weight_inputs = side.objective.data_inputs[len(side.flat.data_inputs) :]
                for weight_input, name in zip(weight_inputs, side.clues, strict=True):
                    inputs[weight_input] = by_clue[name].T
            blocks.append(vectorized(outputs(side), inputs, len(members)))
        # Join the groups, and put the sides back in their order.
        order = np.argsort(np.concatenate(list(groups.values())))
        joined = [
            parts[0] if len(parts) == 1 else pt.concatenate(parts)[order]
            for parts in zip(*blocks, strict=True)
        ]
        return substitute(joined, self.given)
