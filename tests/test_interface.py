"""What all public functions, and all results, have in common."""

import inspect
import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_composite as pmc
from tests.helpers import snapshot

QUIET = {"random_seed": 0, "progressbar": False}
Z = np.random.default_rng(0).normal(size=40)


def public_functions():
    for name in [*pmc.__all__, "CompositeClassifier"]:
        item = getattr(pmc, name)
        members = vars(item) if inspect.isclass(item) else {name: item}
        for key in members:
            member = getattr(item, key) if inspect.isclass(item) else item
            if callable(member) and (key[0] != "_" or key in ("__init__", "__new__")):
                yield member


def test_no_public_argument_takes_just_anything():
    arguments = [p for f in public_functions() for p in inspect.signature(f).parameters.values()]
    assert len(arguments) > 300
    assert [p for p in arguments if p.annotation is Any and p.kind != p.VAR_KEYWORD] == []


def test_calibrate_spells_out_the_arguments_of_godambe():
    ours, theirs = (dict(inspect.signature(f).parameters) for f in (pmc.calibrate, pmc.godambe))
    assert ours == theirs | {name: ours[name] for name in ("method", "small_sample")}


def test_the_classifier_is_listed():
    assert {"CompositeClassifier", *pmc.__all__} <= set(dir(pmc))


def cycle():
    graph = pmc.FactorGraph()
    ring = graph.add_variables("spin", 3, [-1, 1])
    graph.add_factors([ring, ring[[1, 2, 0]]], np.eye(2))
    graph.add_factors([ring], [0.0, 1.0])
    return graph


def test_every_result_has_a_table_and_a_verdict():
    with pm.Model():
        pm.Normal("z", pm.Normal("mu"), observed=Z)
        results = [
            pmc.godambe(progressbar=False),
            pmc.maximum_likelihood(),
            pmc.empirical_bayes("mu", **QUIET),
            pmc.log_evidence(method="importance", **QUIET),
        ]
    odds = pmc.hypothesis_odds(lambda t: pmc.Clue("z", pm.Normal.dist(t), 1.0), [0, 1], **QUIET)
    graph = cycle()
    results += [
        results[0].test({"mu": 0}),
        odds,
        pmc.explain([[0.0, 1.0]]),
        graph.eliminate(),
        graph.most_probable(),
    ]
    for result in results:
        assert isinstance(result.summary(), pd.DataFrame)
        assert np.all(result.reliable)
        assert result.doubts == ()
    assert results[3].summary()["value"].item() == results[3].value
    assert results[-1].summary()["state"].to_dict() == {f"spin[{i}]": 1 for i in range(3)}
    assert results[-2].summary().loc[("spin[2]", 1)].item() == results[-2].marginals["spin"][2, 1]
    loopy = graph.propagate(progressbar=False)
    assert not loopy.reliable
    assert "approximate" in loopy.doubts[0]


def needle():
    """Declare a parameter whose likelihood is 0 but where no search would look."""
    x = pm.Normal("x", 0, 1000)
    return x, pm.math.switch(abs(x - 123) < 0.01, 1e-3, -1.0)


def needle_clue(theta):
    x, sd = needle()
    return pmc.Clue("z", pm.Normal.dist(x + theta, sd), 123 + 1e-3 * Z)


FITS = {
    "godambe": lambda **o: pmc.godambe(**QUIET, **o).estimate["x"],
    "calibrate": lambda **o: pmc.calibrate(**QUIET, **o).godambe.estimate["x"],
    "maximum_likelihood": lambda **o: pmc.maximum_likelihood(**o).estimate["x"],
    "empirical_bayes": lambda **o: pmc.empirical_bayes("x", **QUIET, **o).estimate["x"],
    "clue_posteriors": lambda **o: pmc.clue_posteriors(**QUIET, **o)["posterior"]["x"].mean(),
    "simulation_study": lambda **o: pmc.simulation_study(
        lambda *_: {"data": 123 + 1e-3 * Z}, {"x": 0}, sizes=40, repeats=2, **QUIET, **o
    )["bias"].item(),
}


@pytest.mark.parametrize("name", FITS)
def test_initvals_lead_to_a_fit_that_is_out_of_reach_without(name):
    with pm.Model() as model:
        dist = pm.Normal.dist(*needle())
        pmc.CompositePotential("pool", pmc.Clue("z", dist, pm.Data("data", 123 + 1e-3 * Z)))
        before = snapshot(model), dict(model.rvs_to_initial_values)
        assert FITS[name](initvals={model["x"]: 123}) == pytest.approx(
            123 + 1e-3 * Z.mean(), abs=2e-5
        )
        assert (snapshot(model), dict(model.rvs_to_initial_values)) == before
        with pytest.raises(ValueError, match="`initvals` names 'y'"):
            FITS[name](initvals={"y": 1})


def test_initvals_serve_integrals():
    options = {"method": "laplace", **QUIET}
    with pm.Model():
        pmc.CompositePotential("pool", needle_clue(0))
        with pytest.raises(ValueError, match="give `initvals`"):
            pmc.log_evidence(**options)
        found = pmc.log_evidence(initvals={"x": 123}, **options)
    at_mode = (
        stats.norm.logpdf(Z, Z.mean()).sum() + 40 * np.log(1e3) + stats.norm.logpdf(123, 0, 1e3)
    )
    assert found.value == pytest.approx(at_mode + np.log(1e-3 * np.sqrt(2 * np.pi / 40)))
    odds = pmc.hypothesis_odds(needle_clue, [0.0, 1e-3], initvals={"x": 123}, **options)
    assert odds.log_bayes_factor[1] == pytest.approx(0, abs=1e-6)


def test_initvals_by_label_and_on_the_transformed_scale():
    with pm.Model(coords={"side": ["left", "right"]}):
        x = pm.Normal("x", 0, 1e-3, dims="side")
        pm.Normal("z", x**2, pm.HalfNormal("s"), observed=9 + Z.reshape(20, 2))
        for signs in [1, -1], [-1, 1]:
            start = {"x": pd.Series(3 * np.array(signs), ["right", "left"]), "s_log__": 0.0}
            assert (
                np.sign(pmc.maximum_likelihood(initvals=start).estimate[:2]).tolist() == signs[::-1]
            )
        for bad, message in [({"s": -1}, "inside its range"), ({"x": [1, 2, 3]}, r"shape \(2,\)")]:
            with pytest.raises(ValueError, match=message):
                pmc.maximum_likelihood(initvals=bad)


def cut_off_prior():
    x = pm.Normal("x", pm.Normal("m"), transform=pm.distributions.transforms.log, initval=1)
    pm.Normal("z", x, observed=Z)


def one_row(*_):
    return {"data": np.zeros((1, 2))}


def study_model():
    pm.Normal("z", pm.Normal("m"), observed=pm.Data("data", Z.reshape(20, 2)))


def unequal_rows():
    study_model()
    pm.Normal("y", pm.modelcontext(None)["m"], observed=Z)


STUDY = {"sizes": 1, "repeats": 2, **QUIET}
MISHAPS = [
    (cut_off_prior, pmc.empirical_bayes, ["m"], QUIET),
    (cut_off_prior, pmc.log_evidence, [], QUIET),
    (study_model, pmc.simulation_study, [one_row, {"m": 0}], STUDY),
    (unequal_rows, pmc.simulation_study, [one_row, {"m": 0}], STUDY),
    (study_model, pmc.godambe, [], {"clusters": np.arange(20) // 5, "small_sample": False}),
    (dict, pmc.CompositePotential, ["p", pmc.Clue("z", pm.Normal.dist(), Z), -1], {}),
    (dict, pmc.pool, [np.zeros((2, 2)), [1, 0, 0]], {}),
]


@pytest.mark.parametrize(("declare", "function", "arguments", "options"), MISHAPS)
def test_advice_names_only_arguments_that_the_function_has(declare, function, arguments, options):
    with pm.Model(), warnings.catch_warnings(action="error", category=pmc.CompositeWarning):
        declare()
        with pytest.raises((ValueError, pmc.CompositeWarning)) as raised:
            function(*arguments, **options)
    named = set(re.findall(r"`(\w+)[`=]", str(raised.value)))
    assert named <= {*inspect.signature(function).parameters, *pmc.__all__}


@pytest.mark.slow
def test_doubtful_chains_are_not_sent_to_a_method_that_the_function_lacks():
    with pm.Model():
        dist = pm.Normal.dist(pm.Normal("x", 0, pm.LogNormal("s", 0, 5), shape=8))
        pmc.CompositePotential("pool", pmc.Clue("z", dist, np.zeros(8)))
        with pytest.warns(pmc.CompositeWarning, match="in doubt") as seen:
            pmc.clue_posteriors(**QUIET)
    assert "method" not in str(seen[0].message)
