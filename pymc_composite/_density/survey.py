"""Look along lines from a mode for what a climb cannot see: other modes, and jumps."""

import numpy as np
from scipy.stats import ortho_group

from pymc_composite._density.program import Density

# Lines run this many of the prior's scales from its centre.
_PRIOR_REACH = 3.5
# The array cells that one unit of effort may spend on rays, and the least that a point costs.
_CELLS, _CELLS_PER_POINT = 2**19, 16
# By dimension, the fewest and the most rays. The most find a mode a tenth as wide as the first.
_RAYS = {1: (2, 2), 2: (8, 96), 3: (12, 1024)}
_STEPS_ON_RAY, _STEPS_ON_AXIS, _MAX_AXES = 32, 8, 200
# In logs. NUTS shortens its steps without end to cross even a small jump.
_JUMP = 0.2


def signs_of_other_modes(
    density: Density,
    peak: np.ndarray,
    basis: np.ndarray,
    scales: np.ndarray,
    rng: np.random.Generator,
    effort: int,
) -> list[np.ndarray]:
    """Give a few points at which the density has risen again, on the way out from `peak`.

    The lines follow each axis and, in few dimensions, fan out evenly in the peak's `basis`. A
    narrow mode shows only from close by, so there the points lie closer the nearer they are.
    """
    size = density.size
    axes = np.diag(scales)[rng.permutation(size)[:_MAX_AXES]]
    axes = np.vstack([axes, -axes])
    steps = np.arange(1, _STEPS_ON_AXIS + 1) / _STEPS_ON_AXIS
    bundles = [(axes, np.outer(np.maximum(_room(density, peak, axes, scales), 1), steps))]
    if size in _RAYS:
        affordable = effort * _CELLS // max(density.cells, _CELLS_PER_POINT) // _STEPS_ON_RAY
        rays = _even_directions(size, int(np.clip(affordable, *_RAYS[size])), rng) @ basis.T
        reach = np.maximum(_room(density, peak, rays, scales), 10)
        bundles.append((rays, np.geomspace(0.5, reach, _STEPS_ON_RAY * (1 + (size == 1))).T))
    crests = [_crests(density, peak, *bundle) for bundle in bundles]
    points, heights, rises = map(np.concatenate, zip(*crests, strict=True))

    # The highest may all lie on the first mode's own curved ridge, so the steepest count too.
    chosen: list[np.ndarray] = []
    offsets, left = np.linalg.solve(basis, (points - peak).T).T, np.ones(len(points), dtype=bool)
    while left.any() and len(chosen) < 2 * (effort + 1):
        best = np.flatnonzero(left)[(rises if len(chosen) % 2 else heights)[left].argmax()]
        chosen.append(points[best])
        left &= np.linalg.norm(offsets - offsets[best], axis=1) > np.linalg.norm(offsets[best]) / 3
    return chosen


def has_jumps(density: Density, centre: np.ndarray, basis: np.ndarray) -> bool:
    """Tell whether the density jumps between finite values near `centre`, as at a change point."""
    directions = np.random.default_rng(0).standard_normal((min(density.size, 4), density.size))
    moves = directions @ basis.T / np.sqrt((directions**2).mean(axis=1, keepdims=True))
    along = np.tile(np.linspace(-2, 2, 64), (len(moves), 1))
    floor = density(centre) - 50 - 2 * density.size
    # Third differences leave little of anything smooth, and nothing once the steps are small.
    for _ in range(4):
        values = density(centre + along[..., None] * moves[:, None])
        breaks = np.nan_to_num(abs(np.diff(np.where(values > floor, values, np.nan), 3)), posinf=0)
        if not (breaks > _JUMP).any():
            return False
        lines, at = np.arange(len(moves)), breaks.argmax(axis=1)
        along = np.linspace(along[lines, at], along[lines, at + 3], 64).T
    return True


def _room(density: Density, peak: np.ndarray, moves: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Give the multiple of each move that takes `peak` to the far side of the prior."""
    far_side = density.start + np.sign(moves) * _PRIOR_REACH * scales
    return np.where(moves == 0, np.inf, (far_side - peak) / moves).min(axis=1)


def _even_directions(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    if size == 1:
        return np.array([[1.0], [-1.0]])
    share = (np.arange(count) + 0.5) / count
    if size == 2:
        columns = [np.cos(2 * np.pi * share), np.sin(2 * np.pi * share)]
    else:  # a Fibonacci spiral
        angle, radius = np.pi * (3 - 5**0.5) * np.arange(count), 2 * np.sqrt(share * (1 - share))
        columns = [radius * np.cos(angle), radius * np.sin(angle), 2 * share - 1]
    return np.transpose(columns) @ ortho_group.rvs(size, random_state=rng)


def _crests(
    density: Density, peak: np.ndarray, moves: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give each local maximum along the lines, its height, and its rise from the point before."""
    points = peak + lengths[..., None] * moves[:, None]
    values = density(np.vstack([peak, points.reshape(-1, len(peak))]))
    values = np.where(values < np.inf, values, -np.inf)
    heights = values[1:].reshape(lengths.shape)
    rises = np.diff(heights, prepend=values[0])
    crest = (rises > 1e-3 + 1e-9 * abs(heights)) & ~(np.diff(heights, append=-np.inf) > 0)
    return points[crest], heights[crest], rises[crest]
