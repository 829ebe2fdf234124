"""The posterior that each clue would give on its own."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata

from pymc_composite.clues.axes import along_clue_axis
from pymc_composite.density import (
    FlatModel,
    ModelParts,
    Objective,
    compile_all,
    find_mode,
    flatten,
)
from pymc_composite.distributions.calibrated import refuse_calibrated
from pymc_composite.distributions.record import PoolRecord, read_records
from pymc_composite.distributions.weighted import WeightedRV
from pymc_composite.errors import listing, warn
from pymc_composite.evidence import Settings, nuts
from pymc_composite.evidence.checks import chain_doubts
from pymc_composite.evidence.estimate import resolve_seed
from pymc_composite.progress import staged_progress

MAX_CLUES = 200


def clue_posteriors(
    model: pm.Model | None = None,
    *,
    name: str | None = None,
    clues: Sequence[Hashable] | None = None,
    draws: int = 500,
    tune: int = 300,
    chains: int = 4,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Sample the posterior of a pool, and that of each of its clues alone, at weight 1.

    The prior and any data outside the pool count in all of them. The model is compiled once.

    Parameters
    ----------
    model : Model, optional
        By default, that of the enclosing ``with`` block. It may not be calibrated.
    name : str, optional
        The `CompositePotential`, if the model has several.
    clues : sequence, optional
        The clues to sample, labelled as by `clue_contributions`. By default all, up to 200.
    draws, tune, chains : int
        For each run of NUTS.
    random_seed : int or Generator, optional
        Fixes the result.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    DataTree
        The group ``posterior`` is the pool's. ``clue_posterior`` has the further dim ``own_clue``,
        and ``clue_stats`` says whether each of those runs is ``reliable``. `plot_clues` draws it.

    Warns
    -----
    CompositeWarning
        If a run is in doubt.

    Examples
    --------
    >>> with pm.Model():
    ...     dist = pm.Normal.dist(pm.Normal("mu"), 1)
    ...     _ = pmc.CompositePotential("pool", pmc.Clue("z", dist, [[1, 1, 4]] * 9, clue_axis=1))
    ...     found = pmc.clue_posteriors(random_seed=0, progressbar=False)
    >>> found["clue_posterior"]["mu"].mean(["chain", "draw"]).to_numpy().round(1)
    array([0.9, 0.9, 3.6])
    """
    model = pm.modelcontext(model).root
    refuse_calibrated(model, "Its adjustment suits the pool alone. Pass the plain model.")
    settings = Settings.for_nuts(draws, tune, chains, resolve_seed(random_seed))
    pool = _find_pool(model, name)
    labels = _chosen(pool, clues)
    flat = _with_free_weights(model, pool)
    if not flat.shapes:
        raise ValueError("The model has no continuous parameter. Use `pmc.explain`.")
    ((program, _),) = compile_all([Objective.of(flat)])

    weights = [pool.weights.to_numpy(), *(pool.weights.index == label for label in labels)]
    fits, doubts = [], []
    with staged_progress(progressbar) as report, np.errstate(all="ignore"):
        for i, vector in enumerate(weights):
            report("Sampling each clue", i / len(weights))
            arguments, own = [np.array(vector, dtype=float)], replace(settings, round=i)
            density = program.density(flat.start(arguments), arguments)
            run, diagnostics = nuts.sample(density, find_mode(density, own.rng("mode")), own)
            fits.append(_labelled(model, flat, run.positions[:, :draws], arguments))
            doubts.append(next(chain_doubts(diagnostics), ""))
    if doubtful := [label for label, d in zip([pool.name, *labels], doubts, strict=True) if d]:
        warn(f"The posterior of {listing(doubtful)} is in doubt. {next(filter(None, doubts))}")
    own_clue = xr.DataArray(labels, dims="own_clue", name="own_clue")
    reliable = xr.DataArray([not d for d in doubts[1:]], {"own_clue": labels}, "own_clue")
    groups = {"posterior": fits[0], "clue_posterior": xr.concat(fits[1:], own_clue)}
    return xr.DataTree.from_dict({"clue_stats": reliable.to_dataset(name="reliable"), **groups})


def _find_pool(model: pm.Model, name: str | None) -> PoolRecord:
    pools = {
        pool.name: pool
        for pool in read_records(model)
        if all(k in model and isinstance(model[k].owner.op, WeightedRV) for k in pool.clue_axes)
    }
    if not pools:
        raise ValueError("The model has no `CompositePotential`, and so no clues.")
    if name not in pools and (name is not None or len(pools) > 1):
        raise ValueError(f"`name` is {name!r}. Choose one of the pools {listing(pools)}.")
    return pools[name or next(iter(pools))]


def _chosen(pool: PoolRecord, clues: Any) -> list[Hashable]:
    known = pool.weights.index
    labels = list(
        dict.fromkeys(known if clues is None else [clues] if isinstance(clues, str) else clues)
    )
    if not labels or any(label not in known for label in labels):
        raise ValueError(f"`clues` is {labels}. Choose among {listing(known)}.")
    if len(labels) > MAX_CLUES:
        raise ValueError(
            f"Each of {len(labels)} clues needs a run of NUTS, and the limit is {MAX_CLUES}. "
            "Choose some with `clues=`."
        )
    return labels


def _with_free_weights(model: pm.Model, pool: PoolRecord) -> FlatModel:
    """Flatten the model with the pool's weights as an input."""
    slot, parts = pt.vector("weights", shape=pool.weights.shape), ModelParts.of(model).frozen()
    # One at a time, because a clue may be conditional on another.
    for name, axis in pool.clue_axes.items():
        rv, data = parts.observed[name], parts.data[name]
        own = slot[np.flatnonzero(pool.variable_of_clue == name)]
        weights = along_clue_axis(own, rv.ndim - rv.owner.op.ndim_supp, axis)
        new = WeightedRV.rv_op(rv.owner.inputs[0], weights)
        parts = parts.replaced({rv: new})
        parts = replace(
            parts, observed=parts.observed | {name: new}, data=parts.data | {name: data}
        )
    return flatten(parts, [slot], [pool.weights.to_numpy()])


def _labelled(
    model: pm.Model, flat: FlatModel, positions: np.ndarray, arguments: list
) -> xr.Dataset:
    values = flat.constrain(positions.reshape(-1, positions.shape[-1]), arguments)
    by_chain = {
        k: values[k].reshape(positions.shape[:2] + values[k].shape[1:]) for k in flat.shapes
    }
    coords, dims = coords_and_dims_for_inferencedata(model)
    return dict_to_dataset(by_chain, coords=coords, dims=dims)
