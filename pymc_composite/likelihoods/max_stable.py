"""The pairwise likelihood of block maxima at sites (Padoan, Ribatet and Sisson 2010).

A max-stable process has a usable density only for a few sites at a time, so it is fitted by pairs.
This module reads and checks the input, and `max_stable_density.py` holds the densities.

Wrong margins distort the estimated dependence without any other sign. So margins that are fixed, or
left at their defaults, are tested against the maxima. Each site is tested on its own, across the
replicates, so that dependence between sites does not matter. A misfit is refused only if it is both
gross and beyond chance.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from scipy import special, stats

from pymc_composite._pymc.symbolic import (
    current_value,
    fixed_value,
    random_ancestors,
    values_near_start,
)
from pymc_composite._pymc.types import TensorLike
from pymc_composite.likelihoods.max_stable_density import (
    BrownResnickRV,
    ExtremalTRV,
    MaxStableRV,
    SchlatherRV,
    to_gumbel,
)
from pymc_composite.likelihoods.observations import Field
from pymc_composite.likelihoods.sites import coordinates_of_pairs
from pymc_composite.model.clue import Clue

_CHANCE = 1e-4  # of refusing margins that are right
_GROSS = 0.25  # the distance between two distribution functions
_FEWEST = 16  # maxima at a site, for judging a spread or a tail
_MOST_SITES = 200
# Whatever the shape, a GEV's quantiles at 5% and 60% lie about this many scales apart.
_SPREAD = 1.8


def pairwise_max_stable(
    name: str,
    observed: TensorLike,
    *,
    pairs: ArrayLike,
    semivariogram: TensorLike | None = None,
    corr: TensorLike | None = None,
    df: TensorLike = 1,
    loc: TensorLike = 1,
    scale: TensorLike = 1,
    shape: TensorLike = 1,
) -> Clue:
    """Make a clue for each pair of sites, under a max-stable process with GEV margins.

    Forward draws are of each pair on its own, and so are not draws of the process.

    Parameters
    ----------
    name : str
        The clue's name. Its observed variable has shape (replicate, pair, 2).
    observed : array_like, DataFrame or pm.Data
        Maxima of shape (replicate, site), such as (year, station). A missing value drops only the
        pairs that it is in.
    pairs : array_like
        Of shape (pair, 2): positions of sites, or a DataFrame's column labels.
    semivariogram : tensor_like, optional
        γ for each pair, which makes the process Brown-Resnick. For Smith's model with storms of
        covariance Σ, a pair at the lag h has γ = hᵀΣ⁻¹h / 2.
    corr : tensor_like, optional
        In its place, the correlation of each pair, which makes the process extremal t.
    df : tensor_like, default 1
        The degrees of freedom of the extremal t. With 1 it is Schlather's model.
    loc, scale, shape : tensor_like, default 1
        The GEV margins: scalars, one per site, or of shape (replicate, site). A positive `shape`
        gives a heavy tail, so it is minus SciPy's ``c``. The defaults are unit Fréchet, and maxima
        that rule out a default, or margins that are all fixed, are refused.

    Returns
    -------
    Clue

    Examples
    --------
    >>> x, maxima = np.arange(4.0), np.random.default_rng(0).gumbel(30, 8, size=(40, 4))
    >>> pairs = pmc.site_pairs(x)
    >>> with pm.Model():
    ...     gamma = np.diff(x[pairs])[:, 0] / pm.LogNormal("range")
    ...     margins = {"loc": pm.Normal("loc", 30, 10), "scale": 8, "shape": 0}
    ...     pmc.pairwise_max_stable("rain", maxima, pairs=pairs, semivariogram=gamma, **margins)
    Clue('rain', clues=6, replicates=40)
    """
    field, coordinates = Field.read(name, observed), coordinates_of_pairs(pairs)
    pairs = field.pairs(pairs)
    given = {"loc": loc, "scale": scale, "shape": shape}
    margins = {key: field.by_site(x, key) for key, x in given.items()}
    field.refuse_sites(values_near_start(margins["scale"]) <= 0, "`scale` is not positive")
    is_schlather = not isinstance(df, Variable) and np.array_equal(df, 1)
    if (semivariogram is None) == (corr is None) or (corr is None and not is_schlather):
        raise ValueError(
            f"Clue {name!r} takes either `semivariogram`, for Smith and Brown-Resnick, or `corr` "
            "with its `df`, for Schlather and extremal t."
        )
    family: type[MaxStableRV]
    if corr is None:
        gamma = field.by_pair(semivariogram, "semivariogram", pairs)
        field.refuse_pairs(
            pairs,
            values_near_start(gamma) <= 0,
            "has a semivariogram of 0 or less, as two sites at one place do. Add a nugget to the "
            "semivariogram, or drop that pair",
        )
        family, dependence = BrownResnickRV, [gamma]
    else:
        dependence = [field.correlations(corr, pairs), field.by_pair(df, "df", pairs)]
        field.refuse_pairs(pairs, values_near_start(dependence[1]) <= 0, "needs a positive `df`")
        family = SchlatherRV if is_schlather else ExtremalTRV
    require_plausible_margins(field, margins, np.unique(pairs))
    dist = family.rv_op(
        field.shape[0], pairs, *map(pt.atleast_2d, [*margins.values(), *dependence])
    )
    return field.labelled(Clue(name, dist, field.values[:, pairs], clue_axis=1), pairs, coordinates)


def require_plausible_margins(field: Field, margins: dict[str, Any], in_pairs: np.ndarray) -> None:
    """Test fixed margins as a whole, and otherwise whichever of the three is left at 1."""
    maxima = current_value(pt.as_tensor(field.values)).astype(float)
    maxima[:, np.setdiff1d(np.arange(field.shape[1]), in_pairs)] = np.nan
    if not random_ancestors(margins.values()):
        gumbel, log_slope = map(current_value, to_gumbel(maxima, *margins.values()))
        field.refuse_sites(
            (np.isneginf(log_slope) & ~np.isnan(maxima))[None],
            "a value lies outside the range of its margin. Give `loc`, `scale` and `shape`: by "
            "default the data are taken to be unit Fréchet, and so positive",
        )
        if np.nanmin(maxima) < np.nanmax(maxima):  # or else they are yet to be simulated
            field.refuse_sites(
                _are_not_uniform(np.where(np.isnan(maxima), np.nan, stats.gumbel_r.cdf(gumbel))),
                "the maxima are far from their GEV margins, which would distort the dependence. "
                "Give `loc`, `scale` and `shape` priors that suit the data's units: by default the "
                "data are taken to be unit Fréchet",
            )
        return
    counts = np.isfinite(maxima).sum(axis=0)
    is_varied = np.fmin.reduce(maxima) < np.fmax.reduce(maxima)
    sites = np.flatnonzero((counts >= _FEWEST) & is_varied)
    columns = [x[np.isfinite(x)] for x in maxima.T[sites[:: 1 + len(sites) // _MOST_SITES]]]
    is_steady = all(pt.atleast_2d(x).broadcastable[0] for x in margins.values())
    for key, is_off in {
        "loc": _loc_is_not_one,
        "scale": _scale_is_not_one,
        "shape": _shape_is_not_one,
    }.items():
        value = fixed_value(margins[key])
        # Margins that move from one replicate to the next change the spread and the tail.
        is_tested = value is not None and (value == 1).all() and (is_steady or key == "loc")
        if is_tested and sum(map(is_off, columns)) > len(columns) / 2:
            raise ValueError(
                f"In clue {field.name!r}, `{key}` is 1, its default for unit Fréchet data, and at "
                f"most sites the maxima rule that out. Give `{key}` a prior too."
            )


def _are_not_uniform(levels: np.ndarray) -> np.ndarray:
    """Flag sites by Kolmogorov's distance, with Simes's allowance for their number."""
    counts = np.isfinite(levels).sum(axis=0)
    steps = np.arange(1, len(levels) + 1)[:, None] / np.maximum(counts, 1)
    below = steps - np.sort(levels, axis=0)
    distances = np.fmax.reduce(np.fmax(below, steps[0] - below), initial=0.0)
    chances, is_gross = np.ones(len(counts)), distances > _GROSS
    chances[is_gross] = 2 * special.smirnov(counts[is_gross], distances[is_gross].clip(max=1))
    return (stats.false_discovery_control(chances.clip(max=1)) < _CHANCE)[None]


def _loc_is_not_one(maxima: np.ndarray) -> bool:
    """Test `loc` = 1: whatever the scale and the shape, 1/e of the maxima lie below `loc`."""
    below, wanted = int((maxima < 1).sum()), np.exp(-1)
    chance = stats.binom.pmf(below, len(maxima), wanted)
    return abs(below / len(maxima) - wanted) > _GROSS and chance < 10 * _CHANCE


def _scale_is_not_one(maxima: np.ndarray) -> bool:
    low, high = np.quantile(maxima, [0.05, 0.6])
    return not 1 / 4 < (high - low) / _SPREAD < 4


def _shape_is_not_one(maxima: np.ndarray) -> bool:
    """Compare the highest likelihood at a shape of 1 with those at lighter tails."""
    # For each lower end of the support, the best scale has a closed form.
    ends = np.ptp(maxima) * np.geomspace(1e-7, 100, 150)[:, None]
    logs, count = np.log(maxima - maxima.min() + ends), len(maxima)

    def highest(shape: float) -> Any:
        levels = -count * (special.logsumexp(-logs / shape, axis=1) + np.log(shape))
        return (levels - (1 + 1 / shape) * logs.sum(axis=1)).max()

    return max(highest(0.05), highest(0.3)) - highest(1) > max(5, count / 10)
