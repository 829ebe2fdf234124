"""Refuse maxima that cannot have come from the margins that were given, or left at their defaults.

Each site is tested on its own, across the replicates, so dependence between sites does not matter.
A misfit must be both gross and beyond chance.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special, stats

from pymc_composite._pymc.symbolic import current_value, fixed_value, random_ancestors
from pymc_composite.likelihoods.field import Field
from pymc_composite.likelihoods.gev import to_gumbel

_CHANCE = 1e-4  # of refusing margins that are right
_GROSS = 0.25  # the distance between two distribution functions
_FEWEST = 16  # maxima at a site, for judging a spread or a tail
_MOST_SITES = 200
# Whatever the shape, a GEV's quantiles at 5% and 60% lie about so many scales apart.
_SPREAD = 1.8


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
    for key, is_off in {"loc": _lies_off, "scale": _spreads_off, "shape": _tails_off}.items():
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


def _lies_off(maxima: np.ndarray) -> bool:
    """Whatever the scale and the shape, 1/e of the maxima lie below `loc`."""
    below, wanted = int((maxima < 1).sum()), np.exp(-1)
    chance = stats.binom.pmf(below, len(maxima), wanted)
    return abs(below / len(maxima) - wanted) > _GROSS and chance < 10 * _CHANCE


def _spreads_off(maxima: np.ndarray) -> bool:
    low, high = np.quantile(maxima, [0.05, 0.6])
    return not 1 / 4 < (high - low) / _SPREAD < 4


def _tails_off(maxima: np.ndarray) -> bool:
    """Compare the highest likelihood at a shape of 1 with those at lighter tails."""
    # For each lower end of the support, the best scale has a closed form.
    ends = np.ptp(maxima) * np.geomspace(1e-7, 100, 150)[:, None]
    logs, count = np.log(maxima - maxima.min() + ends), len(maxima)

    def highest(shape: float) -> Any:
        levels = -count * (special.logsumexp(-logs / shape, axis=1) + np.log(shape))
        return (levels - (1 + 1 / shape) * logs.sum(axis=1)).max()

    return max(highest(0.05), highest(0.3)) - highest(1) > max(5, count / 10)
