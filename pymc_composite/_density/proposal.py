"""Fit a normal proposal to draws, shrinking the correlations that they cannot pin down."""

import numpy as np

_SHRINKAGES = np.array([1e-9, 1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0])


def fit_normal(points: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and a lower Cholesky factor.

    Correlations are shrunk toward those of the factor `basis`, by as much as best predicts one
    half of the points from the other.
    """
    mean = points.mean(axis=0)
    white = np.linalg.solve(basis, (points - mean).T).T
    scale = white.std(axis=0, ddof=1)
    if not (scale > 0).all():
        raise ValueError("A parameter never moves in the draws. Check the sampler's run.")
    white /= scale
    first, second = np.array_split(white, 2)
    shrinkage = _SHRINKAGES[np.argmin(_losses(first, second) + _losses(second, first))]
    correlation = (1 - shrinkage) * _second_moment(white) + shrinkage * np.eye(len(mean))
    return mean, basis @ (scale[:, None] * np.linalg.cholesky(correlation))


def _losses(fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(_second_moment(fitted))
    shrunk = np.outer(1 - _SHRINKAGES, np.maximum(variances, 0)) + _SHRINKAGES[:, None]
    return (np.log(shrunk) + ((held_out @ axes) ** 2).mean(axis=0) / shrunk).sum(axis=1)


def _second_moment(points: np.ndarray) -> np.ndarray:
    return points.T @ points / len(points)
