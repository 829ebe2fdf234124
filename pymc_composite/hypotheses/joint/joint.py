"""One θ for all the data: Figure 5 for a weight matrix, and Figure 4 for a vector."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.symbolic import (
    current_shape,
    current_value,
    drawn_afresh,
    fixed_value,
    lowered,
    random_ancestors,
)
from pymc_composite._pymc.upstream import print_with_priors
from pymc_composite.errors import listing, warn
from pymc_composite.evidence.estimate import Estimate
from pymc_composite.hypotheses.joint.additions import Additions
from pymc_composite.hypotheses.joint.coordinates import (
    FORWARD,
    MAX_DISTANCE,
    Maps,
    QuantileRV,
    WhitenedRV,
    fit_maps,
)
from pymc_composite.hypotheses.joint.forward import (
    among,
    chosen,
    draws_under,
    group_by,
    present_values,
    templates_of,
    training_data,
)
from pymc_composite.hypotheses.problem import Problem, under
from pymc_composite.hypotheses.weighted import Stack, WeightedSubModel, compile_sides
from pymc_composite.model.record import JOINTLY_SCORED
from pymc_composite.model.scored import ScoredRV
from pymc_composite.pooling.arrays import log_posterior

# Each side's map is a dense matrix.
MAX_MAP_CELLS = 10**8


def add_joint(
    problem: Problem, additions: Additions, log_prior: pt.TensorVariable, report: Report
) -> None:
    """Add the density with θ summed out, and what the draws of θ and ψ are made from."""
    _check(problem, log_prior)
    name, m, rivals = additions.name, len(problem.labels), problem.rivals
    # With a matrix, every rival's numerator and then every rival's denominator.
    hypotheses = [*rivals, *[problem.null] * (m - 1)] if problem.has_matrix else list(range(m))
    columns = _per_side(problem.weights.current, m, np)
    stack = Stack.of(problem, hypotheses, columns, given=True)
    maps = _maps(problem, stack, hypotheses, columns, report)

    from_prior = FORWARD + pm.Categorical.dist(logit_p=log_prior).astype("float64")
    quantile = additions.free(f"{name}_quantile", QuantileRV.rv_op(from_prior))
    is_forward, drawn = quantile >= FORWARD, pt.clip(quantile - FORWARD, 0, m - 1).astype("int64")
    whitened = pt.zeros((m - 1, 0) if problem.has_matrix else (0,))
    if stack.size:
        from_prior = _whitened_from_prior(problem, stack, hypotheses, maps, drawn)
        whitened = additions.free(f"{name}_whitened", WhitenedRV.rv_op(from_prior))
        print_with_priors(whitened, list(problem.nuisance(problem.null).values()))
    shared = pt.concatenate([whitened, whitened]) if problem.has_matrix else whitened
    positions = maps.centres + (maps.factors * shared[..., None, :]).sum(axis=-1)
    names = list(stack.shapes)
    densities, *values = stack.evaluate(
        lambda side: [side.objective.target, *(side.flat.natural[n] for n in names)],
        positions,
        _per_side(problem.live_weights(), m, pt),
    )
    common, scores = _scores(densities + maps.log_volumes, problem)
    joint = scores + log_prior

    dim = additions.dim("hypothesis", problem.labels)
    # A forward draw has its θ for certain, so that the mean of such draws is the prior.
    certain = pt.switch(pt.eq(np.arange(m), drawn), 0.0, -np.inf)
    given_data = pt.special.log_softmax(joint, axis=-1)
    log_probability = pt.switch(is_forward, certain, given_data)
    # With nothing random in them they are equation 7 itself, however they are evaluated.
    reported = log_probability if random_ancestors([joint]) else given_data
    additions.deterministic(f"{name}_probability", pt.exp(reported), [dim])
    additions.deterministic(f"{name}_log_probability", reported, [dim])
    level = pt.switch(is_forward, 0.5, pm.math.invprobit(quantile))
    theta = additions.deterministic(name, (pt.exp(log_probability).cumsum()[:-1] < level).sum(), [])
    by_side = dict(zip(names, values, strict=True))
    nuisance = _add_nuisance(problem, additions, stack, by_side, theta) if names else {}
    if names:
        additions.constant(
            "hypothesis_of_side", hypotheses, additions.model.name_for(f"{name}_side")
        )
    _add_observed(problem, additions, common + pt.logsumexp(joint), theta, nuisance, by_side)

    additions.constant("null", problem.null)
    if (fixed := fixed_value(log_prior)) is not None:
        additions.constant("log_prior", fixed, dim)
    far = {hypotheses[i]: d for i, d in maps.distances.items() if d > MAX_DISTANCE}
    additions.constant("may_not_cross", int(bool(far)))
    if far:
        _warn_of_traps(problem, far)


def _check(problem: Problem, log_prior: pt.TensorVariable) -> None:
    if log_prior.ndim > 1:
        raise ValueError(
            f"The prior has shape {current_shape(log_prior)}. Give one probability per "
            "hypothesis, or pass `per_replicate=True` for a θ per replicate."
        )
    if problem.has_matrix and problem.outside.free:
        raise ValueError(
            f"The function uses {listing(rv.name for rv in problem.outside.free)}, declared "
            "outside it. With a weight matrix that variable would see the null's likelihood once "
            "for each column. Declare it inside the function, or use a weight vector."
        )
    columns = _per_side(problem.weights.current, len(problem.labels), np)
    for j, column in zip(problem.rivals, columns, strict=False):
        problem.submodels.require_comparable(problem.labels[j], problem.clues.split(column))


def _per_side(weights: Any, m: int, backend: Any) -> Any:
    if weights.ndim == 2:
        return backend.concatenate([weights.T, weights.T])
    return backend.broadcast_to(weights, (m, weights.shape[0]))


def _maps(
    problem: Problem, stack: Stack, hypotheses: list[int], columns: np.ndarray, report: Report
) -> Maps:
    count, labels = len(hypotheses), [problem.labels[j] for j in hypotheses]
    if not (stack.size or problem.outside.free):
        _require_possible(stack.sides, labels, problem)
        return Maps(np.zeros((count, 0)), np.zeros((count, 0, 0)), {})
    if count * stack.size**2 > MAX_MAP_CELLS:
        raise ValueError(
            f"{count} sides with {stack.size} nuisance parameters each need maps of more than "
            f"{MAX_MAP_CELLS:.0e} numbers. Use `hypothesis_odds`, which takes one side at a time."
        )
    whole = Stack.of(problem, hypotheses, columns, given=False) if stack.given else stack
    partners = {i: i + count // 2 for i in range(count // 2)} if problem.has_matrix else None
    return fit_maps(whole.sides, labels, partners, stack.size, report)


def _require_possible(sides: list[WeightedSubModel], labels: list, problem: Problem) -> None:
    """With no ψ, refuse now what would otherwise show only as a sampler that cannot start."""
    values = []
    for (program, arguments), label in zip(compile_sides(sides), labels, strict=True):
        with under(label):
            values.append(Estimate.exact(program.exact(arguments)).value)
    scores = np.array(values)
    if problem.has_matrix:
        with np.errstate(invalid="ignore"):
            scores = np.insert(np.subtract(*np.split(scores, 2)), problem.null, 0)
    log_posterior(scores, np.zeros(len(scores)))


def _scores(densities: pt.TensorVariable, problem: Problem) -> tuple[Any, pt.TensorVariable]:
    """Give a term that all hypotheses share, and each one's own."""
    if not problem.has_matrix:
        return 0.0, densities
    count = len(problem.rivals)
    top, bottom = densities[:count], densities[count:]
    # Where one denominator is zero its own hypothesis survives, so it may not be divided out.
    dead = pt.isneginf(bottom)
    bottom = pt.switch(dead, 0.0, bottom)
    rivals = pt.switch(dead.sum() > dead, -np.inf, top - bottom)
    null = pt.switch(dead.any(), -np.inf, 0.0)[None]
    return bottom.sum(), pt.concatenate([rivals[: problem.null], null, rivals[problem.null :]])


def _add_nuisance(
    problem: Problem, additions: Additions, stack: Stack, by_side: dict, theta: pt.TensorVariable
) -> dict[str, Variable]:
    """Add ψ, and give the value of it from which the clues are drawn."""
    count, copies = len(stack.sides), []
    own, found, null = theta, {}, problem.submodel(problem.null)
    side_dim = additions.dim("side", range(count))
    if problem.has_matrix:
        copies = [additions.dim("rival", [problem.labels[j] for j in problem.rivals])]
        own = np.arange(count // 2) + pt.neq(theta, np.array(problem.rivals)) * (count // 2)
    for name, shape in stack.shapes.items():
        dims = additions.dims_of(name, null, shape)
        value = additions.deterministic(name, by_side[name][own], [*copies, *dims])
        # Under the null any copy would serve, and this takes the first.
        found[name] = value[among(problem.rivals, theta, len(problem.labels))] if copies else value
        additions.deterministic(f"{additions.name}_given::{name}", by_side[name], [side_dim, *dims])
    return found


def _whitened_from_prior(
    problem: Problem, stack: Stack, hypotheses: list[int], maps: Maps, theta: pt.TensorVariable
) -> pt.TensorVariable:
    """Draw ψ from its prior under `theta`, and undo the map. Other copies have the null's prior."""
    m, side_of = len(problem.labels), {j: hypotheses.index(j) for j in hypotheses}

    def position(theta: Any) -> pt.TensorVariable:
        options = []
        for members in group_by(side_of, lambda j: id(stack.sides[side_of[j]].flat)):
            sides = [stack.sides[side_of[j]] for j in members]
            at, flat = among(members, theta, m), sides[0].flat
            tables = (
                np.stack([side.arguments[k] for side in sides])
                for k in range(len(flat.data_inputs))
            )
            data_inputs = {
                s: pt.constant(table)[at] for s, table in zip(flat.data_inputs, tables, strict=True)
            }
            options.append(
                (
                    members,
                    lowered(drawn_afresh([flat.prior_position], data_inputs | stack.given))[0],
                )
            )
        return chosen(options, theta, m)

    positions, sides = position(theta), theta
    if problem.has_matrix:
        is_other = pt.neq(theta, np.array(problem.rivals))
        positions = pt.switch(is_other[:, None], position(problem.null), positions)
        sides = np.arange(m - 1) + is_other * (m - 1)
    offsets = positions - pt.constant(maps.centres)[sides]
    whitened = (pt.constant(np.linalg.inv(maps.factors))[sides] * offsets[..., None, :]).sum(
        axis=-1
    )
    return pt.specify_shape(whitened, (m - 1, stack.size) if problem.has_matrix else stack.size)


def _add_observed(
    problem: Problem,
    additions: Additions,
    density: Variable,
    theta: Variable,
    nuisance: dict,
    by_side: dict,
) -> None:
    """Add the clues and the training data, which hold the whole density in equal shares."""
    templates, m = templates_of(problem), len(problem.labels)
    clues = {
        name: clue for template in reversed(templates) for name, clue in template.clues.items()
    }
    observed, names = [*clues.values(), *training_data(problem)], []
    for clue in observed:
        options = []
        for template, members in templates.items():
            if clue.name in template.parts.observed:
                values = nuisance
                if len(templates) > 1:  # under another template, ψ may be out of range for this one
                    own = pt.constant(members)[among(members, theta, m)]
                    rival = among(problem.rivals, own, m) + pt.eq(own, problem.null) * (m - 1)
                    values = {
                        k: x[rival if problem.has_matrix else own] for k, x in by_side.items()
                    }
                options.append((members, draws_under(problem, members, theta, clue.name, values)))
        value, shape = clue.value, current_shape(clue.value)
        options = [(members, x) for members, x in options if x.ndim == len(shape)]
        if len(options) < len(templates) or {x.dtype for _, x in options} != {value.dtype}:
            options.insert(0, ([], pt.full(shape, np.nan)))
            value = pt.constant(np.where(present_values(clue), current_value(value), np.nan))
        draws = pt.specify_shape(chosen(options, theta, m), shape)
        scored = ScoredRV.rv_op(draws, density / len(observed), value)
        names.append(
            additions.observed(
                replace(clue, dist=scored, value=value), problem.submodel(problem.null)
            )
        )
    additions.constant(
        "observed_position", np.arange(len(names)), additions.dim(JOINTLY_SCORED[1:], names)
    )


def _warn_of_traps(problem: Problem, distances: dict[int, float]) -> None:
    worst = max(distances.values())
    cause = (
        "the posterior of ψ has several modes"
        if worst == np.inf
        else f"the posteriors lie {worst:.2g} standard deviations apart, above {MAX_DISTANCE:g}"
    )
    advice = ", with any outside variables moved into the function" if problem.outside.free else ""
    labels = listing(problem.labels[j] for j in distances)
    warn(
        f"Chains may not cross to and from hypothesis {labels}: {cause}. The probabilities could "
        f"be wrong however well the chains agree. Use `hypothesis_odds`{advice}: it integrates "
        "each side on its own, and by default weighs every mode."
    )
