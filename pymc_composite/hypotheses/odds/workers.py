"""Run tasks on the user's executor, or on local processes that are replaced when they die."""

from collections import Counter, deque
from collections.abc import Callable, Generator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from functools import partial
from queue import SimpleQueue

import loky

from pymc_composite.errors import describe_error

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
