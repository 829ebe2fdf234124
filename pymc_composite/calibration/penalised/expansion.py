"""The log-likelihood to second order in the predictors, averaged over a pilot's draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from pymc_composite.calibration.penalised.functions import PredictorFunctions, Response
from pymc_composite.calibration.penalised.predictors import OutOfReachError
from pymc_composite.calibration.units import Units
from pymc_composite.clues.axes import along_clue_axis

# The fewest and the most draws to average over, and the terms in all of them that are affordable.
_DRAWS, _TERMS = (25, 70), 10**7


@dataclass(frozen=True)
class Expansion:
    """Up to a constant it is -|residuals - roots @ (predictors - centre)|² / 2.

    The predictors lie end to end. Each term has a row for each of its own.
    """

    centre: np.ndarray
    sizes: list[int]  # of each predictor
    roots: sparse.csr_array  # of each term's information
    residuals: np.ndarray
    clusters: np.ndarray  # of each row
    typical_weight: float  # J over H, if the terms were independent

    @classmethod
    def around(
        cls,
        functions: PredictorFunctions,
        positions: np.ndarray,
        units: Units,
        codes: np.ndarray,
        arguments: Sequence[np.ndarray],
    ) -> Self:
        """Average over some of `positions`. `codes` give the cluster of each unit."""
        count = int(np.clip(_TERMS // sum(map(math.prod, units.shapes.values())), *_DRAWS))
        count = min(count, len(positions))
        positions = positions[np.linspace(0, len(positions) - 1, count).astype(int)]
        first = functions.predictors(positions[0], *arguments)
        sums, squares = ([np.zeros(x.shape) for x in first] for _ in range(2))
        for position in positions:
            for i, x in enumerate(functions.predictors(position, *arguments)):
                sums[i] += x - first[i]
                squares[i] += (x - first[i]) ** 2
        means = [x + total / count for x, total in zip(first, sums, strict=True)]
        spreads = [
            np.sqrt(abs(q / count - (s / count) ** 2)) for q, s in zip(squares, sums, strict=True)
        ]
        spreads = [np.where(s > 0, s, s.mean() or 1.0) for s in spreads]
        if not all(np.isfinite(mean).all() for mean in means):
            raise OutOfReachError("a parameter of the likelihood lies at the end of its range")

        starts = np.cumsum([0, *(mean.size for mean in means)])
        by_name, blocks, at = units.split(codes), [], 0
        for response in functions.responses:
            own = slice(at, at := at + len(response.links))
            terms = _Terms(response, spreads[own], units.shapes[response.name])
            draws = ((functions.predictors(x, *arguments)[own], (x, *arguments)) for x in positions)
            roots, residuals, weights = terms.expand(draws, response.data(positions[0], *arguments))
            cluster = along_clue_axis(
                by_name[response.name], len(terms.shape), units.axes[response.name]
            )
            cluster = np.broadcast_to(cluster, terms.shape).ravel().repeat(roots.shape[-1])
            rows = _as_rows(roots, terms.entries(starts[own]), starts[-1])
            blocks.append((rows, residuals.ravel(), cluster, weights))
        roots, *columns = zip(*blocks, strict=True)
        residuals, clusters, weights = map(np.concatenate, columns)
        centre = np.concatenate([mean.ravel() for mean in means])
        stacked = sparse.vstack(roots, format="csr")
        return cls(
            centre,
            np.diff(starts).tolist(),
            stacked,
            residuals,
            clusters,
            weights @ weights / weights.sum(),
        )


@dataclass(frozen=True)
class _Terms:
    """The terms of one observed variable. Each reads one entry of each *component*."""

    response: Response
    spreads: list[np.ndarray]  # of each predictor, over the draws
    shape: tuple[int, ...]

    @cached_property
    def components(self) -> list[tuple[int, tuple]]:
        """Each predictor's position, with each index along the axes that one term holds."""
        return [
            (i, (..., *at))
            for i, (spread, core) in enumerate(zip(self.spreads, self.response.cores, strict=True))
            for at in np.ndindex(spread.shape[max(spread.ndim - core, 0) :])
        ]

    def entries(self, starts: np.ndarray) -> np.ndarray:
        """Give, by term and component, the entry among all the predictors."""
        numbers = [
            start + np.arange(x.size).reshape(x.shape)
            for start, x in zip(starts, self.spreads, strict=False)
        ]
        return np.stack([self._by_term(numbers[i][at]) for i, at in self.components], axis=1)

    def expand(self, draws: Any, data: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Give each term's root of its information, its whitened score, and its weight."""
        observed, weights = data[0], self._by_term(data[1])
        components, counted = self.components, weights > 0
        scores, curvatures = np.zeros((len(components), weights.size)), np.zeros(len(components))
        information, count = np.zeros((len(components), *scores.shape)), 0
        for predictors, rest in draws:
            count += 1
            moved = partial(self._moved, predictors, rest, counted)
            ends, lengths = moved(observed, 1e-3)
            scores += (ends[0] - ends[1]) / (2 * lengths)
            wide, reach = moved(observed, 0.5)  # so far as to feel any kinks
            curvatures += (ends.sum(axis=0) - wide.sum(axis=0)) / reach**2 @ weights
            # The expected information, for the observed one can be negative term by term.
            ends, _ = moved(self._simulated(predictors, rest, observed), 1e-3)
            simulated = np.nan_to_num((ends[0] - ends[1]) / (2 * lengths), posinf=0, neginf=0)
            information += simulated[:, None] * simulated
        if not (np.isfinite(scores).all() and np.isfinite(curvatures).all()):
            raise OutOfReachError(f"the support of {self.response.name!r} depends on a parameter")

        # A wrong family, such as a quantile's, has another curvature than it expects.
        information = np.moveaxis(information * weights / count, -1, 0)
        ratios = curvatures / count / np.einsum("tkk->k", information)
        scale = np.sqrt(np.clip(np.nan_to_num(ratios, nan=1), 0.05, 20))
        values, axes = np.linalg.eigh(information * np.outer(scale, scale))
        lengths = np.sqrt(np.where(values > 1e-10 * values[:, -1:], values, 0))
        along = np.einsum("tki,kt->ti", axes, scores * weights / count)
        residuals = np.divide(along, lengths, out=np.zeros_like(along), where=lengths > 0)
        return lengths[..., None] * axes.mT, residuals, weights

    def _moved(
        self, predictors: list, rest: tuple, counted: np.ndarray, value: np.ndarray, share: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give the terms above and below along each component, and the steps to them."""
        ends = np.empty((2, len(self.components), counted.size))
        for k, (i, at) in enumerate(self.components):
            for side, step in enumerate((share, -share)):
                shifted = [*predictors[:i], predictors[i].copy(), *predictors[i + 1 :]]
                shifted[i][at] += step * self.spreads[i][at]
                ends[side, k] = self.response.logp(value, *shifted, *rest)[0].ravel()
        return np.where(counted, ends, 0), share * self._steps

    @cached_property
    def _steps(self) -> np.ndarray:
        return np.array([self._by_term(self.spreads[i][at]) for i, at in self.components])

    def _simulated(self, predictors: list, rest: tuple, observed: np.ndarray) -> np.ndarray:
        try:
            (drawn,) = self.response.draw(*predictors, *rest)
        except NotImplementedError as error:
            raise OutOfReachError(
                f"{self.response.name!r} has a `logp` and no way to draw"
            ) from error
        return np.array(np.broadcast_to(drawn, observed.shape), observed.dtype, order="C")

    def _by_term(self, values: np.ndarray) -> np.ndarray:
        try:
            return np.broadcast_to(values, self.shape).ravel()
        except ValueError as error:
            name = self.response.name
            raise OutOfReachError(f"the parameters of {name!r} do not go term by term") from error


def _as_rows(roots: np.ndarray, entries: np.ndarray, width: int) -> sparse.csr_array:
    count, size = entries.shape
    columns = np.broadcast_to(entries[:, None], roots.shape).ravel()
    return sparse.csr_array(
        (roots.ravel(), columns, np.arange(count * size + 1) * size), (count * size, width)
    )
