"""The units whose scores are compared: replicates, or the clues of a single realisation."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from pymc_composite.arrays import as_index, axis_labels
from pymc_composite.clues.alignment import reordering
from pymc_composite.clues.axes import by_replicate_and_clue, replicate_axis
from pymc_composite.density.derivatives import Differentiator
from pymc_composite.errors import listing
from pymc_composite.likelihood import Likelihood


@dataclass(frozen=True)
class Units:
    """Each variable's terms, summed within units. Row k of every variable is the same unit."""

    likelihood: Likelihood
    terms: list[pt.TensorVariable]
    counts: dict[str, int]
    are_replicates: bool

    @classmethod
    def of(cls, likelihood: Likelihood) -> Self:
        """Take replicates or, if there is only one, its clues."""
        axes, shapes = likelihood.clue_axes, likelihood.shapes
        rows = {name: replicate_axis(len(shapes[name]), axes[name]) for name in axes}
        several = any(row is not None and shapes[name][row] > 1 for name, row in rows.items())
        kept = rows if several else axes
        tables = [by_replicate_and_clue(t, axes[name]) for name, t in likelihood.terms.items()]
        counts = {name: 1 if axis is None else shapes[name][axis] for name, axis in kept.items()}
        return cls(likelihood, [table.sum(axis=int(several)) for table in tables], counts, several)

    @cached_property
    def differentiate(self) -> Differentiator:
        """The derivatives of the units' terms."""
        return Differentiator(self.likelihood.position, self.likelihood.slots, self.terms)

    @property
    def count(self) -> int:
        """The number of units, which the variables must share."""
        if len(set(self.counts.values())) > 1:
            raise ValueError(
                f"The variables have different numbers of rows: {self.counts}. Give each the same "
                "rows, with NaN where it is missing, or pass `clusters` as a mapping from each "
                "variable's name to its own labels."
            )
        return next(iter(self.counts.values()))

    def cluster_codes(self, clusters: Any) -> list[np.ndarray]:
        """Give a code for the cluster of every unit of every variable."""
        if clusters is None and not self.are_replicates:
            raise ValueError(
                "There is one replicate, and so one cluster, from which J cannot be estimated. Say "
                "which clues depend on each other with `neighbours`, `window` or `clusters`, or "
                "pass `simulate`."
            )
        if clusters is None:
            return [np.arange(self.count)] * len(self.counts)
        if not isinstance(clusters, Mapping):
            self.count  # noqa: B018 (refuses variables that differ in their rows)
            clusters = dict.fromkeys(self.counts, clusters)
        elif set(clusters) != set(self.counts):
            raise ValueError(f"As a mapping, `clusters` needs the keys {listing(self.counts)}.")
        labels = [self._labels(name, clusters[name]) for name in self.counts]
        codes = pd.factorize(as_index(label for some in labels for label in some))[0]
        if (codes < 0).any():
            raise ValueError("`clusters` has a missing label. Give every replicate a cluster.")
        return np.split(codes, np.cumsum(list(self.counts.values()))[:-1])

    def _labels(self, name: str, given: Any) -> list:
        unit = "replicates" if self.are_replicates else "clues of its one replicate"
        if isinstance(given, str) or len(given) != self.counts[name]:
            raise ValueError(
                f"`clusters` must have a label for each of the {self.counts[name]} {unit} of "
                f"{name!r}."
            )
        labels = [tuple(x) if isinstance(x, list) else x for x in _as_list(given)]
        if not isinstance(given, pd.Series | pd.DataFrame | xr.DataArray):
            return labels
        own, wanted = axis_labels(given)[0], self._replicate_labels(name)
        order = None if own is None or wanted is None else reordering("`clusters`", own, wanted)
        return labels if order is None else [labels[i] for i in order]

    def _replicate_labels(self, name: str) -> pd.Index | None:
        model, axis = self.likelihood.model, self.likelihood.clue_axes[name]
        if self.are_replicates:
            axis = replicate_axis(len(self.likelihood.shapes[name]), axis)
        dims = model.named_vars_to_dims.get(name)
        if dims and axis is not None and model.coords.get(dims[axis]) is not None:
            return as_index(model.coords[dims[axis]])
        tagged = getattr(model[name].tag, "replicates", None) if self.are_replicates else None
        return tagged if tagged is not None and len(tagged) == self.counts[name] else None


def _as_list(given: Any) -> list:
    values = given.to_numpy() if hasattr(given, "to_numpy") else given
    return values.tolist() if hasattr(values, "tolist") else list(values)
