"""The joint states of a model's discrete variables, so that they can be summed out."""

import itertools
import math

import numpy as np
from pytensor.graph.basic import Variable

from pymc_composite._support.symbolic import current_shape, fixed_value
from pymc_composite.errors import listing

MAX_STATES = 4096


def joint_states(variables: dict[str, Variable], shapes: dict[str, tuple[int, ...]]) -> dict:
    """Give each variable's value in every joint state, along a new first axis."""
    supports = {name: _support(name, rv) for name, rv in variables.items()}
    sizes = {name: math.prod(shapes[name]) for name in variables}
    log_count = sum(sizes[name] * math.log2(len(support)) for name, support in supports.items())
    if log_count > math.log2(MAX_STATES):
        raise ValueError(
            f"The discrete {listing(variables)} has about 2^{log_count:.0f} joint states, and at "
            f"most {MAX_STATES} can be summed out. Marginalise it in the model, as `pm.Mixture` "
            "does."
        )
    cells = [supports[name] for name in variables for _ in range(sizes[name])]
    table = np.array(list(itertools.product(*cells)))
    blocks = np.split(table, np.cumsum(list(sizes.values()))[:-1], axis=1)
    return {
        name: block.reshape((len(table), *shapes[name])).astype(variables[name].dtype)
        for name, block in zip(variables, blocks, strict=True)
    }


def _support(name: str, rv: Variable) -> range:
    """Give a range that holds every possible value. The density is zero at any others in it."""
    op = rv.owner.op
    family = getattr(op, "name", None)
    if family == "bernoulli":
        return range(2)
    if family == "categorical":
        return range(current_shape(op.dist_params(rv.owner)[0])[-1])
    if family in ("binomial", "betabinom", "beta_binomial", "hypergeometric", "discrete_uniform"):
        first, *others = map(fixed_value, op.dist_params(rv.owner))
        low, high = (first, others[0]) if family == "discrete_uniform" else (0, first)
        if low is not None and high is not None:
            return range(int(np.min(low)), int(np.max(high)) + 1)
    raise ValueError(
        f"The discrete variable {name!r} has no known finite range, so it cannot be summed out. "
        "Give it a Categorical, Binomial or DiscreteUniform prior with fixed limits, or "
        "marginalise it in the model."
    )
