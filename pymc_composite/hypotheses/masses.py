"""Which observations a distribution scores by a probability, and which by a density.

A density has units and a probability has none, so a ratio of one to the other means nothing.
"""

import numpy as np
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pytensor import scalar
from pytensor.graph.basic import Variable

from pymc_composite._pymc.symbolic import current_value, is_discrete, random_ancestors
from pymc_composite._pymc.upstream import HurdleRV

_ROUNDING = scalar.Floor | scalar.Ceil | scalar.RoundHalfToEven | scalar.RoundHalfAwayFromZero


def point_masses(dist: Variable, values: np.ndarray) -> np.ndarray:
    """Flag the `values` at which `dist` has a point mass."""
    op, inputs = dist.owner.op, dist.owner.inputs
    if is_discrete(dist) or isinstance(op, DiracDeltaRV) or _is_rounded(dist):
        return np.ones(values.shape, dtype=bool)
    if isinstance(op, HurdleRV):
        return values == 0
    if isinstance(op, CensoredRV):
        inner, *limits = inputs[:3]
        known = [current_value(limit) for limit in limits if not random_ancestors([limit])]
        return np.any([point_masses(inner, values), *(values == limit for limit in known)], axis=0)
    if isinstance(op, MixtureRV) and len(inputs) > 3:  # a list of components
        return np.any([point_masses(part, values) for part in inputs[2:]], axis=0)
    return np.zeros(values.shape, dtype=bool)


def _is_rounded(dist: Variable) -> bool:
    if not isinstance(dist.owner.op, CustomSymbolicDistRV):
        return False
    last = dist.owner.op.inner_outputs[dist.index].owner
    return last is not None and isinstance(getattr(last.op, "scalar_op", None), _ROUNDING)
