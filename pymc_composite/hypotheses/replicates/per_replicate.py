"""A θ for each replicate and one ψ for all: learning from few labels, or none (section 6)."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pymc_composite._density import Mode
from pymc_composite._pymc.lean_graphs import LeanSimplex, lean
from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    drawn_afresh,
    fixed_value,
    is_discrete,
    random_ancestors,
    substitute,
)
from pymc_composite.errors import listing
from pymc_composite.hypotheses.joint.additions import Additions
from pymc_composite.hypotheses.joint.coordinates import Rescaled, starting_at
from pymc_composite.hypotheses.joint.forward import chosen, draws_under, training_data
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.replicates.classes import (
    ClassPrior,
    PriorSource,
    Replicates,
    prior_by_replicate,
    read_labels,
)
from pymc_composite.hypotheses.replicates.covariates import named_arrays, record_covariates
from pymc_composite.hypotheses.replicates.mixture import (
    class_probabilities,
    clue_terms,
    label_terms,
    log_likelihoods,
    mean_column,
    stand_ins,
)
from pymc_composite.hypotheses.replicates.plan import FitPlan, Mixture, noting_plan, plan_fit
from pymc_composite.hypotheses.replicates.training import TrainingSet
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.clue import along_clue_axis, replicate_axis
from pymc_composite.model.pool_weights import PoolWeights, pool_weights
from pymc_composite.model.potential import register_pool
from pymc_composite.model.record import reserved_names
from pymc_composite.model.scored import ScoredRV, TemperedRV
from pymc_composite.pooling.tensors import symbolic_log_prior


def read_prior(
    prior: Any, observed: Any, labels: list[Hashable], additions: Additions
) -> ClassPrior:
    """Take the user's prior, or else the labels' shares, or else a prevalence to be learned."""
    source, learned_as = PriorSource.DECLARED, None
    if prior is None:
        allowed = np.ones((1, len(labels))) if observed is None else read_labels(observed, labels)
        if (allowed.sum(axis=1) == 1).all() and allowed.any(axis=0).all():
            source, prior = PriorSource.LABELS, allowed.sum(axis=0)
        else:
            source, learned_as = PriorSource.LEARNED, f"{additions.name}_prevalence"
    log_prior = symbolic_log_prior(prior, labels, additions.model)
    return ClassPrior(source, log_prior, learned_as)


def with_prevalence(clues: Callable[[Any], Any], prior: ClassPrior) -> Callable[[Any], Any]:
    """Have the user's function also declare a prevalence that is to be learned, as part of ψ."""
    if not (prior.learned_as and callable(clues)):
        return clues

    def declare(theta: Any) -> Any:
        (count,) = prior.logs.type.shape
        pm.Dirichlet(prior.learned_as, np.ones(count), default_transform=LeanSimplex(count))
        return clues(theta)

    return declare


def read_training(
    problem: Problem,
    observed: Any,
    fit_weights: Any,
    given_prior: Any,
    prior: ClassPrior,
    has_default_weights: bool,
) -> tuple[TrainingSet, PoolWeights | None]:
    """Check the arguments that only this form takes, and resolve any `fit_weights`."""
    if (problem.weights.current < 0).any():
        raise ValueError("Negative weights cannot be used with `per_replicate=True`.")
    weights, column = None, mean_column(problem.weights.current)
    if fit_weights is not None:
        model = pm.modelcontext(None)
        weights = pool_weights(fit_weights, problem.clues, False, model, "`fit_weights`")
        column = column + weights.current
    counted = problem.clues.split(column)
    _check(problem, counted)
    clues = [
        c for c in problem.submodel(problem.null).template.clues.values() if counted[c.name].any()
    ]
    replicates = Replicates.of(clues)
    allowed = np.ones((replicates.count, len(problem.labels)), dtype=bool)
    if observed is not None:
        allowed = read_labels(observed, problem.labels)[replicates.order_of(observed, "`observed`")]
    prior = replace(prior, logs=prior_by_replicate(prior.logs, given_prior, replicates))
    return TrainingSet(problem, clues, replicates, allowed, prior, has_default_weights), weights


def add_per_replicate(
    training: TrainingSet,
    fit_weights: PoolWeights | None,
    mixture: Mixture,
    additions: Additions,
    report: Report,
) -> None:
    """Add ψ with its own priors, the class probabilities, and the clues' mixtures as a pool."""
    problem, name, model = training.problem, additions.name, additions.model
    plan = plan_fit(training, fit_weights, mixture, report)
    replicates = training.replicates
    labels = None if replicates.labels is None else list(replicates.labels)
    rows = replicates.dim or additions.dim("replicate", labels or range(replicates.count))
    dims = [rows, additions.dim("hypothesis", problem.labels)]

    nuisance = _add_nuisance(training, plan.mode, additions, dims[1])
    if not (nuisance or problem.outside.free):
        additions.free(f"{name}_placeholder", pm.Normal.dist())  # `pm.sample` needs something
    known = nuisance | {rv.name: rv for rv in problem.outside.free}
    log_likelihood = _log_likelihood_at(training, known)
    log_prior = training.log_prior_at(known) if training.prior.learned_as else training.prior.logs

    # Clues that the fit takes to be independent within a class count in full.
    in_full = plan.joint and training.has_default_weights
    pooling = np.ones(len(problem.clues)) if in_full else problem.live_weights()
    scores = class_probabilities(log_likelihood, log_prior, pooling, problem.null)
    additions.deterministic(f"{name}_probability", noting_plan(scores, training, plan), dims)
    _record(training, plan, additions, dims[1])

    shared = training.allowed, training.present, plan.weights.values
    labelled = label_terms(log_prior, *shared)
    terms = tempered = clue_terms(log_likelihood, log_prior, *shared, plan.joint) + labelled
    if plan.tempering:
        moved = training.moved(known, plan.tempering)
        read = _log_likelihood_at(training, moved), training.log_prior_at(moved)
        tempered = clue_terms(*read, *shared, plan.joint) + labelled
    theta = pm.Categorical.dist(logit_p=pt.switch(training.allowed, log_prior, -np.inf))
    mixtures = []
    for clue in training.clues:
        span = problem.clues.spans[clue.name]
        draws = _forward_draws(clue, theta, nuisance, problem)
        own, read = (_by_observation(x[:, span.start : span.stop], clue) for x in (terms, tempered))
        dist = (
            TemperedRV.of(draws, read, clue.value, own, list(known.values()))
            if plan.tempering
            else ScoredRV.rv_op(draws, own, clue.value, refusal=plan.refusal)
        )
        mixtures.append(replace(clue, dist=dist, dims=clue.dims or _dims(clue, rows, additions)))
        additions.need_dims(mixtures[-1], problem.submodel(problem.null))
    kept = np.concatenate([problem.clues.spans[clue.name] for clue in mixtures])
    weights = PoolWeights(plan.weights.values[kept], plan.weights.current[kept], False)
    additions.reserved += [
        *(model.name_for(c.name) for c in mixtures),
        *reserved_names(model.name_for(name)),
    ]
    additions.steps.append(lambda: register_pool(model, name, mixtures, weights))


def _log_likelihood_at(training: TrainingSet, values: dict[str, Variable]) -> pt.TensorVariable:
    inputs = stand_ins(training.problem)
    graph = lean(log_likelihoods(training.problem, inputs, training.clues))
    return substitute([graph], {x: as_tensor(values[k]) for k, x in inputs.items()})[0]


def _record(training: TrainingSet, plan: FitPlan, additions: Additions, classes: str) -> None:
    """Keep in the fit what `predict` needs of the training data, so that it can do without them."""
    additions.constant("null", training.problem.null)
    additions.constant("mixed_jointly", int(plan.joint))
    additions.constant("prior_source", int(training.prior.source))
    shares = None if training.prior.learned_as else fixed_value(training.prior.logs)
    if shares is not None and shares.ndim == 1:
        additions.constant("class_shares", np.exp(shares), classes)
    arrays = named_arrays(
        training.problem, training.clues, training.prior.logs, training.replicates.count
    )
    record_covariates(arrays, additions)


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
    training: TrainingSet, mode: Mode | None, additions: Additions, classes: str
) -> dict[str, Variable]:
    """Add all that the function declares beside its clues, and give the free variables."""
    problem = training.problem
    null = problem.submodel(problem.null)
    parts, names = null.template.parts, list(problem.nuisance(problem.null))
    starts = {k: current_value(x) for k, x in parts.initvals.items() if not random_ancestors([x])}
    transforms = dict(parts.transforms)
    if mode is not None:
        # A start that is jittered by whole units can fall into a mode where classes are swapped.
        flat = training.side.flat
        values = flat.constrain(
            mode.position[None], training.side.arguments[: len(flat.data_inputs)]
        )
        scales = np.linalg.norm(mode.factor, axis=1) * (1 if mode.peaked else 0.1)
        for k in (k for k in names if isinstance(parts.free[k], pt.TensorVariable)):
            centre, scale = (
                x[flat.spans[k]].reshape(flat.shapes[k]) for x in (mode.position, scales)
            )
            starts[k], transforms[k] = values[k][0], Rescaled(transforms[k], centre, scale)

    known = null.template.structure.parameterise([null.variant]).replacements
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
            is_prevalence = name == training.prior.learned_as
            own = [classes] if is_prevalence else additions.dims_of(name, null, shape)
            additions.free(name, rv, own, transforms[name])
        known[old] = rv
    for name, graph in parts.potentials.items():
        additions.potential(name, substitute([graph], known)[0])
    deterministics = {k: substitute([x], known)[0] for k, x in parts.deterministics.items()}
    for name in (k for k in deterministics if k in training.stack.shapes):
        dims = additions.dims_of(name, null, training.stack.shapes[name])
        # One that changes with θ is given under the null.
        additions.deterministic(name, deterministics[name], dims)
    return {name: known[parts.free[name]] for name in names}


def _by_observation(terms: Variable, clue: BoundClue) -> pt.TensorVariable:
    """Spread terms of shape (replicate, member) evenly over any further axes of the clue."""
    shape = clue.present.shape
    rows = replicate_axis(len(shape), clue.clue_axis)
    order = [
        0 if axis == rows else 1 if axis == clue.clue_axis else "x" for axis in range(len(shape))
    ]
    lengths = [1 if axis is None else shape[axis] for axis in (rows, clue.clue_axis)]
    terms = pt.specify_shape(terms, lengths).dimshuffle(order)
    return pt.broadcast_to(terms / (clue.present.size // int(np.prod(lengths))), shape)


def _forward_draws(
    clue: BoundClue, theta: Variable, nuisance: dict, problem: Problem
) -> pt.TensorVariable:
    """Draw each replicate of the clue under its own θ."""
    rows, m = replicate_axis(clue.present.ndim, clue.clue_axis), len(problem.labels)
    values = {name: as_tensor(rv) for name, rv in nuisance.items()}
    options = [([j], draws_under(problem, [j], j, clue.name, values)) for j in range(m)]
    draws = chosen(options, along_clue_axis(theta, clue.value.ndim, rows), m).astype(
        clue.value.dtype
    )
    return pt.specify_shape(draws, current_shape(clue.value))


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
