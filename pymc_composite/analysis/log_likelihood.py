"""The log-likelihood of a fit at each posterior draw, summed by replicate, cluster or clue.

With weights w_j on the clues z_ij, replicate i contributes Σ_j w_j log p(z_ij | θ). The terms come
from the ``log_likelihood`` group if the fit has one that serves, and otherwise from the model.

All the terms at all the draws can fill the memory, so they are handed over in blocks of
consecutive draws, and summed block by block.
"""

import itertools
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.logprob.utils import replace_rvs_by_values

from pymc_composite._data.labels import RowGroups, Rows, group_codes, membership
from pymc_composite._data.memory import require_memory
from pymc_composite._data.stored_labels import storable_labels
from pymc_composite._density import at_each_draw, with_chains
from pymc_composite._pymc.bambi import is_from_bambi, pymc_model
from pymc_composite._pymc.symbolic import as_tensor
from pymc_composite.calibration.own_record import OwnRecord
from pymc_composite.errors import listing
from pymc_composite.model.calibrated import CalibratedRV, calibration_of
from pymc_composite.model.clue import by_replicate_and_clue, replicate_axis
from pymc_composite.model.record import (
    CURVATURE,
    MAGNITUDE,
    constants_of,
    jointly_scored,
    read_records,
    recorded_groups,
)
from pymc_composite.model.weighted import WeightedRV, weighted_logp

_SAMPLE_DIMS = ["chain", "draw"]
# The number of floats in a block: 2 MiB, which is enough to hide the cost of a Python loop.
BLOCK_SIZE = 2**18

# Consecutive draws, with the chains end to end. A block has an array for each observed variable,
# with a row for each draw and a column for each replicate or clue.
type Blocks = Generator[list[np.ndarray]]


@dataclass(frozen=True)
class Observed:
    """An observed variable. One outside any pool counts as a pool of one clue with weight 1."""

    name: str
    pool: str
    clue_axis: int | None
    weights: pd.Series  # of this variable's clues
    pool_weight: float  # the sum of the weights over the whole pool
    groups: RowGroups | None = None  # the replicates of long data


@with_chains
def replicate_log_likelihood(
    idata: xr.DataTree,
    *,
    weighted: bool = True,
    var_names: str | Sequence[str] | None = None,
    model: pm.Model | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Compute the log-likelihood of each replicate, summed over its clues, at every draw.

    The result is not added to `idata`: beside the clues' own terms, ArviZ would count it twice.

    Parameters
    ----------
    idata : DataTree
        Posterior draws.
    weighted : bool, default True
        True gives the likelihood that was fitted. False gives every clue weight 1.
    var_names : str or sequence of str, optional
        Pools or observed variables that share their replicates. Needed only if the model has
        several whose `dims` do not say so.
    model : Model, optional
        Needed, here or as the enclosing model, unless `idata` has a ``log_likelihood`` group.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    DataArray
        Dims ``(chain, draw, replicate)``, the last under the clues' own name for it. It is called
        ``weighted_log_likelihood`` or ``unweighted_log_likelihood``.

    Examples
    --------
    >>> counts = np.random.default_rng(0).poisson(4, size=(30, 2))
    >>> with pm.Model(coords={"visit": ["first", "second"]}) as model:
    ...     dist = pm.Poisson.dist(pm.Exponential("rate", 0.1))
    ...     visits = pmc.Clue("visits", dist, counts, dims=("patient", "visit"), clue_axis=1)
    ...     _ = pmc.CompositePotential("pool", visits)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    >>> pmc.replicate_log_likelihood(idata, model=model, progressbar=False).dims
    ('chain', 'draw', 'patient')
    """
    variables = select_observed(idata, var_names)
    require_shared_replicates(idata, variables, is_explicit=var_names is not None)
    terms = LikelihoodTerms(idata, variables, model, progressbar)
    name = "weighted_log_likelihood" if weighted else "unweighted_log_likelihood"
    return Grouping(idata, variables).tabulate(terms.blocks(weighted=weighted)).rename(name)


def select_observed(idata: xr.DataTree, var_names: str | Sequence[str] | None) -> list[Observed]:
    """List the observed variables that `var_names` picks, by their own name or their pool's."""
    if not isinstance(idata, xr.DataTree) or not {"posterior", "observed_data"} <= set(idata):
        raise TypeError("`idata` must be the DataTree that `pm.sample` returns, with its groups.")
    pools = {name: record for record in read_records(idata) for name in record.clue_axes}
    names = [str(k) for k in idata["observed_data"].data_vars if k not in jointly_scored(idata)]
    if not names:
        raise ValueError(
            "With one θ for all the data, a replicate has no likelihood of its own. Use "
            "`SuperCompositeEvidence(per_replicate=True)`, or pool the clues under one θ."
        )
    variables = [
        Observed(
            name,
            pool.name,
            pool.clue_axes[name],
            pool.weights_of(name),
            pool.weights.sum(),
            recorded_groups(idata, pool.name, name),
        )
        for name, pool in pools.items()
        if name in names
    ]
    variables += [
        Observed(name, name, None, pd.Series([1.0], index=[name]), 1.0)
        for name in names
        if name not in pools
    ]
    if var_names is None:
        return variables
    wanted = [var_names] if isinstance(var_names, str) else list(var_names)
    known = dict.fromkeys([*(v.pool for v in variables), *(v.name for v in variables)])
    if not wanted or any(name not in known for name in wanted):
        raise ValueError(f"`var_names` is {wanted}. Choose among {listing(known)}.")
    return [v for v in variables if v.name in wanted or v.pool in wanted]


class LikelihoodTerms:
    """The log-likelihood terms of some observed variables, at the draws of one fit."""

    def __init__(
        self,
        idata: xr.DataTree,
        variables: Sequence[Observed],
        model: pm.Model | None,
        progressbar: bool,
    ) -> None:
        self.idata, self.variables, self.progressbar = idata, variables, progressbar
        self.given_model = model or pm.Model.get_context(error_if_none=False)

    @cached_property
    def model(self) -> pm.Model:
        """The PyMC model, which is asked for only when the stored terms do not serve."""
        if self.given_model is None:
            raise ValueError(
                "These log-likelihoods are not in the DataTree. Pass `model=`, or call this inside "
                "`with model:`. To do without the model later, run `pm.compute_log_likelihood` "
                "before saving; the unweighted terms of a clue with weight 0 always need it, as "
                "does undoing a curvature adjustment."
            )
        return pymc_model(self.given_model)

    @cached_property
    def own_record(self) -> OwnRecord | None:
        """The calibration under which the draws were sampled, or None if it is the model's.

        The first use checks that the draws belong to the model, and raises if they do not.
        """
        return OwnRecord.of(self.idata, self.model)

    def blocks(
        self,
        per: Literal["replicate", "clue"] = "replicate",
        *,
        weighted: bool = True,
        calibrated: bool = True,
    ) -> Blocks:
        """Compute the terms of each replicate, summed over its clues, or the other way round.

        Any calibration is taken off unless the terms are both `weighted` and `calibrated`. Bad
        input raises here, but nothing is evaluated until the blocks are asked for.
        """
        axis, plain = -1 if per == "replicate" else -2, not (weighted and calibrated)
        if self._stored_terms_serve(weighted, plain):
            return self._from_stored(axis, weighted, plain)
        idata, model, own, power = self.idata, self.model, self.own_record, 1.0
        # If the model was calibrated anew, apply the fit's own adjustment to its plain terms.
        if own and own.is_whole and not plain:
            idata, power, plain = own.as_read(idata, model), own.power, True
        inputs = {rv: rv.type(name=rv.name) for rv in model.free_RVs}
        outputs = []
        for v in self.variables:
            logp = self._finished(v.name, _elementwise_logp(model, v.name, inputs, weighted, plain))
            outputs.append(power * by_replicate_and_clue(logp, v.clue_axis).sum(axis=axis))
        return in_blocks(at_each_draw(idata, model, inputs, outputs, self.progressbar))

    def _finished(self, name: str, logp: Any) -> Any:
        """Let a subclass rewrite the graph of one variable's terms."""
        return logp

    def _stored_terms_serve(self, weighted: bool, plain: bool) -> bool:
        idata, adjustment = self.idata, calibration_of(self.idata)
        if "log_likelihood" not in idata or (plain and adjustment == CURVATURE):
            return False
        # Bambi computes its stored terms with no knowledge of a calibration.
        if adjustment and is_from_bambi(idata["posterior"]):
            return False
        # A stored term of weight 0 is 0, and says nothing about the unweighted one.
        stored = idata["log_likelihood"].data_vars
        return all(v.name in stored and (weighted or v.weights.all()) for v in self.variables)

    def _from_stored(self, axis: int, weighted: bool, plain: bool) -> Blocks:
        has_power = plain and calibration_of(self.idata) == MAGNITUDE
        power = constants_of(self.idata)[MAGNITUDE].item() if has_power else 1.0
        group = self.idata["log_likelihood"]
        stored = [group[v.name].transpose(*_SAMPLE_DIMS, ...).to_numpy() for v in self.variables]
        chains, draws = stored[0].shape[:2]
        if (chains, draws) != _sample_shape(self.idata):
            raise ValueError(
                "The `log_likelihood` group does not have the chains and draws of the posterior. "
                "Run `pm.compute_log_likelihood` again."
            )
        step = math.ceil(BLOCK_SIZE / max(1, sum(terms[0, 0].size for terms in stored)))
        for chain, start in itertools.product(range(chains), range(0, draws, step)):
            block = []
            for v, terms in zip(self.variables, stored, strict=True):
                table = by_replicate_and_clue(terms[chain, start : start + step], v.clue_axis, 1)
                table = table / power if weighted else table / power / v.weights.to_numpy()
                block.append(table.sum(axis=axis))
            yield block


def in_blocks(draws: Iterable[Sequence[np.ndarray]]) -> Blocks:
    """Gather the terms of single draws, a vector for each variable, into blocks."""
    block: list[np.ndarray] = []
    filled = 0
    for vectors in draws:
        if not filled:
            rows = math.ceil(BLOCK_SIZE / max(1, sum(map(len, vectors))))
            block = [np.empty((rows, len(vector))) for vector in vectors]
        for array, vector in zip(block, vectors, strict=True):
            array[filled] = vector
        filled = (filled + 1) % len(block[0])
        if not filled:
            yield block
    if filled:
        yield [array[:filled] for array in block]


@dataclass(frozen=True)
class Grouping:
    """Sums the terms of several variables by cluster, or by replicate if `clusters` is None."""

    idata: xr.DataTree
    variables: Sequence[Observed]
    clusters: Any = None

    def codes(self, counts: Sequence[int]) -> tuple[np.ndarray, pd.Index]:
        """Find the group of every replicate of each variable in turn, and the groups' labels.

        `counts` holds each variable's number of replicates.
        """
        clusters, indexes = self.clusters, self.idata["observed_data"].indexes
        if clusters is None:
            codes = np.concatenate([np.arange(count) for count in counts])
            return codes, pd.RangeIndex(max(counts))
        columns = []
        for v, count in zip(self.variables, counts, strict=True):
            if isinstance(clusters, Mapping) and v.name not in clusters:
                raise ValueError(f"As a mapping, `clusters` needs the key {v.name!r}.")
            index = v.groups.labels if v.groups else indexes.get(_replicate_dim(self.idata, v))
            given = clusters[v.name] if isinstance(clusters, Mapping) else clusters
            rows = Rows(count, f"replicates of {v.name!r}", index, bool(v.groups), v.groups)
            columns.append(rows.take(given, "`clusters`"))
        return group_codes(columns, "`clusters`")

    def sums(self, blocks: Blocks) -> Generator[tuple[slice, np.ndarray, dict[str, Any]]]:
        """Yield each block's draws, its sums of shape (draw, group), and the groups' coordinate."""
        start = 0
        with closing(blocks):  # so that an error here also ends the progress bar
            for block in blocks:
                if not start:
                    coordinate, members = self._groups([terms.shape[1] for terms in block])
                sums = np.sum(block, axis=0) if members is None else np.hstack(block) @ members.T
                yield slice(start, start + len(sums)), sums, coordinate
                start += len(sums)

    def tabulate(self, blocks: Blocks) -> xr.DataArray:
        """Collect the sums in one array, with the dims ``(chain, draw, group)``."""
        shape = _sample_shape(self.idata)
        coords = {dim: self.idata["posterior"][dim].to_numpy() for dim in _SAMPLE_DIMS}
        for draws, sums, coordinate in self.sums(blocks):
            if not draws.start:
                remedy = "Thin the draws, or pass fewer cases."
                require_memory((*shape, sums.shape[1]), "The result", remedy)
                table, coords = np.empty((math.prod(shape), sums.shape[1])), coords | coordinate
            table[draws] = sums
        return xr.DataArray(table.reshape(*shape, -1), coords, list(coords))

    def _groups(self, counts: list[int]) -> tuple[dict[str, Any], Any]:
        """Find the groups' coordinate, and for clusters the matrix that sums within them."""
        if self.clusters is not None:
            codes, labels = self.codes(counts)
            return {"cluster": storable_labels(labels)}, membership(codes)
        if len(set(counts)) > 1:
            by_name = {v.name: count for v, count in zip(self.variables, counts, strict=True)}
            raise ValueError(
                f"The variables have different numbers of replicates: {by_name}. Give each the "
                "same rows, with NaN where it is missing, or choose among them with `var_names`."
            )
        if groups := next((v.groups for v in self.variables if v.groups), None):
            return {"replicate": groups.labels}, None
        observed = self.idata["observed_data"]
        dim = next(filter(None, (_replicate_dim(self.idata, v) for v in self.variables)), None)
        if dim is not None and observed.sizes[dim] == counts[0]:
            return {dim: observed[dim].to_numpy()}, None
        return {"replicate": np.arange(counts[0])}, None


def require_shared_replicates(
    idata: xr.DataTree, variables: Sequence[Observed], *, is_explicit: bool
) -> None:
    """Refuse variables whose rows cannot be matched up as replicates.

    Separate pools must name the same replicate dim, unless the user has said which go together.
    """
    for variable in variables:
        _refuse_scattered_cells(idata, variable.name, alone=len(variables) == 1)
    pools = dict.fromkeys(v.pool for v in variables)
    dims = {_replicate_dim(idata, v) for v in variables}
    if not is_explicit and len(pools) > 1 and (len(dims) > 1 or None in dims):
        raise ValueError(
            f"It is not clear whether {listing(pools)} share their replicates. Choose one with "
            "`var_names`. If they do share them, list them all there, or give them the same dims."
        )


def _refuse_scattered_cells(idata: xr.DataTree, name: str, *, alone: bool) -> None:
    """Refuse the observed part of a variable that PyMC imputes, if it was flattened."""
    whole, posterior = name.removesuffix("_observed"), idata["posterior"]
    if whole == name or not {whole, f"{whole}_unobserved"} & set(posterior):
        return
    kept = idata["observed_data"][name].ndim
    if not (alone and whole in posterior and posterior[whole].ndim == 2 + kept):
        raise ValueError(
            f"PyMC imputes the missing values of {whole!r}, and keeps the others as one list, in "
            "which the replicates cannot be told apart. Declare it as a `Clue`, whose missing "
            "terms drop out."
        )


def _replicate_dim(idata: xr.DataTree, variable: Observed) -> str | None:
    """Find the user's name for the replicate axis, or None if it has only a default one."""
    dims = idata["observed_data"][variable.name].dims
    axis = replicate_axis(len(dims), variable.clue_axis)
    if axis is None or str(dims[axis]).startswith(f"{variable.name}_dim_"):
        return None
    return str(dims[axis])


def _sample_shape(idata: xr.DataTree) -> tuple[int, int]:
    return idata["posterior"].sizes["chain"], idata["posterior"].sizes["draw"]


def _elementwise_logp(
    model: pm.Model, name: str, inputs: dict[Any, Any], weighted: bool, plain: bool
) -> Any:
    """Build a variable's log density in terms of `inputs`, without its calibration if `plain`."""
    rv = model[name]
    others = {other: model.rvs_to_values[other] for other in model.observed_RVs if other is not rv}
    (detached,) = replace_rvs_by_values([rv], rvs_to_values=inputs | others)
    value = model.rvs_to_values[rv]
    if plain and isinstance(detached.owner.op, CalibratedRV):
        detached = detached.owner.inputs[0]
    op = detached.owner.op
    if isinstance(op, WeightedRV) and not weighted:
        return weighted_logp(detached.owner.inputs[0], value, 1.0, op.ndim_supp)
    return as_tensor(pm.logp(detached, value))
