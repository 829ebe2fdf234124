"""The cross-entropy of equation 1 or 7 as a function of the weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_composite._support.jit import compiled
from pymc_composite.errors import listing
from pymc_composite.learning.cases import Cases

# A clue that rules a wrong hypothesis out does so at any positive weight, but not at 0.
TOKEN_WEIGHT = 1e-9
_RULED_OUT = 1e30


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
    log_prior: np.ndarray

    def __call__(self, weights: np.ndarray, counts: np.ndarray, curved: bool = False) -> Slope:
        """Sum the loss over the cases, each taken `counts` times."""
        values = self.cases.values
        columns = np.broadcast_to(weights, values.shape[1:]).copy()
        truth, values = self.cases.truth, values.transpose(0, 2, 1)
        loss, doubt, *slopes = _sweep(
            values, truth, self._reference, counts, self.log_prior, columns, curved
        )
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


@compiled(nogil=True, fastmath={"contract", "reassoc"})
def _sweep(
    values: np.ndarray,
    truth: np.ndarray,
    reference: np.ndarray,
    counts: np.ndarray,
    log_prior: np.ndarray,
    weights: np.ndarray,
    curved: bool,
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Read the array, of shape (case, hypothesis, clue), once. Copy no more than one case."""
    clues, hypotheses = weights.shape
    # Clues go last, where the loops are long enough to be vectorised.
    by_hypothesis = weights.T.copy()
    ratio = np.empty((hypotheses, clues))
    gradient, curvature = np.zeros_like(ratio), np.zeros_like(ratio)
    score, base, loss = np.empty(hypotheses), np.empty(clues), 0.0
    doubt = np.zeros(len(values))
    for case in range(len(values)):
        if counts[case] == 0:
            continue
        for i in range(clues):
            base[i] = values[case, reference[case], i]
        for j in range(hypotheses):
            total = 0.0
            for i in range(clues):
                term = values[case, j, i] - base[i]
                term = min(max(term, -_RULED_OUT), _RULED_OUT) if term == term else 0.0
                ratio[j, i] = term
                total += by_hypothesis[j, i] * term
            score[j] = log_prior[j] + total
        top = score.max()
        loss -= counts[case] * (score[truth[case]] - top)
        for j in range(hypotheses):
            score[j] = np.exp(score[j] - top)
        total = score.sum()
        loss += counts[case] * np.log(total)
        doubt[case] = 1 - score[truth[case]] / total
        for j in range(hypotheses):
            p = score[j] / total
            pull = counts[case] * (p - (j == truth[case]))
            for i in range(clues):
                gradient[j, i] += pull * ratio[j, i]
            if curved:
                for i in range(clues):
                    curvature[j, i] += counts[case] * p * (1 - p) * ratio[j, i] ** 2
    return loss, doubt, gradient.T, curvature.T
