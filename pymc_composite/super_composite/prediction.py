"""Class probabilities for new replicates."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike

from pymc_composite._support.types import TensorLike
from pymc_composite.engine import evaluate_draws, with_chains
from pymc_composite.pooling import symbolic_log_prior
from pymc_composite.super_composite.classes import prior_by_replicate
from pymc_composite.super_composite.fitted import FittedTraining
from pymc_composite.super_composite.likelihoods import log_likelihoods
from pymc_composite.super_composite.mixture import class_probabilities
from pymc_composite.super_composite.new_data import NewData
from pymc_composite.super_composite.summary import own_labels
from pymc_composite.weights import Weights, choose_null, is_learned, resolve_weights


@with_chains
def predict(
    idata: xr.DataTree,
    observations: Mapping[str, ArrayLike] | pd.DataFrame | xr.Dataset,
    model: pm.Model | None = None,
    *,
    weights: Weights = None,
    normalize: bool | None = None,
    name: str | None = None,
    prior: TensorLike | Mapping[Any, TensorLike] | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Give the class probabilities of new replicates, at every draw of ψ.

    Parameters
    ----------
    idata : DataTree
        Posterior draws of a `SuperCompositeEvidence` with ``per_replicate=True``.
    observations : mapping or DataFrame
        New observations by clue name, or a table with a column for each clue or member,
        with NaN where missing. A conditional clue follows the new
        observations of the clue that it is conditional on. Any other feature or covariate must
        be a `pm.Data` of the model, and is given here under its name.
    model : Model, optional
        The model that was sampled, by default the enclosing one. It is not changed.
    weights, normalize : optional
        As for `pool`, such as those of `learn_weights`. By default they are the model's.
    name : str, optional
        The `SuperCompositeEvidence`, if the model has several.
    prior : optional
        Class probabilities for the new replicates, in place of the model's.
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
    ...         "sign", clues, {"-": -1.0, "+": 1.0}, per_replicate=True, progressbar=False
    ...     )
    ...     idata = pm.sample(random_seed=0, quiet=True)
    ...     new = pmc.predict(idata, {"z": [0.0, 2.0]}, progressbar=False)
    >>> new.mean(["chain", "draw"]).values.round(1)
    array([[0.5, 0.5],
           [0. , 1. ]])
    """
    fit = FittedTraining.of(idata, model, name)
    training, problem, name, model = fit.training, fit.training.problem, fit.name, fit.model
    pooling, current, null = problem.live_weights(), problem.weights.current, problem.null
    if weights is not None:
        null = choose_null(
            None if is_learned(weights) else problem.labels[null], problem.labels, weights
        )
        pooling = current = resolve_weights(
            weights, problem.clues, problem.labels, null, normalize=normalize
        )
    new = NewData.read(observations, problem, fit.clues_with(current))
    log_prior = (
        new.for_prior(training.log_prior)
        if prior is None
        else symbolic_log_prior(prior, problem.labels, model)
    )
    log_prior = problem.outside.given(
        prior_by_replicate(log_prior, prior, new.replicates), fit.inputs
    )
    table = log_likelihoods(problem, fit.inputs, fit.clues_with(current), new)
    table = pt.switch(pt.isnan(table).all(axis=0) & np.bool_(new.has_gaps), 0.0, table)
    output = class_probabilities(table, log_prior, pooling, null)
    (values,) = evaluate_draws(idata, model, fit.by_variable, [output], progressbar)
    if np.isnan(values).any():
        raise ValueError(
            f"New replicate {np.argwhere(np.isnan(values))[0, 2]} is impossible under every "
            "hypothesis, or under the null of a weight matrix. Check its observations."
        )
    fitted = idata["posterior"][f"{name}_probability"]
    rows, labels = model.named_vars_to_dims[f"{name}_probability"][0], new.replicates.labels
    coords = {dim: fitted[dim].to_numpy() for dim in ("chain", "draw")}
    coords[rows] = (
        np.arange(new.replicates.count) if labels is None else labels.to_flat_index().rename(None)
    )
    coords[f"{name}_hypothesis"] = own_labels(idata, fitted[f"{name}_hypothesis"]).rename(None)
    return xr.DataArray(
        values, coords, list(coords), name=f"{name}_probability", attrs={"null_position": null}
    )
