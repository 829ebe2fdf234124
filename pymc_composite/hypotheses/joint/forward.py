"""Graphs that draw the clues given θ and ψ, for prior and posterior predictive sampling.

A forward draw takes θ first, then ψ, and then each clue from its own distribution p(z_i | θ, ψ).
The weights play no part.

The difficulty is that the user's function ran on plain values of θ, once for each hypothesis, while
here θ is a random index inside one graph. So the choice of sub-model is made in two steps:

- Hypotheses whose graphs differ only in constants share a `Template`, and form a group.
  `draws_under` stacks those constants, and indexes them by θ.
- Different groups have different graphs, such as a Poisson and a binomial. Every group makes a
  draw, and `chosen` keeps that of the group to which θ belongs.
"""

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
    current_value,
    drawn_afresh,
    lowered,
    substitute,
)
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.submodels import Template
from pymc_composite.model.binding import BoundClue


def group_by(hypotheses: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """Group positions of hypotheses by `key`, in the order in which they first appear."""
    groups: dict[Hashable, list[int]] = {}
    for j in hypotheses:
        groups.setdefault(key(j), []).append(j)
    return list(groups.values())


def templates_of(problem: Problem) -> dict[Template, list[int]]:
    """List, for each template, the positions of the hypotheses whose sub-models share it."""
    groups = group_by(range(len(problem.labels)), lambda j: problem.submodel(j).template)
    return {problem.submodel(group[0]).template: group for group in groups}


def index_within(group: Sequence[int], theta: Any, count: int) -> Any:
    """Look up the index of `theta` in `group`, which lists some of `count` hypotheses.

    For the group [1, 3], a θ of 3 has index 1. A θ from another group has index 0, so that the
    graph is valid; `chosen` then discards its value.
    """
    indices = pd.Index(group).get_indexer(range(count))
    return pt.constant(np.maximum(indices, 0))[theta]


def inputs_at(
    inputs: Sequence[Variable], arguments: Sequence[Sequence[np.ndarray]], index: Any
) -> dict[Variable, Variable]:
    """Map each of `inputs` to its value in `arguments[index]`, for an index that is symbolic."""
    return {
        x: pt.constant(np.stack([own[k] for own in arguments]))[index] for k, x in enumerate(inputs)
    }


def chosen(options: Sequence[tuple[Sequence[int], Variable]], theta: Any, count: int) -> Variable:
    """Select, of (group, value) pairs, the value whose group contains `theta`.

    The first value is used unless a later group contains `theta`. An array goes elementwise.
    """
    (_, result), *others = options
    for group, values in others:
        is_in_group = pt.constant(np.isin(range(count), group))[theta]
        result = pt.switch(is_in_group, values, result)
    return result


def with_gaps(clue: BoundClue, fill: float = np.nan) -> np.ndarray:
    """Evaluate the clue's observations, with `fill` in place of those that are missing.

    A multivariate observation is one term of the log density, and so is missing as a whole.
    """
    present = clue.present[(..., *[None] * (clue.value.ndim - clue.present.ndim))]
    return np.where(present, current_value(clue.value), fill)


def given_nuisance(
    problem: Problem, template: Template, values: Mapping[str, Variable]
) -> dict[Variable, Variable]:
    """List the replacements that make a template's clues conditional on the `values` of ψ.

    Observed variables that are not clues (the training data) are replaced by their values.
    Variables of the model around the user's function map to themselves, so they are not copied.
    """
    parts = template.parts
    known = {rv: parts.data[k] for k, rv in parts.observed.items() if k not in template.clues}
    known |= {rv: rv for rv in problem.outside.variables}
    return known | {rv: in_place_of(rv, values[k]) for k, rv in parts.free.items() if k in values}


def training_data(problem: Problem) -> list[BoundClue]:
    """Wrap the null's observed variables that are not clues as clues with no missing value.

    They can then be added to the model, and drawn, by the same code as the clues.
    """
    null = problem.submodel(problem.null)
    found = []
    for name, rv in null.template.parts.observed.items():
        if name in null.template.clues or rv in problem.outside.observed:
            continue
        value, dims = as_tensor(null.template.parts.data[name]), null.dims.get(name)
        batch_shape = current_shape(value)[: value.ndim - getattr(rv.owner.op, "ndim_supp", 0)]
        found.append(
            BoundClue(
                name=name,
                dist=rv,
                value=value,
                present=np.ones(batch_shape, dtype=bool),
                clue_axis=None,
                members=None,
                dims=tuple(dims) if dims and None not in dims else None,
                labels=[],
                new_dims={},
                replicates=None,
                geometry=None,
            )
        )
    return found


def draws_under(
    problem: Problem, group: Sequence[int], theta: Any, name: str, values: Mapping[str, Variable]
) -> pt.TensorVariable:
    """Build a draw of the observed variable `name`, given `theta` and the `values` of ψ.

    The hypotheses in `group` must share a template, and the draw is valid only if `theta` is one
    of them.
    """
    template = problem.submodel(group[0]).template
    dist = template.parts.observed[name]
    known = given_nuisance(problem, template, values)
    known.pop(dist, None)  # a training variable is not fixed at its data when it is itself drawn
    summed_out = [
        k for k, rv in template.parts.free.items() if rv not in known and rv in ancestors([dist])
    ]

    # Make inputs of the constants that differ within the group, and then look them up by θ.
    parameterised = template.structure.parameterise([problem.submodel(j).variant for j in group])
    index = index_within(group, theta, len(problem.labels))
    constants = inputs_at(parameterised.data_inputs, parameterised.arguments, index)
    (dist,) = substitute(drawn_afresh([dist], parameterised.replacements | known), constants)
    dist.name = None
    if name in template.clues:
        dist = change_dist_size(dist, template.clues[name].present.shape)
    (draw,) = lowered([dist])
    if not summed_out:
        return draw
    # A discrete ψ has no value in the posterior. The model can still be fitted, so the error
    # waits until a draw is asked for.
    message = (
        f"{summed_out[0]!r} is summed out, so {name!r} has no forward draws. Make it part of θ."
    )
    return CheckAndRaise(NotImplementedError, message)(draw, np.False_)
