"""A pairwise likelihood from any bivariate log density."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from pymc_composite._pymc.symbolic import as_tensor, current_shape
from pymc_composite._pymc.types import TensorLike
from pymc_composite.likelihoods.field import Field
from pymc_composite.likelihoods.pairs import coordinates_behind
from pymc_composite.model.clue import Clue


def pairwise_clue(
    name: str,
    logp: Callable[[pt.TensorVariable, pt.TensorVariable], Any],
    observed: TensorLike,
    *,
    pairs: ArrayLike,
) -> Clue:
    """Make one clue for each pair of sites, from a bivariate log density.

    Like any `Clue.from_logp`, it cannot be simulated. For a PyMC distribution, use `block_clues`.

    Parameters
    ----------
    name : str
        The clue's name.
    logp : callable
        Takes the values at the first and at the second site of each pair, as tensors of shape
        (replicate, pair), and gives the log density in that shape.
    observed : array_like, DataFrame or pm.Data
        Of shape (replicate, site), or (site,). A missing value drops only the pairs that it is in.
    pairs : array_like
        Of shape (pair, 2): positions of sites, or a DataFrame's column labels.

    Returns
    -------
    Clue

    Examples
    --------
    Spins that tend to agree:

    >>> spins = [[1, 1, -1], [-1, -1, -1]]
    >>> with pm.Model():
    ...     pull = pm.Normal("pull")
    ...     logp = lambda a, b: pull * a * b - pm.math.log(4 * pm.math.cosh(pull))
    ...     pmc.pairwise_clue("spins", logp, spins, pairs=pmc.site_pairs(3))
    Clue('spins', clues=3, replicates=2)
    """
    field, coordinates = Field.read(name, observed), coordinates_behind(pairs)
    pairs, filled = field.pairs(pairs), field.filled
    if isinstance(filled, pt.TensorConstant):
        ends = [pt.constant(np.take(filled.data, end, axis=1)) for end in pairs.T]
    else:
        ends = [filled[:, end] for end in pairs.T]
    terms, wanted = as_tensor(logp(*ends)), (field.shape[0], len(pairs))
    if current_shape(terms) != wanted:
        raise ValueError(
            f"The log density of clue {name!r} has shape {current_shape(terms)}. Give one value "
            f"per replicate and pair, of shape {wanted}, without summing."
        )
    clue = Clue.from_logp(name, terms, clue_axis=1)
    if field.gaps.any():
        clue.observed = np.where(field.gaps[:, pairs].any(axis=-1), np.nan, 0.0)
    return field.labelled(clue, pairs, coordinates)
