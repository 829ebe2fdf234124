"""Whether a search ended at a proper peak and, if it did not, what is wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pymc_composite._density.curvature import (
    MAX_INFLATION,
    STEP,
    Surface,
    conditional_scales,
    curvature,
    height_unit,
    inflation,
)
from pymc_composite._density.optimiser import Iterate, polish

# Across this many times the usual step, a kink has far less curvature and a ridge far more.
_PROBE = 20


@dataclass(frozen=True)
class Maximum:
    """The end of a search."""

    position: np.ndarray
    value: float
    basis: np.ndarray  # a square root of the inverse curvature, if this is a peak
    step: float  # the share of that basis across which to take differences
    converged: bool  # no height is left to climb, though there may be no peak
    shape: Literal["peak", "boundary", "ridge", "kink"]
    culprits: np.ndarray  # the coordinates that run to the boundary, or along the ridge

    @property
    def differences(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Where, along which axes and how far to take differences."""
        return self.position, self.basis, self.step

    def fault(self, names: Callable[[np.ndarray], str]) -> str | None:
        """Say what is wrong, and the remedy. `names` gives those of flagged coordinates."""
        if self.shape == "boundary":
            return (
                f"The optimum lies on the boundary, or at infinity: the likelihood keeps rising as "
                f"{names(self.culprits)} nears its limit. Fix that parameter, widen its range, or "
                "simplify the model."
            )
        if self.shape == "ridge":
            return (
                f"H is singular: the likelihood does not identify {names(self.culprits)}. Remove "
                "redundant parameters, and integrate out any latent values, for only the prior "
                "would pin them down."
            )
        if self.shape == "kink":
            return (
                "The optimiser did not converge. The likelihood may have a kink or an edge at its "
                "highest point, as when the support depends on a parameter. Otherwise give it a "
                "better start with `initvals`."
            )
        return None


def maximum_near(surface: Surface, end: Iterate, tolerance: float) -> Maximum:
    """Finish a climb, and check the curvature by measuring it further out."""
    nobody, verdicts = np.zeros(len(end.position), dtype=bool), []
    for share in STEP, STEP / 30:  # the second serves a peak that is very flat and skewed
        end, definite = polish(surface, end, tolerance, share)
        step = share * height_unit(end.value) ** 0.5
        found = Maximum(
            end.position, float(end.value), end.basis, step, end.gain < 1e-4, "peak", nobody
        )
        wider = curvature(surface, end.position, end.basis, _PROBE * step)
        values, axes = np.linalg.eigh(np.where(np.isfinite(wider), wider, np.eye(len(wider)) / 10))
        if definite and end.gain < share**2 and values[0] > 0.5 and values[-1] < 2:
            return found
        # A parameter that has no effect at all, or several that trade off, straight or curved.
        level = (abs(values) < 1e-3) | (values > 2)
        loadings = abs(end.basis @ axes[:, level]) / conditional_scales(end.basis)[:, None]
        culprits = inflation(end.basis) > MAX_INFLATION / 10
        culprits |= ~culprits.any() & (loadings > 0.05 * loadings.max(axis=0)).any(axis=1)
        if found.converged and culprits.any() and not _is_at_edge(surface, end.position):
            verdicts.append(replace(found, shape="ridge", culprits=culprits))
        else:
            verdicts.append(replace(found, shape="kink", converged=False))
        if not (definite and values[-1] > 2):
            break
    if (running := _running(surface, end)).any():
        return replace(found, shape="boundary", culprits=running)
    return verdicts[0]


def _is_at_edge(surface: Surface, position: np.ndarray) -> bool:
    steps = 1e-6 * np.diag(1 + abs(position))
    return bool(np.isneginf(surface(position + np.vstack([steps, -steps]))).any())


def _running(surface: Surface, end: Iterate) -> np.ndarray:
    """Flag the coordinates that may go further out at no cost, but not back."""
    reach = 1 + abs(end.position)
    uphill = end.basis @ (end.gradient @ end.basis) / reach
    together = np.nan_to_num([uphill / abs(uphill).max(), end.position / reach])
    # Each on its own, or else several together, as when a regression separates its classes.
    for rays in np.diag(np.sign(end.position)), together[:1], together[1:]:
        values = surface(end.position + np.multiply.outer([0, 0.1, -0.9], rays * reach))
        outward, inward = (values[0] - values[1:]) / height_unit(end.value)
        if (
            runs := (inward > 1e-6) & (outward < 1e-3 * np.minimum(inward, 1)) & (inward < np.inf)
        ).any():
            return (abs(rays[runs]) > 0.1).any(axis=0)
    return np.zeros(len(reach), dtype=bool)
