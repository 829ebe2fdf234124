"""Odds between hypotheses, from the evidence of each side of each ratio."""

from pymc_composite.odds.hypothesis_odds import hypothesis_odds
from pymc_composite.odds.result import HypothesisOdds

__all__ = ["HypothesisOdds", "hypothesis_odds"]
