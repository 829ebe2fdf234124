"""Clustered data that a hierarchical model gets wrong, and the models that people would fit."""

import numpy as np
import pymc as pm
from scipy.interpolate import BSpline
from scipy.signal import lfilter
from scipy.special import expit, logit

import pymc_composite as pmc

SITES, PATIENTS, KNOTS = 30, 25, 40


def _data(example, *names):
    return [pm.Data(name, example[name]) for name in names]


def _patients_at_sites(rng, visits):
    site = np.repeat(np.arange(SITES), rng.integers(2, 15, SITES))
    patient = np.repeat(np.arange(len(site)), visits)
    return site[patient], patient, rng.integers(2, size=len(site))[patient] * 1.0


def sites(size, rng):
    """Site effects of sd 0.3; 6 visits of each patient, correlated at 0.6."""
    site, patient, treated = _patients_at_sites(rng, 6)
    effect = rng.normal(0, 0.3, SITES)
    noise = 0.6**0.5 * rng.normal(size=patient[-1] + 1)[patient] + rng.normal(
        0, 0.4**0.5, len(site)
    )
    y = 1 + 0.5 * treated + effect[site] + noise
    return {"site": site, "treated": treated, "values": y, "effect": effect, "cluster": patient}


def sites_model(example, centred=False, binary=False):
    with pm.Model() as model:
        site, treated, y = _data(example, "site", "treated", "values")
        tau = pm.HalfNormal("tau", 1)
        if centred:
            effect = pm.Normal("effect", 0, tau, shape=SITES)
        else:
            effect = pm.Deterministic("effect", tau * pm.Normal("z", shape=SITES))
        mean = pm.Normal("intercept", 0, 3) + pm.Normal("treatment", 0, 3) * treated + effect[site]
        if binary:
            pm.Bernoulli("y", logit_p=mean, observed=y)
        else:
            pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=y)
    return model


def logistic(rate):
    """Site effects of sd 0.6; 5 answers, each reusing the patient's noise 85% of the time."""

    def simulate(size, rng):
        site, patient, treated = _patients_at_sites(rng, 5)
        effect, own = rng.normal(0, 0.6, SITES), rng.logistic(size=patient[-1] + 1)[patient]
        noise = np.where(rng.random(len(site)) < 0.85, own, rng.logistic(size=len(site)))
        y = (logit(rate) + effect[site] + noise > 0).astype(int)
        return {"site": site, "treated": treated, "values": y, "effect": effect, "cluster": patient}

    return simulate


def _basis(times, count=KNOTS):
    knots = np.arange(-3, count + 1) / (count - 3)
    return BSpline.design_matrix(times, knots, 3).toarray()


GRID = _basis(np.linspace(0.025, 0.975, 20))


def spline(size, rng):
    """A random walk of 40 B-splines; 30 patients, each with errors that are smooth in time."""
    times, steps = rng.random((30, 20)), rng.normal(0, 0.3, KNOTS - 1)
    covariance = 0.8 * np.exp(-abs(times[..., None] - times[:, None]) / 0.3) + 0.2 * np.eye(20)
    noise = np.linalg.cholesky(covariance) @ rng.normal(size=(30, 20, 1))
    patient, basis, weights = (
        np.repeat(np.arange(30), 20),
        _basis(times.ravel()),
        np.r_[0, steps.cumsum()],
    )
    treated = patient % 2 - 0.5
    y = basis @ weights + 0.5 * treated + noise.ravel()
    known = {"curve": GRID @ weights, "steps": steps, "cluster": patient}
    return {"basis": basis, "treated": treated, "values": y, **known}


def spline_model(example):
    with pm.Model() as model:
        basis, treated, y = _data(example, "basis", "treated", "values")
        weights = pm.GaussianRandomWalk(
            "weights", 0, 0.3, init_dist=pm.Normal.dist(0, 3), steps=KNOTS - 1
        )
        pm.Deterministic("curve", GRID @ weights)
        pm.Deterministic("steps", weights[1:] - weights[:-1])
        mean = basis @ weights + pm.Normal("treatment", 0, 3) * treated
        pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=y)
    return model


def own(size, rng):
    """An intercept for each patient, and random slopes that the model leaves out."""
    patient, time = np.repeat(np.arange(PATIENTS), 8), np.tile(np.linspace(-1, 1, 8), PATIENTS)
    effect, slopes, treated = (
        rng.normal(0, 0.8, PATIENTS),
        rng.normal(1, 1, PATIENTS),
        patient % 2 - 0.5,
    )
    y = (
        1
        + effect[patient]
        + slopes[patient] * time
        + 0.5 * treated
        + rng.normal(0, 0.57**0.5, len(time))
    )
    return {"time": time, "treated": treated, "values": y, "effect": effect, "cluster": patient}


def own_model(example):
    with pm.Model() as model:
        time, treated, y, patient = _data(example, "time", "treated", "values", "cluster")
        effect = pm.Deterministic(
            "effect", pm.HalfNormal("tau", 2) * pm.Normal("z", shape=PATIENTS)
        )
        mean = pm.Normal("intercept", 0, 3) + pm.Normal("slope", 0, 3) * time + effect[patient]
        mean += pm.Normal("treatment", 0, 3) * treated
        pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=y)
    return model


def trial(binary):
    """Clinics of 4 to 12 patients, with 4 visits each. Half of the clinics are treated.

    The clinics have effects, and for a normal outcome trends, that the model leaves out.
    """

    def simulate(count, rng):
        clinic_of = np.repeat(np.arange(count), np.linspace(4, 12, count).round().astype(int))
        patient, time = (
            np.repeat(np.arange(len(clinic_of)), 4),
            np.tile([-3, -1, 1, 3], len(clinic_of)) / 3,
        )
        clinic = clinic_of[patient]
        treated = rng.permutation(np.arange(count) % 2)[clinic] * 1.0
        mean = -0.3 + 0.5 * treated + 0.4 * time
        mean += rng.normal(0, 0.6, count)[clinic] + rng.normal(0, 0.8, len(clinic_of))[patient]
        if binary:
            y = (rng.random(len(mean)) < expit(mean)).astype(int)
        else:
            y = rng.normal(mean + rng.normal(0, 0.4, count)[clinic] * time, 0.7)
        x = np.column_stack([np.ones(len(y)), treated, time])
        return {"x": x, "group": patient, "values": y, "cluster": clinic}

    return simulate


def intercepts_model(example, binary=False):
    """A regression with an intercept for each `group`, and with any survey weights."""
    with pm.Model() as model:
        x, group, y = _data(example, "x", "group", "values")
        effect = pm.HalfNormal("tau", 2) * pm.Normal("z", shape=len(set(example["group"])))
        mean = x @ pm.Normal("b", 0, 5, shape=3) + effect[group]
        if binary:
            pm.Bernoulli("y", logit_p=mean, observed=y)
        elif "weights" in example:
            clue = pmc.Clue("y", pm.Normal.dist(mean, pm.HalfNormal("sigma", 3)), y)
            pmc.CompositePotential("pool", clue, sample_weight=_data(example, "weights")[0])
        else:
            pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=y)
    return model


def meta(count, rng):
    """Studies with 1 to 10 effect sizes each, which share the study's own effect and its errors."""
    study = np.repeat(np.arange(count), np.geomspace(1, 10, count).round().astype(int))
    error = rng.uniform(0.1, 0.3, count)[study]
    x = np.column_stack(
        [np.ones(len(study)), rng.normal(size=count)[study], rng.normal(size=len(study))]
    )
    noise = error * (rng.normal(size=count)[study] + rng.normal(size=len(study))) / 2**0.5
    y = (
        x @ [0.4, 0.1, 0]
        + rng.normal(0, 0.3, count)[study]
        + rng.normal(0, 0.4, len(study))
        + noise
    )
    return {"x": x, "error": error, "values": y, "cluster": study}


def meta_model(example):
    with pm.Model() as model:
        x, error, y = _data(example, "x", "error", "values")
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau", 1), shape=len(example["error"]))
        pm.Normal("y", x @ pm.Normal("b", 0, 5, shape=3) + effect, error, observed=y)
    return model


def panel(size, rng):
    """40 firms in 25 years. The years have shocks, in the outcome and in a covariate."""
    firm, year = np.divmod(np.arange(1000), 25)
    varying = rng.normal(size=25)[year] + rng.normal(size=40)[firm] + rng.normal(size=1000)
    x = np.column_stack([np.ones(1000), varying, firm % 2])
    y = rng.normal(
        x @ [1, 0.5, 0.3] + rng.normal(size=40)[firm] + rng.normal(0, 0.6, 25)[year], 0.8
    )
    return {"x": x, "group": firm, "values": y, "cluster": pmc.Crossed(firm, year)}


def survey(size, rng):
    """15 strata of 4 PSUs of 8. Those with a high level and a steep slope are drawn more."""
    psu, tilt = np.arange(480) // 8, 0.4
    level, slope = rng.normal(tilt, 1, (2, 60))
    x = np.column_stack([np.ones(480), rng.normal(size=480), rng.normal(size=60)[psu]])
    y = rng.normal(x @ [1, 0.5, 0] + 0.7 * level[psu] + 0.3 * slope[psu] * x[:, 1])
    weights = 500 * np.exp(-tilt * (level + slope))[psu] * rng.uniform(0.7, 1.3, 480)
    return {
        "x": x,
        "group": psu,
        "values": y,
        "weights": weights,
        "cluster": psu,
        "stratum": psu // 4,
    }


DAYS = _basis(np.linspace(0, 0.999, 1000), 15)


def series(size, rng):
    """A smooth trend in 1,000 days. The noise and the covariate are AR(0.7), of variance 1."""
    covariate, noise = lfilter([0.51**0.5], [1, -0.7], rng.normal(size=(2, 1100)))[:, 100:]
    trend = DAYS @ np.r_[0, rng.normal(0, 0.7, 14).cumsum()]
    return {
        "covariate": covariate,
        "values": trend + 0.5 * covariate + noise,
        "curve": trend[25::50],
    }


def series_model(example):
    with pm.Model() as model:
        covariate, y = _data(example, "covariate", "values")
        first, tau = pm.Normal.dist(0, 3), pm.HalfNormal("tau", 1)
        trend = DAYS @ pm.GaussianRandomWalk("weights", 0, tau, init_dist=first, steps=14)
        pm.Deterministic("curve", trend[25::50])
        mean = trend + pm.Normal("slope", 0, 3) * covariate
        pm.Normal("y", mean, pm.HalfNormal("sigma", 3), observed=y)
    return model


def regression(count, rng):
    """Clusters of 4 to 40 rows. One covariate is the cluster's, and one is half the cluster's."""
    cluster = np.repeat(np.arange(count), np.geomspace(4, 40, count).round().astype(int))
    shared, each = rng.normal(size=(3, count))[:, cluster], rng.normal(size=(2, len(cluster)))
    x = np.column_stack([np.ones(len(cluster)), shared[0], (shared[1] + each[0]) / 2**0.5])
    return {"x": x, "values": x @ [1, 0.5, 0] + (shared[2] + each[1]) / 2**0.5, "cluster": cluster}


def regression_model(example, quantile=None):
    with pm.Model() as model:
        x, y = _data(example, "x", "values")
        mean, scale = x @ pm.Normal("b", 0, 10, shape=3), pm.HalfNormal("sigma", 10)
        if quantile is None:
            pm.Normal("y", mean, scale, observed=y)
        else:
            pm.AsymmetricLaplace("y", mu=mean, b=1 / scale, q=quantile, observed=y)
    return model
