"""Adjust a model's likelihood, so that its posterior has the sandwich's width.

With l the log-likelihood, u the unconstrained parameters and û their maximum, the adjusted
log-likelihood is

    k l(û + C (u - û)).

The magnitude adjustment sets the power k and leaves C as the identity. The curvature adjustment
chooses the *stretch* C so that CᵀHC = HJ⁻¹H (Ribatet, Cooley and Davison 2012). Priors and forward
draws are left alone. `adjusted_model` applies either of two descriptions of this map.

An `Adjustment` holds C as a small dense matrix. It is written out variable by variable, which
takes about a third off the cost of a small model's gradient.

An `EffectsAdjustment` holds C - I as a product of low rank, for models with random effects. Its
*coordinates* are the unconstrained parameters, except that non-centred shared effects z and their
scale τ count as the product τz, since the likelihood sees nothing else. That makes the centred and
non-centred forms one problem. Nested effects stay in the model. They and their prior are evaluated
where their regression on the coordinates takes them, so they integrate to the marginal likelihood
at the moved coordinates, and predictions keep their meaning.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor.shape import Shape, Shape_i

from pymc_composite._density import (
    Density,
    FlatModel,
    ModelParts,
    Objective,
    Program,
    flatten,
    in_place_of,
    program_of,
)
from pymc_composite._pymc.copying import copy_model
from pymc_composite._pymc.repairs import repaired
from pymc_composite._pymc.symbolic import as_tensor, carrying, current_value, substitute
from pymc_composite._pymc.upstream import contiguous
from pymc_composite.calibration.likelihood import ChangingData, Likelihood
from pymc_composite.calibration.sandwich import Sandwich
from pymc_composite.model.calibrated import CalibratedRV, Moved, NestedRV, checked_power
from pymc_composite.model.clue import along_clue_axis
from pymc_composite.model.potential import groups_of

METHODS = ("curvature", "magnitude")
# Up to this many variables, the map is written out for each pair of them.
_FEW_VARIABLES = 6


class Moves(NamedTuple):
    """What an adjustment does to a model's variables, as graphs of those variables."""

    # The value at which the likelihood is to read each variable.
    values: dict[Variable, Variable]
    # For each nested effect: how far it is moved, and the offset that the sampler works with.
    effects: dict[Variable, tuple[Variable, Variable]]


class Adjustment(NamedTuple):
    """The likelihood is raised to `power`, and evaluated at a linear map of the parameters.

    The map is ``centre + stretch @ (position - centre - shift)``. Each part is an array or, to
    serve many data sets with one graph, a tensor.
    """

    power: Any
    centre: Any = None
    stretch: Any = None
    shift: Any = None  # of the posterior, from `centre`

    @classmethod
    def of(cls, method: str, sandwich: Sandwich) -> Self:
        """Derive the adjustment that one of the `METHODS` makes from a sandwich."""
        if method == "magnitude":
            return cls(np.array(sandwich.magnitude))
        return cls(np.array(1.0), sandwich.position, sandwich.curvature_map)

    def powers(self, likelihood: Likelihood, power: Variable) -> dict[str, Variable]:
        """Assign `power`, a graph of this adjustment's own, to every array of terms."""
        return dict.fromkeys(likelihood.terms, power)

    def applied(self, likelihood: Likelihood) -> Moves:
        """Build the graphs of the values at which the likelihood is to read the parameters."""
        if self.stretch is None:
            return Moves({}, {})
        model, flat, names = likelihood.model, likelihood.flat, likelihood.names
        ends = np.cumsum([0, *(len(flat.spans[name]) for name in names)]).tolist()
        # A scalar stays one, so that its part of the map fuses with the arithmetic around it.
        places = {
            k: slice(a, b) if flat.shapes[k] else a
            for k, a, b in zip(names, ends, ends[1:], strict=False)
        }
        offsets, origin = {}, self.centre if self.shift is None else self.centre + self.shift
        for name, place in places.items():
            free = unconstrained(model[name], flat)
            offsets[name] = (free.ravel() if free.ndim else free) - origin[place]
        blocks = [(places[name], offset) for name, offset in offsets.items()]
        if len(names) > _FEW_VARIABLES:
            blocks = [(slice(None), pt.concatenate([pt.atleast_1d(x) for x in offsets.values()]))]

        moved: dict[Variable, Variable] = {}
        for name, place in places.items():
            terms = [self.stretch[place, own] * offset for own, offset in blocks]
            sums = [
                t.sum(axis=-1) if x.ndim else t for t, (_, x) in zip(terms, blocks, strict=True)
            ]
            free = contiguous(pt.add(self.centre[place], *sums)).reshape(flat.shapes[name])
            moved[model[name]] = constrained(model[name], free, flat, moved)
        return Moves(moved, {})


class AdjustedNames(NamedTuple):
    """The variables that an `EffectsAdjustment` reads and moves, by name."""

    # Each array of the likelihood's terms, with the axis along which its units lie.
    unit_axes: tuple[tuple[str, int | None], ...]
    parameters: tuple[str, ...]  # those that are their own coordinates
    nested: tuple[str, ...] = ()
    scales: tuple[str, ...] = ()  # of non-centred shared effects
    scaled: tuple[str, ...] = ()  # those effects

    def products(self, variables: Any) -> list[Variable]:
        """Find the last nodes at which a scale meets its effects. `variables` go by name."""
        roots = self._roots(variables)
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

    def bypasses(self, variables: Any) -> set[str]:
        """Name the scales and effects that the likelihood reads other than through `products`."""
        names = *self.parameters, *self.nested, *self.scales, *self.scaled
        ends = [*self.products(variables), *(variables[name] for name in names)]
        roots = self._roots(variables)
        shapes = [n.outputs[0] for n in toposort(roots) if isinstance(n.op, Shape | Shape_i)]
        read = set(ancestors(roots, blockers=ends + shapes))
        return {name for name in (*self.scales, *self.scaled) if variables[name] in read}

    def _roots(self, variables: Any) -> list[Variable]:
        """List the inputs of the data's distributions, and of the nested effects' priors."""
        names = *(name for name, _ in self.unit_axes), *self.nested
        return [x for name in names for x in variables[name].owner.inputs]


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
        """Compute the moves at these coordinates, which may be an array or a tensor."""
        return self.shift + ((coordinates - self.centre) @ self.read) @ self.write

    def powers(self, likelihood: Likelihood, power: Variable) -> dict[str, Variable]:
        """Multiply `power` by each unit's multiplier, shaped to broadcast against its terms."""
        if self.multipliers is None:
            return dict.fromkeys(likelihood.terms, power)
        model, by_unit, found, start = likelihood.model, power * self.multipliers, {}, 0
        for name, axis in self.layout.unit_axes:
            value = model.rvs_to_values.get(model[name], _unregistered(model[name]))
            ndim, count = likelihood.terms[name].ndim, 1 if axis is None else value.shape[axis]
            count = len(groups.labels) if (groups := groups_of(model, name)) else count
            found[name] = along_clue_axis(by_unit[start : start + count], ndim, axis)
            start = start + count
        return found

    def applied(self, likelihood: Likelihood) -> Moves:
        """Build the graphs of the moved parameters, products and nested effects."""
        if self.read is None:
            return Moves({}, {})
        layout, model, flat = self.layout, likelihood.model, likelihood.flat
        products = layout.products(model)
        values = {model[k]: unconstrained(model[k], flat) for k in layout.parameters}
        values |= {product: as_tensor(product) for product in products}
        coordinates = pt.concatenate([x.ravel() for x in values.values()])
        moves = self.moves(coordinates)
        values |= {model[k]: unconstrained(model[k], flat) for k in layout.nested}

        parts, start = {}, 0
        for variable, value in values.items():
            parts[variable], start = _next_part(moves, start, value)
        moved = {x: in_place_of(x, (values[x] + parts[x]).astype(x.dtype)) for x in products}
        for rv in (rv for rv in model.free_RVs if rv in values):  # parents first
            moved[rv] = constrained(rv, contiguous(values[rv] + parts[rv]), flat, moved)
        effects, start = {}, 0
        followed = None if self.follow is None else (coordinates - self.centre) @ self.follow
        for rv in (model[name] for name in layout.nested):
            part, start = (0, 0) if followed is None else _next_part(followed, start, values[rv])
            effects[rv] = parts[rv], parts[rv] - part
        return Moves(moved, effects)


def adjusted_model(
    likelihood: Likelihood,
    adjustment: Adjustment | EffectsAdjustment,
    records: Sequence[Variable] = (),
    cls: type[pm.Model] = pm.Model,
) -> pm.Model:
    """Copy the likelihood's model as an instance of `cls`, with its log density adjusted.

    With `records` the copy is for a user: it holds those constants, and refuses any change of its
    data. Without them it can be compiled once for many data sets.
    """
    model = likelihood.model
    counted = [model[name] for name in likelihood.terms]
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    holds = _data_are_unchanged(counted + observations if records else [], model)
    powers = adjustment.powers(likelihood, carrying(pt.as_tensor(adjustment.power), records))
    moves = adjustment.applied(likelihood)
    # The model's other variables stand for their values, so the substitution must stop at them.
    replacements = {rv: rv for rv in model.basic_RVs} | moves.values

    definitions, transforms = {}, {}
    for variable in (*counted, *moves.effects):
        (plain,) = repaired([_unregistered(variable)], blockers=model.basic_RVs)
        (scored,) = substitute([plain], replacements)
        if variable in model.potentials:
            power = checked_power(powers[variable.name], holds)
            definitions[variable] = (power * scored).astype(scored.dtype).copy()
            continue
        # Resizing gives each its own random generator.
        plain, scored = (change_dist_size(d, (), expand=True) for d in (plain, scored))
        if variable in moves.effects:
            base, (move, offset) = model.rvs_to_transforms[variable], moves.effects[variable]
            move = carrying(move, records)
            definitions[variable] = NestedRV.under(base).rv_op(plain, scored, move, offset)
            transforms[variable] = Moved(base)
        else:
            fitted = _private_copy(model.rvs_to_values[variable]) if records else np.empty(0)
            power = powers[variable.name]
            definitions[variable] = CalibratedRV.rv_op(plain, scored, power, holds, fitted)
    new = copy_model(model, definitions, transforms, cls)
    for record in records:
        new.register_data_var(record)
    return new


@dataclass(frozen=True)
class AdjustedPosterior:
    """The posterior that `calibrate` would give, compiled once for any data and adjustment.

    The pilot runs and `simulation_study` sample it.
    """

    likelihood: Likelihood
    _programs: dict[Hashable, tuple[Program, FlatModel]] = field(default_factory=dict)

    def density(
        self, adjustment: Adjustment | EffectsAdjustment, arguments: Sequence[np.ndarray]
    ) -> tuple[Density, FlatModel]:
        """Bind the posterior to one data set and adjustment. Its flat model comes with it."""
        fields = adjustment._asdict().items()
        numbers = {k: np.array(x, order="C") for k, x in fields if isinstance(x, np.ndarray)}
        if (key := (getattr(adjustment, "layout", None), *numbers)) not in self._programs:
            self._programs[key] = self._program(adjustment, numbers)
        (program, flat), given = self._programs[key], [*arguments, *numbers.values()]
        return program.density(self.likelihood.whole_start, given, sampled=True), flat

    def _program(
        self, adjustment: Adjustment | EffectsAdjustment, example: dict[str, np.ndarray]
    ) -> tuple[Program, FlatModel]:
        # With effects, the arrays change size from one data set to the next.
        is_fixed, likelihood = isinstance(adjustment, Adjustment), self.likelihood
        numbers = {
            k: pytensor.shared(x, shape=x.shape if is_fixed else None) for k, x in example.items()
        }
        model = adjusted_model(likelihood, adjustment._replace(**numbers))
        data = ChangingData.of(model, dict.fromkeys(likelihood.data.names))
        data_inputs = data.data_inputs | {x: x.type() for x in numbers.values()}
        parts = ModelParts.of(model)
        parts = parts.frozen(
            {x: in_place_of(x, data_input) for x, data_input in data_inputs.items()}
        )
        values = [*data.current, *example.values()]
        flat = flatten(parts, list(data_inputs.values()), values, limit=None)
        return program_of(Objective.of(flat)), flat


def unconstrained(rv: Variable, flat: FlatModel) -> pt.TensorVariable:
    """Build the graph of a free variable's unconstrained value."""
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
    """Cut from `moves` a part with the shape of `like`, and say where the next part starts."""
    if not like.ndim:
        return moves[start], start + 1
    is_static = None not in like.type.shape
    shape = like.type.shape if is_static else like.shape
    end = start + (math.prod(shape) if is_static else like.size)
    return pt.specify_shape(moves[start:end].reshape(shape, ndim=like.ndim), like.type.shape), end


def _data_are_unchanged(graphs: list[Variable], model: pm.Model) -> pt.TensorVariable:
    """Build a flag for whether the `pm.Data` still have their present values and sizes."""
    flags = [pt.constant(np.True_)]
    # A dim's length changes only along with some data.
    for root in (x for x in graph_inputs(graphs) if x not in model.dim_lengths.values()):
        if isinstance(root, SharedVariable) and root.name and hasattr(root, "dtype"):
            now = as_tensor(root)
            then = _private_copy(now)
            if now.ndim:
                # Indices that wrap around give a fixed shape, as JAX needs, whatever the size.
                size = then.get_value(borrow=True).size
                flags.append(pt.eq(now.size, size))
                now, then = now.ravel()[pt.arange(size) % now.size], then.ravel()
            flags.append((pt.eq(now, then) | pt.isnan(then)).all())
    return reduce(pt.and_, flags)


def _private_copy(data: Variable) -> SharedVariable:
    """Keep the present value of `data`. Numba would write a constant into its cache on disk."""
    value = np.array(current_value(data))
    return pytensor.shared(value, shape=value.shape)


def _unregistered(variable: Variable) -> Variable:
    """Make an unnamed twin of a model's variable, with the same operation and inputs."""
    twin = variable.owner.clone().outputs[variable.index]
    twin.name = None
    return twin
