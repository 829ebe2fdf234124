"""What a fit says about its replicates and its clues, and what each clue says alone."""

from pymc_composite.diagnostics.clue_posteriors import clue_posteriors
from pymc_composite.diagnostics.contributions import clue_contributions
from pymc_composite.diagnostics.replicates import loo, replicate_log_likelihood

__all__ = ["clue_contributions", "clue_posteriors", "loo", "replicate_log_likelihood"]
