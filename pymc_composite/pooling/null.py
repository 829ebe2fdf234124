"""Choose the null: the hypothesis that every other is compared with (θ0 in equation 7).

A weight matrix has no column for the null, so another null gives the same matrix another meaning.
The null is the first of these that applies:

1. the one that a learned matrix records, which any `null` argument must agree with;
2. the one that the `null` argument names;
3. the one without a column, where the first hypothesis and a later one labelled 0 could both be
   meant, as in (-1, 0, 1), and the matrix has labels;
4. the first hypothesis.

`choose_null` applies 1, 2 and 4, and `implied_null` applies 3. `null_position` combines them for
`pool` and the other functions whose signature has ``null=0``.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.labels import axis_labels, same_labels
from pymc_composite.errors import listing
from pymc_composite.pooling.learned_weights import is_learned, is_positional, with_own_labels
from pymc_composite.pooling.weights import Projection


class DefaultNull(int):
    """The type of the default ``null=0``, which tells it apart from a 0 that the user passed."""


DEFAULT_NULL = DefaultNull(0)


def locate_null(null: Hashable, hypotheses: Sequence[Hashable]) -> int:
    """Find the position of the hypothesis labelled `null`. None stands for the first."""
    if null is None:
        return 0
    if null not in hypotheses:
        raise ValueError(
            f"The null {listing([null])} is not a hypothesis. Choose one of {listing(hypotheses)}."
        )
    return list(hypotheses).index(null)


def choose_null(null: Hashable, hypotheses: Sequence[Hashable], weights: Any) -> int:
    """Find the null's position from its label, or from the learned `weights` if it is None."""
    return _agree_with_weights(
        None if null is None else locate_null(null, hypotheses), hypotheses, weights
    )


def implied_null(weights: Any, hypotheses: Sequence[Hashable]) -> int | None:
    """Infer from a matrix's labels whether its null is the first hypothesis or a later 0.

    The result is the position of the one that has no column. It is None if no later hypothesis is
    labelled 0, or if the labels do not settle the question.
    """
    if 0 not in hypotheses[1:] or is_learned(weights):
        return None
    entries = weights.clues if isinstance(weights, Projection) else None
    axes: list[Any] = []
    if isinstance(entries, Mapping | pd.Series):
        axes = [list(entries.keys())]
    elif isinstance(weights, Mapping):
        axes = [] if any(map(np.isscalar, weights.values())) else [list(weights)]
    elif isinstance(weights, xr.DataArray) and {"clue", "hypothesis"} & set(weights.dims):
        axes = [weights.indexes.get(dim) for dim in weights.dims if dim != "clue"]
    elif isinstance(weights, pd.DataFrame | xr.DataArray) and weights.ndim == 2:
        axes = list(axis_labels(weights))[::-1]
        axes = [axis for axis in axes if not isinstance(axis, pd.RangeIndex)]
    for axis, null in itertools.product(axes, (0, list(hypotheses).index(0))):
        if same_labels(axis, [label for i, label in enumerate(hypotheses) if i != null]):
            return null
    return None


def null_position(null: Hashable, hypotheses: list[Hashable], weights: Any) -> int:
    """Find the null's position from the `null` argument of `pool`, a label or a position.

    The default, `DEFAULT_NULL`, gives way to learned weights and to the labels of a matrix.
    """
    is_default = null is None or isinstance(null, DefaultNull)
    if is_default and (implied := implied_null(weights, hypotheses)) is not None:
        return implied
    if null is None or (isinstance(null, DefaultNull) and is_learned(weights)):
        return choose_null(None, hypotheses, weights)
    # An integer is a position only where it cannot be taken for a label.
    if isinstance(null, int | np.integer) and null not in hypotheses:
        numbered = any(isinstance(label, Number) for label in hypotheses)
        if null == 0 or (not numbered and 0 < null < len(hypotheses)):
            return _agree_with_weights(int(null), hypotheses, weights)
    return choose_null(null, hypotheses, weights)


def _agree_with_weights(chosen: int | None, hypotheses: Sequence[Hashable], weights: Any) -> int:
    """Check a `chosen` position against the null that learned weights record, or use theirs."""
    if not (is_learned(weights) and weights.ndim == 2):
        return chosen or 0
    if (count := weights.sizes["hypothesis"] + 1) != len(hypotheses):
        raise ValueError(
            f"The weights were learned for {count} hypotheses, but there are {len(hypotheses)}. "
            "Learn them again for these."
        )
    carried = with_own_labels(weights, hypotheses).attrs["null"]
    if not is_positional(weights) and carried not in hypotheses:
        raise ValueError(
            f"The weights were learned against the null {listing([carried])}, but the hypotheses "
            f"are {listing(hypotheses)}. Label them as when learning, as a DataArray can."
        )
    position = int(carried) if is_positional(weights) else list(hypotheses).index(carried)
    if chosen is not None and chosen != position:
        raise ValueError(
            f"The weights were learned against the null {listing([hypotheses[position]])}, not "
            f"{listing([hypotheses[chosen]])}. Leave `null` out, or pass it to `learn_weights` "
            "too."
        )
    return position
