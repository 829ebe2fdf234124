"""Powers of symmetric matrices that may be singular, or that noise has left indefinite."""

import numpy as np


def matrix_power(
    matrix: np.ndarray, power: float, lowest: float = 0.0, highest: float = np.inf
) -> np.ndarray:
    """Raise a matrix to a power, with its eigenvalues kept within limits."""
    values, axes = np.linalg.eigh(matrix)
    return (axes * np.clip(values, lowest, highest) ** power) @ axes.T


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """Give a triangular square root of the inverse, taking each eigenvalue to be positive."""
    lengths = np.sqrt(np.maximum(abs(np.diag(matrix)), 1e-8))
    values, axes = np.linalg.eigh(matrix / np.outer(lengths, lengths))
    root = axes / np.sqrt(np.maximum(abs(values), 1e-12)) / lengths[:, None]
    return np.linalg.qr(root.T, mode="r").T


def pseudo_inverse(matrix: np.ndarray) -> np.ndarray:
    """Invert a matrix within the span where it is positive, whatever the units of its rows."""
    lengths = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), np.inf))
    scale = np.outer(lengths, lengths)
    return np.linalg.pinv(matrix / scale, 1e-10, hermitian=True) / scale
