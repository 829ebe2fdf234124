"""Refuse a fit that comes with a model of other data."""

from collections.abc import Hashable, Sequence

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_observations
from pytensor.compile.sharedvalue import SharedVariable

from pymc_composite._support.arrays import as_floats
from pymc_composite.clues.given_logp import is_given_logp
from pymc_composite.distributions.record import (
    CURVATURE,
    MAGNITUDE,
    OPEN_FACED,
    constants_of,
    read_records,
)
from pymc_composite.engine import digest
from pymc_composite.errors import listing


def require_same_data(idata: xr.DataTree, model: pm.Model) -> None:
    """Refuse a model whose data or weights are not those that the draws were fitted to."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise TypeError("`idata` must be a DataTree with a `posterior`, as `pm.sample` returns.")
    for record in (model[name] for name in (MAGNITUDE, CURVATURE) if name in model):
        now = {rv.name for rv in model.observed_RVs}
        if others := sorted(now ^ record.tag.calibration.observed):
            raise ValueError(
                f"The observed variable {listing(others)} came or went after the model was "
                "calibrated. Change the plain model first, and calibrate that."
            )
    observed = idata["observed_data"].data_vars if "observed_data" in idata else {}
    fitted = {**constants_of(idata).data_vars, **observed}
    fitted.pop(OPEN_FACED, None)
    present = {**constants_of(model).data_vars, **find_observations(model)}

    given_logps = {rv.name for rv in model.observed_RVs if is_given_logp(rv)}
    # Fits of format version 1 hold zeros for the clues of a `SuperCompositeEvidence`.
    mixtures = {
        k for pool in read_records(model) if f"{pool.name}_null" in present for k in pool.clue_axes
    }

    def is_same(name: Hashable) -> bool:
        then, now = (as_floats(values[name], str(name)).ravel() for values in (fitted, present))
        if name in mixtures and not then.any():
            return True
        if name in given_logps and then.shape == now.shape:
            # A checksum, which fits from before there was one lack.
            return not then.any() or np.allclose(then, now, rtol=1e-11, atol=0)
        if name in (MAGNITUDE, CURVATURE) and then.shape == now.shape:
            # Computed, so that its last digits may differ between releases and machines.
            return np.allclose(then, now, rtol=1e-4, atol=1e-6 * abs(then).max())
        return np.array_equal(then, now, equal_nan=True)

    changed = [name for name in fitted if name not in present or not is_same(name)]
    _refuse_changed(changed, "these draws were", "sampled")


def data_digests(model: pm.Model) -> dict[str, Hashable]:
    """Give a stand-in for the value of each `pm.Data`, for an estimate to keep."""
    return {x.name: digest(x.get_value()) for x in model.data_vars if isinstance(x, SharedVariable)}


def require_same_digests(fitted: dict[str, Hashable], model: pm.Model) -> None:
    """Refuse a model whose `pm.Data` have changed since an estimate was made."""
    present = data_digests(model)
    changed = [name for name, then in fitted.items() if present.get(name) != then]
    _refuse_changed(changed, "this estimate was", "fitted")


def _refuse_changed(changed: Sequence[Hashable], what: str, verb: str) -> None:
    if changed:
        raise ValueError(
            f"The model's {listing(changed)} is not what {what} fitted to. Pass the "
            f"model that was {verb}, and undo any `pm.set_data` since."
        )
