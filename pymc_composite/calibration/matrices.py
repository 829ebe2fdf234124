"""Powers and inverses of symmetric matrices that are singular, or indefinite through noise.

Hessians that are measured by differences are often a little of both, so a Cholesky factor would
fail. These functions work on the eigenvalues instead.
"""

import numpy as np


def matrix_power(
    matrix: np.ndarray, power: float, lowest: float = 0.0, highest: float = np.inf
) -> np.ndarray:
    """Raise a matrix, or each of a stack, to a power, after clipping its eigenvalues."""
    values, axes = np.linalg.eigh(matrix)
    return (axes * np.clip(values, lowest, highest)[..., None, :] ** power) @ axes.mT


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """Compute a lower triangular square root of the inverse, with each eigenvalue made positive."""
    lengths = np.sqrt(np.maximum(abs(np.diag(matrix)), 1e-8))
    values, axes = np.linalg.eigh(matrix / np.outer(lengths, lengths))
    root = axes / np.sqrt(np.maximum(abs(values), 1e-12)) / lengths[:, None]
    return np.linalg.qr(root.T, mode="r").T


def pseudo_inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a matrix within the span where it is positive, whatever the units of its rows."""
    lengths = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), np.inf))
    scale = np.outer(lengths, lengths)
    return np.linalg.pinv(matrix / scale, 1e-10, hermitian=True) / scale


def quadratic_forms(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Compute c M cᵀ for each row c."""
    return ((rows @ matrix) * rows).sum(axis=1)
