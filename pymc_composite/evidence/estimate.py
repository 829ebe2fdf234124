"""The settings that every estimator of the evidence takes, and the result that it returns.

An estimate of log Z comes with `BATCHES` deviations: the relative errors of independent parts of
the computation. Their standard deviation over √BATCHES is its Monte Carlo error. They are kept, and
not reduced to that one number, because two estimates with one seed share their random numbers. The
error of a Bayes factor then follows from the differences of their deviations.

An estimate also carries its *doubts*: one sentence for each failed check, with the value, the
threshold and the remedy. The checks that several estimators share are here.
"""

from collections.abc import Iterator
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
    improper: bool = False  # whether `allow_improper` names any prior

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
        """Return the settings of a fresh run with four times the draws, or None at `max_draws`.

        Earlier runs are dropped. Pooling them would favour those whose error looked small by luck.
        """
        draws = min(4 * self.draws, self.max_draws // self.chains)
        return replace(self, draws=draws, round=self.round + 1) if draws > self.draws else None

    def missed_target(self, mcse: float) -> str:
        """Write the warning that `max_draws` was reached before `target_mcse`."""
        return (
            f"The error is {mcse:.2g}, above `target_mcse={self.target_mcse:g}`, at the limit of "
            f"{self.max_draws} draws. Raise `max_draws`."
        )


@dataclass(frozen=True)
class Estimate:
    """The log of an integral, with each batch's deviation from it and any doubts."""

    value: float
    deviations: np.ndarray
    method: str
    doubts: tuple[str, ...] = ()
    diagnostics: dict[str, Any] = field(default_factory=dict)
    draws: Chains | None = None
    mode: Mode | None = None  # the mode that SMC was given, so that its run can be repeated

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
    """Compute the standard error of a mean from its n batches, along the last axis.

    Their spread is itself estimated, so the divisor is n - 3, which gives the standard deviation of
    a Student t with n - 1 degrees of freedom.
    """
    return deviations.std(axis=-1, ddof=3) / np.sqrt(deviations.shape[-1])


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
    """Replace NaN and +inf by -inf, and return the values with a mask of those replaced."""
    undefined = ~(log_density < np.inf)
    return np.where(undefined, -np.inf, log_density), undefined
