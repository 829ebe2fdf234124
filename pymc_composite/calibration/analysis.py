"""From a likelihood and its dependence to the sandwich, with its degrees of freedom."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from pymc_composite._support.memory import require_memory
from pymc_composite._support.progress import Report, silent
from pymc_composite._support.rows import membership
from pymc_composite._support.types import Seed
from pymc_composite.calibration.dependence import Dependence, SmallSample
from pymc_composite.calibration.kinks import Spread, across_kinks, hides_kinks, span_for
from pymc_composite.calibration.leverage import (
    AMPLE_DF,
    POWERS,
    Leverage,
    excess_pull,
    rough_df,
    t_ratio,
)
from pymc_composite.calibration.likelihood import Arguments, Likelihood
from pymc_composite.calibration.sandwich import Sandwich
from pymc_composite.calibration.units import Units
from pymc_composite.calibration.variability import Variability, by_simulation
from pymc_composite.engine import Maximum, find_maximum
from pymc_composite.errors import listing

FEW_DF = 10
# The clusters' Hessians are measured without being asked for only up to this many numbers.
_AFFORDABLE_CELLS = 5 * 10**7


@dataclass(frozen=True)
class Analysis:
    """A maximum, and the J that goes with it."""

    units: Units
    dependence: Dependence
    best: Maximum
    is_kinked: bool
    variability: Variability  # before any correction for leverage
    correction: str | None = None

    @property
    def likelihood(self) -> Likelihood:
        """What was maximised."""
        return self.units.likelihood

    @cached_property
    def sandwich(self) -> Sandwich:
        """H and J, after any correction."""
        variability = self.variability
        if self.correction is not None:
            scores = self._member @ self.units.scores(self.best).slopes
            variability = replace(variability, matrix=self.leverage.variability(scores))
        return Sandwich(self.best.position, self.best.frame, variability)

    @cached_property
    def widened(self) -> Sandwich:
        """The sandwich whose normal intervals of 95% are this one's t intervals."""
        variability = self.sandwich.variability
        if variability.df is None:
            matrix = self.leverage.widened(variability.matrix, self.contrasts, self._df_shares)
        else:
            matrix = t_ratio(variability.df) ** 2 * variability.matrix
        return replace(self.sandwich, variability=replace(variability, matrix=matrix))

    @cached_property
    def contrasts(self) -> np.ndarray:
        """The derivatives of each natural value along the axes of the maximum's frame."""
        best = self.best
        return self.likelihood.natural_frame(best.position, best.frame, self.units.arguments)

    @cached_property
    def leverage(self) -> Leverage:
        """Each cluster's Hessian."""
        size, power = len(self.best.position), POWERS[self.correction or "CR2"]
        shape, remedy = (self._member.shape[0], size, size), "So many need no correction."
        require_memory(shape, "The clusters' Hessians", remedy, copies=5)
        return Leverage.measured(self._bends, size, power)

    @cached_property
    def df(self) -> np.ndarray:
        """The degrees of freedom of each natural value."""
        if self.variability.df is not None:
            return np.full(len(self.contrasts), float(self.variability.df))
        return self.leverage.df(self.contrasts)

    @cached_property
    def screened_df(self) -> np.ndarray:
        """`df`, or a quick estimate of it where that is beyond all doubt or all means."""
        if self.variability.df is not None or self.correction is not None:
            return self.df
        lengths = np.linalg.norm(self.contrasts, axis=1, keepdims=True)
        varies, rough = lengths[:, 0] > 0, np.full(len(lengths), np.inf)
        rough[varies] = rough_df(self._bends(self.contrasts[varies] / lengths[varies]))
        return rough if rough.min() > 2 * AMPLE_DF or not self.is_affordable else self.df

    @property
    def is_affordable(self) -> bool:
        """Whether the exact degrees of freedom are quick to find."""
        cells = sum(self.units.counts.values()) * len(self.best.position) ** 2
        return self.variability.df is not None or cells <= _AFFORDABLE_CELLS

    def bias_of_scales(self, stretch: np.ndarray) -> np.ndarray:
        """Give how far a posterior under `stretch` falls short in σ and its like.

        Fitting the means takes as much from the residuals as they have effective parameters, which
        few clusters make many. This gives that back, as REML does (Cox and Reid 1987).
        """
        at, frame, _ = self.best.differences
        is_scale = self.likelihood.is_positive
        if self.is_kinked or is_scale.all() or not is_scale.any():
            return np.zeros(len(at))
        density, means = (
            self.likelihood.density(self.units.arguments),
            linalg.null_space(frame[is_scale]),
        )

        def drift(variability: np.ndarray) -> np.ndarray:
            """Give the step of the scales that the mean gradient calls for, as the means vary."""
            moves = (frame @ means @ np.linalg.cholesky(means.T @ variability @ means)).T / 10
            total = sum(density.with_gradient(at + move)[1] for move in (*moves, *-moves))
            gradient = 50 * (total - 2 * len(moves) * density.with_gradient(at)[1]) @ frame
            return frame @ (gradient - means @ (means.T @ gradient))

        shift = drift(self.sandwich.variability.matrix) - np.linalg.solve(
            stretch, drift(np.eye(len(at)))
        )
        # An expansion says nothing from further off than a standard error.
        errors = np.linalg.norm(np.linalg.solve(frame @ self.widened.spread, shift))
        return shift / max(errors, 1) if np.isfinite(errors) else np.zeros(len(at))

    @property
    def pull_on_scales(self) -> np.ndarray:
        """How far too far the prior would raise σ and its like, under the widened sandwich."""
        at, frame, _ = self.best.differences
        log_prior, axes = self.likelihood.density(self.units.arguments).log_prior, np.eye(len(at))
        slopes = (log_prior(at + 1e-4 * axes) - log_prior(at - 1e-4 * axes)) / 2e-4
        root, slopes = frame @ self.widened.spread, np.where(self.likelihood.is_positive, slopes, 0)
        return excess_pull(root @ root.T, frame @ frame.T, np.nan_to_num(slopes))

    def under_cr2(self) -> "Analysis":
        """Give the same under CR2, whose leverage the degrees of freedom have measured already."""
        new = replace(self, correction="CR2")
        vars(new).update(
            {k: v for k, v in vars(self).items() if k in ("leverage", "df", "contrasts")}
        )
        return new

    def doubts(self) -> list[str]:
        """List reasons not to trust the errors as they stand."""
        source, count = self.variability.source, self.variability.count
        doubts, few = list(self.variability.doubts), self.screened_df < FEW_DF - 1e-6
        if few.any():
            scarce = f", below {AMPLE_DF}" if count < AMPLE_DF else ""
            remedy = (
                "Use `.interval()` or `pmc.calibrate`, and not two errors each way."
                if self.correction
                else "Use `pmc.calibrate`, which widens them, or `godambe(small_sample='CR2')`."
                if source == "clusters"
                else "Use `pmc.calibrate`, which widens them, or `godambe(simulate=...)`."
            )
            doubts.append(
                f"J rests on {count:.0f} independent {source}{scarce}, and the errors of "
                f"{listing(self.likelihood.labels[few])} have as few as "
                f"{self.screened_df.min():.1f} degrees of freedom, below {FEW_DF}. They are noisy, "
                f"and normal intervals are too narrow. {remedy}"
            )
        return doubts

    @property
    def _df_shares(self) -> np.ndarray:
        """Halve the degrees of freedom of σ and its like.

        Satterthwaite's are for normal scores. A scale's are squares of residuals, whose variance is
        estimated as poorly as it would be from fewer clusters: up to seven times fewer.
        """
        is_scale, axes = self.likelihood.is_positive, np.eye(len(self.best.position))
        slopes = self.likelihood.natural_frame(self.best.position, axes, self.units.arguments)
        return np.where(slopes[:, ~is_scale].any(axis=1) | is_scale.all(), 1, 0.5)

    @cached_property
    def _member(self) -> Any:
        assert self.dependence.codes is not None
        return membership(self.dependence.codes)

    def _bends(self, directions: np.ndarray) -> np.ndarray:
        at, frame, step = self.best.differences
        steps = np.full(len(directions), 10 * step)
        if self.is_kinked:  # so far that each cluster has several kinks within reach
            variances = ((directions @ self.variability.matrix) * directions).sum(axis=1)
            steps = 2 * span_for(self.variability.count) * np.sqrt(variances)
        terms, top = self.units.terms, 2 * self.units.terms(at)
        moves = steps[:, None] * directions @ frame.T
        falls = [self._member @ (top - terms(at + move) - terms(at - move)) for move in moves]
        return np.transpose(falls) / steps**2


@np.errstate(all="ignore")
def analyse(
    units: Units,
    dependence: Dependence,
    small_sample: SmallSample | None = False,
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
        if estimator is None:
            return _naive_spread(best)
        found = estimator(units.scores(best))
        values, axes = np.linalg.eigh(found.matrix)
        return (
            span_for(found.count) * (axes * np.sqrt(np.maximum(values, 1e-4 * values[-1]))) @ axes.T
        )

    report("Maximising", 0.2)
    best, is_kinked = maximum_of(likelihood, units.arguments, searches, spread)
    if fault := best.fault(likelihood.names_of):
        return fault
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
    if fault := Sandwich(best.position, best.frame, variability).fault(likelihood.names_of):
        return fault
    correction = small_sample if isinstance(small_sample, str) else None
    return Analysis(units, dependence, best, is_kinked, variability, correction)


def _naive_spread(best: Maximum) -> np.ndarray:
    return span_for(1) * np.eye(len(best.position))


@np.errstate(all="ignore")
def maximum_of(
    likelihood: Likelihood,
    arguments: Arguments = None,
    searches: float = 1,
    spread: Spread = _naive_spread,
) -> tuple[Maximum, bool]:
    """Give the end of the search, and whether its curvature had to be measured across kinks."""
    density = likelihood.density(arguments, searches)
    best = find_maximum(density)
    is_peak = best.shape == "peak"
    if not likelihood.may_have_kinks:
        return best, False
    # A peak may be far from quadratic, and yet smooth.
    moves = (best.frame @ spread(best)).T if is_peak else np.diag(1 + abs(best.position))
    around = best.position + np.vstack([0 * moves[0], moves, -moves])
    if not likelihood.has_kink_among(around, arguments):
        return best, False
    if is_peak and not hides_kinks(density, best, spread(best)):
        return best, False
    smoothed = across_kinks(density, best, spread)
    if smoothed is None and is_peak:
        return replace(best, shape="kink", converged=False), False
    return smoothed or best, smoothed is not None
