"""The Godambe information: errors for an estimate from a likelihood that is not the true one."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from pymc.backends.arviz import find_observations
from scipy import sparse

from pymc_composite._support.progress import staged_progress
from pymc_composite._support.types import Clusters, Initvals, Potentials, Seed
from pymc_composite.calibration import variability
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.result import Godambe
from pymc_composite.calibration.sandwich import Sandwich
from pymc_composite.calibration.units import Units
from pymc_composite.clues.axes import along_clue_axis
from pymc_composite.clues.given_logp import is_given_logp
from pymc_composite.distributions.record import read_records
from pymc_composite.errors import listing, require_count, warn

type Neighbours = ArrayLike | sparse.sparray | sparse.spmatrix | None
type Simulate = Callable[[dict[str, np.ndarray], np.random.Generator], Mapping[str, ArrayLike]]


def godambe(
    model: pm.Model | None = None,
    *,
    clusters: Clusters = None,
    neighbours: Neighbours = None,
    window: int | tuple[int, ...] | None = None,
    grid: tuple[int, ...] | None = None,
    simulate: Simulate | None = None,
    simulations: int = 1000,
    small_sample: bool = False,
    potentials: Potentials = None,
    initvals: Initvals = None,
    random_seed: Seed = None,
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
    initvals : mapping, optional
        Where the search starts: values by variable name, as for `pm.sample`.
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
        initvals=initvals,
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
    potentials: Potentials = None,
    initvals: Initvals = None,
    random_seed: Seed = None,
    progressbar: bool = True,
    **sources: Any,
) -> Analysis:
    """Take the arguments of `godambe`."""
    source, given = _read_source(sources, small_sample, grid)
    require_count(simulations, "simulations", 50)
    with staged_progress(progressbar) as report:
        likelihood = Likelihood(model, potentials, initvals)
        units = Units.of(likelihood)
        # Before the climb, so that bad input is refused at once.
        estimator = {
            "clusters": lambda: variability.by_cluster(units, given, small_sample),
            "neighbours": lambda: variability.by_neighbours(units, given),
            "window": lambda: variability.by_window(units, given, grid),
            "simulate": lambda: None,
        }[source]()
        report("Maximising", 0.2)
        best = likelihood.maximum()
        report("Differentiating", 0.6)
        if estimator is not None:
            spread = estimator(units.scores(best))
        else:
            rng = np.random.default_rng(random_seed)
            estimate = {k: v[0] for k, v in likelihood.constrain(best.position[None]).items()}
            first = given(estimate, rng)
            data_sets = itertools.chain([first], (given(estimate, rng) for _ in itertools.count()))
            changing = Likelihood(model, potentials, initvals, first)
            spread = variability.by_simulation(changing, best, data_sets, simulations, report)
    sandwich = Sandwich(best.position, best.frame, spread)
    sandwich.require_sound(likelihood.names_of)
    result = _on_natural_scale(likelihood, sandwich, best.value)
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
    forward = likelihood.natural_frame(sandwich.position, sandwich.frame)
    naive_se = np.linalg.norm(forward, axis=1)
    # A simplex has more natural values than coordinates, and then this is no true inverse.
    jacobian = likelihood.natural_frame(sandwich.position, np.eye(len(sandwich.position)))
    scale = np.linalg.norm(jacobian, axis=0)
    back = np.linalg.solve(sandwich.frame, np.linalg.pinv(jacobian / scale) / scale[:, None]).T

    def square(root: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(root @ root.T, labels, labels)

    mcse = np.zeros(len(labels))
    if spread.jackknife is not None:
        errors = np.sqrt(((forward @ spread.jackknife) * forward).sum(axis=-1))
        mcse = errors.std(axis=0) * np.sqrt(len(errors) - 1)
    return Godambe(
        pd.Series(likelihood.natural(sandwich.position[None])[0], labels),
        pd.Series(np.linalg.norm(forward @ sandwich.spread, axis=1), labels),
        pd.Series(naive_se, labels),
        pd.Series(mcse, labels),
        square(forward @ sandwich.spread),
        square(back),
        square(back @ sandwich.spread),
        value,
        sandwich.penalty,
        sandwich.magnitude,
        f"{spread.count:.0f} {spread.source}",
        tuple(sandwich.doubts()),
        _total_weight(likelihood, sandwich.position),
        spread.cluster_terms,
        spread.cluster_labels,
        _checksum(likelihood),
        {label: w for pool in read_records(likelihood.model) for label, w in pool.weights.items()},
    )


def _total_weight(likelihood: Likelihood, position: np.ndarray) -> float:
    """Count the terms that are not missing, each at its variable's mean positive weight."""
    pools = read_records(likelihood.model)
    weights = {name: pool.weights_of(name) for pool in pools for name in pool.clue_axes}
    means = {name: w.sum() / max(np.count_nonzero(w), 1) for name, w in weights.items()}
    terms = likelihood.terms_at(position)
    return sum(means.get(name, 1.0) * np.count_nonzero(terms[name]) for name in terms)


def _checksum(likelihood: Likelihood) -> float | None:
    """Sum a hash of each observation times its weight, so that order and layout do not matter."""
    model, total = likelihood.model, 0.0
    pools = {name: pool for pool in read_records(model) for name in pool.clue_axes}
    observations = find_observations(model)
    for name, axis in likelihood.clue_axes.items():
        if name not in observations or is_given_logp(model[name]):
            return None
        values = np.ma.filled(np.ma.asarray(observations[name], dtype=float), np.nan) + 0.0
        hashes = pd.util.hash_array(values.ravel()).reshape(values.shape) / 2**64
        weights = pools[name].weights_of(name).to_numpy() if name in pools else np.ones(1)
        total += (along_clue_axis(weights, values.ndim, axis) * hashes)[~np.isnan(values)].sum()
    return total
