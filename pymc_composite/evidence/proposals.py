"""Proposal distributions for the estimators of the evidence: their points and log densities.

The bridge uses a standard normal. Importance sampling and SMC use a multivariate t, whose heavy
tails keep the weights bounded for most posteriors. Points for the first two are scrambled Sobol
sequences, which give a smaller error than independent points. One such sequence says nothing of its
own error, so there is an independently scrambled one for each batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import special, stats

from pymc_composite._density import remembered
from pymc_composite.evidence.estimate import BATCHES

TAIL_DEGREES = 5


def points_per_batch(total: int) -> int:
    """Round up to a power of 2, at which Sobol points are balanced."""
    return 2 ** int(np.ceil(np.log2(max(total / BATCHES, 2))))


def proposal_points(size: int, count: int, seed: int, heavy_tailed: bool) -> np.ndarray:
    """Generate standard normal or multivariate t points, of shape ``(BATCHES, count, size)``."""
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
    """Evaluate the standard normal log density of points along the last axis."""
    return -0.5 * ((points**2).sum(axis=-1) + points.shape[-1] * np.log(2 * np.pi))


def heavy_tailed_log_density(points: np.ndarray) -> np.ndarray:
    """Evaluate the standard multivariate t log density of points along the last axis."""
    size, nu = points.shape[-1], TAIL_DEGREES
    constant = special.gammaln((nu + size) / 2) - special.gammaln(nu / 2)
    constant -= size / 2 * np.log(nu * np.pi)
    return constant - (nu + size) / 2 * np.log1p((points**2).sum(axis=-1) / nu)


@dataclass(frozen=True)
class HeavyTailedMixture:
    """A mixture of multivariate t distributions, each given by a centre and a Cholesky factor.

    If there are several, the first has half the mass, and the others share the rest equally.
    """

    parts: Sequence[tuple[np.ndarray, np.ndarray]]

    @property
    def shares(self) -> np.ndarray:
        """The mass of each part."""
        shares = np.array([max(len(self.parts) - 1, 1), *[1] * (len(self.parts) - 1)])
        return shares / shares.sum()

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Draw independent points, with their coordinates along a new last axis."""
        (centre, factor), *others = self.parts
        normal = rng.standard_normal((*shape, len(centre)))
        standard = normal / np.sqrt(rng.chisquare(TAIL_DEGREES, (*shape, 1)) / TAIL_DEGREES)
        points = centre + standard @ factor.T
        chosen = rng.choice(len(self.parts), shape, p=self.shares) if others else 0
        for i, (centre, factor) in enumerate(others, 1):
            points[chosen == i] = centre + standard[chosen == i] @ factor.T
        return points

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the log density of points along the last axis."""
        terms = [
            heavy_tailed_log_density((points - centre) @ np.linalg.inv(factor).T)
            + (np.log(share) - np.log(np.diag(factor)).sum())
            for share, (centre, factor) in zip(self.shares, self.parts, strict=True)
        ]
        return reduce(np.logaddexp, terms)
