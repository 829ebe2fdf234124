"""Class probabilities for new replicates."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_composite._data.memory import require_memory
from pymc_composite._density import with_chains
from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite._pymc.types import TensorLike
from pymc_composite.hypotheses.joint.summary import own_labels
from pymc_composite.hypotheses.replicates.case_reader import Cases
from pymc_composite.hypotheses.replicates.classes import prior_by_replicate
from pymc_composite.hypotheses.replicates.fitted import FittedTraining
from pymc_composite.hypotheses.replicates.new_data import NewData
from pymc_composite.hypotheses.replicates.scoring import NewScores
from pymc_composite.pooling.arrays import log_posterior, pooled_log_likelihood
from pymc_composite.pooling.learned_weights import is_learned
from pymc_composite.pooling.null import choose_null
from pymc_composite.pooling.tensors import symbolic_log_prior
from pymc_composite.pooling.weights import Weights, resolve_weights


@with_chains
def predict(
    idata: xr.DataTree,
    observations: Cases,
    model: pm.Model | None = None,
    *,
    weights: Weights = None,
    normalize: bool | None = None,
    name: str | None = None,
    prior: TensorLike | Mapping[Any, TensorLike] | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Compute the class probabilities of new replicates, at every draw of ψ.

    Parameters
    ----------
    idata : DataTree
        Posterior draws of a `SuperCompositeEvidence` with ``per_replicate=True``.
    observations : table, mapping or Series
        The new cases, with an entry for each clue or each of its members, and for each covariate.
        A Series, or a mapping of single values, is one case. A test that is NaN or None drops out,
        and such a covariate is averaged over its training values. Covariates are known by name:
        that of a `pm.Data`, or of ``pt.as_tensor(x, name=...)``.
    model : Model, optional
        A model with the same clues, by default the enclosing one. It may be built on the training
        data or on the new cases alone, with no labels. It is not changed.
    weights, normalize : optional
        As for `pool`, such as those of `learn_weights`. By default they are the model's.
    name : str, optional
        The `SuperCompositeEvidence`, if the model has several.
    prior : optional
        Class probabilities for the new cases. By default they are the model's own `prior`, or the
        prevalence that the fit learned, or those that `weights` were learned under, or else the
        shares of the training labels.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    DataArray
        Dims ``(chain, draw, replicate, hypothesis)``, under the model's names for them. The mean
        over chains and draws is the prediction, which `hypothesis_summary` gives with its error.

    Examples
    --------
    >>> z = [-1.2, -0.8, -1.1, 0.9, 1.3, 1.0]
    >>> def clues(theta):
    ...     return pmc.Clue("z", pm.Normal.dist(theta, pm.HalfNormal("sigma")), z)
    >>> with pm.Model():
    ...     _ = pmc.SuperCompositeEvidence(
    ...         "sign", clues, {"-": -1.0, "+": 1.0}, per_replicate=True, observed=list("---+++")
    ...     )
    ...     idata = pm.sample(random_seed=0, quiet=True)
    ...     new = pmc.predict(idata, {"z": [0.0, 2.0]}, progressbar=False)
    >>> new.mean(["chain", "draw"]).values.round(1)
    array([[0.5, 0.5],
           [0. , 1. ]])
    """
    fit = FittedTraining.of(idata, model, name)
    problem, name, model = fit.training.problem, fit.name, fit.model
    pooling, null = fit.default_weights, problem.null
    if weights is not None:
        null = choose_null(
            None if is_learned(weights) else problem.labels[null], problem.labels, weights
        )
        pooling = resolve_weights(weights, problem.clues, problem.labels, null, normalize=normalize)
    model_prior = fit.declared_prior if prior is None else None
    new = fit.read(observations, fit.clues_with(pooling), model_prior)
    other_prior: Any = _given_prior(prior, fit, new) if prior is not None else None
    if prior is None and model_prior is None:
        other_prior = fit.fitted_log_prior(weights)

    shape = fit.count, new.replicates.count, len(problem.labels)
    require_memory(shape, "The result", "Thin the draws, or pass fewer cases.")
    values = np.empty(shape)
    for i, (table, log_prior) in enumerate(
        NewScores(fit, new, model_prior).at_each_draw(progressbar)
    ):
        pooled = pooled_log_likelihood(table, pooling, null, problem.clues.labels, problem.labels)
        values[i] = np.exp(
            log_posterior(pooled, other_prior[i] if log_prior is None else log_prior)
        )
    fitted = idata["posterior"][f"{name}_probability"]
    rows, labels = model.named_vars_to_dims[f"{name}_probability"][0], new.replicates.labels
    coords = {dim: fitted[dim].to_numpy() for dim in ("chain", "draw")}
    coords[rows] = (
        np.arange(new.replicates.count) if labels is None else labels.to_flat_index().rename(None)
    )
    coords[f"{name}_hypothesis"] = own_labels(idata, fitted[f"{name}_hypothesis"]).rename(None)
    by_chain = values.reshape(fitted.sizes["chain"], -1, *shape[1:])
    return xr.DataArray(
        by_chain, coords, list(coords), name=f"{name}_probability", attrs={"null_position": null}
    )


def _given_prior(prior: Any, fit: FittedTraining, new: NewData) -> np.ndarray:
    """Evaluate the argument `prior`, which may hold the model's variables, at each draw."""
    problem = fit.training.problem
    graph = prior_by_replicate(
        symbolic_log_prior(prior, problem.labels, fit.model), prior, new.replicates
    )
    if (fixed := fixed_value(graph)) is not None:
        return np.broadcast_to(fixed, (fit.count, *fixed.shape))
    graph = problem.outside.given(graph, fit.inputs)
    return np.array([np.array(values) for (values,) in fit.at_each_draw([graph], False)])
