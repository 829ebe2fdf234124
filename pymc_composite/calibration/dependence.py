"""From the user's `clusters`, or another description of the dependence, to an estimator of J.

With s_g the summed score of cluster g, and independent clusters,

    J = Σ_g s_g s_gᵀ.

`read_dependence` checks the arguments before any search for the maximum, and returns a
`Dependence`, whose `estimator` maps the units' scores to J. This module has the estimators for
plain and crossed clusters, and for simulation. Those for strata and replicate weights are in
`surveys`, and those for windows, distances and neighbours in `locations`. `analyse` applies the
estimator.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, reduce
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from pymc_composite._data.labels import membership
from pymc_composite._density import Maximum, curvature
from pymc_composite._pymc.bambi import is_bambi, named_columns
from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.types import Clusters
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.locations import by_distance, by_neighbours, by_window, places_of
from pymc_composite.calibration.surveys import (
    LonelyPSU,
    Population,
    ReplicateWeights,
    Strata,
    by_replicates,
    by_strata,
    intersection,
    read_strata,
)
from pymc_composite.calibration.units import Estimator, Scores, Units, Variability
from pymc_composite.errors import listing, require_count

type SmallSample = bool | Literal["CR2", "CR3"]
type Neighbours = ArrayLike | sparse.sparray | sparse.spmatrix | None
type Locations = ArrayLike | str | None
type Bandwidth = float | timedelta | Sequence[float | timedelta] | None
type Simulate = Callable[[dict[str, np.ndarray], np.random.Generator], Mapping[str, ArrayLike]]

_MAX_CROSSED = 6  # groupings, each of which doubles the work
_BATCHES = 25  # of simulations, for the jackknife estimate of their Monte Carlo error
_MAX_SCORE_BIAS = 0.25  # in sds, or five Monte Carlo errors if that is more


class Crossed:
    """Groupings that cut across each other: units are dependent if they share any one group.

    Pass it as `clusters`. For two groupings, J is the sum of theirs less that of their
    intersection.

    Parameters
    ----------
    *groupings : sequence, Series or str
        Two or more, each with a label for every unit. For a Bambi model, names of columns.

    References
    ----------
    Cameron, Gelbach and Miller (2011). Robust inference with multiway clustering. Journal of
    Business and Economic Statistics 29, 238-249.

    Examples
    --------
    >>> rng, (firm, year) = np.random.default_rng(0), np.divmod(np.arange(600), 20)
    >>> y = rng.normal(size=30)[firm] + rng.normal(size=20)[year] + rng.normal(size=600)
    >>> with pm.Model():
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=y)
    ...     pmc.godambe(clusters=pmc.Crossed(firm, year), progressbar=False).df
    mu    19.0
    dtype: float64
    """

    def __init__(self, *groupings: Iterable[Hashable]) -> None:
        if not 2 <= len(groupings) <= _MAX_CROSSED:
            raise ValueError(
                f"`Crossed` takes 2 to {_MAX_CROSSED} groupings, each as an argument of its own: "
                "`Crossed(firm, year)`."
            )
        self.groupings = groupings

    def __repr__(self) -> str:
        return f"Crossed({len(self.groupings)} groupings)"


@dataclass(frozen=True)
class Dependence:
    """Which units may depend on each other, and the estimator of J that follows from that."""

    source: str  # the argument that says so
    estimator: Estimator | None  # None if J is simulated
    # For clusters: that of every unit of each variable in turn, with a row for each crossed way.
    codes: np.ndarray | None = None
    simulate: Any = None
    simulations: int = 0
    # Likewise, each unit's place under a bandwidth, or its PSU as replicate weights show it.
    implied_codes: np.ndarray | None = None
    strata: Strata | None = None

    @property
    def has_groups(self) -> bool:
        """Whether J is a sum over independent groups, and so sound even if it is singular."""
        return self.source in ("clusters", "Crossed", "strata", "replicates")

    def groupings(self, unit_count: int) -> list[np.ndarray]:
        """List the groupings, as codes, within whose groups units may depend in any way."""
        known = self.implied_codes if self.codes is None else self.codes
        return list(np.atleast_2d(np.arange(unit_count) if known is None else known))

    def count(self, unit_count: int) -> float:
        """Count about how many independent scores J will rest on."""
        if self.estimator is None:
            return self.simulations
        return self.estimator(Scores(np.ones(unit_count), np.ones((unit_count, 1)))).count

    def pooled(self, values: np.ndarray) -> np.ndarray:
        """Sum the units' values within plain clusters. Other designs need each unit's own."""
        return self._membership @ values if self.source == "clusters" else values

    def variability(self, scores: np.ndarray) -> Variability:
        """Estimate J from scores that have been `pooled`."""
        has_data = scores.any(axis=1)
        if self.source == "clusters":
            return Variability(scores.T @ scores, "clusters", int(has_data.sum()))
        assert self.estimator is not None
        return self.estimator(Scores(1.0 * has_data, scores))

    def products(self, values: Any) -> np.ndarray:
        """Apply J's sum of products to any `pooled` values, without making it positive."""
        found = self.variability(values)
        return found.matrix if found.raw is None else found.raw

    @cached_property
    def _membership(self) -> Any:
        assert self.codes is not None
        return membership(self.codes)


def read_dependence(
    units: Units,
    small_sample: SmallSample | None,
    *,
    clusters: Clusters | Crossed = None,
    strata: Clusters = None,
    population: Population = None,
    lonely_psu: LonelyPSU = "refuse",
    replicates: ReplicateWeights | None = None,
    locations: Locations = None,
    bandwidth: Bandwidth = None,
    neighbours: Neighbours = None,
    window: int | tuple[int, ...] | None = None,
    grid: tuple[int, ...] | None = None,
    simulate: Simulate | None = None,
    simulations: int = 1000,
) -> Dependence:
    """Check the arguments of `godambe` that describe the dependence, and choose J's estimator."""
    source = _only_source(
        clusters=clusters,
        strata=strata,
        population=population,
        replicates=replicates,
        locations=locations,
        bandwidth=bandwidth,
        neighbours=neighbours,
        window=window,
        simulate=simulate,
    )
    if small_sample not in (None, False, True, "CR2", "CR3"):
        raise ValueError(f"`small_sample` is {small_sample!r}. Give 'CR2', 'CR3', True or False.")
    if (small_sample and source != "clusters") or (grid is not None and source != "window"):
        raise ValueError("`small_sample` goes only with clusters, and `grid` only with `window`.")
    require_count(simulations, "simulations", 50)
    if strata is None and lonely_psu != "refuse":
        raise ValueError("`lonely_psu` goes only with `strata`.")
    if strata is not None or population is not None:
        return _stratified(units, clusters, strata, population, lonely_psu, small_sample)
    if source == "clusters":
        return _clustered(units, clusters, small_sample)
    if replicates is not None:
        estimator, codes = by_replicates(units, replicates)
        return Dependence(source, estimator, implied_codes=codes)
    if source == "neighbours":
        return Dependence(source, by_neighbours(units, neighbours))
    if source == "window":
        return Dependence(source, by_window(units, window, grid))
    if source == "bandwidth":
        points = places_of(units, locations, bandwidth)
        places = np.unique(points, axis=0, return_inverse=True)[1].ravel()
        places = np.tile(places, len(units.counts))
        return Dependence(source, by_distance(points), implied_codes=places)
    if not callable(simulate):
        raise TypeError("`simulate` must be a function of the estimate and a random generator.")
    return Dependence(source, None, simulate=simulate, simulations=simulations)


def column_values(model: Any, labels: Any) -> Any:
    """Replace the names of a Bambi model's columns by their values. Other models have none."""
    if not is_bambi(model):
        return labels
    if isinstance(labels, Crossed):
        return Crossed(*(named_columns(model, grouping) for grouping in labels.groupings))
    if isinstance(labels, ReplicateWeights):
        return ReplicateWeights(named_columns(model, labels.table), labels.scale, labels.df)
    return named_columns(model, labels)


def _only_source(**arguments: Any) -> str:
    """Name the one way to estimate J that the arguments ask for. By default it is clusters."""
    given = [name for name, value in arguments.items() if value is not None]
    part_of = {"strata": "clusters", "population": "clusters", "locations": "bandwidth"}
    sources = {part_of.get(name, name) for name in given}
    if len(sources) > 1:
        raise ValueError(f"{listing(given)} are different ways to estimate J. Give one of them.")
    return sources.pop() if sources else "clusters"


def _clustered(units: Units, clusters: Any, small_sample: SmallSample | None) -> Dependence:
    """Choose the estimator for plain or crossed clusters."""
    scaled = bool(small_sample == 1)
    if not isinstance(clusters, Crossed):
        codes, labels = units.codes(clusters)
        return Dependence("clusters", by_cluster(codes, labels, scaled), codes)
    if isinstance(small_sample, str):
        raise _only_for_plain_clusters(small_sample)
    ways = [units.codes(way, "A grouping of `Crossed`")[0] for way in clusters.groupings]
    return Dependence("Crossed", by_crossed(ways, scaled), np.array(ways))


def _stratified(
    units: Units,
    clusters: Any,
    strata: Any,
    population: Population,
    lonely_psu: LonelyPSU,
    small_sample: SmallSample | None,
) -> Dependence:
    """Read a survey's design. With a `population` alone, it has one stratum."""
    if isinstance(clusters, Crossed):
        raise ValueError(
            "`strata` and `population` go with plain clusters, and not with `Crossed` ones."
        )
    if small_sample:
        raise _only_for_plain_clusters(small_sample)
    codes, design = read_strata(units, units.codes(clusters)[0], strata, population, lonely_psu)
    return Dependence("strata", by_strata(codes, design), codes, strata=design)


def _only_for_plain_clusters(small_sample: SmallSample) -> ValueError:
    return ValueError(
        f"`small_sample={small_sample!r}` is for plain clusters. Leave it out: under `Crossed`, "
        "`strata` and `population` the degrees of freedom allow for few groups."
    )


def by_cluster(codes: np.ndarray, labels: pd.Index | None, scaled: bool) -> Estimator:
    """Sum the outer products of the clusters' scores, `scaled` by n / (n - 1) if so asked."""

    def estimate(found: Scores) -> Variability:
        matrix, terms, count = _outer_sum(found, codes, scaled)
        return Variability(matrix, "clusters", count, terms, labels)

    return estimate


def by_crossed(groupings: list[np.ndarray], scaled: bool) -> Estimator:
    """Count each pair of dependent units once, by inclusion and exclusion."""

    def estimate(found: Scores) -> Variability:
        matrix, fewest = np.zeros(2 * found.slopes.shape[1:]), len(found.terms)
        for size in range(1, len(groupings) + 1):
            for chosen in itertools.combinations(groupings, size):
                part, _, count = _outer_sum(found, reduce(intersection, chosen), scaled)
                matrix, fewest = matrix - (-1) ** size * part, min(fewest, count)
        raw, (values, axes) = matrix, np.linalg.eigh(matrix)
        doubts: tuple[str, ...] = ()
        if values[0] <= 0:
            # A variance of 0 would make the posterior a spike, so take the largest single one.
            singles = [_outer_sum(found, codes, scaled)[0] for codes in groupings]
            floor = np.max([((part @ axes) * axes).sum(axis=0) for part in singles], axis=0)
            matrix = (axes * np.where(values > 0, values, floor)) @ axes.T
            doubts = (
                f"The crossed J had {(values <= 0).sum()} negative eigenvalues, which were clipped "
                "to those of the single groupings. The groups may be too few: compare with the "
                "errors under each grouping alone.",
            )
        return Variability(
            matrix, "crossed clusters", fewest, df=fewest - 1, doubts=doubts, raw=raw
        )

    return estimate


def _outer_sum(
    found: Scores, codes: np.ndarray, scaled: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """Compute Σ s_g s_gᵀ, each cluster's log-likelihood, and the number of clusters with data."""
    member = membership(codes)
    scores, terms = member @ found.slopes, member @ found.terms
    # A cluster whose data are all missing is none, and nor is one whose own effect is infinite.
    count = int((abs(terms) > 1e-11 * abs(terms).mean()).sum())
    return (count / max(count - 1, 1) if scaled else 1) * scores.T @ scores, terms, count


def by_simulation(
    likelihood: Likelihood,
    best: Maximum,
    data_sets: Iterator,
    count: int,
    report: Report,
) -> Variability:
    """Estimate J from simulated data sets, scaled so that it suits the data's own H.

    The sandwich is that of the simulations, with their mean Hessian. One realisation's H can be far
    from that mean, and the simulated scores go only with the mean.
    """
    size, at = len(best.position), best.position[None]
    scores, curvatures = np.empty((count, size)), np.zeros((_BATCHES, size, size))
    batch = np.arange(count) % _BATCHES
    for i in range(count):
        report("Simulating", i / count)
        arguments = likelihood.data.like_the_model(next(data_sets))
        if not i and (likelihood.natural(at, arguments) != likelihood.natural(at)).any():
            raise ValueError(
                "A parameter's limits depend on the data that `simulate` changes, so the estimate "
                "would move with them. Give its prior fixed limits."
            )
        density = likelihood.density(arguments, searches=count / 20)
        value, gradient = density.with_gradient(best.position)
        scores[i] = gradient @ best.basis
        curvatures[batch[i]] += curvature(density, *best.differences)
        if not (np.isfinite(value) and np.isfinite(curvatures[batch[i]]).all()):
            raise ValueError("`simulate` gave data that are impossible under the model. Check it.")

    def without(left_out: int) -> np.ndarray:
        kept = batch != left_out
        mean = curvatures[np.arange(_BATCHES) != left_out].sum(axis=0) / kept.sum()
        return np.atleast_2d(np.cov(np.linalg.solve(mean, scores[kept].T)))

    bias = np.max(abs(scores.mean(axis=0)) / scores.std(axis=0))
    if bias > (most := max(_MAX_SCORE_BIAS, 5 / count**0.5)):
        raise ValueError(
            f"The mean of the simulated scores lies {bias:.2g} of their sds from 0, above "
            f"{most:.2g}. Make `simulate` draw from the model's clues, at the parameters that it "
            "is given."
        )
    jackknife = np.array([without(b) for b in range(_BATCHES)])
    return Variability(without(-1), "simulations", count, jackknife=jackknife, df=np.inf)
