"""Bring draws that the user already has into the unconstrained space."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite.arrays import label_order
from pymc_composite.density import FlatModel
from pymc_composite.distributions.record import require_same_data
from pymc_composite.errors import listing
from pymc_composite.evidence.estimate import BATCHES, Draws
from pymc_composite.symbolic import current_shape


def variable_draws(
    idata: xr.DataTree, model: pm.Model, free: Mapping[str, Variable]
) -> dict[str, np.ndarray]:
    """Check that `idata` can be a fit of `model`, and give draws with the chains end to end."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise TypeError("`idata` must be a DataTree with a `posterior`, as `pm.sample` returns.")
    posterior = idata["posterior"].to_dataset()
    if absent := [name for name in free if name not in posterior]:
        raise ValueError(
            f"The draws lack {listing(absent)}. Pass the model that was sampled, and keep all its "
            "free variables in `var_names`."
        )
    require_same_data(idata, model)
    return {name: _values(posterior[name], model, rv) for name, rv in free.items()}


def read_draws(idata: xr.DataTree, model: pm.Model, flat: FlatModel) -> Draws:
    """Do the same, and flatten them."""
    values = variable_draws(idata, model, flat.parts.free)
    chains, length = idata["posterior"].sizes["chain"], idata["posterior"].sizes["draw"]
    if chains * length < 4 * BATCHES or length < 16:
        raise ValueError(
            f"There are {chains} chains of {length} draws. It takes {4 * BATCHES} draws in "
            "all, and 16 in each chain."
        )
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


def _values(draws: xr.DataArray, model: pm.Model, rv: Variable) -> np.ndarray:
    name = str(draws.name)
    dims = [dim for dim in model.named_vars_to_dims.get(name, ()) if dim in draws.dims]
    ordered = dims if len(dims) == draws.ndim - 2 else [...]
    draws = draws.transpose("chain", "draw", *ordered)
    for dim in dims:
        wanted, labels = model.coords.get(dim) or (), draws.indexes.get(dim)
        if labels is not None and labels.is_unique and set(wanted) == set(labels):
            draws = draws.isel({dim: label_order(labels, wanted, name)})
    expected = current_shape(rv)
    if draws.shape[2:] != expected:
        raise ValueError(
            f"The draws of {name!r} have shape {draws.shape[2:]}, but the model's has {expected}. "
            "Pass the model that was sampled, and all of its draws."
        )
    return draws.to_numpy().reshape(-1, *expected)
