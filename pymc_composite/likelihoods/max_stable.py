"""The pairwise likelihood of block maxima at sites (Padoan, Ribatet and Sisson 2010)."""

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pymc_composite._pymc.symbolic import values_near_start
from pymc_composite._pymc.types import TensorLike
from pymc_composite.likelihoods.field import Field
from pymc_composite.likelihoods.margins import require_plausible_margins
from pymc_composite.likelihoods.max_stable_variable import (
    BrownResnickRV,
    ExtremalTRV,
    MaxStableRV,
    SchlatherRV,
)
from pymc_composite.likelihoods.pairs import coordinates_behind
from pymc_composite.model.clue import Clue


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
    field, coordinates = Field.read(name, observed), coordinates_behind(pairs)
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
