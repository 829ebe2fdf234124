"""Labelled cases, checked and put in one order.

A case without a label stays in the table with a count of 0, so that no values are copied. It says
nothing about p(label | clues), and to label it by the pool's verdict would inflate the weights.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.labels import (
    axis_labels,
    label_order,
    positions_by_label,
    require_unique,
    row_labels,
)
from pymc_composite._data.memory import require_memory
from pymc_composite._data.tables import as_floats, as_index, as_pandas, unmasked
from pymc_composite.errors import listing
from pymc_composite.pooling.arrays import clue_and_hypothesis_last

CELLS_PER_CHUNK = 2**20
# Where labels are partial, two hypotheses must have so many labelled cases each.
FEWEST_LABELS = 3
# What learning holds at most, in numbers per weight, per entry of a chunk, and per case.
_PER_WEIGHT, _PER_CHUNK, _PER_CASE = 100, 4, 12


@dataclass(frozen=True, eq=False)
class Cases:
    """Log-likelihoods of shape (case, clue, hypothesis), and what is known of each case."""

    values: np.ndarray
    truth: np.ndarray  # the position of each case's hypothesis
    counts: np.ndarray  # how much each case counts
    clues: list[Hashable] | None
    hypotheses: list[Hashable] | None
    disposable: bool = False  # whether learning may overwrite the values, from `empty_scores`
    factors: np.ndarray | float = 1.0  # by hypothesis: the part of the counts due to `class_weight`
    index: pd.Index | None = None  # the cases' labels

    @property
    def names(self) -> list[Hashable]:
        """The hypotheses' labels, or their positions if they have none."""
        return self.hypotheses or list(range(self.values.shape[2]))

    @cached_property
    def totals(self) -> np.ndarray:
        """How much each hypothesis's cases count together."""
        return np.bincount(self.truth, self.counts, len(self.names))

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the values, truth and counts of the cases that count, a few at a time."""
        for rows in row_chunks(*self.values.shape):
            counted = self.counts[rows] > 0
            kept = rows if counted.all() else rows.start + np.flatnonzero(counted)
            yield self.values[kept], self.truth[kept], self.counts[kept]


def row_chunks(rows: int, *others: int) -> Iterator[slice]:
    """Cut the first axis of an array of this shape into pieces that are cheap to copy."""
    step = max(1, CELLS_PER_CHUNK // int(np.prod(others)))
    return (slice(start, start + step) for start in range(0, rows, step))


def read_cases(
    log_likelihood: Any,
    labels: Any,
    sample_weight: Any,
    class_weight: Any,
    clues: Sequence[Hashable] | None,
    hypotheses: Sequence[Hashable] | None,
    disposable: bool = False,
) -> Cases:
    """Read the arguments of `learn_weights`. An array of floats is not copied."""
    log_likelihood = clue_and_hypothesis_last(log_likelihood)
    what = "The log-likelihood"
    if isinstance(log_likelihood, xr.DataArray) and _is_lazy(log_likelihood):
        remedy = "Learn from fewer cases, or pass `.drop_encoding()` of it if it is already loaded."
        require_memory(log_likelihood.shape, what, remedy)
    values = log_likelihood if disposable else as_floats(log_likelihood, what, copy=False)
    if values.ndim != 3 or 0 in values.shape or values.shape[2] < 2:
        raise ValueError(
            f"The log-likelihood has shape {values.shape}, but needs shape (case, clue, "
            "hypothesis), with at least one case, one clue and two hypotheses."
        )
    _require_room(values.shape, in_place=values.flags.c_contiguous or disposable)
    index, own_clues, own_hypotheses = axis_labels(log_likelihood)
    clues = _name_axis(own_clues, clues, values.shape[1], "clues")
    hypotheses = _name_axis(own_hypotheses, hypotheses, values.shape[2], "hypotheses")
    names = hypotheses or list(range(values.shape[2]))

    truth = _positions(_per_case(labels, index, len(values), "`labels`", partial=True), names)
    if index is None and isinstance(labels, pd.Series):
        index = labels.index
    labelled = truth >= 0
    if sample_weight is not None:
        given = _per_case(sample_weight, index, len(values), "`sample_weight`", not labelled.all())
        sample_weight = given[labelled]
    if not labelled.all():
        _require_enough_labels(truth[labelled], names)
    truth, counts = np.maximum(truth, 0), np.zeros(len(values))
    counts[labelled] = read_sample_weight(sample_weight, None, int(labelled.sum()))
    factors = class_factors(class_weight, truth, counts, names)
    counts = counts * factors[truth]
    if len(np.unique(truth[counts > 0])) < 2:
        raise ValueError(
            "The cases that count all have one label, so nothing shows which clues tell the "
            "hypotheses apart. Give cases of at least two."
        )
    values = values if disposable else np.ascontiguousarray(values)
    return Cases(values, truth, counts, clues, hypotheses, disposable, factors, index)


def _require_enough_labels(truth: np.ndarray, names: Sequence[Hashable]) -> None:
    totals = np.bincount(truth, minlength=len(names))
    if (totals >= FEWEST_LABELS).sum() < 2:
        raise ValueError(
            f"Too few cases have a label to learn weights from: the hypotheses {listing(names)} "
            f"have {listing(totals)}, and two of them need at least {FEWEST_LABELS} each. Label "
            "more cases, or keep the default weights."
        )


def _is_lazy(array: xr.DataArray) -> bool:
    """Tell whether the values may still be in a file, or yet to be computed."""
    return array.chunks is not None or "source" in array.encoding


def _require_room(shape: tuple[int, ...], in_place: bool) -> None:
    """Refuse a problem whose working arrays would not fit, with any copy of the values."""
    cases, weights = shape[0], shape[1] * shape[2]
    chunk = min(cases * weights, max(weights, CELLS_PER_CHUNK))
    working = _PER_WEIGHT * weights + _PER_CHUNK * chunk + _PER_CASE * cases
    what = f"The working space to learn from log-likelihoods of shape {shape}"
    needed = working + (0 if in_place else cases * weights)
    require_memory([needed], what, "Learn from fewer cases or clues.")


def read_sample_weight(sample_weight: Any, index: pd.Index | None, size: int) -> np.ndarray:
    """Take whole numbers for counts of cases, and scale any others to a mean of 1."""
    if sample_weight is None:
        return np.ones(size)
    counts = as_floats(_per_case(sample_weight, index, size, "`sample_weight`"), "`sample_weight`")
    if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
        raise ValueError("`sample_weight` must be finite, not negative and not all zero.")
    return counts.round() if are_whole(counts) else _with_mean_of_one(counts, counts > 0)


def are_whole(weights: np.ndarray) -> bool:
    """Tell whether weights are counts, but for rounding."""
    return np.allclose(weights, weights.round(), rtol=1e-9, atol=0)


def _with_mean_of_one(weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    weights = weights / weights.max()
    return weights * (counts.sum() / (weights @ counts))


def class_factors(
    class_weight: Any, truth: np.ndarray, counts: np.ndarray, names: Sequence[Hashable]
) -> np.ndarray:
    """Compute the factor on each hypothesis's cases. Unless whole, they keep the cases' total."""
    if class_weight is None:
        return np.ones(len(names))
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(truth, counts, len(names))
        return totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf)
    if not isinstance(class_weight, Mapping):
        raise ValueError("`class_weight` must be None, 'balanced' or a mapping by label.")
    whole = dict.fromkeys(names, 1.0) | dict(class_weight)
    factors = as_floats(list(whole.values()), "`class_weight`")
    if not (np.isfinite(factors).all() and (factors >= 0).all()):
        raise ValueError("`class_weight` must be finite and not negative.")
    factors = factors[label_order(whole, names, "`class_weight`")]
    totals = np.bincount(truth, counts, len(names)) * (factors > 0)
    return factors if are_whole(factors) or not totals.any() else _with_mean_of_one(factors, totals)


def _name_axis(own: Any, given: Any, size: int, what: str) -> list[Hashable] | None:
    if own is None and given is None:
        return None
    labels = as_index(own if given is None else given).tolist()
    if len(labels) != size or (own is not None and labels != own.tolist()):
        raise ValueError(
            f"`{what}` must name the {size} {what} of the log-likelihood in order, and is needed "
            "only where it has no labels of its own."
        )
    require_unique(labels, f"The labels of the {what}")
    return labels


def _per_case(
    given: Any, index: pd.Index | None, size: int, what: str, partial: bool = False
) -> np.ndarray:
    """Put entries in the cases' order. If `partial`, cases that a Series omits get None."""
    own, given = row_labels(given), unmasked(as_pandas(given))
    entries = as_index(given).to_numpy() if isinstance(given, list | tuple) else np.asarray(given)
    if partial and own is not None and index is not None and entries.ndim == 1 and len(own) < size:
        omitted = index[~index.isin(own)]
        if unknown := own[~own.isin(index)].tolist():
            raise ValueError(
                f"{what} names the case {listing(unknown)}, which the log-likelihood lacks. Index "
                f"it by the cases {listing(index)}."
            )
        own = as_index([*own, *omitted])
        entries = np.r_[pd.Series(entries).to_numpy(object), [None] * len(omitted)]
    if entries.shape != (size,):
        raise ValueError(f"{what} has shape {entries.shape}. Give one for each of {size} cases.")
    if own is None or index is None or own.equals(index):
        return entries
    return entries[label_order(own, list(index), what)]


def _positions(labels: np.ndarray, names: Sequence[Hashable]) -> np.ndarray:
    """Find each label among the hypotheses. A missing one is at -1."""
    codes, found = pd.factorize(pd.Index(labels) if labels.dtype.kind in "mM" else labels)
    position = positions_by_label(names)
    if unknown := [label for label in found if label not in position]:
        raise ValueError(
            f"The labels {listing(unknown)} are not among the hypotheses {listing(names)}. "
            "`hypotheses=` names the last axis of the log-likelihood."
        )
    return np.array([*(position[label] for label in found), -1])[codes]
