"""Bambi models, which centre their predictors inside PyMC and undo that in their draws."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_composite._support.rows import Rows
from pymc_composite._support.upstream import bambi_centring, bambi_weights
from pymc_composite.errors import listing, warn


def is_bambi(model: Any) -> bool:
    """Tell whether `model` is Bambi's, which is optional and slow to import."""
    return "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)


def is_from_bambi(group: Any) -> bool:
    """Tell whether a group of draws has passed through Bambi."""
    return group.attrs.get("modeling_interface") == "bambi"


def pymc_model(model: Any) -> pm.Model:
    """Give the PyMC model that is meant: the enclosing one, the one given, or a Bambi model's."""
    if not is_bambi(model):
        return pm.modelcontext(model).root
    return (model if model.built and _is_ours(model.backend.model) else built(model)).backend.model


def built(model: Any) -> Any:
    """Give a built copy of a Bambi model, whose PyMC model knows its centring and weights."""
    model = copy.copy(model)
    model.build()
    model.backend.model.centring = bambi_centring(model)
    model.backend.model.response_weights = bambi_weights(model)
    return model


def named_columns(model: Any, given: Any) -> Any:
    """Give the columns that `given` names, or its own values, for the rows that Bambi kept."""
    data = model.data
    is_names = (
        isinstance(given, list) and len(given) != len(data) and set(map(type, given)) == {str}
    )
    if isinstance(given, str) or is_names:
        if absent := [name for name in (given if is_names else [given]) if name not in data]:
            raise ValueError(f"The data have no column {listing(absent)}: only {listing(data)}.")
        given = data[given].reset_index(drop=True)
    elif isinstance(given, pd.Series | pd.DataFrame) and len(given) == len(data):
        given = Rows(len(data), "rows", data.index, True).take(given, "The column")
        given = given.reset_index(drop=True)
    else:
        return given
    return given[_complete_rows(model)].reset_index(drop=True)


def warn_if_centred(model: pm.Model) -> None:
    """Warn of the PyMC model inside a Bambi model, given on its own."""
    if _may_be_centred(model):
        warn(
            "This looks like the PyMC model inside a Bambi model. Bambi centres the predictors "
            "there, so its intercept is not the one that Bambi reports. Pass the Bambi model "
            "itself."
        )


def uncentred(values: Mapping[str, Any], model: pm.Model, sign: int = 1) -> dict[str, Any]:
    """Give the intercepts as Bambi reports them, for arrays or tensors of one draw."""
    values = dict(values)
    for intercept, means in getattr(model, "centring", {}).items():
        for term, mean in means.items() if intercept in values else ():
            shift = mean @ values[term].reshape((len(mean), -1))
            values[intercept] = values[intercept] - sign * shift.reshape(values[intercept].shape)
    return values


def as_sampled(posterior: xr.Dataset, model: pm.Model) -> xr.Dataset:
    """Undo what Bambi does to its draws: it moves the intercepts, and drops non-centred effects."""
    if not is_from_bambi(posterior):
        return posterior
    if _may_be_centred(model):
        raise ValueError(
            "Bambi has moved the intercept of these draws, so that they no longer suit the PyMC "
            "model inside it. Pass the Bambi model itself, or sample the PyMC model with "
            "`pm.sample`."
        )
    posterior = posterior.transpose("chain", "draw", ...).copy()
    for rv in (rv for rv in model.free_RVs if rv.name not in posterior):
        if (effect := rv.name.removesuffix("_offset")) in posterior:
            above = set(ancestors([model[effect]], blockers=model.free_RVs))
            (scale,) = (x.name for x in model.free_RVs if x in above and x is not rv)
            posterior[rv.name] = posterior[effect] / posterior[scale]
    for intercept, means in getattr(model, "centring", {}).items():
        draws = {name: posterior[name].to_numpy() for name in (intercept, *means)}
        moved = [
            uncentred({name: x[at] for name, x in draws.items()}, model, sign=-1)[intercept]
            for at in np.ndindex(draws[intercept].shape[:2])
        ]
        posterior[intercept] = posterior[intercept].copy(
            data=np.reshape(moved, draws[intercept].shape)
        )
    return posterior


def _is_ours(model: pm.Model) -> bool:
    return hasattr(model, "centring")


def _may_be_centred(model: pm.Model) -> bool:
    has_intercept = any(rv.name.endswith("Intercept") for rv in model.free_RVs)
    return "__obs__" in model.coords and has_intercept and not _is_ours(model)


def _complete_rows(model: Any) -> Any:
    from formulae import model_description

    used = model_description(model.formula.main).var_names & set(model.data)
    return model.data[list(used)].notna().all(axis=1).to_numpy()
