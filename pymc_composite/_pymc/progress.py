"""One bar for work that comes in stages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
