"""The calibrated model, and the record of what was done to it.

`check_calibration` and `loo` need to know how a model was adjusted. The record is held by a
constant in the model's graph, a `CalibrationMarker`, so that it survives pickling, `pm.do` and
PyMC's other transforms, which return a plain `pm.Model`.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm

from pymc_composite._pymc.copying import copy_model
from pymc_composite.calibration.adjustment import EffectsAdjustment
from pymc_composite.calibration.result import Godambe
from pymc_composite.model.calibrated import calibration_of


@dataclass(frozen=True)
class Maximised:
    """The maximum of a likelihood that has a sandwich of its own, in unconstrained space."""

    names: tuple[str, ...]  # of the variables, in the order of the coordinates
    position: np.ndarray
    basis: np.ndarray  # in which H is the identity
    contrasts: np.ndarray  # the derivatives of each natural value along its axes
    magnitude: float  # the power that would give the posterior its width on average


@dataclass(frozen=True)
class Calibration:
    """What was done to a model, and the posterior that it should now have."""

    godambe: Godambe
    sd: pd.Series  # that the draws should have: the sandwich's error, widened for few clusters
    observed: frozenset[str]  # the model's observed variables, when it was calibrated
    maximum: Maximised | None = None
    # Where the data are read, for a model with effects.
    adjustment: EffectsAdjustment | None = None


def read_calibration(model: pm.Model) -> Calibration | None:
    """Look up the record of a calibrated model. Return None for any other model."""
    name = calibration_of(model)
    return model[name].calibration if name else None


class CalibratedModel(pm.Model):
    """What `calibrate` returns: a model whose ``godambe`` holds its sandwich errors."""

    godambe: Godambe

    def copy(self) -> pm.Model:
        """Copy the model, with its ``godambe``."""
        return copy_model(self, cls=CalibratedModel)
