"""How much each clue adds to the composite log-likelihood."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats

from pymc_composite._density import with_chains
from pymc_composite.analysis.terms import select_observed, summed_terms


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
    terms = summed_terms(
        idata, variables, "clue", weighted=True, model=model, progressbar=progressbar
    )
    draws = np.concatenate(terms, axis=-1)
    weights = pd.concat([v.weights for v in variables]).rename_axis("clue")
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
