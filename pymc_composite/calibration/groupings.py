"""J from independent clusters: plain ones, crossed ones, or those drawn within strata."""

import itertools
from collections.abc import Hashable, Iterable
from functools import reduce

import numpy as np
import pandas as pd

from pymc_composite._data.labels import membership
from pymc_composite.calibration.units import Scores
from pymc_composite.calibration.variability import Estimator, Variability
from pymc_composite.errors import listing

# The work doubles with each.
_MAX_CROSSED = 6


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


def by_strata(codes: np.ndarray, stratum_of: np.ndarray, names: pd.Index | None) -> Estimator:
    """Compare each cluster with the others of its stratum."""
    sizes = np.bincount(stratum_of)
    if (sizes == 1).any():
        assert names is not None
        raise ValueError(
            f"Stratum {listing(names[sizes == 1])} has one cluster, whose variance cannot be "
            "estimated. Merge it with a similar stratum."
        )

    def estimate(found: Scores) -> Variability:
        # A cluster with no data still counts, as a subpopulation's analysis needs.
        scores = membership(codes) @ found.slopes
        scores -= (membership(stratum_of) @ scores / sizes[:, None])[stratum_of]
        matrix = scores.T @ (scores * (sizes / (sizes - 1))[stratum_of, None])
        # It gives no degree of freedom, though, and nor does a stratum with no data.
        has_data = membership(codes) @ abs(found.terms) > 0
        count = int(has_data.sum())
        df = max(count - len(np.unique(stratum_of[has_data])), 1)
        return Variability(matrix, "clusters in strata", count, df=df)

    return estimate


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Give a code to each combination of two groupings that occurs."""
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _outer_sum(
    found: Scores, codes: np.ndarray, scaled: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    member = membership(codes)
    scores, terms = member @ found.slopes, member @ found.terms
    # A cluster whose data are all missing is none.
    count = int((terms != 0).sum())
    return (count / max(count - 1, 1) if scaled else 1) * scores.T @ scores, terms, count
