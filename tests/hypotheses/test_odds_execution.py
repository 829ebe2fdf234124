"""Workers, failures and interruptions in `hypothesis_odds`."""

import os
import signal
import threading
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import pymc_composite as pmc
from pymc_composite.hypotheses.odds import execution
from tests.conjugate import HYPOTHESES, W, clues

rng = np.random.default_rng(0)
MANY = dict(enumerate(rng.normal(0, 0.3, (13, 2)).tolist()))
COLUMNS = rng.dirichlet([1, 1], 12).T


def run(**options):
    return pmc.hypothesis_odds(
        clues, MANY, weights=COLUMNS, random_seed=0, progressbar=False, **options
    )


def assert_same(odds, other):
    xr.testing.assert_identical(odds.to_datatree(), other.to_datatree())


@pytest.fixture(scope="module")
def serial():
    return run(cores=1)


def test_threads_and_processes_give_the_same_numbers(serial):
    with ThreadPoolExecutor(3) as threads:
        assert_same(run(executor=threads), serial)
    assert_same(run(cores=2), serial)


class KillsAWorker(Executor):
    """Passes tasks on to Dask, and kills one worker when the first of them is done."""

    def __init__(self, client):
        self.inner, self.once = client.get_executor(), threading.Lock()
        self.victim = min(client.run(os.getpid).values())
        self.futures, self.unfinished = [], 0

    def submit(self, *args):
        self.futures.append(self.inner.submit(*args))
        self.futures[-1].add_done_callback(self.kill)
        return self.futures[-1]

    def kill(self, future):
        if self.once.acquire(blocking=False):
            os.kill(self.victim, signal.SIGKILL)
            self.unfinished = sum(not future.done() for future in self.futures)


def test_a_cluster_that_loses_a_worker(serial):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        executor = KillsAWorker(client)
        assert_same(run(executor=executor), serial)
    assert executor.unfinished


def test_ctrl_c_keeps_what_has_finished(serial, monkeypatch, request):
    # A test run in the background starts with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    calls, estimate = [], execution.estimate

    def interrupted(*args):
        calls.append(1)
        if len(calls) == 6:
            signal.raise_signal(signal.SIGINT)
        return estimate(*args)

    monkeypatch.setattr(execution, "estimate", interrupted)
    with pytest.warns(pmc.CompositeWarning, match="interrupted"):
        odds = run(cores=1)
    xr.testing.assert_equal(odds.log_bayes_factor[:3], serial.log_bayes_factor[:3])
    assert odds.log_bayes_factor[3:].isnull().all()
    assert odds.probability.isnull().all()


@pytest.mark.parametrize("theta", [[np.inf, 0.0], "not numbers"])
def test_a_failure_is_named_and_the_rest_kept(theta):
    weights = np.column_stack([W, [0.5, 0.5]])
    with pytest.warns(pmc.CompositeWarning, match="'broken'"):
        odds = pmc.hypothesis_odds(
            clues, HYPOTHESES | {"broken": theta}, weights=weights, random_seed=0, progressbar=False
        )
    assert odds.reliable.values.tolist() == [True, True, True, False]
    assert odds.probability.isnull().all()
    assert odds.with_prior([1, 1, 1, 0]).probability.sum(skipna=False) == pytest.approx(1)


def test_data_that_the_null_rules_out():
    def uniform(theta):
        return pmc.Clue("z", pm.Uniform.dist(0, theta), [1.5, 1.0])

    odds = pmc.hypothesis_odds(uniform, [1.0, 2.0, 4.0], progressbar=False)
    np.testing.assert_allclose(odds.probability, [0, 0.8, 0.2])


def test_progress_is_one_bar(capfd):
    pmc.hypothesis_odds(clues, HYPOTHESES, weights=W, method="importance", random_seed=0)
    assert capfd.readouterr().err.count("100%") == 1
