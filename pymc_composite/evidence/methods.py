"""Choose an estimator of the evidence and run it.

A method that the user names is run as it is. The default is bridge sampling, which *hands over* to
sequential Monte Carlo (SMC) if the posterior has several modes or no gradient, or if the bridge
fails a check that SMC could pass.

SMC needs its density prepared differently, which most integrals never require, and `estimate` may
run in a worker process that cannot prepare it. So the default takes two calls. The first returns
either an `Estimate` or a `Referral` to SMC, and the second settles the referral. `estimate_fully`
makes both calls in one process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_composite._density import (
    Chains,
    Density,
    FlatModel,
    Mode,
    Program,
    find_mode,
    has_jumps,
    sample,
)
from pymc_composite.evidence.bridge import bridge
from pymc_composite.evidence.estimate import Estimate, Settings
from pymc_composite.evidence.laplace import importance, laplace, maximum
from pymc_composite.evidence.smc import FEW_PARAMETERS, smc

# `prepare` with everything bound but the name of the method.
type Prepare = Callable[[str | None], Density | float]


# The key, in an estimate's diagnostics, of why SMC took over.
HANDED_OVER = "handed_over"
# With several modes, SMC is tried up to this size. Its random walks are too slow beyond it.
MAX_SMC_PARAMETERS = 60
# Beside a second peak with this share of the first one's mass, the bridge's value is of no use.
_DECISIVE_SHARE = 0.05
# The bridge and SMC disagree if they differ by this many standard errors of their difference.
_MAX_DISAGREEMENT = 4


@dataclass(frozen=True)
class Referral:
    """A request to run SMC, with the reason and what the first attempt found."""

    reason: str
    mode: Mode | None
    bridged: Estimate | None = None  # in doubt, but the answer if SMC does no better

    @classmethod
    def again(cls, earlier: Estimate) -> Self | None:
        """Send a longer run straight to SMC if `earlier` found several modes.

        A new search might miss them.
        """
        if HANDED_OVER in earlier.diagnostics and _has_several_peaks(earlier.mode):
            return cls(earlier.diagnostics[HANDED_OVER], earlier.mode)
        return None

    def without_draws(self) -> Self:
        """Drop the bridge's draws, to save memory."""
        return replace(self, bridged=self.bridged and self.bridged.without_draws())


def prepare(
    program: Program,
    flat: FlatModel,
    start: np.ndarray,
    arguments: Sequence[np.ndarray],
    method: str | None,
    count: int = 1,
) -> Density | float:
    """Build the density that `method` needs or, if there is no parameter, the exact log value.

    `count` is the number of integrals that share `program`, which decides whether it is compiled.
    `arguments` begins with the values of the `data_inputs` of `flat`.
    """
    if not flat.shapes:
        return program.exact(arguments)
    if method == "smc":
        gradient = program.has_gradient  # to look for modes with
        density = program.density(start, arguments, gradient=gradient, searches=count, points=2e5)
        return replace(
            density, prior_points=flat.prior_points(arguments[: len(flat.data_inputs)], 100)
        )
    gradient = method is not None or program.has_gradient  # the default can leave it to SMC
    sampled = method in (None, "bridge")
    return program.density(
        start, arguments, gradient=gradient, searches=count, points=2e3, sampled=sampled
    )


def estimate(
    density: Density | float, settings: Settings, referral: Referral | None = None
) -> Estimate | Referral:
    """Estimate the log of the integral of `density`.

    The default method may answer with a `Referral`. Call again with that, and with the density
    prepared for SMC, which takes work that most integrals never need.
    """
    if isinstance(density, float):
        return Estimate.exact(density)
    with np.errstate(all="ignore"):
        if referral is not None:
            return hand_over(density, settings, referral)
        return _ESTIMATORS[settings.method](density, settings)


def estimate_fully(
    density: Prepare, settings: Settings, first: Estimate | Referral | None = None
) -> Estimate:
    """Estimate in this process, with any hand-over, from the outcome of a `first` try if given."""
    outcome = first or estimate(density(settings.method), settings)
    if isinstance(outcome, Referral):
        outcome = estimate(density("smc"), settings, outcome)
    assert isinstance(outcome, Estimate)
    return outcome


def posterior_draws(density: Prepare, settings: Settings, found: Estimate) -> Chains:
    """Reproduce the draws behind an estimate from its seed or, if it used none, run NUTS."""
    prepared = density("smc" if HANDED_OVER in found.diagnostics else settings.method)
    assert isinstance(prepared, Density)
    with np.errstate(all="ignore"):
        if found.method == "smc":
            return smc(prepared, settings, found.mode).draws or Chains(np.empty(0))
        mode = find_mode(prepared, settings.rng("mode"), settings.chains)
        if has_jumps(prepared, mode.position, mode.factor):
            return smc(prepared, settings, mode).draws or Chains(np.empty(0))
        return sample(prepared, settings, mode)


def bridge_or_refer(density: Density, settings: Settings) -> Estimate | Referral:
    """Run the bridge, unless there is no gradient or the search has found several modes."""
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
        return _with_doubt(bridged, f"SMC was not tried, since {obstacle}.")
    return Referral(" ".join(bridged.doubts), mode, bridged)


def _obstacle_to_smc(
    bridged: Estimate, mode: Mode | None, size: int, settings: Settings
) -> str | None:
    if size > FEW_PARAMETERS:
        return f"it is slow and rough with {size} parameters, above {FEW_PARAMETERS}"
    # In these two cases SMC would miss mass and pass its checks, hiding the bridge's warning.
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
        return _with_doubt(bridged, "SMC was tried too, and failed.")
    found = replace(found, diagnostics=found.diagnostics | {HANDED_OVER: referral.reason})
    if bridged is None:
        return found

    # Either method errs by missing some of the mass, and so by being too low.
    excess = (found.value - bridged.value) / np.hypot(found.mcse, bridged.mcse)
    if excess < -_MAX_DISAGREEMENT or (found.doubts and excess < _MAX_DISAGREEMENT):
        return _with_doubt(bridged, "SMC was tried too, and did no better.")
    return found


def _has_several_peaks(mode: Mode | None) -> bool:
    if mode is None:
        return False
    return any(peak.log_mass - mode.log_mass > np.log(_DECISIVE_SHARE) for peak in mode.others)


def _with_doubt(estimate: Estimate, doubt: str) -> Estimate:
    return replace(estimate, doubts=(*estimate.doubts, doubt))


_ESTIMATORS: dict[str | None, Callable[[Density, Settings], Estimate | Referral]] = {
    None: bridge_or_refer,
    "bridge": bridge,
    "importance": importance,
    "smc": smc,
    "laplace": laplace,
    "max": maximum,
}
