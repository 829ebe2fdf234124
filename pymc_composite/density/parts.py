"""The graphs of a model, held apart from it so that they can be changed and it cannot."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import CircularTransform, Interval
from pytensor.graph.basic import Variable

from pymc_composite.density.structure import Outline
from pymc_composite.symbolic import substitute

_GRAPH_FIELDS = ("free", "initvals", "observed", "data", "potentials", "deterministics")


@dataclass(frozen=True)
class ModelParts:
    """Each kind of variable of a model, by name."""

    free: dict[str, Variable]
    transforms: dict[str, Any]
    initvals: dict[str, Variable]
    observed: dict[str, Variable]
    data: dict[str, Variable]
    potentials: dict[str, Variable]
    deterministics: dict[str, Variable]
    # Added to the log prior, where a transform leaves it short of integrating to 1.
    log_normaliser: float = 0.0

    @classmethod
    def of(cls, model: pm.Model, log_normaliser: float = 0.0) -> Self:
        """Take `model` apart."""
        starts = {rv: model.rvs_to_initial_values.get(rv) for rv in model.free_RVs}
        return cls(
            free={rv.name: rv for rv in model.free_RVs},
            transforms={rv.name: _one_to_one(model.rvs_to_transforms[rv]) for rv in model.free_RVs},
            initvals={
                rv.name: pt.as_tensor(start).astype(rv.dtype)
                for rv, start in starts.items()
                if start is not None and not isinstance(start, str)
            },
            observed={rv.name: rv for rv in model.observed_RVs},
            data={rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs},
            potentials={variable.name: variable for variable in model.potentials},
            deterministics={variable.name: variable for variable in model.deterministics},
            log_normaliser=log_normaliser,
        )

    @property
    def graphs(self) -> list[Variable]:
        """Every graph, in a fixed order."""
        return [graph for field in _GRAPH_FIELDS for graph in getattr(self, field).values()]

    @property
    def key(self) -> Hashable:
        """What, beside the structure of `graphs`, two models must share to be derived together."""
        names = tuple(tuple(getattr(self, field)) for field in _GRAPH_FIELDS)
        return names, cloudpickle.dumps(self.transforms), self.log_normaliser

    def replaced(self, replacements: Mapping[Variable, Variable]) -> Self:
        """Give the parts with some constants or variables replaced. Such variables drop out."""
        graphs = self.graphs
        new = dict(zip(graphs, substitute(graphs, replacements), strict=True))
        gone = {name for name, rv in (self.free | self.observed).items() if rv in replacements}
        fields: dict[str, Any] = {
            field: {name: new[g] for name, g in getattr(self, field).items() if name not in gone}
            for field in _GRAPH_FIELDS
        }
        return replace(self, **fields)

    def frozen(self, others: Mapping[Variable, Variable] | None = None) -> Self:
        """Make each `pm.Data` a constant of its present value, unless `others` replaces it."""
        constants = Outline(self.graphs).lift([{}]).replacements
        return self.replaced({**constants, **(others or {})})


def _one_to_one(transform: Any) -> Any:
    # The circular transform repeats the density along the whole line, where it has no integral.
    return Interval(-np.pi, np.pi) if isinstance(transform, CircularTransform) else transform
