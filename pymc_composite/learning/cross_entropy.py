"""The cross-entropy of equation 1 or 7 as a function of the weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_composite.errors import listing
from pymc_composite.learning.cases import Cases
from pymc_composite.learning.sweep import sweep, take_ratios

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
