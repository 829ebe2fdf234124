"""Read Bambi models: the PyMC model inside one, and the columns of its table.

Bambi centres the predictors in its PyMC model, and moves the intercept back in the draws that it
returns. It also drops incomplete rows. To report what Bambi would report, this module attaches
those `BambiFacts` to a copy of the PyMC model, and converts between the two forms of the draws.
"""

import sys
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_composite._data.labels import Rows, row_labels
from pymc_composite._pymc.copying import copy_model
from pymc_composite._pymc.types import Potentials
from pymc_composite._pymc.upstream import bambi_centring, bambi_copy, bambi_rows, bambi_weights
from pymc_composite.errors import listing


class BambiFacts(NamedTuple):
    """What a Bambi model knows, and the PyMC model inside it does not."""

    # For each intercept, the means that were subtracted from the columns of each term.
    centring: dict[str, dict[str, np.ndarray]]
    weights: dict[str, np.ndarray]  # of a `weighted` response, by its name
    rows: pd.Index | None  # the table's index, for the rows that were kept


def bambi_facts(model: pm.Model) -> BambiFacts:
    """Look up the facts that `built` attached to a PyMC model. They are empty for any other."""
    return getattr(model, "bambi_facts", BambiFacts({}, {}, None))


def is_bambi(model: Any) -> bool:
    """Tell whether `model` is Bambi's, which is optional and slow to import."""
    return "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)


def is_from_bambi(group: Any) -> bool:
    """Tell whether a group of draws has passed through Bambi."""
    return group.attrs.get("modeling_interface") == "bambi"


def pymc_model(model: Any) -> pm.Model:
    """Find the PyMC model that is meant: the enclosing one, the one given, or a Bambi model's."""
    if not is_bambi(model):
        return pm.modelcontext(model).root
    return (
        model if model.built and _has_facts(model.backend.model) else built(model)
    ).backend.model


def built(model: Any) -> Any:
    """Build a copy of a Bambi model, and attach its `BambiFacts` to the PyMC model inside.

    Whatever the user added to the PyMC model of one that was built already comes along.
    """
    new = bambi_copy(model)
    new.build()
    if model.built:
        new.backend.model = copy_model(model.backend.model)
    new.backend.model.bambi_facts = BambiFacts(
        bambi_centring(new), bambi_weights(new), bambi_rows(new).index
    )
    return new


def potential_roles(model: Any, inner: pm.Model, given: Potentials) -> Potentials:
    """Take the potentials that Bambi itself added for priors, unless the user says otherwise."""
    if given or not is_bambi(model):
        return given
    are_own = model.potentials and len(inner.potentials) == len(model.potentials)
    return "prior" if are_own else None


def named_columns(model: Any, given: Any) -> Any:
    """Select the columns that `given` names, or its own values, for the rows that Bambi kept."""
    data, kept = model.data, bambi_rows(model)
    is_names = (
        isinstance(given, list)
        and len(given) not in (len(data), len(kept))
        and set(map(type, given)) == {str}
    )
    if isinstance(given, str) or is_names:
        if absent := [name for name in (given if is_names else [given]) if name not in data]:
            raise ValueError(f"The data have no column {listing(absent)}: only {listing(data)}.")
        return data[given].iloc[_kept_rows(model)].reset_index(drop=True)
    if given is None or isinstance(given, Mapping) or not isinstance(given, Sized):
        return given
    rows, labels = _kept_rows(model), row_labels(given)
    if labels is None and (np.diff(rows) < 0).any():
        raise ValueError(
            "The data were sorted in place after the Bambi model was made, so the order of an "
            "array is in doubt. Name the column, or make the model again."
        )
    if len(given) == len(data) != len(kept):
        table = Rows(len(data), "rows", data.index, True).take(given, "The column")
        if isinstance(table, pd.Series | pd.DataFrame):
            return table.iloc[rows].reset_index(drop=True)
        return table[rows] if isinstance(table, np.ndarray) else [table[i] for i in rows]
    if labels is None:
        return given
    table = Rows(len(kept), "rows", kept.index, True).take(given, "The column")
    return table if isinstance(table, np.ndarray) else table.reset_index(drop=True)


def refuse_centred(model: pm.Model) -> None:
    """Refuse the PyMC model inside a Bambi model, given on its own."""
    if _may_be_centred(model):
        raise ValueError(
            "This is the PyMC model inside a Bambi model. Bambi may centre the predictors there, "
            "and its intercept is then not the one that Bambi reports. Pass the Bambi model "
            "itself, to `pmc.godambe`, `pmc.calibrate` or `pmc.maximum_likelihood`."
        )


def uncentred(values: Mapping[str, Any], model: pm.Model, sign: int = 1) -> dict[str, Any]:
    """Move one draw's intercepts to where Bambi reports them or, with a `sign` of -1, back."""
    values = dict(values)
    for intercept, means in bambi_facts(model).centring.items():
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
    for intercept, means in bambi_facts(model).centring.items():
        draws = {name: posterior[name].to_numpy() for name in (intercept, *means)}
        moved = [
            uncentred({name: x[at] for name, x in draws.items()}, model, sign=-1)[intercept]
            for at in np.ndindex(draws[intercept].shape[:2])
        ]
        posterior[intercept] = posterior[intercept].copy(
            data=np.reshape(moved, draws[intercept].shape)
        )
    return posterior


def _has_facts(model: pm.Model) -> bool:
    return hasattr(model, "bambi_facts")


def _may_be_centred(model: pm.Model) -> bool:
    has_intercept = any(rv.name.endswith("Intercept") for rv in model.free_RVs)
    return "__obs__" in model.coords and has_intercept and not _has_facts(model)


def _kept_rows(model: Any) -> np.ndarray:
    """Find the model's rows in its table, which the user may since have changed in place."""
    data, kept = model.data, bambi_rows(model)
    if set(kept) <= set(data):
        rows = np.flatnonzero(data[list(kept)].notna().all(axis=1))
        if data.index.is_unique:
            rows = data.index.get_indexer(kept.index)
        found = data.iloc[rows] if (rows >= 0).all() else data
        if found[list(kept)].reset_index(drop=True).equals(kept.reset_index(drop=True)):
            return rows
    raise ValueError(
        "The data were changed in place after the Bambi model was made, so their rows no longer "
        "match its own. Make the model again."
    )
