"""Fit an additive logistic model of step functions by gradient boosting.

The log odds are a sum of terms, each a table over the bins of one column or of a pair: a
generalised additive model with pairwise interactions. Many small steps smooth each table, and
stopping early shrinks it. Fitted together, columns that repeat each other share their effect.

The model is fitted once in each fold of a cross-validation. The cases that a fold leaves out say
when to stop, and later give the weights an honest score to learn from. New cases get the mean of
the folds' tables. A column's table only rises, or only falls, unless a turn is significant.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from pymc_composite._pymc.progress import Report
from pymc_composite.learning.steps import TIE, histogram, step_each_term

# Boosting stops after so many rounds without progress. A large table has fewer rounds in all, so
# that they visit about so many cells by (fold, case, term, class).
PATIENCE, FEWEST_ROUNDS, MOST_ROUNDS, MOST_WORK = 8, 30, 300, 10**9
# A round steps only in the terms whose statistic is at least this share of the largest.
GREED = 0.3
# How often chance may reach the statistic that lets a split turn against its column's trend, and
# the one that admits any pair. Both are low because the best of many splits is tested.
TURN_LEVEL, PAIR_LEVEL = 1e-4, 1e-3
# Pairs are sought among so many of the strongest columns. So many are fitted, and they are kept if
# they take both this share and so many nats off the held-out loss.
COLUMNS_TO_PAIR, MOST_PAIRS, PAIRS_SHARE, PAIRS_NATS = 30, 20, 0.015, 8.0
_TURN_OF_ONE_CLASS = stats.chi2.isf(TURN_LEVEL, 1)
_PROGRESS = 2e-5  # the least fall in the held-out loss, per case, that is worth more rounds


class Design(NamedTuple):
    """The cases' bins by (column, case), each column's size and kind, and the cases' classes."""

    codes: np.ndarray
    sizes: np.ndarray
    ordered: np.ndarray
    truth: np.ndarray


class Folds(NamedTuple):
    """How much each case counts, by (fold, case), for fitting and for deciding when to stop."""

    fitted: np.ndarray
    held_out: np.ndarray


class Boosted(NamedTuple):
    """Tables by (fold, cell, class), with the held-out loss and the fit by (fold, case, class)."""

    tables: list[np.ndarray]
    loss: float
    probability: np.ndarray


def fit_tables(
    design: Design, folds: Folds, classes: int, with_pairs: bool, report: Report
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Fit each column's table, and then those of the pairs that the residuals call for.

    The result is the terms, in rows of two columns or of one and -1, and their tables.
    """
    counts = folds.held_out.sum(axis=0)
    prior = np.bincount(design.truth, counts, classes) / counts.sum()
    start = np.tile(prior, (*folds.fitted.shape, 1))
    terms = np.c_[np.arange(len(design.sizes)), np.full(len(design.sizes), -1)]
    # Steps are taken in turn, so the turns must not depend on the order of the columns.
    terms = terms[_strongest_first(_statistics(design, terms, counts, start[0]))]
    alone = _boost(design, terms, folds, start, report)
    for (column, _), by_fold in zip(terms, alone.tables, strict=True):
        for fit in zip(by_fold, folds.fitted, alone.probability, strict=True):
            _level_slight_turns(design, column, *fit)
    if not with_pairs or len(terms) < 2:
        return terms, alone.tables

    candidates = np.array(list(combinations(terms[:COLUMNS_TO_PAIR, 0], 2)))
    found = _statistics(design, candidates, counts, alone.probability.mean(axis=0))
    chance = stats.chi2.isf(PAIR_LEVEL / len(candidates), 3 * (classes - 1))
    pairs = candidates[_strongest_first(found)[: min(MOST_PAIRS, (found > chance).sum())]]
    if len(pairs):
        paired = _boost(design, pairs, folds, alone.probability, report)
        if alone.loss - paired.loss > max(PAIRS_SHARE * alone.loss, PAIRS_NATS):
            return np.r_[terms, pairs], alone.tables + paired.tables
    return terms, alone.tables


def _boost(
    design: Design, terms: np.ndarray, folds: Folds, start: np.ndarray, report: Report
) -> Boosted:
    """Add to the probabilities at the `start` for as long as the held-out loss falls."""
    probability, (count, cases, classes) = start.copy(), start.shape
    starts = np.r_[0, np.cumsum(np.r_[design.sizes, 1][terms].prod(axis=1))]
    tables, trends = np.zeros((count, starts[-1], classes)), np.zeros((count, len(terms), classes))
    statistics, bar = np.full((count, len(terms)), np.inf), np.full(count, np.inf)
    may_turn = np.zeros(statistics.shape, dtype=bool)
    turn = stats.chi2.isf(TURN_LEVEL, classes - 1)

    fold, case = np.nonzero(folds.held_out)
    weights, own = folds.held_out[fold, case], (fold * cases + case) * classes + design.truth[case]
    least, waited = -weights @ np.log(start.take(own)), 0
    best = tables.copy(), start
    rounds = np.clip(MOST_WORK // (start.size * len(terms)), FEWEST_ROUNDS, MOST_ROUNDS)
    for done in range(rounds):
        report("Fitting shapes", done / rounds)
        for f in range(count):
            state = probability[f], tables[f], statistics[f], trends[f], may_turn[f]
            step_each_term(*design, terms, starts, folds.fitted[f], *state, bar[f], turn)
        bar = GREED * statistics.max(axis=1)
        loss = -weights @ np.log(probability.take(own))
        waited = 0 if loss < least - _PROGRESS * weights.sum() else waited + 1
        if loss < least / TIE:
            least, best = loss, (tables.copy(), probability.copy())
        if waited > PATIENCE:
            break
    return Boosted(np.split(best[0], starts[1:-1], axis=1), least, best[1])


def _level_slight_turns(
    design: Design, column: int, table: np.ndarray, counts: np.ndarray, probability: np.ndarray
) -> None:
    """Replace each class's part of a table with its isotonic regression, unless they differ.

    Steps that correct earlier ones leave ripples. The test is Wald's, with the curvature by bin.
    """
    classes, rises = table.shape[1], np.diff(table, axis=0)
    turns = np.flatnonzero((rises > 1e-12).any(axis=0) & (rises < -1e-12).any(axis=0))
    if not (design.ordered[column] and len(turns)):
        return
    codes, sizes, _, truth = design
    curvature = histogram(codes, sizes, column, -1, truth, counts, probability)[:, classes:] + 1e-3
    for k in turns:
        own, weights = table[:, k], curvature[:, k]
        fits = [
            optimize.isotonic_regression(own, weights=weights, increasing=up).x
            for up in (True, False)
        ]
        distances = [weights @ (own - fit) ** 2 * (classes / (classes - 1)) ** 2 for fit in fits]
        if min(distances) < _TURN_OF_ONE_CLASS:
            table[:, k] = fits[np.argmin(distances)]


def _statistics(
    design: Design, terms: np.ndarray, counts: np.ndarray, probability: np.ndarray
) -> np.ndarray:
    """Compute the score statistic of each term's best split, by a round that takes no step."""
    found, classes = np.full(len(terms), np.inf), probability.shape[1]
    state = np.zeros((0, classes)), found, np.zeros((len(terms), classes)), found < 0
    step_each_term(*design, terms, np.zeros(0, int), counts, probability, *state, np.inf, np.inf)
    return found


def _strongest_first(statistics: np.ndarray) -> np.ndarray:
    return np.argsort(-statistics.round(6), kind="stable")
