"""Decorators that compile the library's own loops with Numba.

`numba.njit(cache=True)` raises an error at import if it has no folder to write to, as in a
read-only container. These decorators then compile without the cache.
"""

from collections.abc import Callable
from typing import Any

import numba


def compiled(**options: Any) -> Callable[[Callable], Any]:
    """Make a `numba.njit` decorator that caches on disk, if there is a folder to write to."""

    def decorate(function: Callable) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # a read-only install, and no writable home
            return numba.njit(**options)(function)

    return decorate


# For loops of plain arithmetic, and for the functions of single numbers that they call.
vectorised = compiled(nogil=True, error_model="numpy", fastmath={"contract"})
inlined = compiled(inline="always", error_model="numpy")
