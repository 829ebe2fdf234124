"""The variables of an enclosing model that the user's function refers to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_fn
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_composite._density import Parameterised, in_place_of
from pymc_composite._pymc.symbolic import as_tensor, current_value, lowered, substitute
from pymc_composite.errors import listing

_RECORDS = ("rvs_to_values", "rvs_to_transforms", "rvs_to_initial_values")


@dataclass(frozen=True)
class Outside:
    """By default there are none, and any random variable from outside is refused."""

    model: pm.Model | None = None
    free: list[Variable] = field(default_factory=list)
    observed: list[Variable] = field(default_factory=list)
    data: list[Variable] = field(default_factory=list)  # stays linked to `pm.set_data`

    @classmethod
    def reached_by(cls, graphs: Iterable[Variable], model: pm.Model) -> Self:
        """Find the variables that `graphs` depend on, and the observations that inform them."""
        model, reached = model.root, set(ancestors(graphs))
        free = [rv for rv in model.free_RVs if rv in reached]

        def is_relevant(rv: Variable) -> bool:
            parents = set(ancestors([rv])) & set(model.free_RVs)
            return rv in reached or (bool(parents) and parents <= reached)

        observed = list(filter(is_relevant, model.observed_RVs))
        return cls(model, free, observed, [*model.data_vars, *model.dim_lengths.values()])

    @property
    def variables(self) -> list[Variable]:
        """The random variables."""
        return self.free + self.observed

    def lend_to(self, submodel: pm.Model) -> None:
        """Make the variables part of `submodel`, ahead of its own, without changing them."""
        if clash := [rv.name for rv in self.variables if rv.name in submodel.named_vars]:
            raise ValueError(
                f"The name {listing(clash)} is used both inside the function and outside it. "
                "Rename one of them."
            )
        submodel.free_RVs = self.free + submodel.free_RVs
        submodel.observed_RVs = self.observed + submodel.observed_RVs
        for rv in self.variables:
            for record in _RECORDS:
                getattr(submodel, record)[rv] = getattr(self.model, record).get(rv)
            submodel.values_to_rvs[submodel.rvs_to_values[rv]] = rv

    def given(self, graph: Variable, values: Mapping[str, Variable]) -> Variable:
        """Put `values` in place of the free variables, and their data in place of the observed."""
        assert self.model is not None
        known = {rv: in_place_of(rv, values[rv.name]) for rv in self.free}
        known |= {rv: self.model.rvs_to_values[rv] for rv in self.observed}
        return lowered(substitute([graph], known))[0]

    def as_data_inputs(self) -> Parameterised:
        """Give a stand-in for each of the `variables`, with a valid value for it."""
        if self.model is None or not self.variables:
            return Parameterised({}, [], [[]])
        values = [self.model.rvs_to_values[rv] for rv in self.observed]
        examples = [
            *_initial_values(self.model, self.free),
            *(current_value(as_tensor(v)) for v in values),
        ]
        pairs = list(zip(self.variables, examples, strict=True))
        data_inputs = [pt.tensor(dtype=rv.dtype, shape=example.shape) for rv, example in pairs]
        replacements = dict(
            zip(self.variables, map(in_place_of, self.variables, data_inputs), strict=True)
        )
        return Parameterised(replacements, data_inputs, [examples])


def _initial_values(model: pm.Model, free: list[Variable]) -> list[np.ndarray]:
    point = make_initial_point_fn(model=model, return_transformed=False)(0)
    return [point[rv.name] for rv in free]
