"""Importance sampling from a heavy-tailed Laplace fit."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from pymc_composite.density import Density, find_mode
from pymc_composite.evidence import checks
from pymc_composite.evidence.bridge import bridge
from pymc_composite.evidence.estimate import Estimate, Settings
from pymc_composite.evidence.points import (
    heavy_tailed_log_density,
    points_per_batch,
    proposal_points,
)


def importance(density: Density, settings: Settings) -> Estimate:
    """Weigh opposite pairs of Sobol points, and hand over to the bridge if the weights are bad."""
    mode = find_mode(density, settings.rng("mode"), settings.chains // 2 or 1)
    if not mode.regular:
        return bridge(density, settings, mode)

    settings.report("Importance sampling", 0.0)
    count = points_per_batch(settings.total_draws // 2)
    points = proposal_points(density.size, count, settings.stream_seed("points"), True)
    offsets = points @ mode.factor.T
    values, undefined = checks.split_undefined(
        density(mode.position + np.stack([offsets, -offsets]))
    )
    log_weights = values - heavy_tailed_log_density(points) + np.log(np.diag(mode.factor)).sum()
    peak = log_weights.max()
    weights = np.exp(log_weights - peak)
    k, ess = checks.pareto_k(log_weights), float(weights.sum() ** 2 / (weights**2).sum())
    if not (k <= checks.MAX_PARETO_K and ess >= checks.MIN_ESS):
        fallback = bridge(density, settings, mode)
        return replace(fallback, diagnostics=fallback.diagnostics | {"pareto_k": k})

    # Far out in the proposal's tails, a NaN is only an overflow.
    near = (points**2).sum(axis=-1) < chdtri(density.size, 1e-6)
    batches = weights.mean(axis=(0, 2))
    return Estimate(
        float(peak + np.log(batches.mean())),
        batches / batches.mean() - 1,
        "importance",
        (*checks.mode_doubts(mode), *checks.undefined_doubts(int((undefined & near).sum()))),
        {"pareto_k": k, "ess": ess, "draws": weights.size},
    )
