"""J over H in every direction that the predictors can move in, estimated in three parts.

- *Own* directions, which one cluster alone informs. Its score there is only the prior's pull, so
  they keep J = H.
- A *full* block, for the constant and for the small variables: fixed effects, and scales such as σ.
- The *rest*, for which the clusters are too few to give more than a diagonal.

Directions are combinations of the design's columns, and are orthonormal under H.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse, special

from pymc_composite._support.rows import membership
from pymc_composite.calibration.leverage import AMPLE_DF, Leverage, rough_df
from pymc_composite.calibration.penalised.blocks import corrected_scores, own_directions
from pymc_composite.calibration.penalised.design import Design
from pymc_composite.calibration.penalised.expansion import Expansion

# Each direction with a J of its own costs the sampler two passes over the data.
_MAX_FULL, _MAX_DIAGONAL, _MAX_CELLS = 60, 60, 3 * 10**7
_WORTH_OWN_ENTRY = 0.1  # in logs, from the common value
_NEGLIGIBLE = 1e-10


@dataclass(frozen=True)
class Directions:
    """J is `common` in all directions but the `own` and the `special`."""

    gram: np.ndarray  # H
    inverse: np.ndarray  # of that, within its span
    own: sparse.csc_array  # (row of the expansion, direction)
    own_columns: np.ndarray  # (column, direction)
    special: np.ndarray  # (column, direction)
    ratios: np.ndarray  # J along each special direction
    common: float
    rest_count: int
    fixed: list[str]  # the variables of the full block
    full_count: int  # they span the first of the special directions

    @classmethod
    def of(
        cls,
        expansion: Expansion,
        design: Design,
        spans: dict[str, np.ndarray],
        hierarchical: set[str],
        pilot_power: float,
        correction: float,
    ) -> Self:
        """Estimate J. `correction` is the power of one less the leverage that scores are given."""
        rows, clusters = design.rows, expansion.clusters
        gram = gram_of(rows)
        basis = _inverse_root(gram)
        inverse, to_basis = basis @ basis.T, basis.T @ gram
        own = own_directions(rows, clusters, inverse)
        own_axes = basis.T @ (rows.T @ own).toarray()

        fixed = _small_variables(rows, clusters, spans, hierarchical)
        columns = [j for name in fixed for j in spans[name]]
        wanted = np.hstack([to_basis[:, columns], basis.T @ _constants(expansion, rows, basis)])
        axes, lengths, _ = np.linalg.svd(wanted - own_axes @ (own_axes.T @ wanted), False)
        full_axes = axes[:, lengths > 1e-3]
        full = basis @ full_axes

        root = _inverse_root(gram + design.precision / pilot_power)
        covariance = root @ root.T
        # A fixed effect's prior may be far off, and its pull is no part of the scores' spread.
        residuals = expansion.residuals - rows @ (full @ (full.T @ (rows.T @ expansion.residuals)))
        scores = corrected_scores(rows, clusters, residuals, covariance, correction)
        full, full_ratios = _full_block(full, columns, scores, rows, clusters)

        others = linalg.null_space(np.hstack([own_axes, full_axes]).T, rcond=1e-2)
        # The data's share of the posterior precision, which orders a spline's from smooth to rough.
        shares, axes = np.linalg.eigh(gram_of(root.T @ to_basis.T @ others))
        rest, shares = basis @ others @ axes[:, ::-1], np.maximum(shares[::-1], 1e-12)
        count = min(len(shares), _MAX_DIAGONAL, _MAX_CELLS // len(expansion.centre))
        raw = ((gram_of(scores) @ rest) * rest).sum(axis=0)
        if not len(shares):
            common = 1.0 if own.shape[1] or not full_ratios.size else full_ratios.mean()
        else:
            common = np.average(raw, weights=shares)
        df = rough_df(cluster_shares(rows, clusters, rest[:, :count]))
        ratios = _shrunk(raw[:count], df, shares[:count], common)
        if len(shares) > 2 * count and shares[count:].sum() > count / 2:
            common = np.average(raw[count:], weights=shares[count:])
        apart = np.flatnonzero(
            (abs(np.log(ratios / common)) > _WORTH_OWN_ENTRY) & (shares[:count] > 0.01)
        )
        special = np.hstack([full, rest[:, apart]])
        all_ratios = np.concatenate([full_ratios, ratios[apart]])
        return cls(
            gram,
            inverse,
            own,
            basis @ own_axes,
            special,
            all_ratios,
            float(common),
            len(shares),
            fixed,
            full.shape[1],
        )

    @property
    def power(self) -> float:
        """The power of the likelihood that leaves least to be stretched."""
        return 1.0 if self.own.shape[1] >= max(self.rest_count, 1) else 1 / self.common

    @property
    def own_shares(self) -> np.ndarray:
        """How much of each column lies in own directions."""
        return ((self.gram @ self.own_columns) ** 2).sum(axis=1)

    def adjusted_information(self) -> np.ndarray:
        """Give H J⁻¹ H."""
        own, special = self.gram @ self.own_columns, self.gram @ self.special
        information = self.gram / self.common + (1 - 1 / self.common) * own @ own.T
        return information + (special * (1 / self.ratios - 1 / self.common)) @ special.T


def gram_of(matrix: Any) -> Any:
    """Give the sums of products of the columns, by whichever kind of product is quicker."""
    if not sparse.issparse(matrix):
        return matrix.T @ matrix
    if matrix.nnz < 0.1 * np.prod(matrix.shape):
        return (matrix.T @ matrix).toarray()
    starts = range(0, matrix.shape[0], step := max(2**22 // matrix.shape[1], 1))
    return sum(gram_of(matrix[at : at + step].toarray()) for at in starts)


def cluster_shares(
    rows: sparse.csr_array, clusters: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Give each cluster's information along each column of `directions`."""
    member = membership(clusters)
    shares = [member @ (rows @ direction) ** 2 for direction in directions.T]
    return np.reshape(shares, (-1, member.shape[0])).T


def inverse_of(matrix: np.ndarray) -> np.ndarray:
    """Invert a matrix within the span where it is positive."""
    root = _inverse_root(matrix)
    return root @ root.T


def _inverse_root(matrix: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), np.inf))
    values, axes = np.linalg.eigh(matrix / np.outer(lengths, lengths))
    kept = values > _NEGLIGIBLE * values[-1]
    return axes[:, kept] / np.sqrt(values[kept]) / lengths[:, None]


def _small_variables(
    rows: sparse.csr_array,
    clusters: np.ndarray,
    spans: dict[str, np.ndarray],
    hierarchical: set[str],
) -> list[str]:
    """Choose as many variables as the clusters can give a full J for, the smallest first."""
    touched = membership(clusters) @ abs(rows) > 0
    counts, total = touched.sum(axis=0), (touched.sum(axis=1) > 0).sum()
    chosen, room = [], min(max(total // 2, 2), _MAX_FULL)
    for name, span in sorted(
        spans.items(), key=lambda item: (item[0] in hierarchical, len(item[1]))
    ):
        is_widely_seen = np.median(counts[span]) >= min(AMPLE_DF, total / 2)
        if (
            counts[span].any()
            and len(span) <= room
            and (is_widely_seen or name not in hierarchical)
        ):
            chosen.append(name)
            room -= len(span)
    return chosen


def _constants(expansion: Expansion, rows: sparse.csr_array, basis: np.ndarray) -> np.ndarray:
    """Give the score of a common shift of each predictor, if the parameters can make one."""
    shifts = expansion.roots @ membership(np.repeat(range(len(expansion.sizes)), expansion.sizes)).T
    lengths = np.sqrt(shifts.power(2).sum(axis=0))
    products = (rows.T @ shifts).toarray() / np.where(lengths > 0, lengths, np.inf)
    return products[:, np.linalg.norm(basis.T @ products, axis=0) > 0.95]


def _full_block(
    directions: np.ndarray,
    columns: list[int],
    scores: sparse.csr_array,
    rows: sparse.csr_array,
    clusters: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Turn the `directions` to the axes of their J, widened for few clusters, and give it."""
    size, matrix = directions.shape[1], gram_of(scores @ directions)
    is_affordable = scores.shape[0] * size**2 < _MAX_CELLS
    if (
        size
        and is_affordable
        and rough_df(cluster_shares(rows, clusters, directions)).min() < 5 * AMPLE_DF
    ):
        member, along = membership(clusters), rows @ directions
        hessians = np.stack([member @ (along * column[:, None]) for column in along.T], axis=1)
        contrasts = directions[columns] * (abs(directions[columns]) > 1e-6)
        matrix = Leverage.of(hessians).widened(matrix, contrasts)
    ratios, axes = np.linalg.eigh(matrix)
    return directions @ axes, ratios


def _shrunk(raw: np.ndarray, df: np.ndarray, weights: np.ndarray, common: float) -> np.ndarray:
    """Shrink each estimate toward the common value, in logs, by its own noise."""
    if not raw.size:
        return raw
    logs = np.log(np.maximum(raw / common, 1e-6)) - special.digamma(df / 2) + np.log(df / 2)
    noise = special.polygamma(1, df / 2)
    centre = np.average(logs, weights=weights / noise)
    excess = np.average((logs - centre) ** 2 - noise, weights=weights / noise**2)
    # Less its standard error, so that chance alone does not set the directions apart.
    between = max(
        excess - np.sqrt(2 * ((weights / noise) ** 2).sum()) / (weights / noise**2).sum(), 0
    )
    trust = between / (between + noise)
    return common * np.exp(trust * (logs + noise / 2) + (1 - trust) * centre * (between > 0))
