"""Check that an array fits in memory before it is allocated.

An operating system that overcommits memory lets the allocation succeed and kills the process later.
A MemoryError with a remedy is more useful.
"""

import math
from collections.abc import Sequence

import psutil

_ALWAYS_FITS = 2**26  # bytes; smaller arrays are not checked


def require_memory(shape: Sequence[int], what: str, remedy: str, copies: int = 1) -> None:
    """Raise a MemoryError if `copies` float64 arrays of this `shape` exceed the free memory."""
    needed = 8 * copies * math.prod(map(int, shape))
    if needed > _ALWAYS_FITS and needed > (free := free_memory()):
        raise MemoryError(
            f"{what}, of shape {tuple(map(int, shape))}, would take {needed / 2**30:,.1f} GiB of "
            f"memory, and {free / 2**30:,.1f} GiB are free. {remedy}"
        )


def free_memory() -> int:
    """Measure the available memory in bytes, swap included."""
    return psutil.virtual_memory().available + psutil.swap_memory().free
