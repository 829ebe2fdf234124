"""Reasons to doubt an estimate. Each gives the value, the threshold and the remedy."""

from collections.abc import Iterator

import numpy as np

from pymc_composite._density import Mode


def undefined_doubts(count: int) -> Iterator[str]:
    """Report points at which the density is NaN or infinite."""
    if count:
        yield (
            f"The log density is NaN or +inf at {count} points near the posterior, where it should "
            "be at 0; they were taken as zero density. Bound the parameter, or return -inf there."
        )


def mode_doubts(mode: Mode) -> Iterator[str]:
    """Report a second mode, which neither NUTS nor a single proposal can be trusted to weigh."""
    if mode.rival is not None:
        yield (
            f"The posterior has several modes: a second one has about {np.exp(mode.rival):.2g} "
            "times the mass of the first, above 0.001. Only `method='smc'` weighs them all."
        )


def split_undefined(log_density: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the values with -inf for NaN and +inf, and flags for where those were."""
    undefined = ~(log_density < np.inf)
    return np.where(undefined, -np.inf, log_density), undefined
