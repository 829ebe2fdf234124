"""The record of a pool's weights and axes, kept in the model so that it reaches the DataTree.

A pool ``p`` writes these constants, which samplers copy to the ``constant_data`` group:

- ``p_clue_axis`` over ``p_variable``: each observed variable's clue axis, or -1 for none;
- ``p_variable_of_clue`` over ``p_clue``: which of those variables holds each clue;
- ``p_weights`` over ``p_clue``, for fixed weights;
- ``p_weight_position`` over ``(p_weight_data, p_clue)`` and ``p_weights_rescaled``, for weights
  that are one `pm.Data`: its name, where each clue's weight stands in it, and `normalize`;
- ``p_sample_weight_mean``, by which any sample weights were divided, or ``p_counted`` for `counts`;
- ``p_one_field`` over ``p_variable``, if one holds a single field whose terms are sites;
- ``p_interacting`` over ``p_variable``, if one is an `InteractingRV`;
- ``p_y_group_of_row``, and ``p_y_group_size`` over ``p_y_group``, for a clue ``y`` of long data.

Weights that are any other expression of data are the deterministic ``p_weights``.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import RowGroups
from pymc_composite._data.stored_labels import storable_labels
from pymc_composite._pymc.symbolic import current_value
from pymc_composite.errors import listing
from pymc_composite.model.binding import BoundClue, clue_index
from pymc_composite.model.distributions import SitesRV
from pymc_composite.model.interacting import InteractingRV
from pymc_composite.model.pool_weights import PoolWeights, ReplicateWeighting

# The names under which a calibration stores its power (magnitude adjustment) or its matrix
# (curvature adjustment), and the flag on draws that the open-faced sandwich corrected.
MAGNITUDE, CURVATURE = "calibration_magnitude", "calibration_curvature"
OPEN_FACED = "calibration_open_faced"
# The version of the rules that made a calibration.
# Raise the version whenever the same call would give another adjustment.
RULES, RULES_VERSION = "calibration_rules", 3
# A prefix to an observed variable's name, for the cluster of each replicate. Crossed clusterings
# take one row each.
CLUSTERS = "calibration_clusters::"
# A suffix to the name of a `SuperCompositeEvidence` with one θ, for the dim that lists its observed
# variables.
JOINTLY_SCORED = "_observed_variable"
SAMPLE_WEIGHT_MEAN, COUNTED, ONE_FIELD = "sample_weight_mean", "counted", "one_field"
INTERACTING = "interacting"

_SUFFIXES = (
    SAMPLE_WEIGHT_MEAN,
    COUNTED,
    ONE_FIELD,
    INTERACTING,
    "clue",
    "variable",
    "clue_axis",
    "variable_of_clue",
    "weights",
    "weight_data",
    "weight_position",
    "weights_rescaled",
)


@dataclass(frozen=True)
class PoolRecord:
    """What a model or a DataTree says about one pool."""

    name: str
    clue_axes: dict[str, int | None]  # by observed variable
    weights: pd.Series  # by clue label
    variable_of_clue: np.ndarray

    def weights_of(self, variable: str) -> pd.Series:
        """Select the weights of the clues that one observed variable holds."""
        return self.weights[self.variable_of_clue == variable]


def reserved_names(pool: str, clues: Sequence[BoundClue] = ()) -> list[str]:
    """List the variable and dim names that the record of `pool` may take."""
    groups = [f"{c.name}_group{end}" for c in clues if c.groups for end in ("", "_size", "_of_row")]
    return [f"{pool}_{suffix}" for suffix in (*_SUFFIXES, *groups)]


@dataclass(frozen=True)
class NewRecord:
    """The record of a pool, before it joins the model."""

    pool: str
    coords: dict[str, Sequence]
    constants: dict[Variable, tuple[str, ...]]  # with their dims
    derived_weights: Variable | None

    @property
    def variables(self) -> list[Variable]:
        """The record's constants, and its deterministic if it has one."""
        return [*self.constants, *([] if self.derived_weights is None else [self.derived_weights])]

    def add_to(self, model: pm.Model) -> None:
        """Register the record."""
        for dim, labels in self.coords.items():
            model.add_coord(dim, labels)
        for constant, dims in self.constants.items():
            model.register_data_var(constant, dims=dims or None)
        if self.derived_weights is not None:
            model.deterministics.append(self.derived_weights)
            model.add_named_variable(self.derived_weights, (f"{self.pool}_clue",))


def new_record(
    model: pm.Model,
    pool: str,
    clues: Sequence[BoundClue],
    weights: PoolWeights,
    by_row: ReplicateWeighting | None = None,
) -> NewRecord:
    """Build the record of `pool`, whose name must already have the model's prefix."""
    constants, derived = {}, None

    def constant(suffix: str, value: Any, *dims: str) -> None:
        variable = pt.constant(np.asarray(value), name=f"{pool}_{suffix}")
        constants[variable] = tuple(f"{pool}_{dim}" for dim in dims)

    index = clue_index(clues)
    names = [model.name_for(clue.name) for clue in clues]
    coords: dict[str, Sequence] = {f"{pool}_clue": index.labels, f"{pool}_variable": names}
    constant("clue_axis", [-1 if c.clue_axis is None else c.clue_axis for c in clues], "variable")
    sizes = [len(span) for span in index.spans.values()]
    constant("variable_of_clue", np.repeat(np.arange(len(clues)), sizes), "clue")
    if by_row is not None:
        constant(*((COUNTED, 1) if by_row.mean is None else (SAMPLE_WEIGHT_MEAN, by_row.mean)))
    is_one_field = [
        isinstance(c.dist.owner.op, SitesRV) and c.dist.ndim == 1 and not c.groups for c in clues
    ]
    if any(is_one_field):
        constant(ONE_FIELD, np.array(is_one_field, int), "variable")
    if any(interacts := [isinstance(c.dist.owner.op, InteractingRV) for c in clues]):
        constant(INTERACTING, np.array(interacts, int), "variable")
    for clue in clues:
        if clue.groups:
            coords[f"{pool}_{clue.name}_group"] = storable_labels(clue.groups.labels)
            constant(
                f"{clue.name}_group_size", np.bincount(clue.groups.codes), f"{clue.name}_group"
            )
            constant(f"{clue.name}_group_of_row", clue.groups.codes)
    if isinstance(weights.values, np.ndarray):
        constant("weights", weights.values, "clue")
    elif weights.source is not None:
        data_name, positions = weights.source
        coords[f"{pool}_weight_data"] = [data_name]
        constant("weight_position", [positions], "weight_data", "clue")
        constant("weights_rescaled", int(weights.rescaled))
    else:
        derived = weights.values.copy(name=f"{pool}_weights")
    return NewRecord(pool, coords, constants, derived)


def read_records(source: xr.DataTree | pm.Model) -> list[PoolRecord]:
    """Read the pools of a fit, or of a model under its present data."""
    constants = constants_of(source)
    records = []
    for key in map(str, constants.data_vars):
        pool = key.removesuffix("_clue_axis")
        if pool == key or f"{pool}_variable_of_clue" not in constants:
            continue
        variables = constants[f"{pool}_variable"].to_numpy()
        axes = [None if axis < 0 else int(axis) for axis in constants[key].to_numpy()]
        labels = pd.Index(constants[f"{pool}_clue"].to_numpy(), name="clue")
        records.append(
            PoolRecord(
                pool,
                dict(zip(map(str, variables), axes, strict=True)),
                pd.Series(_read_weights(source, constants, pool), index=labels),
                variables[constants[f"{pool}_variable_of_clue"].to_numpy()],
            )
        )
    return records


def constants_of(source: xr.DataTree | pm.Model) -> xr.Dataset:
    """Collect the ``constant_data`` that a fit has, or that a fit of a model would have."""
    if isinstance(source, xr.DataTree):
        return source["constant_data"].to_dataset() if "constant_data" in source else xr.Dataset()
    coords, dims = coords_and_dims_for_inferencedata(source)
    return dict_to_dataset(find_constants(source), coords=coords, dims=dims, sample_dims=[])


def recorded_groups(idata: xr.DataTree, pool: str, name: str) -> RowGroups | None:
    """Read the groups of an observed variable of long data, which are its replicates."""
    constants, dim = constants_of(idata), f"{pool}_{name.rpartition('::')[2]}_group"
    if f"{dim}_of_row" not in constants:
        return None
    return RowGroups(constants[f"{dim}_of_row"].to_numpy(), constants.indexes[dim].rename(None))


def jointly_scored(source: xr.DataTree | pm.Model) -> set[str]:
    """Name the observed variables that share one θ, and so have no terms of their own."""
    coords = constants_of(source).indexes if isinstance(source, xr.DataTree) else source.coords
    return {
        name for dim, names in coords.items() if str(dim).endswith(JOINTLY_SCORED) for name in names
    }


def counted_variables(source: xr.DataTree | pm.Model) -> set[str]:
    """Name the observed variables whose rows each stand for several, by `counts`."""
    return _flagged_variables(source, COUNTED)


def single_fields(source: xr.DataTree | pm.Model) -> set[str]:
    """Name the observed variables whose terms are sites, each given its neighbours."""
    return _flagged_variables(source, ONE_FIELD)


def interacting_variables(source: xr.DataTree | pm.Model) -> set[str]:
    """Name the observed variables in which each row's term depends on the other rows."""
    return _flagged_variables(source, INTERACTING)


def refuse_counts(source: xr.DataTree | pm.Model, names: Iterable[str]) -> None:
    """Refuse to take a row for one independent replicate, if it stands for several."""
    if counted := sorted(counted_variables(source).intersection(names)):
        raise ValueError(
            f"Each row of {listing(counted)} stands for several, by `counts`, and would be taken "
            "for one cluster. Pass `clusters` or, if the copies are independent, repeat the rows."
        )


def _flagged_variables(source: xr.DataTree | pm.Model, suffix: str) -> set[str]:
    # A study asks for each data set, and `constants_of` would copy all of a model's data.
    names = constants_of(source) if isinstance(source, xr.DataTree) else source.named_vars
    found: set[str] = set()
    for key in (name for name in map(str, names) if name.endswith(suffix)):
        constants, dim = constants_of(source), key.removesuffix(suffix) + "variable"
        if key in constants and dim in constants.coords:
            flags = constants[key].broadcast_like(constants[dim]).to_numpy()
            found |= set(map(str, constants[dim].to_numpy()[flags == 1]))
    return found


def _read_weights(source: xr.DataTree | pm.Model, constants: xr.Dataset, pool: str) -> np.ndarray:
    key = f"{pool}_weights"
    if key in constants:
        return constants[key].to_numpy()
    if f"{pool}_weight_position" in constants:
        data = constants[constants[f"{pool}_weight_data"].item()].to_numpy().ravel()
        weights = data[constants[f"{pool}_weight_position"].to_numpy()[0]].astype(float)
        return weights / weights.sum() if constants[f"{key}_rescaled"].item() else weights
    if not isinstance(source, xr.DataTree):
        return current_value(source[key])
    if key not in source["posterior"]:
        raise ValueError(f"The draws lack {key!r}. Include it in `pm.sample(var_names=...)`.")
    return source["posterior"][key].isel(chain=0, draw=0).to_numpy()
