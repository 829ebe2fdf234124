"""`vecchia_normal` beside GPBoost, `pm.gp.Marginal` and `pm.gp.HSGP`, and on satellite data.

`against_gpboost` needs `gpboost`, and `satellite` the reference data.
"""

import resource
import sys

import arviz as az
import numpy as np
import pymc as pm
from scipy import stats

import pymc_composite as pmc
from tests import reference
from tests.benchmarks.timing import in_fresh_process, once, side_by_side
from tests.likelihoods.test_metric import exact_heights, ozone, ozone_model

SD, LENGTH, NOISE = 1.0, 0.05, 0.3


def simulated(count):
    """A Matérn 3/2 field on the unit square, by random Fourier features, plus noise."""
    rng = np.random.default_rng(0)
    xy, waves = rng.uniform(size=(count, 2)), 2000 if count < 20_000 else 50
    frequencies = rng.normal(size=(waves, 2)) / np.sqrt(rng.chisquare(3, (waves, 1)) / 3) / LENGTH
    shifts = rng.uniform(0, 2 * np.pi, waves)
    field = sum(np.cos(xy @ w + shift) for w, shift in zip(frequencies, shifts, strict=True))
    return xy, SD * np.sqrt(2 / waves) * field + rng.normal(0, NOISE, count)


def priors():
    cov = pm.LogNormal("sd", 0, 0.5) ** 2 * pm.gp.cov.Matern32(2, pm.LogNormal("ls", -3, 0.5))
    return cov, pm.LogNormal("noise", -1, 0.5)


def vecchia_model(xy, y):
    with pm.Model() as model:
        cov, noise = priors()
        clue = pmc.vecchia_normal("y", y, locations=xy, mu=0, cov=cov, nugget=noise**2)
        pmc.CompositePotential("pool", clue)
    return model


def gradient_of(model):
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    function(point := np.log([SD, LENGTH, NOISE]))
    return lambda: function(point)


def against_gpboost():
    import gpboost

    xy, y = simulated(100_000)
    theirs = gpboost.GPModel(
        gp_coords=xy,
        cov_function="matern",
        cov_fct_shape=1.5,
        gp_approx="vecchia",
        num_neighbors=15,
        num_parallel_threads=1,
    )
    values = np.array([NOISE**2, SD**2, LENGTH])
    model = vecchia_model(xy, y)
    functions = {"ours": gradient_of(model), "theirs": lambda: theirs.neg_log_likelihood(values, y)}
    seconds = side_by_side(functions, rounds=7)
    print(
        f"value and gradient {seconds['ours']:.3f} s, GPBoost's value {seconds['theirs']:.3f} s, "
        f"{seconds['theirs'] / seconds['ours']:.1f} times"
    )
    point = {f"{k}_log__": np.log(x) for k, x in {"sd": SD, "ls": LENGTH, "noise": NOISE}.items()}
    ours = model.compile_logp(model.observed_RVs)(point)
    print(f"log-likelihoods: {ours:.1f} and {-functions['theirs']():.1f}")


def one_size(count):
    data = simulated(int(count))
    model, building = once(lambda: vecchia_model(*data))
    gradient, compiling = once(lambda: gradient_of(model))
    seconds = side_by_side({"ours": gradient}, rounds=3)["ours"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{int(count):,} sites: built in {building:.1f} s, compiled in {compiling:.1f} s, value "
        f"and gradient {seconds:.3f} s, process peak {peak:.2f} GB"
    )


def growth():
    for count in 10_000, 100_000, 1_000_000:
        print(in_fresh_process(__spec__.name, "one_size", count), flush=True)


def against_pymc():
    """Fit 5,000 sites and predict at 1,000 more. The exact GP would take hours to sample."""
    points, values = simulated(6000)
    (xy, new), (y, hidden) = np.split(points, [5000]), np.split(values, [5000])
    options = {"draws": 500, "tune": 500, "chains": 2, "cores": 1, "random_seed": 0, "quiet": True}

    def report(name, time, mean, sd):
        inside = abs(hidden - mean) < stats.norm.ppf(0.975) * sd
        error = np.sqrt(np.mean((hidden - mean) ** 2))
        print(
            f"{name}: {time}, RMSE {error:.4f}, 95% intervals cover {inside.mean():.1%}", flush=True
        )

    def fitted(model):
        idata, seconds = once(lambda: pm.sample(model=model, **options))
        ess = (
            az.ess(idata, var_names=["sd", "ls", "noise"]).to_dataset().to_dataarray().min().item()
        )
        means = {k: idata["posterior"][k].mean().item() for k in ("sd", "ls", "noise")}
        return (
            idata,
            means,
            f"{seconds:.0f} s, least ESS {ess:.0f}, {np.round([*means.values()], 3)}",
        )

    gradient_of(model := vecchia_model(xy, y))
    idata, means, time = fitted(model)
    draws = pmc.krige(idata, new, model=model, random_seed=0, progressbar=False)
    report(
        "Vecchia", time, draws.mean(["chain", "draw"]).values, draws.std(["chain", "draw"]).values
    )
    # The same posterior would take as many steps, those of tuning included.
    steps = 2 * idata["sample_stats"]["n_steps"].sum().item()

    with pm.Model() as exact:
        cov, noise = priors()
        gp = pm.gp.Marginal(cov_func=cov)
        gp.marginal_likelihood("y", xy, y, sigma=noise)
        mean, variance = gp.predict(new, point=means, diag=True, pred_noise=True)
    seconds = side_by_side({"exact": gradient_of(exact)}, rounds=3)["exact"]
    time = f"{seconds:.1f} s a gradient, so {steps * seconds / 3600:.0f} hours for {steps} steps"
    report("Marginal, at those means", time, mean, np.sqrt(variance))

    basis, gp = hsgp_model(xy, y)
    idata, means, time = fitted(basis)
    with basis:
        pm.Normal("new", gp.conditional("g", new), basis["noise"])
        draws = pm.sample_posterior_predictive(idata, var_names=["new"], progressbar=False)
    draws = draws["posterior_predictive"]["new"]
    report(
        f"HSGP of {gp.n_basis_vectors}",
        time,
        draws.mean(["chain", "draw"]).values,
        draws.std(["chain", "draw"]).values,
    )


def hsgp_model(xy, y):
    """With the basis that PyMC recommends for length scales within a fifth of the true one."""
    m, c = pm.gp.hsgp_approx.approx_hsgp_hyperparams(
        [0, 1], [0.8 * LENGTH, 1.2 * LENGTH], "matern32"
    )
    with pm.Model() as model:
        cov, noise = priors()
        gp = pm.gp.HSGP(m=[m, m], c=c, cov_func=cov)
        pm.Normal("y", gp.prior("f", xy), noise, observed=y)
    return model, gp


def hsgp_gradient():
    """The part of `against_pymc` that needs no sampling: one gradient of each model."""
    xy, y = (x[:5000] for x in simulated(6000))
    basis, gp = hsgp_model(xy, y)
    theirs = basis.logp_dlogp_function(ravel_inputs=True)
    theirs.set_extra_values({})
    point = np.random.default_rng(0).normal(0, 0.1, 3 + gp.n_basis_vectors)
    point[:3] = np.log([SD, LENGTH, NOISE])
    theirs(point)
    calls = {"ours": gradient_of(vecchia_model(xy, y)), "theirs": lambda: theirs(point)}
    seconds = side_by_side(calls, rounds=5)
    print(
        f"Vecchia {1e3 * seconds['ours']:.1f} ms for 3 parameters, HSGP "
        f"{1e3 * seconds['theirs']:.1f} ms for {len(point)}"
    )


def space_and_time():
    """The maximum for ozone beside the exact one, for several choices of the stations."""
    for seed in range(6):
        sites, y = ozone(seed)
        model, building = once(lambda x=sites, y=y: ozone_model(x, y))
        best = pmc.maximum_likelihood(model)
        there, highest = exact_heights(sites, y, best.estimate)
        print(
            f"built in {building:.1f} s; exact maximum {highest:.1f}, ours "
            f"{best.log_likelihood - highest:+.1f}, exact at our estimate {there - highest:+.1f}",
            flush=True,
        )


def satellite():
    (model, hidden, mean), building = once(reference.satellite_model)
    best, fitting = once(lambda: pmc.maximum_likelihood(model))
    print(best, f"built in {building:.0f} s, fitted in {fitting:.0f} s", sep="\n")
    for nearest in 30, 60:
        options = {"mu": mean, "model": model, "nearest": nearest, "random_seed": 0}
        draws, seconds = once(lambda o=options: pmc.krige(best, hidden[["lon", "lat"]], **o))
        error, coverage = reference.predictive_scores(draws, hidden["temperature"])
        print(f"{nearest} neighbours: {seconds:.0f} s, RMSE {error:.3f}, coverage {coverage:.1%}")
    print(f"process peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    name, *rest = sys.argv[1:] or ["growth"]
    jobs = against_gpboost, against_pymc, hsgp_gradient, growth, one_size, satellite, space_and_time
    {f.__name__: f for f in jobs}[name](*rest)
