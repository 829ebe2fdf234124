"""A PyMC model as a log density of one unconstrained vector, to evaluate, maximise and sample.

The sandwich, the evidence and the odds all evaluate a log density many times, often for many models
that differ only in their numbers. PyMC's own functions would compile each one anew. The usual path
through this package is:

1. `flat`: `ModelParts.of` reads a model's graphs, and `flatten` derives their log densities.
2. `program`: an `Objective` sums those, `program_of` derives its value and gradient, and
   `Program.density` binds data to them. `kernel` runs the graphs, and `caching` reuses them.
3. `mode` and `all_modes` find the maxima of a `Density`, using `optimiser` and `curvature`.
4. `nuts` samples it, `chains` checks the draws, and `draws` converts to and from ArviZ.

`priors` checks that the priors integrate to 1. Other packages import from this module alone.
"""

from pymc_composite._density.all_modes import MAX_RESTARTS, all_modes
from pymc_composite._density.caching import (
    GraphStructure,
    Parameterised,
    Variant,
    clear_caches,
    digest,
    in_place_of,
    remembered,
)
from pymc_composite._density.chains import (
    MAX_PARETO_K,
    MAX_R_HAT,
    MIN_ESS,
    Chains,
    fit_normal,
    pareto_k,
)
from pymc_composite._density.curvature import (
    STEP,
    Differentiable,
    conditional_scales,
    curvature,
    slopes_along,
    step_lengths,
    value_scale,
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
from pymc_composite._density.flat import (
    MAX_PARAMETERS,
    FlatModel,
    ModelParts,
    flatten,
    read_initvals,
    require_known_initvals,
)
from pymc_composite._density.kernel import Kernel, repays_compiling
from pymc_composite._density.mode import (
    EXACT,
    Mode,
    find_maximum,
    find_mode,
    finite_start,
    has_jumps,
    mode_near,
)
from pymc_composite._density.nuts import Sampling, resolve_seed, sample, sample_from
from pymc_composite._density.optimiser import FINE, ROUGH, Maximum, bfgs
from pymc_composite._density.priors import (
    improper_priors,
    log_normaliser,
    name_set,
    own_ops,
    require_whole_densities,
)
from pymc_composite._density.program import (
    Density,
    Objective,
    Program,
    compile_all,
    program_of,
    without_parameter_checks,
)

__all__ = [
    "EXACT",
    "FINE",
    "MAX_PARAMETERS",
    "MAX_PARETO_K",
    "MAX_RESTARTS",
    "MAX_R_HAT",
    "MIN_ESS",
    "ROUGH",
    "STEP",
    "Chains",
    "Density",
    "Differentiable",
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
    "value_scale",
    "with_chains",
    "without_parameter_checks",
]
