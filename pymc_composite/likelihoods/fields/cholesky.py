"""Factor the covariance matrices of a block of conditioning sets, and solve with the factors.

The last axis of every array runs over the block's sets (its lanes), so that the processor treats
several at once. With K = LLᵀ, `lower` holds the entries of L below the diagonal, row after row, and
`inverse` holds 1 over its diagonal.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from pymc_composite._numerics.jit import vectorised
from pymc_composite.likelihoods.fields.neighbours import LANES

# A conditional variance below this share of the whole is mostly rounding error.
LEAST_SHARE = 1e-13


@intrinsic
def _subtract_products(
    typing: Any, total: Any, row: Any, a: Any, a_row: Any, b: Any, b_row: Any, count: Any
) -> tuple[Any, Callable]:
    """Do ``total[row] -= a[a_row + k] * b[b_row + k]`` for each k below `count`.

    The rows must have `LANES` columns. This keeps the sums in registers, whereas Numba's own loops
    keep them in memory and take twice as long.
    """
    matrix = numba.types.Array(numba.float64, 2, "C", readonly=True)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, starts = ir.VectorType(ir.DoubleType(), LANES), []
        row_at = partial(builder.gep, source_etype=vector)
        load = partial(builder.load, align=8, typ=vector)
        for array, first in zip(arguments[:6:2], arguments[1::2], strict=True):
            data = context.make_array(matrix)(context, builder, array).data
            starts.append(row_at(builder.bitcast(data, vector.as_pointer()), [first]))
        sums = cgutils.alloca_once_value(builder, load(starts[0]))
        with cgutils.for_range(builder, arguments[6]) as loop:
            factors = (load(row_at(x, [loop.index])) for x in starts[1:])
            product = builder.fmul(*factors, flags=["contract"])
            builder.store(builder.fsub(load(sums), product, flags=["contract"]), sums)
        builder.store(load(sums), starts[0], align=8)

    return numba.void(*[matrix, numba.intp] * 3, numba.intp), generate


@vectorised
def factor(
    by_pair: np.ndarray,
    variances: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
    lower: np.ndarray,
    inverse: np.ndarray,
    u: np.ndarray,
) -> np.ndarray:
    """Fill in L, and u = L⁻ᵀe for the last unit vector e. Flag the singular lanes."""
    size, is_singular = len(sets), np.zeros(LANES, dtype=np.bool_)
    pairs, covariances = entries.reshape(-1), lower.reshape(-1)
    for at in range(len(pairs)):
        covariances[at] = by_pair[np.uint32(pairs[at])] if pairs[at] >= 0 else 0.0
    for i in range(size):
        start = i * (i - 1) // 2
        for j in range(i):
            _subtract_products(lower, start + j, lower, start, lower, j * (j - 1) // 2, j)
            for x in range(LANES):
                lower[start + j, x] *= inverse[j, x]
        for x in range(LANES):
            u[i, x] = variances[np.uint32(sets[i, x])] if sets[i, x] >= 0 else 1.0
            inverse[i, x] = u[i, x]
        _subtract_products(inverse, i, lower, start, lower, start, i)
        for x in range(LANES):
            is_sound = inverse[i, x] > LEAST_SHARE * abs(u[i, x])
            is_singular[x] |= not is_sound
            inverse[i, x] = 1 / np.sqrt(inverse[i, x]) if is_sound else 0.0
    u[:] = 0.0
    u[size - 1] = 1.0
    _solve_transposed(lower, inverse, u, size)
    return is_singular


@vectorised
def solve_for_neighbours(lower: np.ndarray, inverse: np.ndarray, b: np.ndarray) -> None:
    """Solve the system of all but the last site in place, and set the last row of `b` to 0."""
    size = len(b) - 1
    for i in range(size):
        _subtract_products(b, i, lower, i * (i - 1) // 2, b, 0, i)
        for x in range(LANES):
            b[i, x] *= inverse[i, x]
    _solve_transposed(lower, inverse, b, size)
    b[size] = 0.0


@vectorised
def _solve_transposed(lower: np.ndarray, inverse: np.ndarray, b: np.ndarray, size: int) -> None:
    for i in range(size - 1, -1, -1):
        start = i * (i - 1) // 2
        for x in range(LANES):
            b[i, x] *= inverse[i, x]
        for k in range(i):
            _subtract_products(b, k, lower, start + k, b, i, 1)


@vectorised
def add_slopes(
    w: np.ndarray,
    u: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
    in_pairs: np.ndarray,
    in_variances: np.ndarray,
) -> None:
    """Add the slopes of a function whose gradient in K is the symmetric part of wuᵀ.

    Both sums begin with a spare element, which takes what belongs to no pair or cell.
    """
    slopes = np.zeros(entries.shape)
    for i in range(len(sets)):
        for x in range(LANES):
            in_variances[np.uint32(sets[i, x] + 1)] += w[i, x] * u[i, x]
        for j in range(i):
            _subtract_products(slopes, i * (i - 1) // 2 + j, w, i, u, j, 1)
            _subtract_products(slopes, i * (i - 1) // 2 + j, w, j, u, i, 1)
    pairs, negated = entries.reshape(-1), slopes.reshape(-1)
    for at in range(len(pairs)):
        in_pairs[np.uint32(pairs[at] + 1)] -= negated[at]
