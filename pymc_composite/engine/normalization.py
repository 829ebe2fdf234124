"""Does each prior integrate to 1? Sampling does not care, but an evidence does."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.multivariate import ICARRV
from pymc.distributions.transforms import ChainedTransform, Ordered
from pymc.pytensorf import replace_vars_in_graphs
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.xtensor.type import XTensorType

from pymc_composite._support.symbolic import (
    INTERPRETED,
    as_tensor,
    current_shape,
    fixed_value,
    lowered,
    random_ancestors,
    unchecked,
)
from pymc_composite._support.upstream import default_transform
from pymc_composite.errors import listing

_BOUNDING = ("log", "log_exp_m1", "logodds", "interval")


def name_set(names: str | Iterable[Any] | None) -> set[str]:
    """Read `allow_improper`: one name, or several names or variables."""
    if isinstance(names, bool):
        raise TypeError("`allow_improper` lists variables by name, as in `allow_improper=['mu']`.")
    given = [names] if isinstance(names, str | Variable) else [] if names is None else names
    return {getattr(name, "name", name) for name in given}


def improper_priors(free: dict[str, Variable]) -> list[str]:
    """Name the variables whose prior has an infinite integral."""
    found = []
    for name, rv in free.items():
        # A random walk, say, is improper if the distribution that it starts from is.
        pieces = [rv, *random_ancestors(rv.owner.inputs, blockers=list(free.values()))]
        ops = [getattr(piece.owner.op, "core_op", piece.owner.op) for piece in pieces]
        if any(isinstance(op, FlatRV | HalfFlatRV | ICARRV) for op in ops):
            found.append(name)
    return found


def log_normaliser(model: pm.Model, allowed: Collection[str], *, offer: bool = True) -> float:
    """Give what makes the prior integrate to 1. Variables in `allowed` are taken as they stand.

    Messages `offer` to allow more only if the function that the user called can.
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
        if isinstance(rv.owner.op, CensoredRV):
            raise ValueError(
                f"The free variable {name!r} is censored, and an integral would miss the mass at "
                "its limits. Declare the uncensored variable, and clip it."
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


def _transform_correction(rv: Variable, model: pm.Model) -> float | None:
    """Give minus the log of the prior mass that the transform keeps, or None if unknown."""
    transform = model.rvs_to_transforms[rv]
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
    # Transforms hold closures, and have no equality of their own.
    return transform is default or cloudpickle.dumps(transform) == cloudpickle.dumps(default)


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
