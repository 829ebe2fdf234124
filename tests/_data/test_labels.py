"""The three rules by which labels are lined up."""

import numpy as np
import pandas as pd
import pytest

from pymc_composite._data.labels import aligned, is_shuffled, label_order, reordering

KINDS = {
    "text": list("abcde"),
    "numbers": [308, 309, 310, 330, 331],
    "tuples": [(i, "x") for i in range(5)],
    "dates": list(pd.date_range("2020-01-01", periods=5)),
    "serial": list(range(5)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_shuffle_is_undone(kind):
    wanted, rng = KINDS[kind], np.random.default_rng(0)
    for order in (rng.permutation(5) for _ in range(10)):
        given = [wanted[i] for i in order]
        assert aligned(order, given, wanted, "It").tolist() == list(range(5))
        assert order[label_order(given, wanted, "It")].tolist() == list(range(5))
        assert is_shuffled(given, wanted) == (given != wanted)


def test_labels_match_their_own_text():
    assert reordering(["309", "308"], [308, 309], "It").tolist() == [1, 0]
    assert label_order(["1, x", "0, x"], [(0, "x"), (1, "x")], "It").tolist() == [1, 0]


@pytest.mark.parametrize("given", [[0, 1], [7, 5], KINDS["dates"][:2]])
def test_data_may_go_by_position_but_a_choice_may_not(given):
    assert reordering(given, ["a", "b"], "It") is None
    with pytest.raises(ValueError, match="unknown label"):
        label_order(given, ["a", "b"], "It")


def test_other_labels_of_the_same_kind_are_refused():
    with pytest.raises(ValueError, match="Reindex"):
        reordering(["a", "c"], ["a", "b"], "It")
