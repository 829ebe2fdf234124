"""The evidence as a function of some variables, with the others integrated out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_composite._density import (
    EXACT,
    Density,
    Mode,
    ModelParts,
    Objective,
    Sampling,
    find_mode,
    flatten,
    improper_priors,
    in_place_of,
    log_normaliser,
    program_of,
    sample,
)


class Profile:
    """Takes the chosen variables as one unconstrained vector. Their own priors drop out."""

    def __init__(self, model: pm.Model, names: list[str], initvals: dict[str, Any]) -> None:
        parts = ModelParts.of(model, initvals=initvals)
        # A constant factor is harmless, but a prior that is cut off has one that is not constant.
        log_normaliser(model, {*names, *improper_priors(parts.free)}, offer=False)
        parts = parts.frozen()
        whole = flatten(parts)
        initial = whole.constrain(whole.start(())[None], ())
        fixed = {
            rv: in_place_of(rv, pt.constant(initial[name][0]))
            for name, rv in parts.free.items()
            if name not in names and name in initial
        }
        own = {name: parts.free[name] for name in names}
        alone = replace(parts, free=own, observed={}, data={}, potentials={}, deterministics={})
        starts = {name: value for name, value in parts.initvals.items() if name in own}
        self.outer = flatten(replace(alone, initvals=starts).replaced(fixed))
        self.start = self.outer.start(())
        transformed = [parts.transforms[name] is not None for name in names]
        # These coordinates have no units, and reach a limit at infinity.
        self.bounded = np.repeat(transformed, list(map(len, self.outer.spans.values())))

        values = self.values(self.start)
        data_inputs = {k: pt.tensor(dtype=own[k].dtype, shape=v.shape) for k, v in values.items()}
        rest = parts.replaced(
            {own[k]: in_place_of(own[k], data_input) for k, data_input in data_inputs.items()}
        )
        self._inner = flatten(rest, list(data_inputs.values()), list(values.values()))
        self._program = program_of(Objective.of(self._inner))
        self._last: np.ndarray = self._inner.start(list(values.values()))

    @property
    def is_exact(self) -> bool:
        """Whether nothing continuous is left to integrate."""
        return not self._last.size

    def values(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """Give the chosen variables on their natural scale."""
        return {k: np.array(v[0]) for k, v in self.outer.constrain(position[None], ()).items()}

    def row(self, position: np.ndarray) -> np.ndarray:
        """Give the same values end to end."""
        return np.concatenate([value.ravel() for value in self.values(position).values()])

    def laplace(self, position: np.ndarray) -> float:
        """Approximate the log evidence, or give -inf where the fit has no peak."""
        if self.is_exact:
            return self._program.exact(list(self.values(position).values()))
        fit = self._fit(position)
        return fit[1].log_mass if fit is not None and fit[1].peaked else -np.inf

    def importance_sample(self, position: np.ndarray, sampling: Sampling) -> "ImportanceSample":
        """Sample the other variables at `position`."""
        density = self._bound(position)
        mode = find_mode(density, sampling.rng("mode"), tolerance=EXACT)
        draws = sample(density, sampling, mode)
        points, base = draws.positions, density(draws.positions)
        white = (points - mode.position) @ np.linalg.inv(mode.factor).T

        def log_ratios(other: np.ndarray) -> np.ndarray:
            if not mode.regular:
                return self._bound(other)(points) - base
            # Carrying the draws along with the Laplace fit is exact, and takes out most noise.
            self._last = mode.position
            if (fit := self._fit(other)) is None or not fit[1].peaked:
                return np.full(base.shape, -np.inf)
            there, new = fit
            volume = np.log(np.diag(new.factor) / np.diag(mode.factor)).sum()
            return there(new.position + white @ new.factor.T) + volume - base

        return ImportanceSample(log_ratios, draws.doubts())

    def _bound(self, position: np.ndarray) -> Density:
        """Give the density of the other variables."""
        arguments = list(self.values(position).values())
        return self._program.density(self._last, arguments, sampled=True)

    def _fit(self, position: np.ndarray) -> tuple[Density, Mode] | None:
        density = self._bound(position)
        try:
            mode = find_mode(density, np.random.default_rng(0), pairs=0, tolerance=EXACT)
        except ValueError:  # the data are impossible here
            return None
        if mode.regular:
            self._last = mode.position
        return density, mode


@dataclass(frozen=True)
class ImportanceSample:
    """Draws at one position. The mean ratio over them is the evidence elsewhere over that here."""

    log_ratios: Callable[[np.ndarray], np.ndarray]  # of shape (chain, draw)
    doubts: list[str]
