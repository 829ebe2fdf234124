"""The super composite evidence as part of a PyMC model (Figures 4 and 5, and section 6)."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite._density import name_set, read_initvals
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.types import Hypotheses, Initvals, TensorLike
from pymc_composite.hypotheses.joint.additions import Additions, coords_of
from pymc_composite.hypotheses.joint.joint import add_joint
from pymc_composite.hypotheses.problem import read_hypotheses, read_problem, require_same_nuisance
from pymc_composite.hypotheses.replicates.per_replicate import (
    add_per_replicate,
    read_prior,
    read_training,
    with_prevalence,
)
from pymc_composite.hypotheses.replicates.plan import Mixture
from pymc_composite.hypotheses.submodels import SubModels
from pymc_composite.model.distributions import PooledRV
from pymc_composite.pooling.pool import pool
from pymc_composite.pooling.priors import prior_or_learned
from pymc_composite.pooling.tensors import has_tensors, symbolic_log_prior
from pymc_composite.pooling.weights import Weights


class SuperCompositeEvidence:
    """Add discrete hypotheses to the model, with θ summed out so that plain `pm.sample` applies.

    A weight matrix gives each rival of the null its own copy of ψ (Figure 5), and a vector gives
    all hypotheses one ψ (Figure 4). With no ψ the probabilities are equation 7. The clues become
    observed variables, whose forward draws take θ first, and then their own distribution under it.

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
        By default they are those that learned `weights` carry, or else equal. With `per_replicate`
        there may be a row for each replicate, and the default
        is the labels' shares or, if any label is unknown, a variable
        ``{name}_prevalence`` with a flat Dirichlet prior.
    per_replicate : bool, default False
        Give each replicate its own θ, with one ψ for all. ``{name}_probability`` is then equation
        1 or 7 for each replicate.
    observed : sequence or Series, optional
        With `per_replicate`, the labels that are known, and None or NaN for the rest.
    fit_weights : scalar, sequence, mapping or Series, optional
        With `per_replicate`, the clues' weights while ψ is learned, used as they are given;
        `weights` only pools. By default each replicate counts once for every parameter.
    mixture : {"separate", "joint"}, optional
        With `per_replicate`, how an unknown θ is summed out: in each clue on its own, which assumes
        nothing of their dependence, or in all together, which takes them to be independent within
        a class. By default they are separate wherever that identifies ψ, and otherwise joint, once
        that assumption has been tested. If neither will do, sampling is refused.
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
    hypothesis_summary, nuisance_summary, nuisance_draws, predict, clue_log_likelihood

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
        fit_weights: Weights | Variable = None,
        mixture: Mixture = None,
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
        if (fit_weights is not None or mixture is not None) and not per_replicate:
            raise ValueError(
                "`fit_weights` and `mixture` are for learning from replicates. Pass "
                "`per_replicate=True`."
            )
        if mixture not in (None, "separate", "joint"):
            raise ValueError(f"`mixture` is {mixture!r}. Choose 'separate', 'joint' or None.")
        additions, thetas = Additions(model, name), read_hypotheses(hypotheses)
        if per_replicate:
            class_prior = read_prior(prior, observed, list(thetas), additions)
            log_prior, clues = class_prior.logs, with_prevalence(clues, class_prior)
        else:
            prior = prior_or_learned(prior, weights, list(thetas))
            log_prior = symbolic_log_prior(prior, list(thetas), model)
        allowed, starts = name_set(allow_improper), read_initvals(initvals)
        with interruptible(), staged_progress(progressbar) as report:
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
                training, given = read_training(
                    problem, observed, fit_weights, prior, class_prior, weights is None
                )
                add_per_replicate(training, given, mixture, additions, report)
            else:
                add_joint(problem, additions, log_prior, report)
        additions.register()
        return model[f"{name}_probability"]

    @classmethod
    def dist(
        cls,
        log_likelihood: TensorLike,
        weights: Weights | Variable = None,
        *,
        prior: TensorLike | Mapping[Any, TensorLike] | None = None,
        null: Hashable = None,
        normalize: bool | None = None,
        size: int | tuple[int, ...] | None = None,
    ) -> pt.TensorVariable:
        """Make an unnamed distribution over θ's position, by equation 1 or 7.

        It is normalised over θ, so the weights may be random. With labels as its observations,
        NUTS gives a posterior over them.

        Parameters
        ----------
        log_likelihood : array_like, DataArray or tensor
            Of shape ``(..., clue, hypothesis)``.
        weights, prior, null, normalize : optional
            As for `pool`.
        size : int or tuple, optional
            The shape of the draws, by default that of the leading axes.

        Returns
        -------
        TensorVariable

        Examples
        --------
        >>> theta = pmc.SuperCompositeEvidence.dist(np.log([[0.2, 0.6], [0.2, 0.6]]))
        >>> float(np.exp(pm.logp(theta, 1).eval(mode="FAST_COMPILE")).round(2))
        0.75
        """
        values = pool(log_likelihood, weights, prior=prior, null=null, normalize=normalize)
        values = values if has_tensors(values) else pt.constant(np.asarray(values))
        return PooledRV.rv_op(values, size=size)
