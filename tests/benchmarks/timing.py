"""Timing shared by the benchmarks."""

import os
import statistics
import subprocess
import sys
import time
import timeit


def side_by_side(functions, rounds=15):
    """Seconds per call of each function: the median of its rounds.

    The rounds are interleaved, so that other load on the machine affects all functions alike.
    """
    timers = {name: timeit.Timer(function) for name, function in functions.items()}
    calls = {name: max(1, timer.autorange()[0] // 4) for name, timer in timers.items()}
    seconds = {name: [] for name in functions}
    for _ in range(rounds):
        for name, timer in timers.items():
            seconds[name].append(timer.timeit(calls[name]) / calls[name])
    return {name: statistics.median(times) for name, times in seconds.items()}


def cpu_seconds():
    """The CPU time of this process and of its finished children, such as a C compiler."""
    return sum(os.times()[:4])


def once(function):
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def in_fresh_process(module, *arguments):
    """What a module prints when it is run."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
