"""Check by numerical integration that a prior given as a `logp` function integrates to 1.

Users often leave the normalising constant out of a `pm.CustomDist`, since sampling does not need
it. The evidence would then be wrong by that factor with no sign of it. So each such prior is
integrated on its own, as a model with no data, by the estimators of this package.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pytensor.graph.traversal import ancestors

from pymc_composite._density import (
    FlatModel,
    ModelParts,
    Objective,
    flatten,
    in_place_of,
    own_ops,
    program_of,
)
from pymc_composite._pymc.symbolic import is_discrete
from pymc_composite.evidence.estimate import BATCHES, Estimate, Settings
from pymc_composite.evidence.methods import estimate_fully, prepare

# The log of the integral may differ from 0 by this much, beyond its Monte Carlo error.
_LOG_TOLERANCE = 1e-3
_SETTINGS = Settings(
    method="importance",
    draws=1000,
    tune=300,
    chains=4,
    seed=0,
    max_iterations=1000,
    target_mcse=None,
    max_draws=1,
)


def require_normalised(parts: ModelParts, allowed: Collection[str]) -> None:
    """Refuse any such prior, not in `allowed`, whose integral is not 1.

    A prior with parents is integrated at two fixed values of them.
    """
    written = [
        name
        for name, rv in parts.free.items()
        if name not in allowed and any(map(_has_custom_logp, own_ops(rv, parts.free.values())))
        if not is_discrete(rv)
    ]
    if not written:
        return
    parts = replace(parts, log_normaliser=0.0, potentials={}, deterministics={}).frozen()
    whole = flatten(parts)
    start = whole.start(())
    # A constant that was left out may be 1 at the initial point, as a scale of 1 gives.
    values = whole.constrain(np.stack([start, start + 0.7]), ())
    for name in written:
        has_parents = not set(ancestors([parts.free[name]])).isdisjoint(
            set(parts.free.values()) - {parts.free[name]}
        )
        for at in range(1 + has_parents):
            found = _integral(parts, name, {k: v[at] for k, v in values.items()}, whole)
            if found.doubts or not abs(found.value) < _LOG_TOLERANCE + 5 * found.mcse:
                size = (
                    "could not be integrated"
                    if found.doubts
                    else f"integrates to {np.exp(found.value):.3g}"
                )
                raise ValueError(
                    f"The `logp` of the prior of {name!r} {size}, and an evidence needs it to "
                    "integrate to 1. Keep its normalising constant, and give it -inf or a "
                    "transform outside its range. To take it as it stands, pass "
                    f"`allow_improper={[name]}`."
                )


def _has_custom_logp(op: Any) -> bool:
    is_symbolic = isinstance(op, CustomSymbolicDistRV)
    return isinstance(op, CustomDistRV) or (is_symbolic and not op.inline_logprob)


def _integral(parts: ModelParts, name: str, values: dict, whole: FlatModel) -> Estimate:
    states = {value.name: table[0] for value, table in whole.states.items()}
    fixed = {
        rv: in_place_of(rv, pt.constant((states | values)[key]))
        for key, rv in parts.free.items()
        if key != name
    }
    fixed |= {rv: parts.data[key] for key, rv in parts.observed.items()}
    flat = flatten(parts.replaced(fixed))
    density = partial(prepare, program_of(Objective.of(flat)), flat, flat.start(()), ())
    try:
        found = estimate_fully(density, _SETTINGS)
        if found.doubts:  # it may only have several modes
            found = estimate_fully(density, replace(_SETTINGS, method=None, improper=True))
        return found
    except (ValueError, RuntimeError) as error:  # an improper one sends the search anywhere
        return Estimate(np.nan, np.full(BATCHES, np.nan), "failed", (str(error),))
