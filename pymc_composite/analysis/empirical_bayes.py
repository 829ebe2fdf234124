"""Empirical Bayes: the hyperparameters η that maximise the evidence Z(η) = ∫ p(y, u | η) du.

The search starts at the maximum of Laplace's approximation to Z. Then it repeats two steps. NUTS
draws the other variables u at the present η₀. By importance sampling, those draws estimate

    Z(η) / Z(η₀) = mean of p(y, u | η) / p(y, u | η₀),

which is maximised over the region where enough of them stay effective. This is Monte Carlo maximum
likelihood. The estimate has no gradient at hand, so its derivatives come from finite differences.
Its Monte Carlo error is that of the slope at the maximum, divided by the curvature there.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from arviz_stats.base import array_stats
from scipy.special import logsumexp, softmax

from pymc_composite._density import (
    EXACT,
    FINE,
    ROUGH,
    Density,
    Mode,
    ModelParts,
    Objective,
    Sampling,
    bfgs,
    curvature,
    element_labels,
    find_mode,
    flatten,
    improper_priors,
    in_place_of,
    log_normaliser,
    name_set,
    program_of,
    read_initvals,
    resolve_seed,
    sample,
    slopes_along,
    step_lengths,
)
from pymc_composite._pymc.progress import Report, interruptible, relabelled, staged_progress
from pymc_composite._pymc.symbolic import is_discrete
from pymc_composite._pymc.types import Initvals, Seed
from pymc_composite.errors import listing, warn
from pymc_composite.model.calibrated import refuse_calibrated
from pymc_composite.model.latent import refuse_evidence

_MAX_ROUNDS = 25
# The share of the draws that stay effective after a move. One round may move until it falls to the
# first, and the search stops once it stays above the second.
_TRUSTED, _SETTLED = 0.3, 0.8
# The slope of a penalty that holds transformed variables near their start in the Laplace stage.
_PULL = 0.2
# Finite differences take steps that lower the log evidence by this much: well above its rounding
# error, yet near the maximum.
_FALL = 5e-3
# If such a step changes a transformed variable by more than this, the evidence is flat along it.
_LONGEST_STEP = 1.5


@dataclass(frozen=True, eq=False)
class EmpiricalBayes:
    """The values at which the evidence is highest.

    Attributes
    ----------
    estimate, mcse : Series
        On the natural scale, with Monte Carlo errors, labelled as `az.summary` labels its rows.
    values : dict
        The estimate as arrays by name. ``pm.do(model, values)`` fixes the variables there.
    reliable : bool
        False if there was a warning, which `doubts` then holds.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     effect = pm.Normal("effect", pm.Flat("centre"), 1, shape=3)
    ...     _ = pm.Normal("z", effect, 1, observed=[1.0, 2.0, 6.0])
    ...     fit = pmc.empirical_bayes("centre", random_seed=0, progressbar=False)
    >>> pm.do(model, fit.values).free_RVs
    [effect]
    """

    estimate: pd.Series
    mcse: pd.Series
    values: dict[str, np.ndarray]
    reliable: bool
    doubts: tuple[str, ...]

    def summary(self) -> pd.DataFrame:
        """Tabulate the estimate and its Monte Carlo error."""
        return pd.DataFrame({"estimate": self.estimate, "mcse": self.mcse})

    def __repr__(self) -> str:
        return "\n".join([repr(self.summary()), *self.doubts])


def empirical_bayes(
    var_names: str | Iterable[str],
    model: pm.Model | None = None,
    *,
    draws: int = 1000,
    tune: int = 300,
    chains: int = 4,
    initvals: Initvals = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> EmpiricalBayes:
    """Maximise the evidence over some variables, with all the others integrated out.

    Laplace's approximation gives the start. Then NUTS samples the other variables, and those draws
    are reweighted to find the maximum, in rounds until it stays put. No approximation is left.

    Parameters
    ----------
    var_names : str or sequence of str
        Continuous free variables. Their priors give only the range and the starting point.
    model : Model, optional
        By default the enclosing one. It is not changed. A `pm.Potential` counts as likelihood.
    draws, tune, chains : int
        The effort of each round.
    initvals : mapping, optional
        Where the search starts: values by variable name, as for `pm.sample`.
    random_seed : int or Generator, optional
        Fixes the result.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    EmpiricalBayes

    Warns
    -----
    CompositeWarning
        If the maximum is on a boundary or was not reached, or the chains are in doubt.

    Examples
    --------
    Each z has variance τ² + 1, and their mean square is 5:

    >>> with pm.Model():
    ...     effect = pm.Normal("effect", 0, pm.HalfFlat("tau"), shape=4)
    ...     _ = pm.Normal("z", effect, 1, observed=[-3.0, -1.0, 1.0, 3.0])
    ...     fit = pmc.empirical_bayes("tau", random_seed=0, progressbar=False)
    >>> print(fit.estimate["tau"].round(2))
    2.0
    """
    model = pm.modelcontext(model).root
    refuse_calibrated(model, "It has no evidence to maximise. Use the model that it was made from.")
    refuse_evidence(model)
    known = [rv.name for rv in model.free_RVs if not is_discrete(rv)]
    chosen = name_set(var_names)
    if not chosen or not chosen <= set(known):
        raise ValueError(
            f"`var_names` is {var_names!r}. Choose among the continuous free variables "
            f"{listing(known)}."
        )
    sampling = Sampling(draws=draws, tune=tune, chains=chains, seed=resolve_seed(random_seed))
    with interruptible(), staged_progress(progressbar) as report, np.errstate(all="ignore"):
        evidence = EvidenceSurface(
            model, [name for name in known if name in chosen], read_initvals(initvals, model)
        )
        position, found, doubts = _search(evidence, sampling, report)
        errors = _monte_carlo_errors(evidence, found, position)

    if np.isnan(errors).any():
        doubts.append(
            "The evidence has no peak there: its maximum lies on a boundary, such as a scale of 0, "
            "or the data do not identify the variables. Sample them under a prior instead."
        )
    if doubts:
        warn("The empirical Bayes estimate is in doubt. " + " ".join(doubts))
    values = evidence.values(position)
    labels = element_labels(model, {name: value.shape for name, value in values.items()})
    estimate, mcse = pd.Series(evidence.flat_values(position), labels), pd.Series(errors, labels)
    return EmpiricalBayes(estimate, mcse, values, not doubts, tuple(doubts))


@dataclass(frozen=True)
class ImportanceSample:
    """Draws made at η₀. Their mean importance ratio for another η estimates Z(η) / Z(η₀)."""

    log_ratios: Callable[[np.ndarray], np.ndarray]  # of shape (chain, draw)
    doubts: list[str]


class EvidenceSurface:
    """The evidence as a function of the chosen variables, whose own priors drop out.

    A `position` holds the chosen variables as one unconstrained vector. The inner variables are
    all the others, which are integrated out.
    """

    def __init__(self, model: pm.Model, names: list[str], initvals: dict[str, Any]) -> None:
        parts = ModelParts.of(model, initvals=initvals)
        # Refuse a prior whose missing normalising constant might depend on the chosen variables.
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
        self.is_transformed = np.repeat(transformed, list(map(len, self.outer.spans.values())))

        values = self.values(self.start)
        data_inputs = {k: pt.tensor(dtype=own[k].dtype, shape=v.shape) for k, v in values.items()}
        rest = parts.replaced(
            {own[k]: in_place_of(own[k], data_input) for k, data_input in data_inputs.items()}
        )
        self._inner = flatten(rest, list(data_inputs.values()), list(values.values()))
        self._program = program_of(Objective.of(self._inner))
        self._warm_start: np.ndarray = self._inner.start(list(values.values()))

    @property
    def is_exact(self) -> bool:
        """Whether nothing continuous is left to integrate."""
        return not self._warm_start.size

    def values(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """Transform a position to the chosen variables on their natural scale."""
        return {k: np.array(v[0]) for k, v in self.outer.constrain(position[None], ()).items()}

    def flat_values(self, position: np.ndarray) -> np.ndarray:
        """Join the natural `values` in one vector."""
        return np.concatenate([value.ravel() for value in self.values(position).values()])

    def laplace(self, position: np.ndarray) -> float:
        """Compute Laplace's approximation to the log evidence, or -inf if there is no mode."""
        if self.is_exact:
            return self._program.exact(list(self.values(position).values()))
        fit = self._inner_mode(position)
        return fit[1].log_mass if fit is not None and fit[1].peaked else -np.inf

    def importance_sample(self, position: np.ndarray, sampling: Sampling) -> ImportanceSample:
        """Sample the inner variables at `position`."""
        density = self._inner_density(position)
        mode = find_mode(density, sampling.rng("mode"), tolerance=EXACT)
        draws = sample(density, sampling, mode)
        points, base = draws.positions, density(draws.positions)
        white = (points - mode.position) @ np.linalg.inv(mode.factor).T

        def log_ratios(other: np.ndarray) -> np.ndarray:
            if not mode.regular:
                return self._inner_density(other)(points) - base
            # Map the draws linearly from the Laplace fit here to the one there. With its Jacobian
            # this change of variables is exact, and it removes most of the noise in the ratios.
            self._warm_start = mode.position
            if (fit := self._inner_mode(other)) is None or not fit[1].peaked:
                return np.full(base.shape, -np.inf)
            there, new = fit
            volume = np.log(np.diag(new.factor) / np.diag(mode.factor)).sum()
            return there(new.position + white @ new.factor.T) + volume - base

        return ImportanceSample(log_ratios, draws.doubts())

    def _inner_density(self, position: np.ndarray) -> Density:
        """Return the unnormalised posterior of the inner variables at `position`."""
        arguments = list(self.values(position).values())
        return self._program.density(self._warm_start, arguments, sampled=True)

    def _inner_mode(self, position: np.ndarray) -> tuple[Density, Mode] | None:
        density = self._inner_density(position)
        try:
            mode = find_mode(density, np.random.default_rng(0), pairs=0, tolerance=EXACT)
        except ValueError:  # the data are impossible here
            return None
        if mode.regular:
            self._warm_start = mode.position
        return density, mode


def _search(
    evidence: EvidenceSurface, sampling: Sampling, report: Report
) -> tuple[np.ndarray, ImportanceSample, list]:
    """Find the maximum. Return it with the last round's draws, and any doubts."""
    report("Laplace's approximation", 0.0)
    position = evidence.start
    if np.isfinite(evidence.laplace(position)):
        # The approximation may run off to a limit, where the evidence is too flat to lead back.
        pull = evidence.is_transformed * (0 if evidence.is_exact else _PULL)
        position = _maximise(
            lambda at: evidence.laplace(at) - pull @ np.hypot(1, at - evidence.start), position
        )
    if evidence.is_exact:
        return position, ImportanceSample(lambda at: np.full((1, 1), evidence.laplace(at)), []), []
    for i in range(_MAX_ROUNDS):
        round_report = relabelled(report, f"Round {i + 1}")
        found = evidence.importance_sample(
            position, replace(sampling, round=i, report=round_report)
        )
        position = _maximise(partial(_penalised_log_evidence, found), position)
        if _effective_share(found.log_ratios(position)) > _SETTLED:
            return position, found, found.doubts
    moving = f"It was still moving after {_MAX_ROUNDS} rounds. Raise `draws`, or give `initvals`."
    return position, found, [moving]


def _effective_share(log_ratios: np.ndarray) -> float:
    return float(1 / (softmax(log_ratios) ** 2).sum() / log_ratios.size)


def _penalised_log_evidence(found: ImportanceSample, position: np.ndarray) -> float:
    """Estimate the log evidence up to a constant, penalised where few draws stay effective."""
    log_ratios = np.nan_to_num(found.log_ratios(position), nan=-np.inf, neginf=-np.inf)
    shortfall = min(0.0, np.log(_effective_share(log_ratios) / _TRUSTED))
    return logsumexp(log_ratios) - 10 * shortfall**2


@dataclass(frozen=True)
class FiniteDifferences:
    """A function whose gradient comes from differences along the axes of `basis`."""

    function: Callable[[np.ndarray], float]
    basis: np.ndarray
    step: float = 1.0

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the function at points whose coordinates lie along the last axis."""
        return np.apply_along_axis(self.function, -1, points)

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Compute the value and the gradient at one point."""
        slopes = slopes_along(self, point, self.basis, self.step)
        return self.function(point), np.linalg.solve(self.basis.T, slopes)

    def rescaled(self, at: np.ndarray) -> Self:
        """Scale each axis to the length over which the function falls by `_FALL`."""
        return replace(self, basis=self.basis * step_lengths(self, at, self.basis.T, _FALL))


def _maximise(function: Callable[[np.ndarray], float], start: np.ndarray) -> np.ndarray:
    """Run BFGS twice, since good steps for the differences are known only near the maximum."""
    surface = FiniteDifferences(function, np.eye(len(start)) / 100, step=0.05)
    for tolerance in ROUGH, FINE:
        surface = surface.rescaled(start)
        start = bfgs(surface, start, surface.basis / np.sqrt(2 * _FALL), tolerance).position
    return start


def _monte_carlo_errors(
    evidence: EvidenceSurface, draws: ImportanceSample, position: np.ndarray
) -> np.ndarray:
    """Compute the errors of the natural values by the delta method, or NaN if there is no peak."""
    no_peak = np.full(evidence.flat_values(position).shape, np.nan)
    surface = FiniteDifferences(
        lambda at: logsumexp(draws.log_ratios(at)), np.eye(len(position)) / 100
    )
    # A ridge shows only along its own axis, so the second pass takes the axes of the first.
    axes = np.eye(len(position))
    for _ in range(2):
        surface = replace(surface, basis=surface.basis @ axes).rescaled(position)
        hessian = curvature(surface, position, surface.basis, 1.0)
        if not np.isfinite(hessian).all():
            return no_peak
        values, axes = np.linalg.eigh(hessian)
    steps = surface.basis.T
    lowest = surface(position) - surface(position + np.vstack([steps, -steps])).max()
    if (
        min(lowest, values[0]) < _FALL / 100
        or (abs(steps) * evidence.is_transformed > _LONGEST_STEP).any()
    ):
        return no_peak
    if evidence.is_exact:
        return np.zeros_like(no_peak)

    log_weights = draws.log_ratios(position)
    slopes, change = (
        slopes_along(function, position, surface.basis, 1.0)
        for function in (draws.log_ratios, evidence.flat_values)
    )
    weights = softmax(log_weights) * log_weights.size
    moves = (weights[..., None] * np.nan_to_num(slopes)) @ np.linalg.solve(hessian, change.T)
    return np.nan_to_num(array_stats.mcse(moves, chain_axis=0, draw_axis=1))
