"""The user's description of the hypotheses, checked against the enclosing model."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise

from pymc_composite.arrays import label_order
from pymc_composite.clues import Clue
from pymc_composite.distributions.pool_weights import PoolWeights
from pymc_composite.errors import listing
from pymc_composite.hypotheses import SubModel, SubModels, read_hypotheses, under
from pymc_composite.hypotheses.outside import Outside
from pymc_composite.priors import resolve_log_prior
from pymc_composite.progress import Report
from pymc_composite.symbolic import as_tensor, current_shape, current_value, fixed_value
from pymc_composite.weights import ClueIndex, choose_null


@dataclass(frozen=True)
class Problem:
    """Hypotheses are known by their position in `labels`."""

    labels: list[Hashable]
    null: int
    submodels: SubModels
    clues: ClueIndex
    weights: PoolWeights  # a vector, or a column per rival
    log_prior: pt.TensorVariable  # hypotheses on the last axis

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
        free = self.submodel(position).family.parts.free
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
    hypotheses: Any,
    model: pm.Model,
    report: Report,
    *,
    null: Hashable,
    weights: Any,
    normalize: bool | None,
    prior: Any,
    allow_negative: bool,
    per_replicate: bool,
) -> Problem:
    """Run the user's function under every hypothesis."""
    thetas = read_hypotheses(hypotheses)
    labels = list(thetas)
    null_at = choose_null(null, labels, weights)
    log_prior = symbolic_log_prior(prior, labels, model)
    built: dict[Hashable, tuple[pm.Model, list[Clue]]] = {}
    for label in dict.fromkeys([labels[null_at], *labels]):
        report("Building", len(built) / len(labels))
        with under(label):
            built[label] = submodels.build(thetas[label])
    graphs = [graph for pair in built.values() for graph in _graphs(*pair)]
    submodels.outside = Outside.reached_by(graphs + [log_prior] * per_replicate, model)
    for label, pair in built.items():
        with under(label):
            submodels.add(label, *pair)
    submodels.require_known_improper()

    resolved = submodels.read_weights(
        weights, labels, null_at, model, normalize=normalize, allow_negative=allow_negative
    )
    problem = Problem(labels, null_at, submodels, submodels.clue_index(), resolved, log_prior)
    _require_same_nuisance(problem)
    return problem


def coords_of(model: pm.Model) -> dict[str, Any]:
    """Give the coords for a sub-model, numbering any dim that has only a length."""
    return {
        dim: range(int(current_value(model.dim_lengths[dim]))) if labels is None else labels
        for dim, labels in model.coords.items()
    }


def symbolic_log_prior(prior: Any, labels: list[Hashable], model: pm.Model) -> pt.TensorVariable:
    """Do as `resolve_log_prior` does, for a prior that may hold the model's variables."""
    entries = list(prior.values()) if isinstance(prior, Mapping) else prior
    order: Any = None
    if isinstance(entries, list | tuple) and any(isinstance(x, Variable) for x in entries):
        order = list(prior) if isinstance(prior, Mapping) else None
        prior = pt.stack(pt.broadcast_arrays(*map(as_tensor, entries)), axis=-1)
    if not isinstance(prior, Variable):
        return pt.constant(resolve_log_prior(prior, labels))

    dims = model.named_vars_to_dims.get(prior.name) or (None,)
    if order is None and set(coords := model.coords.get(dims[-1]) or ()) == set(labels):
        order = coords
    prior = as_tensor(prior)
    if order is not None:
        prior = prior[..., label_order(order, labels, "The prior")]
    if (fixed := fixed_value(prior)) is not None:
        return pt.constant(resolve_log_prior(fixed, labels))
    resolve_log_prior(np.ones(current_shape(prior)), labels)  # refuses a wrong shape
    return pt.log(prior) - pt.log(prior.sum(axis=-1, keepdims=True))


def _graphs(model: pm.Model, clues: list[Clue]) -> list[Variable]:
    return [*model.basic_RVs, *model.potentials, *model.deterministics, *(c.dist for c in clues)]


def _require_same_nuisance(problem: Problem) -> None:
    def shapes(position: int) -> dict[str, tuple[int, ...]]:
        return {name: current_shape(rv) for name, rv in problem.nuisance(position).items()}

    under_null = shapes(problem.null)
    for j in {problem.submodel(j).family: j for j in problem.rivals}.values():
        if shapes(j) != under_null:
            raise ValueError(
                f"Hypothesis {listing([problem.labels[j]])} declares the nuisance parameters "
                f"{shapes(j)}, but the null declares {under_null}. They must have the same names "
                "and shapes here. `hypothesis_odds` lets them differ."
            )
