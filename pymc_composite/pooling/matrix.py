"""One weight column per non-null hypothesis (equations 7 to 10)."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_composite._data.arrays import as_floats
from pymc_composite._data.labels import axis_labels, label_order, same_labels
from pymc_composite._data.tables import as_list
from pymc_composite.errors import listing
from pymc_composite.pooling.index import ClueIndex
from pymc_composite.pooling.learned import is_learned, without_serial_labels
from pymc_composite.pooling.stored_weights import with_own_labels
from pymc_composite.pooling.vector import resolve_vector


@dataclass(frozen=True)
class Projection:
    """Weights that judge each hypothesis against the null by a single clue (equation 10).

    This is PDF projection. Pass it wherever a weight matrix is accepted.

    Parameters
    ----------
    clues : mapping or sequence
        The clue of each non-null hypothesis: by hypothesis label, or in order.

    Examples
    --------
    >>> unknown = np.nan
    >>> likelihood = [[0.2, 0.4, unknown], [0.1, unknown, 0.5]]
    >>> np.exp(pmc.pool(np.log(likelihood), pmc.Projection([0, 1])))
    array([0.125, 0.25 , 0.625])
    """

    clues: Mapping[Any, Hashable] | Sequence[Hashable]


# One weight for each clue, or a column of them for each rival of the null.
type Weights = ArrayLike | Mapping[Any, ArrayLike | Mapping] | Projection | None


def resolve_weights(
    weights: Any,
    clues: ClueIndex,
    hypotheses: Sequence[Hashable],
    null: int,
    *,
    normalize: bool | None = None,
    allow_negative: bool = False,
    null_is_default: bool = False,
) -> np.ndarray:
    """Resolve weights to a vector, or to a matrix with a column per non-null hypothesis."""
    weights = with_own_labels(weights, [*clues.labels, *hypotheses])
    split = _split_columns(without_serial_labels(weights), clues, hypotheses, null)
    if split is None:
        return resolve_vector(weights, clues, normalize=normalize, allow_negative=allow_negative)
    columns, by_position = split
    vectors = [
        resolve_vector(
            column,
            clues,
            normalize=normalize,
            allow_negative=allow_negative,
            learned=is_learned(weights),
            what=f"The weights of hypothesis {listing([label])}",
        )
        for label, column in columns.items()
    ]
    matrix = np.stack(vectors, axis=1)
    if null_is_default and by_position and not is_learned(weights):
        _require_one_reading(matrix, hypotheses)
    return matrix


def implied_null(weights: Any, hypotheses: Sequence[Hashable]) -> int | None:
    """Tell from a matrix's labels whether its null is the first hypothesis, or a later 0.

    The answer is the position of the one that has no column, or None if there is nothing to tell.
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


def _require_one_reading(matrix: np.ndarray, hypotheses: Sequence[Hashable]) -> None:
    if 0 in hypotheses[1:] and (matrix != matrix[:, :1]).any():
        raise ValueError(
            f"The null could be the first hypothesis, {listing(hypotheses[:1])}, or the one "
            "labelled 0, and the weight matrix means something else under each. Name it with "
            "`null=`, or label the matrix's columns with the other hypotheses."
        )


def _split_columns(
    weights: Any, clues: ClueIndex, hypotheses: Sequence[Hashable], null: int
) -> tuple[dict[Hashable, Any], bool] | None:
    """Give each rival its column, and whether that went by position. None for a vector."""
    rivals = [label for i, label in enumerate(hypotheses) if i != null]
    keys: Any
    if isinstance(weights, Projection):
        keys, chosen = _keys_and_values(weights.clues)
        columns: list[Any] = [{clue: 1.0} for clue in chosen]
    elif isinstance(weights, Mapping):
        if not _is_keyed_by_hypothesis(weights, clues, hypotheses):
            return None
        keys, columns = _keys_and_values(weights)
    elif weights is None or (values := as_floats(weights, "The weights")).ndim < 2:
        return None
    else:
        axes = axis_labels(weights)
        if values.ndim == 2 and _has_hypotheses_as_rows(weights, rivals):
            axes, values = axes[::-1], values.T
        rows, keys, *_ = axes
        if values.ndim > 2 or (keys is None and values.shape[1] != len(rivals)):
            raise ValueError(
                f"The weight matrix has shape {values.shape}, but needs shape "
                f"{(len(clues), len(rivals))}: a row per clue and a column per non-null hypothesis."
            )
        columns = [c if rows is None else pd.Series(c, index=rows) for c in values.T]

    if by_position := keys is None:
        if len(columns) != len(rivals):
            raise ValueError(
                f"The projection names {len(columns)} clues. Give one for each non-null "
                f"hypothesis: {listing(rivals)}."
            )
        keys = rivals
    if hypotheses[null] in keys:
        raise ValueError(
            f"The weights have a column for the null, {listing([hypotheses[null]])}, which every "
            "other hypothesis is compared with. Drop that column, or choose another `null`."
        )
    order = label_order(keys, rivals, "The weight matrix")
    by_position |= isinstance(keys, pd.RangeIndex)  # a table's default, which says nothing
    return {label: columns[i] for label, i in zip(rivals, order, strict=True)}, by_position


def _keys_and_values(entries: Any) -> tuple[list[Hashable] | None, list[Any]]:
    if isinstance(entries, Mapping | pd.Series):
        return list(entries.keys()), [value for _, value in entries.items()]
    return None, as_list(entries)


def _is_keyed_by_hypothesis(
    weights: Mapping[Hashable, Any], clues: ClueIndex, hypotheses: Sequence[Hashable]
) -> bool:
    known = set(hypotheses)
    as_clues = all(key in clues for key in weights)
    as_hypotheses = bool(weights) and all(key in known for key in weights)
    # Members without labels count 0, 1, 2, as hypotheses often do. Only a number can be the
    # weight of one member, so any other entry settles it.
    members_only = not any(key in clues.spans for key in weights)
    if as_hypotheses and members_only and not any(map(np.isscalar, weights.values())):
        return True
    if as_clues and as_hypotheses:
        raise ValueError(
            f"The weights' keys {listing(weights)} are ambiguous: they could be clues or "
            "hypotheses. Pass an array, a Series or a DataFrame instead, or rename either."
        )
    if not as_clues and not as_hypotheses:
        unknown = [key for key in weights if key not in clues and key not in known]
        fault = f"name the unknown {listing(unknown)}" if unknown else "mix two kinds of key"
        raise ValueError(
            f"The weights {fault}. Key them by clue ({listing(clues.labels)}) or by "
            f"hypothesis ({listing(hypotheses)})."
        )
    return as_hypotheses


def _has_hypotheses_as_rows(weights: Any, rivals: Sequence[Hashable]) -> bool:
    if isinstance(weights, xr.DataArray) and {"clue", "hypothesis"} & set(weights.dims):
        return weights.dims[0] == "hypothesis" or weights.dims[1] == "clue"
    rows, columns = (same_labels(axis, rivals) for axis in axis_labels(weights))
    return rows and not columns
