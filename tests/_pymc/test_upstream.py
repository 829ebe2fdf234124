"""Each private name of another library still does what this one relies on."""

import copy
import subprocess
import sys

import bambi
import numba
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.random.op import RandomVariable

from pymc_composite._density import Kernel
from pymc_composite._pymc import upstream
from tests.helpers import QUICK, assert_moments


def test_pymc_consults_what_is_registered():
    class OwnRV(RandomVariable):
        name, signature, dtype = "own", "->()", "float64"

    upstream.register_logprob(OwnRV)(lambda op, values, *inputs, **_: 2 * values[0])
    upstream.register_support_point(OwnRV)(lambda op, rv, *inputs: pt.constant(7.0))
    upstream.register_resize(OwnRV)(lambda op, rv, new_size, expand: pt.zeros(new_size) + 5)
    _, rv = OwnRV()(rng=pt.random.shared_rng(seed=0), return_next_rng=True)
    assert pm.logp(rv, 3.0).eval(mode=QUICK) == 6
    assert support_point(rv).eval(mode=QUICK) == 7
    assert change_dist_size(rv, (2,)).eval(mode=QUICK).tolist() == [5, 5]


def test_a_stopped_gradient_is_vectorised_without_a_loop():
    x, rows = pt.vector(), pt.matrix()
    stacked = vectorize_graph(upstream.stop_gradient(x), {x: rows})
    assert stacked.owner.op == upstream.stop_gradient
    assert pt.grad((stacked * rows).sum(), rows).eval({rows: [[3.0]]}, mode=QUICK) == 3


def test_the_default_transform_is_the_one_that_a_model_chooses():
    with pm.Model() as model:
        variables = pm.Normal("free"), pm.HalfNormal("positive"), pm.Beta("share", 1, 1)
    for rv in variables:
        assert upstream.default_transform(rv) is model.rvs_to_transforms[rv]


def test_the_registered_log_density_is_the_one_that_pymc_uses():
    rv = pm.Exponential.dist(2.0)
    direct = upstream.pymc_logprob(type(rv.owner.op))(rv.owner.op, [3.0], *rv.owner.inputs)
    assert direct.eval(mode=QUICK) == pytest.approx(np.log(2) - 6)


def test_a_custom_distribution_gives_up_its_function():
    def function(mu, size):
        return pm.Normal.dist(mu, size=size)

    op = pm.CustomDist.dist(1.0, dist=function).owner.op
    assert upstream.custom_dist_function(op) is function


def test_private_classes_are_those_of_their_distributions():
    assert isinstance(pm.HurdleGamma.dist(0.5, 2, 3).owner.op, upstream.HurdleRV)
    sd_dist = pm.HalfNormal.dist(shape=2)
    packed = pm.LKJCholeskyCov.dist(eta=2, n=2, sd_dist=sd_dist, compute_corr=False)
    assert isinstance(packed.owner.op, upstream.LKJCholeskyCovRV)
    assert isinstance(packed.owner.inputs[-1].owner.op, type(sd_dist.owner.op))


def test_a_variable_prints_as_a_registered_one_does():
    with pm.Model():
        registered = pm.Normal("x", 1, 2)
    ours = pm.Normal.dist(1, 2)
    ours.name = "x"
    upstream.print_as_distribution(ours)
    assert (ours.str_repr(), ours._repr_latex_()) == (
        registered.str_repr(),
        registered._repr_latex_(),
    )


def test_priors_are_printed_after_a_name():
    with pm.Model():
        prior, variable = pm.Gamma("rate", 2, 1), pm.Normal("x")
    variable.owner.op = copy.copy(variable.owner.op)
    upstream.print_with_priors(variable, [prior])
    assert variable.str_repr().startswith("x ~ Normal[rate ~ Gamma(2")


def test_the_means_that_bambi_takes_from_its_predictors():
    model = bambi.Model("y ~ x", pd.DataFrame({"x": [1.0, 2, 6], "y": [0.0, 1, 3]}))
    model.build()
    assert upstream.bambi_centring(model) == {"Intercept": {"x": [3]}}


def test_a_bambi_model_keeps_its_rows_and_a_copy_has_terms_of_its_own():
    data = pd.DataFrame({"x": [1.0, np.nan, 6], "y": [0.0, 1, 3], "other": 0}, index=[7, 8, 5])
    model = bambi.Model("y ~ x", data, dropna=True)
    pd.testing.assert_frame_equal(
        upstream.bambi_rows(model), data.dropna()[["x", "y"]], check_like=True
    )
    upstream.bambi_copy(model).set_alias({"x": "a", "y": "b", "sigma": "c"})
    model.build()
    assert {"x", "y", "sigma"} <= set(model.backend.model.named_vars)


def test_a_refusal_sees_every_variable_of_the_model():
    class GuardedRV(RandomVariable):
        name, signature, dtype = "guarded", "->()", "float64"

    def names_in_the_test_model(node, valued):
        return ", ".join(sorted(rv.name for rv, _ in valued))

    upstream.refuse_when_scored([GuardedRV], names_in_the_test_model)
    with pm.Model() as model:
        model.register_rv(
            GuardedRV()(rng=pt.random.shared_rng(seed=0), return_next_rng=True)[1], "a"
        )
        pm.Normal("b", observed=0.0)
    with pytest.raises(ValueError, match=r"^a, b$"):
        model.logp()


def test_the_bare_numba_function():
    x, y = pt.vectors("xy")
    function = upstream.numba_function(pytensor.function([x, y], [x - y, y], mode="NUMBA"))
    assert [v.tolist() for v in function(np.array([3.0]), np.array([1.0]))] == [[2], [1]]


def test_numba_reads_arrays_from_a_table():
    arrays = np.arange(6.0).reshape(2, 3), np.array(7, "int8"), np.array([False, True])
    read, table = upstream._table_reader(numba.typeof(arrays)), upstream._array_table(arrays)

    @numba.cfunc(numba.float64(numba.types.voidptr))
    def total(address):
        matrix, number, flags = read(address)
        return matrix[1, 1] + 10 * number[()] + 100 * flags[1] + 1000 * matrix.shape[1]

    assert total.ctypes(table.ctypes.data) == 3174


def test_nutpie_gives_its_draws_and_tells_a_wall_from_a_divergence():
    x, shares = pt.vector(shape=(1,)), []
    half_normal = Kernel([x], [pt.switch(x[0] > 0, -(x[0] ** 2) / 2, -np.inf), -x])
    draws, stats = upstream.nutpie_chains(
        *half_normal.numba_form,
        after=(),
        centre=np.zeros(1),
        factor=np.eye(1),
        initial_point=lambda seed: np.ones(1),
        cached=lambda key, make: make(),
        report=shares.append,
        draws=1500,
        tune=200,
        chains=2,
        seed=0,
    )
    assert_moments(draws[..., 0], np.sqrt(2 / np.pi), 1 - 2 / np.pi)
    assert max(shares) == 1
    assert {stat.shape for stat in stats.values()} == {(2, 1500)}
    np.testing.assert_allclose(stats["lp"], -(draws[..., 0] ** 2) / 2)
    assert stats["at_wall"].any()
    assert (stats["at_wall"] == stats["diverging"]).all()


@pytest.mark.slow
def test_importing_changes_nothing_for_other_users():
    script = """
import sys, pymc, pytensor
from pytensor.compile.mode import optdb

def state():
    modules = [m for k, m in list(sys.modules.items()) if k.startswith(("pymc.", "pytensor."))]
    items = [x for m in modules for x in vars(m).values() if type(x).__name__ == "function"]
    found = {(id(f), cls): rule for f in items for cls, rule in getattr(f, "registry", {}).items()}
    theirs = {key: rule for key, rule in found.items() if "pymc_composite" not in key[1].__module__}
    return theirs, str(pytensor.config), sorted(optdb.__position__)

import pytensor.xtensor, nutpie
before = state()
import pymc_composite
after = state()
assert before[1:] == after[1:]
assert not [r for r in after[0].values() if "pymc_composite" in str(getattr(r, "__module__", ""))]
assert all(after[0][key] is rule for key, rule in before[0].items())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_kernel_factors():
    one, other = pm.gp.cov.Matern32(1, 1.0), pm.gp.cov.Cosine(1, 1.0)
    for combined in one + other, one * other, pm.gp.cov.Kron([one, other]):
        assert upstream.kernel_factors(combined) == [one, other]
