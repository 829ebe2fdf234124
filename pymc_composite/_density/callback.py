"""A compiled density as a C function of whitened coordinates, which NUTS calls without Python."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types

from pymc_composite._density.cache import remembered
from pymc_composite._density.kernel import Kernel
from pymc_composite._pymc.upstream import AT_WALL, FAULTY, array_table, table_reader

_DOUBLES = types.CPointer(types.float64)


def whitened_callback(
    kernel: Kernel, centre: np.ndarray, factor: np.ndarray, arguments: Sequence[np.ndarray]
) -> tuple[Any, np.ndarray, tuple]:
    """Give the C function, the table through which it reads its arrays, and those arrays.

    `factor` is lower triangular, or else a column that holds its diagonal. The caller keeps the
    arrays alive while the table is in use.
    """
    function, data = kernel.numba_form
    position = np.empty(len(centre))
    arrays = (centre, np.ascontiguousarray(factor), position), (*data, position, *arguments)
    kind = numba.typeof(arrays)
    callback = remembered((function, kind), lambda: _compiled(function, kind))
    return callback, array_table([*arrays[0], *arrays[1]]), arrays


@cache
def copy_callback() -> Any:
    """Give the C function that stores a draw as it is."""

    @numba.cfunc(types.int64(types.int64, types.int64, _DOUBLES, _DOUBLES, types.voidptr))
    def copy(size: int, stored_size: int, draw: Any, stored: Any, table: Any) -> int:
        for i in range(size):
            stored[i] = draw[i]
        return 0

    return copy


def _compiled(function: Callable, kind: Any) -> Any:
    arrays_in = table_reader(kind)

    @numba.cfunc(types.int64(types.int64, _DOUBLES, _DOUBLES, _DOUBLES, types.voidptr))
    def log_density(size: int, z: Any, gradient: Any, value: Any, table: Any) -> int:
        (centre, factor, position), arguments = arrays_in(table)
        width = factor.shape[1]
        for i in range(size):
            position[i], gradient[i] = centre[i], 0.0
            first = max(i + 1 - width, 0)
            for j in range(first, i + 1):
                position[i] += factor[i, j - first] * z[j]
        try:
            height, slope = function(*arguments)
        except Exception:
            return FAULTY
        value[0] = total = height[()]
        for i in range(size):
            total += slope[i]
            first = max(i + 1 - width, 0)
            for j in range(first, i + 1):
                gradient[j] += factor[i, j - first] * slope[i]
        return AT_WALL if value[0] == -np.inf else 0 if abs(total) < np.inf else FAULTY

    return log_density
