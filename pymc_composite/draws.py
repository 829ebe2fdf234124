"""Read a model's variables from posterior draws, and evaluate graphs at every draw."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite.arrays import label_order
from pymc_composite.errors import listing, warn
from pymc_composite.progress import staged_progress
from pymc_composite.symbolic import current_shape


def draws_of(
    idata: xr.DataTree, model: pm.Model, variables: Sequence[Variable]
) -> list[np.ndarray]:
    """Give each variable's draws in the order of the model's coords, with the chains end to end."""
    posterior = idata["posterior"].to_dataset()
    if absent := [rv.name for rv in variables if rv.name not in posterior]:
        raise ValueError(
            f"The draws lack {listing(absent)}. Pass the model that was sampled, and keep all its "
            "free variables in `var_names`."
        )
    # A model nested in the sampled one has the same data, and finds all its variables here.
    known = {*model.root.named_vars, *(value.name for value in model.root.value_vars)}
    if foreign := [name for name in posterior.data_vars if name not in known]:
        warn(
            f"The draws hold {listing(foreign)}, which the model does not. Unless you added that "
            "after sampling, they are another model's: pass the one that was sampled."
        )
    return [_values(posterior[rv.name], model, rv) for rv in variables]


def evaluate_draws(
    idata: xr.DataTree,
    model: pm.Model,
    inputs: dict[Any, Any],
    outputs: Sequence[Any],
    progressbar: bool,
) -> list[np.ndarray]:
    """Evaluate `outputs` at every draw. `inputs` maps free variables to their stand-ins."""
    columns = zip(draws_of(idata, model, list(inputs)), inputs, strict=True)
    draws = [values.astype(rv.dtype) for values, rv in columns]
    shape = idata["posterior"].sizes["chain"], idata["posterior"].sizes["draw"]
    count = math.prod(shape)
    results: list[np.ndarray] = []
    with staged_progress(progressbar) as report:
        function = model.compile_fn(
            list(outputs), inputs=list(inputs.values()), point_fn=False, on_unused_input="ignore"
        )
        for i in range(count):
            report("Computing", i / count)
            values = function(*(draw[i] for draw in draws))
            results = results or [np.empty((count, *value.shape)) for value in values]
            for result, value in zip(results, values, strict=True):
                result[i] = value
    return [result.reshape(shape + result.shape[1:]) for result in results]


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
    return draws.to_numpy().reshape(math.prod(draws.shape[:2]), *expected)
