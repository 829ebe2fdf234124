"""Check clues against the model that they are about to join, without changing that model.

`bind_clues` turns each `Clue` into a `BoundClue`. It puts labelled observations in the order of the
model's coords or of the other clues (`Aligner`), refuses variables of another model, and drops the
terms that are conditional on a missing value (`drop_missing_conditions`). All errors are raised
here, before anything is registered, so that bad input leaves the model as it was.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs

from pymc_composite._data.labels import (
    RowGroups,
    is_serial,
    is_shuffled,
    reordering,
    require_unique,
    same_labels,
)
from pymc_composite._data.stored_labels import storable_labels
from pymc_composite._data.tables import as_index
from pymc_composite._pymc.symbolic import (
    current_shape,
    current_value,
    evaluated_near_start,
    random_ancestors,
    substitute,
    unchecked,
)
from pymc_composite.errors import listing, warn
from pymc_composite.model.clue import Clue, Geometry, present_terms, replicate_axis
from pymc_composite.model.distributions import GivenLogpRV
from pymc_composite.model.weighted import observed_tensor
from pymc_composite.pooling.weights import ClueIndex


@dataclass(frozen=True)
class BoundClue:
    """A clue whose observations are in the model's order."""

    name: str
    dist: pt.TensorVariable
    value: pt.TensorVariable
    present: np.ndarray  # for each term of the log density, whether it has its observation
    clue_axis: int | None
    members: list[Any] | None
    dims: tuple[str, ...] | None
    labels: list[pd.Index | None]  # of each axis of the observations
    # Labels and length of each dim that the model lacked.
    new_dims: dict[str, tuple[Sequence[Any] | None, int]]
    replicates: pd.Index | None  # their labels, if any clue of the pool has them
    geometry: Geometry | None
    groups: RowGroups | None = None


def clue_list(clues: Clue | Iterable[Clue]) -> list[Clue]:
    """Make a list of one clue or several, and check that their names differ."""
    if isinstance(clues, Mapping):
        clues = clues.values()
    given = list(clues) if isinstance(clues, Iterable) else [clues]
    if strangers := [item for item in given if not isinstance(item, Clue)]:
        raise TypeError(
            f"Clues must be `Clue` objects, not {type(strangers[0]).__name__}. Wrap each as "
            "`Clue(name, dist, observed)`."
        )
    if not given:
        raise ValueError("There are no clues. Give at least one `Clue`.")
    require_unique((clue.name for clue in given), "Clue names")
    return given


def bind_clues(
    clues: Clue | Iterable[Clue], model: pm.Model, *, allows_copulas: bool = False
) -> list[BoundClue]:
    """Align one clue or several with `model` and with each other."""
    given = clue_list(clues)
    copulas = [c.name for c in given if not getattr(c.dist.owner.op, "needs_whole_terms", True)]
    if copulas and not allows_copulas:
        raise ValueError(
            f"Clue {listing(copulas)} is a copula, which goes only in a `CompositePotential`. Fit "
            "a model for each hypothesis, and compare them with `pmc.compare_clic` or `pmc.loo`."
        )
    aligner = Aligner(model, given)
    aligned = [aligner.align(clue) for clue in given]
    bound = []
    for clue, (observed, labels) in zip(given, aligned, strict=True):
        _refuse_foreign_variables(clue, model)
        dist, observed = drop_missing_conditions(clue, observed, model)
        value = observed_tensor(clue.name, observed, dist.dtype)
        present = present_terms(clue, observed)
        new_dims = {
            dim: (aligner.coords[dim], length)
            for dim, length in aligner.new_lengths.items()
            if dim in (clue.dims or ())
        }
        axes = clue.clue_axis, _members(clue, labels), clue.dims, labels, new_dims
        places = aligner.replicates(clue), clue.geometry, clue.groups
        bound.append(BoundClue(clue.name, dist, value, present, *axes, *places))
    return bound


def clue_index(clues: Sequence[BoundClue]) -> ClueIndex:
    """Build the index of the names by which weights refer to `clues`."""
    return ClueIndex((clue.name, clue.members) for clue in clues)


def _members(clue: Clue, labels: Sequence[pd.Index | None]) -> list[Any] | None:
    if clue.clue_axis is None:
        return None
    own = labels[clue.clue_axis]
    members = list(range(clue.shape[clue.clue_axis]) if own is None else own)
    require_unique(members, f"The labels on the clue axis of {clue.name!r}")
    return members


def _refuse_foreign_variables(clue: Clue, model: pm.Model) -> None:
    strays = random_ancestors(clue.dist.owner.inputs, blockers=model.root.basic_RVs)
    names = sorted({stray.name for stray in strays if stray.name})
    if isinstance(clue.dist.owner.op, GivenLogpRV) and strays:
        raise ValueError(
            f"The log density of clue {clue.name!r} holds random variables that are not the "
            f"model's own ({listing(names) or 'unnamed'}), so its gradient would be wrong. "
            "`pm.logp` makes such copies for censored and other derived distributions: pass the "
            "distribution itself, as `Clue(name, dist, observed)`."
        )
    if names:
        raise ValueError(
            f"Clue {clue.name!r} depends on {listing(names)}, which belongs to another model or "
            "was copied by `pm.logp`. Build the clue from this model's own variables."
        )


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
        for clue in clues:
            if clue.groups and any(is_shuffled(clue.groups.labels, x) for x in self.orders):
                raise ValueError(
                    f"The groups of clue {clue.name!r} are in sorted order, and another clue's dim "
                    "lists them in another. Sort that dim's coords."
                )
            self.orders += [clue.groups.labels] if clue.groups else []

    def align(self, clue: Clue) -> tuple[Any, list[pd.Index | None]]:
        """Reorder the clue's observations, and return them with the labels of each axis."""
        observed, ordered = clue.observed, []
        if clue.groups:  # its rows stay as they are, for its groups and pairs follow them
            if clue.labels[0] is not None:
                self._refuse_other_order(clue, clue.labels[0])
            return observed, clue.labels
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
        """Find labels for the clue's replicates: the first known set that has their number."""
        if clue.groups:
            return clue.groups.labels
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
        """Look up the coords of an axis's dim. A dim that is new takes `labels` as its coords."""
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
        """Refuse a clue without `dims` whose labels are a parameter's coords in another order."""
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


def holds_array_along(clue: Clue, axis: int, apart_from: Sequence[Variable] = ()) -> bool:
    """Tell whether the parameters hold an array that is as long as this axis of the clue."""
    roots = set(graph_inputs(clue.dist.owner.inputs, blockers=apart_from)) - set(apart_from)
    return any(getattr(x, "ndim", 0) and clue.shape[axis] in current_shape(x) for x in roots)


def _refuse_covariates(clue: Clue, axis: int) -> None:
    """Refuse to reorder an axis if an array in the parameters may follow the old order.

    That includes a `pm.Data` with `dims`, for PyMC drops a Series' labels without aligning it.
    """
    dist_shape = (1,) * len(clue.shape) + current_shape(clue.dist)
    if dist_shape[axis - len(clue.shape)] == 1:
        return
    if holds_array_along(clue, axis):
        raise ValueError(
            f"Axis {axis} of clue {clue.name!r} is not in the order of the model's coords or of "
            "the other clues, and its parameters hold an unlabelled array that could follow "
            "either order. Sort the observations and that array as those are, with `.loc`."
        )


def drop_missing_conditions(
    clue: Clue, observed: Any, model: pm.Model
) -> tuple[pt.TensorVariable, Any]:
    """Mark as missing the terms whose parameters involve a missing value.

    Masking such a term is not enough, because its NaN would reach the gradient. The gaps in the
    parameters are filled too, with values that then only enter masked terms.
    """
    fills = filled_constants([clue.dist], blockers=model.root.basic_RVs)
    if not fills:
        return clue.dist, observed
    if not isinstance(observed, np.ndarray):
        raise ValueError(
            f"The parameters of clue {clue.name!r} involve NaN, and its observations can change "
            "through `pm.Data`. Pass the observations as an array, so that those terms drop out."
        )
    (filled,) = substitute([clue.dist], fills)
    value = np.nan_to_num(observed)
    before, after = (_terms_near_start(d, value, model) for d in (clue.dist, filled))
    # A gap need not give NaN: it may be a limit of the support, or be tested by a switch.
    lost = (~np.isnan(after) & (before != after)).any(axis=0)
    lost = np.broadcast_to(lost[(..., *[None] * (observed.ndim - lost.ndim))], observed.shape)
    surprising = lost & ~np.isnan(observed)
    if isinstance(clue.dist.owner.op, GivenLogpRV):
        # A log density holds its own observations, whose gaps give NaN unless they are masked.
        surprising &= (np.nan_to_num(before) != 0).any(axis=0)
    if count := surprising.sum():
        warn(
            f"{count} observations of clue {clue.name!r} drop out, because a value in their "
            "parameters is missing. Set those observations to NaN if that is what you intend, or "
            "else fill the gaps before they enter the model."
        )
    return filled, np.where(lost, np.nan, observed)


def filled_constants(
    graphs: Sequence[Variable], blockers: Sequence[Variable] = ()
) -> dict[Variable, Variable]:
    """Map each constant that holds some NaN to one of the same name, with a valid value there."""
    return {
        x: pt.constant(np.where(np.isnan(data), data[~np.isnan(data)][0], data), name=x.name)
        for x in ancestors(graphs, blockers=blockers)
        if isinstance(x, pt.TensorConstant)
        and (data := np.asarray(x.data)).dtype.kind == "f"
        and 0 < np.isnan(data).sum() < data.size
    }


def _terms_near_start(dist: pt.TensorVariable, value: np.ndarray, model: pm.Model) -> np.ndarray:
    """Evaluate the log density at the initial point, where a coefficient may be 0, and near it."""
    model = model.root
    (dist,) = model.replace_rvs_by_values([dist])
    (logp,) = unchecked([pm.logp(dist, value.astype(dist.dtype))])
    return evaluated_near_start(logp, model)
