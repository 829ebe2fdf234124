"""A scikit-learn classifier that pools one clue per column."""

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

from pymc_composite._data.labels import as_index
from pymc_composite._data.memory import require_memory
from pymc_composite._data.tables import as_list, as_pandas, table_axes
from pymc_composite._pymc.progress import staged_progress
from pymc_composite.errors import require_count
from pymc_composite.learning.cases import (
    are_whole,
    class_factors,
    read_cases,
    read_sample_weight,
    row_chunks,
)
from pymc_composite.learning.columns import Columns, empty_scores
from pymc_composite.learning.conditional import KINDS, ConditionalClues
from pymc_composite.learning.explanation import Explanation, explain
from pymc_composite.learning.families import Training
from pymc_composite.learning.learn_weights import learn_from, read_penalties
from pymc_composite.learning.novelty import NOVELTY_CASES, Novelty
from pymc_composite.learning.storage import from_stored, to_stored
from pymc_composite.learning.table import read_table, read_target
from pymc_composite.learning.training import TrainingScores, score_columns, score_conditionally
from pymc_composite.learning.unused import used_clues
from pymc_composite.pooling.arrays import log_posterior, pooled_log_likelihood
from pymc_composite.pooling.index import ClueIndex
from pymc_composite.pooling.learned import as_learned, choose_null, is_learned
from pymc_composite.pooling.matrix import Projection, Weights, resolve_weights
from pymc_composite.pooling.null_and_prior import Prior, resolve_log_prior

_LONG = 2 * 10**7  # log-likelihoods, from which scoring takes seconds


class CompositeClassifier(ClassifierMixin, BaseEstimator):
    """Naive Bayes with weights, so that columns which repeat each other do not count twice.

    Each column is a clue with its own distribution in each class. With ``conditional=True``,
    further clues see how the columns relate. A missing value or a constant column drops out. It
    needs scikit-learn: the extra ``sklearn``.

    Parameters
    ----------
    weights : {"learned", "equal", "naive"} or weights as for `pool`, default "learned"
        ``"equal"`` gives 1/n to each of the n clues that vary, and ``"naive"`` gives 1.
    null : label, optional
        The class that a weight matrix compares the others with. For learned weights it is by
        default the class under which all the cases are likeliest.
    conditional : bool, default False
        Add two clues for each numeric column given earlier columns (equation 11): one with
        relations that all classes share, and one with each class's own. The order comes from the
        data, and `ridge` then pulls the weights of each kind of clue together.
    per_hypothesis : bool, default True
        Learn a column of weights for each class but the null, and not one for all.
    families : str, list or mapping by column, optional
        ``"student_t"``, with 5 degrees of freedom, is the default for numbers, even as text, and
        ``"categorical"`` for other text, booleans and categories. There are also ``"normal"`` and
        ``"count"``, a negative binomial.
    smoothing : float, default 1.0
        Pseudo-cases that pull each class's variance or frequencies toward the overall ones.
    min_frequency : int, default 5
        Categories with fewer cases are merged into one without a name, so that the classifier holds
        no identifier. A new value counts as that category, or drops out if there is none.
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
    0.94
    >>> classifier.explain(X.iloc[1]).summary().index[0]
    'proline'
    >>> classifier = pmc.CompositeClassifier(conditional=True).fit(X[::2], y[::2])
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
    conditional: bool = False
    min_frequency: int = 1
    _conditional: ConditionalClues | None = None

    def __init__(
        self,
        weights: Weights = "learned",
        null: Hashable = None,
        *,
        conditional: bool = False,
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
        """Fit each column's clue, and then the weights.

        Whole numbers in `sample_weight` are counts of cases. Any others are scaled to a mean of 1.
        """
        # Everything is worked out on a copy, so that bad input leaves an earlier fit as it was.
        fitted = type(self)(**self.get_params(deep=False))
        fitted._fit(X, y, sample_weight)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(fitted.__dict__)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Give the most probable class of each case."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Give the probabilities of `classes_`, of shape (case, class)."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Give their logs."""
        check_is_fitted(self)
        clues, labels, weights = self._clues(), self.classes_.tolist(), self.weights_.to_numpy()
        null = choose_null(None, labels, self.weights_)
        scores = self._in_chunks(
            X, lambda rows: pooled_log_likelihood(self._scores(rows), weights, null, clues, labels)
        )
        return log_posterior(scores, resolve_log_prior(self.prior_, labels))

    def log_likelihood(self, X: ArrayLike) -> xr.DataArray:
        """Give each clue's log-likelihood over (case, clue, hypothesis), as `pool` takes it."""
        return self._log_likelihood(self._read(X))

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
        return replace(
            found,
            typicality=pd.Series(under_winner, found.contributions.index, name="typicality"),
            fits_none=bool(self._novelty.fits_none(logs)[0]),
        )

    def to_datatree(self) -> xr.DataTree:
        """Give the fitted classifier in a form that netCDF can store, without pickle.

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
        return [*self.families_, *([] if self._conditional is None else self._conditional.names)]

    def _used_clues(self) -> np.ndarray:
        return used_clues(self.weights_.to_numpy(), self._conditional)

    def _scores(self, table: pd.DataFrame) -> np.ndarray:
        scores = empty_scores(len(table), len(self._clues()), len(self.classes_))
        self._columns.log_likelihood(table, out=scores[:, : table.shape[1]])
        if (conditional := self._conditional) is not None:
            for rows, *found in conditional.pieces(conditional.read(table)):
                scores[rows, table.shape[1] :] = conditional.log_density(*found)
        return scores

    def _log_typicality(self, table: pd.DataFrame) -> np.ndarray:
        logs = self._columns.log_typicality(table)
        if (conditional := self._conditional) is None:
            return logs
        pieces = conditional.pieces(conditional.read(table, clip=True))
        more = np.concatenate([conditional.log_typicality(squares) for _, squares, _ in pieces])
        return np.concatenate([logs, more], axis=1)

    def _log_likelihood(self, table: pd.DataFrame) -> xr.DataArray:
        coords = {"clue": as_index(self._clues()), "hypothesis": self.classes_}
        values = self._scores(table)
        return xr.DataArray(values, coords, ("case", "clue", "hypothesis"), "log_likelihood")

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        if not (isinstance(self.smoothing, Real) and 0 <= float(self.smoothing) < np.inf):
            raise ValueError("`smoothing` must be a number of pseudo-cases, 0 or more.")
        if not isinstance(self.conditional, bool | np.bool_):
            raise ValueError(f"`conditional` must be True or False, not {self.conditional!r}.")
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

        learned = isinstance(self.weights, str) and self.weights == "learned"
        require_memory(
            (
                len(table) if learned else min(len(table), NOVELTY_CASES),
                table.shape[1] * (1 + len(KINDS) * self.conditional),
                len(labels),
            ),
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
        score = score_conditionally if self.conditional else score_columns
        long = table.size * len(labels) * (1 + len(KINDS) * self.conditional) > _LONG
        with staged_progress(self.progressbar and long) as report:
            scored = score(self._columns, table, training, learned, self.held_out, report)
        self._conditional = scored.conditional
        self.weights_ = self._learn(scored, y, counts, ridges) if learned else self._resolve_given()
        self._novelty = Novelty.of_training(*scored.typicality, self._used_clues())
        is_matrix = self.weights_.ndim == 2
        self.null_ = labels[choose_null(None, labels, self.weights_)] if is_matrix else None

    def _learn(
        self, scored: TrainingScores, y: np.ndarray, counts: np.ndarray, ridges: list[float]
    ) -> xr.DataArray:
        clues, labels = self._clues(), self.classes_.tolist()
        distinct = [clues[i] for i in np.unique(scored.original[scored.original >= 0])]
        cases = read_cases(
            scored.values, y, counts, self.class_weight, distinct, labels, disposable=True
        )
        options = self.lasso, self.unit_sum, self.per_hypothesis, self.null, self.progressbar
        found = learn_from(cases, ridges, *options, kinds=scored.kinds)
        if len(distinct) == len(clues):
            return found
        null, values = choose_null(None, labels, found), scored.share_out(found.to_numpy())
        return as_learned(values, clues, labels, null, ridge=found.attrs["ridge"])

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
    """Give the null that a labelled matrix implies, if any."""
    keyed = weights.clues if isinstance(weights, Projection) else weights
    keyed = as_pandas(keyed)
    keys = list(keyed.keys()) if isinstance(keyed, Mapping | pd.DataFrame) else []
    # Polars and Arrow can name a column only by text.
    absent = [label for label in labels if label not in keys and str(label) not in keys]
    return absent[0] if len(absent) == 1 and len(keys) == len(labels) - 1 else None
