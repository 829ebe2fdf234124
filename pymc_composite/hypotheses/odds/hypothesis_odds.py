"""`hypothesis_odds`: the odds of each hypothesis against the null, with ψ integrated out.

The Bayes factor of rival j, with weights w_ij on the clues z_i, is (equation 13)

    ∫ p(ψ | θ_j) Π_i p(z_i | θ_j, ψ)^w_ij dψ  /  ∫ p(ψ | θ_0) Π_i p(z_i | θ_0, ψ)^w_ij dψ.

This module checks the arguments, runs the steps in order, keeps the finished odds if the run is
interrupted, and gathers all failures and doubts into one warning.
"""

from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from pymc_composite._density import name_set, read_initvals, resolve_seed
from pymc_composite._pymc.progress import Report, interruptible, staged_progress
from pymc_composite._pymc.types import Hypotheses, Initvals, Seed
from pymc_composite.errors import listing, warn
from pymc_composite.evidence.estimate import Settings
from pymc_composite.evidence.methods import posterior_draws
from pymc_composite.hypotheses.odds.execution import Failure, run_all
from pymc_composite.hypotheses.odds.plan import Key, Plan, make_plan, prepare_remaining
from pymc_composite.hypotheses.odds.ratios import Ratio, Run, estimate_ratios, shared_ratios
from pymc_composite.hypotheses.odds.result import HypothesisOdds, Sides, describe
from pymc_composite.hypotheses.odds.table import tabulate
from pymc_composite.hypotheses.problem import (
    label_cases,
    read_hypotheses,
    read_problems,
)
from pymc_composite.hypotheses.submodels import SubModels
from pymc_composite.pooling.priors import Prior, prior_or_learned, single_log_prior
from pymc_composite.pooling.weights import Weights

type Outcomes = dict[Key, Ratio | Failure]


def hypothesis_odds(
    clues: Callable[..., Any],
    hypotheses: Hypotheses,
    *,
    cases: pd.DataFrame | Mapping[Any, object] | Iterable[object] | None = None,
    null: Hashable = None,
    weights: Weights | Variable = None,
    normalize: bool | None = None,
    prior: Prior = None,
    method: str | None = None,
    coords: Mapping[str, Any] | None = None,
    allow_negative: bool = False,
    allow_improper: str | Iterable[str] | None = None,
    draws: int = 320,
    tune: int = 60,
    chains: int = 2,
    target_mcse: float | None = None,
    max_draws: int = 64_000,
    max_iterations: int = 1000,
    keep_draws: bool = False,
    cores: int | None = None,
    executor: Executor | None = None,
    initvals: Initvals = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> HypothesisOdds:
    """Weigh each hypothesis against the null, with the nuisance parameters ψ integrated out.

    Each log Bayes factor is a ratio of two composite evidences, both under that hypothesis's own
    column of weights. With no ψ it is exact, and nothing is sampled.

    Parameters
    ----------
    clues : callable
        Takes a value of θ, declares ψ as PyMC variables, and returns a `Clue` or several. It runs
        once per hypothesis, on plain Python values, in a model of its own. Ordinary observed
        variables in it are training data: they count at weight 1, and may not change with θ.
    hypotheses : mapping or sequence
        Values of θ by label, or values that label themselves.
    cases : DataFrame, mapping or sequence, optional
        Weigh each of these, such as a table's rows, on its own. The function is then called as
        ``clues(theta, case)``, and a case with no observations keeps the prior.
    null : hashable, optional
        The label of the null: by default the first, or the one that learned weights carry.
        If a later one is labelled 0, a matrix needs `null`, or labels on its columns.
    weights : optional
        A vector, as for `CompositePotential`, or a matrix with a column per non-null hypothesis,
        as for `pool`.
    normalize : bool, optional
        None demands weights that sum to 1, True rescales them, and False keeps them.
    prior : sequence, mapping or Series, optional
        Probabilities of the hypotheses, up to a factor. By default they are those that learned
        `weights` carry, or else equal.
    method : {"bridge", "importance", "smc", "laplace", "max"}, optional
        As for `log_evidence`: by default the bridge, with SMC for any side on which that is in
        doubt. ``"max"`` gives the maximum likelihood ratio.
    coords : mapping, optional
        Coords for the `dims` that the function uses.
    allow_negative : bool, default False
        Accept negative weights, if there is no ψ.
    allow_improper : str or sequence of str, optional
        Variables whose prior need not integrate to 1. An improper one must reach a clue with a
        positive weight on both sides of each ratio.
    draws, tune, chains, max_draws, max_iterations : int
        The effort for each side, as for `log_evidence`.
    target_mcse : float, optional
        Run each ratio afresh with four times the draws until its error is this small.
    keep_draws : bool, default False
        Keep every side's draws, so that they are saved with the result.
    cores : int, optional
        Local processes. By default all cores are used, once the run proves long enough to pay.
        If one dies, the unfinished work is tried again on new ones.
    executor : concurrent.futures.Executor, optional
        Runs the integrals instead, such as Dask's ``client.get_executor()``.
    initvals : mapping, optional
        Where the search starts: values by variable name, as for `pm.sample`.
    random_seed : int or Generator, optional
        Fixes the result, whatever the number of workers.
    progressbar : bool, default True
        Show one bar for the whole run.

    Returns
    -------
    HypothesisOdds
        If a sub-model fails, or the run is interrupted, the finished odds are kept. The others,
        and all probabilities, are NaN.

    Warns
    -----
    CompositeWarning
        If any hypothesis failed, is in doubt, or missed `target_mcse`.

    Examples
    --------
    >>> def clues(theta):
    ...     sigma = pm.HalfNormal("sigma", 1)
    ...     return [
    ...         pmc.Clue("temp", pm.Normal.dist(theta[0], sigma), [38.6, 38.9, 39.3]),
    ...         pmc.Clue("pressure", pm.Normal.dist(theta[1], 20 * sigma), [118, 131, 125]),
    ...     ]
    >>> hypotheses = {"healthy": [37, 120], "infection": [39, 120], "cardiac": [37, 160]}
    >>> weights = {"infection": {"temp": 1.0}, "cardiac": {"temp": 0.1, "pressure": 0.9}}
    >>> odds = pmc.hypothesis_odds(
    ...     clues, hypotheses, weights=weights, random_seed=0, progressbar=False
    ... )
    >>> odds.summary()["probability"].idxmax()
    'infection'
    """
    thetas = read_hypotheses(hypotheses)
    labels = list(thetas)
    log_prior = single_log_prior(prior_or_learned(prior, weights, labels), labels)
    improper = name_set(allow_improper)
    settings = Settings(
        method=method,
        draws=draws,
        tune=tune,
        chains=chains,
        max_iterations=max_iterations,
        target_mcse=target_mcse,
        max_draws=max_draws,
        improper=bool(improper),
        seed=resolve_seed(random_seed),
    )
    _check_workers(cores, executor)
    if keep_draws and method == "max":
        raise ValueError("`method='max'` has no posterior, and so no draws to keep.")

    allowed = None if method == "max" else improper
    named = None if cases is None else label_cases(cases)
    submodels = SubModels(
        clues, coords, allowed, read_initvals(initvals), data_vary=cases is not None
    )
    with staged_progress(progressbar) as report:
        with interruptible():
            problems = read_problems(
                submodels,
                thetas,
                named,
                report,
                null=null,
                weights=weights,
                normalize=normalize,
                allow_negative=allow_negative,
            )
            report("Compiling", 0.0)
            plan = make_plan(problems, method)
        keep = keep_draws and method in (None, "bridge", "smc")
        run = partial(run_all, executor=executor, cores=cores, keep_draws=keep)
        share = named is not None and method in (None, "bridge", "importance") and not keep_draws
        ratios = _each_ratio(plan, settings, report, run, share_draws=share)
        outcomes, interrupted = _collect(ratios, plan)

    sides = partial(_draws_of_sides, plan, outcomes, settings)
    outcomes = dict(sorted(outcomes.items(), key=lambda x: (x[0][0], labels.index(x[0][1]))))
    case_labels = None if named is None else list(named)
    shown = {
        k[1] if case_labels is None else (case_labels[k[0]], k[1]): x for k, x in outcomes.items()
    }
    finished = [key for key, outcome in outcomes.items() if isinstance(outcome, Ratio)]
    if not finished:
        notes = {label: x.reason for label, x in shown.items() if isinstance(x, Failure)}
        raise ValueError("\n".join(["No hypothesis could be weighed.", *describe(notes)]))
    kept = {i * len(labels) + labels.index(k): sides((i, k)) for i, k in finished if keep_draws}
    table = tabulate(labels, problems[0].null, plan, outcomes, log_prior, case_labels)
    odds = HypothesisOdds(table, kept, sides)
    _warn_of_trouble(odds, shown, interrupted)
    return odds


def _check_workers(cores: int | None, executor: Executor | None) -> None:
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            "`executor` must be a `concurrent.futures.Executor`. For Dask, pass "
            "`client.get_executor()`."
        )
    if cores is not None and (executor or not isinstance(cores, int | np.integer) or cores < 1):
        raise ValueError("`cores` must be a whole number, 1 or more, and comes without `executor`.")


def _each_ratio(
    plan: Plan, settings: Settings, report: Report, run: Run, *, share_draws: bool
) -> Generator[tuple[Key, Ratio | Failure]]:
    """Yield the outcome of every ratio: from shared draws if possible, else from its integrals."""
    done = set()
    for key, ratio in shared_ratios(plan, settings, report) if share_draws else ():
        done.add(key)
        yield key, ratio
    left = prepare_remaining(plan, done)
    if not (done or left.ratios):
        raise next(iter(left.failures.values()))
    yield from ((key, Failure.of(error)) for key, error in left.failures.items())
    yield from estimate_ratios(left, settings, report, run)


def _collect(ratios: Generator[tuple[Key, Ratio | Failure]], plan: Plan) -> tuple[Outcomes, bool]:
    """Gather the outcomes until the end or Ctrl-C, and tell whether the run was interrupted."""
    outcomes: Outcomes = dict.fromkeys(plan.ratios, Failure("Interrupted before it had finished."))
    outcomes |= {key: Failure.of(error) for key, error in plan.failures.items()}
    try:
        with interruptible(), closing(ratios):
            for key, outcome in ratios:
                outcomes[key] = outcome
    except KeyboardInterrupt:
        if not any(isinstance(outcome, Ratio) for outcome in outcomes.values()):
            raise
        return outcomes, True
    return outcomes, False


def _draws_of_sides(plan: Plan, outcomes: Outcomes, settings: Settings, key: Key) -> Sides:
    """Return draws of ψ for both sides of a ratio, sampling again if they were not kept."""
    outcome, label = outcomes[key], key[1]
    if isinstance(outcome, Failure):
        raise ValueError(f"Hypothesis {listing([label])} has no draws. {outcome.reason}")
    if settings.method == "max":
        raise ValueError("`method='max'` ignores the prior, so it has no posterior to draw from.")
    trees = []
    for integral, estimate in zip(plan.ratios[key], (outcome.top, outcome.bottom), strict=True):
        draws = estimate.draws
        if draws is None and not isinstance(integral.density, float):
            with interruptible():
                draws = posterior_draws(integral.prepare, outcome.settings, estimate)
        trees.append(integral.to_datatree(draws))
    return trees[0], trees[1]


def _warn_of_trouble(
    odds: HypothesisOdds, outcomes: dict[Any, Ratio | Failure], interrupted: bool
) -> None:
    """Raise one warning for all the failures, doubts and missed targets, if there are any."""
    notes = odds.notes
    failed = {label: notes.pop(label) for label, x in outcomes.items() if isinstance(x, Failure)}
    lines = ["The run was interrupted."] if interrupted else []
    if failed:
        lines.append(
            f"{len(failed)} of the hypotheses failed or did not finish, so all probabilities "
            f"{'of those cases ' if 'case' in odds.mcse.dims else ''}are "
            "NaN. The other odds stand; `.with_prior` with 0 for these sets them aside."
        )
        lines += describe(failed)
    elif np.isnan(odds.probability).any():
        lines.append(
            "The data are impossible under the null, so the odds against it do not rank the other "
            "hypotheses, and all probabilities are NaN. Choose a `null` that allows the data."
        )
    if notes:
        lines += [f"The odds of {len(notes)} of the hypotheses are in doubt.", *describe(notes)]
    lines += describe(
        {
            label: x.settings.missed_target(x.mcse)
            for label, x in outcomes.items()
            if isinstance(x, Ratio) and x.misses_target and not interrupted
        }
    )
    if lines:
        warn("\n".join(lines))
