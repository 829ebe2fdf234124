"""List the integrals that the odds need.

The Bayes factor of rival j is E(θ_j; w_j) / E(θ_0; w_j), where E is the composite evidence and w_j
is the rival's column of weights (equation 13). So the null is integrated once for each distinct
column: m hypotheses need m integrals under a weight vector, and up to 2(m - 1) under a matrix.
Nothing is estimated here.
"""

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr

from pymc_composite._density import Chains, Density, digest, label_draws
from pymc_composite._pymc.progress import interruptible
from pymc_composite.evidence.methods import Prepare, prepare
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.submodels import SubModel
from pymc_composite.hypotheses.weighted import (
    WeightedSubModel,
    WeightingRequest,
    compile_weighted,
    weight_submodels,
)
from pymc_composite.pooling.weights import ClueIndex

# The position of a case, and the label of a rival of the null.
type Key = tuple[int, Hashable]


@dataclass(frozen=True, eq=False)
class Integral:
    """The evidence of one weighted sub-model. Several ratios may share it as their denominator."""

    side: WeightedSubModel
    submodel: SubModel
    method: str | None
    prepare: Prepare  # takes a method, and caches the density that it prepares

    @property
    def density(self) -> Density | float:
        """The density in the form that `method` needs, or its value if there is no ψ."""
        return self.prepare(self.method)

    def to_datatree(self, draws: Chains | None) -> xr.DataTree:
        """Label draws of ψ for ArviZ, on their natural scale. With no ψ the tree is empty."""
        if draws is None or isinstance(self.density, float):
            return xr.DataTree()
        flat = self.side.flat
        values = flat.constrain(draws.rows, self.density.arguments[: len(flat.data_inputs)])
        chains, submodel = len(draws.positions), self.submodel
        groups = {"posterior": label_draws(values, chains, submodel.coords, submodel.dims)}
        if stats := {name: stat.ravel() for name, stat in draws.stats.items()}:
            groups["sample_stats"] = label_draws(stats, chains, {}, {})
        return xr.DataTree.from_dict(groups)


@dataclass(frozen=True)
class Plan:
    """For each case and rival, its numerator and denominator, or the error that prevents them."""

    clues: ClueIndex
    weights: np.ndarray  # a vector, or a column per rival
    ratios: dict[Key, tuple[Integral, Integral]]
    failures: dict[Key, Exception]


def make_plan(problems: Sequence[Problem], method: str | None) -> Plan:
    """Check every ratio of every case, and derive the densities of its two sides."""
    first = problems[0]
    clues, weights, null = first.clues, first.weights.current, first.labels[first.null]
    rivals = [first.labels[j] for j in first.rivals]
    plan = Plan(clues, weights, {}, {})
    requests: dict[Any, WeightingRequest] = {}
    pairs = {}
    for (case, problem), (j, label) in itertools.product(enumerate(problems), enumerate(rivals)):
        submodels, column = problem.submodels, weights if weights.ndim == 1 else weights[:, j]
        if label in problem.failures:
            plan.failures[case, label] = problem.failures[label]
            continue
        try:
            submodels.require_comparable(label, by_clue := clues.split(column))
        except ValueError as error:
            if not submodels.data_vary:
                raise
            plan.failures[case, label] = error
            continue
        # Equal columns have equal digests, and so share a denominator.
        pairs[case, label] = [(case, side, digest(column)) for side in (label, null)]
        requests |= {key: (submodels.by_label[key[1]], by_clue) for key in pairs[case, label]}

    sides = weight_submodels(requests, likelihood_only=method == "max")
    integrals = integrals_of(sides, {key: request[0] for key, request in requests.items()}, method)
    for key, pair in pairs.items():
        top, bottom = (integrals[side] for side in pair)
        if isinstance(top, Integral) and isinstance(bottom, Integral):
            plan.ratios[key] = top, bottom
        else:
            plan.failures[key] = next(x for x in (top, bottom) if isinstance(x, Exception))
    return plan


def integrals_of(
    sides: dict[Hashable, WeightedSubModel | Exception],
    submodels: dict[Hashable, SubModel],
    method: str | None,
) -> dict[Hashable, Integral | Exception]:
    """Make an `Integral` of each side. The errors of those that failed are passed on."""
    derived = {key: side for key, side in sides.items() if isinstance(side, WeightedSubModel)}
    integrals: dict[Hashable, Any] = dict(sides)
    programs = compile_weighted(list(derived.values()))
    for (key, side), (program, arguments) in zip(derived.items(), programs, strict=True):
        later = partial(prepare, program, side.flat, side.start, arguments, count=len(derived))
        integrals[key] = Integral(side, submodels[key], method, cache(later))
    return integrals


def prepare_remaining(plan: Plan, done: Collection[Key]) -> Plan:
    """Prepare the densities of the ratios that are not `done`, and return a plan of just those.

    Preparing takes gradients and may compile, so it waits until shared draws have had their turn. A
    ratio that cannot be prepared moves to the failures.
    """
    left = Plan(plan.clues, plan.weights, {}, dict(plan.failures))
    for key in (key for key in plan.ratios if key not in done):
        try:
            with interruptible():
                for integral in plan.ratios[key]:
                    integral.density  # noqa: B018 (reading it prepares it)
            left.ratios[key] = plan.ratios[key]
        except Exception as error:
            left.failures[key] = error
    return left
