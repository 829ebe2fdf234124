"""What every estimator takes and gives."""

from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from pymc_composite._density import Chains, Mode, Sampling
from pymc_composite.errors import listing, require_count

APPROXIMATIONS = ("laplace", "max")
METHODS = ("bridge", "importance", "smc", *APPROXIMATIONS)

# Each estimate is split into this many independent batches. Batch b of any two estimates with one
# seed uses the same random numbers, so differences of batches give the error of a ratio.
BATCHES = 32


@dataclass(frozen=True, kw_only=True)
class Settings(Sampling):
    """How to estimate, and with how much effort."""

    method: str | None  # None is the bridge, and then SMC if that is in doubt
    max_iterations: int
    target_mcse: float | None
    max_draws: int
    improper: bool = False  # whether any prior was allowed to be

    def __post_init__(self) -> None:
        if self.method is not None and self.method not in METHODS:
            raise ValueError(f"`method` is {self.method!r}. Choose one of {listing(METHODS)}.")
        super().__post_init__()
        require_count(self.max_iterations, "max_iterations", 1)
        require_count(self.max_draws, "max_draws", 1)
        if self.target_mcse is None:
            return
        if not (isinstance(self.target_mcse, Real) and self.target_mcse > 0):
            raise ValueError(f"`target_mcse` is {self.target_mcse!r}. Give a positive number.")
        if self.method in APPROXIMATIONS:
            raise ValueError(
                f"`method={self.method!r}` draws nothing, and so cannot meet a `target_mcse`. "
                "Use 'importance' or 'bridge'."
            )

    @property
    def total_draws(self) -> int:
        """The draws of all chains."""
        return self.draws * self.chains

    def next_round(self) -> Self | None:
        """Give the settings of a longer, fresh run, or None if the budget is spent.

        Pooling it with the runs before would favour those whose error looked small by luck.
        """
        draws = min(4 * self.draws, self.max_draws // self.chains)
        return replace(self, draws=draws, round=self.round + 1) if draws > self.draws else None

    def missed_target(self, mcse: float) -> str:
        """Say that the budget ended first."""
        return (
            f"The error is {mcse:.2g}, above `target_mcse={self.target_mcse:g}`, at the limit of "
            f"{self.max_draws} draws. Raise `max_draws`."
        )


@dataclass(frozen=True)
class Estimate:
    """A log integral, with each batch's departure from it."""

    value: float
    deviations: np.ndarray
    method: str
    doubts: tuple[str, ...] = ()
    diagnostics: dict[str, Any] = field(default_factory=dict)
    draws: Chains | None = None
    mode: Mode | None = None  # that SMC was told of, so that its run can be repeated

    @classmethod
    def exact(cls, value: float) -> Self:
        """Wrap the value of a model with nothing to integrate."""
        if np.isnan(value) or value == np.inf:
            raise ValueError(
                f"The log-likelihood is {value}. Check that every parameter is valid, such as a "
                "positive scale, and that no impossible observation has a negative weight."
            )
        return cls(value, np.zeros(BATCHES), "exact")

    def without_draws(self) -> Self:
        """Drop the draws, to save memory."""
        return replace(self, draws=None)

    @property
    def mcse(self) -> float:
        """The Monte Carlo standard error."""
        return float(standard_error(self.deviations))


def standard_error(deviations: np.ndarray) -> np.ndarray:
    """Give the error of a mean from its batches, which lie along the last axis.

    Their spread is itself estimated, so this is the standard deviation of a Student t.
    """
    return deviations.std(axis=-1, ddof=3) / np.sqrt(deviations.shape[-1])
