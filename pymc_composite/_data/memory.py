"""Refuse an array that the machine cannot hold, before the system kills the process for it."""

import math
from collections.abc import Sequence

import psutil

_ALWAYS_FITS = 2**26  # bytes, too few to be worth asking the system about


def require_memory(shape: Sequence[int], what: str, remedy: str, copies: int = 1) -> None:
    """Refuse to make `copies` arrays of floats of this `shape` if they exceed the free memory."""
    needed = 8 * copies * math.prod(map(int, shape))
    if needed > _ALWAYS_FITS and needed > (free := free_memory()):
        raise MemoryError(
            f"{what}, of shape {tuple(map(int, shape))}, would take {needed / 2**30:,.1f} GiB of "
            f"memory, and {free / 2**30:,.1f} GiB are free. {remedy}"
        )


def free_memory() -> int:
    """Give the bytes that can still be had, swap included."""
    return psutil.virtual_memory().available + psutil.swap_memory().free
