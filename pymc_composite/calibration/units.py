"""The units of the data, their scores, and the estimate of J that is made from those.

A unit is the smallest piece of data that can be put in a cluster: a replicate, or a clue if there
is only one replicate. Its score is the gradient of its own terms of the log-likelihood. Every
estimator of J, except simulation, sums products of the scores of units that may depend on each
other.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from pymc_composite._data.labels import Rows, group_codes, is_serial, same_labels
from pymc_composite._data.tables import as_index
from pymc_composite._density import Maximum, slopes_along
from pymc_composite.calibration.likelihood import Arguments, Likelihood, UnitWeights, kish
from pymc_composite.errors import listing
from pymc_composite.model.clue import along_clue_axis, replicate_axis
from pymc_composite.model.potential import groups_of, replicate_labels
from pymc_composite.model.record import refuse_counts


@dataclass(frozen=True)
class Scores:
    """Each unit's log-likelihood and score at a maximum, for each variable in turn."""

    terms: np.ndarray
    slopes: np.ndarray  # along each axis of the maximum's basis

    def first(self, size: int) -> "Scores":
        """Keep the slopes along the first `size` axes."""
        return Scores(self.terms, self.slopes[:, :size])

    def by_unit(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Sum the slopes over variables that share `count` units, and flag those with data."""
        slopes = self.slopes.reshape(-1, count, self.slopes.shape[-1]).sum(axis=0)
        return slopes, self.terms.reshape(-1, count).any(axis=0)


@dataclass(frozen=True)
class Variability:
    """An estimate of J, the variance of the score, with what it was estimated from.

    The `matrix` is in the basis of the maximum, in which H is the identity.
    """

    matrix: np.ndarray
    source: str
    count: float  # about how many independent scores went into it
    cluster_terms: np.ndarray | None = None  # each cluster's log-likelihood
    cluster_labels: pd.Index | None = None
    jackknife: np.ndarray | None = None  # J without each batch of simulations in turn
    # What the design gives every parameter. Under plain clusters each has its own.
    df: float | None = None
    doubts: tuple[str, ...] = ()
    raw: np.ndarray | None = None  # the sum of products, if `matrix` had to be made positive


type Estimator = Callable[[Scores], Variability]


@dataclass(frozen=True)
class Units:
    """The likelihood of one data set, split into units.

    Row k of every observed variable is the same unit, unless the user labels each variable's rows
    separately. Arrays list the units of the first variable, then those of the second, and so on.
    """

    likelihood: Likelihood
    arguments: Arguments
    shapes: dict[str, tuple[int, ...]]  # of each array of terms
    axes: dict[str, int | None]  # along which its units lie
    are_replicates: bool
    _latest: list = field(default_factory=list, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, likelihood: Likelihood, arguments: Arguments = None) -> Self:
        """Split a likelihood into its replicates or, if there is only one, into its clues."""
        axes, start = likelihood.clue_axes, likelihood.whole_start[likelihood.active]
        shapes = {name: x.shape for name, x in likelihood.terms_at(start, arguments).items()}
        rows = {name: replicate_axis(len(shapes[name]), axes[name]) for name in axes}
        several = any(row is not None and shapes[name][row] > 1 for name, row in rows.items())
        return cls(likelihood, arguments, shapes, rows if several else axes, several)

    @property
    def counts(self) -> dict[str, int]:
        """The number of units of each variable."""
        return {k: 1 if axis is None else self.shapes[k][axis] for k, axis in self.axes.items()}

    @cached_property
    def weights(self) -> UnitWeights:
        """The weights of every unit of each variable in turn."""
        return self.likelihood.read_weights(self.likelihood.given(self.arguments), self.counts)

    @cached_property
    def typical_weight(self) -> float:
        """J over H, if the terms were independent."""
        return kish(self.weights.sample * self.weights.clue)

    def weighted_gradient(self, position: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Differentiate the sum of the units' log-likelihoods, each times its weight."""
        arrays = [
            np.ones(shape) * along_clue_axis(own, len(shape), self.axes[name])
            for (name, shape), own in zip(
                self.shapes.items(), self.split(weights).values(), strict=True
            )
        ]
        return self.likelihood.weighted_gradient(position, arrays, self.arguments)

    def terms(self, position: np.ndarray, separable: bool = False) -> np.ndarray:
        """Evaluate the log-likelihood of every unit or, if rows interact, its `separable` form."""
        terms = self.likelihood.terms_at(position, self.arguments)
        if separable:
            terms |= self.likelihood.separable_terms_at(position, self.arguments)
        others = {k: tuple(set(range(x.ndim)) - {self.axes[k]}) for k, x in terms.items()}
        return np.concatenate([np.ravel(x.sum(axis=others[k])) for k, x in terms.items()])

    def scores(self, best: Maximum) -> Scores:
        """Compute every unit's score at a maximum, by differences. The last result is cached."""
        if not self._latest or self._latest[0] is not best:
            found = Scores(self.terms(best.position), slopes_along(self.terms, *best.differences))
            self._latest[:] = best, found
        return self._latest[-1]

    @property
    def count(self) -> int:
        """The number of units, which the variables must share."""
        remedy = (
            "Give each the same rows in the same order, with NaN where it is missing. Or give each "
            "its own labels, in a mapping by name, as in `godambe(clusters={...})`."
        )
        if len(set(self.counts.values())) > 1:
            raise ValueError(
                f"The variables have different numbers of rows: {self.counts}. {remedy}"
            )
        labels = {name: self.rows(name).labels for name in self.counts}
        labelled = [(name, own) for name, own in labels.items() if own is not None]
        for (first, a), (second, b) in itertools.pairwise(labelled):
            if _are_out_of_step(a, b):
                raise ValueError(
                    f"{first!r} and {second!r} have the same labels in different rows. {remedy}"
                )
        return next(iter(self.counts.values()))

    @property
    def kind(self) -> str:
        """What the units are, for messages."""
        return "replicates" if self.are_replicates else "clues"

    @property
    def shared_rows(self) -> Rows:
        """The units that the variables share, with any labels that one of them has."""
        self.count  # noqa: B018 (refuses variables that differ in their rows)
        each = list(map(self.rows, self.counts))
        return next((rows for rows in each if rows.labels is not None), each[0])

    def codes(
        self, groups: Any, what: str = "`clusters`", combine: bool = False
    ) -> tuple[np.ndarray, pd.Index | None]:
        """Turn the user's labels into an integer code for every unit, and the label of each code.

        By default each replicate is its own group. A table of several columns is refused, unless
        they are to be combined.
        """
        if groups is None and not self.are_replicates:
            raise ValueError(
                "There is one replicate, and so one cluster, from which J cannot be estimated. Say "
                "which clues depend on each other with `neighbours`, `window`, `bandwidth` or "
                "`clusters`, or pass `simulate`."
            )
        if groups is None:
            refuse_counts(self.likelihood.model, self.counts)
            return np.tile(np.arange(self.count), len(self.counts)), self.shared_rows.labels
        if not isinstance(groups, Mapping):
            codes, labels = group_codes([self.shared_rows.take(groups, what)], what, combine)
            return np.tile(codes, len(self.counts)), labels
        if set(groups) != set(self.counts):
            raise ValueError(f"As a mapping, {what} needs the keys {listing(self.counts)}.")
        columns = [self.rows(name).take(groups[name], what) for name in self.counts]
        return group_codes(columns, what, combine)

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Split values that run over all the units into one array for each variable."""
        ends = np.cumsum(list(self.counts.values()))[:-1]
        return dict(zip(self.counts, np.split(values, ends, axis=-1), strict=True))

    def rows(self, name: str) -> Rows:
        """Describe the units of one variable."""
        model, axis, count = self.likelihood.model, self.axes[name], self.counts[name]
        dims, own = model.named_vars_to_dims.get(name), replicate_labels(model, name)
        has_own = self.are_replicates and own is not None and len(own) == count
        coords = model.coords.get(dims[axis]) if dims and axis is not None else None
        labels = as_index(coords) if coords and len(coords) == count else own if has_own else None
        return Rows(count, f"{self.kind} of {name!r}", labels, has_own, groups_of(model, name))


def _are_out_of_step(a: pd.Index, b: pd.Index) -> bool:
    """Tell whether two variables have the same labels in different rows."""
    if a.equals(b):
        return False
    return same_labels(a, b) if is_serial(a) or is_serial(b) else not set(a).isdisjoint(b)
