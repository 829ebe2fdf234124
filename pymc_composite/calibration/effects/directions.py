"""J for a model with shared effects, which may have more parameters than clusters.

A full J cannot then be estimated, so it is given a structure. The directions that the data inform
are made orthonormal under H, so that J along one of them is the ratio of J to H, and are split in
two:

- The *full* block holds the direction of each coefficient's own estimate, and the scales such as σ.
  It gets a full matrix.
- The *rest* get only a diagonal. Each entry is shrunk toward their common value c, the more so the
  noisier it is.

Shared effects fit part of each cluster's noise, and so shrink its score. If the likelihood to the
power 1 / c is right, the sum of products of the posterior mean scores has the expectation cH, less
the same sum for the scores' posterior deviations. Dividing by that expectation does for any design
what CR2 does for clusters. The posterior is taken to be normal for this.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special

from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.effects.marginal import AT_EDGE, LocalLikelihood
from pymc_composite.calibration.leverage import (
    AMPLE_DF,
    Leverage,
    blockwise_leverage,
    checked_contrasts,
    divide_by_expectation,
    first_order_df,
    t_ratio,
    upper_limit_of_ratio,
)
from pymc_composite.calibration.matrices import inverse_root, matrix_power
from pymc_composite.calibration.units import Variability

# The directions of the rest that get an entry of their own, mixtures that stand for the others, and
# points of the posterior. Each pair of a direction and a point costs two passes over the data.
_MAX_DIAGONAL, _MIXTURES, _MAX_POINTS = 24, 8, 40
_WORTH_OWN_ENTRY = 0.1  # in logs, from the common value
_UNFELT = 1e-4  # the data's share of the posterior precision
_STEP = 0.3  # in posterior standard deviations


class QuadraticPosterior(NamedTuple):
    """The log posterior to second order, along the axes of a `LocalLikelihood`."""

    curvature: np.ndarray  # of the likelihood
    prior: np.ndarray  # minus the Hessian of the log prior
    fixed_slopes: np.ndarray  # the gradient of the log prior, set to 0 on the axes of effects
    common: float  # the likelihood is tempered by one over this

    @property
    def root(self) -> np.ndarray:
        """A square root of the posterior covariance."""
        return inverse_root(self.curvature / self.common + self.prior)


class _Moments(NamedTuple):
    """Derivatives of the likelihood along some directions, averaged over the posterior."""

    scores: np.ndarray  # (cluster or unit, direction)
    shares: np.ndarray  # the curvature of each, likewise
    deviations: np.ndarray  # the sum of products of the scores' posterior deviations


@dataclass(frozen=True)
class Directions:
    """The directions of the full block and of the rest, as columns, and J along them."""

    full: np.ndarray  # (axis, direction)
    rest: np.ndarray  # (axis, direction)
    slopes: np.ndarray  # the likelihood's slope over its curvature, along the first directions
    matrix: np.ndarray  # J in the full block
    widened: np.ndarray  # that J, enlarged for its degrees of freedom
    unchecked: np.ndarray  # the projection on what one cluster alone informs, in that block
    ratios: np.ndarray  # J along each direction of the rest
    common: float  # c
    is_rest_checked: bool  # False if the effects fit all of the scores, so that c is assumed
    leverage: Leverage | None  # in the full block
    raw: Variability  # before any correction

    @classmethod
    def of(
        cls,
        near: LocalLikelihood,
        posterior: QuadraticPosterior,
        kinds: np.ndarray,
        dependence: Dependence,
        typical: float,
    ) -> Self:
        """Estimate J. `typical` is its value if the terms were independent.

        `kinds` labels each axis: "spread" (the sd of nested effects), "scale" (another scale
        parameter, such as σ), "coefficient", or "effect" (anything outside the full block).
        """
        full, rest, shares = _directions(posterior, kinds)
        size, count = full.shape[1], min(len(shares), _MAX_DIAGONAL)
        sample, weights = _sample_of(rest, shares, count)
        measured = np.hstack([full, sample])
        found = _moments(near, posterior, measured, dependence)

        # The full block. A coefficient's prior may be far off, and its pull is taken out of the
        # scores, since it is no part of their spread.
        curvatures = np.maximum(found.shares.sum(axis=0), 1e-3)
        scores = found.scores + found.shares / curvatures * (posterior.fixed_slopes @ measured)
        scale = np.sqrt(np.outer(curvatures, curvatures))
        expected = np.eye(len(scale)) - found.deviations / scale / posterior.common
        block, raw = np.s_[:size, :size], dependence.variability(scores[:, : max(size, 1)])
        matrix, unchecked = divide_by_expectation(raw.matrix[block] / scale[block], expected[block])

        # The rest. They can be checked only if the effects leave enough of the scores unfitted.
        squares = np.diag(dependence.products(scores) / scale)[size:]
        left = np.diag(expected)[size:]
        if is_checked := bool(weights @ left > 0.1 * weights.sum()):
            common = max(weights @ squares / (weights @ left), 1e-3 * typical)
        else:
            common = typical if len(shares) or unchecked.any() else np.trace(matrix) / size
        ratios = np.full(len(shares), common)
        if is_checked:
            each = np.where(left > 0.05, squares / np.maximum(left, 0.05), common)[:count]
            df = np.minimum(first_order_df(found.shares[:, size : size + count]), raw.df or np.inf)
            trust = (weights * np.maximum(left, 0.01))[:count]
            ratios[:count] = _shrunk(each, df, trust, common)

        # Widen the full block for its degrees of freedom, and keep the scales' skew out of it.
        contrasts = (posterior.root @ posterior.root.T @ posterior.curvature @ full)[
            kinds != "effect"
        ]
        matrix = _with_scales_apart(matrix, contrasts, kinds[kinds != "effect"])
        leverage, widened = None, t_ratio(raw.df or raw.count - 1) ** 2 * matrix
        if raw.df is None and size and first_order_df(found.shares[:, :size]).min() < 5 * AMPLE_DF:
            leverage = _leverage(near, posterior, full, kinds, dependence)
            widened = leverage.widened(matrix, checked_contrasts(contrasts, unchecked))
        is_spread = full[kinds == "spread"].any(axis=0)
        matrix, widened = (
            _with_spreads_apart(x + common * unchecked, is_spread, raw.count)
            for x in (matrix, widened)
        )
        others = ~is_spread
        if _levels_off(near, posterior, full[:, others], matrix[others][:, others], typical):
            matrix, widened = (matrix_power(x, 1, lowest=typical) for x in (matrix, widened))
            common, ratios = max(common, typical), np.maximum(ratios, typical)
        slopes = (found.scores.sum(axis=0) / curvatures)[: size + count]
        return cls(
            full=full,
            rest=rest,
            slopes=slopes,
            matrix=matrix,
            widened=widened,
            unchecked=unchecked,
            ratios=ratios,
            common=common,
            is_rest_checked=is_checked,
            leverage=leverage,
            raw=raw,
        )

    @property
    def is_special(self) -> np.ndarray:
        """Flags for the directions of the rest whose J is not the common one."""
        return abs(np.log(self.ratios / self.common)) > _WORTH_OWN_ENTRY


def _sample_of(rest: np.ndarray, shares: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose the directions of the rest to measure, with a weight for each.

    They are the first `count`, and a few random mixtures that stand for all the others.
    """
    if count == len(shares):
        return rest, shares
    signs = np.random.default_rng(0).choice([-1, 1], (len(shares) - count, _MIXTURES))
    total = shares[count:].sum()
    mixtures = rest[:, count:] @ (signs * np.sqrt(shares[count:] / total)[:, None])
    weights = np.append(shares[:count], np.full(_MIXTURES, total / _MIXTURES))
    return np.hstack([rest[:, :count], mixtures]), weights


def _with_scales_apart(matrix: np.ndarray, contrasts: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Remove J's cross terms between scales and coefficients, so that σ's skew moves no mean.

    They stay if a coefficient's error depends much on the scales.
    """
    is_scale = np.arange(len(matrix)) < np.count_nonzero(kinds != "coefficient")
    squares = contrasts[kinds == "coefficient"] ** 2
    if (squares @ is_scale > squares.sum(axis=1) / 4).any():
        return matrix
    return matrix * (is_scale[:, None] == is_scale)


def _with_spreads_apart(matrix: np.ndarray, is_spread: np.ndarray, count: float) -> np.ndarray:
    """Remove J's cross terms for the sds of nested effects, and keep their own entries cautious.

    An entry below 1 is raised to its upper confidence limit, which is at most 1.
    """
    own = [max(ratio, upper_limit_of_ratio(ratio, count)) for ratio in np.diag(matrix)[is_spread]]
    matrix = matrix * np.outer(~is_spread, ~is_spread)
    matrix[is_spread, is_spread] = own
    return matrix


def _directions(posterior: QuadraticPosterior, kinds: np.ndarray) -> tuple[np.ndarray, ...]:
    """Find the directions of the full block and of the rest.

    The third result is the data's share of the posterior precision along each of the rest, which
    are sorted by it, largest first.
    """
    root = posterior.root
    shares, turn = np.linalg.eigh(root.T @ posterior.curvature @ root / posterior.common)
    felt = shares > _UNFELT
    # Directions are held as combinations of these, which are orthonormal under H.
    basis, shares = (root @ turn)[:, felt] / np.sqrt(shares[felt] * posterior.common), shares[felt]
    full = np.empty((len(shares), 0))
    for kind in "spread", "scale", "coefficient":
        wanted = (basis[kinds == kind] * shares).T  # the columns of the posterior covariance
        wanted = wanted / np.maximum(np.linalg.norm(wanted, axis=0), 1e-300)
        axes, lengths, _ = np.linalg.svd(wanted - full @ (full.T @ wanted), full_matrices=False)
        full = np.hstack([full, axes[:, lengths > 1e-6]])
    others = linalg.null_space(full.T) if full.size else np.eye(len(shares))
    shares, turn = np.linalg.eigh((others.T * shares) @ others)
    full = basis @ full
    full[np.ix_(kinds == "spread", abs(full[kinds == "spread"]).sum(axis=0) < 1e-6)] = 0
    return full, basis @ others @ turn[:, ::-1], shares[::-1]


def _steps(posterior: QuadraticPosterior, directions: np.ndarray) -> np.ndarray:
    """Choose the length of a finite difference along each direction."""
    precision = 1 / posterior.common + abs(
        ((posterior.prior @ directions) * directions).sum(axis=0)
    )
    return _STEP / np.sqrt(precision)


def _moments(
    near: LocalLikelihood,
    posterior: QuadraticPosterior,
    directions: np.ndarray,
    dependence: Dependence,
) -> _Moments:
    """Average the scores and curvatures over points that stand for the posterior.

    The points have its mean and, if there are enough of them, its covariance.
    """
    size, rng = len(directions), np.random.default_rng(0)
    count = min(max(size + 1, 8), _MAX_POINTS // (1 if near.marginal.blocks is None else 2))
    draws = [
        np.c_[np.ones(count), rng.normal(size=(count, count - 1))]
        for _ in range(0, size, count - 1)
    ]
    points = np.hstack([np.linalg.qr(x)[0][:, 1:] for x in draws])[:, :size] * count**0.5
    steps = _steps(posterior, directions)
    moves = [near.offset(move) for move in (directions * steps).T]

    scores, shares, products = 0.0, 0.0, 0.0
    for point in points @ posterior.root.T:
        for _ in range(20):
            there = near.settled(point)
            top, *ends = (
                dependence.pooled(near.terms(there._replace(position=there.position + move)))
                for move in (0, *moves, *(-move for move in moves))
            )
            above, below = np.split(np.transpose(ends), 2, axis=1)
            if np.isfinite(above + below).all():
                break
            point = point / 2  # it lies outside the range that the family allows
        else:
            raise ValueError(AT_EDGE)
        slopes = (above - below) / (2 * steps)
        scores = scores + slopes / count
        shares = shares + (2 * top[:, None] - above - below) / steps**2 / count
        products = products + dependence.products(slopes) / count
    return _Moments(np.asarray(scores), np.asarray(shares), products - dependence.products(scores))


def _leverage(
    near: LocalLikelihood,
    posterior: QuadraticPosterior,
    full: np.ndarray,
    kinds: np.ndarray,
    dependence: Dependence,
) -> Leverage:
    """Measure each cluster's share of H in the full block, for the degrees of freedom."""
    scale_count = min(int(np.isin(kinds, ["spread", "scale"]).sum()), full.shape[1])
    steps = _steps(posterior, full) * (5 if near.marginal.is_kinked else 1)
    hessians = near.expansion(full, steps, dependence.pooled)[1]
    lengths = np.sqrt(abs(np.diag(hessians.sum(axis=0))))
    return blockwise_leverage(hessians / np.outer(lengths, lengths), scale_count)[0]


def _levels_off(
    near: LocalLikelihood,
    posterior: QuadraticPosterior,
    full: np.ndarray,
    matrix: np.ndarray,
    typical: float,
) -> bool:
    """Tell whether the likelihood has no maximum along some direction in which J is small.

    Where classes are separated all scores are near 0, which is no sign of precision.
    """
    ratios, turn = np.linalg.eigh(matrix)
    trials = [*(full @ turn[:, ratios < typical / 2]).T]
    if trials and (pull := np.linalg.norm(full.T @ posterior.fixed_slopes)):
        trials.append(full @ (full.T @ posterior.fixed_slopes) / pull)
    reaches = [1 + abs(posterior.fixed_slopes @ trial) for trial in trials]
    return not all(near.has_peak(k * trial) for k, trial in zip(reaches, trials, strict=True))


def _shrunk(raw: np.ndarray, df: np.ndarray, weights: np.ndarray, common: float) -> np.ndarray:
    """Shrink each estimate of J toward the common value, by empirical Bayes on the log scale.

    The log of a variance with ν degrees of freedom has the bias ψ(ν/2) - log(ν/2), and the variance
    ψ'(ν/2). The spread between the true values is estimated by the method of moments.
    """
    logs = np.log(np.maximum(raw / common, 1e-6)) - special.digamma(df / 2) + np.log(df / 2)
    noise = special.polygamma(1, df / 2)
    centre = np.average(logs, weights=weights / noise)
    excess = np.average((logs - centre) ** 2 - noise, weights=weights / noise**2)
    # Less its standard error, so that chance alone does not set the directions apart.
    between = max(
        excess - np.sqrt(2 * ((weights / noise) ** 2).sum()) / (weights / noise**2).sum(), 0
    )
    trust = between / (between + noise)
    return common * np.exp(trust * (logs + noise / 2) + (1 - trust) * centre * (between > 0))
