"""The variables of a graph: their names, their states, and the numbers that stand for them."""

import bisect
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pymc_composite._data.labels import is_serial, require_unique, same_labels
from pymc_composite._data.tables import as_index, as_list, as_pandas, table_axes
from pymc_composite.errors import listing


@dataclass(frozen=True, eq=False)
class Variables:
    """An array of variables with the same states. Index it as you would a NumPy array.

    Examples
    --------
    >>> pixels = pmc.FactorGraph().add_variables("pixel", (4, 6), ["dark", "light"])
    >>> pixels[:-1, 0]
    Variables('pixel', shape=(3,), states=['dark', 'light'])
    """

    name: Hashable
    states: list[Hashable]
    ids: np.ndarray = field(repr=False)
    registry: "Registry" = field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self.ids.shape

    def __getitem__(self, index: Any) -> "Variables":
        return Variables(self.name, self.states, np.asarray(self.ids[index]), self.registry)

    def __repr__(self) -> str:
        return f"Variables({self.name!r}, shape={self.shape}, states={self.states})"


# A variable by its name, an array of them or a slice of one, or a list of these.
type Scope = Hashable | Variables | Sequence[Hashable | Variables]


class Registry:
    """Every variable of one graph, numbered in the order of their declaration."""

    def __init__(self) -> None:
        self.by_name: dict[Hashable, Variables] = {}
        self.count = 0
        self._groups: list[Variables] = []

    def add(self, name: Hashable, shape: Any, states: int | Iterable[Hashable]) -> Variables:
        """Declare an array of variables."""
        if name in self.by_name:
            raise ValueError(f"The graph already has a variable {name!r}. Choose another name.")
        if isinstance(states, str) or not isinstance(states, Integral | Iterable):
            raise TypeError(f"The states of {name!r} must be a list of names, or their number.")
        labels: list = list(range(int(states)) if isinstance(states, Integral) else as_list(states))
        require_unique(labels, f"The states of {name!r}")
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        if not labels or not all(isinstance(n, Integral) and int(n) > 0 for n in sizes):
            raise ValueError(
                f"{name!r} needs at least one state, and a shape of positive integers."
            )
        ids = self.count + np.arange(math.prod(sizes)).reshape(sizes)
        self.by_name[name] = group = Variables(name, labels, np.asarray(ids), self)
        self._groups.append(group)
        self.count += group.ids.size
        return group

    def find(self, key: Any) -> Variables:
        """Read a name, a name and a position as one tuple, or `Variables`."""
        if isinstance(key, Variables):
            if key.registry is not self:
                raise ValueError(f"{key!r} belongs to another graph. Use this graph's own.")
            return key
        if isinstance(key, Hashable) and key in self.by_name:
            return self.by_name[key]
        if isinstance(key, tuple) and key and key[0] in self.by_name:
            group = self.by_name[key[0]]
            try:
                return group[key[1:]]
            except IndexError as error:
                raise ValueError(
                    f"The graph has no variable {key!r}. Give a position in shape {group.shape}."
                ) from error
        raise ValueError(f"The graph has no variable {key!r}. It has {listing(self.by_name)}.")

    def ids_of(self, keys: Any) -> list[int]:
        """Give the numbers of one variable or array, or of a list of them."""
        keys = as_list(keys) if self._is_list(keys) else [keys]
        ids = [i for key in keys for i in self.find(key).ids.ravel().tolist()]
        if len(set(ids)) < len(ids):
            require_unique(map(self.key_of, ids), "The variables")
        return ids

    def scope(self, keys: Any) -> list[Variables]:
        """Read the variables of a factor, of which there may be just one."""
        return [self.find(key) for key in (as_list(keys) if self._is_list(keys) else [keys])]

    def key_of(self, number: int) -> Hashable:
        """Give the name, with any position, of one variable."""
        at = bisect.bisect(self._groups, number, key=lambda group: group.ids.flat[0])
        group = self._groups[at - 1]
        cell = np.unravel_index(number - group.ids.flat[0], group.shape)
        return (group.name, *map(int, cell)) if group.shape else group.name

    def sizes(self) -> np.ndarray:
        """Give each variable's number of states."""
        counts = [group.ids.size for group in self._groups]
        return np.repeat([len(group.states) for group in self._groups], counts).astype(np.int64)

    def observed(self, evidence: Any) -> np.ndarray:
        """Give each variable's observed state, by position, or -1."""
        states = np.full(self.count, -1)
        if not isinstance(evidence, Mapping | pd.Series | None):
            raise TypeError("`evidence` must map variables to their observed states.")
        for key, given in () if evidence is None else evidence.items():
            group = self.find(key)
            codes, before = _codes(group, given), states[group.ids]
            if ((codes >= 0) & (before >= 0) & (codes != before)).any():
                raise ValueError(f"The evidence gives two different states for {key!r}.")
            states[group.ids] = np.maximum(codes, before)
        return states

    def _is_list(self, keys: Any) -> bool:
        if isinstance(keys, tuple):
            is_cell = len(keys) > 1 and all(isinstance(i, Integral) for i in keys[1:])
            in_array = is_cell and keys[0] in self.by_name and self.by_name[keys[0]].shape
            return not (in_array or keys in self.by_name)
        return isinstance(keys, Iterable) and not isinstance(keys, str)


def are_states(labels: pd.Index | None, group: Variables) -> bool:
    """Tell whether an axis is labelled by state. pandas' default index fits only 0, 1, 2, ..."""
    if labels is None:
        return False
    serial = labels.dtype.kind in "iu" and is_serial(labels)
    numbered = as_index(group.states).dtype.kind in "iu" and same_labels(group.states, labels)
    return numbered or not serial


def _codes(group: Variables, given: Any) -> np.ndarray:
    # A column's own values, for its dates would become times in pandas.
    given = as_list(given) if len(table_axes(given) or ()) == 1 else as_pandas(given)
    if group.shape and np.ndim(given):
        values = np.ma.filled(np.ma.asarray(given, dtype=object), np.nan)
        if values.shape != group.shape:
            raise ValueError(
                f"The evidence for {group.name!r} has shape {values.shape}. Give shape "
                f"{group.shape}, with None or NaN where a variable is not observed."
            )
        which, found = pd.factorize(values.ravel())
        return np.array([*(_code(group, x) for x in found), -1])[which].reshape(group.shape)
    return np.array(_code(group, given))


def _code(group: Variables, state: Any) -> int:
    if pd.isna(state) is True:
        return group.states.index(None) if state is None and None in group.states else -1
    if not isinstance(state, Hashable) or state not in group.states:
        raise ValueError(f"{group.name!r} has no state {state!r}. Use {listing(group.states)}.")
    return group.states.index(state)
