"""The sandwich H⁻¹JH⁻¹ of a likelihood, with its corrections and degrees of freedom.

An `Analysis` holds the maximum, which gives H, and the estimate of J there. It decides whether J
needs a correction for few clusters, and computes one only when it is asked for. A `Sandwich` is the
pair of H and J, with the linear maps that calibration derives from them.

Matrices are held in the basis F of the maximum, for which FᵀHF is the identity. That keeps them
well conditioned, whatever the units of the parameters. With fixed effects, J is estimated along the
first axes alone, which the clusters *check*. After them come the directions that one cluster alone
informs, and then any that absorbed effects can undo: see `fixed`.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from pymc_composite._data.labels import membership
from pymc_composite._data.memory import require_memory
from pymc_composite._density import Maximum
from pymc_composite.calibration.curvature import (
    UnitCurvature,
)
from pymc_composite.calibration.dependence import Dependence, SmallSample
from pymc_composite.calibration.fixed.absorb import Absorbed
from pymc_composite.calibration.fixed.incidental import Incidental
from pymc_composite.calibration.leverage import (
    NO_VARIANCE,
    POWERS,
    FirstOrderLeverage,
    Leverage,
    filled_in,
    hessians_from_curvatures,
    scale_variances,
    t_ratio,
)
from pymc_composite.calibration.likelihood import Likelihood, kish
from pymc_composite.calibration.matrices import matrix_power, quadratic_forms
from pymc_composite.calibration.units import Scores, Units, Variability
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
# A value has no error if more than this share of its variance lies in unchecked directions.
_MOST_UNCHECKED = 0.01
_MOST_BIAS = 0.5  # in errors, at which a 95% interval covers 92% of the time


@dataclass(frozen=True)
class Sandwich:
    """H and J at the estimate, in unconstrained space.

    H is held as its `basis` F, and J as FᵀJF. Past the first `checked` axes, J is the model's own.
    """

    position: np.ndarray
    basis: np.ndarray
    matrix: np.ndarray
    checked: int

    @cached_property
    def spread(self) -> np.ndarray:
        """L, with LLᵀ equal to J in the basis. So FL is a square root of the sandwich."""
        return matrix_power(self.matrix, 0.5)

    @property
    def penalty(self) -> float:
        """The trace of H⁻¹J, which is the effective number of parameters that are checked."""
        return float(np.diag(self.matrix)[: self.checked].sum())

    @property
    def magnitude(self) -> float:
        """The power that gives the likelihood ratio the mean of a true one."""
        return self.checked / self.penalty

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
    variability: Variability  # along the checked axes, before any correction for leverage
    small_sample: SmallSample | None
    absorbed: Absorbed | None = None

    @property
    def likelihood(self) -> Likelihood:
        """What was maximised."""
        return self.units.likelihood

    @property
    def checked(self) -> int:
        """The number of axes along which J was estimated."""
        return len(self.variability.matrix)

    @property
    def has_fixed_effects(self) -> bool:
        """Whether any effects were absorbed, or any directions set aside."""
        return self.absorbed is not None or self.checked < len(self.best.position)

    @property
    def is_full_rank(self) -> bool:
        """Whether J is positive in every direction of every parameter."""
        values = np.linalg.eigvalsh(self.variability.matrix)
        return not self.has_fixed_effects and bool(values[0] > NO_VARIANCE * values[-1])

    @cached_property
    def unchecked(self) -> tuple[np.ndarray, ...]:
        """Quadratic forms, of which one is positive for a contrast that the clusters cannot check.

        Either too much of its variance lies in the directions that were set aside, or J gives it
        none at all.
        """
        if self.is_full_rank:
            return ()
        matrix, identity = self.variability.matrix, np.eye(len(self.best.position))
        least = NO_VARIANCE * np.trace(matrix) * identity
        return self.mostly_past(self.checked), least - self.completed(matrix, np.trace(matrix))

    def mostly_past(self, count: int) -> np.ndarray:
        """Make the form that is positive if a contrast has much variance past the first axes."""
        return np.diag((np.arange(len(self.best.position)) >= count) - _MOST_UNCHECKED)

    def completed(self, matrix: np.ndarray, variance: float) -> np.ndarray:
        """Extend a J from the checked axes to all, with this `variance` along each of the rest."""
        return linalg.block_diag(matrix, variance * np.eye(len(self.best.position) - self.checked))

    @cached_property
    def incidental(self) -> Incidental:
        """The pull of the fixed effects on the other parameters."""
        return Incidental.of(self.units, self.best, self.checked, self.absorbed)

    @cached_property
    def position(self) -> np.ndarray:
        """The estimate: the maximum, with σ and its like corrected for any fixed effects."""
        is_corrected = self.has_fixed_effects and not isinstance(self.small_sample, bool)
        if not is_corrected or not self.likelihood.is_positive.any():
            return self.best.position
        return self.best.position + self._is_dispersion * self._incidental_bias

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
            quadratic_forms(self.checked_contrasts, x)
            for x in (self.variability.matrix, self._corrected)
        )
        return "CR3" if (corrected > _NEGLIGIBLE_IN_STRATA**2 * plain).any() else None

    @property
    def uses_df(self) -> bool:
        """Whether intervals and tests take Student's t, and not the normal law."""
        by_design = self.small_sample is None and np.isfinite(self.variability.df or np.inf)
        return bool(self.correction or by_design)

    @cached_property
    def corrected(self) -> np.ndarray:
        """J along the checked axes, after any correction."""
        return self._corrected if self.correction else self.variability.matrix

    @cached_property
    def sandwich(self) -> Sandwich:
        """H and J, after any correction."""
        return self._sandwich_with(self.corrected)

    @cached_property
    def widened(self) -> Sandwich:
        """The sandwich of full rank whose normal intervals of 95% are this one's intervals."""
        contrasts = self.checked_contrasts
        matrix = filled_in(self.corrected, contrasts)
        if not self.uses_df:
            return self._sandwich_with(matrix)
        if not self.own_leverage:
            return self._sandwich_with(scale_variances(matrix, contrasts, t_ratio(self.df) ** 2))
        matrix, basis = self.own_leverage.widened(matrix, contrasts), self.best.basis
        # Each scale then gets its further widening by itself, which widens no coefficient.
        further = t_ratio(self.df) / t_ratio(self.own_leverage.df(contrasts))
        factors = np.where(self.curvature.slopes != 0, further[:, None], 1).max(axis=0)
        scaling = np.linalg.solve(basis, factors[:, None] * basis)[: self.checked, : self.checked]
        return self._sandwich_with(scaling @ matrix @ scaling.T)

    @cached_property
    def contrasts(self) -> np.ndarray:
        """The derivatives of each natural value along the axes of the maximum's basis."""
        return self.likelihood.natural_basis(self.position, self.best.basis, self.units.arguments)

    @cached_property
    def is_checked(self) -> np.ndarray:
        """Flags for the natural values that have a sandwich error."""
        flags = [quadratic_forms(self.contrasts, form) <= 0 for form in self.unchecked]
        return np.all([np.ones(len(self.contrasts), bool), *flags], axis=0)

    @cached_property
    def checked_contrasts(self) -> np.ndarray:
        """The `contrasts` along the checked axes, with a row of 0 for a value that has no error."""
        return self.contrasts[:, : self.checked] * self.is_checked[:, None]

    @cached_property
    def curvature(self) -> UnitCurvature:
        """The means to measure each unit's curvature."""
        matrix = self.completed(self.variability.matrix, self.units.typical_weight)
        variability = replace(self.variability, matrix=matrix)
        return UnitCurvature(self.units, self.best, variability, self.is_kinked)

    @cached_property
    def mean_axes(self) -> np.ndarray:
        """Orthonormal columns that span the checked directions in which no scale moves."""
        rows = self.best.basis[self.curvature.is_scale]
        rows = rows[:, : self.checked] / np.linalg.norm(rows, axis=1, keepdims=True)
        rows = rows[np.linalg.norm(rows, axis=1) > 0.5]
        return linalg.null_space(rows) if len(rows) else np.eye(self.checked)

    @cached_property
    def leverage(self) -> Leverage | None:
        """The clusters' leverage. It is None under other designs, and if it costs too much."""
        if self.dependence.source not in ("clusters", "strata"):
            return None
        size, power = self.checked, _power(self.small_sample)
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
        df = self.leverage.df(self.checked_contrasts) if self.leverage else self._first_order.df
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
        return doubts + (self._doubts_of_fixed_effects() if self.has_fixed_effects else [])

    def _doubts_of_fixed_effects(self) -> list[str]:
        """Name the parameters, other than scales, that the effects' noise biases."""
        moves = np.linalg.solve(self.best.basis, self._incidental_bias * ~self._is_dispersion)
        errors = np.sqrt(quadratic_forms(self.checked_contrasts, self.corrected))
        ratios = abs(self.checked_contrasts @ moves[: self.checked]) / np.maximum(errors, 1e-300)
        if not (is_biased := ratios > _MOST_BIAS).any():
            return []
        return [
            f"Each fixed effect is fitted from few rows, and in a model that is not linear or "
            f"Poisson that biases the rest: {listing(self.likelihood.labels[is_biased])} by about "
            f"{ratios.max():.2g} errors, above {_MOST_BIAS}. Make the effects random and use "
            "`pmc.calibrate` or, for binary data, make them the `strata` of `pmc.cox_partial`."
        ]

    @cached_property
    def _incidental_bias(self) -> np.ndarray:
        return self.incidental.shift(self.units.typical_weight)

    @property
    def _is_dispersion(self) -> np.ndarray:
        """Flags for the logs of positive parameters, other than coefficients that are kept so."""
        return self.likelihood.is_positive & ~self.curvature.is_natural

    def _sandwich_with(self, matrix: np.ndarray) -> Sandwich:
        matrix = self.completed(matrix, self.units.typical_weight)
        return Sandwich(self.best.position, self.best.basis, matrix, self.checked)

    @cached_property
    def _corrected(self) -> np.ndarray:
        """J, from scores that are corrected for their leverage."""
        if (leverage := self.leverage) is None:
            factors = 1 / (1 - self._first_order.shortfall)
            return scale_variances(self.variability.matrix, self.checked_contrasts, factors)
        found = unit_scores(
            self.units, self.dependence, self.best, self.small_sample, self.absorbed
        )
        scores = self._membership @ found.first(self.checked).slopes
        if (strata := self.dependence.strata) is not None:
            scores = leverage.corrected_in_strata(scores, strata)
        else:
            scores = leverage.corrected(scores)
        return scores.T @ scores

    @cached_property
    def _first_order(self) -> FirstOrderLeverage:
        return FirstOrderLeverage.measured(
            lambda along: self._cluster_curvatures(along)[-1], self.checked_contrasts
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
        if not self.curvature.is_scale.any():
            return hessians
        means = self.mean_axes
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
        directions = np.pad(directions, ((0, 0), (0, len(self.best.position) - self.checked)))
        weights = self.units.weights.sample
        factors = np.ones((1, len(weights)))
        if np.ptp(weights[weights > 0]) > 1e-9 * weights.max():
            factors = np.vstack([factors, weights / kish(weights)])
        return np.transpose(
            [self._membership @ (factors * x).T for x in self.curvature.along(directions)]
        )


def _power(small_sample: SmallSample | None) -> float:
    return POWERS["CR3" if small_sample == "CR3" else "CR2"]


def unit_scores(
    units: Units,
    dependence: Dependence,
    best: Maximum,
    small_sample: SmallSample | None,
    absorbed: Absorbed | None,
) -> Scores:
    """Compute the units' scores, corrected by default for the leverage of absorbed effects."""
    found = units.scores(best)
    if absorbed is None or isinstance(small_sample, bool):
        return found
    added = absorbed.leverage_correction(dependence, best, _power(small_sample))
    return replace(found, slopes=found.slopes + added)
