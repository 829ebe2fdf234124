"""Bring draws that the user already has into the unconstrained space."""

import numpy as np
import pymc as pm
import xarray as xr

from pymc_composite.arrays import label_order
from pymc_composite.density import FlatModel
from pymc_composite.distributions.record import require_same_data
from pymc_composite.errors import listing
from pymc_composite.evidence.estimate import BATCHES, Draws
from pymc_composite.symbolic import current_shape


def read_draws(idata: xr.DataTree, model: pm.Model, flat: FlatModel) -> Draws:
    """Check that `idata` can be a fit of `model`, and flatten it."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise TypeError("`idata` must be a DataTree with a `posterior`, as `pm.sample` returns.")
    posterior = idata["posterior"].to_dataset()
    if absent := [name for name in flat.parts.free if name not in posterior]:
        raise ValueError(
            f"The draws lack {listing(absent)}. Pass the model that was sampled, and keep all its "
            "free variables in `var_names`."
        )
    require_same_data(idata, model)
    chains, length = posterior.sizes["chain"], posterior.sizes["draw"]
    if chains * length < 4 * BATCHES or length < 16:
        raise ValueError(
            f"There are {chains} chains of {length} draws. The bridge needs {4 * BATCHES} draws in "
            "all, and 16 in each chain."
        )
    values = {name: _values(posterior[name], model, flat) for name in flat.parts.free}
    positions = flat.unconstrain(values)
    if not np.isfinite(positions).all():
        raise ValueError(
            "Some draws are NaN, or lie on or outside the limits of their variable. Pass this "
            "model's own draws, in full precision."
        )
    stats = {}
    if "sample_stats" in idata and "diverging" in idata["sample_stats"]:
        stats["diverging"] = idata["sample_stats"]["diverging"].to_numpy().astype(bool)
    return Draws(positions.reshape(chains, length, -1), stats)


def _values(draws: xr.DataArray, model: pm.Model, flat: FlatModel) -> np.ndarray:
    name = str(draws.name)
    dims = [dim for dim in model.named_vars_to_dims.get(name, ()) if dim in draws.dims]
    ordered = dims if len(dims) == draws.ndim - 2 else [...]
    draws = draws.transpose("chain", "draw", *ordered)
    for dim in dims:
        wanted, labels = model.coords.get(dim) or (), draws.indexes.get(dim)
        if labels is not None and labels.is_unique and set(wanted) == set(labels):
            draws = draws.isel({dim: label_order(labels, wanted, name)})
    expected = current_shape(flat.parts.free[name])
    if draws.shape[2:] != expected:
        raise ValueError(
            f"The draws of {name!r} have shape {draws.shape[2:]}, but the model's has {expected}. "
            "Pass the model that was sampled, and all of its draws."
        )
    return draws.to_numpy().reshape(-1, *expected)
