"""A model as a log density of one unconstrained vector, and all that is done with one.

There is one way each to compile, maximise, measure curvature, sample, label draws and cache.
Other packages import from this module alone.
"""

from pymc_composite._density.all_modes import MAX_CLIMBS, all_modes
from pymc_composite._density.cache import clear_caches, remembered
from pymc_composite._density.chains import MAX_PARETO_K, MAX_R_HAT, MIN_ESS, Chains, pareto_k
from pymc_composite._density.curvature import (
    conditional_scales,
    curvature,
    slopes_along,
    step_lengths,
)
from pymc_composite._density.draws import (
    at_each_draw,
    draws_of,
    element_labels,
    evaluate_draws,
    kernel_at_present_data,
    label_draws,
    read_chains,
    with_chains,
)
from pymc_composite._density.flat import MAX_PARAMETERS, FlatModel, flatten
from pymc_composite._density.kernel import Kernel, repays_compiling
from pymc_composite._density.maximum import Maximum
from pymc_composite._density.mode import (
    EXACT,
    Mode,
    find_maximum,
    find_mode,
    finite_start,
    mode_near,
)
from pymc_composite._density.normalization import (
    improper_priors,
    log_normaliser,
    name_set,
    own_ops,
    require_whole_densities,
)
from pymc_composite._density.nuts import Sampling, sample, sample_from
from pymc_composite._density.optimiser import FINE, ROUGH, bfgs
from pymc_composite._density.parts import ModelParts, read_initvals, require_known_initvals
from pymc_composite._density.program import (
    Density,
    Objective,
    Program,
    compile_all,
    program_of,
    without_parameter_checks,
)
from pymc_composite._density.proposal import fit_normal
from pymc_composite._density.seeds import resolve_seed
from pymc_composite._density.structure import (
    GraphStructure,
    Parameterised,
    Variant,
    digest,
    in_place_of,
)
from pymc_composite._density.survey import has_jumps

__all__ = [
    "EXACT",
    "FINE",
    "MAX_CLIMBS",
    "MAX_PARAMETERS",
    "MAX_PARETO_K",
    "MAX_R_HAT",
    "MIN_ESS",
    "ROUGH",
    "Chains",
    "Density",
    "FlatModel",
    "GraphStructure",
    "Kernel",
    "Maximum",
    "Mode",
    "ModelParts",
    "Objective",
    "Parameterised",
    "Program",
    "Sampling",
    "Variant",
    "all_modes",
    "at_each_draw",
    "bfgs",
    "clear_caches",
    "compile_all",
    "conditional_scales",
    "curvature",
    "digest",
    "draws_of",
    "element_labels",
    "evaluate_draws",
    "find_maximum",
    "find_mode",
    "finite_start",
    "fit_normal",
    "flatten",
    "has_jumps",
    "improper_priors",
    "in_place_of",
    "kernel_at_present_data",
    "label_draws",
    "log_normaliser",
    "mode_near",
    "name_set",
    "own_ops",
    "pareto_k",
    "program_of",
    "read_chains",
    "read_initvals",
    "remembered",
    "repays_compiling",
    "require_known_initvals",
    "require_whole_densities",
    "resolve_seed",
    "sample",
    "sample_from",
    "slopes_along",
    "step_lengths",
    "with_chains",
    "without_parameter_checks",
]
