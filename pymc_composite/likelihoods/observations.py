"""Read observations at sites, and the parameters that go with them.

Every builder starts from a `Field`: the values as a matrix of shape (replicate, site), with their
labels. Its methods align parameters and pairs with those labels, and name the sites or the pairs at
fault in an error.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import (
    axis_labels,
    in_order,
    is_serial,
    is_shuffled,
    read_positions,
    reordering,
    same_labels,
)
from pymc_composite._data.tables import as_floats, as_index
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    fixed_value,
    random_ancestors,
    values_near_start,
)
from pymc_composite.errors import listing
from pymc_composite.likelihoods.sites import SitePairs
from pymc_composite.model.clue import Clue, Geometry


@dataclass(frozen=True)
class Field:
    """Values of shape (replicate, site): an array with NaN for gaps, or a tensor of `pm.Data`."""

    name: str
    values: Any
    shape: tuple[int, int]
    grid: tuple[int, ...]  # how the sites were laid out
    replicates: pd.Index | None
    sites: pd.Index | None
    # Of the axes as they were given.
    labels: list[pd.Index | None]
    dims: tuple[Hashable, ...]
    site_order: pd.Index | None  # the sites' labels, or for a `pm.Data` the coords of its last dim

    @classmethod
    def read(cls, name: str, observed: Any, site_axes: int | None = 1) -> Self:
        """Take the last `site_axes` axes, or with None all of them, to list the sites."""
        what = f"The observations of clue {name!r}"
        if isinstance(observed, Variable):
            if random_ancestors([observed]):
                raise ValueError(f"{what} are random. Pass data or `pm.Data`.")
            values: Any = as_tensor(observed)
            now = current_value(values).astype(float)
            values = values if fixed_value(values) is None else now
            labels: list = [None] * now.ndim
        else:
            values = now = as_floats(observed, what)
            labels = axis_labels(now if isinstance(observed, list) else observed)
        site_axes = now.ndim if site_axes is None else site_axes
        if not site_axes or now.ndim - site_axes not in (0, 1) or not now.size:
            raise ValueError(
                f"{what} have shape {now.shape}. Give {site_axes or 1} axes of sites, after one of "
                "replicates if there are several."
            )
        if np.isinf(now).any() or np.isnan(now).all():
            raise ValueError(f"{what} must be finite, with NaN for a gap, and not all missing.")
        grid = now.shape[-site_axes:]
        count = int(np.prod(grid))
        values = values.reshape((-1, count))
        if isinstance(values, Variable):
            values = pt.specify_shape(values, (None if now.ndim > site_axes else 1, count))
        rows = labels[0] if now.ndim > site_axes else None
        sites = labels[-1] if site_axes == 1 else None
        _require_model_order(labels, site_axes, what)
        dims = observed.dims if isinstance(observed, xr.DataArray) else ()
        order = axis_coords(observed, -1) if isinstance(observed, Variable) else sites
        return cls(name, values, (now.size // count, count), grid, rows, sites, labels, dims, order)

    @cached_property
    def gaps(self) -> np.ndarray:
        """Flag the values that are missing."""
        fixed = isinstance(self.values, np.ndarray)
        return np.isnan(self.values) if fixed else np.zeros(self.shape, dtype=bool)

    @property
    def filled(self) -> pt.TensorVariable:
        """The values, with a valid one in each gap so that dropped terms keep a finite gradient."""
        if not (gaps := self.gaps).any():
            return pt.as_tensor(self.values)
        own = self.values[gaps.argmin(axis=0), np.arange(self.shape[1])]
        own = np.where(np.isnan(own), self.values[~gaps][0], own)
        return pt.as_tensor(np.where(gaps, own, self.values))

    def alike(self, given: Any, what: str) -> pt.TensorVariable:
        """Read values that go with the observations, in their order if both have labels."""
        if isinstance(given, Variable):
            return as_tensor(given)
        return pt.constant(in_order(given, self.labels, self.dims, what))

    def by_site(self, given: Any, key: str) -> pt.TensorVariable:
        """Read a parameter: a scalar, one per site, or one per replicate and site."""
        what = f"`{key}` of clue {self.name!r}"
        return checked_to_broadcast(self.alike(given, what), what, self.shape)

    def by_pair(self, given: Any, key: str, pairs: np.ndarray) -> pt.TensorVariable:
        """Read a parameter: a scalar, one per pair, or one per replicate and pair."""
        what = f"`{key}` of clue {self.name!r}"
        if not isinstance(given, Variable):
            given = in_order(given, [self.replicates, None], (), what)
        return checked_to_broadcast(as_tensor(given), what, (self.shape[0], len(pairs)))

    def names(self, sites: Any) -> str:
        """Name the sites at these positions, for a message."""
        return listing(sites if self.sites is None else self.sites[sites])

    def positions(self, sites: Any, what: str) -> np.ndarray:
        """Read an array of sites, each given by its position or by its label."""
        return read_positions(sites, self.shape[1], self.sites, f"{what} of clue {self.name!r}")

    def require_same_sites(self, pairs: Any) -> None:
        """Refuse pairs that `site_pairs` made from other sites, or from these in another order.

        They cannot be aligned, since what the user has indexed by them could follow either order.
        """
        if not isinstance(pairs, SitePairs) or pairs.sites is None or pairs.is_counted:
            return
        labels, count, order = pairs.sites.labels, len(pairs.sites.points), self.site_order
        try:
            differ = reordering(labels, order, "The sites") is not None
        except ValueError:
            differ = True
        if differ and labels is not None and order is not None:
            found = f"the sites {listing(labels, 4)}", listing(order, 4)
        elif count != self.shape[1]:
            found = f"{count} sites", str(self.shape[1])
        else:
            return
        raise ValueError(
            f"The pairs of clue {self.name!r} are positions among {found[0]}, but its observations "
            f"are at {found[1]}. Make the pairs, and any distances, from the same sites in the "
            "same order: `pmc.site_pairs(sites.loc[observed.columns])`."
        )

    def pairs(self, pairs: Any) -> np.ndarray:
        """Read pairs of distinct sites."""
        self.require_same_sites(pairs)
        behind = pairs.sites if isinstance(pairs, SitePairs) else None
        if behind is not None and same_labels(behind.labels, self.sites):
            pairs = np.array(pairs)  # positions, though the labels be whole numbers too
        else:
            pairs = self.positions(pairs, "The pairs")
        if pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs):
            raise ValueError(
                f"The pairs of clue {self.name!r} have shape {pairs.shape}. Give shape (pairs, 2), "
                "with at least one pair, as `pmc.site_pairs` does."
            )
        if (same := pairs[:, 0] == pairs[:, 1]).any():
            raise ValueError(f"Site {listing(pairs[same, 0])} is paired with itself. Drop that.")
        return pairs

    def refuse_pairs(self, pairs: np.ndarray, faulty: np.ndarray, fault: str) -> None:
        """Raise if a pair is `faulty`, of shape (point, ..., pair), at every trial point."""
        always = faulty.all(axis=0) & (len(faulty) > 0)
        if (flags := np.broadcast_to(always, (self.shape[0], len(pairs))).any(axis=0)).any():
            more = f" So do {flags.sum() - 1} more." if flags.sum() > 1 else ""
            raise ValueError(
                f"In clue {self.name!r}, the pair of sites "
                f"{self.names(pairs[flags.argmax()])} {fault}.{more}"
            )

    def refuse_sites(self, faulty: np.ndarray, fault: str) -> None:
        """Raise if a site is `faulty`, of shape (point, ..., site), at every trial point."""
        always = faulty.all(axis=0) & (len(faulty) > 0)
        if (flags := np.broadcast_to(always, self.shape).any(axis=0)).any():
            raise ValueError(
                f"In clue {self.name!r}, at {self.names(np.flatnonzero(flags))}, {fault}."
            )

    def correlations(self, corr: Any, pairs: np.ndarray) -> pt.TensorVariable:
        """Read the correlation of each pair."""
        corr = self.by_pair(corr, "corr", pairs)
        self.refuse_pairs(
            pairs,
            abs(values_near_start(corr)) >= 1,
            "has a correlation of 1 or beyond, as two sites at one place do. Add a nugget to the "
            "correlation, or drop that pair",
        )
        return corr

    def labelled(
        self, clue: Clue, groups: np.ndarray, coordinates: pd.DataFrame | None = None
    ) -> Clue:
        """Label the replicates of `clue`, and name each of its members after its sites."""
        clue.labels[0] = self.replicates
        fits = coordinates is not None and len(coordinates) == self.shape[1]
        clue.geometry = Geometry(
            groups, self.shape[1], coordinates if fits else None, self.site_order
        )
        if self.sites is not None and not is_serial(self.sites):
            texts = np.array([str(site) for site in self.sites], dtype=object)
            names = pd.Index(list(map("-".join, texts[groups])))
            clue.labels[1] = names if names.is_unique else None
        return clue


def checked_to_broadcast(value: pt.TensorVariable, what: str, full: tuple[int, int]) -> Any:
    """Refuse a parameter that does not broadcast to the `full` shape, and mark where it does."""
    shape = current_shape(value)
    if len(shape) > 2 or any(
        a not in (1, b) for a, b in zip(shape[::-1], full[::-1], strict=False)
    ):
        raise ValueError(f"{what} has shape {shape}. Give a scalar, or shape {full[1:]} or {full}.")
    return pt.specify_broadcastable(value, *(i for i, n in enumerate(shape) if n == 1))


def axis_coords(data: Variable, axis: int) -> pd.Index | None:
    """Look up the coords of one axis of a `pm.Data`, if it has any."""
    model = pm.Model.get_context(error_if_none=False)
    dims = None if model is None else model.named_vars_to_dims.get(data.name)
    coords = model.coords.get(dims[axis]) if dims else None
    return None if coords is None else as_index(coords)


def _require_model_order(labels: list[pd.Index | None], site_axes: int, what: str) -> None:
    """Refuse data that are not in the coords' order: parameters follow one, pairs the other."""
    model = pm.Model.get_context(error_if_none=False)
    for dim, coords in {} if model is None else model.coords.items():
        for axis, own in enumerate(labels, -len(labels)):
            if own is None or coords is None or len(own) != len(coords):
                continue
            # Unnamed numbers may match those of an unrelated dim by chance.
            is_dim = own.name == dim or (axis >= -site_axes and own.inferred_type == "string")
            if is_dim and is_shuffled(own, coords):
                raise ValueError(
                    f"{what} are not in the order of the model's {dim!r}, which its parameters "
                    f"follow. Reindex them to `model.coords[{dim!r}]`, and take any pairs from "
                    "sites in that order."
                )
