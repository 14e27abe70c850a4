"""What can be estimated: a variable, a Deterministic, or a user's function of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bayespe.arguments import real_array, refusal
from bayespe.errors import InputError
from bayespe.functions import VARIADIC, by_name, margins_in, parameters_of
from bayespe.graph.nodes import Node, operation, varying
from bayespe.labels import Layout, layout_from, layout_of
from bayespe.laws.joint import Points
from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import finite_or

#: From flat points to an array with a row for each element.
type Compute = Callable[[Points], Array]

_COMPARISONS = {"ge", "gt", "le", "lt", "maximum", "minimum"}
_STEPS = _COMPARISONS | {"clip", "floor", "ceil", "sign", "mod", "intdiv", "Opaque"}
_MOST_MARGINS = 8
_MIXED_EXAMPLES = 251


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantity:
    layout: Layout
    #: The free variables that it depends on.
    needs: frozenset[str]
    compute: Compute
    #: The name, if it is a free variable itself.
    variable: str | None = None
    node: Node | None = None
    discrete: bool = False
    #: Whether it may have steps or corners, as any function of a user's may.
    may_jump: bool = False
    #: Differences that cross zero where an element is known to have one.
    margins: tuple[Compute, ...] = ()


def count_of(points: Points) -> int:
    return max((x.shape[1] for x in points.values()), default=1)


def _aligned(margin: Array, size: int, count: int) -> Array:
    """A margin with a row for each element; NaN if it is not known which elements it concerns."""
    return np.broadcast_to(margin if len(margin) in (1, size) else np.nan, (size, count))


def of_variable(name: str, layout: Layout, discrete: bool = False) -> Quantity:
    return Quantity(
        layout=layout, needs=frozenset({name}), compute=lambda points: points[name], variable=name, discrete=discrete
    )


def of_model(spec: Spec) -> dict[str, Quantity]:
    """The free variables and Deterministics."""
    found = {name: of_variable(name, layout_of(spec, name), own.discrete) for name, own in spec.parameters.items()}
    return found | {name: of_node(spec, node, layout_of(spec, name)) for name, node in spec.deterministics.items()}


def of_node(spec: Spec, node: Node, layout: Layout) -> Quantity:
    def run(nodes: list[Node], points: Points) -> list[Array]:
        return spec.run(nodes, {name: points[name].astype(spec.node(name).dtype) for name in node.free})

    def compute(points: Points) -> Array:
        values = run([node], points)[0]
        return np.broadcast_to(values, (len(values), count_of(points)))

    def margin(difference: Node, points: Points) -> Array:
        return _aligned(run([difference], points)[0], layout.size * spec.batch, count_of(points))

    steps = [own for own in varying([node]) if own.kind in _STEPS or (own.args and own.dtype != "float64")]
    comparisons = [own for own in steps if own.kind in _COMPARISONS and len(own.args) == 2][:_MOST_MARGINS]
    return Quantity(
        layout=layout,
        needs=node.free,
        compute=compute,
        node=node,
        discrete=node.dtype != "float64",
        may_jump=bool(steps),
        margins=tuple(partial(margin, operation("sub", "float64", c.ndim, c.op, c.args)) for c in comparisons),
    )


def at_point(quantity: Quantity, point: Mapping[str, Numbers], known: Mapping[str, Quantity]) -> Numbers:
    """The quantity at an estimate of the free variables. It is withheld where it depends on one that is."""
    if quantity.variable in point:
        return point[str(quantity.variable)]
    used, points = {name: point[name] for name in sorted(quantity.needs)}, {}
    for number, (name, found) in enumerate(used.items()):
        # The estimate; moved by its error, all one way and alternately; and with other stand-ins for NaN.
        error = np.nan_to_num(found.error) * (not known[name].discrete)
        moves = np.stack([0 * error, error, error * (-1.0) ** (np.arange(len(error)) + number), 0 * error], axis=1)
        points[name] = np.where(
            np.isnan(found.value[:, None]), [0, 0, 0, 1 + 0.37 * number], found.value[:, None] + moves
        )
    with np.errstate(all="ignore"):  # The stand-ins may lie outside the domain.
        values = quantity.compute(points) * np.ones(4)
        error = finite_or(np.abs(values[:, :3] - values[:, :1]), 0).max(axis=1)
    code = max((found.status.code for found in used.values()), default=Status.INTERIOR.code)
    lost = (code > Status.BOUNDARY.code) & ((values[:, 0] != values[:, 3]) | quantity.discrete)
    return Numbers.of(
        np.where(lost, np.nan, values[:, 0]), error, np.where(lost, code, min(code, Status.BOUNDARY.code))
    )


def arguments_of(
    label: str, function: Callable[..., Any], known: Mapping[str, Any], only: str | None = None
) -> dict[str, str]:
    """The variable for each of a function's arguments. A nested model's ``a::b`` answers to ``b`` and ``a__b``."""
    if type(function).__module__.startswith("pytensor."):
        raise InputError(f"{label} is PyTensor's {function}, which builds a graph. Use NumPy's function instead.")
    parameters = parameters_of(function)
    required, found = [p.name for p in parameters if p.default is p.empty and p.kind not in VARIADIC], {}
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not required and not takes_all:
        # Such as float and max, which can be called with nothing, but are not meant as constants.
        required = [p.name for p in parameters[:1] if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)]
    for argument in required:
        nested = [name for name in known if argument in (name.rpartition("::")[2], name.replace("::", "__"))]
        matches = [argument] if argument in known else nested
        if len(matches) != 1 and not (only and len(required) == 1):
            raise InputError(
                f"{label} takes '{argument}', but the variables are: {', '.join(known)}. Name its arguments after "
                "them, with a lambda if need be."
            )
        found[argument] = matches[0] if len(matches) == 1 else str(only)
    return {name: name for name in known} if takes_all and set(required) <= set(known) else found


def batched(
    label: str, function: Callable[[Mapping[str, Any]], Any], examples: Mapping[str, Array], *, far: bool = False
) -> tuple[Callable[..., Array], Array]:
    """A function of one draw, made to take arrays whose last axis runs over draws; and its values for the examples.

    It is called on whole arrays only if that is seen to give the same as calling it draw by draw. ``far`` says that
    it will also be called where the posterior hardly goes.
    """

    def checked(result: Any) -> Array:
        return real_array(f"The result of {label}", result, "real numbers, of the same shape each time")

    # Copies, because a function may work in place.
    def call(arrays: Mapping[str, Array]) -> Array:
        return checked(function({key: x.copy() for key, x in arrays.items()}))

    def lenient(draw: Mapping[str, Array]) -> Any:
        """Far from the examples, ``math`` raises where NumPy gives inf or NaN."""
        try:
            return function(draw)
        except (ValueError, ArithmeticError) as error:
            return np.full(expected.shape[:-1], np.inf if isinstance(error, OverflowError) else np.nan)

    def looped(arrays: Mapping[str, Array], one: Callable[..., Any] = lenient if far else function) -> Array:
        count = next(iter(arrays.values())).shape[-1]
        results = [one({key: x[..., i].copy()[()] for key, x in arrays.items()}) for i in range(count)]
        checked(results[0])  # By itself, so that the message shows what was returned.
        return np.moveaxis(checked(results), 0, -1)

    def leading(arrays: Mapping[str, Array]) -> Array:
        return np.moveaxis(call({key: np.moveaxis(x, -1, 0) for key, x in arrays.items()}), 0, -1)

    def agrees(result: Array, other: Array) -> bool:
        return result.shape == other.shape and np.allclose(result, other, rtol=1e-10, atol=0, equal_nan=True)

    def keeps_draws_apart(attempt: Callable[..., Array]) -> bool:
        """An event such as ``p[0] == p.max()`` can agree on a few examples, and yet take the maximum over all draws."""
        if all(x.ndim == 1 for x in examples.values()) or len(np.unique(expected)) == expected.size:
            return True
        rng = np.random.default_rng(0)
        mixed = {key: rng.choice(x.ravel(), (*x.shape[:-1], _MIXED_EXAMPLES)) for key, x in examples.items()}
        try:
            one_by_one = looped(mixed, lenient)
        except Exception:  # The mixed examples need not be possible.
            return True
        return agrees(attempt(mixed), one_by_one)

    with np.errstate(all="ignore"):
        expected = looped(examples, function)
        for attempt in (call, leading):
            try:
                if agrees(attempt(examples), expected) and keeps_draws_apart(attempt):
                    return np.errstate(all="ignore")(attempt), expected
            except Exception:
                continue
    return np.errstate(all="ignore")(looped), expected


def of_function(
    label: str, function: Any, known: Mapping[str, Quantity], examples: Callable[[frozenset[str]], Points]
) -> Quantity:
    """A function whose arguments are named after variables, or a constant."""
    free = [name for name, quantity in known.items() if quantity.variable]
    title = f"the function '{label}'"
    names = arguments_of(title, function, known, free[0] if len(free) == 1 else None) if callable(function) else {}
    if not names:
        wanted = "a variable's name, a function of variables, or real numbers"
        value = real_array(f"'{label}'", function() if callable(function) else function, wanted).astype(float)
        if np.isnan(value).any() or not value.size:
            raise refusal(f"'{label}'", wanted, value.tolist())
        return Quantity(
            layout=Layout.plain(label, value.shape),
            needs=frozenset(),
            compute=lambda points: np.repeat(value.reshape(-1, 1), count_of(points), axis=1),
        )
    needs = frozenset().union(*(known[name].needs for name in names.values()))

    def inputs(points: Points) -> dict[str, Array]:
        return {
            argument: known[name].compute(points).reshape(*known[name].layout.shape, -1)
            for argument, name in names.items()
        }

    run, values = batched(title, by_name(function), shown := inputs(examples(needs)), far=True)
    if not values.size:
        raise InputError(f"The result of {title} is empty. It must have at least one number.")
    shape = values.shape[:-1]
    layout = layout_from(label, shape, [known[name].layout for name in names.values()])

    def margins(arrays: Mapping[str, Array]) -> list[Array]:
        """Those that have the draws along their first or last axis, and otherwise the shape of the result."""
        count = next(iter(arrays.values())).shape[-1]
        found = [
            np.moveaxis(x, 0, -1) if x.shape == (count, *shape) != (*shape, count) else x
            for x in margins_in(run, arrays)
        ]
        return [x.reshape(-1, count) for x in found if x.shape in ((*shape, count), (count,))][:_MOST_MARGINS]

    def margin(number: int, points: Points) -> Array:
        found = margins(inputs(points))
        return _aligned(found[number] if number < len(found) else np.empty(0), layout.size, count_of(points))

    return Quantity(
        layout=layout,
        needs=needs,
        may_jump=True,
        margins=tuple(partial(margin, number) for number in range(len(margins(shown)))),
        discrete=values.dtype.kind != "f",
        compute=lambda points: np.asarray(run(inputs(points)), float).reshape(layout.size, -1),
    )


def as_event(label: str, quantity: Quantity) -> Quantity:
    """The quantity, which raises wherever it is found to be neither true nor false."""

    def compute(points: Points) -> Array:
        values = quantity.compute(points)
        if len(other := values[(values != 0) & (values != 1) & ~np.isnan(values)]):
            raise refusal(f"The event '{label}'", "True or False, as a comparison is", other[0].item())
        return values

    return replace(quantity, compute=compute, discrete=True)
