"""Evaluate the sides of many ratios as one graph, vectorised over those that share a structure."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pytensor.tensor as pt

from pymc_composite._pymc.symbolic import as_tensor, substitute, vectorized
from pymc_composite.hypotheses.labels import under
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.sides import WeightedSubModel, flatten_sides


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
