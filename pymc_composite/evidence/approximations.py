"""Values read off the mode. Their error is unknown, and is given as NaN."""

import numpy as np

from pymc_composite._density import EXACT, Density, find_maximum, find_mode, finite_start, has_jumps
from pymc_composite.evidence.checks import mode_doubts
from pymc_composite.evidence.estimate import BATCHES, Estimate, Settings


def laplace(density: Density, settings: Settings) -> Estimate:
    """Integrate the normal that matches the mode and curvature, in unconstrained space."""
    mode = find_mode(density, settings.rng("mode"), settings.chains, EXACT)
    if not mode.peaked or has_jumps(density, mode.position, mode.factor):
        raise ValueError(
            "The posterior has no peak to fit a normal to: its highest point is on a boundary, "
            "on a ridge, in a funnel or beside a jump. Use `method='bridge'`."
        )
    doubts = list(mode_doubts(mode))
    if not mode.regular:
        doubts.append(
            "The posterior is far from normal: one standard deviation from the mode, its log "
            "falls by less than 0.05 or more than 10. Use `method='bridge'`."
        )
    return Estimate(float(mode.log_mass), np.full(BATCHES, np.nan), "laplace", tuple(doubts))


def maximum(density: Density, settings: Settings) -> Estimate:
    """Maximise a likelihood in place of integrating it."""
    best = find_maximum(density, settings.rng("mode"), settings.chains)
    prior_scales = np.diag(finite_start(density, settings.rng("mode"))[1])
    if has_jumps(density, best.position, best.basis if best.shape == "peak" else prior_scales):
        raise ValueError(
            "The likelihood jumps, as at a change point, so no slope leads to its maximum. Use "
            "`method='smc'`, which integrates over the prior."
        )
    if not best.converged:
        raise ValueError(
            "The search for the maximum likelihood did not converge: it may be unbounded, or lie "
            "at an edge or a kink. Use `method='bridge'`, which integrates over the prior."
        )
    return Estimate(best.value, np.full(BATCHES, np.nan), "max")
