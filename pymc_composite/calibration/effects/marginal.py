"""The likelihood with the nested effects integrated out, unit by unit, and its derivatives.

For a block whose effects u have the joint log density f, Laplace's approximation is

    log ∫ exp f(u) du ≈ f(û) - log det(-f''(û) / 2π) / 2,

at their mode û. It is exact for normal data. For other data each leaf's part is corrected by
adaptive Gauss-Hermite quadrature (Liu and Pierce 1994). The coarse effects then get Laplace's
approximation once more, of the density that is left when the leaves are integrated out. `blocks`
defines these words.

A unit gets its own term at the effects' mode, and an even share of the rest of its block's
integral. Sums over whole blocks are therefore exact, and in a linear model the slopes of a unit's
term are those of generalised least squares, as crossed clusters and distances need.

`Marginal` evaluates these terms, and `LocalLikelihood` differentiates them by differences.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse, special, stats

from pymc_composite._density import slopes_along
from pymc_composite.calibration.effects.blocks import (
    MAX_GRID_DIMENSION,
    EffectBlocks,
    rank_within,
    sums_within,
)
from pymc_composite.calibration.effects.joint import Joint, weighted
from pymc_composite.calibration.leverage import hessians_from_curvatures

# Differences of the gradient span this many standard deviations. They must reach across any kinks.
_SMOOTH_SPAN, _KINKED_SPAN = 1e-3, 1.5
# Nodes along each axis of a grid, by the leaf's dimension; and for larger leaves, in all.
_NODES, _KINKED_NODES, _SOBOL_NODES = (15, 7, 4), (49, 15, 7), 256
_MAX_NEWTON_STEPS = 40
# The effects above the leaves of one block that are corrected. Each costs two quadratures more.
MAX_COARSE = 6
AT_EDGE = (
    "The likelihood has an edge near its highest point, as when its support depends on a "
    "parameter, or a link lets a mean leave its range. Use a link such as the log."
)


class _Curvature(NamedTuple):
    """The effects' gradient, and minus their Hessian with its LU factors."""

    gradient: np.ndarray
    entries: np.ndarray  # in the order of the blocks' pattern
    factors: Any  # SciPy's `SuperLU`
    pivots: np.ndarray  # of each effect; their product is the determinant
    terms: np.ndarray  # of the joint density, to tell whether the position is valid


class ConditionalMode(NamedTuple):
    """A position whose nested effects are at their mode, and their standard deviations there."""

    position: np.ndarray
    scales: np.ndarray
    # With kinks the measured Hessian jumps as the position moves, so this one is reused for nearby
    # positions. The quadrature makes up for its error.
    kept: _Curvature | None = None


@dataclass(frozen=True)
class Marginal:
    """The marginal likelihood. With no `blocks` it is the likelihood itself.

    `weights` multiply the terms of the joint density. Where a leaf or a block has a survey weight,
    all its terms bear that, and `effect_weights` say so: it is the integral that is to be weighted.
    """

    joint: Joint
    blocks: EffectBlocks | None
    weights: np.ndarray
    effect_weights: np.ndarray
    is_kinked: bool

    @property
    def span(self) -> float:
        """How many standard deviations a difference of the gradient spans."""
        return _KINKED_SPAN if self.is_kinked else _SMOOTH_SPAN

    def mode(self, position: np.ndarray, scales: np.ndarray | None = None) -> ConditionalMode:
        """Move the effects to their mode by Newton's method, with a step length for each block."""
        blocks, position = self.blocks, position.copy()
        if blocks is None:
            return ConditionalMode(position, np.empty(0))
        scales = np.ones(len(blocks.columns)) if scales is None else scales
        height = self._by_block(self.joint.gradient(position, self.weights)[0])
        for _ in range(_MAX_NEWTON_STEPS // (8 if self.is_kinked else 1)):
            found = self._curvature(position, scales)
            guess, scales = scales, (found.entries[self._diagonal] / self.effect_weights) ** -0.5
            step = found.factors.solve(found.gradient)
            gain = np.bincount(blocks.block, step * found.gradient)
            if not (gain.max() > 1e-8 or (scales > 50 * guess).any()):
                break
            lengths = np.ones(len(gain))
            for _ in range(6 if self.is_kinked else 30):
                trial = position.copy()
                trial[blocks.columns] += lengths[blocks.block] * step
                there = self._by_block(self.joint.gradient(trial, self.weights)[0])
                if (rises := there >= height - 1e-9 * (1 + abs(height))).all():
                    break
                lengths[~rises] /= 3
            position[blocks.columns] += (lengths * rises)[blocks.block] * step
            height = np.where(rises, there, height)
        is_kept = self.is_kinked and blocks.leaf.min() >= 0
        return ConditionalMode(position, scales, found if is_kept else None)

    def terms(self, near: ConditionalMode, by_quadrature: bool = True) -> np.ndarray:
        """Evaluate each unit's term, from effects that are within a Newton step of their mode."""
        blocks, units = self.blocks, self.joint.units
        if blocks is None:
            return weighted(self.joint.terms(near.position)[units], self.weights[units])
        found, position = near.kept or self._curvature(*near[:2]), near.position.copy()
        if near.kept is None:
            position[blocks.columns] += found.factors.solve(found.gradient)
        terms = weighted(self.joint.terms(position), self.weights)
        weights = self.effect_weights
        # Laplace's term, -log det(Hessian / 2π) / 2, effect by effect.
        volumes = -weights * np.log(found.pivots / weights / (2 * np.pi)) / 2
        priors, count = slice(units.start), len(self._unit_counts)
        rest = np.bincount(blocks.block, volumes)
        rest += sums_within(blocks.term_block[priors], terms[priors], count)
        if by_quadrature or self.is_kinked:
            rest += self._block_corrections(position, found, terms)
        shares = np.append(rest / np.maximum(self._unit_counts, 1), 0)
        is_valid = np.isfinite(weighted(found.terms, self.weights).sum())
        return terms[units] + shares[blocks.term_block[units]] + (0 if is_valid else -np.inf)

    def departures(self, mode: ConditionalMode, reach: float = 1) -> np.ndarray:
        """Compute the log of each leaf's integral by quadrature over that by Laplace's method.

        `reach` multiplies the spread of the nodes, and changes nothing if the quadrature is sound.
        """
        if self.blocks is None:
            return np.zeros(1)
        terms = weighted(self.joint.terms(mode.position), self.weights)
        entries = self._curvature(*mode[:2]).entries / reach**2
        volumes = np.bincount(self._leaf_places[0]) * np.log(reach)
        return self._leaf_corrections(mode.position, entries, terms) + volumes

    def is_normal(self, mode: ConditionalMode) -> bool:
        """Tell whether Laplace's approximation is exact."""
        return bool(abs(self.departures(mode)).max() < 1e-6)

    def derivatives(
        self, mode: ConditionalMode, columns: np.ndarray, axes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Measure the effects' regression on moves of `columns` along `axes`, and the curvature.

        The curvature is the Schur complement of the joint Hessian over the effects. That is the
        marginal likelihood's for the coefficients of a linear model, and only a rough guide for a
        variance.
        """
        effects = np.empty(0, int) if self.blocks is None else self.blocks.columns
        own, cross = np.empty(axes.shape), np.empty((len(effects), axes.shape[1]))
        for k, axis in enumerate(axes.T):
            move = np.zeros(len(mode.position))
            move[columns] = self.span * axis
            above, below = self._gradients_across(mode.position, move)[1]
            change = (below - above) / (2 * self.span)
            own[:, k], cross[:, k] = change[columns], change[effects]
        regression = -self._curvature(*mode[:2]).factors.solve(cross) if len(effects) else cross
        curvature = axes.T @ own + cross.T @ regression
        return regression, (curvature + curvature.T) / 2

    def _gradients_across(self, position: np.ndarray, move: np.ndarray) -> tuple[Any, Any]:
        """Evaluate the terms at one end of ± `move`, and the gradient at both ends."""
        above, below = (self.joint.gradient(position + m, self.weights) for m in (move, -move))
        return above[0], (above[1], below[1])

    def _curvature(self, position: np.ndarray, scales: np.ndarray) -> _Curvature:
        """Measure and factorise the effects' Hessian, by one central difference for each colour."""
        blocks = self.blocks
        assert blocks is not None
        steps, count = self.span * scales, blocks.colour.max() + 1
        ends = np.empty((count, 2, len(steps)))
        for colour in range(count):
            move = np.zeros(len(position))
            move[blocks.columns] = steps * (blocks.colour == colour)
            terms, gradients = self._gradients_across(position, move)
            ends[colour] = [gradient[blocks.columns] for gradient in gradients]
        ends = np.nan_to_num(ends, posinf=0, neginf=0)
        colours, rows = blocks.sources
        entries = (ends[colours, 1, rows] - ends[colours, 0, rows]) / (2 * steps[self._moved])
        diagonal = self._diagonal
        entries[diagonal] = np.maximum(
            abs(entries[diagonal]), 1e-4 * self.effect_weights / scales**2
        )
        factors, pivots = self._factorised(entries)
        if not (pivots > 0).all():
            # Far from its mode a block need not be concave. Its diagonal still points uphill.
            is_off = np.isin(blocks.block, blocks.block[~(pivots > 0)])[blocks.pattern.indices]
            is_off[diagonal] = False
            entries[is_off] = 0
            factors, pivots = self._factorised(entries)
        gradient = ends[blocks.colour, :, np.arange(len(steps))].mean(axis=1)
        return _Curvature(gradient, entries, factors, pivots, terms)

    def _factorised(self, entries: np.ndarray) -> tuple[Any, np.ndarray]:
        """Compute sparse LU factors in the order of elimination, and each effect's pivot."""
        assert self.blocks is not None
        matrix = self.blocks.pattern.copy()
        matrix.data = entries.copy()
        matrix.data[self._diagonal] *= 1 + 1e-12  # SuperLU refuses a pivot of exactly 0
        options = {"SymmetricMode": True, "Equil": False}
        factors = sparse.linalg.splu(matrix, "NATURAL", diag_pivot_thresh=0, options=options)
        return factors, factors.U.diagonal()[factors.perm_c]

    def _block_corrections(
        self, position: np.ndarray, found: _Curvature, terms: np.ndarray
    ) -> np.ndarray:
        """Compute what each block's log integral has beyond Laplace's approximation."""
        blocks, heads, weights = self.blocks, self._leaf_heads, self.effect_weights
        assert blocks is not None

        def height(there: np.ndarray, own: np.ndarray) -> np.ndarray:
            """Evaluate each block's log density, with its leaves integrated by quadrature."""
            leaves = weights[heads] * self._leaf_corrections(there, found.entries, own)
            count = len(self._unit_counts)
            return sums_within(blocks.block[heads], leaves, count) + sums_within(
                blocks.term_block, own, count
            )

        middle = height(position, terms)
        total = middle - sums_within(blocks.term_block, terms, len(middle))
        for coarse in blocks.coarse_ranks[:MAX_COARSE]:
            # A step of one sd in one coarse effect of each block, which the finer ones follow.
            order, own = found.factors.perm_c, blocks.block[coarse]
            step = np.zeros(len(order))
            step[order[coarse]] = np.sqrt(found.pivots[coarse] * weights[coarse])
            move = np.zeros(len(position))
            move[blocks.columns] = found.factors.solve((found.factors.L @ step)[order])
            above, below = (
                (height(x, weighted(self.joint.terms(x), self.weights)) - middle)[own]
                / weights[coarse]
                for x in (position + move, position - move)
            )
            slope, curvature = (above - below) / 2, np.maximum(-above - below, 0.05)
            total[own] += weights[coarse] * (slope**2 / curvature - np.log(curvature)) / 2
        return total

    def _leaf_corrections(
        self, position: np.ndarray, entries: np.ndarray, terms: np.ndarray
    ) -> np.ndarray:
        """Compute the log of each leaf's integral by quadrature over that by Laplace's method.

        The nodes are placed by the Hessian's `entries`. All the leaves move to a node together, so
        each node costs one evaluation of the terms.
        """
        blocks, (inside, cells), (leaf, rank) = self.blocks, self._leaf_entries, self._leaf_places
        assert blocks is not None
        count, size = leaf.max() + 1, rank.max() + 1
        weights = self.effect_weights[self._leaf_heads]
        precision = np.tile(np.eye(size), (count, 1, 1))
        precision[cells] = entries[inside] / weights[cells[0]]
        roots = np.linalg.inv(np.linalg.cholesky(precision)).mT[leaf, rank]
        nodes, log_weights = self._nodes
        # A leaf with fewer effects than the largest ignores the last axes of each node.
        squares = np.cumsum(nodes**2, axis=1)[:, np.bincount(leaf) - 1] / 2
        logs, columns = np.empty((len(nodes), count)), blocks.columns[: len(leaf)]
        for k, node in enumerate(nodes):
            there = position.copy()
            there[columns] += roots @ node
            logs[k] = sums_within(blocks.term_leaf, self.joint.terms(there) * self.weights, count)
        logs = (logs - sums_within(blocks.term_leaf, terms, count)) / weights + squares
        return np.logaddexp.reduce(np.where(logs < np.inf, logs, -np.inf) + log_weights[:, None])

    def _by_block(self, terms: np.ndarray) -> np.ndarray:
        assert self.blocks is not None
        count = len(self._unit_counts)
        return sums_within(self.blocks.term_block, weighted(terms, self.weights), count)

    @cached_property
    def _nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Nodes for the standard normal law, and the logs of their weights."""
        size = self._leaf_places[1].max() + 1
        if size > MAX_GRID_DIMENSION:
            half = stats.qmc.MultivariateNormalQMC(np.zeros(size), rng=0).random(_SOBOL_NODES // 2)
            return np.vstack([half, -half]), np.full(_SOBOL_NODES, -np.log(_SOBOL_NODES))
        if self.is_kinked:  # even steps, which waste no nodes far out
            line = np.linspace(-1, 1, _KINKED_NODES[size - 1]) * (7 - size)
            weights = np.exp(-(line**2) / 2)
        else:
            line, weights = special.roots_hermitenorm(_NODES[size - 1])
        grid = np.array(list(itertools.product(range(len(line)), repeat=size)))
        return line[grid], np.log(weights / weights.sum())[grid].sum(axis=1)

    @cached_property
    def _entry_columns(self) -> np.ndarray:
        assert self.blocks is not None
        return self.blocks.pattern.tocoo().col

    @cached_property
    def _diagonal(self) -> np.ndarray:
        assert self.blocks is not None
        return np.flatnonzero(self.blocks.pattern.indices == self._entry_columns)

    @cached_property
    def _moved(self) -> np.ndarray:
        """For each entry, the effect whose move it is read from."""
        assert self.blocks is not None
        return self.blocks.pattern.indices + self._entry_columns - self.blocks.sources[1]

    @cached_property
    def _unit_counts(self) -> np.ndarray:
        blocks = self.blocks
        assert blocks is not None
        inside = blocks.term_block[self.joint.units]
        return sums_within(inside, np.ones(len(inside)), blocks.block.max() + 1)

    @cached_property
    def _leaf_places(self) -> tuple[np.ndarray, np.ndarray]:
        """The leaf of each effect that has one, and its place there."""
        assert self.blocks is not None
        leaf = self.blocks.leaf[self.blocks.leaf >= 0]
        return leaf, rank_within(leaf)

    @cached_property
    def _leaf_heads(self) -> np.ndarray:
        """The first effect of each leaf."""
        return np.unique(self._leaf_places[0], return_index=True)[1]

    @cached_property
    def _leaf_entries(self) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The entries of the pattern that lie within a leaf, and their cells in its own matrix."""
        assert self.blocks is not None
        rows, columns, (leaf, rank) = (
            self.blocks.pattern.indices,
            self._entry_columns,
            self._leaf_places,
        )
        inside = np.flatnonzero((rows < len(leaf)) & (columns < len(leaf)))
        return inside, (leaf[rows[inside]], rank[rows[inside]], rank[columns[inside]])


def is_piecewise_linear(joint: Joint, point: np.ndarray, columns: np.ndarray) -> bool:
    """Tell whether the data's terms have slopes but no curvature, as a quantile's do."""
    move = np.zeros(len(point))
    move[columns] = 1e-3 * np.random.default_rng(0).uniform(1, 2, len(columns))
    here = joint.terms(point)[joint.units]
    for _ in range(6):  # until the terms change by a thousandth, whatever the units
        below, above = (joint.terms(point + k * move)[joint.units] for k in (-1, 1))
        is_moved, changes = above != below, abs(above - below) / (1 + abs(here))
        change = np.nanmedian(changes[is_moved]) if is_moved.any() else 1e-9
        if not (change < 1e-4 or change > 1e-2):
            break
        move *= 1e-3 / change
    is_straight = abs(above + below - 2 * here) < 1e-14 * (1 + abs(here))
    return bool(is_moved.any() and is_straight[is_moved].mean() > 0.9)


@dataclass(frozen=True)
class LocalLikelihood:
    """The marginal likelihood near one position, its `centre`.

    A *move* is a vector of steps along the `axes`, which are directions of the parameters at the
    `columns` of a position. The nested effects follow a move by their linear `regression`.
    """

    marginal: Marginal
    centre: ConditionalMode
    columns: np.ndarray
    axes: np.ndarray  # (column, axis)
    regression: np.ndarray  # (nested effect, axis)
    curvature: np.ndarray  # see `Marginal.derivatives`

    @classmethod
    def of(
        cls, marginal: Marginal, centre: ConditionalMode, columns: np.ndarray, axes: np.ndarray
    ) -> Self:
        """Measure the regression and the curvature at `centre`."""
        return cls(marginal, centre, columns, axes, *marginal.derivatives(centre, columns, axes))

    def offset(self, move: np.ndarray) -> np.ndarray:
        """Convert a move to a change of the whole position, nested effects included."""
        offset = np.zeros(len(self.centre.position))
        offset[self.columns] = self.axes @ move
        if self.marginal.blocks is not None:
            offset[self.marginal.blocks.columns] = self.regression @ move
        return offset

    def moved(self, move: np.ndarray) -> ConditionalMode:
        """Make a short move, after which the effects are still near their mode."""
        return self.centre._replace(position=self.centre.position + self.offset(move))

    def settled(self, move: np.ndarray) -> ConditionalMode:
        """Make a long move, and find the effects' mode again."""
        return self.marginal.mode(*self.moved(move)[:2])

    def terms(self, near: ConditionalMode) -> np.ndarray:
        """Evaluate each unit's term, with quadrature only if the effects are not normal."""
        return self.marginal.terms(near, self._needs_quadrature)

    def has_peak(self, move: np.ndarray) -> bool:
        """Tell whether the likelihood is still falling, both ways, at three and six such moves."""
        heights = [self.terms(self.settled(k * move)).sum() for k in (3, 6, -3, -6)]
        return not (heights[1] > heights[0] - 1 or heights[3] > heights[2] - 1)

    def expansion(
        self, directions: np.ndarray, steps: np.ndarray, pool: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Measure the slopes and minus the Hessian of pooled terms, along each direction.

        `directions` are columns, and `pool` sums the units' terms, as within clusters.
        """
        top, size = 2 * pool(self.terms(self.centre)), len(steps)

        def terms(multiples: np.ndarray) -> np.ndarray:
            return pool(self.terms(self.moved((directions * steps) @ multiples)))

        def falls(rows: np.ndarray) -> np.ndarray:
            return np.transpose([top - terms(row) - terms(-row) for row in rows])

        for _ in range(8):
            if np.isfinite(hessians := hessians_from_curvatures(falls, size)).all():
                slopes = slopes_along(terms, np.zeros(size), np.eye(size), 1)
                return slopes / steps, hessians / np.outer(steps, steps)
            steps = steps / 4  # they left the range that the family allows
        raise ValueError(AT_EDGE)

    @cached_property
    def _needs_quadrature(self) -> bool:
        return not self.marginal.is_normal(self.centre)
