"""The density of a `SuperCompositeEvidence` with one θ for all the data.

Write f(θ, ψ; w) for the prior of ψ times the clues' likelihoods under weights w, and π_j for the
prior of hypothesis j. With a weight vector, all hypotheses share one ψ (Figure 4), and summing θ
out gives

    Σ_j π_j f(θ_j, ψ; w).

With a matrix, each rival j has its own copy ψ_j (Figure 5), which follows the null unless θ is that
rival:

    Π_k f(θ_0, ψ_k; w_k) · [ π_0 + Σ_j π_j f(θ_j, ψ_j; w_j) / f(θ_0, ψ_j; w_j) ].

Integrating over the copies gives the odds of equation 13. In both forms, the terms of the sum are
proportional to p(θ | ψ, data), whose posterior mean is the probability of each hypothesis. ψ is
sampled in the coordinates that `coordinates` describes.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.symbolic import (
    current_shape,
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
    MAX_DISTANCE,
    AffineMaps,
    QuantileRV,
    WhitenedRV,
    fit_maps,
)
from pymc_composite.hypotheses.joint.forward import (
    chosen,
    draws_under,
    group_by,
    index_within,
    inputs_at,
    templates_of,
    training_data,
    with_gaps,
)
from pymc_composite.hypotheses.problem import Problem, naming_hypothesis
from pymc_composite.hypotheses.weighted import Stack, WeightedSubModel, compile_weighted
from pymc_composite.model.record import JOINTLY_SCORED
from pymc_composite.model.scored import ScoredRV
from pymc_composite.pooling.arrays import log_posterior

# Each side's map is a dense matrix.
MAX_MAP_CELLS = 10**8


def add_joint(
    problem: Problem, additions: Additions, log_prior: pt.TensorVariable, report: Report
) -> None:
    """Add the free variables, the density, and the deterministics that report θ and ψ."""
    _check(problem, log_prior)
    name, m, rivals = additions.name, len(problem.labels), problem.rivals
    # With a matrix, every rival's numerator and then every rival's denominator.
    hypotheses = [*rivals, *[problem.null] * (m - 1)] if problem.has_matrix else list(range(m))
    columns = _per_side(problem.weights.current, m, np)
    stack = Stack.of(problem, hypotheses, columns, given=True)
    maps = _choose_maps(problem, stack, hypotheses, columns, report)

    # The free variables, and the position of ψ on each side.
    quantile = additions.free(f"{name}_quantile", QuantileRV.from_prior(log_prior))
    is_prior_draw, drawn = QuantileRV.decode(quantile, m)
    whitened = pt.zeros((m - 1, 0) if problem.has_matrix else (0,))
    if stack.size:
        from_prior = _whitened_from_prior(problem, stack, hypotheses, maps, drawn)
        whitened = additions.free(f"{name}_whitened", WhitenedRV.rv_op(from_prior))
        print_with_priors(whitened, list(problem.nuisance(problem.null).values()))
    shared = pt.concatenate([whitened, whitened]) if problem.has_matrix else whitened
    positions = maps.centres + (maps.factors * shared[..., None, :]).sum(axis=-1)

    # The log density of each side, and from those of each hypothesis.
    names = list(stack.shapes)
    densities, *values = stack.evaluate(
        lambda side: [side.objective.target, *(side.flat.natural[n] for n in names)],
        positions,
        _per_side(problem.live_weights(), m, pt),
    )
    common, scores = _scores(densities + maps.log_volumes, problem)
    joint = scores + log_prior

    dim = additions.dim("hypothesis", problem.labels)
    # In a prior draw θ is certain, so that the mean of such draws is the prior.
    certain = pt.switch(pt.eq(np.arange(m), drawn), 0.0, -np.inf)
    given_data = pt.special.log_softmax(joint, axis=-1)
    log_probability = pt.switch(is_prior_draw, certain, given_data)
    # Probabilities that depend on nothing random are equation 7 itself, even in a prior draw.
    reported = log_probability if random_ancestors([joint]) else given_data
    additions.deterministic(f"{name}_probability", pt.exp(reported), [dim])
    additions.deterministic(f"{name}_log_probability", reported, [dim])
    level = pt.switch(is_prior_draw, 0.5, pm.math.invprobit(quantile))
    inverse_cdf = (pt.exp(log_probability).cumsum()[:-1] < level).sum()
    theta = additions.deterministic(name, inverse_cdf, [])

    by_side = dict(zip(names, values, strict=True))
    nuisance = _add_nuisance(problem, additions, stack, by_side, theta) if names else {}
    if names:
        additions.constant(
            "hypothesis_of_side", hypotheses, additions.model.name_for(f"{name}_side")
        )
    _add_observed(problem, additions, common + pt.logsumexp(joint), theta, nuisance, by_side)

    # What the summaries need to know, stored with the fit.
    additions.constant("null", problem.null)
    if (fixed := fixed_value(log_prior)) is not None:
        additions.constant("log_prior", fixed, dim)
    far = {hypotheses[i]: d for i, d in maps.distances.items() if d > MAX_DISTANCE}
    additions.constant("may_not_cross", int(bool(far)))
    if far:
        _warn_of_poor_mixing(problem, far)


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
    """Arrange the weights with a row for each side, using NumPy or PyTensor as `backend`."""
    if weights.ndim == 2:
        return backend.concatenate([weights.T, weights.T])
    return backend.broadcast_to(weights, (m, weights.shape[0]))


def _choose_maps(
    problem: Problem, stack: Stack, hypotheses: list[int], columns: np.ndarray, report: Report
) -> AffineMaps:
    """Fit the maps from the sampler's coordinates to ψ. With no ψ they are empty."""
    count, labels = len(hypotheses), [problem.labels[j] for j in hypotheses]
    if not (stack.size or problem.outside.free):
        _require_possible(stack.sides, labels, problem)
        return AffineMaps(np.zeros((count, 0)), np.zeros((count, 0, 0)), {})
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
    for (program, arguments), label in zip(compile_weighted(sides), labels, strict=True):
        with naming_hypothesis(label):
            values.append(Estimate.exact(program.exact(arguments)).value)
    scores = np.array(values)
    if problem.has_matrix:
        with np.errstate(invalid="ignore"):
            scores = np.insert(np.subtract(*np.split(scores, 2)), problem.null, 0)
    log_posterior(scores, np.zeros(len(scores)))


def _scores(densities: pt.TensorVariable, problem: Problem) -> tuple[Any, pt.TensorVariable]:
    """Split the log density into a term that all hypotheses share, and a term for each.

    These are the product and the ratios in the module's second formula.
    """
    if not problem.has_matrix:
        return 0.0, densities
    count = len(problem.rivals)
    top, bottom = densities[:count], densities[count:]
    # A denominator of zero cannot be divided out. It is a factor in the term of every hypothesis
    # but its own rival, so only that rival is left, and none is if two are zero.
    is_zero = pt.isneginf(bottom)
    bottom = pt.switch(is_zero, 0.0, bottom)
    rivals = pt.switch(is_zero.sum() > is_zero, -np.inf, top - bottom)
    null = pt.switch(is_zero.any(), -np.inf, 0.0)[None]
    return bottom.sum(), pt.concatenate([rivals[: problem.null], null, rivals[problem.null :]])


def _add_nuisance(
    problem: Problem, additions: Additions, stack: Stack, by_side: dict, theta: pt.TensorVariable
) -> dict[str, Variable]:
    """Add ψ under the drawn θ, and on every side. Return the values to draw the clues from.

    `by_side` holds each variable of ψ with the sides along its first axis.
    """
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
        found[name] = (
            value[index_within(problem.rivals, theta, len(problem.labels))] if copies else value
        )
        additions.deterministic(f"{additions.name}_given::{name}", by_side[name], [side_dim, *dims])
    return found


def _whitened_from_prior(
    problem: Problem,
    stack: Stack,
    hypotheses: list[int],
    maps: AffineMaps,
    theta: pt.TensorVariable,
) -> pt.TensorVariable:
    """Draw ψ from its prior under `theta`, and map it back to the sampler's coordinates.

    With a matrix, the copies of the other rivals are drawn from the null's prior.
    """
    m, side_of = len(problem.labels), {j: hypotheses.index(j) for j in hypotheses}

    def position(theta: Any) -> pt.TensorVariable:
        options = []
        for group in group_by(side_of, lambda j: id(stack.sides[side_of[j]].flat)):
            sides = [stack.sides[side_of[j]] for j in group]
            flat, index = sides[0].flat, index_within(group, theta, m)
            constants = inputs_at(flat.data_inputs, [side.arguments for side in sides], index)
            (draw,) = lowered(drawn_afresh([flat.prior_position], constants | stack.given))
            options.append((group, draw))
        return chosen(options, theta, m)

    positions, sides = position(theta), theta
    if problem.has_matrix:
        is_other = pt.neq(theta, np.array(problem.rivals))
        positions = pt.switch(is_other[:, None], position(problem.null), positions)
        sides = np.arange(m - 1) + is_other * (m - 1)
    offsets = positions - pt.constant(maps.centres)[sides]
    inverses = pt.constant(np.linalg.inv(maps.factors))[sides]
    whitened = (inverses * offsets[..., None, :]).sum(axis=-1)
    return pt.specify_shape(whitened, (m - 1, stack.size) if problem.has_matrix else stack.size)


def _add_observed(
    problem: Problem,
    additions: Additions,
    density: Variable,
    theta: Variable,
    nuisance: dict,
    by_side: dict,
) -> None:
    """Add the clues and the training data as observed variables.

    The log `density` does not split into a term for each, so each carries an equal share of it.
    Their forward draws come from their own distributions.
    """
    templates, m = templates_of(problem), len(problem.labels)
    clues = {
        name: clue for template in reversed(templates) for name, clue in template.clues.items()
    }

    def nuisance_for(group: list[int]) -> dict[str, Variable]:
        if len(templates) == 1:
            return nuisance
        # Every template makes a draw, and the ψ of another one may be out of its range. So each
        # takes ψ from a side of its own, which is that of θ whenever its draw is the one kept.
        side = pt.constant(group)[index_within(group, theta, m)]
        if problem.has_matrix:
            side = index_within(problem.rivals, side, m) + pt.eq(side, problem.null) * (m - 1)
        return {name: values[side] for name, values in by_side.items()}

    observed, names = [*clues.values(), *training_data(problem)], []
    for clue in observed:
        options = [
            (group, draws_under(problem, group, theta, clue.name, nuisance_for(group)))
            for template, group in templates.items()
            if clue.name in template.parts.observed
        ]
        value, shape = clue.value, current_shape(clue.value)
        options = [(group, x) for group, x in options if x.ndim == len(shape)]
        if len(options) < len(templates) or {x.dtype for _, x in options} != {value.dtype}:
            # Under a hypothesis that lacks the clue its draws are NaN, so all must be floats.
            options.insert(0, ([], pt.full(shape, np.nan)))
            value = pt.constant(with_gaps(clue))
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


def _warn_of_poor_mixing(problem: Problem, distances: dict[int, float]) -> None:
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
