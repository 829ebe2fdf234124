"""Few or unequal clusters: CR2 and CR3, and Satterthwaite's degrees of freedom.

A fit leans toward each cluster, by its share H_g of the Hessian, and so shrinks that cluster's
score (Bell and McCaffrey 2002; Pustejovsky and Tipton 2018). All is in a frame where H is the
identity.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

POWERS = {"CR2": -0.5, "CR3": -1.0}
# With this many degrees of freedom, or more, nothing is corrected unless that is asked for.
AMPLE_DF = 20
# A cluster with this share of a direction is alone in it, and its score there is 0.
_ALONE = 1 - 1e-6
_MOST_IF_INDEFINITE, _SWEEPS = 0.95, 10

# Gives each cluster's curvature along each row of directions, as (cluster, direction).
type Bends = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Leverage:
    """Each cluster's Hessian, by its eigenvalues and its axes."""

    values: np.ndarray  # (cluster, axis)
    axes: np.ndarray  # (cluster, coordinate, axis)
    power: float

    @classmethod
    def of(cls, hessians: np.ndarray, power: float = POWERS["CR2"]) -> Self:
        """Take Hessians that sum to about the identity."""
        values, axes = np.linalg.eigh(hessians)
        # Whenever a scale is free some are indefinite, and then others may exceed the whole.
        most = _MOST_IF_INDEFINITE if values.min() < -1e-5 else 1
        return cls(np.clip(values, 0, most), axes, power)

    @classmethod
    def measured(cls, bends: Bends, size: int, power: float) -> Self:
        """Measure each cluster's Hessian."""
        return cls.of(pieced_together(bends, size), power)

    def variability(self, scores: np.ndarray) -> np.ndarray:
        """Give J from the clusters' scores, each corrected for its own pull on the fit."""
        corrected = np.einsum("gik,gk->gi", self.axes, self._gains * self._along_axes(scores))
        return corrected.T @ corrected

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        """Give the degrees of freedom of the variance of each row of `contrasts`."""
        return np.array([self.joint_df(c[None]) if c.any() else np.inf for c in contrasts])

    def joint_df(self, contrasts: np.ndarray) -> float:
        """Give those of the Wishart law with the mean and total variance of their covariance."""
        gained = self._gains * np.einsum("gik,qi->qgk", self.axes, contrasts)
        expected = np.einsum("sgk,tgk->st", gained * self.values * (1 - self.values), gained)
        gained = np.tensordot(np.linalg.inv(np.linalg.cholesky(expected)), gained, 1)
        pulls = np.einsum("gik,qgk->qgi", self.axes, gained * self.values)

        def trace(s: int, t: int, u: int, v: int) -> float:
            """Of Γ_st Γ_uv, where Γ_st is a diagonal less pulls[s] pulls[t]ᵀ."""
            first, second = (
                (gained[i] * self.values * gained[j]).sum(1) for i, j in [(s, t), (u, v)]
            )
            inner, other = ((pulls[i] * pulls[j]).sum(1) for i, j in [(s, t), (u, v)])
            low_rank = ((pulls[t].T @ pulls[u]) * (pulls[s].T @ pulls[v])).sum()
            return first @ second - first @ other - inner @ second + low_rank

        count = len(contrasts)
        pairs = itertools.product(range(count), repeat=2)
        return count * (count + 1) / sum(trace(s, t, s, t) + trace(s, s, t, t) for s, t in pairs)

    def widened(
        self, variability: np.ndarray, contrasts: np.ndarray, df_shares: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Enlarge J so that normal intervals of 95% are as wide as those of Student's t.

        To scale each parameter by its own ratio would distort the contrasts between them. So this
        scales the axes that part what few clusters decide from what many share, and then brings
        each of the `contrasts` to its own ratio by the least change that does so. Each counts
        only its entry of `df_shares` of its degrees of freedom.
        """
        df, varies = self.df(contrasts) * df_shares, contrasts.any(axis=1)
        squares, contrasts = self.axes * self.values[:, None], contrasts[varies]
        axes = np.linalg.eigh(np.tensordot(squares, squares, ((0, 2), (0, 2))))[1]
        widen = (axes * t_ratio(self.df(axes.T))) @ axes.T
        matrix = widen @ variability @ widen
        wanted = t_ratio(df[varies]) ** 2 * ((contrasts @ variability) * contrasts).sum(1)
        exact = _matched(matrix, contrasts, wanted, [min, max] * _SWEEPS)
        # Contrasts that nearly coincide can all be met only by distorting their difference.
        if (((axes.T @ exact) * axes.T).sum(1) < 1.3 * ((axes.T @ matrix) * axes.T).sum(1)).all():
            return exact
        return _matched(matrix, contrasts, wanted, [min, max])

    @property
    def _gains(self) -> np.ndarray:
        return np.where(self.values < _ALONE, np.maximum(1 - self.values, 1e-12) ** self.power, 0)

    def _along_axes(self, scores: np.ndarray) -> np.ndarray:
        return np.einsum("gik,gi->gk", self.axes, scores)


def pieced_together(bends: Bends, size: int) -> np.ndarray:
    """Give each cluster's Hessian from its curvature along the axes, and between each two."""
    axes = np.eye(size)
    diagonal = bends(axes)
    hessians = diagonal[..., None] * axes
    for i in range(1, size):
        mixed = bends((axes[i] + axes[:i]) / 2**0.5) - (diagonal[:, [i]] + diagonal[:, :i]) / 2
        hessians[:, i, :i] = hessians[:, :i, i] = mixed
    return hessians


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
