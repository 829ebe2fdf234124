"""The survey weight of each unit, and the weight of its clues, as the model's graphs hold them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_composite._density import FlatModel
from pymc_composite._pymc.symbolic import interpreted
from pymc_composite.model.record import counted_variables
from pymc_composite.model.weighted import unweighted


class UnitWeights(NamedTuple):
    """With an entry for every unit of each variable in turn."""

    sample: np.ndarray
    clue: np.ndarray  # the typical weight of the clues
    by_row: np.ndarray  # the sample weights, or else any counts


type WeightReader = Callable[[Sequence[np.ndarray], Mapping[str, int]], UnitWeights]


def weight_reader(flat: FlatModel, names: Iterable[str], model: pm.Model) -> WeightReader:
    """Make the function from the data, and each variable's number of units, to the weights.

    `counts` are no survey weights: they are part of the likelihood, as repeated rows would be.
    """
    names, from_bambi, found = list(names), getattr(model, "response_weights", {}), []
    counted = counted_variables(model)
    for name in names:
        rv = flat.parts.observed.get(name)
        clue, *sample = (rv is not None and unweighted(rv)[1]) or [pt.ones(())]
        found += [sample[0] if sample else pt.as_tensor(from_bambi.get(name, 1.0)), clue]
    evaluate = interpreted(flat.data_inputs, [x.ravel() + 0.0 for x in found])

    def read(arguments: Sequence[np.ndarray], counts: Mapping[str, int]) -> UnitWeights:
        values, sizes = evaluate(*arguments), [counts[name] for name in names]
        # In a single replicate the units are clues, and its one sample weight is common to them.
        by_row = np.concatenate([np.resize(*x) for x in zip(values[::2], sizes, strict=True)])
        sample = np.where(np.repeat([name in counted for name in names], sizes), 1.0, by_row)
        return UnitWeights(sample, np.repeat([*map(kish, values[1::2])], sizes), by_row)

    return read


def kish(weights: np.ndarray) -> float:
    """Compute J over H for independent terms that bear these weights."""
    return float(weights @ weights / weights.sum()) if weights.any() else 0.0
