"""Run the user's function for each θ, and group the resulting PyMC models by structure.

The model that the function builds under one θ is a sub-model. Deriving and compiling a log density
takes seconds, and the sub-models of a problem usually differ only in their constants. So the first
sub-model with a given graph is kept whole, as a `Template`. Each `SubModel` is then stored as its
template and the constants in which it differs, and hundreds of hypotheses can share one compiled
function.

As each sub-model is added it is compared with the null's, by the checks in `comparability`.
"""

import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.initial_point import make_initial_point_fn
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_composite._density import (
    GraphStructure,
    ModelParts,
    Parameterised,
    Variant,
    digest,
    improper_priors,
    in_place_of,
    log_normaliser,
    require_known_initvals,
    require_whole_densities,
)
from pymc_composite._pymc.symbolic import (
    as_tensor,
    building_many,
    current_shape,
    current_value,
    lowered,
    random_ancestors,
    substitute,
)
from pymc_composite.errors import CompositeWarning, listing
from pymc_composite.evidence.custom_priors import require_normalised
from pymc_composite.hypotheses.comparability import (
    ClueObservations,
    require_same_priors,
    require_same_training,
)
from pymc_composite.model.binding import BoundClue, bind_clues, clue_list
from pymc_composite.model.clue import Clue
from pymc_composite.model.latent import refuse_evidence
from pymc_composite.model.potential import require_free_names
from pymc_composite.model.weighted import WeightedRV
from pymc_composite.pooling.weights import ClueIndex

_RECORDS = ("rvs_to_values", "rvs_to_transforms", "rvs_to_initial_values")


@dataclass(frozen=True)
class OuterVariables:
    """The variables of an enclosing model that the user's function refers to.

    Only `SuperCompositeEvidence` has an enclosing model. By default there are no such variables,
    and a random variable from outside the function is refused.
    """

    model: pm.Model | None = None
    free: list[Variable] = field(default_factory=list)
    observed: list[Variable] = field(default_factory=list)
    data: list[Variable] = field(default_factory=list)  # stays linked to `pm.set_data`

    @classmethod
    def reached_by(cls, graphs: Iterable[Variable], model: pm.Model) -> Self:
        """Find the variables that `graphs` depend on, and the observations that inform them."""
        model, reached = model.root, set(ancestors(graphs))
        free = [rv for rv in model.free_RVs if rv in reached]

        def is_relevant(rv: Variable) -> bool:
            parents = set(ancestors([rv])) & set(model.free_RVs)
            return rv in reached or (bool(parents) and parents <= reached)

        observed = list(filter(is_relevant, model.observed_RVs))
        return cls(model, free, observed, [*model.data_vars, *model.dim_lengths.values()])

    @property
    def variables(self) -> list[Variable]:
        """The free and then the observed random variables."""
        return self.free + self.observed

    def add_to(self, submodel: pm.Model) -> None:
        """List the variables in `submodel` ahead of its own, so that its density includes theirs.

        `Model.register_rv` would make new value variables and rename the originals, so this copies
        the enclosing model's entries instead.
        """
        if clash := [rv.name for rv in self.variables if rv.name in submodel.named_vars]:
            raise ValueError(
                f"The name {listing(clash)} is used both inside the function and outside it. "
                "Rename one of them."
            )
        submodel.free_RVs = self.free + submodel.free_RVs
        submodel.observed_RVs = self.observed + submodel.observed_RVs
        for rv in self.variables:
            for record in _RECORDS:
                getattr(submodel, record)[rv] = getattr(self.model, record).get(rv)
            submodel.values_to_rvs[submodel.rvs_to_values[rv]] = rv

    def given(self, graph: Variable, values: Mapping[str, Variable]) -> Variable:
        """Rewrite `graph` with the free variables at `values`, and the observed at their data."""
        assert self.model is not None
        known = {rv: in_place_of(rv, values[rv.name]) for rv in self.free}
        known |= {rv: self.model.rvs_to_values[rv] for rv in self.observed}
        return lowered(substitute([graph], known))[0]

    def as_data_inputs(self) -> Parameterised:
        """Make a symbolic input to replace each random variable, with a valid example value."""
        if self.model is None or not self.variables:
            return Parameterised({}, [], [[]])
        values = [self.model.rvs_to_values[rv] for rv in self.observed]
        examples = [
            *_initial_values(self.model, self.free),
            *(current_value(as_tensor(v)) for v in values),
        ]
        pairs = list(zip(self.variables, examples, strict=True))
        data_inputs = [pt.tensor(dtype=rv.dtype, shape=example.shape) for rv, example in pairs]
        replacements = dict(
            zip(self.variables, map(in_place_of, self.variables, data_inputs), strict=True)
        )
        return Parameterised(replacements, data_inputs, [examples])


def _initial_values(model: pm.Model, free: list[Variable]) -> list[np.ndarray]:
    point = make_initial_point_fn(model=model, return_transformed=False)(0)
    return [point[rv.name] for rv in free]


@dataclass(frozen=True, eq=False)
class Template:
    """The graph that a group of sub-models shares, with the constants of the first of them."""

    parts: ModelParts  # the clues are among the observed variables, unweighted
    structure: GraphStructure
    clues: dict[str, BoundClue]
    improper: dict[str, set[str]]  # the clues that each variable with an improper prior reaches


@dataclass(frozen=True, eq=False)
class SubModel:
    """The model under one hypothesis: a template, and its own values of the constants.

    A vectorised clue has several members along its clue axis, each with a weight of its own; any
    other clue has one. `agrees`, `same_measure` and `has_data` hold a flag for each member, by the
    name of the clue.
    """

    template: Template
    variant: Variant  # the constants that differ from the template's
    coords: dict[str, Any]
    dims: dict[str, Any]
    agrees: dict[str, np.ndarray]  # it has the same observations as under the null
    same_measure: dict[str, np.ndarray]  # the same ones among them are point masses
    has_data: dict[str, np.ndarray]  # at least one observation is not missing
    base: int  # equal for sub-models that have the same priors and training data


@dataclass
class SubModels:
    """The sub-models of one problem, by label. The null must be added first."""

    declare: Callable[..., Any]  # the user's function
    coords: Mapping[str, Any] | None
    allow_improper: Collection[str] | None  # None where the priors play no part
    initvals: Mapping[str, Any]
    one_prior: bool = False  # whether the prior of ψ must be the same under every θ
    # Whether observations and their gaps are inputs, so that many cases share one template.
    data_vary: bool = False
    outside: OuterVariables = field(default_factory=OuterVariables)
    by_label: dict[Hashable, SubModel] = field(default_factory=dict)
    _templates: dict[Hashable, Template] = field(default_factory=dict)
    _value_names: set[str] = field(default_factory=set)
    # For each distinct set of priors and training data, its number and its log normaliser.
    _bases: dict[Hashable, tuple[int, float]] = field(default_factory=dict)
    # The null's label, its model without the clues, its observations, and its `base`.
    _null: tuple[Hashable, ModelParts, dict[str, ClueObservations], int] | None = None

    def __post_init__(self) -> None:
        if not callable(self.declare):
            raise TypeError(
                "`clues` must be a function that takes θ and returns the clues under it."
            )

    def for_case(self, case: Any) -> "SubModels":
        """Start an empty collection for one case, which shares its templates with this one."""
        return replace(
            self, declare=lambda theta: self.declare(theta, case), by_label={}, _null=None
        )

    def build(self, theta: Any) -> tuple[pm.Model, list[Clue]]:
        """Run the user's function in a model of its own."""
        with building_many(), pm.Model(coords=self.coords, model=None) as model:
            clues = self.declare(theta)
            if clues is None:
                raise TypeError("The function must return its clues, but returned None.")
            return model, clue_list(clues)

    def add(self, label: Hashable, model: pm.Model, declared: list[Clue]) -> None:
        """Compare a model from `build` with the null's, and store it under its template."""
        self.outside.add_to(model)
        refuse_evidence(model)
        with building_many(), warnings.catch_warnings():
            if self._null is not None:
                # Gaps were reported under the null. Any others are refused where they count.
                warnings.simplefilter("ignore", CompositeWarning)
            clues = bind_clues(declared, model)
        require_free_names(model, clues, ())
        _refuse_outside_variables(model)
        outer_names = {rv.name for rv in self.outside.variables}
        allowed = None if self.allow_improper is None else {*self.allow_improper, *outer_names}

        # The priors and the training data: everything but the clues.
        own = ModelParts.of(model, initvals=self.initvals)
        named = {data: id(data) for data in self.outside.data}
        content = GraphStructure(own.graphs, named).content, own.key
        if content not in self._bases:
            normaliser = 0.0 if allowed is None else log_normaliser(model, allowed)
            self._bases[content] = len(self._bases), normaliser
        base, normaliser = self._bases[content]
        own = replace(own, log_normaliser=normaliser)
        self._value_names |= {value.name for value in model.value_vars}

        observations = {clue.name: ClueObservations.of(clue) for clue in clues}
        self._null = self._null or (label, own, observations, base)
        null_label, null_parts, null_observations, null_base = self._null
        if base != null_base:
            require_same_training(own, null_parts, (null_label, label))
            if self.one_prior:
                require_same_priors(own, null_parts)

        # The whole sub-model, with the clues as further observed variables.
        dists, values = {c.name: c.dist for c in clues}, {c.name: c.value for c in clues}
        for clue in clues if self.data_vary else ():
            dists[clue.name], values[clue.name] = _with_gaps_as_weights(clue)
        parts = replace(own, observed=own.observed | dists, data=own.data | values)
        structure = GraphStructure(parts.graphs, named)
        # Unless the data vary by case, other observations need another template, because their
        # missing values decide which terms the density has.
        data = tuple(
            (
                c.clue_axis,
                observations[c.name].layout,
                self.data_vary or digest(observations[c.name].values),
            )
            for c in clues
        )
        key = structure.key, parts.key, data
        if key not in self._templates:
            if allowed is not None:
                require_whole_densities(parts.observed, model)
                require_normalised(own, allowed)
            self._templates[key] = Template(
                parts,
                structure,
                {clue.name: clue for clue in clues},
                {} if allowed is None else _reach_of_improper_priors(own, clues, outer_names),
            )
        template = self._templates[key]
        variant = template.structure.variant(structure)
        self.by_label[label] = SubModel(
            template,
            variant,
            model.coords,
            model.named_vars_to_dims,
            {
                name: ours.matches(null_observations.get(name))
                for name, ours in observations.items()
            },
            {
                name: ours.same_measure(null_observations.get(name))
                for name, ours in observations.items()
            },
            {name: ~np.isnan(ours.values).all(axis=1) for name, ours in observations.items()},
            base,
        )

    def clue_index(self) -> ClueIndex:
        """Index every clue, in the order of the sub-model that has the most."""
        members: dict[str, Any] = {}
        for template in sorted(self._templates.values(), key=lambda t: -len(t.clues)):
            for name, clue in template.clues.items():
                members.setdefault(name, clue.members)
        return ClueIndex(members.items())

    @property
    def free_names(self) -> list[str]:
        """The names of the free variables of all the sub-models."""
        return list(
            {name: 0 for template in self._templates.values() for name in template.parts.free}
        )

    def require_known_names(self) -> None:
        """Refuse a name in `allow_improper` or `initvals` that no sub-model declares."""
        require_known_initvals(self.initvals, [*self.free_names, *self._value_names])
        if unknown := sorted(set(self.allow_improper or ()) - set(self.free_names)):
            raise ValueError(
                f"`allow_improper` names {listing(unknown)}, but the function declares "
                f"{listing(sorted(self.free_names))}."
            )

    def require_comparable(self, label: Hashable, weights: dict[str, np.ndarray]) -> None:
        """Refuse a hypothesis whose ratio to the null would be meaningless under these weights.

        Every clue with a weight must have the same observations under both, and score each by a
        probability under both or by a density under both. An improper prior must cancel.
        """
        assert self._null is not None
        pair = listing([label, self._null[0]])
        submodel, bottom = self.by_label[label], self.by_label[self._null[0]].template
        top = submodel.template
        counted = {name: w != 0 for name, w in weights.items() if w.any()}
        if self.data_vary:  # a clue that one case does not return at all is missing from it
            counted = {k: x for k, x in counted.items() if k in top.clues or k in bottom.clues}
        for name, members in counted.items():
            agrees = submodel.agrees.get(name)
            if agrees is None or agrees.shape != members.shape or not agrees[members].all():
                both = name in top.clues and name in bottom.clues
                fault = "has different observations or gaps" if both else "is not returned"
                raise ValueError(
                    f"Clue {name!r} has a weight but {fault} under one of the hypotheses {pair}. "
                    "Both sides of a ratio must score the same data: let θ change the "
                    "distribution and not the observations, and give weight 0 to a clue whose "
                    "parameters are NaN."
                )
            if not submodel.same_measure[name][members].all():
                raise ValueError(
                    f"Clue {name!r} is discrete under one of the hypotheses {pair} and continuous "
                    "under the other, at some or all of its observations, so the odds would "
                    "depend on its units. Give both the same point masses: censor both alike, or "
                    "round the continuous one, as in `pm.CustomDist.dist(mu, dist=lambda mu, "
                    "size: pm.math.round(pm.Normal.dist(mu, size=size)))`. A `CustomDist` whose "
                    "`logp` is a probability needs `dtype='int64'`."
                )
        seen = [name for name, members in counted.items() if submodel.has_data[name][members].any()]
        if counted and not (seen or self.data_vary):
            raise ValueError(
                f"Every observation with a weight under hypothesis {listing([label])} is missing. "
                "Check the data and the weights."
            )
        for name in top.improper | bottom.improper:
            reaches = all(t.improper.get(name, set()) & set(seen) for t in (top, bottom))
            if not reaches or len({current_shape(t.parts.free[name]) for t in (top, bottom)}) > 1:
                raise ValueError(
                    f"The improper prior of {name!r} must have one shape, and reach a clue with a "
                    f"positive weight, under both hypotheses {pair}. Otherwise its arbitrary "
                    "factor does not cancel. Give it a proper prior."
                )


def _with_gaps_as_weights(clue: BoundClue) -> tuple[Variable, Variable]:
    """Return a clue's distribution with weight 0 at its missing values, and its data filled in.

    The pattern of missing values is then a constant like any other, so that cases with different
    patterns share a template.
    """
    values = np.array(current_value(clue.value))
    values[~clue.present] = values[clue.present][0] if clue.present.any() else 0
    dist = clue.dist
    if dist.type.shape != values.shape:
        dist = change_dist_size(dist, clue.present.shape)
    return _weighting_op(dist.type, clue.present.shape, dist.owner.op.ndim_supp)(
        dist, 1.0 * clue.present
    ), pt.constant(values)


@cache
def _weighting_op(kind: pt.TensorType, shape: tuple[int, ...], ndim_supp: int) -> WeightedRV:
    """Make one op for each type and shape, since graphs match only if their ops do."""
    inner = kind()
    return WeightedRV(
        [inner, pt.tensor(shape=shape, dtype="float64")], [inner.copy()], ndim_supp=ndim_supp
    )


def _reach_of_improper_priors(
    parts: ModelParts, clues: list[BoundClue], outer_names: set[str]
) -> dict[str, set[str]]:
    """List the clues that depend on each variable with an improper prior."""
    return {
        name: {clue.name for clue in clues if parts.free[name] in ancestors([clue.dist])}
        for name in improper_priors(parts.free)
        if name not in outer_names
    }


def _refuse_outside_variables(model: pm.Model) -> None:
    graphs = [*model.potentials, *(x for rv in model.basic_RVs for x in rv.owner.inputs)]
    strays = random_ancestors(graphs, blockers=model.basic_RVs)
    if names := sorted({stray.name for stray in strays if stray.name}):
        raise ValueError(
            f"The function uses {listing(names)}, which belongs to another model. Declare every "
            "nuisance parameter inside the function."
        )
