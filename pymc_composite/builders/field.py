"""Observations at sites, as every builder reads them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite.arrays import as_floats, axis_labels, read_positions
from pymc_composite.clues import Clue
from pymc_composite.errors import listing
from pymc_composite.symbolic import as_tensor, current_value, fixed_value, random_ancestors


@dataclass(frozen=True)
class Field:
    """Values of shape (replicate, site): an array with NaN for gaps, or a tensor of `pm.Data`."""

    name: str
    values: Any
    shape: tuple[int, int]
    grid: tuple[int, ...]  # how the sites were laid out
    replicates: pd.Index | None
    sites: pd.Index | None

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
        return cls(name, values, (now.size // count, count), grid, rows, sites)

    @property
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

    def positions(self, sites: Any, what: str) -> np.ndarray:
        """Read an array of sites, each given by its position or by its label."""
        return read_positions(sites, self.shape[1], self.sites, f"{what} of clue {self.name!r}")

    def pairs(self, pairs: Any) -> np.ndarray:
        """Read pairs of distinct sites."""
        pairs = self.positions(pairs, "The pairs")
        if pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs):
            raise ValueError(
                f"The pairs of clue {self.name!r} have shape {pairs.shape}. Give shape (pairs, 2), "
                "with at least one pair, as `pmc.site_pairs` does."
            )
        if (same := pairs[:, 0] == pairs[:, 1]).any():
            raise ValueError(f"Site {listing(pairs[same, 0])} is paired with itself. Drop that.")
        return pairs

    def labelled(self, clue: Clue, groups: np.ndarray) -> Clue:
        """Give `clue` the replicates' labels, and name each of its members after its sites."""
        clue.labels[0] = self.replicates
        if self.sites is not None and not self.sites.equals(pd.RangeIndex(len(self.sites))):
            names = pd.Index(["-".join(map(str, self.sites[group])) for group in groups])
            clue.labels[1] = names if names.is_unique else None
        return clue
