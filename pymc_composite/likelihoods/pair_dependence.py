"""Where each pairwise likelihood keeps the dependence of its pairs, and how to move that.

`check_pairs` adds a *shift* to each pair's dependence, on a scale that has no limits: Fisher's z
for a correlation, and the log for a semivariogram. It reports the result in the field's usual
measure, which for maxima is the extremal coefficient: 1 if two sites move as one, and 2 if they are
independent.
"""

from dataclasses import dataclass, replace
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite.likelihoods.copula_variable import CopulaRV
from pymc_composite.likelihoods.marginal import NormalPairRV
from pymc_composite.likelihoods.max_stable_density import BrownResnickRV, ExtremalTRV
from pymc_composite.likelihoods.ordinal_density import OrdinalPairRV


@dataclass(frozen=True)
class Shifted:
    """A variable rebuilt with its dependence shifted, and the measure of that dependence."""

    variable: Variable
    dependence: pt.TensorVariable
    measure: str


def shifted_pairs(dist: Variable, shift: pt.TensorVariable) -> Shifted | None:
    """Shift the dependence of a ready-made pairwise variable, or return None for any other."""
    op, (_, count, *parameters) = dist.owner.op, dist.owner.inputs
    if isinstance(op, CopulaRV):
        corr, design = (
            _shifted_correlation(parameters[0], shift),
            replace(op.labels, is_level=False),
        )
        return Shifted(op.rv_op(count, corr, *parameters[1:], labels=design), corr, "correlation")
    if isinstance(op, NormalPairRV):
        corr = _shifted_correlation(parameters[-1], shift)
        return Shifted(op.rv_op(*parameters[:-1], corr, size=count), corr, "correlation")
    if isinstance(op, OrdinalPairRV):
        parameters[-1] = dependence = _shifted_correlation(parameters[-1], shift)
        measure = "correlation"
    elif isinstance(op, BrownResnickRV):
        parameters[-1] = gamma = parameters[-1] * pt.exp(shift)
        dependence, measure = 1 + pt.erf(pt.sqrt(gamma) / 2), "extremal coefficient"
    elif isinstance(op, ExtremalTRV):
        parameters[-2] = corr = _shifted_correlation(parameters[-2], shift)
        nu = parameters[-1] + 1
        dependence = 2 * op.student_cdf(pt.sqrt(nu * (1 - corr) / (1 + corr)), nu)
        measure = "extremal coefficient"
    else:
        return None
    return Shifted(op.rv_op(count, *parameters, labels=op.labels), dependence, measure)


def _shifted_correlation(corr: Any, shift: Any) -> pt.TensorVariable:
    return pt.tanh(pt.arctanh(corr) + shift)
