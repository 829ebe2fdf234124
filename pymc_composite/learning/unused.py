"""The parts of a classifier that no prediction depends on, which its file leaves out."""

import numpy as np

from pymc_composite.learning.conditional import KINDS, ConditionalClues


def used_clues(weights: np.ndarray, conditional: ConditionalClues | None) -> np.ndarray:
    """Flag the clues that read only columns in use.

    A column is in use if its own clue has weight, or a conditional clue that reads it does. The
    columns' own clues come first, so the first flags are also those of the columns.
    """
    weighted = weights.reshape(len(weights), -1).any(axis=1)
    if conditional is None:
        return weighted
    variables = conditional.variables
    pairs = zip(conditional.targets, conditional.groups.parents(), strict=True)
    reads = [np.r_[target, variables.column[parents]] for target, parents in pairs] * len(KINDS)
    used, of_conditional = np.split(weighted, [len(variables.original)])
    for at in np.flatnonzero(of_conditional):
        used[reads[at]] = True
    used |= np.isin(variables.original, variables.original[used])  # copies stand in for each other
    return np.r_[used, [used[columns].all() for columns in reads]]
