"""The one adjustment of a likelihood, which `calibrate` and `simulation_study` both apply."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, Self

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_composite._pymc.repairs import repaired
from pymc_composite._pymc.symbolic import as_tensor, carrying, current_value, substitute
from pymc_composite._pymc.upstream import contiguous
from pymc_composite.calibration.effects.stretch import EffectsAdjustment, constrained, unconstrained
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.sandwich import Sandwich
from pymc_composite.calibration.units import Units
from pymc_composite.model.axes import along_clue_axis
from pymc_composite.model.calibrated import CalibratedRV, checked_power
from pymc_composite.model.nested import Moved, NestedRV

METHODS = ("curvature", "magnitude")
# Up to this many, the map is written out for each pair of variables.
_FEW_VARIABLES = 6


class Adjustment(NamedTuple):
    """The likelihood is raised to `power`, and read at `centre + stretch @ (position - centre)`.

    Each is an array or, to serve many data sets with one graph, a tensor.
    """

    power: Any
    centre: Any = None
    stretch: Any = None
    shift: Any = None  # of the posterior, from `centre`

    @classmethod
    def of(cls, method: str, sandwich: Sandwich) -> Self:
        """Give the adjustment that one of the `METHODS` makes."""
        if method == "magnitude":
            return cls(np.array(sandwich.magnitude))
        return cls(np.array(1.0), sandwich.position, sandwich.curvature_map)

    def replacements(self, new: pm.Model, likelihood: Likelihood) -> dict[Variable, Variable]:
        """Give where the parameters of `new` are to be read."""
        if self.stretch is None:
            return {}
        flat, names = likelihood.flat, likelihood.names
        ends = np.cumsum([0, *(len(flat.spans[name]) for name in names)]).tolist()
        # A scalar stays one, so that its part of the map fuses with the arithmetic around it.
        places = {
            k: slice(a, b) if flat.shapes[k] else a
            for k, a, b in zip(names, ends, ends[1:], strict=False)
        }
        offsets, origin = {}, self.centre if self.shift is None else self.centre + self.shift
        for name, place in places.items():
            free = unconstrained(new[name], flat)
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
            moved[new[name]] = constrained(new[name], free, flat, moved)
        return moved


def adjusted_model(
    likelihood: Likelihood,
    adjustment: Adjustment | EffectsAdjustment,
    records: Sequence[Variable] = (),
) -> pm.Model:
    """Copy the likelihood's model, and adjust it.

    With `records` the copy is for a user: it bears those, and refuses any change of its data.
    """
    # PyMC's own `clone_model` refuses initial values and nested models.
    new = cloudpickle.loads(cloudpickle.dumps(likelihood.model))
    if isinstance(new, pm.FrozenModel):
        new.__class__ = pm.Model  # as `freeze_model` made it the other
    for record in records:
        new.register_data_var(record)
    power = carrying(pt.as_tensor(adjustment.power), records)
    counted = [new[name] for name in likelihood.terms]
    observations = [new.rvs_to_values[rv] for rv in new.observed_RVs]
    holds = _data_are_unchanged(counted + observations if records else [], new)
    # Other observed variables stand for their data, and are not to be copied.
    kept, powers = {rv: rv for rv in new.basic_RVs}, dict.fromkeys(likelihood.terms, power)
    effect_moves: dict[Variable, tuple[Variable, Variable]] = {}
    if isinstance(adjustment, Adjustment):
        moved = adjustment.replacements(new, likelihood)
    else:
        moved, effect_moves = adjustment.applied(new, likelihood)
        if adjustment.multipliers is not None:
            powers = _powers_by_unit(new, likelihood, power * adjustment.multipliers)
    for variable in (*counted, *effect_moves):
        plain = variable.owner.clone().outputs[variable.index]
        plain.name = None
        (plain,) = repaired([plain], blockers=new.basic_RVs)
        (scored,) = substitute([plain], kept | moved)
        if variable in new.potentials:
            scored = (checked_power(powers[variable.name], holds) * scored).astype(scored.dtype)
            _redefine(variable, scored.copy())
            continue
        # Resizing gives each its own random generator.
        plain, scored = (change_dist_size(d, (), expand=True) for d in (plain, scored))
        if variable in effect_moves:
            base = new.rvs_to_transforms[variable]
            move, offset = effect_moves[variable]
            nested = NestedRV.under(base).rv_op(plain, scored, carrying(move, records), offset)
            _redefine(variable, nested)
            del new.values_to_rvs[new.rvs_to_values[variable]]
            new.create_value_var(variable, default_transform=None, transform=Moved(base))
        else:
            fitted = _private_copy(new.rvs_to_values[variable]) if records else np.empty(0)
            power = powers[variable.name]
            _redefine(variable, CalibratedRV.rv_op(plain, scored, power, holds, fitted))
    return new


def _powers_by_unit(new: pm.Model, likelihood: Likelihood, powers: Variable) -> dict[str, Variable]:
    """Give each variable its own part of `powers`, shaped to broadcast against its terms."""
    found, start = {}, 0
    for name, axis in Units.of(likelihood).axes.items():
        value = new.rvs_to_values.get(new[name], new[name])
        ndim, count = likelihood.terms[name].ndim, 1 if axis is None else value.shape[axis]
        found[name] = along_clue_axis(powers[start : start + count], ndim, axis)
        start = start + count
    return found


def _data_are_unchanged(graphs: list[Variable], model: pm.Model) -> pt.TensorVariable:
    """Compare the `pm.Data` with what they are now. `pm.set_data` may even resize them."""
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


def _redefine(variable: Variable, value: Variable) -> None:
    """Make `variable` compute `value`, so that every record of it in our own copy stays valid."""
    variable.owner = variable.index = None
    Apply(value.owner.op, value.owner.inputs, [variable])
