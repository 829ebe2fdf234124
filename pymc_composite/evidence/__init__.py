"""The integral of a density, by estimators that share one signature and one kind of result."""

from pymc_composite.evidence.custom_priors import require_normalised
from pymc_composite.evidence.estimate import (
    APPROXIMATIONS,
    BATCHES,
    Estimate,
    Settings,
    standard_error,
)
from pymc_composite.evidence.handover import Referral
from pymc_composite.evidence.log_evidence import log_evidence
from pymc_composite.evidence.methods import Prepare, estimate, posterior_draws, prepare
from pymc_composite.evidence.result import Evidence

__all__ = [
    "APPROXIMATIONS",
    "BATCHES",
    "Estimate",
    "Evidence",
    "Prepare",
    "Referral",
    "Settings",
    "estimate",
    "log_evidence",
    "posterior_draws",
    "prepare",
    "require_normalised",
    "standard_error",
]
