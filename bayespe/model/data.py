"""Puts the user's data into a model that has been read: in place of its own, or after them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.tensor.elemwise import CAReduce

from bayespe.errors import ModelError
from bayespe.graph.nodes import MOVES, SHAPE_ONLY, Node, leaf, reads, walk
from bayespe.graph.operations import reduced_axes
from bayespe.model.gaps import with_gaps
from bayespe.model.records import Factor
from bayespe.model.shapes import misfit
from bayespe.model.spec import Spec, require_whole, rewired
from bayespe.numbers import Array

_SERIES = ("AutoRegressive", "RandomWalk", "GARCH11", "EulerMaruyama")


def with_data(spec: Spec, data: Mapping[str, Any] | None) -> Spec:
    """Replace observed values or pm.Data by name. NaN means missing."""
    if data is None:
        return spec
    whole = spec.origin or spec
    return with_gaps(replace(whole, data={**whole.data, **as_inputs(whole, data)}))


def with_data_sets(spec: Spec, data: Mapping[str, Any]) -> Spec:
    """Replace data by many data sets, along a last axis. What was missing stays so."""
    return replace(spec, data={**spec.data, **as_inputs(spec, data, batched=True)})


def as_inputs(spec: Spec, data: Mapping[str, Any], *, batched: bool = False) -> dict[str, Array]:
    """The data by the name of their input, with a batch axis, and in the input's type unless some are missing."""
    if not hasattr(data, "items"):
        raise ModelError(f"data must map names to values, but it is a {type(data).__name__}.")
    arrays: dict[str, Array] = {}
    for name, given in data.items():
        key, values = spec.input_name(name), as_numbers(name, given)
        node, values = spec.inputs[key], values if batched else values[..., None]
        if values.ndim == 1 and node.ndim == 1:
            values = values[None]
        elif values.ndim == 2 and node.ndim == 0 and len(values) == 1:
            values = values[0]
        elif values.ndim - 1 != node.ndim:
            raise ModelError(
                f"The model declares '{name}' with {node.ndim} dimensions, but its new data have {values.ndim - 1}. "
                "Declare it with values of that kind."
            )
        gaps = not batched and values.dtype.kind == "f" and np.isnan(values).any()
        if node.dtype != "float64":
            known = np.where(np.isnan(values), 0, values) if gaps else values
            require_whole(name, known)
            if node.dtype == "bool" and not np.isin(known, (0, 1)).all():
                raise ModelError(f"The model declares '{name}' as true or false, so its data must be 0 or 1.")
        values = values.astype(float if gaps else node.dtype, copy=False)
        if key in arrays and not np.array_equal(arrays[key], values, equal_nan=True):
            raise ModelError(f"'{key}' is given twice with different values, once as the variable that observes it.")
        arrays[key] = values
    return arrays


def as_numbers(name: str, given: Any) -> Array:
    """A copy as an array of numbers, with NaN for whatever marks a missing value."""
    import pandas as pd

    try:
        values = np.array(given)
        if values.dtype.kind in "cmMV":
            raise TypeError(f"they are of type {values.dtype}, and must be real")
        if values.dtype.kind not in "iufb":
            values = np.where(pd.isna(values), np.nan, values.astype(object)).astype(float)
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"The data for '{name}' are not an array of numbers: {error}.") from None
    return np.where(given.mask, np.nan, values) if np.ma.is_masked(given) else values


def extended(spec: Spec, data: Mapping[str, Any]) -> Spec:
    """The model with further data: each array's new rows follow its old ones.

    Where the model fixes the number of rows, or holds a scalar, the new data are a second round of observations.
    """
    whole = spec.origin or spec
    new = as_inputs(whole, data)
    if not any(reads(factor.logp, new) for factor in whole.factors):
        raise ModelError("The model's density reads none of the new data, so there is nothing to learn from them.")
    observed = {factor.source for factor in whole.observed}
    loose = [factor.logp for factor in whole.factors if factor.role == "potential"]
    settings = {
        key
        for key, x in new.items()
        if np.array_equal(x, whole.data[key]) and key not in observed and not any(reads(term, [key]) for term in loose)
    }
    rows = {key: x for key, x in new.items() if x.ndim > 1 or key not in settings}
    if rows and all(x.ndim > 1 and x.shape[1:] == whole.data[key].shape[1:] for key, x in rows.items()):
        longer = {key: np.concatenate([whole.data[key], x]) for key, x in rows.items()}
        if misfit(joined := with_gaps(replace(whole, data={**whole.data, **longer}))) is None:
            return joined
    return with_gaps(_second_round(whole, new, settings))


def _second_round(spec: Spec, new: Mapping[str, Array], unchanged: Collection[str]) -> Spec:
    """The model with a copy of each factor that the new data observe, if that is what one fit to all would mean."""

    def refusal(cause: str) -> ModelError:
        return ModelError(f"The new data cannot be joined to the old: {cause}. Fit the model to all the data instead.")

    repeated = [factor for factor in spec.observed if factor.source in new]
    changed = [key for key in new if key not in unchanged]
    for factor in spec.factors:
        if factor.role != "data" and (shared := reads(factor.logp, changed)):
            raise refusal(f"'{factor.name}' reads '{min(shared)}', which cannot grow by rows")
    for key in changed or new:
        if not any(reads(factor.logp, [key]) for factor in repeated):
            raise refusal(f"'{key}' comes without the observations that go with it")
    for factor in repeated:
        length = spec.data[str(factor.source)].shape[0]
        for key in reads(factor.logp, spec.data.keys() - new.keys()):
            if spec.data[key].ndim > 1 and 1 < len(spec.data[key]) == length:
                raise refusal(f"'{factor.name}' comes without the rows of '{key}' that go with it")
        if factor.distribution.family in _SERIES or _mixes_rows(factor, new):
            raise refusal(f"each row of '{factor.name}' depends on other rows, and the model fixes their number")
    suffix = f"_{len(spec.observed) + 1}"
    renamed = {spec.inputs[n]: leaf("Data", n + suffix, spec.inputs[n].dtype, spec.inputs[n].ndim) for n in new}
    added = [replace(rewired(factor, renamed), name=factor.name + suffix, forward=None) for factor in repeated]
    return replace(
        spec,
        factors=(*spec.factors, *added),
        inputs={**spec.inputs, **{node.payload: node for node in renamed.values()}},
        data={**spec.data, **{key + suffix: x for key, x in new.items()}},
    )


def _mixes_rows(factor: Factor, names: Collection[str]) -> bool:
    """Whether a row's distribution may depend on other rows of these data, as it does when a covariate is centred."""

    def by_row(node: Node) -> bool:
        if isinstance(node.op, CAReduce):
            return 0 not in reduced_axes(node)
        if node.kind in ("Subtensor", "AdvancedSubtensor") and reads(node.args[0], names):
            return node.op.idx_list[0] == slice(None)
        if node.kind == "Dot":
            return not reads(node.args[1], names)
        return node.elementwise or node.kind in MOVES or not node.args

    nodes = walk(factor.arguments, lambda node: node.kind not in SHAPE_ONLY)
    return not all(by_row(node) for node in nodes if reads(node, names))
