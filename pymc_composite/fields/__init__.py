"""Gaussian fields of many sites: Vecchia's likelihood, and prediction at new sites."""

from pymc_composite.fields.krige import krige
from pymc_composite.fields.vecchia import vecchia_normal

__all__ = ["krige", "vecchia_normal"]
