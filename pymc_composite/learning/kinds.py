"""A penalty under which clues of one kind have like weights, unless the cases say otherwise."""

from dataclasses import dataclass

import numpy as np

# The standard deviations of the three terms, at a ridge of 1.
KIND_SD, CLUE_SD, HYPOTHESIS_SD = 1.0, 0.25, 0.15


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
        rivals, sizes = free.sum(), np.bincount(self.kinds)[self.kinds, None]
        of_clue = weights[:, free].mean(axis=1, keepdims=True)
        of_kind = np.bincount(self.kinds, of_clue[:, 0])[self.kinds, None] / sizes
        cell = HYPOTHESIS_SD**2
        clue = cell + rivals * CLUE_SD**2
        kind = clue + rivals * sizes * KIND_SD**2
        return free * ((weights - of_clue) / cell + (of_clue - of_kind) / clue + of_kind / kind)

    def diagonal(self, columns: int) -> float:
        """Give about the precision of one weight, when the others are known."""
        rivals, cell = columns - (self.null is not None), HYPOTHESIS_SD**2
        return (1 - 1 / rivals) / cell + 1 / (rivals * (cell + rivals * CLUE_SD**2))
