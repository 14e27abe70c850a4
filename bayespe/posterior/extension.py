"""``extend=``: a model with more groups or later times, whose new elements are drawn given the old."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayespe.arguments import one_of, refusal, whole_number
from bayespe.errors import InputError, Unavailable
from bayespe.graph.evaluate import Misfit
from bayespe.graph.nodes import SHAPE_ONLY, Node, constant, leaf, reads, walk
from bayespe.labels import as_coordinate, plain_label
from bayespe.laws.joint import Points
from bayespe.model.records import Factor
from bayespe.model.simulate import Continued, series_axis
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.solvers.prior import draw_variable, is_cut

type Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Extension:
    #: The old and the new length of each dim that grows, and all its labels if it has any.
    dims: dict[str, tuple[int, int]] = field(default_factory=dict)
    coords: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    #: The new shapes of variables, free or observed.
    shapes: dict[str, Shape] = field(default_factory=dict)


def shapes_in(spec: Spec) -> dict[str, Shape]:
    """Those of the variables, the Deterministics and the data."""
    observed = {f.name: spec.evaluate.shape(f.value) for f in spec.observed if f.value is not None}
    named = {name: spec.shape(name) for name in (*spec.parameters, *spec.deterministics)}
    return {key: x.shape[:-1] for key, x in spec.data.items()} | observed | named


def extension(spec: Spec, extend: Any) -> Extension:
    """What the user's ``extend`` asks of the model."""
    found, old = Extension(), shapes_in(spec)
    if extend is None:
        return found
    if not isinstance(extend, Mapping):
        raise refusal("extend", "a dict such as {'site': ['new']}", extend)
    lengths = {
        dim: n for name, dims in spec.dims.items() for dim, n in zip(dims, old.get(name, ()), strict=False) if dim
    }
    variables = [*spec.parameters, *(factor.name for factor in spec.observed), *spec.deterministics]
    wanted = {}
    for key, added in extend.items():
        if one_of("Each key of extend", key, list(dict.fromkeys([*lengths, *filter(old.get, variables)]))) in lengths:
            if key in spec.coords:
                found.coords[key] = _with_labels(key, spec.coords[key], added)
                total = len(found.coords[key])
            else:
                total = lengths[key] + whole_number(f"extend['{key}'], for a dim without labels,", added, 1)
            found.dims[key] = lengths[key], total
        else:
            wanted[key] = _with_counts(spec, key, old[key], added)
    for name in variables:
        dims = dict(enumerate(spec.dims.get(name, ())))
        shape = [found.dims.get(str(dims.get(i)), (n, n))[1] for i, n in enumerate(wanted.get(name, old[name]))]
        if tuple(shape) != old[name]:
            found.shapes[name] = tuple(shape)
    for name in [name for name in found.shapes if name in spec.deterministics]:
        _pass_down(spec, name, found.shapes.pop(name), found.shapes, required=name in wanted)
    return found


def _with_labels(dim: str, old: Iterable[Any], added: Any) -> tuple[Any, ...]:
    """A count continues labels that only number the elements."""
    old = tuple(old)
    if isinstance(added, Real) and old == tuple(range(len(old))):
        return tuple(range(len(old) + whole_number(f"extend['{dim}']", added, 1)))
    listed = [added] if isinstance(added, str) else getattr(added, "values", added) if hasattr(added, "dims") else added
    if not isinstance(listed, Collection) or isinstance(listed, set | Mapping | bytes) or not np.iterable(listed):
        raise refusal(f"extend['{dim}']", "a list of new labels", added)
    if (index := pd.Index(as_coordinate(old))).inferred_type in ("datetime64", "period"):
        with suppress(ValueError, TypeError):  # Dates may be written as text.
            listed = [pd.Index([x], dtype=index.dtype)[0] if isinstance(x, str) else x for x in listed]
    labels = (*old, *listed)
    if len(labels) == len(old) or any(isinstance(label, list | np.ndarray | dict) for label in labels):
        raise refusal(f"extend['{dim}']", "a list of at least one new label", added)
    # As an index, in which a date equals itself however it is written.
    repeats = pd.Index(as_coordinate(labels)).duplicated()[len(old) :]
    if repeats.any():
        label = plain_label(labels[len(old) + repeats.argmax()])
        raise InputError(
            f"The dim '{dim}' already has the label {label!r}. Give extend the new labels only, once each."
        )
    return labels


def _with_counts(spec: Spec, name: str, shape: Shape, added: Any) -> Shape:
    """One count is for the time of a series, and otherwise for the first axis."""
    title, factor = f"extend['{name}']", next((f for f in spec.factors if f.name == name), None)
    if isinstance(added, tuple) and len(added) == len(shape):
        counts = [whole_number(f"Each count in {title}", count, 0) for count in added]
    else:
        axis = series_axis(factor) if factor and factor.distribution.family != "MvNormal" else None
        counts = [0] * len(shape)
        counts[axis or 0] = (
            1 if any(spec.dims.get(name, ())) and not isinstance(added, Real) else whole_number(title, added, 1)
        )
    for dim, count in zip(spec.dims.get(name, ()), counts, strict=False):
        if dim and count:
            raise InputError(f"'{name}' has the dim '{dim}', so extend that: extend={{'{dim}': [...]}}.")
    return tuple(n + count for n, count in zip(shape, counts, strict=True))


def _pass_down(spec: Spec, name: str, shape: Shape, shapes: dict[str, Shape], *, required: bool) -> None:
    """A Deterministic grows through the variables beneath it, as a non-centred effect does through its offsets."""
    beneath = [own for own in spec.parameters if own in spec.node(name).free]
    if any(own in shapes for own in beneath):
        return
    longer = {n: m for n, m in zip(spec.shape(name), shape, strict=True) if n != m}
    # Failing that, a sum of steps from a starting value has one more element than it has steps.
    for lengths in (longer, {n - 1: m - 1 for n, m in longer.items()}):
        for own in (own for own in beneath if not any(spec.dims.get(own, ()))):
            if sum(n in lengths for n in spec.shape(own)) == len(lengths):
                shapes[own] = tuple(lengths.get(n, n) for n in spec.shape(own))
        if any(own in shapes for own in beneath):
            return
    if required:
        raise InputError(f"'{name}' is a Deterministic. Extend the variable that makes it: one of {beneath}.")


def completed(spec: Spec, wanted: Extension, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Data along a dim that grows may be given for all its labels, or for the new ones alone."""
    arrays, sources = dict(arrays), {factor.source: factor.name for factor in spec.observed}
    for key, whole in (spec.origin or spec).data.items():
        old, dims = whole[..., 0], spec.dims.get(key) or spec.dims.get(sources.get(key, ""), ())
        for axis, dim in enumerate(dims):
            if dim not in wanted.dims or (key in sources and key not in arrays):
                continue
            before, after = wanted.dims[dim]
            if key not in arrays and not any(reads(node, [key]) for node in spec.outputs):
                arrays[key] = old.take(np.arange(after), axis, mode="clip")
            elif key not in arrays:
                raise InputError(f"The data '{key}' have the dim '{dim}', so give their values for its new labels too.")
            elif (
                np.delete(arrays[key].shape, axis).tolist() == np.delete(old.shape, axis).tolist()
                and arrays[key].shape[axis] == after - before
            ):
                arrays[key] = np.concatenate([old, arrays[key]], axis)
            elif arrays[key].shape[axis] != after:
                raise InputError(
                    f"The data '{key}' have {arrays[key].shape[axis]} values along '{dim}'. Give {after - before} for "
                    f"its new labels, or {after} for all."
                )
    return arrays


def resized(spec: Spec, shapes: Mapping[str, Shape]) -> Spec:
    """The model with other shapes for some free variables. A variable takes its shape from its starting value."""
    parameters = {
        name: replace(own, start=constant(np.ones(shapes[name], own.node.dtype))) if name in shapes else own
        for name, own in spec.parameters.items()
    }
    return replace(spec, parameters=parameters, origin=spec.origin and resized(spec.origin, shapes))


def lengthened(spec: Spec, wanted: Extension) -> Spec:
    """The model with longer dims and variables, and its data as they were given."""
    whole = spec.origin or spec
    lengths = {whole.lengths[dim]: constant(n) for dim, (_, n) in wanted.dims.items() if dim in whole.lengths}
    whole = whole.rewired(lengths) if lengths else whole
    return resized(replace(whole, coords={**whole.coords, **wanted.coords}), wanted.shapes)


def old_key(name: str) -> str:
    """The name under which points hold a variable's old elements."""
    return f"{name} (old)"


def continued(old: Spec, new: Spec, names: Collection[str]) -> Spec:
    """The new model, in which these variables keep their old elements. It refuses what cannot be drawn so."""
    before, data = shapes_in(old), dict(new.data)

    def renewed(factor: Factor) -> Factor:
        name, forward = factor.name, factor.forward
        if name not in names or forward is None or factor.value is None:
            return factor
        fitted = next(own for own in old.factors if own.name == name)
        shape = new.evaluate.shape(factor.value)
        axes = {axis - len(shape) for axis, (n, m) in enumerate(zip(before[name], shape, strict=True)) if n != m}
        tied = {axis for axis in axes if axis >= -factor.support_rank or _may_tie_elements(fitted)}
        if factor.role == "data" and not tied:
            return factor
        if tied - {series_axis(factor)} or forward.part is not None:
            raise Unavailable(
                f"'{name}' cannot be extended: its {factor.distribution.family} distribution ties its elements "
                "together, and does not say how more would follow. Make them independent, or declare all of them."
            )
        if factor.role == "prior" and (
            is_cut(old, name) or (old.parameters[name].constraint == "ordered" and -1 in axes)
        ):
            raise Unavailable(
                f"'{name}' cannot be extended: its transform changes its prior, which draws would ignore."
            )
        assert fitted.value is not None
        data[old_key(name)] = old.evaluate(fitted.value)
        known = leaf("Data", old_key(name), factor.value.dtype, factor.value.ndim)
        return replace(
            factor,
            forward=Continued(variable=forward.variable, parents=forward.parents, follows=forward.follows, old=known),
        )

    factors = tuple(map(renewed, new.factors))
    return replace(new, factors=factors, data=data)


def _may_tie_elements(factor: Factor) -> bool:
    """A user's own distribution may be a series without saying so, which its density shows."""
    if factor.distribution.family != "CustomDist" or factor.value is None:
        return False
    reached = {factor.value}
    for node in walk([factor.logp]):
        if node.kind not in SHAPE_ONLY and not reached.isdisjoint(node.args):
            if not (node.elementwise or node.kind in ("Check", "DimShuffle", "Alloc")):
                return True
            reached.add(node)
    return False


def with_new_elements(old: Spec, new: Spec, names: Collection[str], points: Points, rng: np.random.Generator) -> Points:
    """Points of the old model, with these free variables drawn as the new one says."""
    count, points = next(iter(points.values())).shape[1], dict(points)
    for factor in (f for f in new.factors if isinstance(f.forward, Continued)):
        value = next(own.value for own in old.factors if own.name == factor.name)
        if value is not None and value.free:  # So does that of an observed series with gaps.
            points[old_key(factor.name)] = old.run([value], {name: points[name] for name in value.free})[0]
    for name in (name for name in new.parameters if name in names):
        points[name] = draw_variable(new, name, points, rng, count)
    return {name: x for name, x in points.items() if name in new.parameters or name in new.data}


def require_same_fit(old: Spec, longer: Spec, names: Collection[str], points: Points) -> None:
    """The posterior holds for the longer model only if the new elements leave all that was fitted as it was."""
    more = with_new_elements(old, longer, names, points, np.random.default_rng(0))
    changed = [key for key, x in old.data.items() if longer.data[key].shape != x.shape]

    def values(spec: Spec, node: Node, at: Points) -> Array:
        flat = spec.run([node], {name: at[name] for name in node.free})[0]
        return flat.reshape(*spec.evaluate.shape(node), -1) * 1.0

    def same(before: Node, after: Node, whole: bool) -> bool:
        if before.free.isdisjoint(names) and not reads(before, changed):
            return True
        with suppress(Misfit):
            a, b = values(old, before, points), values(longer, after, more)
            b = b if whole else b[tuple(map(slice, a.shape))]
            slack = 1e-5 * np.std(a, where=np.isfinite(a)) if np.isfinite(a).any() else 0
            return a.shape == b.shape and np.allclose(a, b, rtol=1e-8, atol=slack, equal_nan=True)
        return not whole  # What does not fit is not predicted.

    others = {factor.name: factor for factor in longer.factors}
    for factor in (factor for factor in old.factors if factor.name in others):
        other = others[factor.name]
        if factor.role == "potential" and not same(factor.logp, other.logp, True):
            raise Unavailable(
                f"The Potential '{factor.name}' would bear on the new elements, and draws of them would ignore it. "
                "Declare the model with all the elements, and fit that."
            )
        if not all(same(*pair, False) for pair in zip(factor.arguments, other.arguments, strict=True)):
            raise Unavailable(
                f"The new elements would change the distribution of '{factor.name}' where it was fitted, as when a "
                "vector is centred on its own mean or normalised. Centre and scale by constants instead."
            )
