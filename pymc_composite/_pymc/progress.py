"""Show the progress of a long computation, and let the user interrupt it.

Work that comes in stages reports to a `Report` function, and `staged_progress` shows those reports
on one of PyMC's progress bars. `interruptible` makes sure that Ctrl-C arrives as
`KeyboardInterrupt`, even if Numba's compiler would turn it into another error or lose it.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from pymc.progress_bar import create_simple_progress

# Takes the name of the stage, and the share of it that is done.
type Report = Callable[[str, float], None]


def silent(stage: str, done: float) -> None:
    """Report nothing."""


def relabelled(report: Report, stage: str) -> Report:
    """Report all that follows as one stage."""
    return silent if report is silent else lambda _, done: report(stage, done)


@contextmanager
def staged_progress(shown: bool) -> Iterator[Report]:
    """Show a bar for as long as the block runs."""
    progress = create_simple_progress(shown)
    with progress:
        task = progress.add_task("Compiling", total=100)

        def report(stage: str, done: float) -> None:
            progress.update(task, description=stage, completed=100 * done)

        yield report
        report("Done", 1.0)


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `KeyboardInterrupt` if the block was interrupted, even if that was caught inside.

    Numba reports an interrupt as the cause of a `SystemError`, and Python drops one that lands in a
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
