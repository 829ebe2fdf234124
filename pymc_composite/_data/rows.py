"""Values that come one to a replicate, such as its cluster, lined up with the observations."""

from collections.abc import Hashable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_composite._data.labels import as_index, is_serial, reordering, row_labels, same_labels
from pymc_composite._data.tables import as_list, as_pandas
from pymc_composite.errors import listing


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
        order = reordering(labels, self.labels, what)
        if labels is not None and not same_labels(labels, self.labels):
            self._require_sorted(labels, what)
        if order is None:
            return given
        assert self.labels is not None
        # PyMC takes observations by position, so 0, 1, 2, ... may not be the labels that they had.
        if is_serial(self.labels) and not self.own_labels:
            raise ValueError(
                f"{what} has a shuffled index, but the {self.description} are only numbered. "
                "Pass `.to_numpy()` if it is in the order of the observations, and sort it if not."
            )
        return given[order] if isinstance(given, np.ndarray) else given.iloc[order]  # type: ignore[attr-defined]

    def _require_sorted(self, labels: pd.Index, what: str) -> None:
        """Refuse an index that shows signs of shuffling, where there is nothing to align it to."""
        if labels.is_unique and not labels.is_monotonic_increasing:
            raise ValueError(
                f"{what} has an unsorted index, and the {self.description} have no such labels to "
                "align it to. Pass `.to_numpy()` if it is in the order of the observations. If "
                "not, put it in that order, or give the observations' labels as coords."
            )


def group_codes(
    columns: Sequence[Any], what: str, combine: bool = False
) -> tuple[np.ndarray, pd.Index]:
    """Give a code to each label of `columns`, end to end.

    A row of a table is one label if its columns are to be combined, and is otherwise refused.
    """
    rows = [row for given in columns for row in as_list(given)]
    is_table = any(isinstance(row, list | dict) and len(row) > 1 for row in rows) or any(
        isinstance(given, pd.MultiIndex) for given in columns
    )
    if is_table and not combine:
        raise ValueError(
            f"{what} has several columns, which can be read in several ways. If rows that share "
            "any one label are dependent, pass `pmc.Crossed(first, second)` to `godambe` or "
            "`calibrate`. If one grouping lies within the other, pass the coarser. If each "
            "combination is a cluster, pass `list(zip(first, second))`."
        )
    codes, found = pd.factorize(as_index(list(map(_as_label, rows))))
    if (codes < 0).any() or any(pd.isna(list(x)).any() for x in found if isinstance(x, tuple)):
        raise ValueError(f"{what} has a missing label. Fill it in, or leave that replicate out.")
    _refuse_two_spellings(found, what)
    return codes, found


def _as_label(row: Any) -> Hashable:
    if isinstance(row, dict):
        return tuple(row.values())
    return tuple(row) if isinstance(row, list) else row


def _refuse_two_spellings(labels: pd.Index, what: str) -> None:
    """Refuse labels such as 1 and "1", which are likely to mean one group."""
    if labels.dtype != object or labels.inferred_type == "string":
        return

    def spelling(label: Any) -> Hashable:
        if isinstance(label, tuple):
            return tuple(map(spelling, label))
        return str(int(label) if isinstance(label, float) and label.is_integer() else label)

    if (twice := as_index(list(map(spelling, labels))).duplicated(keep=False)).any():
        raise ValueError(
            f"{what} holds the same label both as text and as something else: "
            f"{listing(sorted(labels[twice], key=str), 4)}. Convert them all to one type."
        )


def membership(codes: np.ndarray) -> sparse.csr_array:
    """Give the matrix that sums rows within their groups."""
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
