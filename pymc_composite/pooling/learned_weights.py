"""The DataArray that holds learned weights, and what it records about how they were learned.

Learned weights are valid only with the scale, null and prior that they were fitted under. These
travel with the array as attributes, so that it can be indexed, plotted and saved like any other.
The attributes are part of the stored format:

- ``scale`` is ``"learned"``. Such weights need not sum to 1.
- ``null``, for a matrix, is the label of the hypothesis that has no column.
- ``match``, for a matrix, is ``"position"`` if the hypotheses had no labels, or else ``"label"``.
- ``prior`` holds the class probabilities. If no single prior could serve for new cases, it holds
  the reason as text.
- ``hypotheses`` holds the labels of ``prior`` as literals. Without it, the prior goes by position.
- ``literal``, in a file only, lists which of ``clue``, ``hypothesis`` and ``null`` were written as
  literals because netCDF cannot hold their labels.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_composite._data.labels import is_serial, label_order, same_labels
from pymc_composite._data.stored_labels import from_literals, is_storable, to_literal, to_literals
from pymc_composite._data.tables import as_index

# The reasons that the attribute ``prior`` can hold in place of probabilities.
PRIOR_VARIES = "the prior varied by case"
PRIOR_INCOMPLETE = "some hypothesis had no case"


def as_learned(
    values: np.ndarray,
    clues: Sequence[Hashable] | None,
    hypotheses: Sequence[Hashable] | None,
    null: int,
    **attrs: Any,
) -> xr.DataArray:
    """Wrap a weight vector, or a matrix without the null's column, as learned weights.

    `null` is the null's position among the `hypotheses`. An axis whose labels are None is matched
    by position when the weights are used.
    """
    coords = {} if clues is None else {"clue": as_index(clues)}
    attrs = {"scale": "learned", **attrs}
    if values.ndim == 2:
        labels = list(range(values.shape[1] + 1) if hypotheses is None else hypotheses)
        label = labels.pop(null)
        # netCDF has no boolean attributes, and 0 and 1 still equal those labels.
        attrs["null"] = int(label) if isinstance(label, bool) else label
        attrs["match"] = "position" if hypotheses is None else "label"
        coords["hypothesis"] = as_index(labels)
    dims = ("clue", "hypothesis")[: values.ndim]
    return _with_literal_writer(xr.DataArray(values, coords, dims, name="weights", attrs=attrs))


def with_prior(weights: Any, prior: np.ndarray | str, hypotheses: Sequence[Hashable] | None) -> Any:
    """Record the prior that the weights were learned under, or the reason that there is none."""
    labels = {} if hypotheses is None else {"hypotheses": to_literals(hypotheses)}
    return weights.assign_attrs(prior=prior, **labels)


def is_learned(weights: Any) -> bool:
    """Check whether `weights` came from `learn_weights`, and so need not sum to 1."""
    return isinstance(weights, xr.DataArray) and weights.attrs.get("scale") == "learned"


def is_positional(weights: xr.DataArray) -> bool:
    """Check whether a matrix was learned for hypotheses that had no labels."""
    return weights.attrs["match"] == "position"


def without_serial_labels(weights: Any) -> Any:
    """Drop the column numbers of a positional matrix, so that they are not matched as labels."""
    if is_learned(weights) and weights.ndim == 2 and is_positional(weights):
        return weights.sortby("hypothesis").drop_vars("hypothesis")
    return weights


def learned_hypotheses(weights: Any, known: Sequence[Hashable] = ()) -> list[Hashable] | None:
    """Read the labels that the hypotheses had in learning. `known` is as in `from_literals`."""
    if not is_learned(weights) or "hypotheses" not in weights.attrs:
        return None
    return from_literals(weights.attrs["hypotheses"], known)


def learned_positions(weights: Any, hypotheses: Sequence[Hashable], count: int) -> Any:
    """Find the position of each of `hypotheses` among the `count` that were used in learning.

    They may be a subset of those. The result is None if they cannot be matched.
    """
    learned = learned_hypotheses(weights, hypotheses)
    if learned is not None and same_labels(learned, list(hypotheses)):
        return label_order(learned, list(hypotheses), "The weights' prior")
    if len(hypotheses) == count and (learned is None or is_serial(list(hypotheses))):
        return np.arange(count)
    if learned is not None and all(label in learned for label in hypotheses):
        return np.array([learned.index(label) for label in hypotheses])
    return None


class LiteralWeights(xr.DataArray):
    """Weights whose `to_netcdf` writes labels such as tuples as literals, instead of failing.

    xarray has no hook for encoding labels, so this takes a subclass. Pickles name it, so if it
    moves, its old module must be listed in `saving.older_files`.
    """

    __slots__ = ()

    def to_netcdf(self, *args: Any, **options: Any) -> Any:
        """Write the weights as `DataArray.to_netcdf` does, with their labels made storable."""
        return stored_weights(self).to_netcdf(*args, **options)


def stored_weights(weights: xr.DataArray) -> xr.DataArray:
    """Replace the labels that netCDF cannot hold by literals, and list them in ``literal``."""
    stored, parts = xr.DataArray(weights), _unstorable_parts(weights)
    for name, coord in weights.coords.items():
        if not coord.ndim and not _is_storable_scalar(coord):  # left by `.sel` or `.isel`
            stored = stored.assign_coords({name: to_literal(coord.values[()])})
    for part in parts:
        if part == "null":
            stored = stored.assign_attrs(null=to_literal(weights.attrs["null"]))
        else:
            stored = stored.assign_coords({part: to_literals(weights.indexes[part])})
    return stored.assign_attrs(literal=" ".join(parts)) if parts else stored


def reopened_weights(stored: xr.DataArray) -> xr.DataArray:
    """Undo `stored_weights`, if every label can be rebuilt from its literal.

    Otherwise the literals stay, and `with_own_labels` matches them when the weights are used.
    """
    weights = with_own_labels(stored)
    again = stored_weights(weights)
    is_whole = again.equals(stored) and again.attrs.get("null") == stored.attrs.get("null")
    same_parts = again.attrs.get("literal", "") == stored.attrs.get("literal", "")
    return _with_literal_writer(weights) if is_whole and same_parts else stored


def with_own_labels(weights: Any, known: Sequence[Hashable] = ()) -> Any:
    """Restore the labels of weights that were read from a file. Other values pass through.

    `known` is as in `from_literals`.
    """
    if not isinstance(weights, xr.DataArray) or "literal" not in weights.attrs:
        return weights
    weights = weights.copy()
    for part in weights.attrs.pop("literal").split():
        if part == "null":
            (weights.attrs["null"],) = from_literals([weights.attrs["null"]], known)
        elif part in weights.indexes:
            labels = from_literals(weights.indexes[part], known)
            weights = weights.assign_coords({part: as_index(labels)})
    return weights


def _with_literal_writer(weights: xr.DataArray) -> xr.DataArray:
    """Convert to `LiteralWeights` if a plain `to_netcdf` could not write the labels."""
    return LiteralWeights(weights) if _unstorable_parts(weights) else weights


def _is_storable_scalar(coord: xr.DataArray) -> bool:
    return coord.dtype.kind in "biufU" or isinstance(coord.values[()], str)


def _unstorable_parts(weights: xr.DataArray) -> list[str]:
    """List the dims, and perhaps "null", whose labels netCDF cannot hold."""
    parts = [
        str(dim)
        for dim, labels in weights.indexes.items()
        if not (is_storable(labels) or labels.dtype == bool)
    ]
    null = as_index([weights.attrs.get("null", 0)])
    return parts if is_storable(null) and null.dtype.kind != "M" else [*parts, "null"]
