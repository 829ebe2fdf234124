"""Bring draws that the user already has into the unconstrained space."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite.density import FlatModel
from pymc_composite.distributions.record import require_same_data
from pymc_composite.draws import draws_of
from pymc_composite.evidence.estimate import BATCHES, Draws


def variable_draws(
    idata: xr.DataTree, model: pm.Model, free: Mapping[str, Variable]
) -> dict[str, np.ndarray]:
    """Check that `idata` can be a fit of `model`, and give draws with the chains end to end."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise TypeError("`idata` must be a DataTree with a `posterior`, as `pm.sample` returns.")
    require_same_data(idata, model)
    return dict(zip(free, draws_of(idata, model, list(free.values())), strict=True))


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
