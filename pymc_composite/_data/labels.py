"""Align labelled input with the clues, hypotheses or observations that it describes.

Weights, priors, clusters and data may arrive with their labels in any order, and reading them by
position would give a wrong answer with no error. All such input is aligned by three rules:

1. Two axes have the same labels if they are equal as sets, either as they are or as text. So 308
   matches "308", and a tuple matches its text in a fit's coords. Such axes are matched by label.
2. Labels that choose among known things, such as clues or hypotheses, must be the same labels.
   Any others are refused (`label_order`).
3. Data are matched by position if either axis has no labels, has pandas' default 0, 1, 2, ..., or
   has labels of another type, such as dates against names. Any other mismatch is refused
   (`reordering`).

The rows of a Polars or Arrow table have no labels. `Rows` applies these rules to arguments that
have one entry for each replicate, and `group_codes` numbers the clusters that such entries name.
"""

import datetime as dt
from collections.abc import Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_composite._data.stored_labels import storable_labels
from pymc_composite._data.tables import as_floats, as_index, as_list, as_pandas, table_axes
from pymc_composite.errors import listing

type Labels = pd.Index | Sequence[Hashable]


def axis_labels(values: Any) -> list[pd.Index | None]:
    """Read the labels on each axis of `values`, with None for an unlabelled axis."""
    if (axes := table_axes(values)) is not None:
        return axes
    if isinstance(values, xr.DataArray):
        return [values.indexes.get(dim) for dim in values.dims]
    return [None] * np.ndim(as_pandas(values))


def row_labels(values: Any) -> pd.Index | None:
    """Read the labels on the first axis, if any. `values` need not be rectangular."""
    if isinstance(values, xr.DataArray) and values.ndim:
        return axis_labels(values)[0]
    return (table_axes(values) or [None])[0]


def positions_by_label(labels: Iterable[Hashable]) -> dict[Hashable, int]:
    """Map each label to its position.

    A date and its midnight map to one position, because tables convert freely between the two.
    """
    positions = {label: i for i, label in enumerate(labels)}
    aliases: dict[Hashable, int] = {}
    for label, i in positions.items():
        if isinstance(label, dt.date | np.datetime64) and not pd.isna(time := pd.Timestamp(label)):
            midnight = time.tz is None and time == time.normalize()
            aliases |= dict.fromkeys([time, time.date()] if midnight else [time], i)
    return aliases | positions


def require_unique(labels: Iterable[Hashable], what: str) -> None:
    """Raise a ValueError if a label is repeated. `what` opens the message."""
    labels = list(labels)
    # Building an index is slow enough to nearly double the time of `pool` on a small table.
    if all(type(label) in (str, int) for label in labels) and len(set(labels)) == len(labels):
        return
    index = as_index(labels)
    if index.has_duplicates:
        repeated = listing(index[index.duplicated()].unique())
        raise ValueError(f"{what} must be distinct, but {repeated} is repeated. Rename or drop it.")


def is_serial(labels: Labels) -> bool:
    """Check whether `labels` are pandas' default 0, 1, 2, ..., which may be mere positions."""
    return as_index(labels).equals(pd.RangeIndex(len(labels)))


def same_labels(one: Labels | None, other: Labels | None) -> bool:
    """Check whether two axes have the same labels, in any order (rule 1)."""
    if one is None or other is None or len(one) != len(other):
        return False
    return as_index(one).equals(as_index(other)) or _common_form(one, other) is not None


def is_shuffled(one: Labels | None, other: Labels | None) -> bool:
    """Check whether two axes have the same labels in different orders."""
    if one is None or other is None or len(one) != len(other):
        return False
    forms = None if as_index(one).equals(as_index(other)) else _common_form(one, other)
    return forms is not None and forms[0] != forms[1]


def label_order(given: Iterable[Hashable], wanted: Labels, what: str) -> np.ndarray:
    """Find the position of each `wanted` label among the `given` ones (rules 1 and 2)."""
    given = list(given)
    require_unique(given, f"The labels of {what}")
    if (forms := _common_form(given, wanted, directed=True)) is not None:
        position = {label: i for i, label in enumerate(forms[0])}
        return np.array([position[label] for label in forms[1]], dtype=int)
    known, present = set(wanted), set(given)
    if unknown := [label for label in given if label not in known]:
        raise ValueError(
            f"{what} has the unknown label {listing(unknown)}. Use the labels {listing(wanted)}, "
            "or pass a plain array in that order."
        )
    absent = [label for label in wanted if label not in present]
    raise ValueError(f"{what} has no entry for {listing(absent)}. Give one for each label.")


def reordering(given: Labels | None, wanted: Labels | None, what: str) -> np.ndarray | None:
    """Find the permutation that puts data labelled `given` in the `wanted` order (rule 3).

    The result is None if the data are already in order, or are to be matched by position.
    """
    if given is None or wanted is None:
        return None
    if as_index(given).equals(as_index(wanted)):
        return None
    if (forms := _common_form(given, wanted, directed=True)) is not None:
        return None if forms[0] == forms[1] else label_order(given, wanted, what)
    kinds = {_label_type(_parse_zoned_times(*pair)) for pair in ((given, wanted), (wanted, given))}
    if is_serial(given) or is_serial(wanted) or len(kinds) > 1:
        return None
    raise ValueError(
        f"{what} is labelled {listing(given)}, where the model's coords or the other clues have "
        f"{listing(wanted)}. Reindex it to those labels, or pass `.to_numpy()` to go by position."
    )


def aligned(
    values: np.ndarray, given: Labels | None, wanted: Labels | None, what: str, axis: int = 0
) -> np.ndarray:
    """Permute one axis of `values` from the `given` order of labels to the `wanted` one."""
    order = reordering(given, wanted, what)
    return values if order is None else np.take(values, order, axis=axis)


def in_order(
    given: Any, labels: Sequence[Labels | None], dims: Sequence[Hashable], what: str
) -> np.ndarray:
    """Convert `given` to floats, aligned with an array that has these `labels` and `dims`.

    Axes are paired from the right, as in broadcasting. A DataArray is first transposed to `dims`.
    """
    if isinstance(given, xr.DataArray) and given.ndim and set(given.dims) <= set(dims):
        if set(given.dims) != set(dims[-given.ndim :]):
            raise ValueError(f"{what} has dims {given.dims}. Broadcast it to {tuple(dims)}.")
        given = given.transpose(*dims[-given.ndim :])
    array = as_floats(given, what)
    own = axis_labels(array if isinstance(given, list | tuple) else given)
    for axis in range(-min(len(own), len(labels)), 0):
        array = aligned(array, own[axis], labels[axis], what, axis)
    return array


def read_positions(given: Any, count: int, labels: pd.Index | None, what: str) -> np.ndarray:
    """Convert references to some of `count` items, by label or by position, to positions.

    Whole numbers that are valid both ways, with different meanings, are refused.
    """
    array = np.asarray(as_pandas(given))
    if array.dtype.kind in "fO" and pd.api.types.infer_dtype(array.ravel()) != "string":
        numbers = as_floats(array, what)
        array = numbers.astype(int) if (numbers == np.round(numbers)).all() else numbers
    named = labels is not None and labels.is_unique and not is_serial(labels)
    by_label = labels.get_indexer(array.ravel()) if named and labels is not None else np.array([-1])
    in_range = array.dtype.kind in "iu" and ((array >= 0) & (array < count)).all()
    if (by_label >= 0).all():
        if in_range and (by_label != array.ravel()).any():
            raise ValueError(
                f"{what} could be positions or labels, which are both whole numbers here. Pass the "
                "data as a plain array to mean positions, or make the labels text."
            )
        return by_label.reshape(array.shape)
    if array.size and not in_range:
        choices = f", or the labels {listing(labels)}" if named and labels is not None else ""
        raise ValueError(f"{what} must be positions from 0 to {count - 1}{choices}.")
    return array.astype(int)


@dataclass(frozen=True, eq=False)
class RowGroups:
    """The replicates of long data, which each hold several of its rows."""

    codes: np.ndarray  # the position of each row's group among the `labels`
    labels: pd.Index
    row_labels: pd.Index | None = None

    def by_group(self, given: Any, what: str, entry: str) -> Any:
        """Reduce entries for the rows, which must agree within each group, to one for each."""
        rows = Rows(len(self.codes), "rows", self.row_labels, self.row_labels is not None)
        given = rows.take(given, what, entry)
        values = group_codes([given], what, combine=True)[0]
        first = np.unique(self.codes, return_index=True)[1]
        if (differs := values != values[first][self.codes]).any():
            raise ValueError(
                f"{what} varies within the group {listing([self.labels[self.codes[differs][0]]])}, "
                f"whose rows are one replicate. Give {entry} that all of a group's rows share."
            )
        if isinstance(given, pd.Series | pd.DataFrame):
            return given.iloc[first].set_axis(self.labels)
        return given[first] if isinstance(given, np.ndarray) else [given[i] for i in first]


@dataclass(frozen=True)
class Rows:
    """The rows of an observed variable, with which per-replicate arguments are aligned."""

    count: int
    description: str  # for messages, as in "replicates of 'z'"
    labels: pd.Index | None = None
    own_labels: bool = False  # True if they came with the data, and not from the model's coords
    groups: RowGroups | None = None  # if these rows are the groups of long data

    def take(self, given: Any, what: str, entry: str = "a label") -> Any:
        """Reorder a table, column, array or list so that its rows match these.

        In error messages, `what` names the argument and `entry` says what each row should hold.
        """
        if self.groups and isinstance(given, Sized) and len(given) == len(self.groups.codes):
            given = self.groups.by_group(given, what, entry)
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
        # PyMC drops the index of observed data, so 0, 1, 2, ... may not be their original labels.
        if is_serial(self.labels) and not self.own_labels:
            raise ValueError(
                f"{what} has a shuffled index, but the {self.description} are only numbered. "
                "Pass `.to_numpy()` if it is in the order of the observations, and sort it if not."
            )
        return given[order] if isinstance(given, np.ndarray) else given.iloc[order]  # type: ignore[attr-defined]

    def _require_sorted(self, labels: pd.Index, what: str) -> None:
        """Refuse an unsorted index that cannot be aligned: the rows may have been shuffled."""
        if labels.is_unique and not labels.is_monotonic_increasing:
            raise ValueError(
                f"{what} has an unsorted index, and the {self.description} have no such labels to "
                "align it to. Pass `.to_numpy()` if it is in the order of the observations. If "
                "not, put it in that order, or give the observations' labels as coords."
            )


def group_codes(
    columns: Sequence[Any], what: str, combine: bool = False
) -> tuple[np.ndarray, pd.Index]:
    """Assign a code to each distinct label in `columns`, which are concatenated first.

    The result is the code of each row, and the label of each code. A row with several entries
    counts as one label if `combine` is true, and is otherwise refused.
    """
    if all(map(_is_whole_numbers, columns)):  # a million rows would take a second as a list
        codes, found = pd.factorize(np.concatenate(columns).astype(np.int64))
        return codes, pd.Index(found)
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


def membership(codes: np.ndarray) -> sparse.csr_array:
    """Build the sparse (group, row) indicator matrix M, so that ``M @ x`` sums x by group."""
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))


def _common_form(one: Labels, other: Labels, directed: bool = False) -> tuple[list, list] | None:
    """Convert two axes to lists that are equal as sets, or return None if that is impossible.

    The labels are compared as they are, and then as text. A default index 0, 1, ... is not compared
    as text, with one exception. If `directed`, the names "1", "0" in `one` match a default index in
    `other`, because Polars and Arrow can name columns only by text.
    """
    ours: list = list(_parse_zoned_times(one, other))
    theirs: list = list(_parse_zoned_times(other, one))
    if set(ours) == set(theirs):
        return ours, theirs
    if is_serial(one) or (is_serial(other) and not directed):
        return None
    ours, theirs = (list(map(str, storable_labels(labels))) for labels in (ours, theirs))
    return (ours, theirs) if set(ours) == set(theirs) else None


def _parse_zoned_times(labels: Labels, other: Labels) -> Labels:
    """Parse text `labels` as times, if the `other` labels are times with a zone."""
    if not (len(other) and getattr(other[0], "tzinfo", None) and _label_type(labels) == "string"):
        return labels
    times = pd.to_datetime(as_index(labels), utc=True, format="ISO8601", errors="coerce")
    return labels if times.hasnans else times


def _label_type(labels: Labels) -> str:
    kind = as_index(labels).inferred_type
    return kind if kind in ("integer", "floating", "datetime64") else "string"


def _is_whole_numbers(column: Any) -> bool:
    """Tell whether a column is a plain vector of signed integers."""
    is_vector = type(column) in (np.ndarray, pd.Series) and column.ndim == 1
    return is_vector and isinstance(column.dtype, np.dtype) and column.dtype.kind == "i"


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
