"""Calibrate a model that needs its prior: one with random effects, a spline or shrinkage.

Its parameters have no sandwich, so what is adjusted is what the likelihood sees: the *predictors*,
the observed distributions' own parameters on an unbounded scale, such as (μ, log σ). Centred and
non-centred forms are then one problem, and hyperparameters come out right with no further work.

`predictors` finds them, `calibrator` runs a pilot, `expansion` and `design` make the model linear
around it, `directions` estimates J there, and `stretch` is the adjustment that follows.
"""

from pymc_composite.calibration.penalised.calibrator import PenalisedCalibrator, PenalisedFit
from pymc_composite.calibration.penalised.predictors import OutOfReachError
from pymc_composite.calibration.penalised.result import PenalisedGodambe

__all__ = [
    "OutOfReachError",
    "PenalisedCalibrator",
    "PenalisedFit",
    "PenalisedGodambe",
]
