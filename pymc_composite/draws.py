"""Evaluate graphs of a model's variables at every posterior draw."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.progress_bar import create_simple_progress

from pymc_composite.errors import listing


def evaluate_draws(
    idata: xr.DataTree,
    model: pm.Model,
    inputs: dict[Any, Any],
    outputs: Sequence[Any],
    progressbar: bool,
) -> list[np.ndarray]:
    """Evaluate `outputs` at every draw. `inputs` maps free variables to their stand-ins."""
    posterior = idata["posterior"]
    if absent := [rv.name for rv in inputs if rv.name not in posterior]:
        raise ValueError(
            f"The draws lack {listing(absent)}. Pass the model that was sampled, and keep all its "
            "free variables in `var_names`."
        )
    function = model.compile_fn(
        list(outputs), inputs=list(inputs.values()), point_fn=False, on_unused_input="ignore"
    )
    draws = [
        posterior[rv.name].transpose("chain", "draw", ...).to_numpy().astype(rv.dtype)
        for rv in inputs
    ]
    shape = (posterior.sizes["chain"], posterior.sizes["draw"])
    results: list[np.ndarray] = []
    progress = create_simple_progress(progressbar)
    with progress:
        task = progress.add_task("Computing ...", total=shape[0] * shape[1])
        for at in np.ndindex(shape):
            values = function(*(draw[at] for draw in draws))
            results = results or [np.empty(shape + value.shape) for value in values]
            for result, value in zip(results, values, strict=True):
                result[at] = value
            progress.advance(task)
    return results
