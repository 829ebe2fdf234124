"""Check clues against the model that they are about to join, without changing it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_composite._data.labels import require_unique
from pymc_composite._pymc.symbolic import random_ancestors
from pymc_composite.errors import listing
from pymc_composite.model.alignment import Aligner
from pymc_composite.model.clue import Clue
from pymc_composite.model.geometry import Geometry
from pymc_composite.model.given_logp import GivenLogpRV
from pymc_composite.model.missing import drop_missing_conditions, observed_tensor
from pymc_composite.pooling.weights import ClueIndex


@dataclass(frozen=True)
class BoundClue:
    """A clue whose observations are in the model's order."""

    name: str
    dist: pt.TensorVariable
    value: pt.TensorVariable
    present: np.ndarray  # for each term of the log density, whether it has its observation
    clue_axis: int | None
    members: list[Any] | None
    dims: tuple[str, ...] | None
    labels: list[pd.Index | None]  # of each axis of the observations
    # Labels and length of each dim that the model lacked.
    new_dims: dict[str, tuple[Sequence[Any] | None, int]]
    replicates: pd.Index | None  # their labels, if any clue of the pool has them
    geometry: Geometry | None


def clue_list(clues: Clue | Iterable[Clue]) -> list[Clue]:
    """Read one clue or several."""
    if isinstance(clues, Mapping):
        clues = clues.values()
    given = list(clues) if isinstance(clues, Iterable) else [clues]
    if strangers := [item for item in given if not isinstance(item, Clue)]:
        raise TypeError(
            f"Clues must be `Clue` objects, not {type(strangers[0]).__name__}. Wrap each as "
            "`Clue(name, dist, observed)`."
        )
    if not given:
        raise ValueError("There are no clues. Give at least one `Clue`.")
    require_unique((clue.name for clue in given), "Clue names")
    return given


def bind_clues(clues: Clue | Iterable[Clue], model: pm.Model) -> list[BoundClue]:
    """Align one clue or several with `model` and with each other."""
    given = clue_list(clues)
    aligner = Aligner(model, given)
    aligned = [aligner.align(clue) for clue in given]
    bound = []
    for clue, (observed, labels) in zip(given, aligned, strict=True):
        _refuse_foreign_variables(clue, model)
        dist, observed = drop_missing_conditions(clue, observed, model)
        value = observed_tensor(clue.name, observed, dist.dtype)
        present = np.ones(clue.batch_shape, dtype=bool)
        if isinstance(observed, np.ndarray):
            present &= ~np.isnan(observed).reshape((*present.shape, -1)).any(axis=-1)
        new_dims = {
            dim: (aligner.coords[dim], length)
            for dim, length in aligner.new_lengths.items()
            if dim in (clue.dims or ())
        }
        axes = clue.clue_axis, _members(clue, labels), clue.dims, labels, new_dims
        places = aligner.replicates(clue), clue.geometry
        bound.append(BoundClue(clue.name, dist, value, present, *axes, *places))
    return bound


def clue_index(clues: Sequence[BoundClue]) -> ClueIndex:
    """Give the names by which weights refer to `clues`."""
    return ClueIndex((clue.name, clue.members) for clue in clues)


def _members(clue: Clue, labels: Sequence[pd.Index | None]) -> list[Any] | None:
    if clue.clue_axis is None:
        return None
    own = labels[clue.clue_axis]
    members = list(range(clue.shape[clue.clue_axis]) if own is None else own)
    require_unique(members, f"The labels on the clue axis of {clue.name!r}")
    return members


def _refuse_foreign_variables(clue: Clue, model: pm.Model) -> None:
    strays = random_ancestors(clue.dist.owner.inputs, blockers=model.root.basic_RVs)
    names = sorted({stray.name for stray in strays if stray.name})
    if isinstance(clue.dist.owner.op, GivenLogpRV) and strays:
        raise ValueError(
            f"The log density of clue {clue.name!r} holds random variables that are not the "
            f"model's own ({listing(names) or 'unnamed'}), so its gradient would be wrong. "
            "`pm.logp` makes such copies for censored and other derived distributions: pass the "
            "distribution itself, as `Clue(name, dist, observed)`."
        )
    if names:
        raise ValueError(
            f"Clue {clue.name!r} depends on {listing(names)}, which belongs to another model or "
            "was copied by `pm.logp`. Build the clue from this model's own variables."
        )
