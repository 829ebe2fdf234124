"""The wait for a first answer, from empty caches.

Each task runs in a fresh process with an empty folder for compiled code. The demo is timed from
outside, as `make demo` would be. The others are timed after their imports. The median of three
interleaved rounds counts. The times are CPU time, children included, so that other load on the
machine hardly moves them.

    python -m tests.benchmarks.first_answer [TASK ...]
"""

import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.timing import cpu_seconds

ROUNDS = 3
ROOT = Path(__file__).parents[2]


def thermometer_model():
    import numpy as np
    import pymc as pm

    import pymc_composite as pmc

    rng = np.random.default_rng(0)
    readings = 37.4 + rng.normal(0, 0.5, (40, 1)) + rng.normal(0, 0.1, (40, 3))
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 37, 2), pm.HalfNormal("sigma", 1)
        clue = pmc.Clue("readings", pm.Normal.dist(mu, sigma), readings, clue_axis=1)
        pmc.CompositePotential("pool", clue)
    return model


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def run(task):
    """Do one task in this process, and give its seconds."""
    import pymc as pm

    import pymc_composite as pmc

    name, _, variant = task.partition(":")
    if name == "penguins":
        script = example("penguins")
        known = script["penguins"].groupby("species").sample(5, random_state=0).index
        labels = script["species"].where(script["penguins"].index.isin(known))
        start = cpu_seconds()
        with pm.Model(coords={"species": list(script["SPECIES"]), "measure": script["MEASURES"]}):
            problem = script["pairs_of_measures"], script["SPECIES"]
            pmc.SuperCompositeEvidence("kind", *problem, per_replicate=True, observed=labels)
            pmc.hypothesis_summary(pm.sample(500, chains=2, random_seed=0))
        return cpu_seconds() - start
    model = (
        thermometer_model() if name == "thermometer" else example("epilepsy")["epilepsy_model"](1.0)
    )
    start = cpu_seconds()
    model = pmc.calibrate(model, progressbar=False) if variant == "calibrated" else model
    pm.sample(model=model, chains=4, random_seed=0, quiet=True)
    return cpu_seconds() - start


def from_empty_caches(task):
    with tempfile.TemporaryDirectory() as cache:
        flags = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        options = {"env": os.environ | flags | {"PYTHONPATH": str(ROOT)}, "cwd": cache}

        def python(*arguments):
            command = [sys.executable, *arguments]
            return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout

        if task != "demo":
            return float(python(__file__, "--run", task).splitlines()[-1])
        start = cpu_seconds()
        for name in "epilepsy", "diabetes":
            python(ROOT / "examples" / f"{name}.py")
        return cpu_seconds() - start


def median_times(*tasks):
    rounds = [list(map(from_empty_caches, tasks)) for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def main(tasks):
    for task in tasks:
        if task in ("demo", "penguins"):
            print(f"{task}: {next(median_times(task)):.1f} s")
        else:
            plain, calibrated = median_times(task, f"{task}:calibrated")
            print(f"{task}: {calibrated:.1f} s, {calibrated / plain:.2f}x the plain {plain:.1f} s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        print(run(sys.argv[2]))
    else:
        main(sys.argv[1:] or ["thermometer", "epilepsy", "demo", "penguins"])
