"""Run whichever estimator the settings name."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pymc_composite.engine import Chains, Density, FlatModel, Program, find_mode, has_jumps, sample
from pymc_composite.evidence.approximations import laplace, maximum
from pymc_composite.evidence.bridge import bridge
from pymc_composite.evidence.estimate import Estimate, Settings
from pymc_composite.evidence.importance import importance
from pymc_composite.evidence.smc import smc

_ESTIMATORS: dict[str, Callable[[Density, Settings], Estimate]] = {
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
    method: str,
    count: int = 1,
) -> Density | float:
    """Give what `method` needs for one of `count` integrals or, with nothing to vary, its value.

    The `arguments` open with those of the slots of `flat`.
    """
    if not flat.shapes:
        return program.exact(arguments)
    if method == "smc":
        gradient = program.has_gradient  # to look for modes with
        density = program.density(start, arguments, gradient=gradient, searches=count, points=2e5)
        return replace(density, prior_points=flat.prior_points(arguments[: len(flat.slots)], 100))
    return program.density(start, arguments, searches=count, points=2e3, sampled=method == "bridge")


def estimate(density: Density | float, settings: Settings) -> Estimate:
    """Estimate the log of the integral of `density`."""
    if isinstance(density, float):
        return Estimate.exact(density)
    with np.errstate(all="ignore"):
        return _ESTIMATORS[settings.method](density, settings)


def posterior_draws(density: Density, settings: Settings) -> Chains:
    """Give the draws that the estimate used or, if it used none, those of NUTS."""
    with np.errstate(all="ignore"):
        if settings.method == "smc":
            return smc(density, settings).draws or Chains(np.empty(0))
        mode = find_mode(density, settings.rng("mode"), settings.chains)
        if has_jumps(density, mode.position, mode.factor):
            return smc(density, settings, mode).draws or Chains(np.empty(0))
        return sample(density, settings, mode)
