"""Put new cases in place of the model's own, in its clues, their parameters and the prior."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Cast

from pymc_composite._data.tables import as_index
from pymc_composite._density import in_place_of
from pymc_composite._pymc.symbolic import (
    current_value,
    substitute,
)
from pymc_composite.errors import listing
from pymc_composite.hypotheses.joint.forward import with_gaps
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.hypotheses.replicates.case_reader import CaseReader, Cases, checked, members_of
from pymc_composite.hypotheses.replicates.classes import Replicates
from pymc_composite.hypotheses.replicates.covariates import (
    NamedArray,
    arrays_by_case,
    arrays_of,
    as_constant,
    named_arrays,
    varies_by_replicate,
)
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.clue import replicate_axis
from pymc_composite.model.distributions import is_given_logp


@dataclass(frozen=True)
class NewData:
    """New values by name. Those that have a row for each case have it on their first axis."""

    problem: Problem
    clues: list[BoundClue]
    arrays: dict[str, NamedArray]
    replicates: Replicates
    observations: dict[str, np.ndarray]  # of the clues, unless one of the arrays holds them
    values: dict[str, np.ndarray]  # of the arrays
    # Whether the model was built on these very cases, so that arrays without a name are theirs.
    is_built_in: bool
    is_probe: bool = False  # whether some values are made up, and so may be invalid

    @classmethod
    def read(
        cls,
        given: Cases,
        problem: Problem,
        clues: list[BoundClue],
        log_prior: Variable | None,
        is_training_model: bool,
    ) -> Self:
        """Check and line up what the user gave, which must cover these clues and the prior."""
        built = Replicates.of(clues)
        arrays, reader = named_arrays(problem, clues, log_prior, built.count), CaseReader(given)
        # A covariate may be the observations of a clue that is not scored here.
        known = problem.submodel(problem.null).template.clues.values()
        scored = {clue.name for clue in clues}
        wanted = [c for c in known if c.name in scored or {c.name, *members_of(c)} & set(arrays)]
        values = {k: x for k, a in arrays.items() if (x := reader.array(k, a, problem)) is not None}
        observations = {}
        for clue in wanted:
            # Observations that are computed from named arrays are computed from the new ones too.
            held = [x.name for x in arrays_of(clue.value, problem) if x.name]
            by_columns = not held or not (
                set(held) & set(values) or _before_casting(clue.value).owner
            )
            if (read := reader.clue(clue, by_columns)) is not None:
                observations[clue.name] = read
            elif clue.name in scored and not (is_given_logp(clue.dist) or set(held) & set(values)):
                raise reader.lacking(clue.name if by_columns else held[0])
        if reader.count is None:
            raise ValueError(f"There are no new observations. Give them for {listing(arrays)}.")
        observations = {k: reader.whole(x) for k, x in observations.items()}
        values = {k: x if arrays[k].rows is None else reader.whole(x) for k, x in values.items()}
        by_case = [name for name, array in arrays.items() if array.rows is not None]
        for name in (name for name in by_case if name not in values):
            if (at := _as_observed(name, wanted, observations)) is not None:
                values[name] = observations[at[0]][at[1]]

        replicates = Replicates(reader.count, None, reader.labels)
        new = cls(problem, clues, arrays, replicates, observations, values, False)
        if not is_training_model and new._has_rows_of(built):
            new._require_the_models_own()
            own = {name: array.current for name, array in arrays.items()}
            return replace(new, values=own | values, is_built_in=True)
        if built.count == 1 and not is_training_model:
            raise ValueError(
                "The model was built on one other case, whose values may be part of its clues. "
                "Build it on the cases that are to be scored."
            )
        if absent := [name for name in by_case if name not in values]:
            raise reader.lacking(absent[0])
        return new

    @cached_property
    def observed(self) -> dict[str, np.ndarray]:
        """Each clue's observations, with their axes in the model's order."""
        found = {}
        for clue in self.clues:
            rows = replicate_axis(clue.present.ndim, clue.clue_axis)
            if is_given_logp(clue.dist):
                shape = [
                    self.replicates.count if i == rows else n
                    for i, n in enumerate(clue.present.shape)
                ]
                found[clue.name] = np.zeros(shape)
            elif clue.name in self.observations:
                own = self.observations[clue.name]
                found[clue.name] = own[0, ...] if rows is None else np.moveaxis(own, 0, rows)
            else:
                (value,) = substitute(
                    [graph := _before_casting(clue.value)], self._replacements(graph)
                )
                found[clue.name] = checked(current_value(value).astype(float), clue)
        return found

    @property
    def present(self) -> np.ndarray:
        """Flags, by case and clue, for what was observed."""
        flags = []
        for clue in self.clues:
            gaps = np.isnan(self.observed[clue.name])
            flags.append((clue, ~gaps.any(axis=tuple(range(clue.present.ndim, gaps.ndim)))))
        return self.replicates.present(self.problem, flags)

    @property
    def may_be_invalid(self) -> bool:
        """Whether some case's parameters may be invalid, which must not spoil the other cases."""
        return self.is_probe or any(np.isnan(x).any() for x in self.values.values())

    def with_rows(self, cases: np.ndarray, fills: Mapping[str, np.ndarray]) -> Self:
        """Take these cases, and fill the gaps of some covariates from a row for each of them."""
        values = {k: x if self.arrays[k].rows is None else x[cases] for k, x in self.values.items()}
        observations = {k: x[cases] for k, x in self.observations.items()}
        known = self.problem.submodel(self.problem.null).template.clues.values()
        for name, fill in fills.items():
            values[name] = np.where(np.isnan(values[name]), fill, values[name])
            at = _as_observed(name, known, observations)
            if at is not None and observations[at[0]][at[1]].shape == fill.shape:
                observations[at[0]][at[1]] = values[name]
        replicates = Replicates(len(cases), None, None)
        return replace(
            self, replicates=replicates, observations=observations, values=values, is_built_in=False
        )

    def for_clue(self, clue: BoundClue, others: dict[Variable, Variable]) -> pt.TensorVariable:
        """Rebuild the clue's distribution for the new cases, with some `others` replaced too."""
        if varies_by_replicate(clue):
            self._require_names(clue.dist, f"The parameters of clue {clue.name!r} hold")
        return substitute([clue.dist], others | self._replacements(clue.dist))[0]

    def for_prior(self, log_prior: pt.TensorVariable) -> pt.TensorVariable:
        """Rebuild the log prior for the new cases."""
        if log_prior.ndim == 2:
            self._require_names(log_prior, "The prior holds", " Or pass `prior`.")
        return substitute([log_prior], self._replacements(log_prior))[0]

    def unnamed(self, graph: Variable) -> list[Variable]:
        """List the arrays that seem to have an entry for each replicate, and have no name."""
        found = arrays_by_case(graph, self.problem, Replicates.of(self.clues).count)
        return [root for root in found if not root.name]

    def _require_names(self, graph: Variable, what: str, more: str = "") -> None:
        if not self.is_built_in and self.unnamed(graph):
            raise ValueError(
                f"{what} an array with an entry for each replicate and no name, so its new values "
                "are unknown. Name it after its column, as in `pm.Data('age', x)` or "
                "`pt.as_tensor(x, name='age')`. If no covariate is missing, you may instead build "
                f"the model on the new cases.{more}"
            )

    def _replacements(self, graph: Variable) -> dict[Variable, Variable]:
        found = {}
        for root in (x for x in arrays_of(graph, self.problem) if x.name in self.values):
            values, rows = self.values[root.name], self.arrays[root.name].rows
            values = values if rows is None else np.moveaxis(values, 0, rows)
            found[root] = in_place_of(root, as_constant(values, root))
        return found

    def _has_rows_of(self, built: Replicates) -> bool:
        ours, theirs = built.labels, self.replicates.labels
        return built.count == self.replicates.count and (
            ours is None or theirs is None or as_index(ours).equals(as_index(theirs))
        )

    def _require_the_models_own(self) -> None:
        """Refuse values that differ from the model's, since either could be the ones meant."""
        by_case = {name for name, array in self.arrays.items() if array.rows is not None}
        compared = by_case if self.replicates.count > 1 else set(self.arrays)
        differing = []
        for name in sorted(compared & set(self.values)):
            own, new = self.arrays[name].current, self.values[name]
            if own.shape != new.shape or not (np.isclose(own, new) | np.isnan(new)).all():
                differing.append(name)
        for clue in (c for c in self.clues if c.name in self.observations):
            own = with_gaps(clue)
            rows = replicate_axis(clue.present.ndim, clue.clue_axis)
            own = own[None] if rows is None else np.moveaxis(own, rows, 0)
            new = self.observations[clue.name]
            # Where a covariate has a gap the model holds a filler, and has dropped the observation.
            is_replaced = by_case <= set(self.values) and not self.unnamed(clue.dist)
            if not (np.isclose(own, new) | np.isnan(new) | (np.isnan(own) & is_replaced)).all():
                differing.append(clue.name)
        if differing:
            raise ValueError(
                f"The model seems to be built on these cases, but its {listing(differing)} differs "
                "from what was given. Give the values as the model holds them, after any "
                "transform, and name any covariate that has gaps. For other cases, build it again."
            )


def _as_observed(name: str, clues: Any, observations: Mapping) -> tuple[str, tuple] | None:
    """Find the observations that bear a covariate's name: a whole clue, or one column of it."""
    for clue in (c for c in clues if c.name in observations):
        if name in (members := members_of(clue)):
            return clue.name, (slice(None), members.index(name))
        if name == clue.name:
            return clue.name, (...,)
    return None


def _before_casting(value: Variable) -> Variable:
    """Undo the check and the cast to whole numbers, which a gap would not survive."""
    while value.owner and isinstance(
        getattr(value.owner.op, "scalar_op", value.owner.op), Cast | CheckAndRaise
    ):
        value = value.owner.inputs[0]
    return value
