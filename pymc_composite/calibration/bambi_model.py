"""The Bambi model that `calibrate` returns.

Bambi is optional and slow to import, so this module is imported only when a Bambi model is given.
"""

from typing import Any, NoReturn

import bambi

from pymc_composite._pymc.bambi import built
from pymc_composite.calibration.record import CalibratedModel


class CalibratedBambiModel(bambi.Model):
    """A built copy of a Bambi model, which samples a calibrated PyMC model in place of its own."""

    def __init__(self, plain: bambi.Model, calibrated: CalibratedModel) -> None:
        # Bambi's constructor starts from a formula, and would lose priors and aliases set later.
        self.__dict__.update(vars(built(plain)))
        self.backend.model = calibrated
        self.godambe = calibrated.godambe

    def build(self, *arguments: Any, **options: Any) -> NoReturn:
        """Refuse, since Bambi would replace the calibrated model by a plain one."""
        raise ValueError(
            "Building this model again would lose its calibration. Change the plain model, and "
            "calibrate that."
        )

    set_priors = set_alias = build
