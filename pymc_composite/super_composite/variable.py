"""The super composite evidence as part of a PyMC model (Figures 4 and 5, and section 6)."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import pymc as pm
from pytensor.graph.basic import Variable

from pymc_composite._support.progress import staged_progress
from pymc_composite._support.types import Hypotheses, Initvals, TensorLike
from pymc_composite.engine import name_set, read_initvals
from pymc_composite.hypotheses import SubModels, read_hypotheses, read_problem
from pymc_composite.super_composite.additions import Additions
from pymc_composite.super_composite.embedding import (
    coords_of,
    require_same_nuisance,
    symbolic_log_prior,
)
from pymc_composite.super_composite.joint import add_joint
from pymc_composite.super_composite.per_replicate import add_per_replicate
from pymc_composite.weights import Weights


class SuperCompositeEvidence:
    """Add discrete hypotheses to the model, with θ summed out so that plain `pm.sample` applies.

    A weight matrix gives each rival of the null its own copy of ψ (Figure 5), and a vector gives
    all hypotheses one ψ (Figure 4). With no ψ the probabilities are equation 7.

    Parameters
    ----------
    name : str
        The posterior gains ``{name}_probability``, with hypotheses on its last axis, and ψ under
        its own names. Unless `per_replicate`, ``{name}`` holds draws of θ's position.
    clues, hypotheses, null, weights, normalize, allow_negative, allow_improper
        As for `hypothesis_odds`. Every hypothesis must declare ψ with the same names and shapes.
        The function sees the model's coords, and may use its variables unless ψ has copies.
    prior : sequence, mapping, Series or tensor, optional
        Probabilities of the hypotheses, up to a factor; they may depend on the model's variables.
        With `per_replicate` there may be a row for each replicate. Uniform by default.
    per_replicate : bool, default False
        Give each replicate its own θ, with one ψ for all. ψ is learned from each clue's own
        mixture, and ``{name}_probability`` is equation 1 or 7 for each replicate.
    observed : sequence or Series, optional
        With `per_replicate`, the labels that are known, and None or NaN for the rest.
    initvals : mapping, optional
        Where the fits of ψ start: values by variable name.
    progressbar : bool, default True
        Show the progress of the fits that set up the sampler's coordinates.

    Returns
    -------
    TensorVariable
        ``{name}_probability``. Its posterior mean estimates each hypothesis's probability.

    Warns
    -----
    CompositeWarning
        If chains cannot be trusted to cross between the hypotheses.

    See Also
    --------
    hypothesis_summary, nuisance_summary, predict

    Examples
    --------
    >>> def clues(theta):
    ...     return pmc.Clue("z", pm.Normal.dist(theta, pm.Gamma("sigma", 9, 9)), [0.9, 1.4, 0.2])
    >>> with pm.Model() as model:
    ...     _ = pmc.SuperCompositeEvidence("level", clues, [0.0, 1.0], progressbar=False)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    >>> pmc.hypothesis_summary(idata)["probability"].round(1).tolist()
    [0.2, 0.8]
    """

    def __new__(
        cls,
        name: str,
        clues: Callable[[Any], Any],
        hypotheses: Hypotheses,
        *,
        null: Hashable = None,
        weights: Weights | Variable = None,
        normalize: bool | None = None,
        prior: TensorLike | Mapping[Any, TensorLike] | None = None,
        per_replicate: bool = False,
        observed: Iterable[Hashable] | None = None,
        allow_negative: bool = False,
        allow_improper: str | Iterable[str] | None = None,
        initvals: Initvals = None,
        progressbar: bool = True,
    ) -> Any:
        """Register the variables with the enclosing model."""
        model = pm.modelcontext(None)
        if not isinstance(name, str) or not name or "/" in name:
            raise TypeError(f"The first argument is a name, without '/', not {name!r}.")
        if observed is not None and not per_replicate:
            raise ValueError("`observed` holds a label per replicate. Pass `per_replicate=True`.")
        additions, thetas = Additions(model, name), read_hypotheses(hypotheses)
        log_prior = symbolic_log_prior(prior, list(thetas), model)
        allowed, starts = name_set(allow_improper), read_initvals(initvals)
        with staged_progress(progressbar) as report:
            problem = read_problem(
                SubModels(clues, coords_of(model), allowed, starts, one_prior=per_replicate),
                thetas,
                report,
                null=null,
                weights=weights,
                normalize=normalize,
                allow_negative=allow_negative,
                inside=(model, [log_prior] if per_replicate else []),
            )
            require_same_nuisance(problem)
            if per_replicate:
                add_per_replicate(problem, additions, observed, prior, log_prior, report)
            else:
                add_joint(problem, additions, log_prior, report)
        additions.register()
        probability = model[f"{name}_probability"]
        if per_replicate:
            probability.tag.problem, probability.tag.log_prior = problem, log_prior  # for `predict`
        return probability
