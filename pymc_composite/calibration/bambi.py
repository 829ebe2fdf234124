"""Bambi models in and out, with columns of their data named in place of labels."""

from typing import Any, NoReturn

import pymc as pm

from pymc_composite._pymc.bambi import built, is_bambi, named_columns, pymc_model
from pymc_composite.calibration.groupings import Crossed


def read_model(model: Any, options: dict[str, Any]) -> tuple[pm.Model, dict[str, Any]]:
    """Give the PyMC model, and the options of `godambe` as they apply to it."""
    if not is_bambi(model):
        return pymc_model(model), options
    columns = {k: named_columns(model, options.get(k)) for k in ("clusters", "strata", "locations")}
    if isinstance(crossed := options.get("clusters"), Crossed):
        columns["clusters"] = Crossed(*(named_columns(model, way) for way in crossed.groupings))
    # Bambi's own potentials are constraints on the parameters. Any others need the user's word.
    inner = pymc_model(model)
    are_own = model.potentials and len(inner.potentials) == len(model.potentials)
    roles = options.get("potentials") or ("prior" if are_own else None)
    return inner, options | columns | {"potentials": roles}


def with_pymc_model(model: Any, calibrated: Any) -> Any:
    """Give a copy of a Bambi model that samples `calibrated`."""

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(
            "Building this model again would lose its calibration. Change the plain model, and "
            "calibrate that."
        )

    model = built(model)
    model.backend.model, model.godambe = calibrated, calibrated.godambe
    model.build = model.set_priors = model.set_alias = refuse
    return model
