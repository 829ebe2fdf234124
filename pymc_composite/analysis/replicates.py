"""Log-likelihoods per replicate, and cross-validation that leaves out whole replicates."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_composite._data.labels import Rows, group_codes, membership
from pymc_composite._data.stored_labels import storable_labels
from pymc_composite._density import with_chains
from pymc_composite._pymc.bambi import is_bambi, named_columns, pymc_model
from pymc_composite._pymc.symbolic import is_discrete
from pymc_composite._pymc.types import Clusters
from pymc_composite.analysis.own_effects import integrated_terms
from pymc_composite.analysis.terms import Observed, select_observed, summed_terms
from pymc_composite.errors import listing
from pymc_composite.model.axes import replicate_axis
from pymc_composite.model.calibrated import calibration_of
from pymc_composite.model.record import (
    CLUSTERS,
    OPEN_FACED,
    constants_of,
    refuse_counts,
    single_fields,
)

_SAMPLE_DIMS = ["chain", "draw"]


@with_chains
def replicate_log_likelihood(
    idata: xr.DataTree,
    *,
    weighted: bool = True,
    var_names: str | Sequence[str] | None = None,
    model: pm.Model | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Compute the log-likelihood of each replicate, summed over its clues, at every draw.

    The result is not added to `idata`: beside the clues' own terms, ArviZ would count it twice.

    Parameters
    ----------
    idata : DataTree
        Posterior draws.
    weighted : bool, default True
        True gives the likelihood that was fitted. False gives every clue weight 1.
    var_names : str or sequence of str, optional
        Pools or observed variables that share their replicates. Needed only if the model has
        several whose `dims` do not say so.
    model : Model, optional
        Needed, here or as the enclosing model, unless `idata` has a ``log_likelihood`` group.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    DataArray
        Dims ``(chain, draw, replicate)``, the last under the clues' own name for it. It is called
        ``weighted_log_likelihood`` or ``unweighted_log_likelihood``.

    Examples
    --------
    >>> counts = np.random.default_rng(0).poisson(4, size=(30, 2))
    >>> with pm.Model(coords={"visit": ["first", "second"]}) as model:
    ...     dist = pm.Poisson.dist(pm.Exponential("rate", 0.1))
    ...     visits = pmc.Clue("visits", dist, counts, dims=("patient", "visit"), clue_axis=1)
    ...     _ = pmc.CompositePotential("pool", visits)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    >>> pmc.replicate_log_likelihood(idata, model=model, progressbar=False).dims
    ('chain', 'draw', 'patient')
    """
    variables = _sharing_replicates(idata, var_names)
    terms = summed_terms(
        idata, variables, "replicate", weighted=weighted, model=model, progressbar=progressbar
    )
    name = "weighted_log_likelihood" if weighted else "unweighted_log_likelihood"
    return _total(idata, variables, terms).rename(name)


@with_chains
def loo(
    idata: xr.DataTree,
    *,
    clusters: Clusters = None,
    pointwise: bool | None = None,
    var_names: str | Sequence[str] | None = None,
    model: pm.Model | None = None,
    progressbar: bool = True,
) -> Any:
    """Estimate predictive accuracy, leaving out a whole replicate or cluster at a time.

    Leaving out a single clue, as `az.loo` would, lets the replicate's other clues give it away.
    The importance ratios come from the likelihood that was fitted, but each replicate is scored
    with the weights rescaled to sum to 1 and no calibration, so that any fits can be compared.

    Random effects that lie within the cluster that is left out are integrated over their prior, so
    the score is that of a new cluster. That needs the `model`.

    Parameters
    ----------
    idata : DataTree
        Posterior draws. It is not changed.
    clusters : sequence, Series or mapping, optional
        Leave out whole clusters, given as for `godambe`. By default they are those of any
        calibration, and otherwise each replicate is one.
    pointwise : bool, optional
        Keep each replicate's score and Pareto k. The default is ArviZ's.
    var_names, model, progressbar : optional
        As for `replicate_log_likelihood`.

    Returns
    -------
    ELPDData
        ArviZ's result, which `az.compare` accepts. Replicates with no data are left out of it.

    References
    ----------
    Vehtari, Gelman and Gabry (2017). Practical Bayesian model evaluation using leave-one-out
    cross-validation and WAIC. Statistics and Computing 27, 1413-1432.

    Examples
    --------
    >>> counts = np.random.default_rng(0).poisson(4, size=(30, 2))
    >>> with pm.Model(coords={"visit": ["first", "second"]}) as model:
    ...     dist = pm.Poisson.dist(pm.Exponential("rate", 0.1))
    ...     visits = pmc.Clue("visits", dist, counts, dims=("patient", "visit"), clue_axis=1)
    ...     _ = pmc.CompositePotential("pool", visits)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    >>> int(pmc.loo(idata, model=model, progressbar=False).n_data_points)
    30
    """
    clusters = named_columns(model, clusters) if is_bambi(model) else clusters
    variables = select_observed(idata, var_names)
    clusters = _recorded_clusters(idata, variables) if clusters is None else clusters
    variables = _sharing_replicates(idata, var_names, labelled=isinstance(clusters, Mapping))
    model = model or pm.Model.get_context(error_if_none=False)
    _refuse_single_fields(idata, model, variables)
    if clusters is None:
        refuse_counts(idata, [v.name for v in variables])
    total = partial(
        _total if clusters is None else partial(_by_cluster, clusters), idata, variables
    )
    if calibration_of(idata) == OPEN_FACED:
        raise ValueError(
            "These draws were corrected after sampling, so no likelihood gives their importance "
            "ratios. Use the draws as they were, or those of `pmc.calibrate`."
        )
    read = partial(
        summed_terms,
        idata,
        variables,
        "replicate",
        weighted=True,
        model=model,
        progressbar=progressbar,
    )
    codes = partial(_cluster_codes, clusters, idata, variables)
    if model is not None and (
        terms := integrated_terms(idata, model, variables, codes, progressbar)
    ):
        fitted, scores = map(total, terms)
    else:
        fitted = total(own := read())
        own = read(calibrated=False) if calibration_of(idata) else own
        scores = total([term / v.pool_weight for term, v in zip(own, variables, strict=True)])
    has_data = {fitted.dims[-1]: (scores != 0).any(_SAMPLE_DIMS).to_numpy()}
    fitted, scores = fitted.isel(has_data), scores.isel(has_data)
    if fitted.shape[-1] < 2:
        raise ValueError(
            "Leaving out a replicate needs at least two with data. Replicates lie along a clue's "
            "first axis other than its clue axis."
        )
    if not np.isfinite(fitted).all():
        raise ValueError("The log-likelihood is not finite at some draws. Check the sampler's run.")

    efficiency = _relative_efficiency(fitted)
    log_weights, pareto_k = _smoothed_ratios(fitted, efficiency)
    if model is None:
        _refuse_own_effects(idata, pareto_k, "Pass `model=`, so that those are integrated out.")
    elif any(map(is_discrete, pymc_model(model).free_RVs)):
        remedy = "To have those integrated out, sum out the discrete variables with `pm.Mixture`."
        _refuse_own_effects(idata, pareto_k, remedy)
    scored = xr.DataTree.from_dict({"log_likelihood": scores.to_dataset(name="replicates")})
    return az.loo(
        scored, pointwise=pointwise, reff=efficiency, log_weights=log_weights, pareto_k=pareto_k
    )


def _refuse_single_fields(idata: xr.DataTree, model: Any, variables: Sequence[Observed]) -> None:
    known = single_fields(idata) | (single_fields(model) if isinstance(model, pm.Model) else set())
    if fields := [v.name for v in variables if v.name in known]:
        raise ValueError(
            f"{listing(fields)} is one field, so it has no replicate to leave out: each site's "
            "value also enters its neighbours' terms. Fit it with some sites set to NaN, and score "
            "those with `pmc.krige`."
        )


def _refuse_own_effects(idata: xr.DataTree, pareto_k: xr.DataArray, remedy: str) -> None:
    """Refuse draws that show the signs of an effect for each cluster, left as it was sampled."""
    posterior, count = idata["posterior"].data_vars, pareto_k.size
    effects = [name for name, draws in posterior.items() if count <= draws[0, 0].size]
    if effects and (high := int((pareto_k > 0.7).sum())) > count / 5:
        raise ValueError(
            f"Pareto k is above 0.7 for {high} of {count} clusters, and {listing(effects)} may "
            f"hold an effect for each, which its own data would give away. {remedy}"
        )


def _relative_efficiency(fitted: xr.DataArray) -> float:
    likelihood: Any = np.exp(fitted - fitted.max(_SAMPLE_DIMS))
    return float(likelihood.azstats.ess(method="mean", relative=True).mean())


def _smoothed_ratios(fitted: xr.DataArray, efficiency: float) -> tuple[xr.DataArray, xr.DataArray]:
    # ArviZ refuses a replicate that no parameter affects. Leaving it out changes nothing.
    varies = (fitted.max(_SAMPLE_DIMS) > fitted.min(_SAMPLE_DIMS)).to_numpy()
    log_weights = xr.full_like(fitted, -np.log(fitted[..., 0].size))
    pareto_k = xr.zeros_like(fitted.isel(chain=0, draw=0, drop=True))
    smoothed, k = fitted[..., varies].azstats.psislw(r_eff=efficiency, dim=_SAMPLE_DIMS)
    log_weights.values[..., varies] = smoothed.transpose(*fitted.dims)
    pareto_k.values[varies] = k
    return log_weights, pareto_k


def _sharing_replicates(
    idata: xr.DataTree, var_names: str | Sequence[str] | None, labelled: bool = False
) -> list[Observed]:
    variables = select_observed(idata, var_names)
    for variable in variables:
        _refuse_scattered_cells(idata, variable.name, alone=len(variables) == 1)
    pools = dict.fromkeys(v.pool for v in variables)
    dims = {_replicate_dim(idata, v) for v in variables}
    if var_names is None and not labelled and len(pools) > 1 and (len(dims) > 1 or None in dims):
        raise ValueError(
            f"It is not clear whether {listing(pools)} share their replicates. Choose one with "
            "`var_names`. If they do share them, list them all there, or give them the same dims."
        )
    return variables


def _refuse_scattered_cells(idata: xr.DataTree, name: str, *, alone: bool) -> None:
    """Refuse what is left of a variable whose gaps PyMC imputes, if it has lost its rows."""
    whole, posterior = name.removesuffix("_observed"), idata["posterior"]
    if whole == name or not {whole, f"{whole}_unobserved"} & set(posterior):
        return
    kept = idata["observed_data"][name].ndim
    if not (alone and whole in posterior and posterior[whole].ndim == 2 + kept):
        raise ValueError(
            f"PyMC imputes the missing values of {whole!r}, and keeps the others as one list, in "
            "which the replicates cannot be told apart. Declare it as a `Clue`, whose missing "
            "terms drop out."
        )


def _replicate_dim(idata: xr.DataTree, variable: Observed) -> str | None:
    """Give the name that the user gave to the replicate axis, if any."""
    dims = idata["observed_data"][variable.name].dims
    axis = replicate_axis(len(dims), variable.clue_axis)
    if axis is None or str(dims[axis]).startswith(f"{variable.name}_dim_"):
        return None
    return str(dims[axis])


def _total(
    idata: xr.DataTree, variables: Sequence[Observed], terms: Sequence[np.ndarray]
) -> xr.DataArray:
    counts = {v.name: term.shape[-1] for v, term in zip(variables, terms, strict=True)}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"The variables have different numbers of replicates: {counts}. Give each the same "
            "rows, with NaN where it is missing, or choose among them with `var_names`."
        )
    total = np.sum(terms, axis=0)
    coords = {dim: idata["posterior"][dim].to_numpy() for dim in _SAMPLE_DIMS}
    dim = next(filter(None, (_replicate_dim(idata, v) for v in variables)), None)
    if dim is not None and idata["observed_data"].sizes[dim] == total.shape[-1]:
        coords[dim] = idata["observed_data"][dim].to_numpy()
    else:
        coords["replicate"] = np.arange(total.shape[-1])
    return xr.DataArray(total, coords=coords, dims=list(coords))


def _recorded_clusters(idata: xr.DataTree, variables: Sequence[Observed]) -> dict | None:
    constants = constants_of(idata)
    if any(CLUSTERS + v.name not in constants for v in variables):
        return None
    recorded = {v.name: constants[CLUSTERS + v.name].to_numpy() for v in variables}
    if any(codes.ndim > 1 for codes in recorded.values()):
        raise ValueError(
            "The calibration has crossed clusters, and only one grouping can be left out at a "
            "time. Pass the one whose new groups you want to predict as `clusters`."
        )
    return recorded


def _by_cluster(
    clusters: Any, idata: xr.DataTree, variables: Sequence[Observed], terms: Sequence[np.ndarray]
) -> xr.DataArray:
    codes, labels = _cluster_codes(clusters, idata, variables, [term.shape[-1] for term in terms])
    joined = np.concatenate(terms, axis=-1)
    sums = joined.reshape(-1, len(codes)) @ membership(codes).T
    coords = {dim: idata["posterior"][dim].to_numpy() for dim in _SAMPLE_DIMS}
    coords["cluster"] = storable_labels(labels)
    return xr.DataArray(sums.reshape(*joined.shape[:2], -1), coords, list(coords))


def _cluster_codes(
    clusters: Any, idata: xr.DataTree, variables: Sequence[Observed], counts: Sequence[int]
) -> tuple[np.ndarray, pd.Index]:
    """Give the cluster of every replicate of each variable in turn, and the clusters' labels."""
    if clusters is None:
        return np.concatenate([np.arange(count) for count in counts]), pd.RangeIndex(max(counts))
    columns = []
    for v, count in zip(variables, counts, strict=True):
        if isinstance(clusters, Mapping) and v.name not in clusters:
            raise ValueError(f"As a mapping, `clusters` needs the key {v.name!r}.")
        dim = _replicate_dim(idata, v)
        rows = Rows(count, f"replicates of {v.name!r}", idata["observed_data"].indexes.get(dim))
        given = clusters[v.name] if isinstance(clusters, Mapping) else clusters
        columns.append(rows.take(given, "`clusters`"))
    return group_codes(columns, "`clusters`")
