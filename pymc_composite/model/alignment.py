"""Put labelled observations in the order that the model and the other clues use."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.traversal import ancestors, graph_inputs

from pymc_composite._data.labels import is_serial, is_shuffled, reordering, same_labels
from pymc_composite._data.stored_labels import storable_labels
from pymc_composite._data.tables import as_index
from pymc_composite._pymc.symbolic import current_shape, current_value
from pymc_composite.model.axes import replicate_axis
from pymc_composite.model.clue import Clue


class Aligner:
    """Aligns the clues of one pool in turn, noting the coords that the model still lacks."""

    def __init__(self, model: pm.Model, clues: Sequence[Clue]) -> None:
        self.model = model
        self.coords: dict[str, Sequence[Any] | None] = dict(model.coords)
        self.new_lengths: dict[str, int] = {}
        # Each set of replicates, in the order that it keeps. The model's coords come first.
        self.orders: list[pd.Index] = []
        for clue in clues:
            rows = _rows(clue)
            known = self.coords.get(clue.dims[rows]) if clue.dims and rows is not None else None
            if known is not None:
                self._keep_order(clue, as_index(known))

    def align(self, clue: Clue) -> tuple[Any, list[pd.Index | None]]:
        """Give the clue's observations in order, and the labels of each axis."""
        observed, ordered = clue.observed, []
        for axis, labels in enumerate(clue.labels):
            wanted = self._wanted(clue, axis)
            order = reordering(labels, wanted, f"Clue {clue.name!r}")
            if order is not None:
                _refuse_covariates(clue, axis)
                observed = np.take(observed, order, axis=axis)
            if clue.dims is None and labels is not None:
                self._refuse_other_order(clue, labels if order is None else labels[order])
            ordered.append(labels if wanted is None else wanted)
        return observed, ordered

    def replicates(self, clue: Clue) -> pd.Index | None:
        """Give the labels of the first replicates that are as many as this clue's."""
        rows = _rows(clue)
        alike = (o for o in self.orders if rows is not None and len(o) == clue.shape[rows])
        return next(alike, None)

    def _wanted(self, clue: Clue, axis: int) -> pd.Index | None:
        labels = clue.labels[axis]
        if axis != _rows(clue) or labels is None:
            return self._coords_of(clue, axis, labels)
        shared = next((order for order in self.orders if same_labels(order, labels)), None)
        wanted = self._coords_of(clue, axis, labels if shared is None else shared)
        wanted = next(x for x in (wanted, shared, self.replicates(clue), labels) if x is not None)
        if shared is None:
            self.orders.append(wanted if same_labels(wanted, labels) else labels)
        return wanted

    def _coords_of(self, clue: Clue, axis: int, labels: pd.Index | None) -> pd.Index | None:
        """Give the coords of an axis's dim. A dim that is new takes `labels`."""
        if clue.dims is None:
            return None
        dim, size = clue.dims[axis], clue.shape[axis]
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

    def _keep_order(self, clue: Clue, order: pd.Index) -> None:
        if any(map(order.equals, self.orders)):
            return
        if any(is_shuffled(order, other) for other in self.orders):
            raise ValueError(
                f"Clue {clue.name!r} has the replicates of an earlier clue, along a dim that lists "
                "them in another order. Give both clues the same dim."
            )
        self.orders.append(order)

    def _refuse_other_order(self, clue: Clue, labels: pd.Index) -> None:
        """Refuse labels that no `dims` tie to a dim along which the parameters have them too."""
        dims_of = self.model.root.named_vars_to_dims
        for dim in {dim for v in ancestors([clue.dist]) for dim in dims_of.get(v.name, ())}:
            known = self.coords.get(dim)
            known = as_index(() if known is None else known)
            if not is_serial(known) and is_shuffled(labels, known):
                raise ValueError(
                    f"Clue {clue.name!r} has the labels of the dim {dim!r}, which its parameters "
                    "follow, in another order. Sort it as the coords are, or give it `dims`."
                )


def _rows(clue: Clue) -> int | None:
    return replicate_axis(len(clue.batch_shape), clue.clue_axis)


def _refuse_covariates(clue: Clue, axis: int) -> None:
    """Refuse to reorder an axis if an array in the parameters may follow the old order.

    That includes a `pm.Data` with `dims`, for PyMC drops a Series' labels without aligning it.
    """
    dist_shape = (1,) * len(clue.shape) + current_shape(clue.dist)
    if dist_shape[axis - len(clue.shape)] == 1:
        return
    roots = graph_inputs(clue.dist.owner.inputs)
    if any(getattr(root, "ndim", 0) and clue.shape[axis] in current_shape(root) for root in roots):
        raise ValueError(
            f"Axis {axis} of clue {clue.name!r} is not in the order of the model's coords or of "
            "the other clues, and its parameters hold an unlabelled array that could follow "
            "either order. Sort the observations and that array as those are, with `.loc`."
        )
