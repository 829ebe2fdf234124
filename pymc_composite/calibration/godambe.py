"""The Godambe information: errors for an estimate from a likelihood that is not the true one."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_composite.calibration import variability
from pymc_composite.calibration.result import Godambe
from pymc_composite.calibration.sandwich import Sandwich, require_invertible
from pymc_composite.calibration.units import Units
from pymc_composite.distributions.record import read_records
from pymc_composite.errors import listing, require_count, warn
from pymc_composite.likelihood import Likelihood, maximise
from pymc_composite.progress import staged_progress


def godambe(
    model: pm.Model | None = None,
    *,
    clusters: Any = None,
    neighbours: Any = None,
    window: int | tuple[int, ...] | None = None,
    grid: tuple[int, ...] | None = None,
    simulate: Callable[[dict[str, np.ndarray], np.random.Generator], Mapping] | None = None,
    simulations: int = 1000,
    small_sample: bool = False,
    potentials: str | Mapping[str, str] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Godambe:
    """Maximise a composite likelihood, and give sandwich errors and CLIC.

    Ordinary observed variables count as clues of weight 1, with replicates along their first axis.
    Priors play no part, except by the range that they allow.

    Give at most one of `clusters`, `neighbours`, `window` and `simulate`. The first three speak of
    *units*: the replicates or, if there is only one, its clues.

    Parameters
    ----------
    model : Model, optional
        By default the enclosing one. It is not changed.
    clusters : sequence, Series or mapping, optional
        A label for each unit; units with different labels are independent. By default each
        replicate is a cluster. If the variables have different rows, map each name to its labels.
        A Series is aligned with a labelled `Clue` or with coords, and otherwise goes by position.
    neighbours : array_like or sparse array, optional
        The pairs of units whose scores are correlated, such as ``clue.neighbours``.
    window : int or tuple of int, optional
        The longest lag between units that is counted, with Bartlett's falling weights.
    grid : tuple of int, optional
        With `window`, the shape of the lattice in which the units lie. By default it is a line.
    simulate : callable, optional
        Takes the estimate, as arrays by name, and a NumPy generator. Gives new values for the
        model's `pm.Data`, by name, drawn with their true dependence.
    simulations : int, default 1000
        How many data sets to simulate.
    small_sample : bool, default False
        Multiply J by n / (n - 1), for n clusters.
    potentials : {"prior", "likelihood"} or mapping, optional
        What each `pm.Potential` is. Needed if the model has any.
    random_seed : int or Generator, optional
        For `simulate`.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    Godambe

    Raises
    ------
    ValueError
        If the optimum is on the boundary or was not reached, or if H or J is singular.

    Warns
    -----
    CompositeWarning
        If J rests on few clusters.

    Examples
    --------
    Copies of the data shrink the naive error, and leave the sandwich's as it was:

    >>> z = np.random.default_rng(0).normal(size=(50, 1)).repeat(4, axis=1)
    >>> with pm.Model():
    ...     _ = pm.Normal("z", pm.Flat("mu"), 1, observed=z)
    ...     fit = pmc.godambe(progressbar=False)
    >>> bool(np.isclose(fit.se["mu"], z.std() / np.sqrt(50)))
    True
    """
    return analyse(
        pm.modelcontext(model).root,
        clusters=clusters,
        neighbours=neighbours,
        window=window,
        grid=grid,
        simulate=simulate,
        simulations=simulations,
        small_sample=small_sample,
        potentials=potentials,
        random_seed=random_seed,
        progressbar=progressbar,
    ).result


@dataclass(frozen=True)
class Analysis:
    """The result of `godambe`, with what adjustments need beside it."""

    likelihood: Likelihood
    sandwich: Sandwich
    result: Godambe


def analyse(
    model: pm.Model,
    *,
    simulations: int = 1000,
    small_sample: bool = False,
    grid: Any = None,
    potentials: Any = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **sources: Any,
) -> Analysis:
    """Take the arguments of `godambe`."""
    source, given = _read_source(sources, small_sample, grid)
    require_count(simulations, "simulations", 50)
    with staged_progress(progressbar) as report:
        likelihood = Likelihood(model, potentials)
        units = Units.of(likelihood)
        # Before the climb, so that bad input is refused at once.
        estimator = {
            "clusters": lambda: variability.by_cluster(units, given, small_sample),
            "neighbours": lambda: variability.by_neighbours(units, given),
            "window": lambda: variability.by_window(units, given, grid),
            "simulate": lambda: None,
        }[source]()
        report("Maximising", 0.2)
        optimum = maximise(likelihood.density(), likelihood.owners)
        if optimum.fault:
            raise ValueError(optimum.fault)
        report("Differentiating", 0.6)
        derivatives = units.differentiate(optimum.position, ())
        if estimator is not None:
            spread = estimator(derivatives)
        else:
            require_invertible(-derivatives.hessian, likelihood.owners)
            rng = np.random.default_rng(random_seed)
            estimate = {k: v[0] for k, v in likelihood.constrain(optimum.position[None]).items()}
            first = given(estimate, rng)
            data_sets = itertools.chain([first], (given(estimate, rng) for _ in itertools.count()))
            changing = Likelihood(model, potentials, first)
            spread = variability.by_simulation(
                changing, optimum.position, -derivatives.hessian, data_sets, simulations, report
            )
    sandwich = Sandwich(optimum.position, -derivatives.hessian, spread)
    sandwich.require_sound(likelihood.owners)
    result = _on_natural_scale(likelihood, sandwich, optimum.value)
    if result.doubts:
        warn(" ".join(result.doubts))
    return Analysis(likelihood, sandwich, result)


def _read_source(sources: dict[str, Any], small_sample: bool, grid: Any) -> tuple[str, Any]:
    if unknown := set(sources) - {"clusters", "neighbours", "window", "simulate"}:
        raise TypeError(f"{listing(sorted(unknown))} is not an argument of `godambe`.")
    given = {name: value for name, value in sources.items() if value is not None}
    if len(given) > 1:
        raise ValueError(f"{listing(given)} are different ways to estimate J. Give one of them.")
    source, value = next(iter(given.items()), ("clusters", None))
    if (small_sample and source != "clusters") or (grid is not None and source != "window"):
        raise ValueError("`small_sample` goes only with clusters, and `grid` only with `window`.")
    if source == "simulate" and not callable(value):
        raise TypeError("`simulate` must be a function of the estimate and a random generator.")
    return source, value


def _on_natural_scale(likelihood: Likelihood, sandwich: Sandwich, value: float) -> Godambe:
    labels, spread = likelihood.labels, sandwich.variability
    forward = likelihood.jacobian(sandwich.position)
    scale = np.linalg.norm(forward, axis=0)
    back = np.linalg.pinv(forward / scale) / scale[:, None]

    def table(matrix: np.ndarray, by: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(by @ matrix @ by.T, labels, labels)

    covariance = table(sandwich.covariance, forward)
    se, mcse = np.sqrt(np.diag(covariance)), np.zeros(len(labels))
    if spread.jackknife is not None:
        bread = forward @ sandwich.naive_covariance
        errors = np.sqrt(((bread @ spread.jackknife) * bread).sum(axis=-1))
        mcse = errors.std(axis=0) * np.sqrt(len(errors) - 1)
    return Godambe(
        pd.Series(likelihood.natural(sandwich.position[None])[0], labels),
        pd.Series(se, labels),
        pd.Series(np.sqrt(np.diag(table(sandwich.naive_covariance, forward))), labels),
        pd.Series(mcse, labels),
        covariance,
        table(sandwich.sensitivity, back.T),
        table(spread.matrix, back.T),
        value,
        sandwich.penalty,
        sandwich.magnitude,
        f"{spread.count:.0f} {spread.source}",
        tuple(sandwich.doubts()),
        _total_weight(likelihood, sandwich.position),
        spread.cluster_terms,
        spread.cluster_labels,
    )


def _total_weight(likelihood: Likelihood, position: np.ndarray) -> float:
    """Count the terms that are not missing, each at its variable's mean positive weight."""
    pools = read_records(likelihood.model)
    weights = {name: pool.weights_of(name) for pool in pools for name in pool.clue_axes}
    means = {name: w.sum() / max(np.count_nonzero(w), 1) for name, w in weights.items()}
    terms = likelihood.terms_at(position)
    return sum(means.get(name, 1.0) * np.count_nonzero(terms[name]) for name in terms)
