"""The mode of a density, the curvature there, and whether it is the only one that matters."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_composite.density.optimise import Climb, climb
from pymc_composite.density.program import Density

_ROUGH, _FINE = 1e-2, 1e-10
# Another mode matters if it may hold this share of the mass, beyond a valley this deep in logs.
_RIVAL_SHARE, _VALLEY = 1e-3, 2.0


@dataclass(frozen=True)
class Mode:
    """The best point found, and a Laplace fit around it."""

    position: np.ndarray
    value: float
    factor: np.ndarray  # lower Cholesky factor of the covariance, or else the prior's scales
    converged: bool
    peaked: bool  # the curvature is negative in every direction
    regular: bool = False  # and the density falls roughly as the fit says
    rival: float | None = None  # the log of a second mode's mass relative to this one's

    @property
    def log_mass(self) -> float:
        """Laplace's approximation to the log of the integral."""
        return self.value + np.log(np.sqrt(2 * np.pi) * np.diag(self.factor)).sum()


def find_mode(
    density: Density, rng: np.random.Generator, pairs: int = 1, *, by_mass: bool = True
) -> Mode:
    """Climb from the initial point, and from `pairs` of opposite points across the prior.

    The best mode is the one with most mass around it, or else simply the highest.
    """
    start = finite_start(density, rng)
    scales = prior_scales(density, start)
    first = _polish(density, climb(density, start, np.diag(scales**2), _ROUGH), scales)
    modes = [first]
    whiten = np.linalg.inv(first.factor)

    def is_home(position: np.ndarray) -> bool:
        offset = whiten @ (position - first.position)
        return first.peaked and offset @ offset < max(1, offset.size / 4)

    jumps = scales * rng.standard_normal((pairs, density.size))
    others = np.concatenate([start + jumps, start - jumps])
    for other in others[np.isfinite(density(others))]:
        end = climb(density, other, first.factor @ first.factor.T, _ROUGH, is_home)
        if not is_home(end.position):
            modes.append(_polish(density, end, scales))

    if not by_mass:
        return max(modes, key=lambda m: m.value + 1e-6 * m.converged)
    best = max(modes, key=lambda m: (m.peaked, m.log_mass if m.peaked else m.value))
    shares = [
        m.log_mass - best.log_mass if m.peaked and best.peaked else m.value - best.value
        for m in modes
        if m is not best and _lie_apart(density, best, m)
    ]
    rival = max((share for share in shares if share > np.log(_RIVAL_SHARE)), default=None)
    # A climb that got higher and found no peak has run down a funnel, or up to a wall.
    is_top = all(m.peaked or m.value < best.value + 1 for m in modes)
    return replace(best, regular=best.peaked and is_top and _is_bell(density, best), rival=rival)


def mode_near(density: Density, position: np.ndarray, rng: np.random.Generator, pairs: int) -> Mode:
    """Give the mode above `position`, with the best one elsewhere as its rival."""
    own = find_mode(replace(density, start=position), rng, pairs=0)
    best = find_mode(density, rng, pairs)
    if own.peaked and best.peaked and _lie_apart(density, own, best):
        share = best.log_mass - own.log_mass
        return replace(own, rival=share if share > np.log(_RIVAL_SHARE) else None)
    return replace(own, rival=best.rival)


def finite_start(density: Density, rng: np.random.Generator) -> np.ndarray:
    """Give the initial point, or the nearest point found at which the density is positive."""
    at_start = density(density.start)
    if np.isfinite(at_start):
        return density.start
    scales = prior_scales(density, density.start)
    for reach in 2.0 ** np.arange(-2, 8):
        points = density.start + reach * scales * rng.standard_normal((256, density.size))
        values = density(points)
        if np.isfinite(values).any():
            return points[np.argmax(np.where(np.isfinite(values), values, -np.inf))]
    raise ValueError(
        f"The log density is {at_start} at the initial point, and is not finite at any point "
        "tried around it. Check the parameters and the data with `model.debug()`, or set `initval`."
    )


def prior_scales(density: Density, centre: np.ndarray) -> np.ndarray:
    """Find about how far each coordinate can move before the prior falls by a half in logs."""
    scales = np.ones(density.size)
    level = density.log_prior(centre)
    pending = np.arange(density.size if np.isfinite(level) else 0)
    for _ in range(12):
        if not pending.size:
            break
        steps = np.zeros((pending.size, density.size))
        steps[np.arange(pending.size), pending] = scales[pending]
        fall = abs(level - density.log_prior(np.stack([centre + steps, centre - steps])).mean(0))
        fall = np.where(np.isnan(fall), np.inf, fall)
        # A flat prior has no scale to find.
        wrong = (fall > 2) | ((fall > 0) & (fall < 0.125))
        pending = pending[wrong]
        scales[pending] *= np.clip(np.sqrt(0.5 / fall[wrong]), 0.1, 30)
    return scales


def _polish(density: Density, end: Climb, scales: np.ndarray) -> Mode:
    """Alternate measuring the curvature with climbing by it, until the two agree."""
    try:
        factor = np.linalg.cholesky(end.covariance)
    except np.linalg.LinAlgError:
        factor = np.diag(scales)
    for _ in range(6):
        measured = _covariance_factor(density, end.position, factor)
        if measured is None:
            end = climb(density, end.position, end.covariance, _FINE)
            return Mode(end.position, end.value, np.diag(scales), abs(end.gain) < 1e-6, False)
        mismatch = abs(np.log(np.diag(measured) / np.diag(factor))).max()
        before, factor = end.value, measured
        end = climb(density, end.position, factor @ factor.T, _FINE)
        if end.value - before < _FINE**0.75 and mismatch < 2:
            break
    converged = abs(end.gain) < 1e-6
    return Mode(end.position, end.value, factor, converged, converged)


def _covariance_factor(density: Density, at: np.ndarray, guess: np.ndarray) -> np.ndarray | None:
    """Difference the gradient along the axes of `guess`; give None where there is no peak."""
    reach = 1e-3
    steps = np.ascontiguousarray(reach * guess.T)
    slopes = [density.with_gradient(at - s)[1] - density.with_gradient(at + s)[1] for s in steps]
    curvature = np.array(slopes) @ guess / (2 * reach)
    if not np.isfinite(curvature).all():
        return None
    try:
        # Factoring in reverse order makes the product below lower triangular.
        upper = np.linalg.cholesky((curvature + curvature.T)[::-1, ::-1] / 2)[::-1, ::-1]
    except np.linalg.LinAlgError:
        return None
    return guess @ np.linalg.inv(upper).T


def _is_bell(density: Density, mode: Mode) -> bool:
    falls = mode.value - density(mode.position + np.stack([mode.factor.T, -mode.factor.T]))
    return bool(((falls > 0.05) & (falls < 10)).all())


def _lie_apart(density: Density, one: Mode, other: Mode) -> bool:
    between = np.linspace(one.position, other.position, 33)
    return not density(between).min() > min(one.value, other.value) - _VALLEY
