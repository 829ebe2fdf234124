"""The table of log-likelihoods that `learn_weights`, `pool` and `explain` take, from a fit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from arviz_stats.base import array_stats
from scipy.special import logsumexp

from pymc_composite._data.tables import as_index
from pymc_composite._density import evaluate_draws, with_chains
from pymc_composite.analysis.log_likelihood import replicate_log_likelihood
from pymc_composite.errors import listing, warn
from pymc_composite.hypotheses.replicates.case_reader import Cases
from pymc_composite.hypotheses.replicates.classes import Replicates
from pymc_composite.hypotheses.replicates.fitted import FittedTraining
from pymc_composite.hypotheses.replicates.mixture import clue_terms, label_terms, log_likelihoods
from pymc_composite.hypotheses.replicates.scoring import NewScores
from pymc_composite.model.calibrated import calibration_of
from pymc_composite.model.same_data import require_same_data

# For each draw, log-likelihoods by (case, clue, hypothesis), and the model's own log prior, if any.
type Draws = Iterator[tuple[np.ndarray, np.ndarray | None]]

_BATCHES = 16
_MAX_PARETO_K = 0.7


@with_chains
def clue_log_likelihood(
    idata: xr.DataTree,
    observations: Cases | None = None,
    model: pm.Model | None = None,
    *,
    name: str | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Compute each clue's log-likelihood under each hypothesis, with ψ averaged out.

    Parameters
    ----------
    idata : DataTree
        Posterior draws of a `SuperCompositeEvidence` with ``per_replicate=True``.
    observations : table, mapping or Series, optional
        New cases, as for `predict`. By default the training cases are scored, each as if it had
        been left out, which is what `learn_weights` needs.
    model, name, progressbar : optional
        As for `predict`.

    Returns
    -------
    DataArray
        Dims ``(case, clue, hypothesis)``, with NaN where a clue is missing. The attributes
        ``median_mcse`` and ``max_mcse`` sum up the entries' Monte Carlo errors. The coordinate
        ``prior`` takes the class prior on to `learn_weights`, `pool` and `explain`. Training cases
        also have ``pareto_k``.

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
    problem, count = fit.training.problem, fit.count
    coords: dict[str, Any] = {}
    if observations is None:
        require_same_data(idata, fit.model)
        log_weights, groups, pareto_k = _left_out(fit, progressbar)
        replicates, draws = fit.training.replicates, _training_cases(fit, progressbar)
        coords["pareto_k"] = "case", pareto_k
    else:
        log_weights, groups = np.full((count, 1, 1), -np.log(count)), [0] * len(problem.clues)
        replicates, draws = _new_cases(fit, observations, progressbar)

    batches = min(_BATCHES, count)
    sums: list = [-np.inf] * batches
    prior: Any = 0.0
    for i, (values, log_prior) in enumerate(draws):
        at = i * batches // count
        with np.errstate(invalid="ignore"):
            sums[at] = np.logaddexp(sums[at], values + log_weights[i][:, groups, None])
        prior += np.nan if log_prior is None else np.exp(log_prior) / count
    with np.errstate(invalid="ignore"):
        table = logsumexp(sums, axis=0)
        errors = (
            np.exp(np.array(sums) - table).std(axis=0, ddof=1)[np.isfinite(table)] * batches**0.5
        )

    labels, coords["prior"] = replicates.labels, _prior_coordinate(fit, prior)
    coords |= {"clue": as_index(problem.clues.labels), "hypothesis": as_index(problem.labels)}
    coords |= {} if labels is None else {"case": as_index(labels)}
    attrs = {"median_mcse": np.median(errors), "max_mcse": errors.max()} if errors.size else {}
    return xr.DataArray(table, coords, ("case", "clue", "hypothesis"), "log_likelihood", attrs)


def _training_cases(fit: FittedTraining, progressbar: bool) -> Draws:
    training = fit.training
    graphs = [log_likelihoods(training.problem, fit.inputs, training.clues).transpose(1, 2, 0)]
    graphs += [] if fit.declared_prior is None else [training.log_prior_at(fit.inputs)]
    for table, *log_prior in fit.at_each_draw(graphs, progressbar):
        yield np.where(training.present[..., None], table, np.nan), next(iter(log_prior), None)


def _new_cases(fit: FittedTraining, cases: Cases, progressbar: bool) -> tuple[Replicates, Draws]:
    model_prior = fit.declared_prior
    try:
        new = fit.read(cases, fit.training.clues, model_prior)
        if model_prior is not None:
            new.for_prior(model_prior)
    except ValueError:  # the clues can be scored though the prior's covariates are not given
        new, model_prior = fit.read(cases, fit.training.clues, None), None
    return new.replicates, NewScores(fit, new, model_prior).at_each_draw(progressbar)


def _prior_coordinate(fit: FittedTraining, declared: Any) -> xr.Variable:
    """Average the class prior. Where it is unknown it is NaN, and a pool then asks for one."""
    unknown = np.full(len(fit.training.problem.labels), np.nan)
    if fit.declared_prior is None:
        try:
            prior = np.exp(fit.fitted_log_prior()).mean(axis=0)
        except ValueError:
            prior = unknown
    elif np.ndim(declared) == 0:
        prior = unknown
    else:
        prior = declared.reshape(-1, len(unknown))[0] if fit.declared_prior.ndim == 1 else declared
    source = "labels" if fit.has_prior_from_labels else "model"
    return xr.Variable(("case", "hypothesis")[-prior.ndim :], prior, {"source": source})


def _left_out(fit: FittedTraining, progressbar: bool) -> tuple[Any, ...]:
    """Compute log weights by (draw, case, group), each clue's group, and each case's Pareto k.

    To score a clue, only the terms that bear on its own parameters need to be left out.
    """
    training, plan, idata = fit.training, fit.plan, fit.idata
    if calibration_of(idata) or plan.tempering or plan.joint:
        groups = np.zeros(len(training.problem.clues), dtype=int)
        options = {"var_names": fit.name, "model": fit.model, "progressbar": progressbar}
        fitted = replicate_log_likelihood(idata, **options).to_numpy()[..., None]
    else:
        groups, weights = training.independent_groups, pt.as_tensor(plan.weights.values)
        table = log_likelihoods(training.problem, fit.inputs, training.clues)
        shared = training.log_prior_at(fit.inputs), training.allowed, training.present, weights
        terms = clue_terms(table, *shared, joint=False) + label_terms(*shared)
        graphs = [pt.switch(weights > 0, weights * terms, 0) @ np.eye(groups.max() + 1)[groups]]
        (fitted,) = evaluate_draws(idata, fit.model, fit.read_by(graphs), graphs, progressbar)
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
