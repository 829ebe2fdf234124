"""The likelihood from which ψ is learned when each replicate has its own θ.

Write p_ij for the likelihood of a replicate's clue i under hypothesis j, π_j for the class prior
and w_i for the clue's weight. A replicate adds

- with the label y: log π_y + Σ_i w_i log p_iy, in which the label counts once;
- with no label, under *separate* mixtures: Σ_i w_i log Σ_j π_j p_ij;
- with no label, under the *joint* mixture: log Σ_j π_j Π_i p_ij.

Each separate mixture is a true marginal likelihood, so their sum is consistent for ψ however the
clues depend on each other. The joint mixture is the latent class model, which assumes that they are
independent within a class. A mixture of pooled likelihoods is neither, and would merge the classes.

Log-likelihoods, of the fitted replicates or of new ones, have the shape
(hypothesis, replicate, clue), with 0 at the gaps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size

from pymc_composite._density import without_parameter_checks
from pymc_composite._pymc.lean_graphs import logsumexp
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    fixed_value,
    lowered,
    substitute,
    unchecked,
    vectorized,
)
from pymc_composite.hypotheses.joint.forward import given_nuisance, templates_of
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.replicates.new_data import NewData
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.clue import by_replicate_and_clue
from pymc_composite.model.weighted import observed_tensor, weighted_logp
from pymc_composite.pooling.tensors import pooled_scores


def stand_ins(problem: Problem) -> dict[str, pt.TensorVariable]:
    """Make an input for each free variable that the function declares or uses."""
    free = problem.submodel(problem.null).template.parts.free
    return {
        k: pt.tensor(dtype=rv.dtype, shape=current_shape(as_tensor(rv))) for k, rv in free.items()
    }


def log_likelihoods(
    problem: Problem, inputs: dict, clues: Sequence[BoundClue], new: NewData | None = None
) -> pt.TensorVariable:
    """Build a graph of shape (hypothesis, replicate, clue), with 0 for gaps and for other clues."""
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


def mean_column(weights: Any) -> Any:
    """Reduce a weight matrix to one weight for each clue."""
    return weights.mean(axis=1) if weights.ndim == 2 else weights


def clue_terms(
    log_likelihood: pt.TensorVariable,
    log_prior: pt.TensorVariable,
    allowed: Any,
    present: np.ndarray,
    weights: Any,
    joint: bool,
) -> pt.TensorVariable:
    """Compute all but the labels' part, as terms by (replicate, clue) that are yet to be weighted.

    `allowed` flags the hypotheses that each replicate's label leaves open.
    """
    labelled = _has_label(allowed)
    mixing = pt.switch(allowed, pt.switch(labelled, 0.0, log_prior), -np.inf).T[..., None]
    separate = logsumexp(log_likelihood + mixing, axis=0)
    if not joint:
        return separate
    product = pt.switch(pt.as_tensor(weights) > 0, log_likelihood, 0.0).sum(axis=-1, keepdims=True)
    together = logsumexp(product + mixing, axis=0)
    return pt.switch(labelled, separate, together * _shares(present, weights))


def label_terms(
    log_prior: pt.TensorVariable, allowed: Any, present: np.ndarray, weights: Any
) -> pt.TensorVariable:
    """Compute the labels' part, shared out so that its weighted sum over the clues is log π_y."""
    labels = allowed & _has_label(allowed)
    terms, shares = pt.switch(labels, log_prior, 0.0).sum(axis=1), _shares(present, weights)
    # A replicate with no clue at all has nowhere to put its label's term, so the others take it.
    has_clue = shares.sum(axis=1) > 0
    is_stranded = fixed_value((labels & ~has_clue[:, None]).any())
    if is_stranded is None or is_stranded:
        terms += pt.switch(has_clue, 0.0, terms).sum() / has_clue.sum()
    return pt.switch(shares > 0, terms[:, None] * shares, 0.0)


def class_probabilities(
    log_likelihood: pt.TensorVariable, log_prior: pt.TensorVariable, weights: Any, null: int
) -> pt.TensorVariable:
    """Compute equation 1 or 7, of shape (replicate, hypothesis)."""
    scores = pooled_scores(log_likelihood.transpose(1, 2, 0), pt.as_tensor(weights), null)
    return pt.special.softmax(scores + log_prior, axis=-1)


def _has_label(allowed: Any) -> pt.TensorVariable:
    return pt.eq(pt.as_tensor(allowed).sum(axis=1, keepdims=True), 1)


def _shares(present: np.ndarray, weights: Any) -> pt.TensorVariable:
    """Split 1 among each replicate's clues, allowing for the weights that will multiply them."""
    weights = pt.as_tensor(weights)
    counted = present & (weights > 0)
    total = (counted * weights).sum(axis=1, keepdims=True)
    return counted / pt.switch(total > 0, total, 1.0)
