"""The cross-entropy of equation 1 or 7 as a function of the weights: Σ -log p(label | case).

One pass over the cases gives the loss, its gradient and the diagonal of its Hessian. That pass is
all that learning costs, so it is a compiled loop. It reads values of shape (case, hypothesis,
clue): with clues last, the loops are long enough to be vectorised. Four cases go together, so that
each weight and each slope is fetched once for them all.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_composite._numerics.jit import compiled
from pymc_composite.errors import listing
from pymc_composite.pooling.learning.cases import Cases

# A clue that rules a wrong hypothesis out does so at any positive weight, but not at 0.
TOKEN_WEIGHT = 1e-9


class Slope(NamedTuple):
    """The loss, its gradient, roughly the diagonal of its Hessian, and each case's doubt."""

    loss: float
    gradient: np.ndarray
    curvature: np.ndarray
    doubt: np.ndarray  # the probability of the hypotheses that are not its own


@dataclass(frozen=True, eq=False)
class CrossEntropy:
    """Weights have a column per hypothesis, the null's unused, or one column if it is None."""

    cases: Cases
    null: int | None
    log_prior: np.ndarray  # by hypothesis, or by case and hypothesis

    def __call__(self, weights: np.ndarray, counts: np.ndarray, curved: bool = False) -> Slope:
        """Sum the loss over the cases, each taken `counts` times."""
        values = self.cases.values.transpose(0, 2, 1)
        rows = np.broadcast_to(weights.T, values.shape[1:]).copy()
        null = -1 if self.null is None else int(self.null)
        known = self.cases.truth, self._reference, counts, np.atleast_2d(self.log_prior)
        loss, doubt, *slopes = sweep(values, self._ratios, *known, rows, null, curved)
        slopes = [slope.T for slope in slopes]
        if self.null is None:
            slopes = [slope.sum(axis=1, keepdims=True) for slope in slopes]
        gradient, curvature = (np.where(self.bounds[1] > 0, slope, 0.0) for slope in slopes)
        return Slope(loss, gradient, curvature, doubt)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that each weight may be, for the loss to be finite."""
        barred = np.zeros(self.cases.values.shape[1:], dtype=bool)
        rules_out = barred.copy()
        for values, truth, _ in self.cases.chunks():
            if np.isfinite(values).all():
                continue
            self._refuse_infinite_density(values)
            against = truth if self.null is None else np.full(len(truth), self.null)
            reference = np.take_along_axis(values, against[:, None, None], axis=2)
            is_true = truth[:, None, None] == np.arange(values.shape[2])
            unknown = np.isnan(values) != np.isnan(reference)
            barred |= (unknown | np.isneginf(reference) | np.isneginf(values) & is_true).any(axis=0)
            rules_out |= np.isneginf(values).any(axis=0)
        if self.null is None:
            barred, rules_out = (x.any(axis=1, keepdims=True) for x in (barred, rules_out))
        else:
            barred[:, self.null] = True
        return np.where(rules_out & ~barred, TOKEN_WEIGHT, 0.0), np.where(barred, 0.0, np.inf)

    def require_usable_clues(self) -> None:
        """Refuse a column in which every weight has to be 0."""
        for j in np.flatnonzero(~self.bounds[1].any(axis=0)):
            if j != self.null:
                where = "" if self.null is None else f" for {listing([self.cases.names[j]])}"
                raise ValueError(
                    f"No clue can have a weight{where}: each is NaN under only some hypotheses, or "
                    "-inf under a case's own or the null. Make a missing clue NaN under all of "
                    "them, smooth the clues, or pass `per_hypothesis=True` and a `null` that fits."
                )

    @cached_property
    def _ratios(self) -> np.ndarray:
        """The log ratios if they may take the values' place, and otherwise none."""
        if not self.cases.disposable:
            return np.empty((0, 0, 0))
        _ = self.bounds  # which are read off the values as they were
        values = self.cases.values.transpose(0, 2, 1)
        take_ratios(values, self._reference)
        return values

    @cached_property
    def _reference(self) -> np.ndarray:
        # With one column any reference cancels, and a case's own hypothesis loses the least digits.
        truth = self.cases.truth
        return truth if self.null is None else np.full_like(truth, self.null)

    def _refuse_infinite_density(self, values: np.ndarray) -> None:
        for i in np.flatnonzero(np.isposinf(values).any(axis=(0, 2))):
            clue = self.cases.clues[i] if self.cases.clues else i
            raise ValueError(
                f"Clue {listing([clue])} has a log-likelihood of +inf. Look for a variance of 0."
            )


RULED_OUT = 1e30


@compiled(nogil=True)
def take_ratios(values: np.ndarray, reference: np.ndarray) -> None:
    """Turn log-likelihoods into log ratios against each case's `reference`, in place."""
    base = np.empty(values.shape[2])
    for case in range(len(values)):
        _ratios(values, case, reference[case], base, values, case)


@compiled(nogil=True, fastmath={"contract", "reassoc"})
def sweep(
    values: np.ndarray,
    ready: np.ndarray,
    truth: np.ndarray,
    reference: np.ndarray,
    counts: np.ndarray,
    log_prior: np.ndarray,
    weights: np.ndarray,
    null: int,
    curved: bool,
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Compute the loss, each case's doubt, and the gradient and curvature by (hypothesis, clue).

    `ready` holds the ratios of all the cases, or is empty if they must be taken from `values`.
    Those of the `null`, which is -1 if there is none, are all 0 and are skipped.
    `log_prior` has a row for each case, or one for them all.
    """
    are_ratios = len(ready) > 0
    hypotheses, clues = weights.shape
    gradient, curvature = np.zeros_like(weights), np.zeros_like(weights)
    copies, base = np.zeros((4, hypotheses, clues), ready.dtype), np.empty(clues)
    ratios = ready if are_ratios else copies
    score, bend = np.zeros((4, hypotheses)), np.zeros((4, hypotheses))
    active, at = np.flatnonzero(counts), np.zeros(4, dtype=np.uint64)
    loss, doubt = 0.0, np.zeros(len(values))
    for start in range(0, len(active), 4):
        cases = active[start : start + 4]
        for n, case in enumerate(cases):
            at[n] = case if are_ratios else n
            if not are_ratios:
                _ratios(values, case, reference[case], base, copies, n)
        a, b, c, d = at[0], at[1], at[2], at[3]
        for j in range(hypotheses):
            first = second = third = fourth = 0.0
            for i in range(0 if j == null else clues):
                first += weights[j, i] * ratios[a, j, i]
                second += weights[j, i] * ratios[b, j, i]
                third += weights[j, i] * ratios[c, j, i]
                fourth += weights[j, i] * ratios[d, j, i]
            score[0, j], score[1, j], score[2, j], score[3, j] = first, second, third, fourth
        score[len(cases) :] = 0.0
        for n, case in enumerate(cases):
            top, total, own = -np.inf, 0.0, truth[case]
            prior_row = case if len(log_prior) > 1 else 0
            for j in range(hypotheses):
                score[n, j] += log_prior[prior_row, j]
                top = max(top, score[n, j])
            loss -= counts[case] * (score[n, own] - top)
            for j in range(hypotheses):
                score[n, j] = np.exp(score[n, j] - top)
                total += score[n, j]
            loss += counts[case] * np.log(total)
            doubt[case] = 1 - score[n, own] / total
            for j in range(hypotheses):
                p = score[n, j] / total
                score[n, j], bend[n, j] = (
                    counts[case] * (p - (j == own)),
                    counts[case] * p * (1 - p),
                )
        for j in range(hypotheses):
            first, second, third, fourth = score[0, j], score[1, j], score[2, j], score[3, j]
            for i in range(0 if j == null else clues):
                pair = first * ratios[a, j, i] + second * ratios[b, j, i]
                gradient[j, i] += pair + third * ratios[c, j, i] + fourth * ratios[d, j, i]
            for n in range(len(cases) if curved else 0):
                row, factor = at[n], bend[n, j]
                for i in range(clues):
                    curvature[j, i] += factor * np.float64(ratios[row, j, i]) ** 2
    return loss, doubt, gradient, curvature


@compiled(inline="always")
def _ratios(
    values: np.ndarray, case: int, reference: int, base: np.ndarray, out: np.ndarray, at: int
) -> None:
    for i in range(len(base)):
        base[i] = values[case, reference, i]
    for j in range(values.shape[1]):
        for i in range(len(base)):
            term = values[case, j, i] - base[i]
            out[at, j, i] = min(max(term, -RULED_OUT), RULED_OUT) if term == term else 0.0
