"""Convert between plain arrays and ArviZ's labelled draws, and evaluate graphs at each draw.

A user's draws may have been reordered, stacked or made by Bambi. Reading them here puts every
variable in the order of the model's coords and checks its shape, so that no value is silently
matched with the wrong label.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset, rc_context, rcParams
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import is_shuffled, label_order
from pymc_composite._data.memory import require_memory
from pymc_composite._data.tables import as_index
from pymc_composite._density.caching import GraphStructure
from pymc_composite._density.chains import Chains
from pymc_composite._density.flat import FlatModel
from pymc_composite._density.kernel import Kernel, repays_compiling
from pymc_composite._density.program import without_parameter_checks
from pymc_composite._pymc.bambi import as_sampled
from pymc_composite._pymc.progress import staged_progress
from pymc_composite._pymc.symbolic import current_shape, lowered, substitute
from pymc_composite.errors import listing

_MIN_DRAWS, _MIN_CHAIN = 128, 16
_SAMPLE_DIMS = ("chain", "draw")


def with_chains[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function of `idata` so that it always sees the dims `chain` and `draw`.

    ArviZ lets users choose other names, through `rcParams["data.sample_dims"]`.
    """

    @wraps(function)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        if arguments:
            arguments = (_by_chain(arguments[0]), *arguments[1:])
        elif "idata" in options:
            options["idata"] = _by_chain(options["idata"])
        with rc_context({"data.sample_dims": _SAMPLE_DIMS}):
            return function(*arguments, **options)

    return wrapped


def _by_chain(idata: Any) -> Any:
    """Rename ArviZ's sample dims to chains and draws. One dim alone is one chain."""
    if not (isinstance(idata, xr.DataTree) and "posterior" in idata):
        return idata
    if set(_SAMPLE_DIMS) <= set(dims := idata["posterior"].dims):
        return idata
    usual = [dim for dim in rcParams["data.sample_dims"] if dim in dims]
    known = usual or [dim for dim in ("draw", "sample") if dim in dims]
    if len(known) not in (1, 2):
        raise ValueError("The posterior has no dims `chain` and `draw`. Rename its dims to those.")

    def renamed(group: xr.Dataset) -> xr.Dataset:
        own = [dim for dim in known if dim in group.dims]
        if len(own) == 2:
            return group.rename(dict(zip(own, _SAMPLE_DIMS, strict=True)))
        if not own:
            return group
        bare = group.drop_vars([*own, *_SAMPLE_DIMS], errors="ignore").rename({own[0]: "draw"})
        bare = bare.assign_coords(draw=np.arange(bare.sizes["draw"]))
        return bare.expand_dims(chain=[0]).transpose(*_SAMPLE_DIMS, ...)

    return idata.map_over_datasets(renamed)


def element_labels(model: pm.Model, shapes: Mapping[str, tuple[int, ...]]) -> pd.Index:
    """Label the elements of variables as `az.summary` does."""
    labels = []
    for name, shape in shapes.items():
        dims = model.named_vars_to_dims.get(name) or [None] * len(shape)
        axes = [model.coords.get(dim) or range(n) for dim, n in zip(dims, shape, strict=True)]
        cells = (", ".join(map(str, cell)) for cell in itertools.product(*axes))
        labels += [f"{name}[{cell}]" for cell in cells] if shape else [name]
    return pd.Index(labels)


def label_draws(
    values: Mapping[str, np.ndarray],
    chains: int,
    coords: Mapping[str, Any],
    dims: Mapping[str, Any],
) -> xr.Dataset:
    """Label each variable's draws, given with their chains end to end, for ArviZ."""
    return dict_to_dataset(
        {name: draws.reshape(chains, -1, *draws.shape[1:]) for name, draws in values.items()},
        coords={dim: as_index(labels) for dim, labels in coords.items() if labels is not None},
        dims={
            name: [dim or f"{name}_dim_{i}" for i, dim in enumerate(own)]
            for name, own in dims.items()
        },
        sample_dims=["chain", "draw"],
    )


def read_chains(idata: xr.DataTree, model: pm.Model, flat: FlatModel) -> Chains:
    """Bring draws that the user already has into the unconstrained space."""
    free = flat.parts.free
    values = dict(zip(free, draws_of(idata, model, list(free.values())), strict=True))
    chains, length = idata["posterior"].sizes["chain"], idata["posterior"].sizes["draw"]
    if chains * length < _MIN_DRAWS or length < _MIN_CHAIN:
        raise ValueError(
            f"There are {chains} chains of {length} draws. It takes {_MIN_DRAWS} draws in all, "
            f"and {_MIN_CHAIN} in each chain."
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
    return Chains(positions.reshape(chains, length, -1), stats)


def draws_of(
    idata: xr.DataTree, model: pm.Model, variables: Sequence[Variable]
) -> list[np.ndarray]:
    """Read each variable's draws in the order of the model's coords, with the chains joined."""
    posterior = as_sampled(idata["posterior"].to_dataset(), model)
    if absent := [rv.name for rv in variables if rv.name not in posterior]:
        raise ValueError(
            f"The draws lack {listing(absent)}. Pass the model that was sampled, and keep all its "
            "free variables in `pm.sample(var_names=...)`."
        )
    return [_values(posterior[rv.name], model, rv) for rv in variables]


def evaluate_draws(
    idata: xr.DataTree,
    model: pm.Model,
    inputs: dict[Any, Any],
    outputs: Sequence[Any],
    progressbar: bool,
) -> list[np.ndarray]:
    """Evaluate `outputs` at every draw, into arrays with leading axes (chain, draw).

    `inputs` maps each free variable to the input that stands for it in `outputs`.
    """
    shape = idata["posterior"].sizes["chain"], idata["posterior"].sizes["draw"]
    results: list[np.ndarray] = []
    for i, values in enumerate(at_each_draw(idata, model, inputs, outputs, progressbar)):
        for value in () if i else values:
            require_memory(
                (*shape, *value.shape), "The result", "Thin the draws, or pass fewer cases."
            )
            results.append(np.empty((math.prod(shape), *value.shape)))
        for result, value in zip(results, values, strict=True):
            result[i] = value
    return [result.reshape(shape + result.shape[1:]) for result in results]


def at_each_draw(
    idata: xr.DataTree,
    model: pm.Model,
    inputs: dict[Any, Any],
    outputs: Sequence[Any],
    progressbar: bool,
) -> Iterator[Sequence[np.ndarray]]:
    """Yield the values of `outputs` one draw at a time, chain after chain, to save memory."""
    columns = zip(draws_of(idata, model, list(inputs)), inputs, strict=True)
    draws = [np.array(values, rv.dtype, order="C") for values, rv in columns]
    count = idata["posterior"].sizes["chain"] * idata["posterior"].sizes["draw"]
    with staged_progress(progressbar) as report:
        kernel = kernel_at_present_data(list(inputs.values()), outputs)
        cells = max((value.size for value in GraphStructure(outputs).values), default=1)
        function = kernel.function(repays_compiling(count, cells + kernel.loop_cost))
        for i in range(count):
            report("Computing", i / count)
            yield function(*(draw[i, ...] for draw in draws))


def kernel_at_present_data(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Kernel:
    """Make a kernel of a model's graphs, with its `pm.Data` as they are now."""
    graphs = without_parameter_checks(lowered(outputs))
    return Kernel(
        inputs, substitute(graphs, GraphStructure(graphs).parameterise([{}]).replacements)
    )


def _values(draws: xr.DataArray, model: pm.Model, rv: Variable) -> np.ndarray:
    name = str(draws.name)
    dims = [dim for dim in model.named_vars_to_dims.get(name, ()) if dim in draws.dims]
    ordered = dims if len(dims) == draws.ndim - 2 else [...]
    draws = draws.transpose("chain", "draw", *ordered)
    for dim in dims:
        wanted, labels = model.coords.get(dim), draws.indexes.get(dim)
        if labels is not None and labels.is_unique and is_shuffled(labels, wanted):
            draws = draws.isel({dim: label_order(labels, wanted, name)})
    expected = current_shape(rv)
    if draws.shape[2:] != expected:
        raise ValueError(
            f"The draws of {name!r} have shape {draws.shape[2:]}, but the model's has {expected}. "
            "Pass the model that was sampled, and all of its draws."
        )
    return draws.to_numpy().reshape(math.prod(draws.shape[:2]), *expected)
