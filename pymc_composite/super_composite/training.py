"""What ψ is learned from when each replicate has its own θ, and where its posterior lies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy.sparse import csgraph

from pymc_composite._support.progress import Report
from pymc_composite._support.symbolic import random_ancestors, substitute
from pymc_composite.clues import BoundClue
from pymc_composite.distributions.pool_weights import PoolWeights
from pymc_composite.engine import (
    Density,
    Kernel,
    Mode,
    Objective,
    Outline,
    compile_all,
    without_parameter_checks,
)
from pymc_composite.hypotheses import Problem, Side
from pymc_composite.pooling.tensors import pooled_scores
from pymc_composite.super_composite.classes import Replicates
from pymc_composite.super_composite.likelihoods import join_clues
from pymc_composite.super_composite.mixture import mixture_terms
from pymc_composite.super_composite.stacking import Stack
from pymc_composite.super_composite.start import aligned_mode

_MAX_PROBED = 2000


@dataclass(frozen=True)
class TrainingSet:
    """The replicates, with what is known of their classes."""

    problem: Problem
    clues: list[BoundClue]  # of the null, and only those that have any weight
    weights: PoolWeights  # by which ψ is learned
    replicates: Replicates
    allowed: np.ndarray  # (replicate, hypothesis)
    log_prior: pt.TensorVariable  # as it was given
    class_prior: pt.TensorVariable  # with any rows in the replicates' order

    @property
    def is_labelled(self) -> bool:
        """Whether every replicate's class is known."""
        return bool((self.allowed.sum(axis=1) == 1).all())

    @cached_property
    def stack(self) -> Stack:
        """The sub-models, over any outside variables and then ψ."""
        m, names = len(self.problem.labels), [clue.name for clue in self.clues]
        spans = self.problem.clues.spans.items()
        # The mixture comes before the weights, which serve here only to leave out other clues.
        counted = np.concatenate([np.full(len(span), float(name in names)) for name, span in spans])
        return Stack.of(self.problem, range(m), np.tile(counted, (m, 1)), given=False)

    @property
    def side(self) -> Side:
        """The null's."""
        return self.stack.sides[self.problem.null]

    @cached_property
    def informs(self) -> np.ndarray:
        """Flags, by coordinate of the position and by clue, for what that clue depends on."""
        position, start = self.side.flat.position.type(), self.side.start
        if len(start) > _MAX_PROBED:
            return np.ones((len(start), len(self.problem.clues)), dtype=bool)
        totals = Kernel([position], [self._graphs(position)[0].sum(axis=(0, 1))]).function()
        at = start + np.random.default_rng(0).uniform(-0.01, 0.01, len(start))
        moved = np.array([totals(x)[0] for x in (at, *(at + 1e-3 * np.eye(len(at))))])
        return ~np.isclose(moved[1:], moved[0], rtol=1e-13, atol=0)

    @cached_property
    def independent_groups(self) -> np.ndarray:
        """A code for each clue. Clues with different codes have independent posteriors."""
        parts, own = self.side.flat.parts, self.problem.nuisance(self.problem.null)
        is_tied = bool(parts.potentials) or set(parts.observed) != set(self.side.clues)
        is_tied |= bool(random_ancestors([self.class_prior])) and not self.is_labelled
        is_tied |= any(random_ancestors(rv.owner.inputs) for rv in parts.free.values())
        links = self.informs.astype(float)
        for name, rv in parts.free.items():
            is_ordered = (
                "ordered" in str(getattr(parts.transforms[name], "name", "")) or name not in own
            )
            if getattr(rv.owner.op, "ndim_supp", 1) or is_ordered:
                links[self.side.flat.spans[name]] = links[self.side.flat.spans[name]].max(axis=0)
        return csgraph.connected_components(links.T @ links + is_tied)[1]

    @np.errstate(all="ignore")
    def mode(self, report: Report) -> Mode:
        """Find the mode in which the classes mean the same thing in every clue."""
        position, problem, column = (
            self.side.flat.position.type(),
            self.problem,
            self.weights.current,
        )
        log_likelihood, log_prior, natural = self._graphs(position)
        class_prior = problem.outside.given(self.class_prior, natural)
        classes = pt.matrix(dtype="bool", shape=self.allowed.shape)
        shares = pt.vector(dtype="float64", shape=self.allowed.shape[:1])
        weights, terms = (
            shares[:, None] * column,
            mixture_terms(log_likelihood, class_prior, classes),
        )
        target = log_prior + pt.switch(weights > 0, weights * terms, 0.0).sum()
        ((program, _),) = compile_all([Objective(position, [classes, shares], target, log_prior)])

        def bind(*arguments: np.ndarray) -> Density:
            return program.density(self.side.start, arguments, searches=3)

        scores = Kernel(
            [position], [pooled_scores(log_likelihood.transpose(1, 2, 0), pt.constant(column), 0)]
        ).function()
        return aligned_mode(bind, lambda at: scores(at)[0], self.allowed, report)

    def _graphs(self, position: pt.TensorVariable) -> tuple[Any, Any, dict]:
        """Give the log-likelihood by hypothesis, the log prior of ψ, and the outside variables."""
        problem, stack = self.problem, self.stack
        templates = {id(s.flat): problem.submodel(j).template for j, s in enumerate(stack.sides)}
        names = [rv.name for rv in problem.outside.free]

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
        graphs = [stack.evaluate(table, position)[0], log_prior, *values]
        graphs = substitute(graphs, Outline(graphs).lift([{}]).replacements)
        return graphs[0], graphs[1], dict(zip(names, graphs[2:], strict=True))
