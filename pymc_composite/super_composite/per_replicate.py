"""A θ for each replicate and one ψ for all: learning from few labels, or none (section 6)."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_composite._support.progress import Report
from pymc_composite._support.symbolic import interpreted, is_discrete
from pymc_composite.clues import BoundClue, Clue
from pymc_composite.clues.axes import by_replicate_and_clue
from pymc_composite.distributions import CompositePotential
from pymc_composite.distributions.record import reserved_names
from pymc_composite.engine import Density, Objective, compile_all, without_parameter_checks
from pymc_composite.errors import listing
from pymc_composite.hypotheses import Problem, Side
from pymc_composite.super_composite.additions import Additions
from pymc_composite.super_composite.classes import Replicates, allowed_classes, prior_by_replicate
from pymc_composite.super_composite.maps import NormalFit
from pymc_composite.super_composite.mixture import (
    class_probabilities,
    mean_column,
    mixture_terms,
    pooled_scores,
)
from pymc_composite.super_composite.stacking import Stack
from pymc_composite.super_composite.start import aligned_mode


def add_per_replicate(
    problem: Problem,
    additions: Additions,
    observed: Any,
    prior: Any,
    log_prior: pt.TensorVariable,
    report: Report,
) -> None:
    """Add ψ, the class probabilities, and the clues' mixtures as a pool."""
    _check(problem)
    name, model, null = additions.name, additions.model, problem.submodel(problem.null)
    clues = counted_clues(problem)
    replicates = Replicates.of(clues)
    allowed = allowed_classes(observed, problem, replicates)
    class_prior = prior_by_replicate(log_prior, prior, replicates)

    stack = _stack(problem, given=True)
    position = additions.whitened((stack.size,))
    log_volume = 0.0
    if stack.size:
        centre, factor = _map(problem, stack, class_prior, allowed, report)
        position, log_volume = centre + pt.dot(factor, position), np.log(np.diag(factor)).sum()
    else:
        additions.free("placeholder", pm.Normal.dist())  # `pm.sample` needs something to sample
    log_likelihood, log_prior, natural = _graphs(stack, position, list(stack.shapes))
    additions.potential("nuisance_prior", log_prior + log_volume)
    for key, shape in stack.shapes.items():
        additions.deterministic(key, natural[key], additions.dims_of(key, null, shape))

    labels = None if replicates.labels is None else list(replicates.labels)
    rows = replicates.dim or additions.dim("replicate", labels or range(replicates.count))
    for clue in clues:
        additions.coords |= {d: c for d, c in clue.new_dims.items() if d not in model.coords}
    dims = [rows, additions.dim("hypothesis", problem.labels)]
    probabilities = class_probabilities(log_likelihood, class_prior, problem)
    additions.deterministic(f"{name}_probability", probabilities, dims)
    additions.constant("null", problem.null)

    terms = problem.clues.split(mixture_terms(log_likelihood, class_prior, allowed).T)
    shapes = {c.name: (replicates.count, len(c.members or [0])) for c in clues}
    mixtures = [
        _as_clue(c, pt.specify_shape(terms[c.name].T, shapes[c.name]), rows, additions)
        for c in clues
    ]
    by_clue = problem.clues.split(mean_column(problem.live_weights()))
    additions.reserved += [model.name_for(c.name) for c in clues] + reserved_names(
        model.name_for(name)
    )
    own = {c.name: by_clue[c.name] for c in clues}
    additions.steps.append(lambda: CompositePotential(name, mixtures, own, normalize=False))


def counted_clues(problem: Problem) -> list[BoundClue]:
    """List the null's clues that have a weight under any hypothesis."""
    weights = problem.clues.split(problem.weights.current)
    return [
        c for c in problem.submodel(problem.null).template.clues.values() if weights[c.name].any()
    ]


def join_clues(
    terms: dict[str, pt.TensorVariable], problem: Problem, clues: dict
) -> pt.TensorVariable:
    """Join one hypothesis's terms to shape (replicate, clue), with 0 for any left out."""
    tables = {name: by_replicate_and_clue(t, clues[name].clue_axis) for name, t in terms.items()}
    rows = next(iter(tables.values())).shape[0]
    spans = problem.clues.spans.items()
    return pt.concatenate([tables.get(str(k), pt.zeros((rows, len(s)))) for k, s in spans], axis=1)


def _check(problem: Problem) -> None:
    if (problem.weights.current < 0).any():
        raise ValueError("Negative weights cannot be used with `per_replicate=True`.")
    null = problem.submodel(problem.null)
    if discrete := [k for k, rv in null.template.parts.free.items() if is_discrete(rv)]:
        raise ValueError(
            f"{listing(discrete)} is discrete. With `per_replicate=True` only θ is summed out, so "
            "make it part of θ."
        )
    weights = problem.clues.split(mean_column(problem.weights.current))
    for j in problem.rivals:
        try:
            problem.submodels.require_comparable(problem.labels[j], weights)
        except ValueError as error:
            error.add_note("With `per_replicate=True` each clue needs a likelihood under every θ.")
            raise


def _stack(problem: Problem, *, given: bool) -> Stack:
    m, column = len(problem.labels), mean_column(problem.weights.current)
    # The mixture comes before the weights, which serve here only to leave out clues of weight 0.
    counted = np.concatenate(
        [np.full(len(w), float(w.any())) for w in problem.clues.split(column).values()]
    )
    return Stack.of(problem, range(m), np.tile(counted, (m, 1)), given=given)


def _graphs(stack: Stack, position: pt.TensorVariable, names: list[str]) -> tuple[Any, Any, dict]:
    """Give the log-likelihood by hypothesis, the log prior of ψ, and the variables in `names`."""
    problem = stack.problem
    templates = {id(s.flat): problem.submodel(j).template for j, s in enumerate(stack.sides)}

    def table(side: Side) -> list[pt.TensorVariable]:
        terms = {name: side.flat.terms[name] for name in side.clues}
        return without_parameter_checks(
            [join_clues(terms, problem, templates[id(side.flat)].clues)]
        )

    def shared(side: Side) -> list[pt.TensorVariable]:
        training = [t.sum() for name, t in side.flat.terms.items() if name not in side.clues]
        log_prior = without_parameter_checks([sum(training, side.flat.log_prior)])
        return log_prior + [side.flat.natural[name] for name in names]

    log_prior, *values = stack.evaluate_one(shared, position, problem.null)
    return stack.evaluate(table, position)[0], log_prior, dict(zip(names, values, strict=True))


def _map(
    problem: Problem,
    stack: Stack,
    class_prior: pt.TensorVariable,
    allowed: np.ndarray,
    report: Report,
) -> tuple[np.ndarray, np.ndarray]:
    whole = _stack(problem, given=False) if stack.given else stack
    side, outside = whole.sides[problem.null], problem.outside
    position = side.flat.position.type()
    log_likelihood, log_prior, natural = _graphs(whole, position, [rv.name for rv in outside.free])
    class_prior = outside.given(class_prior, natural)
    classes = pt.matrix(dtype="bool", shape=allowed.shape)
    shares = pt.vector(dtype="float64", shape=allowed.shape[:1])
    weights = shares[:, None] * mean_column(problem.weights.current)
    terms = mixture_terms(log_likelihood, class_prior, classes)
    target = log_prior + pt.switch(weights > 0, weights * terms, 0.0).sum()
    ((program, _),) = compile_all([Objective(position, [classes, shares], target, log_prior)])

    def bind(*arguments: np.ndarray) -> Density:
        return program.density(side.start, arguments, searches=3)

    column = pt.constant(mean_column(problem.weights.current))
    scores = interpreted([position], [pooled_scores(log_likelihood, column, problem.null)])
    with np.errstate(all="ignore"):
        mode = aligned_mode(bind, lambda at: scores(at)[0], allowed, report)
        fit = NormalFit.at(replace(bind(allowed, np.ones(len(allowed))), start=mode.position), mode)
    return fit.map_given(fit.mean[: whole.size - stack.size])


def _as_clue(clue: BoundClue, terms: pt.TensorVariable, rows: str, additions: Additions) -> Clue:
    if clue.clue_axis is None:
        return Clue.from_logp(clue.name, terms[:, 0], dims=rows)
    members = (
        clue.dims[clue.clue_axis]
        if clue.dims
        else additions.dim(f"{clue.name}_member", clue.members or ())
    )
    return Clue.from_logp(clue.name, terms, dims=(rows, members), clue_axis=1)
