"""Sort a model's free variables into nested effects, shared effects and global parameters.

An effect is nested if the terms of only one cluster depend on it. That is read from the gradient of
the log density, and not from the graph, so the form of the model does not matter: indices, design
matrices, centred and non-centred effects all look alike. The other roles are likewise found by
changing a variable and seeing which terms change.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from scipy import sparse

from pymc_composite._density import FlatModel
from pymc_composite.calibration.effects.joint import Joint, weighted
from pymc_composite.errors import listing

SHARED, UNSEEN = -2, -1  # in place of the one cluster that informs a coordinate
FEWEST_EFFECTS = 3


@dataclass(frozen=True)
class Roles:
    """The free variables that bear on the data, by name."""

    nested: list[str]
    # Those that the data, or the priors of the nested effects, read directly.
    parameters: list[str]
    # Those that only the priors of the `parameters` depend on.
    hyperparameters: list[str]
    # The `parameters` that have a free variable in their prior.
    hierarchical: list[str]
    # For each of the `parameters` that only multiplies others, as τ does z, those others.
    multiplied: dict[str, list[str]]
    spreads: list[str]  # the sds and correlations of the nested effects
    # For each coordinate of a position: the code of its cluster, or SHARED or UNSEEN.
    owners: np.ndarray
    clusters: np.ndarray  # of each unit, in the grouping that the effects are nested in

    @property
    def shared(self) -> list[str]:
        """The `parameters` whose prior or scale is itself learned."""
        scaled = {name for effects in self.multiplied.values() for name in effects}
        return [name for name in self.parameters if name in scaled or name in self.hierarchical]


def sort_variables(joint: Joint, point: np.ndarray, groupings: Sequence[np.ndarray]) -> Roles:
    """Sort the variables, under whichever of the `groupings` of the units nests most effects.

    `point` must have no special values: see `ordinary_point`.
    """
    flat = joint.flat
    parents = {name: _free_in(rv.owner.inputs, flat) for name, rv in flat.parts.free.items()}
    seen = set(flat.parameters_of(list(joint.graphs.axes)))
    # An effect that anything else reads, such as a potential, is no cluster's own.
    tied = set(flat.parameters_of([k for k in flat.terms if k not in joint.graphs.axes]))
    relevant = seen | tied
    while more := set().union(*(parents[name] for name in relevant)) - relevant:
        relevant |= more
    children = {name: {k for k in relevant if name in parents[k]} for name in relevant - tied}
    nested, owners, clusters = max(
        ((*_nested_in(joint, point, codes, children), codes) for codes in groupings),
        key=lambda found: len(joint.columns(found[0])),
    )
    above = set().union(*(parents[name] for name in nested)) - seen
    seen = (seen | above) - set(nested)
    parameters = [name for name in flat.shapes if name in seen]
    multiplied = _multiplied(joint, point, parameters, nested)

    def is_spread(name: str) -> bool:
        if name in multiplied:
            return bool(multiplied[name]) and set(multiplied[name]) <= set(nested)
        is_bounded = getattr(flat.parts.transforms[name], "name", "zerosum") != "zerosum"
        return name in above and (is_bounded or sets_width(joint, point, name, nested))

    return Roles(
        nested=nested,
        parameters=parameters,
        hyperparameters=[name for name in flat.shapes if name in relevant - seen - set(nested)],
        hierarchical=[name for name in parameters if parents[name]],
        multiplied=multiplied,
        spreads=list(filter(is_spread, parameters)),
        owners=owners,
        clusters=clusters,
    )


def ordinary_point(joint: Joint, start: np.ndarray) -> np.ndarray:
    """Find a point near `start` where no coefficient is 0, which would hide what it multiplies."""
    rng = np.random.default_rng(0)
    before = joint.terms(start)[joint.units]
    for reach in 1e-2, 1e-4, 1e-6, 1e-8, 1e-10, 1e-12:
        point = start + reach * rng.normal(size=len(start))
        # With a covariate in large units, a small coefficient is enough to saturate a link.
        change = np.mean(abs(joint.terms(point)[joint.units] - before) / (1 + abs(before)))
        if not 0.5 < change < np.inf and joint.has_density(point):
            return point
    # A link such as 1 / x has no density until the intercept stands clear of the effects.
    sizes = np.concatenate([np.full(len(span), len(span)) for span in joint.flat.spans.values()])
    for reach in np.repeat([0.1, 1, 10], 16):
        point = start + reach * rng.normal(size=len(start)) * np.where(sizes > 1, 1e-3, 1)
        if joint.has_density(point):
            return point
    raise ValueError(
        "The log density or its gradient is not finite around the initial point. A link such as "
        "the inverse can give a mean that the family does not allow: use a log link. Otherwise "
        "check the model with `model.debug()`, or give `initvals`."
    )


def owners_of(joint: Joint, point: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Find the one cluster, if there is one, whose terms read each coordinate.

    With each cluster's terms multiplied by its code, the gradient of such a coordinate is
    multiplied by that code. Random multipliers confirm it. Terms of a code below 0 are left out.
    """
    rng = np.random.default_rng(0)
    weights, marks = rng.uniform(1, 2, len(codes)) * (codes >= 0), rng.random(codes.max() + 1) + 1
    plain, coded, marked = (joint.gradient(point, weights * w)[1] for w in (1, codes, marks[codes]))
    owners = np.clip(np.nan_to_num(np.round(coded / plain)), 0, codes.max()).astype(int)
    is_confirmed = abs(marked - marks[owners] * plain) <= 1e-7 * abs(marked)
    return np.where(plain == 0, UNSEEN, np.where(is_confirmed, owners, SHARED))


def tied_effects(joint: Joint, point: np.ndarray, roles: Roles) -> list[str]:
    """Name the effects that can move one cluster alone, as nested ones do, but are tied together.

    They cannot be integrated out cluster by cluster.
    """
    flat, sizes = joint.flat, np.bincount(roles.clusters)
    some = np.flatnonzero(sizes)[np.linspace(0, np.count_nonzero(sizes) - 1, 5).astype(int)]
    if np.median(sizes[some]) < 2:
        return []
    held = flat.parameters_of([k for k in flat.parts.potentials if k not in joint.graphs.axes])
    found = []
    for name in roles.parameters:
        size, is_joint = len(flat.spans[name]), joint.graphs.priors[name].size == 1
        is_long = size >= max(np.count_nonzero(sizes) / 2, FEWEST_EFFECTS)
        if is_long and (name in roles.shared or name in held or is_joint):
            alone = [_moves_alone(joint, point, name, roles.clusters == code) for code in some]
            found += [name] if np.median(alone) > 0.75 else []
    return found


def refuse_tied(names: Sequence[str]) -> None:
    """Refuse any `tied_effects`."""
    if names:
        raise ValueError(
            f"{listing(names)} gives most clusters an effect of their own, but ties those effects "
            "together, as a sum to zero, a random walk, a potential or an effect for several "
            "clusters does. The clusters are then not independent. Give the effects independent "
            "priors, as `pm.Normal` does, or choose `clusters` that each hold whole effects."
        )


def _moves_alone(joint: Joint, point: np.ndarray, name: str, is_inside: np.ndarray) -> float:
    """Measure what share of a change to one cluster the variable can make, leaving the others.

    This is the R² of a least-squares fit of that change by the Jacobian of the units' terms.
    """
    span = joint.flat.spans[name]

    def slopes(direction: np.ndarray) -> np.ndarray:
        move, length = np.zeros(len(point)), 1e4 * np.linalg.norm(direction) or 1
        move[span] = direction / length
        return (joint.terms(point + move) - joint.terms(point - move))[joint.units] * length / 2

    def gradient(weights: np.ndarray) -> np.ndarray:
        return joint.gradient(point, joint.weights(weights))[1][span]

    wanted = slopes(gradient(1.0 * is_inside)) * is_inside
    if not wanted.any():
        return 0.0
    jacobian = sparse.linalg.LinearOperator((len(wanted), len(span)), slopes, gradient, dtype=float)
    miss = sparse.linalg.lsqr(jacobian, wanted / np.linalg.norm(wanted), iter_lim=20)[3]
    return 1 - miss**2


def _nested_in(
    joint: Joint, point: np.ndarray, clusters: np.ndarray, children: dict[str, set[str]]
) -> tuple[list[str], np.ndarray]:
    """Find the variables that are nested in `clusters`, and the owner of each coordinate.

    It works upward from the data. The prior of a nested effect is part of its cluster too, so that
    a school's effect is found to be nested once its pupils' effects have been.
    """
    flat, nested = joint.flat, list[str]()
    codes = np.full(joint.size, UNSEEN)
    codes[joint.units] = clusters
    while True:
        owners, count = owners_of(joint, point, codes), len(nested)
        for name, span in flat.spans.items():
            is_ready = name in children and children[name] <= set(nested[:count])
            if name in nested or not is_ready or len(span) < FEWEST_EFFECTS:
                continue
            terms = joint.graphs.priors[name]
            if terms.shape != flat.shapes[name][: terms.ndim] or owners[span].min() == SHARED:
                continue
            by_term = owners[span].reshape(terms.size, -1)
            highest = by_term.max(axis=1, keepdims=True)
            if ((by_term == highest) | (by_term == UNSEEN)).all() and len(np.unique(highest)) > 1:
                codes[terms.ravel()] = highest[:, 0]
                nested.append(name)
        if len(nested) == count:
            return nested, owners


def _multiplied(
    joint: Joint, point: np.ndarray, parameters: list[str], nested: list[str]
) -> dict[str, list[str]]:
    """Find each parameter that only multiplies some vectors, as τ does z, and name those.

    Such a parameter has no effect on the likelihood once the vectors are 0.
    """
    spans, transforms = joint.flat.spans, joint.flat.parts.transforms
    vectors = [
        name
        for name in (*parameters, *nested)
        if len(spans[name]) > 1 and getattr(transforms[name], "name", "zerosum") == "zerosum"
    ]
    weights = joint.weights(1.0, nested)

    def matters(name: str, zeroed: Sequence[str]) -> bool:
        here = point.copy()
        here[joint.columns(zeroed)] = 0
        there = here.copy()
        there[spans[name]] += np.linspace(0.1, 0.2, len(spans[name]))
        before, after = (weighted(joint.terms(x), weights) for x in (here, there))
        return not (np.isfinite(before).all() and np.allclose(before, after, rtol=1e-13, atol=0))

    found = {}
    for name in parameters:
        # Of two vectors that multiply each other, the longer is the effect.
        size = len(spans[name]), name in vectors, name
        others = [k for k in vectors if (len(spans[k]), True, k) > size]
        if not matters(name, others):
            found[name] = [k for k in others if matters(name, [x for x in others if x != k])]
    return found


def sets_width(joint: Joint, point: np.ndarray, name: str, nested: list[str]) -> bool:
    """Tell whether a parameter sets the curvature of the nested effects' prior, as log τ does."""
    weights, move, curvatures = joint.weights(0.0, nested), np.zeros(len(point)), []
    move[joint.columns(nested)] = 0.1
    for step in 2, -2:
        there = point.copy()
        there[joint.flat.spans[name]] += step
        heights = [weighted(joint.terms(there + k * move), weights).sum() for k in (-1, 0, 1)]
        curvatures.append(abs(np.diff(heights, 2)[0]))
    return max(curvatures) > 5 * min(curvatures) + 1e-9


def _free_in(graphs: Sequence[Variable], flat: FlatModel) -> set[str]:
    """Name the free variables that `graphs` read directly."""
    free = flat.parts.free
    above = set(ancestors(graphs, blockers=[*free.values(), *flat.parts.observed.values()]))
    return {name for name, rv in free.items() if rv in above}
