"""Find effects that lie within clusters, if the rows interact as those of `cox_partial` do.

Such an effect, a frailty, enters every term through the risk sets. It cannot be integrated out
cluster by cluster, and yet to treat it as shared would move the estimates. The gradient of the true
terms would hide that it belongs to one cluster, so it is looked for in their `separable` form.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pymc_composite._density import FlatModel
from pymc_composite.calibration.effects.joint import Joint, JointGraphs
from pymc_composite.calibration.effects.roles import sort_variables, tied_effects
from pymc_composite.model.interacting import interacting_part


def separable_graphs(
    flat: FlatModel, axes: Mapping[str, int | None], example: Sequence[np.ndarray]
) -> JointGraphs | None:
    """Build the joint density with separable terms, or return None if no rows interact."""
    parts = {name: interacting_part(rv) for name, rv in flat.parts.observed.items() if name in axes}
    terms = {k: x.owner.op.separable(flat.terms[k]) for k, x in parts.items() if x is not None}
    return JointGraphs(replace(flat, terms=flat.terms | terms), axes, example) if terms else None


def own_effects(joint: Joint, point: np.ndarray, groupings: Sequence[np.ndarray]) -> list[str]:
    """Name the variables that give clusters effects of their own, in a separable `joint`."""
    roles = sort_variables(joint, point, groupings)
    return [*roles.nested, *tied_effects(joint, point, roles)]
