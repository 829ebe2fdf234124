"""What `log_evidence` returns."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from pymc_composite.evidence.estimate import APPROXIMATIONS


@dataclass(frozen=True)
class Evidence:
    """The log of a model's marginal likelihood.

    Attributes
    ----------
    value : float
        The natural log of the evidence.
    mcse : float
        Its Monte Carlo standard error: 0 if it is exact, NaN for an approximation.
    reliable : bool
        Whether the value can be trusted to that error. An approximation is never reliable.
    method : str
        The method that gave the value, after any fallback, or ``"exact"``.
    doubts : tuple of str
        Each reason for doubt, with its remedy.
    diagnostics : dict
        The figures behind the verdict, such as ``r_hat``, ``ess``, ``divergences``, ``pareto_k``.
        If SMC took over from the bridge, ``handed_over`` says why.

    Examples
    --------
    >>> with pm.Model():
    ...     _ = pm.Poisson("count", 2, observed=0)
    ...     pmc.log_evidence()
    log evidence -2.0000 (exact)
    """

    value: float
    mcse: float
    reliable: bool
    method: str
    doubts: tuple[str, ...]
    diagnostics: dict[str, Any]

    def summary(self) -> pd.DataFrame:
        """Tabulate the value, its error and its verdict, in one row."""
        row = {name: getattr(self, name) for name in ("value", "mcse", "reliable", "method")}
        return pd.DataFrame(row, index=["log_evidence"])

    def __repr__(self) -> str:
        if self.method == "exact":
            return f"log evidence {self.value:.4f} (exact)"
        if self.method in APPROXIMATIONS:
            line = f"log evidence {self.value:.4f} ({self.method}: approximate, error unknown)"
        else:
            verdict = "reliable" if self.reliable else "NOT reliable"
            line = f"log evidence {self.value:.4f} ± {self.mcse:.2g} ({self.method}, {verdict})"
        return "\n".join([line, *self.doubts])
