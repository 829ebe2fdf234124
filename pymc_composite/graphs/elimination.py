"""ELIMINATE, and a pass back through its messages that gives every marginal."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pymc_composite.graphs.layout import Layout
from pymc_composite.graphs.result import Solution, require_possible

# Variables in their order of elimination, and a log table with an axis for each.
type Term = tuple[tuple[int, ...], np.ndarray]


class Elimination:
    """Sums, or maximises, the variables of `order` away in turn. The `kept` ones stay."""

    def __init__(
        self,
        layout: Layout,
        fixed: np.ndarray,
        order: Sequence[int],
        kept: Sequence[int] = (),
        *,
        maximum: bool = False,
    ) -> None:
        self.layout, self.fixed, self.order, self.kept = layout, fixed, order, tuple(kept)
        self.sizes = layout.sizes.tolist()
        self.rank = {v: i for i, v in enumerate([*order, *kept])}
        self.buckets: dict[int | None, list[Term]] = defaultdict(list)
        self._fill_buckets()
        reduce = np.maximum.reduce if maximum else np.logaddexp.reduce
        self.messages: dict[int, Term] = {}
        for v in order:
            scope, table = self._product(self.buckets[v])
            self.messages[v] = scope[1:], reduce(table, axis=0)
            self._file(self.messages[v])
        rest = [term for v in (None, *kept) for term in self.buckets[v]]
        self.remainder = self._product(rest)[1] + layout.constant
        self.log_total = float(reduce(self.remainder, axis=None))
        require_possible(self.log_total)

    def marginals(self) -> Solution:
        """Give those of all the variables or, if any were kept, of those."""
        at = self.layout.structure.states_at
        logs = self.layout.exclusions(self.fixed)
        for axis, v in enumerate(self.kept):
            logs[at[v] : at[v + 1]] = _onto(self.remainder, [axis]) - self.log_total
        children = defaultdict(list)
        for v, (scope, _) in self.messages.items():
            children[scope[0] if scope else None].append(v)
        returned: dict[int, Term] = {}
        for v in () if self.kept else reversed(self.order):
            scope, table = self._product(
                self.buckets[v] + ([returned.pop(v)] if v in returned else [])
            )
            own = _onto(table, [0])
            logs[at[v] : at[v + 1]] = own - np.logaddexp.reduce(own)
            for child in children[v]:
                shared, sent = self.messages[child]
                total = _onto(table, [scope.index(u) for u in shared])
                # Where the child's message is zero its own table is too, whatever comes back.
                returned[child] = shared, total - np.where(sent == -np.inf, 0, sent)
        return Solution(logs, self.log_total)

    def best(self) -> Solution:
        """Choose each state given those of the variables that were eliminated after it."""
        states = self.fixed.copy()
        for v in reversed(self.order):
            rows = (table[:, *states[list(scope[1:])]] for scope, table in self.buckets[v])
            states[v] = np.argmax(sum(rows))
        return Solution(states, self.log_total)

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw each state given those of the variables that were eliminated after it."""
        states = np.repeat(self.fixed[:, None], count, axis=1)
        for v in reversed(self.order):
            logs = rng.gumbel(size=(self.sizes[v], count))
            for scope, table in self.buckets[v]:
                logs += table[:, *states[list(scope[1:])]].reshape(self.sizes[v], -1)
            states[v] = logs.argmax(axis=0)
        return states

    def _fill_buckets(self) -> None:
        layout, fixed = self.layout, self.fixed.tolist()
        unary, at = layout.unary(np.full(len(fixed), -1)), layout.structure.states_at.tolist()
        terms = [([v], unary[at[v] : at[v + 1]]) for v in range(len(fixed))]
        for scope, start in zip(layout.scopes, layout.structure.table_at.tolist(), strict=True):
            shape = [self.sizes[v] for v in scope]
            terms.append((scope, layout.tables[start : start + math.prod(shape)].reshape(shape)))
        for scope, table in terms:
            table = table[tuple(slice(None) if fixed[v] < 0 else fixed[v] for v in scope)]
            free = [v for v in scope if fixed[v] < 0]
            axes = sorted(range(len(free)), key=lambda i: self.rank[free[i]])
            self._file((tuple(free[i] for i in axes), table.transpose(axes)))

    def _file(self, term: Term) -> None:
        self.buckets[term[0][0] if term[0] else None].append(term)

    def _product(self, terms: list[Term]) -> Term:
        scope = tuple(sorted({v for own, _ in terms for v in own}, key=self.rank.__getitem__))
        total = np.zeros([self.sizes[v] for v in scope])
        for own, table in terms:
            total += table.reshape([self.sizes[v] if v in own else 1 for v in scope])
        return scope, total


def _onto(table: np.ndarray, axes: list[int]) -> np.ndarray:
    return np.logaddexp.reduce(table, axis=tuple(i for i in range(table.ndim) if i not in axes))
