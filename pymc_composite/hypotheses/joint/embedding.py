"""What hypotheses need in order to live in one model: its coords, and one shape of ψ."""

from typing import Any

import pymc as pm

from pymc_composite._pymc.symbolic import current_shape, current_value
from pymc_composite.errors import listing
from pymc_composite.hypotheses.problem import Problem


def coords_of(model: pm.Model) -> dict[str, Any]:
    """Give the coords for a sub-model, numbering any dim that has only a length."""
    return {
        dim: range(int(current_value(model.dim_lengths[dim]))) if labels is None else labels
        for dim, labels in model.coords.items()
    }


def require_same_nuisance(problem: Problem) -> None:
    """Refuse hypotheses that declare different nuisance parameters."""

    def shapes(position: int) -> dict[str, tuple[int, ...]]:
        return {name: current_shape(rv) for name, rv in problem.nuisance(position).items()}

    under_null = shapes(problem.null)
    for j in {problem.submodel(j).template: j for j in problem.rivals}.values():
        if shapes(j) != under_null:
            raise ValueError(
                f"Hypothesis {listing([problem.labels[j]])} declares the nuisance parameters "
                f"{shapes(j)}, but the null declares {under_null}. They must have the same names "
                "and shapes here. `hypothesis_odds` lets them differ."
            )
