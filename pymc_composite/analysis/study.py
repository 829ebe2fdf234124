"""Bias, variance and coverage of estimators, over simulated data sets."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike

from pymc_composite._data.intervals import interval_probability
from pymc_composite._data.labels import in_order
from pymc_composite._data.tables import as_list
from pymc_composite._density import Sampling, element_labels, resolve_seed
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.types import Initvals, Potentials, Seed
from pymc_composite.analysis.simulated_fit import ESTIMATORS, SimulatedFit, Study
from pymc_composite.calibration.calibrator import Calibrator
from pymc_composite.calibration.dependence import SmallSample
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.errors import listing, require_count, warn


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
        Takes a sample size and a NumPy generator. Gives new values for the model's `pm.Data`.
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
