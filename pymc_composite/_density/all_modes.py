"""Find all the modes of a posterior that matter, given a few of them.

A mixture of K components has K! modes of equal mass, and an integral that misses some is too low
with no sign of it. Random restarts alone would take too long to find them all. But two such modes
reveal a symmetry: the coordinates of one are those of the other, permuted and perhaps negated. So
local searches start from the image of each mode under each symmetry seen so far, and from random
points until those lead to nothing new. A symmetry only suggests where to start, so it need be
neither exact nor complete.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_composite._density.curvature import lower_triangular
from pymc_composite._density.mode import NEAR, RIVAL_SHARE, Mode, are_distinct, is_far_from_prior
from pymc_composite._density.optimiser import FINE, Iterate, bfgs, maximum_near
from pymc_composite._density.program import Density

MAX_MODES, MAX_RESTARTS = 256, 200
# Random restarts end when this many in a row, per mode that they found, have led to known modes.
_REPEATS_PER_MODE = 5
# Coordinates match within this many standard deviations, and log densities within this much.
_MATCH_TOLERANCE = 0.02


@np.errstate(all="ignore")
def all_modes(
    density: Density, mode: Mode, centre: np.ndarray, scales: np.ndarray, rng: np.random.Generator
) -> tuple[list[Mode], bool]:
    """Find the peaks that rival `mode`, from random starts with this `centre` and these `scales`.

    Returns them, `mode` included, and whether new ones had stopped turning up.
    """
    search = _ModeSearch(density, mode, centre, scales)
    distinct = sum(search.add(other) for other in mode.others) + 1
    repeats = last_new = 0
    for restart in range(MAX_RESTARTS):
        search.follow_symmetries()
        if repeats >= _REPEATS_PER_MODE * distinct:
            return search.peaks, True
        known = len(search.peaks)
        end = search.search_from(centre + scales * rng.standard_normal(density.size), mode.factor)
        if len(search.peaks) > known:
            distinct, repeats, last_new = distinct + 1, 0, restart
        elif end:
            repeats += 1
    return search.peaks, last_new < MAX_RESTARTS / 2


@dataclass(frozen=True)
class _Symmetry:
    """A signed permutation: each `matched` coordinate takes its source's value times its sign."""

    sources: np.ndarray
    signs: np.ndarray
    matched: np.ndarray

    @classmethod
    def between(cls, one: Mode, other: Mode) -> Self:
        size, widths = len(one.position), _widths(other)[:, None]
        gaps = abs(other.position[:, None] - np.concatenate([one.position, -one.position])) / widths
        gaps += abs(np.log(np.tile(_widths(one), 2) / widths))
        nearest, matched = gaps.argmin(axis=1), gaps.min(axis=1) < _MATCH_TOLERANCE
        sources = np.where(matched, nearest % size, np.arange(size))
        return cls(sources, np.where(matched & (nearest >= size), -1, 1), matched)


class _ModeSearch:
    """The peaks found so far, and the images of them that are still to be tried."""

    def __init__(
        self, density: Density, mode: Mode, centre: np.ndarray, scales: np.ndarray
    ) -> None:
        self.density, self.centre, self.scales, self.peaks = density, centre, scales, [mode]
        self.positions, self.whiteners = mode.position[None], np.linalg.inv(mode.factor)[None]
        self.widths = _widths(mode)[None]
        self.symmetries: list[_Symmetry] = []
        self.pending: list[tuple[_Symmetry, Mode]] = []

    def add(self, peak: Mode, is_image: bool = False) -> bool:
        """Keep `peak`, and any symmetry that it shows, unless it is known already."""
        nearest = self.peaks[int(self._squared_distances(peak.position).argmin())]
        if not are_distinct(self.density, nearest, peak):
            return False
        if len(self.peaks) == MAX_MODES:
            raise ValueError(
                f"The posterior has over {MAX_MODES} modes, too many to weigh. If they are one "
                "mixture with its labels switched, give the components' means an ordered transform."
            )
        twin = next(
            (known for known in self.peaks if abs(known.value - peak.value) < _MATCH_TOLERANCE),
            None,
        )
        if twin is not None and not is_image:
            self.symmetries.append(_Symmetry.between(twin, peak))
            self.pending += [(self.symmetries[-1], known) for known in self.peaks]
        self.pending += [(symmetry, peak) for symmetry in self.symmetries]
        self.peaks.append(peak)
        self.positions = np.vstack([self.positions, peak.position])
        self.whiteners = np.concatenate([self.whiteners, np.linalg.inv(peak.factor)[None]])
        self.widths = np.vstack([self.widths, _widths(peak)])
        return True

    def follow_symmetries(self) -> None:
        while self.pending:
            symmetry, peak = self.pending.pop()
            image = symmetry.signs * peak.position[symmetry.sources]
            gaps = (abs(image - self.positions) / self.widths)[:, symmetry.matched]
            if not (gaps < 0.5).all(axis=1).any():
                self.search_from(image, np.diag(_widths(peak)[symmetry.sources]), is_image=True)

    def search_from(self, start: np.ndarray, basis: np.ndarray, is_image: bool = False) -> bool:
        """Search from `start`, and tell whether it led to a peak that matters, new or known."""

        def is_known(here: Iterate) -> bool:
            return self._squared_distances(here.position).min() < max(1, self.density.size / 4)

        def may_stop(here: Iterate) -> bool:
            return is_known(here) or is_far_from_prior(here.position, self.centre, self.scales)

        if not np.isfinite(self.density(start)):
            return False
        end = bfgs(self.density, start, basis, FINE, may_stop)
        if may_stop(end):
            return is_known(end)
        top = maximum_near(self.density, end, NEAR)
        if top.shape != "peak":
            return False
        peak = Mode(top.position, top.value, lower_triangular(top.basis), True)
        if peak.log_mass < max(known.log_mass for known in self.peaks) + np.log(RIVAL_SHARE):
            return False
        self.add(peak, is_image)
        return True

    def _squared_distances(self, position: np.ndarray) -> np.ndarray:
        return (np.einsum("kij,kj->ki", self.whiteners, position - self.positions) ** 2).sum(axis=1)


def _widths(mode: Mode) -> np.ndarray:
    return np.linalg.norm(mode.factor, axis=1)
