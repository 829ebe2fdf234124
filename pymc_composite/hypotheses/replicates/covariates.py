"""The named arrays that clues and the class prior read, and what stands in for a missing value.

A covariate is known by its name: that of a `pm.Data`, or of `pt.as_tensor(x, name=...)`. Where a
new case lacks one, its likelihood is averaged over the training values a of that covariate:

    L_j = Σ_a p(a | j) Π_i p_ij(a).

A pool needs one term for each clue, so log L_j is split into E_q[log p_ij(a)] for each clue, less
equal parts of KL(q ‖ p) for those that depend on a. Here q is the posterior of a under j. With
weights of 1 the pool of these terms is then exact.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from scipy.special import logsumexp

from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    is_discrete,
    is_random,
)
from pymc_composite.errors import listing
from pymc_composite.hypotheses.joint.additions import Additions
from pymc_composite.hypotheses.problem import Problem
from pymc_composite.model.binding import BoundClue
from pymc_composite.model.clue import by_replicate_and_clue, replicate_axis
from pymc_composite.model.distributions import is_given_logp

# A missing value is averaged over at most so many training rows, spread over their order.
_MAX_DONORS = 200
# New values that all lie so many sds beyond the training values' range are in other units.
_FARTHEST = 10


@dataclass(frozen=True)
class NamedArray:
    """An input of the graphs that new cases can replace."""

    variable: Variable
    rows: int | None  # the axis that has an entry for each replicate, if any
    is_covariate: bool  # or else it may hold observations
    was_read: np.ndarray  # for each replicate, whether any term with data depends on it

    @property
    def current(self) -> np.ndarray:
        """The model's own values, with any rows first."""
        values = np.array(current_value(as_tensor(self.variable)), dtype=float)
        return values if self.rows is None else np.moveaxis(values, self.rows, 0)


def arrays_of(graph: Variable, problem: Problem) -> list[Variable]:
    """List the constants and data that a graph reads, other than through a variable's prior."""
    templates = {problem.submodel(j).template for j in range(len(problem.labels))}
    variables = [
        *problem.outside.variables,
        *(rv for t in templates for rv in t.parts.free.values()),
        *(rv for t in templates for k, rv in t.parts.observed.items() if k not in t.clues),
    ]
    assert problem.outside.model is not None
    lengths = set(problem.outside.model.dim_lengths.values())
    return [
        root
        for root in graph_inputs([graph], blockers=variables)
        if isinstance(root, Constant | SharedVariable)
        and hasattr(root.type, "shape")
        and root not in lengths
    ]


def arrays_by_case(graph: Variable, problem: Problem, count: int) -> list[Variable]:
    """List those that seem to have an entry for each of `count` replicates.

    With two replicates, a value for each of two classes seems so too, until θ picks one of them.
    """
    uses = [(x, node) for node in toposort([graph]) for x in node.inputs]

    def keeps_rows(root: Variable, node: Apply) -> bool:
        is_size = is_random(node.outputs[-1]) and root in node.inputs[:2] and is_discrete(root)
        is_picked = isinstance(node.op, Subtensor | AdvancedSubtensor) and node.inputs[0] is root
        return not is_size and (not is_picked or count in current_shape(node.outputs[0]))

    return [
        root
        for root in arrays_of(graph, problem)
        if count in current_shape(as_tensor(root))
        and (root is graph or any(keeps_rows(root, node) for x, node in uses if x is root))
    ]


def varies_by_replicate(clue: BoundClue) -> bool:
    """Tell whether a clue's parameters may differ between the replicates."""
    axis, shape = replicate_axis(clue.present.ndim, clue.clue_axis), current_shape(clue.value)
    own = ((1,) * len(shape) + current_shape(clue.dist))[-len(shape) :]
    return axis is not None and own[axis] == shape[axis]


def named_arrays(
    problem: Problem, clues: Sequence[BoundClue], log_prior: Variable | None, count: int
) -> dict[str, NamedArray]:
    """Find those of these clues, under every hypothesis, and of the prior."""
    uses = []
    for template in {problem.submodel(j).template: 0 for j in range(len(problem.labels))}:
        for clue in (template.clues[c.name] for c in clues):
            present = by_replicate_and_clue(clue.present, clue.clue_axis).any(axis=1)
            rows = replicate_axis(clue.present.ndim, clue.clue_axis)
            # A log density holds its own observations, which cannot be told from its covariates.
            is_covariate = not is_given_logp(clue.dist)
            uses.append((clue.dist, varies_by_replicate(clue), rows, is_covariate, present))
            uses.append((clue.value, rows is not None, rows, False, present))
    if log_prior is not None:
        uses.append((log_prior, log_prior.ndim == 2, 0, True, np.ones(count, bool)))

    found: dict[str, NamedArray] = {}
    for graph, varies, rows, is_covariate, present in uses:
        by_case = arrays_by_case(graph, problem, count) if varies else []
        for root in (x for x in arrays_of(graph, problem) if x.name):
            shape = current_shape(as_tensor(root)) if root in by_case else ()
            axes = [i for i, n in enumerate(shape) if n == count]
            axis = rows if rows in axes else next(iter(axes), None)
            old = found.get(root.name, NamedArray(root, None, False, np.zeros(count, bool)))
            found[root.name] = replace(
                old,
                rows=old.rows if axis is None else axis,
                is_covariate=old.is_covariate or (is_covariate and axis is not None),
                was_read=old.was_read | present,
            )
    return found


def record_covariates(arrays: Mapping[str, NamedArray], additions: Additions) -> None:
    """Put the covariates in the fit. PyMC does so itself, for most `pm.Data` of the model."""
    for name, array in arrays.items():
        if array.is_covariate and array.variable not in additions.model.root.data_vars:
            values = array.current
            # A constant's gaps were filled when the clue was bound, and their terms dropped.
            values[~array.was_read] = np.nan
            additions.constant(_recorded(name), np.moveaxis(values, 0, array.rows or 0))


def training_values(
    key: str, array: NamedArray, idata: xr.DataTree, name: str
) -> np.ndarray | None:
    """Read a covariate from the fit, with its rows first, if the fit holds it."""
    groups = [idata[group] for group in ("constant_data", "observed_data") if group in idata]
    keys = f"{name}_{_recorded(key)}", key
    values = next((g[k].to_numpy() for k in keys for g in groups if k in g.data_vars), None)
    if values is None or values.ndim != array.variable.type.ndim:
        return None
    return np.moveaxis(values, array.rows or 0, 0).astype(float)


def require_like_training(key: str, new: np.ndarray, old: np.ndarray, is_index: bool) -> None:
    """Refuse a covariate that must be in other units or codes than the training values."""
    if new.shape[1:] != old.shape[1:] or np.isnan(old).all(axis=0).any():
        return
    low, high, sd = (f(old, axis=0) for f in (np.nanmin, np.nanmax, np.nanstd))
    reach = np.where(sd > 0, _FARTHEST * sd, np.inf)
    is_far = ((new < low - reach) | (new > high + reach) | np.isnan(new)).all(axis=0)
    if (is_far & ~np.isnan(new).all(axis=0)).any() or (is_index and (new < 0).any()):
        raise ValueError(
            f"The new {key!r} runs from {np.nanmin(new):g} to {np.nanmax(new):g}, and its training "
            f"values from {low.min():g} to {high.max():g}. Give it in the units or codes that the "
            "model holds, with NaN where it is missing."
        )


def is_index(array: NamedArray, graphs: Sequence[Variable]) -> bool:
    """Tell whether an array picks entries of another, so that -1 would mean the last of them."""
    nodes = (node for node in toposort(graphs) if isinstance(node.op, AdvancedSubtensor))
    return any(x.name == array.variable.name for node in nodes for x in node.inputs[1:])


def donors(
    arrays: Mapping[str, NamedArray], idata: xr.DataTree, name: str
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Choose training rows of these covariates, and give the share of the data that each has."""
    columns = {}
    for key, array in arrays.items():
        if (values := training_values(key, array, idata, name)) is None:
            raise ValueError(
                f"{key!r} is missing for some new cases, and the fit does not hold its training "
                "values to average over. Give its value, or make it a `pm.Data` and fit again."
            )
        columns[key] = values
    table = np.hstack([x.reshape(len(x), -1) for x in columns.values()])
    whole = np.flatnonzero(~np.isnan(table).any(axis=1))
    if not whole.size:
        raise ValueError(f"No training case has all of {listing(arrays)}. Give their values.")
    rows = whole[np.lexsort(table[whole].T[::-1])]
    if len(np.unique(table[rows], axis=0)) > _MAX_DONORS:
        rows = rows[((np.arange(_MAX_DONORS) + 0.5) * len(rows) / _MAX_DONORS).astype(int)]
    _, first, counts = np.unique(table[rows], axis=0, return_index=True, return_counts=True)
    return {key: x[rows[first]] for key, x in columns.items()}, counts / counts.sum()


@np.errstate(invalid="ignore")
def averaged_over_donors(
    table: np.ndarray,
    log_prior: np.ndarray,
    shares: np.ndarray,
    present: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Average the log-likelihoods and the log prior, as the module's opening says.

    Their shapes are (case, donor, clue, hypothesis) and (case, donor, hypothesis). A clue that is
    not `present` holds 0, or the term of a donor's value, if that is the missing covariate itself.
    """
    seen = present[:, None, :, None]
    by_class = log_prior + np.where(seen, 0.0, table).sum(axis=2)
    by_class = np.nan_to_num(by_class - logsumexp(by_class, axis=2, keepdims=True), nan=-np.inf)
    by_class += np.log(shares)[:, None]
    table = np.where(seen, table, 0.0)
    joint = by_class - logsumexp(by_class, axis=1, keepdims=True) + table.sum(axis=2)
    total = logsumexp(joint, axis=1)
    posterior = np.nan_to_num(np.exp(joint - total[:, None]))[:, :, None]
    expected = np.where(posterior > 0, posterior * table, 0.0).sum(axis=1)
    depends = (table != table[:, :1]).any(axis=(1, 3))[..., None]
    parts = (total - expected.sum(axis=1))[:, None] / np.maximum(
        depends.sum(axis=1, keepdims=True), 1
    )
    return (
        np.where(depends, expected + parts, table[:, 0]),
        logsumexp(log_prior, b=shares[:, None], axis=1),
    )


def as_constant(values: np.ndarray, like: Variable) -> pt.TensorConstant:
    """Restore an integer type, which an index needs, where that loses nothing."""
    whole = np.dtype(like.dtype).kind != "f" and (values == values.round()).all()
    kind = like.dtype if like.dtype == "bool" else int
    return pt.constant(np.array(values, kind if whole else float, order="C"))


def _recorded(name: str) -> str:
    return "covariate_" + name.replace("/", "%2F")  # netCDF has no "/" in a name
