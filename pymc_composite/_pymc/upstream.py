"""Every private or undocumented name of another library that this one uses.

PyMC has no public way to register a distribution's log density, nor nutpie to sample a compiled
function. Such uses are gathered here, so that a new release upstream can break only this module.
Each has a test in `tests/_pymc/test_upstream.py`, to be run before raising a version cap.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from types import MethodType
from typing import Any, NoReturn

import numba
import numpy as np
import nutpie
import pytensor.tensor as pt
from numba import types
from numba.extending import intrinsic
from nutpie.compile_pymc import CompiledPyMCModel
from pymc.distributions.distribution import _support_point
from pymc.distributions.mixture import _HurdleRV
from pymc.distributions.multivariate import _LKJCholeskyCovRV
from pymc.distributions.shape_utils import _change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import MeasurableOp, ValuedRV, _logprob
from pymc.logprob.rewriting import early_measurable_ir_rewrites_db, logprob_rewrites_db
from pymc.model.fgraph import deepcopy_shared_variable
from pymc.printing import str_for_dist
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.gradient import DisconnectedGrad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.special import LogSumExp

# Undocumented names that other modules use as they are.
__all__ = [
    "LogSumExp",
    "MeasurableOp",
    "ValuedRV",
    "deepcopy_shared_variable",
    "logprob_rewrites_db",
]

# Decorators that teach PyMC about one of our own random variables.
register_logprob = _logprob.register
register_resize = _change_dist_size.register
register_support_point = _support_point.register

HurdleRV, LKJCholeskyCovRV = _HurdleRV, _LKJCholeskyCovRV


class StopGradient(DisconnectedGrad):
    """A `DisconnectedGrad` that vectorises as itself, where PyTensor's would become a loop."""


class ContiguousCopy(DeepCopyOp):
    """PyTensor's own copy, which every backend has, with a gradient."""

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> Sequence[Any]:
        """Return the shape of the input."""
        return shapes

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """Pass the gradient on."""
        return cotangents


class Noted(ViewOp):
    """The identity, with a `note` for whoever reads the model. Compiling removes it.

    Every copy of a model shares its ops, and so has the note.
    """

    def __init__(self, note: Any) -> None:
        super().__init__()
        self.note = note


def contiguous(values: pt.TensorVariable) -> pt.TensorVariable:
    """Copy `values` into an array that Numba knows to be contiguous.

    Numba assumes that a sum along an axis may have any layout, and then needs several times as long
    to compile a matrix product with it.
    """
    return ContiguousCopy()(values) if values.ndim else values


stop_gradient = StopGradient()
for _identity in StopGradient, ContiguousCopy, Noted:
    _vectorize_node.register(_identity, lambda op, node, x: op.make_node(x))


class _Refused(MeasurableOp, Op):
    """A variable whose log density raises an error.

    PyTensor only logs an error that a rewrite raises, so a rewrite inserts this to raise it later.
    """

    __props__ = ("message",)

    def __init__(self, message: str) -> None:
        self.message = message

    def perform(self, *arguments: Any) -> NoReturn:
        raise ValueError(self.message)


register_logprob(_Refused, lambda op, *inputs, **options: op.perform())


def refuse_when_scored(
    op_classes: Sequence[type], fault: Callable[[Apply, list[list[Variable]]], str | None]
) -> None:
    """Make PyMC raise an error when it derives the log density of a model with a `fault`.

    `fault` is called for each variable of one of the `op_classes`. It gets that variable's node,
    and every variable of the model with its value, and returns a message or None. Every sampler
    derives the log density before it starts, whatever was done to the model.
    """

    @node_rewriter(list(op_classes))
    def check(graph: Any, node: Apply) -> list[Variable] | None:
        valued = [x.inputs for x in graph.apply_nodes if isinstance(x.op, ValuedRV)]
        if (message := fault(node, valued)) is None:
            return None
        return Apply(_Refused(message), node.inputs, [x.type() for x in node.outputs]).outputs

    early_measurable_ir_rewrites_db.register(f"pymc_composite{fault.__name__}", check, "basic")


def default_transform(rv: Variable) -> Any:
    """Return the transform that PyMC would choose for `rv`, or None."""
    with warnings.catch_warnings(action="ignore"):
        return _default_transform(rv.owner.op, rv)


def pymc_logprob(op_class: type) -> Callable[..., Variable]:
    """Return the function that PyMC has registered as a distribution's log density."""
    return _logprob.dispatch(op_class)


def custom_dist_function(op: Any) -> Callable[..., Variable]:
    """Recover the `dist` that the user passed to `pm.CustomDist`, which only a closure holds."""
    return inspect.getclosurevars(_change_dist_size.dispatch(type(op))).nonlocals["dist"]


def kernel_factors(cov: Any) -> list[Any]:
    """List the terms of a sum, a product or a `Kron` of `pm.gp.cov` kernels."""
    return list(cov._factor_list)


def print_as_distribution(variable: Variable) -> None:
    """Attach to `variable` the text and LaTeX forms that `pm.Normal(...)` would have."""
    variable.str_repr = MethodType(str_for_dist, variable)
    variable._repr_latex_ = MethodType(partial(str_for_dist, formatting="latex"), variable)


def print_with_priors(variable: Variable, priors: Sequence[Variable]) -> None:
    """Put the named `priors` that a variable stands for after its distribution's name."""
    op, forms = variable.owner.op, ("plain", "latex")
    texts = [[str_for_dist(prior, form).strip("$") for prior in priors] for form in forms]
    op._print_name = tuple(
        f"{name}[{', '.join(own)}]" for name, own in zip(op._print_name, texts, strict=True)
    )


def bambi_centring(model: Any) -> dict[str, dict[str, np.ndarray]]:
    """Compute, for each intercept of a built Bambi model, the means taken from each term."""
    from bambi.utils import get_aliased_name

    return {
        get_aliased_name(part.intercept_term): {
            get_aliased_name(term): np.atleast_1d(np.mean(term.data, axis=0))
            for term in part.common_terms.values()
        }
        for part in model.conditional_parameters.values()
        if model.center_predictors and part.intercept_term
    }


def bambi_copy(model: Any) -> Any:
    """Copy a Bambi model with its components and terms, which hold its aliases and priors."""
    new = copy.copy(model)
    new._components = {name: copy.copy(part) for name, part in model._components.items()}
    new._response_component = response = copy.copy(model._response_component)
    response.term = copy.copy(response.term)
    for part in (*new._components.values(), response):
        part.spec = new
    for part in new.conditional_parameters.values():
        part.terms = {name: copy.copy(term) for name, term in part.terms.items()}
    return new


def bambi_rows(model: Any) -> Any:
    """Return the table that a Bambi model was made from: its formula's columns, and rows kept."""
    return model.conditional_parameters[model.family.likelihood.parent].design.data


def bambi_weights(model: Any) -> dict[str, np.ndarray]:
    """Return the weights of a built Bambi model's response, by its name, if it is `weighted`."""
    term = model.response_term
    return {term.alias or term.name: term.data[:, 1].astype(float)} if term.is_weighted else {}


def numba_function(function: Any) -> Callable[..., Any]:
    """Extract the Numba function from a PyTensor one, without the storage that threads share."""
    return function.vm.jit_fn


# The rest of this module runs nutpie on a C function, as nutpie does for a PyMC model. Its public
# `from_pyfunc` takes a Python function instead, and calling that from its sampling thread makes
# NUTS 4 to 11 times slower on small models (`tests/benchmarks/backends.py`). Its public
# `compile_pymc_model` compiles every model anew, where sub-models here share one function.

_DOUBLES = types.CPointer(types.float64)
# What the C function returns to nutpie at zero density, and after any other failure.
_ZERO_DENSITY, _FAILED = 4, 3


def nutpie_chains(
    function: Callable,
    before: Sequence[np.ndarray],
    after: Sequence[np.ndarray],
    centre: np.ndarray,
    factor: np.ndarray,
    *,
    initial_point: Callable[[int], np.ndarray],
    cached: Callable[[Hashable, Callable[[], Any]], Any],
    report: Callable[[float], None] | None,
    **options: Any,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Sample z by NUTS, where ``centre + factor @ z`` has the log density `function`.

    Parameters
    ----------
    function : Numba function
        ``function(*before, position, *after)`` returns the log density and its gradient.
    before, after : sequence of ndarray
        Its other arguments.
    centre, factor : ndarray
        `factor` is lower triangular, or else a single column that holds a diagonal.
    initial_point : callable
        Maps a seed to a chain's first z.
    cached : callable
        ``cached(key, make)`` returns the result of `make`, which compiles, once for each key.
    report : callable or None
        Receives the share of the draws that are done.
    **options
        Passed to `nutpie.sample`. They must include `draws`.

    Returns
    -------
    draws : ndarray
        The draws of z, of shape (chain, draw, parameter).
    stats : dict
        The sampler's statistics under ArviZ's names, and `at_wall`, which flags the divergences
        that were only steps into zero density. Those are rejected, and bias nothing.
    """
    size, position = len(centre), np.empty(len(centre))
    # The C function reads these arrays by address, so they must outlive the sampler.
    arrays = (centre, np.ascontiguousarray(factor), position), (*before, position, *after)
    kind = numba.typeof(arrays)
    model = CompiledPyMCModel(
        compiled_logp_func=cached((function, kind), lambda: _log_density_cfunc(function, kind)),
        compiled_expand_func=_copy_cfunc(),
        user_data=_array_table([*arrays[0], *arrays[1]]),
        initial_point_func=initial_point,
        shape_info=(["position"], [slice(0, size)], [(size,)]),
        n_expanded=size,
        _n_dim=size,
        _shapes={"position": (size,)},
        **{name: {} for name in ("dims", "_coords", "shared_data", "shared_var_keys")},
        **dict.fromkeys(("logp_func", "expand_func")),
    )
    if report is not None:
        options["progress_callback"] = lambda chains: report(
            np.mean([chain.finished_draws / chain.total_draws for chain in chains])
        )
    # The chains share `position`, so they run one at a time. A blocking call would swallow Ctrl-C,
    # and return short chains as if they were whole.
    sampler = nutpie.sample(
        model, cores=1, progress_bar=False, blocking=False, return_raw_trace=True, **options
    )
    try:
        chains, reports = sampler.wait().get_arrow_trace()
    except KeyboardInterrupt:
        sampler.cancel()
        raise

    def column(tables: list, name: str) -> np.ndarray:
        return np.array([table[name].to_pylist()[-options["draws"] :] for table in tables])

    stats = {
        name: column(reports, name) for name in ("diverging", "energy", "n_steps", "step_size")
    }
    stats |= {"lp": column(reports, "logp"), "tree_depth": column(reports, "depth")}
    wall_message = f"Logp function returned error code: {_ZERO_DENSITY}"
    stats["at_wall"] = column(reports, "divergence_message") == wall_message
    return column(chains, "position"), stats


def _log_density_cfunc(function: Callable, kind: Any) -> Any:
    """Compile the C function that gives nutpie the log density of z, and its gradient."""
    read_arrays = _table_reader(kind)

    @numba.cfunc(types.int64(types.int64, _DOUBLES, _DOUBLES, _DOUBLES, types.voidptr))
    def log_density(size: int, z: Any, z_gradient: Any, value: Any, table: Any) -> int:
        (centre, factor, position), arguments = read_arrays(table)
        width = factor.shape[1]  # row i of the factor ends on the diagonal, and has this length
        for i in range(size):
            position[i], z_gradient[i] = centre[i], 0.0
            first = max(i + 1 - width, 0)
            for j in range(first, i + 1):
                position[i] += factor[i, j - first] * z[j]
        try:
            logp, gradient = function(*arguments)
        except Exception:
            return _FAILED
        value[0] = total = logp[()]  # `total` is finite only if every result is
        for i in range(size):
            total += gradient[i]
            first = max(i + 1 - width, 0)
            for j in range(first, i + 1):
                z_gradient[j] += factor[i, j - first] * gradient[i]
        return _ZERO_DENSITY if value[0] == -np.inf else 0 if abs(total) < np.inf else _FAILED

    return log_density


@cache
def _copy_cfunc() -> Any:
    """Compile the C function by which nutpie stores a draw, here unchanged."""

    @numba.cfunc(types.int64(types.int64, types.int64, _DOUBLES, _DOUBLES, types.voidptr))
    def store(size: int, stored_size: int, draw: Any, stored: Any, table: Any) -> int:
        for i in range(size):
            stored[i] = draw[i]
        return 0

    return store


def _array_table(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Write each array's header as Numba lays it out in memory, with no owner for the data.

    nutpie passes the C function one pointer, which must lead to all of its arrays.
    """
    fields = ((0, 0, x.size, x.itemsize, x.ctypes.data, *x.shape, *x.strides) for x in arrays)
    return np.array([field for array in fields for field in array], np.intp)


def _table_reader(kind: Any) -> Callable:
    """Make a Numba function from the address of an `_array_table` to its arrays, of type `kind`.

    It compiles far sooner than a call of `numba.carray` for each array would.
    """

    def load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(kind).as_pointer()))

    return intrinsic(lambda typing_context, address: (kind(address), load))
