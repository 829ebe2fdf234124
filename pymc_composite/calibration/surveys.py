"""J for a survey, from its strata and PSUs or from its published replicate weights.

Stratum h has n of its N primary sampling units (PSUs) in the sample. With s_g the summed score of
PSU g, and s̄_h their mean in the stratum,

    J = Σ_h (1 - n / N) n / (n - 1) Σ_g (s_g - s̄_h) (s_g - s̄_h)ᵀ.

An agency that keeps the design secret publishes replicate weights instead. With U the total score,
and U_r the total score under the weights of replicate r,

    J = Σ_r scale_r (U_r - U) (U_r - U)ᵀ.

That is the linearised form of refitting the model under each replicate.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_composite._data.labels import aligned, axis_labels, membership
from pymc_composite._data.tables import as_floats
from pymc_composite.calibration.units import Estimator, Scores, Units, Variability
from pymc_composite.errors import listing
from pymc_composite.model.record import SAMPLE_WEIGHT_MEAN, constants_of

type Population = ArrayLike | str | None
type LonelyPSU = Literal["refuse", "adjust", "average", "certainty"]

# Under every design, Σ_r scale_r (w_r / w - 1)² is about 1, less any sampling fraction. Its mean
# over the rows is doubted outside the first range, and refused outside the second.
_USUAL_SPREAD, _POSSIBLE_SPREAD = (0.4, 1.6), (0.1, 3.0)
# A replicate leaves a row out, or doubles it, if it changes the row's weight by such a share.
_LOWERED, _RAISED = -0.15, 0.45


class ReplicateWeights:
    """The replicate weights of a survey. Pass them to `godambe` or `calibrate` as `replicates`.

    The model itself takes the full-sample weights, as its `sample_weight`.

    Parameters
    ----------
    table : array_like, DataFrame or list of str
        A row for each row of data, and a column of full weights for each replicate, as agencies
        publish them. For a Bambi model, the names of those columns will do.
    scale : float or array_like
        The multiplier of each replicate's squared deviation, which the agency states. For R
        replicates it is (R - 1) / R for the jackknife, 1 / R for half-samples, 1 / (R (1 - ρ)²) for
        Fay's, 4 / R for successive differences and 1 / (R - 1) for the bootstrap. A stratified
        jackknife has one for each column: (n - 1) / n, if that stratum has n PSUs.
    df : float, optional
        The design's degrees of freedom. By default they are the table's rank, less 1.

    Examples
    --------
    The jackknife of a mean gives its usual error:

    >>> z = np.random.default_rng(0).normal(size=20)
    >>> jackknife = pmc.ReplicateWeights((1 - np.eye(20)) * 20 / 19, scale=19 / 20)
    >>> with pm.Model():
    ...     _ = pm.Normal("z", pm.Flat("mu"), 1, observed=z)
    ...     fit = pmc.godambe(replicates=jackknife, progressbar=False)
    >>> bool(np.isclose(fit.se["mu"], z.std(ddof=1) / np.sqrt(20))), float(fit.df["mu"])
    (True, 19.0)
    """

    def __init__(self, table: ArrayLike, scale: ArrayLike, df: float | None = None) -> None:
        scales = as_floats(scale, "`scale`")
        if scales.ndim > 1 or not (np.isfinite(scales) & (scales >= 0)).all() or not scales.any():
            raise ValueError("`scale` must be a positive number, or one for each replicate.")
        if df is not None and not (isinstance(df, Real) and df >= 1):
            raise ValueError(f"`df` is {df!r}. Give a number, 1 or more.")
        self.table, self.scale, self.df = table, scale, df

    def __repr__(self) -> str:
        return f"ReplicateWeights(shape {np.shape(self.table)}, df={self.df})"


@dataclass(frozen=True)
class Strata:
    """A stratified sample of PSUs. Each array has an entry for each PSU."""

    stratum: np.ndarray
    size: np.ndarray  # the number of PSUs that were sampled in its stratum
    factor: np.ndarray  # of its squared deviation in J

    @classmethod
    def of(
        cls,
        stratum: np.ndarray,
        names: pd.Index | None,
        population: np.ndarray,
        lonely_psu: LonelyPSU,
    ) -> Self:
        """Check the design. `names` and `population` have an entry for each stratum."""
        sizes = np.bincount(stratum)
        if (short := population < sizes).any():
            where = "" if names is None else f" in stratum {listing(names[short])}"
            raise ValueError(
                f"`population` is {population[short][0]:g}{where}, but the sample has "
                f"{sizes[short][0]} PSUs there. Give the number of PSUs in the population, and not "
                "a sampling fraction."
            )
        factors = (1 - sizes / population) * sizes / np.maximum(sizes - 1, 1)
        if not factors.any():
            raise ValueError(
                "The sample is the whole `population`, and so has no sampling error. Leave "
                "`population` out to learn of the process behind the data."
            )
        # A PSU that is its stratum's whole population was certain to be drawn.
        is_lonely = (sizes == 1) & (factors > 0)
        if is_lonely.any() and (lonely_psu == "refuse" or not factors[~is_lonely].any()):
            where = "The sample" if names is None else f"Stratum {listing(names[is_lonely])}"
            raise ValueError(
                f"{where} has one cluster, whose variance cannot be estimated. Merge it with a "
                "similar stratum or, if other strata have several, choose `lonely_psu='adjust'`, "
                "`'average'` or `'certainty'`."
            )
        if lonely_psu != "adjust":
            factors[is_lonely] = 0
        if lonely_psu == "average":
            factors /= 1 - is_lonely.mean()
        return cls(stratum, sizes[stratum], factors[stratum])

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Subtract its stratum's mean from each PSU's values. A lonely PSU keeps its own."""
        rows = values.reshape(len(values), -1)
        share = np.where(self.size > 1, 1 / self.size, 0)[:, None]
        means = share * (membership(self.stratum) @ rows)[self.stratum]
        return (rows - means).reshape(values.shape)

    def deviations(self, scores: np.ndarray) -> np.ndarray:
        """Turn the PSUs' scores into rows whose outer products sum to J."""
        return self.centred(scores) * np.sqrt(self.factor)[:, None]


def read_strata(
    units: Units, clusters: np.ndarray, strata: Any, population: Any, lonely_psu: LonelyPSU
) -> tuple[np.ndarray, Strata]:
    """Read the design, and give each unit the code of its PSU. `clusters` holds codes too."""
    if lonely_psu not in (choices := get_args(LonelyPSU.__value__)):
        raise ValueError(f"`lonely_psu` is {lonely_psu!r}. Choose one of {listing(choices)}.")
    layers, names = np.zeros_like(clusters), None
    if strata is not None:
        layers, names = units.codes(strata, "`strata`", combine=True)
    # Surveys number their PSUs afresh in each stratum.
    codes = intersection(layers, clusters)
    stratum = np.zeros(codes.max() + 1, dtype=int)
    stratum[codes] = layers
    return codes, Strata.of(
        stratum, names, _populations(units, population, layers, names), lonely_psu
    )


def by_strata(codes: np.ndarray, strata: Strata) -> Estimator:
    """Sum the outer products of the PSUs' scores about their stratum's mean."""
    source = "clusters in strata" if strata.stratum.any() else "clusters"

    def estimate(found: Scores) -> Variability:
        # A PSU with no data still counts, as a subpopulation's analysis needs.
        deviations = strata.deviations(membership(codes) @ found.slopes)
        # It gives no degree of freedom, though, and nor does a stratum with no data.
        has_data = membership(codes) @ abs(found.terms) > 0
        count = int(has_data.sum())
        df = max(count - len(np.unique(strata.stratum[has_data])), 1)
        return Variability(deviations.T @ deviations, source, count, df=df)

    return estimate


def by_replicates(units: Units, replicates: ReplicateWeights) -> tuple[Estimator, np.ndarray]:
    """Check a table against the model's weights, and make the estimator of J.

    The second result is a code for each unit, which is common to those that every replicate treats
    alike: in effect, its PSU.
    """
    if not isinstance(replicates, ReplicateWeights):
        raise TypeError("Give `replicates` as `pmc.ReplicateWeights(table, scale=...)`.")
    table, scales = _read_table(units, replicates)
    weights, *others = units.split(units.weights.by_row).values()
    if not all(np.allclose(weights * x.sum(), x * weights.sum()) for x in others):
        raise ValueError(
            "The observed variables have different sample weights, and `replicates` stands for "
            "one set. Put them all in one pool, with the survey's weights as `sample_weight`."
        )
    # A pool divides its weights by their mean, which it records.
    constants = constants_of(units.likelihood.model)
    weights = weights * next(
        (constants[k].item() for k in map(str, constants) if k.endswith(SAMPLE_WEIGHT_MEAN)), 1
    )
    # Rows of weight 0 lie outside a subpopulation, and have no score.
    is_used = weights > 0
    table, weights = table[is_used], weights[is_used]
    df = replicates.df or max(_rank(table) - 1, 1)
    changes = _relative_changes(table, weights)
    doubts = _check_scale(
        float(weights @ np.einsum("ir,ir,r->i", changes, changes, scales)) / weights.sum()
    )

    def estimate(found: Scores) -> Variability:
        deviations = np.sqrt(scales)[:, None] * (
            changes.T @ found.by_unit(len(is_used))[0][is_used]
        )
        return Variability(
            deviations.T @ deviations,
            "sets of replicate weights",
            len(scales),
            df=df,
            doubts=doubts,
        )

    patterns = np.zeros((len(is_used), len(scales)), np.int8)
    patterns[is_used] = (changes > _RAISED).astype(np.int8) - (changes < _LOWERED)
    codes = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(patterns), index=False))[0]
    return estimate, np.tile(codes, len(units.counts))


def intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Assign a code to each combination of two groupings that occurs."""
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _populations(
    units: Units, population: Any, layers: np.ndarray, names: pd.Index | None
) -> np.ndarray:
    """Read the number of PSUs in each stratum's population, from one number or one for each row."""
    count = layers.max() + 1
    if population is None:
        return np.full(count, np.inf)
    if isinstance(population, Real) and count > 1:
        raise ValueError(
            "`population` is one number, and there are several strata. Give, for each row, the "
            "number of PSUs in the population of that row's stratum."
        )
    if not isinstance(population, Real):
        population = units.shared_rows.take(population, "`population`", "a number")
    by_row = as_floats(population, "`population`")
    if by_row.ndim > 1 or np.isnan(by_row).any():
        raise ValueError(
            "`population` must be one column with no gaps: the number of PSUs in the population "
            "of each row's stratum. Later stages of sampling are not counted."
        )
    ends = pd.Series(np.resize(by_row, len(layers))).groupby(layers).agg(["min", "max"])
    if (varies := (ends["min"] != ends["max"]).to_numpy()).any():
        where = "the sample" if names is None else f"stratum {listing(names[varies])}"
        raise ValueError(
            f"`population` varies within {where}. Give the number of PSUs in the population of "
            "each row's stratum, and name those as `strata`."
        )
    return ends["min"].to_numpy()


def _read_table(units: Units, replicates: ReplicateWeights) -> tuple[np.ndarray, np.ndarray]:
    """Align the table with the data, and the scales with its columns."""
    what = "The table of replicate weights"
    given = units.shared_rows.take(replicates.table, what, "a row")
    table = as_floats(given, what)
    if table.ndim != 2 or table.shape[1] < 2:
        raise ValueError(f"{what} must have a column for each replicate, and at least two.")
    if (gaps := ~np.isfinite(table).all(axis=1)).any():
        raise ValueError(
            f"{what} has gaps, at the positions {listing(np.flatnonzero(gaps))}. Give 0 where a "
            "replicate leaves a row out."
        )
    scales = as_floats(replicates.scale, "`scale`")
    if scales.shape not in ((), table.shape[1:]):
        raise ValueError(f"`scale` has {len(scales)} entries, for {table.shape[1]} replicates.")
    if scales.ndim:
        columns = axis_labels(replicates.table)[1]
        scales = aligned(scales, axis_labels(replicates.scale)[0], columns, "`scale`")
    return table, np.broadcast_to(scales, table.shape[1:])


def _relative_changes(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute w_r / w - 1 in place, after checking that the table's rows average to the weights."""
    count, totals = table.shape[1], table.sum(axis=0) / weights.sum()
    # The model's weights may have been scaled. If they were not, the totals are 1 but for noise.
    is_scaled = abs(totals.mean() - 1) > 4 * totals.std() / np.sqrt(count)
    table /= weights[:, None] * (totals.mean() if is_scaled else 1)
    table -= 1
    misses, squares = table.mean(axis=1) ** 2, np.einsum("ir,ir->i", table, table) / count
    noise = np.sqrt(np.maximum(squares - misses, 0).mean() / count)
    if not np.sqrt(misses.mean()) < 0.05 + 2 * noise:
        raise ValueError(
            "The rows of the replicate weights do not average to the model's sample weights, as "
            "they do under every design. Give the model the survey's weights as `sample_weight`, "
            "and put the table's rows in the order of the data. If the table holds factors, "
            "multiply them by the weights."
        )
    return table


def _check_scale(spread: float) -> tuple[str, ...]:
    """Refuse a `scale` that the table rules out, and doubt one that it makes unlikely."""
    message = (
        f"Under this `scale`, the replicate weights give a total of independent rows {spread:.2g} "
        "times its variance, where a design gives about 1, less any sampling fraction. Check "
        "`scale` against the survey's documentation."
    )
    if not _POSSIBLE_SPREAD[0] < spread < _POSSIBLE_SPREAD[1]:
        raise ValueError(message)
    return () if _USUAL_SPREAD[0] < spread < _USUAL_SPREAD[1] else (message,)


def _rank(table: np.ndarray) -> int:
    """Count the singular values above 1e-5 of the largest. Rounding fills in the smaller ones."""
    return int(np.linalg.matrix_rank(table.T @ table, rtol=1e-10, hermitian=True))
