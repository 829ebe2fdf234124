"""The units whose scores are compared: replicates, or the clues of a single realisation."""

import itertools
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._support.labels import as_index, is_serial, reordering, row_labels, same_labels
from pymc_composite._support.tables import as_list, as_pandas
from pymc_composite.calibration.likelihood import Arguments, Likelihood
from pymc_composite.clues.axes import by_replicate_and_clue, replicate_axis
from pymc_composite.engine import Maximum, slopes_along
from pymc_composite.errors import listing


@dataclass(frozen=True)
class Scores:
    """At a maximum. The lists have an entry for each variable, with a row for each unit."""

    terms: list[np.ndarray]
    slopes: list[np.ndarray]  # along each axis of the maximum's frame


@dataclass(frozen=True)
class Units:
    """Each variable's terms, summed within units. Row k of every variable is the same unit."""

    likelihood: Likelihood
    counts: dict[str, int]
    are_replicates: bool

    @classmethod
    def of(cls, likelihood: Likelihood) -> Self:
        """Take replicates or, if there is only one, its clues."""
        axes, shapes = likelihood.clue_axes, likelihood.shapes
        rows = {name: replicate_axis(len(shapes[name]), axes[name]) for name in axes}
        several = any(row is not None and shapes[name][row] > 1 for name, row in rows.items())
        kept = rows if several else axes
        counts = {name: 1 if axis is None else shapes[name][axis] for name, axis in kept.items()}
        return cls(likelihood, counts, several)

    def scores(self, best: Maximum, arguments: Arguments = None) -> Scores:
        """Give each unit's log-likelihood and its slopes."""

        def by_unit(position: np.ndarray) -> list[np.ndarray]:
            terms, axes = self.likelihood.terms_at(position, arguments), self.likelihood.clue_axes
            tables = (by_replicate_and_clue(terms[name], axes[name]) for name in terms)
            return [table.sum(axis=int(self.are_replicates)) for table in tables]

        terms = by_unit(best.position)
        slopes = slopes_along(lambda x: np.concatenate(by_unit(x)), *best.differences)
        return Scores(terms, np.split(slopes, np.cumsum(list(map(len, terms)))[:-1]))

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
        labels = {name: self._unit_labels(name) for name in self.counts}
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

    def cluster_codes(self, clusters: Any) -> tuple[np.ndarray, pd.Index | None]:
        """Give the cluster of every unit of each variable in turn, and any labels of the codes."""
        if clusters is None and not self.are_replicates:
            raise ValueError(
                "There is one replicate, and so one cluster, from which J cannot be estimated. Say "
                "which clues depend on each other with `neighbours`, `window` or `clusters`, or "
                "pass `simulate`."
            )
        if clusters is None:
            known = (own for own in map(self._unit_labels, self.counts) if own is not None)
            return np.tile(np.arange(self.count), len(self.counts)), next(known, None)
        if not isinstance(clusters, Mapping):
            self.count  # noqa: B018 (refuses variables that differ in their rows)
            clusters = dict.fromkeys(self.counts, clusters)
        elif set(clusters) != set(self.counts):
            raise ValueError(f"As a mapping, `clusters` needs the keys {listing(self.counts)}.")
        labels = [self._labels(name, clusters[name]) for name in self.counts]
        codes, found = pd.factorize(as_index(label for some in labels for label in some))
        if (codes < 0).any():
            raise ValueError("`clusters` has a missing label. Give every replicate a cluster.")
        return codes, found

    def _labels(self, name: str, given: Any) -> list:
        own, given = row_labels(given), _as_sequence(given)
        if (
            isinstance(given, str)
            or not isinstance(given, Sized)
            or len(given) != self.counts[name]
        ):
            raise ValueError(
                f"`clusters` must have a label for each of the {self.counts[name]} {self.kind} of "
                f"{name!r}."
            )
        labels = [tuple(x) if isinstance(x, list) else x for x in as_list(given)]
        wanted = self._unit_labels(name)
        if wanted is None or (order := reordering(own, wanted, "`clusters`")) is None:
            return labels
        # PyMC takes observations by position, so 0, 1, 2, ... may not be the labels that they had.
        if is_serial(wanted) and self._given_labels(name) is None:
            raise ValueError(
                f"`clusters` has a shuffled index, but the rows of {name!r} are only numbered. "
                "Pass `.to_numpy()` if it is in the order of the observations, and sort it if not."
            )
        return [labels[i] for i in order]

    def _unit_labels(self, name: str) -> pd.Index | None:
        model, axis = self.likelihood.model, self.likelihood.clue_axes[name]
        if self.are_replicates:
            axis = replicate_axis(len(self.likelihood.shapes[name]), axis)
        dims = model.named_vars_to_dims.get(name)
        if dims and axis is not None and model.coords.get(dims[axis]) is not None:
            return as_index(model.coords[dims[axis]])
        return self._given_labels(name)

    def _given_labels(self, name: str) -> pd.Index | None:
        """Give the labels that a clue's replicates came with."""
        tagged = getattr(self.likelihood.model[name].tag, "replicates", None)
        fits = self.are_replicates and tagged is not None and len(tagged) == self.counts[name]
        return tagged if fits else None


def _are_out_of_step(a: pd.Index, b: pd.Index) -> bool:
    if a.equals(b):
        return False
    return same_labels(a, b) if is_serial(a) or is_serial(b) else not set(a).isdisjoint(b)


def _as_sequence(given: Any) -> Any:
    return given.to_numpy() if isinstance(given, xr.DataArray) else as_pandas(given)
