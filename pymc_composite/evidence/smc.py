"""Estimate the evidence by sequential Monte Carlo, which copes with several modes and jumps.

Particles move from a wide reference distribution g to the unnormalised posterior q through the
tempered densities g^(1 - t) q^t, with t rising from 0 to 1. At each stage they are weighted by (q /
g)^Δt, resampled, and moved by Metropolis steps. The product of the stages' mean weights estimates
the evidence (Del Moral, Doucet and Jasra 2006, "Sequential Monte Carlo samplers").

That product is unbiased only if the stages are fixed in advance. So a pilot run chooses the
temperatures and the step sizes, and then `BATCHES` independent runs follow that plan side by side.
Their spread gives the error. `pm.sample_smc` is not used, since it would compile each sub-model
anew, and its few chains say little about its error.

Tempering alone can lose a narrow mode, so g also has a component at each mode that a search has
found. That search must go on until it has them all, for particles that start at some of the modes
never reach the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax

from pymc_composite._density import (
    MAX_RESTARTS,
    Chains,
    Density,
    Mode,
    all_modes,
    find_mode,
    finite_start,
    fit_normal,
)
from pymc_composite.evidence.estimate import (
    BATCHES,
    Estimate,
    Settings,
    split_undefined,
    undefined_doubts,
)
from pymc_composite.evidence.proposals import HeavyTailedMixture

_TARGET_ESS_SHARE = 0.7
_MAX_STAGES, _MAX_MOVES = 300, 40
# Beyond this many parameters, runs that vary by half their mean can all lie far below the truth.
FEW_PARAMETERS = 30
_MAX_SPREAD, _MAX_SPREAD_OF_MANY = 1.0, 0.5


@dataclass(frozen=True)
class _Stage:
    """One temperature, the normal fitted to the pilot's particles there, and the moves to make."""

    temperature: float
    mean: np.ndarray
    factor: np.ndarray
    step_sizes: list[float]


class _Particles:
    """Runs of particles that move from a wide reference, at temperature 0, to the posterior."""

    def __init__(
        self,
        density: Density,
        reference: HeavyTailedMixture,
        shape: tuple[int, int],
        rng: np.random.Generator,
    ) -> None:
        self.density, self.reference, self.rng = density, reference, rng
        self.temperature, self.undefined = 0.0, 0
        self.positions = reference.draw(shape, rng)
        self.log_reference, self.log_ratio = self._evaluate(self.positions)

    def reweight(self, temperature: float) -> np.ndarray:
        """Resample systematically for a new temperature. Return each run's log mean weight."""
        log_weights = (temperature - self.temperature) * self.log_ratio
        self.temperature, self.undefined = temperature, 0
        runs, count = log_weights.shape
        edges = np.nan_to_num(softmax(log_weights, axis=1), nan=1 / count).cumsum(axis=1)
        marks = (self.rng.random((runs, 1)) + np.arange(count)) / count
        chosen = np.minimum(list(map(np.searchsorted, edges, marks)), count - 1)
        picked = np.arange(runs)[:, None], chosen
        self.positions = self.positions[picked]
        self.log_reference, self.log_ratio = self.log_reference[picked], self.log_ratio[picked]
        return logsumexp(log_weights, axis=1) - np.log(count)

    def move(self, stage: _Stage, step_size: float) -> float:
        """Make an independence move, then a random-walk move, and return its acceptance rate."""
        proposal = HeavyTailedMixture([(stage.mean, stage.factor), *self.reference.parts[1:]])
        jump, undefined = proposal.draw(self.log_ratio.shape, self.rng), self.undefined
        self._propose(jump, proposal.log_density(self.positions) - proposal.log_density(jump))
        self.undefined = undefined  # far out, a NaN is only an overflow
        step = self.rng.standard_normal(self.positions.shape) @ stage.factor.T
        return self._propose(self.positions + step_size * step, 0.0)

    def _propose(self, positions: np.ndarray, correction: np.ndarray | float) -> float:
        log_reference, log_ratio = self._evaluate(positions)
        log_acceptance = (
            log_reference - self.log_reference + self.temperature * (log_ratio - self.log_ratio)
        )
        accepted = -self.rng.exponential(size=log_acceptance.shape) < log_acceptance + correction
        self.positions[accepted] = positions[accepted]
        self.log_reference[accepted] = log_reference[accepted]
        self.log_ratio[accepted] = log_ratio[accepted]
        return float(accepted.mean())

    def _evaluate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, undefined = split_undefined(self.density(positions))
        self.undefined += int(undefined.sum())
        log_reference = self.reference.log_density(positions)
        return log_reference, values - log_reference


def smc(density: Density, settings: Settings, mode: Mode | None = None) -> Estimate:
    """Plan with a pilot run, then estimate."""
    rng = settings.rng("smc")
    if mode is None and density.gradient is not None:
        mode = find_mode(density, settings.rng("mode"), settings.chains)
    centre, scales = _around_prior(density, rng)
    peaks = [mode] if mode is not None and mode.peaked else []
    doubts = []
    if mode is not None and mode.others:
        settings.report("Looking for modes", 0.0)
        # A flat prior has no scale of its own.
        reach = np.max([abs(m.position - centre) for m in (mode, *mode.others)], axis=0)
        peaks, settled = all_modes(density, mode, centre, np.maximum(scales, reach / 2), rng)
        if not settled:
            doubts.append(
                f"New modes were still turning up after {MAX_RESTARTS} climbs, beyond the "
                f"{len(peaks)} found, so the value may be too low. Tighten the priors."
            )
    if mode is not None and mode.funnel and not mode.peaked:
        doubts.append(
            "The posterior has no peak but rises down a funnel, whose neck the particles cannot "
            "enter, so the value may be too low. Reparameterise: non-centre any hierarchy."
        )
    reference = HeavyTailedMixture(
        [(centre, np.diag(scales)), *((peak.position, peak.factor) for peak in peaks)]
    )
    pilot = _Particles(
        density, reference, (1, max(settings.total_draws // 2, 20 * density.size)), rng
    )
    stages = []
    for stage in _plan(pilot):
        stages.append(stage)
        settings.report("SMC pilot", stage.temperature)

    # With fewer particles the runs are skewed, and their spread understates the error.
    count = max(settings.total_draws // BATCHES, 128, 8 * density.size)
    particles = _Particles(density, reference, (BATCHES, count), rng)
    runs = np.zeros(BATCHES)
    for i, stage in enumerate(stages):
        settings.report("SMC", i / len(stages))
        runs += particles.reweight(stage.temperature)
        for step_size in stage.step_sizes:
            particles.move(stage, step_size)
    if not np.isfinite(runs).any():
        raise ValueError("No particle found the posterior's support. Raise `draws`.")

    shares = softmax(runs)
    spread = float(np.std(BATCHES * shares, ddof=1))
    doubts += undefined_doubts(particles.undefined)
    if spread > (limit := _MAX_SPREAD if density.size <= FEW_PARAMETERS else _MAX_SPREAD_OF_MANY):
        doubts.append(
            f"Independent runs of SMC vary by {spread:.2g} times their mean, above "
            f"{limit:g}, so a few decide the value. Raise `draws`, or use `method='bridge'` if "
            "there is one mode."
        )
    chosen = np.searchsorted(shares.cumsum(), (rng.random() + np.arange(BATCHES)) / BATCHES)
    draws = Chains(rng.permutation(particles.positions[chosen].reshape(-1, density.size))[None])
    diagnostics = {"stages": len(stages), "spread": spread, "draws": BATCHES * count}
    diagnostics |= {"modes": len(peaks)} if len(peaks) > 1 else {}
    value = float(logsumexp(runs) - np.log(BATCHES))
    return Estimate(value, BATCHES * shares - 1, "smc", tuple(doubts), diagnostics, draws, mode)


def _around_prior(density: Density, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Find the centre and scales of a t distribution that covers the prior."""
    centre, scales = finite_start(density, rng)
    for i, column in enumerate(() if density.prior_points is None else density.prior_points.T):
        if (column := column[np.isfinite(column)]).size > 10 and np.ptp(column) > 0:
            low, high = np.quantile(column, [0.05, 0.95])
            centre = np.where(np.arange(centre.size) == i, (low + high) / 2, centre)
            scales[i] = (high - low) / 3
    return centre, scales


def _plan(particles: _Particles) -> Iterator[_Stage]:
    """Run the pilot, and yield each stage with the step sizes that it adapted."""
    size = particles.density.size
    step_size = 2.38 / np.sqrt(size)
    for _ in range(_MAX_STAGES):
        particles.reweight(_next_temperature(particles))
        stage = _Stage(particles.temperature, *fit_normal(particles.positions[0], np.eye(size)), [])
        before = particles.log_ratio[0].copy()
        while len(stage.step_sizes) < _MAX_MOVES:
            stage.step_sizes.append(step_size)
            step_size *= np.exp(2 * (particles.move(stage, step_size) - 0.3))
            # The next weights depend on the log ratio alone, so that is what has to mix.
            if (
                len(stage.step_sizes) > 1
                and not np.corrcoef(before, particles.log_ratio[0])[0, 1] > 0.2
            ):
                break
        yield stage
        if particles.temperature == 1:
            return
    raise ValueError(
        f"SMC did not reach the posterior in {_MAX_STAGES} stages. Check that it is proper, or use "
        "`method='bridge'`."
    )


def _next_temperature(particles: _Particles) -> float:
    """Find the temperature at which the weights keep `_TARGET_ESS_SHARE` of the sample size."""
    alive = particles.log_ratio[np.isfinite(particles.log_ratio)]
    if alive.size < 10:
        raise ValueError(
            "Almost every point of the prior has zero likelihood, so SMC cannot start. Raise "
            "`draws`, or use `method='bridge'`."
        )

    def surplus(log_step: float) -> float:
        return (
            1 / (softmax(np.exp(log_step) * alive) ** 2).mean() / alive.size**2 - _TARGET_ESS_SHARE
        )

    longest = np.log(1 - particles.temperature)
    if surplus(longest) >= 0:
        return 1.0
    return particles.temperature + float(np.exp(brentq(surplus, -745, longest, xtol=1e-3)))
