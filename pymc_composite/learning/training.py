"""Fit the clues that a classifier adds to its columns' own, and score its training cases.

The scores are what the weights are learned from. The tail probabilities set what counts as unusual.
"""

from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymc_composite._support.progress import Report
from pymc_composite.learning.columns import Columns, empty_scores
from pymc_composite.learning.conditional import KINDS, ConditionalClues
from pymc_composite.learning.families import Categorical, Training
from pymc_composite.learning.novelty import NOVELTY_CASES
from pymc_composite.learning.screening import Kind
from pymc_composite.learning.shapes import ShapeClues
from pymc_composite.learning.variables import ColumnVariables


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

    For each of the classifier's clues, `original` is the one that stands for it, or -1 if none.
    `typicality` has the log tail probabilities of a sample of the cases, and that sample's counts.
    """

    values: np.ndarray | None
    kinds: np.ndarray | None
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
    sample = np.unique(np.linspace(0, len(table) - 1, NOVELTY_CASES).astype(int))
    logs = columns.own_log_typicality(table.iloc[sample], training.truth[sample])
    left_out, scores = training if options.held_out else None, None
    if not ((options.conditional or options.shapes) and columns.varies.any()):
        if options.learned:
            scores = empty_scores(*table.shape, training.classes, to_learn=True)
            columns.log_likelihood(table, left_out, scores, report)
        typicality = logs, training.counts[sample]
        return TrainingScores(scores, None, np.arange(table.shape[1]), typicality)

    variables = ColumnVariables.of_training(columns, table, training)
    kept = np.unique(variables.original[columns.varies])
    own = [_own_kind(columns, i, options) for i in kept]
    numeric = options.conditional * sum(kind != Kind.CATEGORY for kind in own)
    added = [Kind.SHARED] * numeric + [Kind.BY_CLASS] * numeric
    conditional = shapes = None
    if options.shapes:
        settings = options.class_factors, options.min_frequency, options.conditional
        shapes, by_fold = ShapeClues.of_training(
            columns, variables, table, training, *settings, report
        )
        added += [Kind.SHAPE if second < 0 else Kind.PAIR for _, second in shapes.terms]
    first, last = len(kept), len(kept) + len(KINDS) * numeric

    if options.learned:
        scores = empty_scores(len(table), first + len(added), training.classes, to_learn=True)
        distinct = Columns.of_clues([columns.clues[i] for i in kept], training.classes)
        distinct.log_likelihood(table.iloc[:, kept], left_out, scores[:, :first], report)
        if shapes is not None and options.held_out:
            shapes.score(by_fold, scores[:, last:])
        elif shapes is not None:
            shapes.log_likelihood(table, scores[:, last:])
    if numeric:
        out = None if scores is None else scores[:, first:last]
        conditional, more = _score_conditionally(
            columns, variables, table, training, options, sample, out, report
        )
        logs = np.c_[logs, more]
    logs = np.c_[logs, np.full((len(sample), first + len(added) - last), np.nan)]
    original = np.r_[variables.original, table.shape[1] + np.arange(len(added))]
    typicality = logs, training.counts[sample]
    return TrainingScores(scores, np.array(own + added), original, typicality, conditional, shapes)


def _own_kind(columns: Columns, position: int, options: Options) -> Kind:
    clue = columns.clues[position]
    if isinstance(clue, Categorical):
        return Kind.CATEGORY
    return Kind.CHOSEN if options.shapes and clue.name in options.chosen else Kind.NUMBER


def _score_conditionally(
    columns: Columns,
    variables: ColumnVariables,
    table: pd.DataFrame,
    training: Training,
    options: Options,
    sample: np.ndarray,
    out: np.ndarray | None,
    report: Report,
) -> tuple[ConditionalClues, np.ndarray]:
    """Fit the conditional clues, write their scores, and find the `sample`'s tail probabilities."""
    report("Relating columns", 0)
    values = variables.read(columns, table)
    clues, shrinkage = ConditionalClues.of_training(columns, variables, values, training, report)
    clues = replace(clues, linear=options.shapes)
    pieces = (
        clues.held_out_pieces(values, training, shrinkage)
        if options.held_out
        else clues.pieces(values)
    )
    place, done = np.full(len(table), -1), 0
    place[sample] = np.arange(len(sample))
    own = np.empty((len(sample), 1, len(KINDS), len(clues.targets)))
    for rows, squares, variances in pieces:
        if out is not None:
            out[rows] = clues.log_density(squares, variances)
        at = np.flatnonzero(place[rows] >= 0)
        own[place[rows][at], 0] = squares[at, training.truth[rows][at]]
        done += len(squares)
        report("Scoring cases", done / len(table))
    return clues, clues.log_typicality(own)[..., 0]
