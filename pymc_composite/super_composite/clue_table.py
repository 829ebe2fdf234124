"""The table of log-likelihoods that `learn_weights`, `pool` and `explain` take, from a fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from arviz_stats.base import array_stats
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from pymc_composite._support.labels import as_index
from pymc_composite.clues.axes import by_replicate_and_clue
from pymc_composite.diagnostics import replicate_log_likelihood
from pymc_composite.distributions.calibrated import calibration_of
from pymc_composite.distributions.same_data import require_same_data
from pymc_composite.engine import at_each_draw, evaluate_draws, with_chains
from pymc_composite.errors import listing, warn
from pymc_composite.super_composite.fitted import FittedTraining
from pymc_composite.super_composite.likelihoods import log_likelihoods
from pymc_composite.super_composite.mixture import mixture_terms
from pymc_composite.super_composite.new_data import NewData

_BATCHES = 16
_MAX_PARETO_K = 0.7


@with_chains
def clue_log_likelihood(
    idata: xr.DataTree,
    observations: Mapping[str, ArrayLike] | pd.DataFrame | xr.Dataset | None = None,
    model: pm.Model | None = None,
    *,
    name: str | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Give the log of each clue's likelihood under each hypothesis, averaged over the draws of ψ.

    Parameters
    ----------
    idata : DataTree
        Posterior draws of a `SuperCompositeEvidence` with ``per_replicate=True``.
    observations : mapping or DataFrame, optional
        New cases, as for `predict`. By default the training cases are scored, each as if it had
        been left out, which is what `learn_weights` needs.
    model, name, progressbar : optional
        As for `predict`.

    Returns
    -------
    DataArray
        Dims ``(case, clue, hypothesis)``, with NaN where a clue is missing. The attributes
        ``median_mcse`` and ``max_mcse`` sum up the entries' Monte Carlo errors. Training cases have
        the coordinate ``pareto_k``.

    Warns
    -----
    CompositeWarning
        If a training case sways ψ so much that its left-out score is rough.

    Examples
    --------
    >>> labels = np.arange(40) % 2
    >>> z = np.random.default_rng(0).normal(labels)
    >>> def clues(theta):
    ...     return pmc.Clue("z", pm.Normal.dist(pm.Normal("mean", shape=2)[theta]), z)
    >>> with pm.Model():
    ...     _ = pmc.SuperCompositeEvidence(
    ...         "kind", clues, [0, 1], per_replicate=True, observed=labels, progressbar=False
    ...     )
    ...     idata = pm.sample(random_seed=0, quiet=True)
    ...     pmc.clue_log_likelihood(idata, progressbar=False).shape
    (40, 1, 2)
    """
    fit = FittedTraining.of(idata, model, name)
    training, problem = fit.training, fit.training.problem
    new = None if observations is None else NewData.read(observations, problem, training.clues)
    graph, by_case = log_likelihoods(problem, fit.inputs, training.clues, new), {}
    count = idata["posterior"].sizes["chain"] * idata["posterior"].sizes["draw"]
    log_weights, groups = np.full((count, 1, 1), -np.log(count)), np.zeros(len(problem.clues), int)
    if new is None:
        require_same_data(idata, fit.model)
        log_weights, groups, by_case["pareto_k"] = _left_out(idata, fit, graph, progressbar)

    batches = min(_BATCHES, count)
    sums: list = [-np.inf] * batches
    for i, (values,) in enumerate(
        at_each_draw(idata, fit.model, fit.by_variable, [graph], progressbar)
    ):
        at = i * batches // count
        with np.errstate(invalid="ignore"):
            sums[at] = np.logaddexp(sums[at], values + log_weights[i][:, groups])
    table = np.where(_present(fit, new), logsumexp(sums, axis=0), np.nan)
    with np.errstate(invalid="ignore"):
        errors = (
            np.exp(np.array(sums) - table).std(axis=0, ddof=1)[np.isfinite(table)] * batches**0.5
        )

    labels = (training.replicates if new is None else new.replicates).labels
    coords: dict[str, Any] = {k: ("case", x) for k, x in by_case.items()}
    coords |= {"clue": as_index(problem.clues.labels), "hypothesis": as_index(problem.labels)}
    coords |= {} if labels is None else {"case": as_index(labels)}
    attrs = {"median_mcse": np.median(errors), "max_mcse": errors.max()} if errors.size else {}
    return xr.DataArray(
        np.moveaxis(table, 0, -1), coords, ("case", "clue", "hypothesis"), "log_likelihood", attrs
    )


def _left_out(
    idata: xr.DataTree, fit: FittedTraining, graph: Any, progressbar: bool
) -> tuple[np.ndarray, ...]:
    """Give log weights by (draw, case, group), each clue's group, and each case's Pareto k.

    To score a clue, only the terms that bear on its own parameters need to be left out.
    """
    training = fit.training
    if calibration_of(idata):
        groups = np.zeros(len(training.problem.clues), dtype=int)
        options = {"var_names": fit.name, "model": fit.model, "progressbar": progressbar}
        fitted = replicate_log_likelihood(idata, **options).to_numpy()[..., None]
    else:
        groups, weights = training.independent_groups, pt.as_tensor(training.weights.values)
        class_prior = training.problem.outside.given(training.class_prior, fit.inputs)
        terms = pt.switch(
            weights > 0, weights * mixture_terms(graph, class_prior, training.allowed), 0
        )
        by_group = terms @ np.eye(groups.max() + 1)[groups]
        (fitted,) = evaluate_draws(idata, fit.model, fit.by_variable, [by_group], progressbar)
    fitted = fitted.reshape(-1, *fitted.shape[2:])
    log_weights, k = np.full(fitted.shape, -np.log(len(fitted))), np.zeros(fitted.shape[1:])
    if (varies := np.ptp(fitted, axis=0) > 1e-9).any():
        smoothed, k[varies] = array_stats.psislw(fitted[:, varies].T, axis=-1)
        log_weights[:, varies] = smoothed.T
    if (rough := np.flatnonzero(k.max(axis=1) > _MAX_PARETO_K)).size:
        labels = training.replicates.labels
        warn(
            f"Pareto k is up to {k.max():.2f}, above {_MAX_PARETO_K}, for case "
            f"{listing(rough if labels is None else labels[rough])}. Such a case sways ψ, so its "
            "left-out score is rough, and too high. Check it, or tighten the prior."
        )
    return log_weights, groups, k.max(axis=1)


def _present(fit: FittedTraining, new: NewData | None) -> np.ndarray:
    """Flag, by case and clue, where there is anything to score."""
    replicates = fit.training.replicates if new is None else new.replicates
    present = np.zeros((replicates.count, len(fit.training.problem.clues)), dtype=bool)
    for clue in fit.training.clues:
        flags = clue.present
        if new is not None:
            values = new.observed[clue.name]
            flags = ~np.isnan(values).any(axis=tuple(range(flags.ndim, values.ndim)))
        present[:, fit.training.problem.clues.spans[clue.name]] = (
            by_replicate_and_clue(flags, clue.clue_axis) > 0
        )
    return present
