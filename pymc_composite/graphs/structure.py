"""The variables and factors of a graph, and the flat arrays that the algorithms work on.

Users name variables and states, and add factors in whole arrays. `VariableRegistry` numbers the
variables, `Factors` checks each table against them, and `FlatGraph` lays everything end to end, so
that compiled loops can run over a million factors with no Python object for each.
"""

import bisect
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from scipy import sparse

from pymc_composite._data.labels import (
    axis_labels,
    is_serial,
    label_order,
    require_unique,
    same_labels,
)
from pymc_composite._data.tables import as_floats, as_index, as_list, as_pandas, table_axes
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
    registry: "VariableRegistry" = field(repr=False)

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


class VariableRegistry:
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
        """Look up a name, a tuple of a name and a position, or `Variables` themselves."""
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
        """Look up the numbers of one variable or array, or of a list of them."""
        keys = as_list(keys) if self._is_list(keys) else [keys]
        ids = [i for key in keys for i in self.find(key).ids.ravel().tolist()]
        if len(set(ids)) < len(ids):
            require_unique(map(self.key_of, ids), "The variables")
        return ids

    def scope(self, keys: Any) -> list[Variables]:
        """Read the variables of a factor, of which there may be just one."""
        return [self.find(key) for key in (as_list(keys) if self._is_list(keys) else [keys])]

    def key_of(self, number: int) -> Hashable:
        """Look up the name of a numbered variable, with its position if it is in an array."""
        at = bisect.bisect(self._groups, number, key=lambda group: group.ids.flat[0])
        group = self._groups[at - 1]
        cell = np.unravel_index(number - group.ids.flat[0], group.shape)
        return (group.name, *map(int, cell)) if group.shape else group.name

    def sizes(self) -> np.ndarray:
        """List each variable's number of states."""
        counts = [group.ids.size for group in self._groups]
        return np.repeat([len(group.states) for group in self._groups], counts).astype(np.int64)

    def observed(self, evidence: Any) -> np.ndarray:
        """Read the evidence as the position of each variable's state, or -1 if it is unobserved."""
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
    """Turn observed states into their positions, with -1 for those that are missing."""
    # Take a column's values as they are, since pandas would turn dates into timestamps.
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


@dataclass(frozen=True)
class Factors:
    """The factors that one call added, whose tables all have one shape."""

    name: str | None
    scopes: np.ndarray  # (factor, position)
    sizes: tuple[int, ...]
    tables: Any  # a flat array or tensor
    shared: bool  # whether one table serves all the factors

    @classmethod
    def of(cls, scope: list[Variables], log_table: Any, name: str | None) -> Self:
        """Check the table against the variables."""
        what = f"The table over {listing(group.name for group in scope)}"
        if not scope:
            raise ValueError("A factor needs at least one variable.")
        try:
            ids = np.broadcast_arrays(*(group.ids for group in scope))
        except ValueError as error:
            shapes = [group.shape for group in scope]
            raise ValueError(
                f"{what} joins arrays of shapes {shapes}. Slice them alike."
            ) from error
        if any((a == b).any() for a, b in itertools.combinations(ids, 2)):
            raise ValueError(
                f"{what} has one variable twice. Give its diagonal as a smaller table."
            )
        sizes = tuple(len(group.states) for group in scope)
        scopes, whole = np.stack(ids, axis=-1).reshape(-1, len(ids)), ids[0].shape + sizes
        symbolic = isinstance(log_table, Variable)
        log_table = _in_scope_order(log_table, scope, what)
        table: Any = pt.as_tensor(log_table) if symbolic else as_floats(log_table, what)
        shape = table.type.shape if symbolic else table.shape
        wanted = sizes if len(shape) == len(sizes) else whole
        if len(shape) != len(wanted) or any(
            a not in (None, b) for a, b in zip(shape, wanted, strict=True)
        ):
            choices = " or ".join(map(str, dict.fromkeys([sizes, whole])))
            raise ValueError(f"{what} has shape {shape}. Give shape {choices}.")
        if symbolic:
            table = pt.specify_shape(table, wanted)
        elif not (table < np.inf).all():
            raise ValueError(f"{what} holds NaN or +inf. Give logs, with -inf for a hard zero.")
        elif not isinstance(log_table, list | tuple):
            table = _in_state_order(table, axis_labels(log_table), scope, what)
        return cls(name, scopes, sizes, table.ravel(), wanted == sizes)

    @property
    def is_symbolic(self) -> bool:
        """Whether the tables are a tensor."""
        return isinstance(self.tables, Variable)


def _in_scope_order(table: Any, scope: list[Variables], what: str) -> Any:
    """Transpose a table whose axes are named after its variables."""
    if not isinstance(table, pd.DataFrame | xr.DataArray) or table.ndim < len(scope):
        return table
    names = table.dims if isinstance(table, xr.DataArray) else [axis.name for axis in table.axes]
    own, wanted = list(names[-len(scope) :]), [group.name for group in scope]
    if all(a == b or a not in wanted for a, b in zip(own, wanted, strict=True)):
        return table
    if len(set(own)) < len(wanted) or set(own) != set(wanted):
        raise ValueError(f"{what} has the axes {listing(own)}. Put them in the variables' order.")
    return table.transpose(..., *wanted) if isinstance(table, xr.DataArray) else table.T


def _in_state_order(table: np.ndarray, labels: list, scope: list[Variables], what: str) -> Any:
    for axis, group in enumerate(scope, table.ndim - len(scope)):
        if are_states(labels[axis], group):
            table = np.take(table, label_order(labels[axis], group.states, what), axis=axis)
    return table


class GraphIndex(NamedTuple):
    """Index arrays in the style of a compressed sparse matrix. An edge joins factor and variable.

    Each ``*_at`` array says where each item starts in a flat array, and where the last one ends.
    """

    states_at: np.ndarray  # for each variable, its states
    edges_at: np.ndarray  # for each factor, its edges
    variable: np.ndarray  # for each edge, its variable
    message_at: np.ndarray  # for each edge, its message
    table_at: np.ndarray  # for each factor, its table; starts only, since tables may be shared


@dataclass(frozen=True)
class FlatGraph:
    """A graph as flat arrays.

    Only factors of two or more variables have edges. Those of one variable are summed into a
    unary term for each state, and those of none into a constant.

    A variable with one state is a constant, and is left out of every scope: it closes no cycle.
    """

    structure: GraphIndex
    given: Sequence[Factors]
    # Entry `unary_from[i]` of `tables` adds to the unary term of state `unary_to[i]`, and the
    # entries `constant_from` add to the constant.
    unary_from: np.ndarray
    unary_to: np.ndarray
    constant_from: np.ndarray

    @classmethod
    def of(cls, sizes: np.ndarray, given: Sequence[Factors]) -> Self:
        """Lay out variables with these numbers of states."""
        states_at, offset = _starts(sizes), 0
        parts: dict[str, list] = {
            k: [] for k in ("arity", "ids", "table", "from", "to", "constant")
        }
        for factors in given:
            cells, count = math.prod(factors.sizes), len(factors.scopes)
            starts = offset + np.arange(count) * (0 if factors.shared else cells)
            offset += cells * (1 if factors.shared else count)
            scopes = factors.scopes[:, np.array(factors.sizes) > 1]
            if scopes.shape[1] == 0:
                parts["constant"].append(starts)
            elif scopes.shape[1] == 1:
                parts["from"].append((starts[:, None] + np.arange(cells)).ravel())
                parts["to"].append((states_at[scopes] + np.arange(cells)).ravel())
            else:
                parts["arity"].append(np.full(count, scopes.shape[1]))
                parts["ids"].append(scopes.ravel())
                parts["table"].append(starts)
        arity, ids, table_at, *rest = (np.concatenate([states_at[:0], *x]) for x in parts.values())
        structure = GraphIndex(states_at, _starts(arity), ids, _starts(sizes[ids]), table_at)
        return cls(structure, tuple(given), *rest)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each variable's number of states."""
        return np.diff(self.structure.states_at)

    @cached_property
    def tables(self) -> np.ndarray:
        """All the tables, end to end."""
        if any(factors.is_symbolic for factors in self.given):
            raise ValueError(
                "Some tables are PyTensor tensors, so only `log_partition` applies. For marginals, "
                "build the graph from numbers, such as one posterior draw."
            )
        return np.concatenate([np.empty(0), *(factors.tables for factors in self.given)])

    @property
    def constant(self) -> float:
        """The sum of the factors that have no variable to vary."""
        return float(self.tables[self.constant_from].sum())

    def unary(self, observed: np.ndarray) -> np.ndarray:
        """Compute each state's unary log term, with -inf where the evidence rules it out."""
        return self._unary + self.exclusions(observed) if (observed >= 0).any() else self._unary

    def exclusions(self, observed: np.ndarray) -> np.ndarray:
        """Mark with -inf the states that the evidence rules out, and the rest with 0."""
        terms = np.where(np.repeat(observed >= 0, self.sizes), -np.inf, 0.0)
        terms[(self.structure.states_at[:-1] + observed)[observed >= 0]] = 0.0
        return terms

    @cached_property
    def scopes(self) -> list[list[int]]:
        """The variables of each factor."""
        ids, at = self.structure.variable.tolist(), self.structure.edges_at.tolist()
        return [ids[start:end] for start, end in pairwise(at)]

    @cached_property
    def incidence(self) -> Any:
        """A sparse array with a row for each factor and a column for each variable."""
        _, edges_at, variable, *_ = self.structure
        shape = len(edges_at) - 1, len(self.sizes)
        return sparse.csr_array((np.ones(len(variable)), variable, edges_at), shape, copy=True)

    @cached_property
    def _unary(self) -> np.ndarray:
        size = self.structure.states_at[-1]
        return np.bincount(self.unary_to, self.tables[self.unary_from], size).astype(float)


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
