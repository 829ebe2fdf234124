"""Estimate each ratio, in rounds if there is a target for its error."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_composite._support.progress import Report
from pymc_composite.evidence import Estimate, Settings, standard_error
from pymc_composite.odds.execution import Failure, Outcome, run_all
from pymc_composite.odds.plan import Integral, Key, Plan


@dataclass(frozen=True)
class Ratio:
    """The two estimates of one ratio, and the settings that gave them."""

    top: Estimate
    bottom: Estimate
    settings: Settings

    @property
    def deviations(self) -> np.ndarray:
        """Each batch's departure from the log ratio."""
        return self.top.deviations - self.bottom.deviations

    @property
    def mcse(self) -> float:
        """The error of the log ratio itself, less what its two sides have in common."""
        return float(standard_error(self.deviations))

    @property
    def misses_target(self) -> bool:
        """Whether more draws are called for."""
        return self.mcse > (self.settings.target_mcse or np.inf)


def estimate_ratios(
    plan: Plan, settings: Settings, report: Report, **execution: Any
) -> Iterator[tuple[Key, Ratio | Failure]]:
    """Yield each ratio as soon as it is known, and again whenever a longer run improves it."""
    wanted = dict(plan.ratios)
    current: Settings | None = settings
    while wanted and current is not None:
        users: dict[Integral, list[Key]] = {}
        for label, pair in wanted.items():
            for integral in pair:
                users.setdefault(integral, []).append(label)
        integrals = list(users)
        outcomes: dict[Integral, Outcome] = {}
        again = {}
        with closing(run_all([x.density for x in integrals], current, **execution)) as finished:
            for i, outcome in finished:
                outcomes[integrals[i]] = outcome
                for label in users[integrals[i]]:
                    if all(integral in outcomes for integral in wanted[label]):
                        ratio = _combine(*(outcomes[x] for x in wanted[label]), settings=current)
                        if isinstance(ratio, Ratio) and ratio.misses_target:
                            again[label] = wanted[label]
                        if isinstance(ratio, Ratio) or not current.round:
                            yield label, ratio
                report("Integrating", len(outcomes) / len(integrals))
        wanted, current = again, current.next_round()


def _combine(*outcomes: Outcome, settings: Settings) -> Ratio | Failure:
    top, bottom = outcomes
    if isinstance(top, Failure):
        return top
    if isinstance(bottom, Failure):
        return Failure(f"Under the null, with this hypothesis's weights: {bottom.reason}")
    return Ratio(top, bottom, settings)
