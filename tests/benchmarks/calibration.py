"""Calibrating a model with random effects: beside sampling it, and as it grows.

Each figure comes from a fresh process, after a first run has warmed Numba's disk cache. With
patients as the clusters the sites' effects are shared, and with sites they are nested.
"""

import json
import resource
import subprocess
import sys
import time
import timeit
from functools import partial

import numpy as np
import pymc as pm

import pymc_composite as pmc
from pymc_composite.calibration.adjustment import (
    AdjustedNames,
    Adjustment,
    EffectsAdjustment,
    adjusted_model,
)
from pymc_composite.calibration.likelihood import Likelihood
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
    return model, {"shared": patient, "nested": site}


def run(job, kind, rows, effects):
    model, clusters = model_of(rows, effects)
    if job != "sample":
        model, seconds = once(
            lambda: pmc.calibrate(model, clusters=clusters[kind], progressbar=False)
        )
    if job != "calibrate":
        seconds = once(lambda: pm.sample(model=model, random_seed=0, quiet=True))[1]
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(*arguments):
    command = [sys.executable, "-m", __spec__.name, "run", *map(str, arguments)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def show(job, kind, rows, effects, figures):
    seconds, gigabytes = figures
    print(
        f"{job:18}{kind:7}{rows:9} rows{effects:6} effects{seconds:8.1f} s{gigabytes:6.2f} GB",
        flush=True,
    )


def effects(rounds=3):
    jobs = [("sample", "plain")]
    jobs += [
        (job, kind) for kind in ("nested", "shared") for job in ("calibrate", "sample calibrated")
    ]
    found = [[measure(*job, 20_000, 1000) for job in jobs] for _ in range(rounds + 1)]
    for job, figures in zip(jobs, np.median(found[1:], axis=0), strict=True):
        show(*job, 20_000, 1000, figures)


def rows():
    for count in 0, 1000:
        for size in 100_000, 1_000_000:
            show(*(job := ("calibrate", "shared", size, count)), measure(*job))


def many():
    show(*(job := ("calibrate", "nested", 500_000, 50_000)), measure(*job))


def maps():
    """One gradient of a small regression, under the same map in each of its two forms."""
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * x, pm.HalfNormal("s"), observed=x + noise)
    likelihood, one, identity = Likelihood(model, None, None), np.array(1.0), np.eye(3)
    centre, stretch = np.array([0.0, 1.0, 0.0]), identity / 2 + 0.05
    names = AdjustedNames((("y", 0),), tuple(likelihood.names))
    forms = {
        "dense": Adjustment(one, centre, stretch),
        "low rank": EffectsAdjustment(
            names, one, None, centre, stretch.T - identity, identity, np.zeros(3)
        ),
    }
    gradients = {}
    for name, form in forms.items():
        function = adjusted_model(likelihood, form).logp_dlogp_function(ravel_inputs=True)
        # As nutpie calls it, without the microseconds that PyTensor's wrapper adds.
        gradients[name] = partial(function._pytensor_function.vm.jit_fn, centre + 0.1)
    timers = [timeit.Timer(gradient, timer=time.process_time) for gradient in gradients.values()]
    rounds = [[timer.timeit(10_000) / 10_000 for timer in timers] for _ in range(21)]
    for name, seconds in zip(gradients, np.median(rounds, axis=0), strict=True):
        print(f"{name:10}{1e6 * seconds:6.1f} µs")


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        print(json.dumps(run(*sys.argv[2:4], *map(int, sys.argv[4:]))))
    else:
        for name in sys.argv[1:] or ["effects", "rows", "many", "maps"]:
            globals()[name]()
