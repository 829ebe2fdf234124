"""What the replicates say about ψ, measured by their scores at one point.

A score is the gradient of a term of the log-likelihood, and the sum of the scores' outer products
estimates the Fisher information. Three questions are answered with them: whether a mixture
identifies ψ, whether clues are independent within a class, and how often a parameter is counted.
`mixture` defines the separate and the joint mixture.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special, stats

# A direction is identified if the data say as much about it as this many labelled replicates would.
_FEWEST_REPLICATES = 0.01
_SIGNIFICANCE = 0.01


class DependentPair(NamedTuple):
    """The two clues that go together most within a class, and the score test's statistic."""

    pair: tuple[int, int]
    z: float


@dataclass(frozen=True)
class MixtureScores:
    """The log-likelihoods and the log class prior at a point, with their derivatives."""

    log_likelihood: np.ndarray  # (hypothesis, replicate, clue)
    log_prior: np.ndarray  # (hypothesis, replicate)
    allowed: np.ndarray  # (hypothesis, replicate)
    # For each clue, and last for the class prior: the coordinates that it depends on, and the
    # derivatives in those, of shape (hypothesis, replicate, coordinate).
    columns: list[np.ndarray]
    slopes: list[np.ndarray]
    size: int

    @classmethod
    @np.errstate(invalid="ignore")
    def at(
        cls,
        evaluate: Callable[[np.ndarray], Sequence[np.ndarray]],
        position: np.ndarray,
        steps: np.ndarray,
        informs: np.ndarray,
        allowed: np.ndarray,
    ) -> Self:
        """Differentiate `evaluate`, which gives the log-likelihoods with the log prior last."""
        (table,) = evaluate(position)
        columns = [np.flatnonzero(flags) for flags in informs.T]
        slopes = [np.empty((*table.shape[:2], len(own))) for own in columns]
        for p in np.flatnonzero(informs.any(axis=1)):
            step = steps[p] * (np.arange(len(position)) == p)
            slope = (evaluate(position + step)[0] - evaluate(position - step)[0]) / (2 * steps[p])
            for i in np.flatnonzero(informs[p]):
                own = np.nan_to_num(slope[..., i], posinf=0, neginf=0)
                slopes[i][..., np.searchsorted(columns[i], p)] = own
        return cls(table[..., :-1], table[..., -1], allowed.T, columns, slopes, len(position))

    @property
    def unlabelled(self) -> np.ndarray:
        """Flags for the replicates."""
        return self.allowed.sum(axis=0) > 1

    def membership(self, clues: Sequence[int] | np.ndarray) -> np.ndarray:
        """Compute each replicate's class probabilities, given its label and these clues."""
        joint = self.log_prior + self.log_likelihood[..., clues].sum(axis=-1)
        return np.nan_to_num(special.softmax(np.where(self.allowed, joint, -np.inf), axis=0))

    def separate(self, weights: np.ndarray) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
        """Yield each clue's weight, its mixture's coordinates, and its scores in those."""
        for i in np.flatnonzero(weights).tolist():
            membership, columns = (
                self.membership([i]),
                np.union1d(self.columns[i], self.columns[-1]),
            )
            scores = np.zeros((membership.shape[1], len(columns)))
            for k, shares in (i, membership), (-1, membership * self.unlabelled):
                scores[:, np.searchsorted(columns, self.columns[k])] += self._averaged(k, shares)
            yield weights[i], columns, scores

    def separate_information(
        self, weights: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Sum the weighted information of the separate mixtures, over these replicates."""
        information = np.zeros((self.size, self.size))
        for weight, columns, scores in self.separate(weights):
            information[np.ix_(columns, columns)] += weight * scores[rows].T @ scores[rows]
        return information

    def joint(self, clues: np.ndarray) -> np.ndarray:
        """Compute each replicate's score under the joint mixture of these clues."""
        membership = self.membership(clues)
        scores = np.zeros((membership.shape[1], self.size))
        for i in (*clues, -1):
            scores[:, self.columns[i]] += self._averaged(i, membership)
        return scores

    def unidentified(self, information: np.ndarray, clues: np.ndarray) -> np.ndarray:
        """Flag the coordinates that labels would identify, and that `information` does not."""
        membership, complete = self.membership(clues), np.zeros_like(information)
        for i in (*clues, -1):
            rows = (np.sqrt(membership)[..., None] * self.slopes[i]).reshape(membership.size, -1)
            complete[np.ix_(self.columns[i], self.columns[i])] += rows.T @ rows
        scale = np.sqrt(np.where(np.diag(complete) > 0, np.diag(complete), 1))
        values, vectors = np.linalg.eigh(complete / np.outer(scale, scale))
        whiten = (vectors / np.sqrt(np.maximum(values, 1e-8)))[:, values > 1e-8]
        kept, axes = np.linalg.eigh(whiten.T @ (information / np.outer(scale, scale)) @ whiten)
        lost = whiten @ axes[:, kept * membership.shape[1] < _FEWEST_REPLICATES]
        return (abs(lost) > 0.05 * abs(lost).max(axis=0, initial=0)).any(axis=1)

    def can_be_absorbed(self, weights: np.ndarray, shared: np.ndarray, own: np.ndarray) -> bool:
        """Tell whether the `own` coordinates can undo any change in one of the `shared` ones."""
        information = self.separate_information(weights)
        scale = np.sqrt(np.where(np.diag(information) > 0, np.diag(information), 1))
        information = information / np.outer(scale, scale)
        across = information[np.ix_(own, shared)]
        inverse = np.linalg.pinv(information[np.ix_(own, own)], rcond=1e-10, hermitian=True)
        return bool(((across * (inverse @ across)).sum(axis=0) > 1 - 1e-6).any())

    def dependence(self, clues: np.ndarray) -> DependentPair | None:
        """Test the joint mixture for correlation within a class: of each pair, and of all at once.

        The statistic is the sum of the residuals' products, less what the parameters can absorb.
        """
        membership, scores = self.membership(clues), self.joint(clues)
        residuals = {i: self._residuals(i, membership) for i in clues}
        scores = scores / np.where(scores.any(axis=0), np.linalg.norm(scores, axis=0), 1)
        absorbed = linalg.orth(scores, rcond=1e-6)

        def z_of(product: np.ndarray) -> float:
            own = product - absorbed @ (absorbed.T @ product)
            # With three binary tests the mixture fits any data, and nothing is left to test.
            return own.sum() / np.sqrt(own @ own) if own @ own > 1e-6 * product @ product else 0.0

        found, total = [], np.zeros(len(scores))
        for a, b in itertools.combinations(clues.tolist(), 2):
            product = (membership * residuals[a] * residuals[b]).sum(axis=0)
            found.append(DependentPair((a, b), z_of(product)))
            total += product
        critical = stats.norm.isf(_SIGNIFICANCE / 2 / (len(found) + 1))
        worst = max(found, key=lambda pair: abs(pair.z), default=None)
        return worst if worst and max(abs(worst.z), abs(z_of(total))) > critical else None

    def _averaged(self, i: int, membership: np.ndarray) -> np.ndarray:
        return np.einsum("jn,jnp->np", membership, self.slopes[i])

    def _residuals(self, i: int, membership: np.ndarray) -> np.ndarray:
        """Compute, under each class, a clue's evidence for it as a standardised residual."""
        table = self.log_likelihood[..., i]
        evidence = special.softmax(np.where(np.isfinite(table).any(axis=0), table, 0), axis=0)
        present, residuals = table.any(axis=0), np.zeros_like(evidence)
        for j, shares in enumerate(membership * present):
            if shares.sum() > 0:
                own = (evidence[j] - shares @ evidence[j] / shares.sum()) * present
                # Scores have a mean of 0 whatever the covariates, so the part along them is used.
                if (slopes := self.slopes[i][j]).any():
                    root = np.sqrt(shares)
                    own = slopes @ np.linalg.lstsq(root[:, None] * slopes, root * own, 1e-6)[0]
                residuals[j] = own / (np.sqrt(shares @ own**2 / shares.sum()) or 1)
        return residuals
