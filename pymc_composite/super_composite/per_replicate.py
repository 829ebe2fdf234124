"""A θ for each replicate and one ψ for all: learning from few labels, or none (section 6)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pymc_composite._support.progress import Report
from pymc_composite._support.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    drawn_afresh,
    is_discrete,
    random_ancestors,
    substitute,
)
from pymc_composite.clues import BoundClue
from pymc_composite.clues.axes import along_clue_axis, replicate_axis
from pymc_composite.distributions.pool_weights import PoolWeights, pool_weights
from pymc_composite.distributions.potential import register_pool
from pymc_composite.distributions.record import reserved_names
from pymc_composite.distributions.scored import ScoredRV
from pymc_composite.errors import listing, warn
from pymc_composite.hypotheses import Problem
from pymc_composite.super_composite.additions import Additions
from pymc_composite.super_composite.classes import Replicates, allowed_classes, prior_by_replicate
from pymc_composite.super_composite.coordinates import Rescaled, starting_at
from pymc_composite.super_composite.forward import chosen, draws_under, training_data
from pymc_composite.super_composite.likelihoods import log_likelihoods, stand_ins
from pymc_composite.super_composite.mixture import class_probabilities, mean_column, mixture_terms
from pymc_composite.super_composite.training import TrainingSet


def read_training(
    problem: Problem, observed: Any, fit_weights: Any, prior: Any, log_prior: pt.TensorVariable
) -> TrainingSet:
    """Check the arguments that only this form takes."""
    if (problem.weights.current < 0).any():
        raise ValueError("Negative weights cannot be used with `per_replicate=True`.")
    if fit_weights is None:
        column = mean_column(problem.weights.current)
        is_fixed = isinstance(problem.weights.values, np.ndarray)
        weights = PoolWeights(
            column if is_fixed else mean_column(problem.live_weights()), column, False
        )
    else:
        weights = pool_weights(
            fit_weights, problem.clues, False, pm.modelcontext(None), "`fit_weights`"
        )
    counted = problem.clues.split(weights.current + mean_column(problem.weights.current))
    _check(problem, counted)
    clues = [
        c for c in problem.submodel(problem.null).template.clues.values() if counted[c.name].any()
    ]
    replicates = Replicates.of(clues)
    allowed = allowed_classes(observed, problem, replicates)
    class_prior = prior_by_replicate(log_prior, prior, replicates)
    return TrainingSet(problem, clues, weights, replicates, allowed, log_prior, class_prior)


def add_per_replicate(training: TrainingSet, additions: Additions, report: Report) -> None:
    """Add ψ with its own priors, the class probabilities, and the clues' mixtures as a pool."""
    problem, name, model = training.problem, additions.name, additions.model
    nuisance = _add_nuisance(training, additions, report)
    if not (nuisance or problem.outside.free):
        additions.free(f"{name}_placeholder", pm.Normal.dist())  # `pm.sample` needs something
    inputs = stand_ins(problem)
    known = nuisance | {rv.name: rv for rv in problem.outside.free}
    log_likelihood = log_likelihoods(problem, inputs, training.clues)
    (log_likelihood,) = substitute(
        [log_likelihood], {x: as_tensor(known[k]) for k, x in inputs.items()}
    )

    replicates = training.replicates
    labels = None if replicates.labels is None else list(replicates.labels)
    rows = replicates.dim or additions.dim("replicate", labels or range(replicates.count))
    dims = [rows, additions.dim("hypothesis", problem.labels)]
    scores = class_probabilities(
        log_likelihood, training.class_prior, problem.live_weights(), problem.null
    )
    additions.deterministic(f"{name}_probability", scores, dims).tag.training = training
    additions.constant("null", problem.null)

    terms = problem.clues.split(
        mixture_terms(log_likelihood, training.class_prior, training.allowed).T
    )
    theta = pm.Categorical.dist(logit_p=pt.switch(training.allowed, training.class_prior, -np.inf))
    mixtures = [_mixture(c, terms[c.name].T, theta, nuisance, problem) for c in training.clues]
    mixtures = [replace(c, dims=c.dims or _dims(c, rows, additions)) for c in mixtures]
    for clue in mixtures:
        additions.need_dims(clue, problem.submodel(problem.null))
    own = np.concatenate([problem.clues.spans[clue.name] for clue in mixtures])
    weights = PoolWeights(training.weights.values[own], training.weights.current[own], False)
    additions.reserved += [
        *(model.name_for(c.name) for c in mixtures),
        *reserved_names(model.name_for(name)),
    ]
    additions.steps.append(lambda: register_pool(model, name, mixtures, weights))


def warn_of_tempering(training: TrainingSet) -> None:
    """Warn of parameters that one clue alone informs, and at a weight below 1."""
    if not training.problem.nuisance(training.problem.null):
        return
    weights, flat = training.weights.current, training.side.flat
    informs = training.informs & (weights > 0)
    tempered = (informs.sum(axis=1) == 1) & (informs @ weights < 1 - 1e-9)
    trained = flat.parameters_of([name for name in flat.terms if name not in training.side.clues])
    if names := [k for k, span in flat.spans.items() if tempered[span].any() and k not in trained]:
        least, count = (informs @ weights)[tempered].min(), training.replicates.count
        warn(
            f"One clue alone informs {listing(names)}, at a weight as low as {least:.2g}, so the "
            f"{count} replicates count as {least * count:.3g} against the prior. Pass "
            "`fit_weights=1` to learn from them in full; `weights` then only pools."
        )


def _check(problem: Problem, weights: dict[str, np.ndarray]) -> None:
    null = problem.submodel(problem.null)
    if discrete := [k for k, rv in null.template.parts.free.items() if is_discrete(rv)]:
        raise ValueError(
            f"{listing(discrete)} is discrete. With `per_replicate=True` only θ is summed out, so "
            "make it part of θ."
        )
    for j in problem.rivals:
        try:
            problem.submodels.require_comparable(problem.labels[j], weights)
        except ValueError as error:
            error.add_note("With `per_replicate=True` each clue needs a likelihood under every θ.")
            raise


def _add_nuisance(
    training: TrainingSet, additions: Additions, report: Report
) -> dict[str, Variable]:
    """Add all that the function declares beside its clues, and give the free variables."""
    problem = training.problem
    null = problem.submodel(problem.null)
    parts, names = null.template.parts, list(problem.nuisance(problem.null))
    starts = {k: current_value(x) for k, x in parts.initvals.items() if not random_ancestors([x])}
    transforms = dict(parts.transforms)
    if names and not training.is_labelled:
        # A start that is jittered by whole units can fall into a mode where classes are swapped.
        mode, flat = training.mode(report), training.side.flat
        values = flat.constrain(mode.position[None], training.side.arguments[: len(flat.slots)])
        scales = np.linalg.norm(mode.factor, axis=1) * (1 if mode.peaked else 0.1)
        for k in (k for k in names if isinstance(parts.free[k], pt.TensorVariable)):
            centre, scale = (
                x[flat.spans[k]].reshape(flat.shapes[k]) for x in (mode.position, scales)
            )
            starts[k], transforms[k] = values[k][0], Rescaled(transforms[k], centre, scale)

    known = null.template.outline.lift([null.variant]).replacements
    known |= {rv: rv for rv in problem.outside.variables}
    observed = {clue.name: clue for clue in training_data(problem)}
    variables = {parts.free[k]: k for k in names} | {clue.dist: k for k, clue in observed.items()}
    for old in (x for node in toposort(variables) for x in node.outputs if x in variables):
        name, (rv,) = variables[old], drawn_afresh([old], known)
        rv.name = None
        if name in observed:
            additions.observed(replace(observed[name], dist=rv), null)
        else:
            shape = current_shape(as_tensor(rv))
            if name in starts and isinstance(rv, pt.TensorVariable):
                rv = starting_at(rv, np.broadcast_to(starts[name], shape))
            additions.free(name, rv, additions.dims_of(name, null, shape), transforms[name])
        known[old] = rv
    for name, graph in parts.potentials.items():
        additions.potential(name, substitute([graph], known)[0])
    deterministics = {k: substitute([x], known)[0] for k, x in parts.deterministics.items()}
    for name in (k for k in deterministics if k in training.stack.shapes):
        dims = additions.dims_of(name, null, training.stack.shapes[name])
        # One that changes with θ is given under the null.
        additions.deterministic(name, deterministics[name], dims)
    return {name: known[parts.free[name]] for name in names}


def _mixture(
    clue: BoundClue, terms: Variable, theta: Variable, nuisance: dict, problem: Problem
) -> BoundClue:
    """Give the clue as a mixture over θ. `terms` has shape (replicate, member)."""
    shape, m = clue.present.shape, len(problem.labels)
    rows = replicate_axis(len(shape), clue.clue_axis)
    # A replicate's term is spread evenly over any further axes, along which it will be summed.
    order = [
        0 if axis == rows else 1 if axis == clue.clue_axis else "x" for axis in range(len(shape))
    ]
    lengths = [1 if axis is None else shape[axis] for axis in (rows, clue.clue_axis)]
    terms = pt.specify_shape(terms, lengths).dimshuffle(order)
    terms = pt.broadcast_to(terms / (clue.present.size // math.prod(lengths)), shape)
    values = {name: as_tensor(rv) for name, rv in nuisance.items()}
    options = [([j], draws_under(problem, [j], j, clue.name, values)) for j in range(m)]
    draws = chosen(options, along_clue_axis(theta, clue.value.ndim, rows), m).astype(
        clue.value.dtype
    )
    draws = pt.specify_shape(draws, current_shape(clue.value))
    return replace(clue, dist=ScoredRV.rv_op(draws, terms, clue.value))


def _dims(clue: BoundClue, rows: str, additions: Additions) -> tuple[str, ...]:
    dims = []
    for axis, length in enumerate(current_shape(clue.value)):
        if axis == replicate_axis(clue.present.ndim, clue.clue_axis):
            dims.append(rows)
        elif axis == clue.clue_axis:
            dims.append(additions.dim(f"{clue.name}_member", clue.members or ()))
        else:
            dims.append(additions.dim(f"{clue.name}_dim_{axis}", range(length)))
    return tuple(dims)
