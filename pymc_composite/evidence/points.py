"""Scrambled Sobol points, in independent batches so that they carry an error."""

import numpy as np
from scipy import special, stats

from pymc_composite.engine import remembered
from pymc_composite.evidence.estimate import BATCHES

TAIL_DEGREES = 5


def points_per_batch(total: int) -> int:
    """Round up to a power of 2, at which Sobol points are balanced."""
    return 2 ** int(np.ceil(np.log2(max(total / BATCHES, 2))))


def proposal_points(size: int, count: int, seed: int, heavy_tailed: bool) -> np.ndarray:
    """Give standard normal or multivariate t points, of shape ``(BATCHES, count, size)``."""
    key = size, count, seed, heavy_tailed  # every sub-model of a run asks for the same
    return remembered(key, lambda: _sobol_points(*key), 8 * BATCHES * count * size)


def _sobol_points(size: int, count: int, seed: int, heavy_tailed: bool) -> np.ndarray:
    rng = np.random.default_rng(seed)
    engines = (stats.qmc.Sobol(size + 1, rng=child) for child in rng.spawn(BATCHES))
    # Half a cell keeps the points off 0, where the quantiles are infinite.
    uniform = np.stack([engine.random(count) for engine in engines]) + 2.0**-31
    normal = special.ndtri(uniform[..., 1:])
    if not heavy_tailed:
        return normal
    # The weights vary most with the radius, so it takes Sobol's first and best coordinate.
    radius = np.sqrt(size * stats.f.ppf(uniform[..., :1], size, TAIL_DEGREES))
    return radius * normal / np.linalg.norm(normal, axis=-1, keepdims=True)


def normal_log_density(points: np.ndarray) -> np.ndarray:
    """Give the standard normal log density along the last axis."""
    return -0.5 * ((points**2).sum(axis=-1) + points.shape[-1] * np.log(2 * np.pi))


def heavy_tailed_log_density(points: np.ndarray) -> np.ndarray:
    """Give the standard multivariate t log density along the last axis."""
    size, nu = points.shape[-1], TAIL_DEGREES
    constant = special.gammaln((nu + size) / 2) - special.gammaln(nu / 2)
    constant -= size / 2 * np.log(nu * np.pi)
    return constant - (nu + size) / 2 * np.log1p((points**2).sum(axis=-1) / nu)
