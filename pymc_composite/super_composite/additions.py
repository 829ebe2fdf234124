"""What is to be added to the user's model, held back until all of it is known to fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor.random.op import RandomVariable

from pymc_composite._support.labels import require_unique, storable_labels
from pymc_composite._support.literals import to_literal
from pymc_composite._support.upstream import register_logprob, register_support_point
from pymc_composite.errors import listing
from pymc_composite.hypotheses import SubModel


class WhitenedRV(RandomVariable):
    """The vector that NUTS samples in place of ψ. A potential holds all of its density."""

    name = "whitened"
    signature = "->()"
    dtype = "float64"
    _print_name = ("Whitened", "\\operatorname{Whitened}")

    def rng_fn(self, *args: Any) -> Any:
        """Refuse, for the draws would look like those of the prior of ψ and would not be."""
        raise NotImplementedError(
            "SuperCompositeEvidence has no forward draws. For prior predictive checks, call your "
            "function with one θ inside a model of its own, and pool its clues."
        )


@register_logprob(WhitenedRV)
def _whitened_logprob(op: WhitenedRV, values: Any, *inputs: Any, **kwargs: Any) -> Any:
    return pt.zeros_like(values[0])


@register_support_point(WhitenedRV)
def _whitened_support_point(op: WhitenedRV, rv: Any, rng: Any, size: Any) -> Any:
    return pt.zeros(size)


@dataclass
class Additions:
    """Names are given without the model's prefix, and dims in full."""

    model: pm.Model
    name: str
    coords: dict[str, tuple[Sequence | None, int]] = field(default_factory=dict)
    steps: list[Callable[[], Any]] = field(default_factory=list)
    reserved: list[str] = field(default_factory=list)

    def dim(self, suffix: str, labels: Sequence) -> str:
        """Add a dim of this variable's own, and give its name."""
        dim = self.model.name_for(f"{self.name}_{suffix}")
        self.reserved.append(dim)
        self.coords[dim] = storable_labels(labels), len(labels)
        if any(label is None or getattr(label, "tzinfo", None) for label in labels):
            # The coords hold these as text, from which `own_labels` restores them.
            literals = self.dim(f"{suffix}_literal", list(map(to_literal, labels)))
            self.constant(f"{suffix}_position", np.arange(len(labels)), literals)
        return dim

    def dims_of(self, name: str, submodel: SubModel, shape: Sequence[int]) -> tuple[str, ...]:
        """Give the dims that the function gave a variable, or else those that ArviZ would."""
        given = submodel.dims.get(name) or [None] * len(shape)
        dims = tuple(dim or f"{self.model.name_for(name)}_dim_{i}" for i, dim in enumerate(given))
        for dim, length in zip(dims, shape, strict=True):
            if dim not in self.model.coords:
                self.coords[dim] = submodel.coords.get(dim), length
        return dims

    def free(self, suffix: str, rv: pt.TensorVariable) -> pt.TensorVariable:
        """Add a free variable."""
        name = f"{self.name}_{suffix}"
        self._add(name, lambda: self.model.register_rv(rv, name))
        return rv

    def whitened(self, shape: tuple[int, ...]) -> pt.TensorVariable:
        """Add the variable that stands for ψ, unless there is no ψ."""
        if 0 in shape:
            return pt.zeros(shape)
        _, rv = WhitenedRV()(size=shape, rng=pt.random.shared_rng(seed=0), return_next_rng=True)
        return self.free("whitened", rv)

    def deterministic(self, name: str, value: pt.TensorVariable, dims: Sequence[str]) -> None:
        """Add a value to the posterior."""
        self._add(name, lambda: pm.Deterministic(name, value, self.model, tuple(dims) or None))

    def potential(self, suffix: str, value: pt.TensorVariable) -> None:
        """Add a term to the log density."""
        name = f"{self.name}_{suffix}"
        self._add(name, lambda: pm.Potential(name, value.copy(), self.model))

    def constant(self, suffix: str, value: Any, *dims: str) -> None:
        """Add a record that samplers copy to ``constant_data``."""
        name = f"{self.name}_{suffix}"
        constant = pt.constant(np.asarray(value), name=self.model.name_for(name))
        self._add(name, lambda: self.model.register_data_var(constant, dims=dims or None))

    def register(self) -> None:
        """Change the model, or else refuse and leave it as it was."""
        require_unique(self.reserved, f"The names that {self.name!r} adds to the model")
        used = {*self.model.root.named_vars, *self.model.coords, "chain", "draw"}
        if taken := [
            name for name in dict.fromkeys([*self.reserved, *self.coords]) if name in used
        ]:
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
