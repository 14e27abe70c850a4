"""The model as it stands for new data: what is predicted, and which free variables must be drawn for it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayespe.errors import InputError
from bayespe.graph.evaluate import Evaluator, Misfit
from bayespe.graph.nodes import Node, reads, walk
from bayespe.laws.joint import Points
from bayespe.model.data import as_inputs, with_data
from bayespe.model.records import Factor
from bayespe.model.shapes import misfit
from bayespe.model.simulate import Continued, series_axis
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.posterior.extension import (
    Extension,
    completed,
    continued,
    extension,
    lengthened,
    require_same_fit,
    resized,
    shapes_in,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Design:
    #: Its observed variables and Deterministics are those to predict.
    spec: Spec
    #: Free variables that go with the new rows, of which the posterior says nothing.
    latent: list[str]
    #: Free variables that have more elements than were fitted.
    grown: list[str]
    #: The old and new lengths of the axes that were extended.
    growth: set[tuple[int, int]]
    notes: list[str]


def design(old: Spec, data: Mapping[str, Any], extend: Any, points: Points) -> Design:
    """``points`` are a few draws from the posterior, at which the model is probed."""
    wanted, given = extension(old, extend), (old.origin or old).data
    arrays = completed(old, wanted, {key: x[..., 0] for key, x in as_inputs(old, data).items()})
    sources = {factor.name: str(factor.source) for factor in old.observed}
    # An observed variable that is given is a stand-in, unless another variable is to be predicted from it.
    held = {
        name
        for factor in old.observed
        if factor.forward and factor.source not in arrays
        for name in factor.forward.follows
        if sources[name] in arrays and np.isfinite(arrays[sources[name]]).all()
    }
    going_on = _going_on(old, wanted, arrays, points)
    arrays |= {key: np.ones(arrays[key].shape) for name, key in sources.items() if key in arrays and name not in held}
    fresh = {key: x for key, x in arrays.items() if key not in going_on and not _equal(x, given[key][..., 0])}
    latent, rows, notes = _per_row(old, fresh, wanted, points)
    for factor in (factor for factor in (old.origin or old).observed if factor.name in wanted.shapes):
        if factor.source is not None and factor.source not in arrays:
            arrays[factor.source] = np.ones(wanted.shapes[factor.name])
    longer = lengthened(old, wanted)
    new = with_data(resized(longer, rows), arrays)
    _check_indices(old, new, arrays)
    try:
        grown = [name for name in new.parameters if name not in latent and _has_grown(old, new, name)]
    except Misfit as error:
        raise InputError(f"The free variables do not fit the new data ({error}). {_remedy(old)}") from None
    new = _predicted(old, new, set(arrays), {*latent, *grown}, held, as_inputs(old, data), notes)
    new = continued(old, new, {*grown, *(wanted.shapes.keys() & sources.keys())})
    if grown or wanted.shapes:
        _check_fit(old, with_data(longer, going_on), grown, points)
    for factor in new.observed if fresh else ():
        if series_axis(factor) and factor.logp.ndim == 0 and not isinstance(factor.forward, Continued):
            notes.append(f"'{factor.name}' is a new series. To continue the observed one, use extend=.")
    before, after = shapes_in(old), wanted.shapes | {name: new.shape(name) for name in grown}
    growth = {pair for name, shape in after.items() for pair in zip(before[name], shape, strict=True)}
    return Design(spec=new, latent=latent, grown=grown, growth=growth | set(wanted.dims.values()), notes=notes)


def _remedy(old: Spec, factor: Factor | None = None) -> str:
    """For arrays that do not fit together."""
    for name in (name for name in old.deterministics if f"{name}_unobserved" in (old.origin or old).parameters):
        return (
            f"'{name}' was declared with missing values, which fixes its rows. Declare it with any numbers in their "
            f"place, and fit it with data={{'{name}': values}}, where NaN may stand."
        )
    if factor and series_axis(factor) and factor.logp.ndim == 0:
        return (
            f"To continue it, give the old rows followed by the new, and their number as extend={{'{factor.name}': n}}."
        )
    return "Give every covariate. Arrays that change in length must be pm.Data, and variables that do must be extended."


def _equal(x: Array, y: Array) -> bool:
    return np.array_equal(x, y, equal_nan=True)


def _has_grown(old: Spec, new: Spec, name: str) -> bool:
    if name not in old.parameters or (before := old.shape(name)) == (after := new.shape(name)):
        return False
    if any(m < n for n, m in zip(before, after, strict=True)):
        raise Misfit(f"'{name}' would have the shape {after}, and was fitted with {before}")
    return True


def _check_fit(old: Spec, longer: Spec, grown: list[str], points: Points) -> None:
    with suppress(Misfit):  # The old rows may not go with the longer arrays, which leaves nothing to compare.
        require_same_fit(old, continued(old, longer, grown), grown, points)


def _going_on(old: Spec, wanted: Extension, arrays: Mapping[str, Array], points: Points) -> dict[str, Array]:
    """The data whose old values are followed by those of new elements, as opposed to those of other rows."""
    given, shapes = (old.origin or old).data, shapes_in(old)
    growth = {pair for name, shape in wanted.shapes.items() for pair in zip(shapes[name], shape, strict=True)}
    growth |= set(wanted.dims.values())
    longer = {
        key: {(n, m) for n, m in zip(given[key].shape, x.shape, strict=False) if n != m}
        for key, x in arrays.items()
        if x.size > given[key].size and _equal(x[tuple(map(slice, given[key].shape[:-1]))], given[key][..., 0])
    }
    for name in old.parameters:
        if keys := [key for key in longer if _sized_by(old, name, {key: arrays[key]})]:
            growth |= set().union(*(longer[key] for key in keys if _is_series(old, name, points)))
    return {key: arrays[key] for key, pairs in longer.items() if pairs <= growth}


def _sized_by(old: Spec, name: str, arrays: Mapping[str, Array]) -> bool:
    """Whether the variable's shape follows that of these data."""
    start = old.parameters[name].start
    if not start.data.intersection(arrays):
        return False
    for copies in (1, 2):
        data = {key: np.concatenate([x] * copies)[..., None] for key, x in arrays.items() if x.ndim}
        with suppress(Misfit):
            if Evaluator({**old.data, **data}, old.evaluate.point).shape(start) != old.shape(name):
                return True
    return False


def _reach(old: Spec, name: str, points: Points) -> list[Array]:
    """For each factor but its prior, the rows that the variable's even rows reach, and those that its odd rows do."""
    x = points[name].reshape(old.shape(name)[0], -1, points[name].shape[1])
    even = (np.arange(len(x)) % 2 == 0)[:, None, None]
    tries = [x, *(np.where(moved, np.roll(x, 1, axis=2), x) for moved in (even, ~even))]
    found = []
    for factor in (f for f in old.factors if name in f.logp.free and f.name != name and f.logp.ndim):
        base, *moved = (old.run([factor.logp], points | {name: own.reshape(points[name].shape)})[0] for own in tries)
        rows = old.evaluate.shape(factor.logp)[0]
        found.append(np.array([(own != base).reshape(rows, -1).any(axis=1) for own in moved]))
    return found


def _is_series(old: Spec, name: str, points: Points) -> bool:
    """Whether its rows are tied together: by its prior, or as steps that are summed, or by a process's covariance."""
    shape, prior = old.shape(name), old.prior(name)
    return prior.support_rank == len(shape) or any(reach.all(axis=0).any() for reach in _reach(old, name, points))


def _goes_by_row(old: Spec, name: str, points: Points) -> bool:
    """Whether each of its rows belongs to the same row of the observations, and not by way of an index."""
    if any(name in node.args[0].free for node in _lookups(old)) or old.prior(name).support_rank == len(old.shape(name)):
        return False
    even = np.arange(old.shape(name)[0]) % 2 == 0
    found = _reach(old, name, points)
    return bool(found) and all(x.shape[1] == len(even) and not (x & [~even, even]).any() for x in found)


def _lookups(spec: Spec) -> list[Node]:
    """Where data pick among the elements of a variable."""
    picks = (node for node in walk(spec.outputs) if node.kind in ("AdvancedSubtensor", "Subtensor"))
    return [node for node in picks if node.args[0].free and any(reads(arg, arg.data) for arg in node.args[1:])]


def _per_row(
    old: Spec, fresh: Mapping[str, Array], wanted: Extension, points: Points
) -> tuple[list[str], dict[str, tuple[int, ...]], list[str]]:
    """The free variables whose prior or number follows the new data, the shapes to set for them, and notes."""
    found, shapes, notes = list[str](), {}, []
    for name in (old.origin or old).parameters:
        logp, shape = old.prior(name).logp, old.shape(name)
        follows = bool(reads(logp, fresh) or logp.free.intersection(found))
        if name not in wanted.shapes and _sized_by(old, name, fresh):
            if _is_series(old, name, points):
                raise InputError(
                    f"The elements of '{name}' depend on each other, so those of new rows cannot be drawn by "
                    "themselves. Give the old rows followed by the new ones, and it is continued."
                )
            follows = True
        elif name not in wanted.shapes and shape and shape[0] > 1:
            beside = frozenset().union(*(f.logp.data for f in old.factors if name in f.logp.free))
            rows = {
                key: len(x) for key, x in fresh.items() if key in beside and x.ndim and len(old.data[key]) == shape[0]
            }
            # One value without a dim stands for all the old rows.
            counts = {n for key, n in rows.items() if n != shape[0] and (n > 1 or any(old.dims.get(key, ())))}
            if rows and _goes_by_row(old, name, points):
                if counts:
                    follows, shapes[name] = True, (max(counts), *shape[1:])
                elif not follows:
                    notes.append(
                        f"The rows count as the fitted ones, so '{name}' keeps its values. For others, use extend=."
                    )
        found += [name] * follows
    return found, shapes, notes + [f"Drawn afresh for the new data: {', '.join(found)}."] * bool(found)


def _check_indices(old: Spec, new: Spec, arrays: Collection[str]) -> None:
    """An index past the end has no group, and a negative one, as pandas gives an unknown label, has the wrong one."""
    point: dict[str, Array] = {}
    evaluate = Evaluator(new.data, point)
    for name, parameter in new.parameters.items():
        try:
            point[name] = np.nan_to_num(evaluate(parameter.start)).astype(parameter.node.dtype)
        except Misfit:
            point[name] = old.evaluate.point.get(name, np.zeros(1))
    for node in _lookups(new):
        for axis, place in enumerate(node.op.idx_list):
            index = node.args[1 + place] if isinstance(place, int) else None
            if index is None or index.free or index.dtype != "int64" or not (keys := reads(index, arrays)):
                continue
            with suppress(Misfit):
                length, values = evaluate.shape(node.args[0])[axis], evaluate(index)
                least = -length if (old.evaluate(index) < 0).any() else 0
                if (bad := values[(values >= length) | (values < least)]).size:
                    name, how = _how_to_extend(old, node.args[0].free, length)
                    raise InputError(
                        f"The data '{min(keys)}' point to element {bad[0]} of '{name}', which has 0 to {length - 1}. "
                        f"For a new group or a later time, add it with extend={{{how}}}; its index is then {length}."
                    )


def _how_to_extend(old: Spec, free: frozenset[str], length: int) -> tuple[str, str]:
    """The variable nearest to this length that these make, and the entry of ``extend`` for it."""
    names = [name for name in (*old.deterministics, *old.parameters) if old.node(name).free == free]
    names += [name for name in old.parameters if name in free]
    length = min((n for name in names for n in old.shape(name)), key=lambda n: abs(n - length), default=length)
    for name in names:
        for dim, size in zip(old.dims.get(name, ()), old.shape(name), strict=False):
            if dim and size == length:
                labels = tuple(old.coords.get(dim, ()))
                return name, f"'{dim}': ['new']" if labels != tuple(range(len(labels))) else f"'{dim}': 1"
    name = next((name for name in names if length in old.shape(name)), names[0])
    return name, f"'{name}': 1"


def _predicted(
    old: Spec,
    new: Spec,
    changed: set[str],
    drawn: set[str],
    held: Collection[str],
    given: Collection[str],
    notes: list[str],
) -> Spec:
    """The model with stand-ins for the observations to predict, and without what is not predicted."""
    all_sized, left_out = True, []

    def is_affected(node: Node) -> bool:
        return bool(changed & node.data or node.free & drawn)

    for factor in [factor for factor in new.observed if factor.forward and is_affected(factor.logp)]:
        try:
            if factor.source is not None and factor.source not in changed:
                new, all_sized = with_data(new, {factor.source: np.ones(_implied_shape(new, factor.name))}), False
                changed = changed | {factor.source}
            own = next(own for own in new.observed if own.name == factor.name)
            problem = misfit(replace(new, factors=(own,), deterministics={}))
        except Misfit as error:
            problem = f"The new data do not fit together in '{factor.name}' ({error}). {_remedy(old, factor)}"
        if problem and (not drawn or factor.logp.data.intersection(given)):
            raise InputError(problem)
        left_out += [factor.name] * bool(problem)

    def is_wanted(factor: Factor) -> bool:
        return bool(
            factor.forward and factor.name not in (*held, *left_out) and (is_affected(factor.logp) or all_sized)
        )

    factors = tuple(factor for factor in new.factors if factor.role != "data" or is_wanted(factor))
    # A Deterministic follows the new draws of an observed variable. It must never read a stand-in.
    stand_ins = {str(f.source) for f in new.observed if f.name not in held} & changed
    stand_ins -= {f.name for f in factors if f.role == "data" and f.name == f.source}
    deterministics = {}
    for name, node in new.deterministics.items():
        imputed = f"{name}_unobserved" in new.parameters
        if is_affected(node) and not reads(node, stand_ins) and not imputed:
            try:
                new.evaluate(node)
                deterministics[name] = node
            except Misfit:
                left_out.append(name)
    if left_out:
        notes.append(f"Left out, as they use arrays that kept their old length: {', '.join(left_out)}. {_remedy(old)}")
    return replace(new, factors=factors, deterministics=deterministics)


def _implied_shape(spec: Spec, name: str) -> tuple[int, ...]:
    """The shape to which the arguments of an observed variable broadcast a single observation."""
    factor = next(factor for factor in spec.observed if factor.name == name)
    declared = spec.data[str(factor.source)].shape[:-1]
    rank = len(declared) - factor.support_rank

    def met(rows: tuple[int, ...]) -> tuple[int, ...]:
        single = with_data(spec, {name: np.ones(rows + declared[rank:])})
        return single.evaluate.shape(next(factor.logp for factor in single.observed if factor.name == name))

    try:
        shape = met((1,) * rank)
    except Misfit:  # The variable takes its size from its own data, which its arguments must then fit.
        shapes = [spec.evaluate.shape(arg)[:rank] for arg in factor.arguments if arg.free or reads(arg, arg.data)]
        shape = met(max((own for own in shapes if len(own) == rank), key=np.prod, default=declared[:rank]))
    return shape[:rank] + declared[rank:] if len(shape) >= rank else declared
