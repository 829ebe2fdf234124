"""Turn standard normal values into a latent field that has nearly its posterior distribution.

The places are in the order of drawing. Under the prior, place i has the mean m = Σ_j b_j f_j over
its earlier neighbours j, and the variance d. These make up the prior's precision Q. The data add a
precision W at each place, and the log-likelihood has the slope g at some field f₀. The posterior of
δ = f - f₀ then has nearly the precision Q + W and the mean (Q + W)⁻¹(g - Qf₀).

Two sweeps solve that system approximately, as a Kalman smoother would solve it on a chain.

1. From the last place to the first, each hands what it knows to its neighbours. With E its own W
   plus all that it was handed, and k = 1/(1 + dE), it knows m with the precision kE. Neighbour j is
   handed the share b_j²/Σb² of kE(Σb)², which is the information on a shift of them all. So the
   early places, which carry the long range, learn of all the data around them. The slopes h are
   handed on in the same sweep.
2. From the first place to the last, δ = k(Σ_j b_j δ_j + dh) + √(kd) z.

The map from z to δ is linear, with the determinant Π√(kd), whatever f₀, g and W are. So those
decide only how quickly the sampler moves. With all three at 0 it draws from the prior.
"""

import numpy as np

from pymc_composite._numerics.jit import compiled

_TINY = 1e-12  # keeps the shares defined for a place whose neighbours all have no weight

# Sums over the neighbours may be reordered, which lets the processor do several terms at once.
_summing = compiled(nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})


@_summing
def swept(
    b: np.ndarray,
    d: np.ndarray,
    start: np.ndarray,
    slope: np.ndarray,
    precision: np.ndarray,
    z: np.ndarray,
    neighbours: np.ndarray,
) -> tuple:
    """Compute δ, E and h. A place that lacks a neighbour lists place 0 with no weight."""
    b, near, start = np.ascontiguousarray(b), np.ascontiguousarray(neighbours), start.copy()
    (count, width), known, h = b.shape, precision.copy(), slope.copy()
    for i in range(count - 1, -1, -1):
        mean, total, squares = 0.0, 0.0, _TINY
        for j in range(width):
            mean += b[i, j] * start[np.uint32(near[i, j])]
            total += b[i, j]
            squares += b[i, j] * b[i, j]
        pull, k = (start[i] - mean) / d[i], 1 / (1 + d[i] * known[i])
        h[i] -= pull
        handed, share = pull + k * h[i], k * known[i] * total * total / squares
        for j in range(width):
            other, weight = np.uint32(near[i, j]), b[i, j]
            h[other] += handed * weight
            known[other] += share * weight * weight
    move = np.zeros(count)
    for i in range(count):
        mean, k = 0.0, 1 / (1 + d[i] * known[i])
        for j in range(width):
            mean += b[i, j] * move[np.uint32(near[i, j])]
        move[i] = k * (mean + d[i] * h[i]) + np.sqrt(k * d[i]) * z[i]
    return move, known, h


@_summing
def sweep_gradients(
    b: np.ndarray,
    d: np.ndarray,
    start: np.ndarray,
    slope: np.ndarray,
    precision: np.ndarray,
    z: np.ndarray,
    neighbours: np.ndarray,
    move: np.ndarray,
    known: np.ndarray,
    h: np.ndarray,
    in_move: np.ndarray,
    in_known: np.ndarray,
) -> tuple:
    """Carry slopes in δ and E back through both sweeps, to all their arguments."""
    b, near = np.ascontiguousarray(b), np.ascontiguousarray(neighbours)
    start, move, in_move, in_known = start.copy(), move.copy(), in_move.copy(), in_known.copy()
    count, width = b.shape
    in_b, in_d, in_z = np.empty((count, width)), np.empty(count), np.empty(count)
    in_k, in_h, in_start = np.empty(count), np.empty(count), np.zeros(count)
    for i in range(count - 1, -1, -1):
        mean, k, own = 0.0, 1 / (1 + d[i] * known[i]), in_move[i]
        for j in range(width):
            other, weight = np.uint32(near[i, j]), b[i, j]
            mean += weight * move[other]
            in_b[i, j] = k * own * move[other]
            in_move[other] += k * own * weight
        sd = np.sqrt(k * d[i])
        half = z[i] / (2 * sd)
        in_k[i], in_d[i] = own * (mean + d[i] * (h[i] + half)), own * k * (h[i] + half)
        in_h[i], in_z[i] = own * k * d[i], own * sd
    for i in range(count):
        mean, total, squares, in_handed, in_share = 0.0, 0.0, _TINY, 0.0, 0.0
        for j in range(width):
            other, weight = np.uint32(near[i, j]), b[i, j]
            mean += weight * start[other]
            total += weight
            squares += weight * weight
            in_handed += weight * in_h[other]
            in_share += weight * weight * in_known[other]
        pull, k = (start[i] - mean) / d[i], 1 / (1 + d[i] * known[i])
        ratio, handed, own = total / squares, pull + k * h[i], k * known[i]
        in_h[i] += k * in_handed
        in_inverse = -k * k * (in_k[i] + h[i] * in_handed + in_share * known[i] * total * ratio)
        in_known[i] += in_share * k * total * ratio + in_inverse * d[i]
        in_pull = (in_handed - in_h[i]) / d[i]
        in_d[i] += in_inverse * known[i] - in_pull * pull
        in_start[i] += in_pull
        for j in range(width):
            other, weight = np.uint32(near[i, j]), b[i, j]
            by_share = total * weight * in_known[other] + in_share * (1 - ratio * weight)
            in_b[i, j] += handed * in_h[other] + 2 * own * ratio * by_share - in_pull * start[other]
            in_start[other] -= in_pull * weight
    return in_b, in_d, in_start, in_h, in_known, in_z


@_summing
def conditional_means(b: np.ndarray, values: np.ndarray, neighbours: np.ndarray) -> tuple:
    """Compute each place's mean m under the prior, given the `values` of its neighbours."""
    b, near, values = np.ascontiguousarray(b), np.ascontiguousarray(neighbours), values.copy()
    means = np.empty(len(values))
    for i in range(len(values)):
        mean = 0.0
        for j in range(b.shape[1]):
            mean += b[i, j] * values[np.uint32(near[i, j])]
        means[i] = mean
    return (means,)


@_summing
def mean_gradients(
    b: np.ndarray,
    values: np.ndarray,
    neighbours: np.ndarray,
    means: np.ndarray,
    in_means: np.ndarray,
) -> tuple:
    """Carry slopes in the means back to b and the values."""
    b, near, values = np.ascontiguousarray(b), np.ascontiguousarray(neighbours), values.copy()
    in_b, in_values = np.empty(b.shape), np.zeros(len(values))
    for i in range(len(values)):
        own = in_means[i]
        for j in range(b.shape[1]):
            other = np.uint32(near[i, j])
            in_b[i, j] = own * values[other]
            in_values[other] += own * b[i, j]
    return in_b, in_values
