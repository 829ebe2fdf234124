"""Find the parameters of each observed distribution, and the scale on which each is unbounded."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.special import Softmax

from pymc_composite._support.symbolic import is_discrete, is_random
from pymc_composite.builders.variable import SitesRV
from pymc_composite.clues.given_logp import GivenLogpRV
from pymc_composite.distributions.scored import ScoredRV
from pymc_composite.distributions.weighted import unweighted

type Map = Callable[[Variable], Variable]

# From a parameter to its predictor, and back.
LINKS: dict[str, tuple[Map, Map]] = {
    "identity": (lambda x: x, lambda x: x),
    "log": (pt.log, pt.exp),
    "logit": (lambda p: pt.log(p) - pt.log1p(-p), pt.sigmoid),
    "log share": (pt.log, lambda x: pt.special.softmax(x, axis=-1)),
}
# What users apply to a linear predictor, and what they may wrap around that.
_INVERSE_LINKS = (
    scalar.Exp | scalar.Sigmoid | scalar.Softplus | scalar.Erf | scalar.Erfc | scalar.Tanh
)
_ARITHMETIC = (
    scalar.Add
    | scalar.Sub
    | scalar.Mul
    | scalar.TrueDiv
    | scalar.Neg
    | scalar.Cast
    | scalar.Identity
)


class OutOfReachError(ValueError):
    """The likelihood's own parameters cannot be told apart term by term."""


@dataclass(frozen=True)
class Parameter:
    """A tensor through which the free variables reach an observed distribution."""

    variable: pt.TensorVariable
    core: int  # how many of its last axes belong to one term
    is_linear: bool  # it is the argument of an inverse link, and so may take any value


def parameters_of(
    name: str, rv: Variable, free: Collection[Variable], observed: Collection[Variable]
) -> list[Parameter]:
    """List them for one observed variable, in an order that depends only on its structure."""
    known = {*free, *observed}

    def varies(x: Variable) -> bool:
        return not is_discrete(x) and any(v in free for v in ancestors([x], blockers=known))

    def walk(dist: Variable, extra: int) -> Iterator[Parameter]:
        op, node = dist.owner.op, dist.owner
        has_signature = getattr(op, "signature", None) is not None
        if isinstance(op, SitesRV):
            raise OutOfReachError(f"the terms of {name!r} share the parameters of their sites")
        if isinstance(op, GivenLogpRV | ScoredRV) or not (has_signature or op.ndim_supp == 0):
            raise OutOfReachError(
                f"{name!r} is given as a log density, a series or a mixture over hypotheses"
            )
        tensors = [x for x in node.inputs if isinstance(x, pt.TensorVariable)]
        inputs = op.dist_params(node) if has_signature else tensors
        for i, x in enumerate(inputs):
            core = extra + (op.ndims_params[i] if has_signature else 0)
            if is_random(x) and x not in known:  # a mixture's component, say
                yield from walk(x, core - x.owner.op.ndim_supp)
            elif varies(x):
                linear = _before_inverse_link(x, varies)
                yield Parameter(x if linear is None else linear, core, linear is not None)

    found: dict[Variable, Parameter] = {}
    for parameter in walk(unweighted(rv)[0], 0):
        found.setdefault(parameter.variable, parameter)
    return list(found.values())


def _before_inverse_link(x: Variable, varies: Callable[[Variable], bool]) -> Variable | None:
    while x.owner is not None:
        op = getattr(x.owner.op, "scalar_op", x.owner.op)
        is_link = isinstance(op, _INVERSE_LINKS | Softmax)
        only_pads = isinstance(op, DimShuffle) and op.is_left_expand_dims
        if not (is_link or only_pads or isinstance(op, _ARITHMETIC | ViewOp)):
            break
        if len(inputs := list(filter(varies, x.owner.inputs))) != 1:
            break
        if is_link:
            return inputs[0]
        x = inputs[0]
    return None
