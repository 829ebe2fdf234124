"""What a fit says about its replicates and its clues."""

from pymc_composite.diagnostics.contributions import clue_contributions
from pymc_composite.diagnostics.replicates import loo, replicate_log_likelihood

__all__ = ["clue_contributions", "loo", "replicate_log_likelihood"]
