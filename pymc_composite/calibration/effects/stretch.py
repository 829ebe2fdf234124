"""The adjustment of a model with effects: where its data, and its nested effects' prior, are read.

The *coordinates* are the unconstrained values of the parameters. Non-centred shared effects are the
exception: their product with their scale, τz, takes the place of both, for the likelihood sees
nothing else. So centred and non-centred forms are one problem, and τ needs no further work.

Nested effects are never integrated out of the model. They are read where their regression on the
coordinates takes them, and so is their prior. They then integrate to the marginal likelihood at the
moved coordinates, while predictions keep their meaning.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.shape import Shape, Shape_i

from pymc_composite._density import FlatModel, in_place_of
from pymc_composite._pymc.symbolic import as_tensor, substitute
from pymc_composite._pymc.upstream import contiguous
from pymc_composite.calibration.likelihood import Likelihood


class AdjustedNames(NamedTuple):
    """What an adjustment reads and moves, by name."""

    parameters: tuple[str, ...]  # those that are their own coordinates
    nested: tuple[str, ...] = ()
    scales: tuple[str, ...] = ()  # of non-centred shared effects
    scaled: tuple[str, ...] = ()  # those effects

    def products(self, variables: Any, likelihood: Sequence[str]) -> list[Variable]:
        """Find the last nodes at which a scale meets its effects. `variables` go by name."""
        roots = self._roots(variables, likelihood)
        scales, scaled = ({variables[k] for k in names} for names in (self.scales, self.scaled))
        ends = [*scales, *scaled, *(variables[k] for k in (*self.parameters, *self.nested))]
        for node in toposort(roots, blockers=ends):
            for group in () if isinstance(node.op, Shape | Shape_i) else (scales, scaled):
                group.update(node.outputs if group.intersection(node.inputs) else ())
        found, seen, mixed = [], set(), scales & scaled
        while roots:
            if (x := roots.pop()) in mixed and x not in seen:
                seen.add(x)
                if scales.intersection(x.owner.inputs) - scaled:
                    found.append(x)
                else:
                    roots += x.owner.inputs
        return found

    def bypasses(self, variables: Any, likelihood: Sequence[str]) -> set[str]:
        """Name the scales and effects that the likelihood reads other than through `products`."""
        names = *self.parameters, *self.nested, *self.scales, *self.scaled
        ends = [*self.products(variables, likelihood), *(variables[name] for name in names)]
        roots = self._roots(variables, likelihood)
        shapes = [n.outputs[0] for n in toposort(roots) if isinstance(n.op, Shape | Shape_i)]
        read = set(ancestors(roots, blockers=ends + shapes))
        return {name for name in (*self.scales, *self.scaled) if variables[name] in read}

    def _roots(self, variables: Any, likelihood: Sequence[str]) -> list[Variable]:
        return [x for name in (*likelihood, *self.nested) for x in variables[name].owner.inputs]


class EffectsAdjustment(NamedTuple):
    """The likelihood is raised to `power`, with each unit's term times its entry of `multipliers`.

    The coordinates, and after them the nested effects, move by
    ``shift + ((coordinates - centre) @ read) @ write``. A part that is None does nothing. Each is
    an array or, to serve many data sets with one graph, a tensor.
    """

    layout: AdjustedNames
    power: Any
    multipliers: Any = None
    centre: Any = None
    read: Any = None
    write: Any = None
    shift: Any = None
    # The sampler takes ``(coordinates - centre) @ follow`` from the moved effects.
    follow: Any = None

    def moves(self, coordinates: Any) -> Any:
        """Give the moves, for an array or a tensor."""
        return self.shift + ((coordinates - self.centre) @ self.read) @ self.write

    def applied(
        self, new: pm.Model, likelihood: Likelihood
    ) -> tuple[dict[Variable, Variable], dict[Variable, tuple[Variable, Variable]]]:
        """Give where the parts of `new` are read, and each nested effect's move and offset."""
        if self.read is None:
            return {}, {}
        layout, flat = self.layout, likelihood.flat
        products = layout.products(new, list(likelihood.terms))
        values = {new[k]: unconstrained(new[k], flat) for k in layout.parameters}
        values |= {product: as_tensor(product) for product in products}
        coordinates = pt.concatenate([x.ravel() for x in values.values()])
        moves = self.moves(coordinates)
        values |= {new[k]: unconstrained(new[k], flat) for k in layout.nested}

        parts, start = {}, 0
        for variable, value in values.items():
            parts[variable], start = _next_part(moves, start, value)
        moved = {x: in_place_of(x, (values[x] + parts[x]).astype(x.dtype)) for x in products}
        for rv in (rv for rv in new.free_RVs if rv in values):  # parents first
            moved[rv] = constrained(rv, contiguous(values[rv] + parts[rv]), flat, moved)
        effects, start = {}, 0
        followed = None if self.follow is None else (coordinates - self.centre) @ self.follow
        for rv in (new[name] for name in layout.nested):
            part, start = (0, 0) if followed is None else _next_part(followed, start, values[rv])
            effects[rv] = parts[rv], parts[rv] - part
        return moved, effects


def unconstrained(rv: Variable, flat: FlatModel) -> pt.TensorVariable:
    """Give a free variable's unconstrained value, as a graph of the variable."""
    transform = flat.parts.transforms[rv.name]
    value = as_tensor(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
    return pt.specify_shape(value, flat.shapes[rv.name]) if value.ndim else value


def constrained(
    rv: Variable, value: pt.TensorVariable, flat: FlatModel, moved: dict[Variable, Variable]
) -> Variable:
    """Undo `unconstrained`. The variable's limits may be parameters that have `moved`."""
    transform, value = flat.parts.transforms[rv.name], in_place_of(flat.values[rv.name], value)
    if transform is not None:
        value = transform.backward(value, *substitute(rv.owner.inputs, moved))
    return in_place_of(rv, as_tensor(value).astype(rv.dtype))


def _next_part(moves: Variable, start: Any, like: pt.TensorVariable) -> tuple[Variable, Any]:
    """Give the part of `moves` that has the shape of `like`, and where the one after it starts."""
    if not like.ndim:
        return moves[start], start + 1
    is_static = None not in like.type.shape
    shape = like.type.shape if is_static else like.shape
    end = start + (math.prod(shape) if is_static else like.size)
    return pt.specify_shape(moves[start:end].reshape(shape, ndim=like.ndim), like.type.shape), end
