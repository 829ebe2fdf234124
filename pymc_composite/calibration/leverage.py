"""Corrections of J for few or unequal clusters: CR2, CR3 and Satterthwaite's degrees of freedom.

Everything here is in a basis where H is the identity. Let cluster g have the score s_g at the true
parameters, and the share H_g of H, which is its leverage. To first order the estimate is off by the
sum of the scores, so the score that is seen at the estimate is

    ŝ_g = s_g - H_g Σ_h s_h.

It varies less than s_g, and so Σ ŝ_g ŝ_gᵀ is too small an estimate of J. The remedy is to multiply
each ŝ_g by a matrix A_g, chosen under a working model in which s_g has the variance V_g. With V the
sum of those, the variance of ŝ_g is then

    B_g = V_g - H_g V_g - V_g H_g + H_g V H_g.

CR2 takes the symmetric A_g for which A_g B_g A_g = V_g, so that J is unbiased under the working
model (Bell and McCaffrey 2002; Pustejovsky and Tipton 2018). CR3 takes (I - H_g)⁻¹, which
approximates the jackknife.

The working model is that the terms are independent, with the variance that the model gives them.
Then V_g = H_g, and CR2 is (I - H_g)^(-1/2). Survey weights break that equality: a weight w
multiplies a term's Hessian by w, but the variance of its score by w².

The corrected J is still noisy, so intervals take Student's t, with the degrees of freedom of the χ²
that has the mean and variance of the estimated variance. A posterior cannot be made a t law, so
`Leverage.widened` enlarges J until normal intervals of 95% match the t intervals.

A *contrast* is a row c that defines a reported quantity, whose variance is c J cᵀ.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from pymc_composite.calibration.matrices import matrix_power, quadratic_forms
from pymc_composite.calibration.surveys import Strata

POWERS = {"CR2": -0.5, "CR3": -1.0}
# With this many degrees of freedom, or more, a parameter's own sandwich error is sound.
AMPLE_DF = 20
# A cluster with this share of H in some direction is alone in it, and its score there is 0. The
# Hessians of a marginal likelihood are less exact, and so have a lower threshold.
_ALONE, _NEARLY_ALONE = 1 - 1e-6, 0.99
# Caps on the eigenvalues of a cluster's leverage.
_MOST_IF_INDEFINITE = 0.95  # if the likelihood is not concave
_MOST_OF_A_SCALE = 0.75  # in the block of scale parameters, such as σ
_MOST_IN_A_STRATUM = 0.5  # in `corrected_in_strata`
NO_VARIANCE = 1e-9  # an eigenvalue of J is 0 if it is under this share of the largest
_LEAST_OF_TYPICAL = 0.2  # the share of a typical variance that stands in for such an eigenvalue
_SWEEPS = 10  # over the contrasts, to bring each one's variance to its target
_TINY = 1e-100  # stands in for an eigenvalue that is not positive

# Maps directions, as rows, to each cluster's second derivative along them, with a minus sign. The
# result has the shape (..., cluster, direction).
type Curvatures = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Leverage:
    """Each cluster's H_g, V_g and A_g, as arrays of shape (cluster, coordinate, coordinate)."""

    hessians: np.ndarray
    variances: np.ndarray
    corrections: np.ndarray

    @classmethod
    def of(cls, hessians: np.ndarray, power: float, variances: np.ndarray | None = None) -> Self:
        """Compute the A_g from Hessians that sum to about the identity.

        `power` is one of `POWERS`. The V_g are needed as `variances` only if the weights differ.
        """
        values, axes = np.linalg.eigh(hessians)
        # Where the likelihood is not concave some are indefinite, and others may exceed the whole.
        most = _MOST_IF_INDEFINITE if values.min() < -1e-5 else 1
        equal = cls.of_eigenvalues(np.clip(values, 0, most), axes, power)
        if variances is None:
            return equal
        variances = matrix_power(variances, 1, lowest=_TINY)
        if power != POWERS["CR2"]:  # the jackknife needs no working model
            return cls(equal.hessians, variances, equal.corrections)
        return cls(equal.hessians, variances, _unbiased_corrections(equal.hessians, variances))

    @classmethod
    def of_eigenvalues(cls, values: np.ndarray, axes: np.ndarray, power: float) -> Self:
        """Compute A_g = (I - H_g)^power from each H_g's eigenvalues, in [0, 1], and its axes."""
        corrections = np.where(values < _ALONE, np.maximum(1 - values, 1e-12) ** power, 0)
        hessians = (axes * values[:, None]) @ axes.mT
        return cls(hessians, hessians, (axes * corrections[:, None]) @ axes.mT)

    def corrected(self, scores: np.ndarray) -> np.ndarray:
        """Compute A_g ŝ_g for each cluster."""
        return np.einsum("gik,gk->gi", self.corrections, scores)

    def corrected_in_strata(self, scores: np.ndarray, strata: Strata) -> np.ndarray:
        """Centre the scores in their strata, and correct them for the leverage that is left.

        The survey's factor n / (n - 1) already allows for the leverage that a stratum's n clusters
        have in common. What is left is D_g, the difference between H_g and the mean Hessian of the
        others. The correction is the jackknife's (I - D_g)⁻¹, with each eigenvalue of D_g taken as
        positive. That caution makes up for the design's degrees of freedom, which take no account
        of how unequal the clusters are.
        """
        others = strata.size / np.maximum(strata.size - 1, 1)
        values, axes = np.linalg.eigh(strata.centred(self.hessians) * others[:, None, None])
        left = self.of_eigenvalues(np.minimum(abs(values), _MOST_IN_A_STRATUM), axes, POWERS["CR3"])
        return left.corrected(strata.deviations(scores))

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        """Compute the degrees of freedom of the variance of each row of `contrasts`."""
        return np.array([self.joint_df(c[None]) if c.any() else np.inf for c in contrasts])

    def joint_df(self, contrasts: np.ndarray) -> float:
        """Compute the degrees of freedom of the estimated covariance of q contrasts together.

        They are those of the Wishart law with the same mean and total variance under the working
        model (Tipton and Pustejovsky 2015). For one contrast they are Satterthwaite's.

        Let a_gs = A_g c_s for contrast s. The corrected scores of contrasts s and t have the
        covariance Γ_st over the clusters, with

            Γ_st[g, h] = a_gsᵀ (δ_gh V_g - H_g V_h - V_g H_h + H_g V H_h) a_ht.

        Once the contrasts are transformed so that tr Γ_st = δ_st, the answer is

            q (q + 1) / Σ_st (tr Γ_st Γ_st + tr Γ_ss Γ_tt).

        Γ_st is a diagonal matrix less one of low rank, ``left[s] @ right[t].T``. It is never
        formed, so the work is linear in the number of clusters.
        """
        # These have the shape (contrast, cluster, coordinate).
        a = np.moveaxis(self.corrections @ contrasts.T, -1, 0)
        h_a, v_a = (np.einsum("gik,qgk->qgi", x, a) for x in (self.hessians, self.variances))
        others = v_a - h_a @ self.variances.sum(axis=0) / 2
        left, right = np.concatenate([h_a, others], -1), np.concatenate([others, h_a], -1)
        expected = np.tensordot(a, v_a, ((1, 2), (1, 2)))
        expected -= np.tensordot(left, right, ((1, 2), (1, 2)))
        whiten = np.linalg.inv(np.linalg.cholesky(expected))
        a, v_a, left, right = (np.tensordot(whiten, x, 1) for x in (a, v_a, left, right))

        def trace(s: int, t: int, u: int, v: int) -> float:
            """Compute the trace of Γ_st Γ_uv."""
            first, second = ((a[i] * v_a[j]).sum(1) for i, j in [(s, t), (u, v)])
            inner, other = ((left[i] * right[j]).sum(1) for i, j in [(s, t), (u, v)])
            low_rank = ((right[t].T @ left[u]) * (left[s].T @ right[v])).sum()
            return first @ second - first @ other - inner @ second + low_rank

        count = len(contrasts)
        pairs = itertools.product(range(count), repeat=2)
        return count * (count + 1) / sum(trace(s, t, s, t) + trace(s, s, t, t) for s, t in pairs)

    def widened(self, variability: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
        """Enlarge J so that normal intervals of 95% are as wide as those of Student's t.

        To scale each parameter by its own ratio would also widen differences between parameters
        that are well determined. So J is first scaled along the eigenvectors of Σ H_g², which
        separate the directions that few clusters decide from those that many share. Each of the
        `contrasts` is then brought to its own ratio by changes of rank one.
        """
        df, varies = self.df(contrasts), contrasts.any(axis=1)
        contrasts = contrasts[varies]
        axes = np.linalg.eigh(np.tensordot(self.hessians, self.hessians, ((0, 2), (0, 2))))[1]
        widen = (axes * t_ratio(self.df(axes.T))) @ axes.T
        matrix = widen @ variability @ widen
        wanted = t_ratio(df[varies]) ** 2 * ((contrasts @ variability) * contrasts).sum(1)
        exact = _match_variances(matrix, contrasts, wanted, [min, max] * _SWEEPS)
        # Contrasts that nearly coincide can all be met only by distorting their difference.
        if (((axes.T @ exact) * axes.T).sum(1) < 1.3 * ((axes.T @ matrix) * axes.T).sum(1)).all():
            return exact
        return _match_variances(matrix, contrasts, wanted, [min, max])


@dataclass(frozen=True)
class FirstOrderLeverage:
    """An approximation of `Leverage` for each contrast alone, from 4p passes over the data.

    The Hessians themselves take p² passes, for p parameters. The plain sandwich variance of a
    contrast c of length 1 is too small by the share Σ|H_g c|², its `shortfall`. The part of H_g c
    that lies along c is measured, and the rest is estimated from one random direction.
    """

    df: np.ndarray
    shortfall: np.ndarray

    @classmethod
    def measured(cls, curvatures: Curvatures, contrasts: np.ndarray) -> Self:
        """Measure the degrees of freedom and the shortfall, given the `curvatures` of the V_g."""
        lengths = np.linalg.norm(contrasts, axis=1)
        varies, size = lengths > 0, contrasts.shape[1]
        axes = contrasts[varies] / lengths[varies, None]
        probe = np.random.default_rng(0).choice([-1, 1], size) / size**0.5
        own, cosines = curvatures(axes), axes @ probe
        # This is cᵀ H_g r, where r is the probe's part orthogonal to c. The probe is halved so
        # that c + probe / 2 is never the zero vector.
        mixed = curvatures(axes + probe / 2) - own - curvatures(probe[None]) / 4 - cosines * own
        df, shortfall = np.full(len(lengths), np.inf), np.zeros(len(lengths))
        df[varies] = first_order_df(own)
        shortfall[varies] = 1 / (df[varies] + 1) + size * ((mixed / own.sum(0)) ** 2).sum(axis=0)
        return cls(df, np.minimum(shortfall, 0.75))

    @property
    def widening(self) -> float:
        """The most by which CR2 and Student's t would multiply an interval of 95%."""
        return float((t_ratio(self.df) / np.sqrt(1 - self.shortfall)).max())


def scale_variances(
    variability: np.ndarray, contrasts: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    """Multiply the variance of each contrast by at least its factor.

    J is scaled by the smallest factor, and then widened along each contrast that falls short.
    """
    varies = contrasts.any(axis=1)
    variances = factors * ((contrasts @ variability) * contrasts).sum(axis=1)
    return _match_variances(
        variability * factors[varies].min(), contrasts[varies], variances[varies], [max]
    )


def filled_in(variability: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
    """Make a singular J positive, and keep the variance of each contrast as it is.

    With fewer clusters than parameters, J is 0 in directions that chance decides. The error of any
    one contrast is sound, but a posterior needs a width in every direction.
    """
    values, contrasts = np.linalg.eigvalsh(variability), contrasts[contrasts.any(axis=1)]
    if values[0] > NO_VARIANCE * values[-1]:
        return variability
    variances = quadratic_forms(contrasts, variability)
    typical = np.median(variances / (contrasts**2).sum(axis=1))
    matrix = matrix_power(variability, 1, lowest=_LEAST_OF_TYPICAL * typical)
    return _match_variances(matrix, contrasts, variances, [min, max] * _SWEEPS)


def hessians_from_curvatures(curvatures: Curvatures, size: int) -> np.ndarray:
    """Assemble each cluster's Hessian from its curvature along the axes and their diagonals.

    Along (e_i + e_j) / √2 the curvature is H_ij + (H_ii + H_jj) / 2.
    """
    axes = np.eye(size)
    diagonal = curvatures(axes)
    hessians = diagonal[..., None] * axes
    for i in range(1, size):
        between = curvatures((axes[i] + axes[:i]) / 2**0.5)
        mixed = between - (diagonal[..., [i]] + diagonal[..., :i]) / 2
        hessians[..., i, :i] = hessians[..., :i, i] = mixed
    return hessians


def _unbiased_corrections(hessians: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Solve A B A = V for each cluster.

    A ridge keeps A near the identity in the directions that the cluster does not inform.
    """
    identity, total = np.eye(hessians.shape[-1]), variances.sum(axis=0)
    ridge = (1e-5 * np.trace(variances, axis1=1, axis2=2) + 1e-30)[:, None, None] * identity
    kept = identity - hessians
    left = kept @ variances @ kept + hessians @ (total - variances) @ hessians + ridge
    root, inverse_root = (matrix_power(left, power, lowest=_TINY) for power in (0.5, -0.5))
    middle = matrix_power(root @ (variances + ridge) @ root, 0.5, lowest=_TINY)
    return inverse_root @ middle @ inverse_root


def _match_variances(
    matrix: np.ndarray, contrasts: np.ndarray, variances: np.ndarray, sweeps: list[Callable]
) -> np.ndarray:
    """Bring each contrast's variance to its target in turn, by a change of rank one.

    Each of the `sweeps` is one pass over the contrasts: `min` only narrows, and `max` only widens.
    """
    for bound in sweeps:
        for contrast, wanted in zip(contrasts, variances, strict=True):
            along = matrix @ contrast
            change = bound(wanted / (along @ contrast) - 1, 0)
            matrix = matrix + change * np.outer(along, along) / (along @ contrast)
    return matrix


def first_order_df(shares: np.ndarray) -> np.ndarray:
    """Estimate the degrees of freedom along each direction, as (Σh)² / Σh² - 1.

    `shares` holds each cluster's curvature h, with the shape (cluster, direction).
    """
    shares = np.maximum(shares, 0)
    return np.maximum(shares.sum(axis=0) ** 2 / (shares**2).sum(axis=0) - 1, 1)


def t_ratio(df: np.ndarray | float) -> np.ndarray:
    """Compute the width of a t interval of 95% over that of a normal one."""
    return stats.t.ppf(0.975, np.maximum(df, 1)) / stats.norm.ppf(0.975)


def blockwise_leverage(
    hessians: np.ndarray, scale_count: int, power: float = POWERS["CR2"]
) -> tuple[Leverage, np.ndarray]:
    """Compute the leverage for a marginal likelihood, whose first axes are those of scales.

    The cross derivatives between scales and coefficients are mostly noise, and are left out. The
    second result is the projection on the directions that one cluster alone informs.
    """
    values, axes = np.zeros(hessians.shape[:2]), np.zeros(hessians.shape)
    for part, most in (slice(scale_count), _MOST_OF_A_SCALE), (slice(scale_count, None), 1):
        own, axes[:, part, part] = np.linalg.eigh(hessians[:, part, part])
        values[:, part] = np.clip(own, 1e-9, most)
    alone = axes.mT[values > _NEARLY_ALONE]
    # Their scores are 0 whatever the correction. A share of a half leaves them 1 degree of freedom.
    values = np.where(values > _NEARLY_ALONE, 0.5, values)
    return Leverage.of_eigenvalues(values, axes, power), alone.T @ alone


def checked_contrasts(contrasts: np.ndarray, unchecked: np.ndarray) -> np.ndarray:
    """Select the contrasts that lie mostly outside the projection `unchecked`."""
    return contrasts[((contrasts @ unchecked) * contrasts).sum(1) < (contrasts**2).sum(1) / 2]


def divide_by_expectation(
    products: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute E^(-1/2) P E^(-1/2), for a sum P of products of scores with the expectation E.

    This removes the bias of J under any design, as CR2 does for plain clusters. Where E is under
    0.05 the fit leaves no residual to estimate J from. The second result projects on those
    directions, and the first is 0 in them.
    """
    values, axes = np.linalg.eigh(expected)
    lost = axes[:, values < 0.05]
    kept = np.eye(len(values)) - lost @ lost.T
    gain = kept @ matrix_power(expected, -0.5, lowest=0.05)
    return gain @ products @ gain.T, lost @ lost.T


def upper_limit_of_ratio(ratio: float, count: float) -> float:
    """Compute an upper confidence limit, at most 1, of J over H from `count` scores.

    It is for scores that are squares, as those of a variance are. They have a kurtosis of up to 15,
    and so the log of their variance has a variance of 14 / count.
    """
    return min(1.0, ratio * np.exp(2 * np.sqrt(14 / count)))
