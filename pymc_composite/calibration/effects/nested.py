"""Calibrate a model whose effects are all nested, by the sandwich of its marginal likelihood.

Nothing is sampled. The steps are those for a model with no effects: find the maximum, measure each
cluster's score and Hessian there, correct J for leverage, and stretch the likelihood about its
maximum. Three things are particular to variance components:

- A cluster's cross derivative between a scale and a coefficient has a mean near 0 and much noise,
  so its leverage is taken without those. In a linear mixed model, that gives the CR2 of Pustejovsky
  and Tipton (2018) for the coefficients.
- It is the plain posterior's width, averaged over τ, that is stretched to the sandwich's. To
  stretch H⁻¹ would allow for few clusters twice.
- Each sd is stretched by itself, so that its skew and its flat tail toward 0 move no coefficient.
  That of an effect is narrowed only on good evidence.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_composite._data.labels import membership
from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.symbolic import is_log
from pymc_composite.calibration.adjustment import AdjustedNames, EffectsAdjustment
from pymc_composite.calibration.dependence import Dependence, SmallSample
from pymc_composite.calibration.effects.fit import EffectsFit
from pymc_composite.calibration.effects.peak import MarginalMode, tight_start
from pymc_composite.calibration.effects.problem import EffectsProblem
from pymc_composite.calibration.leverage import (
    POWERS,
    Leverage,
    blockwise_leverage,
    checked_contrasts,
    divide_by_expectation,
    t_ratio,
    upper_limit_of_ratio,
)
from pymc_composite.calibration.matrices import matrix_power
from pymc_composite.calibration.scales import excess_prior_shift
from pymc_composite.calibration.units import Variability

# The clusters' shares of a scale's H sum to 1, so their squares exceed 1 only if some are negative.
_MOST_SQUARES = 2


@dataclass(frozen=True)
class CorrectedJ:
    """J after its small-sample correction, in a basis where H is the identity.

    `widened` also allows for the degrees of freedom. `unchecked` projects on the directions in
    which J cannot be estimated, as when one cluster alone informs them.
    """

    matrix: np.ndarray
    widened: np.ndarray
    unchecked: np.ndarray
    # For each parameter's degrees of freedom: the leverage, and the map into its own basis.
    leverage: tuple[Leverage, np.ndarray] | None
    df: float  # of the design
    correction: str | None
    raw: Variability


@dataclass(frozen=True)
class MarginalDerivatives:
    """The scores and Hessians of each plain cluster or, under any other design, of each unit.

    They are in a basis where H is the identity, whose first `scale_count` axes are scales.
    """

    scores: np.ndarray
    hessians: np.ndarray
    weights: np.ndarray  # from a survey, with a mean of about 1
    scale_count: int
    contrasts: np.ndarray  # a row for each parameter

    def corrected_j(self, dependence: Dependence, small_sample: SmallSample | None) -> CorrectedJ:
        """Estimate J. It is corrected and widened, unless `small_sample` is True or False."""
        # Along a ridge, as between σ and an effect for each row, H is a sum of shares that cancel.
        scales = self.hessians[:, : self.scale_count, : self.scale_count]
        squares, axes = np.linalg.eigh(np.tensordot(scales, scales, ((0, 2), (0, 2))))
        ridges, lost = axes[:, squares > _MOST_SQUARES], np.zeros(self.hessians.shape[1:])
        if not ridges.size:
            return self._estimate(dependence, small_sample)
        lost[: self.scale_count, : self.scale_count] = ridges @ ridges.T
        kept = np.eye(len(lost)) - lost
        others = replace(
            self,
            scores=self.scores @ kept,
            hessians=kept @ self.hessians @ kept + lost / len(self.scores),
            contrasts=checked_contrasts(self.contrasts, lost),
        )
        found = others._estimate(dependence, small_sample)
        return replace(found, unchecked=found.unchecked + lost)

    def _estimate(self, dependence: Dependence, small_sample: SmallSample | None) -> CorrectedJ:
        """Use CR2 or CR3 for plain clusters, and J's expectation under weights or other designs."""
        found, size = dependence.variability(self.scores), self.scores.shape[1]
        is_clustered, count = dependence.source == "clusters", found.count
        none = np.zeros((size, size))
        plain = CorrectedJ(found.matrix, found.matrix, none, None, np.inf, None, found)
        if isinstance(small_sample, bool) and not is_clustered:
            return plain
        if isinstance(small_sample, bool):
            matrix = found.matrix * (count / (count - 1) if small_sample else 1)
            alone = blockwise_leverage(self.hessians, self.scale_count)[1]
            return replace(plain, matrix=matrix, widened=matrix, unchecked=alone)
        is_unweighted = np.allclose(self.weights[self.weights > 0], 1)
        if is_clustered and (is_unweighted or small_sample == "CR3"):
            correction = small_sample or "CR2"
            leverage, alone = blockwise_leverage(
                self.hessians, self.scale_count, POWERS[correction]
            )
            matrix = (scores := leverage.corrected(self.scores)).T @ scores
            widened = leverage.widened(matrix, checked_contrasts(self.contrasts, alone))
            basis = leverage, np.eye(size)
            return CorrectedJ(matrix, widened, alone, basis, count - 1, correction, found)
        return self._by_expectation(dependence, found)

    def _by_expectation(self, dependence: Dependence, found: Variability) -> CorrectedJ:
        """Divide the design's sum of products by its expectation under the model.

        A unit of weight w and Hessian h has a score of variance wh, and those sum to V. Fitting
        takes from that score h times the estimate's error, whose variance is V.
        """
        size, weights = self.scores.shape[1], self.weights[:, None]
        is_scale = np.arange(size) < self.scale_count
        hessians = self.hessians * (is_scale[:, None] == is_scale)
        total = np.tensordot(self.weights, hessians, 1)
        root, whiten = (matrix_power(total, power, lowest=1e-3) for power in (0.5, -0.5))
        products, expected = dependence.products, root @ root
        for own, spread in zip(hessians.T, (hessians @ root).T, strict=True):
            both = products(own.T * (weights + 1)) - products(own.T * (weights - 1))
            expected = expected - both / 2 + products(spread.T)
        expected = whiten @ expected @ whiten
        if dependence.source == "Crossed":
            # The fit takes more from shocks that the model leaves out, as a second grouping's are,
            # than from its own noise. So correct twice over, as the jackknife does.
            expected = matrix_power(expected, 2)
        matrix, lost = divide_by_expectation(whiten @ found.matrix @ whiten, expected)

        df, leverage = found.df or found.count - 1, None
        widened = t_ratio(df) ** 2 * matrix
        if dependence.codes is not None:
            # Unequal weights or sizes leave fewer degrees of freedom than the design counts.
            shares = (whiten @ hessians @ whiten).reshape(len(hessians), -1) * weights
            if dependence.source != "clusters":
                shares = membership(min(dependence.groupings(len(shares)), key=np.max)) @ shares
            leverage = blockwise_leverage(shares.reshape(-1, size, size), self.scale_count)[0]
            widened = leverage.widened(matrix, checked_contrasts(self.contrasts @ root, lost))
            widened = widened * (t_ratio(df) / t_ratio(found.count - 1)) ** 2
        matrix, widened, lost = (root @ x @ root for x in (matrix, widened, lost))
        basis = None if leverage is None else (leverage, root)
        return CorrectedJ(matrix, widened, lost, basis, df, None, found)


def calibrate_nested(
    problem: EffectsProblem,
    dependence: Dependence,
    small_sample: SmallSample | None,
    report: Report,
) -> EffectsFit:
    """Find the adjustment, and the errors that it aims at."""
    joint, roles = problem.joint, problem.roles
    # Scales come first, so that in a triangular basis the other axes move no scale.
    names = sorted(roles.parameters, key=lambda name: not problem.is_scale(name))
    report("Maximising", 0.2)
    target = MarginalMode.of(problem, problem.target, names, dependence, tight_start(problem))
    sampled = target
    if problem.sampled is not problem.target:
        sampled = MarginalMode.of(
            problem, problem.sampled, names, dependence, target.near.centre.position
        )

    report("Differentiating", 0.7)
    scores, hessians = target.whitened
    found = MarginalDerivatives(
        scores, hessians, problem.pooled_weights(dependence), target.scale_count, target.basis
    ).corrected_j(dependence, small_sample)

    # Split the parameters into parts that are stretched separately: each spread, each scale that
    # hardly trades off with the coefficients, and all the others together.
    basis, columns, count = target.basis, target.near.columns, target.scale_count
    owner = np.repeat(names, [len(joint.flat.spans[name]) for name in names])
    is_spread = np.isin(owner, roles.spreads)
    plain, lowest = sampled.averaged.covariance, _lowest_ratios(target, found, is_spread)
    unchecked = found.unchecked + target.undecided
    is_checked = ((basis @ unchecked) * basis).sum(axis=1) < (basis**2).sum(axis=1) / 2
    keys = np.where(is_spread | _is_apart(target), owner, "")
    parts = [is_checked & (keys == key) for key in np.unique(keys[is_checked])]

    def stretch_to(variability: np.ndarray) -> np.ndarray:
        wanted = _with_variance_floor(basis @ (variability + unchecked) @ basis.T, plain, lowest)
        return _blockwise_stretch(plain, wanted, parts)

    # The new maximum is lowered by as much as the prior would raise the widened scales too far.
    stretch, identity = stretch_to(found.widened), np.eye(len(columns))
    transforms = joint.flat.parts.transforms
    in_logs = [is_log(transforms[name]) for name in owner]
    slopes = np.linalg.solve(target.near.axes.T, target.prior_slopes) * in_logs
    peak = target.maximum - excess_prior_shift(stretch @ plain @ stretch.T, plain, slopes)
    centre, widened = target.posterior(sampled, stretch, peak)
    position = target.near.centre.position.copy()
    position[columns] = centre

    # The posterior is stretched, so the likelihood is read through the inverse of the stretch. The
    # nested effects follow each move of the parameters by their regression.
    regression = problem.in_model_order(sampled.near.regression) @ np.linalg.inv(sampled.near.axes)
    moves, inverse = np.vstack([identity, regression]), np.linalg.inv(stretch).T
    adjustment = EffectsAdjustment(
        AdjustedNames(tuple(joint.graphs.axes.items()), tuple(names), tuple(roles.nested)),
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


def _is_apart(peak: MarginalMode) -> np.ndarray:
    """Flag the scales that hardly trade off with the coefficients, as σ does not."""
    covariance, count = peak.basis @ peak.basis.T, peak.scale_count
    cross = covariance[count:, :count]
    explained = (cross * np.linalg.solve(covariance[count:, count:], cross)).sum(axis=0)
    return np.append(explained < np.diag(covariance)[:count] / 4, np.zeros(len(cross), bool))


def _lowest_ratios(peak: MarginalMode, found: CorrectedJ, is_spread: np.ndarray) -> np.ndarray:
    """Choose the least share of its plain variance that each parameter is to keep."""
    basis, lowest = peak.basis, np.zeros(len(is_spread))
    directions = basis / np.linalg.norm(basis, axis=1, keepdims=True)
    ratios = ((directions @ found.matrix) * directions).sum(axis=1)
    for k in np.flatnonzero(ratios < 1):
        # Where the likelihood levels off, all scores are near 0, which is no sign of precision.
        if not peak.near.has_peak(np.linalg.solve(peak.near.axes, basis @ directions[k])):
            lowest[k] = 1
        elif is_spread[k]:
            lowest[k] = upper_limit_of_ratio(ratios[k], found.raw.count)
    return np.where(is_spread & (ratios >= 1), 1, lowest)


def _with_variance_floor(wanted: np.ndarray, plain: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Raise each variance to its `lowest` share of the plain one, along its own regression."""
    for k in np.flatnonzero(lowest):
        missing = max(lowest[k] - wanted[k, k] / plain[k, k], 0)
        wanted = wanted + missing * np.outer(plain[k], plain[k]) / plain[k, k]
    return wanted


def _blockwise_stretch(
    plain: np.ndarray, wanted: np.ndarray, parts: list[np.ndarray]
) -> np.ndarray:
    """Solve K plain Kᵀ = wanted within each flagged part. Elsewhere K is the identity."""
    stretch = np.eye(len(plain))
    for part in parts:
        block = np.ix_(part, part)
        root = np.linalg.cholesky(plain[block])
        whiten = np.linalg.inv(root)
        ratios = whiten @ wanted[block] @ whiten.T
        stretch[block] = root @ matrix_power(ratios, 0.5, lowest=1e-3) @ whiten
    return stretch
