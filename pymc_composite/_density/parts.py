"""The graphs of a model, held apart from it so that they can be changed and it cannot."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import CircularTransform, Interval
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import in_order
from pymc_composite._data.tables import as_floats
from pymc_composite._density.structure import GraphStructure
from pymc_composite._pymc.symbolic import as_tensor, current_shape, substitute
from pymc_composite._pymc.types import Initvals
from pymc_composite.errors import listing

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
    # The variables whose initial values came with the call, and not with the model.
    overridden: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, model: pm.Model, log_normaliser: float = 0.0, initvals: Mapping[str, Any] | None = None
    ) -> Self:
        """Take `model` apart. Any `initvals` that name none of its variables are passed over."""
        given = {
            rv: _initial_value(model, rv, name, initvals[name])
            for rv in model.free_RVs
            for name in (rv.name, model.rvs_to_values[rv].name)
            if initvals and name in initvals
        }
        starts = {rv: model.rvs_to_initial_values.get(rv) for rv in model.free_RVs} | given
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
            overridden=frozenset(rv.name for rv in given),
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
        constants = GraphStructure(self.graphs).parameterise([{}]).replacements
        return self.replaced({**constants, **(others or {})})


def read_initvals(initvals: Initvals, model: pm.Model | None = None) -> dict[str, Any]:
    """Key starting values by name and, given the `model`, check that it has those variables."""
    if not isinstance(initvals, Mapping | None):
        raise TypeError("`initvals` must be one mapping from variables' names to their values.")
    named = {getattr(key, "name", key): value for key, value in (initvals or {}).items()}
    if model is not None:
        require_known_initvals(named, [v.name for v in model.free_RVs + model.value_vars])
    return named


def require_known_initvals(initvals: Mapping[str, Any], known: Sequence[str]) -> None:
    """Refuse starting values for anything but the `known` free variables."""
    if unknown := [name for name in initvals if name not in known]:
        raise ValueError(
            f"`initvals` names {listing(unknown)}, but the free variables are "
            f"{listing(name for name in dict.fromkeys(known) if not name.endswith('__'))}."
        )


def _initial_value(model: pm.Model, rv: Variable, name: str, given: Any) -> Any:
    what = f"The `initvals` of {name!r}"
    if name != rv.name:  # on the transformed scale, as `model.initial_point` gives it
        value = pt.as_tensor(as_floats(given, what))
        return model.rvs_to_transforms[rv].backward(value, *rv.owner.inputs)
    dims, shape = model.named_vars_to_dims.get(name, ()), current_shape(as_tensor(rv))
    value = in_order(given, [model.coords.get(dim) for dim in dims], dims, what)
    if value.shape != shape[len(shape) - value.ndim :] or not np.isfinite(value).all():
        raise ValueError(f"{what} must be finite, and of shape {shape}.")
    return np.broadcast_to(value, shape)


def _one_to_one(transform: Any) -> Any:
    # The circular transform repeats the density along the whole line, where it has no integral.
    return Interval(-np.pi, np.pi) if isinstance(transform, CircularTransform) else transform
