"""What positive parameters need beyond the sandwich: σ's bias, and the limits of a log scale."""

import numpy as np
from scipy import linalg

from pymc_composite.calibration.analysis import Analysis
from pymc_composite.calibration.leverage import excess_pull

_MOST_TAIL = 1.5


def log_shifts(analysis: Analysis) -> np.ndarray:
    """How far the log of each value of σ's kind falls short. It is NaN for the other values."""
    at, arguments = analysis.best.position, analysis.units.arguments
    shifts, is_scale = np.full(len(analysis.contrasts), np.nan), analysis.df_shares < 1
    if is_scale.any():
        ends = analysis.likelihood.natural(np.array([at, at + bias_of_scales(analysis)]), arguments)
        shifts[is_scale] = np.log(ends[1, is_scale] / ends[0, is_scale])
    return shifts


def bias_of_scales(analysis: Analysis, stretch: np.ndarray | None = None) -> np.ndarray:
    """Find how far the maximum, or a posterior under `stretch`, falls short in σ and its like.

    Fitting the means takes as much from the residuals as they have effective parameters, which
    few clusters make many. This gives that back, as REML does (Cox and Reid 1987).
    """
    at, basis, _ = analysis.best.differences
    is_scale = analysis.curvature.is_scale
    if analysis.is_kinked or not is_scale.any():
        return np.zeros(len(at))
    density, means = (
        analysis.likelihood.density(analysis.units.arguments),
        linalg.null_space(basis[is_scale]),
    )

    def drift(variability: np.ndarray) -> np.ndarray:
        """Give the step of the scales that the mean gradient calls for, as the means vary."""
        moves = (basis @ means @ np.linalg.cholesky(means.T @ variability @ means)).T / 10
        total = sum(density.with_gradient(at + move)[1] for move in (*moves, *-moves))
        gradient = 50 * (total - 2 * len(moves) * density.with_gradient(at)[1]) @ basis
        return basis @ (gradient - means @ (means.T @ gradient))

    shift = drift(analysis.sandwich.variability.matrix)
    if stretch is not None:
        shift -= np.linalg.solve(stretch, drift(np.eye(len(at))))
    # An expansion says nothing from further off than a standard error.
    spread = (analysis.sandwich if stretch is None else analysis.widened).spread
    errors = np.linalg.norm(np.linalg.solve(basis @ spread, shift))
    return shift / max(errors, 1) if np.isfinite(errors) else np.zeros(len(at))


def pull_on_scales(analysis: Analysis) -> np.ndarray:
    """How far too far the prior would raise σ and its like, under the widened sandwich."""
    at, basis, _ = analysis.best.differences
    log_prior, axes = (
        analysis.likelihood.density(analysis.units.arguments).log_prior,
        np.eye(len(at)),
    )
    slopes = (log_prior(at + 1e-4 * axes) - log_prior(at - 1e-4 * axes)) / 2e-4
    root, slopes = basis @ analysis.widened.spread, np.where(analysis.curvature.is_scale, slopes, 0)
    pull = excess_pull(root @ root.T, basis @ basis.T, np.nan_to_num(slopes))
    # No prior stays flat for ever, so the pull is trusted for one standard error.
    return pull / max(np.linalg.norm(np.linalg.solve(root, pull)), 1)


def doubts_of_a_stretch(analysis: Analysis) -> list[str]:
    """Name the positive parameters that a stretch of their log would give too long a tail."""
    basis, curvature = analysis.best.basis, analysis.curvature
    naive, wanted = (np.linalg.norm(x, axis=1) for x in (basis, basis @ analysis.widened.spread))
    # For a likelihood that is normal in the parameter itself: two errors up, in each way.
    excess = np.expm1(np.minimum(wanted / naive * np.log1p(2 * naive), 50)) / (2 * wanted)
    is_off = curvature.is_natural & (curvature.log_errors > 0.5) & (excess > _MOST_TAIL)
    if not is_off.any():
        return []
    return [
        f"{analysis.likelihood.names_of(is_off)} lies within two errors of 0, and its log is "
        f"stretched. That can take its upper limit {excess[is_off].max():.2g} times as far as "
        f"the sandwich's, above {_MOST_TAIL}. Give it a prior on the whole line, or use "
        "`pmc.calibrate(method='magnitude')`."
    ]
