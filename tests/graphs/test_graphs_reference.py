"""Bayesian networks with answers that two other libraries confirm."""

import numpy as np
import pytest

from tests import reference

CASES = [("earthquake", 0), ("asia", 0), ("asia", 1), ("asia", 2), ("alarm", 0), ("alarm", 1)]


@pytest.mark.parametrize(("name", "index"), CASES)
def test_network(name, index):
    case, graph = reference.answers("networks")[name]["cases"][index], reference.network(name)
    exact, loopy = graph.eliminate(case["evidence"]), graph.propagate(case["evidence"])
    assert exact.log_partition == pytest.approx(case["log_p_evidence"], abs=1e-6)
    assert loopy.exact == (name == "earthquake")
    for result, key in (exact, "marginals"), (loopy, "loopy_fixed_point"):
        for variable, truth in case[key].items():
            ordered = [truth[state] for state in graph.variables[variable].states]
            np.testing.assert_allclose(result.marginals[variable], ordered, atol=1e-7)
    best = graph.most_probable(case["evidence"])
    assert best == case["mpe"]
    assert best.log_score == pytest.approx(case["mpe_log_joint"], abs=1e-6)


@pytest.mark.parametrize("method", ["eliminate", "propagate", "most_probable"])
def test_impossible_evidence(method):
    with pytest.raises(ValueError, match="impossible"):
        getattr(reference.network("asia"), method)({"either": "no", "tub": "yes"})
