"""What a calibration is. A calibrated model carries this record through copies and pickles."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_composite.calibration.effects.stretch import EffectsAdjustment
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

    def marker(self, name: str, value: np.ndarray) -> pt.TensorConstant:
        """Give the constant that marks the model and its draws, and that carries this record."""
        constant = pt.constant(value, name=name)
        constant.tag.calibration = self
        return constant


def read_calibration(model: pm.Model) -> Calibration | None:
    """Give the record of a calibrated model."""
    name = calibration_of(model)
    return model[name].tag.calibration if name else None
