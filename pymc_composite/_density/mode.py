"""Searches from several starts: for a likelihood's maximum, and for a posterior's modes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from pymc_composite._density.curvature import (
    STEP,
    Surface,
    height_unit,
    lower_triangular,
    step_lengths,
)
from pymc_composite._density.maximum import Maximum, maximum_near
from pymc_composite._density.optimiser import FINE, ROUGH, Iterate, Penalised, bfgs, polish
from pymc_composite._density.program import Density
from pymc_composite._density.survey import signs_of_other_modes

# Another mode matters if it may hold this share of the mass, beyond a valley this deep in logs.
RIVAL_SHARE, _VALLEY = 1e-3, 2.0
# Or, with no valley, if it is this much wider or narrower: no one step size suits both.
_UNLIKE_WIDTH = 2.0
# The most searches to add where the first has met lesser peaks and no rival.
_MORE_SEARCHES = 6
# A climb that gets this many of the prior's scales from its centre is running down a funnel.
_ASTRAY = 20
# The gain at which the curvature is measured: for a proposal, and for a result in its own right.
NEAR, EXACT = 1e-7, 1e-15


@dataclass(frozen=True)
class Mode:
    """The best point found, and a Laplace fit around it."""

    position: np.ndarray
    value: float
    factor: np.ndarray  # lower Cholesky factor of the covariance, or else the prior's scales
    peaked: bool  # the curvature is negative in every direction
    regular: bool = False  # and the density falls roughly as the fit says
    rival: float | None = None  # the log of a second mode's mass relative to this one's
    others: tuple["Mode", ...] = ()  # the rivals that are peaks
    funnel: bool = False  # whether a climb rose above any peak on its way to infinity

    @property
    def log_mass(self) -> float:
        """Laplace's approximation to the log of the integral."""
        return self.value + np.log(np.sqrt(2 * np.pi) * np.diag(self.factor)).sum()


@np.errstate(all="ignore")
def find_maximum(
    density: Density, rng: np.random.Generator | None = None, pairs: int = 1
) -> Maximum:
    """Give the highest point of a likelihood, which no prior keeps from running off."""
    ends, _ = _search(density, rng or np.random.default_rng(0), pairs, EXACT, pulled=True)
    return max(
        ends, key=lambda end: end.value + 1e-3 * height_unit(end.value) * (end.shape == "peak")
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

    The search climbs from `pairs` of points across the prior, and from those in `also_from`.
    """
    ends, scales = _search(density, rng, pairs, tolerance, pulled=False)
    for start in also_from:
        ends += _search(replace(density, start=start), rng, 0, tolerance, pulled=False)[0]
    mode, has_lesser_peaks = _best_of(density, ends, scales)
    # Where most climbs end at a lesser peak, as a mixture's do, a few can miss the best one's twin.
    for _ in range(_MORE_SEARCHES if pairs and has_lesser_peaks else 0):
        if mode.others:
            break
        ends += _search(density, rng, pairs, tolerance, pulled=False)[0]
        mode, _ = _best_of(density, ends, scales)
    return mode


def _best_of(density: Density, ends: list[Maximum], scales: np.ndarray) -> tuple[Mode, bool]:
    """Choose the mode and its rivals, and tell whether any climb ended at a lesser peak."""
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
        if mode is not best and share > np.log(RIVAL_SHARE) and lie_apart(density, best, mode):
            shares.append(share)
            if mode.peaked and all(lie_apart(density, known, mode) for known in others[1:]):
                others.append(mode)
    # A climb that got higher and found no peak has run down a funnel, or up to a wall.
    is_top = all(m.peaked or m.value < best.value + 1 for m in modes)
    regular = best.peaked and is_top and _is_bell(density, best)
    lesser = any(m.peaked and m.log_mass < best.log_mass + np.log(RIVAL_SHARE) for m in modes)
    rival = max(shares, default=None)
    floor = best.value if best.peaked else -np.inf
    astray = [m for m in modes if not m.peaked and is_astray(m.position, density.start, scales)]
    funnel = any(m.value > floor for m in astray)
    found = replace(best, regular=regular, rival=rival, others=tuple(others[1:]), funnel=funnel)
    return found, lesser


def mode_near(density: Density, position: np.ndarray, rng: np.random.Generator, pairs: int) -> Mode:
    """Give the mode above `position`, with the best one elsewhere as its rival."""
    own = find_mode(replace(density, start=position), rng, pairs=0)
    best = find_mode(density, rng, pairs)
    if own.peaked and best.peaked and lie_apart(density, own, best):
        share = best.log_mass - own.log_mass
        return replace(own, rival=share if share > np.log(RIVAL_SHARE) else None)
    return replace(own, rival=best.rival)


def finite_start(density: Density, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Give the nearest point to the initial one that has any density, and the prior's scales."""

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
    density: Density, rng: np.random.Generator, pairs: int, tolerance: float, *, pulled: bool
) -> tuple[list[Maximum], np.ndarray]:
    """Climb from the initial point, and from `pairs` of opposite points across the prior.

    With any pairs, climb also from wherever a survey around the best peak finds another rise.
    """
    start, scales = finite_start(density, rng)
    unit = min(1.0, height_unit(density.with_gradient(start)[0]))
    guess = np.diag(scales / unit**0.5)
    rough: Surface = Penalised(density, start, scales, unit) if pulled else density

    def finish(end: Iterate) -> Maximum:
        if pulled and end.gain > ROUGH**3:  # the pull stays until the rest has settled
            end, _ = polish(rough, end, ROUGH, STEP)
        return maximum_near(density, end, tolerance)

    def elsewhere(home: Maximum, starts: Iterable[np.ndarray], basis: np.ndarray) -> list[Maximum]:
        whiten = np.linalg.inv(home.basis) if home.shape == "peak" else None

        def is_home(here: Iterate) -> bool:
            if whiten is None or here.value > home.value + ROUGH * height_unit(home.value):
                return False
            offset = whiten @ (here.position - home.position)
            return offset @ offset < max(1, offset.size / 4) * height_unit(home.value)

        def may_matter(end: Iterate) -> bool:
            """Of a likelihood only the top counts, and a mirror image of home is no higher."""
            if not pulled or whiten is None:
                return True
            free, unit = Iterate.at(density, end.position, end.basis), height_unit(home.value)
            return not free.value + 3 * free.gain * unit < home.value + ROUGH * unit

        ends = (bfgs(rough, x, basis, FINE, is_home) for x in starts)
        return [finish(end) for end in ends if not is_home(end) and may_matter(end)]

    first = finish(bfgs(rough, start, guess, FINE))
    jumps = scales * rng.standard_normal((pairs, density.size))
    others = np.concatenate([start + jumps, start - jumps])
    if first.shape == "boundary":  # which may be a plateau that a peak lies short of
        others = np.vstack([others, np.where(first.culprits, start, first.position)])
    basis = first.basis if first.shape == "peak" else guess
    ends = [first, *elsewhere(first, others[np.isfinite(density(others))], basis)]
    if pairs and not pulled and (peaks := [end for end in ends if end.shape == "peak"]):
        home = peaks[0]
        signs = signs_of_other_modes(
            replace(density, start=start), home.position, home.basis, scales, rng, pairs
        )
        # In short steps, which do not leap out of a narrow mode.
        ends += elsewhere(home, signs, home.basis / 20)
    return ends, scales


def _is_bell(density: Density, mode: Mode) -> bool:
    falls = mode.value - density(mode.position + np.stack([mode.factor.T, -mode.factor.T]))
    return bool(((falls > 0.05) & (falls < 10)).all())


def is_astray(position: np.ndarray, centre: np.ndarray, scales: np.ndarray) -> bool:
    """Tell whether a climb has left the prior far behind."""
    return bool((abs(position - centre) > _ASTRAY * scales).any())


def lie_apart(density: Density, one: Mode, other: Mode) -> bool:
    """Tell whether two modes are distinct: of unlike widths, or with a valley between them."""
    if one.peaked and other.peaked:
        widths = np.linalg.svdvals(np.linalg.solve(one.factor, other.factor))
        if abs(np.log(widths)).max() > np.log(_UNLIKE_WIDTH):
            return True
    between = np.linspace(one.position, other.position, 33)
    return not density(between).min() > min(one.value, other.value) - _VALLEY
