"""What either route finds for a model with effects."""

from dataclasses import dataclass

import numpy as np

from pymc_composite.calibration.effects.stretch import EffectsAdjustment
from pymc_composite.calibration.leverage import Leverage


@dataclass(frozen=True)
class EffectsFit:
    """The adjustment, and a normal approximation of the posterior that it gives.

    Moves of the `reported` variables are measured along `axes`, and so are the covariances.
    """

    adjustment: EffectsAdjustment
    reported: list[str]
    position: np.ndarray  # the centre of the calibrated posterior
    axes: np.ndarray  # (coordinate of a position, axis)
    covariance: np.ndarray  # with the sandwich in place of the likelihood's own
    widened: np.ndarray  # the same, widened so that normal intervals of 95% are t intervals
    naive: np.ndarray  # with no calibration
    unchecked: np.ndarray  # the part of `covariance` that rests on the model alone
    spreads: list[str]  # the sds and correlations of the nested effects
    # Each cluster's share of H in a basis of its own, and a map of contrasts into that basis.
    leverage: tuple[Leverage, np.ndarray] | None
    df: float  # of the design, for whatever has none by `leverage`
    correction: str | None
    uncalibrated: list[str]  # whole variables
    magnitude: float
    log_likelihood: float
    source: str
    doubts: tuple[str, ...]
