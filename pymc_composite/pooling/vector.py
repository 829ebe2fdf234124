"""One weight per clue (equations 1 and 2)."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.arrays import as_floats
from pymc_composite._data.labels import axis_labels
from pymc_composite.errors import listing
from pymc_composite.pooling.index import ClueIndex
from pymc_composite.pooling.learned import is_learned
from pymc_composite.pooling.stored_weights import with_own_labels

# Wide enough for weights that were stored as float32.
UNIT_SUM_TOLERANCE = 1e-6


def resolve_vector(
    weights: Any,
    clues: ClueIndex,
    *,
    normalize: bool | None = None,
    allow_negative: bool = False,
    learned: bool = False,
    what: str = "The weights",
) -> np.ndarray:
    """Align, check and scale a weight vector. `what` opens the error messages.

    Weights that were `learned` have the scale that the data chose, even if that is 0.
    """
    learned = learned or is_learned(weights)
    if normalize not in (None, True, False):
        raise TypeError(f"`normalize` must be None, True or False, not {normalize!r}.")
    vector = align_vector(weights, clues, what)

    def culprits(bad: np.ndarray) -> str:
        return listing(clues.labels[i] for i in np.flatnonzero(bad))

    if not np.isfinite(vector).all():
        raise ValueError(
            f"{what} are NaN or infinite for clue {culprits(~np.isfinite(vector))}. "
            "Give finite weights; 0 leaves a clue out."
        )
    if not allow_negative and (vector < 0).any():
        raise ValueError(
            f"{what} are negative for clue {culprits(vector < 0)}, which rewards a bad fit. Use "
            "weights of 0 or more. Only with no nuisance parameter can they be allowed, as by "
            "`pool(allow_negative=True)`."
        )
    if not (learned or vector.any()):
        raise ValueError(
            f"{what} are all zero, so no data would count. Give one of {listing(clues.labels)} a "
            "positive weight."
        )
    total = vector.sum()
    if normalize:
        if total <= 0:
            raise ValueError(f"{what} sum to {total:g} and cannot be rescaled to sum to 1.")
        return vector / total
    if normalize is None and not learned and abs(total - 1) > UNIT_SUM_TOLERANCE:
        raise ValueError(
            f"{what} sum to {total:.8g}, not 1. Pass `normalize=True` to rescale them, or "
            "`normalize=False` to keep them as they are."
        )
    return vector


def align_vector(weights: Any, clues: ClueIndex, what: str = "The weights") -> np.ndarray:
    """Put weights in clue order, without judging their values."""
    n = len(clues)
    if weights is None:
        return np.full(n, 1 / n)
    if isinstance(weights, Mapping):
        return _place(list(weights.items()), clues, what, complete=False)
    weights = with_own_labels(weights, clues.labels)
    values = as_floats(weights, what)
    if values.ndim == 0:
        return np.full(n, values)
    if values.ndim == 1 and isinstance(weights, pd.Series | xr.DataArray):
        (labels,) = axis_labels(weights)
        if labels is not None:
            return _place(list(zip(labels, values, strict=True)), clues, what, complete=True)
    if values.shape != (n,):
        raise ValueError(
            f"{what} have shape {values.shape}, but the clues {listing(clues.labels)} need shape "
            f"{(n,)}. Give one weight per clue; `Clue(clue_axis=...)` makes each column a clue."
        )
    return values


def _place(
    entries: list[tuple[Hashable, Any]], clues: ClueIndex, what: str, *, complete: bool
) -> np.ndarray:
    vector = np.zeros(len(clues))
    mentions = np.zeros(len(clues), dtype=int)
    for key, entry in entries:
        span = clues.locate(key)
        where = slice(span.start, span.stop)
        mentions[where] += 1
        if entry is None:
            raise ValueError(f"{what} give None for clue {key!r}. Use 0 to leave it out.")
        if isinstance(entry, float):
            vector[where] = entry
        else:
            members = clues.members.get(key)
            inner = ClueIndex.flat([key] if members is None else members)
            vector[where] = align_vector(entry, inner, f"{what} of clue {key!r}")
    if (mentions > 1).any():
        repeated = listing(clues.labels[i] for i in np.flatnonzero(mentions > 1))
        raise ValueError(f"{what} name clue {repeated} more than once. Keep one entry for each.")
    if complete and not mentions.all():
        absent = listing(clues.labels[i] for i in np.flatnonzero(mentions == 0))
        raise ValueError(
            f"{what} have no entry for clue {absent}. Add one, or pass a dict, in which an "
            "omitted clue has weight 0."
        )
    return vector
