"""The replicates of a problem with a θ for each, and the labels that are known."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from pymc_composite._support.labels import aligned, positions_by_label, row_labels
from pymc_composite._support.symbolic import current_shape
from pymc_composite._support.tables import as_list, as_pandas
from pymc_composite.clues import BoundClue
from pymc_composite.clues.axes import by_replicate_and_clue, replicate_axis
from pymc_composite.errors import listing
from pymc_composite.hypotheses import Problem


@dataclass(frozen=True)
class Replicates:
    """What the clues say of their shared replicate axis."""

    count: int
    dim: str | None
    labels: pd.Index | None

    @classmethod
    def of(cls, clues: list[BoundClue]) -> Self:
        """Read the axis, which must have one length in all the clues."""
        counts = {c.name: len(by_replicate_and_clue(c.present, c.clue_axis)) for c in clues}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"The clues have different numbers of replicates: {counts}. With "
                "`per_replicate=True` give each the same rows, with NaN where it is missing."
            )
        axes = [(c, replicate_axis(c.present.ndim, c.clue_axis)) for c in clues]
        dim = next((c.dims[axis] for c, axis in axes if c.dims and axis is not None), None)
        return cls(counts[clues[0].name], dim, clues[0].replicates)

    def order_of(self, values: Any, what: str) -> np.ndarray:
        """Give the order that puts the rows of `values` in that of the replicates."""
        if (rows := len(as_pandas(values))) != self.count:
            raise ValueError(
                f"{what} has {rows} rows, but the clues have {self.count} replicates. Give "
                "one for each."
            )
        return aligned(np.arange(self.count), row_labels(values), self.labels, what)


def allowed_classes(observed: Any, problem: Problem, replicates: Replicates) -> np.ndarray:
    """Flag the hypotheses that each replicate's label, if it is known, leaves open."""
    allowed = np.ones((replicates.count, len(problem.labels)), dtype=bool)
    if observed is None:
        return allowed
    if isinstance(observed, str | Mapping) or not hasattr(as_pandas(observed), "__len__"):
        raise TypeError(
            "`observed` must be a sequence with a hypothesis's label for each replicate, and None "
            "or NaN where that is unknown."
        )
    order = replicates.order_of(observed, "`observed`")
    values = observed.to_numpy() if isinstance(observed, xr.DataArray) else observed
    given = as_list(values)
    position = positions_by_label(problem.labels)
    for row, label in enumerate(given[i] for i in order):
        label = tuple(label) if isinstance(label, list) else label
        if label in position:
            allowed[row] = np.arange(len(problem.labels)) == position[label]
        elif pd.isna(label) is not True:
            raise ValueError(
                f"`observed` has the unknown label {listing([label])}. Use the labels "
                f"{listing(problem.labels)}, and None or NaN for a replicate that has none."
            )
    return allowed


def prior_by_replicate(
    log_prior: pt.TensorVariable, prior: Any, replicates: Replicates
) -> pt.TensorVariable:
    """Check the shape of the logs of `prior`, and put any rows in the replicates' order."""
    shape = current_shape(log_prior)
    if shape[:-1] not in ((), (replicates.count,)):
        raise ValueError(
            f"The prior has shape {shape}. Give shape {shape[-1:]}, or "
            f"{(replicates.count, shape[-1])} for a prior per replicate."
        )
    if len(shape) == 2 and row_labels(prior) is not None:
        return pt.constant(log_prior.data[replicates.order_of(prior, "The prior")])
    return log_prior
