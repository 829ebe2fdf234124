"""The nuisance parameters ψ, from the draws of a `SuperCompositeEvidence`."""

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from pymc_composite._data.intervals import interval_probability
from pymc_composite.hypotheses.joint.summary import (
    locate,
    log_mean_and_scaled,
    log_probabilities,
    own_labels,
    where_varying,
)
from pymc_composite.model.record import constants_of

_INTERNAL = ("probability", "log_probability", "whitened", "quantile", "placeholder", "weights")


def nuisance_summary(
    idata: xr.DataTree, name: str | None = None, *, ci_prob: float | None = None
) -> pd.DataFrame:
    """Summarise ψ given each hypothesis, even one so improbable that θ never took it.

    Every draw holds a value of ψ under every hypothesis, and is weighted by that hypothesis's
    probability.

    Parameters
    ----------
    idata, name
        As for `hypothesis_summary`.
    ci_prob : float, optional
        The probability of the equal-tailed interval. The default is ArviZ's.

    Returns
    -------
    DataFrame
        ``mean``, ``sd``, ``lower``, ``upper`` and the mean's ``mcse``, by hypothesis and variable.
        With a weight matrix a variable's first index is the rival whose copy it is.

    Examples
    --------
    >>> def clues(theta):
    ...     return pmc.Clue("z", pm.Normal.dist(theta, pm.Gamma("sigma", 9, 9)), [0.9, 1.4, 0.2])
    >>> with pm.Model():
    ...     _ = pmc.SuperCompositeEvidence("level", clues, [0.0, 1.0], progressbar=False)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    >>> pmc.nuisance_summary(idata)["mean"].round(1).tolist()
    [1.0, 0.8]
    """
    name, constants, posterior = locate(idata, name), constants_of(idata), idata["posterior"]
    prefix = f"{name}_given::"
    variables = {
        str(k).removeprefix(prefix): posterior[str(k)]
        for k in posterior.data_vars
        if str(k).startswith(prefix)
    }
    if not variables:
        raise ValueError(
            f"The draws of {name!r} hold no ψ that depends on θ. With `per_replicate=True` there "
            "is one ψ for all, which `az.summary(pmc.nuisance_draws(idata))` describes."
        )
    draws = log_probabilities(idata, name)
    labels = own_labels(idata, draws[draws.dims[-1]])
    weights = log_mean_and_scaled(draws.to_numpy())[1]
    tail = (1 - interval_probability(ci_prob)) / 2
    rivals = posterior.indexes.get(f"{name}_rival")
    sides = constants[f"{name}_hypothesis_of_side"].to_numpy()
    rows = {}
    for side in np.argsort(sides, kind="stable"):
        copy = () if rivals is None else (rivals[side % len(rivals)],)
        for variable, array in variables.items():
            values = array.isel({f"{name}_side": side}).transpose("chain", "draw", ...)
            for at in np.ndindex(values.shape[2:]):
                cell = [
                    *copy,
                    *(values[d].values[i] for d, i in zip(values.dims[2:], at, strict=True)),
                ]
                label = f"{variable}[{', '.join(map(str, cell))}]" if cell else variable
                series = values.to_numpy()[(..., *at)]
                rows[labels[sides[side]], label] = _weighted(
                    series, weights[..., sides[side]], tail
                )
    table = pd.DataFrame(list(rows.values()))
    return table.set_axis(pd.MultiIndex.from_tuples(rows, names=["hypothesis", "variable"]))


def nuisance_draws(idata: xr.DataTree, name: str | None = None) -> xr.DataTree:
    """Give the fit without the variables that a `SuperCompositeEvidence` adds beside ψ.

    What is left is ψ and the rest of your model, for `az.summary` and ArviZ's plots. With one θ for
    all the data, ψ is its value under the θ of each draw.

    Parameters
    ----------
    idata, name
        As for `hypothesis_summary`. The draws are not changed.

    Returns
    -------
    DataTree

    Examples
    --------
    >>> def clues(theta):
    ...     return pmc.Clue("z", pm.Normal.dist(theta, pm.Gamma("sigma", 9, 9)), [0.9, 1.4, 0.2])
    >>> with pm.Model():
    ...     _ = pmc.SuperCompositeEvidence("level", clues, [0.0, 1.0], progressbar=False)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    >>> list(pmc.nuisance_draws(idata)["posterior"])
    ['sigma']
    """
    name, kept = locate(idata, name), idata.copy()
    own = {name, *(f"{name}_{suffix}" for suffix in _INTERNAL)}
    for group in {"posterior", "prior"} & set(idata):
        draws = idata[group].to_dataset()
        kept[group] = draws[
            [k for k in draws if k not in own and not str(k).startswith(f"{name}_given::")]
        ]
    return kept


def _weighted(draws: np.ndarray, weights: np.ndarray, tail: float) -> dict[str, float]:
    mean = np.average(draws, weights=weights)
    lower, upper = np.quantile(
        draws.ravel(), [tail, 1 - tail], weights=weights.ravel(), method="inverted_cdf"
    )
    return {
        "mean": mean,
        "sd": np.sqrt(np.average((draws - mean) ** 2, weights=weights)),
        "lower": lower,
        "upper": upper,
        "mcse": where_varying(array_stats.mcse, (weights * (draws - mean))[..., None], 0.0)[0],
    }
