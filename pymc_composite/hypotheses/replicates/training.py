"""What ψ is learned from when each replicate has its own θ, and where its posterior lies.

Each clue's mixture has its own label-switched modes, and a jittered start does fall into them. So
chains start at a mode in which the classes mean the same thing in every clue. It is found by giving
each replicate one hard label for all its clues, as classification EM does, and then releasing it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.sparse import csgraph

from pymc_composite._density import (
    ROUGH,
    Density,
    GraphStructure,
    Kernel,
    Mode,
    Objective,
    bfgs,
    compile_all,
    find_mode,
    finite_start,
    in_place_of,
    step_lengths,
    without_parameter_checks,
)
from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.symbolic import (
    as_tensor,
    lowered,
    random_ancestors,
    substitute,
)
from pymc_composite.errors import listing
from pymc_composite.hypotheses.joint.forward import with_gaps
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.replicates.classes import ClassPrior, Replicates
from pymc_composite.hypotheses.replicates.counting import Tempering
from pymc_composite.hypotheses.replicates.information import MixtureScores
from pymc_composite.hypotheses.replicates.mixture import clue_terms, join_clues, label_terms
from pymc_composite.hypotheses.weighted import Stack, WeightedSubModel
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.clue import by_replicate_and_clue
from pymc_composite.pooling.tensors import pooled_scores

# What the clues depend on is found by moving each parameter in turn.
MAX_PROBED = 2000


@dataclass(frozen=True)
class TrainingSet:
    """The replicates, with what is known of their classes."""

    problem: Problem
    clues: list[BoundClue]  # of the null, and only those that have any weight
    replicates: Replicates
    allowed: np.ndarray  # (replicate, hypothesis)
    prior: ClassPrior
    has_default_weights: bool  # for pooling

    @property
    def is_labelled(self) -> bool:
        """Whether every replicate's class is known."""
        return bool((self.allowed.sum(axis=1) == 1).all())

    @property
    def label_counts(self) -> np.ndarray:
        """How many replicates are labelled with each class."""
        return self.allowed[self.allowed.sum(axis=1) == 1].sum(axis=0)

    @property
    def has_own_parameters(self) -> bool:
        """Whether the clues have any parameter to learn."""
        return bool(self.side.flat.parameters_of(list(self.side.clues)))

    @cached_property
    def present(self) -> np.ndarray:
        """Flags, by replicate and clue, for what was observed."""
        return self.replicates.present(self.problem, [(c, c.present) for c in self.clues])

    def log_prior_at(self, values: Mapping[str, Variable]) -> pt.TensorVariable:
        """Build the log class prior, with these values of the free variables."""
        if self.prior.learned_as:
            return pt.log(as_tensor(values[self.prior.learned_as]))
        return self.problem.outside.given(self.prior.logs, values)

    @cached_property
    def stack(self) -> Stack:
        """The sub-models, over any outside variables and then ψ."""
        m, names = len(self.problem.labels), [clue.name for clue in self.clues]
        spans = self.problem.clues.spans.items()
        # The mixture comes before the weights, which serve here only to leave out other clues.
        counted = np.concatenate([np.full(len(span), float(name in names)) for name, span in spans])
        return Stack.of(self.problem, range(m), np.tile(counted, (m, 1)), given=False)

    @property
    def side(self) -> WeightedSubModel:
        """The null's."""
        return self.stack.sides[self.problem.null]

    @cached_property
    def informs(self) -> np.ndarray:
        """Flags, by coordinate, for what each clue depends on, and last the class prior."""
        start, rng = self.side.start, np.random.default_rng(0)
        if len(start) > MAX_PROBED:
            return np.ones((len(start), len(self.problem.clues) + 1), dtype=bool)
        evaluate, at = self._tables(), start + rng.uniform(-0.01, 0.01, len(start))
        (here,) = evaluate(at)
        moved = (evaluate(x)[0] for x in at + 1e-3 * np.eye(len(at)))
        return np.array(
            [~np.isclose(x, here, 1e-13, 0, equal_nan=True).all(axis=(0, 1)) for x in moved]
        )

    @property
    def has_hierarchy_over_clues(self) -> bool:
        """Whether one free variable enters the priors of parameters of different clues."""
        flat, by_clue = self.side.flat, self.informs[:, :-1]
        below: dict[Variable, Any] = defaultdict(bool)
        for name, span in flat.spans.items():
            for parent in random_ancestors(flat.parts.free[name].owner.inputs):
                below[parent] = below[parent] | by_clue[span].any(axis=0)
        return any(below[rv].sum() > 1 for rv in flat.parts.free.values() if rv in below)

    @property
    def prior_scales(self) -> np.ndarray:
        """Roughly the prior's standard deviation in each coordinate."""
        position, start = self.side.flat.position.type(), self.side.start
        log_prior = Kernel([position], [self._graphs(position)[1]]).function()
        return step_lengths(
            lambda rows: np.array([log_prior(x)[0] for x in rows]), start, np.eye(len(start)), 0.5
        )

    def scores(self, mode: Mode, position: np.ndarray | None = None) -> MixtureScores:
        """Differentiate at the mode, or at a `position` near it."""
        steps = 1e-3 * np.linalg.norm(mode.factor, axis=1)
        at = mode.position if position is None else position
        return MixtureScores.at(self._tables(), at, steps, self.informs, self.allowed)

    def names_of(self, coordinates: np.ndarray) -> str:
        """Name, for a message, the variables that the flagged coordinates belong to."""
        return listing(k for k, span in self.side.flat.spans.items() if coordinates[span].any())

    def moved(self, values: Mapping[str, Variable], move: Tempering) -> dict[str, Variable]:
        """Apply a `move` of the unconstrained position to `values` of the free variables."""
        flat, null = self.side.flat, self.problem.null
        known = {rv: in_place_of(rv, as_tensor(values[k])) for k, rv in flat.parts.free.items()}
        known |= {rv: flat.parts.data[k] for k, rv in flat.parts.observed.items()}
        pieces = lowered(substitute(flat.prior_pieces, known))
        natural = flat.from_pieces(move(pieces, list(flat.spans.values())))
        natural = self.stack.evaluate_one(lambda side: natural, flat.position, null)
        return dict(zip(flat.shapes, natural, strict=True))

    @cached_property
    def independent_groups(self) -> np.ndarray:
        """A code for each clue. Clues with different codes have independent posteriors."""
        parts, own = self.side.flat.parts, self.problem.nuisance(self.problem.null)
        is_tied = bool(parts.potentials) or set(parts.observed) != set(self.side.clues)
        is_tied |= bool(self.informs[:, -1].any()) and not self.is_labelled
        is_tied |= any(random_ancestors(rv.owner.inputs) for rv in parts.free.values())
        links = self.informs[:, :-1].astype(float)
        for name, rv in parts.free.items():
            is_ordered = (
                "ordered" in str(getattr(parts.transforms[name], "name", "")) or name not in own
            )
            if getattr(rv.owner.op, "ndim_supp", 1) or is_ordered:
                links[self.side.flat.spans[name]] = links[self.side.flat.spans[name]].max(axis=0)
        return csgraph.connected_components(links.T @ links + is_tied)[1]

    @np.errstate(all="ignore")
    def mode(
        self, weights: np.ndarray, joint: bool, report: Report, near: Mode | None = None
    ) -> Mode:
        """Find the mode in which the classes mean the same thing in every clue, or one `near`."""
        position = self.side.flat.position.type()
        log_likelihood, log_prior, class_prior = self._graphs(position)
        classes = pt.matrix(dtype="bool", shape=self.allowed.shape)
        shares = pt.vector(dtype="float64", shape=self.allowed.shape[:1])
        terms = clue_terms(log_likelihood, class_prior, classes, self.present, weights, joint)
        terms += label_terms(class_prior, classes, self.present, weights)
        factors = shares[:, None] * weights
        target = log_prior + pt.switch(factors > 0, factors * terms, 0.0).sum()
        ((program, _),) = compile_all([Objective(position, [classes, shares], target, log_prior)])

        def bind(*arguments: np.ndarray) -> Density:
            return program.density(self.side.start, arguments, searches=3)

        if near is not None:
            density = bind(self.allowed, np.ones(len(self.allowed)))
            return find_mode(replace(density, start=near.position), np.random.default_rng(0), 0)
        pooled = pooled_scores(log_likelihood.transpose(1, 2, 0), pt.constant(weights), 0)
        scores = Kernel([position], [pooled]).function()
        return aligned_mode(bind, lambda at: scores(at)[0], self.allowed, self._levels(), report)

    def _levels(self) -> np.ndarray:
        """Sum each replicate's standardised observations."""
        levels = np.zeros(self.replicates.count)
        for clue in self.clues:
            totals = by_replicate_and_clue(with_gaps(clue, 0.0), clue.clue_axis)
            present = self.present[:, self.problem.clues.spans[clue.name]]
            centred = present * (totals - totals.sum(axis=0) / present.sum(axis=0))
            levels += np.nan_to_num(centred / centred.std(axis=0)).sum(axis=1)
        return levels

    def _tables(self) -> Callable[[np.ndarray], Sequence[np.ndarray]]:
        """Compile a function for the log-likelihoods, with the log class prior as a last clue."""
        position = self.side.flat.position.type()
        log_likelihood, _, class_prior = self._graphs(position)
        last = pt.broadcast_to(class_prior, self.allowed.shape).T[..., None]
        return Kernel([position], [pt.concatenate([log_likelihood, last], axis=-1)]).function()

    def _graphs(self, position: pt.TensorVariable) -> list[Any]:
        """Build the log-likelihood by hypothesis, the log prior of ψ, and the log class prior."""
        problem, stack = self.problem, self.stack
        templates = {id(s.flat): problem.submodel(j).template for j, s in enumerate(stack.sides)}
        names = list(self.side.flat.shapes)

        def table(side: WeightedSubModel) -> list[pt.TensorVariable]:
            terms = {name: side.flat.terms[name] for name in side.clues}
            return without_parameter_checks(
                [join_clues(terms, problem, templates[id(side.flat)].clues)]
            )

        def shared(side: WeightedSubModel) -> list[pt.TensorVariable]:
            training = [t.sum() for name, t in side.flat.terms.items() if name not in side.clues]
            log_prior = without_parameter_checks([sum(training, side.flat.log_prior)])
            return log_prior + [side.flat.natural[name] for name in names]

        log_prior, *values = stack.evaluate_one(shared, position, problem.null)
        class_prior = self.log_prior_at(dict(zip(names, values, strict=True)))
        graphs = [stack.evaluate(table, position)[0], log_prior, class_prior]
        return substitute(graphs, GraphStructure(graphs).parameterise([{}]).replacements)


_RANDOM_STARTS, _RELABELLINGS, _SHARES = 8, 15, 4
_AS_HIGH = 0.1  # the gap in log density within which two modes are taken for mirror images

# The density, given the classes that each replicate may have and each replicate's weight.
type Bind = Callable[[np.ndarray, np.ndarray], Density]


def aligned_mode(
    bind: Bind,
    scores: Callable[[np.ndarray], np.ndarray],
    allowed: np.ndarray,
    levels: np.ndarray,
    report: Report,
) -> Mode:
    """Climb from the known labels and, if a class has none, from random labellings too.

    Where nothing says which class is which, the replicates with higher `levels` get the later one.
    """
    rng, everyone = np.random.default_rng(0), np.ones(len(allowed))
    density = bind(allowed, everyone)
    start, scales = finite_start(density, rng)

    labelled = allowed.sum(axis=1) == 1
    if labelled.all():
        return find_mode(density, rng, pairs=0)

    def ascend(classes: np.ndarray, weights: np.ndarray, position: np.ndarray) -> np.ndarray:
        return bfgs(bind(classes, weights), position, np.diag(scales), ROUGH).position

    def relabel(merit: np.ndarray) -> np.ndarray:
        """One hard label serves all of a replicate's clues, which is what aligns them."""
        position, before = start, np.empty(0, dtype=int)
        for _ in range(_RELABELLINGS):
            chosen = np.where(allowed, np.nan_to_num(merit, nan=-np.inf), -np.inf).argmax(axis=1)
            if np.array_equal(chosen, before):
                break
            position = ascend(np.eye(allowed.shape[1], dtype=bool)[chosen], everyone, position)
            before, merit = chosen, scores(position)
        return ascend(allowed, everyone, position)

    # Unlabelled replicates come in by degrees, so that the few labels decide which class is which.
    # With none at all, one labelled replicate per class would be fitted with no spread.
    path = [start]
    for share in np.geomspace(max(labelled.mean(), 1 / len(labelled)) / 4, 1, _SHARES):
        path.append(ascend(allowed, np.where(labelled, 1.0, share), path[-1]))
    ends = [path[-1], relabel(scores(path[1]))]
    for i in range(0 if allowed[labelled].any(axis=0).all() else _RANDOM_STARTS):
        report("Fitting", i / _RANDOM_STARTS)
        ends.append(relabel(rng.random(allowed.shape)))

    heights = np.nan_to_num(density(np.array(ends)), nan=-np.inf)
    # The first end may be as high as any and still be misaligned, so it must win by a margin.
    heights[0] -= 1
    best = ends[int(heights.argmax())]
    if not labelled.any():
        classes = np.nan_to_num(scores(best), nan=-np.inf).argmax(axis=1)
        sizes = np.bincount(classes, minlength=allowed.shape[1])
        ranks = np.argsort(np.argsort(np.bincount(classes, levels, len(sizes)) / sizes))
        if (ranks != np.arange(len(ranks))).any():
            ordered = relabel(np.eye(len(ranks))[ranks[classes]])
            best = ordered if density(ordered) > density(best) - _AS_HIGH else best
    return find_mode(replace(density, start=best), rng, pairs=0)
