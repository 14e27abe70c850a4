"""Rewrites a graph so that overflow, underflow and rounding to one do not pass for zero density.

PyTensor's own rewrites go first, on each small formula of exponentials and while its numbers are still literal. They
see a logarithm only when it is next to the function that it undoes, so one that is left is then carried down to it,
through products, sums and indexing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import applys_between

from bayespe.graph.importer import Importer, apply
from bayespe.graph.nodes import MOVES, Node, constant, operation, uncovered, walk, with_args

_ARITHMETIC = {"add", "sub", "mul", "truediv", "neg", "reciprocal", "pow"}
_SATURATING = {"exp", "sigmoid", "erf", "erfc", "tanh"}
_LITERALS = (-1, 0.5, 1, 2)


class Stabiliser:
    """Gives nodes in their stable form. What two of them share, their stable forms share."""

    def __init__(self, *, thorough: bool = True) -> None:
        """Unless ``thorough``, only a logarithm of one saturating function is rewritten, as after a transform."""
        self.thorough = thorough
        self._stable: dict[Node, Node] = {}
        self._scaled: dict[Node, _Scaled | None] = {}
        #: The nodes that have a saturating function of a free variable under them.
        self._saturating: set[Node] = set()

    def __call__(self, root: Node) -> Node:
        stable = self._stable
        for node in walk([root], lambda node: node.free and node not in stable):
            if node not in stable:
                stable[node] = self._rewritten(node) if node.free and node.args else node
        return stable[root]

    def _rewritten(self, old: Node) -> Node:
        if old.kind not in _SATURATING and self._saturating.isdisjoint(old.args):
            return old
        self._saturating.add(old)
        args = tuple(self._stable[arg] for arg in old.args)
        node = old if args == old.args else with_args(old, args)
        if self.thorough and node.kind in ("log", "log1p", "truediv", "reciprocal", "pow"):
            node = _by_pytensor(node)
        return self.logarithm(node) if node.kind in ("log", "log1p") else node

    def logarithm(self, node: Node) -> Node:
        """The stable form of a log or log1p whose argument is in that form already."""
        x = node.args[0]
        if node.kind == "log1p":
            if uncovered(x).kind not in ("neg", "add", "exp", "Sum"):  # Elsewhere log1p is there for small values.
                return node
            x = apply(lambda x: 1 + x, x)
        found = self._split(x) if self.thorough else _single(x)
        if found is None:
            return node
        return (
            found.exponent if found.factor is None else apply(lambda c, e: pt.log(c) + e, found.factor, found.exponent)
        )

    def _split(self, node: Node) -> "_Scaled | None":
        """The node as a factor times an exponential, if a saturating function can be taken out of it."""
        if node not in self._scaled:
            self._scaled[node] = (_single(node) or self._combined(node)) if node.free and node.args else None
        return self._scaled[node]

    def _combined(self, node: Node) -> "_Scaled | None":
        kind, args = node.kind, node.args
        if kind in MOVES:
            places = range(MOVES[kind] or len(args)) if getattr(node.op, "set_instead_of_inc", True) else range(0)
        elif kind in _ARITHMETIC or kind in ("Sum", "Prod", "switch", "second"):
            places = range(kind in ("switch", "second"), 1 if kind == "pow" else len(args))
        else:
            return None
        found = [self._split(args[place]) for place in places]
        if not any(found) or (kind in ("add", "Sum") and any(_is_shifted(args[place]) for place in places)):
            return None
        parts = [part or _Scaled(args[place], _zeros(args[place])) for part, place in zip(found, places, strict=True)]
        match kind:
            case "mul" | "truediv":
                return _product(node, found)
            case "neg":
                return _Scaled(apply(pt.neg, parts[0].full_factor), parts[0].exponent)
            case "reciprocal" | "pow":
                power = args[1] if kind == "pow" else -1.0
                factor = parts[0].factor and apply(pt.pow, parts[0].factor, power)
                return _Scaled(factor, apply(pt.mul, parts[0].exponent, power))
            case "add" if len(args) == 2 and (plus := _plus_number(parts)):
                return plus
            case "add" | "sub":
                return _sum([part.signed() for part in parts], kind == "sub")
        parts = [part.signed().spread(args[place]) for part, place in zip(parts, places, strict=True)]

        def through(values: Sequence[Node]) -> Node:
            return with_args(node, [*args[: places.start], *values, *args[places.stop :]])

        if kind == "Sum":
            return _reduced(parts[0], node.op.axis)
        factor = through([part.full_factor for part in parts]) if any(part.factor for part in parts) else None
        exponents = [part.exponent for part in parts]
        return _Scaled(
            factor, apply(lambda e: e.sum(node.op.axis), *exponents) if kind == "Prod" else through(exponents)
        )


@dataclass(frozen=True, slots=True)
class _Scaled:
    """``factor * exp(exponent)``. No factor means 1."""

    factor: Node | None
    exponent: Node

    @property
    def full_factor(self) -> Node:
        return self.factor or apply(lambda zeros: zeros + 1, _zeros(self.exponent))

    def signed(self) -> "_Scaled":
        """With the size of a known factor moved into the exponent, so that the largest exponent is the largest term."""
        if self.factor is None or self.factor.free:
            return self
        size = apply(lambda e, c: e + pt.log(abs(c * 1.0)), self.exponent, self.factor)
        return _Scaled(apply(lambda c: pt.sign(c * 1.0), self.factor), size)

    def spread(self, like: Node) -> "_Scaled":
        """With both parts in the whole shape of the node that they stand for."""
        return _Scaled(self.factor and apply(pt.second, like, self.factor), apply(pt.second, like, self.exponent))


def _zeros(like: Node) -> Node:
    return apply(lambda x: x.astype("float64"), operation("Zeros", "bool", like.ndim, None, (like,)))


def _product(node: Node, found: Sequence[_Scaled | None]) -> _Scaled:
    factor, exponent = None, None
    for place, (arg, part) in enumerate(zip(node.args, found, strict=True)):
        divides = node.kind == "truediv" and place == 1
        if own := (part.factor if part else arg):
            factor = (
                apply(pt.true_div, factor or 1.0, own) if divides else apply(pt.mul, factor, own) if factor else own
            )
        if part:
            own = apply(pt.neg, part.exponent) if divides else part.exponent
            exponent = apply(pt.add, exponent, own) if exponent else own
    assert exponent is not None
    return _Scaled(factor, exponent)


def _shift(a: Node, b: Node | float) -> Node:
    """A maximum that is taken out and put back, and so leaves no corner in the density."""
    return replace(apply(pt.maximum, a, b), kind="shift")


_LEAST = -1e300  # Keeps terms that are all zero from giving inf - inf.


def _plus_number(parts: Sequence[_Scaled]) -> _Scaled | None:
    """c + exp(e) as one exponential, whose exponent keeps its digits where the sum is nearly c."""
    for term, other in (parts, parts[::-1]):
        if (
            term.factor is None
            and other.factor
            and (number := _number(other.factor) or 0) > 0
            and not other.exponent.free
        ):
            return _Scaled(None, apply(lambda e, c: c + pt.softplus(e - c), term.exponent, np.log(number)))
    return None


def _sum(parts: Sequence[_Scaled], subtract: bool) -> _Scaled:
    top = _shift(reduce(_shift, [part.exponent for part in parts]), _LEAST)
    gaps, factors = [apply(pt.sub, part.exponent, top) for part in parts], [part.full_factor for part in parts]
    if subtract:
        factors[1] = apply(pt.neg, factors[1])
    if len(parts) == 2 and not any(factor.free for factor in factors):  # Two numbers near 1 keep their difference.
        return _Scaled(apply(lambda a, b, x, y: (a + b) + (a * pt.expm1(x) + b * pt.expm1(y)), *factors, *gaps), top)
    terms = [apply(lambda c, x: c * pt.exp(x), *pair) for pair in zip(factors, gaps, strict=True)]
    return _Scaled(apply(pt.add, *terms), top)


def _reduced(part: _Scaled, axis: Any) -> _Scaled:
    top = _shift(apply(lambda e: e.max(axis, keepdims=True, initial=-np.inf), part.exponent), _LEAST)
    factor = apply(lambda c, e, top: (c * pt.exp(e - top)).sum(axis), part.full_factor, part.exponent, top)
    return _Scaled(factor, apply(lambda top: top.sum(axis), top))


def _is_shifted(node: Node) -> bool:
    """Whether the node is exp(x - max(x)), a term of a sum that is stable already."""
    if node.kind != "exp" or node.args[0].kind != "sub":
        return False
    top = uncovered(node.args[0].args[1])
    return (top.args[-1] if top.kind == "switch" else top).kind in ("Max", "maximum")


def _number(node: Node) -> float | None:
    node = uncovered(node)
    return float(node.payload.item()) if node.kind == "Constant" and node.payload.size == 1 else None


def _affine(node: Node) -> tuple[float, float, str, Node] | None:
    """The node as a + b * f(t), where f is "exp", the "logistic" CDF or the "normal" one."""
    kind, args = node.kind, node.args
    match kind:
        case "exp" | "sigmoid":
            return 0, 1, "exp" if kind == "exp" else "logistic", args[0]
        case "tanh":
            return -1, 2, "logistic", apply(pt.mul, args[0], 2.0)
        case "erf" | "erfc":
            rises = kind == "erf"
            return -rises, 2, "normal", apply(pt.mul, args[0], np.sqrt(2) * (1 if rises else -1))
    free = [arg for arg in args if arg.free]
    if MOVES.get(kind) == 1 and (found := _affine(args[0])):
        return *found[:3], with_args(node, [found[3], *args[1:]])
    if kind not in ("add", "sub", "mul", "neg", "truediv") or len(free) != 1 or (kind == "truediv" and args[1].free):
        return None
    numbers = [_number(arg) for arg in args if not arg.free]
    if None in numbers or (kind == "truediv" and not numbers[0]) or not (found := _affine(free[0])):
        return None
    a, b, family, t = found
    known = np.array(numbers, float)
    if kind == "add":
        return a + known.sum(), b, family, t
    if kind == "sub":
        return (a - known[0], b, family, t) if args[0].free else (known[0] - a, -b, family, t)
    scale = -1 if kind == "neg" else known.prod() if kind == "mul" else 1 / known[0]
    return a * scale, b * scale, family, t


def _single(node: Node) -> _Scaled | None:
    """Where the node is a multiple of one saturating function or of its complement."""
    if (found := _affine(node)) is None:
        return None
    a, b, family, t = found
    if a != 0 and (a + b != 0 or family == "exp"):
        return None
    factor, t = (b, t) if a == 0 else (a, apply(pt.neg, t))
    if family == "logistic":
        t = apply(lambda t: -pt.softplus(-t), t)
    elif family == "normal":
        t = apply(_log_normal_cdf, t, _shift(t, 0.0))
    return _Scaled(None if factor == 1 else constant(np.full((1,) * node.ndim, float(factor))), t)


def _log_normal_cdf(t: Any, above: Any) -> Any:
    below = (t - above) / np.sqrt(2)
    return pt.log1p(-pt.erfc(above / np.sqrt(2)) / 2) + pt.log(pt.erfcx(-below)) - below**2


def _by_pytensor(root: Node) -> Node:
    """The node as PyTensor rewrites it, if it is arithmetic on a sum with an exponential in it."""
    inputs: list[Node] = []

    @lru_cache(None)
    def holds_exp(node: Node) -> bool:
        return bool(node.free) and (node.kind == "exp" or (node.kind in _ARITHMETIC and any(map(holds_exp, node.args))))

    def formula(node: Node) -> Any:
        if (number := _number(node)) in _LITERALS:
            return number
        if node.kind == "exp" and node.free:
            return node.op, place(node.args[0])
        return (node.op, *map(formula, node.args)) if node is root or holds_exp(node) else place(node)

    def place(node: Node) -> str:
        index = next((i for i, known in enumerate(inputs) if _equal(known, node)), len(inputs))
        inputs[index:] = inputs[index:] or [node]
        return str(index)

    divisor = root.args[root.kind == "truediv"]
    summed = root.kind == "log1p" or divisor.kind in ("add", "sub")
    if not (summed and holds_exp(divisor)) or any(map(_is_shifted, divisor.args)):
        return root
    tree = formula(root)
    variables, result = _rewrite(tree, tuple(node.dtype for node in inputs), root.ndim)
    if result is None:
        return root
    return Importer(dict(zip(variables, inputs, strict=True)))(result)


@lru_cache(maxsize=256)
def _rewrite(formula: Any, dtypes: tuple[str, ...], ndim: int) -> tuple[list[Any], Any]:
    """The inputs of the formula, and its rewritten form if that is free of exponentials."""
    inputs = [pt.tensor(dtype=dtype, shape=(None,) * ndim) for dtype in dtypes]

    def build(part: Any) -> Any:
        if isinstance(part, tuple):
            return part[0](*map(build, part[1:]))
        return inputs[int(part)] if isinstance(part, str) else pt.constant(np.full((1,) * ndim, part))

    result = rewrite_graph(build(formula), include=("canonicalize", "stabilize", "specialize"), clone=False)
    left = any(getattr(call.op, "scalar_op", None) == pytensor.scalar.exp for call in applys_between(inputs, [result]))
    return inputs, None if left else result


def _equal(a: Node, b: Node) -> bool:
    """Whether two nodes are the same expression, though built apart."""
    if a is b or a.kind != b.kind or len(a.args) != len(b.args) or a.free != b.free:
        return a is b
    if a.kind == "Constant":
        return np.array_equal(a.payload, b.payload)
    return a.op == b.op and a.payload == b.payload and all(map(_equal, a.args, b.args))
