"""Inspect, rewrite and evaluate PyTensor graphs while a model is being built.

Arguments such as weights may be arrays, `pm.Data` or expressions of the model's variables. Checking
them means finding their values, shapes and random ancestors, without changing the model and without
waiting for a compiler. So graphs are evaluated here by PyTensor's Python backend. A graph that is
evaluated many times belongs in a `Kernel` of `_density`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_remove_check_parameter
from pymc.pytensorf import resolve_shapes
from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.xtensor.type import XTensorType

# A graph that runs once is quicker to interpret than to compile.
INTERPRETED = Mode(linker="py", optimizer=None)


def as_tensor(value: Any) -> pt.TensorVariable:
    """Convert to a plain tensor, dropping the dim names of a `pymc.dims` variable."""
    return pt.as_tensor(value, allow_xtensor_conversion=True)


def lowered(graphs: Sequence[Variable]) -> list[pt.TensorVariable]:
    """Rewrite any `pymc.dims` operations in `graphs` as plain tensor ones."""
    tensors = [as_tensor(graph) for graph in graphs]
    if not any(isinstance(v.type, XTensorType) for v in ancestors(tensors)):
        return tensors
    return rewrite_graph(tensors, include=["lower_xtensor"], clone=True)


def unchecked(graphs: Sequence[Variable]) -> list[pt.TensorVariable]:
    """Drop PyMC's parameter checks, so that one NaN parameter spoils only its own term."""
    remove = dfs_rewriter(local_remove_check_parameter)
    return rewrite_graph(list(graphs), include=[], custom_rewrite=remove, clone=True)


def interpreted(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Callable[..., Any]:
    """Make a function that runs on PyTensor's Python backend, for a graph that is seldom called.

    Any random variables in it are drawn with a fixed seed.
    """
    function = pm.compile(
        list(inputs), lowered(outputs), random_seed=0, mode=INTERPRETED, on_unused_input="ignore"
    )

    def quietly(*values: Any) -> Any:
        with np.errstate(all="ignore"):  # as a decorator, this could not be pickled with a model
            return function(*values)

    return quietly


def substitute(
    graphs: Sequence[Variable], replacements: Mapping[Variable, Variable]
) -> list[Variable]:
    """Replace variables, and rebuild only what depends on them.

    PyTensor's `graph_replace` can also copy an untouched output, which would split a random
    variable in two.
    """
    new = dict(replacements)
    for node in toposort(graphs, blockers=list(replacements)):
        if any(x in new for x in node.inputs):
            rebuilt = node.clone_with_new_inputs([new.get(x, x) for x in node.inputs], strict=False)
            for old, output in zip(node.outputs, rebuilt.outputs, strict=True):
                output.name = old.name
                new.setdefault(old, output)
    return [new.get(graph, graph) for graph in graphs]


def drawn_afresh(
    graphs: Sequence[Variable], replacements: Mapping[Variable, Variable]
) -> list[Variable]:
    """Apply `substitute`, and give each remaining random variable a generator of its own."""
    roots = graph_inputs(graphs, blockers=list(replacements))
    fresh = {
        x: pt.random.shared_rng(seed=0) for x in roots if isinstance(x.type, RandomGeneratorType)
    }
    return substitute(graphs, {**fresh, **replacements})


def vectorized(
    graphs: Sequence[Variable], replacements: Mapping[Variable, Variable], length: Any
) -> list[pt.TensorVariable]:
    """Vectorise graphs over a new first axis of this `length`.

    Unlike `vectorize_graph`, this also broadcasts a graph that the `replacements` do not reach.
    """
    stacked = vectorize_graph(list(graphs), replacements) if replacements else graphs
    return [
        new if new.ndim > old.ndim else pt.broadcast_to(new, (length, *new.shape))
        for old, new in zip(graphs, stacked, strict=True)
    ]


def carrying(value: Any, records: Iterable[Variable]) -> pt.TensorVariable:
    """Add zero times each of `records` to `value`, so that pruning a model keeps them."""
    return pt.add(value, *(0 * record.sum() for record in records))


def building_many() -> AbstractContextManager:
    """Configure PyTensor for building many graphs whose structures are to be compared.

    By default the constants 0.5 and 0.3 would get different types, and so different graphs, and a
    fifth of the time would go on recording where each variable was made.
    """
    return pytensor.config.change_flags(cast_policy="numpy+floatX", traceback__limit=0)


def is_discrete(variable: Variable) -> bool:
    """Tell whether `variable` takes whole numbers only."""
    return np.dtype(variable.dtype).kind != "f"


def is_log(transform: Any) -> bool:
    """Tell whether a variable's transform, which may be None, is the logarithm."""
    return getattr(transform, "name", None) == "log"


def is_random(variable: Variable) -> bool:
    """Tell whether `variable` is drawn from a distribution."""
    return variable.owner is not None and isinstance(variable.owner.op, RNGConsumerOp)


def random_ancestors(
    graphs: Iterable[Variable], blockers: Sequence[Variable] = ()
) -> list[Variable]:
    """List the random variables that `graphs` depend on, looking no further than `blockers`."""
    stop = set(blockers)
    return [v for v in ancestors(graphs, blockers=stop) if is_random(v) and v not in stop]


def current_value(variable: Variable) -> np.ndarray:
    """Evaluate an expression of constants and `pm.Data`."""
    if isinstance(variable, Constant):
        return np.asarray(variable.data)
    if isinstance(variable, SharedVariable):
        return np.asarray(variable.get_value())
    return np.asarray(pytensor.function([], variable, mode=INTERPRETED, accept_inplace=True)())


def fixed_value(variable: Variable) -> np.ndarray | None:
    """Evaluate an expression of constants alone, or return None if it could ever change."""
    if all(isinstance(root, Constant) for root in graph_inputs([variable])):
        return current_value(variable)
    return None


def known_value(variable: Variable) -> np.ndarray | None:
    """Evaluate an expression of constants and `pm.Data`, or return None if it has other inputs."""
    if all(isinstance(root, Constant | SharedVariable) for root in graph_inputs([variable])):
        return current_value(variable)
    return None


def current_shape(variable: pt.TensorVariable) -> tuple[int, ...]:
    """Compute the shape of `variable` under the present data, without drawing it if possible."""
    if None not in variable.type.shape:
        return tuple(variable.type.shape)
    return tuple(current_value(pt.stack(resolve_shapes(tuple(variable.shape)))).tolist())


def values_near_start(graph: Variable) -> np.ndarray:
    """Evaluate `graph` at the model's initial point, and at a random point close to it.

    The second point matters because coefficients often start at exactly 0. The first axis of the
    result runs over the points. It has length 1 if `graph` is not random, and 0 if `graph` depends
    on a random variable from outside the model.
    """
    if not random_ancestors([graph]):
        return current_value(graph)[None]
    model = pm.Model.get_context(error_if_none=False)
    if model is None or random_ancestors([graph], blockers=model.root.basic_RVs):
        return np.empty((0, *current_shape(graph)))
    return evaluated_near_start(model.root.replace_rvs_by_values([graph])[0], model.root)


def evaluated_near_start(graph: Variable, model: pm.Model) -> np.ndarray:
    """Evaluate a graph of the model's value variables at its initial point, and close to it."""
    evaluate = model.compile_fn(
        lowered([graph])[0], inputs=model.value_vars, on_unused_input="ignore", mode=INTERPRETED
    )
    start, rng = model.initial_point(random_seed=0), np.random.default_rng(0)
    beside = {
        name: np.asarray(x + rng.uniform(0, 0.1, x.shape), x.dtype) if x.dtype.kind == "f" else x
        for name, x in start.items()
    }
    with np.errstate(all="ignore"):
        return np.array([evaluate(start), evaluate(beside)])
