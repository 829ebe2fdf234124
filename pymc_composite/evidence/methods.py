"""Run whichever estimator the settings name, or the default if they name none."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pymc_composite._density import (
    Chains,
    Density,
    FlatModel,
    Program,
    find_mode,
    has_jumps,
    sample,
)
from pymc_composite.evidence.approximations import laplace, maximum
from pymc_composite.evidence.bridge import bridge
from pymc_composite.evidence.estimate import Estimate, Settings
from pymc_composite.evidence.handover import HANDED_OVER, Referral, bridge_or_refer, hand_over
from pymc_composite.evidence.importance import importance
from pymc_composite.evidence.smc import smc

# Prepares one integral for a method.
type Prepare = Callable[[str | None], Density | float]

_ESTIMATORS: dict[str | None, Callable[[Density, Settings], Estimate | Referral]] = {
    None: bridge_or_refer,
    "bridge": bridge,
    "importance": importance,
    "smc": smc,
    "laplace": laplace,
    "max": maximum,
}


def prepare(
    program: Program,
    flat: FlatModel,
    start: np.ndarray,
    arguments: Sequence[np.ndarray],
    method: str | None,
    count: int = 1,
) -> Density | float:
    """Give what `method` needs for one of `count` integrals or, with nothing to vary, its value.

    The `arguments` open with those of the data_inputs of `flat`.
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
    """Make again the draws behind an estimate or, if it used none, draw by NUTS."""
    prepared = density("smc" if HANDED_OVER in found.diagnostics else settings.method)
    assert isinstance(prepared, Density)
    with np.errstate(all="ignore"):
        if found.method == "smc":
            return smc(prepared, settings, found.mode).draws or Chains(np.empty(0))
        mode = find_mode(prepared, settings.rng("mode"), settings.chains)
        if has_jumps(prepared, mode.position, mode.factor):
            return smc(prepared, settings, mode).draws or Chains(np.empty(0))
        return sample(prepared, settings, mode)
