"""Count each replicate once for every parameter.

A parameter that one clue informs needs that clue at weight 1. One that n clues inform would then
hear each replicate n times, as the prevalence does under separate mixtures. Where weights alone
cannot serve both kinds, the likelihood is tempered in the shared parameters φ only. It is read at

    φ* = φ̂ + D(φ - φ̂),    ψ* = ψ + B(φ* - φ),

where B is the regression of the other parameters ψ on φ, so that their likelihood given φ stays
as it is. D is diagonal, and holds each shared parameter's naive error over its sandwich error. So
copies of one clue count once, and independent clues each count in full.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt

from pymc_composite._pymc.lean_graphs import concatenate
from pymc_composite.hypotheses.replicates.information import MixtureScores

# A variance that is too small by less than this factor is left alone.
_NEGLIGIBLE = 1.1
# The share of the prior's precision that steadies a direction which the data hardly inform.
_RIDGE = 0.01


def weights_that_count_once(informs: np.ndarray, relative: np.ndarray) -> np.ndarray:
    """Scale each clue's weight until the least shared of its parameters has a total of 1.

    `informs` flags, by parameter and clue, what each clue depends on.
    """
    totals = np.where(informs, (informs @ relative)[:, None], np.inf)
    least = totals.min(axis=0, initial=relative.sum())
    return relative / np.where(relative > 0, least, 1)


@dataclass(frozen=True)
class Tempering:
    """The linear map from a position to the place where the likelihood is read."""

    shared: np.ndarray  # the coordinates of φ
    centre: np.ndarray
    moves: np.ndarray  # of every coordinate, for a unit of each of φ - φ̂

    @classmethod
    def of(
        cls,
        scores: MixtureScores,
        weights: np.ndarray,
        counts: np.ndarray,
        position: np.ndarray,
        prior_scales: np.ndarray,
    ) -> Self | None:
        """Measure it at the mode. `counts` is over 1 for φ. None means that nothing is needed."""
        total = np.zeros((scores.allowed.shape[1], scores.size))
        for weight, columns, own in scores.separate(weights):
            total[:, columns] += weight * own
        # In units of the prior's scales, in which its precision is 1.
        total *= prior_scales
        information = scores.separate_information(weights) * np.outer(prior_scales, prior_scales)
        shared, others = np.flatnonzero(counts > 1), np.flatnonzero(counts <= 1)
        precision = np.diag(np.where(counts > 1, _RIDGE, 1.0))
        steadied = information + precision
        along = np.eye(scores.size)[:, shared]
        along[others] = -np.linalg.solve(
            steadied[np.ix_(others, others)], steadied[np.ix_(others, shared)]
        )
        efficient = (total - total.mean(axis=0)) @ along
        naive = np.linalg.inv(along.T @ steadied @ along)
        sandwich = naive @ (efficient.T @ efficient + along.T @ precision @ along) @ naive
        ratios = np.clip(np.diag(sandwich) / np.diag(naive), 1, counts[shared])
        if ratios.max() < _NEGLIGIBLE:
            return None
        # The centre is the clues' own maximum, from which labels and priors have pulled the mode.
        step = np.linalg.solve(information + np.eye(scores.size), total.sum(axis=0))
        moves = along * (ratios**-0.5 - 1) * prior_scales[:, None] / prior_scales[shared]
        return cls(shared, (position + prior_scales * step)[shared], moves)

    def __call__(
        self, pieces: Sequence[pt.TensorVariable], spans: Sequence[np.ndarray]
    ) -> list[pt.TensorVariable]:
        """Move a position that is given in `pieces`, whose coordinates are the `spans`.

        To index the whole position, and cut it up again, would take seconds more to compile.
        """
        sources = [k for k, span in enumerate(spans) if np.isin(span, self.shared).any()]
        coordinates = np.concatenate([spans[k] for k in sources])
        selection = 1.0 * (self.shared[:, None] == coordinates)
        offsets = concatenate([pieces[k] for k in sources]) - self.centre @ selection
        moves = self.moves @ selection
        return [x + (moves[s] * offsets).sum(axis=1) for x, s in zip(pieces, spans, strict=True)]
