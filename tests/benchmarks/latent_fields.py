"""`vecchia_latent` beside `pm.gp.Latent`, `pm.gp.HSGP` and GPBoost.

`many_sites` and `held_out` need `gpboost`.
"""

import resource
import sys

import arviz as az
import numpy as np
import pymc as pm
from scipy import special
from scipy.spatial.distance import cdist

import pymc_composite as pmc
from tests.benchmarks.timing import in_fresh_process, once, side_by_side

LENGTH = 0.05
LEVELS = {"small counts": 1.0, "large counts": 3.75, "binary": 0.0}  # the counts average 4 and 70
PARAMETERS = ["mu", "sd", "ls"]
# PyMC's advice for length scales within a fifth of the true one.
RECOMMENDED, HSGP_MARGIN = pm.gp.hsgp_approx.approx_hsgp_hyperparams(
    [0, 1], [0.8 * LENGTH, 1.2 * LENGTH], "matern32"
)
AS_WELL = 1.02  # an HSGP predicts as well if its RMSE is within this factor of the exact GP's


def simulated(count, kind):
    """Sites in the unit square, a Matérn 3/2 field by random Fourier features, and its data."""
    rng = np.random.default_rng(0)
    xy, waves = rng.uniform(size=(count, 2)), 2000 if count < 50_000 else 50
    frequencies = rng.normal(size=(waves, 2)) / np.sqrt(rng.chisquare(3, (waves, 1)) / 3) / LENGTH
    shifts = rng.uniform(0, 2 * np.pi, waves)
    field = sum(np.cos(xy @ w + shift) for w, shift in zip(frequencies, shifts, strict=True))
    f = LEVELS[kind] + np.sqrt(2 / waves) * field
    return xy, f, rng.binomial(1, special.expit(f)) if kind == "binary" else rng.poisson(np.exp(f))


def distribution(kind):
    if kind == "binary":
        return lambda f: pm.Bernoulli.dist(logit_p=f)
    return lambda f: pm.Poisson.dist(pm.math.exp(f))


def priors():
    cov = pm.LogNormal("sd", 0, 0.5) ** 2 * pm.gp.cov.Matern32(2, pm.LogNormal("ls", -3, 0.5))
    return pm.Normal("mu", 0, 5), cov


def vecchia_model(xy, y, kind):
    with pm.Model() as model:
        mu, cov = priors()
        field = {"locations": xy, "mu": mu, "cov": cov, "progressbar": False}
        pmc.CompositePotential("pool", pmc.vecchia_latent("y", y, dist=distribution(kind), **field))
    return model


def exact_model(xy, y, kind):
    with pm.Model() as model:
        mu, cov = priors()
        f = mu + pm.gp.Latent(cov_func=cov).prior("f", xy)
        model.register_rv(distribution(kind)(f), "y", observed=y)
    return model


def hsgp_basis(points, m, cov):
    gp = pm.gp.HSGP(m=[m, m], L=[HSGP_MARGIN / 2] * 2, cov_func=cov)
    phi, scales = gp.prior_linearized(points)
    return phi.eval(), scales


def hsgp_model(points, y, kind, m, is_centred):
    """Return the model, and its basis at the sites after those observed."""
    with pm.Model() as model:
        mu, cov = priors()
        phi, scales = hsgp_basis(points, m, cov)
        if is_centred:  # in units of the true scales, so that the sampler starts well
            units = hsgp_basis(points, m, pm.gp.cov.Matern32(2, LENGTH))[1].eval()
            weights = units * pm.Normal("z", 0, scales / units, shape=m * m)
        else:
            weights = scales * pm.Normal("z", shape=m * m)
        weights = pm.Deterministic("weights", weights)
        model.register_rv(distribution(kind)(mu + phi[: len(y)] @ weights), "y", observed=y)
    return model, phi[len(y) :]


def mode_at_new_sites(cov, y, kind):
    """The field's mode at the true parameters, by Newton's method, at the sites after those seen."""
    seen, level = len(y), LEVELS[kind]
    f = np.zeros(seen) if kind == "binary" else np.log(y + 0.5) - level
    for _ in range(8):
        mean = special.expit(f) if kind == "binary" else np.exp(level + f)
        precision = mean * (1 - mean) if kind == "binary" else mean
        noisy = cov[:seen, :seen] + np.diag(1 / precision)
        weights = np.linalg.solve(noisy, f + (y - mean) / precision)
        f = cov[:seen, :seen] @ weights
    return level + cov[seen:, :seen] @ weights


def rmse(estimate, truth):
    return np.sqrt(np.mean((estimate - truth) ** 2))


def coarsest_basis(points, y, kind, hidden):
    """The fewest basis functions along an axis that predict as well as the exact GP."""
    lags = np.sqrt(3) * cdist(points, points) / LENGTH
    exact = rmse(mode_at_new_sites((1 + lags) * np.exp(-lags), y, kind), hidden)
    for m in range(12, 100, 4):
        phi, scales = hsgp_basis(points, m, pm.gp.cov.Matern32(2, LENGTH))
        root = phi * scales.eval()
        if rmse(mode_at_new_sites(root @ root.T, y, kind), hidden) < AS_WELL * exact:
            return m
    raise RuntimeError("No basis is fine enough.")


def gradient_of(model):
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    function(point := np.concatenate([x.ravel() for x in model.initial_point().values()]))
    return lambda: function(point)


def least_ess(idata):
    return az.ess(idata, var_names=PARAMETERS).to_dataset().to_dataarray().min().item()


def efficiency(name, model, predict, hidden):
    """Sample one chain, and return the least ESS per second of tuning and drawing."""
    idata = pm.sample(1000, model=model, chains=1, random_seed=0, quiet=True)
    seconds, stats = idata["posterior"].attrs["sampling_time"], idata["sample_stats"]
    print(
        f"  {name}: {seconds:.0f} s, least ESS {least_ess(idata):.0f}, "
        f"{least_ess(idata) / seconds:.2f} a second, {stats['n_steps'].mean().item():.0f} steps, "
        f"{stats['diverging'].sum().item()} divergences, RMSE {rmse(predict(idata), hidden):.3f}, "
        f"means {np.round([idata['posterior'][k].mean().item() for k in PARAMETERS], 3)}",
        flush=True,
    )
    return least_ess(idata) / seconds


def hsgp_efficiency(points, y, kind, hidden, m, is_centred):
    model, phi = hsgp_model(points, y, kind, m, is_centred)

    def predicted(idata):
        means = idata["posterior"].mean(["chain", "draw"])
        return means["mu"].item() + phi @ means["weights"].to_numpy()

    name = f"HSGP of {m} by {m}, {'centred' if is_centred else 'not centred'}"
    return efficiency(name, model, predicted, hidden)


def against_pymc(*kinds):
    """Fit 2,000 sites, and predict the field at 1,000 more."""
    for kind in kinds or LEVELS:
        points, f, y = simulated(3000, kind)
        xy, y, hidden = points[:2000], y[:2000], f[2000:]
        print(kind, flush=True)
        model = vecchia_model(xy, y, kind)

        def kriged(idata, model=model, new=points[2000:]):
            draws = pmc.krige(idata, new, model=model, random_seed=0, progressbar=False)
            return draws.mean(["chain", "draw"]).to_numpy()

        ours = efficiency("Vecchia", model, kriged, hidden)
        # Too slow to sample, so it is granted independent draws of 15 steps, with no tuning.
        seconds = side_by_side({"exact": gradient_of(exact_model(xy, y, kind))}, 3)["exact"]
        exact = 1 / (15 * seconds)
        print(f"  pm.gp.Latent: {seconds:.2f} s a gradient, so at most {exact:.2f} a second")
        coarsest = coarsest_basis(points, y, kind, hidden)
        for m in sorted({coarsest, max(coarsest, RECOMMENDED)}):
            theirs = [hsgp_efficiency(points, y, kind, hidden, m, x) for x in (True, False)]
            print(f"  {ours / max(exact, *theirs):.2f} times the best", flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
