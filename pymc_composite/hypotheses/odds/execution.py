"""Estimate many integrals, here or on workers, keeping whatever finishes."""

import math
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial

import loky
from threadpoolctl import ThreadpoolController

from pymc_composite._density import Density
from pymc_composite._pymc.progress import interruptible
from pymc_composite.errors import describe_error
from pymc_composite.evidence.estimate import Estimate, Settings
from pymc_composite.evidence.methods import Referral, estimate
from pymc_composite.hypotheses.odds.workers import on_executor, on_processes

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
