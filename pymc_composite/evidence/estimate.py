"""What every estimator takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from pymc_composite.errors import listing, require_count

APPROXIMATIONS = ("laplace", "max")
METHODS = ("bridge", "importance", "smc", *APPROXIMATIONS)

# Each estimate is split into this many independent batches. Batch b of any two estimates with one
# seed uses the same random numbers, so differences of batches give the error of a ratio.
BATCHES = 32

_STREAMS = ("mode", "points", "nuts", "smc", "refit")


def _silent(stage: str, fraction: float) -> None:
    pass


@dataclass(frozen=True)
class Settings:
    """How to estimate, and with how much effort."""

    method: str
    draws: int
    tune: int
    chains: int
    max_iterations: int
    target_mcse: float | None
    max_draws: int
    seed: int
    round: int = 0
    report: Callable[[str, float], None] = _silent

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"`method` is {self.method!r}. Choose one of {listing(METHODS)}.")
        floors = {
            "draws": 2 * BATCHES,
            "tune": 10,
            "chains": 1,
            "max_iterations": 1,
            "max_draws": 1,
        }
        for name, floor in floors.items():
            require_count(getattr(self, name), name, floor)
        if self.target_mcse is None:
            return
        if not (isinstance(self.target_mcse, Real) and self.target_mcse > 0):
            raise ValueError(f"`target_mcse` is {self.target_mcse!r}. Give a positive number.")
        if self.method in APPROXIMATIONS:
            raise ValueError(
                f"`method={self.method!r}` draws nothing, and so cannot meet a `target_mcse`. "
                "Use 'importance' or 'bridge'."
            )

    @classmethod
    def for_nuts(cls, draws: int, tune: int, chains: int, seed: int) -> Self:
        """Give the settings of a run that only samples, and estimates no integral."""
        return cls("bridge", draws, tune, chains, 1, None, 1, seed)

    @property
    def total_draws(self) -> int:
        """The draws of all chains."""
        return self.draws * self.chains

    def stream_seed(self, stream: str) -> int:
        """Give the seed of one use of random numbers, which is fresh in each round."""
        entropy = [self.seed, self.round, _STREAMS.index(stream)]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def rng(self, stream: str) -> np.random.Generator:
        """Give the generator of one use of random numbers."""
        return np.random.default_rng(self.stream_seed(stream))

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
class Draws:
    """Posterior draws in unconstrained space."""

    positions: np.ndarray  # (chain, draw, parameter)
    stats: dict[str, np.ndarray] = field(default_factory=dict)  # (chain, draw)


@dataclass(frozen=True)
class Estimate:
    """A log integral, with each batch's departure from it."""

    value: float
    deviations: np.ndarray
    method: str
    doubts: tuple[str, ...] = ()
    diagnostics: dict[str, Any] = field(default_factory=dict)
    draws: Draws | None = None

    @classmethod
    def exact(cls, value: float) -> Self:
        """Wrap the value of a model with nothing to integrate."""
        if np.isnan(value) or value == np.inf:
            raise ValueError(
                f"The log-likelihood is {value}. Check that every parameter is valid, such as a "
                "positive scale, and that no impossible observation has a negative weight."
            )
        return cls(value, np.zeros(BATCHES), "exact")

    @property
    def mcse(self) -> float:
        """The Monte Carlo standard error."""
        return float(standard_error(self.deviations))


def standard_error(deviations: np.ndarray) -> np.ndarray:
    """Give the error of a mean from its batches, which lie along the last axis.

    Their spread is itself estimated, so this is the standard deviation of a Student t.
    """
    return deviations.std(axis=-1, ddof=3) / np.sqrt(deviations.shape[-1])


def resolve_seed(random_seed: Any) -> int:
    """Draw one integer from a seed, or from a generator, which moves on."""
    return int(np.random.default_rng(random_seed).integers(2**63))
