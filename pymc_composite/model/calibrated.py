"""The random variables of a calibrated model, which draw as before but have an adjusted density.

Each wraps two distributions: the *plain* one, which gives its forward draws, and the *scored* one,
whose parameters have been moved by the calibration and which gives its log density.

A `CalibratedRV` is an observed variable. Its log density is that of the scored distribution times a
power, and it raises an error once the data are not those that were calibrated.

A `NestedRV` holds random effects that lie within clusters. Their prior is part of the likelihood,
so it is evaluated at the moved parameters, and at the effects plus a move of their own. A widened
intercept takes the effects with it along a ridge, on which NUTS would be slow. So the transform
`Moved` has the sampler work with the effects plus an offset that takes that regression out.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.transforms import Transform
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.raise_op import CheckAndRaise

from pymc_composite._pymc.symbolic import known_value
from pymc_composite._pymc.upstream import (
    refuse_when_scored,
    register_logprob,
    register_resize,
    register_support_point,
)
from pymc_composite.errors import listing
from pymc_composite.model.record import CURVATURE, MAGNITUDE, OPEN_FACED, constants_of
from pymc_composite.model.scored import has_same_data
from pymc_composite.model.weighted import WeightedRV

_STALE = "The data have changed since the model was calibrated. Calibrate it again."


class CalibrationMarker(pt.TensorConstant):
    """The constant that marks a model as calibrated, and holds the record of its calibration.

    Samplers copy its value to ``constant_data``. `pm.do` and PyMC's other transforms build a new
    `pm.Model`, and keep nothing of the old one but its graph, so the record must live in the graph.
    """

    def __init__(self, name: str, value: np.ndarray, calibration: Any) -> None:
        constant = pt.constant(value)
        super().__init__(constant.type, constant.data, name)
        self.calibration = calibration


class CalibratedRV(SymbolicRandomVariable):
    """An observed variable of a calibrated model.

    The inputs are the plain distribution, the scored one, a power, whether the model's
    `pm.Data` are as they were, and the observations that were fitted.
    """

    default_output = 0
    _print_name = ("Calibrated", "\\operatorname{Calibrated}")

    @classmethod
    def rv_op(
        cls, plain: Any, scored: Any, power: Any, holds: Any, fitted: Any
    ) -> pt.TensorVariable:
        """Build the variable."""
        outer = [plain, scored, *map(pt.as_tensor, (power, holds, fitted))]
        inner = [x.type() for x in outer]
        support = getattr(plain.owner.op, "ndim_supp", None)
        return cls(inner, [inner[0].copy()], ndim_supp=support, on_unused_input="ignore")(*outer)


@register_logprob(CalibratedRV)
def _calibrated_logprob(op: Any, values: Any, plain: Any, scored: Any, *rest: Any, **_: Any) -> Any:
    power, holds, fitted = rest
    # The check at run time would do, but nutpie and JAX lose its message.
    is_same = fitted.type.shape == (0,) or has_same_data(values[0], fitted)
    if not is_same or known_value(holds) == np.False_:
        raise ValueError(_STALE)
    return checked_power(power, holds) * pm.logp(scored, values[0])


@register_resize(CalibratedRV)
def _resize_calibrated(op: Any, rv: Any, new_size: Any, expand: bool = False) -> Any:
    dists = (change_dist_size(dist, new_size, expand=expand) for dist in rv.owner.inputs[:2])
    return CalibratedRV.rv_op(*dists, *rv.owner.inputs[2:])


@register_support_point(CalibratedRV)
def _calibrated_support_point(op: Any, rv: Any, plain: Any, *rest: Any) -> Any:
    return support_point(plain)


def other_observed(marker: CalibrationMarker, observed: set[str]) -> str | None:
    """Describe the fault if these are not the observed variables that were calibrated."""
    if others := sorted(observed ^ marker.calibration.observed):
        return (
            f"The observed variable {listing(others)} came or went after the model was "
            "calibrated. Change the plain model first, and calibrate that."
        )
    return None


def _fault_in_model(node: Any, valued: list[list[Any]]) -> str | None:
    """Check, as PyMC derives a log density, that no observed variable has come or gone."""

    def is_observed(rv: Any, value: Any) -> bool:
        # A free variable's value is an input with a name.
        is_free = not isinstance(value, Constant | SharedVariable) and value.name is not None
        return isinstance(rv.owner.op, CalibratedRV | WeightedRV) or not is_free

    # The power, or the move of nested effects, carries the record.
    markers = [x for x in graph_inputs([node.inputs[2]]) if x.name in (MAGNITUDE, CURVATURE)]
    observed = {rv.name for rv, value in valued if is_observed(rv, value)}
    return other_observed(markers[0], observed) if markers else None


def checked_power(power: Any, holds: Any) -> pt.TensorVariable:
    """Wrap the power in a check that raises at run time if the data have changed."""
    # JAX drops the check, and then gets no number either.
    return CheckAndRaise(ValueError, _STALE)(pt.switch(holds, power, np.nan), holds)


def calibration_of(source: pm.Model | xr.DataTree) -> str | None:
    """Find the name of the constant that marks a model or its draws as calibrated, if any."""
    names = constants_of(source) if isinstance(source, xr.DataTree) else source.named_vars
    return next((name for name in (OPEN_FACED, MAGNITUDE, CURVATURE) if name in names), None)


def refuse_calibrated(model: pm.Model, remedy: str) -> None:
    """Refuse a model that `calibrate` made."""
    if calibration_of(model):
        raise ValueError(f"This model is calibrated. {remedy}")


class NestedRV(SymbolicRandomVariable):
    """Nested effects of a calibrated model.

    The inputs are the plain distribution, the scored one, the move and the offset.
    """

    default_output = 0
    _print_name = ("Calibrated", "\\operatorname{Calibrated}")
    base: Transform | None = None  # the plain variable's transform

    @classmethod
    def rv_op(cls, plain: Any, scored: Any, move: Any, offset: Any) -> pt.TensorVariable:
        """Build the variable."""
        outer = plain, scored, move, offset
        inner, support = [x.type() for x in outer], plain.owner.op.ndim_supp
        op = cls(inner, [inner[0].copy()], ndim_supp=support, on_unused_input="ignore")
        return op(*outer)

    @classmethod
    def under(cls, base: Transform | None) -> Any:
        """Make a subclass that holds this transform. An op's attributes would not be copied."""
        return cls if base is None else type(cls.__name__, (cls,), {"base": base})


class Moved(Transform):
    """From nested effects to their unconstrained values plus the offset."""

    name = "moved"

    def __init__(self, base: Transform | None) -> None:
        self.base, self.ndim_supp = base, getattr(base, "ndim_supp", 0)

    def forward(self, value: Any, plain: Any, scored: Any, move: Any, offset: Any) -> Any:
        """Map the effects to the sampler's values."""
        return (self.base.forward(value, *plain.owner.inputs) if self.base else value) + offset

    def backward(self, value: Any, plain: Any, scored: Any, move: Any, offset: Any) -> Any:
        """Map the sampler's values to the effects."""
        return (
            self.base.backward(value - offset, *plain.owner.inputs) if self.base else value - offset
        )

    def log_jac_det(self, value: Any, plain: Any, scored: Any, move: Any, offset: Any) -> Any:
        """Compute the plain transform's log Jacobian, since an offset changes no volume."""
        if self.base is None:
            return pt.zeros(tuple(value.shape)[: value.ndim - plain.owner.op.ndim_supp])
        return self.base.log_jac_det(value - offset, *plain.owner.inputs)


@register_logprob(NestedRV)
def _nested_logprob(
    op: NestedRV, values: Any, plain: Any, scored: Any, move: Any, *rest: Any, **_: Any
) -> Any:
    if (base := op.base) is None:
        return pm.logp(scored, values[0] + move)
    here, there = plain.owner.inputs, scored.owner.inputs
    free = base.forward(values[0], *here)
    terms = pm.logp(scored, base.backward(free + move, *there))
    volume = base.log_jac_det(free + move, *there) - base.log_jac_det(free, *here)
    return terms + volume.sum() / terms.size


@register_resize(NestedRV)
def _resize_nested(op: NestedRV, rv: Any, new_size: Any, expand: bool = False) -> Any:
    plain, scored = (change_dist_size(x, new_size, expand=expand) for x in rv.owner.inputs[:2])
    return op.rv_op(plain, scored, *rv.owner.inputs[2:])


@register_support_point(NestedRV)
def _nested_support_point(op: NestedRV, rv: Any, plain: Any, *rest: Any) -> Any:
    return support_point(plain)


refuse_when_scored([CalibratedRV, NestedRV], _fault_in_model)
