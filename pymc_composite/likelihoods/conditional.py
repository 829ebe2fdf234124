"""Besag's pseudo-likelihood: the product of each site's density given its neighbours (equation 11).

The log-likelihood is Σ_s log p(z_s | neighbours of s, θ). It needs no normalising constant of the
joint distribution, which is intractable for most Markov random fields. The neighbours are held as
sparse matrices, one for each kind, so that their sums are matrix products.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from scipy import sparse

from pymc_composite._data.tables import as_pandas
from pymc_composite._pymc.symbolic import current_shape, fixed_value
from pymc_composite._pymc.types import TensorLike
from pymc_composite.likelihoods.observations import Field
from pymc_composite.model.clue import Clue

type Links = ArrayLike | sparse.sparray | sparse.spmatrix

_BORDERS = ("given", "free", "wrap")


@dataclass(frozen=True)
class Neighbourhood:
    """What the sites that are scored are conditional on.

    Attributes
    ----------
    sums : list of TensorVariable
        For each kind of neighbour, the sum of their observations, of shape (replicate, site).

    Examples
    --------
    An autoregression around a trend:

    >>> trend = np.linspace(0, 1, 6)
    >>> def given(around):
    ...     excess = around.sums[0] - around.sums_of(trend)[0]
    ...     return pm.Normal.dist(around.own(trend) + 0.4 * excess, 1)
    >>> pmc.lattice_clue("z", given, np.ones(6))
    Clue('z', clues=4, replicates=1)
    """

    _field: Field
    _links: list[sparse.coo_array]  # (scored site, any site)
    _scored: np.ndarray

    @cached_property
    def sums(self) -> list[pt.TensorVariable]:
        """For each kind of neighbour, the sum of their observations."""
        return [_summed(links, self._field.filled) for links in self._links]

    def sums_of(self, values: TensorLike) -> list[pt.TensorVariable]:
        """Sum other `values`, laid out as the observations are, over each kind of neighbour."""
        return [_summed(links, self._by_site(values)) for links in self._links]

    def own(self, values: TensorLike) -> pt.TensorVariable:
        """Pick from `values`, laid out as the observations are, the sites that are scored."""
        return self._by_site(values)[:, self._scored]

    def _by_site(self, values: Any) -> pt.TensorVariable:
        tensor = self._field.alike(values, f"A value by site of clue {self._field.name!r}")
        shape, grid = current_shape(tensor), self._field.grid
        if shape not in ((), grid, (self._field.shape[0], *grid)):
            raise ValueError(f"The values have shape {shape}. Give one per site, of shape {grid}.")
        rows = -1 if len(shape) > len(grid) else 1
        return (tensor if shape else pt.full(grid, tensor)).reshape((rows, self._field.shape[1]))


def conditional_clue(
    name: str,
    dist: Callable[[Neighbourhood], pt.TensorVariable],
    observed: TensorLike,
    *,
    neighbours: Links | Mapping[Any, Links],
) -> Clue:
    """Make one clue for each site of a graph, given its neighbours.

    Forward draws are of each site given its *observed* neighbours, and so are not draws of the
    field. Nothing checks that a joint distribution with these conditionals exists.

    Parameters
    ----------
    name : str
        The clue's name.
    dist : callable
        Takes a `Neighbourhood`, and gives the sites' unnamed conditional distribution.
    observed : array_like, DataFrame or pm.Data
        Of shape (replicate, site), or (site,). A missing value drops its own term and those of
        its neighbours.
    neighbours : array_like, sparse array or mapping
        Pairs of sites that are each other's neighbours, of shape (pair, 2), or a SciPy sparse
        array whose row i weighs the neighbours of site i. For several kinds of neighbour, a
        mapping to these, in the order of ``Neighbourhood.sums``.

    Returns
    -------
    Clue
        Its ``neighbours`` are the pairs of its members that `godambe` takes.

    Examples
    --------
    >>> def given(around):
    ...     return pm.Bernoulli.dist(logit_p=-1 + 0.5 * around.sums[0])
    >>> pmc.conditional_clue("ill", given, [1, 1, 0, 0], neighbours=[[0, 1], [1, 2], [1, 3]])
    Clue('ill', clues=4, replicates=1)
    """
    field = Field.read(name, observed)
    kinds = neighbours.values() if isinstance(neighbours, Mapping) else [neighbours]
    return _build(field, dist, [_adjacency(kind, field) for kind in kinds], None)


def lattice_clue(
    name: str,
    dist: Callable[[Neighbourhood], pt.TensorVariable],
    observed: TensorLike,
    *,
    offsets: ArrayLike | None = None,
    border: str = "given",
) -> Clue:
    """Make one clue for each site of a lattice, given its neighbours.

    As for `conditional_clue`, forward draws are not draws of the field.

    Parameters
    ----------
    name, dist
        As for `conditional_clue`.
    observed : array_like or pm.Data
        The lattice. If `offsets` are given, an axis of replicates may come first.
    offsets : array_like, optional
        One step for each kind of neighbour, which is taken both ways. The default is a step of
        1 along each axis: ``[(1, 0), (0, 1)]`` in the plane.
    border : {"given", "free", "wrap"}, default "given"
        Score only the sites that have all their neighbours; score all, with absent neighbours
        adding 0; or join opposite edges.

    Returns
    -------
    Clue
        With the scored sites in row-major order, and ``neighbours`` as for `conditional_clue`.

    Examples
    --------
    >>> def given(around):
    ...     above_and_below, left_and_right = around.sums
    ...     return pm.Normal.dist(0.3 * above_and_below + 0.1 * left_and_right, 1)
    >>> pmc.lattice_clue("yield", given, np.ones((5, 6)))
    Clue('yield', clues=12, replicates=1)
    """
    if border not in _BORDERS:
        raise ValueError(f"`border` is {border!r}. Choose one of {_BORDERS}.")
    steps = None if offsets is None else np.asarray(as_pandas(offsets))
    if steps is not None and not (steps.ndim == 2 and steps.dtype.kind in "iu" and steps.size):
        raise ValueError("`offsets` must list steps of whole numbers, such as [(1, 0), (0, 1)].")
    field = Field.read(name, observed, None if steps is None else steps.shape[1])
    steps = np.eye(len(field.grid), dtype=int) if steps is None else steps.astype(int)
    count, links = field.shape[1], []
    cells = np.indices(field.grid).reshape(len(field.grid), -1).T
    for step in steps:
        others = np.concatenate([cells + step, cells - step])
        inside = ((others >= 0) & (others < field.grid)).all(axis=1) | (border == "wrap")
        ends = np.tile(np.arange(count), 2), np.ravel_multi_index(others.T, field.grid, "wrap")
        links.append(_sparse(ends[0][inside], ends[1][inside], count))
    whole = np.all([kind.sum(axis=1) == 2 for kind in links], axis=0)
    return _build(field, dist, links, np.flatnonzero(whole) if border == "given" else None, cells)


def _sparse(rows: np.ndarray, columns: np.ndarray, count: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(count, count))


def _adjacency(neighbours: Any, field: Field) -> sparse.csr_array:
    count = field.shape[1]
    if not sparse.issparse(neighbours):
        first, second = field.pairs(neighbours).T
        return _sparse(np.r_[first, second], np.r_[second, first], count).sign()
    if neighbours.shape != (count, count) or not np.isfinite(neighbours.sum()):
        raise ValueError(f"A sparse `neighbours` must be finite, and of shape {(count, count)}.")
    return sparse.csr_array(neighbours, dtype=float)


def _build(
    field: Field,
    dist: Callable,
    links: list,
    scored: np.ndarray | None,
    cells: np.ndarray | None = None,
) -> Clue:
    scored = np.arange(field.shape[1]) if scored is None else scored
    if not scored.size or not links:
        raise ValueError(f"No site of clue {field.name!r} has all its neighbours. Check `border`.")
    touching: Any = sum(map(abs, links))
    if touching.diagonal().any():
        raise ValueError(f"A site of clue {field.name!r} is its own neighbour. Drop that link.")
    values = field.values[:, scored]
    if field.gaps.any():
        values = np.where((touching[scored] @ field.gaps.T).T > 0, np.nan, values)
    around = Neighbourhood(field, [kind[scored].tocoo() for kind in links], scored)
    clue = Clue(field.name, dist(around), values, clue_axis=1)
    clue.neighbours = np.transpose(
        sparse.triu((touching + touching.T)[scored][:, scored]).nonzero()
    )
    return field.labelled(clue, scored[:, None], None if cells is None else pd.DataFrame(cells))


def _summed(links: sparse.coo_array, values: pt.TensorVariable) -> pt.TensorVariable:
    if (fixed := fixed_value(values)) is not None:
        return pt.constant(np.ascontiguousarray((links.tocsr() @ fixed.T).T))
    total = pt.zeros((values.shape[0], links.shape[0]))
    return total[:, links.row].inc(links.data * values[:, links.col])
