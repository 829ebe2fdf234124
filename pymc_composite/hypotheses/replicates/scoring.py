"""Score new cases at each draw of ψ: every clue's log-likelihood, and the class prior."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import CAReduce

from pymc_composite._data.memory import require_memory
from pymc_composite._pymc.symbolic import current_shape, is_discrete
from pymc_composite.errors import listing
from pymc_composite.hypotheses.replicates.covariates import (
    averaged_over_donors,
    donors,
    is_index,
    require_like_training,
    training_values,
)
from pymc_composite.hypotheses.replicates.fitted import FittedTraining
from pymc_composite.hypotheses.replicates.mixture import log_likelihoods
from pymc_composite.hypotheses.replicates.new_data import NewData


@dataclass(frozen=True)
class NewScores:
    """`model_prior` is the model's declared prior, if that is the one to use."""

    fit: FittedTraining
    new: NewData
    model_prior: pt.TensorVariable | None

    def at_each_draw(self, progressbar: bool) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield a table by (case, clue, hypothesis), with NaN at the gaps, and any log prior."""
        self._require_like_training()
        self._require_cases_apart()
        count, present, incomplete = self.new.replicates.count, self.new.present, self._incomplete
        rows, shares = self._with_donors() if incomplete.size else (self.new, np.ones(0))
        training_prior = np.log(self.fit.mean_probabilities) if incomplete.size else 0
        for i, (table, log_prior) in enumerate(
            self.fit.at_each_draw(self._graphs(rows), progressbar)
        ):
            table, log_prior = np.array(table), np.array(log_prior)
            if incomplete.size:
                shape = len(incomplete), len(shares)
                by_donor = log_prior[count:] + (training_prior if self.model_prior is None else 0)
                table[incomplete], log_prior[incomplete] = averaged_over_donors(
                    np.nan_to_num(table[count:].reshape(*shape, *table.shape[1:]), neginf=-np.inf),
                    by_donor.reshape(*shape, -1),
                    shares,
                    present[incomplete],
                )
            table = np.where(present[..., None], table[:count], np.nan)
            if not i:
                self._require_some_clue(table, present)
            yield table, None if self.model_prior is None else log_prior[:count]

    @cached_property
    def _gaps(self) -> dict[str, np.ndarray]:
        """Flags for the cases that lack each covariate that any does."""
        flags = {
            name: np.isnan(values).reshape(len(values), -1).any(axis=1)
            for name, values in self.new.values.items()
            if self.new.arrays[name].is_covariate
        }
        return {name: gaps for name, gaps in flags.items() if gaps.any()}

    @cached_property
    def _incomplete(self) -> np.ndarray:
        return np.flatnonzero(np.any(list(self._gaps.values()), axis=0))

    def _with_donors(self) -> tuple[NewData, np.ndarray]:
        """Append to the cases a copy of each incomplete one for every donor."""
        new, arrays = self.new, {name: self.new.arrays[name] for name in self._gaps}
        values, shares = donors(arrays, self.fit.idata, self.fit.name)
        everyone, each = np.arange(new.replicates.count), np.arange(len(shares))
        cases = np.concatenate([everyone, np.repeat(self._incomplete, len(each))])
        shape = len(cases), len(new.problem.clues), 8 * len(new.problem.labels)
        require_memory(shape, "Averaging over missing covariates", "Score fewer cases at a time.")
        chosen = np.concatenate([0 * everyone, np.tile(each, len(self._incomplete))])
        return new.with_rows(cases, {name: x[chosen] for name, x in values.items()}), shares

    def _graphs(self, rows: NewData) -> list[pt.TensorVariable]:
        fit, problem = self.fit, self.new.problem
        table = log_likelihoods(problem, fit.inputs, rows.clues, rows).transpose(1, 2, 0)
        log_prior = pt.zeros(())
        if self.model_prior is not None:
            log_prior = problem.outside.given(rows.for_prior(self.model_prior), fit.inputs)
        return [table, pt.broadcast_to(log_prior, (rows.replicates.count, len(problem.labels)))]

    @property
    def _model_graphs(self) -> list[pt.TensorVariable]:
        priors = [] if self.model_prior is None else [self.model_prior]
        return [*(clue.dist for clue in self.new.clues), *priors]

    def _require_like_training(self) -> None:
        for name, array in self.new.arrays.items():
            old = (
                training_values(name, array, self.fit.idata, self.fit.name)
                if array.is_covariate
                else None
            )
            if old is not None:
                require_like_training(
                    name, self.new.values[name], old, is_index(array, self._model_graphs)
                )

    def _require_cases_apart(self) -> None:
        """Refuse a model in which one case's score depends on the other cases.

        A covariate that is centred inside the graph would be centred anew on the new cases. So the
        first case is scored twice, with another last case.
        """
        new = self.new
        names = [k for k in new.values if new.arrays[k].rows is not None]
        if not names:
            return
        # Arrays without a name fix the number of cases.
        is_fixed = new.is_built_in and any(map(new.unnamed, self._model_graphs))
        if is_fixed and new.replicates.count == 1:
            is_apart = not any(
                isinstance(node.op, CAReduce) and set(current_shape(node.inputs[0])) == {1}
                for node in toposort(self._model_graphs)
            )
        else:
            rows = new if is_fixed else new.with_rows(np.zeros(2, int), {})
            before = {name: np.nan_to_num(rows.values[name], nan=1.0) for name in names}
            after = {name: values.copy() for name, values in before.items()}
            for name, values in after.items():
                values[-1] = (
                    values[-1] != 1 if is_discrete(new.arrays[name].variable) else values[-1] + 1
                )
            probes = (replace(rows, values=rows.values | x, is_probe=True) for x in (before, after))
            first, second = (
                [x[0] for x in self.fit.at_first_draw(self._graphs(p))] for p in probes
            )
            is_apart = all(
                np.allclose(a, b, equal_nan=True) for a, b in zip(first, second, strict=True)
            )
        if not is_apart:
            raise ValueError(
                f"A case's score depends on the other cases' {listing(names)}, as when the model "
                "takes their mean or sd. Centre and scale with fixed numbers instead."
            )

    def _require_some_clue(self, table: np.ndarray, present: np.ndarray) -> None:
        """Refuse a case whose every clue is lost to a gap that could not be averaged over."""
        lost = np.isnan(table).all(axis=(1, 2)) & (present.sum(axis=1) > 1)
        by_case = {
            name: np.isnan(values).reshape(len(values), -1)
            for name, values in self.new.values.items()
            if self.new.arrays[name].rows is not None
        }
        for case in np.flatnonzero(lost):
            if by_case and not all(gaps[case].all() for gaps in by_case.values()):
                names = [name for name, gaps in by_case.items() if gaps[case].any()]
                raise ValueError(
                    f"Every clue of new case {case} drops out, for want of {listing(names)}. A "
                    "covariate inside `Clue.from_logp` cannot be averaged over. Give its value."
                )
