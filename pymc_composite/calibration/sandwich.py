"""The sandwich H⁻¹JH⁻¹ of a likelihood, with its corrections and degrees of freedom.

`analyse` maximises the likelihood, which gives H, and applies the estimator of J that `dependence`
chose to the scores there. The resulting `Analysis` decides whether J needs a correction for few
clusters, and computes one only when it is asked for. A `Sandwich` is the pair of H and J, with the
linear maps that calibration derives from them.

Matrices are held in the basis F of the maximum, for which FᵀHF is the identity. That keeps them
well conditioned, whatever the units of the parameters.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from pymc_composite._data.labels import membership
from pymc_composite._data.memory import require_memory
from pymc_composite._density import Maximum, conditional_scales
from pymc_composite._pymc.progress import Report, silent
from pymc_composite._pymc.types import Seed
from pymc_composite.calibration.curvature import (
    UnitCurvature,
    maximum_of,
    naive_spread,
    span_for,
)
from pymc_composite.calibration.dependence import Dependence, SmallSample, by_simulation
from pymc_composite.calibration.leverage import (
    POWERS,
    FirstOrderLeverage,
    Leverage,
    hessians_from_curvatures,
    scale_variances,
    t_ratio,
)
from pymc_composite.calibration.likelihood import Likelihood, kish
from pymc_composite.calibration.units import Units, Variability
from pymc_composite.errors import listing

# With fewer degrees of freedom than this, the plain sandwich gets a warning.
FEW_DF = 10
# By default, intervals that a correction would widen by less than this are left as they are.
_NEGLIGIBLE = 1.01
# Under strata the plain errors are those that surveys publish, so they stand unless well short
# of the corrected ones.
_NEGLIGIBLE_IN_STRATA = 1.1
# The clusters' Hessians are measured unasked if they hold at most so many numbers, and if they
# take at most so many evaluations of a term or else some parameter has few degrees of freedom.
_AFFORDABLE_CELLS, _AFFORDABLE_TERMS, _SCARCE_DF = 10**7, 5 * 10**8, 15


@dataclass(frozen=True)
class Sandwich:
    """H and J at the estimate, in unconstrained space.

    H is held as its `basis` F, and J as FᵀJF. The properties assume that there is no `fault`.
    """

    position: np.ndarray
    basis: np.ndarray
    variability: Variability

    def fault(self, names: Callable[[np.ndarray], str]) -> str | None:
        """Say why J cannot be inverted, if so. `names` maps flagged coordinates to their names."""
        source, count, size = self.variability.source, self.variability.count, len(self.position)
        if count <= (1 if source == "crossed clusters" else size):
            found = "is one cluster" if (source, count) == ("clusters", 1) else "are too few"
            return (
                f"There {found}: J needs more independent {source} ({count:.0f}) than parameters "
                f"({size}). Use smaller ones if they are still independent, or else "
                "`godambe(simulate=...)`."
            )
        variances, axes = np.linalg.eigh(self.variability.matrix)
        if (lost := variances < 1e-9 * variances.max()).any():
            loadings = abs(self.basis @ axes[:, lost]) / conditional_scales(self.basis)[:, None]
            negative = " Sums over neighbours can go negative: use `window` or `simulate`."
            return (
                f"J is not positive definite in {names((loadings > 0.05).any(axis=1))}. Each "
                f"parameter must be informed by several {source}."
                + (negative if source == "neighbourhoods" else "")
            )
        return None

    @cached_property
    def spread(self) -> np.ndarray:
        """L, with LLᵀ equal to J in the basis. So FL is a square root of the sandwich."""
        return np.linalg.cholesky(self.variability.matrix)

    @property
    def penalty(self) -> float:
        """The trace of H⁻¹J, which is the effective number of parameters."""
        return float(np.trace(self.variability.matrix))

    @property
    def magnitude(self) -> float:
        """The power that gives the likelihood ratio the mean of a true one."""
        return len(self.position) / self.penalty

    @property
    def curvature_map(self) -> np.ndarray:
        """C, with CᵀHC = HJ⁻¹H: the inverse root of H times the root of HJ⁻¹H, both symmetric."""
        whiten = np.linalg.inv(self.basis)
        wanted = np.linalg.solve(self.spread, whiten)
        return self.basis @ _rotation(whiten) @ _rotation(wanted).T @ wanted

    @property
    def open_faced_map(self) -> np.ndarray:
        """Ω, which turns draws of covariance H⁻¹ into draws of the sandwich's."""
        whiten = np.linalg.inv(self.basis)
        turn = _rotation(self.spread.T @ whiten) @ _rotation(whiten).T
        return self.basis @ self.spread @ turn @ whiten


def _rotation(root: np.ndarray) -> np.ndarray:
    """Find Q such that Qᵀ times `root` is the symmetric root. The maps hold for any rotation."""
    return linalg.polar(root)[0]


@dataclass(frozen=True)
class Analysis:
    """A likelihood's maximum and its estimate of J, with all that is derived from them."""

    units: Units
    dependence: Dependence
    best: Maximum
    is_kinked: bool
    variability: Variability  # before any correction for leverage
    small_sample: SmallSample | None

    @property
    def likelihood(self) -> Likelihood:
        """What was maximised."""
        return self.units.likelihood

    @cached_property
    def correction(self) -> str | None:
        """The correction for leverage: that which was asked for, or CR2 wherever it matters."""
        if isinstance(self.small_sample, str):
            return self.small_sample
        if self.small_sample is not None or self.dependence.source not in ("clusters", "strata"):
            return None
        if self.dependence.source == "clusters":
            return "CR2" if self._first_order.widening > _NEGLIGIBLE else None
        if self._first_order.shortfall.max() < _NEGLIGIBLE**2 - 1 or not self.leverage:
            return None
        plain, corrected = (
            ((self.contrasts @ x) * self.contrasts).sum(axis=1)
            for x in (self.variability.matrix, self._corrected)
        )
        return "CR3" if (corrected > _NEGLIGIBLE_IN_STRATA**2 * plain).any() else None

    @property
    def uses_df(self) -> bool:
        """Whether intervals and tests take Student's t, and not the normal law."""
        by_design = self.small_sample is None and np.isfinite(self.variability.df or np.inf)
        return bool(self.correction or by_design)

    @cached_property
    def sandwich(self) -> Sandwich:
        """H and J, after any correction."""
        return self._sandwich_with(self._corrected if self.correction else self.variability.matrix)

    @cached_property
    def widened(self) -> Sandwich:
        """The sandwich whose normal intervals of 95% are this one's intervals."""
        matrix = self.sandwich.variability.matrix
        if not self.uses_df:
            return self.sandwich
        if not self.own_leverage:
            return self._sandwich_with(
                scale_variances(matrix, self.contrasts, t_ratio(self.df) ** 2)
            )
        matrix, basis = self.own_leverage.widened(matrix, self.contrasts), self.best.basis
        # Each scale then gets its further widening by itself, which widens no coefficient.
        further = t_ratio(self.df) / t_ratio(self.own_leverage.df(self.contrasts))
        factors = np.where(self.curvature.slopes != 0, further[:, None], 1).max(axis=0)
        scaling = np.linalg.solve(basis, factors[:, None] * basis)
        return self._sandwich_with(scaling @ matrix @ scaling.T)

    @cached_property
    def contrasts(self) -> np.ndarray:
        """The derivatives of each natural value along the axes of the maximum's basis."""
        best = self.best
        return self.likelihood.natural_basis(best.position, best.basis, self.units.arguments)

    @cached_property
    def curvature(self) -> UnitCurvature:
        """The means to measure each unit's curvature."""
        return UnitCurvature(self.units, self.best, self.variability, self.is_kinked)

    @cached_property
    def leverage(self) -> Leverage | None:
        """The clusters' leverage. It is None under other designs, and if it costs too much."""
        if self.dependence.source not in ("clusters", "strata"):
            return None
        size = len(self.best.position)
        power = POWERS["CR3" if self.small_sample == "CR3" else "CR2"]
        shape = (self._membership.shape[0], size, size)
        if isinstance(self.small_sample, str):
            require_memory(shape, "The clusters' Hessians", "Leave `small_sample` out.", copies=8)
        elif not self._is_affordable(shape):
            return None
        hessians, *variances = self._without_cross_terms(
            hessians_from_curvatures(self._cluster_curvatures, size)
        )
        return Leverage.of(hessians, power, *variances)

    @property
    def own_leverage(self) -> Leverage | None:
        """The leverage, if that and not the design gives the degrees of freedom."""
        return self.leverage if self.variability.df is None else None

    @cached_property
    def df(self) -> np.ndarray:
        """The degrees of freedom of each natural value."""
        if self.variability.df is not None:
            return np.full(len(self.contrasts), float(self.variability.df))
        df = self.leverage.df(self.contrasts) if self.leverage else self._first_order.df
        return np.maximum(df * self.df_shares, 1)

    @property
    def fewest_df(self) -> float:
        """The fewest degrees of freedom of any value, to first order if they are ample."""
        if self.variability.df is not None:
            return self.variability.df
        is_ample = self._first_order.df.min() > 4 * FEW_DF
        return float((self._first_order.df if is_ample else self.df / self.df_shares).min())

    def doubts(self) -> list[str]:
        """List reasons not to trust the errors as they stand."""
        doubts = list(self.variability.doubts)
        if not self.uses_df and self.fewest_df < FEW_DF - 1e-6:
            doubts.append(
                f"J rests on {self.variability.count:.0f} independent {self.variability.source}, "
                f"and the errors of {listing(self.likelihood.labels[self.df < FEW_DF])} have as "
                f"few as {self.df.min():.1f} degrees of freedom, below {FEW_DF}. So the plain "
                "sandwich's intervals are too narrow. Leave `small_sample` out."
            )
        return doubts

    def _sandwich_with(self, matrix: np.ndarray) -> Sandwich:
        variability = replace(self.variability, matrix=matrix)
        return Sandwich(self.best.position, self.best.basis, variability)

    @cached_property
    def _corrected(self) -> np.ndarray:
        """J, from scores that are corrected for their leverage."""
        found, leverage = self.units.scores(self.best), self.leverage
        if leverage is None:
            factors = 1 / (1 - self._first_order.shortfall)
            return scale_variances(self.variability.matrix, self.contrasts, factors)
        scores = self._membership @ found.slopes
        if (strata := self.dependence.strata) is not None:
            scores = leverage.corrected_in_strata(scores, strata)
        else:
            scores = leverage.corrected(scores)
        return scores.T @ scores

    @cached_property
    def _first_order(self) -> FirstOrderLeverage:
        return FirstOrderLeverage.measured(
            lambda along: self._cluster_curvatures(along)[-1], self.contrasts
        )

    def _is_affordable(self, shape: tuple[int, int, int]) -> bool:
        """Tell whether to measure the clusters' Hessians although no correction was named."""
        terms = sum(map(math.prod, self.units.shapes.values())) * shape[1] ** 2
        return math.prod(shape) <= _AFFORDABLE_CELLS and (
            terms <= _AFFORDABLE_TERMS or self._first_order.df.min() < _SCARCE_DF
        )

    def _without_cross_terms(self, hessians: np.ndarray) -> np.ndarray:
        """Drop each cluster's cross derivatives between σ and the coefficients.

        They have a mean of 0 and much noise. Without them, a normal regression's CR2 is that of
        least squares.
        """
        is_scale = self.curvature.is_scale
        if not is_scale.any():
            return hessians
        means = linalg.null_space(self.best.basis[is_scale])
        among_means = means @ means.T
        among_scales = np.eye(len(means)) - among_means
        return among_means @ hessians @ among_means + among_scales @ hessians @ among_scales

    @cached_property
    def df_shares(self) -> np.ndarray:
        """The share of its degrees of freedom that each value keeps: a third for σ and its like.

        Satterthwaite's are for normal scores. A scale's are squares of residuals, whose variance is
        estimated as poorly as it would be from fewer clusters: up to seven times fewer.
        """
        is_scale, slopes = self.curvature.is_scale, self.curvature.slopes
        is_other = slopes[:, ~is_scale].any(axis=1) | ~slopes.any(axis=1)
        return np.where(is_other, 1, 1 / 3)

    @cached_property
    def _membership(self) -> Any:
        assert self.dependence.codes is not None
        return membership(self.dependence.codes)

    def _cluster_curvatures(self, directions: np.ndarray) -> np.ndarray:
        """Measure H_g along each direction and, if the survey weights differ, V_g as well.

        The result has the shape (1 or 2, cluster, direction).
        """
        weights = self.units.weights.sample
        factors = np.ones((1, len(weights)))
        if np.ptp(weights[weights > 0]) > 1e-9 * weights.max():
            factors = np.vstack([factors, weights / kish(weights)])
        return np.transpose(
            [self._membership @ (factors * x).T for x in self.curvature.along(directions)]
        )


@np.errstate(all="ignore")
def analyse(
    units: Units,
    dependence: Dependence,
    small_sample: SmallSample | None,
    *,
    searches: float = 1,
    random_seed: Seed = None,
    report: Report = silent,
) -> Analysis | str:
    """Maximise and estimate J, or say why the likelihood has no sandwich of its own.

    `searches` is about how many data sets will come this way.
    """
    likelihood, estimator = units.likelihood, dependence.estimator

    def spread(best: Maximum) -> np.ndarray:
        """Estimate the sampling spread across which a kinked likelihood is differentiated."""
        if estimator is None:
            return naive_spread(best)
        found = estimator(units.scores(best))
        values, axes = np.linalg.eigh(found.matrix)
        return (
            span_for(found.count) * (axes * np.sqrt(np.maximum(values, 1e-4 * values[-1]))) @ axes.T
        )

    report("Maximising", 0.2)
    best, is_kinked = maximum_of(likelihood, units.arguments, searches, spread)
    if fault := best.fault(likelihood.names_of):
        return (units.arguments is None and likelihood.fault_of(best)) or fault
    report("Differentiating", 0.6)
    if estimator is not None:
        variability = estimator(units.scores(best))
    else:
        rng, simulate = np.random.default_rng(random_seed), dependence.simulate
        estimate = {k: v[0] for k, v in likelihood.constrain(best.position[None]).items()}
        first = simulate(estimate, rng)
        data_sets = itertools.chain([first], (simulate(estimate, rng) for _ in itertools.count()))
        at = replace(best, step=span_for(1)) if is_kinked else best
        count = dependence.simulations
        variability = by_simulation(likelihood.changing(first), at, data_sets, count, report)
    if fault := Sandwich(best.position, best.basis, variability).fault(likelihood.names_of):
        return fault
    return Analysis(units, dependence, best, is_kinked, variability, small_sample)
