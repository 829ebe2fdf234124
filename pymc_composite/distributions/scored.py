"""A random variable whose draws and whose log density are given apart."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.graph.basic import Variable

from pymc_composite._support.symbolic import known_value
from pymc_composite._support.upstream import (
    register_logprob,
    register_resize,
    register_support_point,
)


class ScoredRV(SymbolicRandomVariable):
    """The inputs are a random expression, the log density of some observations, and those."""

    default_output = 0
    _print_name = ("Clue", "\\operatorname{Clue}")

    @classmethod
    def rv_op(cls, draws: Variable, logp: Variable, observed: Variable) -> pt.TensorVariable:
        """Build the variable."""
        inner = [x.type() for x in (draws, logp, observed)]
        op = cls(
            inner, [inner[0].copy()], ndim_supp=draws.ndim - logp.ndim, on_unused_input="ignore"
        )
        return op(draws, logp, observed)


@register_logprob(ScoredRV)
def _scored_logprob(op: Any, values: Any, draws: Any, logp: Any, observed: Any, **_: Any) -> Any:
    if not has_same_data(values[0], observed):
        raise ValueError(
            "The observations of a `SuperCompositeEvidence` are part of its density, so they "
            "cannot be replaced. Build it again with the new ones."
        )
    return logp.copy()


@register_resize(ScoredRV)
def _resize_scored(op: Any, rv: Any, new_size: Any, expand: bool = False) -> Any:
    if expand and len(new_size):
        raise NotImplementedError("The clues of a `SuperCompositeEvidence` cannot be resized.")
    return ScoredRV.rv_op(*rv.owner.inputs)


@register_support_point(ScoredRV)
def _scored_support_point(op: Any, rv: Any, draws: Any, logp: Any, observed: Any) -> Any:
    return observed


def has_same_data(value: Variable, fitted: Variable) -> bool:
    """Tell whether `pm.observe` has not put other data in place. Free inputs pass unseen."""
    now, then = known_value(value), known_value(fitted)
    if now is None or then is None:
        return True
    return now.shape == then.shape and np.array_equal(now, then, equal_nan=True)
