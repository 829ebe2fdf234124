"""A graph as flat arrays, which the algorithms share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from pymc_composite.graphs.factors import Factors


class Structure(NamedTuple):
    """Each ``*_at`` array says where each item starts in a flat array, and where the last ends."""

    states_at: np.ndarray  # by variable
    edges_at: np.ndarray  # by factor
    variable: np.ndarray  # by edge
    message_at: np.ndarray  # by edge
    table_at: np.ndarray  # by factor; starts only, for factors may share a table


@dataclass(frozen=True)
class Layout:
    """Factors of two or more variables. The others are summed into one term for each state.

    A variable with one state is a constant, and is left out of every scope: it closes no cycle.
    """

    structure: Structure
    given: Sequence[Factors]
    # Which entries of all the tables, end to end, add to which states or to the constant.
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
        structure = Structure(states_at, _starts(arity), ids, _starts(sizes[ids]), table_at)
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
        """Give each state's own term, with -inf for those that the evidence rules out."""
        return self._unary + self.exclusions(observed) if (observed >= 0).any() else self._unary

    def exclusions(self, observed: np.ndarray) -> np.ndarray:
        """Give -inf for the states that the evidence rules out, and 0 for the rest."""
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
