"""Add a composite likelihood to a PyMC model (equations 1, 2 and 11).

The composite log-likelihood is Σ_i w_i log p_i(z_i | θ), over clues i with weights w_i. Each clue
becomes an observed `WeightedRV`, and the weights are stored as the constants of `record.py`. The
clues are checked in `binding.py`, and the weights in `pool_weights.py`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.util import check_dist_not_registered
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import RowGroups, require_unique
from pymc_composite._data.tables import as_floats
from pymc_composite._pymc.repairs import repaired_dist
from pymc_composite._pymc.symbolic import (
    as_tensor,
    carrying,
    current_shape,
    current_value,
    is_random,
)
from pymc_composite._pymc.types import TensorLike
from pymc_composite._pymc.upstream import print_as_distribution
from pymc_composite.errors import listing, warn
from pymc_composite.model.binding import BoundClue, bind_clues, clue_index
from pymc_composite.model.clue import (
    Clue,
    ClueLayout,
    Geometry,
    along_clue_axis,
    by_replicate_and_clue,
    replicate_axis,
)
from pymc_composite.model.interacting import InteractingRV
from pymc_composite.model.pool_weights import (
    PoolWeights,
    ReplicateWeighting,
    pool_weights,
    refuse_random_weights,
    replicate_weights,
)
from pymc_composite.model.record import SAMPLE_WEIGHT_MEAN, new_record, reserved_names
from pymc_composite.model.stacking import alike_groups
from pymc_composite.model.weighted import WeightedRV
from pymc_composite.pooling.weights import Weights

# Each clue that is not stacked with others adds about a third of a second of compilation.
MANY_CLUES = 24


class CompositePotential:
    """Add a composite likelihood, the weighted product of the clues' own, to the model.

    Each clue becomes an observed variable under its own name. Its log density is weighted, and
    its forward draws come from its own distribution with no power applied. So, unlike
    `pm.Potential`, it works with predictive sampling, `pm.compute_log_likelihood` and `pm.do`.
    Clues from a loop, which differ only in their data, constants and indices, are compiled as one.

    Parameters
    ----------
    name : str
        The pool's name. The weights are recorded under it in the model and in the DataTree.
    clues : Clue or sequence of Clue
        The clues to pool. They may depend on each other in unknown ways.
    weights : scalar, sequence, mapping, Series, DataArray or pm.Data, optional
        One weight per clue, in clue order or by name. A clue that a mapping omits has weight 0,
        which removes its term. The default gives 1/n to each of the n clues.
    normalize : bool, optional
        None demands weights that sum to 1, True rescales them, and False keeps them.
    sample_weight : array_like, Series or pm.Data, optional
        One weight per replicate, as in a survey, which multiplies all of its terms. Those above 0
        are scaled to a mean of 1, so the posterior knows the size of the sample.
    counts : array_like, Series or pm.Data, optional
        In place of that, how often each replicate occurred. These are not scaled.

    Returns
    -------
    TensorVariable or dict of TensorVariable
        The observed variable of a single `Clue`, or those of a sequence by name.

    Notes
    -----
    Neither weights that sum to 1 nor weights of 1 give calibrated intervals. The former are
    right for clues that repeat each other, and the latter for independent clues.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 1)
    ...     clues = [
    ...         pmc.Clue("a", pm.Normal.dist(mu, 1), [0.3, 1.1]),
    ...         pmc.Clue("b", pm.Poisson.dist(pm.math.exp(mu)), [2, 1]),
    ...     ]
    ...     pool = pmc.CompositePotential("pool", clues, weights={"a": 0.7, "b": 0.3})
    >>> model.observed_RVs
    [a, b]
    """

    def __new__(
        cls,
        name: str,
        clues: Clue | Iterable[Clue],
        weights: Weights | Variable = None,
        *,
        normalize: bool | None = None,
        sample_weight: TensorLike | None = None,
        counts: TensorLike | None = None,
    ) -> Any:
        """Register the clues with the enclosing model."""
        model = pm.modelcontext(None)
        if not isinstance(name, str) or not name or "/" in name:
            raise TypeError(f"The first argument is the pool's name, without '/', not {name!r}.")
        bound = bind_clues(clues, model, allows_copulas=True)
        resolved = pool_weights(
            weights, clue_index(bound), normalize, model, f"The weights of {name!r}"
        )
        require_counted_data(bound, resolved.current, f"Pool {name!r}")
        require_free_names(model, bound, reserved_names(model.name_for(name), bound))
        means = (x.data for x in model.root.data_vars if x.name.endswith(f"_{SAMPLE_WEIGHT_MEAN}"))
        by_row = replicate_weights(sample_weight, counts, bound, next(map(float, means), None))
        variables = register_pool(model, name, bound, resolved, by_row)
        _warn_if_slow_to_compile({variables[c.name]: c.value for c in bound}, model)
        return variables[clues.name] if isinstance(clues, Clue) else variables

    @classmethod
    def dist(cls, dist: pt.TensorVariable, weights: TensorLike) -> pt.TensorVariable:
        """Make an unnamed weighted distribution, for `pm.logp` and `pm.draw`.

        Parameters
        ----------
        dist : TensorVariable
            An unnamed PyMC distribution.
        weights : array_like or pm.Data
            Used as they are, and broadcast against the elementwise log density. A scalar `dist`
            takes their shape.

        Returns
        -------
        TensorVariable

        Examples
        --------
        >>> half = pmc.CompositePotential.dist(pm.Exponential.dist(1), 0.5)
        >>> float(pm.logp(half, 3.0).eval())
        -1.5
        """
        if not (isinstance(dist, pt.TensorVariable) and is_random(dist)):
            raise TypeError("`dist` must be a PyMC distribution made with `.dist()`.")
        check_dist_not_registered(dist)
        if isinstance(weights, Variable):
            refuse_random_weights(weights, "The weights")
            values = current_value(as_tensor(weights))
        else:
            weights = values = as_floats(weights, "The weights")
        if not (np.isfinite(values).all() and (values >= 0).all()):
            raise ValueError("The weights must be finite and not negative.")
        shape = current_shape(dist)[: dist.ndim - dist.owner.op.ndim_supp]
        pairs = zip(values.shape[::-1], shape[::-1], strict=False)
        if not shape and values.shape:
            dist = change_dist_size(dist, values.shape)
        elif values.ndim > len(shape) or any(a not in (1, b) for a, b in pairs):
            raise ValueError(
                f"Weights of shape {values.shape} do not broadcast to a log density of shape "
                f"{shape}. Give at most one weight per term."
            )
        return WeightedRV.rv_op(repaired_dist(dist), as_tensor(weights))


def register_pool(
    model: pm.Model,
    name: str,
    clues: Sequence[BoundClue],
    weights: PoolWeights,
    by_row: ReplicateWeighting | None = None,
) -> dict[str, pt.TensorVariable]:
    """Add clues that have been checked to the model, with the record of their pool."""
    record = new_record(model, model.name_for(name), clues, weights, by_row)
    all_weights, variables = carrying(weights.values, record.variables), {}
    for clue, span in zip(clues, clue_index(clues).spans.values(), strict=True):
        if clue.clue_axis is None:
            own = all_weights[span.start]
        else:
            own = carrying(weights.values[span.start : span.stop], record.variables)
            own = along_clue_axis(own, clue.present.ndim, clue.clue_axis)
        variables[clue.name] = rv = weighted_variable(clue, own, by_row, model)
        # A clue that drops out whole stays on its own, for its parameters may be undefined.
        is_fixed = isinstance(weights.values, np.ndarray)
        counts = weights.values[span.start] > 0 if is_fixed else by_row is None
        rv.owner.op.may_stack = bool(counts and clue.present.any() and not clue.groups)
    # Nothing above has touched the model, so bad input leaves it as it was.
    for clue in clues:
        register_clue(model, clue, variables[clue.name])
    record.add_to(model)
    return variables


def weighted_variable(
    clue: BoundClue, weights: Any, by_row: ReplicateWeighting | None, model: pm.Model
) -> pt.TensorVariable:
    """Make the unregistered variable of a clue, given the weights of its members and rows."""
    ndim = clue.present.ndim
    lengths: list[Any] = list(clue.present.shape)
    for axis in range(ndim):
        # The replicates may be resized by `pm.set_data`. The clues may not, for want of weights.
        if axis == clue.clue_axis:
            continue
        if clue.value.type.shape[axis] is None:
            lengths[axis] = clue.value.shape[axis]
        elif clue.dims is not None and clue.dims[axis] in model.dim_lengths:
            lengths[axis] = model.dim_lengths[clue.dims[axis]]
    dist = change_dist_size(clue.dist, lengths)
    if by_row is not None:
        if by_row.mean is None and isinstance(dist.owner.op, InteractingRV):
            dist = dist.owner.op.counted(dist)
        rows = replicate_axis(ndim, clue.clue_axis)
        dist = WeightedRV.rv_op(dist, along_clue_axis(by_row.values, ndim, rows))
    return WeightedRV.rv_op(dist, weights)


def register_clue(model: pm.Model, clue: BoundClue, variable: pt.TensorVariable) -> None:
    """Add `variable` to the model as the observed variable of `clue`."""
    for dim, (labels, length) in clue.new_dims.items():
        if dim not in model.coords:
            model.add_coord(dim, labels, length=length)
    model.register_rv(variable, clue.name, observed=clue.value, dims=clue.dims)
    # PyMC has passed integers through 32 bits, which loses large counts and the marks of gaps.
    del model.values_to_rvs[model.rvs_to_values[variable]]
    model.create_value_var(variable, default_transform=None, transform=None, value_var=clue.value)
    variable.tag.observations = clue.value  # PyMC's own, which `register_rv` has just set
    variable.owner.op.layout = ClueLayout(clue.replicates, clue.geometry, clue.groups)
    print_as_distribution(variable)


def require_counted_data(clues: Sequence[BoundClue], weights: np.ndarray, what: str) -> None:
    """Refuse a pool in which every observation that has a weight is missing."""
    present = [by_replicate_and_clue(c.present, c.clue_axis).sum(axis=0) for c in clues]
    if not (np.concatenate(present) * weights).any():
        raise ValueError(
            f"{what} has no data: every observation with a positive weight in "
            f"{listing(clue.name for clue in clues)} is missing. Check the data and the weights."
        )


def taken_names(model: pm.Model, names: Sequence[str]) -> list[str]:
    """List the `names` that are already taken by a variable or a dim of the model or its draws."""
    used = {*model.root.named_vars, *model.coords, "chain", "draw", "__sample__"}
    return [name for name in dict.fromkeys(names) if name in used]


def require_free_names(model: pm.Model, clues: Sequence[BoundClue], others: Sequence[str]) -> None:
    """Refuse names that PyMC would reject only after part of the pool had been registered."""
    dims = {dim for clue in clues for dim in clue.new_dims}
    names = [*(model.name_for(clue.name) for clue in clues), *dims, *others]
    require_unique(names, "The names of the clues, of their dims and of the pool's record")
    if taken := taken_names(model, names):
        raise ValueError(
            f"The name {listing(taken)} already exists in the model. Rename the clue, its dim or "
            "the pool."
        )


def _warn_if_slow_to_compile(observed: dict[Variable, Variable], model: pm.Model) -> None:
    """Warn when many clues are left that cannot be stacked with others of the same formula."""
    if len(observed) < MANY_CLUES:
        return
    candidates = {rv: value for rv, value in observed.items() if rv.owner.op.may_stack}
    groups = alike_groups(candidates, model.root.basic_RVs)
    if (count := len(observed) - sum(len(group) - 1 for group in groups)) >= MANY_CLUES:
        warn(
            f"{count} separate clues will be slow to compile ({MANY_CLUES} or more), and could not "
            "be vectorised automatically. Stack those of one family into a single `Clue` with "
            "`clue_axis`: each still has its own weight, and compile time no longer grows with "
            "their number."
        )


def replicate_labels(model: pm.Model, name: str) -> pd.Index | None:
    """Look up the labels that a clue's replicates came with, if any."""
    return _layout_of(model[name]).replicates


def geometry_of(model: pm.Model, name: str) -> Geometry | None:
    """Look up the sites that a clue's members are made of, if a builder made it."""
    return _layout_of(model[name]).geometry


def groups_of(model: pm.Model, name: str) -> RowGroups | None:
    """Look up the groups of a clue of long data, which are its replicates."""
    return _layout_of(model[name]).groups


def _layout_of(rv: Variable) -> ClueLayout:
    # A calibration wraps the clue's variable, which becomes its first input.
    while is_random(rv):
        if (layout := getattr(rv.owner.op, "layout", None)) is not None:
            return layout
        rv = rv.owner.inputs[0]
    return ClueLayout(None, None)
