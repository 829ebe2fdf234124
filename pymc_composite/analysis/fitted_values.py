"""The values of a model's variables in a fit, for predictions that are made draw by draw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite._density import draws_of, element_labels, kernel_at_present_data
from pymc_composite._pymc.symbolic import current_shape, random_ancestors, substitute
from pymc_composite.errors import listing, require_count
from pymc_composite.model.same_data import require_same_data, require_same_digests

_DRAWS_AT_ESTIMATE = 500


@dataclass(frozen=True)
class FittedValues:
    """The free variables' values by name, along a first axis of length `count`."""

    values: dict[str, np.ndarray]
    count: int
    coords: dict[str, Any]  # of the chains and draws that are to be made

    @classmethod
    def of(cls, fit: Any, model: pm.Model, draws: int | None) -> Self:
        """Thin each chain to `draws`, or use an estimate for that many draws."""
        if draws is not None:
            require_count(draws, "draws", 1)
        if not isinstance(fit, xr.DataTree) and hasattr(fit, "estimate"):
            require_same_digests(getattr(fit, "_data", None) or {}, model)
            # The field stays finite along the way to a limit, but may not be defined at it.
            values, estimate = {}, getattr(fit, "_reached", None)
            estimate = fit.estimate if estimate is None else estimate
            for rv in model.free_RVs:
                labels = element_labels(model, {rv.name: current_shape(rv)})
                if labels.isin(estimate.index).all():  # hyperparameters have no estimate
                    values[rv.name] = estimate[labels].to_numpy().reshape(1, *current_shape(rv))
            return cls(values, 1, {"chain": [0], "draw": np.arange(draws or _DRAWS_AT_ESTIMATE)})
        require_same_data(fit, model)
        posterior = fit["posterior"].to_dataset()
        length = posterior.sizes["draw"]
        kept = min(draws or length, length)
        posterior = posterior.isel(draw=np.arange(kept) * length // kept)
        found = draws_of(xr.DataTree.from_dict({"posterior": posterior}), model, model.free_RVs)
        values = {rv.name: x for rv, x in zip(model.free_RVs, found, strict=True)}
        coords = {dim: posterior[dim].to_numpy() for dim in ("chain", "draw")}
        return cls(values, posterior.sizes["chain"] * kept, coords)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of chains and of draws."""
        return len(self.coords["chain"]), len(self.coords["draw"])

    def function(
        self, arrays: Sequence[Variable], graphs: Sequence[Variable]
    ) -> Callable[..., Any]:
        """Make a function of a position among the values, and of new `arrays` of any length.

        Variables go by their names, so those of a model serve for its calibrated copy too.
        """
        named = [rv for rv in random_ancestors(graphs) if rv.name in self.values]
        if strays := random_ancestors(graphs, blockers=named):
            names = listing(rv.name or "an unnamed variable" for rv in strays)
            raise ValueError(
                f"The fit has no values of {names}. Pass the model that was fitted, and write `mu` "
                "with its own free variables."
            )
        data_inputs = {
            x: pt.tensor(dtype=x.dtype, shape=(*x.type.shape[:-1], None)) for x in arrays
        }
        data_inputs |= {rv: rv.type() for rv in named}
        function = kernel_at_present_data(
            list(data_inputs.values()), substitute(graphs, data_inputs)
        ).function()
        columns = [np.array(self.values[rv.name], rv.dtype, order="C") for rv in named]
        return lambda i, *given: function(*given, *(column[i, ...] for column in columns))
