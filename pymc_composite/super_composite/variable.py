"""The super composite evidence as part of a PyMC model (Figures 4 and 5, and section 6)."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import pymc as pm

from pymc_composite.density.normalization import name_set
from pymc_composite.hypotheses import SubModels
from pymc_composite.progress import staged_progress
from pymc_composite.super_composite.additions import Additions
from pymc_composite.super_composite.joint import add_joint
from pymc_composite.super_composite.per_replicate import add_per_replicate
from pymc_composite.super_composite.problem import coords_of, read_problem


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
        hypotheses: Any,
        *,
        null: Hashable = None,
        weights: Any = None,
        normalize: bool | None = None,
        prior: Any = None,
        per_replicate: bool = False,
        observed: Any = None,
        allow_negative: bool = False,
        allow_improper: str | Iterable[str] | None = None,
        progressbar: bool = True,
    ) -> Any:
        """Register the variables with the enclosing model."""
        model = pm.modelcontext(None)
        if not isinstance(name, str) or not name or "/" in name:
            raise TypeError(f"The first argument is a name, without '/', not {name!r}.")
        if observed is not None and not per_replicate:
            raise ValueError("`observed` holds a label per replicate. Pass `per_replicate=True`.")
        additions = Additions(model, name)
        with staged_progress(progressbar) as report:
            problem = read_problem(
                SubModels(clues, coords_of(model), name_set(allow_improper), per_replicate),
                hypotheses,
                model,
                report,
                null=null,
                weights=weights,
                normalize=normalize,
                prior=prior,
                allow_negative=allow_negative,
                per_replicate=per_replicate,
            )
            if per_replicate:
                add_per_replicate(problem, additions, observed, prior, report)
            else:
                add_joint(problem, additions, report)
        additions.register()
        probability = model[f"{name}_probability"]
        if per_replicate:
            probability.tag.problem = problem  # for `predict`
        return probability
