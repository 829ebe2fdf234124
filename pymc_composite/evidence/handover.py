"""The default method: the bridge, and then SMC where the bridge is in doubt and SMC can help."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_composite._density import Density, Mode, find_mode
from pymc_composite.evidence.bridge import bridge
from pymc_composite.evidence.estimate import Estimate, Settings
from pymc_composite.evidence.smc import FEW_PARAMETERS, smc

# The key, in an estimate's diagnostics, of why SMC took over.
HANDED_OVER = "handed_over"
# With several modes, SMC is tried up to this size. Its random walks are too slow beyond it.
MAX_SMC_PARAMETERS = 60
# Beside a second peak with this share of the first one's mass, the bridge's value is of no use.
_DECISIVE_SHARE = 0.05
# In joint errors of the two estimates.
_MAX_DISAGREEMENT = 4


@dataclass(frozen=True)
class Referral:
    """An integral that is left to SMC, with what is known of it."""

    reason: str
    mode: Mode | None
    bridged: Estimate | None = None  # in doubt, but the answer if SMC does no better

    @classmethod
    def again(cls, earlier: Estimate) -> Self | None:
        """Refer a longer run at once if there were several modes, which a new search may miss."""
        if HANDED_OVER in earlier.diagnostics and _has_several_peaks(earlier.mode):
            return cls(earlier.diagnostics[HANDED_OVER], earlier.mode)
        return None

    def without_draws(self) -> Self:
        """Drop the bridge's draws, to save memory."""
        return replace(self, bridged=self.bridged and self.bridged.without_draws())


def bridge_or_refer(density: Density, settings: Settings) -> Estimate | Referral:
    """Bridge, unless there is no gradient or it is already plain that there are several modes."""
    if density.gradient is None:
        return Referral("The log density has no gradient.", None)
    mode = find_mode(density, settings.rng("mode"), settings.chains)
    bridged = None if _has_several_peaks(mode) else bridge(density, settings, mode)
    return refer(bridged, mode, density.size, settings)


def refer(
    bridged: Estimate | None, mode: Mode | None, size: int, settings: Settings
) -> Estimate | Referral:
    """Decide whether SMC is to be tried. `bridged` is needed unless `mode` has several peaks."""
    if bridged is None or _has_several_peaks(mode):
        reason = "The posterior has several modes."
        if size > MAX_SMC_PARAMETERS:
            raise ValueError(
                f"{reason} NUTS would weigh only one, and with {size} parameters, above "
                f"{MAX_SMC_PARAMETERS}, SMC is slow and rough. Leave one mode, as an ordered "
                "transform does for a mixture's components, or pass `method='smc'` all the same."
            )
        return Referral(reason, mode)
    # A density that jumps has been to SMC already, and a NaN is a fault of the model.
    if not bridged.doubts or bridged.method == "smc" or bridged.diagnostics["undefined"]:
        return bridged
    if obstacle := _obstacle_to_smc(bridged, mode, size, settings):
        return _doubted(bridged, f"SMC was not tried, since {obstacle}.")
    return Referral(" ".join(bridged.doubts), mode, bridged)


def _obstacle_to_smc(
    bridged: Estimate, mode: Mode | None, size: int, settings: Settings
) -> str | None:
    if size > FEW_PARAMETERS:
        return f"it is slow and rough with {size} parameters, above {FEW_PARAMETERS}"
    # In these two the bridge's trouble is the one sign of mass that SMC would miss in silence.
    if settings.improper and not (mode and mode.others):
        return "with an improper prior the evidence may be infinite"
    if mode and mode.funnel and (bridged.diagnostics["divergences"] or not mode.peaked):
        return "the posterior has a funnel, whose neck it would miss too"
    return None


def hand_over(density: Density, settings: Settings, referral: Referral) -> Estimate:
    """Run SMC, and keep its estimate unless the bridge's is the better of two doubtful ones."""
    bridged = referral.bridged
    try:
        found = smc(density, settings, referral.mode)
    except ValueError as error:
        if bridged is None:
            raise ValueError(
                f"{referral.reason} That calls for SMC, which failed. {error}"
            ) from None
        return _doubted(bridged, "SMC was tried too, and failed.")
    found = replace(found, diagnostics=found.diagnostics | {HANDED_OVER: referral.reason})
    if bridged is None:
        return found

    # Either method errs by missing some of the mass, and so by being too low.
    excess = (found.value - bridged.value) / np.hypot(found.mcse, bridged.mcse)
    if excess < -_MAX_DISAGREEMENT or (found.doubts and excess < _MAX_DISAGREEMENT):
        return _doubted(bridged, "SMC was tried too, and did no better.")
    return found


def _has_several_peaks(mode: Mode | None) -> bool:
    if mode is None:
        return False
    return any(peak.log_mass - mode.log_mass > np.log(_DECISIVE_SHARE) for peak in mode.others)


def _doubted(estimate: Estimate, doubt: str) -> Estimate:
    return replace(estimate, doubts=(*estimate.doubts, doubt))
