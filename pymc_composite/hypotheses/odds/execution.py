"""Estimate many integrals, here or on workers, keeping whatever finishes."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue

import loky
from threadpoolctl import ThreadpoolController

from pymc_composite._density import Density
from pymc_composite._pymc.interrupts import interruptible
from pymc_composite.errors import describe_error
from pymc_composite.evidence.estimate import Estimate, Settings
from pymc_composite.evidence.handover import Referral
from pymc_composite.evidence.methods import estimate

# A new process takes several seconds to import PyMC and load the compiled code.
_SECONDS_WORTH_SHARING = 30
# Compiled code travels with each task, so a long run is cut into no more than this many.
_MAX_TASKS = 256


@dataclass(frozen=True)
class Failure:
    """Why an integral has no estimate. It is text, since not every error can be pickled."""

    reason: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe an error."""
        return cls(describe_error(error))


type Outcome = Estimate | Failure
# A density, and what an earlier try has left to SMC, if anything.
type Job = tuple[Density | float, Referral | None]


def run_all(
    jobs: Sequence[Job],
    settings: Settings,
    *,
    executor: Executor | None,
    cores: int | None,
    keep_draws: bool,
) -> Generator[tuple[int, Outcome | Referral]]:
    """Yield each position and its outcome, in the order in which they finish."""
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

    def task(chunk: list[int]) -> partial:
        return partial(_run_task, [jobs[i] for i in chunk], settings, keep_draws)

    size = math.ceil(len(pending) / _MAX_TASKS)
    chunks = [pending[at : at + size] for at in range(0, len(pending), size)]
    finished = (
        on_processes(min(workers, len(chunks)), task, chunks)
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


# Gives the call that does the work at some positions.
type Task = Callable[[list[int]], partial]
# Some positions, with their results or else the reason why there are none.
type Finished = tuple[list[int], list | str]

MAX_ATTEMPTS = 3


def on_executor(executor: Executor, task: Task, chunks: list[list[int]]) -> Generator[Finished]:
    """Yield each chunk as it ends, in whatever way."""
    # `as_completed` never hears of a future that `shutdown` cancels. Its callbacks do.
    ended: SimpleQueue[Future] = SimpleQueue()
    running: dict[Future, list[int]] = {}
    try:
        for chunk in chunks:
            running[_submit(executor, task(chunk), ended)] = chunk
        while running:
            future = ended.get()
            yield running.pop(future), _results(future)
    finally:
        if not isinstance(executor, loky.ProcessPoolExecutor):
            for future in running:
                future.cancel()


def on_processes(count: int, task: Task, chunks: list[list[int]]) -> Generator[Finished]:
    """Yield each chunk as it ends, and try again whatever a worker held when it died.

    Each worker is a pool of its own, for a death breaks a whole pool and hides which task it hit.
    """
    ended: SimpleQueue[Future] = SimpleQueue()
    waiting, deaths, deaths_in_a_row = deque(chunks), Counter[int](), 0
    # Unlike the standard library's, these workers do not run the user's script again.
    pools = [loky.ProcessPoolExecutor(1) for _ in range(count)]
    idle = list(range(count))
    running: dict[Future, tuple[int, list[int]]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                data_input, chunk = idle.pop(), waiting.popleft()
                running[_submit(pools[data_input], task(chunk), ended)] = data_input, chunk
            future = ended.get()
            data_input, chunk = running.pop(future)
            idle.append(data_input)
            if not isinstance(error := future.exception(), BrokenExecutor):
                deaths_in_a_row = 0
                yield chunk, _results(future)
                continue
            pools[data_input].shutdown(kill_workers=True)
            pools[data_input] = loky.ProcessPoolExecutor(1)
            deaths.update(chunk)
            deaths_in_a_row += 1
            waiting += ([i] for i in chunk)
            # Where no worker can live at all, trying every task in turn would only waste time.
            hopeless = deaths_in_a_row > MAX_ATTEMPTS * count
            for lost in [c for c in waiting if hopeless or deaths[c[0]] >= MAX_ATTEMPTS]:
                waiting.remove(lost)
                yield lost, _kept_dying(error)
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


def _submit(executor: Executor, call: partial, ended: SimpleQueue[Future]) -> Future:
    try:
        future = executor.submit(call.func, *call.args)
    except RuntimeError as error:  # the pool broke, or was shut down
        future = Future()
        future.set_exception(error)
    future.add_done_callback(ended.put)
    return future


def _results(future: Future) -> list | str:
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
