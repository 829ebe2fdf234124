"""A model as a compiled log density of one unconstrained vector, with its mode and curvature."""

from pymc_composite.density.flat import FlatModel, flatten
from pymc_composite.density.mode import Mode, find_mode
from pymc_composite.density.parts import ModelParts
from pymc_composite.density.program import Density, Objective, Program, compile_all
from pymc_composite.density.structure import Outline, Variant

__all__ = [
    "Density",
    "FlatModel",
    "Mode",
    "ModelParts",
    "Objective",
    "Outline",
    "Program",
    "Variant",
    "compile_all",
    "find_mode",
    "flatten",
]
