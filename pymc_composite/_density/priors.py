"""Check that the priors integrate to 1, and enumerate the states of discrete variables.

Sampling needs the prior only up to a constant, but the evidence, ∫ p(y | θ) p(θ) dθ, depends on
that constant. A prior in PyMC can fail to integrate to 1 because it is improper, because a
transform cuts off part of its support, or because it has a point mass that an integral over a
density misses. One such case is corrected: an ordered transform on n exchangeable values keeps 1/n!
of the mass. The others are refused.

Discrete variables are summed out, so `joint_states` lists every combination of their values.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.multivariate import ICARRV
from pymc.distributions.transforms import ChainedTransform, Ordered, SimplexTransform
from pymc.distributions.truncated import TruncatedRV
from pymc.pytensorf import replace_vars_in_graphs
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable
from pytensor.xtensor.type import XTensorType

from pymc_composite._pymc.lean_graphs import LeanSimplex
from pymc_composite._pymc.symbolic import (
    INTERPRETED,
    as_tensor,
    current_shape,
    fixed_value,
    interpreted,
    is_discrete,
    lowered,
    random_ancestors,
    unchecked,
)
from pymc_composite._pymc.upstream import HurdleRV, LKJCholeskyCovRV, default_transform
from pymc_composite.errors import listing

_IMPROPER = FlatRV | HalfFlatRV | ICARRV
_BOUNDING = ("log", "log_exp_m1", "logodds", "interval")

MAX_STATES = 4096
_BOUNDED_BY_FIRST_PARAMETER = (
    "binomial",
    "betabinom",
    "beta_binomial",
    "hypergeometric",
    "multinomial",
    "dirichlet_multinomial",
)


def name_set(names: str | Iterable[Any] | None) -> set[str]:
    """Read the argument `allow_improper`, which is one name or several names or variables."""
    if isinstance(names, bool):
        raise TypeError("`allow_improper` lists variables by name, as in `allow_improper=['mu']`.")
    given = [names] if isinstance(names, str | Variable) else [] if names is None else names
    return {getattr(name, "name", name) for name in given}


def own_ops(rv: Variable, others: Iterable[Variable]) -> list[Any]:
    """List the distributions that `rv` is made of, such as a mixture's components.

    The `others`, usually the model's other variables, and their ancestors are left out.
    """
    pieces = [rv, *random_ancestors(rv.owner.inputs, blockers=list(others))]
    ops = [getattr(piece.owner.op, "core_op", piece.owner.op) for piece in pieces]
    for op in [op for op in ops if isinstance(op, CustomSymbolicDistRV)]:
        inside = random_ancestors(op.inner_outputs[:1])
        ops += [inner for piece in inside for inner in own_ops(piece, inside)]
    return ops


def improper_priors(free: dict[str, Variable]) -> list[str]:
    """Name the variables whose prior has an infinite integral."""
    # A random walk, say, is improper if the distribution that it starts from is.
    return [
        name
        for name, rv in free.items()
        if not getattr(rv.owner.op, "is_coordinate", False)
        and any(isinstance(op, _IMPROPER) for op in own_ops(rv, free.values()))
    ]


def can_be_drawn(name: str, free: dict[str, Variable]) -> bool:
    """Tell whether a prior is sure to have random draws. One given by its `logp` may not."""
    ops = own_ops(free[name], free.values())
    is_coordinate = getattr(ops[0], "is_coordinate", False)  # whose draws are not of its density
    return not (is_coordinate or any(isinstance(op, _IMPROPER | CustomDistRV) for op in ops))


def log_normaliser(model: pm.Model, allowed: Collection[str], *, offer: bool = True) -> float:
    """Compute the constant to add to the log prior so that it integrates to 1.

    Raises `ValueError` if there is no known constant. Variables in `allowed` are taken as they
    stand. `offer` says whether the calling function has an `allow_improper` argument for the
    message to suggest.
    """
    free = {rv.name: rv for rv in model.free_RVs}
    if improper := [name for name in improper_priors(free) if name not in allowed]:
        raise ValueError(
            f"The prior of {listing(improper)} is improper, so the evidence is defined only up to "
            "an arbitrary factor. Give it a proper prior or, if every model to be compared shares "
            f"it, pass `allow_improper={improper}`."
        )
    total = 0.0
    for name, rv in free.items():
        if getattr(rv.owner.op, "is_coordinate", False):
            continue
        if not is_discrete(rv) and _has_point_mass(rv, model):
            raise ValueError(
                f"The prior of {name!r} has a point mass, as a censored variable has at its "
                "limits, and an integral would miss it. Declare the continuous variable and clip "
                "it, or choose between it and the point with a `pm.Bernoulli` variable."
            )
        if name not in allowed and not _has_positive_scales(rv):
            raise ValueError(
                f"The `sd_dist` of {name!r} allows negative values, so that the prior would not "
                "integrate to 1. Use one that does not, such as `pm.HalfNormal.dist(1)`."
            )
        correction = _transform_correction(rv, model)
        if correction is None and name not in allowed:
            otherwise = f" If the density is right as it stands, pass `allow_improper={[name]}`."
            raise ValueError(
                f"The {model.rvs_to_transforms[rv].name} transform of {name!r} cuts off part of "
                "its prior, or may do, so that the prior would not integrate to 1. Use "
                "`pm.Truncated` for a bound, or identical priors for ordered values."
                + (otherwise if offer else "")
            )
        total += correction or 0.0
    return total


def require_whole_densities(observed: Mapping[str, Variable], model: pm.Model) -> None:
    """Refuse data whose density has no normalising constant at all."""
    for name, rv in observed.items():
        if any(isinstance(op, _IMPROPER) for op in own_ops(rv, model.basic_RVs)):
            raise ValueError(
                f"The distribution of the data {name!r} is improper, as `pm.ICAR` and `pm.Flat` "
                "are, so they have no evidence. Use a proper one, such as `pm.CAR`."
            )


def _has_point_mass(rv: Variable, model: pm.Model) -> bool:
    ops = own_ops(rv, model.basic_RVs)
    if any(isinstance(op, CensoredRV | DiracDeltaRV | HurdleRV) for op in ops):
        return True
    # Operations that map a whole interval of random values to one value create a point mass.
    flattening = scalar.Clip | scalar.Maximum | scalar.Minimum | scalar.Floor | scalar.Ceil
    flattening |= scalar.RoundHalfToEven | scalar.RoundHalfAwayFromZero | scalar.Sign
    for op in (op for op in ops if isinstance(op, CustomSymbolicDistRV)):
        drawn = random_ancestors(op.inner_outputs[:1])
        if drawn and all(map(is_discrete, drawn)):
            return True
        for node in toposort(op.inner_outputs[:1]):
            varies = [bool(random_ancestors([x])) for x in node.inputs]
            scalar_op = getattr(node.op, "scalar_op", None)
            if isinstance(scalar_op, scalar.Switch) and any(varies) and not all(varies[1:]):
                return True
            if (
                isinstance(scalar_op, flattening)
                and any(varies)
                and not (len(varies) > 1 and all(varies))
            ):
                return True
    return False


def _has_positive_scales(rv: Variable) -> bool:
    if not isinstance(rv.owner.op, LKJCholeskyCovRV):
        return True
    sd_dist = rv.owner.inputs[-1]
    below = pm.logp(sd_dist, pt.full(sd_dist.shape, -1e-6), warn_rvs=False)
    return not np.isfinite(interpreted([], [below])()[0]).any()


def _transform_correction(rv: Variable, model: pm.Model) -> float | None:
    """Compute minus the log of the prior mass that the transform keeps, or None if unknown."""
    transform = model.rvs_to_transforms[rv]
    transform = getattr(transform, "unscaled", transform)  # a change of units keeps all the mass
    if transform is None or _is_default(transform, rv):
        return 0.0
    *inner, last = transform.transform_list if type(transform) is ChainedTransform else [transform]
    if isinstance(last, Ordered):
        keeps_order = all(t.name in _BOUNDING and _is_default(t, rv) for t in inner)
        if last.positive or not keeps_order or not _is_exchangeable(rv):
            return None
        *rows, n = current_shape(rv)
        return math.prod(rows) * math.lgamma(n + 1)
    if transform.name in _BOUNDING:
        return 0.0 if _vanishes_outside(rv, transform, model) else None
    # `pymc.dims` keeps no register of its defaults, which are these or bounds.
    is_dims_default = isinstance(rv.type, XTensorType) and transform.name in ("simplex", "zerosum")
    return 0.0 if is_dims_default else None


def _is_default(transform: Any, rv: Variable) -> bool:
    default = default_transform(rv)
    if isinstance(transform, LeanSimplex):
        return isinstance(default, SimplexTransform)
    if type(transform) is not type(default) or isinstance(default, ChainedTransform):
        return False
    # Only an interval's limits could differ and still fit. They are closures, with no equality.
    return transform.name != "interval" or cloudpickle.dumps(transform) == cloudpickle.dumps(
        default
    )


def _is_exchangeable(rv: Variable) -> bool:
    """Tell whether the entries along the last axis are independent with one distribution."""
    op = rv.owner.op
    if not (isinstance(op, RandomVariable) and op.ndim_supp == 0 and rv.ndim):
        return False

    def is_level(parameter: Any) -> bool:
        if not parameter.ndim or parameter.broadcastable[-1]:
            return True
        value = fixed_value(parameter)
        return value is not None and bool((value == value[..., :1]).all())

    return not any(op.ndims_params) and all(map(is_level, op.dist_params(rv.owner)))


def _vanishes_outside(rv: Variable, transform: Any, model: pm.Model) -> bool:
    """Tell whether the prior is zero beyond both limits of a bounding transform."""
    others = {v: model.rvs_to_values[v] for v in model.basic_RVs if v is not rv}
    parents = dict(zip(others, model.replace_rvs_by_values(list(others)), strict=True))
    (dist,) = replace_vars_in_graphs([rv], parents)
    value = model.rvs_to_values[rv]
    probes = []
    for side in (-1, 1):
        limit = transform.backward(value * 0 + side * 1e300, *dist.owner.inputs)
        for gap in (1e-9, 1e-3, 1.0, 1e3):
            probes.append(as_tensor(pm.logp(dist, limit + side * gap * (1 + abs(limit)))))
            probes[-1] = pm.math.switch(abs(as_tensor(limit)).min() < 1e300, probes[-1], -np.inf)
    probes = unchecked(lowered(probes))
    evaluate = model.compile_fn(
        probes, inputs=model.value_vars, on_unused_input="ignore", mode=INTERPRETED
    )
    with np.errstate(all="ignore"):
        return not np.isfinite(evaluate(model.initial_point(random_seed=0))).any()


def joint_states(variables: dict[str, Variable], shapes: dict[str, tuple[int, ...]]) -> dict:
    """List each variable's value in every joint state, along a new first axis."""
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
    """Return a range that holds every possible value. Any others in it have zero density."""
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
