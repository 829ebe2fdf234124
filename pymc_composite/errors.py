"""The library's warning class, and helpers for writing its warnings and errors.

Bad input raises one of Python's own exceptions. A result that was computed but may be wrong issues
a `CompositeWarning`, so that users can filter those, or turn them into errors, by one class.
"""

import os
import warnings
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any


class CompositeWarning(UserWarning):
    """A result is doubtful, or a model will be needlessly slow.

    The message gives the value, the threshold and the remedy.

    Examples
    --------
    Turn doubts into errors in a pipeline:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", pmc.CompositeWarning)
    """


def warn(message: str) -> None:
    """Issue a `CompositeWarning` that points at the user's own line."""
    package = str(Path(__file__).parent) + os.sep
    warnings.warn(message, CompositeWarning, skip_file_prefixes=(package,))


def require_count(value: Any, name: str, floor: int) -> None:
    """Refuse anything but a whole number, `floor` or more."""
    if not isinstance(value, Integral) or int(value) < floor:
        raise ValueError(f"`{name}` is {value!r}. Give a whole number, {floor} or more.")


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Quote `items` for a message, cutting a long list short."""
    quoted = [repr(getattr(item, "item", lambda item=item: item)()) for item in items]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def describe_error(error: BaseException) -> str:
    """Format an exception's type and message on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
