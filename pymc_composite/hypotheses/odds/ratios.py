"""Estimate each ratio of evidences in a `Plan`, with its Monte Carlo error.

`estimate_ratios` integrates each side by a method of `evidence`. Both sides use the same random
numbers, batch by batch, so the error of the log ratio comes from the differences between their
batches, and what they have in common cancels.

`shared_ratios` is a shortcut for many cases with the same training data D. The evidence of a case z
given D is a posterior mean,

    E[ Π_i p(z_i | θ, ψ)^w_i | D ],

so one sample from p(ψ | D) serves as an importance sample for every case and hypothesis. The factor
p(D) that this leaves out is the same on both sides. A case whose importance weights are too uneven
is left to `estimate_ratios`.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache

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
from pymc_composite._pymc.progress import Report, interruptible
from pymc_composite.evidence.estimate import BATCHES, Estimate, Settings, standard_error
from pymc_composite.evidence.methods import Referral
from pymc_composite.hypotheses.odds.execution import Failure, Job, Outcome
from pymc_composite.hypotheses.odds.plan import Integral, Key, Plan, integrals_of
from pymc_composite.hypotheses.submodels import SubModel
from pymc_composite.hypotheses.weighted import WeightedSubModel, compile_weighted, weight_submodels

SHARED_DRAWS = "shared draws"
_SHARED_DRAW_COUNT = 8192
# If its weights leave a smaller share of the draws effective, a case gets integrals of its own.
_MIN_EFFECTIVE_SHARE = 0.05

# `execution.run_all`, with the choice of workers filled in.
type Run = Callable[[Sequence[Job], Settings], Generator[tuple[int, Outcome | Referral]]]


@dataclass(frozen=True)
class Ratio:
    """The estimates of a numerator and a denominator, and the settings that gave them."""

    top: Estimate
    bottom: Estimate
    settings: Settings

    @property
    def deviations(self) -> np.ndarray:
        """Each batch's departure from the log ratio."""
        return self.top.deviations - self.bottom.deviations

    @property
    def mcse(self) -> float:
        """The Monte Carlo standard error of the log ratio."""
        return float(standard_error(self.deviations))

    @property
    def misses_target(self) -> bool:
        """Whether that error is above `target_mcse`."""
        return self.mcse > (self.settings.target_mcse or np.inf)


def estimate_ratios(
    plan: Plan, settings: Settings, report: Report, run: Run
) -> Iterator[tuple[Key, Ratio | Failure]]:
    """Yield each ratio as soon as both of its sides are estimated.

    Those that miss `target_mcse` are run afresh with more draws, and yielded again.
    """
    wanted = dict(plan.ratios)
    current: Settings | None = settings
    outcomes: dict[Integral, Outcome] = {}
    while wanted and current is not None:
        ratios_of: dict[Integral, list[Key]] = {}
        for key, pair in wanted.items():
            for integral in pair:
                ratios_of.setdefault(integral, []).append(key)
        # An integral that needed SMC in the last round goes straight to it.
        referred = {
            integral: referral
            for integral, earlier in outcomes.items()
            if integral in ratios_of and isinstance(earlier, Estimate)
            if (referral := Referral.again(earlier))
        }
        outcomes, again = {}, {}
        with closing(_integrate(list(ratios_of), referred, current, run)) as finished:
            for finished_integral, outcome in finished:
                outcomes[finished_integral] = outcome
                for key in ratios_of[finished_integral]:
                    if all(integral in outcomes for integral in wanted[key]):
                        ratio = _combine(*(outcomes[x] for x in wanted[key]), settings=current)
                        if isinstance(ratio, Ratio) and ratio.misses_target:
                            again[key] = wanted[key]
                        # If a longer run fails, the earlier estimate stands.
                        if isinstance(ratio, Ratio) or not current.round:
                            yield key, ratio
                report("Integrating", len(outcomes) / len(ratios_of))
        wanted, current = again, current.next_round()


def _integrate(
    integrals: list[Integral],
    referred: dict[Integral, Referral],
    settings: Settings,
    run: Run,
) -> Generator[tuple[Integral, Outcome]]:
    """Estimate the integrals by the chosen method, and then by SMC those referred to it."""
    jobs: dict[Integral, Job] = {x: (x.density, None) for x in integrals if x not in referred}
    referred = dict(referred)
    while jobs or referred:
        order = list(jobs)
        with closing(run(list(jobs.values()), settings)) as finished:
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


@np.errstate(all="ignore")
def shared_ratios(plan: Plan, settings: Settings, report: Report) -> Iterator[tuple[Key, Ratio]]:
    """Yield the ratios that can be estimated by reweighting draws given the training data."""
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
        estimate = _reweighting_estimator(
            list({x: None for key in keys for x in plan.ratios[key]}), draws.rows
        )
        for i, key in enumerate(keys):
            report("Weighing the cases", i / len(keys))
            above, below = map(estimate, plan.ratios[key])
            if above and below and not (ratio := Ratio(above, below, settings)).misses_target:
                yield key, ratio


def _has_training(integral: Integral) -> bool:
    """Tell whether there are training data, and ψ is continuous with a proper prior."""
    template, flat = integral.submodel.template, integral.side.flat
    has_training = len(template.parts.observed) > len(template.clues)
    return has_training and bool(flat.shapes) and not (flat.states or template.improper)


def _training_draws(submodel: SubModel, settings: Settings) -> Chains | None:
    """Sample ψ given the training data alone. Return None if the sample is in any doubt."""
    weights = {
        name: np.zeros(len(clue.members or [0])) for name, clue in submodel.template.clues.items()
    }
    (base,) = integrals_of(
        weight_submodels({0: (submodel, weights)}), {0: submodel}, "bridge"
    ).values()
    if isinstance(base, Exception):
        return None
    # Each chain's length is rounded up to a multiple of the number of batches.
    length = BATCHES * -(
        -max(_SHARED_DRAW_COUNT, settings.total_draws) // (BATCHES * settings.chains)
    )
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


def _reweighting_estimator(
    integrals: list[Integral], rows: np.ndarray
) -> Callable[[Integral], Estimate | None]:
    """Make a function that averages a side's weighted likelihood over the draws in `rows`.

    That function returns None where the importance weights are too uneven to be trusted.
    """
    objectives: dict[int, Objective] = {}

    def clues_alone(side: WeightedSubModel) -> WeightedSubModel:
        if id(side.objective) not in objectives:
            (target,) = without_parameter_checks([side.clue_terms])
            zero = 0 * side.flat.position.sum()  # keeps the position among the inputs
            objectives[id(side.objective)] = replace(
                side.objective, target=target + zero, log_prior=zero
            )
        return replace(side, objective=objectives[id(side.objective)])

    programs = dict(
        zip(integrals, compile_weighted([clues_alone(x.side) for x in integrals]), strict=True)
    )

    @cache
    def estimate(integral: Integral) -> Estimate | None:
        program, arguments = programs[integral]
        logs = program.density(integral.side.start, arguments, gradient=False, searches=0)(rows)
        if not np.isfinite(logs.max()):
            return None
        weights = np.exp(logs - logs.max())
        share, k = weights.mean() ** 2 / (weights**2).mean(), pareto_k(logs)
        if not (k <= MAX_PARETO_K and share >= _MIN_EFFECTIVE_SHARE):
            return None
        batches = weights.reshape(BATCHES, -1).mean(axis=1)
        return Estimate(
            logs.max() + np.log(batches.mean()), batches / batches.mean() - 1, SHARED_DRAWS
        )

    return estimate
