"""What can be estimated: a variable, a Deterministic, or a user's function of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayespe.arguments import real_array, refusal
from bayespe.errors import InputError
from bayespe.functions import VARIADIC, by_name, parameters_of
from bayespe.graph.nodes import Node
from bayespe.labels import Layout, layout_of
from bayespe.laws.joint import Points
from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import finite_or


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantity:
    layout: Layout
    #: The free variables that it depends on.
    needs: frozenset[str]
    #: From flat points to an array with a row for each element.
    compute: Callable[[Points], Array]
    #: The name, if it is a free variable itself.
    variable: str | None = None
    node: Node | None = None
    discrete: bool = False


def count_of(points: Points) -> int:
    return max((x.shape[1] for x in points.values()), default=1)


def of_variable(name: str, layout: Layout, discrete: bool = False) -> Quantity:
    return Quantity(
        layout=layout, needs=frozenset({name}), compute=lambda points: points[name], variable=name, discrete=discrete
    )


def of_model(spec: Spec) -> dict[str, Quantity]:
    """The free variables and Deterministics."""

    def deterministic(name: str, node: Node) -> Quantity:
        def compute(points: Points) -> Array:
            values = spec.run([node], {name: points[name].astype(spec.node(name).dtype) for name in node.free})[0]
            return np.broadcast_to(values, (len(values), count_of(points)))

        return Quantity(
            layout=layout_of(spec, name), needs=node.free, compute=compute, node=node, discrete=node.dtype != "float64"
        )

    found = {name: of_variable(name, layout_of(spec, name), own.discrete) for name, own in spec.parameters.items()}
    return found | {name: deterministic(name, node) for name, node in spec.deterministics.items()}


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
    label: str, function: Callable[[Mapping[str, Any]], Any], examples: Mapping[str, Array]
) -> tuple[Callable[..., Array], Array]:
    """A function of one draw, made to take arrays whose last axis runs over draws; and its values for the examples.

    It is called on whole arrays only if that is seen to give the same as calling it draw by draw.
    """

    def checked(result: Any) -> Array:
        return real_array(f"The result of {label}", result, "real numbers, of the same shape each time")

    # Copies, because a function may work in place.
    def call(arrays: Mapping[str, Array]) -> Array:
        return checked(function({key: x.copy() for key, x in arrays.items()}))

    def looped(arrays: Mapping[str, Array]) -> Array:
        count = next(iter(arrays.values())).shape[-1]
        results = [function({key: x[..., i].copy()[()] for key, x in arrays.items()}) for i in range(count)]
        checked(results[0])  # By itself, so that the message shows what was returned.
        return np.moveaxis(checked(results), 0, -1)

    def leading(arrays: Mapping[str, Array]) -> Array:
        return np.moveaxis(call({key: np.moveaxis(x, -1, 0) for key, x in arrays.items()}), 0, -1)

    with np.errstate(all="ignore"):
        expected = looped(examples)
        for attempt in (call, leading):
            try:
                result = attempt(examples)
                if result.shape == expected.shape and np.allclose(result, expected, rtol=1e-10, atol=0, equal_nan=True):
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

    run, values = batched(title, by_name(function), inputs(examples(needs)))
    if not values.size:
        raise InputError(f"The result of {title} is empty. It must have at least one number.")
    shape = values.shape[:-1]
    layout = next(
        (known[name].layout for name in names.values() if known[name].layout.shape == shape), Layout.plain(label, shape)
    )
    return Quantity(
        layout=layout,
        needs=needs,
        discrete=values.dtype.kind != "f",
        compute=lambda points: np.asarray(run(inputs(points)), float).reshape(layout.size, -1),
    )
