"""The odds of each hypothesis against the null (equation 13)."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable

from pymc_composite._support.progress import staged_progress
from pymc_composite._support.types import Hypotheses, Initvals, Seed
from pymc_composite.engine import name_set, read_initvals, resolve_seed
from pymc_composite.errors import listing, warn
from pymc_composite.evidence import Settings, posterior_draws
from pymc_composite.hypotheses import SubModels, read_hypotheses, read_problem
from pymc_composite.odds.execution import Failure
from pymc_composite.odds.plan import Plan, make_plan
from pymc_composite.odds.ratios import Ratio, estimate_ratios
from pymc_composite.odds.result import HypothesisOdds, Sides, describe
from pymc_composite.odds.table import tabulate
from pymc_composite.weights import Prior, Weights
from pymc_composite.weights.priors import single_log_prior

type Outcomes = dict[Hashable, Ratio | Failure]


def hypothesis_odds(
    clues: Callable[[Any], Any],
    hypotheses: Hypotheses,
    *,
    null: Hashable = None,
    weights: Weights | Variable = None,
    normalize: bool | None = None,
    prior: Prior = None,
    method: str = "bridge",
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
    null : hashable, optional
        The label of the null: by default the first, or the one that learned weights carry.
    weights : optional
        A vector, as for `CompositePotential`, or a matrix with a column per non-null hypothesis,
        as for `pool`.
    normalize : bool, optional
        None demands weights that sum to 1, True rescales them, and False keeps them.
    prior : sequence, mapping or Series, optional
        Probabilities of the hypotheses, up to a factor. Uniform by default.
    method : {"bridge", "importance", "smc", "laplace", "max"}, default "bridge"
        As for `log_evidence`. ``"max"`` gives the maximum likelihood ratio.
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
        One that dies is replaced, and its work is tried again.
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
        If any hypothesis failed, is in doubt, or missed `target_mcse`. Also if a matrix without
        labels comes with no `null`, and the label 0 is not the first.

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
    log_prior = single_log_prior(prior, labels)
    settings = Settings(
        method=method,
        draws=draws,
        tune=tune,
        chains=chains,
        max_iterations=max_iterations,
        target_mcse=target_mcse,
        max_draws=max_draws,
        seed=resolve_seed(random_seed),
    )
    _check_workers(cores, executor)
    if keep_draws and method == "max":
        raise ValueError("`method='max'` has no posterior, and so no draws to keep.")

    allowed = None if method == "max" else name_set(allow_improper)
    with staged_progress(progressbar) as report:
        problem = read_problem(
            SubModels(clues, coords, allowed, read_initvals(initvals)),
            thetas,
            report,
            null=null,
            weights=weights,
            normalize=normalize,
            allow_negative=allow_negative,
        )
        report("Compiling", 0.0)
        plan, rivals = make_plan(problem, method), [labels[j] for j in problem.rivals]
        if not plan.ratios:
            raise next(iter(plan.failures.values()))
        keep = keep_draws and method in ("bridge", "smc")
        ratios = estimate_ratios(
            plan, settings, report, executor=executor, cores=cores, keep_draws=keep
        )
        outcomes, interrupted = _collect(ratios, rivals, plan.failures)

    sides = partial(_draws_of_sides, plan, outcomes, settings)
    finished = [label for label in rivals if isinstance(outcomes[label], Ratio)]
    if not finished:
        notes = {label: x.reason for label, x in outcomes.items() if isinstance(x, Failure)}
        raise ValueError("\n".join(["No hypothesis could be weighed.", *describe(notes)]))
    kept = {labels.index(label): sides(label) for label in finished} if keep_draws else {}
    odds = HypothesisOdds(tabulate(labels, problem.null, plan, outcomes, log_prior), kept, sides)
    _warn_of_trouble(odds, outcomes, interrupted)
    return odds


def _check_workers(cores: int | None, executor: Executor | None) -> None:
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            "`executor` must be a `concurrent.futures.Executor`. For Dask, pass "
            "`client.get_executor()`."
        )
    if cores is not None and (executor or not isinstance(cores, int | np.integer) or cores < 1):
        raise ValueError("`cores` must be a whole number, 1 or more, and comes without `executor`.")


def _collect(
    ratios: Any, rivals: list[Hashable], errors: dict[Hashable, Exception]
) -> tuple[Outcomes, bool]:
    outcomes: Outcomes = dict.fromkeys(rivals, Failure("Interrupted before it had finished."))
    outcomes |= {label: Failure.of(error) for label, error in errors.items()}
    try:
        with closing(ratios):
            for label, outcome in ratios:
                outcomes[label] = outcome
    except KeyboardInterrupt:
        if not any(isinstance(outcome, Ratio) for outcome in outcomes.values()):
            raise
        return outcomes, True
    return outcomes, False


def _draws_of_sides(plan: Plan, outcomes: Outcomes, settings: Settings, label: Hashable) -> Sides:
    outcome = outcomes[label]
    if isinstance(outcome, Failure):
        raise ValueError(f"Hypothesis {listing([label])} has no draws. {outcome.reason}")
    if settings.method == "max":
        raise ValueError("`method='max'` ignores the prior, so it has no posterior to draw from.")
    trees = []
    for integral, estimate in zip(plan.ratios[label], (outcome.top, outcome.bottom), strict=True):
        draws = estimate.draws
        if draws is None and not isinstance(integral.density, float):
            draws = posterior_draws(integral.density, outcome.settings)
        trees.append(integral.to_datatree(draws))
    return trees[0], trees[1]


def _warn_of_trouble(odds: HypothesisOdds, outcomes: Outcomes, interrupted: bool) -> None:
    notes = odds.notes
    failed = {label: notes.pop(label) for label, x in outcomes.items() if isinstance(x, Failure)}
    lines = ["The run was interrupted."] if interrupted else []
    if failed:
        lines.append(
            f"{len(failed)} of the hypotheses failed or did not finish, so all probabilities are "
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
