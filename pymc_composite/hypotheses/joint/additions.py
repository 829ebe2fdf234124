"""Add the variables of a `SuperCompositeEvidence` to the user's model, all of them or none.

PyMC cannot take a variable out of a model again, and a problem may be refused late, after ψ has
been fitted. So `Additions` collects the coords and variables, checks their names, and only then
registers them. A refused call leaves the model as it was.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import require_unique
from pymc_composite._data.stored_labels import storable_labels, to_literal
from pymc_composite._pymc.symbolic import current_shape, current_value
from pymc_composite._pymc.upstream import print_as_distribution
from pymc_composite.errors import listing
from pymc_composite.hypotheses.submodels import SubModel
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.potential import register_clue, taken_names


@dataclass
class Additions:
    """The coords and variables that are waiting to be registered with `model`.

    Methods take the names of variables without the model's prefix, and those of dims in full.
    """

    model: pm.Model
    name: str
    coords: dict[str, tuple[Sequence | None, int]] = field(default_factory=dict)
    steps: list[Callable[[], Any]] = field(default_factory=list)  # each registers a variable
    reserved: list[str] = field(default_factory=list)  # the full names that they will take

    def dim(self, suffix: str, labels: Sequence) -> str:
        """Add the dim ``{name}_{suffix}``, and return its full name."""
        dim = self.model.name_for(f"{self.name}_{suffix}")
        self.reserved.append(dim)
        self.coords[dim] = storable_labels(labels), len(labels)
        if any(label is None or getattr(label, "tzinfo", None) for label in labels):
            # The coords hold these as text, from which `own_labels` restores them.
            literals = self.dim(f"{suffix}_literal", list(map(to_literal, labels)))
            self.constant(f"{suffix}_position", np.arange(len(labels)), literals)
        return dim

    def dims_of(self, name: str, submodel: SubModel, shape: Sequence[int]) -> tuple[str, ...]:
        """Return the dims that the function declared for a variable, or else ArviZ's defaults."""
        given = submodel.dims.get(name) or [None] * len(shape)
        dims = tuple(dim or f"{self.model.name_for(name)}_dim_{i}" for i, dim in enumerate(given))
        for dim, length in zip(dims, shape, strict=True):
            if dim not in self.model.coords:
                self.coords[dim] = submodel.coords.get(dim), length
        return dims

    def free(
        self, name: str, rv: Variable, dims: Sequence[str] = (), transform: Any = None
    ) -> Variable:
        """Add a free variable."""

        def step() -> None:
            self.model.register_rv(
                rv, name, dims=tuple(dims) or None, default_transform=None, transform=transform
            )
            print_as_distribution(rv)

        self._add(name, step)
        return rv

    def observed(self, clue: BoundClue, submodel: SubModel) -> str:
        """Add `clue.dist` as an observed variable. Return its name, prefixed if that was taken."""
        name = clue.name
        if self.model.name_for(name) in (*self.model.root.named_vars, *self.reserved):
            name = f"{self.name}_{name}"
        self.need_dims(clue, submodel)
        self._add(name, lambda: register_clue(self.model, replace(clue, name=name), clue.dist))
        return self.model.name_for(name)

    def need_dims(self, clue: BoundClue, submodel: SubModel) -> None:
        """Add those dims of a clue that the model lacks."""
        for dim, length in zip(clue.dims or (), current_shape(clue.value), strict=False):
            if dim not in self.model.coords:
                self.coords[dim] = clue.new_dims.get(dim, (submodel.coords.get(dim), length))

    def potential(self, name: str, value: Variable) -> None:
        """Add a term to the log density."""
        self._add(name, lambda: pm.Potential(name, value.copy(), self.model))

    def deterministic(self, name: str, value: Variable, dims: Sequence[str]) -> Variable:
        """Add a deterministic, and return the variable that the model will hold.

        Later graphs are built on it before it is registered, which `pm.Deterministic` does not
        allow, since it registers a copy.
        """
        named = value.copy()

        def step() -> None:
            named.name = self.model.name_for(name)
            self.model.deterministics.append(named)
            self.model.add_named_variable(named, tuple(dims) or None)

        self._add(name, step)
        return named

    def constant(self, suffix: str, value: Any, *dims: str) -> None:
        """Add a record that samplers copy to ``constant_data``."""
        name = f"{self.name}_{suffix}"
        constant = pt.constant(np.asarray(value), name=self.model.name_for(name))
        self._add(name, lambda: self.model.register_data_var(constant, dims=dims or None))

    def register(self) -> None:
        """Register everything with the model, unless one of the names is taken."""
        require_unique(self.reserved, f"The names that {self.name!r} adds to the model")
        if taken := taken_names(self.model, [*self.reserved, *self.coords]):
            raise ValueError(
                f"The name {listing(taken)} already exists in the model. Rename it, or give "
                f"{self.name!r} a prefix by declaring it inside `with pm.Model('prefix'):`."
            )
        for dim, (labels, length) in self.coords.items():
            self.model.add_coord(dim, labels, length=length)
        for step in self.steps:
            step()

    def _add(self, name: str, step: Callable[[], Any]) -> None:
        self.reserved.append(self.model.name_for(name))
        self.steps.append(step)


def coords_of(model: pm.Model) -> dict[str, Any]:
    """Collect the model's coords for a sub-model, numbering any dim that has only a length."""
    return {
        dim: range(int(current_value(model.dim_lengths[dim]))) if labels is None else labels
        for dim, labels in model.coords.items()
    }
