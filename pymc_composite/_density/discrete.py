"""The joint states of a model's discrete variables, so that they can be summed out."""

import itertools
import math

import numpy as np
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_composite._pymc.symbolic import current_shape, fixed_value
from pymc_composite.errors import listing

MAX_STATES = 4096
_BOUNDED_BY_FIRST_PARAMETER = (
    "binomial",
    "betabinom",
    "beta_binomial",
    "hypergeometric",
    "multinomial",
    "dirichlet_multinomial",
)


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
    low, high = _limits(rv)
    if not np.isfinite([low, high]).all():
        raise ValueError(
            f"The discrete variable {name!r} has no known finite range, so it cannot be summed "
            "out. Give it fixed limits, as `pm.Truncated` can, or marginalise it in the model."
        )
    return range(int(low), int(high) + 1)


def _limits(rv: Variable) -> tuple[float, float]:
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, MixtureRV):
        lows, highs = zip(*map(_limits, inputs[2:]), strict=True)
        return min(lows), max(highs)
    if isinstance(op, TruncatedRV):
        lower, upper = [x for x in inputs if isinstance(x, TensorVariable)][-2:]
        is_count = op.base_rv_op.name in ("poisson", "nbinom", "negative_binomial", "geometric")
        return max(_least(lower), 0 if is_count else -np.inf), _most(upper)
    if isinstance(op, DiracDeltaRV):
        return _least(inputs[-1]), _most(inputs[-1])
    family = getattr(op, "name", None)
    if family == "bernoulli":
        return 0, 1
    if family == "categorical":
        return 0, current_shape(op.dist_params(rv.owner)[0])[-1] - 1
    if family == "discrete_uniform":
        lower, upper = op.dist_params(rv.owner)
        return _least(lower), _most(upper)
    if family in _BOUNDED_BY_FIRST_PARAMETER:
        return 0, _most(op.dist_params(rv.owner)[0])
    return -np.inf, np.inf


def _least(limit: Variable) -> float:
    return -_most(-limit)


def _most(limit: Variable) -> float:
    value = fixed_value(limit)
    return np.inf if value is None else np.max(value)
