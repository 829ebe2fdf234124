"""The probabilities of the hypotheses, from the draws of a `SuperCompositeEvidence`."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats
from scipy.special import logsumexp

from pymc_composite._data.stored_labels import from_literal, storable_labels
from pymc_composite._data.tables import as_index
from pymc_composite._density import MAX_PARETO_K, MAX_R_HAT, MIN_ESS, pareto_k, with_chains
from pymc_composite.errors import listing, warn
from pymc_composite.model.record import constants_of

_NEGLIGIBLE = 1e-3


@with_chains
def hypothesis_summary(idata: xr.DataTree | xr.DataArray, name: str | None = None) -> pd.DataFrame:
    """Give each hypothesis's probability and log odds, with Monte Carlo errors and a verdict.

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
    name = str(prediction.name).removesuffix("_probability")
    if not {"chain", "draw", f"{name}_hypothesis"} <= set(prediction.dims):
        raise ValueError("Pass what `pmc.predict` gave, with its chains, draws and hypotheses.")
    if prediction.ndim == 3:
        prediction = prediction.expand_dims(case=[0], axis=2)
    null = xr.Dataset({f"{name}_null": prediction.attrs.get("null_position", 0)})
    return xr.DataTree.from_dict({"posterior": prediction.to_dataset(), "constant_data": null})


def locate(idata: xr.DataTree, name: str | None) -> str:
    """Give the name of the `SuperCompositeEvidence` that is meant."""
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
    """Give the labels of a dim, with None and times with a zone in place of their text."""
    literals = constants_of(idata).indexes.get(f"{coord.name}_literal")
    if literals is None:
        return coord.to_index()
    labels = list(map(from_literal, literals))
    # The draws may have been cut down to some of the labels.
    by_text = dict(zip(storable_labels(labels), labels, strict=True))
    return as_index(by_text.get(text, text) for text in coord.to_index())


def log_probabilities(idata: xr.DataTree, name: str) -> Any:
    """Give their draws, with the hypotheses last."""
    posterior = (
        idata["posterior"].to_dataset().transpose("chain", "draw", ..., f"{name}_hypothesis")
    )
    if f"{name}_log_probability" in posterior:
        return posterior[f"{name}_log_probability"]
    with np.errstate(divide="ignore"):
        return np.log(posterior[f"{name}_probability"])


def log_mean_and_scaled(log_draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the log of the mean over chains and draws, and the draws as multiples of that mean."""
    log_mean = logsumexp(log_draws, axis=(0, 1)) - np.log(np.prod(log_draws.shape[:2]))
    with np.errstate(invalid="ignore"):
        return log_mean, np.where(np.isneginf(log_mean), 1.0, np.exp(log_draws - log_mean))


def where_varying(
    statistic: Any, draws: np.ndarray, otherwise: float, **options: Any
) -> np.ndarray:
    """Apply an ArviZ statistic, which would be NaN or noise for a series that is constant."""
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
    """Give each reason for doubt, with the rows that it bears on."""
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
