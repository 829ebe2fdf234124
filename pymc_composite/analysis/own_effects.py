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

from pymc_composite._data.memory import require_memory
from pymc_composite._density import improper_priors
from pymc_composite._pymc.bambi import pymc_model
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.symbolic import as_tensor, current_shape, is_discrete
from pymc_composite.analysis.terms import Observed
from pymc_composite.calibration.effects.joint import Joint, JointGraphs
from pymc_composite.calibration.effects.marginal import Marginal
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.effects.roles import (
    FEWEST_EFFECTS,
    ordinary_point,
    refuse_tied,
    sort_variables,
    tied_effects,
)
from pymc_composite.calibration.own_record import OwnRecord, uncalibrated
from pymc_composite.calibration.record import Calibration, read_calibration
from pymc_composite.calibration.unit_weights import weight_reader
from pymc_composite.errors import listing, warn
from pymc_composite.model.axes import replicate_axis
from pymc_composite.model.same_data import positions_of, require_same_data

# A shorter vector is looked into only if it could hold an effect for half of the clusters.
_SOME_EFFECTS = 8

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
    longest = max((math.prod(current_shape(as_tensor(rv))) for rv in model.free_RVs), default=0)
    if longest < FEWEST_EFFECTS or any(map(is_discrete, model.free_RVs)):
        return None
    require_same_data(idata, model)
    flat = uncalibrated(model)
    axes = {v.name: replicate_axis(flat.terms[v.name].ndim, v.clue_axis) for v in variables}
    counts = {k: 1 if x is None else idata["observed_data"][k].shape[x] for k, x in axes.items()}
    codes, labels = clusters_of(list(counts.values()))
    if longest < min(len(labels) / 2, _SOME_EFFECTS):
        return None
    if not (graphs := JointGraphs(flat, axes, [])).has_gradient:
        return None
    positions = positions_of(idata, model, flat)
    joint = Joint(graphs, [], len(codes), calls=2 * len(positions))
    point = ordinary_point(joint, positions[0])
    roles = sort_variables(joint, point, [codes])
    # Effects that other data inform are still known when the chosen data are left out.
    informed = flat.parameters_of([name for name in flat.parts.observed if name not in axes])
    refuse_tied([name for name in tied_effects(joint, point, roles) if name not in informed])
    if not roles.nested:
        return None
    if improper := [name for name in improper_priors(flat.parts.free) if name in roles.nested]:
        raise ValueError(
            f"{listing(improper)} has an effect for each cluster and an improper prior, which "
            "says nothing of a new cluster. Give it a proper prior."
        )

    own = OwnRecord.of(idata, model)
    shape = idata["posterior"].sizes["chain"], idata["posterior"].sizes["draw"], len(codes)
    require_memory(shape, "The result", "Thin the draws.", copies=2)
    problem = EffectsProblem(joint, point, roles, weight_reader(flat, axes, model)([], counts))
    if doubts := problem.doubts(problem.sampled.mode(positions[0])):
        warn(" ".join(doubts))
    weights = problem.target.weights.copy()
    weights[joint.units] /= np.repeat([v.pool_weight for v in variables], list(counts.values()))
    scored = replace(problem.target, weights=weights)
    fitted, positions, power = _as_fitted(read_calibration(model), own, problem, positions)

    with interruptible(), staged_progress(progressbar) as report:
        ratios = scores = _at_each(scored, positions, lambda done: report("Scoring", done))
        if (fitted.weights != weights).any():
            ratios = _at_each(fitted, positions, lambda done: report("Weighing", done))
    # Scores bear Bambi's unscaled weights as they stand, as they do in a model with no effects.
    sample, ends = problem.unit_weights.sample, np.cumsum(list(counts.values()))[:-1]
    ratios, scores = (
        power * ratios.reshape(shape),
        sample[sample > 0].mean() * scores.reshape(shape),
    )
    return np.split(ratios, ends, axis=-1), np.split(scores, ends, axis=-1)


def _as_fitted(
    record: Calibration | None,
    own: OwnRecord | None,
    problem: EffectsProblem,
    positions: np.ndarray,
) -> tuple[Marginal, np.ndarray, float]:
    """Give the marginal likelihood that was fitted, where it was read, and its power.

    With nested effects alone, the places where it was read are draws of the plain posterior. To
    score those, and not the widened ones, keeps a wide σ from passing for a model of outliers. For
    any other calibration its average power stands in.
    """
    joint, nested = problem.joint, problem.roles.nested
    power, adjustment = (record.godambe.magnitude, record.adjustment) if record else (1.0, None)
    if own is not None:
        power, adjustment = own.average_power, None
    if adjustment is None or not adjustment.layout.nested:
        return replace(problem.sampled, weights=joint.weights(power, nested)), positions, 1.0
    layout = adjustment.layout
    is_known = set(layout.parameters) <= joint.flat.spans.keys() - set(nested)
    if (
        adjustment.read is None
        or layout.scaled
        or not is_known
        or problem.target is not problem.sampled
    ):
        return problem.target, positions, power
    columns, moved = joint.columns(layout.parameters), positions.copy()
    theirs = adjustment._replace(
        write=adjustment.write[:, : len(columns)], shift=adjustment.shift[: len(columns)]
    )
    moved[:, columns] += theirs.moves(positions[:, columns])
    return problem.target, moved, 1.0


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
