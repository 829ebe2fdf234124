"""What users declare inside a model."""

from pymc_composite.distributions.potential import CompositePotential

__all__ = ["CompositePotential"]
