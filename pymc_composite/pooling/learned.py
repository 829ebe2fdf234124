"""What learned weights carry with them: their scale and their null.

They are DataArrays, so that they can be indexed, plotted and saved like any other.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_composite._data.labels import as_index
from pymc_composite.errors import listing
from pymc_composite.pooling.null_and_prior import locate_null
from pymc_composite.pooling.stored_weights import savable, with_own_labels


def as_learned(
    values: np.ndarray,
    clues: Sequence[Hashable] | None,
    hypotheses: Sequence[Hashable] | None,
    null: int,
    **attrs: Any,
) -> xr.DataArray:
    """Label a vector, or a matrix without the null's column. Axes without labels go by position."""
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
    return savable(xr.DataArray(values, coords, dims, name="weights", attrs=attrs))


def is_learned(weights: Any) -> bool:
    """Say whether `weights` came from `learn_weights`, and so need not sum to 1."""
    return isinstance(weights, xr.DataArray) and weights.attrs.get("scale") == "learned"


def choose_null(null: Hashable, hypotheses: Sequence[Hashable], weights: Any) -> int:
    """Give the null's position: that of `null`, or of the one that `weights` were learned for."""
    return agreed_null(None if null is None else locate_null(null, hypotheses), hypotheses, weights)


def agreed_null(chosen: int | None, hypotheses: Sequence[Hashable], weights: Any) -> int:
    """Do as `choose_null`, for a null that is `chosen` by its position."""
    if not (is_learned(weights) and weights.ndim == 2):
        return chosen or 0
    if (count := weights.sizes["hypothesis"] + 1) != len(hypotheses):
        raise ValueError(
            f"The weights were learned for {count} hypotheses, but there are {len(hypotheses)}. "
            "Learn them again for these."
        )
    carried = with_own_labels(weights, hypotheses).attrs["null"]
    if not _by_position(weights) and carried not in hypotheses:
        raise ValueError(
            f"The weights were learned against the null {listing([carried])}, but the hypotheses "
            f"are {listing(hypotheses)}. Label them as when learning, as a DataArray can."
        )
    position = int(carried) if _by_position(weights) else list(hypotheses).index(carried)
    if chosen is not None and chosen != position:
        raise ValueError(
            f"The weights were learned against the null {listing([hypotheses[position]])}, not "
            f"{listing([hypotheses[chosen]])}. Leave `null` out, or pass it to `learn_weights` "
            "too."
        )
    return position


def without_serial_labels(weights: Any) -> Any:
    """Drop the numbers that stand for hypotheses which had no labels when learning."""
    if is_learned(weights) and weights.ndim == 2 and _by_position(weights):
        return weights.sortby("hypothesis").drop_vars("hypothesis")
    return weights


def _by_position(weights: xr.DataArray) -> bool:
    return weights.attrs["match"] == "position"
