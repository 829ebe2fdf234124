"""The log-likelihood of each cluster, with the cluster's own random effects integrated out.

The posterior of a cluster's effects u_i comes from the very data y_i that `loo` leaves out.
Importance sampling cannot undo that, and would score the cluster as if it had been seen. So at
each draw of the other parameters θ, `loo` uses

    p(y_i | θ) = ∫ p(y_i | u_i, θ) p(u_i | θ) du_i,

which is the likelihood of a new cluster. The integral is done by the code that calibrates mixed
models: exactly if the integrand is normal, and otherwise by Laplace's method with quadrature.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_composite._density import improper_priors
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.symbolic import as_tensor, current_shape, is_discrete
from pymc_composite.analysis.log_likelihood import Blocks, Grouping, LikelihoodTerms, in_blocks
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
from pymc_composite.calibration.likelihood import weight_reader
from pymc_composite.calibration.own_record import OwnRecord, uncalibrated
from pymc_composite.calibration.record import Calibration, read_calibration
from pymc_composite.errors import listing, warn
from pymc_composite.model.clue import replicate_axis
from pymc_composite.model.latent import latent_fields
from pymc_composite.model.same_data import positions_of

# A model is searched for effects only if some variable has this many elements, or one for every
# second cluster.
_SOME_EFFECTS = 8


@np.errstate(all="ignore")
def marginal_terms(
    terms: LikelihoodTerms, grouping: Grouping
) -> tuple[Blocks, Blocks | float] | None:
    """Return the terms as fitted and as scored, or None if no cluster has effects of its own.

    A cluster's integral is spread over its replicates, so only sums within clusters have a meaning.
    If the scored terms are the fitted ones divided by a number, that number stands in their place.
    """
    if terms.given_model is None:
        return None
    idata, model, variables = terms.idata, terms.model, terms.variables
    longest = max((math.prod(current_shape(as_tensor(rv))) for rv in model.free_RVs), default=0)
    if longest < FEWEST_EFFECTS or any(map(is_discrete, model.free_RVs)) or latent_fields(model):
        return None
    own = terms.own_record  # which refuses the draws of another model
    flat = uncalibrated(model)
    axes = {v.name: replicate_axis(flat.terms[v.name].ndim, v.clue_axis) for v in variables}
    counts = {k: 1 if x is None else idata["observed_data"][k].shape[x] for k, x in axes.items()}
    counts |= {v.name: len(v.groups.labels) for v in variables if v.groups}
    codes, labels = grouping.codes(list(counts.values()))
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

    problem = EffectsProblem(joint, point, roles, weight_reader(flat, axes, model)([], counts))
    if doubts := problem.doubts(problem.sampled.mode(positions[0])):
        warn(" ".join(doubts))
    weights = problem.target.weights.copy()
    weights[joint.units] /= np.repeat([v.pool_weight for v in variables], list(counts.values()))
    scored = replace(problem.target, weights=weights)
    fitted, positions, power = _as_fitted(read_calibration(model), own, problem, positions)

    # Bambi's sample weights multiply the scores unscaled, as they do in a model with no effects.
    sample_weights = problem.unit_weights.sample
    scale = sample_weights[sample_weights > 0].mean()
    ends = np.cumsum(list(counts.values()))[:-1]

    def blocks(marginal: Marginal, factor: float, stage: str) -> Blocks:
        rows = _at_each_position(marginal, positions, stage, terms.progressbar)
        return in_blocks(np.split(factor * row, ends) for row in rows)

    if (fitted.weights == weights).all():
        return blocks(scored, power, "Scoring"), float(power / scale)
    return blocks(fitted, power, "Weighing"), blocks(scored, scale, "Scoring")


def _as_fitted(
    record: Calibration | None,
    own: OwnRecord | None,
    problem: EffectsProblem,
    positions: np.ndarray,
) -> tuple[Marginal, np.ndarray, float]:
    """Return the marginal likelihood that was fitted, the points to evaluate it at, and its power.

    A curvature adjustment evaluates the likelihood at a point moved from the draw. If the model
    has only nested effects, those moved points are draws of the uncalibrated posterior. They are
    scored in place of the widened draws, whose wide σ would pass for a model of outliers. Any
    other calibration is approximated by its average power.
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


def _at_each_position(
    marginal: Marginal, positions: np.ndarray, stage: str, progressbar: bool
) -> Iterator[np.ndarray]:
    """Yield the terms of all replicates, with the effects integrated out, one draw at a time."""
    with interruptible(), staged_progress(progressbar) as report:
        with np.errstate(all="ignore"):
            first = marginal.mode(positions[0])
            is_normal = marginal.is_normal(first)
        for i, position in enumerate(positions):
            report(stage, i / len(positions))
            with np.errstate(all="ignore"):
                if is_normal:  # `terms` takes one Newton step, which reaches the mode from anywhere
                    near = first._replace(position=position)
                else:
                    near = marginal.mode(position, first.scales)
                row = marginal.terms(near, by_quadrature=not is_normal)
            yield row
