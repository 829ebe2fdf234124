"""Observed variables in which each row's term depends on the other rows.

Most terms depend on their own row alone, and the library relies on that wherever it weights a term,
leaves one out or asks which terms a parameter touches. In Cox's partial likelihood a row is also
part of the other rows' risk sets. Such a variable is an `InteractingRV`, and code that treats rows
as separate asks `interacting_part` first.
"""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite._pymc.symbolic import is_random
from pymc_composite.model.distributions import SitesRV


class InteractingRV(SitesRV):
    """A variable with one term for each row, whose weights must enter the log density itself."""

    @classmethod
    def logp(cls, value: Any, *parameters: Any, weights: Any = 1.0) -> pt.TensorVariable:
        """Compute the weighted terms. A row of weight 0, or with a gap, is as if it were absent."""
        raise NotImplementedError

    def counted(self, dist: pt.TensorVariable) -> pt.TensorVariable:
        """Rebuild `dist`, whose operation this is, so that weights stand for repeated rows."""
        raise NotImplementedError

    def separable(self, terms: pt.TensorVariable) -> pt.TensorVariable:
        """Rewrite the `terms` so that each depends on just the parameters that its own row reads.

        The values have no meaning. They show which rows a parameter belongs to.
        """
        raise NotImplementedError


def interacting_part(rv: Variable) -> Variable | None:
    """Find the `InteractingRV` of an observed variable, under any weights or calibration."""
    while is_random(rv):
        if isinstance(rv.owner.op, InteractingRV):
            return rv
        rv = rv.owner.inputs[0]
    return None
