"""A fit with a θ per replicate, beside a model that declares its clues.

Draws are matched by name, so the model may have been built again, even on other cases. Whatever
the training data decided, such as the class prior, is therefore read from the fit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs

from pymc_composite._density import at_each_draw
from pymc_composite._pymc.symbolic import current_value
from pymc_composite.errors import listing
from pymc_composite.hypotheses.joint.forward import with_gaps
from pymc_composite.hypotheses.joint.summary import locate
from pymc_composite.hypotheses.replicates.case_reader import Cases, members_of
from pymc_composite.hypotheses.replicates.classes import PriorSource
from pymc_composite.hypotheses.replicates.covariates import named_arrays
from pymc_composite.hypotheses.replicates.mixture import mean_column, stand_ins
from pymc_composite.hypotheses.replicates.new_data import NewData
from pymc_composite.hypotheses.replicates.plan import FitPlan, noted_plan
from pymc_composite.hypotheses.replicates.training import TrainingSet
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.record import constants_of
from pymc_composite.pooling.priors import learned_log_prior


@dataclass(frozen=True)
class FittedTraining:
    """`training` and `plan` are the model's, and need not be those of the fit."""

    idata: xr.DataTree
    model: pm.Model
    name: str
    training: TrainingSet
    plan: FitPlan
    inputs: dict[str, pt.TensorVariable]  # for each free variable, by the function's name for it

    @classmethod
    def of(cls, idata: xr.DataTree, model: pm.Model | None, name: str | None) -> Self:
        """Look it up."""
        model, name = pm.modelcontext(model).root, locate(idata, name)
        if (noted := noted_plan(model.named_vars.get(f"{name}_probability"))) is None:
            raise ValueError(
                f"The model has no SuperCompositeEvidence {name!r} with `per_replicate=True`. Pass "
                "the model that was sampled. With one θ for all the data there is nothing to "
                "predict."
            )
        for group, dim, what in (
            (idata["posterior"], f"{name}_hypothesis", "hypotheses"),
            (constants_of(idata), f"{name}_clue", "clues"),
        ):
            own = model.coords[dim]
            if list(map(str, fitted := group.indexes.get(dim, own))) != list(map(str, own)):
                raise ValueError(
                    f"The draws were fitted with the {what} {listing(fitted)}, and the model has "
                    f"{listing(own)}. Build it with the same ones, in the same order."
                )
        training, plan = noted
        return cls(idata, model, name, training, plan, stand_ins(training.problem))

    @property
    def count(self) -> int:
        """The number of draws, in all the chains."""
        return self.idata["posterior"].sizes["chain"] * self.idata["posterior"].sizes["draw"]

    @property
    def mean_probabilities(self) -> np.ndarray:
        """The share of each class among the training cases, as the fit judged them."""
        probabilities = self.idata["posterior"][f"{self.name}_probability"]
        others = [dim for dim in probabilities.dims if dim != f"{self.name}_hypothesis"]
        return probabilities.mean(others).to_numpy()

    @property
    def default_weights(self) -> np.ndarray:
        """The weights that pool the clues, unless others are given."""
        problem = self.training.problem
        if self.training.has_default_weights and self._recorded("mixed_jointly"):
            return np.ones(len(problem.clues))
        return current_value(problem.live_weights())

    @property
    def declared_prior(self) -> pt.TensorVariable | None:
        """The log prior that the user gave the model, if any."""
        prior = self.training.prior
        return prior.logs if prior.source == PriorSource.DECLARED else None

    @property
    def has_prior_from_labels(self) -> bool:
        """Whether the class prior is only a default, which that of learned weights overrides."""
        return self.declared_prior is None and not self._recorded("prior_source")

    def fitted_log_prior(self, weights: Any = None) -> np.ndarray:
        """Read the log prior by (draw, hypothesis), for a model that declares none."""
        labels, shares = self.training.problem.labels, self._recorded("class_shares")
        if self.has_prior_from_labels:
            if (learned := learned_log_prior(weights, labels)) is not None:
                shares = np.exp(learned)
            elif shares is None:  # the fit is from before there was a record, or has no labels
                is_known = self.training.prior.source == PriorSource.LABELS
                shares = self.training.label_counts if is_known else np.ones(len(labels))
        elif self._recorded("prior_source") == PriorSource.LEARNED:
            if (key := f"{self.name}_prevalence") not in self.idata["posterior"]:
                raise ValueError(f"The draws lack {key!r}. Keep it in the fit, or pass `prior`.")
            shares = self.idata["posterior"][key].transpose("chain", "draw", ...).to_numpy()
        elif shares is None:
            raise ValueError(
                "The fit's class prior had parameters or varied by case, and this model declares "
                "none. Build it with the same `prior`, or pass one to `predict`."
            )
        shares = np.broadcast_to(shares.reshape(-1, len(labels)), (self.count, len(labels)))
        with np.errstate(divide="ignore"):
            return np.log(shares / shares.sum(axis=1, keepdims=True))

    def read(self, cases: Cases, clues: list[BoundClue], log_prior: Variable | None) -> NewData:
        """Read new cases, for these clues and this prior."""
        return NewData.read(cases, self.training.problem, clues, log_prior, self._is_training_model)

    def clues_with(self, weights: np.ndarray) -> list[BoundClue]:
        """List the clues that have any of these weights, which must all have been fitted."""
        training, problem = self.training, self.training.problem
        unfitted = (mean_column(problem.weights.current) == 0) & (self.plan.weights.current == 0)
        if (asked := np.flatnonzero(unfitted & (mean_column(weights) != 0))).size:
            absent = listing(problem.clues.labels[i] for i in asked)
            raise ValueError(f"Clue {absent} had no weight in the fit, so give it none here.")
        by_clue = problem.clues.split(weights)
        wanted = [clue for clue in training.clues if by_clue[clue.name].any()] or training.clues
        # A feature that others are conditional on says how to average over it, whatever its weight.
        read = {*named_arrays(problem, wanted, None, training.replicates.count)}
        read |= {clue.name for clue in wanted}
        return [clue for clue in training.clues if {clue.name, *members_of(clue)} & read]

    def at_each_draw(
        self, graphs: Sequence[Variable], progressbar: bool
    ) -> Iterator[Sequence[np.ndarray]]:
        """Evaluate graphs of the `inputs`."""
        return at_each_draw(self.idata, self.model, self.read_by(graphs), graphs, progressbar)

    def at_first_draw(self, graphs: Sequence[Variable]) -> Sequence[np.ndarray]:
        """Evaluate them once."""
        first = self.idata["posterior"].to_dataset().isel(chain=[0], draw=[0])
        idata = xr.DataTree.from_dict({"posterior": first})
        return next(at_each_draw(idata, self.model, self.read_by(graphs), graphs, False))

    def read_by(self, graphs: Sequence[Variable]) -> dict[Variable, pt.TensorVariable]:
        """Select the inputs that these graphs read, by the model's own variables."""
        outside, read = (
            {rv.name for rv in self.training.problem.outside.free},
            set(graph_inputs(graphs)),
        )
        return {
            self.model[k if k in outside else self._prefix + k]: x
            for k, x in self.inputs.items()
            if x in read
        }

    @property
    def _prefix(self) -> str:
        return self.name[: self.name.rfind("::") + 2] if "::" in self.name else ""

    @cached_property
    def _is_training_model(self) -> bool:
        fitted = self.idata["observed_data"].data_vars if "observed_data" in self.idata else {}
        for clue in (c for c in self.training.clues if self._prefix + c.name in fitted):
            then = fitted[self._prefix + clue.name].to_numpy().ravel()
            now = with_gaps(clue).ravel()
            if then.shape != now.shape or (
                then.any() and not ((then == now) | np.isnan(now)).all()
            ):
                return False
        return bool(fitted)

    def _recorded(self, suffix: str) -> Any:
        constants, key = constants_of(self.idata), f"{self.name}_{suffix}"
        return constants[key].to_numpy() if key in constants else None
