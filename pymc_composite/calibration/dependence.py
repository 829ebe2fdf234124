"""What the user says of the dependence between units, read and checked before any work."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from pymc_composite._data.labels import membership
from pymc_composite.calibration import groupings, locations, variability
from pymc_composite.calibration.groupings import Crossed
from pymc_composite.calibration.units import Scores, Units
from pymc_composite.errors import listing, require_count

type SmallSample = bool | Literal["CR2", "CR3"]

_SOURCES = {
    "clusters": ("clusters", "strata"),
    "neighbours": ("neighbours",),
    "window": ("window",),
    "bandwidth": ("locations", "bandwidth"),
    "simulate": ("simulate",),
}


@dataclass(frozen=True)
class Dependence:
    """How J is to be estimated."""

    source: str  # the argument that says so
    estimator: variability.Estimator | None  # None if J is simulated
    # For clusters: that of every unit of each variable in turn, with a row for each crossed way.
    codes: np.ndarray | None = None
    simulate: Any = None
    simulations: int = 0
    places: np.ndarray | None = None  # under a bandwidth: a code for each unit's place, likewise
    strata: np.ndarray | None = None  # that of each cluster

    def groupings(self, unit_count: int) -> list[np.ndarray]:
        """Give each way to group the units so that those of one group may depend in any way."""
        known = self.places if self.codes is None else self.codes
        return list(np.atleast_2d(np.arange(unit_count) if known is None else known))

    def count(self, unit_count: int) -> float:
        """Give about how many independent scores J will rest on."""
        if self.estimator is None:
            return self.simulations
        return self.estimator(Scores(np.ones(unit_count), np.ones((unit_count, 1)))).count

    def pooled(self, values: np.ndarray) -> np.ndarray:
        """Sum the units' values within plain clusters. Other designs need each unit's own."""
        return self._member @ values if self.source == "clusters" else values

    def variability(self, scores: np.ndarray) -> variability.Variability:
        """Give J from `pooled` scores."""
        has_data = scores.any(axis=1)
        if self.source == "clusters":
            return variability.Variability(scores.T @ scores, "clusters", int(has_data.sum()))
        assert self.estimator is not None
        return self.estimator(Scores(1.0 * has_data, scores))

    def products(self, values: Any) -> np.ndarray:
        """Give the design's sum of products of any `pooled` values, be it positive or not."""
        found = self.variability(values)
        return found.matrix if found.raw is None else found.raw

    @cached_property
    def _member(self) -> Any:
        assert self.codes is not None
        return membership(self.codes)


def read_dependence(
    units: Units,
    small_sample: SmallSample | None,
    *,
    grid: Any = None,
    simulations: int = 1000,
    **options: Any,
) -> Dependence:
    """Take those arguments of `godambe` that bear on J."""
    if unknown := set(options) - {name for names in _SOURCES.values() for name in names}:
        raise TypeError(f"{listing(sorted(unknown))} is not an argument of `godambe`.")
    given = {name: value for name, value in options.items() if value is not None}
    source, *others = [k for k, names in _SOURCES.items() if given.keys() & names] or ["clusters"]
    if others:
        raise ValueError(f"{listing(given)} are different ways to estimate J. Give one of them.")
    if small_sample not in (None, False, True, "CR2", "CR3"):
        raise ValueError(f"`small_sample` is {small_sample!r}. Give 'CR2', 'CR3', True or False.")
    if (small_sample and source != "clusters") or (grid is not None and source != "window"):
        raise ValueError("`small_sample` goes only with clusters, and `grid` only with `window`.")
    require_count(simulations, "simulations", 50)
    if source == "clusters":
        return _clustered(units, given.get("clusters"), given.get("strata"), small_sample)
    if source == "neighbours":
        return Dependence(source, variability.by_neighbours(units, given[source]))
    if source == "window":
        return Dependence(source, locations.by_window(units, given[source], grid))
    if source == "bandwidth":
        points = locations.places_of(units, given.get("locations"), given.get("bandwidth"))
        places = np.tile(
            np.unique(points, axis=0, return_inverse=True)[1].ravel(), len(units.counts)
        )
        return Dependence(source, locations.by_distance(points), places=places)
    if not callable(given[source]):
        raise TypeError("`simulate` must be a function of the estimate and a random generator.")
    return Dependence(source, None, simulate=given[source], simulations=simulations)


def _clustered(
    units: Units, clusters: Any, strata: Any, small_sample: SmallSample | None
) -> Dependence:
    is_crossed, scaled = isinstance(clusters, Crossed), bool(small_sample == 1)
    if is_crossed and strata is not None:
        raise ValueError("`strata` go with plain clusters, and not with `Crossed` ones.")
    if (is_crossed and isinstance(small_sample, str)) or (strata is not None and small_sample):
        raise ValueError(
            f"`small_sample={small_sample!r}` is for plain clusters. Leave it out: under `Crossed` "
            "and `strata` the degrees of freedom allow for few groups."
        )
    if is_crossed:
        ways = [units.codes(way, "A grouping of `Crossed`")[0] for way in clusters.groupings]
        return Dependence("Crossed", groupings.by_crossed(ways, scaled), np.array(ways))
    codes, labels = units.codes(clusters)
    if strata is None:
        return Dependence("clusters", groupings.by_cluster(codes, labels, scaled), codes)
    layers, names = units.codes(strata, "`strata`", combine=True)
    # Surveys number their clusters afresh in each stratum.
    codes = groupings.intersection(layers, codes)
    stratum_of = np.zeros(codes.max() + 1, dtype=int)
    stratum_of[codes] = layers
    estimator = groupings.by_strata(codes, stratum_of, names)
    return Dependence("strata", estimator, codes, strata=stratum_of)
