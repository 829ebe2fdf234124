"""Fit the clues that a classifier adds to its columns' own, and score its training cases.

The scores are what the weights are learned from. The tail probabilities set what counts as unusual.
"""

from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_composite._pymc.progress import Report
from pymc_composite.learning.bins import sample_by_class
from pymc_composite.learning.columns import Columns, empty_scores
from pymc_composite.learning.conditional import KINDS, ConditionalClues
from pymc_composite.learning.families import Categorical, Training
from pymc_composite.learning.novelty import NOVELTY_CASES
from pymc_composite.learning.screening import Kind
from pymc_composite.learning.shapes import ShapeClues
from pymc_composite.learning.variables import ColumnVariables

# With shapes there are few weights that are free to differ. So a table of over so many rows learns
# them from about so many cases, though every clue is still fitted to all or to its own sample.
MANY_ROWS, LEARNING_CASES = 40_000, 20_000


class Options(NamedTuple):
    """The classifier's settings, as they bear on its clues."""

    learned: bool
    held_out: bool
    conditional: bool
    shapes: bool
    min_frequency: int
    class_factors: np.ndarray
    chosen: Collection[Hashable]  # the columns whose family the user named


class TrainingScores(NamedTuple):
    """Log-likelihoods under the distinct clues, if weights are to be learned, and their kinds.

    `cases` are those that were scored. For each of the classifier's clues, `original` is the one
    that stands for it, or -1 if none. `typicality` has the log tail probabilities of a sample of
    the cases, and that sample's counts.
    """

    values: np.ndarray | None
    kinds: np.ndarray | None
    cases: Training
    original: np.ndarray
    typicality: tuple[np.ndarray, np.ndarray]
    conditional: ConditionalClues | None = None
    shapes: ShapeClues | None = None

    def share_out(self, weights: np.ndarray) -> np.ndarray:
        """Split the weight of each distinct clue evenly among its copies."""
        used = self.original >= 0
        _, at, copies = np.unique(self.original[used], return_inverse=True, return_counts=True)
        shared = np.zeros((len(used), *weights.shape[1:]))
        shared[used] = (weights.T / copies).T[at]
        return shared


def score_training(
    columns: Columns, table: pd.DataFrame, training: Training, options: Options, report: Report
) -> TrainingScores:
    """Score the cases under the columns' own clues, the conditional ones, and the shapes."""
    report("Scoring cases", 0)
    truth, counts, classes = training
    if not ((options.conditional or options.shapes) and columns.varies.any()):
        return _score_columns(columns, table, training, options, report)

    variables = ColumnVariables.of_training(columns, table, training)
    encoded, kept = columns.encode(table), np.unique(variables.original[columns.varies])
    own = [_own_kind(columns, i, options) for i in kept]
    numeric = options.conditional * sum(kind != Kind.CATEGORY for kind in own)
    added = [Kind.SHARED] * numeric + [Kind.BY_CLASS] * numeric
    conditional, shapes, scores = None, None, None
    rows, weights = np.arange(len(table)), counts
    if options.shapes:
        settings = options.class_factors, options.min_frequency, options.conditional
        shapes, folded = ShapeClues.of_training(
            columns, variables, encoded, training, *settings, report
        )
        added += [Kind.SHAPE if second < 0 else Kind.PAIR for _, second in shapes.terms]
        if len(table) > MANY_ROWS:
            rows, weights = sample_by_class(folded.key, truth, counts, LEARNING_CASES / classes)
            weights, table = weights / weights.mean(), table.iloc[rows]
    first, last = len(kept), len(kept) + len(KINDS) * numeric

    if options.learned:
        scores = empty_scores(len(rows), first + len(added), classes, to_learn=True)
        distinct = Columns.of_clues([columns.clues[i] for i in kept], classes)
        left_out = Training(truth[rows], counts[rows], classes) if options.held_out else None
        distinct.log_likelihood(table.iloc[:, kept], left_out, scores[:, :first], report)
        if shapes is not None:
            by_fold = folded._replace(fold=folded.fold[rows]) if options.held_out else None
            shapes.log_likelihood(encoded[rows], scores[:, last:], by_fold)
    sample = _novelty_rows(len(rows))
    logs = columns.own_log_typicality(table.iloc[sample], truth[rows[sample]])
    if numeric:
        values, out = variables.read(encoded), None if scores is None else scores[:, first:last]
        conditional, more = _score_conditionally(
            columns, variables, values, training, options, rows, out, report
        )
        logs = np.c_[logs, more]
    logs = np.c_[logs, np.full((len(sample), first + len(added) - last), np.nan)]
    original = np.r_[variables.original, table.shape[1] + np.arange(len(added))]
    cases, typicality = Training(truth[rows], weights, classes), (logs, weights[sample])
    kinds = np.array(own + added, dtype=int)
    return TrainingScores(scores, kinds, cases, original, typicality, conditional, shapes)


def _score_columns(
    columns: Columns, table: pd.DataFrame, training: Training, options: Options, report: Report
) -> TrainingScores:
    """Score the cases where each column's own clue is all there is."""
    scores, sample = None, _novelty_rows(len(table))
    if options.learned:
        scores = empty_scores(len(table), table.shape[1], training.classes, to_learn=True)
        columns.log_likelihood(table, training if options.held_out else None, scores, report)
    logs = columns.own_log_typicality(table.iloc[sample], training.truth[sample])
    typicality = logs, training.counts[sample]
    return TrainingScores(scores, None, training, np.arange(table.shape[1]), typicality)


def _own_kind(columns: Columns, position: int, options: Options) -> Kind:
    clue = columns.clues[position]
    if isinstance(clue, Categorical):
        return Kind.CATEGORY
    return Kind.CHOSEN if options.shapes and clue.name in options.chosen else Kind.NUMBER


def _score_conditionally(
    columns: Columns,
    variables: ColumnVariables,
    values: np.ndarray,
    training: Training,
    options: Options,
    wanted: np.ndarray,
    out: np.ndarray | None,
    report: Report,
) -> tuple[ConditionalClues, np.ndarray]:
    """Fit the conditional clues, write the `wanted` rows' scores, and find a sample's tails."""
    report("Relating columns", 0)
    clues, shrinkage = ConditionalClues.of_training(columns, variables, values, training, report)
    clues = replace(clues, linear=options.shapes)
    pieces = (
        clues.held_out_pieces(values, training, shrinkage, wanted)
        if options.held_out
        else clues.pieces(values[wanted])
    )
    sample, truth = _novelty_rows(len(wanted)), training.truth[wanted]
    place, done = np.full(len(wanted), -1), 0
    place[sample] = np.arange(len(sample))
    own = np.empty((len(sample), 1, len(KINDS), len(clues.targets)))
    for rows, squares, variances in pieces:
        if out is not None:
            out[rows] = clues.log_density(squares, variances)
        at = np.flatnonzero(place[rows] >= 0)
        own[place[rows][at], 0] = squares[at, truth[rows][at]]
        done += len(squares)
        report("Scoring cases", done / len(wanted))
    return clues, clues.log_typicality(own)[..., 0]


def _novelty_rows(cases: int) -> np.ndarray:
    return np.unique(np.linspace(0, cases - 1, NOVELTY_CASES).astype(int))
