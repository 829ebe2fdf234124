"""Class probabilities for new replicates."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike
from pymc.distributions.shape_utils import change_dist_size

from pymc_composite._support.symbolic import lowered, unchecked, vectorized
from pymc_composite._support.types import TensorLike
from pymc_composite.clues.missing import observed_tensor
from pymc_composite.distributions.weighted import weighted_logp
from pymc_composite.engine import evaluate_draws, in_place_of, without_parameter_checks
from pymc_composite.hypotheses import Problem
from pymc_composite.hypotheses.submodels import Template
from pymc_composite.super_composite.classes import prior_by_replicate
from pymc_composite.super_composite.embedding import symbolic_log_prior
from pymc_composite.super_composite.mixture import class_probabilities
from pymc_composite.super_composite.new_data import NewData
from pymc_composite.super_composite.per_replicate import join_clues
from pymc_composite.super_composite.summary import locate, own_labels


def predict(
    idata: xr.DataTree,
    observations: Mapping[str, ArrayLike] | pd.DataFrame | xr.Dataset,
    model: pm.Model | None = None,
    *,
    name: str | None = None,
    prior: TensorLike | Mapping[Any, TensorLike] | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Give the class probabilities of new replicates, at every draw of ψ.

    Parameters
    ----------
    idata : DataTree
        Posterior draws of a `SuperCompositeEvidence` with ``per_replicate=True``.
    observations : mapping
        New observations by clue name, with NaN where missing. A conditional clue follows the new
        observations of the clue that it is conditional on. Any other feature or covariate must
        be a `pm.Data` of the model, and is given here under its name.
    model : Model, optional
        The model that was sampled, by default the enclosing one. It is not changed.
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
        over chains and draws is the prediction.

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
    model, name = pm.modelcontext(model).root, locate(idata, name)
    variable = model.named_vars.get(f"{name}_probability")
    problem: Problem | None = getattr(getattr(variable, "tag", None), "problem", None)
    if problem is None:
        raise ValueError(
            f"The model has no SuperCompositeEvidence {name!r} with `per_replicate=True`. Pass the "
            "model that was sampled. With one θ for all the data there is nothing to predict."
        )
    new = NewData.read(observations, problem)
    prefix = name[: name.rfind("::") + 2] if "::" in name else ""
    free = problem.submodel(problem.null).template.parts.free
    outside = {rv.name for rv in problem.outside.free}
    inputs = {key: pt.tensor(dtype=rv.dtype, shape=rv.type.shape) for key, rv in free.items()}

    if prior is None:
        log_prior = new.for_prior(model[f"{name}_probability"].tag.log_prior)
    else:
        log_prior = symbolic_log_prior(prior, problem.labels, model)
    log_prior = prior_by_replicate(log_prior, prior, new.replicates)
    log_likelihood = _log_likelihood(problem, new, inputs)
    output = class_probabilities(log_likelihood, problem.outside.given(log_prior, inputs), problem)
    named = {model[key if key in outside else prefix + key]: x for key, x in inputs.items()}
    (values,) = evaluate_draws(idata, model, named, [output], progressbar)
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
    return xr.DataArray(values, coords, list(coords), name=f"{name}_probability")


def _log_likelihood(problem: Problem, new: NewData, inputs: dict) -> pt.TensorVariable:
    """Give a graph of shape (hypothesis, replicate, clue)."""
    groups: dict[Template, list[int]] = defaultdict(list)
    for j in range(len(problem.labels)):
        groups[problem.submodel(j).template].append(j)
    blocks = []
    for template, members in groups.items():
        lifted = template.outline.lift([problem.submodel(j).variant for j in members])
        given = {rv: in_place_of(rv, inputs[key]) for key, rv in template.parts.free.items()}
        given |= {
            rv: template.parts.data[k]
            for k, rv in template.parts.observed.items()
            if k not in template.clues
        }
        terms = {}
        for key, values in new.observed.items():
            clue = template.clues[key]
            dist = new.for_clue(clue, lifted.replacements | given, list(inputs.values()))
            support = dist.owner.op.ndim_supp
            dist = change_dist_size(dist, values.shape[: values.ndim - support])
            terms[key] = weighted_logp(dist, observed_tensor(key, values, dist.dtype), 1.0, support)
        table = lowered([join_clues(terms, problem, template.clues)])
        if new.has_gaps:
            table = unchecked(table)
        columns = zip(*lifted.arguments, strict=True)
        slots = {s: pt.constant(np.stack(c)) for s, c in zip(lifted.slots, columns, strict=True)}
        blocks += vectorized(without_parameter_checks(table), slots, len(members))
    stacked = pt.concatenate(blocks)[np.argsort(np.concatenate(list(groups.values())))]
    return pt.switch(pt.isnan(stacked).all(axis=0) & np.bool_(new.has_gaps), 0.0, stacked)
