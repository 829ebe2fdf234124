"""One θ for all the data: Figure 5 for a weight matrix, and Figure 4 for a vector."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_composite._support.progress import Report
from pymc_composite._support.symbolic import current_shape, fixed_value
from pymc_composite.errors import listing, warn
from pymc_composite.evidence import Estimate
from pymc_composite.hypotheses import Problem, Side, compile_sides, under
from pymc_composite.pooling import log_posterior
from pymc_composite.super_composite.additions import Additions
from pymc_composite.super_composite.maps import MAX_DISTANCE, Maps, fit_maps
from pymc_composite.super_composite.stacking import Stack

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

    whitened = additions.whitened((m - 1, stack.size) if problem.has_matrix else (stack.size,))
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
    additions.potential("density", common + pt.logsumexp(joint))

    dim = additions.dim("hypothesis", problem.labels)
    log_probability = pt.special.log_softmax(joint, axis=-1)
    additions.deterministic(f"{name}_probability", pt.exp(log_probability), [dim])
    additions.deterministic(f"{name}_log_probability", log_probability, [dim])
    # NUTS moves a normal more easily than a uniform.
    quantile = pm.math.invprobit(additions.free("quantile", pm.Normal.dist()))
    theta = (pt.exp(log_probability).cumsum()[:-1] < quantile).sum()
    additions.deterministic(name, theta, [])
    if names:
        _add_nuisance(problem, additions, stack, dict(zip(names, values, strict=True)), theta)
        additions.constant(
            "hypothesis_of_side", hypotheses, additions.model.name_for(f"{name}_side")
        )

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


def _require_possible(sides: list[Side], labels: list, problem: Problem) -> None:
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
) -> None:
    count, copies = len(stack.sides), []
    side_dim = additions.dim("side", range(count))
    if problem.has_matrix:
        copies = [additions.dim("rival", [problem.labels[j] for j in problem.rivals])]
        theta = np.arange(count // 2) + pt.neq(theta, np.array(problem.rivals)) * (count // 2)
    for name, shape in stack.shapes.items():
        dims = additions.dims_of(name, problem.submodel(problem.null), shape)
        additions.deterministic(name, by_side[name][theta], [*copies, *dims])
        additions.deterministic(f"{additions.name}_given::{name}", by_side[name], [side_dim, *dims])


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
        f"be wrong however well the chains agree. Use `hypothesis_odds`{advice}."
    )
