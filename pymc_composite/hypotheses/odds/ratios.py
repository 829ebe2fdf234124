"""Estimate each ratio, in rounds if there is a target for its error."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from pymc_composite._density import (
    MAX_PARETO_K,
    Chains,
    Objective,
    find_mode,
    has_jumps,
    pareto_k,
    sample,
    without_parameter_checks,
)
from pymc_composite._pymc.interrupts import interruptible
from pymc_composite._pymc.progress import Report
from pymc_composite.evidence.estimate import BATCHES, Estimate, Settings, standard_error
from pymc_composite.evidence.handover import Referral
from pymc_composite.hypotheses.odds.execution import Failure, Job, Outcome, run_all
from pymc_composite.hypotheses.odds.plan import Integral, Key, Plan, integrals_of
from pymc_composite.hypotheses.submodels import SubModel
from pymc_composite.hypotheses.weighted import WeightedSubModel, compile_sides, flatten_sides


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


METHOD = "shared draws"
_DRAWS = 8192
# With a smaller share of the draws left by its weights, a case gets integrals of its own.
_LEAST_SHARE = 0.05


@np.errstate(all="ignore")
def shared_ratios(plan: Plan, settings: Settings, report: Report) -> Iterator[tuple[Key, Ratio]]:
    """Yield the ratios that shared draws settle. Each side is the evidence given the training."""
    by_base: dict[int, list[Key]] = defaultdict(list)
    for key, (top, bottom) in plan.ratios.items():
        if top.submodel.base == bottom.submodel.base and _has_training(top):
            by_base[top.submodel.base].append(key)
    for keys in by_base.values():
        report("Sampling ψ", 0.0)
        draws = (
            _training_draws(plan.ratios[keys[0]][0].submodel, settings) if len(keys) > 1 else None
        )
        if draws is None:
            continue
        estimate = _estimator(list({x: None for key in keys for x in plan.ratios[key]}), draws.rows)
        for i, key in enumerate(keys):
            report("Weighing the cases", i / len(keys))
            above, below = map(estimate, plan.ratios[key])
            if above and below and not (ratio := Ratio(above, below, settings)).misses_target:
                yield key, ratio


def _has_training(integral: Integral) -> bool:
    template, flat = integral.submodel.template, integral.side.flat
    has_training = len(template.parts.observed) > len(template.clues)
    return has_training and bool(flat.shapes) and not (flat.states or template.improper)


def _training_draws(submodel: SubModel, settings: Settings) -> Chains | None:
    """Sample ψ given the training data alone. Give None if that is in any doubt."""
    weights = {
        name: np.zeros(len(clue.members or [0])) for name, clue in submodel.template.clues.items()
    }
    (base,) = integrals_of(
        flatten_sides({0: (submodel, weights)}), {0: submodel}, "bridge"
    ).values()
    if isinstance(base, Exception):
        return None
    length = BATCHES * -(-max(_DRAWS, settings.total_draws) // (BATCHES * settings.chains))
    try:
        density = base.density
        assert not isinstance(density, float)
        mode = find_mode(density, settings.rng("mode"), settings.chains)
        if mode.rival is not None or has_jumps(density, mode.position, mode.factor):
            return None
        draws = sample(density, replace(settings, draws=length, tune=max(settings.tune, 300)), mode)
    except ValueError:  # each case's own integrals will name the fault
        return None
    return None if draws.doubts() else Chains(draws.positions[:, :length])


def _estimator(
    integrals: list[Integral], rows: np.ndarray
) -> Callable[[Integral], Estimate | None]:
    objectives: dict[int, Objective] = {}

    def clues_alone(side: WeightedSubModel) -> WeightedSubModel:
        if id(side.objective) not in objectives:
            (target,), level = (
                without_parameter_checks([side.clue_terms]),
                0 * side.flat.position.sum(),
            )
            objectives[id(side.objective)] = replace(
                side.objective, target=target + level, log_prior=level
            )
        return replace(side, objective=objectives[id(side.objective)])

    programs = dict(
        zip(integrals, compile_sides([clues_alone(x.side) for x in integrals]), strict=True)
    )

    @cache
    def estimate(integral: Integral) -> Estimate | None:
        program, arguments = programs[integral]
        logs = program.density(integral.side.start, arguments, gradient=False, searches=0)(rows)
        if not np.isfinite(logs.max()):
            return None
        weights = np.exp(logs - logs.max())
        share, k = weights.mean() ** 2 / (weights**2).mean(), pareto_k(logs)
        if not (k <= MAX_PARETO_K and share >= _LEAST_SHARE):
            return None
        batches = weights.reshape(BATCHES, -1).mean(axis=1)
        return Estimate(logs.max() + np.log(batches.mean()), batches / batches.mean() - 1, METHOD)

    return estimate
