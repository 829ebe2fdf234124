"""Each clue's log-likelihood under each hypothesis, for the fitted replicates or for new ones."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size

from pymc_composite._density import without_parameter_checks
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    lowered,
    substitute,
    unchecked,
    vectorized,
)
from pymc_composite.hypotheses.joint.forward import given_nuisance, templates_of
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.replicates.new_data import NewData
from pymc_composite.model.axes import by_replicate_and_clue
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.missing import observed_tensor
from pymc_composite.model.weighted import weighted_logp


def stand_ins(problem: Problem) -> dict[str, pt.TensorVariable]:
    """Give an input for each free variable that the function declares or uses."""
    free = problem.submodel(problem.null).template.parts.free
    return {
        k: pt.tensor(dtype=rv.dtype, shape=current_shape(as_tensor(rv))) for k, rv in free.items()
    }


def log_likelihoods(
    problem: Problem, inputs: dict, clues: Sequence[BoundClue], new: NewData | None = None
) -> pt.TensorVariable:
    """Give a graph of shape (hypothesis, replicate, clue), with 0 for gaps and for other clues."""
    groups, blocks = templates_of(problem), []
    for template, members in groups.items():
        parameterised = template.structure.parameterise(
            [problem.submodel(j).variant for j in members]
        )
        known = parameterised.replacements | given_nuisance(problem, template, inputs)
        known |= {rv: template.parts.data[rv.name] for rv in problem.outside.observed}
        terms = {}
        for clue in (template.clues[clue.name] for clue in clues):
            if new is None:
                dist, value = substitute([clue.dist, clue.value], known)
                shape = clue.present.shape
            else:
                dist, values = new.for_clue(clue, known), new.observed[clue.name]
                value = observed_tensor(clue.name, values, dist.dtype)
                shape = values.shape[: clue.present.ndim]
            terms[clue.name] = weighted_logp(
                change_dist_size(dist, shape), value, 1.0, dist.owner.op.ndim_supp
            )
        table = lowered([join_clues(terms, problem, template.clues)])
        if new is not None and new.may_be_invalid:
            table = unchecked(table)
        columns = zip(*parameterised.arguments, strict=True)
        data_inputs = {
            s: pt.constant(np.stack(c))
            for s, c in zip(parameterised.data_inputs, columns, strict=True)
        }
        blocks += vectorized(without_parameter_checks(table), data_inputs, len(members))
    order = np.argsort(np.concatenate(list(groups.values())))
    return blocks[0] if len(blocks) == 1 else pt.concatenate(blocks)[order]


def join_clues(
    terms: dict[str, pt.TensorVariable], problem: Problem, clues: dict
) -> pt.TensorVariable:
    """Join one hypothesis's terms to shape (replicate, clue), with 0 for any left out."""
    tables = {name: by_replicate_and_clue(t, clues[name].clue_axis) for name, t in terms.items()}
    rows = next(iter(tables.values())).shape[0]
    spans = problem.clues.spans.items()
    return pt.concatenate([tables.get(str(k), pt.zeros((rows, len(s)))) for k, s in spans], axis=1)
