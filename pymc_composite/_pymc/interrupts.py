"""Let Ctrl-C through code that would turn it into another error, or swallow it."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interruptible() -> Iterator[None]:
    """End the block in `KeyboardInterrupt` if there was one inside it, whatever became of it.

    Numba reports one as the cause of a `SystemError`, and Python drops one that lands in a
    callback of the compiler. Use this inside any `except Exception` that lets the work go on.
    """
    earlier = sys.exception()
    with _noting_interrupts() as noted:
        try:
            yield
        except Exception as error:
            if noted or _stems_from_interrupt(error, earlier):
                raise KeyboardInterrupt from None
            raise
    if noted:
        raise KeyboardInterrupt


@contextmanager
def _noting_interrupts() -> Iterator[list[int]]:
    noted: list[int] = []
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield noted
        return

    def note(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except KeyboardInterrupt:
            noted.append(number)
            raise

    signal.signal(signal.SIGINT, note)
    try:
        yield noted
    finally:
        signal.signal(signal.SIGINT, handler)


def _stems_from_interrupt(error: BaseException | None, earlier: BaseException | None) -> bool:
    """Follow the causes, but not into an `earlier` error that the caller was handling."""
    seen = {id(earlier)}
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
