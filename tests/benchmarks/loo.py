"""Peak memory and time of `pmc.loo`, beside `az.loo` on terms that are already summed.

Each case runs in a fresh process. Its peak is the highest resident memory during the first call,
less what the process held before it, the fit included. It is given as a multiple of the pointwise
array, which has a float for each draw and each replicate or cluster that is left out.
"""

import resource
import sys
import time
from functools import partial

import arviz as az
import numpy as np
import psutil
import pymc as pm

import pymc_composite as pmc
from pymc_composite.model.record import constants_of
from tests.benchmarks.timing import in_fresh_process

CHAINS, DRAWS, GROUPS = 4, 1000, 7500
POINTWISE_BYTES = 8 * CHAINS * DRAWS * GROUPS
CASES = {
    "arviz": "az.loo, on terms that are already summed",
    "stored": "stored terms",
    "clusters": "stored terms, two rows in each cluster",
    "model": "terms from the model",
    "two passes": "terms from the model, two pools of unequal weight",
}


def prepare(case):
    """The call to measure, on exact posterior draws of a normal mean."""
    rng, rows = np.random.default_rng(0), GROUPS * (2 if case == "clusters" else 1)
    z = rng.normal(size=(rows, 2))
    mu = rng.normal(z.mean(), rows**-0.5, (CHAINS, DRAWS))
    with pm.Model(coords={"row": range(rows)}) as model:
        dist = pm.Normal.dist(pm.Flat("mu"), 1)
        pmc.CompositePotential("pool", pmc.Clue("z", dist, z, dims=("row", "clue"), clue_axis=1))
        observed = {"z": z}
        if case == "two passes":
            observed["y"] = rng.normal(size=rows)
            clue = pmc.Clue("y", dist, observed["y"], dims="row")
            pmc.CompositePotential("other", clue, weights=0.01, normalize=False)
    groups = {"posterior": {"mu": mu}, "observed_data": observed}
    if case in ("arviz", "stored", "clusters"):
        terms = np.empty((CHAINS, DRAWS, rows, 1 if case == "arviz" else 2))
        for at in np.ndindex(mu.shape):  # one draw at a time, so as not to set the peak here
            weighted = -(np.log(2 * np.pi) + (z - mu[at]) ** 2) / 4
            terms[at] = weighted @ np.ones((2, 1)) if case == "arviz" else weighted
        groups["log_likelihood"] = {"z": terms}
    idata = az.from_dict(groups, dims={"z": ["row", "clue"], "y": ["row"]})
    idata["constant_data"] = constants_of(model)
    if case == "arviz":
        return partial(az.loo, idata, pointwise=True)
    clusters = np.arange(rows) // 2 if case == "clusters" else None
    given = None if "log_likelihood" in groups else model
    return partial(
        pmc.loo, idata, clusters=clusters, pointwise=True, model=given, progressbar=False
    )


def measure(case):
    call = prepare(case)
    before, start = psutil.Process().memory_info().rss, time.process_time()
    result = call()
    seconds = time.process_time() - start
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return (
        f"peak {peak / 1e6:.0f} MB ({peak / POINTWISE_BYTES:.2f}×), {seconds:.1f} s of CPU, "
        f"elpd {result.elpd:.6f}"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(measure(sys.argv[1]))
    else:
        print(f"The pointwise array has {POINTWISE_BYTES / 1e6:.0f} MB.")
        for case, title in CASES.items():
            print(f"{title}: {in_fresh_process('tests.benchmarks.loo', case)}", flush=True)
