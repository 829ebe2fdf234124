"""H and J at the estimate, in unconstrained space, and the adjustments that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_composite.calibration.variability import Variability
from pymc_composite.likelihood.optimum import flat_directions, singular_hessian

# With fewer, sandwich errors are noisy and tend to be too small.
_FEW_CLUSTERS, _CLUSTERS_PER_PARAMETER = 20, 3
_MAX_SCORE_BIAS = 5


@dataclass(frozen=True)
class Sandwich:
    """Everything here takes H and J to have passed `require_sound`."""

    position: np.ndarray
    sensitivity: np.ndarray  # H
    variability: Variability

    def require_sound(self, owners: Callable[[np.ndarray], str]) -> None:
        """Refuse matrices that cannot be inverted. `owners` names flagged coordinates."""
        source, count, size = self.variability.source, self.variability.count, len(self.position)
        require_invertible(self.sensitivity, owners)
        if count <= size:
            found = "is one cluster" if (source, count) == ("clusters", 1) else "are too few"
            raise ValueError(
                f"There {found}: J needs more independent {source} ({count:.0f}) than parameters "
                f"({size}). Use smaller ones if they are still independent, or pass `simulate`."
            )
        # Measured against H, so that a score that is zero but for rounding is seen to be.
        variances, axes = linalg.eigh(self.variability.matrix, self.sensitivity)
        if (lost := variances < 1e-9 * variances.max()).any():
            loadings = abs(axes[:, lost] * np.sqrt(np.diag(self.sensitivity))[:, None])
            raise ValueError(
                f"J is not positive definite in {owners((loadings > 0.05).any(axis=1))}. Each "
                f"parameter must be informed by several {source}. If sums over neighbours are to "
                "blame, use `window` or `simulate`, which cannot go negative."
            )

    def doubts(self) -> list[str]:
        """List reasons not to trust J."""
        source, count = self.variability.source, self.variability.count
        enough, doubts = max(_FEW_CLUSTERS, _CLUSTERS_PER_PARAMETER * len(self.position)), []
        if count < enough:
            doubts.append(
                f"J rests on {count:.0f} independent {source}, below {enough}: too few, so the "
                "errors are noisy and probably too small. Use more, or pass `simulate`."
            )
        if (bias := self.variability.bias) > _MAX_SCORE_BIAS:
            doubts.append(
                f"The simulated scores lie {bias:.1f} errors from 0, above {_MAX_SCORE_BIAS}. "
                "Make `simulate` draw from the model's clues at the parameters it is given."
            )
        return doubts

    @cached_property
    def naive_covariance(self) -> np.ndarray:
        """The inverse of H."""
        return _inverse(self.sensitivity)

    @property
    def covariance(self) -> np.ndarray:
        """The sandwich."""
        return self.naive_covariance @ self.variability.matrix @ self.naive_covariance

    @property
    def penalty(self) -> float:
        """The effective number of parameters."""
        return float(np.trace(self.naive_covariance @ self.variability.matrix))

    @property
    def magnitude(self) -> float:
        """The power that gives the likelihood ratio the mean of a true one."""
        return len(self.position) / self.penalty

    @property
    def curvature_map(self) -> np.ndarray:
        """C, with CᵀHC equal to the inverse of the sandwich."""
        wanted = self.sensitivity @ _inverse(self.variability.matrix) @ self.sensitivity
        return np.linalg.solve(_root(self.sensitivity), _root(wanted))

    @property
    def open_faced_map(self) -> np.ndarray:
        """Ω, which turns draws of covariance H⁻¹ into draws of the sandwich's."""
        return self.naive_covariance @ _root(self.variability.matrix).T @ _root(self.sensitivity)


def require_invertible(sensitivity: np.ndarray, owners: Callable[[np.ndarray], str]) -> None:
    """Refuse an H that is not positive definite."""
    if not np.isfinite(sensitivity).all():
        raise ValueError(
            "The second derivatives of the likelihood are not finite at the estimate. Look for a "
            "root, a power or a logarithm of exactly 0 in it."
        )
    if (level := flat_directions(sensitivity)).any():
        raise ValueError(singular_hessian(owners(level)))


def _inverse(matrix: np.ndarray) -> np.ndarray:
    return linalg.cho_solve(linalg.cho_factor(matrix), np.eye(len(matrix)))


def _root(matrix: np.ndarray) -> np.ndarray:
    """Give the symmetric root M as a rotated Cholesky factor: MᵀM holds at any mix of scales."""
    upper = linalg.cholesky(matrix)
    return linalg.polar(upper)[0].T @ upper
