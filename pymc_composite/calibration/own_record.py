"""Draws that were sampled under another adjustment than the model now has.

Defaults change between releases, so a model that is calibrated anew need not be the one that a
saved fit was sampled from. The fit's `constant_data` say what was done then:

| Record | Holds |
|---|---|
| ``calibration_magnitude`` | the power |
| ``calibration_curvature``, a matrix | the stretch about the likelihood's maximum |
| ``calibration_curvature``, a vector | first, 1 over the average power of a model with effects |

A fit with no ``{pool}_sample_weight_mean`` took its sample weights unscaled, which is a power too.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_composite._density import (
    FlatModel,
    ModelParts,
    draws_of,
    element_labels,
    flatten,
    label_draws,
)
from pymc_composite._pymc.bambi import uncentred
from pymc_composite.calibration.record import Calibration, Maximised, read_calibration
from pymc_composite.errors import listing
from pymc_composite.model.calibrated import CalibratedRV, NestedRV, calibration_of
from pymc_composite.model.record import (
    CURVATURE,
    MAGNITUDE,
    OPEN_FACED,
    RULES,
    RULES_VERSION,
    SAMPLE_WEIGHT_MEAN,
    constants_of,
)
from pymc_composite.model.same_data import (
    has_same_adjustment,
    positions_of,
    require_log_density,
    require_own_draws,
    require_same_data,
)

# The record leaves out a shift of σ of up to one error, which moves the log density by about 1.
_UNRECORDED = 2.5
# Pilots differ by such a share between machines, and earlier rules by up to so many errors.
_PILOT_NOISE, _FAR = 0.25, 5


@dataclass(frozen=True)
class OwnRecord:
    """The likelihood was raised to `power`, and read through any `stretch` about its `maximum`."""

    power: float
    stretch: np.ndarray | None = None
    maximum: Maximised | None = None
    # False if the record gives only an average power. Today's stretch then stands in for its own.
    is_whole: bool = True

    @classmethod
    def of(cls, idata: xr.DataTree, model: pm.Model) -> Self | None:
        """Refuse another model's draws, and return None if the model's adjustment is theirs."""
        require_same_data(idata, model)
        name, record = calibration_of(idata), read_calibration(model)
        then, now = constants_of(idata), constants_of(model)
        unscaled = [k for k in map(str, now) if k.endswith(SAMPLE_WEIGHT_MEAN) and k not in then]
        scale = float(np.mean([now[k].item() for k in unscaled] or [1]))
        is_scaled = bool(np.isclose(scale, 1))
        if record is None and is_scaled:
            require_own_draws(idata, model)
            return None
        if is_scaled and has_same_adjustment(idata, model):
            return None
        stored = then[name].to_numpy() if name in (MAGNITUDE, CURVATURE) else np.ones(())
        maximum = record.maximum if record else None
        is_stretch = name == CURVATURE and maximum and stored.shape == maximum.basis.shape
        if record and name == CURVATURE and not is_stretch:
            _require_same_fit(idata, model, record)
            power = scale / stored[0] if stored.ndim == 1 else cls(scale, stored).average_power
            return cls(power, is_whole=False)
        own = cls(scale, stored, maximum) if is_stretch else cls(scale * stored.item())
        # Potentials keep today's adjustment, and corrected draws keep their old `lp`.
        if not model.potentials and name != OPEN_FACED:
            flat = partial(uncalibrated, model)
            require_log_density(idata, model, flat, _UNRECORDED, own.power, own._moved)
        return own

    @property
    def average_power(self) -> float:
        """The one power that would leave the posterior the same volume."""
        if self.stretch is None:
            return self.power
        return self.power * np.exp(2 * np.linalg.slogdet(self.stretch)[1] / len(self.stretch))

    def sd(self, record: Calibration) -> pd.Series:
        """Find the standard deviations that this adjustment aimed at, or else take today's."""
        if (maximum := record.maximum) is None or not self.is_whole:
            return record.sd
        if self.stretch is None:
            return record.sd * np.sqrt(maximum.magnitude / self.power)
        root = np.linalg.solve(self.stretch @ maximum.basis, maximum.basis)  # in the basis
        errors = np.linalg.norm(maximum.contrasts @ root, axis=1) / np.sqrt(self.power)
        return pd.Series(errors, record.sd.index)

    def as_read(self, idata: xr.DataTree, model: pm.Model) -> xr.DataTree:
        """Move the draws to where the likelihood was read."""
        if self.stretch is None:
            return idata
        flat = uncalibrated(model)
        values = flat.constrain(self._moved(flat, positions_of(idata, model, flat)), [])
        free = {name: values[name] for name in flat.parts.free}
        posterior = label_draws(free, idata["posterior"].sizes["chain"], {}, {})
        return xr.DataTree.from_dict({"posterior": posterior})

    def _moved(self, flat: FlatModel, positions: np.ndarray) -> np.ndarray:
        if self.stretch is None or self.maximum is None:
            return positions
        columns = np.concatenate([flat.spans[name] for name in self.maximum.names])
        moved, centre = positions.copy(), self.maximum.position
        moved[:, columns] = centre + (positions[:, columns] - centre) @ self.stretch.T
        return moved


def _require_same_fit(idata: xr.DataTree, model: pm.Model, record: Calibration) -> None:
    """Look for signs of another model, where the record is too scant to give the log density."""
    then, estimate = constants_of(idata), record.godambe.estimate
    if RULES in then and then[RULES] == RULES_VERSION:
        is_same = has_same_adjustment(idata, model, _PILOT_NOISE)
    else:
        medians = np.median(reported_draws(estimate.index, idata, model), axis=0)
        is_far = abs(medians - estimate) > _FAR * record.sd + 1e-9
        is_same = not (record.maximum is None and is_far.any())  # else the prior may explain it
    if not is_same:
        raise ValueError(
            "These draws are not this model's, or were calibrated with other options. Pass the "
            "model that was sampled."
        )


def reported_draws(labels: pd.Index, idata: xr.DataTree, model: pm.Model) -> np.ndarray:
    """Collect the draws of the labelled elements as columns, on the scale of `godambe`."""
    wanted = {label.partition("[")[0] for label in labels}
    variables = [*model.free_RVs, *(x for x in model.deterministics if x.name in wanted)]
    if absent := sorted(wanted - {x.name.partition("[")[0] for x in variables}):
        raise ValueError(
            f"The model was calibrated with {listing(absent)} free, so its sandwich errors no "
            "longer apply. Change the plain model first, and calibrate that."
        )
    values = dict(zip((x.name for x in variables), draws_of(idata, model, variables), strict=True))
    kept = {name: x.shape[1:] for name, x in values.items() if name.partition("[")[0] in wanted}
    each = (dict(zip(values, draw, strict=True)) for draw in zip(*values.values(), strict=True))
    rows = [
        np.hstack([np.ravel(x[name]) for name in kept]) for x in (uncentred(d, model) for d in each)
    ]
    return np.array(rows)[:, element_labels(model, kept).get_indexer(labels)]


def uncalibrated(model: pm.Model) -> FlatModel:
    """Flatten a model, with any calibration taken off."""
    parts = ModelParts.of(model)
    for name in [name for name, rv in parts.free.items() if isinstance(rv.owner.op, NestedRV)]:
        rv, plain = parts.free[name], parts.free[name].owner.inputs[0]
        transforms = parts.transforms | {name: rv.owner.op.base}
        # The variable would drop out of the parts if it were replaced under its own name.
        parts = replace(parts, free=parts.free | {name: plain}, transforms=transforms)
        parts = parts.replaced({rv: plain})
    observed = {
        name: rv.owner.inputs[0] if isinstance(rv.owner.op, CalibratedRV) else rv
        for name, rv in parts.observed.items()
    }
    return flatten(replace(parts, observed=observed, deterministics={}).frozen(), limit=None)
