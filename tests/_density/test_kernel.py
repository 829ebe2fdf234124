"""Both ways to run a graph agree with PyTensor, and nothing is compiled without need."""

from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_composite as pmc
from pymc_composite._density import Kernel, kernel
from tests.helpers import assert_within_errors

X = np.array([[-800.0, -3, -1e-9], [0.5, 2, 800]])
SMALL = np.array([1, 3, 100], dtype="int8")
# Each graph, and the same from NumPy and SciPy. Naive forms of the first three would overflow.
GRAPHS = {
    "softplus": (lambda x: pt.log(1 + pt.exp(x)), np.logaddexp(0, X)),
    "logsumexp": (lambda x: pt.logsumexp(x, axis=1), special.logsumexp(X, axis=1)),
    "log1mexp": (lambda x: pt.log1mexp(-abs(x)), np.log(-np.expm1(-abs(X)))),
    "trigamma": (lambda x: pt.tri_gamma(abs(x)), special.polygamma(1, abs(X))),
    "small integers": (lambda x: pt.log(SMALL * (x > 0) + 1.0), np.log(SMALL * (X > 0) + 1.0)),
    "clip and fill": (lambda x: pt.clip(x, -1, 1) + pt.ones_like(x), np.clip(X, -1, 1) + 1),
    "indexing": (lambda x: x[:, [0, 0]].inc(1.0).sum(0), X.sum(0) + np.array([4, 0, 0])),
    "a batch": (lambda x: pt.linalg.det(x[..., None] * np.eye(3)[::-1]), -X.prod(axis=1)),
    "a loop over rows": (pt.vectorize(lambda row: row[row.argmin()], "(n)->()"), X.min(axis=1)),
    "a cube": (lambda x: x**3 @ x.T, X**3 @ X.T),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_numpy_runs_the_graph(name):
    x, (graph, expected) = pt.matrix(shape=X.shape), GRAPHS[name]
    made, given = Kernel([x], [graph(x)]), X.copy()
    assert not made.uses_numba(compiled=False)
    assert_allclose(made.function()(given)[0], expected, rtol=1e-6, atol=1e-300)
    assert (given == X).all()


def test_a_compiled_log1p_loses_no_digits():
    x, values = pt.vector(), np.r_[-1, -1 + 1e-9, -0.3, -1e-300, 0, 1e-17, 3e-9, 0.7, 1e300, np.inf]
    with np.errstate(divide="ignore"):
        assert_allclose(
            Kernel([x], [pt.log1p(x)]).function(True)(values)[0], np.log1p(values), rtol=1e-15
        )


def test_a_loop_is_compiled_instead():
    x = pt.vector(shape=(3,))
    sums = pytensor.scan(lambda a, total: total + a, [x], [pt.zeros(())], return_updates=False)
    made = Kernel([x], [sums])
    assert made.uses_numba(compiled=False)
    assert made.function()(np.arange(3.0))[0].tolist() == [0, 1, 3]


def test_a_kernel_serves_threads_and_survives_a_pickle():
    x, data = pt.vector(shape=(3,)), np.array([0.3, 1.7, 2.9])
    made = cloudpickle.loads(cloudpickle.dumps(Kernel([x], [pt.exp(x * data).sum()])))
    points = np.random.default_rng(0).normal(size=(200, 3))
    for function in map(made.function, [False, True]):
        with ThreadPoolExecutor(4) as threads:
            values = [value for (value,) in threads.map(function, points)]
        assert_allclose(values, np.exp(points * data).sum(axis=1))


@pytest.fixture
def compiled(monkeypatch):
    """The distinct functions that Numba was asked for."""
    seen, bare = set(), kernel.numba_function
    monkeypatch.setattr(kernel, "numba_function", lambda f: seen.add(f) or bare(f))
    pmc.clear_caches()
    return seen


def normal_mean(z, scale=1.3):
    with pm.Model() as model:
        pmc.CompositePotential("pool", pmc.Clue("z", pm.Normal.dist(pm.Normal("mu"), scale), z))
    return model


def test_a_few_evaluations_compile_nothing(compiled):
    model = normal_mean(np.random.default_rng(0).normal(size=50))
    pmc.calibrate(model, progressbar=False)
    pmc.maximum_likelihood(model)
    for method in "laplace", "importance", "smc":
        pmc.log_evidence(model, method=method, random_seed=0, progressbar=False)
    assert not compiled


def test_new_values_of_the_data_compile_nothing_until_the_caches_are_cleared(compiled):
    rng, options = np.random.default_rng(0), {"random_seed": 0, "progressbar": False}
    for scale in 1.3, 0.7, 2.9:
        z = rng.normal(size=20)
        found = pmc.log_evidence(normal_mean(z, scale), **options)
        truth = stats.multivariate_normal.logpdf(z, cov=1 + scale**2 * np.eye(20))
        assert_within_errors(found.value, found.mcse, truth)
    assert len(compiled) == 1
    pmc.clear_caches()
    assert pmc.log_evidence(normal_mean(z, scale), **options).value == found.value
    assert len(compiled) == 2
