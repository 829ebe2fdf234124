"""Summaries of θ and ψ, from the draws of a `SuperCompositeEvidence`.

Each draw holds p(θ | ψ, data) for every hypothesis. The mean of these over the draws estimates the
posterior probability, with less noise than counting draws of θ would (Rao-Blackwellisation). The
mean is taken in log space, so that a very improbable hypothesis still has finite odds. The same
numbers are the weights under which the draws of ψ describe its posterior given one hypothesis.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats
from scipy.special import logsumexp

from pymc_composite._data.intervals import interval_probability
from pymc_composite._data.stored_labels import from_literal, storable_labels
from pymc_composite._data.tables import as_index
from pymc_composite._density import MAX_PARETO_K, MAX_R_HAT, MIN_ESS, pareto_k, with_chains
from pymc_composite.errors import listing, warn
from pymc_composite.model.record import constants_of

# With a θ for each replicate, a doubt about a probability below this raises no warning.
_NEGLIGIBLE = 1e-3
# The suffixes of the variables that a `SuperCompositeEvidence` adds beside ψ.
_INTERNAL = ("probability", "log_probability", "whitened", "quantile", "placeholder", "weights")


@with_chains
def hypothesis_summary(idata: xr.DataTree | xr.DataArray, name: str | None = None) -> pd.DataFrame:
    """Tabulate each hypothesis's probability and log odds, with errors and a verdict.

    Parameters
    ----------
    idata : DataTree or DataArray
        Posterior draws of a model with a `SuperCompositeEvidence`, or what `predict` gave.
    name : str, optional
        Its name, if the model has several.

    Returns
    -------
    DataFrame
        A row per hypothesis, or per replicate and hypothesis. ``log_odds`` is the posterior log
        odds against the null. If there is one θ and its prior is fixed, ``log_bayes_factor`` is
        the same without the prior, as `hypothesis_odds` gives it.

    Warns
    -----
    CompositeWarning
        If the chains disagree, or a few draws decide a value.

    Examples
    --------
    >>> def clues(theta):
    ...     return pmc.Clue("z", pm.Normal.dist(theta, 1), 2.0)
    >>> with pm.Model():
    ...     _ = pmc.SuperCompositeEvidence("level", clues, {"off": 0, "on": 2}, progressbar=False)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    >>> pmc.hypothesis_summary(idata)[["probability", "log_odds"]].round(3)
                probability  log_odds
    hypothesis
    off               0.119       0.0
    on                0.881       2.0
    """
    idata = _as_draws(idata) if isinstance(idata, xr.DataArray) else idata
    name, constants = locate(idata, name), constants_of(idata)
    draws = log_probabilities(idata, name)
    null, per_replicate = int(constants[f"{name}_null"].item()), draws.ndim == 4
    log_mean, scaled = log_mean_and_scaled(draws.to_numpy())
    with np.errstate(invalid="ignore"):
        log_odds = log_mean - log_mean[..., [null]]
    log_odds[..., null] = 0.0
    columns = {
        "probability": np.exp(log_mean),
        "probability_mcse": np.exp(log_mean) * where_varying(array_stats.mcse, scaled, 0.0),
        "log_odds": log_odds,
        "log_odds_mcse": where_varying(array_stats.mcse, scaled - scaled[..., [null]], 0.0),
    }
    if f"{name}_log_prior" in constants:
        log_prior = constants[f"{name}_log_prior"].to_numpy()
        with np.errstate(invalid="ignore"):
            columns["log_bayes_factor"] = log_odds - log_prior + log_prior[null]
    columns["r_hat"] = where_varying(array_stats.rhat, scaled, 1.0, method="split")
    doubts = _doubts(idata, name, scaled, columns["r_hat"], per_replicate)
    columns["reliable"] = ~np.any([np.zeros(log_mean.shape, bool), *doubts.values()], axis=0)
    # Among thousands of class probabilities, some are always too small to be pinned down.
    matters = np.exp(log_mean) > _NEGLIGIBLE if per_replicate else True
    if (matters & ~columns["reliable"]).any():
        remedy = (
            "Label more replicates, or use priors or overlapping clues that tell the classes apart."
            if per_replicate
            else "Use `hypothesis_odds`, which integrates each hypothesis on its own."
        )
        warn(f"The probabilities of {name!r} are in doubt. {' '.join(doubts)} {remedy}")
    axes = [own_labels(idata, draws[dim]) for dim in draws.dims[2:]]
    index = (
        pd.MultiIndex.from_product(axes, names=[draws.dims[2], "hypothesis"])
        if per_replicate
        else axes[0].rename("hypothesis")
    )
    return pd.DataFrame({key: values.ravel() for key, values in columns.items()}, index=index)


def _as_draws(prediction: xr.DataArray) -> xr.DataTree:
    """Wrap the result of `predict` as a fit, so that it can be summarised like one."""
    name = str(prediction.name).removesuffix("_probability")
    if not {"chain", "draw", f"{name}_hypothesis"} <= set(prediction.dims):
        raise ValueError("Pass what `pmc.predict` gave, with its chains, draws and hypotheses.")
    if prediction.ndim == 3:
        prediction = prediction.expand_dims(case=[0], axis=2)
    null = xr.Dataset({f"{name}_null": prediction.attrs.get("null_position", 0)})
    return xr.DataTree.from_dict({"posterior": prediction.to_dataset(), "constant_data": null})


def locate(idata: xr.DataTree, name: str | None) -> str:
    """Find the `SuperCompositeEvidence` called `name` in a fit or, if None, its only one."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise TypeError("`idata` must be the DataTree that `pm.sample` returns, with its groups.")
    keys = [str(key) for key in constants_of(idata).data_vars if str(key).endswith("_null")]
    names = [key.removesuffix("_null") for key in keys]
    names = [n for n in names if f"{n}_probability" in idata["posterior"]]
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    raise ValueError(
        f"Pass the `name` of one SuperCompositeEvidence. The draws hold {listing(names) or 'none'}."
    )


def own_labels(idata: xr.DataTree, coord: Any) -> pd.Index:
    """Restore the labels of a dim: None and times with a zone are stored as text."""
    literals = constants_of(idata).indexes.get(f"{coord.name}_literal")
    if literals is None:
        return coord.to_index()
    labels = list(map(from_literal, literals))
    # The draws may have been cut down to some of the labels.
    by_text = dict(zip(storable_labels(labels), labels, strict=True))
    return as_index(by_text.get(text, text) for text in coord.to_index())


def log_probabilities(idata: xr.DataTree, name: str) -> Any:
    """Extract the draws of the log probabilities, with the hypotheses on the last axis."""
    posterior = (
        idata["posterior"].to_dataset().transpose("chain", "draw", ..., f"{name}_hypothesis")
    )
    if f"{name}_log_probability" in posterior:
        return posterior[f"{name}_log_probability"]
    with np.errstate(divide="ignore"):
        return np.log(posterior[f"{name}_probability"])


def log_mean_and_scaled(log_draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the log of the mean over chains and draws, and the draws divided by that mean."""
    log_mean = logsumexp(log_draws, axis=(0, 1)) - np.log(np.prod(log_draws.shape[:2]))
    with np.errstate(invalid="ignore"):
        return log_mean, np.where(np.isneginf(log_mean), 1.0, np.exp(log_draws - log_mean))


def where_varying(
    statistic: Any, draws: np.ndarray, otherwise: float, **options: Any
) -> np.ndarray:
    """Apply an ArviZ statistic to each series of draws, and use `otherwise` for constant ones.

    ArviZ would give NaN or noise for those. A single chain is split in two.
    """
    varies = np.ptp(draws, axis=(0, 1)) > 1e-9
    result = np.full(varies.shape, otherwise)
    if varies.any():
        series = draws[:, :, varies]
        if len(series) == 1:
            series = series[:, : series.shape[1] // 2 * 2].reshape(2, -1, series.shape[-1])
        result[varies] = statistic(series, chain_axis=0, draw_axis=1, **options)
    return result


def _doubts(
    idata: xr.DataTree, name: str, scaled: np.ndarray, r_hat: np.ndarray, per_replicate: bool
) -> dict[str, np.ndarray]:
    """Map the message of each failed check to a mask of the rows that it bears on."""
    everywhere = np.ones(r_hat.shape, dtype=bool)
    ess = where_varying(array_stats.ess, scaled, np.inf, method="mean")
    stats = idata.children.get("sample_stats")
    diverged = 0 if stats is None or "diverging" not in stats else int(stats["diverging"].sum())
    worst, fewest = r_hat.max(), ess.min()
    doubts = {
        f"R-hat is {worst:.3f}, above {MAX_R_HAT}: the chains disagree.": r_hat > MAX_R_HAT,
        f"The effective sample size is {fewest:.0f}, below {MIN_ESS}.": ess < MIN_ESS,
        f"There were {diverged} divergences, where there should be 0.": everywhere & (diverged > 0),
    }
    if not per_replicate:
        constants = constants_of(idata)
        with np.errstate(divide="ignore"):
            k = np.array([pareto_k(np.log(series)) for series in np.moveaxis(scaled, -1, 0)])
        heavy = k > MAX_PARETO_K
        few = f"Pareto k is {k.max():.2f}, above {MAX_PARETO_K}: a few draws decide some odds."
        doubts[few] = heavy | heavy[int(constants[f"{name}_null"].item())]
        trap = "Chains may not cross between hypotheses, as was found when the model was built."
        doubts[trap] = everywhere & bool(constants[f"{name}_may_not_cross"].item())
    return {message: rows for message, rows in doubts.items() if rows.any()}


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
                rows[labels[sides[side]], label] = _weighted_statistics(
                    series, weights[..., sides[side]], tail
                )
    table = pd.DataFrame(list(rows.values()))
    return table.set_axis(pd.MultiIndex.from_tuples(rows, names=["hypothesis", "variable"]))


def nuisance_draws(idata: xr.DataTree, name: str | None = None) -> xr.DataTree:
    """Copy the fit without the variables that a `SuperCompositeEvidence` adds beside ψ.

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


def _weighted_statistics(draws: np.ndarray, weights: np.ndarray, tail: float) -> dict[str, float]:
    """Compute the weighted mean, standard deviation and interval, and the error of the mean."""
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
