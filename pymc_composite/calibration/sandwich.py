"""H and J at the estimate, in unconstrained space, and the maps that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from pymc_composite._density import conditional_scales
from pymc_composite.calibration.variability import Variability


@dataclass(frozen=True)
class Sandwich:
    """H is held as the basis F of the maximum, with FᵀHF the identity, and J as FᵀJF.

    Everything here takes them to have no `fault`.
    """

    position: np.ndarray
    basis: np.ndarray
    variability: Variability

    def fault(self, names: Callable[[np.ndarray], str]) -> str | None:
        """Say why J cannot be inverted, if so. `names` gives those of flagged coordinates."""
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
        """The effective number of parameters."""
        return float(np.trace(self.variability.matrix))

    @property
    def magnitude(self) -> float:
        """The power that gives the likelihood ratio the mean of a true one."""
        return len(self.position) / self.penalty

    @property
    def curvature_map(self) -> np.ndarray:
        """C, the inverse root of H times the root of the sandwich's inverse."""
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
    """Give Q such that Qᵀ times `root` is the symmetric root. The maps hold for any rotation."""
    return linalg.polar(root)[0]
