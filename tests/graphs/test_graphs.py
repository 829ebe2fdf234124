"""Elimination and propagation, against enumeration and closed forms."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats
from scipy.special import logsumexp, softmax

import pymc_composite as pmc
from tests.helpers import QUICK, assert_moments, sample

AGREE = np.outer([-1, 1], [-1, 1])


def logs(table):
    with np.errstate(divide="ignore"):
        return np.log(table)


def build(sizes, factors):
    graph = pmc.FactorGraph()
    for name, states in sizes.items():
        graph.add_variable(name, states)
    for scope, table in factors:
        graph.add_factor(list(scope), table)
    return graph


def random_problem(seed, forest):
    """Give sizes, factors, evidence, and the log of the whole joint table under that evidence."""
    rng = np.random.default_rng(seed)
    sizes = dict(enumerate(rng.integers(1, 4, 7).tolist()))
    scopes, group = [[v] for v in rng.choice(7, 4)], np.arange(7)
    for _ in range(6):
        scope = rng.choice(7, rng.integers(2, 4), replace=False)
        if not forest or len(set(group[scope])) == len(scope):
            group[np.isin(group, group[scope])] = group[scope[0]]
            scopes.append(scope)
    factors, joint = [], np.zeros(list(sizes.values()))
    cells = np.indices(joint.shape)
    for scope in scopes:
        shape = [sizes[v] for v in scope]
        # Whole numbers make ties, and some tables are too sharp for plain probabilities.
        table = rng.integers(-2, 3, shape) * rng.choice([1.0, 1.0, 400.0])
        table[rng.random(shape) < 0.12] = -np.inf
        factors.append((list(map(int, scope)), table))
        joint += table[tuple(cells[scope])]
    evidence = {int(v): int(rng.integers(sizes[v])) for v in rng.choice(7, rng.integers(3))}
    for v, state in evidence.items():
        joint[cells[v] != state] = -np.inf
    return sizes, factors, evidence, joint


def onto(joint, *axes):
    return np.einsum(softmax(joint), range(joint.ndim), axes)


@pytest.mark.parametrize("forest", [True, False])
@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_match_enumeration(seed, forest):
    sizes, factors, evidence, joint = random_problem(seed, forest)
    graph, shuffled = build(sizes, factors), np.random.default_rng(seed).permutation(7).tolist()
    runs = [graph.eliminate, lambda e: graph.eliminate(e, order=shuffled)]
    runs += [graph.propagate] * forest
    searches = [graph.most_probable] + [lambda e: graph.most_probable(e, loopy=True)] * forest
    if joint.max() == -np.inf:
        for run in runs + searches:
            with pytest.raises(ValueError, match="impossible"):
                run(evidence)
        return
    for result in (run(evidence) for run in runs):
        assert result.exact
        assert result.log_partition == pytest.approx(logsumexp(joint), abs=1e-10)
        for v in sizes:
            np.testing.assert_allclose(result.marginals[v], onto(joint, v), atol=1e-12)
    asked = graph.eliminate(evidence, query=shuffled[:3])
    np.testing.assert_allclose(asked.joint, onto(joint, *shuffled[:3]), atol=1e-12)
    np.testing.assert_allclose(asked.marginals[shuffled[1]], onto(joint, shuffled[1]), atol=1e-12)
    assert shuffled[3] not in asked.marginals
    for best in (search(evidence) for search in searches):
        assert joint[tuple(best.values())] == joint.max() == best.log_score


@pytest.mark.parametrize("seed", range(12))
def test_tensor_tables_give_the_log_partition_and_its_gradient(seed):
    sizes, factors, evidence, joint = random_problem(seed, forest=False)
    scope, shift = factors[-1][0], pt.tensor(shape=factors[-1][1].shape)
    value = build(sizes, [*factors, (scope, shift)]).log_partition(evidence)
    evaluate = pytensor.function([shift], [value, pt.grad(value, shift)], mode=QUICK)
    found, gradient = evaluate(np.zeros(shift.type.shape))
    assert found == pytest.approx(logsumexp(joint))
    if joint.max() > -np.inf:
        np.testing.assert_allclose(gradient, onto(joint, *scope), atol=1e-10)


@pytest.mark.slow
def test_the_coupling_of_a_chain_under_nuts():
    spins = np.cumprod(np.where(np.random.default_rng(0).random(200) < 0.8, 1, -1))
    with pm.Model() as model:
        coupling, graph = pm.Normal("coupling"), pmc.FactorGraph()
        chain = graph.add_variables("spin", 200, [-1, 1])
        graph.add_factors([chain[:-1], chain[1:]], coupling * AGREE)
        pm.Potential("data", coupling * (spins[:-1] @ spins[1:]) - graph.log_partition())
    with pytest.raises(ValueError, match="only `log_partition`"):
        graph.propagate()
    grid = np.linspace(0, 2, 2001)
    p = softmax(grid * (spins[:-1] @ spins[1:]) - 199 * np.log(np.cosh(grid)) - grid**2 / 2)
    assert_moments(sample(model)["posterior"]["coupling"], p @ grid, p @ grid**2 - (p @ grid) ** 2)


@pytest.mark.parametrize("method", ["eliminate", "propagate"])
def test_a_separate_part_and_tiny_likelihoods(method):
    sizes = {"a": ["first", "second"], "b": ["on", "off"], "c": 2, "d": 2}
    factors = [("a", logs([0.3, 0.7])), ("ab", logs([[0.9, 0.1], [0.2, 0.8]])), ("cd", AGREE)]
    result = getattr(build(sizes, factors), method)({"b": "on"})
    assert result.marginals["a"][0] == pytest.approx(27 / 41)

    graph = build({"h": 2}, [])
    children = graph.add_variables("child", 41, ["seen", "not"])
    seen = np.array([[1e-10, 2e-10]] * 21 + [[2e-10, 1e-10]] * 20)
    graph.add_factors(["h", children], logs(np.stack([seen, 1 - seen], axis=-1)))
    result = getattr(graph, method)({"child": "seen"})
    np.testing.assert_allclose(result.marginals["h"], [1 / 3, 2 / 3])


@pytest.mark.parametrize("loopy", [False, True])
def test_the_joint_best_is_not_the_separate_bests(loopy):
    graph = build({"a": 2, "b": 2}, [("ab", logs([[0.4, 0], [0.3, 0.3]]))])
    assert graph.most_probable(loopy=loopy) == {"a": 0, "b": 0}
    assert graph.eliminate().marginals["a"].argmax() == 1


@pytest.mark.parametrize("sharp", [False, True])
def test_a_triangle_is_marked_approximate(sharp):
    factors = [(pair, logs([[2, 1], [1, 2]])) for pair in ("ab", "bc", "ca")]
    # A hard zero that changes nothing, to keep the sweeps in log space.
    factors += [("cd", logs(np.eye(2)))] * sharp
    graph = build(dict.fromkeys("abcd"[: 3 + sharp], 2), [*factors, ("a", logs([1, 3]))])
    exact, loopy = graph.eliminate(), graph.propagate()
    assert np.exp(exact.log_partition) == pytest.approx(56)
    assert exact.marginals["a"][0] == pytest.approx(0.25)
    assert loopy.marginals["a"][0] == pytest.approx(0.23599, abs=1e-5)
    assert loopy.log_partition == pytest.approx(3.998460, abs=1e-6)
    assert (loopy.exact, loopy.converged) == (False, True)
    assert "approximate" in repr(loopy)
    best = graph.most_probable(loopy=True)
    assert (set(best.values()), best.exact) == ({1}, False)
    with pytest.warns(pmc.CompositeWarning, match="did not converge"):
        assert not graph.propagate(max_iterations=2).converged


def lattice(shape, table):
    graph = pmc.FactorGraph()
    x = graph.add_variables("x", shape, len(table))
    graph.add_factors([x[:-1], x[1:]], table)
    graph.add_factors([x[:, :-1], x[:, 1:]], table)
    return graph


@pytest.mark.parametrize("states", [2, 3], ids=["mixed sizes", "one size"])
def test_both_kinds_of_sweep_agree_on_uneven_tables(states):
    rng, results = np.random.default_rng(0), []
    table, field = rng.normal(0, 0.5, (3, 3)), rng.normal(size=(4, 5, 3))
    for sharp in 0, 1000:
        graph = lattice((4, 5), table)
        graph.add_factors("x", field)
        graph.add_variable("extra", states)
        graph.add_factor([("x", 1, 1), "extra"], [[0] + [-sharp] * (states - 1)] * 3)
        graph.add_factor("extra", [0] + [-np.inf] * (states - 1))
        results.append((graph.propagate({("x", 2, 2): 1}), graph.most_probable(loopy=True)))
    (one, best), (other, again) = results
    np.testing.assert_allclose(one.marginals["x"], other.marginals["x"], atol=1e-7)
    assert one.log_partition == pytest.approx(other.log_partition)
    np.testing.assert_array_equal(best["x"], again["x"])


def test_a_strip_is_eliminated_and_a_wide_lattice_is_refused():
    rows = np.array(list(itertools.product([-1, 1], repeat=4)))
    own = 0.3 * (rows[:, :-1] * rows[:, 1:]).sum(axis=1)
    transfer = np.exp(0.3 * rows @ rows.T + own)
    truth = np.log(np.exp(own) @ np.linalg.matrix_power(transfer, 29) @ np.ones(16))
    strip = lattice((4, 30), 0.3 * AGREE)
    assert strip.eliminate().log_partition == pytest.approx(truth)
    assert strip.log_partition().eval(mode=QUICK) == pytest.approx(truth)
    wide = lattice((100, 100), 0.3 * AGREE)
    for method in wide.eliminate, wide.most_probable:
        with pytest.raises(ValueError, match=r"at least .* cells.*`propagate`"):
            method()
    with pytest.raises(ValueError, match="pseudo-likelihood"):
        wide.log_partition()


@pytest.mark.parametrize("method", ["eliminate", "propagate"])
def test_a_long_chain_with_some_states_observed(method):
    graph = pmc.FactorGraph()
    days = graph.add_variables("day", 100_000, ["dry", "wet"])
    graph.add_factors([days[:-1], days[1:]], logs([[0.9, 0.1], [0.1, 0.9]]))
    seen = pd.Series(["wet"], dtype="string").reindex(range(100_000))
    result = getattr(graph, method)({"day": seen})
    np.testing.assert_allclose(result.marginals["day"][:, 1], (1 + 0.8 ** np.arange(100_000)) / 2)
    assert result.log_partition == pytest.approx(0, abs=1e-6)
    assert set(graph.most_probable({"day": seen})["day"]) == {"wet"}


def test_labelled_tables_are_aligned():
    table = pd.DataFrame([[0.0, 1], [2, 3]], ["y", "x"], ["off", "on"])
    graph = build({"a": ["x", "y"], "b": ["on", "off"]}, [("ab", table)])
    np.testing.assert_allclose(graph.eliminate(query=["a", "b"]).joint, softmax([[3, 2], [1, 0]]))


def test_axes_named_after_the_variables_are_transposed():
    table = xr.DataArray(logs([[0.1, 0.2], [0.3, 0.4]]), {"b": ["n", "y"], "a": ["n", "y"]})
    for given in table, table.to_pandas():
        graph = build({"a": ["n", "y"], "b": ["n", "y"]}, [("ab", given)])
        np.testing.assert_allclose(graph.eliminate().marginals["a"], [0.4, 0.6])


@pytest.mark.parametrize(
    ("states", "labels", "first"),
    [([1, 0], [0, 1], 0.1), ([True, False], [False, True], 0.1), ([True, False], None, 0.9)],
)
def test_states_that_look_like_positions(states, labels, first):
    table = pd.DataFrame(logs([[0.9, 0.1]]), columns=labels)
    graph = build({"a": states, "b": states}, [("a", table.iloc[0])])
    graph.add_pool("b", table)
    marginals = graph.eliminate().marginals
    assert marginals["a"][0] == pytest.approx(first) == marginals["b"][0]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda g: g.add_variable("a", 2), "already has"),
        (lambda g: g.add_variable("c", ["x", "x"]), "distinct"),
        (lambda g: g.add_factor(["a", "c"], AGREE), "no variable 'c'"),
        (lambda g: g.add_factor(["a", "a"], AGREE), "twice"),
        (lambda g: g.add_factor(["b", "a"], np.zeros((2, 3))), r"Give shape \(3, 2\)"),
        (lambda g: g.add_factor(["a"], [0, np.nan]), "NaN"),
        (lambda g: g.eliminate({"a": "maybe"}), "no state 'maybe'"),
        (lambda g: g.eliminate({("a", 3): "no"}), r"position in shape \(\)"),
        (lambda g: g.add_factor(["a", "b"], xr.DataArray(np.eye(2, 3), dims=("b", "c"))), "order"),
        (lambda g: g.eliminate(order=["a"]), "leaves out 'b'"),
        (lambda g: g.propagate(damping=1), "damping"),
    ],
)
def test_bad_input_leaves_the_graph_as_it_was(action, message):
    graph = build({"a": ["no", "yes"], "b": 3}, [("ab", np.zeros((2, 3)))])
    with pytest.raises(ValueError, match=message):
        action(graph)
    assert graph.eliminate().log_partition == pytest.approx(np.log(6))


CLUES = stats.norm.logpdf(np.array([0.3, 1.9, -0.4])[:, None], [0, 1, 2, -1])
PRIOR, W = np.array([0.4, 0.3, 0.2, 0.1]), np.array([[1, 0.2, 0], [0, 0.8, 0.5], [0, 0, 0.5]])


def test_the_papers_graphs():
    ratios = np.insert(((CLUES[:, 1:] - CLUES[:, :1]) * W).sum(axis=0), 0, 0)
    for arguments, scores in [
        ((CLUES, W[:, 1]), W[:, 1] @ CLUES),  # Figure 1b and equation 1
        ((CLUES.sum(axis=0),), CLUES.sum(axis=0)),  # Figure 2 and the exact posterior
        ((CLUES, W), ratios),  # Figure 3 and equation 7
    ]:
        graph = pmc.pooling_graph(*arguments, prior=PRIOR)
        result = graph.propagate()
        assert result.exact
        np.testing.assert_allclose(result.marginals["θ"], softmax(scores + logs(PRIOR)), 0, 1e-10)
    assert result.marginals["t[2]"][1] == pytest.approx(result.marginals["θ"][2])
    assert len(pmc.plot_graph(graph).lines) == sum(len(scope) for _, scope in graph.factors())


def test_figure_2_keeps_labels_and_names_an_impossible_null():
    graph = pmc.pooling_graph(xr.DataArray(logs([0.2, 0.8]), {"hypothesis": [1, 0]}))
    assert graph.most_probable()["θ"] == 0
    with pytest.raises(ValueError, match="Choose a `null`"):
        pmc.pooling_graph(logs([0, 0.2, 0.8]))


def test_pooled_messages_become_unary_factors():
    graph, states = pmc.FactorGraph(), list("nabc")
    graph.add_variables("site", 2, states)
    cases = np.stack([CLUES, CLUES[::-1]])
    graph.add_pool("site", cases, {"c": W[:, 2], "a": W[:, 0], "b": W[:, 1]}, null="n")
    ratios = np.insert(((cases[..., 1:] - cases[..., :1]) * W).sum(axis=1), 0, 0, axis=1)
    result = graph.propagate()
    np.testing.assert_allclose(result.marginals["site"], softmax(ratios, axis=1))
    assert result.log_partition == pytest.approx(logsumexp(ratios, axis=1).sum())
