"""Read the weights of a pool's clues, and those of its replicates.

Term (n, i) of the log-likelihood is multiplied by w_i for its clue, and by any sample weight or
count of replicate n. Fixed weights become arrays. Weights that involve `pm.Data` become tensors
which check themselves, so that `pm.set_data` can change them without a new compilation.
"""

from collections.abc import Callable, Mapping, Sequence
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

from pymc_composite._data.labels import Rows
from pymc_composite._data.tables import as_floats
from pymc_composite._pymc.symbolic import as_tensor, current_value, fixed_value, random_ancestors
from pymc_composite.errors import listing
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.clue import by_replicate_and_clue
from pymc_composite.pooling.tensors import checked_weights
from pymc_composite.pooling.weights import ClueIndex, resolve_vector


@dataclass(frozen=True)
class PoolWeights:
    """A vector or a matrix of weights, and where it comes from."""

    values: Any  # an array if the weights are fixed, a tensor otherwise
    current: np.ndarray
    rescaled: bool
    # For weights that are one `pm.Data`: its name, and each clue's position in it.
    source: tuple[str, np.ndarray] | None = None


def pool_weights(
    weights: Any,
    clues: ClueIndex,
    normalize: bool | None,
    model: pm.Model | None,
    what: str = "The weights",
    resolve: Callable[..., np.ndarray] | None = None,
) -> PoolWeights:
    """Resolve weights, by default to a vector, keeping any link to `pm.Data`."""
    resolve = resolve or partial(resolve_vector, what=what)
    tensors: list[pt.TensorVariable] = []

    def evaluate(leaf: Any) -> Any:
        if not isinstance(leaf, Variable):
            return leaf
        refuse_random_weights(leaf, what)
        if fixed_value(leaf) is None:
            tensors.append(as_tensor(leaf))
        return _labelled(current_value(as_tensor(leaf)), leaf, clues, model)

    current = resolve(_map_leaves(evaluate, weights), clues, normalize=normalize)
    if not tensors:
        return PoolWeights(current, current, bool(normalize))

    # Aligning only moves numbers about, so aligning serial numbers in their place shows where
    # each one goes. Number 0 is the weight of a clue that a mapping omits.
    pieces = [pt.zeros(1)]
    taken = 1

    def number(leaf: Any) -> Any:
        nonlocal taken
        symbolic = isinstance(leaf, Variable)
        values = current_value(as_tensor(leaf)) if symbolic else as_floats(leaf, what)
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

    order = resolve(_map_leaves(number, weights), clues, normalize=False).astype(int)
    values = checked_weights(
        pt.concatenate(pieces)[order], what, normalize, bool((current < 0).any())
    )
    whole = model is not None and isinstance(weights, Variable) and weights in model.root.data_vars
    return PoolWeights(
        values, current, bool(normalize), (weights.name, order - 1) if whole else None
    )


@dataclass(frozen=True)
class ReplicateWeighting:
    """The factor by which all the terms of each replicate are multiplied."""

    values: pt.TensorVariable
    mean: float | None  # by which sample weights were divided; None for counts


def replicate_weights(
    sample_weight: Any, counts: Any, clues: Sequence[BoundClue], earlier_mean: float | None
) -> ReplicateWeighting | None:
    """Read sample weights or counts, in the order of the replicates that the clues share.

    `earlier_mean` is what the sample weights of another pool of the model were divided by.
    """
    if sample_weight is not None and counts is not None:
        raise ValueError("Give `sample_weight` or `counts`, and not both.")
    if (given := sample_weight if counts is None else counts) is None:
        return None
    what = "`sample_weight`" if counts is None else "`counts`"
    rule, has_data = "finite, not negative and not all zero", np.False_
    if isinstance(given, Variable):
        refuse_random_weights(given, "The sample weights")
    values = current_value(as_tensor(given)) if isinstance(given, Variable) else given
    for clue in clues:
        present = by_replicate_and_clue(clue.present, clue.clue_axis).any(axis=1)
        rows = Rows(
            len(present), f"replicates of {clue.name!r}", clue.replicates, True, clue.groups
        )
        ordered, has_data = as_floats(rows.take(values, what, "a weight"), what), has_data | present
    if ordered.ndim != 1 or not ((ordered >= 0).all() and 0 < ordered @ has_data < np.inf):
        raise ValueError(f"{what} must be one number for each replicate: {rule}.")
    if counts is not None and (ordered != ordered.round()).any():
        raise ValueError("`counts` must be whole numbers. Pass a survey's as `sample_weight`.")

    # Rows outside a subpopulation, and those with no data, are no part of the sample's size.
    mean = float(ordered[(ordered > 0) & has_data].mean()) if counts is None else None
    if mean and earlier_mean:
        if abs(np.log(mean / earlier_mean)) > np.log(1.25):
            raise ValueError(
                f"{what} has a mean of {mean:.4g}, and that of another pool {earlier_mean:.4g}. To "
                "scale each to 1 would lose their ratio. If they are of one survey, put all rows "
                "in one pool, with NaN where a clue lacks them. If not, divide each by its mean."
            )
        mean = mean if isinstance(given, Variable) else earlier_mean
    if not isinstance(given, Variable):
        return ReplicateWeighting(pt.constant(ordered / (mean or 1)), mean)
    tensor = as_tensor(given)
    if len(values) != len(ordered):
        raise ValueError(
            f"As `pm.Data`, {what} must have one number for each group, in sorted order."
        )
    valid = pt.all(tensor >= 0) & (tensor.sum() > 0) & (tensor.sum() < np.inf)
    tensor = CheckAndRaise(ValueError, f"{what} must be {rule}.")(tensor, valid)
    if counts is None:
        counted = tensor if has_data.all() else tensor * has_data
        tensor = tensor * (counted > 0).sum() / counted.sum()
    return ReplicateWeighting(tensor, mean)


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


def _labelled(values: np.ndarray, leaf: Variable, clues: ClueIndex, model: pm.Model | None) -> Any:
    """Attach the coords of a `pm.Data`, if they name clues."""
    dims = () if model is None else model.named_vars_to_dims.get(leaf.name, ())
    axes = [model.coords.get(dim) for dim in dims] if model is not None else []
    if not any(label in clues for labels in axes for label in labels or ()):
        return values
    coords = {dim: list(labels) for dim, labels in zip(dims, axes, strict=True) if labels}
    return xr.DataArray(values, coords, dims)
