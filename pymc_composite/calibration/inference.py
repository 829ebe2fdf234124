"""Tests and profile intervals that allow for the dependence in the data.

The likelihood ratio of a composite likelihood does not follow a χ². It is rescaled here by the
ratio of Wald's statistic under the sandwich to Wald's statistic under H⁻¹, which restores that law
and keeps the skew of the likelihood (Chandler and Bate 2007). With few clusters, either statistic
is referred to Hotelling's law instead.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import optimize, stats

from pymc_composite._density import FINE, Density, bfgs
from pymc_composite.calibration.delta import Quantities
from pymc_composite.calibration.sandwich import Analysis

_STIFFNESS = 1e4  # the curvature of the penalty that holds values still, over the likelihood's


@dataclass(frozen=True)
class HypothesisTest:
    """What `Godambe.test` returns.

    Attributes
    ----------
    statistic : float
        On the scale of a χ² with `df` degrees of freedom.
    df : int
        The number of parameters tested.
    p_value : float
        From an F law with `denominator_df`, or from that χ² if those are infinite.
    denominator_df : float
        Infinite for the χ².
    method : str
        ``"wald"`` or ``"likelihood_ratio"``.
    doubts : tuple of str
        Those of the fit that was tested.

    Examples
    --------
    >>> with pm.Model():
    ...     _ = pm.Normal("z", pm.Flat("mu"), 5, observed=np.tile([-0.8, 1.2], 50))
    ...     pmc.godambe(progressbar=False).test({"mu": 0})
    likelihood_ratio test: statistic 3.96 on 1 and 99.0 df, p = 0.0494
    """

    statistic: float
    df: int
    p_value: float
    denominator_df: float
    method: str
    doubts: tuple[str, ...] = ()

    @classmethod
    def of(cls, statistic: float, count: int, df: float, method: str) -> "HypothesisTest":
        """Refer a statistic to Hotelling's law, given the degrees of freedom of its covariance."""
        if df == np.inf:
            return cls(statistic, count, float(stats.chi2.sf(statistic, count)), df, method)
        if (left := df - count + 1) <= 0:
            raise ValueError(
                f"The design leaves {df:.1f} degrees of freedom, too few to test {count} "
                "parameters at once. Test fewer."
            )
        p_value = float(stats.f.sf(statistic * left / df / count, count, left))
        return cls(statistic, count, p_value, left, method)

    @property
    def reliable(self) -> bool:
        """Whether there are no `doubts`."""
        return not self.doubts

    def summary(self) -> pd.DataFrame:
        """Tabulate the test in one row.

        Examples
        --------
        >>> pmc.HypothesisTest(4.0, 1, 0.0455, np.inf, "wald").summary()
              statistic  df  denominator_df  p_value  reliable
        wald        4.0   1             inf   0.0455      True
        """
        columns = "statistic", "df", "denominator_df", "p_value", "reliable"
        return pd.DataFrame({key: getattr(self, key) for key in columns}, [self.method])

    def __repr__(self) -> str:
        df = (
            self.df if self.denominator_df == np.inf else f"{self.df} and {self.denominator_df:.1f}"
        )
        return (
            f"{self.method} test: statistic {self.statistic:.4g} on {df} df, p = {self.p_value:.3g}"
        )


@dataclass(frozen=True)
class ProfileLikelihood:
    """The likelihood, maximised with some quantities held still."""

    analysis: Analysis
    held: Quantities

    @np.errstate(all="ignore")
    def statistic(self, values: np.ndarray) -> float:
        """Compute the adjusted likelihood ratio statistic. It is NaN for values out of range."""
        best, slopes = self.analysis.best, self.held.slopes
        offsets = values - self.natural(best.position)
        if not offsets.any():
            return 0.0
        spread = slopes @ self.analysis.sandwich.spread
        wald, naive = (offsets @ np.linalg.solve(x @ x.T, offsets) for x in (spread, slopes))
        return max(2 * (best.value - self._highest(values, naive)), 0.0) * wald / naive

    def limit(self, error: float, quantile: float) -> float:
        """Find where one value's statistic reaches `quantile` squared, on the side of its sign."""
        centre = self.natural(self.analysis.best.position)

        def excess(steps: float) -> float:
            return np.sqrt(self.statistic(centre + steps * error * quantile)) - abs(quantile)

        inside, outside, trial = 0.0, np.inf, 1.0
        for _ in range(24):
            if (found := excess(trial)) > 0:
                return (
                    centre.item()
                    + optimize.brentq(excess, inside, trial, xtol=1e-5) * error * quantile
                )
            inside, outside = (inside, trial) if np.isnan(found) else (trial, outside)
            trial = 2 * trial if outside == np.inf else (inside + outside) / 2
        # The interval runs to the end of the parameter's range.
        return centre.item() + outside * error * quantile

    def _highest(self, values: np.ndarray, distance: float) -> float:
        """Maximise by the method of multipliers, which suits tied parameters as well."""
        best, contrasts = self.analysis.best, self.held.slopes
        whiten = np.linalg.inv(np.linalg.cholesky(contrasts @ contrasts.T))
        held = whiten @ contrasts
        basis = best.basis - (1 - _STIFFNESS**-0.5) * best.basis @ held.T @ held
        position, shift = best.position, np.zeros(len(values))
        for _ in range(8):
            surface = _AugmentedLagrangian(self, whiten, values + shift)
            position = bfgs(surface, position, basis, FINE).position
            miss = values - self.natural(position)
            if np.linalg.norm(whiten @ miss) < 1e-7 * (1 + distance**0.5):
                break
            shift = shift + miss
        reached = np.linalg.norm(whiten @ miss) < 1e-3 * (1 + distance**0.5)
        return float(self.density(position)) if reached else np.nan

    @cached_property
    def density(self) -> Density:
        """The log-likelihood."""
        return self.analysis.likelihood.density(self.analysis.units.arguments)

    def natural(self, position: np.ndarray) -> np.ndarray:
        """Evaluate the quantities that are held, at an unconstrained position."""
        return self._evaluate(position[None])[0]

    def jacobian(self, position: np.ndarray) -> np.ndarray:
        """Differentiate them there, by central differences."""
        _, basis, step = self.analysis.best.differences
        above, below = np.split(self._evaluate(position + step * np.vstack([basis.T, -basis.T])), 2)
        return (above - below).T / (2 * step) @ self._whiten

    def _evaluate(self, positions: np.ndarray) -> np.ndarray:
        """Evaluate them with any correction of the scales, so that the maximum is the estimate."""
        assert self.held.evaluate is not None
        return self.held.evaluate(
            positions + (self.analysis.position - self.analysis.best.position)
        )

    @cached_property
    def _whiten(self) -> np.ndarray:
        return np.linalg.inv(self.analysis.best.basis)


@dataclass(frozen=True)
class _AugmentedLagrangian:
    """The log-likelihood, less a stiff quadratic penalty on leaving `values`."""

    profile: ProfileLikelihood
    whiten: np.ndarray
    values: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda point: self.with_gradient(point)[0], -1, points)

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self.profile.density.with_gradient(point)
        offsets = self.whiten @ (self.profile.natural(point) - self.values)
        slopes, pull = self.profile.jacobian(point), _STIFFNESS * offsets
        return value - pull @ offsets / 2, gradient - pull @ self.whiten @ slopes
