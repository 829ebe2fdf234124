"""Each cluster's rows of a sparse design, as small dense blocks that are handled in batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pymc_composite._support.rows import membership

_CELLS_AT_ONCE = 2 * 10**6
# A direction is a cluster's own if that holds this share of its information.
_OWN = 1 - 1e-4


@dataclass(frozen=True)
class _Batch:
    """Clusters of about one size, padded with zeros, each with only the columns it touches."""

    clusters: np.ndarray
    rows: np.ndarray  # (cluster, row), with -1 for padding
    columns: np.ndarray  # (cluster, column), likewise
    values: np.ndarray  # (cluster, row, column)

    def reduced(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the fewest rows and residuals that have the same sums of products."""
        residuals = np.where(self.rows < 0, 0, residuals[self.rows])
        if self.values.shape[1] <= self.values.shape[2]:
            return self.values, residuals
        turn, upper = np.linalg.qr(self.values)
        return upper, np.einsum("cri,cr->ci", turn, residuals)

    def part_of(self, matrix: np.ndarray) -> np.ndarray:
        """Give each cluster's rows and columns of a matrix over all the columns."""
        return matrix[self.columns[:, :, None], self.columns[:, None, :]]


def own_directions(
    design: sparse.csr_array, clusters: np.ndarray, inverse: np.ndarray
) -> sparse.csc_array:
    """Give orthonormal combinations of the columns that each lie within one cluster's rows.

    `inverse` is that of the design's Gram matrix.
    """
    found = [sparse.csc_array((len(clusters), 0))]
    for batch in _batches(design, clusters):
        roots, _ = batch.reduced(np.zeros(len(clusters)))
        pulled = batch.part_of(inverse) @ roots.mT
        shares, axes = np.linalg.eigh(roots @ pulled)
        at, axis = np.nonzero(shares > _OWN)
        vectors = (batch.values @ (pulled @ axes))[at, :, axis] if at.size else np.empty((0, 1))
        which, row = np.nonzero(vectors)
        entries = vectors[which, row], (batch.rows[at[which], row], which)
        found.append(sparse.csc_array(entries, (len(clusters), len(at))))
    return sparse.hstack(found, format="csc")


def corrected_scores(
    design: sparse.csr_array,
    clusters: np.ndarray,
    residuals: np.ndarray,
    covariance: np.ndarray,
    power: float,
) -> sparse.csr_array:
    """Give each cluster's score, corrected for its leverage under the posterior `covariance`."""
    shape = clusters.max() + 1, design.shape[1]
    scores = sparse.csr_array(shape)
    for batch in _batches(design, clusters):
        roots, own = batch.reduced(residuals)
        shares, axes = np.linalg.eigh(roots @ batch.part_of(covariance) @ roots.mT)
        gains = np.where(shares < _OWN, np.clip(1 - shares, 1 - _OWN, 1) ** power, 0)
        corrected = (roots.mT @ axes @ (gains[..., None] * (axes.mT @ own[..., None])))[..., 0]
        at, column = np.nonzero(batch.columns >= 0)
        scores += sparse.csr_array(
            (corrected[at, column], (batch.clusters[at], batch.columns[at, column])), shape
        )
    return scores


def _batches(design: sparse.csr_array, clusters: np.ndarray) -> Iterator[_Batch]:
    member = membership(clusters)
    touched = member @ abs(design)
    touched.sort_indices()
    heights, widths = np.diff(member.indptr), np.diff(touched.indptr)
    classes = np.ceil(2 * np.log2(np.maximum([heights, widths], 1))) * [[100], [1]]
    for size in np.unique(classes.sum(axis=0)[widths > 0]):
        alike = np.flatnonzero((classes.sum(axis=0) == size) & (widths > 0))
        height, width = heights[alike].max(), widths[alike].max()
        count = max(_CELLS_AT_ONCE // (width * max(height, width)), 1)
        for chosen in np.split(alike, range(count, len(alike), count)):
            rows, columns = _padded(member, chosen, height), _padded(touched, chosen, width)
            at, row = np.nonzero(rows >= 0)
            entries = design[rows[at, row]].tocoo()
            # Columns are sorted within each cluster, so one search places them all.
            keys = np.arange(len(chosen))[:, None] * (design.shape[1] + 1) + columns % (
                design.shape[1] + 1
            )
            wanted = at[entries.row] * (design.shape[1] + 1) + entries.col
            values = np.zeros((len(chosen), height, width))
            values[
                at[entries.row], row[entries.row], np.searchsorted(keys.ravel(), wanted) % width
            ] = entries.data
            yield _Batch(chosen, rows, columns, values)


def _padded(matrix: sparse.csr_array, rows: np.ndarray, width: int) -> np.ndarray:
    """List the columns at which each of `rows` has entries."""
    at = matrix.indptr[rows, None] + np.arange(width)
    inside = at < matrix.indptr[rows + 1, None]
    return np.where(inside, matrix.indices[np.where(inside, at, 0)], -1).astype(np.int64)
