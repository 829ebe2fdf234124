"""Score a classifier's training cases, for its weights and for its sense of what is unusual."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_composite._pymc.progress import Report
from pymc_composite.learning.columns import Columns, empty_scores
from pymc_composite.learning.conditional import KINDS, ConditionalClues
from pymc_composite.learning.families import Categorical, Training
from pymc_composite.learning.novelty import NOVELTY_CASES
from pymc_composite.learning.variables import ColumnVariables


class TrainingScores(NamedTuple):
    """Log-likelihoods under the distinct clues, if weights are to be learned, and their kinds.

    For each of the classifier's clues, `original` is the one that stands for it, or -1 if none.
    `typicality` has the log tail probabilities of a sample of the cases, and that sample's counts.
    """

    values: np.ndarray | None
    kinds: np.ndarray | None
    original: np.ndarray
    typicality: tuple[np.ndarray, np.ndarray]
    conditional: ConditionalClues | None

    def share_out(self, weights: np.ndarray) -> np.ndarray:
        """Split the weight of each distinct clue evenly among its copies."""
        used = self.original >= 0
        _, at, copies = np.unique(self.original[used], return_inverse=True, return_counts=True)
        shared = np.zeros((len(used), *weights.shape[1:]))
        shared[used] = (weights.T / copies).T[at]
        return shared


def score_columns(
    columns: Columns,
    table: pd.DataFrame,
    training: Training,
    learned: bool,
    held_out: bool,
    report: Report,
) -> TrainingScores:
    """Score them under each column's own clue."""
    report("Scoring cases", 0)
    cases, clues = table.shape
    values = empty_scores(cases, clues, training.classes, to_learn=True) if learned else None
    if values is not None:
        columns.log_likelihood(table, training if held_out else None, values, report)
    rows = _novelty_rows(len(table))
    logs = columns.own_log_typicality(table.iloc[rows], training.truth[rows])
    typicality = logs, training.counts[rows]
    return TrainingScores(values, None, np.arange(table.shape[1]), typicality, None)


def score_conditionally(
    columns: Columns,
    table: pd.DataFrame,
    training: Training,
    learned: bool,
    held_out: bool,
    report: Report,
) -> TrainingScores:
    """Fit the conditional clues, and score the cases under those too."""
    if not columns.varies.any():
        return score_columns(columns, table, training, learned, held_out, report)
    report("Relating columns", 0)
    variables = ColumnVariables.of_training(columns, table, training)
    kept = np.unique(variables.original[columns.varies])
    kinds = np.array([isinstance(columns.clues[i], Categorical) for i in kept], dtype=int)
    numeric, first = int((kinds == 0).sum()), len(kept)
    kinds = np.r_[kinds, 2 + np.arange(len(KINDS)).repeat(numeric)]
    original = np.r_[variables.original, table.shape[1] + np.arange(len(KINDS) * numeric)]

    scores = (
        empty_scores(len(table), len(kinds), training.classes, to_learn=True) if learned else None
    )
    if scores is not None:
        distinct = Columns.of_clues([columns.clues[i] for i in kept], training.classes)
        left_out = training if held_out else None
        distinct.log_likelihood(table.iloc[:, kept], left_out, scores[:, :first], report)
    sample, conditional = _novelty_rows(len(table)), None
    logs = columns.own_log_typicality(table.iloc[sample], training.truth[sample])
    if numeric:
        values = variables.read(columns, table)
        conditional, shrinkage = ConditionalClues.of_training(
            columns, variables, values, training, report
        )
        pieces = (
            conditional.held_out_pieces(values, training, shrinkage)
            if held_out
            else conditional.pieces(values)
        )
        place, done = np.full(len(table), -1), 0
        place[sample], own = np.arange(len(sample)), np.empty((len(sample), 1, len(KINDS), numeric))
        for rows, squares, variances in pieces:
            if scores is not None:
                scores[rows, first:] = conditional.log_density(squares, variances)
            at = np.flatnonzero(place[rows] >= 0)
            own[place[rows][at], 0] = squares[at, training.truth[rows][at]]
            done += len(squares)
            report("Scoring cases", done / len(table))
        logs = np.c_[logs, conditional.log_typicality(own)[..., 0]]
    return TrainingScores(scores, kinds, original, (logs, training.counts[sample]), conditional)


def _novelty_rows(cases: int) -> np.ndarray:
    return np.unique(np.linspace(0, cases - 1, NOVELTY_CASES).astype(int))
