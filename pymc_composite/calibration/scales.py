"""Small-sample corrections for scale parameters, such as a normal's σ.

With few clusters, a sandwich that is right for the coefficients leaves three faults in a positive
parameter, which is calibrated on the log scale:

- Its maximum is too low, since the fitted means use up part of the residuals. `bias_of_scales`
  finds by how much, as REML does (Cox and Reid 1987).
- A prior that is flat in σ rises in log σ, and so moves a widened posterior further than it moved
  the plain one. `prior_shift_of_scales` finds the excess, which calibration takes off.
- Near 0, stretching the log gives too long an upper tail. `doubts_of_a_stretch` warns of that.
"""

import numpy as np

from pymc_composite.calibration.matrices import matrix_power
from pymc_composite.calibration.sandwich import Analysis

_MOST_TAIL = 1.5  # the factor by which an upper limit may overshoot the sandwich's


def log_shifts(analysis: Analysis) -> np.ndarray:
    """Compute how far the log of each scale falls short. It is NaN for the other values."""
    at, arguments = analysis.position, analysis.units.arguments
    shifts, is_scale = np.full(len(analysis.contrasts), np.nan), analysis.df_shares < 1
    if is_scale.any():
        ends = analysis.likelihood.natural(np.array([at, at + bias_of_scales(analysis)]), arguments)
        shifts[is_scale] = np.log(ends[1, is_scale] / ends[0, is_scale])
    return shifts


def bias_of_scales(
    analysis: Analysis, stretch: np.ndarray | None = None, power: float = 1
) -> np.ndarray:
    """Find how far the maximum, or the posterior under an adjustment, falls short in the scales.

    The scales' gradient is averaged over the sampling distribution of the other parameters, to
    second order. The bias is the Newton step that this average calls for.
    """
    at, basis, _ = analysis.best.differences
    is_scale = analysis.curvature.is_scale
    if analysis.is_kinked or not is_scale.any():
        return np.zeros(len(at))
    density, means = analysis.likelihood.density(analysis.units.arguments), analysis.mean_axes
    basis = basis[:, : analysis.checked]

    def drift(variability: np.ndarray) -> np.ndarray:
        """Compute that step, if the other parameters have this variance about the maximum."""
        moves = (basis @ means @ matrix_power(means.T @ variability @ means, 0.5)).T / 10
        total = sum(density.with_gradient(at + move)[1] for move in (*moves, *-moves))
        gradient = 50 * (total - 2 * len(moves) * density.with_gradient(at)[1]) @ basis
        return basis @ (gradient - means @ (means.T @ gradient))

    shift = drift(analysis.corrected)
    if stretch is not None:
        shift -= np.linalg.solve(stretch, drift(np.eye(analysis.checked) / power))
    # An expansion says nothing from further off than a standard error.
    own = analysis.sandwich if stretch is None and analysis.is_full_rank else analysis.widened
    errors = np.linalg.norm(np.linalg.solve(own.basis @ own.spread, shift))
    return shift / max(errors, 1) if np.isfinite(errors) else np.zeros(len(at))


def prior_shift_of_scales(analysis: Analysis) -> np.ndarray:
    """Find how much too far the prior would raise the scales, under the widened sandwich."""
    at, basis, _ = analysis.best.differences
    log_prior, axes = (
        analysis.likelihood.density(analysis.units.arguments).log_prior,
        np.eye(len(at)),
    )
    slopes = (log_prior(at + 1e-4 * axes) - log_prior(at - 1e-4 * axes)) / 2e-4
    root, slopes = basis @ analysis.widened.spread, np.where(analysis.curvature.is_scale, slopes, 0)
    pull = excess_prior_shift(root @ root.T, basis @ basis.T, np.nan_to_num(slopes))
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


def excess_prior_shift(widened: np.ndarray, plain: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Find the shift of the scales that widening alone causes, beyond a quarter of an sd.

    A prior that is flat in σ has a slope of 1 in log σ, and so raises log σ by its posterior
    variance. Few clusters can make that large. `widened` and `plain` are posterior covariances.
    `slopes` are the prior's in the logs of scales, and 0 for the other parameters.
    """
    pulls = (widened - plain) * np.clip(slopes, 0, 1)
    own, most = np.diag(pulls), np.sqrt(np.diag(widened)) / 4
    return pulls @ (1 - most / np.maximum(own, most))
