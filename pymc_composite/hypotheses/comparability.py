"""Checks that the ratio of a rival's likelihood to the null's has a meaning.

- Both must score the same observations.
- Each observation must be scored by a probability under both, or by a density under both. A density
  has units and a probability has none, so their ratio would change with the units.
- Training data, the ordinary observed variables in the user's function, are part of the prior of ψ.
  They have weight 1, so they must not carry information about θ.

Breaking any of these raises no error in PyMC, and gives odds that look plausible.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pymc as pm
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pymc.pytensorf import replace_vars_in_graphs
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_composite._density import GraphStructure, ModelParts
from pymc_composite._pymc.symbolic import current_value, is_discrete, random_ancestors
from pymc_composite._pymc.upstream import HurdleRV
from pymc_composite.errors import listing
from pymc_composite.model.binding import BoundClue

_ROUNDING = scalar.Floor | scalar.Ceil | scalar.RoundHalfToEven | scalar.RoundHalfAwayFromZero


@dataclass(frozen=True)
class ClueObservations:
    """The observations of one clue, with a row for each member along its clue axis."""

    values: np.ndarray  # (member, everything else), with NaN for gaps
    layout: Hashable  # the shape of the observations, and the labels of the members
    masses: np.ndarray  # whether each value is scored by a probability, and not by a density

    @classmethod
    def of(cls, clue: BoundClue) -> "ClueObservations":
        """Read a clue's observations."""
        values = current_value(clue.value).astype(float)
        values[~clue.present] = np.nan
        both = np.stack([values, point_masses(clue.dist, values) & ~np.isnan(values)])
        both = both[:, None] if clue.clue_axis is None else np.moveaxis(both, clue.clue_axis + 1, 1)
        layout = both.shape[1:], None if clue.members is None else tuple(clue.members)
        by_member, masses = both.reshape(2, both.shape[1], -1)
        return cls(by_member, layout, masses > 0)

    def matches(self, other: "ClueObservations | None") -> np.ndarray:
        """Flag the members that have the same observations in `other`."""
        if other is None or other.layout != self.layout:
            return np.zeros(len(self.values), dtype=bool)
        both_missing = np.isnan(self.values) & np.isnan(other.values)
        return ((self.values == other.values) | both_missing).all(axis=1)

    def same_measure(self, other: "ClueObservations | None") -> np.ndarray:
        """Flag the members whose every value is a mass in both, or a density in both."""
        if other is None or other.layout != self.layout:
            return np.zeros(len(self.values), dtype=bool)
        return (self.masses == other.masses).all(axis=1)


def require_same_training(ours: ModelParts, null: ModelParts, labels: tuple) -> None:
    """Refuse ordinary observed variables whose data, likelihood or prior change with θ."""
    changed = set(ours.observed) ^ set(null.observed)
    changed |= {k for k in ours.observed if k in null.observed and not _same_in_both(ours, null, k)}
    if changed:
        raise ValueError(
            f"The training data {listing(sorted(changed))} or their likelihood differ between "
            f"hypotheses {listing(labels)}. They are part of the prior of ψ, and must be declared "
            "whole and alike under every hypothesis. Data that bear on θ belong in a `Clue`."
        )
    reached = set(ancestors(ours.observed.values()))
    trained = [name for name, rv in ours.free.items() if rv in reached]
    if changed := {k for k in trained if k not in null.free or not _same_in_both(ours, null, k)}:
        raise ValueError(
            f"The prior of {listing(sorted(changed))} differs between hypotheses "
            f"{listing(labels)}, so the training data that depend on it would bear on θ at full "
            "weight. Give it one prior, and let θ enter through the clues; or make those data a "
            "`Clue`."
        )


def require_same_priors(ours: ModelParts, null: ModelParts) -> None:
    """Refuse free variables or potentials that differ from the null's, if only in their order."""
    names = zip_longest(ours.free | ours.potentials, null.free | null.potentials)
    if changed := [a or b for a, b in names if a != b or not _same_in_both(ours, null, a)]:
        raise ValueError(
            f"The prior of {listing(dict.fromkeys(changed))} is not the null's, but with "
            "`per_replicate=True` one ψ serves every hypothesis. Declare every class's parameters "
            "under every θ, and index them by θ."
        )


def _same_in_both(ours: ModelParts, null: ModelParts, name: str) -> bool:
    """Tell whether a variable or potential is defined identically in two sub-models."""
    # Each `CustomDist` is a class of its own, so only log densities can show two to be alike.
    forms = [_as_written] if name in ours.potentials else [_as_written, _as_logp]
    return any(form(ours, name) == form(null, name) for form in forms)


def _as_written(parts: ModelParts, name: str) -> Hashable:
    """Describe the graph of one variable, in which the other variables appear only by name."""
    variables = parts.free | parts.observed
    graphs = [group[name] for group in (variables, parts.potentials, parts.data) if name in group]
    return GraphStructure(graphs, {rv: key for key, rv in variables.items() if key != name}).content


def _as_logp(parts: ModelParts, name: str) -> Hashable:
    """Describe the graph of its log density in the same way."""
    variables = parts.free | parts.observed
    inputs = {rv: rv.type() for rv in variables.values()}
    own = variables[name]
    (dist,) = replace_vars_in_graphs([own], {rv: x for rv, x in inputs.items() if rv is not own})
    named = {inputs[rv]: key for key, rv in variables.items()}
    return GraphStructure([pm.logp(dist, parts.data.get(name, inputs[own]))], named).content


def point_masses(dist: Variable, values: np.ndarray) -> np.ndarray:
    """Flag the `values` at which `dist` has a point mass."""
    op, inputs = dist.owner.op, dist.owner.inputs
    if is_discrete(dist) or isinstance(op, DiracDeltaRV) or _is_rounded(dist):
        return np.ones(values.shape, dtype=bool)
    if isinstance(op, HurdleRV):
        return values == 0
    if isinstance(op, CensoredRV):
        inner, *limits = inputs[:3]
        known = [current_value(limit) for limit in limits if not random_ancestors([limit])]
        return np.any([point_masses(inner, values), *(values == limit for limit in known)], axis=0)
    if isinstance(op, MixtureRV) and len(inputs) > 3:  # a list of components
        return np.any([point_masses(part, values) for part in inputs[2:]], axis=0)
    return np.zeros(values.shape, dtype=bool)


def _is_rounded(dist: Variable) -> bool:
    if not isinstance(dist.owner.op, CustomSymbolicDistRV):
        return False
    last = dist.owner.op.inner_outputs[dist.index].owner
    return last is not None and isinstance(getattr(last.op, "scalar_op", None), _ROUNDING)
