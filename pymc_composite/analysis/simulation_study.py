"""Bias, variance and coverage of a model's estimators, measured over simulated data sets.

The sandwich and the calibrations are justified by large samples. A study shows how they do at a
given size: it simulates data from known values, applies each estimator, and compares. The model is
compiled once, with its `pm.Data` as inputs, so that a data set costs only its own fit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from scipy import stats

from pymc_composite._data.intervals import interval_probability
from pymc_composite._data.labels import in_order
from pymc_composite._data.tables import as_list
from pymc_composite._density import (
    Density,
    FlatModel,
    Objective,
    Program,
    Sampling,
    element_labels,
    find_maximum,
    program_of,
    resolve_seed,
    sample,
    sample_from,
)
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.types import Initvals, Potentials, Seed
from pymc_composite.calibration.adjustment import METHODS
from pymc_composite.calibration.analyse import analyse
from pymc_composite.calibration.calibrate import Calibrator
from pymc_composite.calibration.curvature import maximum_of
from pymc_composite.calibration.dependence import Dependence, SmallSample, read_dependence
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.units import Units
from pymc_composite.errors import listing, require_count, warn

ESTIMATORS = ("maximum_likelihood", "sandwich", "map", "posterior", *METHODS)
# A posterior with more parameters is taken to be hierarchical, so NUTS does not start at its mode.
_FEW_PARAMETERS = 20
# Such a fit counts as failed only if R-hat is above this.
_MAX_R_HAT_OF_MANY = 1.3


def simulation_study(
    simulate: Callable[[int, np.random.Generator], Mapping[str, ArrayLike]],
    truth: Mapping[str, ArrayLike | None],
    model: pm.Model | None = None,
    *,
    sizes: int | Iterable[int],
    estimators: str | Iterable[str] = "sandwich",
    clusters: str | None = None,
    strata: str | None = None,
    window: int | None = None,
    small_sample: SmallSample | None = None,
    repeats: int = 200,
    ci_prob: float | None = None,
    draws: int = 500,
    potentials: Potentials = None,
    initvals: Initvals = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Measure how estimators behave as the sample grows. The model is compiled once.

    Parameters
    ----------
    simulate : callable
        Takes a sample size and a NumPy generator, and returns new values for the `pm.Data`.
    truth : mapping
        The true value of each variable or deterministic that is to be reported. If that changes
        with the data set, as a random effect does, give None, and let `simulate` return it too.
    model : Model, optional
        By default the enclosing one. It is not changed.
    sizes : int or sequence of int
        The sample sizes.
    estimators : str or sequence of str, default "sandwich"
        ``"maximum_likelihood"`` and ``"sandwich"`` are that estimate with naive intervals,
        and with those of `godambe`. ``"map"`` has no interval. ``"posterior"`` is the posterior
        mean with its equal-tailed interval, and ``"magnitude"`` and ``"curvature"`` are the same
        after `calibrate`.
    clusters, strata : str, optional
        The names under which `simulate` returns each replicate's cluster, or a `Crossed`, and its
        stratum. By default each replicate is a cluster.
    window : int, optional
        As for `godambe`, in place of clusters.
    small_sample : optional
        As for `godambe` and `calibrate`.
    repeats : int, default 200
        The data sets at each size, which all the estimators share.
    ci_prob : float, optional
        The probability of the intervals. The default is ArviZ's.
    draws : int, default 500
        The draws in each of two chains, for the estimators that sample.
    potentials, initvals, random_seed, progressbar : optional
        As for `godambe`.

    Returns
    -------
    DataFrame
        By estimator, size and parameter: ``bias``, ``variance``, ``rmse`` and ``coverage``, each
        with its Monte Carlo error; the intervals' mean ``width``; and how many fits ``failed``.

    Warns
    -----
    CompositeWarning
        If any fit failed. The figures leave those out, and so flatter the estimator.

    Examples
    --------
    The maximum likelihood estimate of a variance is too small, by one part in the sample size:

    >>> with pm.Model():
    ...     mu, variance = pm.Flat("mu"), pm.HalfFlat("variance")
    ...     _ = pm.Normal("z", mu, variance**0.5, observed=pm.Data("data", np.arange(5.0)))
    ...     table = pmc.simulation_study(
    ...         lambda n, rng: {"data": rng.normal(size=n)},
    ...         {"variance": 1.0},
    ...         sizes=5,
    ...         random_seed=0,
    ...         progressbar=False,
    ...     )
    >>> bool((abs(table["bias"] + 1 / 5) < 3 * table["bias_mcse"]).all())
    True
    """
    names = [estimators] if isinstance(estimators, str) else [*dict.fromkeys(as_list(estimators))]
    if not names or not set(names) <= set(ESTIMATORS):
        raise ValueError(f"`estimators` is {estimators!r}. Choose among {listing(ESTIMATORS)}.")
    counts = list(dict.fromkeys(as_list(sizes))) if isinstance(sizes, Iterable) else [sizes]
    for size in counts or [0]:
        require_count(size, "sizes", 1)
    require_count(repeats, "repeats", 2)
    ci_prob = interval_probability(ci_prob)
    sampling = Sampling(draws=draws, tune=100, chains=2, seed=resolve_seed(random_seed))
    rng = sampling.rng("points")

    results, failures = defaultdict(list), []
    with interruptible(), staged_progress(progressbar) as report, np.errstate(all="ignore"):
        example = simulate(counts[0], np.random.default_rng(0))
        model, truth = pm.modelcontext(model).root, dict(truth)
        extra = {name for name, value in truth.items() if value is None}
        design = {
            k: v for k, v in {"clusters": clusters, "strata": strata}.items() if v is not None
        }
        extra |= set(design.values())
        if isinstance(example, Mapping) and (absent := sorted(extra - set(example))):
            raise ValueError(f"`simulate` must return {listing(absent)} as well.")
        extra -= {variable.name for variable in model.data_vars}

        def data_in(given: Any) -> Any:
            return {k: v for k, v in given.items() if k not in extra} if extra else given

        likelihood = Likelihood(model, potentials, initvals, data_in(example))
        calibrator = Calibrator(likelihood, small_sample, repeats * len(counts))
        study = Study(calibrator, ci_prob, list(truth))
        shapes = _shapes_of(truth, likelihood)
        _true_values(truth, example, shapes, model)
        for i, size in enumerate(np.repeat(counts, repeats).tolist()):
            report(f"Size {size}", i / repeats / len(counts))
            given = simulate(size, rng)
            arguments, true = (
                likelihood.data.arguments(data_in(given)),
                _true_values(truth, given, shapes, model),
            )
            dependence = {key: given[name] for key, name in design.items()} | {"window": window}
            fit = SimulatedFit(study, arguments, dependence, replace(sampling, round=i))
            for name in names:
                try:
                    results[name, size].append(fit.run(name) - true)
                except ValueError as error:
                    failures.append(error)
    if not any(results.values()):
        raise failures[0]
    if failures:
        warn(
            f"{len(failures)} fits failed, and the figures leave them out. One said: {failures[0]}"
        )

    labels, tables = element_labels(model, shapes), {}
    for key in ((name, size) for name in names for size in counts):
        errors = np.reshape(results[key], (-1, 3, len(labels)))
        tables[key] = _summary(errors, labels).assign(failed=repeats - len(errors))
    return pd.concat(tables, names=["estimator", "size", "parameter"])


def _shapes_of(truth: dict, likelihood: Likelihood) -> dict[str, tuple[int, ...]]:
    start = likelihood.flat.constrain(likelihood.whole_start[None], likelihood.data.current)
    if not truth or not set(truth) <= set(start):
        raise ValueError(f"`truth` must map some of {listing(start)} to their true values.")
    return {name: start[name].shape[1:] for name in truth}


def _true_values(truth: dict, simulated: Mapping, shapes: dict, model: pm.Model) -> np.ndarray:
    values = []
    for name, shape in shapes.items():
        dims = model.named_vars_to_dims.get(name, ())
        given = simulated[name] if truth[name] is None else truth[name]
        value = in_order(given, [model.coords.get(dim) for dim in dims], dims, f"The true {name!r}")
        if value.shape not in ((), shape) or not np.isfinite(value).all():
            raise ValueError(f"The true {name!r} must be finite, and of shape {shape}.")
        values.append(np.broadcast_to(value, shape).ravel())
    return np.concatenate(values)


def _summary(errors: np.ndarray, labels: pd.Index) -> pd.DataFrame:
    """Summarise estimates and interval ends less the truth, of shape (repeat, 3, parameter)."""
    error, lower, upper = (pd.DataFrame(errors[:, k], columns=labels) for k in range(3))
    covered = ((lower <= 0) & (upper >= 0)).astype(float).where(lower.notna())
    rmse = (error**2).mean() ** 0.5
    return pd.DataFrame(
        {
            "bias": error.mean(),
            "bias_mcse": error.sem(),
            "variance": error.var(),
            "variance_mcse": ((error - error.mean()) ** 2).sem(),
            "rmse": rmse,
            "rmse_mcse": (error**2).sem() / (2 * rmse),
            "coverage": covered.mean(),
            "coverage_mcse": covered.sem(),
            "width": (upper - lower).mean(),
        }
    )


@dataclass(frozen=True)
class Study:
    """The compiled model and the settings, which all the data sets share."""

    calibrator: Calibrator
    ci_prob: float
    reported: list[str]  # variables or deterministics
    _programs: dict[str, Program] = field(default_factory=dict)

    @property
    def likelihood(self) -> Likelihood:
        """The model's likelihood, with an input for each `pm.Data` that is simulated."""
        return self.calibrator.likelihood

    def posterior(self, estimator: str, arguments: list[np.ndarray]) -> Density:
        """Return the uncalibrated posterior density of one data set."""
        if estimator not in self._programs:
            flat = self.likelihood.flat
            if estimator == "map":  # on the natural scale
                flat = replace(flat, log_prior=flat.log_prior - flat.log_jacobian)
            self._programs[estimator] = program_of(Objective.of(flat))
        return self._programs[estimator].density(
            self.likelihood.whole_start,
            arguments,
            searches=self.calibrator.searches,
            sampled=estimator != "map",
        )


@dataclass(frozen=True)
class SimulatedFit:
    """The estimators of one data set. Each raises a ValueError if it has no sound answer."""

    study: Study
    arguments: list[np.ndarray]
    dependence: dict[str, Any]  # `clusters`, `strata` and `window`, as `godambe` takes them
    sampling: Sampling

    def run(self, estimator: str) -> np.ndarray:
        """Compute three rows: the estimate, and the two ends of its interval."""
        study, likelihood, tail = self.study, self.study.likelihood, (1 - self.study.ci_prob) / 2
        if estimator in ("maximum_likelihood", "sandwich"):
            return self._by_likelihood(estimator, tail)
        if estimator in METHODS:
            fit = study.calibrator.fit(
                self._units, self._dependence, estimator, self.sampling.stream_seed("pilot")
            )
            density, flat = study.calibrator.posterior.density(fit.adjustment, self.arguments)
        else:
            density, flat = study.posterior(estimator, self.arguments), likelihood.flat
        if estimator == "map":
            best = find_maximum(density)
            if fault := best.fault(lambda flags: "a parameter"):
                raise ValueError(fault)
            return self._reported(flat, best.position[None], density) * [[1], [np.nan], [np.nan]]
        if density.size <= _FEW_PARAMETERS:
            chains = sample(density, self.sampling)
            doubts = chains.doubts()
        else:
            longer = replace(self.sampling, tune=2 * self.sampling.tune)
            chains = sample_from(
                density, longer, likelihood.whole_start, np.full(density.size, 0.3)
            )
            # Among many effects, some always mix slowly in so short a run.
            doubts = chains.doubts() if chains.diagnostics["r_hat"] > _MAX_R_HAT_OF_MANY else []
        if doubts:
            raise ValueError(doubts[0])
        values = self._reported(flat, chains.rows, density)
        return np.vstack([values.mean(axis=0), np.quantile(values, [tail, 1 - tail], axis=0)])

    def _reported(self, flat: FlatModel, positions: np.ndarray, density: Density) -> np.ndarray:
        values = flat.constrain(positions, density.arguments)
        return np.hstack([values[name].reshape(len(positions), -1) for name in self.study.reported])

    def _by_likelihood(self, estimator: str, tail: float) -> np.ndarray:
        """Compute the maximum likelihood estimate and its Wald interval, by the delta method."""
        calibrator, likelihood = self.study.calibrator, self.study.likelihood
        if others := [name for name in self.study.reported if name not in likelihood.names]:
            raise ValueError(
                f"{listing(others)} is no parameter of the likelihood, so only a posterior has it."
            )
        df: Any = np.inf
        if estimator == "sandwich":
            analysis = analyse(
                self._units, self._dependence, calibrator.small_sample, searches=calibrator.searches
            )
            if isinstance(analysis, str):
                raise ValueError(analysis)
            likelihood, position = analysis.likelihood, analysis.position
            if absorbed := [name for name in self.study.reported if name not in likelihood.names]:
                raise ValueError(f"{listing(absorbed)} holds fixed effects, which have no errors.")
            errors = np.linalg.norm(analysis.contrasts @ analysis.sandwich.spread, axis=1)
            errors[~analysis.is_checked] = np.nan
            df = analysis.df if analysis.uses_df else df
        else:
            best, _ = maximum_of(likelihood, self.arguments, calibrator.searches)
            if fault := best.fault(likelihood.names_of):
                raise ValueError(fault)
            position = best.position
            root = likelihood.natural_basis(position, best.basis, self.arguments)
            errors = np.linalg.norm(root, axis=1)
        estimate = likelihood.natural(position[None], self.arguments)[0]
        half_width = stats.t.isf(tail, df) * errors
        table = np.array([estimate, estimate - half_width, estimate + half_width])
        owners = np.array([label.partition("[")[0] for label in likelihood.labels])
        return np.hstack([table[:, owners == name] for name in self.study.reported])

    @cached_property
    def _units(self) -> Units:
        return Units.of(self.study.likelihood, self.arguments)

    @cached_property
    def _dependence(self) -> Dependence:
        if not self._units.are_replicates and all(x is None for x in self.dependence.values()):
            raise ValueError(
                "The model's data have one replicate, and a study takes J from several. Give its "
                "`pm.Data` more rows, or choose estimators that need no J."
            )
        return read_dependence(self._units, self.study.calibrator.small_sample, **self.dependence)
