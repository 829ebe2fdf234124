"""The terms of a fitted likelihood at each draw, summed by replicate or by clue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.logprob.utils import replace_rvs_by_values

from pymc_composite._density import evaluate_draws
from pymc_composite._pymc.bambi import is_from_bambi, pymc_model
from pymc_composite._pymc.symbolic import as_tensor
from pymc_composite.calibration.own_record import OwnRecord
from pymc_composite.errors import listing
from pymc_composite.model.axes import by_replicate_and_clue
from pymc_composite.model.calibrated import CalibratedRV, calibration_of
from pymc_composite.model.record import (
    CURVATURE,
    MAGNITUDE,
    constants_of,
    jointly_scored,
    read_records,
)
from pymc_composite.model.weighted import WeightedRV, weighted_logp


@dataclass(frozen=True)
class Observed:
    """One observed variable. An ordinary one is a pool of its own, with one clue of weight 1."""

    name: str
    pool: str
    clue_axis: int | None
    weights: pd.Series
    pool_weight: float


def select_observed(idata: xr.DataTree, var_names: str | Sequence[str] | None) -> list[Observed]:
    """List the observed variables that `var_names` picks, by their own name or their pool's."""
    if not isinstance(idata, xr.DataTree) or not {"posterior", "observed_data"} <= set(idata):
        raise TypeError("`idata` must be the DataTree that `pm.sample` returns, with its groups.")
    pools = {name: record for record in read_records(idata) for name in record.clue_axes}
    names = [str(k) for k in idata["observed_data"].data_vars if k not in jointly_scored(idata)]
    if not names:
        raise ValueError(
            "With one θ for all the data, a replicate has no likelihood of its own. Use "
            "`SuperCompositeEvidence(per_replicate=True)`, or pool the clues under one θ."
        )
    variables = [
        Observed(name, pool.name, pool.clue_axes[name], pool.weights_of(name), pool.weights.sum())
        for name, pool in pools.items()
        if name in names
    ]
    variables += [
        Observed(name, name, None, pd.Series([1.0], index=[name]), 1.0)
        for name in names
        if name not in pools
    ]
    if var_names is None:
        return variables
    wanted = [var_names] if isinstance(var_names, str) else list(var_names)
    known = dict.fromkeys([*(v.pool for v in variables), *(v.name for v in variables)])
    if not wanted or any(name not in known for name in wanted):
        raise ValueError(f"`var_names` is {wanted}. Choose among {listing(known)}.")
    return [v for v in variables if v.name in wanted or v.pool in wanted]


def summed_terms(
    idata: xr.DataTree,
    variables: Sequence[Observed],
    per: Literal["replicate", "clue"],
    *,
    weighted: bool,
    calibrated: bool = True,
    model: pm.Model | None,
    progressbar: bool,
) -> list[np.ndarray]:
    """Give each variable's log-likelihood, of shape ``(chain, draw, replicate or clue)``.

    Any calibration is taken off unless the terms are both `weighted` and `calibrated`.
    """
    adjustment, plain = calibration_of(idata), not (weighted and calibrated)
    power = constants_of(idata)[MAGNITUDE].item() if plain and adjustment == MAGNITUDE else 1.0
    axis = -1 if per == "replicate" else -2
    stored = idata["log_likelihood"].data_vars if "log_likelihood" in idata else {}
    if adjustment and is_from_bambi(idata["posterior"]):  # which knows nothing of the adjustment
        stored = {}
    # A stored term of weight 0 is 0, and says nothing of the unweighted one.
    enough = all(v.name in stored and (weighted or v.weights.all()) for v in variables)
    if enough and not (plain and adjustment == CURVATURE):
        sums = []
        for v in variables:
            terms = stored[v.name].transpose("chain", "draw", ...).to_numpy()
            table = by_replicate_and_clue(terms, v.clue_axis, leading=2) / power
            sums.append((table if weighted else table / v.weights.to_numpy()).sum(axis=axis))
        return sums

    model = model or pm.Model.get_context(error_if_none=False)
    if model is None:
        raise ValueError(
            "These log-likelihoods are not in the DataTree. Pass `model=`, or call this inside "
            "`with model:`. To do without the model later, run `pm.compute_log_likelihood` before "
            "saving; the unweighted terms of a clue with weight 0 always need it, as does "
            "undoing a curvature adjustment."
        )
    model = pymc_model(model)
    # A model that was calibrated anew lends its plain terms to the adjustment of the draws.
    power = 1.0
    if (own := OwnRecord.of(idata, model)) and own.is_whole and not plain:
        idata, power, plain = own.as_read(idata, model), own.power, True
    inputs = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
    tables = [(_terms(model, v.name, inputs, weighted, plain), v.clue_axis) for v in variables]
    outputs = [power * by_replicate_and_clue(*table).sum(axis=axis) for table in tables]
    return evaluate_draws(idata, model, inputs, outputs, progressbar)


def _terms(model: pm.Model, name: str, inputs: dict[Any, Any], weighted: bool, plain: bool) -> Any:
    rv = model[name]
    others = {other: model.rvs_to_values[other] for other in model.observed_RVs if other is not rv}
    (detached,) = replace_rvs_by_values([rv], rvs_to_values=inputs | others)
    value = model.rvs_to_values[rv]
    if plain and isinstance(detached.owner.op, CalibratedRV):
        detached = detached.owner.inputs[0]
    op = detached.owner.op
    if isinstance(op, WeightedRV) and not weighted:
        return weighted_logp(detached.owner.inputs[0], value, 1.0, op.ndim_supp)
    return as_tensor(pm.logp(detached, value))
