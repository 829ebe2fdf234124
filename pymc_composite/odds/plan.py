"""Turn a description of the hypotheses into the distinct integrals that their odds need."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import from_dict

from pymc_composite.density import Density, FlatModel
from pymc_composite.density.structure import digest
from pymc_composite.evidence import prepare
from pymc_composite.evidence.estimate import Draws
from pymc_composite.hypotheses import Side, SubModel, SubModels, compile_sides, flatten_sides, under
from pymc_composite.progress import Report
from pymc_composite.weights import ClueIndex


@dataclass(frozen=True, eq=False)
class Integral:
    """One side of one ratio or more."""

    density: Density | float
    flat: FlatModel
    submodel: SubModel

    def to_datatree(self, draws: Draws | None) -> xr.DataTree:
        """Label draws for ArviZ, on their natural scale. A side with no ψ has none."""
        if draws is None or isinstance(self.density, float):
            return xr.DataTree()
        *shape, size = draws.positions.shape
        arguments = self.density.arguments[: len(self.flat.slots)]
        values = self.flat.constrain(draws.positions.reshape(-1, size), arguments)
        groups = {"posterior": {k: v.reshape(*shape, *v.shape[1:]) for k, v in values.items()}}
        if draws.stats:
            groups["sample_stats"] = draws.stats
        return from_dict(
            groups,
            sample_dims=["chain", "draw"],
            coords={k: np.array(v) for k, v in self.submodel.coords.items() if v is not None},
            dims={k: list(v) for k, v in self.submodel.dims.items() if None not in v},
        )


@dataclass(frozen=True)
class Plan:
    """For each rival of the null, the integrals above and below the line, or why there are none."""

    clues: ClueIndex
    weights: np.ndarray  # a vector, or a column per rival
    ratios: dict[Hashable, tuple[Integral, Integral]]
    failures: dict[Hashable, Exception]


def build_submodels(
    submodels: SubModels, thetas: dict[Hashable, Any], null: Hashable, report: Report
) -> dict[Hashable, Exception]:
    """Add every sub-model. Give the errors that the user's function raised, bar the null's."""
    failures: dict[Hashable, Exception] = {}
    for i, label in enumerate(dict.fromkeys([null, *thetas])):
        report("Building", i / len(thetas))
        built: tuple[pm.Model, list] | None = None
        try:
            with under(label):
                built = submodels.build(thetas[label])
                submodels.add(label, *built)
        except Exception as error:
            if label == null or built is not None:
                raise
            failures[label] = error.with_traceback(None) if failures else error
    if not failures:
        submodels.require_known_improper()
    return failures


def make_plan(
    submodels: SubModels,
    rivals: list[Hashable],
    null: Hashable,
    clues: ClueIndex,
    weights: np.ndarray,
    method: str,
) -> Plan:
    """Check each ratio, and compile its sides. Equal columns share one denominator."""
    requests: dict[Hashable, Any] = {}
    keys = {}
    for j, label in enumerate(rivals):
        if label in submodels.by_label:
            column = weights if weights.ndim == 1 else weights[:, j]
            by_clue = clues.split(column)
            submodels.require_comparable(label, by_clue)
            keys[label] = [(side, digest(column)) for side in (label, null)]
            requests |= {key: (submodels.by_label[key[0]], by_clue) for key in keys[label]}

    sides = flatten_sides(requests, likelihood_only=method == "max")
    integrals = _compile(sides, {key: request[0] for key, request in requests.items()}, method)
    plan = Plan(clues, weights, {}, {})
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
            density = prepare(program, side.flat, arguments, method)
            integrals[key] = Integral(density, side.flat, submodels[key])
        except Exception as error:
            integrals[key] = error
    return integrals
