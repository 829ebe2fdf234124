"""Forward draws: θ first, then ψ, and then each clue from its own distribution under them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise

from pymc_composite._density import in_place_of
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    drawn_afresh,
    lowered,
    substitute,
)
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.submodels import Template
from pymc_composite.model.binding import BoundClue


def group_by(hypotheses: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """Group the positions of hypotheses."""
    groups: dict[Hashable, list[int]] = {}
    for j in hypotheses:
        groups.setdefault(key(j), []).append(j)
    return list(groups.values())


def templates_of(problem: Problem) -> dict[Template, list[int]]:
    """Group the hypotheses by the structure of their sub-models."""
    groups = group_by(range(len(problem.labels)), lambda j: problem.submodel(j).template)
    return {problem.submodel(members[0]).template: members for members in groups}


def present_values(clue: BoundClue) -> np.ndarray:
    """Flag the observations of the terms that have no gap."""
    return clue.present[(..., *[None] * (clue.value.ndim - clue.present.ndim))]


def given_nuisance(
    problem: Problem, template: Template, values: Mapping[str, Variable]
) -> dict[Variable, Variable]:
    """Put `values` for ψ and their data for training variables. Outside variables are kept."""
    parts = template.parts
    known = {rv: parts.data[k] for k, rv in parts.observed.items() if k not in template.clues}
    known |= {rv: rv for rv in problem.outside.variables}
    return known | {rv: in_place_of(rv, values[k]) for k, rv in parts.free.items() if k in values}


def training_data(problem: Problem) -> list[BoundClue]:
    """Describe the ordinary observed variables of the user's function as if they were clues."""
    null = problem.submodel(problem.null)
    found = []
    for name, rv in null.template.parts.observed.items():
        if name not in null.template.clues and rv not in problem.outside.observed:
            value, dims = as_tensor(null.template.parts.data[name]), null.dims.get(name)
            present = np.ones(
                current_shape(value)[: value.ndim - getattr(rv.owner.op, "ndim_supp", 0)], bool
            )
            dims = tuple(dims) if dims and None not in dims else None
            found.append(BoundClue(name, rv, value, present, None, None, dims, [], {}, None, None))
    return found


def draws_under(
    problem: Problem, members: Sequence[int], theta: Any, name: str, values: Mapping[str, Variable]
) -> pt.TensorVariable:
    """Draw one observed variable under `theta`, if that is one of `members`, of one template."""
    template = problem.submodel(members[0]).template
    parameterised = template.structure.parameterise([problem.submodel(j).variant for j in members])
    at = among(members, theta, len(problem.labels))
    columns = zip(*parameterised.arguments, strict=True)
    data_inputs = {
        data_input: pt.constant(np.stack(c))[at]
        for data_input, c in zip(parameterised.data_inputs, columns, strict=True)
    }
    dist = template.parts.observed[name]
    known = given_nuisance(problem, template, values)
    known.pop(dist, None)
    absent = [
        k for k, rv in template.parts.free.items() if rv not in known and rv in ancestors([dist])
    ]
    (dist,) = substitute(drawn_afresh([dist], parameterised.replacements | known), data_inputs)
    dist.name = None
    if name in template.clues:
        dist = change_dist_size(dist, template.clues[name].present.shape)
    if absent:
        message = (
            f"{absent[0]!r} is summed out, so {name!r} has no forward draws. Make it part of θ."
        )
        return CheckAndRaise(NotImplementedError, message)(lowered([dist])[0], np.False_)
    return lowered([dist])[0]


def among(members: Sequence[int], theta: Any, count: int) -> Any:
    """Give the position of `theta` among `members`, or 0 if it is none of them."""
    return pt.constant(np.maximum(pd.Index(members).get_indexer(range(count)), 0))[theta]


def chosen(options: Sequence[tuple[Sequence[int], Variable]], theta: Any, count: int) -> Variable:
    """Give, of each option's values, those where `theta` is among its members."""
    (_, result), *others = options
    for members, values in others:
        result = pt.switch(pt.constant(np.isin(range(count), members))[theta], values, result)
    return result
