"""What hypotheses need in order to live in one model: a symbolic prior, and one shape of ψ."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite._support.labels import label_order, same_labels
from pymc_composite._support.symbolic import as_tensor, current_shape, current_value, fixed_value
from pymc_composite.errors import listing
from pymc_composite.hypotheses import Problem
from pymc_composite.weights.priors import resolve_log_prior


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
    if order is None and same_labels(coords := model.coords.get(dims[-1]), labels):
        order = coords
    prior = as_tensor(prior)
    if order is not None:
        prior = prior[..., label_order(order, labels, "The prior")]
    if (fixed := fixed_value(prior)) is not None:
        return pt.constant(resolve_log_prior(fixed, labels))
    resolve_log_prior(np.ones(current_shape(prior)), labels)  # refuses a wrong shape
    return pt.log(prior) - pt.log(prior.sum(axis=-1, keepdims=True))


def require_same_nuisance(problem: Problem) -> None:
    """Refuse hypotheses that declare different nuisance parameters."""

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
