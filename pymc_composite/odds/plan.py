"""Turn a description of the hypotheses into the distinct integrals that their odds need."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pymc_composite._support.interrupts import interruptible
from pymc_composite.engine import Chains, Density, FlatModel, digest, label_draws
from pymc_composite.evidence import prepare
from pymc_composite.hypotheses import (
    Problem,
    Side,
    SubModel,
    compile_sides,
    flatten_sides,
)
from pymc_composite.weights import ClueIndex


@dataclass(frozen=True, eq=False)
class Integral:
    """One side of one ratio or more."""

    density: Density | float
    flat: FlatModel
    submodel: SubModel

    def to_datatree(self, draws: Chains | None) -> xr.DataTree:
        """Label draws for ArviZ, on their natural scale. A side with no ψ has none."""
        if draws is None or isinstance(self.density, float):
            return xr.DataTree()
        values = self.flat.constrain(draws.rows, self.density.arguments[: len(self.flat.slots)])
        chains, submodel = len(draws.positions), self.submodel
        groups = {"posterior": label_draws(values, chains, submodel.coords, submodel.dims)}
        if stats := {name: stat.ravel() for name, stat in draws.stats.items()}:
            groups["sample_stats"] = label_draws(stats, chains, {}, {})
        return xr.DataTree.from_dict(groups)


@dataclass(frozen=True)
class Plan:
    """For each rival of the null, the integrals above and below the line, or why there are none."""

    clues: ClueIndex
    weights: np.ndarray  # a vector, or a column per rival
    ratios: dict[Hashable, tuple[Integral, Integral]]
    failures: dict[Hashable, Exception]


def make_plan(problem: Problem, method: str) -> Plan:
    """Check each ratio, and compile its sides. Equal columns share one denominator."""
    requests: dict[Hashable, Any] = {}
    submodels, clues, weights = problem.submodels, problem.clues, problem.weights.current
    null, keys = problem.labels[problem.null], {}
    for j, label in enumerate(problem.labels[i] for i in problem.rivals):
        if label in submodels.by_label:
            column = weights if weights.ndim == 1 else weights[:, j]
            by_clue = clues.split(column)
            submodels.require_comparable(label, by_clue)
            keys[label] = [(side, digest(column)) for side in (label, null)]
            requests |= {key: (submodels.by_label[key[0]], by_clue) for key in keys[label]}

    sides = flatten_sides(requests, likelihood_only=method == "max")
    integrals = _compile(sides, {key: request[0] for key, request in requests.items()}, method)
    plan = Plan(clues, weights, {}, dict(problem.failures))
    for label, pair in keys.items():
        top, bottom = (integrals[key] for key in pair)
        if isinstance(top, Integral) and isinstance(bottom, Integral):
            plan.ratios[label] = top, bottom
        else:
            plan.failures[label] = next(x for x in (top, bottom) if isinstance(x, Exception))
    return plan


def _compile(
    sides: dict[Hashable, Side | Exception], submodels: dict[Hashable, SubModel], method: str
) -> dict[Hashable, Integral | Exception]:
    derived = {key: side for key, side in sides.items() if isinstance(side, Side)}
    integrals: dict[Hashable, Any] = dict(sides)
    programs = compile_sides(list(derived.values()))
    for (key, side), (program, arguments) in zip(derived.items(), programs, strict=True):
        try:
            with interruptible():
                density = prepare(program, side.flat, side.start, arguments, method, len(derived))
            integrals[key] = Integral(density, side.flat, submodels[key])
        except Exception as error:
            integrals[key] = error
    return integrals
