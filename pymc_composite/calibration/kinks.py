"""Likelihoods with kinks, such as a quantile's, whose exact Hessian says nothing of their shape.

Their H is the slope of the gradient across the estimate's own spread (Brown and Wang 2005).
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Max, Min
from pytensor.tensor.shape import Shape, Shape_i
from scipy.stats import special_ortho_group

from pymc_composite._density import FINE, Density, Maximum, bfgs, step_lengths

_DIRECTIONS, _MAX_ROUNDS = 48, 25

# Gives a square root of the estimate's covariance, in the basis of a maximum, times the span.
type Spread = Callable[[Maximum], np.ndarray]


def span_for(count: float) -> float:
    """Give the span, in standard errors, for an estimate from `count` independent scores.

    A fit sits on as many kinks as it has parameters, and a narrow span would take those for
    curvature. With more data a wider one has less noise, and still no bias to speak of.
    """
    return max(1.5, 0.6 * count**0.25)


def branches(graphs: list[Variable], position: Variable) -> list[Variable]:
    """Give flags for the branch of each operation on `position` that is not smooth."""
    varying, found = {position}, []
    for node in toposort(graphs):
        if varying.isdisjoint(node.inputs) or isinstance(node.op, Shape | Shape_i):
            continue
        varying.update(node.outputs)
        operation, first = getattr(node.op, "scalar_op", None), node.inputs[0]
        if isinstance(node.op, Max | Min):
            found.append(pt.eq(first, pt.math.makeKeepDims(first, node.outputs[0], node.op.axis)))
        elif isinstance(operation, scalar.Abs | scalar.Sign):
            found.append(first >= 0)
        elif isinstance(operation, scalar.Maximum | scalar.Minimum | scalar.Clip):
            found.append(pt.eq(first, node.outputs[0]))
        elif isinstance(operation, scalar.LT | scalar.GT | scalar.LE | scalar.GE):
            found.append(node.outputs[0])
    return found


def hides_kinks(density: Density, best: Maximum, spread: np.ndarray) -> bool:
    """Tell whether the likelihood falls by more than H says, and no less so close to its peak."""
    lengths = np.linalg.norm(spread, axis=1) / 2
    reach = np.array([1.0, 0.5])[:, None]
    moves = reach[..., None] * (best.basis * lengths).T
    falls = best.value - density(best.position + np.stack([moves, -moves])).mean(axis=0)
    far, near = 2 * falls / (reach * lengths) ** 2 - 1
    # What a smooth function has in excess shrinks with the square of the distance.
    return bool(((near > 0.05) & (near > far / 2) & (far < np.inf)).any())


@np.errstate(all="ignore")
def across_kinks(density: Density, best: Maximum, spread: Spread) -> Maximum | None:
    """Measure H, and the spread that follows from it, until they agree. Give None if none do."""
    size, rng = density.size, np.random.default_rng(0)
    turns = [
        special_ortho_group.rvs(size, random_state=rng) for _ in range(-_DIRECTIONS // size, 0)
    ]
    directions = np.vstack(turns) * size**0.5 if size > 1 else np.linspace(0.2, 1.7, 8)[:, None]
    basis = np.diag(step_lengths(density, best.position, np.eye(size), fall=0.5))
    best = replace(best, basis=basis, step=1e-3, converged=True, shape="peak")
    for done in range(_MAX_ROUNDS):
        top = bfgs(density, best.position, best.basis, FINE)
        best = replace(best, position=top.position, value=top.value)
        moves = directions @ (spread(best).T if done > 1 else np.eye(size))
        ends = [density.with_gradient(best.position + best.basis @ m) for m in [*moves, *-moves]]
        values, gradients = map(np.array, zip(*ends, strict=True))
        if not (np.isfinite(values).all() and np.isfinite(gradients).all()):
            return None
        changes = np.subtract(*np.split(gradients @ best.basis, 2)) / 2
        matrix = -np.linalg.lstsq(moves, changes)[0]
        curvatures, axes = np.linalg.eigh((matrix + matrix.T) / 2)
        best = replace(
            best, basis=best.basis @ (axes / np.sqrt(np.clip(curvatures, 0.01, None))) @ axes.T
        )
        if done > 1 and (abs(np.log(curvatures)) < 0.03 * (1 + done / 4)).all():
            return best if (values < best.value).all() else None
    return None
