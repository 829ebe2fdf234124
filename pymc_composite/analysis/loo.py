"""Cross-validation that leaves out a whole replicate or cluster, by importance sampling.

Let f_i(θ) be the part of the fitted likelihood that comes from group i. Posterior draws θ_s with
weights w_is ∝ 1 / f_i(θ_s) stand for the posterior without that group, and its score is

    elpd_i = log Σ_s w_is g_i(θ_s).

In ordinary LOO g_i is f_i. Here g_i has no calibration and its clues' weights sum to 1, so that
fits with different weights are scored on one scale. ArviZ smooths the weights, as in Vehtari,
Gelman and Gabry (2017). The part that comes from a group of rows of `cox_partial` is more than
their own terms: see `cox_left_out.py`.

Only one array of draws by groups is held. It starts as log f, and is overwritten a few groups at a
time by log w, which ArviZ's result keeps. The terms of log g are added up as they are computed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats
from scipy.special import logsumexp

from pymc_composite._density import with_chains
from pymc_composite._pymc.bambi import is_bambi, named_columns
from pymc_composite._pymc.symbolic import is_discrete
from pymc_composite._pymc.types import Clusters
from pymc_composite.analysis.cox_left_out import LeftOutTerms
from pymc_composite.analysis.log_likelihood import (
    BLOCK_SIZE,
    Blocks,
    Grouping,
    LikelihoodTerms,
    Observed,
    require_shared_replicates,
    select_observed,
)
from pymc_composite.analysis.marginal_terms import marginal_terms
from pymc_composite.errors import listing
from pymc_composite.model.calibrated import calibration_of
from pymc_composite.model.latent import fitted_fields
from pymc_composite.model.record import (
    CLUSTERS,
    OPEN_FACED,
    constants_of,
    interacting_variables,
    refuse_counts,
    single_fields,
)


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

    For `cox_partial` the score is what the cluster adds to the log partial likelihood, by its own
    events and by its place in the others' risk sets. That needs the `model` too, and a frailty
    within the cluster is refused.

    A field of `vecchia_latent` is not integrated out, and nor are any effects beside it. The score
    is refused if Pareto k is above 0.7 for over a twentieth of the rows, as with large counts.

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
    is_explicit = var_names is not None or isinstance(clusters, Mapping)
    require_shared_replicates(idata, variables, is_explicit=is_explicit)
    terms = LikelihoodTerms(idata, variables, model, progressbar)
    _refuse_single_fields(idata, terms.given_model, variables)
    if clusters is None:
        refuse_counts(idata, [v.name for v in variables])
    if calibration_of(idata) == OPEN_FACED:
        raise ValueError(
            "These draws were corrected after sampling, so no likelihood gives their importance "
            "ratios. Use the draws as they were, or those of `pmc.calibrate`."
        )
    grouping = Grouping(idata, variables, clusters)
    if interacting_variables(idata) & {v.name for v in variables}:
        fitted, scored = _fitted_and_scored(LeftOutTerms(terms, grouping))
    else:
        fitted, scored = marginal_terms(terms, grouping) or _fitted_and_scored(terms)
    table = grouping.tabulate(fitted)
    kept = _groups_with_data(table)
    efficiency = _relative_efficiency(table, kept)

    # The weights take the place of the terms, closed up over any groups that have no data.
    dim = table.dims[-1]
    log_weights = table[..., : len(kept)].assign_coords({dim: table[dim][kept]})
    pareto_k = xr.zeros_like(log_weights.isel(chain=0, draw=0, drop=True))
    log_sums = np.empty((2, len(kept)))
    for part, log_f in _by_groups(table, kept):
        log_w, pareto_k.values[part] = _smoothed_log_weights(log_f, efficiency)
        log_weights.values[..., part] = log_w
        if isinstance(scored, float):
            log_sums[:, part] = _log_sums(log_w, log_f / scored)

    _refuse_telling_fields(idata, pareto_k)
    if terms.given_model is None:
        _refuse_own_effects(idata, pareto_k, "Pass `model=`, so that those are integrated out.")
    elif any(map(is_discrete, terms.model.free_RVs)):
        remedy = "To have those integrated out, sum out the discrete variables with `pm.Mixture`."
        _refuse_own_effects(idata, pareto_k, remedy)

    if not isinstance(scored, float):
        by_draw = log_weights.to_numpy().reshape(-1, len(kept))
        log_sums[:] = -np.inf
        for draws, log_g, _ in grouping.sums(scored):
            log_sums = np.logaddexp(log_sums, _log_sums(by_draw[draws], log_g[:, kept]))
    return _arviz_result(log_sums, log_weights, pareto_k, pointwise)


def _fitted_and_scored(terms: LikelihoodTerms) -> tuple[Blocks, Blocks | float]:
    """Return the terms of log f, and those of log g or else the number c in log g = log f / c."""
    scales = [float(v.pool_weight) for v in terms.variables]
    if not calibration_of(terms.idata) and len(set(scales)) == 1:
        return terms.blocks(), scales[0]
    fitted, plain = terms.blocks(), terms.blocks(calibrated=not calibration_of(terms.idata))
    return fitted, ([x / scale for x, scale in zip(block, scales, strict=True)] for block in plain)


def _groups_with_data(table: xr.DataArray) -> np.ndarray:
    """Find the positions of the groups whose log-likelihood is not 0 at every draw."""
    lowest, highest = table.to_numpy().min(axis=(0, 1)), table.to_numpy().max(axis=(0, 1))
    kept = np.flatnonzero((lowest != 0) | (highest != 0))
    if len(kept) < 2:
        raise ValueError(
            "Leaving out a replicate needs at least two with data. Replicates lie along a clue's "
            "first axis other than its clue axis."
        )
    if not np.isfinite([lowest, highest]).all():
        raise ValueError("The log-likelihood is not finite at some draws. Check the sampler's run.")
    return kept


def _by_groups(table: xr.DataArray, kept: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield a few of the `kept` groups at a time: their places in `kept`, and a copy of them."""
    # Plain arrays, because ArviZ's accessor ties a DataArray into a reference cycle. Every block
    # would then stay in memory until the garbage collector ran.
    step = math.ceil(BLOCK_SIZE / math.prod(table.shape[:2]))
    for start in range(0, len(kept), step):
        part = slice(start, start + step)
        yield part, table.to_numpy()[..., kept[part]]


def _relative_efficiency(table: xr.DataArray, kept: np.ndarray) -> float:
    """Average over the groups the effective sample size of the likelihood, per draw."""
    shares = []
    for _, log_f in _by_groups(table, kept):
        likelihood = np.exp(log_f - log_f.max(axis=(0, 1)))
        shares.append(
            array_stats.ess(likelihood, chain_axis=0, draw_axis=1, method="mean", relative=True)
        )
    return float(np.nanmean(np.concatenate(shares)))


def _smoothed_log_weights(log_f: np.ndarray, efficiency: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute the normalised, Pareto smoothed log weights of some groups, and their Pareto k."""
    # ArviZ refuses a group that no parameter affects. Leaving it out keeps the weights equal.
    varies = np.ptp(log_f, axis=(0, 1)) > 0
    log_weights = np.full(log_f.shape, -np.log(math.prod(log_f.shape[:2])))
    pareto_k = np.zeros(len(varies))
    if varies.any():
        # It takes the log-likelihood, not the log ratios, and puts the draws' axes last.
        smoothed, k = array_stats.psislw(log_f[..., varies], r_eff=efficiency, axis=(0, 1))
        log_weights[..., varies], pareto_k[varies] = np.moveaxis(smoothed, 0, -1), k
    return log_weights, pareto_k


def _log_sums(log_w: np.ndarray, log_g: np.ndarray) -> np.ndarray:
    """Compute log Σ w g and log Σ g over the draws, for each group along the last axis."""
    draws = tuple(range(log_g.ndim - 1))
    return np.stack([logsumexp(log_w + log_g, axis=draws), logsumexp(log_g, axis=draws)])


def _arviz_result(
    log_sums: np.ndarray, log_weights: xr.DataArray, pareto_k: xr.DataArray, pointwise: bool | None
) -> Any:
    """Fill in ArviZ's result, as `az.loo` would from the whole of log g.

    `az.loo` is run on the one group with the highest Pareto k. That leaves to ArviZ the type of
    the result, which differs between its releases, and its threshold and warning about k.
    """
    worst = [int(np.nan_to_num(pareto_k, nan=-np.inf).argmax())]
    stand_in = log_weights[..., worst]
    result = az.loo(
        xr.DataTree.from_dict({"log_likelihood": stand_in.to_dataset(name="replicates")}),
        pointwise=False,
        reff=1.0,  # unused, since the weights are given
        log_weights=stand_in,
        pareto_k=pareto_k[worst],
    )
    pareto_k = pareto_k.rename("replicates")
    elpd_i = pareto_k.copy(data=log_sums[0])
    in_sample = pareto_k.copy(data=log_sums[1] - np.log(result.n_samples))
    elpd, se, p, _ = elpd_i.azstats.loo_summary(in_sample - elpd_i)
    if az.rcParams["stats.ic_pointwise"] if pointwise is None else pointwise:
        result = replace(result, elpd_i=elpd_i, pareto_k=pareto_k)
    count = np.int64(elpd_i.size)
    return replace(result, elpd=elpd, se=se, p=p, n_data_points=count, log_weights=log_weights)


def _refuse_single_fields(idata: xr.DataTree, model: Any, variables: Sequence[Observed]) -> None:
    known = single_fields(idata) | (single_fields(model) if isinstance(model, pm.Model) else set())
    if fields := [v.name for v in variables if v.name in known]:
        raise ValueError(
            f"{listing(fields)} is one field, so it has no replicate to leave out: each site's "
            "value also enters its neighbours' terms. Fit it with some sites set to NaN, and score "
            "those with `pmc.krige`."
        )


def _refuse_telling_fields(idata: xr.DataTree, pareto_k: xr.DataArray) -> None:
    """Refuse a latent field that follows the data too closely for importance sampling to undo."""
    high, count = int((pareto_k > 0.7).sum()), pareto_k.size
    if (fields := fitted_fields(idata)) and high > count / 20:
        raise ValueError(
            f"Pareto k is above 0.7 for {high} of the {count} left out, since the latent field "
            f"{listing(fields)} gives their data away. The score would be too good. Fit the model "
            "without some sites, and score those with `pmc.krige`."
        )


def _refuse_own_effects(idata: xr.DataTree, pareto_k: xr.DataArray, remedy: str) -> None:
    """Refuse a fit that seems to have an effect for each cluster, not integrated out."""
    posterior, count = idata["posterior"].data_vars, pareto_k.size
    effects = [name for name, draws in posterior.items() if count <= draws[0, 0].size]
    if effects and (high := int((pareto_k > 0.7).sum())) > count / 5:
        raise ValueError(
            f"Pareto k is above 0.7 for {high} of {count} clusters, and {listing(effects)} may "
            f"hold an effect for each, which its own data would give away. {remedy}"
        )


def _recorded_clusters(idata: xr.DataTree, variables: Sequence[Observed]) -> dict | None:
    """Read the clusters that a calibration recorded in the fit, if it did."""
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
