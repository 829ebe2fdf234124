"""Missing values, in a clue's observations and in the features that it is conditional on."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise

from pymc_composite._pymc.symbolic import (
    evaluated_near_start,
    fixed_value,
    is_discrete,
    substitute,
    unchecked,
)
from pymc_composite.errors import warn
from pymc_composite.model.clue import Clue
from pymc_composite.model.given_logp import GivenLogpRV


def observed_tensor(name: str, observed: Any, dtype: str) -> pt.TensorVariable:
    """Convert observations to `dtype`, in such a way that `missing_terms` finds the gaps."""
    discrete = np.dtype(dtype).kind != "f"
    if not isinstance(observed, np.ndarray):
        if discrete and not is_discrete(observed):
            # `pm.set_data` may bring fractions later, and the cast would truncate them.
            check = CheckAndRaise(ValueError, f"Clue {name!r} is discrete: give whole numbers.")
            observed = check(observed, pt.all(pt.eq(observed, pt.round(observed))))
        return observed.astype(dtype)
    gaps = np.isnan(observed)
    if not discrete or not gaps.any():
        return pt.constant(observed.astype(dtype))
    marked = np.where(gaps, gap_mark(dtype), observed).astype(dtype)
    if not gaps.ndim:
        return pt.constant(marked)
    # PyMC reads an indexed assignment as a mask, and so stores NaN in `observed_data`.
    return pt.constant(marked)[np.nonzero(gaps)].set(marked[gaps])


def gap_mark(dtype: Any) -> int:
    """Give the whole number that stands for a missing one."""
    return np.iinfo(dtype).min


def missing_terms(value: pt.TensorVariable, ndim_supp: int) -> np.ndarray | None:
    """Flag the terms of the log density that lack an observation; None if there are none."""
    data = fixed_value(value)
    if data is None or data.dtype.kind not in "fi":
        return None
    gaps = np.isnan(data) if data.dtype.kind == "f" else data == gap_mark(data.dtype)
    return gaps.any(axis=tuple(range(-ndim_supp, 0))) if gaps.any() else None


def drop_missing_conditions(
    clue: Clue, observed: Any, model: pm.Model
) -> tuple[pt.TensorVariable, Any]:
    """Mark as missing the terms whose parameters involve a missing value.

    Masking such a term is not enough, because its NaN would reach the gradient. The gaps in the
    parameters are filled too, with values that then only enter masked terms.
    """
    fills = {
        constant: pt.constant(
            np.where(np.isnan(data), data[~np.isnan(data)][0], data), constant.name
        )
        for constant in ancestors([clue.dist], blockers=model.root.basic_RVs)
        if isinstance(constant, pt.TensorConstant)
        and (data := np.asarray(constant.data)).dtype.kind == "f"
        and 0 < np.isnan(data).sum() < data.size
    }
    if not fills:
        return clue.dist, observed
    if not isinstance(observed, np.ndarray):
        raise ValueError(
            f"The parameters of clue {clue.name!r} involve NaN, and its observations can change "
            "through `pm.Data`. Pass the observations as an array, so that those terms drop out."
        )
    (filled,) = substitute([clue.dist], fills)
    value = np.nan_to_num(observed)
    before, after = (_terms_near_start(d, value, model) for d in (clue.dist, filled))
    # A gap need not give NaN: it may be a limit of the support, or be tested by a switch.
    lost = (~np.isnan(after) & (before != after)).any(axis=0)
    lost = np.broadcast_to(lost[(..., *[None] * (observed.ndim - lost.ndim))], observed.shape)
    surprising = lost & ~np.isnan(observed)
    if isinstance(clue.dist.owner.op, GivenLogpRV):
        # A log density holds its own observations, whose gaps give NaN unless they are masked.
        surprising &= (np.nan_to_num(before) != 0).any(axis=0)
    if count := surprising.sum():
        warn(
            f"{count} observations of clue {clue.name!r} drop out, because a value in their "
            "parameters is missing. Set those observations to NaN if that is what you intend, or "
            "else fill the gaps before they enter the model."
        )
    return filled, np.where(lost, np.nan, observed)


def _terms_near_start(dist: pt.TensorVariable, value: np.ndarray, model: pm.Model) -> np.ndarray:
    """Give the log density at the initial point, where a coefficient may be 0, and beside it."""
    model = model.root
    (dist,) = model.replace_rvs_by_values([dist])
    (logp,) = unchecked([pm.logp(dist, value.astype(dist.dtype))])
    return evaluated_near_start(logp, model)
