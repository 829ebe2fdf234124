"""Put labelled observations in the order that the model and the other clues use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.traversal import graph_inputs

from pymc_composite.arrays import as_index, label_order, require_unique, storable_labels
from pymc_composite.clues.axes import replicate_axis
from pymc_composite.clues.clue import Clue
from pymc_composite.errors import listing
from pymc_composite.symbolic import current_shape, current_value


class Aligner:
    """Aligns the clues of one pool in turn, noting the coords that the model still lacks."""

    def __init__(self, model: pm.Model) -> None:
        self.model = model
        self.coords: dict[str, Sequence[Any] | None] = dict(model.coords)
        self.new_lengths: dict[str, int] = {}
        self.replicates: pd.Index | None = None

    def align(self, clue: Clue) -> tuple[Any, tuple[str, ...] | None, list[Any] | None]:
        """Give the clue's observations in order, its dims, and the labels of its members."""
        dims = clue.dims
        observed = clue.observed
        rows = replicate_axis(len(clue.batch_shape), clue.clue_axis)
        for axis, labels in enumerate(clue.labels):
            wanted = None if dims is None else self._coords_of(dims[axis], clue, axis)
            if axis == rows and labels is not None:
                wanted = self._shared_replicates(labels) if wanted is None else wanted
                self.replicates = wanted if self.replicates is None else self.replicates
            if labels is None or wanted is None:
                continue
            order = reordering(f"Clue {clue.name!r}", labels, wanted)
            if order is not None:
                if axis == rows:
                    self._refuse_unlabelled_covariates(clue, axis)
                observed = np.take(observed, order, axis=axis)

        if clue.clue_axis is None:
            return observed, dims, None
        axis = clue.clue_axis
        members: Any = None if dims is None else self.coords[dims[axis]]
        members = clue.labels[axis] if members is None else members
        members = list(range(clue.shape[axis]) if members is None else members)
        require_unique(members, f"The labels on the clue axis of {clue.name!r}")
        return observed, dims, members

    def _coords_of(self, dim: str, clue: Clue, axis: int) -> pd.Index | None:
        size, labels = clue.shape[axis], clue.labels[axis]
        if dim not in self.coords:
            self.coords[dim] = None if labels is None else storable_labels(labels)
            self.new_lengths[dim] = size
        length = self.new_lengths.get(dim) or int(current_value(self.model.dim_lengths[dim]))
        if length != size:
            raise ValueError(
                f"Clue {clue.name!r} has {size} entries along {dim!r}, but that dim has length "
                f"{length}. Check the order of `dims`, and use NaN for missing observations."
            )
        known = self.coords[dim]
        return None if known is None else as_index(known)

    def _shared_replicates(self, labels: pd.Index) -> pd.Index:
        first = self.replicates
        return first if first is not None and len(first) == len(labels) else labels

    def _refuse_unlabelled_covariates(self, clue: Clue, axis: int) -> None:
        """Refuse to reorder rows if a bare array in the parameters may follow the old order."""
        size = clue.shape[axis]
        dist_shape = (1,) * len(clue.shape) + current_shape(clue.dist)
        if dist_shape[axis - len(clue.shape)] == 1:
            return
        root_model = self.model.root
        labelled = [root_model[name] for name in root_model.named_vars_to_dims]
        parameters = clue.dist.owner.inputs
        roots = [v for v in graph_inputs(parameters, blockers=labelled) if v not in labelled]
        if any(getattr(root, "ndim", 0) and size in current_shape(root) for root in roots):
            raise ValueError(
                f"The replicates of clue {clue.name!r} are not in the order of the model's coords "
                "or of the other clues, and its parameters hold an unlabelled array that could "
                "follow either order. Sort them alike, or pass the array as `pm.Data` with `dims`."
            )


def reordering(what: str, labels: pd.Index, wanted: pd.Index) -> np.ndarray | None:
    """Give the order that turns `labels` into `wanted`, or None to go by position."""
    given, target = storable_labels(labels), storable_labels(wanted)
    if given == target:
        return None
    if set(given) != set(target):
        # pandas' default index, or labels of another kind, say nothing about the order.
        if any(index.equals(pd.RangeIndex(len(index))) for index in (labels, wanted)):
            return None
        if as_index(given).inferred_type != as_index(target).inferred_type:
            return None
        raise ValueError(
            f"{what} is labelled {listing(given)}, where the model's coords or the "
            f"other clues have {listing(target)}. Reindex it to those labels, or pass "
            "`.to_numpy()` to go by position."
        )
    return label_order(given, target, what)
