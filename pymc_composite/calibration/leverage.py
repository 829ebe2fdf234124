"""Few or unequal clusters: CR2 and CR3, and Satterthwaite's degrees of freedom.

A fit leans toward each cluster, by its share H_g of the Hessian, and so shrinks that cluster's
score (Bell and McCaffrey 2002; Pustejovsky and Tipton 2018). All is in a basis where H is the
identity.

The working model gives every term of the likelihood the variance that the model says it has. A
survey weight w multiplies a term's Hessian by w and the variance of its score by w², so that
cluster g's score has a variance V_g, which is H_g only if the weights are equal. With V their sum,
the fit leaves that score the variance

    B_g = V_g - H_g V_g - V_g H_g + H_g V H_g,

and CR2 multiplies it by the symmetric A_g for which A_g B_g A_g = V_g. For equal weights that is
(I - H_g)^(-1/2).
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from pymc_composite._data.labels import membership

POWERS = {"CR2": -0.5, "CR3": -1.0}
# With this many degrees of freedom, or more, a parameter's own sandwich error is sound.
AMPLE_DF = 20
# A cluster with this share of a direction is alone in it, and its score there is 0.
_ALONE = 1 - 1e-6
_MOST_IF_INDEFINITE, _MOST_IN_A_STRATUM, _SWEEPS = 0.95, 0.5, 10

# Gives each cluster's curvature along each row of directions, as (..., cluster, direction).
type Bends = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Leverage:
    """H_g, V_g and A_g, each of shape (cluster, coordinate, coordinate)."""

    hessians: np.ndarray
    variances: np.ndarray
    gains: np.ndarray

    @classmethod
    def of(cls, hessians: np.ndarray, power: float, variances: np.ndarray | None = None) -> Self:
        """Take Hessians that sum to about the identity and, for unequal weights, the V_g."""
        values, axes = np.linalg.eigh(hessians)
        # Where the likelihood is not concave some are indefinite, and others may exceed the whole.
        most = _MOST_IF_INDEFINITE if values.min() < -1e-5 else 1
        equal = cls.of_eigenvalues(np.clip(values, 0, most), axes, power)
        if variances is None:
            return equal
        variances = _stacked_power(variances, 1)
        gains = _unbiased_gains(equal.hessians, variances) if power == -0.5 else equal.gains
        return cls(equal.hessians, variances, gains)

    @classmethod
    def of_eigenvalues(cls, values: np.ndarray, axes: np.ndarray, power: float) -> Self:
        """Take each Hessian's eigenvalues, in [0, 1], with its axes. The weights are equal."""
        gains = np.where(values < _ALONE, np.maximum(1 - values, 1e-12) ** power, 0)
        hessians = (axes * values[:, None]) @ axes.mT
        return cls(hessians, hessians, (axes * gains[:, None]) @ axes.mT)

    def corrected(self, scores: np.ndarray) -> np.ndarray:
        """Correct each cluster's score for its own pull on the fit."""
        return np.einsum("gik,gk->gi", self.gains, scores)

    def corrected_in_strata(self, scores: np.ndarray, strata: np.ndarray) -> np.ndarray:
        """Centre the scores in their strata, and correct them for the leverage that is left.

        The factor n / (n - 1) allows for what a stratum's n clusters have in common. What is left
        is D_g, the difference between H_g and the mean Hessian of the others. The gain is the
        jackknife's (I - D_g)⁻¹, with each eigenvalue of D_g taken as positive. That caution makes
        up for degrees of freedom that are the design's, however unequal the clusters are.
        """
        member, sizes = membership(strata), np.bincount(strata)[strata, None]

        def centred(values: np.ndarray) -> np.ndarray:
            rows = values.reshape(len(values), -1)
            return ((rows - (member @ rows)[strata] / sizes) * sizes / (sizes - 1)).reshape(
                values.shape
            )

        values, axes = np.linalg.eigh(centred(self.hessians))
        left = self.of_eigenvalues(np.minimum(abs(values), _MOST_IN_A_STRATUM), axes, POWERS["CR3"])
        return left.corrected(centred(scores)) * np.sqrt((sizes - 1) / sizes)

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        """Compute the degrees of freedom of the variance of each row of `contrasts`."""
        return np.array([self.joint_df(c[None]) if c.any() else np.inf for c in contrasts])

    def joint_df(self, contrasts: np.ndarray) -> float:
        """Compute those of the Wishart law with the mean and total variance of their covariance.

        Over the clusters, the corrected scores of contrasts s and t have the covariance Γ_st, which
        is a diagonal less left[s] right[t]ᵀ.
        """
        gained = np.moveaxis(self.gains @ contrasts.T, -1, 0)
        pulls, spreads = (
            np.einsum("gik,qgk->qgi", x, gained) for x in (self.hessians, self.variances)
        )
        others = spreads - pulls @ self.variances.sum(axis=0) / 2
        left, right = np.concatenate([pulls, others], -1), np.concatenate([others, pulls], -1)
        expected = np.tensordot(gained, spreads, ((1, 2), (1, 2)))
        expected -= np.tensordot(left, right, ((1, 2), (1, 2)))
        whiten = np.linalg.inv(np.linalg.cholesky(expected))
        gained, spreads, left, right = (
            np.tensordot(whiten, x, 1) for x in (gained, spreads, left, right)
        )

        def trace(s: int, t: int, u: int, v: int) -> float:
            """Of Γ_st Γ_uv."""
            first, second = ((gained[i] * spreads[j]).sum(1) for i, j in [(s, t), (u, v)])
            inner, other = ((left[i] * right[j]).sum(1) for i, j in [(s, t), (u, v)])
            low_rank = ((right[t].T @ left[u]) * (left[s].T @ right[v])).sum()
            return first @ second - first @ other - inner @ second + low_rank

        count = len(contrasts)
        pairs = itertools.product(range(count), repeat=2)
        return count * (count + 1) / sum(trace(s, t, s, t) + trace(s, s, t, t) for s, t in pairs)

    def widened(self, variability: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
        """Enlarge J so that normal intervals of 95% are as wide as those of Student's t.

        To scale each parameter by its own ratio would distort the contrasts between them. So this
        scales the axes that part what few clusters decide from what many share, and then brings
        each of the `contrasts` to its own ratio by the least change that does so.
        """
        df, varies = self.df(contrasts), contrasts.any(axis=1)
        contrasts = contrasts[varies]
        axes = np.linalg.eigh(np.tensordot(self.hessians, self.hessians, ((0, 2), (0, 2))))[1]
        widen = (axes * t_ratio(self.df(axes.T))) @ axes.T
        matrix = widen @ variability @ widen
        wanted = t_ratio(df[varies]) ** 2 * ((contrasts @ variability) * contrasts).sum(1)
        exact = _matched(matrix, contrasts, wanted, [min, max] * _SWEEPS)
        # Contrasts that nearly coincide can all be met only by distorting their difference.
        if (((axes.T @ exact) * axes.T).sum(1) < 1.3 * ((axes.T @ matrix) * axes.T).sum(1)).all():
            return exact
        return _matched(matrix, contrasts, wanted, [min, max])


@dataclass(frozen=True)
class RoughLeverage:
    """The same to first order, for each contrast alone: from 4p passes over the data, and not p².

    The plain sandwich of a unit contrast c falls short by the share Σ|H_g c|². The part of H_g c
    that lies along c is measured, and the rest is estimated along one random direction.
    """

    df: np.ndarray
    shortfall: np.ndarray

    @classmethod
    def measured(cls, bends: Bends, contrasts: np.ndarray) -> Self:
        """Take `bends` that measure the V_g."""
        lengths = np.linalg.norm(contrasts, axis=1)
        varies, size = lengths > 0, contrasts.shape[1]
        axes = contrasts[varies] / lengths[varies, None]
        probe = np.random.default_rng(0).choice([-1, 1], size) / size**0.5
        own, cosines = bends(axes), axes @ probe
        # Half the probe, so that no sum is 0.
        mixed = bends(axes + probe / 2) - own - bends(probe[None]) / 4 - cosines * own
        df, shortfall = np.full(len(lengths), np.inf), np.zeros(len(lengths))
        df[varies] = rough_df(own)
        shortfall[varies] = 1 / (df[varies] + 1) + size * ((mixed / own.sum(0)) ** 2).sum(axis=0)
        return cls(df, np.minimum(shortfall, 0.75))

    @property
    def widening(self) -> float:
        """The most by which CR2 and Student's t would multiply an interval of 95%."""
        return float((t_ratio(self.df) / np.sqrt(1 - self.shortfall)).max())


def enlarged(variability: np.ndarray, contrasts: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Multiply the variance of each contrast by its factor, with the least change of J."""
    varies = contrasts.any(axis=1)
    variances = factors * ((contrasts @ variability) * contrasts).sum(axis=1)
    return _matched(
        variability * factors[varies].min(), contrasts[varies], variances[varies], [max]
    )


def pieced_together(bends: Bends, size: int) -> np.ndarray:
    """Find each cluster's Hessian from its curvature along the axes, and between each two."""
    axes = np.eye(size)
    diagonal = bends(axes)
    hessians = diagonal[..., None] * axes
    for i in range(1, size):
        between = bends((axes[i] + axes[:i]) / 2**0.5)
        mixed = between - (diagonal[..., [i]] + diagonal[..., :i]) / 2
        hessians[..., i, :i] = hessians[..., :i, i] = mixed
    return hessians


def _unbiased_gains(hessians: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Solve A B A = V for each cluster. A ridge leaves alone the directions it does not inform."""
    identity, total = np.eye(hessians.shape[-1]), variances.sum(axis=0)
    ridge = (1e-5 * np.trace(variances, axis1=1, axis2=2) + 1e-30)[:, None, None] * identity
    kept = identity - hessians
    left = kept @ variances @ kept + hessians @ (total - variances) @ hessians + ridge
    root, inverse_root = _stacked_power(left, 0.5), _stacked_power(left, -0.5)
    return inverse_root @ _stacked_power(root @ (variances + ridge) @ root, 0.5) @ inverse_root


def _stacked_power(matrices: np.ndarray, power: float) -> np.ndarray:
    values, axes = np.linalg.eigh(matrices)
    return (axes * np.maximum(values, 1e-100)[:, None] ** power) @ axes.mT


def _matched(
    matrix: np.ndarray, contrasts: np.ndarray, variances: np.ndarray, sweeps: list[Callable]
) -> np.ndarray:
    """Give each contrast its variance in turn. A sweep of `min` only narrows, and `max` widens."""
    for bound in sweeps:
        for contrast, wanted in zip(contrasts, variances, strict=True):
            along = matrix @ contrast
            change = bound(wanted / (along @ contrast) - 1, 0)
            matrix = matrix + change * np.outer(along, along) / (along @ contrast)
    return matrix


def rough_df(shares: np.ndarray) -> np.ndarray:
    """Estimate the degrees of freedom from each cluster's curvature along each direction alone."""
    shares = np.maximum(shares, 0)
    return np.maximum(shares.sum(axis=0) ** 2 / (shares**2).sum(axis=0) - 1, 1)


def excess_pull(widened: np.ndarray, plain: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Give the part of the scales' move that widening alone causes, beyond a quarter of an sd.

    A prior that is flat in σ has a slope of 1 in log σ, and so raises it by its variance. Few
    clusters can make that large. `slopes` are the prior's in the logs of scales, and otherwise 0.
    """
    pulls = (widened - plain) * np.clip(slopes, 0, 1)
    own, most = np.diag(pulls), np.sqrt(np.diag(widened)) / 4
    return pulls @ (1 - most / np.maximum(own, most))


def t_ratio(df: np.ndarray | float) -> np.ndarray:
    """Give the width of a t interval of 95% over that of a normal one."""
    return stats.t.ppf(0.975, np.maximum(df, 1)) / stats.norm.ppf(0.975)
