"""Run the user's function for each θ, and keep only what sets each sub-model apart."""

import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from pymc_composite.clues import BoundClue, Clue, bind_clues, clue_list
from pymc_composite.clues.axes import by_replicate_and_clue
from pymc_composite.density import ModelParts, Outline, Variant
from pymc_composite.density.normalization import improper_priors, log_normaliser
from pymc_composite.density.structure import digest
from pymc_composite.distributions.pool_weights import PoolWeights, pool_weights
from pymc_composite.distributions.potential import require_free_names
from pymc_composite.errors import CompositeWarning, listing, warn
from pymc_composite.hypotheses.agreement import Scored, require_same_priors, require_same_training
from pymc_composite.hypotheses.outside import Outside
from pymc_composite.symbolic import current_shape, is_discrete, one_float_type, random_ancestors
from pymc_composite.weights import ClueIndex, resolve_weights


@dataclass(frozen=True, eq=False)
class Family:
    """Sub-models that differ only in constants, as the first of them has it."""

    parts: ModelParts  # the clues are among the observed variables, unweighted
    outline: Outline
    clues: dict[str, BoundClue]
    agrees: dict[str, np.ndarray]  # whether each member has the null's observations
    improper: dict[str, set[str]]  # the clues that each variable with an improper prior reaches


@dataclass(frozen=True, eq=False)
class SubModel:
    """The model under one hypothesis."""

    family: Family
    variant: Variant
    coords: dict[str, Any]
    dims: dict[str, Any]


@dataclass
class SubModels:
    """The sub-models of one problem. The null must be added first."""

    declare: Callable[[Any], Any]
    coords: Mapping[str, Any] | None
    allow_improper: Collection[str] | None  # None where the priors play no part
    one_prior: bool = False  # whether the prior of ψ must be the same under every θ
    outside: Outside = field(default_factory=Outside)
    by_label: dict[Hashable, SubModel] = field(default_factory=dict)
    _families: dict[Hashable, Family] = field(default_factory=dict)
    _null: tuple[Hashable, ModelParts, dict[str, Scored]] | None = None

    def __post_init__(self) -> None:
        if not callable(self.declare):
            raise TypeError(
                "`clues` must be a function that takes θ and returns the clues under it."
            )

    def build(self, theta: Any) -> tuple[pm.Model, list[Clue]]:
        """Run the user's function in a model of its own."""
        with one_float_type(), pm.Model(coords=self.coords, model=None) as model:
            clues = self.declare(theta)
            if clues is None:
                raise TypeError("The function must return its clues, but returned None.")
            return model, clue_list(clues)

    def add(self, label: Hashable, model: pm.Model, declared: list[Clue]) -> None:
        """Check what `build` gave against the null, and file it under its structure."""
        self.outside.lend_to(model)
        with one_float_type(), warnings.catch_warnings():
            if self._null is not None:
                # Gaps were reported under the null. Any others are refused where they count.
                warnings.simplefilter("ignore", CompositeWarning)
            clues = bind_clues(declared, model)
        require_free_names(model, clues, ())
        _refuse_outside_variables(model)
        lent = {rv.name for rv in self.outside.variables}
        allowed = None if self.allow_improper is None else {*self.allow_improper, *lent}
        own = ModelParts.of(model, 0.0 if allowed is None else log_normaliser(model, allowed))
        scored = {clue.name: Scored.of(clue) for clue in clues}
        self._null = self._null or (label, own, scored)
        null_label, null_parts, null_scored = self._null
        require_same_training(own, null_parts, (null_label, label))
        if self.one_prior:
            require_same_priors(own, null_parts)

        parts = replace(
            own,
            observed=own.observed | {clue.name: clue.dist for clue in clues},
            data=own.data | {clue.name: clue.value for clue in clues},
        )
        outline = Outline(parts.graphs, {data: id(data) for data in self.outside.data})
        # Observations stay constants, for their gaps decide which terms exist.
        data = tuple(
            (c.clue_axis, scored[c.name].layout, digest(scored[c.name].values)) for c in clues
        )
        key = outline.key, parts.key, data
        if key not in self._families:
            self._families[key] = Family(
                parts,
                outline,
                {clue.name: clue for clue in clues},
                {name: ours.matches(null_scored.get(name)) for name, ours in scored.items()},
                {} if allowed is None else _reach_of_improper_priors(own, clues, lent),
            )
        family = self._families[key]
        variant = family.outline.variant(outline)
        self.by_label[label] = SubModel(family, variant, model.coords, model.named_vars_to_dims)

    def clue_index(self) -> ClueIndex:
        """Index every clue, in the order of the sub-model that has the most."""
        members: dict[str, Any] = {}
        for family in sorted(self._families.values(), key=lambda f: -len(f.clues)):
            for name, clue in family.clues.items():
                members.setdefault(name, clue.members)
        return ClueIndex(members.items())

    def require_known_improper(self) -> None:
        """Refuse a name in `allow_improper` that no sub-model declares."""
        known = {name for family in self._families.values() for name in family.parts.free}
        if unknown := sorted(set(self.allow_improper or ()) - known):
            raise ValueError(
                f"`allow_improper` names {listing(unknown)}, but the function declares "
                f"{listing(sorted(known))}."
            )

    def read_weights(
        self,
        weights: Any,
        labels: list[Hashable],
        null: int,
        model: pm.Model | None,
        *,
        normalize: bool | None,
        allow_negative: bool,
    ) -> PoolWeights:
        """Resolve a vector or a matrix, refusing negative weights if there is ψ to integrate."""
        resolve = partial(
            resolve_weights, hypotheses=labels, null=null, allow_negative=allow_negative
        )
        resolved = pool_weights(weights, self.clue_index(), normalize, model, resolve=resolve)
        nuisance = [name for family in self._families.values() for name in family.parts.free]
        if nuisance and (resolved.current < 0).any():
            raise ValueError(
                f"Negative weights cannot be used with the nuisance parameter {nuisance[0]!r}: the "
                "integral over it may be infinite. Use weights of 0 or more."
            )
        return resolved

    def require_comparable(self, label: Hashable, weights: dict[str, np.ndarray]) -> None:
        """Refuse a ratio to the null that these weights would make meaningless."""
        assert self._null is not None
        pair = listing([label, self._null[0]])
        top, bottom = self.by_label[label].family, self.by_label[self._null[0]].family
        counted = {name: w != 0 for name, w in weights.items() if w.any()}
        for name, members in counted.items():
            agrees = top.agrees.get(name)
            if agrees is None or agrees.shape != members.shape or not agrees[members].all():
                both = name in top.clues and name in bottom.clues
                fault = "has different observations or gaps" if both else "is not returned"
                raise ValueError(
                    f"Clue {name!r} has a weight but {fault} under one of the hypotheses {pair}. "
                    "Both sides of a ratio must score the same data: let θ change the "
                    "distribution and not the observations, and give weight 0 to a clue whose "
                    "parameters are NaN."
                )
            if len({is_discrete(f.clues[name].dist) for f in (top, bottom)}) > 1:
                warn(
                    f"Clue {name!r} is discrete under one hypothesis and continuous under another, "
                    "so their ratio depends on its units. Discretise the continuous one."
                )
        if counted and not any(
            _has_data(top.clues[name], members) for name, members in counted.items()
        ):
            raise ValueError(
                f"Every observation with a weight under hypothesis {listing([label])} is missing. "
                "Check the data and the weights."
            )
        for name in top.improper | bottom.improper:
            reaches = all(f.improper.get(name, set()) & set(counted) for f in (top, bottom))
            if not reaches or len({current_shape(f.parts.free[name]) for f in (top, bottom)}) > 1:
                raise ValueError(
                    f"The improper prior of {name!r} must have one shape, and reach a clue with a "
                    f"positive weight, under both hypotheses {pair}. Otherwise its arbitrary "
                    "factor does not cancel. Give it a proper prior."
                )


def _has_data(clue: BoundClue, members: np.ndarray) -> bool:
    return bool(by_replicate_and_clue(clue.present, clue.clue_axis)[:, members].any())


def _reach_of_improper_priors(
    parts: ModelParts, clues: list[BoundClue], lent: set[str]
) -> dict[str, set[str]]:
    return {
        name: {clue.name for clue in clues if parts.free[name] in ancestors([clue.dist])}
        for name in improper_priors(parts.free)
        if name not in lent
    }


def _refuse_outside_variables(model: pm.Model) -> None:
    graphs = [*model.potentials, *(x for rv in model.basic_RVs for x in rv.owner.inputs)]
    strays = random_ancestors(graphs, blockers=model.basic_RVs)
    if names := sorted({stray.name for stray in strays if stray.name}):
        raise ValueError(
            f"The function uses {listing(names)}, which belongs to another model. Declare every "
            "nuisance parameter inside the function."
        )
