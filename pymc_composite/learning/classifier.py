"""A scikit-learn classifier that is a weighted pool of clues about the columns of a table.

The log probability of class k is, up to a constant, log prior(k) + Σ_i w_ik log[p_i(x | k) /
p_i(x | null)] (equation 7). The clues p_i come in this order: each column's own (`columns`), each
numeric column given earlier ones (`conditional`), and the histograms (`shapes`). The weights are
learned from scores that leave each case out (`training`, `screening`).
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from pymc_composite._data.memory import require_memory
from pymc_composite._data.tables import as_index, as_list, as_pandas, table_axes
from pymc_composite._pymc.progress import staged_progress
from pymc_composite.errors import require_count
from pymc_composite.learning.columns import Columns, chosen_families, empty_scores
from pymc_composite.learning.conditional import KINDS, ConditionalClues
from pymc_composite.learning.families import Training
from pymc_composite.learning.novelty import NOVELTY_CASES, Novelty
from pymc_composite.learning.screening import sum_groups_in_place, weight_groups
from pymc_composite.learning.shapes import ShapeClues
from pymc_composite.learning.storage import from_stored, to_stored, used_clues
from pymc_composite.learning.table import read_table, read_target
from pymc_composite.learning.training import MANY_ROWS, Options, TrainingScores, score_training
from pymc_composite.pooling.arrays import log_posterior, pooled_log_likelihood
from pymc_composite.pooling.learned_weights import as_learned, is_learned
from pymc_composite.pooling.learning.cases import (
    are_whole,
    class_factors,
    read_cases,
    read_sample_weight,
    row_chunks,
)
from pymc_composite.pooling.learning.explanation import Explanation, explain
from pymc_composite.pooling.learning.learn_weights import learn_from, read_penalties
from pymc_composite.pooling.null import choose_null
from pymc_composite.pooling.priors import Prior, resolve_log_prior
from pymc_composite.pooling.weights import ClueIndex, Projection, Weights, resolve_weights

# Conditional clues follow a column this share of its range past the training values. Clipped at
# once, a case that is a little larger than any in training would seem to have other proportions.
RELATION_MARGIN = 0.25
_LONG = 2 * 10**7  # log-likelihoods, from which scoring takes seconds


class CompositeClassifier(ClassifierMixin, BaseEstimator):
    """A weighted pool of clues about a table's columns, whose log odds split exactly by clue.

    Each column is a clue with its own distribution in each class. Further clues see how the columns
    relate, and follow shapes such as thresholds. The weights keep clues that repeat each other from
    counting twice. A missing value or a constant column drops out. It needs scikit-learn: the extra
    ``sklearn``.

    Parameters
    ----------
    weights : {"learned", "equal", "naive"} or weights as for `pool`, default "learned"
        ``"equal"`` gives 1/n to each of the n clues that vary, and ``"naive"`` gives 1.
    null : label, optional
        The class that a weight matrix compares the others with. For learned weights it is by
        default the class under which all the cases are likeliest.
    conditional : bool or "auto", default "auto"
        Add two clues for each numeric column given earlier columns (equation 11): one with
        relations that all classes share, and one with each class's own. The order comes from the
        data. ``"auto"`` adds them if the weights are learned, or are the `weights_` of a classifier
        that had them.
    shapes : bool or "auto", default "auto"
        Add a smoothed histogram of each column on the rank scale, and with `conditional` of a few
        pairs. Clues then level off past the training values, and bell curves that would make the
        risk turn back get weight only if the data call for them. ``"auto"`` is as for
        `conditional`. With either, `ridge` pulls the weights of each kind of clue together.
    per_hypothesis : bool, default True
        Learn a column of weights for each class but the null, and not one for all.
    families : str, list or mapping by column, optional
        ``"student_t"``, with 5 degrees of freedom, is the default for numbers, even as text,
        ``"binary"`` for a column of just two numbers, and ``"categorical"`` for other text,
        booleans and categories. There are also ``"normal"`` and ``"count"``, a negative binomial.
    smoothing : float, default 1.0
        Pseudo-cases that pull each class's variance or frequencies toward the overall ones.
    min_frequency : int, default 5
        Categories with fewer cases are merged into one without a name, so that the classifier holds
        no identifier. A new value counts as that category, or drops out if there is none. A bin
        of a histogram also holds this many cases, and at least 5.
    held_out : bool, default True
        Learn the weights from each case's likelihood under clues fitted without it.
    ridge, lasso, unit_sum, class_weight, progressbar : optional
        As for `learn_weights`. `class_weight` also sets the default prior.
    prior : sequence, mapping or Series, optional
        The classes' probabilities among the cases to predict. By default, those in training.
    normalize : bool, optional
        For given weights, as for `pool`.

    Attributes
    ----------
    classes_ : ndarray
        The labels, sorted.
    weights_ : DataArray
        Over ``clue``, and for a matrix ``hypothesis``.
    null_ : label or None
        None for weights that all classes share.
    prior_ : ndarray
        In the order of `classes_`.
    families_ : dict
        The family of each column.
    given_ : dict
        For each column with conditional clues, the columns that it is conditioned on.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True, as_frame=True)
    >>> classifier = pmc.CompositeClassifier().fit(X[::2], y[::2])
    >>> round(classifier.score(X[1::2], y[1::2]), 2)
    0.97
    >>> classifier.explain(X.iloc[1]).summary().index[0]
    'proline'
    >>> classifier.given_["proline"]
    ['flavanoids']
    """

    classes_: np.ndarray
    weights_: xr.DataArray
    null_: Hashable
    prior_: np.ndarray
    families_: dict[Hashable, str]
    _columns: Columns
    _novelty: Novelty
    # These also serve a pickle that is older than they are.
    conditional: bool | str = False
    shapes: bool | str = False
    min_frequency: int = 1
    _conditional: ConditionalClues | None = None
    _shapes: ShapeClues | None = None

    def __init__(
        self,
        weights: Weights = "learned",
        null: Hashable = None,
        *,
        conditional: bool | str = "auto",
        shapes: bool | str = "auto",
        per_hypothesis: bool = True,
        families: str | Sequence[str] | Mapping[Any, str] | None = None,
        smoothing: float = 1.0,
        min_frequency: int = 5,
        held_out: bool = True,
        ridge: float | str | Sequence[float] = 1.0,
        lasso: float = 0.0,
        unit_sum: bool = False,
        class_weight: str | Mapping[Any, float] | None = None,
        prior: Prior = None,
        normalize: bool | None = None,
        progressbar: bool = True,
    ) -> None:
        self.weights = weights
        self.null = null
        self.conditional = conditional
        self.shapes = shapes
        self.per_hypothesis = per_hypothesis
        self.families = families
        self.smoothing = smoothing
        self.min_frequency = min_frequency
        self.held_out = held_out
        self.ridge = ridge
        self.lasso = lasso
        self.unit_sum = unit_sum
        self.class_weight = class_weight
        self.prior = prior
        self.normalize = normalize
        self.progressbar = progressbar

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def given_(self) -> dict[Hashable, list[Hashable]]:
        """For each column with conditional clues, the columns that it is conditioned on."""
        check_is_fitted(self)
        return {} if self._conditional is None else self._conditional.given()

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> "CompositeClassifier":
        """Fit the clues, and then the weights.

        Whole numbers in `sample_weight` are counts of cases. Any others are scaled to a mean of 1.
        """
        # Everything is worked out on a copy, so that bad input leaves an earlier fit as it was.
        fitted = type(self)(**self.get_params(deep=False))
        fitted._fit(X, y, sample_weight)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(fitted.__dict__)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class of each case."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Predict the probabilities of `classes_`, of shape (case, class)."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Predict the log probabilities of `classes_`, of shape (case, class)."""
        check_is_fitted(self)
        clues, labels, weights = self._clues(), self.classes_.tolist(), self.weights_.to_numpy()
        null = choose_null(None, labels, self.weights_)
        scores = self._in_chunks(
            X, lambda rows: pooled_log_likelihood(self._scores(rows), weights, null, clues, labels)
        )
        return log_posterior(scores, resolve_log_prior(self.prior_, labels))

    def log_likelihood(self, X: ArrayLike) -> xr.DataArray:
        """Compute each clue's log-likelihood over (case, clue, hypothesis), as `pool` takes it."""
        table = self._log_likelihood(self._read(X))
        return table.assign_coords(prior=("hypothesis", self.prior_, {"source": "model"}))

    def fits_none(self, X: ArrayLike) -> np.ndarray:
        """Flag the cases that the columns in use make unusual in every class.

        Up to about 1% of ordinary ones are.
        """
        return self._in_chunks(X, lambda rows: self._novelty.fits_none(self._log_typicality(rows)))

    def explain(
        self, x: ArrayLike | Mapping, between: Sequence[Hashable] | None = None
    ) -> Explanation:
        """Split one case's log odds by clue, and say how typical each is of the winning class.

        Parameters
        ----------
        x : Series, mapping, sequence, or table with one row
            The case.
        between : pair of labels, optional
            By default, the most probable class and the runner-up.

        Returns
        -------
        Explanation
        """
        check_is_fitted(self)
        row = self._read(self._one_row(x))
        found = explain(
            self._log_likelihood(row)[0], self.weights_, between=between, prior=self.prior_
        )
        logs = self._log_typicality(row)
        under_winner = np.exp(logs[0, :, found.probability.argmax()])
        if self._shapes is not None:  # a column's shape is as typical as its value
            first, second = self._shapes.terms.T
            of_shapes = np.where(second < 0, under_winner[first], np.nan)
            under_winner[len(under_winner) - len(of_shapes) :] = of_shapes
        return replace(
            found,
            typicality=pd.Series(under_winner, found.contributions.index, name="typicality"),
            fits_none=bool(self._novelty.fits_none(logs)[0]),
        )

    def to_datatree(self) -> xr.DataTree:
        """Put the fitted classifier in a form that netCDF can store, without pickle.

        Returns
        -------
        DataTree
            What `save` writes to a file, and `from_datatree` reads. Of a column that no prediction
            depends on, it holds only the name and the family.

        Examples
        --------
        >>> classifier = pmc.CompositeClassifier("equal").fit([[0], [1], [4], [5]], list("aabb"))
        >>> list(classifier.to_datatree())
        ['classifier', 'parameters', 'columns']
        """
        check_is_fitted(self)
        return to_stored(self)

    @classmethod
    def from_datatree(cls, tree: xr.DataTree) -> Self:
        """Rebuild a fitted classifier.

        Parameters
        ----------
        tree : DataTree
            What `to_datatree` gave. For a file, use `load`.

        Returns
        -------
        CompositeClassifier

        Examples
        --------
        >>> classifier = pmc.CompositeClassifier("equal").fit([[0], [1], [4], [5]], list("aabb"))
        >>> pmc.CompositeClassifier.from_datatree(classifier.to_datatree()).predict([[3]]).tolist()
        ['b']
        """
        return from_stored(cls, tree)

    def _clues(self) -> list[Hashable]:
        added = [clues.names for clues in (self._conditional, self._shapes) if clues is not None]
        return [*self.families_, *(name for names in added for name in names)]

    def _used_clues(self) -> np.ndarray:
        return used_clues(self.weights_.to_numpy(), self._conditional, self._shapes)

    def _scores(self, table: pd.DataFrame) -> np.ndarray:
        scores = empty_scores(len(table), len(self._clues()), len(self.classes_))
        first, last, near = table.shape[1], scores.shape[1], table
        if (shapes := self._shapes) is not None:
            near, table = shapes.within_limits(table), shapes.within_limits(table, RELATION_MARGIN)
            last -= len(shapes.names)
            shapes.log_likelihood(self._columns.encode(near), out=scores[:, last:])
        self._columns.log_likelihood(near, out=scores[:, :first])
        if (conditional := self._conditional) is not None:
            for rows, *found in conditional.pieces(conditional.read(table)):
                scores[rows, first:last] = conditional.log_density(*found)
        return scores

    def _log_typicality(self, table: pd.DataFrame) -> np.ndarray:
        logs = [self._columns.log_typicality(table)]
        if (conditional := self._conditional) is not None:
            pieces = conditional.pieces(conditional.read(table, clip=True))
            logs.append(np.concatenate([conditional.log_typicality(z2) for _, z2, _ in pieces]))
        if self._shapes is not None:
            logs.append(np.full((len(table), len(self._shapes.names), len(self.classes_)), np.nan))
        return np.concatenate(logs, axis=1)

    def _log_likelihood(self, table: pd.DataFrame) -> xr.DataArray:
        coords = {"clue": as_index(self._clues()), "hypothesis": self.classes_}
        values = self._scores(table)
        return xr.DataArray(values, coords, ("case", "clue", "hypothesis"), "log_likelihood")

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        if not (isinstance(self.smoothing, Real) and 0 <= float(self.smoothing) < np.inf):
            raise ValueError("`smoothing` must be a number of pseudo-cases, 0 or more.")
        learned = isinstance(self.weights, str) and self.weights == "learned"
        added = {name: self._adds(name, learned) for name in ("conditional", "shapes")}
        require_count(self.min_frequency, "min_frequency", 1)
        table = read_table(self, X, reset=True)
        y = read_target(y, X, len(table), sample_weight)
        counts = read_sample_weight(sample_weight, None, len(table))
        if not counts.all():
            table, y, counts = table[counts > 0], y[counts > 0], counts[counts > 0]
        self.classes_, truth = np.unique(y, return_inverse=True)
        labels = self.classes_.tolist()
        if len(labels) < 2:
            raise ValueError("The cases that count are all of one class. Give at least two.")
        training = Training(truth, counts, len(labels))
        factors = class_factors(self.class_weight, truth, counts, labels)
        prior = factors * np.bincount(truth, counts) if self.prior is None else self.prior
        self.prior_ = np.exp(resolve_log_prior(prior, labels)).reshape(len(labels))

        clues = table.shape[1] * (1 + len(KINDS) * added["conditional"] + added["shapes"])
        rows = min(len(table), MANY_ROWS) if added["shapes"] else len(table)
        require_memory(
            (rows if learned else min(rows, NOVELTY_CASES), clues, len(labels)),
            "The log-likelihoods by case, column and class",
            "Fit on fewer rows, columns or classes"
            + (", or pass `weights='equal'`, which holds few rows at once." if learned else "."),
        )
        cases = counts if are_whole(counts) else np.ones(len(counts))
        self._columns = Columns(
            table, training, self.families, float(self.smoothing), cases, self.min_frequency
        )
        self.families_ = self._columns.kinds
        ridges = read_penalties(self.ridge, self.lasso, self.unit_sum) if learned else []
        options = Options(
            learned,
            self.held_out,
            **added,
            min_frequency=self.min_frequency,
            class_factors=factors,
            chosen=chosen_families(list(table.columns), self.families),
        )
        long = len(table) * clues * len(labels) > _LONG
        with staged_progress(self.progressbar and long) as report:
            scored = score_training(self._columns, table, training, options, report)
        self._conditional, self._shapes = scored.conditional, scored.shapes
        self.weights_ = self._learn(scored, factors, ridges) if learned else self._resolve_given()
        self.weights_.attrs |= {name: 1 for name in added if added[name]}
        self._novelty = Novelty.of_training(*scored.typicality, self._used_clues())
        is_matrix = self.weights_.ndim == 2
        self.null_ = labels[choose_null(None, labels, self.weights_)] if is_matrix else None

    def _adds(self, name: str, learned: bool) -> bool:
        """Resolve `conditional` or `shapes`. Weights that are given must fit the clues."""
        value = getattr(self, name)
        if isinstance(value, str) and value == "auto":
            return learned or name in getattr(self.weights, "attrs", ())
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"`{name}` must be 'auto', True or False, not {value!r}.")
        return bool(value)

    def _learn(
        self, scored: TrainingScores, factors: np.ndarray, ridges: list[float]
    ) -> xr.DataArray:
        values, kinds, labels = scored.values, scored.kinds, self.classes_.tolist()
        assert values is not None
        truth, counts, _ = scored.cases
        groups = np.arange(values.shape[1])
        if scored.shapes is not None and kinds is not None:
            tie = not (self.lasso or self.unit_sum)  # those act on single clues
            groups = weight_groups(values, kinds, truth, counts * factors[truth], tie)
            values = sum_groups_in_place(values, groups)
        first = np.unique(groups, return_index=True)[1][-values.shape[1] :]
        clues = self._clues()
        names = [clues[i] for i in np.unique(scored.original[scored.original >= 0])[first]]
        cases = read_cases(
            values, self.classes_[truth], counts, self.class_weight, names, labels, disposable=True
        )
        options = self.lasso, self.unit_sum, self.per_hypothesis, self.null, self.progressbar
        found = learn_from(cases, ridges, *options, kinds=None if kinds is None else kinds[first])
        weights = scored.share_out((found.to_numpy()[groups].T * (groups >= 0)).T)
        null = choose_null(None, labels, found)
        return as_learned(weights, clues, labels, null, ridge=found.attrs["ridge"])

    def _resolve_given(self) -> xr.DataArray:
        clues, labels = self._clues(), self.classes_.tolist()
        if isinstance(self.weights, str):
            if self.weights not in ("equal", "naive"):
                raise ValueError(
                    f"`weights` is {self.weights!r}. Use 'learned', 'equal', 'naive' or numbers."
                )
            varies = np.r_[self._columns.varies, np.ones(len(clues) - len(self.families_))]
            share = max(varies.sum(), 1) if self.weights == "equal" else 1
            return as_learned(varies / share, clues, labels, 0)
        named = _class_without_column(self.weights, labels) if self.null is None else self.null
        null = choose_null(named, labels, self.weights)
        index = ClueIndex.flat(clues)
        values = resolve_weights(self.weights, index, labels, null, normalize=self.normalize)
        if values.shape[1:] > (1,) and named is None and not is_learned(self.weights):
            raise ValueError("A weight matrix has no column for the null. Name it with `null=`.")
        return as_learned(values, clues, labels, null)

    def _one_row(self, x: Any) -> Any:
        x = x.to_series() if isinstance(x, xr.DataArray) and x.ndim == 1 else x
        x = (
            as_list(x)
            if len(axes := table_axes(x) or []) == 1 and axes[0] is None
            else as_pandas(x)
        )
        if isinstance(x, pd.Series | Mapping):
            x = pd.DataFrame([dict(x)])
            x = x[list(self.families_)] if set(x) == set(self.families_) else x
        elif np.ndim(x) == 1:
            x = x[None] if isinstance(x, np.ndarray) else [x]
        if len(x) != 1:
            raise ValueError(f"`explain` takes one case, not {len(x)}. Pass a single row.")
        return x

    def _read(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        table = read_table(self, X, reset=False)
        shape = len(table), len(self.classes_)
        require_memory(shape, "The scores by case and class", "Pass some rows at a time.", copies=3)
        if "categorical" in self.families_.values():
            self._columns.warn_of_unseen(table, self._used_clues())
        return table

    def _in_chunks(self, X: Any, function: Callable[[pd.DataFrame], np.ndarray]) -> np.ndarray:
        table = self._read(X)
        chunks = row_chunks(len(table), len(self._clues()), len(self.classes_))
        return np.concatenate([function(table.iloc[rows]) for rows in chunks])


def _class_without_column(weights: Any, labels: list[Hashable]) -> Hashable:
    """Find the null that a labelled matrix implies, if any."""
    keyed = weights.clues if isinstance(weights, Projection) else weights
    keyed = as_pandas(keyed)
    keys = list(keyed.keys()) if isinstance(keyed, Mapping | pd.DataFrame) else []
    # Polars and Arrow can name a column only by text.
    absent = [label for label in labels if label not in keys and str(label) not in keys]
    return absent[0] if len(absent) == 1 and len(keys) == len(labels) - 1 else None
