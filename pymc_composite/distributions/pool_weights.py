"""The weights of one pool as a tensor: fixed numbers, or data that can change between fits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise

from pymc_composite.errors import listing
from pymc_composite.symbolic import as_tensor, current_value, fixed_value, random_ancestors
from pymc_composite.weights import UNIT_SUM_TOLERANCE, ClueIndex, align_vector, resolve_vector


@dataclass(frozen=True)
class PoolWeights:
    """One weight per clue, and where it comes from."""

    vector: Any  # an array if the weights are fixed, a tensor otherwise
    current: np.ndarray
    rescaled: bool
    # For weights that are one `pm.Data`: its name, and each clue's position in it.
    source: tuple[str, np.ndarray] | None = None


def pool_weights(
    name: str, weights: Any, clues: ClueIndex, normalize: bool | None, model: pm.Model
) -> PoolWeights:
    """Resolve the weights of the pool `name`, keeping any link to `pm.Data`."""
    what = f"The weights of {name!r}"
    tensors: list[pt.TensorVariable] = []

    def evaluate(leaf: Any) -> Any:
        if not isinstance(leaf, Variable):
            return leaf
        refuse_random_weights(leaf, what)
        if fixed_value(leaf) is None:
            tensors.append(as_tensor(leaf))
        return _labelled(current_value(as_tensor(leaf)), leaf, clues, model)

    current = resolve_vector(_map_leaves(evaluate, weights), clues, normalize=normalize, what=what)
    if not tensors:
        return PoolWeights(current, current, bool(normalize))

    # Aligning only moves numbers about, so aligning serial numbers in their place shows where
    # each one goes. Number 0 is the weight of a clue that a mapping omits.
    pieces = [pt.zeros(1)]
    taken = 1

    def number(leaf: Any) -> Any:
        nonlocal taken
        symbolic = isinstance(leaf, Variable)
        values = current_value(as_tensor(leaf)) if symbolic else np.asarray(leaf, dtype=float)
        serials = taken + np.arange(values.size).reshape(values.shape)
        taken += values.size
        pieces.append(
            pt.specify_shape(as_tensor(leaf if symbolic else values).ravel(), values.size)
        )
        if isinstance(leaf, pd.Series):
            return pd.Series(serials, index=leaf.index)
        if hasattr(leaf, "coords"):
            return leaf.copy(data=serials)
        return _labelled(serials, leaf, clues, model) if symbolic else serials

    order = align_vector(_map_leaves(number, weights), clues).astype(int)
    vector = _checked(pt.concatenate(pieces)[order], what, normalize)
    whole = isinstance(weights, Variable) and weights in model.root.data_vars
    return PoolWeights(
        vector, current, bool(normalize), (weights.name, order - 1) if whole else None
    )


def refuse_random_weights(weights: Variable, what: str) -> None:
    """Refuse weights that would be sampled along with the parameters."""
    if random := random_ancestors([weights]):
        raise ValueError(
            f"{what} depend on the random variable {listing(v.name for v in random)}. A composite "
            "likelihood is not normalised, so the posterior would just favour the clue with the "
            "highest density. Use numbers or `pm.Data`."
        )


def _map_leaves(function: Any, weights: Any) -> Any:
    if isinstance(weights, Mapping):
        return {key: _map_leaves(function, entry) for key, entry in weights.items()}
    if isinstance(weights, list | tuple) and any(isinstance(w, Variable) for w in weights):
        return [function(entry) for entry in weights]
    return function(weights)


def _labelled(values: np.ndarray, leaf: Variable, clues: ClueIndex, model: pm.Model) -> Any:
    """Attach the coords of a `pm.Data` vector, if they name clues."""
    dims = model.named_vars_to_dims.get(leaf.name, ())
    labels = model.coords.get(dims[0]) if len(dims) == 1 else None
    if labels is not None and any(label in clues for label in labels):
        return pd.Series(values, index=list(labels))
    return values


def _checked(vector: pt.TensorVariable, what: str, normalize: bool | None) -> pt.TensorVariable:
    """Repeat the checks of `resolve_vector` at run time, since `pm.set_data` makes none."""
    total = vector.sum()
    valid = pt.all(vector >= 0) & (total > 0) & (total < np.inf)
    rule = "finite, not negative and not all zero"
    if normalize is None:
        valid &= abs(total - 1) <= UNIT_SUM_TOLERANCE
        rule += ", and sum to 1 unless `normalize` is True or False"
    vector = CheckAndRaise(ValueError, f"{what} must be {rule}.")(vector, valid)
    return vector / total if normalize else vector
