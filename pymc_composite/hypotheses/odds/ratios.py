"""Estimate each ratio, in rounds if there is a target for its error."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_composite._pymc.progress import Report, interruptible
from pymc_composite.evidence.estimate import Estimate, Settings, standard_error
from pymc_composite.evidence.methods import Referral
from pymc_composite.hypotheses.odds.execution import Failure, Job, Outcome, run_all
from pymc_composite.hypotheses.odds.plan import Integral, Key, Plan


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
    outcomes: dict[Integral, Outcome] = {}
    while wanted and current is not None:
        users: dict[Integral, list[Key]] = {}
        for label, pair in wanted.items():
            for integral in pair:
                users.setdefault(integral, []).append(label)
        referred = {
            integral: referral
            for integral, earlier in outcomes.items()
            if integral in users and isinstance(earlier, Estimate)
            if (referral := Referral.again(earlier))
        }
        outcomes, again = {}, {}
        with closing(_integrate(list(users), referred, current, execution)) as finished:
            for finished_integral, outcome in finished:
                outcomes[finished_integral] = outcome
                for label in users[finished_integral]:
                    if all(integral in outcomes for integral in wanted[label]):
                        ratio = _combine(*(outcomes[x] for x in wanted[label]), settings=current)
                        if isinstance(ratio, Ratio) and ratio.misses_target:
                            again[label] = wanted[label]
                        if isinstance(ratio, Ratio) or not current.round:
                            yield label, ratio
                report("Integrating", len(outcomes) / len(users))
        wanted, current = again, current.next_round()


def _integrate(
    integrals: list[Integral],
    referred: dict[Integral, Referral],
    settings: Settings,
    execution: dict,
) -> Generator[tuple[Integral, Outcome]]:
    """Run the first method on all that are not yet `referred` to SMC, and then SMC on those."""
    jobs: dict[Integral, Job] = {x: (x.density, None) for x in integrals if x not in referred}
    referred = dict(referred)
    while jobs or referred:
        order = list(jobs)
        with closing(run_all(list(jobs.values()), settings, **execution)) as finished:
            for i, outcome in finished:
                if isinstance(outcome, Referral):
                    referred[order[i]] = outcome
                else:
                    yield order[i], outcome
        jobs = {}
        for integral in (x for x in integrals if x in referred):
            try:
                with interruptible():
                    jobs[integral] = integral.prepare("smc"), referred.pop(integral)
            except Exception as error:
                del referred[integral]
                yield integral, Failure.of(error)


def _combine(*outcomes: Outcome, settings: Settings) -> Ratio | Failure:
    top, bottom = outcomes
    if isinstance(top, Failure):
        return top
    if isinstance(bottom, Failure):
        return Failure(f"Under the null, with this hypothesis's weights: {bottom.reason}")
    return Ratio(top, bottom, settings)
