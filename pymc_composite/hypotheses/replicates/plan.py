"""Decide how ψ is learned from replicates that each have their own θ.

Three things are chosen: separate mixtures or the joint one (`mixture`), the clues' weights, and any
tempering of shared parameters (`counting`). The choice may also be a refusal. That is raised only
when the model is sampled, since a model that is built on new cases, for `predict`, never is.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pytensor.graph.basic import Variable

from pymc_composite._density import Mode
from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.symbolic import is_discrete
from pymc_composite._pymc.upstream import Noted
from pymc_composite.errors import listing
from pymc_composite.hypotheses.replicates.counting import Tempering, weights_that_count_once
from pymc_composite.hypotheses.replicates.information import DependentPair
from pymc_composite.hypotheses.replicates.mixture import mean_column
from pymc_composite.hypotheses.replicates.training import MAX_PROBED, TrainingSet
from pymc_composite.model.distributions import is_given_logp
from pymc_composite.model.pool_weights import PoolWeights

type Mixture = Literal["separate", "joint"] | None

# With so many labels in every class, nothing need be assumed of how the clues go together.
_ENOUGH_LABELS = 20
# Dependence matters if a fit that avoids it moves a parameter by more than so many of its errors.
_MAX_SHIFT = 2.0


@dataclass(frozen=True)
class FitPlan:
    """How ψ is learned."""

    weights: PoolWeights
    joint: bool = False
    mode: Mode | None = None  # where chains start, if the classes could be swapped
    tempering: Tempering | None = None
    refusal: str | None = None


def noting_plan(probabilities: Variable, training: TrainingSet, plan: FitPlan) -> Variable:
    """Attach to the class probabilities what `predict` needs of the model."""
    return Noted((training, plan))(probabilities)


def noted_plan(deterministic: Variable | None) -> tuple[TrainingSet, FitPlan] | None:
    """Read that back from the model's variable. None means that it has no θ per replicate."""
    node = getattr(deterministic, "owner", None)
    while node and not isinstance(node.op, Noted) and len(node.inputs) == 1:
        node = node.inputs[0].owner  # a deterministic is a copy of its expression
    return node.op.note if node and isinstance(node.op, Noted) else None


def plan_fit(
    training: TrainingSet, fit_weights: PoolWeights | None, mixture: Mixture, report: Report
) -> FitPlan:
    """Choose what the user has not."""
    relative = mean_column(training.problem.weights.current)
    plan = FitPlan(fit_weights or _fixed(relative))
    if not (training.problem.nuisance(training.problem.null) or training.problem.outside.free):
        return plan
    try:
        return _choose(training, plan, fit_weights is None, mixture, report)
    except ValueError as error:
        return replace(plan, refusal=str(error))


def _choose(
    training: TrainingSet, plan: FitPlan, is_default: bool, mixture: Mixture, report: Report
) -> FitPlan:
    if mixture is None:
        _require_enough_replicates(training)
    if training.side.start.size > MAX_PROBED:
        _require_no_choice(training, plan, is_default, mixture)
        return _started(training, replace(plan, joint=mixture == "joint"), report)
    if not training.is_labelled and (mixture == "joint" or (not mixture and _in_doubt(training))):
        in_full = _fixed(1.0 * (plan.weights.current > 0)) if is_default else plan.weights
        joint = _started(training, FitPlan(in_full, joint=True), report)
        if mixture == "joint" or _needs_joint(training, joint, report):
            return joint
    return _counting_once(training, plan, is_default, report)


def _require_enough_replicates(training: TrainingSet) -> None:
    counts = training.label_counts
    is_too_few = training.replicates.count <= len(counts) and not counts.any()
    if training.has_own_parameters and is_too_few:
        raise ValueError(
            f"Too few replicates, with no labels, to learn what {len(counts)} classes look like. "
            "Add replicates or labels. To score these cases with a fit that you have, pass this "
            "model to `pmc.predict`."
        )


def _require_no_choice(
    training: TrainingSet, plan: FitPlan, is_default: bool, mixture: Mixture
) -> None:
    """Refuse a model that is too large to probe, unless the user's arguments settle the plan."""
    counts_once = mixture == "separate" and plan.weights.current.sum() < 1 + 1e-9
    if is_default or not (training.is_labelled or mixture == "joint" or counts_once):
        raise ValueError(
            f"With over {MAX_PROBED} parameters, what each clue informs is not worked out. "
            "Pass `fit_weights`. Unless all replicates have labels, also pass `mixture`: "
            "'joint', or 'separate' with `fit_weights` that sum to 1."
        )


def _counting_once(
    training: TrainingSet, plan: FitPlan, is_default: bool, report: Report
) -> FitPlan:
    """Choose the weights and any tempering under which separate mixtures count a replicate once."""
    by_clue, by_prior = training.informs[:, :-1], training.informs[:, -1:]
    informs = by_clue if training.is_labelled else by_clue | by_prior
    cautious = FitPlan(_fixed(plan.weights.current / plan.weights.current.sum()))
    if is_default:
        if training.has_hierarchy_over_clues:
            return _started(training, cautious, report)
        plan = FitPlan(_fixed(weights_that_count_once(informs, plan.weights.current)))
    # `fit_weights` are the user's word on ψ. They say nothing of the class prior's parameters.
    watched = informs if is_default else informs & by_prior
    weights, plan = plan.weights.current, _started(training, plan, report)
    if (times := (watched @ weights).round(9)).max(initial=0) <= 1:
        return plan

    mode = plan.mode or training.mode(weights, False, report)
    scores, of_clues = training.scores(mode), (times > 1) & ~by_prior[:, 0]
    if mode.peaked and not scores.can_be_absorbed(weights, of_clues, times <= 1):
        tempering = Tempering.of(scores, weights, times, mode.position, training.prior_scales)
        return replace(plan, tempering=tempering)
    if is_default:  # the mode says too little of the posterior, as in a non-centred hierarchy
        return replace(cautious, mode=plan.mode)
    raise ValueError(
        f"To count each replicate once for {training.names_of(times > 1)} takes the posterior's "
        "mode, and none was found. Leave `fit_weights` out, or make them sum to 1."
    )


def _fixed(weights: np.ndarray) -> PoolWeights:
    return PoolWeights(weights, weights, False)


def _started(training: TrainingSet, plan: FitPlan, report: Report) -> FitPlan:
    if training.is_labelled or not training.has_own_parameters:
        return plan
    return replace(plan, mode=training.mode(plan.weights.current, plan.joint, report))


def _in_doubt(training: TrainingSet) -> bool:
    """Tell whether separate mixtures might not identify ψ. Those of continuous clues do."""
    counts = training.label_counts
    has_enough = counts.min() >= _ENOUGH_LABELS or (
        counts.all() and 2 * counts.sum() >= training.replicates.count
    )
    has_discrete = any(
        is_discrete(clue.dist) or is_given_logp(clue.dist) for clue in training.clues
    )
    return training.has_own_parameters and has_discrete and not has_enough


def _needs_joint(training: TrainingSet, plan: FitPlan, report: Report) -> bool:
    """Choose between the mixtures, or refuse both."""
    assert plan.mode is not None
    clues, has_labels = np.flatnonzero(plan.weights.current), training.label_counts.all()
    # At the mode itself two classes may coincide, and then nothing seems identified.
    noise = plan.mode.factor @ np.random.default_rng(0).normal(size=len(plan.mode.position))
    nearby = training.scores(plan.mode, plan.mode.position + noise / 2)
    information = nearby.separate_information(plan.weights.current, nearby.unlabelled)
    if not nearby.unidentified(information, clues).any():
        return False
    joint = nearby.joint(clues)[nearby.unlabelled]
    if (lost := nearby.unidentified(joint.T @ joint, clues)).any():
        fault = (
            f"Without labels these clues do not identify {training.names_of(lost)}, singly or "
            "together, so the posterior would return the prior. Two classes need three binary "
            "tests. Add clues, or label some replicates of every class. If informative priors are "
            "meant to settle it, and the clues are independent within a class, pass "
            "`mixture='joint'`."
        )
    elif worst := _harmful_dependence(training, plan, report):
        pair = listing(training.problem.clues.labels[i] for i in worst.pair)
        fault = (
            "No clue identifies the classes on its own, and to mix them together assumes that they "
            "are independent within a class. They are not, and the estimates depend on that: clues "
            f"{pair} go together (z = {worst.z:.1f}), or others have taken the classes over. Merge "
            "tests that repeat each other into one categorical clue, drop one, or label some "
            "replicates of every class. `mixture='joint'` makes the assumption all the same."
        )
    else:
        return True
    if not has_labels:
        raise ValueError(fault)
    return False


def _harmful_dependence(
    training: TrainingSet, plan: FitPlan, report: Report
) -> DependentPair | None:
    """Find dependence, unless leaving out one clue cures it and leaving out any changes little.

    Every clue is tried, because two that repeat each other can take the classes over. They then
    look independent, and the others do not.
    """
    assert plan.mode is not None
    mode, clues = plan.mode, np.flatnonzero(plan.weights.current)
    if (found := training.scores(mode).dependence(clues)) is None:
        return None
    is_cured = False
    for i, clue in enumerate(dict.fromkeys([*found.pair, *clues])):
        report("Checking the clues' independence", i / len(clues))
        kept = plan.weights.current * (np.arange(len(plan.weights.current)) != clue)
        refit = training.mode(kept, True, report, near=mode)
        shifts = abs(refit.position - mode.position) / np.linalg.norm(refit.factor, axis=1)
        if shifts[training.informs[:, np.append(kept > 0, True)].any(axis=1)].max() > _MAX_SHIFT:
            return found
        is_cured = is_cured or not training.scores(refit).dependence(np.flatnonzero(kept))
        if i and not is_cured:
            return found
    return None
