"""A random variable whose draws and whose log density are separate expressions.

`SuperCompositeEvidence` sums the hypothesis out of its clues, so their log density is not one that
PyMC could derive from the way they are drawn. A `ScoredRV` takes both as inputs. Its log density
was built for particular observations, and so it refuses any others.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, graph_inputs

from pymc_composite._pymc.copying import copy_model
from pymc_composite._pymc.symbolic import as_tensor, current_value, known_value
from pymc_composite._pymc.upstream import (
    register_logprob,
    register_resize,
    register_support_point,
)


class ScoredRV(SymbolicRandomVariable):
    """The inputs are a random expression, the log density of some observations, and those.

    One with a `refusal` raises that in place of its log density, and can still be drawn from.
    """

    default_output = 0
    refusal: str | None = None
    _print_name = ("Clue", "\\operatorname{Clue}")

    @classmethod
    def rv_op(cls, *inputs: Variable, refusal: str | None = None) -> pt.TensorVariable:
        """Build the variable."""
        inner = [x.type() for x in inputs]
        support = inputs[0].ndim - inputs[1].ndim
        op = cls(inner, [inner[0].copy()], ndim_supp=support, on_unused_input="ignore")
        op.refusal = refusal
        return op(*inputs)


class TemperedRV(ScoredRV):
    """A variable whose log density is tempered about a mode, and holds only while that does.

    The further inputs are the plain log density, the `pm.Data` that it reads, their values when
    the mode was found, and the free variables.
    """

    @classmethod
    def of(
        cls,
        draws: Variable,
        logp: Variable,
        observed: Variable,
        plain: Variable,
        free: Sequence[Variable],
    ) -> pt.TensorVariable:
        """Build the variable."""
        roots = graph_inputs([plain], blockers=free)
        shared = [x for x in roots if isinstance(x, SharedVariable) and hasattr(x, "dtype")]
        data = pt.concatenate([pt.zeros(1), *(as_tensor(x).ravel() for x in shared)])
        then = pt.constant(current_value(data))
        return cls.rv_op(draws, logp, observed, plain, data, then, *map(as_tensor, free))


@register_logprob(ScoredRV)
def _scored_logprob(
    op: Any, values: Any, draws: Any, logp: Any, observed: Any, *rest: Any, **_: Any
) -> Any:
    if op.refusal:
        raise ValueError(op.refusal)
    if not has_same_data(values[0], observed):
        raise ValueError(
            "The observations of a `SuperCompositeEvidence` are part of its density, so they "
            "cannot be replaced. Build it again with the new ones."
        )
    if isinstance(op, TemperedRV):
        _, data, then, *free = rest
        if not has_same_data(data, then) or any(known_value(x) is not None for x in free):
            raise ValueError(
                "This `SuperCompositeEvidence` was set up to count each replicate once for its "
                "shared parameters. Since then its data have changed, or a parameter was fixed. "
                "Build it again."
            )
    return logp.copy()


@register_resize(ScoredRV)
def _resize_scored(op: Any, rv: Any, new_size: Any, expand: bool = False) -> Any:
    if expand and len(new_size):
        raise NotImplementedError("The clues of a `SuperCompositeEvidence` cannot be resized.")
    return type(op).rv_op(*rv.owner.inputs, refusal=op.refusal)


@register_support_point(ScoredRV)
def _scored_support_point(
    op: Any, rv: Any, draws: Any, logp: Any, observed: Any, *rest: Any
) -> Any:
    return observed


def tempered_variables(model: pm.Model) -> list[Variable]:
    """Find the variables of this kind inside the model's observed ones."""
    found = ancestors(model.observed_RVs, blockers=model.free_RVs)
    return [x for x in found if x.owner and isinstance(x.owner.op, TemperedRV)]


def untempered(model: pm.Model) -> pm.Model:
    """Copy the model with its plain log densities, which a sandwich needs, if any is tempered."""
    definitions = {}
    for variable in tempered_variables(model):
        draws, _, observed, plain, *_ = variable.owner.inputs
        definitions[variable] = ScoredRV.rv_op(draws, plain, observed)
    return copy_model(model, definitions) if definitions else model


def has_same_data(value: Variable, fitted: Variable) -> bool:
    """Tell whether `pm.observe` has not put other data in place. Free inputs pass unseen."""
    now, then = known_value(value), known_value(fitted)
    if now is None or then is None:
        return True
    return now.shape == then.shape and np.array_equal(now, then, equal_nan=True)
