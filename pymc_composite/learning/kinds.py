"""A penalty under which clues of one kind have like weights, unless the cases say otherwise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# The standard deviations of the three terms, at a ridge of 1.
KIND_SD, CLUE_SD, HYPOTHESIS_SD = 1.0, 0.25, 0.15
# More clues of a kind than this share the variance of so many, or some would get weight by luck.
FREE_CLUES = 50


@dataclass(frozen=True, eq=False)
class KindPenalty:
    """Each weight is a sum of three normal terms: for its kind, its clue, and its hypothesis.

    The terms are integrated out, which leaves a quadratic form in the weights.
    """

    kinds: np.ndarray  # of each clue, numbered from 0
    null: int | None

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """Multiply the weights by their precision."""
        free = np.arange(weights.shape[1]) != self.null
        of_clue = weights[:, free].mean(axis=1, keepdims=True)
        of_kind = np.bincount(self.kinds, of_clue[:, 0])[self.kinds, None] / self._sizes
        cell, clue, kind = self._variances(free.sum())
        return free * ((weights - of_clue) / cell + (of_clue - of_kind) / clue + of_kind / kind)

    def diagonal(self, columns: int) -> np.ndarray:
        """Give about the precision of a clue's weight, when all the others are known."""
        rivals = columns - (self.null is not None)
        cell, clue, _ = self._variances(rivals)
        return (1 - 1 / rivals) / cell + 1 / (rivals * clue)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.bincount(self.kinds)[self.kinds, None]

    def _variances(self, rivals: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the covariance's eigenvalues: within a clue, within a kind, and of a kind."""
        share = np.minimum(FREE_CLUES / self._sizes, 1)
        cell = share * HYPOTHESIS_SD**2
        clue = cell + rivals * share * CLUE_SD**2
        return cell, clue, clue + rivals * self._sizes * KIND_SD**2
