"""Run many integrals, in this process or on a `concurrent.futures` executor.

Every integral takes its random numbers from the seed in its settings, and runs with one BLAS
thread. So the results do not depend on the number of workers, or on the order in which they
finish. An integral that fails is reported as a `Failure`, and the others go on.

Local workers are a loky process pool. Unlike the standard library's, it does not run the user's
script again, and it can send functions that were defined in a notebook.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue

import loky
from threadpoolctl import ThreadpoolController

from pymc_composite._density import Density
from pymc_composite._pymc.progress import interruptible
from pymc_composite.errors import describe_error
from pymc_composite.evidence.estimate import Estimate, Settings
from pymc_composite.evidence.methods import Referral, estimate

# A new process takes several seconds to import PyMC and load the compiled code.
_SECONDS_WORTH_SHARING = 30
# Compiled code travels with each task, so a long run is cut into no more than this many.
_MAX_TASKS = 256
# How often an integral may kill a worker that runs nothing else, before it is given up.
_MAX_DEATHS = 2
# After this many deaths for each core with nothing finished, it seems that no worker can live.
_MAX_DEATHS_IN_A_ROW = 3


@dataclass(frozen=True)
class Failure:
    """Why an integral has no estimate. It is text, since not every error can be pickled."""

    reason: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe an error."""
        return cls(describe_error(error))


type Outcome = Estimate | Failure
# A density, or its value if it has no ψ; and a `Referral` if the bridge has passed it on to SMC.
type Job = tuple[Density | float, Referral | None]
# The positions of the jobs that go to a worker together.
type Chunk = list[int]
# Makes the call that runs one chunk.
type Task = Callable[[Chunk], partial]
# A chunk with its results, or else with the reason why there are none.
type Finished = tuple[Chunk, list | str]


def run_all(
    jobs: Sequence[Job],
    settings: Settings,
    *,
    executor: Executor | None,
    cores: int | None,
    keep_draws: bool,
) -> Generator[tuple[int, Outcome | Referral]]:
    """Yield the position and the outcome of each job, in the order in which they finish.

    With neither `executor` nor `cores`, jobs run in this process until their times show that
    starting workers would pay.
    """
    pending = []
    for i, (density, _) in enumerate(jobs):
        if isinstance(density, float):
            yield i, _run_task([jobs[i]], settings, keep_draws)[0]
        else:
            pending.append(i)

    seconds: list[float] = []
    workers = cores or loky.cpu_count()
    while pending and executor is None:
        # The first run also loads the compiled code, and says little of the others.
        expected = sum(seconds[1:]) / max(len(seconds) - 1, 1) * len(pending)
        if workers > 1 and len(pending) > 1 and (cores or expected > _SECONDS_WORTH_SHARING):
            break
        began, i = time.perf_counter(), pending.pop(0)
        (outcome,) = _run_task([jobs[i]], settings, keep_draws)
        seconds.append(time.perf_counter() - began)
        yield i, outcome
    if not pending:
        return

    def task(chunk: Chunk) -> partial:
        return partial(_run_task, [jobs[i] for i in chunk], settings, keep_draws)

    size = math.ceil(len(pending) / _MAX_TASKS)
    chunks = [pending[at : at + size] for at in range(0, len(pending), size)]
    finished = (
        on_processes(workers, task, chunks)
        if executor is None
        else on_executor(executor, task, chunks)
    )
    with closing(finished):
        for chunk, results in finished:
            outcomes = [Failure(results)] * len(chunk) if isinstance(results, str) else results
            yield from zip(chunk, outcomes, strict=True)


def _run_task(
    jobs: Sequence[Job], settings: Settings, keep_draws: bool
) -> list[Outcome | Referral]:
    """Estimate some integrals one after another. This is what a worker runs."""
    outcomes: list[Outcome | Referral] = []
    # Threaded linear algebra rounds differently from one machine, or worker, to the next.
    with _thread_pools().limit(limits=1):
        for density, referral in jobs:
            try:
                with interruptible():
                    result = estimate(density, settings, referral)
                outcomes.append(result if keep_draws else result.without_draws())
            except Exception as error:
                outcomes.append(Failure.of(error))
    return outcomes


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def on_executor(executor: Executor, task: Task, chunks: list[Chunk]) -> Generator[Finished]:
    """Submit all the chunks to the user's executor, and yield each as it ends."""
    futures: dict[Future, Chunk] = {}
    try:
        for chunk in chunks:  # one by one, so that Ctrl-C here cancels those already submitted
            futures[_submit(executor, task(chunk))] = chunk
        for future in _as_ended(futures):
            yield futures.pop(future), _results(future)
    finally:
        # loky raises in its own thread if it is later shut down with cancelled futures.
        if not isinstance(executor, loky.ProcessPoolExecutor):
            for future in futures:
                future.cancel()


def on_processes(count: int, task: Task, chunks: list[Chunk]) -> Generator[Finished]:
    """Run the chunks on `count` local processes, and start a new pool if one of them dies.

    A death breaks the whole pool, and does not tell which task caused it. But a pool starts its
    tasks in order, so it was one of the first `count` that were lost. Those are run again on a
    single worker, where the first one to be lost is the cause, and the rest on a full pool.
    """
    deaths, deaths_in_a_row = Counter[int](), 0
    while chunks:
        lost = yield from _on_new_pool(count, task, chunks)
        if len(lost) < len(chunks):
            deaths_in_a_row = 0
        suspects = [[i] for chunk, _ in lost[:count] for i in chunk]
        chunks = [chunk for chunk, _ in lost[count:]]
        while suspects and (lost := (yield from _on_new_pool(1, task, suspects))):
            deaths_in_a_row = deaths_in_a_row + 1 if len(lost) == len(suspects) else 1
            suspects, (cause, error) = [chunk for chunk, _ in lost], lost[0]
            deaths.update(cause)
            if deaths_in_a_row > _MAX_DEATHS_IN_A_ROW * count:
                yield from ((chunk, _kept_dying(error)) for chunk in suspects + chunks)
                return
            if deaths[cause[0]] >= _MAX_DEATHS:
                yield suspects.pop(0), _kept_dying(error)
        if not lost:
            deaths_in_a_row = 0


def _on_new_pool(
    count: int, task: Task, chunks: list[Chunk]
) -> Generator[Finished, None, list[tuple[Chunk, BrokenExecutor]]]:
    """Yield the chunks that end, and return in order those that were lost when a worker died."""
    pool = loky.ProcessPoolExecutor(min(count, len(chunks)))
    try:
        futures = {_submit(pool, task(chunk)): chunk for chunk in chunks}
        for future in _as_ended(futures):
            if not isinstance(future.exception(), BrokenExecutor):
                yield futures[future], _results(future)
    finally:
        pool.shutdown(kill_workers=True)
    errors = ((chunk, future.exception()) for future, chunk in futures.items())
    return [(chunk, error) for chunk, error in errors if isinstance(error, BrokenExecutor)]


def _submit(executor: Executor, call: partial) -> Future:
    """Submit a call. If the executor has broken or been shut down, the future holds that error."""
    try:
        return executor.submit(call.func, *call.args)
    except RuntimeError as error:
        future: Future = Future()
        future.set_exception(error)
        return future


def _as_ended(futures: Collection[Future]) -> Iterator[Future]:
    """Do as `as_completed`, which would wait for ever on a future that `shutdown` cancels."""
    ended: SimpleQueue[Future] = SimpleQueue()
    for future in futures:
        future.add_done_callback(ended.put)
    return (ended.get() for _ in range(len(futures)))


def _results(future: Future) -> list | str:
    """Return what a future computed, or else the reason why it did not."""
    try:
        return future.result()
    except CancelledError:
        return "The executor cancelled it before it had finished."
    except BrokenExecutor as error:
        return (
            f"The executor broke ({describe_error(error)}). Pass `cores=` in its place, whose "
            "workers are replaced when they die."
        )
    except Exception as error:
        return describe_error(error)


def _kept_dying(error: BaseException) -> str:
    return (
        f"The workers kept dying ({describe_error(error)}). If memory ran out, use fewer `cores`; "
        "`cores=1` runs it in this process."
    )
