"""`hypothesis_odds` beside a loop over `pm.sample_smc`, on one core, compilation included.

Each contender runs in a fresh process, and its best of several interleaved rounds counts. The first
round also warms Numba's disk cache.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pymc as pm
from scipy import stats
from scipy.special import logsumexp

import pymc_composite as pmc
from tests.benchmarks.timing import once

CLUES, REPLICATES, HYPOTHESES, LOOPED, ROUNDS = 6, 40, 200, 10, 4

rng = np.random.default_rng(0)
THETA = np.vstack([np.zeros(CLUES), rng.normal(0, 0.6, (HYPOTHESES, CLUES))])
WEIGHTS = rng.dirichlet(np.ones(CLUES), HYPOTHESES).T
Z = THETA[1] + rng.normal(0, 0.3, CLUES)
Z = Z + rng.lognormal(0, 0.5, CLUES) * rng.standard_t(4, (REPLICATES, CLUES))


def clues(theta):
    b = pm.Normal("b", 0, 0.3, shape=CLUES)
    s = pm.LogNormal("s", 0, 0.5, shape=CLUES)
    return pmc.Clue("z", pm.StudentT.dist(4, mu=theta + b, sigma=s), Z, clue_axis=1)


def truth(count):
    """The evidence factorises, so a grid over each clue's (b, log s) gives it."""
    b, log_s = np.linspace(-3, 3, 121)[:, None], np.linspace(-3, 3, 121)
    log_prior = stats.norm.logpdf(b, 0, 0.3) + stats.norm.logpdf(log_s, 0, 0.5)

    def grids(theta):
        return [
            stats.t.logpdf(Z[:, i, None, None], 4, theta[i] + b, np.exp(log_s)).sum(0)
            for i in range(CLUES)
        ]

    def evidence(tables, w):
        return sum(logsumexp(log_prior + w[i] * tables[i]) for i in range(CLUES))

    null = grids(THETA[0])
    columns = WEIGHTS.T[:count]
    return np.array(
        [
            evidence(grids(t), w) - evidence(null, w)
            for t, w in zip(THETA[1:], columns, strict=False)
        ]
    )


def by_hand(count):
    def evidence(theta, w, seed):
        with pm.Model():
            b = pm.Normal("b", 0, 0.3, shape=CLUES)
            s = pm.LogNormal("s", 0, 0.5, shape=CLUES)
            logp = pm.logp(pm.StudentT.dist(4, mu=theta + b, sigma=s), Z)
            pm.Potential("pool", (w * logp).sum())
            fit = pm.sample_smc(
                2000,
                chains=2,
                cores=1,
                random_seed=seed,
                progressbar=False,
                compute_convergence_checks=False,
            )
        stages = fit["sample_stats"]["log_marginal_likelihood"].values
        return np.mean([[x for x in np.hstack(chain) if np.isfinite(x)][-1] for chain in stages])

    return [
        evidence(THETA[j + 1], WEIGHTS[:, j], j) - evidence(THETA[0], WEIGHTS[:, j], j)
        for j in range(count)
    ]


def ours(method, count):
    odds = pmc.hypothesis_odds(
        clues,
        dict(enumerate(THETA[: count + 1])),
        weights=WEIGHTS[:, :count],
        method=method,
        cores=1,
        random_seed=0,
        progressbar=False,
    )
    return odds.log_bayes_factor.values[1:].tolist()


def in_fresh_process(method, count):
    command = [sys.executable, "-m", __spec__.name, method, str(count)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    exact = truth(HYPOTHESES)
    baseline = None
    print(f"{'':22}{'seconds':>9}{'speed-up':>10}{'RMSE':>9}")
    counts = {"loop": LOOPED, "bridge": HYPOTHESES, "importance": HYPOTHESES}
    rounds = [{k: in_fresh_process(k, n) for k, n in counts.items()} for _ in range(ROUNDS)]
    for method, count in counts.items():
        values, seconds = min((runs[method] for runs in rounds), key=lambda run: run[1])
        seconds *= HYPOTHESES / count
        baseline = baseline or seconds
        rmse = np.sqrt(np.mean((values - exact[:count]) ** 2))
        print(f"{method:22}{seconds:9.1f}{baseline / seconds:10.1f}{rmse:9.4f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        method, count = sys.argv[1], int(sys.argv[2])
        print(json.dumps(once(lambda: by_hand(count) if method == "loop" else ours(method, count))))
