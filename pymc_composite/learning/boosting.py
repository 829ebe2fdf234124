"""Fit an additive logistic model of step functions by gradient boosting.

The log odds are a sum of terms, each a table over the bins of one column or of a pair: a
generalised additive model with pairwise interactions. Many small steps smooth each table, and
stopping early shrinks it. Fitted together, columns that repeat each other share their effect.

The model is fitted once in each fold of a cross-validation. The cases that a fold leaves out say
when to stop, and later give the weights an honest score to learn from. New cases get the mean of
the folds' tables. A column's table only rises, or only falls, unless a turn is significant.

A step splits one table, in two for a column and in four for a pair, and moves each part by a
fraction of its Newton step G / (H + ridge). G and H sum the slope and the curvature of the
multinomial log-likelihood over the part's cases. The split with the largest score statistic,
Σ G² / (H + ridge), is taken. An ordered column is split into lower and higher bins, and any other
into one bin and the rest. Where a straight line over an ordered column's bins does nearly as well
as a split, the step is that line, which keeps a small table's histogram smooth.

Arrays of sums hold each class's G and then each class's H along their last axis. The loops avoid
array expressions, which Numba is slow to compile.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from pymc_composite._numerics.jit import compiled
from pymc_composite._pymc.progress import Report
from pymc_composite.learning.bins import MISSING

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


LEARNING_RATE, RIDGE, LARGEST_NEWTON_STEP = 0.25, 3.0, 4.0
# The best of many splits is flattered by chance, so it needs this many times a line's statistic.
SPLIT_OVER_LINE = 3.0
TIE = 1 + 1e-9  # so that rounding does not choose between equal splits


@compiled(nogil=True, error_model="numpy")
def step_each_term(
    codes: np.ndarray,
    sizes: np.ndarray,
    ordered: np.ndarray,
    truth: np.ndarray,
    terms: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    probability: np.ndarray,
    tables: np.ndarray,
    statistics: np.ndarray,
    trends: np.ndarray,
    may_turn: np.ndarray,
    bar: float,
    turn: float,
) -> None:
    """Update each term's statistic, and step in those that reach the `bar`.

    The first step of an ordered column sets its trend. Steps against the trend are barred until
    the statistic of one exceeds `turn`. The arguments from `probability` to `may_turn` are updated.
    """
    classes = probability.shape[1]
    no_trend = np.zeros(classes)
    for t in range(len(terms)):
        if statistics[t] < bar / 2:  # a weak term is looked at again once the bar has come down
            continue
        a, b = terms[t, 0], terms[t, 1]
        sums = histogram(codes, sizes, a, b, truth, counts, probability)
        step = np.zeros((len(sums), classes))
        if b >= 0:
            statistic = _split_pair(sums, sizes[a], sizes[b], ordered[a], ordered[b], step)
        else:
            statistic, cut = _best_cut(sums, ordered[a], no_trend)
            if ordered[a] and not may_turn[t]:
                along, cut_along = _best_cut(sums, ordered[a], trends[t])
                may_turn[t] = statistic > max(turn, along * TIE)
                if not may_turn[t]:
                    statistic, cut = along, cut_along
            _write_step(sums, ordered[a], cut, step)
            if ordered[a] and len(sums) > 2:
                trend = no_trend if may_turn[t] else trends[t]
                statistic = _prefer_line(sums, trend, statistic, step)
        statistics[t] = statistic
        if statistic >= bar and statistic > 0:
            is_first = np.count_nonzero(trends[t]) == 0
            for k in range(classes):
                trends[t, k] += is_first * (step[-1, k] - step[0, k])
                for cell in range(len(step)):
                    tables[starts[t] + cell, k] += step[cell, k]
            _move(codes, sizes, a, b, step, probability)


@compiled(nogil=True, error_model="numpy", fastmath={"contract"})
def histogram(
    codes: np.ndarray,
    sizes: np.ndarray,
    a: int,
    b: int,
    truth: np.ndarray,
    counts: np.ndarray,
    probability: np.ndarray,
) -> np.ndarray:
    """Sum over the cases in each cell of the table of columns `a` and `b`, or of `a` alone."""
    classes, width = probability.shape[1], sizes[b] if b >= 0 else 1
    sums = np.zeros((sizes[a] * width, 2 * classes))
    for case in range(len(truth)):
        i, j, count = codes[a, case], codes[b, case] if b >= 0 else np.uint8(0), counts[case]
        if count > 0 and i != MISSING and j != MISSING:
            cell = np.uint64(i * width + j)
            sums[cell, truth[case]] += count
            for k in range(classes):
                expected = count * probability[case, k]
                sums[cell, k] -= expected
                sums[cell, np.uint64(classes + k)] += expected * (1 - probability[case, k])
    return sums


@compiled(nogil=True, error_model="numpy", fastmath={"contract"})
def _move(
    codes: np.ndarray, sizes: np.ndarray, a: int, b: int, step: np.ndarray, probability: np.ndarray
) -> None:
    """Add a step to the log probabilities of the cases, and normalise them again."""
    classes, width = probability.shape[1], sizes[b] if b >= 0 else 1
    factor = np.zeros((len(step), classes))
    for at in range(len(step)):
        for k in range(classes):
            factor[at, k] = np.exp(step[at, k])
    for case in range(len(probability)):
        i, j = codes[a, case], codes[b, case] if b >= 0 else np.uint8(0)
        if i != MISSING and j != MISSING:
            cell, total = np.uint64(i * width + j), 0.0
            for k in range(classes):
                total += probability[case, k] * factor[cell, k]
            total = 1 / total
            for k in range(classes):
                probability[case, k] *= factor[cell, k] * total


@compiled(error_model="numpy")
def _best_cut(sums: np.ndarray, ordered: bool, trend: np.ndarray) -> tuple[float, int]:
    """Find the best split of sums by bin, among those that do not run against the `trend`."""
    classes = len(trend)
    whole, part = np.zeros(2 * classes), np.zeros(2 * classes)
    for i in range(len(sums)):
        for k in range(2 * classes):
            whole[k] += sums[i, k]
    best, cut = 0.0, -1
    for i in range(len(sums) - ordered):
        statistic = along = 0.0
        for k in range(classes):
            h = classes + k
            part[k], part[h] = part[k] * ordered + sums[i, k], part[h] * ordered + sums[i, h]
            inside = part[k] / (part[h] + RIDGE)
            outside = (whole[k] - part[k]) / (whole[h] - part[h] + RIDGE)
            statistic += inside * part[k] + outside * (whole[k] - part[k])
            along += trend[k] * (outside - inside)
        if statistic > best * TIE + 1e-9 and along >= 0:
            best, cut = statistic, i
    return best * (classes - 1) / classes, cut


@compiled(error_model="numpy")
def _write_step(sums: np.ndarray, ordered: bool, cut: int, step: np.ndarray) -> None:
    """Write the step of each bin for a split at `cut`, which is -1 for none."""
    classes, first = step.shape[1], 0 if ordered else cut
    parts = np.zeros((2, 2 * classes))
    for i in range(len(sums) if cut >= 0 else 0):
        for k in range(2 * classes):
            parts[int(first <= i <= cut), k] += sums[i, k]
    for i in range(len(sums)):
        side = int(first <= i <= cut)
        for k in range(classes):
            newton = parts[side, k] / (parts[side, classes + k] + RIDGE) * (classes - 1) / classes
            step[i, k] = LEARNING_RATE * min(max(newton, -LARGEST_NEWTON_STEP), LARGEST_NEWTON_STEP)


@compiled(error_model="numpy")
def _prefer_line(sums: np.ndarray, trend: np.ndarray, of_split: float, step: np.ndarray) -> float:
    """Replace a split's step with a line over the bins, unless the split is far better."""
    bins, classes = step.shape
    lines = np.zeros((2, classes))
    statistic = along = 0.0
    for k in range(classes):
        g = h = gx = hx = hxx = 0.0
        for i in range(bins):
            x = i / (bins - 1)
            g, gx = g + sums[i, k], gx + x * sums[i, k]
            curvature = sums[i, classes + k]
            h, hx, hxx = h + curvature, hx + x * curvature, hxx + x * x * curvature
        centre = hx / (h + 1e-12)
        level, slope = g / (h + RIDGE), (gx - centre * g) / (hxx - centre * hx + RIDGE / 12)
        statistic += (level * g + slope * (gx - centre * g)) * (classes - 1) / classes
        along += trend[k] * slope
        lines[0, k], lines[1, k] = level - slope * centre, slope
    if along < 0 or statistic * SPLIT_OVER_LINE < of_split:
        return of_split
    for k in range(classes):
        for i in range(bins):
            newton = (lines[0, k] + lines[1, k] * i / (bins - 1)) * (classes - 1) / classes
            step[i, k] = LEARNING_RATE * min(max(newton, -LARGEST_NEWTON_STEP), LARGEST_NEWTON_STEP)
    return statistic


@compiled(error_model="numpy")
def _split_pair(
    sums: np.ndarray, rows: int, columns: int, a_ordered: bool, b_ordered: bool, step: np.ndarray
) -> float:
    """Write the best step that splits by either column, and then each side by the other."""
    classes, best = step.shape[1], 0.0
    no_trend = np.zeros(classes)
    for outer, inner, outer_stride, inner_stride, outer_ordered, inner_ordered in (
        (rows, columns, columns, np.int64(1), a_ordered, b_ordered),
        (columns, rows, np.int64(1), columns, b_ordered, a_ordered),
    ):
        whole, part = np.zeros((inner, 2 * classes)), np.zeros((inner, 2 * classes))
        rest, moves = np.zeros((inner, 2 * classes)), np.zeros((inner, classes))
        for i in range(outer):
            for j in range(inner):
                for k in range(2 * classes):
                    whole[j, k] += sums[i * outer_stride + j * inner_stride, k]
        for i in range(outer - outer_ordered):
            for j in range(inner):
                for k in range(2 * classes):
                    added = sums[i * outer_stride + j * inner_stride, k]
                    part[j, k] = part[j, k] * outer_ordered + added
                    rest[j, k] = whole[j, k] - part[j, k]
            inside, inside_cut = _best_cut(part, inner_ordered, no_trend)
            outside, outside_cut = _best_cut(rest, inner_ordered, no_trend)
            if inside + outside <= best * TIE + 1e-9:
                continue
            best = inside + outside
            for side, cut, start, stop in (
                (rest, outside_cut, np.int64(0), outer),
                (part, inside_cut, 0 if outer_ordered else i, i + 1),
            ):
                _write_step(side, inner_ordered, cut, moves)
                for row in range(start, stop):
                    for j in range(inner):
                        for k in range(classes):
                            step[row * outer_stride + j * inner_stride, k] = moves[j, k]
    return best
