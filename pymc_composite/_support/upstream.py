"""Every private or undocumented name of PyMC, PyTensor and nutpie that this library touches.

Each has a test in `tests/_support/test_upstream.py`, which fails if its library changes.
"""

import warnings
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc
from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.printing import str_for_dist
from pytensor.gradient import DisconnectedGrad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import _vectorize_node

# Decorators that teach PyMC about one of our own random variables.
register_logprob = _logprob.register
register_resize = _change_dist_size.register
register_support_point = _support_point.register


class StopGradient(DisconnectedGrad):
    """PyTensor would vectorise its own class as a loop, which is slow to compile and to run."""


stop_gradient = StopGradient()
_vectorize_node.register(StopGradient, lambda op, node, x: op.make_node(x))


def default_transform(rv: Variable) -> Any:
    """Give the transform that PyMC would choose for `rv`, or None."""
    with warnings.catch_warnings(action="ignore"):
        return _default_transform(rv.owner.op, rv)


def print_as_distribution(variable: Variable) -> None:
    """Give `variable` the text and LaTeX forms that `pm.Normal(...)` would have."""
    variable.str_repr = MethodType(str_for_dist, variable)
    variable._repr_latex_ = MethodType(partial(str_for_dist, formatting="latex"), variable)


def numba_function(function: Any) -> Callable[..., Any]:
    """Strip a PyTensor function of its checks and storage, which threads could not share."""
    return function.vm.jit_fn


def nutpie_chains(
    log_density: Callable[[np.ndarray], tuple[float, np.ndarray]],
    initial_point: Callable[[int], np.ndarray],
    size: int,
    on_draw: Callable[[], None],
    **options: Any,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Run nutpie on a Python function. Give the draws, and their statistics under ArviZ's names."""

    def record(position: np.ndarray) -> dict[str, np.ndarray]:
        on_draw()
        return {"position": position}

    outputs = [np.dtype(float)], [(size,)], ["position"]
    model = from_pyfunc(
        size, lambda: log_density, lambda *_: record, *outputs, make_initial_point_fn=initial_point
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
    stats["at_wall"] = column(reports, "divergence_message") == "Bad logp value: -inf"
    return column(chains, "position"), stats
