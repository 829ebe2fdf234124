"""Find a `SuperCompositeEvidence` with a θ per replicate in a model, and its ψ in the draws."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite.clues import BoundClue
from pymc_composite.errors import listing
from pymc_composite.super_composite.likelihoods import stand_ins
from pymc_composite.super_composite.summary import locate
from pymc_composite.super_composite.training import TrainingSet


@dataclass(frozen=True)
class FittedTraining:
    """Draws are matched by name, so the model may have been built again since they were made."""

    model: pm.Model
    name: str
    training: TrainingSet
    inputs: dict[str, pt.TensorVariable]  # for each free variable, by the function's name for it

    @classmethod
    def of(cls, idata: xr.DataTree, model: pm.Model | None, name: str | None) -> Self:
        """Look it up."""
        model, name = pm.modelcontext(model).root, locate(idata, name)
        variable = model.named_vars.get(f"{name}_probability")
        training = getattr(getattr(variable, "tag", None), "training", None)
        if training is None:
            raise ValueError(
                f"The model has no SuperCompositeEvidence {name!r} with `per_replicate=True`. Pass "
                "the model that was sampled. With one θ for all the data there is nothing to "
                "predict."
            )
        fitted, own = (
            list(idata["posterior"].indexes[f"{name}_hypothesis"]),
            model.coords[f"{name}_hypothesis"],
        )
        if list(map(str, fitted)) != list(map(str, own)):
            raise ValueError(
                f"The draws were fitted with the hypotheses {listing(fitted)}, and the model has "
                f"{listing(own)}. Build it with the same ones, in the same order."
            )
        return cls(model, name, training, stand_ins(training.problem))

    @property
    def by_variable(self) -> dict[Variable, pt.TensorVariable]:
        """The inputs, by the model's own variables."""
        prefix = self.name[: self.name.rfind("::") + 2] if "::" in self.name else ""
        outside = {rv.name for rv in self.training.problem.outside.free}
        return {self.model[k if k in outside else prefix + k]: x for k, x in self.inputs.items()}

    def clues_with(self, weights: np.ndarray) -> list[BoundClue]:
        """List the clues that have any of these weights, which must all have been fitted."""
        wanted = [name for name, w in self.training.problem.clues.split(weights).items() if w.any()]
        if absent := set(wanted) - {clue.name for clue in self.training.clues}:
            raise ValueError(
                f"Clue {listing(sorted(absent))} had no weight in the fit, so give it none here."
            )
        return [clue for clue in self.training.clues if clue.name in wanted or not wanted]
