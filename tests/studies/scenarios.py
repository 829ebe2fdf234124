"""Clustered data that a hierarchical model gets wrong, and the models that people would fit."""

import numpy as np
import pymc as pm
from scipy.interpolate import BSpline
from scipy.special import logit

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


def _basis(times):
    knots = np.arange(-3, KNOTS + 1) / (KNOTS - 3)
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
