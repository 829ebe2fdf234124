"""`hypothesis_odds` beside three loops that a careful user might write, on one core.

Run as ``python -m tests.benchmarks.odds [hypotheses] [rounds]``.

Every loop builds one model and passes θ and the weights as data. Times are CPU seconds, and include
compilation but not imports. Each contender runs in a new process, and the median of interleaved
rounds counts, which sets aside a first round that has to fill Numba's disk cache.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
from scipy import optimize, stats
from scipy.special import logsumexp

import pymc_composite as pmc

CLUES, REPLICATES, HYPOTHESES, ROUNDS = 6, 40, 200, 5
# SMC is too slow to run on every hypothesis. Its start-up counts once, and the rest is scaled.
SMC_HYPOTHESES = 4

rng = np.random.default_rng(0)
THETA = np.vstack([np.zeros(CLUES), rng.normal(0, 0.6, (HYPOTHESES, CLUES))])
WEIGHTS = rng.dirichlet(np.ones(CLUES), HYPOTHESES).T
Z = THETA[1] + rng.normal(0, 0.3, CLUES)
Z = Z + rng.lognormal(0, 0.5, CLUES) * rng.standard_t(4, (REPLICATES, CLUES))
PRIOR_SD = np.repeat([0.3, 0.5], CLUES)  # of b, and of log s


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


def log_likelihood(x, theta, w):
    """The weighted log-likelihood at x = (b, log s), which may have leading axes."""
    b, log_s = x[..., None, :CLUES], x[..., None, CLUES:]
    logp = pm.logp(pm.StudentT.dist(4, mu=theta + b, sigma=pt.exp(log_s)), Z)
    return (w * logp).sum(axis=(-2, -1))


def one_model():
    with pm.Model() as model:
        theta, w = pm.Data("theta", THETA[0]), pm.Data("w", WEIGHTS[:, 0])
        pm.Potential("pool", log_likelihood(pm.Normal("x", 0, PRIOR_SD), theta, w))
    return model


def compiled_density(gradient=False):
    """The log density at many points, or else minus it and its gradient at one."""
    x = pt.tensor(shape=(2 * CLUES,) if gradient else (None, 2 * CLUES))
    theta, w = pt.vector(shape=(CLUES,)), pt.vector(shape=(CLUES,))
    logp = pm.logp(pm.Normal.dist(0, PRIOR_SD), x).sum(axis=-1) + log_likelihood(x, theta, w)
    return pm.compile([x, theta, w], [-logp, -pt.grad(logp, x)] if gradient else logp)


def smc_by_hand():
    model = one_model()

    def evidence(theta, w, seed):
        pm.set_data({"theta": theta, "w": w}, model)
        fit = pm.sample_smc(
            2000,
            chains=2,
            cores=1,
            model=model,
            random_seed=seed,
            progressbar=False,
            compute_convergence_checks=False,
        )
        stages = fit["sample_stats"]["log_marginal_likelihood"].values
        return np.mean([[x for x in np.hstack(chain) if np.isfinite(x)][-1] for chain in stages])

    return evidence


def bridge_by_hand():
    """NUTS, and then Meng and Wong's iteration with a normal fitted to half of the draws."""
    sampler, density = nutpie.compile_pymc_model(one_model()), compiled_density()

    def evidence(theta, w, seed):
        fit = nutpie.sample(
            sampler.with_data(theta=theta, w=w),
            draws=320,
            tune=100,
            chains=2,
            cores=1,
            seed=seed,
            save_warmup=False,
            progress_bar=False,
        )
        fitted, held_out = fit["posterior"]["x"].values
        proposal = stats.multivariate_normal(fitted.mean(axis=0), np.cov(fitted.T), seed=seed)
        points = np.vstack([held_out, proposal.rvs(len(held_out))])
        logs = density(points, theta, w) - proposal.logpdf(points)
        shift, ratio = np.median(logs), 1.0
        posterior, proposed = np.split(np.exp(logs - shift), 2)
        for _ in range(20):
            ratio = np.mean(proposed / (proposed + ratio)) / np.mean(1 / (posterior + ratio))
        return shift + np.log(ratio)

    return evidence


def importance_by_hand():
    """Importance sampling from a Student t with the posterior's mode and curvature."""
    loss, density = compiled_density(gradient=True), compiled_density()

    def evidence(theta, w, seed):
        start = np.zeros(2 * CLUES)
        mode = optimize.minimize(loss, start, (theta, w), "L-BFGS-B", jac=True).x
        hessian = optimize.approx_fprime(mode, lambda x: loss(x, theta, w)[1], 1e-6)
        scale = np.linalg.inv((hessian + hessian.T) / 2)
        proposal = stats.multivariate_t(mode, scale, df=20, seed=seed)
        points = proposal.rvs(2000)
        return logsumexp(density(points, theta, w) - proposal.logpdf(points)) - np.log(len(points))

    return evidence


def loop(set_up, count, limit=None):
    """The log odds of up to `limit` hypotheses, and the seconds that all `count` would take."""
    began, values, ends = time.process_time(), [], []
    evidence = set_up()
    for j, w in enumerate(WEIGHTS.T[:count][:limit]):
        # Both sides share a seed, so that some of their error cancels.
        values.append(evidence(THETA[j + 1], w, j) - evidence(THETA[0], w, j))
        ends.append(time.process_time() - began)
    return np.array(values), ends[0] + (count - 1) * np.diff(ends).mean()


def ours(method, count):
    began = time.process_time()
    odds = pmc.hypothesis_odds(
        clues,
        dict(enumerate(THETA[: count + 1])),
        weights=WEIGHTS[:, :count],
        method=method,
        cores=1,
        random_seed=0,
        progressbar=False,
    )
    return odds.log_bayes_factor.values[1:], time.process_time() - began


CONTENDERS = {
    "by hand: pm.sample_smc": partial(loop, smc_by_hand, limit=SMC_HYPOTHESES),
    "by hand: nutpie and a bridge": partial(loop, bridge_by_hand),
    "by hand: importance sampling": partial(loop, importance_by_hand),
    'method="bridge"': partial(ours, "bridge"),
    'method="importance"': partial(ours, "importance"),
}


def in_new_process(contender, count):
    # This process has compiled nothing, so a fork inherits only its imports.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(contender, count).result()


def main(count=HYPOTHESES, rounds=ROUNDS):
    runs = {name: [] for name in CONTENDERS}
    for _ in range(rounds):
        for name, contender in CONTENDERS.items():
            runs[name].append(in_new_process(contender, count))
    exact = truth(count)
    print(f"{f'{count} hypotheses':30}{'seconds':>9}{'RMSE':>9}  each round")
    for name, results in runs.items():
        values, seconds = results[0][0], [result[1] for result in results]
        rmse = np.sqrt(np.mean((values - exact[: len(values)]) ** 2))
        print(f"{name:30}{np.median(seconds):9.1f}{rmse:9.4f}  {np.round(seconds, 1)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
