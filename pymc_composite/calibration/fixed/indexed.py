"""Recognise effects by index, of which each unit reads at most one element, and differentiate them.

They are found from the values of the likelihood and not from its graph, so ``a[firm]``,
``a[firm, year]``, ``a[:, None]`` and ``slope[firm] * x`` all look alike. Since no unit reads two
elements, one pass over the data that moves them all gives every unit's derivative in its own. Their
block of H is diagonal, and that between two such variables is sparse.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from pymc_composite.calibration.units import Units

FEWEST_LEVELS = 3
# Second differences are aimed at this share of the terms, between rounding and truncation.
_SECOND_DIFFERENCE = 1e-5
# An element with this share of the mean curvature has gone to infinity, or has no data.
_NO_CURVATURE = 1e-13
# Two sets of effects share a constant, so H is singular without a ridge.
_RIDGE = 1e-6


@dataclass(frozen=True)
class IndexedEffects:
    """One variable, and which of its elements each unit reads."""

    name: str
    columns: np.ndarray  # where it lies in a position
    element: np.ndarray  # for each unit; `len(columns)` if the unit reads none

    @classmethod
    def find(cls, units: Units, name: str, at: np.ndarray, terms: np.ndarray) -> Self | None:
        """Read each unit's element, bit by bit, or return None if some unit reads several.

        The elements whose number has a given bit are moved. A unit that reads one element then has
        either its old value, in `terms`, or the value that it has when all are moved.
        """
        columns = units.likelihood.columns([name])
        numbers = np.arange(len(columns))
        move = np.random.default_rng(0).uniform(1e-3, 2e-3, len(columns))

        def changes(is_moved: np.ndarray) -> np.ndarray:
            there = at.copy()
            there[columns] += move * is_moved
            return units.terms(there) - terms

        whole, element = changes(numbers >= 0), np.zeros(len(terms), dtype=int)
        noise = 1e-9 * abs(whole) + 1e-14 * abs(terms)
        for bit in 1 << np.arange((len(columns) - 1).bit_length()):
            found = changes(numbers & bit > 0)
            has_bit = abs(found - whole) <= noise
            if not (has_bit | (abs(found) <= noise)).all():
                return None
            element += bit * has_bit
        is_read = (abs(whole) > 2 * noise) & (element < len(columns))
        return cls(name, columns, np.where(is_read, element, len(columns)))

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sum the units' values by the element that they read."""
        return np.bincount(self.element, values, len(self.columns) + 1)[:-1]

    def moved(self, at: np.ndarray, move: np.ndarray | float) -> np.ndarray:
        """Copy a position, with these effects moved."""
        there = at.copy()
        there[self.columns] += move
        return there

    def is_nested(self, codes: np.ndarray) -> bool:
        """Tell whether each element's units all have the same code, and yet the codes differ."""
        is_read, some = self.element < len(self.columns), np.zeros(len(self.columns) + 1, int)
        some[self.element] = codes
        own = codes[is_read]
        return bool(own.size and (some[self.element[is_read]] == own).all() and np.ptp(own))

    def derivatives(
        self, units: Units, at: np.ndarray, terms: np.ndarray, step: float
    ) -> "UnitDerivatives":
        """Differentiate every unit in its own element, adapting the guessed `step` as need be."""
        wanted = _SECOND_DIFFERENCE * abs(terms).mean()
        for _ in range(12):
            above, below = (units.terms(self.moved(at, sign * step)) for sign in (1, -1))
            second = 2 * terms - above - below
            found = UnitDerivatives((above - below) / (2 * step), second / step**2, step)
            ratio = np.nan_to_num(abs(second).mean() / wanted, nan=np.inf)
            if 1 / 30 < ratio < 30:
                break
            step *= np.clip(ratio**-0.5, 1e-2, 1e2)
        return found


@dataclass(frozen=True)
class UnitDerivatives:
    """Each unit's slope and curvature in its own element, and the step that measured them."""

    slopes: np.ndarray
    curvatures: np.ndarray
    step: float


@dataclass(frozen=True)
class EffectsCurvature:
    """The effects' block of H, for the variables end to end, as a sparse matrix.

    It comes from differences of the terms, and is good to about five digits. Its users refine their
    solutions with the exact gradient.
    """

    matrix: sparse.csr_array
    derivatives: list[UnitDerivatives]
    is_finite: np.ndarray  # flags for the elements that have data, and have not gone to infinity

    @classmethod
    def at(
        cls,
        units: Units,
        effects: Sequence[IndexedEffects],
        at: np.ndarray,
        steps: Sequence[float],
    ) -> Self:
        """Measure it. Where it is far from positive, each unit's part is made so."""
        terms = units.terms(at)
        own = [x.derivatives(units, at, terms, h) for x, h in zip(effects, steps, strict=True)]
        totals = [x.total(d.curvatures) for x, d in zip(effects, own, strict=True)]
        sizes = [x.total(abs(d.curvatures)) for x, d in zip(effects, own, strict=True)]
        is_concave = all(
            (total >= 0.01 * size - _NO_CURVATURE * size.mean()).all()
            for total, size in zip(totals, sizes, strict=True)
        )
        blocks = np.full((len(effects), len(effects)), None)
        for k, diagonal in enumerate(totals if is_concave else sizes):
            blocks[k, k] = sparse.diags_array(diagonal)
        for j, k in itertools.combinations(range(len(effects)), 2):
            cross = _cross_curvatures(units, at, terms, (effects[j], own[j]), (effects[k], own[k]))
            cross *= 1 if is_concave else np.sign(own[j].curvatures)
            shape = len(effects[j].columns) + 1, len(effects[k].columns) + 1
            cells = sparse.csr_array((cross, (effects[j].element, effects[k].element)), shape)
            blocks[j, k], blocks[k, j] = cells[:-1, :-1], cells[:-1, :-1].T
        is_finite = np.concatenate([size > _NO_CURVATURE * size.mean() for size in sizes])
        return cls(sparse.block_array(blocks, format="csr"), own, is_finite)

    def solve(self, columns: np.ndarray) -> np.ndarray:
        """Multiply each column by the inverse, by conjugate gradients."""
        scale = np.where(self.is_finite, self.matrix.diagonal(), np.inf) ** -0.5
        whiten = sparse.diags_array(scale)
        matrix = whiten @ self.matrix @ whiten + _RIDGE * sparse.eye_array(len(scale))
        found = [sparse.linalg.cg(matrix, scale * x, rtol=1e-6, maxiter=2000)[0] for x in columns.T]
        return scale[:, None] * np.transpose(found)


def _cross_curvatures(
    units: Units,
    at: np.ndarray,
    terms: np.ndarray,
    first: tuple[IndexedEffects, UnitDerivatives],
    second: tuple[IndexedEffects, UnitDerivatives],
) -> np.ndarray:
    """Measure each unit's mixed curvature in its elements of two variables."""
    (one, a), (other, b) = first, second
    s, t = a.step / 2, b.step / 2
    above, below = (units.terms(other.moved(one.moved(at, k * s), k * t)) for k in (1, -1))
    cross = (2 * terms - above - below - a.curvatures * s**2 - b.curvatures * t**2) / (2 * s * t)
    # Effects that add up sit on this bound, and noise beyond it would make H indefinite.
    bound = np.sqrt(abs(a.curvatures * b.curvatures))
    return np.clip(cross, -bound, bound)
