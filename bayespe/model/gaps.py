"""Missing values in data that were given after the model was declared.

An observation that nothing else reads is dropped. One that something reads becomes a free variable, as in PyMC. Arrays
hold a filler in each gap, on which no result depends.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor.elemwise import CAReduce

from bayespe.graph.importer import apply
from bayespe.graph.nodes import MOVES, SHAPE_ONLY, Node, constant, leaf, reads, walk
from bayespe.graph.operations import implementation, reduced_axes
from bayespe.model.records import Distribution, Factor, Parameter
from bayespe.model.shapes import misfit
from bayespe.model.spec import Spec
from bayespe.numbers import Array


def with_gaps(whole: Spec) -> Spec:
    """``whole`` has its data as they were given."""
    gaps = {key: gap for key, x in whole.data.items() if x.dtype.kind == "f" and (gap := np.isnan(x)).any()}
    if not gaps:
        return whole
    observed = {factor.source for factor in whole.observed}
    tests = [node for node in walk(whole.outputs) if node.kind == "isnan" and not node.free]
    filled = {
        key: _filled(whole.data[key], gap).astype(whole.inputs[key].dtype)
        for key, gap in gaps.items()
        # A model that asks whether a covariate is NaN deals with the gaps itself.
        if key in observed or whole.inputs[key].dtype != "float64" or not any(key in test.data for test in tests)
    }
    unknown = {key: gap for key, gap in gaps.items() if key not in observed}
    spec = replace(whole, data={**whole.data, **filled}, origin=whole, unknown=unknown)
    for key in gaps.keys() - unknown.keys():
        spec = _with_missing_observations(spec, key, gaps[key][..., 0])
    if not unknown or misfit(spec):
        return spec
    return replace(spec, deterministics={name: _blanked(spec, node) for name, node in spec.deterministics.items()})


def _filled(values: Array, gap: Array) -> Array:
    return np.where(gap, 1 if gap.all() else values[~gap][0], values)


def _blanked(spec: Spec, node: Node) -> Node:
    lost = unknown_elements(spec, node)
    return node if lost is None else apply(pt.switch, lost[..., 0], np.nan, node)


def _with_missing_observations(spec: Spec, key: str, gap: Array) -> Spec:
    owners = [factor for factor in spec.observed if factor.source == key]
    first, logps = owners[0], {factor.logp for factor in owners}
    by_element = all(factor.logp.ndim == gap.ndim and not factor.support_rank for factor in owners)
    readers = [*(node for node in spec.outputs if node not in logps), *(x for f in owners for x in f.arguments)]
    if by_element and not any(reads(node, [key]) for node in readers):
        return replace(spec, factors=tuple(_masked(f, ~gap) if f in owners else f for f in spec.factors))

    assert first.value is not None
    name, places = f"{first.name}_unobserved", np.flatnonzero(gap)
    node, given = leaf("Free", name, first.value.dtype, 1), spec.inputs[key]
    full = apply(
        lambda x, new, at: pt.set_subtensor(x.ravel()[at], new).reshape(x.shape, ndim=x.ndim), first.value, node, places
    )
    completed = spec.rewired({given: full} if given.dtype == full.dtype else {given: apply(lambda x: x * 1.0, full)})
    factors = list(completed.factors)
    place = spec.factors.index(first)
    prior = Factor(name=name, role="prior", logp=constant(0.0), value=node, distribution=Distribution("Missing"))
    if by_element and len(owners) == 1 and not any(reads(x, [key]) for x in first.arguments):
        prior = replace(
            prior,
            logp=_masked(factors[place], gap).logp,
            distribution=_at(first.distribution, gap),
            forward=first.forward and replace(first.forward, part=gap),
        )
        factors[place] = _masked(first, ~gap)
    start = constant(spec.data[key][gap][:, 0].astype(node.dtype))
    parameters = list(completed.parameters.items())
    later = next((i for i, (n, _) in enumerate(parameters) if name in completed.prior(n).logp.free), len(parameters))
    parameters.insert(later, (name, Parameter(name=name, node=node, start=start, centres=(start,))))
    return replace(completed, parameters=dict(parameters), factors=(*factors, prior))


def _at(distribution: Distribution, chosen: Array) -> Distribution:
    """The distribution of some elements, where each argument goes element by element."""
    if distribution.parts or not distribution.args or distribution.family == "Categorical":
        return Distribution("Missing")

    def picked(x: Any, places: Any) -> Any:
        return pt.broadcast_to(x, chosen.shape).ravel()[places]

    places = np.flatnonzero(chosen)
    return Distribution(distribution.family, {key: apply(picked, x, places) for key, x in distribution.args.items()})


def _masked(factor: Factor, present: Array) -> Factor:
    return replace(factor, logp=apply(lambda keep, x: pt.switch(keep, x, 0.0), present, factor.logp), present=present)


def unknown_leaves(spec: Spec, root: Node) -> dict[Node, Array]:
    """The covariates and constants under the node that have gaps, with where those are."""
    leaves = [node for node in walk([root]) if node.kind in ("Constant", "Data")]
    gaps = {
        node: spec.unknown[node.payload]
        if node.kind == "Data" and node.payload in spec.unknown
        else np.isnan(spec.evaluate(node))
        for node in leaves
        if node.dtype == "float64" or (node.kind == "Data" and node.payload in spec.unknown)
    }
    return {node: gap for node, gap in gaps.items() if gap.any()}


def unknown_elements(spec: Spec, root: Node, leaves: Mapping[Node, Array] | None = None) -> Array | None:
    """The elements of the node that depend on a gap, if any do. NaN itself would be lost in a comparison."""
    lost = dict(unknown_leaves(spec, root) if leaves is None else leaves)
    for node in walk([root]) if lost else ():
        if node.args and any(arg in lost for arg in node.args) and node.kind not in (*SHAPE_ONLY, "isnan"):
            args = [lost.get(arg, np.zeros((*spec.evaluate.shape(arg), 1), bool)) for arg in node.args]
            if (reached := _reached(spec, node, args)).any():
                lost[node] = np.broadcast_to(reached, (*spec.evaluate.shape(node), reached.shape[-1]))
    return lost.get(root)


def unpredictable(spec: Spec, factor: Factor) -> Array | None:
    """The observations whose distribution depends on a gap, if any does."""
    return unknown_elements(spec, factor.unmasked) if spec.unknown else None


def _reached(spec: Spec, node: Node, lost: list[Array]) -> Array:
    if node.kind == "switch" and not node.args[0].free:
        return lost[0] | np.where(spec.evaluate(node.args[0]), lost[1], lost[2])
    if node.elementwise:
        return reduce(np.logical_or, lost)
    if node.kind == "Check":
        return lost[0]
    if isinstance(node.op, CAReduce):
        return lost[0].any(axis=reduced_axes(node))
    if node.kind == "Dot":
        return lost[0].any(axis=-2, keepdims=True) | lost[1].any(axis=-3, keepdims=True)
    count = MOVES.get(node.kind) or len(lost)
    if node.kind in MOVES and not any(
        x.any() or arg.free for x, arg in zip(lost[count:], node.args[count:], strict=True)
    ):
        return implementation(replace(node, dtype="bool"))(*lost[:count], *map(spec.evaluate, node.args[count:]))
    if node.kind == "AdvancedSubtensor" and not lost[0].any() and node.args[0].ndim == len(lost) - 1:
        return reduce(np.logical_or, lost[1:])
    return np.ones(1, bool)
