"""Four laws of calibration, which hold for any model and need no reference values.

1. A right model with independent clusters is left as it is, within noise.
2. Copying each cluster's rows within it, each copy with nested effects of its own, changes nothing.
3. Without shared effects no centre moves, and the printed estimate is the draws' centre.
4. The order of rows, the scale of sample weights, and centred or non-centred form change nothing.
"""

import bambi as bmb
import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, softmax

import pymc_composite as pmc

CLUSTERS, ROWS, SITES, COPIES = 96, 8, 12, 3
EFFECTS = {"none": "", "nested": " + (1 | group)", "shared": " + (1 | site)"}


def _hurdle(rng, values):
    return values * (rng.random(len(values)) < 0.75)


def _positive(draw):
    values = draw()
    while not values.all():
        values = np.where(values > 0, values, draw())
    return values


def _negative_binomial(rng, eta):
    return rng.negative_binomial(3, 3 / (3 + np.exp(eta + 1.5)))


def _shares(eta):
    return softmax(np.c_[0 * eta[0], eta[0], eta[1]], axis=1)


def _counts(rng, shares):
    return dict(zip(["y", "y2", "y3"], rng.multinomial(8, shares).T, strict=True))


def _ordered(codes):
    return pd.Categorical(np.array(list("abc"))[codes], ordered=True)


def _censored(values, limits):
    return {"y": np.minimum(values, limits), "status": np.where(values > limits, "right", "none")}


def _sequential(rng, eta):
    goes_on = rng.logistic(eta, size=(2, len(eta))) > [[-0.7], [0.2]]
    return _ordered(goes_on[0] * (1 + goes_on[1]))


# A draw of each family, given a generator and three linear predictors.
TRIALS, SEVERAL = "p(y, 8)", "c(y, y2, y3)"
FAMILIES = {
    "asymmetriclaplace": lambda r, e: stats.laplace_asymmetric.rvs(1.3, e[0], random_state=r),
    "bernoulli": lambda r, e: 1 * (r.logistic(e[0]) > 0),
    "beta": lambda r, e: r.beta(8 * expit(e[0]), 8 * expit(-e[0])),
    "beta_binomial": lambda r, e: r.binomial(8, r.beta(5 * expit(e[0]), 5 * expit(-e[0]))),
    "binomial": lambda r, e: r.binomial(8, expit(e[0])),
    "categorical": lambda r, e: np.array(list("abc"))[r.multinomial(1, _shares(e)).argmax(axis=1)],
    "cumulative": lambda r, e: _ordered(np.digitize(r.logistic(e[0]), [-0.7, 0.8])),
    "dirichlet_multinomial": lambda r, e: _counts(
        r, (g := r.gamma(np.exp(np.c_[e[0], e[1], e[2]] + 1))) / g.sum(axis=1, keepdims=True)
    ),
    "exgaussian": lambda r, e: r.normal(e[0], 0.7) + r.exponential(1, len(e[0])),
    "exponential": lambda r, e: r.exponential(np.exp(e[0])),
    "gamma": lambda r, e: r.gamma(3, np.exp(e[0]) / 3),
    "gaussian": lambda r, e: r.normal(e[0]),
    "hurdle_gamma": lambda r, e: _hurdle(r, r.gamma(3, np.exp(e[0]) / 3)),
    "hurdle_lognormal": lambda r, e: _hurdle(r, r.lognormal(e[0], 0.7)),
    "hurdle_negativebinomial": lambda r, e: _hurdle(
        r, _positive(lambda: _negative_binomial(r, e[0]))
    ),
    "hurdle_poisson": lambda r, e: _hurdle(r, _positive(lambda: r.poisson(np.exp(e[0] + 1)))),
    "laplace": lambda r, e: r.laplace(e[0]),
    "lognormal": lambda r, e: r.lognormal(e[0], 0.7),
    "multinomial": lambda r, e: _counts(r, _shares(e)),
    "negativebinomial": lambda r, e: _negative_binomial(r, e[0]),
    "poisson": lambda r, e: r.poisson(np.exp(e[0])),
    "sratio": lambda r, e: _sequential(r, e[0]),
    "t": lambda r, e: e[0] + r.standard_t(4, len(e[0])),
    "vonmises": lambda r, e: r.vonmises(e[0] / 2, 5),
    "wald": lambda r, e: r.wald(np.exp(e[0]), 5),
    "weibull": lambda r, e: np.exp(e[0]) * r.weibull(1.5, len(e[0])),
    "zero_inflated_binomial": lambda r, e: _hurdle(r, r.binomial(8, expit(e[0]))),
    "zero_inflated_negativebinomial": lambda r, e: _hurdle(r, _negative_binomial(r, e[0])),
    "zero_inflated_poisson": lambda r, e: _hurdle(r, r.poisson(np.exp(e[0] + 1))),
}
RESPONSES = {
    "beta_binomial": TRIALS,
    "binomial": TRIALS,
    "zero_inflated_binomial": TRIALS,
    "multinomial": SEVERAL,
    "dirichlet_multinomial": SEVERAL,
}
# By name: the family, the formula, and the draw.
MODELS = {
    name: (name, f"{RESPONSES.get(name, 'y')} ~ x + w", draw) for name, draw in FAMILIES.items()
}
MODELS |= {
    "censored": (
        "gaussian",
        "censored(y, status) ~ x + w",
        lambda r, e: _censored(r.normal(e[0]), r.normal(0.8, 1, len(e[0]))),
    ),
    "censored_weibull": (
        "weibull",
        "censored(y, status) ~ x + w",
        lambda r, e: _censored(FAMILIES["weibull"](r, e), r.exponential(2, len(e[0]))),
    ),
    "truncated": (
        "gaussian",
        "truncated(y, -1, 10) ~ x + w",
        lambda r, e: stats.truncnorm.rvs(-1 - e[0], 10 - e[0], e[0], random_state=r),
    ),
    "weighted": (
        "gaussian",
        "weighted(y, weight) ~ x + w",
        lambda r, e: {"y": r.normal(e[0]), "weight": r.uniform(0.7, 1.3, len(e[0]))},
    ),
    "offset": (
        "poisson",
        "y ~ x + w + offset(exposure)",
        lambda r, e: {
            "exposure": (t := r.normal(0, 0.5, len(e[0]))),
            "y": r.poisson(np.exp(e[0] + t)),
        },
    ),
}


def simulated(name, effects):
    rng, cluster = np.random.default_rng(0), np.arange(CLUSTERS * ROWS) // ROWS
    site, x, w = cluster % SITES, rng.normal(size=len(cluster)), rng.normal(size=CLUSTERS)[cluster]
    group = {"none": 0 * site, "nested": cluster, "shared": site}[effects]
    eta = 0.4 * x + 0.3 * w + (effects != "none") * rng.normal(0, 0.7, (3, CLUSTERS))[:, group]
    drawn = MODELS[name][2](rng, eta)
    columns = drawn if isinstance(drawn, dict) else {"y": drawn}
    return pd.DataFrame(
        {"cluster": cluster, "group": cluster, "site": site, "x": x, "w": w} | columns
    )


def calibrated(name, effects, data, **options):
    family, formula, _ = MODELS[name]
    link = "log" if family in ("gamma", "wald") else None
    model = bmb.Model(formula + EFFECTS[effects], data, family=family, link=link, **options)
    return pmc.calibrate(model, clusters="cluster", progressbar=False)


def departures(name, effects, sample=True):
    """Give, for each law, the largest departure from it over what its noise allows."""
    data = simulated(name, effects)
    fit = calibrated(name, effects, data).godambe
    copies = pd.concat([data.assign(group=data["group"] + k * CLUSTERS) for k in range(COPIES)])
    model = calibrated(name, effects, copies.reset_index(drop=True))
    mixed = data.sample(frac=1, random_state=0).reset_index(drop=True)
    mixed = mixed.assign(weight=100 * mixed["weight"]) if "weight" in data else mixed
    other = calibrated(name, effects, mixed, noncentered=False).godambe
    # A scale's scores are squares, and so its error is about twice as noisy as a coefficient's.
    noise = np.where(fit.se.index.str.match(r"(x|w|Intercept)(\[|$)"), 1, 2)

    # An effect's sd is narrowed only on good evidence, and its posterior can be far from normal.
    noise = np.where(fit.se.index.str.contains(r"\|group_sigma"), 4, noise)

    def apart(second, centres, widths):
        shift = abs(second.estimate - fit.estimate) / fit.se / centres
        return max((shift / noise).max(), (abs(np.log(second.se / fit.se)) / widths / noise).max())

    # An error has a relative noise of 1 / sqrt(2 df). Kinks add to it, and so do pilots.
    rough = effects == "shared" or "laplace" in name
    allowed = 4 * np.hypot((2 * fit.df) ** -0.5, 0.08 * rough)
    ratios = np.log(fit.se / fit.naive_se)
    found = {
        1: max(
            (abs(ratios) / allowed / noise**0.5).max(), abs(ratios.median()) / (0.2 + 0.1 * rough)
        ),
        2: apart(model.godambe, 0.3, 0.25 if rough else 0.12),
        4: apart(other, 0.3, 0.25) if rough else apart(other, 0.02, 0.02),
    }
    if sample and effects == "nested":
        idata = model.fit(draws=400, tune=400, chains=2, cores=1, random_seed=0, quiet=True)
        table = pmc.check_calibration(idata, model)
        shifts = table["shift"], (table["median"] - fit.estimate) / fit.se
        found[3] = max((abs(shift) / noise).max() for shift in shifts) / 0.4
    assert (*fit.doubts, *model.godambe.doubts, *other.doubts) == ()
    return found
