"""Calibrate a model whose effects are all nested, by the sandwich of its marginal likelihood.

Nothing is sampled. The steps are those for a model with no effects: find the peak, measure each
cluster's score and Hessian there, correct for leverage, and stretch the likelihood about its peak.
Two things are particular to variance components:

- It is the plain posterior's width, averaged over τ, that is stretched to the sandwich's. To
  stretch H⁻¹ would allow for few clusters twice.
- Each sd is stretched by itself, so that its skew and its flat tail toward 0 move no coefficient.
  That of an effect is narrowed only on good evidence.
"""

import numpy as np

from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.symbolic import is_log
from pymc_composite.calibration.dependence import Dependence, SmallSample
from pymc_composite.calibration.effects.fit import EffectsFit
from pymc_composite.calibration.effects.matrices import matrix_power
from pymc_composite.calibration.effects.peak import Peak
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.effects.search import tight_start
from pymc_composite.calibration.effects.stretch import AdjustedNames, EffectsAdjustment
from pymc_composite.calibration.effects.variability import (
    CorrectedJ,
    Derivatives,
    lowest_ratio,
)
from pymc_composite.calibration.leverage import excess_pull


def calibrate_nested(
    problem: EffectsProblem,
    dependence: Dependence,
    small_sample: SmallSample | None,
    report: Report,
) -> EffectsFit:
    """Give the adjustment, and the errors that it aims at."""
    joint, roles = problem.joint, problem.roles
    # Scales come first, so that in a triangular basis the other axes move no scale.
    names = sorted(roles.parameters, key=lambda name: not problem.is_scale(name))
    report("Maximising", 0.2)
    target = Peak.of(problem, problem.target, names, dependence, tight_start(problem))
    sampled = target
    if problem.sampled is not problem.target:
        sampled = Peak.of(problem, problem.sampled, names, dependence, target.near.centre.position)

    report("Differentiating", 0.7)
    scores, hessians = target.whitened
    found = Derivatives(
        scores, hessians, problem.pooled_weights(dependence), target.scale_count, target.basis
    ).sandwich(dependence, small_sample)
    basis, columns, count = target.basis, target.near.columns, target.scale_count
    owner = np.repeat(names, [len(joint.flat.spans[name]) for name in names])
    is_spread = np.isin(owner, roles.spreads)
    plain, lowest = sampled.averaged.covariance, _lowest_ratios(target, found, is_spread)
    unchecked = found.unchecked + target.undecided
    is_checked = ((basis @ unchecked) * basis).sum(axis=1) < (basis**2).sum(axis=1) / 2
    keys = np.where(is_spread | _is_apart(target), owner, "")
    parts = [is_checked & (keys == key) for key in np.unique(keys[is_checked])]

    def stretch_to(variability: np.ndarray) -> np.ndarray:
        wanted = _raised(basis @ (variability + unchecked) @ basis.T, plain, lowest)
        return _blockwise_stretch(plain, wanted, parts)

    stretch, identity = stretch_to(found.widened), np.eye(len(columns))
    transforms = joint.flat.parts.transforms
    in_logs = [is_log(transforms[name]) for name in owner]
    slopes = np.linalg.solve(target.near.axes.T, target.prior_slopes) * in_logs
    peak = target.maximum - excess_pull(stretch @ plain @ stretch.T, plain, slopes)
    centre, widened = target.posterior(sampled, stretch, peak)
    position = target.near.centre.position.copy()
    position[columns] = centre

    # Where a move of the parameters takes them and, by their regression, the nested effects.
    regression = problem.in_model_order(sampled.near.regression) @ np.linalg.inv(sampled.near.axes)
    moves, inverse = np.vstack([identity, regression]), np.linalg.inv(stretch).T
    adjustment = EffectsAdjustment(
        AdjustedNames(tuple(names), tuple(roles.nested)),
        power=np.array(1.0),
        multipliers=problem.multipliers,
        centre=peak,
        read=inverse - identity,
        write=moves.T,
        shift=moves @ (sampled.maximum - peak),
        # The regression on a scale is far from linear, so the sampler is spared only the others.
        follow=inverse[:, count:] @ regression[:, count:].T,
    )
    axes = np.zeros((len(position), len(columns)))
    axes[columns] = identity
    return EffectsFit(
        adjustment=adjustment,
        reported=roles.parameters,
        position=position,
        axes=axes,
        covariance=target.posterior(sampled, stretch_to(found.matrix), peak)[1],
        widened=widened,
        naive=sampled.posterior(sampled, identity, peak)[1],
        unchecked=target.shrunk(basis @ unchecked @ basis.T),
        spreads=roles.spreads,
        leverage=found.leverage and (found.leverage[0], basis @ found.leverage[1]),
        df=found.df,
        correction=found.correction,
        uncalibrated=roles.nested,
        magnitude=float(len(columns) / np.trace(found.matrix + unchecked)),
        log_likelihood=float(target.near.terms(target.near.centre).sum() + target.rise),
        source=f"{found.raw.count:.0f} {found.raw.source}, with the nested effects integrated out",
        doubts=(*found.raw.doubts, *problem.doubts(sampled.near.centre)),
    )


def _is_apart(peak: Peak) -> np.ndarray:
    """Flag the scales that hardly trade off with the coefficients, as σ does not."""
    covariance, count = peak.basis @ peak.basis.T, peak.scale_count
    cross = covariance[count:, :count]
    explained = (cross * np.linalg.solve(covariance[count:, count:], cross)).sum(axis=0)
    return np.append(explained < np.diag(covariance)[:count] / 4, np.zeros(len(cross), bool))


def _lowest_ratios(peak: Peak, found: CorrectedJ, is_spread: np.ndarray) -> np.ndarray:
    """Give the least share of its plain variance that each parameter is to keep."""
    basis, lowest = peak.basis, np.zeros(len(is_spread))
    directions = basis / np.linalg.norm(basis, axis=1, keepdims=True)
    ratios = ((directions @ found.matrix) * directions).sum(axis=1)
    for k in np.flatnonzero(ratios < 1):
        # Where the likelihood levels off, all scores are near 0, which is no sign of precision.
        if not peak.near.has_peak(np.linalg.solve(peak.near.axes, basis @ directions[k])):
            lowest[k] = 1
        elif is_spread[k]:
            lowest[k] = lowest_ratio(ratios[k], found.raw.count)
    return np.where(is_spread & (ratios >= 1), 1, lowest)


def _raised(wanted: np.ndarray, plain: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Raise each variance to its `lowest` share of the plain one, along its own regression."""
    for k in np.flatnonzero(lowest):
        missing = max(lowest[k] - wanted[k, k] / plain[k, k], 0)
        wanted = wanted + missing * np.outer(plain[k], plain[k]) / plain[k, k]
    return wanted


def _blockwise_stretch(
    plain: np.ndarray, wanted: np.ndarray, parts: list[np.ndarray]
) -> np.ndarray:
    """Give K, with K plain Kᵀ = wanted within each flagged part, and else the identity."""
    stretch = np.eye(len(plain))
    for part in parts:
        block = np.ix_(part, part)
        root = np.linalg.cholesky(plain[block])
        whiten = np.linalg.inv(root)
        ratios = whiten @ wanted[block] @ whiten.T
        stretch[block] = root @ matrix_power(ratios, 0.5, lowest=1e-3) @ whiten
    return stretch
