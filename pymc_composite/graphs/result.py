"""The results of inference on a factor graph: marginals, or the most probable joint state.

The algorithms return flat arrays. The classes here put the user's names back on them, and say
whether the answer is exact.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_composite._data.tables import as_index
from pymc_composite.graphs.structure import VariableRegistry

_SHOWN = 10


class FlatSolution(NamedTuple):
    """Flat log marginals with the log partition, or the best states with their log score."""

    values: np.ndarray
    log_total: float
    exact: bool = True
    converged: bool = True
    iterations: int = 0


def require_possible(log_total: float) -> None:
    """Refuse a graph in which every joint state has weight 0."""
    if not log_total > -np.inf:
        raise ValueError(
            "The evidence is impossible: every joint state that agrees with it has a factor of 0. "
            "Check the evidence, and the -inf entries of the tables."
        )


class Marginals(Mapping):
    """Arrays by variable, with states on the last axis, cut from one flat array when asked for."""

    def __init__(
        self,
        registry: VariableRegistry,
        values: np.ndarray,
        states_at: np.ndarray,
        keys: list[Hashable],
    ) -> None:
        self._registry, self._values, self._states_at, self._keys = (
            registry,
            values,
            states_at,
            keys,
        )

    def __getitem__(self, key: Any) -> np.ndarray:
        try:
            group = self._registry.find(key)
            values = self._values[
                self._states_at[group.ids][..., None] + np.arange(len(group.states))
            ]
        except (ValueError, IndexError) as error:
            raise KeyError(key) from error
        if np.isnan(values).any():
            raise KeyError(f"{key!r} was not in the query.")
        return values

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        lines = []
        for key in self._keys[:_SHOWN]:
            values, states = self[key], self._registry.find(key).states
            pairs = zip(states[:_SHOWN], values, strict=False)
            cells = (f"{state}: {value:.4g}" for state, value in pairs)
            text = f"shape {values.shape}" if values.ndim > 1 else ", ".join(cells)
            is_cut = values.ndim == 1 and len(states) > _SHOWN
            lines.append(f"{key}  {text}, ..." if is_cut else f"{key}  {text}")
        if len(self) > _SHOWN:
            lines.append(f"and {len(self) - _SHOWN} more")
        return "\n".join(lines)

    def rows(self) -> Iterator[tuple[Hashable, Hashable, float]]:
        """Yield each variable, state and value. The members of an array are named by position."""
        for key in self:
            values, states = self[key], self._registry.find(key).states
            for *at, state in np.ndindex(values.shape):
                yield _member(key, at), states[state], values[*at, state]


class _Verdict:
    """The `reliable` and `doubts` that both kinds of result have."""

    exact: bool
    converged: bool

    @property
    def reliable(self) -> bool:
        """Whether the answer is exact. An approximation never is reliable."""
        return self.exact

    @property
    def doubts(self) -> tuple[str, ...]:
        """Why it is not `reliable`, and the remedy."""
        if not self.converged:
            return ("Loopy propagation did not converge. Raise `max_iterations` or `damping`.",)
        return () if self.exact else ("Loopy propagation is approximate, and its error unknown.",)


@dataclass(frozen=True, eq=False)
class Beliefs(_Verdict):
    """Marginal probabilities, given the evidence.

    Attributes
    ----------
    marginals, log_marginals : mapping
        For each variable, or array of them, the probabilities of its states along the last axis.
    log_partition : float
        The log of the sum over all joint states that agree with the evidence. For a Bayesian
        network that is the evidence's log probability. Unless `exact`, it is Bethe's approximation.
    exact, converged : bool
        Whether no approximation was made, and whether the messages settled.
    iterations : int
        The number of loopy sweeps.
    joint : ndarray or None
        With a `query`, its joint probabilities, with an axis for each variable in that order.

    Examples
    --------
    >>> graph = pmc.FactorGraph()
    >>> _ = graph.add_variable("coin", ["heads", "tails"])
    >>> graph.add_factor(["coin"], np.log([3, 1]))
    >>> graph.eliminate()
    log partition 1.3863 (exact)
    coin  heads: 0.75, tails: 0.25
    """

    marginals: Marginals
    log_marginals: Marginals
    log_partition: float
    exact: bool
    converged: bool
    iterations: int
    joint: np.ndarray | None = None

    def summary(self) -> pd.DataFrame:
        """Tabulate the marginals, with a row for each state of each variable."""
        table = pd.DataFrame(self.marginals.rows(), columns=["variable", "state", "probability"])
        return table.set_index(["variable", "state"])

    def __repr__(self) -> str:
        settled = (
            f"{'converged' if self.converged else 'NOT converged'} after {self.iterations} sweeps"
        )
        verdict = "exact" if self.exact else f"approximate, {settled}"
        return f"log partition {self.log_partition:.4f} ({verdict})\n{self.marginals!r}"


class BestState(_Verdict, dict):
    """The most probable joint state: a state for each variable, or an array of them, by name.

    Attributes
    ----------
    log_score : float
        The sum of all the log tables there.
    exact, converged : bool
        Whether it is certain to be a best state, and whether any loopy messages settled.

    Examples
    --------
    >>> graph = pmc.FactorGraph()
    >>> _ = graph.add_variable("coin", ["heads", "tails"])
    >>> graph.add_factor(["coin"], [0.0, 2.0])
    >>> best = graph.most_probable()
    >>> best, best.log_score, best.exact
    ({'coin': 'tails'}, 2.0, True)
    """

    log_score: float
    exact: bool
    converged: bool

    def summary(self) -> pd.DataFrame:
        """Tabulate the states, with a row for each variable."""
        rows: dict[Hashable, Hashable] = {}
        for name, states in self.items():
            cells = np.ndenumerate(states) if isinstance(states, np.ndarray) else [((), states)]
            rows |= {_member(name, at): state for at, state in cells}
        return pd.DataFrame({"state": list(rows.values())}, as_index(rows).rename("variable"))


def _member(name: Hashable, at: Sequence[int]) -> Hashable:
    return f"{name}[{', '.join(map(str, at))}]" if at else name


def beliefs(
    registry: VariableRegistry,
    states_at: np.ndarray,
    solution: FlatSolution,
    query: list[int] | None = None,
    joint: np.ndarray | None = None,
) -> Beliefs:
    """Label flat log marginals by variable, keeping only those of any `query`."""
    logs, keys = solution.values, list(registry.by_name)
    if query is not None:
        asked = np.repeat(np.isin(np.arange(registry.count), query), np.diff(states_at))
        logs, keys = np.where(asked, logs, np.nan), list(map(registry.key_of, query))
    tables = (Marginals(registry, values, states_at, keys) for values in (np.exp(logs), logs))
    return Beliefs(next(tables), next(tables), *solution[1:], joint)


def best_state(registry: VariableRegistry, solution: FlatSolution) -> BestState:
    """Label the positions of the best states by variable and state."""
    best = BestState()
    for name, group in registry.by_name.items():
        states = np.fromiter(group.states, dtype=object)
        if group.shape and len(set(map(type, states))) == 1 and np.isscalar(states[0]):
            states = np.array(group.states)
        best[name] = states[solution.values[group.ids]]
    best.log_score, best.exact, best.converged = solution[1:4]
    return best
