"""`HypothesisOdds`, the result of `hypothesis_odds`.

It derives everything from the table of log evidences. The posterior probability p_j is proportional
to the prior times the Bayes factor B_j. Its Monte Carlo error comes from the delta method, applied
to each batch: δp_j = p_j (δ log B_j - Σ_k p_k δ log B_k).
"""

import itertools
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_composite._data.stored_labels import survives
from pymc_composite.errors import listing
from pymc_composite.evidence.estimate import APPROXIMATIONS, standard_error
from pymc_composite.hypotheses.odds.table import from_stored, to_stored, with_storable_coords
from pymc_composite.pooling.arrays import log_posterior
from pymc_composite.pooling.priors import Prior, single_log_prior

# The draws of the numerator and of the denominator.
type Sides = tuple[xr.DataTree, xr.DataTree]


@dataclass(frozen=True, eq=False)
class HypothesisOdds:
    """Each hypothesis's odds against the null. The arrays run over ``"hypothesis"``.

    With `cases`, they have ``"case"`` as a first dim. A hypothesis that failed has NaN for its
    odds, and makes every probability of its case NaN.

    Examples
    --------
    >>> def clues(theta):
    ...     return pmc.Clue("z", pm.Normal.dist(theta, 1), 2.0)
    >>> odds = pmc.hypothesis_odds(clues, {"off": 0.0, "on": 2.0}, progressbar=False)
    >>> odds.log_bayes_factor.values
    array([0., 2.])
    >>> odds.with_prior({"off": 0.9, "on": 0.1}).probability.values.round(3)
    array([0.549, 0.451])
    """

    _table: xr.Dataset
    # Kept draws, keyed by (position of case) * (number of hypotheses) + (position of hypothesis).
    _kept: Mapping[int, Sides] = field(default_factory=dict)
    _sample: Callable[[tuple[int, Hashable]], Sides] | None = None

    @property
    def null(self) -> Hashable:
        """The label of the null."""
        return self._labels[self._null_position]

    @property
    def log_bayes_factor(self) -> xr.DataArray:
        """The log Bayes factor against the null (equation 13), which is 0 for the null itself."""
        with np.errstate(invalid="ignore"):
            values = self._table["log_evidence"].values - self._table["null_log_evidence"].values
        values[..., self._null_position] = 0.0
        return self._labelled("log_bayes_factor", values)

    @property
    def mcse(self) -> xr.DataArray:
        """The Monte Carlo error of `log_bayes_factor`: 0 if exact, NaN for an approximation."""
        return self._labelled("mcse", standard_error(self._table["deviation"].values))

    @property
    def reliable(self) -> xr.DataArray:
        """Whether each log Bayes factor can be trusted to its error."""
        return self._table["reliable"].copy()

    @property
    def prior(self) -> xr.DataArray:
        """The prior probabilities."""
        return self._labelled("prior", np.exp(self._table["log_prior"].values))

    @property
    def log_probability(self) -> xr.DataArray:
        """The logs of the posterior probabilities."""
        scores, log_prior = self.log_bayes_factor.values, self._table["log_prior"].values
        evidence = self._table["log_evidence"].values
        # The null has an evidence only if all ratios share it. If that is zero, every Bayes factor
        # is infinite, but the denominator still cancels, and the numerators decide.
        scores = np.where(evidence[..., [self._null_position]] == -np.inf, evidence, scores)
        values = np.full(scores.shape, np.nan)
        for case in np.ndindex(scores.shape[:-1]):
            with suppress(ValueError):
                values[case] = log_posterior(scores[case], log_prior)
        return self._labelled("log_probability", values)

    @property
    def probability(self) -> xr.DataArray:
        """The posterior probabilities."""
        return self._labelled("probability", np.exp(self.log_probability.values))

    @property
    def probability_mcse(self) -> xr.DataArray:
        """The Monte Carlo error of `probability`."""
        p = self.probability.values[..., None]
        allowed = np.isfinite(self._table["log_prior"].values)[:, None]
        deviations = np.where(allowed, self._table["deviation"].values, 0.0)
        moves = p * (deviations - (p * deviations).sum(axis=-2, keepdims=True))
        return self._labelled("probability_mcse", standard_error(moves))

    @property
    def weights(self) -> xr.DataArray:
        """The weights by clue and hypothesis. The null's are NaN unless all columns are equal."""
        cases = {"case": self._table.indexes["case"]} if self._cases else {}
        return self._table["weights"].expand_dims(cases).copy()

    @property
    def notes(self) -> dict[Hashable, str]:
        """Why a hypothesis failed or is in doubt, and the remedy. With cases, by both labels."""
        keys = itertools.product(self._cases, self._labels) if self._cases else self._labels
        pairs = zip(keys, self._table["note"].values.ravel(), strict=True)
        return {label: str(note) for label, note in pairs if note}

    @property
    def doubts(self) -> tuple[str, ...]:
        """The `notes` as lines of text, each opening with its hypothesis."""
        return tuple(describe(self.notes, limit=self._table["note"].size))

    def summary(self) -> pd.DataFrame:
        """Tabulate the odds, with a row per hypothesis, or per case and hypothesis.

        Returns
        -------
        DataFrame
            Odds and probabilities with their errors, the verdict, the method after any fallback,
            and the sum of the weights, on which the size of the odds depends.
        """
        columns = [
            self.log_bayes_factor,
            self.mcse,
            self.prior,
            self.probability,
            self.probability_mcse,
            self.reliable,
            self._table["method"],
            self._table["weights"].sum("clue", skipna=False).rename("weight_sum"),
        ]
        dims, shape = self._table["note"].dims, self._table["note"].shape
        axes = [self._table.indexes[dim] for dim in dims]
        index = pd.MultiIndex.from_product(axes, names=dims) if self._cases else axes[0]
        return pd.DataFrame(
            {c.name: np.broadcast_to(c.values, shape).ravel() for c in columns}, index
        )

    def with_prior(self, prior: Prior) -> Self:
        """Recompute the probabilities under another prior, without sampling again.

        Parameters
        ----------
        prior : sequence, mapping, Series or None
            Probabilities up to a factor; None is uniform. A prior of 0 sets aside a hypothesis
            that failed.

        Returns
        -------
        HypothesisOdds
        """
        log_prior = single_log_prior(prior, self._labels)
        return replace(self, _table=self._table.assign(log_prior=("hypothesis", log_prior)))

    def submodel(self, label: Hashable, case: Hashable = None) -> dict[Hashable, xr.DataTree]:
        """Return draws from the posterior of ψ on both sides of one ratio, for ArviZ.

        Unless they were kept with ``keep_draws=True``, the draws are made again from the same seed.

        Parameters
        ----------
        label : hashable
            A hypothesis other than the null.
        case : hashable, optional
            Its label, if there are cases.

        Returns
        -------
        dict of DataTree
            Keyed by `label` and by the null's label, both under the weights of `label`. A side
            with no continuous ψ is empty.
        """
        rivals = [other for other in self._labels if other != self.null]
        if label not in rivals:
            raise ValueError(
                f"{listing([label])} is not a rival of the null. Choose one of {listing(rivals)}; "
                "each comes with the null's draws under its weights."
            )
        if case not in (self._cases or [None]):
            raise ValueError(f"`case` is {case!r}. Choose among {listing(self._cases) or 'none'}.")
        at = (self._cases or [None]).index(case)
        sides = self._kept.get(at * len(self._labels) + self._labels.index(label))
        if sides is None and self._sample is None:
            raise ValueError(
                "These odds were saved without draws. Run `hypothesis_odds(keep_draws=True)`."
            )
        if sides is None:
            assert self._sample is not None
            sides = self._sample((at, label))
        return {label: sides[0].copy(), self.null: sides[1].copy()}

    def to_datatree(self) -> xr.DataTree:
        """Convert the result, with any kept draws, to a form that netCDF can store.

        Returns
        -------
        DataTree
            What `save` writes to a file, and `from_datatree` reads.
        """
        if lost := [label for label in (*self._labels, *self._cases) if not survives(label)]:
            raise ValueError(
                f"The label {listing(lost, 3)} would come back from a file as text. Give "
                "`hypotheses` and `cases` as mappings whose keys are text, numbers, times or "
                "tuples of these, or save these odds with `cloudpickle.dump`."
            )
        derived = self.log_bayes_factor, self.mcse, self.probability, self.probability_mcse
        table = to_stored(self._table.assign({array.name: array for array in derived}))
        tree = xr.DataTree.from_dict({"odds": table})
        for position, sides in self._kept.items():
            for name, side in zip(("hypothesis", "null"), sides, strict=True):
                tree[f"draws/{position}/{name}"] = with_storable_coords(side)
        return tree

    @classmethod
    def from_datatree(cls, tree: xr.DataTree) -> Self:
        """Rebuild a result.

        Parameters
        ----------
        tree : DataTree
            What `to_datatree` gave. For a file, use `load`.

        Returns
        -------
        HypothesisOdds
        """
        table = from_stored(tree["odds"].to_dataset() if "odds" in tree else xr.Dataset())
        groups: Mapping = tree["draws"].compute().children if "draws" in tree else {}
        kept = {int(at): (g["hypothesis"].copy(), g["null"].copy()) for at, g in groups.items()}
        return cls(table, kept)

    def __repr__(self) -> str:
        sums = self._table["weights"].sum("clue", skipna=False).dropna("hypothesis").values
        low, high = f"{sums.min():.4g}", f"{sums.max():.4g}"
        scale = low if low == high else f"between {low} and {high}"
        lines = [
            f"Odds against {listing([self.null])}, with weights that sum to {scale}",
            self.summary()
            .drop(columns="weight_sum")
            .to_string(float_format="{:.4g}".format, max_rows=40, index_names=False),
        ]
        if set(self._table["method"].values.ravel()) & set(APPROXIMATIONS):
            lines.append("These odds are approximate, and their error is unknown.")
        return "\n".join(lines + describe(self.notes))

    def __reduce__(self) -> tuple[Any, ...]:
        # Leave out `_sample`, which holds compiled code.
        return type(self), (self._table, dict(self._kept))

    @property
    def _labels(self) -> list[Hashable]:
        return list(self._table.indexes["hypothesis"])

    @property
    def _cases(self) -> list[Hashable]:
        return list(self._table.indexes.get("case", ()))

    @property
    def _null_position(self) -> int:
        return self._table.attrs["null_position"]

    def _labelled(self, name: str, values: np.ndarray) -> xr.DataArray:
        like = self._table["log_evidence"]
        return like.copy(data=np.array(np.broadcast_to(values, like.shape))).rename(name)


def describe(notes: Mapping[Hashable, str], limit: int = 3) -> list[str]:
    """Write a line for each of the first `limit` notes, and one that names the other hypotheses."""
    labels = list(notes)
    lines = [f"{listing([label])}: {notes[label]}" for label in labels[:limit]]
    if len(labels) > limit:
        lines.append(f"See `.notes` for {listing(labels[limit:])}.")
    return lines
