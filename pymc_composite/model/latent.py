"""Latent fields, as the rest of the library knows them.

A latent field is a free variable with a value for each place, all tied to each other. It can be
sampled with the parameters, but not integrated out. So its model has no likelihood of the
parameters alone, and whatever needs one is refused.
"""

import pymc as pm
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite.errors import listing
from pymc_composite.model.distributions import SitesRV

# Suffixes to a clue's name: for its field, for the free variable, which is the field less its mean,
# and for the dim of both.
FIELD, RESIDUAL, PLACE = "_field", "_residual", "_place"


class LatentRV(SitesRV):
    """A latent field less its mean, with one value for each place."""


def latent_fields(model: pm.Model) -> dict[str, Variable]:
    """Find the free variable of each latent field, by the name of its clue."""
    variables = (rv for rv in model.free_RVs if isinstance(rv.owner.op, LatentRV))
    return {rv.name.removesuffix(RESIDUAL): rv for rv in variables}


def fitted_fields(idata: xr.DataTree) -> list[str]:
    """Name the latent fields of a fit."""
    posterior = idata["posterior"]
    clues = [str(dim).removesuffix(PLACE) for dim in posterior.dims if str(dim).endswith(PLACE)]
    return [name + FIELD for name in clues if name + RESIDUAL in posterior]


def refuse_latent_fields(model: pm.Model, lacking: str, remedy: str) -> None:
    """Refuse a model with a latent field, for which something is `lacking`."""
    if names := [name + FIELD for name in latent_fields(model)]:
        raise ValueError(
            f"{listing(names)} is a latent field of `pmc.vecchia_latent`, which cannot be "
            f"integrated out, so the model has no {lacking}. {remedy}"
        )


def refuse_evidence(model: pm.Model) -> None:
    """Refuse to estimate the evidence of a model with a latent field."""
    remedy = "Compare such models by `pmc.loo`, or at hidden sites with `pmc.krige`."
    refuse_latent_fields(model, "evidence that can be estimated", remedy)
