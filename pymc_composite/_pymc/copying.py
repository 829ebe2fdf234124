"""Copy a model, and on the way give some of its variables new definitions.

PyMC's `clone_model` does nearly this, but a calibrated model must differ from the user's only in
its likelihood. `clone_model` refuses initial values and dims that are None, sorts the variables
into another order, drops the model's name and `check_bounds`, and always returns a `pm.Model`. So
the graph is cloned here, and its variables are registered as `model_from_fgraph` registers them.
"""

from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

import pymc as pm
from pymc.logprob.transforms import Transform
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import graph_inputs, walk_toposort

from pymc_composite._pymc.upstream import deepcopy_shared_variable


def copy_model(
    model: pm.Model,
    definitions: Mapping[Variable, Variable] | None = None,
    transforms: Mapping[Variable, Transform] | None = None,
    cls: type[pm.Model] = pm.Model,
) -> pm.Model:
    """Make an independent copy of `model`, which has its own `pm.Data` and random generators.

    Parameters
    ----------
    model : Model
        It is not changed, and it may be frozen.
    definitions : mapping, optional
        For a variable of `model`, the expression that is to compute it in the copy. Expressions
        are written in the variables of `model`. The variable keeps its name, type and tag.
    transforms : mapping, optional
        New transforms for free variables, which then get new value variables.
    cls : type
        The class of the copy.
    """
    transforms = transforms or {}
    starts = [x for x in model.rvs_to_initial_values.values() if isinstance(x, Variable)]
    variables = [*model.named_vars.values(), *model.values_to_rvs, *model.rvs_to_values.values()]
    copies = _clone([*variables, *model.dim_lengths.values(), *starts], definitions or {})

    def copy_of(value: Any) -> Any:
        return copies.get(value, value) if isinstance(value, Variable) else value

    new = cls(model.name, check_bounds=model.check_bounds, model=None)
    for dim, labels in model.coords.items():
        new.add_coord(dim, labels, length=copies[model.dim_lengths[dim]])
    for kind in "free_RVs", "observed_RVs", "deterministics", "potentials", "data_vars":
        getattr(new, kind).extend([copies[x] for x in getattr(model, kind)])
    for name, variable in model.named_vars.items():
        new.named_vars[name] = copies[variable]
        # PyMC gives each variable methods that print it.
        for key, method in vars(variable).items():
            if isinstance(method, MethodType):
                setattr(copies[variable], key, MethodType(method.__func__, copies[variable]))
    new.named_vars_to_dims.update(model.named_vars_to_dims)
    for rv, value in model.rvs_to_values.items():
        new.create_value_var(
            copies[rv],
            default_transform=None,
            transform=transforms.get(rv, model.rvs_to_transforms[rv]),
            value_var=None if rv in transforms else copies[value],
        )
    for rv, start in model.rvs_to_initial_values.items():
        new.set_initval(copies[rv], copy_of(start))
    # Such as `model.mu`, and whatever else was set on the model.
    for key, value in vars(model).items():
        if key not in vars(new) and not key.startswith("_"):
            setattr(new, key, copy_of(value))
    return new


def _clone(
    variables: Sequence[Variable], definitions: Mapping[Variable, Variable]
) -> dict[Variable, Variable]:
    """Map `variables` and their ancestors to copies, in which the `definitions` take effect."""

    def inputs_of(variable: Variable) -> list[Variable]:
        node = definitions.get(variable, variable).owner
        return [] if node is None else list(node.inputs)

    # Inputs that only the definitions read belong to the caller, and are not copied.
    copies = {
        x: deepcopy_shared_variable(x) if isinstance(x, SharedVariable) else x.clone()
        for x in graph_inputs(variables)
    }
    for variable in walk_toposort(list(dict.fromkeys(variables)), inputs_of):
        node = definitions.get(variable, variable).owner
        if node is not None and variable not in copies:
            outputs = [variable] if variable in definitions else node.outputs
            inputs = [copies.get(x, x) for x in node.inputs]
            clone = Apply(node.op, inputs, [x.clone() for x in outputs])
            copies.update(zip(outputs, clone.outputs, strict=True))
    return copies
