"""Clues that each hold a few sites jointly."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from pymc_composite._data.tables import as_pandas
from pymc_composite._pymc.types import TensorLike
from pymc_composite.likelihoods.field import Field
from pymc_composite.model.clue import Clue


def block_clues(
    name: str,
    dist: Callable[[np.ndarray], pt.TensorVariable],
    observed: TensorLike,
    *,
    blocks: Iterable[ArrayLike],
) -> list[Clue]:
    """Make one clue for each block of sites, which may overlap and differ in size.

    Forward draws are of each block on its own, and so are not draws of the whole field.

    Parameters
    ----------
    name : str
        The clue's name. Blocks of several sizes give a clue for each size, ``{name}_{size}``.
    dist : callable
        Takes the positions of the sites in the blocks of one size, of shape (block, size), and
        gives their unnamed multivariate distribution.
    observed : array_like, DataFrame or pm.Data
        Of shape (replicate, site), or (site,). A missing value drops only the blocks that it is in.
    blocks : sequence of sequences
        The sites in each block: positions, or a DataFrame's column labels.

    Returns
    -------
    list of Clue
        By increasing size. Within a size the blocks keep their order.

    Examples
    --------
    >>> def joint(sites):
    ...     lags = abs(sites[:, :, None] - sites[:, None, :])
    ...     return pm.MvNormal.dist(np.zeros(sites.shape), cov=0.5**lags)
    >>> pmc.block_clues("z", joint, np.ones((10, 7)), blocks=[[0, 1], [2, 3], [4, 5, 6]])
    [Clue('z_2', clues=2, replicates=10), Clue('z_3', clues=1, replicates=10)]
    """
    field, by_size = Field.read(name, observed), defaultdict(list)
    field.require_same_sites(blocks)
    for block in as_pandas(blocks):
        sites = field.positions(block, "The blocks")
        if sites.ndim != 1 or not 0 < len(sites) == len(set(sites)):
            raise ValueError(f"Each block must list distinct sites, at least one, not {block!r}.")
        by_size[len(sites)].append(sites)
    if not by_size:
        raise ValueError(f"Clue {name!r} has no blocks. Give at least one.")
    clues = []
    for size, members in sorted(by_size.items()):
        sites = np.array(members)
        own = name if len(by_size) == 1 else f"{name}_{size}"
        clue = Clue(own, dist(sites), field.values[:, sites], clue_axis=1)
        clues.append(field.labelled(clue, sites))
    return clues
