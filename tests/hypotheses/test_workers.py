"""Workers that die, executors that are shut down, and Ctrl-C in disguise."""

import contextlib
import ctypes
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_array_equal

import pymc_composite as pmc
from pymc_composite._density import Density
from pymc_composite._pymc.progress import interruptible
from pymc_composite.hypotheses.odds import execution, plan
from tests.hypotheses.test_odds_execution import assert_same, run


@pytest.fixture(scope="module")
def serial():
    return run(cores=1)


@pytest.fixture
def ctrl_c():
    # A test run in the background starts with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def on_call(number, action, function):
    calls = []

    def wrapped(*args, **options):
        calls.append(1)
        if len(calls) == number:
            action()
        return function(*args, **options)

    return wrapped


def inside_numba():
    send = ctypes.CDLL(None).kill
    send.argtypes = [ctypes.c_int] * 2

    @numba.njit
    def compiled(process):
        send(process, 2)
        return np.ones(2), np.ones(2)

    compiled(os.getpid())


def swallowed():
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def as_a_cause():
    raise SystemError("returned a result with an exception set") from KeyboardInterrupt()


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("interrupt", [inside_numba, swallowed, as_a_cause])
def test_ctrl_c_in_disguise_stops_the_run(interrupt, serial, monkeypatch):
    monkeypatch.setattr(execution, "estimate", on_call(6, interrupt, execution.estimate))
    with pytest.warns(pmc.CompositeWarning, match="interrupted"):
        odds = run(cores=1)
    assert_array_equal(odds.log_bayes_factor, [*serial.log_bayes_factor[:3], *[np.nan] * 10])


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("interrupt", [inside_numba, swallowed])
def test_ctrl_c_in_the_smc_of_one_evidence(interrupt, monkeypatch):
    monkeypatch.setattr(Density, "__call__", on_call(5, interrupt, Density.__call__))
    with pm.Model():
        pm.Normal("z", pm.Normal("m"), observed=1.0)
        with pytest.raises(KeyboardInterrupt):
            pmc.log_evidence(method="smc", progressbar=False)


def test_it_also_stops_the_compiling(monkeypatch):
    monkeypatch.setattr(plan, "prepare", on_call(3, as_a_cause, plan.prepare))
    with pytest.raises(KeyboardInterrupt):
        run(cores=1)


def test_an_earlier_ctrl_c_is_not_taken_for_a_new_one():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(ZeroDivisionError), interruptible():
            _ = 1 / 0


def test_a_cancelled_run_returns_what_has_finished(serial, monkeypatch):
    submitted, found = threading.Semaphore(0), []

    class Counting(ThreadPoolExecutor):
        def submit(self, *args):
            future = super().submit(*args)
            submitted.release()
            return future

    def cancel():
        for _ in range(24):
            submitted.acquire()
        executor.shutdown(wait=False, cancel_futures=True)

    executor = Counting(1)
    monkeypatch.setattr(execution, "estimate", on_call(6, cancel, execution.estimate))
    # In a thread, so that a hang fails this test and not the whole run.
    caller = threading.Thread(target=lambda: found.append(run(executor=executor)), daemon=True)
    with pytest.warns(pmc.CompositeWarning, match="cancelled"):  # noqa: PT031
        caller.start()
        caller.join(300)
    assert_array_equal(found[0].log_bayes_factor, [*serial.log_bayes_factor[:4], *[np.nan] * 9])


def killing_task(folder, always):
    """Made here, so that it is pickled by value and a worker need not import PyMC."""

    def work(chunk):
        mark = folder / "killed"
        if set(chunk) & always or (2 in chunk and not mark.exists()):
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [10 * i for i in chunk]

    return lambda chunk: partial(work, chunk)


@pytest.mark.parametrize("always", [set(), {5}, set(range(8))], ids=["once", "one task", "all"])
def test_only_a_task_that_keeps_killing_its_worker_fails(always, tmp_path):
    chunks = [[0, 1], [2, 3], [4, 5], [6, 7]]
    found = []
    for chunk, results in execution.on_processes(2, killing_task(tmp_path, always), chunks):
        dead = isinstance(results, str) and "kept dying" in results
        found += zip(chunk, [None] * len(chunk) if dead else results, strict=True)
    assert sorted(found) == [(i, None if i in always else 10 * i) for i in range(8)]


def test_neighbours_that_kill_their_workers_do_not_stop_the_tasks_behind_them(tmp_path):
    task, chunks = killing_task(tmp_path, {0, 1, 2}), [[i] for i in range(5)]
    found = {chunk[0]: results for chunk, results in execution.on_processes(2, task, chunks)}
    assert [i for i in range(5) if "kept dying" in found[i]] == [0, 1, 2]
    assert (found[3], found[4]) == ([30], [40])


@pytest.mark.slow
def test_a_killed_local_worker_changes_no_number(serial, monkeypatch, tmp_path):
    mark = tmp_path / "killed"

    def dies_once(*args):
        with contextlib.suppress(FileExistsError):
            mark.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        from pymc_composite.hypotheses.odds.execution import _run_task

        return _run_task(*args)

    monkeypatch.setattr(execution, "_run_task", dies_once)
    assert_same(run(cores=2), serial)
    assert mark.exists()
