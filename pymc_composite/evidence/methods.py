"""Run whichever estimator the settings name."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pymc_composite.density import Density, FlatModel, Program, find_mode
from pymc_composite.evidence import nuts
from pymc_composite.evidence.approximations import laplace, maximum
from pymc_composite.evidence.bridge import bridge
from pymc_composite.evidence.estimate import Draws, Estimate, Settings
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
    program: Program, flat: FlatModel, arguments: Sequence[np.ndarray], method: str
) -> Density | float:
    """Compile what `method` needs. The `arguments` open with those of the slots of `flat`."""
    own = arguments[: len(flat.slots)]
    density = program.bind(flat.start(own), arguments, gradient=method != "smc")
    if method == "smc" and isinstance(density, Density):
        return replace(density, prior_points=flat.prior_points(own, 100))
    return density


def estimate(density: Density | float, settings: Settings) -> Estimate:
    """Estimate the log of the integral of `density`."""
    if isinstance(density, float):
        return Estimate.exact(density)
    with np.errstate(all="ignore"):
        return _ESTIMATORS[settings.method](density, settings)


def posterior_draws(density: Density, settings: Settings) -> Draws:
    """Give the draws that the estimate used or, if it used none, those of NUTS."""
    with np.errstate(all="ignore"):
        if settings.method == "smc":
            return smc(density, settings).draws or Draws(np.empty(0))
        mode = find_mode(density, settings.rng("mode"), settings.chains)
        return nuts.sample(density, mode, settings)[0]
