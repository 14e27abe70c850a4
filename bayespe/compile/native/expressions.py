"""Arithmetic on one element at a time, and its derivatives. Every value is a double; a truth is 0 or 1."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from bayespe.numbers import Array


class Unlisted(Exception):
    """The graph has an operation that these loops cannot run."""


class Slot(int):
    """A place in the table, for an array's address that the caller puts there."""


#: Which elements of a flat array: evenly spaced ones, or the bytes of an array of int64.
type Index = range | bytes
FIRST = range(1)


def index_of(places: Array) -> Index:
    """The one form of these places, so that equal ones compare equal. A single place stands for any number of it."""
    places = places.ravel()
    first, last, step = int(places[0]), int(places[-1]), int(places[:2][-1] - places[0])
    if step * (len(places) - 1) == last - first and (np.diff(places) == step).all():
        return range(first, last + step, step) if step else range(first, first + 1)
    return places.astype(np.int64).tobytes()


def places_of(index: Index) -> Array:
    return (
        np.arange(index.start, index.stop, index.step) if isinstance(index, range) else np.frombuffer(index, np.int64)
    )


def length(index: Index) -> int:
    return len(index) if isinstance(index, range) else len(index) // 8


def is_single(index: Index) -> bool:
    return isinstance(index, range) and len(index) == 1


@dataclass(eq=False, slots=True)
class Buffer:
    """A flat array: given ``values``, or else scratch that starts as zeros."""

    size: int
    values: Array | Slot | None = None
    #: The derivatives of the log density by its elements, once anything has added to them.
    adjoint: "Buffer | None" = None


class Expr:
    """``varies`` along the loop that computes it, and is ``active`` if it has a derivative."""

    __slots__ = ("active", "args", "kind", "payload", "varies")

    def __init__(self, kind: str, args: tuple["Expr", ...] = (), payload: Any = None) -> None:
        self.kind, self.args, self.payload = kind, args, payload
        self.varies = self.active = False
        for arg in args:
            self.varies, self.active = self.varies or arg.varies, self.active or arg.active
        self.active = self.active and kind not in _STEPWISE

    def __add__(self, other: "Value") -> "Expr":
        return call("add", self, other)

    def __sub__(self, other: "Value") -> "Expr":
        return call("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return call("sub", other, self)

    def __mul__(self, other: "Value") -> "Expr":
        return call("mul", self, other)

    def __truediv__(self, other: "Value") -> "Expr":
        return call("truediv", self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return call("truediv", other, self)

    def __neg__(self) -> "Expr":
        return call("neg", self)

    def __abs__(self) -> "Expr":
        return call("abs", self)

    def __lt__(self, other: "Value") -> "Expr":
        return call("lt", self, other)

    def __gt__(self, other: "Value") -> "Expr":
        return call("gt", self, other)

    def __and__(self, other: "Expr") -> "Expr":
        return call("and", self, other)

    def __or__(self, other: "Expr") -> "Expr":
        return call("or", self, other)

    __radd__, __rmul__ = __add__, __mul__


type Value = Expr | float


def literal(value: float) -> Expr:
    """A number that is part of the code."""
    return Expr("literal", (), float(value))


def read(buffer: Buffer, index: Index = FIRST) -> Expr:
    found = Expr("read", (), (buffer, index))
    found.varies, found.active = not is_single(index), buffer.values is None
    return found


def known(values: Array) -> Expr:
    """Numbers that reach the code through its table, one for each turn of the loop."""
    if values[0] == values[-1] and (values == values[0]).all():
        return Expr("number", (), float(values[0]))
    return read(Buffer(len(values), values), range(len(values)))


def _is(x: Expr, number: float) -> bool:
    return x.kind == "literal" and x.payload == number


def call(kind: str, *values: Value) -> Expr:
    args = tuple(x if isinstance(x, Expr) else literal(x) for x in values)
    if kind in DEFINED:
        return DEFINED[kind](*args)
    a, b = args[0], args[-1]
    match kind:
        case "add" | "mul" | "and" | "or" if len(args) != 2:
            return reduce(lambda a, b: call(kind, a, b), args)
        case "add" | "mul" | "and" | "or" if _is(a, kind in ("mul", "and")) or _is(b, kind in ("mul", "and")):
            return b if _is(a, kind in ("mul", "and")) else a
        case "truediv" if a.varies and not b.varies and a.kind != "literal":
            return a * (1 / b)
        case "neg" if a.kind == "neg":
            return a.args[0]
        case "abs" if a.kind == "neg":
            return abs(a.args[0])
        case "switch" if a.kind == "literal":
            return args[1] if a.payload else b
        case "pow" if b.kind == "literal" and b.payload in POWERS:
            return POWERS[b.payload](a)
    return Expr(kind, args)


def switch(condition: Expr, a: Value, b: Value) -> Expr:
    return call("switch", condition, a, b)


def _square(x: Expr) -> Expr:
    return x * x


POWERS: dict[float, Callable[[Expr], Expr]] = {
    -2: lambda x: _square(1 / x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / call("sqrt", x),
    0.5: lambda x: call("sqrt", x),
    1: lambda x: x,
    2: _square,
    3: lambda x: x * x * x,
    4: lambda x: _square(_square(x)),
}

#: Operations that others make up, and whose derivatives follow from those.
DEFINED: dict[str, Callable[..., Expr]] = {
    "sqr": _square,
    "reciprocal": lambda x: 1 / x,
    "isnan": lambda x: call("neq", x, x),
    "isinf": lambda x: call("eq", abs(x), np.inf),
    "invert": lambda x: call("eq", x, 0),
    "sign": lambda x: switch(call("isnan", x), np.nan, (x > 0) - (x < 0)),
    "maximum": lambda a, b: switch(call("ge", a, b) | call("isnan", a), a, b),
    "minimum": lambda a, b: switch(call("le", a, b) | call("isnan", a), a, b),
    "shift": lambda a, b: call("maximum", a, b),
    "clip": lambda x, low, high: switch(x < low, low, switch(x > high, high, x)),
    "intdiv": lambda a, b: call("floor", Expr("truediv", (a, b))),
    "mod": lambda a, b: a - b * call("intdiv", a, b),
    "log2": lambda x: call("log", x) * (1 / np.log(2)),
    "log10": lambda x: call("log", x) * (1 / np.log(10)),
    "tan": lambda x: call("sin", x) / call("cos", x),
}

_STEPWISE = {"lt", "le", "gt", "ge", "eq", "neq", "and", "or", "floor", "ceil", "trunc", "roundhalftoeven"}
_TWO_BY_ROOT_PI = 2 / np.sqrt(np.pi)

#: From an operation's value and its arguments to its derivative by each of them.
_SLOPES: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "mul": lambda y, a, b: (b, a),
    "truediv": lambda y, a, b: (1 / b, -y * (1 / b)),
    "pow": lambda y, a, b: (b * call("pow", a, b - 1), switch(call("eq", a, 0), 0, y * call("log", a))),
    "abs": lambda y, x: ((x > 0) - (x < 0),),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (call("exp", x),),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "log1mexp": lambda y, x: (-1 / call("expm1", -x),),
    "softplus": lambda y, x: (call("sigmoid", x),),
    "sigmoid": lambda y, x: (y * call("sigmoid", -x),),
    "tanh": lambda y, x: (4 * call("sigmoid", 2 * x) * call("sigmoid", -(2 * x)),),
    "sin": lambda y, x: (call("cos", x),),
    "cos": lambda y, x: (-call("sin", x),),
    "arctan": lambda y, x: (1 / (1 + x * x),),
    "sinh": lambda y, x: (call("cosh", x),),
    "cosh": lambda y, x: (call("sinh", x),),
    "erf": lambda y, x: (_TWO_BY_ROOT_PI * call("exp", -x * x),),
    "erfc": lambda y, x: (-_TWO_BY_ROOT_PI * call("exp", -x * x),),
    "erfcx": lambda y, x: (2 * x * y - _TWO_BY_ROOT_PI,),
    "gammaln": lambda y, x: (call("digamma", x),),
}
LISTED = {*DEFINED, *_STEPWISE, *_SLOPES, "add", "sub", "neg", "switch"}


def pullback(y: Expr, adjoint: Expr) -> tuple[Expr | None, ...]:
    """What each argument gains from the derivative of the log density by y."""
    match y.kind:
        case "add":
            return adjoint, adjoint
        case "sub":
            return adjoint, -adjoint
        case "neg":
            return (-adjoint,)
        case "switch":
            return None, switch(y.args[0], adjoint, 0), switch(y.args[0], 0, adjoint)
    slopes = _SLOPES[y.kind](y, *y.args)
    return tuple(_times(adjoint, slope) if arg.active else None for arg, slope in zip(y.args, slopes, strict=True))


def _times(adjoint: Expr, slope: Expr) -> Expr:
    """A branch that a switch has not taken adds nothing, even where its slope is not a number."""
    if adjoint.kind == "literal" or _is_finite(slope):
        return adjoint * slope
    return switch(call("eq", adjoint, 0), 0, adjoint * slope)


def _is_finite(x: Expr) -> bool:
    values = x.payload[0].values if x.kind == "read" else x.payload
    return isinstance(values, float | np.ndarray) and bool(np.isfinite(values).all())
