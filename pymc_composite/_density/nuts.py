"""The one sampler: NUTS on a compiled density, through nutpie."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_composite._density.callback import copy_callback, whitened_callback
from pymc_composite._density.chains import Chains
from pymc_composite._density.mode import Mode, find_mode
from pymc_composite._density.program import Density
from pymc_composite._density.seeds import stream_seed
from pymc_composite._density.survey import has_jumps
from pymc_composite._pymc.progress import Report, silent
from pymc_composite._pymc.upstream import nutpie_chains
from pymc_composite.errors import require_count


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How much to sample, and from which seed."""

    draws: int
    tune: int
    chains: int
    seed: int
    round: int = 0
    report: Report = silent

    def __post_init__(self) -> None:
        for name, floor in {"draws": 64, "tune": 10, "chains": 1}.items():
            require_count(getattr(self, name), name, floor)

    def stream_seed(self, stream: str) -> int:
        """Give the seed of one use of random numbers."""
        return stream_seed(self.seed, self.round, stream)

    def rng(self, stream: str) -> np.random.Generator:
        """Give the generator of one use of random numbers."""
        return np.random.default_rng(self.stream_seed(stream))


@np.errstate(all="ignore")
def sample(density: Density, sampling: Sampling, mode: Mode | None = None) -> Chains:
    """Draw from `density`, in the coordinates of the Laplace fit at its `mode`.

    Where that fit is good, it makes the posterior nearly a standard normal, so short tuning and
    long steps serve. Otherwise, or if those chains are in doubt, NUTS runs with care.
    """
    mode = mode or find_mode(density, sampling.rng("mode"))
    centre, factor = mode.position, mode.factor
    if has_jumps(density, centre, factor):
        # No step is short enough to cross a jump smoothly, so bound the work and not the error.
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
    """Draw with no search for a mode and no dense matrix, as hierarchical models need."""
    return _run(density, centre, scales[:, None], sampling, target_accept=0.8)


def _run(
    density: Density,
    centre: np.ndarray,
    factor: np.ndarray,
    sampling: Sampling,
    **options: float,
) -> Chains:
    assert density.gradient is not None
    log_density, table, _kept_alive = whitened_callback(
        density.gradient, centre, factor, density.arguments
    )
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
        log_density,
        copy_callback(),
        table,
        initial_point,
        density.size,
        None if sampling.report is silent else partial(sampling.report, "NUTS"),
        draws=sampling.draws,
        tune=sampling.tune,
        chains=sampling.chains,
        seed=sampling.stream_seed("nuts"),
        **options,
    )
    return Chains(unwhitened(whitened), stats)
