"""Turn the weights that a user passes into a checked array, in the order of the clues.

A composite likelihood raises the likelihood of clue i to the power w_i (equations 1 and 2). A super
composite likelihood has a column of such weights for each *rival*, that is, each hypothesis other
than the null (equations 7 to 10).

Users may give a scalar, a sequence, a mapping, a labelled table or a `Projection`.
`resolve_weights` decides whether that is a vector or a matrix, and `resolve_vector` aligns and
checks each column. `ClueIndex` holds the names by which the weights can refer to clues.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_composite._data.labels import axis_labels, label_order, require_unique, same_labels
from pymc_composite._data.stored_labels import as_text
from pymc_composite._data.tables import as_floats, as_list
from pymc_composite.errors import listing
from pymc_composite.pooling.learned_weights import (
    is_learned,
    with_own_labels,
    without_serial_labels,
)

# Wide enough for weights that were stored as float32.
UNIT_SUM_TOLERANCE = 1e-6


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


class ClueIndex:
    """The clues of one pool, in order, with the names that refer to them.

    Each entry is a name and, for a clue with a `clue_axis`, the labels of its members: the slices
    along that axis, each with a weight of its own. A member is called ``"visits[2]"``, or just
    ``2`` if no other clue has a member of that label.
    """

    def __init__(self, entries: Iterable[tuple[Hashable, Sequence[Hashable] | None]]) -> None:
        entries = list(entries)
        require_unique((name for name, _ in entries), "Clue names")
        self.members = dict(entries)
        self.labels: list[Hashable] = []
        self.spans: dict[Hashable, range] = {}
        for name, members in entries:
            start = len(self.labels)
            self.labels += [name] if members is None else [f"{name}[{m}]" for m in members]
            self.spans[name] = range(start, len(self.labels))
        require_unique(self.labels, "Clue labels")

    @classmethod
    def flat(cls, labels: Iterable[Hashable]) -> "ClueIndex":
        """Index clues that have no members."""
        return cls((label, None) for label in labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __contains__(self, key: Hashable) -> bool:
        return self._lookup_key(key) in self._matches

    def locate(self, key: Hashable) -> range:
        """Find the positions of the clues that `key` names."""
        if key not in self:
            raise ValueError(
                f"The weights name the unknown clue {listing([key])}. Use the names "
                f"{listing(self.labels)}, or pass a plain sequence in that order."
            )
        match, *others = self._matches[self._lookup_key(key)]
        if others:
            candidates = listing(self.labels[span.start] for span in (match, *others))
            raise ValueError(f"The weight label {key!r} could mean {candidates}. Write it in full.")
        return match

    def split(self, vector: Any) -> dict[Any, Any]:
        """Split a vector with one entry per position into a slice for each named clue."""
        return {name: vector[span.start : span.stop] for name, span in self.spans.items()}

    def _lookup_key(self, key: Hashable) -> Hashable:
        """Fall back on the text of a label such as a tuple, which a model's coords hold as text."""
        return key if key in self._matches or isinstance(key, Number) else as_text(key)

    @cached_property
    def _matches(self) -> dict[Hashable, list[range]]:
        bare = defaultdict(list)
        for name, members in self.members.items():
            if members is not None:
                for member, i in zip(members, self.spans[name], strict=True):
                    bare[member].append(range(i, i + 1))
        full = {label: [range(i, i + 1)] for i, label in enumerate(self.labels)}
        return {**bare, **full, **{name: [span] for name, span in self.spans.items()}}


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
    """Convert weights to a vector, or to a matrix with a column for each rival of the null.

    `null` is the null's position. `null_is_default` says that the user did not name it, in which
    case a matrix that could have been written for another null is refused.
    """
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
        _require_unambiguous_null(matrix, hypotheses)
    return matrix


def resolve_vector(
    weights: Any,
    clues: ClueIndex,
    *,
    normalize: bool | None = None,
    allow_negative: bool = False,
    learned: bool = False,
    what: str = "The weights",
) -> np.ndarray:
    """Align, check and normalise a weight vector. `what` opens the error messages.

    With `normalize` None the weights must sum to 1, True rescales them, and False keeps them.
    Weights that were `learned` have the scale that the data chose, so they may have any sum, even
    0.
    """
    learned = learned or is_learned(weights)
    if normalize not in (None, True, False):
        raise TypeError(f"`normalize` must be None, True or False, not {normalize!r}.")
    vector = _align_vector(weights, clues, what)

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


def _align_vector(weights: Any, clues: ClueIndex, what: str = "The weights") -> np.ndarray:
    """Put weights in the order of the clues, without checking their values."""
    n = len(clues)
    if weights is None:
        return np.full(n, 1 / n)
    if isinstance(weights, Mapping):
        return _align_by_label(list(weights.items()), clues, what, complete=False)
    weights = with_own_labels(weights, clues.labels)
    values = as_floats(weights, what)
    if values.ndim == 0:
        return np.full(n, values)
    if values.ndim == 1 and isinstance(weights, pd.Series | xr.DataArray):
        (labels,) = axis_labels(weights)
        if labels is not None:
            return _align_by_label(
                list(zip(labels, values, strict=True)), clues, what, complete=True
            )
    if values.shape != (n,):
        raise ValueError(
            f"{what} have shape {values.shape}, but the clues {listing(clues.labels)} need shape "
            f"{(n,)}. Give one weight per clue; `Clue(clue_axis=...)` makes each column a clue."
        )
    return values


def _align_by_label(
    entries: list[tuple[Hashable, Any]], clues: ClueIndex, what: str, *, complete: bool
) -> np.ndarray:
    """Build a vector from (clue, weight) pairs. Unless `complete`, an omitted clue gets 0."""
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
            vector[where] = _align_vector(entry, inner, f"{what} of clue {key!r}")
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


def _split_columns(
    weights: Any, clues: ClueIndex, hypotheses: Sequence[Hashable], null: int
) -> tuple[dict[Hashable, Any], bool] | None:
    """Split a matrix into a column for each rival, or return None if `weights` is a vector.

    The flag in the result says whether the columns were matched to the rivals by position.
    """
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
    by_position |= isinstance(keys, pd.RangeIndex)  # pandas' default labels are only positions
    return {label: columns[i] for label, i in zip(rivals, order, strict=True)}, by_position


def _keys_and_values(entries: Any) -> tuple[list[Hashable] | None, list[Any]]:
    if isinstance(entries, Mapping | pd.Series):
        return list(entries.keys()), [value for _, value in entries.items()]
    return None, as_list(entries)


def _is_keyed_by_hypothesis(
    weights: Mapping[Hashable, Any], clues: ClueIndex, hypotheses: Sequence[Hashable]
) -> bool:
    """Decide whether a mapping is a matrix, keyed by hypothesis, or a vector, keyed by clue."""
    known = set(hypotheses)
    as_clues = all(key in clues for key in weights)
    as_hypotheses = bool(weights) and all(key in known for key in weights)
    # Unlabelled members are numbered 0, 1, 2, as hypotheses often are. The weight of a member must
    # be a scalar, so entries that are not scalars show that the keys are hypotheses.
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


def _require_unambiguous_null(matrix: np.ndarray, hypotheses: Sequence[Hashable]) -> None:
    """Refuse unlabelled columns if the null could be the first hypothesis or a later 0."""
    if 0 in hypotheses[1:] and (matrix != matrix[:, :1]).any():
        raise ValueError(
            f"The null could be the first hypothesis, {listing(hypotheses[:1])}, or the one "
            "labelled 0, and the weight matrix means something else under each. Name it with "
            "`null=`, or label the matrix's columns with the other hypotheses."
        )
