"""Every private or undocumented name of another library that this one touches.

Each has a test in `tests/_support/test_upstream.py`, which fails if its library changes.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import numpy as np
import nutpie
from numba.extending import intrinsic
from nutpie.compile_pymc import CompiledPyMCModel
from pymc.distributions.distribution import _support_point
from pymc.distributions.mixture import _HurdleRV
from pymc.distributions.multivariate import _LKJCholeskyCovRV
from pymc.distributions.shape_utils import _change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import MeasurableOp, ValuedRV, _logprob
from pymc.logprob.rewriting import early_measurable_ir_rewrites_db
from pymc.printing import str_for_dist
from pytensor.gradient import DisconnectedGrad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import node_rewriter

from pymc_composite._pymc.contiguous import ContiguousCopy

# Decorators that teach PyMC about one of our own random variables.
register_logprob = _logprob.register
register_resize = _change_dist_size.register
register_support_point = _support_point.register

HurdleRV, LKJCholeskyCovRV = _HurdleRV, _LKJCholeskyCovRV


class StopGradient(DisconnectedGrad):
    """PyTensor would vectorise its own class as a loop, which is slow to compile and to run."""


stop_gradient = StopGradient()
for _identity in StopGradient, ContiguousCopy:
    _vectorize_node.register(_identity, lambda op, node, x: op.make_node(x))


class _Refused(MeasurableOp, Op):
    """Stands for a variable whose log density is an error. PyTensor only logs a rewrite's own."""

    __props__ = ("message",)

    def __init__(self, message: str) -> None:
        self.message = message

    def perform(self, *arguments: Any) -> NoReturn:
        raise ValueError(self.message)


register_logprob(_Refused, lambda op, *inputs, **options: op.perform())


def refuse_when_scored(
    op_classes: Sequence[type], fault: Callable[[Apply, list[list[Variable]]], str | None]
) -> None:
    """Have PyMC raise any `fault` whenever it derives the log density of such a variable's model.

    `fault` gets that variable's node, and every variable of the model with its value. Every sampler
    comes this way before it starts, whatever was done to the model.
    """

    @node_rewriter(list(op_classes))
    def look(graph: Any, node: Apply) -> list[Variable] | None:
        valued = [x.inputs for x in graph.apply_nodes if isinstance(x.op, ValuedRV)]
        if (message := fault(node, valued)) is None:
            return None
        return Apply(_Refused(message), node.inputs, [x.type() for x in node.outputs]).outputs

    early_measurable_ir_rewrites_db.register(f"pymc_composite{fault.__name__}", look, "basic")


def default_transform(rv: Variable) -> Any:
    """Give the transform that PyMC would choose for `rv`, or None."""
    with warnings.catch_warnings(action="ignore"):
        return _default_transform(rv.owner.op, rv)


def pymc_logprob(op_class: type) -> Callable[..., Variable]:
    """Give the function that PyMC has registered as a distribution's log density."""
    return _logprob.dispatch(op_class)


def custom_dist_function(op: Any) -> Callable[..., Variable]:
    """Give the `dist` that the user passed to `pm.CustomDist`, which only a closure holds."""
    return inspect.getclosurevars(_change_dist_size.dispatch(type(op))).nonlocals["dist"]


def kernel_factors(cov: Any) -> list[Any]:
    """Give what a sum, a product or a `Kron` of `pm.gp.cov` kernels is made of."""
    return list(cov._factor_list)


def print_as_distribution(variable: Variable) -> None:
    """Give `variable` the text and LaTeX forms that `pm.Normal(...)` would have."""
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
    """Give, for each intercept of a built Bambi model, the means taken from each term's columns."""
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
    """Give the table that a Bambi model was made from: its formula's columns, and the rows kept."""
    return model.conditional_parameters[model.family.likelihood.parent].design.data


def bambi_weights(model: Any) -> dict[str, np.ndarray]:
    """Give the weights of a built Bambi model's response, by its name, if it is `weighted`."""
    term = model.response_term
    return {term.alias or term.name: term.data[:, 1].astype(float)} if term.is_weighted else {}


def numba_function(function: Any) -> Callable[..., Any]:
    """Strip a PyTensor function of its checks and storage, which threads could not share."""
    return function.vm.jit_fn


def array_table(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Lay out the descriptions of `arrays` as Numba does in memory, with no owner for the data."""
    fields = ((0, 0, x.size, x.itemsize, x.ctypes.data, *x.shape, *x.strides) for x in arrays)
    return np.array([field for array in fields for field in array], np.intp)


def table_reader(kind: Any) -> Callable:
    """Give a Numba function from the address of an `array_table` to its arrays, of type `kind`.

    It compiles far sooner than a call of `numba.carray` for each array would.
    """

    def load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(kind).as_pointer()))

    return intrinsic(lambda typing_context, address: (kind(address), load))


# What a C function returns to nutpie at zero density, and after any other fault.
AT_WALL, FAULTY = 4, 3
_WALL_MESSAGE = f"Logp function returned error code: {AT_WALL}"


def nutpie_chains(
    log_density: Any,
    expand: Any,
    user_data: np.ndarray,
    initial_point: Callable[[int], np.ndarray],
    size: int,
    report: Callable[[float], None] | None,
    **options: Any,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Run nutpie on two Numba `cfunc`. Give the draws, and their statistics under ArviZ's names.

    A Python function would cost it three times as much to call as a small density takes.
    """
    model = CompiledPyMCModel(
        compiled_logp_func=log_density,
        compiled_expand_func=expand,
        user_data=user_data,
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
    # A blocking call would swallow Ctrl-C, and hand back short chains as if they were whole.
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
    # A step into zero density is turned back, and biases nothing.
    stats["at_wall"] = column(reports, "divergence_message") == _WALL_MESSAGE
    return column(chains, "position"), stats
