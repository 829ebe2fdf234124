"""The replicates of a problem with a θ for each: their known labels, and their class prior."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from pymc_composite._data.labels import aligned, positions_by_label, row_labels
from pymc_composite._data.tables import as_list, as_pandas
from pymc_composite._pymc.symbolic import current_shape
from pymc_composite.errors import listing
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.clue import by_replicate_and_clue, replicate_axis
from pymc_composite.model.interacting import interacting_part


@dataclass(frozen=True)
class Replicates:
    """What the clues say of their shared replicate axis."""

    count: int
    dim: str | None
    labels: pd.Index | None

    @classmethod
    def of(cls, clues: list[BoundClue]) -> Self:
        """Read the axis, which must have one length in all the clues."""
        if tied := [c.name for c in clues if interacting_part(c.dist) is not None]:
            raise ValueError(
                f"Each row of {listing(tied)} is in the other rows' risk sets, so it cannot have a "
                "hypothesis of its own. Give all the rows one θ, or model the baseline hazard "
                "with a distribution such as `pm.Weibull` under `pm.Censored`."
            )
        counts = {c.name: len(by_replicate_and_clue(c.present, c.clue_axis)) for c in clues}
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"The clues have different numbers of replicates: {counts}. With "
                "`per_replicate=True` give each the same rows, with NaN where it is missing."
            )
        axes = [(c, replicate_axis(c.present.ndim, c.clue_axis)) for c in clues]
        dim = next((c.dims[axis] for c, axis in axes if c.dims and axis is not None), None)
        return cls(counts[clues[0].name], dim, clues[0].replicates)

    def present(
        self, problem: Problem, flags: Iterable[tuple[BoundClue, np.ndarray]]
    ) -> np.ndarray:
        """Tell, by replicate and clue, whether any term was observed, from each clue's flags."""
        present = np.zeros((self.count, len(problem.clues)), dtype=bool)
        for clue, own in flags:
            span = problem.clues.spans[clue.name]
            present[:, span] = by_replicate_and_clue(own, clue.clue_axis) > 0
        return present

    def order_of(self, values: Any, what: str) -> np.ndarray:
        """Find the order that puts the rows of `values` in that of the replicates."""
        if (rows := len(as_pandas(values))) != self.count:
            raise ValueError(
                f"{what} has {rows} rows, but the clues have {self.count} replicates. Give "
                "one for each."
            )
        return aligned(np.arange(self.count), row_labels(values), self.labels, what)


class PriorSource(IntEnum):
    """Where a class prior comes from. A fit stores the number."""

    LABELS = 0  # their shares, since every replicate has one
    LEARNED = 1  # a variable of the model, `{name}_prevalence`
    DECLARED = 2  # the user's `prior`


@dataclass(frozen=True)
class ClassPrior:
    """The prior over each replicate's θ. Its `logs` are unused if it is learned."""

    source: PriorSource
    logs: pt.TensorVariable
    learned_as: str | None  # the name of the variable


def read_labels(observed: Any, hypotheses: list[Hashable]) -> np.ndarray:
    """Flag, row by row as they were given, the hypotheses that each label leaves open."""
    if isinstance(observed, str | Mapping) or not hasattr(as_pandas(observed), "__len__"):
        raise TypeError(
            "`observed` must be a sequence with a hypothesis's label for each replicate, and None "
            "or NaN where that is unknown."
        )
    given = as_list(observed.to_numpy() if isinstance(observed, xr.DataArray) else observed)
    allowed = np.ones((len(given), len(hypotheses)), dtype=bool)
    position = positions_by_label(hypotheses)
    for row, label in enumerate(given):
        label = tuple(label) if isinstance(label, list) else label
        if label in position:
            allowed[row] = np.arange(len(hypotheses)) == position[label]
        elif pd.isna(label) is not True:
            raise ValueError(
                f"`observed` has the unknown label {listing([label])}. Use the labels "
                f"{listing(hypotheses)}, and None or NaN for a replicate that has none."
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
