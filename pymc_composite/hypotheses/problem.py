"""Read the hypotheses, the null and the weights into a `Problem`.

A problem has m hypotheses θ_j. One of them is the null, and the others are its rivals. The user's
function builds a sub-model for each. The weights are one vector for all hypotheses, or a matrix
with a column for each rival. `hypothesis_odds` and `SuperCompositeEvidence` both start here, so
they accept the same input and refuse it with the same messages.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise

from pymc_composite._data.labels import require_unique
from pymc_composite._data.tables import as_list, as_pandas, table_axes
from pymc_composite._pymc.progress import Report, interruptible, silent
from pymc_composite._pymc.symbolic import current_shape
from pymc_composite.errors import listing
from pymc_composite.hypotheses.submodels import OuterVariables, SubModel, SubModels
from pymc_composite.model.clue import Clue
from pymc_composite.model.pool_weights import PoolWeights, pool_weights
from pymc_composite.pooling.null import choose_null, implied_null
from pymc_composite.pooling.weights import ClueIndex, resolve_weights


def read_hypotheses(hypotheses: Any) -> dict[Hashable, Any]:
    """Map each label to its θ. The values in a plain sequence serve as their own labels."""
    if isinstance(hypotheses, Mapping | pd.Series):
        pairs = [(_label(label), theta) for label, theta in hypotheses.items()]
    elif (
        isinstance(hypotheses, str | Set)
        or len(table_axes(hypotheses) or ()) == 2
        or not isinstance(hypotheses, Iterable)
    ):
        raise TypeError(
            f"`hypotheses` is a {type(hypotheses).__name__}. Give a mapping from label to θ, or a "
            "sequence of values of θ. For a DataFrame's rows, use `dict(frame.iterrows())`."
        )
    else:
        values = hypotheses.to_numpy() if isinstance(hypotheses, xr.DataArray) else hypotheses
        # A column with no index has nothing but its values to be labelled by.
        values = values if isinstance(values, np.ndarray) else as_list(values)
        pairs = [(_label(theta), theta) for theta in values]
    require_unique((label for label, _ in pairs), "Hypothesis labels")
    if len(pairs) < 2:
        raise ValueError(
            f"Odds need at least two hypotheses, the null and a rival, but there are {len(pairs)}."
        )
    return dict(pairs)


def label_cases(cases: Any) -> dict[Hashable, Any]:
    """Map each label to its case: a table's rows by index, or a sequence's items by position."""
    cases = as_pandas(cases)
    if isinstance(cases, str | Set) or not isinstance(cases, Iterable):
        raise TypeError("`cases` must be a DataFrame with a row for each, a mapping or a sequence.")
    if isinstance(cases, pd.DataFrame):
        pairs = list(cases.iterrows())
    else:
        pairs = list(cases.items() if isinstance(cases, Mapping | pd.Series) else enumerate(cases))
    require_unique((label for label, _ in pairs), "The labels of the cases")
    if not pairs:
        raise ValueError("`cases` is empty. Give at least one.")
    return {_label(label): case for label, case in pairs}


def _label(theta: Any) -> Hashable:
    """Make a hashable label from a value: arrays and lists become tuples."""
    if isinstance(theta, np.ndarray | np.number | np.str_ | np.bool_):
        theta = theta.tolist()
    if isinstance(theta, list | tuple):
        return tuple(map(_label, theta))
    return theta if isinstance(theta, Hashable) else repr(theta)


@contextmanager
def naming_hypothesis(label: Hashable) -> Iterator[None]:
    """Add a note that names the hypothesis to any error raised in the block."""
    try:
        with interruptible():
            yield
    except Exception as error:
        error.add_note(f"This was under hypothesis {listing([label])}.")
        raise


@dataclass(frozen=True)
class Problem:
    """The sub-model of every hypothesis, and the weights of the clues.

    A hypothesis is referred to by its position in `labels`.
    """

    labels: list[Hashable]
    null: int  # a position in `labels`
    submodels: SubModels
    clues: ClueIndex
    weights: PoolWeights  # a vector, or a column per rival
    failures: dict[Hashable, Exception]  # by label, the rivals that could not be built

    @property
    def rivals(self) -> list[int]:
        """The positions of the hypotheses other than the null."""
        return [j for j in range(len(self.labels)) if j != self.null]

    @property
    def outside(self) -> OuterVariables:
        """The variables of the enclosing model that the sub-models use."""
        return self.submodels.outside

    @property
    def has_matrix(self) -> bool:
        """Whether each rival has its own column of weights."""
        return self.weights.current.ndim == 2

    def submodel(self, position: int) -> SubModel:
        """Look up the sub-model of one hypothesis."""
        return self.submodels.by_label[self.labels[position]]

    def nuisance(self, position: int) -> dict[str, Variable]:
        """Return ψ by name: the free variables that the function declares under one hypothesis."""
        free = self.submodel(position).template.parts.free
        return {name: rv for name, rv in free.items() if rv not in self.outside.free}

    def live_weights(self) -> pt.TensorVariable:
        """Return the weights as a tensor that follows `pm.set_data`.

        A clue of weight 0 was left out of the graph, so the tensor checks that such weights stay 0.
        """
        weights, dropped = pt.as_tensor(self.weights.values), self.weights.current == 0
        if isinstance(self.weights.values, np.ndarray) or not dropped.any():
            return weights
        message = "A weight that was 0 when the model was built must stay 0. Build it again."
        return CheckAndRaise(ValueError, message)(weights, pt.all(pt.eq(weights * dropped, 0)))


def read_problem(
    submodels: SubModels,
    thetas: dict[Hashable, Any],
    report: Report,
    *,
    null: Hashable,
    weights: Any,
    normalize: bool | None,
    allow_negative: bool,
    inside: tuple[pm.Model, list[Variable]] | None = None,
) -> Problem:
    """Run the user's function under every hypothesis, the null first, and resolve the weights.

    `inside` is the enclosing model, if there is one, with any further graphs that use its
    variables, such as the prior of θ. The sub-models may then use those variables too, and all of
    them must build. Without it, the error of a rival that fails to build is kept in `failures`.
    """
    labels = list(thetas)
    null_at = _null_position(null, labels, weights)
    failures = _build_submodels(submodels, thetas, null_at, report, inside)
    if len(failures) == len(labels) - 1:
        raise next(iter(failures.values()))
    if not failures:
        submodels.require_known_names()
    resolved = _resolve_weights(
        submodels, labels, null_at, null is None, weights, normalize, allow_negative
    )
    return Problem(labels, null_at, submodels, *resolved, failures)


def read_problems(
    submodels: SubModels,
    thetas: dict[Hashable, Any],
    cases: dict[Hashable, Any] | None,
    report: Report,
    *,
    null: Hashable,
    weights: Any,
    normalize: bool | None,
    allow_negative: bool,
) -> list[Problem]:
    """Read one `Problem` for each case, or a single one if there are no cases.

    A case that fails to build does not stop the others.
    """
    if cases is None:
        return [
            read_problem(
                submodels,
                thetas,
                report,
                null=null,
                weights=weights,
                normalize=normalize,
                allow_negative=allow_negative,
            )
        ]
    labels = list(thetas)
    null_at = _null_position(null, labels, weights)
    built = []
    for i, case in enumerate(cases.values()):
        report("Building", i / len(cases))
        own = submodels.for_case(case)
        try:
            failures = _build_submodels(own, thetas, null_at, silent, None)
        except Exception as error:
            own.by_label.clear()
            failures = dict.fromkeys(labels, error.with_traceback(None) if i else error)
        built.append((own, failures))
    if all(len(failures) >= len(labels) - 1 for _, failures in built):
        raise next(iter(built[0][1].values()))
    if not any(failures for _, failures in built):
        submodels.require_known_names()
    resolved = _resolve_weights(
        submodels, labels, null_at, null is None, weights, normalize, allow_negative
    )
    return [Problem(labels, null_at, own, *resolved, failures) for own, failures in built]


def require_same_nuisance(problem: Problem) -> None:
    """Refuse hypotheses whose ψ differ in names or shapes, and so cannot share one model."""

    def shapes(position: int) -> dict[str, tuple[int, ...]]:
        return {name: current_shape(rv) for name, rv in problem.nuisance(position).items()}

    under_null = shapes(problem.null)
    for j in {problem.submodel(j).template: j for j in problem.rivals}.values():
        if shapes(j) != under_null:
            raise ValueError(
                f"Hypothesis {listing([problem.labels[j]])} declares the nuisance parameters "
                f"{shapes(j)}, but the null declares {under_null}. They must have the same names "
                "and shapes here. `hypothesis_odds` lets them differ."
            )


def _null_position(null: Hashable, labels: list[Hashable], weights: Any) -> int:
    """Find the null: the one named, the one that the weights imply, or else the first."""
    implied = implied_null(weights, labels) if null is None else None
    return choose_null(null, labels, weights) if implied is None else implied


def _build_submodels(
    submodels: SubModels,
    thetas: dict[Hashable, Any],
    null: int,
    report: Report,
    inside: tuple[pm.Model, list[Variable]] | None,
) -> dict[Hashable, Exception]:
    """Fill `submodels`, and return the errors of the rivals that could not be built."""
    labels = list(thetas)
    failures: dict[Hashable, Exception] = {}

    def build_each() -> Iterator[tuple[Hashable, pm.Model, list[Clue]]]:
        for i, label in enumerate(dict.fromkeys([labels[null], *labels])):
            report("Building", i / len(labels))
            try:
                with naming_hypothesis(label):
                    built = submodels.build(thetas[label])
            except Exception as error:
                if inside or not i:
                    raise
                # A traceback keeps its model alive, and only the first is ever shown.
                failures[label] = error.with_traceback(None) if failures else error
            else:
                yield label, *built

    # Each model is dropped as soon as it is added, unless all of them must first be searched for
    # variables of the enclosing model.
    each: Iterable[tuple[Hashable, pm.Model, list[Clue]]] = build_each()
    if inside:
        each = list(each)
        graphs = [graph for _, model, clues in each for graph in _graphs(model, clues)]
        submodels.outside = OuterVariables.reached_by(graphs + inside[1], inside[0])
    for label, model, clues in each:
        with naming_hypothesis(label):
            submodels.add(label, model, clues)
    return failures


def _resolve_weights(
    submodels: SubModels,
    labels: list[Hashable],
    null: int,
    null_is_default: bool,
    weights: Any,
    normalize: bool | None,
    allow_negative: bool,
) -> tuple[ClueIndex, PoolWeights]:
    """Index the clues of all the sub-models, and line the weights up with that index."""
    index, enclosing = submodels.clue_index(), pm.Model.get_context(error_if_none=False)
    resolve = partial(
        resolve_weights,
        hypotheses=labels,
        null=null,
        allow_negative=allow_negative,
        null_is_default=null_is_default,
    )
    resolved = pool_weights(weights, index, normalize, enclosing, resolve=resolve)
    if submodels.free_names and (resolved.current < 0).any():
        raise ValueError(
            "Negative weights cannot be used with the nuisance parameter "
            f"{submodels.free_names[0]!r}: the integral over it may be infinite. Use weights of 0 "
            "or more."
        )
    return index, resolved


def _graphs(model: pm.Model, clues: list[Clue]) -> list[Variable]:
    return [*model.basic_RVs, *model.potentials, *model.deterministics, *(c.dist for c in clues)]
