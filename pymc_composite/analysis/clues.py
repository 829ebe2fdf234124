"""What each clue says on its own: its part in the log-likelihood, and its own posterior.

The composite log-likelihood is Σ_j w_j log p(z_j | θ). `clue_contributions` averages each term of
that sum over the posterior, which shows which clues dominate. `clue_posteriors` samples
p(θ) p(z_j | θ) for each clue j in turn, which shows whether the clues agree.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from arviz_stats.base import array_stats

from pymc_composite._data.memory import require_memory
from pymc_composite._density import (
    FlatModel,
    ModelParts,
    Objective,
    Sampling,
    flatten,
    label_draws,
    program_of,
    read_initvals,
    resolve_seed,
    sample,
    with_chains,
)
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.types import Initvals, Seed
from pymc_composite.analysis.log_likelihood import LikelihoodTerms, select_observed
from pymc_composite.errors import listing, warn
from pymc_composite.model.calibrated import refuse_calibrated
from pymc_composite.model.clue import along_clue_axis
from pymc_composite.model.latent import refuse_latent_fields
from pymc_composite.model.record import PoolRecord, read_records
from pymc_composite.model.weighted import WeightedRV

MAX_CLUES = 200


def clue_posteriors(
    model: pm.Model | None = None,
    *,
    name: str | None = None,
    clues: Sequence[Hashable] | None = None,
    draws: int = 500,
    tune: int = 300,
    chains: int = 4,
    initvals: Initvals = None,
    random_seed: Seed = None,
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
    initvals : mapping, optional
        Where the search starts: values by variable name, as for `pm.sample`.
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
    refuse_latent_fields(model, "quick fit for each clue", "Use `pm.sample` on each by itself.")
    sampling = Sampling(draws=draws, tune=tune, chains=chains, seed=resolve_seed(random_seed))
    pool = _find_pool(model, name)
    labels = _chosen_clues(pool, clues)
    flat = _with_free_weights(ModelParts.of(model, initvals=read_initvals(initvals, model)), pool)
    if not flat.shapes:
        raise ValueError("The model has no continuous parameter. Use `pmc.explain`.")
    program = program_of(Objective.of(flat))

    weights = [pool.weights.to_numpy(), *(pool.weights.index == label for label in labels)]
    fits, doubts = [], []
    with interruptible(), staged_progress(progressbar) as report:
        for i, vector in enumerate(weights):
            report("Sampling each clue", i / len(weights))
            arguments = [np.array(vector, dtype=float)]
            density = program.density(flat.start(arguments), arguments, sampled=True)
            run = sample(density, replace(sampling, round=i))
            values = flat.constrain(run.positions[:, :draws].reshape(-1, density.size), arguments)
            free = {name: values[name] for name in flat.shapes}
            fits.append(label_draws(free, chains, model.coords, model.named_vars_to_dims))
            doubts.append(next(iter(run.doubts()), ""))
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


def _chosen_clues(pool: PoolRecord, clues: Sequence[Hashable] | None) -> list[Hashable]:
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


def _with_free_weights(parts: ModelParts, pool: PoolRecord) -> FlatModel:
    """Flatten the model with the pool's weights as an input, so that all runs share its code."""
    all_weights, parts = pt.vector("weights", shape=pool.weights.shape), parts.frozen()
    # One at a time, because a clue may be conditional on another.
    for name, axis in pool.clue_axes.items():
        rv, data = parts.observed[name], parts.data[name]
        own = all_weights[np.flatnonzero(pool.variable_of_clue == name)]
        weights = along_clue_axis(own, rv.ndim - rv.owner.op.ndim_supp, axis)
        new = WeightedRV.rv_op(rv.owner.inputs[0], weights)
        parts = parts.replaced({rv: new})
        parts = replace(
            parts, observed=parts.observed | {name: new}, data=parts.data | {name: data}
        )
    return flatten(parts, [all_weights], [pool.weights.to_numpy()])


@with_chains
def clue_contributions(
    idata: xr.DataTree,
    *,
    var_names: str | Sequence[str] | None = None,
    model: pm.Model | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Tabulate each clue's part in the composite log-likelihood.

    Parameters
    ----------
    idata : DataTree
        Posterior draws.
    var_names : str or sequence of str, optional
        Pools or observed variables to include; all by default.
    model : Model, optional
        Needed, here or as the enclosing model, unless `idata` has a ``log_likelihood`` group.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    DataFrame
        A row per clue. ``contribution`` is the posterior mean of its weighted log-likelihood,
        summed over replicates, with its posterior ``sd`` and Monte Carlo error ``mcse``. The
        contributions sum to the mean composite log-likelihood. ``unweighted`` is the same mean
        over the weight, and is NaN for a clue of weight 0, which the fit never evaluates.

    Examples
    --------
    >>> counts = np.random.default_rng(0).poisson(4, size=(30, 2))
    >>> with pm.Model(coords={"visit": ["first", "second"]}) as model:
    ...     dist = pm.Poisson.dist(pm.Exponential("rate", 0.1))
    ...     visits = pmc.Clue("visits", dist, counts, dims=("patient", "visit"), clue_axis=1)
    ...     _ = pmc.CompositePotential("pool", visits)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    >>> pmc.clue_contributions(idata, model=model, progressbar=False)[["pool", "weight"]]
                    pool  weight
    clue
    visits[first]   pool     0.5
    visits[second]  pool     0.5
    """
    variables = select_observed(idata, var_names)
    blocks = LikelihoodTerms(idata, variables, model, progressbar).blocks("clue")
    weights = pd.concat([v.weights for v in variables]).rename_axis("clue")
    shape = idata["posterior"].sizes["chain"], idata["posterior"].sizes["draw"], len(weights)
    require_memory(shape, "The result", "Thin the draws.", copies=2)
    draws = np.vstack([np.hstack(block) for block in blocks]).reshape(shape)
    mean, sd = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1), ddof=1)
    mcse = np.zeros_like(mean)
    mcse[sd > 0] = array_stats.mcse(draws[..., sd > 0], chain_axis=0, draw_axis=1)
    return pd.DataFrame(
        {
            "pool": [v.pool for v in variables for _ in v.weights],
            "weight": weights,
            "contribution": mean,
            "sd": sd,
            "mcse": mcse,
            "unweighted": mean / weights.where(weights != 0),
        }
    )
