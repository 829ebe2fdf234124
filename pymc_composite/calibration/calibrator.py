"""Choose how one data set is to be calibrated, for `calibrate` and `simulation_study` alike."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors

from pymc_composite._support.progress import Report, silent
from pymc_composite._support.types import Seed
from pymc_composite.calibration.adjustment import Adjustment
from pymc_composite.calibration.analysis import Analysis, analyse
from pymc_composite.calibration.dependence import Dependence, SmallSample
from pymc_composite.calibration.leverage import AMPLE_DF
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.penalised import OutOfReachError, PenalisedCalibrator, PenalisedFit
from pymc_composite.calibration.sandwich import NeedsPriorError, Sandwich
from pymc_composite.calibration.units import Units
from pymc_composite.engine import resolve_seed

# With more parameters, a search for a maximum that does not exist would take long to fail; and with
# many more, so would the clusters' Hessians.
_SOME_PARAMETERS, _MANY_PARAMETERS = 12, 100
_FEWEST_CLUSTERS = 3


@dataclass(frozen=True)
class SandwichFit:
    """A likelihood that has a sandwich of its own."""

    analysis: Analysis
    method: str
    is_widened: bool  # so that its intervals are those of Student's t

    @property
    def sandwich(self) -> Sandwich:
        """That which the posterior is to have."""
        return self.analysis.widened if self.is_widened else self.analysis.sandwich

    @property
    def adjustment(self) -> Adjustment:
        """What to do to the likelihood."""
        adjustment = Adjustment.of(self.method, self.sandwich)
        if not self.is_widened or adjustment.stretch is None:
            return adjustment
        return adjustment._replace(shift=self.analysis.bias_of_scales(adjustment.stretch))


@dataclass(frozen=True)
class Calibrator:
    """What all the data sets of one model share. `searches` is about how many there are."""

    likelihood: Likelihood
    small_sample: SmallSample | None
    searches: float = 1

    def fit(
        self,
        units: Units,
        dependence: Dependence,
        method: str,
        random_seed: Seed,
        report: Report = silent,
    ) -> SandwichFit | PenalisedFit:
        """Use the likelihood's own sandwich if that is sound, and otherwise the prior as well."""
        obstacle, codes = self._obstacle(dependence, method), dependence.codes
        try:
            if not obstacle and self._surely_needs_prior(units, codes):
                raise NeedsPriorError("The likelihood alone does not pin its parameters down.")
            analysis = analyse(
                units,
                dependence,
                self.small_sample,
                searches=self.searches,
                random_seed=random_seed,
                report=report,
            )
            if self.small_sample in (True, False):
                return SandwichFit(analysis, method, is_widened=False)
            if analysis.screened_df.min() >= AMPLE_DF - 1e-6:
                return SandwichFit(analysis, method, is_widened=analysis.correction is not None)
            # Effects that few clusters inform each would get wild errors, and their prior with
            # them.
            if (
                (self._is_hierarchical or not analysis.is_affordable)
                and not obstacle
                and self._can_reach()
            ):
                raise NeedsPriorError("Some parameters rest on few clusters each.")
            if dependence.source == "clusters" and analysis.correction is None:
                analysis = analysis.under_cr2()
            return SandwichFit(analysis, method, is_widened=True)
        except NeedsPriorError as error:
            if obstacle:
                raise ValueError(f"{error} {obstacle}") from None
            fault = str(error)
        assert codes is not None
        # A fixed seed by default, so that a saved fit meets the same model again.
        seed = 0 if random_seed is None else resolve_seed(random_seed)
        try:
            return self._penalised.fit(units, codes, str(self.small_sample or "CR2"), seed, report)
        except OutOfReachError as error:
            raise ValueError(
                f"{fault} To calibrate with the help of the prior takes a PyMC distribution whose "
                f"parameters go term by term, but {error}."
            ) from None

    def _obstacle(self, dependence: Dependence, method: str) -> str | None:
        """Say why the prior cannot be called on, if it cannot."""
        opening = "To calibrate with the help of the prior,"
        if self.small_sample in (True, False):
            return f"{opening} leave `small_sample` out."
        if method != "curvature":
            return f"{opening} use `method='curvature'`."
        if dependence.source not in ("clusters", "strata"):
            return (
                f"{opening} give plain `clusters`: under `{dependence.source}` the dependence "
                "cannot be told from the model's own effects."
            )
        if len(np.unique(np.asarray(dependence.codes))) < _FEWEST_CLUSTERS:
            return f"{opening} it takes {_FEWEST_CLUSTERS} clusters at the very least."
        return None

    def _can_reach(self) -> bool:
        try:
            return self._penalised is not None
        except OutOfReachError:
            return False

    def _surely_needs_prior(self, units: Units, codes: Any) -> bool:
        size = len(self.likelihood.active)
        fewest = AMPLE_DF if self._is_hierarchical or size > _MANY_PARAMETERS else 1
        try:
            if size <= _SOME_PARAMETERS:
                return False
            return size >= codes.max() + 1 or self._penalised.is_unidentified(units, codes, fewest)
        except OutOfReachError:
            return False

    @cached_property
    def _penalised(self) -> PenalisedCalibrator:
        return PenalisedCalibrator(self.likelihood)

    @cached_property
    def _is_hierarchical(self) -> bool:
        free = self.likelihood.flat.parts.free
        above = ancestors(x for name in self.likelihood.names for x in free[name].owner.inputs)
        return not set(free.values()).isdisjoint(above)
