"""Calibrating a model with 1,000 random effects: beside sampling it, and as the rows grow.

Each figure comes from a fresh process, after a first run has warmed Numba's disk cache.
"""

import json
import resource
import subprocess
import sys

import numpy as np
import pymc as pm

import pymc_composite as pmc
from tests.benchmarks.timing import once


def model_of(rows, effects):
    """Patients with five visits each, at sites that have random effects if there are `effects`."""
    rng, patient = np.random.default_rng(0), np.arange(rows) // 5
    site, x = patient % max(effects, 1), rng.normal(size=(rows // 5, 3))[patient]
    y = x @ [1, 0.5, 0] + rng.normal(size=rows // 5)[patient] + rng.normal(size=rows)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 3) + x @ pm.Normal("b", 0, 3, shape=3)
        if effects:
            y += rng.normal(0, 0.7, effects)[site]
            mean += (pm.HalfNormal("tau") * pm.Normal("z", shape=effects))[site]
        pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=y)
    return model, patient


def run(job, rows, effects):
    model, patient = model_of(rows, effects)
    options = {"random_seed": 0, "quiet": True}
    if job == "sample":
        seconds = once(lambda: pm.sample(model=model, **options))[1]
    else:
        model, seconds = once(lambda: pmc.calibrate(model, clusters=patient, progressbar=False))
    if job == "sample calibrated":
        seconds = once(lambda: pm.sample(model=model, **options))[1]
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def show(job, rows, effects, repeats=1):
    command = [sys.executable, "-m", __spec__.name, "run", job, str(rows), str(effects)]
    for _ in range(repeats):
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    seconds, gigabytes = json.loads(output.splitlines()[-1])
    print(
        f"{job:18}{rows:9} rows{effects:6} effects{seconds:8.1f} s{gigabytes:6.2f} GB", flush=True
    )


def effects():
    for job in "sample", "calibrate", "sample calibrated":
        show(job, 20_000, 1000, repeats=2)


def rows():
    for count in 0, 1000:
        for size in 100_000, 1_000_000:
            show("calibrate", size, count)


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        print(json.dumps(run(sys.argv[2], *map(int, sys.argv[3:]))))
    else:
        for name in sys.argv[1:] or ["effects", "rows"]:
            globals()[name]()
