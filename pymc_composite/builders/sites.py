"""The coordinates of sites, as users hold them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from pymc_composite._support.arrays import as_floats
from pymc_composite._support.labels import axis_labels
from pymc_composite._support.symbolic import fixed_value
from pymc_composite.errors import listing


@dataclass(frozen=True)
class Sites:
    """Points of shape (site, axis), with any labels that they came with."""

    points: np.ndarray
    labels: pd.Index | None
    axes: pd.Index | None

    @classmethod
    def read(cls, locations: Any, what: str) -> Self:
        """Take a vector to be sites on a line."""
        if isinstance(locations, Variable) and (locations := fixed_value(locations)) is None:
            raise TypeError(
                f"{what} must be an array or a table, since the neighbours are found once. To "
                "predict at other sites, use `pmc.krige`."
            )
        points = as_floats(locations, what)
        if points.ndim not in (1, 2) or not points.size:
            raise ValueError(f"{what} have shape {points.shape}. Give shape (site, coordinate).")
        labels, axes, *_ = (
            *axis_labels(points if isinstance(locations, list | tuple) else locations),
            None,
        )
        points = points.reshape(len(points), -1)
        if len(lost := np.flatnonzero(~np.isfinite(points).all(axis=1))):
            names = listing(lost if labels is None else labels[lost])
            raise ValueError(
                f"{what} are missing or infinite at {names}. Give every site a place, or drop it."
            )
        return cls(points, labels, axes)
