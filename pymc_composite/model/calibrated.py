"""An observed variable that draws as its distribution does, but is scored as calibrated."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import SymbolicRandomVariable, support_point
from pymc.distributions.shape_utils import change_dist_size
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
from pymc_composite.model.nested import NestedRV
from pymc_composite.model.record import CURVATURE, MAGNITUDE, OPEN_FACED, constants_of
from pymc_composite.model.scored import has_same_data
from pymc_composite.model.weighted import WeightedRV

_STALE = "The data have changed since the model was calibrated. Calibrate it again."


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


def other_observed(marker: pt.TensorConstant, observed: set[str]) -> str | None:
    """Say so if these are not the observed variables that the record `marker` was made for."""
    if others := sorted(observed ^ marker.tag.calibration.observed):
        return (
            f"The observed variable {listing(others)} came or went after the model was "
            "calibrated. Change the plain model first, and calibrate that."
        )
    return None


def _fault_in_model(node: Any, valued: list[list[Any]]) -> str | None:
    def is_observed(rv: Any, value: Any) -> bool:
        # A free variable's value is an input with a name.
        is_free = not isinstance(value, Constant | SharedVariable) and value.name is not None
        return isinstance(rv.owner.op, CalibratedRV | WeightedRV) or not is_free

    # The power, or the move of nested effects, carries the record.
    markers = [x for x in graph_inputs([node.inputs[2]]) if x.name in (MAGNITUDE, CURVATURE)]
    observed = {rv.name for rv, value in valued if is_observed(rv, value)}
    return other_observed(markers[0], observed) if markers else None


refuse_when_scored([CalibratedRV, NestedRV], _fault_in_model)


def checked_power(power: Any, holds: Any) -> pt.TensorVariable:
    """Give the power, or an error at run time if the calibration is stale."""
    # JAX drops the check, and then gets no number either.
    return CheckAndRaise(ValueError, _STALE)(pt.switch(holds, power, np.nan), holds)


def calibration_of(source: pm.Model | xr.DataTree) -> str | None:
    """Give the name of the record, if a model or its draws are calibrated."""
    names = constants_of(source) if isinstance(source, xr.DataTree) else source.named_vars
    return next((name for name in (OPEN_FACED, MAGNITUDE, CURVATURE) if name in names), None)


def refuse_calibrated(model: pm.Model, remedy: str) -> None:
    """Refuse a model that `calibrate` made."""
    if calibration_of(model):
        raise ValueError(f"This model is calibrated. {remedy}")
