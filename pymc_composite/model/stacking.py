"""Score clues that were written in a loop as if they were one vectorised clue.

Compile time grows faster than the number of separate log densities, so 300 clues take minutes. Yet
clues from a loop usually share one formula, and differ only in numbers: data, constants, and
indices as in ``mu[i]``. The model keeps each as an observed variable of its own, and two rewrites
act only when its log density is derived and compiled:

1. Clues with the same formula are replaced by one node, whose parameters have a new first axis.
   Its log density is computed once, as `terms`, and clue i gets ``terms[i]``.
2. ``terms[0].sum() + terms[1].sum() + ...`` becomes ``terms.sum()``.

Forward draws are untouched. Two clues have the same formula only if they depend on the same model
variables, so stacking does not change which variables a clue's terms depend on.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import graph_rewriter, node_rewriter
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarConstant
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor

from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite._pymc.upstream import (
    MeasurableOp,
    ValuedRV,
    logprob_rewrites_db,
    register_logprob,
)
from pymc_composite.model.weighted import WeightedRV, unweighted

# Fewer clues than this compile about as fast on their own.
FEWEST_STACKED = 8
# The log densities defined here work element by element, so a further axis cannot change them.
_ELEMENTWISE_FAMILIES = (
    "pytensor.tensor.random.basic",
    "pymc.distributions.continuous",
    "pymc.distributions.discrete",
)


def alike_groups(
    observed: Mapping[Variable, Variable], model_variables: Collection[Variable]
) -> list[list[Variable]]:
    """Find the groups of clues that can be stacked, among weighted variables with their values."""
    return _groups(observed, model_variables)[0]


def _groups(
    observed: Mapping[Variable, Variable], model_variables: Collection[Variable]
) -> tuple[list[list[Variable]], "Formulas"]:
    clues = [rv for rv, value in observed.items() if _is_stackable(rv, value)]
    clues = clues if len(clues) >= FEWEST_STACKED else []
    formulas = Formulas([x for rv in clues for x in _arguments(rv)], model_variables)
    groups = defaultdict(list)
    for rv in clues:
        dist, (weight, *by_replicate) = unweighted(rv)
        shared = tuple(map(formulas.exact, by_replicate))
        own = tuple(map(formulas.up_to_numbers, [weight, *dist.owner.op.dist_params(dist.owner)]))
        groups[dist.owner.op, observed[rv].type, shared, own].append(rv)
    return [group for group in groups.values() if len(group) >= FEWEST_STACKED], formulas


def _is_stackable(rv: Variable, value: Variable) -> bool:
    dist, weights = unweighted(rv)
    op = dist.owner.op
    return (
        isinstance(op, RandomVariable)
        and type(op).__module__ in _ELEMENTWISE_FAMILIES
        and op.ndim_supp == 0
        and (isinstance(op, CategoricalRV) or not any(op.ndims_params))
        and weights[0].ndim == 0
        and value.ndim == rv.ndim
        and None not in value.type.shape
    )


def _arguments(rv: Variable) -> list[Variable]:
    """List a clue's weight, the weights of its replicates if it has any, and its parameters."""
    dist, weights = unweighted(rv)
    return [*weights, *dist.owner.op.dist_params(dist.owner)]


class Formulas:
    """Numbers the subexpressions of some graphs, so that two can be compared in constant time.

    Two with the same `exact` number compute the same value. Two with the same number
    `up_to_numbers` differ at most in constants and indices, in places where `stacked` can give
    those a new axis. The `leaves`, and inputs that are not constants, are alike only to themselves.
    """

    def __init__(self, graphs: Sequence[Variable], leaves: Collection[Variable]) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Variable, tuple[int, int]] = {}
        for node in toposort(graphs, blockers=leaves):
            exact, loose = tuple(map(self.exact, node.inputs)), self._inputs_up_to_numbers(node)
            for i, output in enumerate(node.outputs):
                self._note(output, (node.op, i, exact), loose and (node.op, i, output.type, loose))

    def exact(self, variable: Variable) -> int:
        """Return the number that `variable` shares with those of the same value."""
        return self._pair(variable)[0]

    def up_to_numbers(self, variable: Variable) -> int:
        """Return the number that `variable` shares with those that it can be stacked with."""
        return self._pair(variable)[1]

    def stacked(self, variables: Sequence[Variable]) -> pt.TensorVariable:
        """Build the equivalent of ``pt.stack(variables)`` from one copy of their common formula.

        If all of them have the same value, the new axis has length 1.
        """
        done: dict[tuple[Variable, ...], Any] = {}
        waiting = [root := tuple(variables)]
        while waiting:  # not by recursion, because a user's graph may be very deep
            alike = waiting.pop()
            first, node = alike[0], alike[0].owner
            if len(set(map(self.exact, alike))) == 1:
                done[alike] = first
            elif node is None:
                done[alike] = pt.constant(np.stack([x.data for x in alike]))
            else:
                inputs = list(zip(*(x.owner.inputs for x in alike), strict=True))
                inputs = inputs[:1] if isinstance(node.op, Subtensor) else inputs
                if missing := [x for x in inputs if x not in done]:
                    waiting += [alike, missing[0]]
                elif isinstance(node.op, Subtensor):
                    done[alike] = _gathered(done[inputs[0]], [x.owner for x in alike])
                else:
                    # On a copy, because one variable may be two inputs here and not in the others.
                    copy = node.clone_with_new_inputs([x.type() for x in node.inputs])
                    new = dict(zip(copy.inputs, map(done.__getitem__, inputs), strict=True))
                    done[alike] = vectorize_graph(copy.outputs[first.index], new)
        return done[root] if done[root].ndim > root[0].ndim else done[root][None]

    def _inputs_up_to_numbers(self, node: Apply) -> tuple | None:
        if isinstance(node.op, Elemwise | DimShuffle | CAReduce | Dot) or (
            isinstance(node.op, Blockwise) and isinstance(node.op.core_op, Dot)
        ):
            return tuple(map(self.up_to_numbers, node.inputs))
        if isinstance(node.op, Subtensor) and all(isinstance(x, Constant) for x in node.inputs[1:]):
            slices = (repr(x) if isinstance(x, slice) else None for x in _index(node))
            return self.up_to_numbers(node.inputs[0]), *slices
        return None

    def _pair(self, variable: Variable) -> tuple[int, int]:
        if variable in self._known:
            return self._known[variable]
        if not isinstance(variable, pt.TensorConstant | ScalarConstant):
            return self._note(variable, variable, None)
        content = variable.type, np.asarray(variable.data).tobytes()
        return self._note(variable, content, variable.type)

    def _note(self, variable: Variable, exact: Hashable, loose: Hashable) -> tuple[int, int]:
        first = self._numbers.setdefault(("exact", exact), len(self._numbers))
        second = first if loose is None else self._numbers.setdefault(loose, len(self._numbers))
        return self._known.setdefault(variable, (first, second))


def _index(node: Apply) -> tuple[Any, ...]:
    """Read the index of a `Subtensor` node whose integers are all constants."""
    return indices_from_subtensor([int(x.data) for x in node.inputs[1:]], node.op.idx_list)


def _gathered(source: pt.TensorVariable, nodes: Sequence[Apply]) -> pt.TensorVariable:
    """Stack ``x[i, :, j]`` over several i and j, as ``x[all_i, :, all_j]`` with that axis first.

    `source` is the x that all the `nodes` index, or the stack of theirs if they differ.
    """
    indices = [_index(node) for node in nodes]
    if source.ndim > nodes[0].inputs[0].ndim:
        indices = [(clue, *index) for clue, index in enumerate(indices)]
    axes = [axis for axis, entry in enumerate(indices[0]) if not isinstance(entry, slice)]
    if not axes:  # equal slices, whose bounds have different integer types
        return nodes[0].outputs[0]
    slices = [entry for entry in indices[0] if isinstance(entry, slice)]
    positions = [np.array([index[axis] for index in indices]) for axis in axes]
    in_front = pt.moveaxis(source, axes, list(range(len(axes))))
    return in_front[tuple(positions)][(slice(None), *slices)]


class StackedClues(MeasurableOp, Op):
    """Several clues of one `family`, with an output for each. It exists only while PyMC scores.

    The inputs are those of `_arguments`, each with a first axis that lists the clues.
    """

    def __init__(self, family: RandomVariable, types: Sequence[Any]) -> None:
        self.family, self.types = family, types

    def make_node(self, *inputs: Variable) -> Apply:
        """Apply the operation."""
        return Apply(self, inputs, [output_type() for output_type in self.types])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        """Refuse, as any random variable does."""
        return False

    def perform(self, *arguments: Any) -> NoReturn:
        """Refuse, because draws come from the model's own variables."""
        raise NotImplementedError("Stacked clues have a log density, but no draws.")


@register_logprob(StackedClues)
def _stacked_logprob(op: StackedClues, values: Any, *inputs: Any, **kwargs: Any) -> list[Variable]:
    def terms_of(value: Any, weight: Any, *others: Any) -> pt.TensorVariable:
        count = len(others) - len(op.family.ndims_params)
        dist = op.family.make_node(pt.random.shared_rng(seed=0), None, *others[count:]).outputs[1]
        weight = pt.shape_padright(weight, value.ndim - 1)
        if count:  # with weights by replicate, the clues' own weights are fixed and positive
            return weight * pm.logp(WeightedRV.rv_op(dist, others[0]), value)
        return pm.logp(WeightedRV.rv_op(dist, weight), value)

    data = [fixed_value(value) for value in values]
    if any(x is None for x in data):
        # Missing values are found only in constants, so these must not be joined to other values.
        rows = ([x if x.broadcastable[0] else x[i][None] for x in inputs] for i in range(len(data)))
        return [terms_of(value[None], *row)[0] for value, row in zip(values, rows, strict=True)]
    _register_sum_rewrite()
    terms = terms_of(pt.constant(np.array(data)), *inputs)
    terms = pt.specify_shape(terms, (len(values), *[None] * (terms.ndim - 1)))
    return [terms[i] for i in range(len(values))]


@graph_rewriter
def _stack_clues(fgraph: FunctionGraph) -> None:
    """Replace each group of alike clues, in PyMC's intermediate graph, by one `StackedClues`."""
    valued = [x.owner for x in fgraph.outputs if x.owner and isinstance(x.owner.op, ValuedRV)]
    observed = {
        rv: value
        for rv, value in (node.inputs for node in valued)
        if rv.owner and isinstance(rv.owner.op, WeightedRV) and rv.owner.op.may_stack
    }
    groups, formulas = _groups(observed, [node.outputs[0] for node in valued])
    for group in groups:
        inputs = [formulas.stacked(alike) for alike in zip(*map(_arguments, group), strict=True)]
        op = StackedClues(unweighted(group[0])[0].owner.op, [rv.type for rv in group])
        for old, new in zip(group, op.make_node(*inputs).outputs, strict=True):
            fgraph.replace(old, new, reason="stack_clues")


# PyMC has no documented way to score several variables at once. This comes after the rewrites at
# position 0, which check a calibrated model, and before the slow ones, whose graph is then small.
logprob_rewrites_db.register("pymc_composite_stack_clues", _stack_clues, "basic", position=0.05)


@node_rewriter([pt.add])
def _sum_rows_at_once(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Replace the totals of all the rows of a tensor, within a sum, by the tensor's own total."""
    if node.outputs[0].ndim or len(node.inputs) < FEWEST_STACKED:
        return None
    rows = defaultdict(list)
    for place, term in enumerate(node.inputs):
        row = term.owner.inputs[0] if term.owner and isinstance(term.owner.op, Sum) else term
        if row.owner and isinstance(row.owner.op, Subtensor) and len(row.owner.inputs) == 2:
            whole, index = row.owner.inputs
            if isinstance(index, Constant) and row.owner.op.idx_list == (0,):
                rows[whole].append((int(index.data), place))
    complete = {
        whole: {place for _, place in found}
        for whole, found in rows.items()
        if whole.dtype == node.outputs[0].dtype == "float64"
        and FEWEST_STACKED <= len(found) == whole.type.shape[0]
        and sorted(index for index, _ in found) == list(range(len(found)))
    }
    if not complete:
        return None
    used = set().union(*complete.values())
    terms = [x for i, x in enumerate(node.inputs) if i not in used] + [x.sum() for x in complete]
    return [pt.add(*terms) if len(terms) > 1 else terms[0]]


@functools.cache
def _register_sum_rewrite() -> None:
    """Register it at first use. PyMC and nutpie canonicalise before they take a gradient."""
    optdb["canonicalize"].register("pymc_composite_sum_rows_at_once", _sum_rows_at_once, "fast_run")
