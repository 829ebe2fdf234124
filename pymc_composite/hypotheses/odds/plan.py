"""Turn a description of the hypotheses into the distinct integrals that their odds need."""

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr

from pymc_composite._density import Chains, Density, digest, label_draws
from pymc_composite._pymc.interrupts import interruptible
from pymc_composite.evidence.methods import Prepare, prepare
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.submodels import SubModel
from pymc_composite.hypotheses.weighted import WeightedSubModel, compile_sides, flatten_sides
from pymc_composite.pooling.index import ClueIndex

# The position of a case, and the label of a rival of the null.
type Key = tuple[int, Hashable]


@dataclass(frozen=True, eq=False)
class Integral:
    """One side of one ratio or more."""

    side: WeightedSubModel
    submodel: SubModel
    method: str | None
    prepare: Prepare  # which remembers what it has derived

    @property
    def density(self) -> Density | float:
        """What `method` takes. It is derived only if that is called on."""
        return self.prepare(self.method)

    def to_datatree(self, draws: Chains | None) -> xr.DataTree:
        """Label draws for ArviZ, on their natural scale. A side with no ψ has none."""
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
    """For each case and rival, the integrals above and below the line, or why there are none."""

    clues: ClueIndex
    weights: np.ndarray  # a vector, or a column per rival
    ratios: dict[Key, tuple[Integral, Integral]]
    failures: dict[Key, Exception]


def make_plan(problems: Sequence[Problem], method: str | None) -> Plan:
    """Check each ratio of each case, and derive its sides. Equal columns share one denominator."""
    first = problems[0]
    clues, weights, null = first.clues, first.weights.current, first.labels[first.null]
    rivals = [first.labels[j] for j in first.rivals]
    plan = Plan(clues, weights, {}, {})
    requests: dict[Hashable, Any] = {}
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
        pairs[case, label] = [(case, side, digest(column)) for side in (label, null)]
        requests |= {key: (submodels.by_label[key[1]], by_clue) for key in pairs[case, label]}

    sides = flatten_sides(requests, likelihood_only=method == "max")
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
    """Give each side that could be derived the means to be integrated by `method`."""
    derived = {key: side for key, side in sides.items() if isinstance(side, WeightedSubModel)}
    integrals: dict[Hashable, Any] = dict(sides)
    programs = compile_sides(list(derived.values()))
    for (key, side), (program, arguments) in zip(derived.items(), programs, strict=True):
        later = partial(prepare, program, side.flat, side.start, arguments, count=len(derived))
        integrals[key] = Integral(side, submodels[key], method, cache(later))
    return integrals


def prepared(plan: Plan, done: Collection[Key]) -> Plan:
    """Keep the ratios that are not `done`, and record those that cannot be prepared."""
    left = Plan(plan.clues, plan.weights, {}, dict(plan.failures))
    for key in (key for key in plan.ratios if key not in done):
        try:
            with interruptible():
                for integral in plan.ratios[key]:
                    integral.density  # noqa: B018 (derives it)
            left.ratios[key] = plan.ratios[key]
        except Exception as error:
            left.failures[key] = error
    return left
