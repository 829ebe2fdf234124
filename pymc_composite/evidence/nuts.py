"""NUTS on a compiled density, through nutpie."""

from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc

from pymc_composite.density import Density, Mode
from pymc_composite.evidence.checks import chain_diagnostics, chain_doubts
from pymc_composite.evidence.estimate import Draws, Settings

_STATS = {
    "diverging": "diverging",
    "energy": "energy",
    "lp": "logp",
    "tree_depth": "depth",
    "n_steps": "n_steps",
    "step_size": "step_size",
}


def sample(density: Density, mode: Mode, settings: Settings) -> tuple[Draws, dict[str, Any]]:
    """Give draws and their diagnostics.

    Where the Laplace fit is good, it makes the posterior nearly a standard normal, so short
    tuning and long steps serve. Otherwise, or if those chains are in doubt, NUTS runs with care.
    """
    if mode.regular:
        draws = _run(density, mode.position, mode.factor, settings, target_accept=0.65)
        diagnostics = chain_diagnostics(draws)
        if not any(chain_doubts(diagnostics)):
            return draws, diagnostics
    longer = replace(settings, tune=max(settings.tune, 1000), draws=max(settings.draws, 1000))
    frame = (mode.position, mode.factor) if mode.regular else _plain_frame(density, mode)
    draws = _run(density, *frame, longer, target_accept=0.95)
    return draws, chain_diagnostics(draws)


def _plain_frame(density: Density, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
    # An irregular mode may lie in the neck of a funnel, far from the mass.
    centre = density.start if np.isfinite(density(density.start)) else mode.position
    return centre, np.eye(density.size)


def _run(
    density: Density,
    centre: np.ndarray,
    factor: np.ndarray,
    settings: Settings,
    target_accept: float,
) -> Draws:
    assert density.gradient is not None
    evaluate, arguments = density.gradient.call, density.arguments
    steps, total = count(1), settings.chains * (settings.tune + settings.draws)

    @np.errstate(all="ignore")  # nutpie's thread does not inherit the caller's setting
    def log_density(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = evaluate(centre + factor.dot(z), *arguments)
        return float(value), gradient.dot(factor)

    def record(z: np.ndarray) -> dict[str, np.ndarray]:
        if not (done := next(steps)) % 50:
            settings.report("NUTS", done / total)
        return {"z": z}

    def initial_point(seed: int) -> np.ndarray:
        z = np.random.default_rng(seed).uniform(-2, 2, density.size)
        for _ in range(40):
            if np.isfinite(log_density(z)[0]):
                break
            z = z / 2
        return z

    model = from_pyfunc(
        density.size,
        lambda: log_density,
        lambda *seeds: record,
        [np.dtype(float)],
        [(density.size,)],
        ["z"],
        make_initial_point_fn=initial_point,
    )
    # A blocking call would swallow Ctrl-C, and hand back short chains as if they were whole.
    sampler = nutpie.sample(
        model,
        draws=settings.draws,
        tune=settings.tune,
        chains=settings.chains,
        cores=1,
        seed=settings.stream_seed("nuts"),
        target_accept=target_accept,
        progress_bar=False,
        blocking=False,
        return_raw_trace=True,
    )
    try:
        chains, reports = sampler.wait().get_arrow_trace()
    except KeyboardInterrupt:
        sampler.cancel()
        raise

    def column(tables: list, name: str) -> np.ndarray:
        return np.array([table[name].to_pylist()[-settings.draws :] for table in tables])

    stats = {ours: column(reports, theirs) for ours, theirs in _STATS.items()}
    # A step into zero density is turned back, and biases nothing.
    stats["at_wall"] = column(reports, "divergence_message") == "Bad logp value: -inf"
    return Draws(centre + column(chains, "z") @ factor.T, stats)
