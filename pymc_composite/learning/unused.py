"""The parts of a classifier that no prediction depends on, which its file leaves out."""

import numpy as np

from pymc_composite.learning.conditional import KINDS, ConditionalClues
from pymc_composite.learning.shapes import ShapeClues


def used_clues(
    weights: np.ndarray, conditional: ConditionalClues | None, shapes: ShapeClues | None
) -> np.ndarray:
    """Flag the clues that read only columns in use.

    A column is in use if its own clue has weight, or another clue that reads it does. The columns'
    own clues come first, so the first flags are also those of the columns.
    """
    weighted = weights.reshape(len(weights), -1).any(axis=1)
    reads, original = [], None
    if conditional is not None:
        column, original = conditional.variables.column, conditional.variables.original
        pairs = zip(conditional.targets, conditional.groups.parents(), strict=True)
        reads += [np.r_[target, column[parents]] for target, parents in pairs] * len(KINDS)
    if shapes is not None:
        reads, original = [*reads, *shapes.reads()], shapes.binning.original
    if original is None:
        return weighted
    used, of_others = np.split(weighted, [len(original)])
    for at in np.flatnonzero(of_others):
        used[reads[at]] = True
    used |= np.isin(original, original[used])  # copies stand in for each other
    return np.r_[used, np.array([used[columns].all() for columns in reads], dtype=bool)]
