"""The odds and `SuperCompositeEvidence` read the hypotheses through one front end."""

import pymc as pm
import pytest

import pymc_composite as pmc
from tests.conjugate import HYPOTHESES, clues


def inside_a_model(*arguments, **options):
    with pm.Model():
        return pmc.SuperCompositeEvidence("h", *arguments, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"null": "other"}, "not a hypothesis"),
        ({"weights": [2, -1], "allow_negative": True}, "nuisance parameter 'variance'"),
        ({"allow_improper": "mean"}, "declares 'variance'"),
        ({"initvals": {"mean": 1}}, "free variables are 'variance'"),
        ({"initvals": {"variance": -1}}, "inside its range"),
    ],
)
def test_both_refuse_alike(options, message):
    messages = set()
    for function in pmc.hypothesis_odds, inside_a_model:
        with pytest.raises(ValueError, match=message) as raised:
            function(clues, HYPOTHESES, progressbar=False, **options)
        messages.add(str(raised.value))
    assert len(messages) == 1
