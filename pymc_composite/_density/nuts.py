"""Sample a `Density` by the No-U-Turn Sampler, through nutpie.

NUTS runs on z, where the position is m + Lz. If m is the mode and L the Cholesky factor of the
Laplace covariance, z is close to a standard normal for most posteriors, so a short tuning phase and
long steps suffice. That matters when hundreds of sub-models are sampled in one call.

`Sampling` also derives all of a call's random numbers from its one seed.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_composite._density.caching import remembered
from pymc_composite._density.chains import Chains
from pymc_composite._density.mode import Mode, find_mode, has_jumps
from pymc_composite._density.program import Density
from pymc_composite._pymc.progress import Report, silent
from pymc_composite._pymc.types import Seed
from pymc_composite._pymc.upstream import nutpie_chains
from pymc_composite.errors import require_count

# Each use of random numbers has its own stream, so that it does not depend on the others.
_STREAMS = ("mode", "points", "nuts", "smc", "refit", "pilot")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How much to sample, from which seed, and where to report progress."""

    draws: int
    tune: int
    chains: int
    seed: int
    round: int = 0  # counts the reruns with more draws, each of which gets new random numbers
    report: Report = silent

    def __post_init__(self) -> None:
        for name, floor in {"draws": 64, "tune": 10, "chains": 1}.items():
            require_count(getattr(self, name), name, floor)

    def stream_seed(self, stream: str) -> int:
        """Derive the seed for one use of random numbers, which is named in `_STREAMS`."""
        return stream_seed(self.seed, self.round, stream)

    def rng(self, stream: str) -> np.random.Generator:
        """Make the generator for one use of random numbers."""
        return np.random.default_rng(self.stream_seed(stream))


@np.errstate(all="ignore")
def sample(density: Density, sampling: Sampling, mode: Mode | None = None) -> Chains:
    """Sample `density`, in the coordinates of Laplace's approximation at its `mode`.

    If that approximation is poor, or the first chains fail a check, NUTS runs with shorter steps
    and at least 1000 tuning steps and draws.
    """
    mode = mode or find_mode(density, sampling.rng("mode"))
    centre, factor = mode.position, mode.factor
    if has_jumps(density, centre, factor):
        # No step is short enough to cross a jump smoothly, so limit the trees' depth instead.
        return _run(density, centre, factor, sampling, target_accept=0.5, maxdepth=5)
    if mode.regular:
        chains = _run(density, centre, factor, sampling, target_accept=0.65)
        if not chains.doubts():
            return chains
    else:
        # An irregular mode may lie in the neck of a funnel, far from the mass.
        centre = density.start if np.isfinite(density(density.start)) else centre
        factor = np.ones((density.size, 1))
    longer = replace(sampling, tune=max(sampling.tune, 1000), draws=max(sampling.draws, 1000))
    return _run(density, centre, factor, longer, target_accept=0.95)


@np.errstate(all="ignore")
def sample_from(
    density: Density, sampling: Sampling, centre: np.ndarray, scales: np.ndarray
) -> Chains:
    """Sample from a given centre and scales, with no search for a mode and no dense matrix.

    This suits hierarchical models, whose mode can lie far from their mass.
    """
    return _run(density, centre, scales[:, None], sampling, target_accept=0.8)


def _run(
    density: Density,
    centre: np.ndarray,
    factor: np.ndarray,
    sampling: Sampling,
    **options: float,
) -> Chains:
    assert density.gradient is not None
    function, data = density.gradient.numba_form
    evaluate = density.gradient.function(compiled=True)

    def unwhitened(z: np.ndarray) -> np.ndarray:
        return centre + (z * factor[:, 0] if factor.shape[1] == 1 else z @ factor.T)

    def initial_point(seed: int) -> np.ndarray:
        z = np.random.default_rng(seed).uniform(-2, 2, density.size)
        for _ in range(40):
            if np.isfinite(evaluate(unwhitened(z), *density.arguments)[0]):
                break
            z = z / 2
        return z

    whitened, stats = nutpie_chains(
        function,
        data,
        density.arguments,
        centre,
        factor,
        initial_point=initial_point,
        cached=remembered,
        report=None if sampling.report is silent else partial(sampling.report, "NUTS"),
        draws=sampling.draws,
        tune=sampling.tune,
        chains=sampling.chains,
        seed=sampling.stream_seed("nuts"),
        **options,
    )
    return Chains(unwhitened(whitened), stats)


def resolve_seed(random_seed: Seed) -> int:
    """Draw one integer from a seed, or from a generator, whose state advances."""
    return int(np.random.default_rng(random_seed).integers(2**63))


def stream_seed(seed: int, round_number: int, stream: str) -> int:
    """Derive the seed for one use of random numbers, which is fresh in each round."""
    entropy = [seed, round_number, _STREAMS.index(stream)]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
