"""Sandwich errors, and posteriors whose intervals cover."""

from pymc_composite.calibration.calibrate import calibrate
from pymc_composite.calibration.draws import check_calibration, open_faced_sandwich
from pymc_composite.calibration.godambe import godambe
from pymc_composite.calibration.result import Godambe, compare_clic

__all__ = [
    "Godambe",
    "calibrate",
    "check_calibration",
    "compare_clic",
    "godambe",
    "open_faced_sandwich",
]
