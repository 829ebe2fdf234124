"""Log-likelihoods for leaving out a cluster that has random effects of its own.

The posterior of such an effect comes from the very data that are left out. Importance sampling
cannot undo that, and scores the cluster as if it had been seen. So at each draw of the other
parameters, the effects are integrated over their prior.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_composite._support.bambi import pymc_model
from pymc_composite._support.memory import require_memory
from pymc_composite._support.progress import staged_progress
from pymc_composite._support.symbolic import as_tensor, current_shape, is_discrete
from pymc_composite.calibration.effects.joint import Joint, JointGraphs
from pymc_composite.calibration.effects.marginal import Marginal
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.effects.roles import FEWEST_EFFECTS, ordinary_point, sort_variables
from pymc_composite.calibration.effects.weights import weight_reader
from pymc_composite.calibration.record import read_calibration
from pymc_composite.clues.axes import replicate_axis
from pymc_composite.diagnostics.terms import Observed
from pymc_composite.distributions.calibrated import CalibratedRV
from pymc_composite.distributions.nested import NestedRV
from pymc_composite.distributions.same_data import require_same_data
from pymc_composite.engine import FlatModel, ModelParts, draws_of, flatten
from pymc_composite.errors import warn

type Terms = list[np.ndarray]  # for each variable, of shape (chain, draw, replicate)


@np.errstate(all="ignore")
def integrated_terms(
    idata: xr.DataTree,
    model: pm.Model,
    variables: Sequence[Observed],
    clusters_of: Callable[[Sequence[int]], tuple[np.ndarray, pd.Index]],
    progressbar: bool,
) -> tuple[Terms, Terms] | None:
    """Give the terms as fitted and as scored, or None if no cluster has effects of its own.

    Only their sums within clusters have a meaning. `clusters_of` takes each variable's number of
    replicates, and gives the cluster of each.
    """
    model = pymc_model(model)
    if any(map(is_discrete, model.free_RVs)):
        return None
    longest = max((math.prod(current_shape(as_tensor(rv))) for rv in model.free_RVs), default=0)
    shapes = {v.name: idata["observed_data"][v.name].shape for v in variables}
    if longest < FEWEST_EFFECTS:
        return None
    require_same_data(idata, model)
    flat = _plain(model)
    axes = {v.name: replicate_axis(flat.terms[v.name].ndim, v.clue_axis) for v in variables}
    counts = {name: 1 if axis is None else shapes[name][axis] for name, axis in axes.items()}
    shape = idata["posterior"].sizes["chain"], idata["posterior"].sizes["draw"]
    graphs = JointGraphs(flat, axes, [])
    joint = Joint(graphs, [], sum(counts.values()), calls=2 * math.prod(shape))
    draws = draws_of(idata, model, model.free_RVs)
    positions = flat.unconstrain(dict(zip(flat.parts.free, draws, strict=True)))
    point = ordinary_point(joint, positions[0])
    roles = sort_variables(joint, point, [clusters_of(list(counts.values()))[0]])
    if not roles.nested:
        return None

    require_memory((*shape, joint.unit_count), "The result", "Thin the draws.", copies=2)
    problem = EffectsProblem(joint, point, roles, weight_reader(graphs, model)([], counts))
    fitted = problem.target
    weights = fitted.weights.copy()
    weights[joint.units] /= np.repeat([v.pool_weight for v in variables], list(counts.values()))
    scored = fitted if (weights == fitted.weights).all() else replace(fitted, weights=weights)
    if doubts := problem.doubts(fitted.mode(positions[0])):
        warn(" ".join(doubts))

    with staged_progress(progressbar) as report:
        scores = _at_each(scored, positions, lambda done: report("Integrating", done / 2))
        power, read_at = _as_calibrated(model, joint, roles.nested, positions)
        ratios = scores
        if read_at is not positions or scored is not fitted:
            ratios = _at_each(fitted, read_at, lambda done: report("Integrating", (1 + done) / 2))
    ends = np.cumsum(list(counts.values()))[:-1]
    first, second = (
        np.split(x.reshape(*shape, -1), ends, axis=-1) for x in (power * ratios, scores)
    )
    return first, second


def _plain(model: pm.Model) -> FlatModel:
    """Flatten a model, with any calibration taken off."""
    parts = ModelParts.of(model)
    for name in [name for name, rv in parts.free.items() if isinstance(rv.owner.op, NestedRV)]:
        rv, plain = parts.free[name], parts.free[name].owner.inputs[0]
        transforms = parts.transforms | {name: rv.owner.op.base}
        # The variable would drop out of the parts if it were replaced under its own name.
        parts = replace(parts, free=parts.free | {name: plain}, transforms=transforms)
        parts = parts.replaced({rv: plain})
    observed = {
        name: rv.owner.inputs[0] if isinstance(rv.owner.op, CalibratedRV) else rv
        for name, rv in parts.observed.items()
    }
    return flatten(replace(parts, observed=observed, deterministics={}).frozen(), limit=None)


def _as_calibrated(
    model: pm.Model, joint: Joint, nested: Sequence[str], positions: np.ndarray
) -> tuple[float, np.ndarray]:
    """Give the power and the positions at which the fit read the marginal likelihood.

    Where the calibration moved what is now integrated out, its average power stands for it.
    """
    if (record := read_calibration(model)) is None:
        return 1.0, positions
    adjustment, spans = record.adjustment, joint.flat.spans
    if adjustment is None or adjustment.read is None or adjustment.layout.scaled:
        return record.godambe.magnitude, positions
    if not set(adjustment.layout.parameters) <= spans.keys() - set(nested):
        return record.godambe.magnitude, positions
    columns, moved = joint.columns(adjustment.layout.parameters), positions.copy()
    moved[:, columns] += adjustment.moves(positions[:, columns])[:, : len(columns)]
    return float(adjustment.power), moved


def _at_each(
    marginal: Marginal, positions: np.ndarray, report: Callable[[float], None]
) -> np.ndarray:
    terms, mode = np.empty((len(positions), marginal.joint.unit_count)), marginal.mode(positions[0])
    is_normal = marginal.is_normal(mode)
    for i, position in enumerate(positions):
        report(i / len(positions))
        # From anywhere, one Newton step reaches the mode of normal effects.
        near = (
            mode._replace(position=position) if is_normal else marginal.mode(position, mode.scales)
        )
        terms[i] = marginal.terms(near, by_quadrature=not is_normal)
    return terms
