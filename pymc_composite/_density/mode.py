"""Find the maximum of a likelihood, or the main mode of a posterior, from several starts.

A local search runs from the initial point, and from pairs of opposite points drawn at the prior's
scale. Of a likelihood, the highest end point is kept. Of a posterior, it is the peak with most mass
under Laplace's approximation,

    log mass = log p(mode) + (d / 2) log 2π + log det L,

where LLᵀ is the inverse curvature in d dimensions. Other peaks that may hold at least `RIVAL_SHARE`
of that mass are reported as *rivals*, because an integral around one mode misses them with no sign
of it.

Random starts seldom land near a narrow mode, so the density is also scanned along lines out of the
first peak, and searches start wherever it rises again. A similar scan, `has_jumps`, detects
discontinuities, which stall NUTS.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import ortho_group

from pymc_composite._density.curvature import (
    STEP,
    Differentiable,
    lower_triangular,
    step_lengths,
    value_scale,
)
from pymc_composite._density.optimiser import (
    FINE,
    ROUGH,
    Iterate,
    Maximum,
    Penalised,
    bfgs,
    maximum_near,
    polish,
)
from pymc_composite._density.program import Density

# Another mode is a rival if it may hold this share of the main one's mass, and the log density
# between them dips by this much.
RIVAL_SHARE, _MIN_VALLEY_DEPTH = 1e-3, 2.0
# With no such valley, modes are still distinct if their widths differ by more than this factor,
# since no one step size of NUTS suits both.
_MAX_WIDTH_RATIO = 2.0
# The most repeats of the whole search, if it has found negligible peaks but no rival.
_MORE_SEARCHES = 6
# A search that goes this many of the prior's scales from its centre has entered a funnel.
_FAR_FROM_PRIOR = 20
# Tolerances for the Newton decrement: enough for a proposal, and enough for a reported result.
NEAR, EXACT = 1e-7, 1e-15

# Lines run this many of the prior's scales from its centre.
_PRIOR_REACH = 3.5
# The budget for rays, in array elements per unit of `effort`, and the least that one point costs.
_CELLS, _CELLS_PER_POINT = 2**19, 16
# The fewest and the most rays, by dimension. The most can find a mode a tenth as wide as the first.
_RAYS = {1: (2, 2), 2: (8, 96), 3: (12, 1024)}
_STEPS_ON_RAY, _STEPS_ON_AXIS, _MAX_AXES = 32, 8, 200
# The least jump of the log density that counts. NUTS shortens its steps without end to cross one.
_JUMP = 0.2


@dataclass(frozen=True)
class Mode:
    """The best point found, Laplace's approximation there, and what else the search met."""

    position: np.ndarray
    value: float
    factor: np.ndarray  # lower Cholesky factor of the covariance, or else the prior's scales
    peaked: bool  # the Hessian is negative definite
    regular: bool = False  # it is a peak, and the density around it is roughly normal
    rival: float | None = None  # the log of a second mode's mass relative to this one's
    others: tuple["Mode", ...] = ()  # the rivals that are peaks
    funnel: bool = False  # a search rose above every peak on its way to infinity

    @property
    def log_mass(self) -> float:
        """Laplace's approximation to the log of the integral."""
        return self.value + np.log(np.sqrt(2 * np.pi) * np.diag(self.factor)).sum()


@np.errstate(all="ignore")
def find_maximum(
    density: Density, rng: np.random.Generator | None = None, pairs: int = 1
) -> Maximum:
    """Find the highest point of a likelihood, from the initial point and `pairs` of others.

    No prior keeps the search from drifting along a plateau, so its first stage is `Penalised`.
    """
    ends, _ = _search(density, rng or np.random.default_rng(0), pairs, EXACT, penalised=True)
    return max(
        ends, key=lambda end: end.value + 1e-3 * value_scale(end.value) * (end.shape == "peak")
    )


@np.errstate(all="ignore")
def find_mode(
    density: Density,
    rng: np.random.Generator,
    pairs: int = 1,
    tolerance: float = NEAR,
    also_from: Iterable[np.ndarray] = (),
) -> Mode:
    """Find the mode of a posterior that has most mass around it, and any that rival it.

    Searches start from the initial point, from `pairs` of opposite points at the prior's scale, and
    from the points in `also_from`.
    """
    ends, scales = _search(density, rng, pairs, tolerance, penalised=False)
    for start in also_from:
        ends += _search(replace(density, start=start), rng, 0, tolerance, penalised=False)[0]
    mode, has_lesser_peaks = _best_of(density, ends, scales)
    # In a mixture most searches end at minor peaks, so a few can miss the best one's twin.
    for _ in range(_MORE_SEARCHES if pairs and has_lesser_peaks else 0):
        if mode.others:
            break
        ends += _search(density, rng, pairs, tolerance, penalised=False)[0]
        mode, _ = _best_of(density, ends, scales)
    return mode


def _best_of(density: Density, ends: list[Maximum], scales: np.ndarray) -> tuple[Mode, bool]:
    """Choose the mode and its rivals, and tell whether any search ended at a negligible peak."""
    modes = [
        Mode(end.position, end.value, lower_triangular(end.basis), True)
        if end.shape == "peak"
        else Mode(end.position, end.value, np.diag(scales), False)
        for end in ends
    ]
    best = max(modes, key=lambda m: (m.peaked, m.log_mass if m.peaked else m.value))
    shares, others = [], [best]
    for mode in modes:
        share = mode.log_mass - best.log_mass if mode.peaked else mode.value - best.value
        if mode is not best and share > np.log(RIVAL_SHARE) and are_distinct(density, best, mode):
            shares.append(share)
            if mode.peaked and all(are_distinct(density, known, mode) for known in others[1:]):
                others.append(mode)
    # A search that got higher but found no peak has entered a funnel, or met the support's edge.
    is_top = all(m.peaked or m.value < best.value + 1 for m in modes)
    regular = best.peaked and is_top and _is_roughly_normal(density, best)
    lesser = any(m.peaked and m.log_mass < best.log_mass + np.log(RIVAL_SHARE) for m in modes)
    rival = max(shares, default=None)
    floor = best.value if best.peaked else -np.inf
    far_away = [
        m for m in modes if not m.peaked and is_far_from_prior(m.position, density.start, scales)
    ]
    funnel = any(m.value > floor for m in far_away)
    found = replace(best, regular=regular, rival=rival, others=tuple(others[1:]), funnel=funnel)
    return found, lesser


def mode_near(density: Density, position: np.ndarray, rng: np.random.Generator, pairs: int) -> Mode:
    """Find the mode uphill of `position`, and record the best one elsewhere as its rival."""
    own = find_mode(replace(density, start=position), rng, pairs=0)
    best = find_mode(density, rng, pairs)
    if own.peaked and best.peaked and are_distinct(density, own, best):
        share = best.log_mass - own.log_mass
        return replace(own, rival=share if share > np.log(RIVAL_SHARE) else None)
    return replace(own, rival=best.rival)


def finite_start(density: Density, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Find a point of finite density at or near the initial one, and the prior's scales there."""

    def with_scales(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return point, step_lengths(density.log_prior, point, np.eye(density.size), fall=0.5)

    start, scales = with_scales(density.start)
    if np.isfinite(at_start := density(start)):
        return start, scales
    for reach in 2.0 ** np.arange(-2, 8):
        points = start + reach * scales * rng.standard_normal((256, density.size))
        values = density(points)
        if np.isfinite(values).any():
            return with_scales(points[np.argmax(np.where(np.isfinite(values), values, -np.inf))])
    raise ValueError(
        f"The log density is {at_start} at the initial point, and is not finite at any point tried "
        "around it. Check the parameters and the data with `model.debug()`, or give `initvals`."
    )


def _search(
    density: Density, rng: np.random.Generator, pairs: int, tolerance: float, *, penalised: bool
) -> tuple[list[Maximum], np.ndarray]:
    """Run local searches from the initial point, and from `pairs` of opposite points.

    For a posterior, and with any pairs, more start from `starts_for_other_modes`. A search that
    returns to the known peak is cut short and dropped. Returns the end points, and the prior's
    scales.
    """
    start, scales = finite_start(density, rng)
    unit = min(1.0, value_scale(density.with_gradient(start)[0]))
    guess = np.diag(scales / unit**0.5)
    rough: Differentiable = Penalised(density, start, scales, unit) if penalised else density

    def finish(end: Iterate) -> Maximum:
        if penalised and end.decrement > ROUGH**3:  # converge with the penalty before removing it
            end, _ = polish(rough, end, ROUGH, STEP)
        return maximum_near(density, end, tolerance)

    def search_elsewhere(
        known_peak: Maximum, starts: Iterable[np.ndarray], basis: np.ndarray
    ) -> list[Maximum]:
        whiten = np.linalg.inv(known_peak.basis) if known_peak.shape == "peak" else None

        def is_at_known_peak(here: Iterate) -> bool:
            if whiten is None or here.value > known_peak.value + ROUGH * value_scale(
                known_peak.value
            ):
                return False
            offset = whiten @ (here.position - known_peak.position)
            return offset @ offset < max(1, offset.size / 4) * value_scale(known_peak.value)

        def may_matter(end: Iterate) -> bool:
            """Tell whether to go on. A likelihood's search matters only if it may end higher."""
            if not penalised or whiten is None:
                return True
            free, unit = Iterate.at(density, end.position, end.basis), value_scale(known_peak.value)
            return not free.value + 3 * free.decrement * unit < known_peak.value + ROUGH * unit

        ends = (bfgs(rough, x, basis, FINE, is_at_known_peak) for x in starts)
        return [finish(end) for end in ends if not is_at_known_peak(end) and may_matter(end)]

    first = finish(bfgs(rough, start, guess, FINE))
    jumps = scales * rng.standard_normal((pairs, density.size))
    others = np.concatenate([start + jumps, start - jumps])
    if first.shape == "boundary":  # it may have overshot a peak onto a plateau, so start again
        others = np.vstack([others, np.where(first.culprits, start, first.position)])
    basis = first.basis if first.shape == "peak" else guess
    ends = [first, *search_elsewhere(first, others[np.isfinite(density(others))], basis)]
    if pairs and not penalised and (peaks := [end for end in ends if end.shape == "peak"]):
        known_peak = peaks[0]
        more_starts = starts_for_other_modes(
            replace(density, start=start), known_peak.position, known_peak.basis, scales, rng, pairs
        )
        # A small basis gives short steps, which stay inside a narrow mode.
        ends += search_elsewhere(known_peak, more_starts, known_peak.basis / 20)
    return ends, scales


def _is_roughly_normal(density: Density, mode: Mode) -> bool:
    """Tell whether the log density drops by roughly 0.5 one standard deviation from the mode."""
    drops = mode.value - density(mode.position + np.stack([mode.factor.T, -mode.factor.T]))
    return bool(((drops > 0.05) & (drops < 10)).all())


def is_far_from_prior(position: np.ndarray, centre: np.ndarray, scales: np.ndarray) -> bool:
    """Tell whether a point is so far from the prior's centre that it suggests a funnel."""
    return bool((abs(position - centre) > _FAR_FROM_PRIOR * scales).any())


def are_distinct(density: Density, one: Mode, other: Mode) -> bool:
    """Tell whether two modes differ in width, or have a valley between them."""
    if one.peaked and other.peaked:
        widths = np.linalg.svdvals(np.linalg.solve(one.factor, other.factor))
        if abs(np.log(widths)).max() > np.log(_MAX_WIDTH_RATIO):
            return True
    between = np.linspace(one.position, other.position, 33)
    return not density(between).min() > min(one.value, other.value) - _MIN_VALLEY_DEPTH


def starts_for_other_modes(
    density: Density,
    peak: np.ndarray,
    basis: np.ndarray,
    scales: np.ndarray,
    rng: np.random.Generator,
    effort: int,
) -> list[np.ndarray]:
    """Scan lines out of `peak`, and return a few points at which the density rises again.

    The lines follow each coordinate axis. In up to three dimensions, rays also fan out evenly in
    the peak's `basis`. Points on a ray are spaced geometrically, so the scan is finest near the
    peak.
    """
    size = density.size
    axes = np.diag(scales)[rng.permutation(size)[:_MAX_AXES]]
    axes = np.vstack([axes, -axes])
    steps = np.arange(1, _STEPS_ON_AXIS + 1) / _STEPS_ON_AXIS
    bundles = [
        (axes, np.outer(np.maximum(_distance_across_prior(density, peak, axes, scales), 1), steps))
    ]
    if size in _RAYS:
        affordable = effort * _CELLS // max(density.cells, _CELLS_PER_POINT) // _STEPS_ON_RAY
        rays = _even_directions(size, int(np.clip(affordable, *_RAYS[size])), rng) @ basis.T
        reach = np.maximum(_distance_across_prior(density, peak, rays, scales), 10)
        bundles.append((rays, np.geomspace(0.5, reach, _STEPS_ON_RAY * (1 + (size == 1))).T))
    maxima = [_maxima_along_lines(density, peak, *bundle) for bundle in bundles]
    points, values, rises = map(np.concatenate, zip(*maxima, strict=True))

    # The highest may all lie on the first mode's own curved ridge, so the steepest count too.
    chosen: list[np.ndarray] = []
    offsets, left = np.linalg.solve(basis, (points - peak).T).T, np.ones(len(points), dtype=bool)
    while left.any() and len(chosen) < 2 * (effort + 1):
        best = np.flatnonzero(left)[(rises if len(chosen) % 2 else values)[left].argmax()]
        chosen.append(points[best])
        left &= np.linalg.norm(offsets - offsets[best], axis=1) > np.linalg.norm(offsets[best]) / 3
    return chosen


def has_jumps(density: Density, centre: np.ndarray, basis: np.ndarray) -> bool:
    """Tell whether the density jumps between finite values near `centre`, as at a change point.

    Along a few random lines, the scan zooms in on the largest third difference. That of a smooth
    function vanishes as the spacing shrinks, and that of a jump does not.
    """
    directions = np.random.default_rng(0).standard_normal((min(density.size, 4), density.size))
    moves = directions @ basis.T / np.sqrt((directions**2).mean(axis=1, keepdims=True))
    along = np.tile(np.linspace(-2, 2, 64), (len(moves), 1))
    floor = density(centre) - 50 - 2 * density.size
    for _ in range(4):
        values = density(centre + along[..., None] * moves[:, None])
        breaks = np.nan_to_num(abs(np.diff(np.where(values > floor, values, np.nan), 3)), posinf=0)
        if not (breaks > _JUMP).any():
            return False
        lines, at = np.arange(len(moves)), breaks.argmax(axis=1)
        along = np.linspace(along[lines, at], along[lines, at + 3], 64).T
    return True


def _distance_across_prior(
    density: Density, peak: np.ndarray, moves: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Compute the multiple of each move that takes `peak` to the far side of the prior."""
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


def _maxima_along_lines(
    density: Density, peak: np.ndarray, moves: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each local maximum on the lines, its value, and its rise from the point before."""
    points = peak + lengths[..., None] * moves[:, None]
    values = density(np.vstack([peak, points.reshape(-1, len(peak))]))
    values = np.where(values < np.inf, values, -np.inf)
    on_lines = values[1:].reshape(lengths.shape)
    rises = np.diff(on_lines, prepend=values[0])
    is_maximum = (rises > 1e-3 + 1e-9 * abs(on_lines)) & ~(np.diff(on_lines, append=-np.inf) > 0)
    return points[is_maximum], on_lines[is_maximum], rises[is_maximum]
