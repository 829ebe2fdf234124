"""Values that come one to a replicate, such as its cluster, lined up with the observations."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_composite._support.labels import as_index, is_serial, reordering, row_labels
from pymc_composite._support.tables import as_list, as_pandas


@dataclass(frozen=True)
class Rows:
    """The rows of one observed variable."""

    count: int
    description: str  # for messages, as in "replicates of 'z'"
    labels: pd.Index | None = None
    own_labels: bool = False  # they came with the observations, and not from the model's coords

    def take(self, given: Any, what: str, entry: str = "a label") -> Any:
        """Give a table, a column, an array or a list, with its rows in this order."""
        labels = row_labels(given)
        given = given.to_numpy() if isinstance(given, xr.DataArray) else as_pandas(given)
        if isinstance(given, str) or not isinstance(given, Sized) or len(given) != self.count:
            raise ValueError(
                f"{what} must have {entry} for each of the {self.count} {self.description}."
            )
        if self.labels is None or (order := reordering(labels, self.labels, what)) is None:
            return given
        # PyMC takes observations by position, so 0, 1, 2, ... may not be the labels that they had.
        if is_serial(self.labels) and not self.own_labels:
            raise ValueError(
                f"{what} has a shuffled index, but the {self.description} are only numbered. "
                "Pass `.to_numpy()` if it is in the order of the observations, and sort it if not."
            )
        return given[order] if isinstance(given, np.ndarray) else given.iloc[order]  # type: ignore[attr-defined]


def group_codes(columns: Sequence[Any], what: str) -> tuple[np.ndarray, pd.Index]:
    """Give a code to each label of `columns`, end to end. A row of a table is one label."""
    labels = [tuple(x) if isinstance(x, list) else x for given in columns for x in as_list(given)]
    codes, found = pd.factorize(as_index(labels))
    if (codes < 0).any() or any(pd.isna(list(x)).any() for x in found if isinstance(x, tuple)):
        raise ValueError(f"{what} has a missing label. Fill it in, or leave that replicate out.")
    return codes, found


def membership(codes: np.ndarray) -> sparse.csr_array:
    """Give the matrix that sums rows within their groups."""
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
