"""The user's hypotheses, read and checked once for the odds and for `SuperCompositeEvidence`."""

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
from pymc_composite._pymc.interrupts import interruptible
from pymc_composite._pymc.progress import Report, silent
from pymc_composite.errors import listing
from pymc_composite.hypotheses.submodels import Outside, SubModel, SubModels
from pymc_composite.model.clue import Clue
from pymc_composite.model.pool_weights import PoolWeights, pool_weights
from pymc_composite.pooling.index import ClueIndex
from pymc_composite.pooling.learned import choose_null
from pymc_composite.pooling.matrix import implied_null, resolve_weights


def read_hypotheses(hypotheses: Any) -> dict[Hashable, Any]:
    """Give θ by label, from a mapping or from values that label themselves."""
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
    """Give each case by its label, from a table's rows, a mapping or a sequence."""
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
    if isinstance(theta, np.ndarray | np.number | np.str_ | np.bool_):
        theta = theta.tolist()
    if isinstance(theta, list | tuple):
        return tuple(map(_label, theta))
    return theta if isinstance(theta, Hashable) else repr(theta)


@contextmanager
def under(label: Hashable) -> Iterator[None]:
    """Add the hypothesis to any error, but let Ctrl-C through."""
    try:
        with interruptible():
            yield
    except Exception as error:
        error.add_note(f"This was under hypothesis {listing([label])}.")
        raise


@dataclass(frozen=True)
class Problem:
    """Hypotheses are known by their position in `labels`."""

    labels: list[Hashable]
    null: int
    submodels: SubModels
    clues: ClueIndex
    weights: PoolWeights  # a vector, or a column per rival
    failures: dict[Hashable, Exception]  # of the user's function, where those were tolerated

    @property
    def rivals(self) -> list[int]:
        """The hypotheses other than the null."""
        return [j for j in range(len(self.labels)) if j != self.null]

    @property
    def outside(self) -> Outside:
        """The variables of the enclosing model that take part."""
        return self.submodels.outside

    @property
    def has_matrix(self) -> bool:
        """Whether each rival has its own weights."""
        return self.weights.current.ndim == 2

    def submodel(self, position: int) -> SubModel:
        """Give the model under one hypothesis."""
        return self.submodels.by_label[self.labels[position]]

    def nuisance(self, position: int) -> dict[str, Variable]:
        """Give the free variables that the function declares under one hypothesis."""
        free = self.submodel(position).template.parts.free
        return {name: rv for name, rv in free.items() if rv not in self.outside.free}

    def live_weights(self) -> pt.TensorVariable:
        """Give the weights as a tensor, which follows `pm.set_data`."""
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

    Hypotheses that live `inside` a model may use its variables, as may the graphs given with it,
    and must all be built. Otherwise each stands alone, and a rival may fail without the others.
    """
    labels = list(thetas)
    null_at = _null_position(null, labels, weights)
    failures = _add_all(submodels, thetas, null_at, report, inside)
    if len(failures) == len(labels) - 1:
        raise next(iter(failures.values()))
    if not failures:
        submodels.require_known_names()
    resolved = _resolved(
        submodels, labels, null_at, null is None, weights, normalize, allow_negative
    )
    return Problem(labels, null_at, submodels, *resolved, failures)


def read_problems(
    submodels: SubModels,
    thetas: dict[Hashable, Any],
    cases: dict[Hashable, Any],
    report: Report,
    *,
    null: Hashable,
    weights: Any,
    normalize: bool | None,
    allow_negative: bool,
) -> list[Problem]:
    """Do so for each case, of which any may fail without the others."""
    labels = list(thetas)
    null_at = _null_position(null, labels, weights)
    built = []
    for i, case in enumerate(cases.values()):
        report("Building", i / len(cases))
        own = submodels.for_case(case)
        try:
            failures = _add_all(own, thetas, null_at, silent, None)
        except Exception as error:
            own.by_label.clear()
            failures = dict.fromkeys(labels, error.with_traceback(None) if i else error)
        built.append((own, failures))
    if all(len(failures) >= len(labels) - 1 for _, failures in built):
        raise next(iter(built[0][1].values()))
    if not any(failures for _, failures in built):
        submodels.require_known_names()
    resolved = _resolved(
        submodels, labels, null_at, null is None, weights, normalize, allow_negative
    )
    return [Problem(labels, null_at, own, *resolved, failures) for own, failures in built]


def _null_position(null: Hashable, labels: list[Hashable], weights: Any) -> int:
    implied = implied_null(weights, labels) if null is None else None
    return choose_null(null, labels, weights) if implied is None else implied


def _add_all(
    submodels: SubModels,
    thetas: dict[Hashable, Any],
    null: int,
    report: Report,
    inside: tuple[pm.Model, list[Variable]] | None,
) -> dict[Hashable, Exception]:
    """Build each sub-model, and give the errors of the rivals that could not be built."""
    labels = list(thetas)
    failures: dict[Hashable, Exception] = {}

    def build_each() -> Iterator[tuple[Hashable, pm.Model, list[Clue]]]:
        for i, label in enumerate(dict.fromkeys([labels[null], *labels])):
            report("Building", i / len(labels))
            try:
                with under(label):
                    built = submodels.build(thetas[label])
            except Exception as error:
                if inside or not i:
                    raise
                failures[label] = error.with_traceback(None) if failures else error
            else:
                yield label, *built

    each: Iterable[tuple[Hashable, pm.Model, list[Clue]]] = build_each()
    if inside:
        each = list(each)
        graphs = [graph for _, model, clues in each for graph in _graphs(model, clues)]
        submodels.outside = Outside.reached_by(graphs + inside[1], inside[0])
    for label, model, clues in each:
        with under(label):
            submodels.add(label, model, clues)
    return failures


def _resolved(
    submodels: SubModels,
    labels: list[Hashable],
    null: int,
    null_is_default: bool,
    weights: Any,
    normalize: bool | None,
    allow_negative: bool,
) -> tuple[ClueIndex, PoolWeights]:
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
