"""`FactorGraph`: a distribution p(x) = Π_f f(x_f) / Z over discrete variables, and its queries.

It serves hypotheses that are linked, such as the states of neighbouring pixels, where each has a
pool of clues as one of its factors. This module checks the input and chooses the algorithm. The
work is done in `elimination`, `propagation` and `log_partition`.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import axis_labels, label_order
from pymc_composite._data.memory import require_memory
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    random_ancestors,
)
from pymc_composite._pymc.types import Seed, TensorLike
from pymc_composite.errors import listing, require_count
from pymc_composite.graphs.elimination import Elimination, plan_elimination
from pymc_composite.graphs.log_partition import symbolic_log_partition
from pymc_composite.graphs.propagation import Propagation, SweepSettings
from pymc_composite.graphs.result import Beliefs, BestState, beliefs, best_state
from pymc_composite.graphs.structure import (
    Factors,
    FlatGraph,
    Scope,
    VariableRegistry,
    Variables,
    are_states,
)
from pymc_composite.pooling.arrays import clue_and_hypothesis_last, read_clues
from pymc_composite.pooling.null import DEFAULT_NULL
from pymc_composite.pooling.tensors import has_tensors, symbolic_scores
from pymc_composite.pooling.weights import Projection, Weights

MAX_MEMORY = 2**31
# On a forest, propagation is exact too. From this many variables on it replaces elimination,
# because it is compiled, and so about 60 times as fast.
_LARGE_FOREST = 5000
_NO_SWEEPS = SweepSettings(0.0, 0.0, 1, False)


class FactorGraph:
    """Discrete variables, and factors whose product is their unnormalised joint probability.

    Every table is given in logs. A variable is known by its name, and one of an array by a tuple
    such as ``("pixel", 3, 4)``. `evidence` maps variables to states, and an array of variables to
    an array of states with None or NaN for those not observed.

    Examples
    --------
    >>> graph = pmc.FactorGraph()
    >>> for name in "rain", "wet":
    ...     _ = graph.add_variable(name, ["no", "yes"])
    >>> graph.add_factor(["rain"], np.log([0.8, 0.2]))
    >>> graph.add_factor(["rain", "wet"], np.log([[0.9, 0.1], [0.1, 0.9]]))
    >>> graph.eliminate({"wet": "yes"}).marginals["rain"].round(3)
    array([0.308, 0.692])

    A chain of a thousand days, with no loop:

    >>> days = graph.add_variables("day", 1000, ["dry", "wet"])
    >>> graph.add_factors([days[:-1], days[1:]], np.log([[0.9, 0.1], [0.1, 0.9]]))
    >>> graph.propagate({("day", 0): "wet"}).marginals["day"][:3, 1].round(2)
    array([1.  , 0.9 , 0.82])
    """

    def __init__(self) -> None:
        self._registry = VariableRegistry()
        self._factors: list[Factors] = []
        self._cached_layout: FlatGraph | None = None

    def __repr__(self) -> str:
        factors = sum(len(factors.scopes) for factors in self._factors)
        return f"FactorGraph(variables={self._registry.count}, factors={factors})"

    @property
    def variables(self) -> dict[Hashable, Variables]:
        """Each variable, or array of them, by name."""
        return dict(self._registry.by_name)

    def factors(self) -> Iterator[tuple[str | None, list[Hashable]]]:
        """Yield each factor's name and variables."""
        for factors in self._factors:
            for scope in factors.scopes:
                yield factors.name, list(map(self._registry.key_of, scope))

    def add_variable(self, name: Hashable, states: int | Iterable[Hashable]) -> Variables:
        """Add a variable, given the names of its states or their number."""
        return self.add_variables(name, (), states)

    def add_variables(
        self, name: Hashable, shape: int | tuple[int, ...], states: int | Iterable[Hashable]
    ) -> Variables:
        """Add an array of variables with the same states. Slice the result to join them."""
        self._cached_layout = None
        return self._registry.add(name, shape, states)

    def add_factor(
        self, variables: Scope, log_table: TensorLike, *, name: str | None = None
    ) -> None:
        """Add a factor, whose table has an axis for each of the `variables`.

        The table is an array, with -inf for a hard zero; or a Series, DataFrame or DataArray,
        aligned by state and by any axes named after the variables; or, for `log_partition`, a
        PyTensor tensor.
        """
        scope = self._registry.scope(variables)
        if arrays := [group.name for group in scope if group.shape]:
            raise ValueError(f"{listing(arrays)} is an array of variables. Use `add_factors`.")
        self.add_factors(scope, log_table, name=name)

    def add_factors(
        self, variables: Scope, log_table: TensorLike, *, name: str | None = None
    ) -> None:
        """Add a factor at each position of some arrays of `variables`, which are broadcast.

        One table may serve them all. Otherwise the arrays' axes come first, then the states'.
        """
        self._factors.append(Factors.of(self._registry.scope(variables), log_table, name))
        self._cached_layout = None

    def add_pool(
        self,
        variables: Scope,
        log_likelihood: TensorLike,
        weights: Weights | Variable = None,
        *,
        null: Hashable = DEFAULT_NULL,
        normalize: bool | None = None,
        allow_negative: bool = False,
    ) -> None:
        """Add to each variable of an array its pooled clues as a factor (equation 2 or 9).

        The hypotheses are the variables' states, and `log_likelihood` has shape
        ``(*variables.shape, clue, state)``. The other arguments are as for `pool`. Tensors serve
        `log_partition`, but clues that depend on a model's parameters need weights of 0 or 1:
        tempered ones are no likelihood, and would bias those parameters.
        """
        group = self._registry.find(variables)
        log_likelihood = clue_and_hypothesis_last(log_likelihood)
        is_symbolic = has_tensors(log_likelihood, weights)
        axes = (
            []
            if isinstance(log_likelihood, list | tuple | Variable)
            else axis_labels(log_likelihood)
        )
        own = axes[-1] if axes else None
        unlabelled = () if are_states(own, group) else group.states
        if is_symbolic:
            arguments = weights, null, normalize, allow_negative, unlabelled
            scores, labels = symbolic_scores(log_likelihood, *arguments)
            _refuse_tempering(log_likelihood, weights, normalize)
            order = label_order(labels, group.states, "The log-likelihood")
            self.add_factors(
                [group],
                pt.specify_shape(scores, (*group.shape, len(order)))[..., order],
                name="pool",
            )
            return
        read = read_clues(log_likelihood, weights, null, normalize, allow_negative, unlabelled)
        scores = read.pooled()
        if not (scores < np.inf).all():
            raise ValueError(
                "Some data are impossible under the null, so the odds against it are infinite. "
                "Choose a `null` under which they are possible."
            )
        if scores.shape[:-1] != group.shape:
            raise ValueError(
                f"The log-likelihood has cases of shape {scores.shape[:-1]}, but {group.name!r} "
                f"has shape {group.shape}. Give each variable its own clues."
            )
        order = label_order(read.hypotheses, group.states, "The log-likelihood")
        self.add_factors([group], scores[..., order], name="pool")

    def eliminate(
        self,
        evidence: Mapping | None = None,
        *,
        query: Scope = None,
        order: Scope = None,
        max_memory: float = MAX_MEMORY,
    ) -> Beliefs:
        """Compute exact marginals, by summing out one variable at a time.

        Parameters
        ----------
        evidence : mapping, optional
            Observed states.
        query : variable or list of variables, optional
            Compute only these, and their ``joint``. By default all marginals are found, at about
            three times the cost of one.
        order : list of variables, optional
            In which to eliminate. By default the best of minimum fill and two banded orders.
        max_memory : float, default 2 GiB
            In bytes. A graph that needs more is refused before any work is done.

        Returns
        -------
        Beliefs
        """
        layout, observed = self._layout, self._registry.observed(evidence)
        states_at = layout.structure.states_at
        if query is None and (forest := self._large_forest(observed, order)):
            return beliefs(self._registry, states_at, forest.marginals(_NO_SWEEPS))
        asked = None if query is None else self._registry.ids_of(query)
        run = self._eliminated(observed, asked or [], order, max_memory, maximum=False)
        joint = None
        if asked is not None:
            joint = np.zeros(layout.sizes[asked])
            known = tuple(slice(None) if state < 0 else state for state in run.fixed[asked])
            joint[known] = np.exp(run.remainder - run.log_total)
        return beliefs(self._registry, states_at, run.marginals(), asked, joint)

    def propagate(
        self,
        evidence: Mapping | None = None,
        *,
        damping: float = 0.5,
        tolerance: float = 1e-9,
        max_iterations: int = 1000,
        progressbar: bool = True,
    ) -> Beliefs:
        """Compute marginals by sum-product: exact on a forest, and approximate with cycles.

        Parameters
        ----------
        evidence : mapping, optional
            Observed states.
        damping : float, default 0.5
            With cycles, the share of its old value that each message keeps in a sweep.
        tolerance : float, default 1e-9
            Stop when no message would change by more than this share.
        max_iterations : int, default 1000
            The most sweeps.
        progressbar : bool, default True
            Show the progress of sweeps over a large graph.

        Returns
        -------
        Beliefs

        Warns
        -----
        CompositeWarning
            If the messages did not settle.
        """
        sweeps = SweepSettings(damping, tolerance, max_iterations, progressbar)
        solution = Propagation(self._layout, self._registry.observed(evidence)).marginals(sweeps)
        return beliefs(self._registry, self._layout.structure.states_at, solution)

    def most_probable(
        self,
        evidence: Mapping | None = None,
        *,
        loopy: bool = False,
        order: Scope = None,
        max_memory: float = MAX_MEMORY,
        damping: float = 0.5,
        tolerance: float = 1e-9,
        max_iterations: int = 1000,
        progressbar: bool = True,
    ) -> BestState:
        """Find the best joint state, which need not be each variable's own best.

        Parameters
        ----------
        evidence, order, max_memory : optional
            As for `eliminate`.
        loopy : bool, default False
            Use max-product propagation, which needs no large table but may miss the best state.
        damping, tolerance, max_iterations, progressbar : optional
            With `loopy`, as for `propagate`.

        Returns
        -------
        BestState
            A dict, which also says whether it is ``exact``.
        """
        sweeps = SweepSettings(damping, tolerance, max_iterations, progressbar)
        layout, observed = self._layout, self._registry.observed(evidence)
        run = Propagation(layout, observed) if loopy else self._large_forest(observed, order)
        if run is not None:
            return best_state(self._registry, run.best(sweeps))
        solution = self._eliminated(observed, [], order, max_memory, maximum=True).best()
        return best_state(self._registry, solution)

    def sample(
        self,
        draws: int,
        evidence: Mapping | None = None,
        random_seed: Seed = None,
        *,
        order: Scope = None,
        max_memory: float = MAX_MEMORY,
    ) -> dict[Hashable, np.ndarray]:
        """Make exact, independent draws of all the variables together.

        Parameters
        ----------
        draws : int
            How many.
        evidence, order, max_memory : optional
            As for `eliminate`.
        random_seed : int or Generator, optional
            Fixes the result.

        Returns
        -------
        dict
            By name, the positions of the states, of shape ``(draws, *variables.shape)``.

        Examples
        --------
        >>> graph = pmc.FactorGraph()
        >>> days = graph.add_variables("day", 3, ["dry", "wet"])
        >>> graph.add_factors([days[:-1], days[1:]], [[0, -np.inf], [-np.inf, 0]])
        >>> graph.sample(2, {("day", 0): "wet"})["day"].tolist()
        [[1, 1, 1], [1, 1, 1]]
        """
        require_count(draws, "draws", 1)
        require_memory(
            (draws, self._registry.count), "The draws", "Take fewer at a time.", copies=2
        )
        run = self._eliminated(
            self._registry.observed(evidence), [], order, max_memory, maximum=False
        )
        states = run.draws(draws, np.random.default_rng(random_seed))
        return {
            name: np.moveaxis(states[group.ids], -1, 0)
            for name, group in self._registry.by_name.items()
        }

    def log_partition(
        self,
        evidence: Mapping | None = None,
        *,
        order: Scope = None,
        max_memory: float = MAX_MEMORY,
    ) -> pt.TensorVariable:
        """Build the exact log partition as a differentiable tensor, for tables that are tensors.

        It suits chains and narrow lattices. The arguments are as for `eliminate`.

        Examples
        --------
        Three spins in a row have the partition function 8 cosh²(J):

        >>> import pytensor.tensor as pt
        >>> coupling, graph = pt.scalar(), pmc.FactorGraph()
        >>> spins = graph.add_variables("spin", 3, [-1, 1])
        >>> graph.add_factors([spins[:-1], spins[1:]], coupling * np.outer([-1, 1], [-1, 1]))
        >>> value = graph.log_partition().eval({coupling: 0.5}, mode="FAST_COMPILE")
        >>> bool(np.isclose(value, np.log(8 * np.cosh(0.5) ** 2)))
        True
        """
        layout, observed = self._layout, self._registry.observed(evidence)
        given = self._read_order(order, (observed < 0) & (layout.sizes > 1))
        return symbolic_log_partition(layout, observed, given, _read_limit(max_memory))

    @property
    def _layout(self) -> FlatGraph:
        if not self._registry.count:
            raise ValueError("The graph has no variables. Add some with `add_variable`.")
        if self._cached_layout is None:
            self._cached_layout = FlatGraph.of(self._registry.sizes(), self._factors)
        return self._cached_layout

    def _large_forest(self, observed: np.ndarray, order: Any) -> Propagation | None:
        if order is not None or len(observed) < _LARGE_FOREST:
            return None
        run = Propagation(self._layout, observed)
        return run if run.is_forest else None

    def _eliminated(
        self, observed: np.ndarray, asked: list[int], order: Any, limit: float, *, maximum: bool
    ) -> Elimination:
        fixed = np.where(self._layout.sizes == 1, 0, observed)
        kept = [v for v in asked if fixed[v] < 0]
        to_eliminate = fixed < 0
        to_eliminate[kept] = False
        given = self._read_order(order, to_eliminate)
        steps = plan_elimination(self._layout, fixed < 0, kept, given, _read_limit(limit))
        return Elimination(self._layout, fixed, steps, kept, maximum=maximum)

    def _read_order(self, order: Any, to_eliminate: np.ndarray) -> list[int] | None:
        if order is None:
            return None
        ids = [v for v in self._registry.ids_of(order) if to_eliminate[v]]
        if (absent := np.setdiff1d(np.flatnonzero(to_eliminate), ids)).size:
            raise ValueError(
                f"`order` leaves out {listing(map(self._registry.key_of, absent[:9]))}. List every "
                "variable that is neither observed nor queried."
            )
        return ids


def _refuse_tempering(log_likelihood: Any, weights: Any, normalize: bool | None) -> None:
    if not has_tensors(log_likelihood):
        return
    table = _stacked(log_likelihood)
    if random_ancestors([table]) and not _is_untempered(
        weights, normalize, current_shape(table)[-2]
    ):
        raise ValueError(
            "The clues depend on the model's parameters, and their weights are not all 0 or 1. A "
            "tempered likelihood is not normalised, so learning through it would pull the states' "
            "parameters together. Give each clue a graph of its own, and weigh their "
            "`log_partition`. If the clues are independent given the states, pass `weights=1, "
            "normalize=False`. If you normalise it yourself, pass `pmc.pool` of them to "
            "`add_factors`."
        )


def _is_untempered(weights: Any, normalize: bool | None, clues: int) -> bool:
    """Tell whether each clue counts once or not at all, and alike under every state."""
    if weights is None:
        return clues == 1
    if isinstance(weights, Mapping):
        weights = list(weights.values())
    elif has_tensors(weights):
        if random_ancestors([tensor := _stacked(weights)]):
            return False
        weights = current_value(tensor)
    if isinstance(weights, Projection) or (values := np.asarray(weights)).ndim > 1:
        return False
    if normalize and values.dtype != object:
        values = values / (values.sum() if values.ndim else values * clues)
    return all(np.isscalar(value) and value in (0, 1) for value in values.flat)


def _stacked(given: Any) -> pt.TensorVariable:
    return as_tensor(pt.stack(given) if isinstance(given, list | tuple) else given)


def _read_limit(limit: Any) -> float:
    if not (isinstance(limit, Real) and float(limit) > 0):
        raise ValueError(f"`max_memory` is {limit!r}. Give a number of bytes.")
    return float(limit)
