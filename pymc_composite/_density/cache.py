"""The one cache in memory: derived graphs, compiled functions and quasi-random points."""

import threading
from collections.abc import Callable, Hashable

from cachetools import LRUCache

MAX_BYTES = 2**29
# About what a graph, or the machine code made from it, takes apart from its data.
_ENTRY_BYTES = 2**22

_entries: LRUCache = LRUCache(MAX_BYTES, getsizeof=lambda entry: entry[1])
# PyTensor's rewriting and linking are not safe in several threads at once.
_lock = threading.RLock()


def remembered[T](key: Hashable, make: Callable[[], T], nbytes: int = 0) -> T:
    """Give what `make` gave for this key before, or call it now. `nbytes` is the data it holds."""
    with _lock:
        entry = _entries.get(key) or (make(), _ENTRY_BYTES + nbytes)
        if entry[1] <= MAX_BYTES:
            _entries[key] = entry
        return entry[0]


def clear_caches() -> None:
    """Free the graphs, compiled functions and quasi-random points that are kept in memory.

    They take at most about 0.5 GB, and no result depends on them. The machine code on disk is
    PyTensor's, and the command ``pytensor-cache purge`` clears it.

    Examples
    --------
    >>> pmc.clear_caches()
    """
    with _lock:
        _entries.clear()
