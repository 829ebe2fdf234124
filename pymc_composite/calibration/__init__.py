"""Sandwich errors, and posteriors whose intervals cover."""

from pymc_composite.calibration.calibrate import calibrate
from pymc_composite.calibration.comparison import compare_clic
from pymc_composite.calibration.draws import check_calibration, open_faced_sandwich
from pymc_composite.calibration.godambe import godambe
from pymc_composite.calibration.groupings import Crossed
from pymc_composite.calibration.inference import HypothesisTest
from pymc_composite.calibration.result import Godambe

__all__ = [
    "Crossed",
    "Godambe",
    "HypothesisTest",
    "calibrate",
    "check_calibration",
    "compare_clic",
    "godambe",
    "open_faced_sandwich",
]
