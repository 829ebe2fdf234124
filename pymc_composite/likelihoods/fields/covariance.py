"""Evaluate a stationary `pm.gp.cov` kernel as a function of the lag between two sites.

PyMC's kernels return the matrix for all pairs of sites, but a nearest-neighbour field needs only
k(x - x') for the pairs that share a conditioning set. Sums, products and powers of kernels are
taken apart for that, which also shows each axis's length scale and whether the kernel is
stationary.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov as kernels

from pymc_composite._data.places import sphere_axes
from pymc_composite._pymc.symbolic import as_tensor, current_shape, values_near_start
from pymc_composite._pymc.upstream import kernel_factors

_NOT_STATIONARY = kernels.Linear | kernels.Coregion | kernels.Gibbs | kernels.ScaledCov
_STATIONARY = (kernels.Constant, kernels.WhiteNoise, kernels.Periodic, kernels.Circular)
_PERIODIC = kernels.Periodic | kernels.Circular | kernels.WrappedPeriodic
_PROBES, _LADDER_STEP = 32, 0.25


def at_lags(cov: Any, lags: pt.TensorVariable, *, with_noise: bool = False) -> pt.TensorVariable:
    """Compute the covariance at each column of `lags`. White noise counts only `with_noise`."""
    if not isinstance(cov, kernels.BaseCovariance):
        return as_tensor(cov).reshape(())
    if isinstance(cov, kernels.Exponentiated):
        return at_lags(cov.kernel, lags, with_noise=with_noise) ** cov.power
    if parts := _parts(cov, np.arange(lags.type.shape[0])):
        combine = pt.add if isinstance(cov, kernels.Add) else pt.mul
        own = [lags if len(axes) == lags.type.shape[0] else lags[axes] for _, axes in parts]
        return combine(
            *(at_lags(k, x, with_noise=with_noise) for (k, _), x in zip(parts, own, strict=True))
        )
    if _depends_on_distance(cov):
        # The squared lags are constants, which PyTensor works out once.
        squares, rates = [lags[axis] ** 2 for axis in cov.active_dims], cov.ls.ravel() ** -2.0
        if current_shape(rates) == (1,):
            return cov.full_from_distance(pt.add(*squares) * rates[0], squared=True)
        return cov.full_from_distance(
            pt.add(*(x * rates[i] for i, x in enumerate(squares))), squared=True
        )
    return cov(lags.T, None if with_noise else np.zeros((1, lags.type.shape[0])))[:, 0]


def white_noise(cov: Any, axes: int) -> pt.TensorVariable:
    """Compute the part of the variance that two readings at one place do not share."""
    none = pt.constant(np.zeros((axes, 1)))
    return at_lags(cov, none, with_noise=True)[0] - at_lags(cov, none)[0]


def axis_scales(cov: Any, points: np.ndarray) -> pt.TensorVariable:
    """Compute 1 over the length scale, for each part of the kernel and each axis.

    With each axis multiplied by its largest, the nearest sites are the most correlated.
    """
    rows = []
    for kernel, axes in _leaves(cov, np.arange(points.shape[1])):
        if isinstance(kernel, kernels.Covariance):
            own = axes[kernel.active_dims]
            if _depends_on_distance(kernel):
                length = abs(kernel.ls.ravel())
            elif isinstance(kernel, _PERIODIC):
                length = np.ptp(points[:, own], axis=0).max() or 1
            else:
                length = _measured_lengths(kernel, points[:, axes])
            rows.append(pt.zeros(points.shape[1])[own].set(1 / length))
    return pt.stack(rows) if rows else pt.zeros((1, points.shape[1]))


def axes_in_use(cov: Any, count: int) -> np.ndarray:
    """List the axes that any part of the kernel reads."""
    return np.unique(np.concatenate([np.empty(0, dtype=int), *_active_axes(cov, count)]))


def _active_axes(cov: Any, count: int) -> list[np.ndarray]:
    leaves = _leaves(cov, np.arange(count))
    return [axes[k.active_dims] for k, axes in leaves if isinstance(k, kernels.Covariance)]


def _measured_lengths(kernel: Any, points: np.ndarray) -> pt.TensorVariable:
    """Integrate the correlation along each axis over the log of the lag, which gives log length."""
    extents = np.ptp(points, axis=0)
    extents = extents[extents > 0] if extents.any() else np.ones(1)
    logs = np.arange(np.log(extents.min()) - 15, np.log(extents.max()) + 7, _LADDER_STEP)
    steps = (
        np.eye(points.shape[1])[kernel.active_dims, None] * np.exp(np.r_[-np.inf, logs])[:, None]
    )
    values = at_lags(kernel, pt.constant(steps.reshape(-1, points.shape[1]).T))
    values = values.reshape(steps.shape[:2])
    return pt.exp(logs[0] + _LADDER_STEP * (values[:, 1:] / values[:, :1]).sum(axis=1))


def require_stationary(cov: Any, points: np.ndarray, what: str) -> None:
    """Refuse a kernel that does not fit the sites, or that depends on more than the lag."""
    if not isinstance(cov, kernels.BaseCovariance):
        raise TypeError(f"{what} must be a kernel, such as `s**2 * pm.gp.cov.Matern32(2, ls)`.")
    globe = set(sphere_axes(points))
    if getattr(cov, "input_dim", points.shape[1]) != points.shape[1]:
        raise ValueError(
            f"{what} has `input_dim={cov.input_dim}`, but the `locations` have {points.shape[1]} "
            f"coordinates each{', with three from `pmc.sphere`' if globe else ''}. Make them agree."
        )
    if any(0 < len(globe & set(own)) < 3 for own in _active_axes(cov, points.shape[1])):
        raise ValueError(
            f"{what} reads only some of the three axes that `pmc.sphere` gives. Put all of "
            f"{sorted(globe)} in its `active_dims`."
        )
    for kernel, axes in _leaves(cov, np.arange(points.shape[1])):
        if not isinstance(kernel, kernels.BaseCovariance):
            if np.prod(shape := current_shape(as_tensor(kernel))) != 1:
                raise ValueError(
                    f"{what} holds an array of shape {shape}. Multiply and add kernels by scalars "
                    "only. Variances that differ by site go in `nugget`, or for a latent field in "
                    "`dist`."
                )
        elif _depends_on_distance(kernel):
            if (count := np.prod(current_shape(kernel.ls))) not in (1, len(kernel.active_dims)):
                raise ValueError(
                    f"{what} has {count} length scales for {len(kernel.active_dims)} axes. Give "
                    "one, or one for each axis."
                )
        elif type(kernel) not in _STATIONARY and not _seems_stationary(kernel, points[:, axes]):
            raise ValueError(
                f"{what} holds a {type(kernel).__name__} kernel, which is not stationary: it "
                "depends on where two sites lie, and not on their lag alone. Put a trend in `mu`. "
                "For longitude and latitude, pass `pmc.sphere(longitude, latitude)`."
            )


def _seems_stationary(kernel: Any, points: np.ndarray) -> bool:
    if isinstance(kernel, _NOT_STATIONARY):
        return False
    # Lags of every size, since a kernel may vanish at the distances between most sites.
    one, other = points[np.random.default_rng(0).integers(len(points), size=(2, _PROBES))]
    other = one + (other - one) * 0.7 ** np.arange(_PROBES)[:, None]
    moved = [kernel(sign * (one - other), 0 * one[:1])[:, 0] for sign in (1, -1)]
    values = values_near_start(pt.stack([pt.diag(kernel(one, other)), *moved]))
    return len(values) > 0 and np.allclose(values[:, :1], values, 0, 1e-4 * abs(values).max())


def _depends_on_distance(kernel: Any) -> bool:
    """Tell whether `kernel` is a function of the scaled Euclidean distance, as PyMC has it."""
    return isinstance(kernel, kernels.Stationary) and all(
        getattr(type(kernel), name) is getattr(kernels.Stationary, name)
        for name in ("__call__", "full", "square_dist")
    )


def _parts(cov: Any, axes: np.ndarray) -> list[tuple[Any, np.ndarray]]:
    """List the kernels that `cov` combines, each with the axes that it receives."""
    if isinstance(cov, kernels.Kron):
        return list(
            zip(kernel_factors(cov), np.split(axes, np.cumsum(cov.input_dims)), strict=False)
        )
    if isinstance(cov, kernels.Add | kernels.Prod):
        return [(factor, axes) for factor in kernel_factors(cov)]
    return [(cov.kernel, axes)] if isinstance(cov, kernels.Exponentiated) else []


def _leaves(cov: Any, axes: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    parts = _parts(cov, axes)
    yield from (leaf for part in parts for leaf in _leaves(*part)) if parts else [(cov, axes)]
