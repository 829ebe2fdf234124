"""The one adjustment of a likelihood, which `calibrate` and `simulation_study` both apply."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, Self

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_composite._support.contiguous import contiguous
from pymc_composite._support.repairs import repaired
from pymc_composite._support.symbolic import as_tensor, carrying, current_value, substitute
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.penalised.stretch import PredictorStretch
from pymc_composite.calibration.sandwich import Sandwich
from pymc_composite.distributions.calibrated import CalibratedRV, checked_power
from pymc_composite.engine import in_place_of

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

    def replacements(self, new: pm.Model, likelihood: Likelihood) -> dict[str, dict]:
        """Give, for each term of the likelihood, where the parameters of `new` are to be read."""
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
            rv, transform = new[name], flat.parts.transforms[name]
            free = as_tensor(rv if transform is None else transform.forward(rv, *rv.owner.inputs))
            free = pt.specify_shape(free, flat.shapes[name]).ravel() if free.ndim else free
            offsets[name] = free - origin[place]
        blocks = [(places[name], offset) for name, offset in offsets.items()]
        if len(names) > _FEW_VARIABLES:
            blocks = [(slice(None), pt.concatenate([pt.atleast_1d(x) for x in offsets.values()]))]

        moved: dict[Variable, Variable] = {}
        for name, place in places.items():
            rv, transform = new[name], flat.parts.transforms[name]
            terms = [self.stretch[place, own] * offset for own, offset in blocks]
            sums = [
                t.sum(axis=-1) if x.ndim else t for t, (_, x) in zip(terms, blocks, strict=True)
            ]
            free = contiguous(pt.add(self.centre[place], *sums)).reshape(flat.shapes[name])
            value = in_place_of(flat.values[name], free)
            if transform is not None:  # whose limits may be parameters that have moved
                value = transform.backward(value, *substitute(rv.owner.inputs, moved))
            moved[rv] = in_place_of(rv, as_tensor(value).astype(rv.dtype))
        return dict.fromkeys(likelihood.terms, moved)


def adjusted_model(
    likelihood: Likelihood,
    adjustment: Adjustment | PredictorStretch,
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
    kept, moved = {rv: rv for rv in new.basic_RVs}, adjustment.replacements(new, likelihood)
    for variable in counted:
        plain = variable.owner.clone().outputs[variable.index]
        plain.name = None
        (plain,) = repaired([plain], blockers=new.basic_RVs)
        (scored,) = substitute([plain], kept | moved.get(variable.name, {}))
        if variable in new.observed_RVs:
            # Resizing gives each its own random generator.
            plain, scored = (change_dist_size(d, (), expand=True) for d in (plain, scored))
            fitted = current_value(new.rvs_to_values[variable]) if records else np.empty(0)
            _redefine(variable, CalibratedRV.rv_op(plain, scored, power, holds, fitted))
        else:
            scored = (checked_power(power, holds) * scored).astype(scored.dtype)
            _redefine(variable, scored.copy())
    return new


def _data_are_unchanged(graphs: list[Variable], model: pm.Model) -> pt.TensorVariable:
    """Compare the `pm.Data` with what they are now. `pm.set_data` may even resize them."""
    flags = [pt.constant(np.True_)]
    # A dim's length changes only along with some data.
    for root in (x for x in graph_inputs(graphs) if x not in model.dim_lengths.values()):
        if isinstance(root, SharedVariable) and root.name and hasattr(root, "dtype"):
            now = as_tensor(root)
            then = np.array(current_value(now))
            if then.ndim:
                # Indices that wrap around give a fixed shape, as JAX needs, whatever the size.
                flags.append(pt.eq(now.size, then.size))
                now, then = now.ravel()[np.arange(then.size) % now.size], then.ravel()
            flags.append((pt.eq(now, then) | np.isnan(then)).all())
    return reduce(pt.and_, flags)


def _redefine(variable: Variable, value: Variable) -> None:
    """Make `variable` compute `value`, so that every record of it in our own copy stays valid."""
    variable.owner = variable.index = None
    Apply(value.owner.op, value.owner.inputs, [variable])
