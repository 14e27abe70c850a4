"""Reduces an expression to an affine function or a power of simpler ones, however it is spelled."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from bayespe.graph.evaluate import Evaluator
from bayespe.graph.nodes import MOVES, Node, substitute
from bayespe.graph.operations import implementation, reduced_axes
from bayespe.graph.signs import is_positive
from bayespe.numbers import Array

MAX_TERMS = 5000
_POWERS = {"sqrt": 0.5, "sqr": 2.0, "reciprocal": -1.0}


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """``coef`` times the elements of ``atom`` at the flat positions ``index``."""

    atom: Node
    index: Array
    coef: Array


@dataclass(frozen=True, slots=True, eq=False)
class Link:
    """``offset + sum(coef * atom[index] ** power)``. A power other than 1 comes with one term and no offset.

    An atom is a free variable, or an expression that could not be reduced further. The arrays broadcast to
    ``shape`` and a batch axis.
    """

    shape: tuple[int, ...]
    offset: Array
    terms: tuple[Term, ...] = ()
    power: float = 1.0

    @classmethod
    def known(cls, value: Array) -> "Link":
        return cls(value.shape[:-1], value.astype(float, copy=False))

    @property
    def monomial(self) -> bool:
        return len(self.terms) == 1 and not self.offset.any()

    @property
    def direct(self) -> bool:
        """Whether every atom is a free variable."""
        return all(term.atom.kind == "Free" for term in self.terms)

    def __mul__(self, factor: Array | float) -> "Link":
        terms = tuple(replace(term, coef=term.coef * factor) for term in self.terms)
        offset = self.offset * factor if self.offset.any() else self.offset
        return Link(np.broadcast_shapes(self.shape, np.shape(factor)[:-1]), offset, terms, self.power)

    def __add__(self, other: "Link") -> "Link":
        return _total([self, other])

    def __sub__(self, other: "Link") -> "Link":
        return self + other * -1.0

    def moved(self, move: Callable[[Array], Array]) -> "Link":
        """Rearrange the elements."""

        def full(part: Array) -> Array:
            return compact(move(np.broadcast_to(part, (*self.shape, part.shape[-1]))))

        shape = move(np.broadcast_to(False, (*self.shape, 1))).shape[:-1]
        terms = tuple(Term(term.atom, full(term.index), full(term.coef)) for term in self.terms)
        return Link(shape, full(self.offset), terms, self.power)

    def slices(self, axis: int) -> list["Link"]:
        """The slices along an axis, each keeping that axis."""
        head = (slice(None),) * (axis % len(self.shape))
        return [self.moved(lambda x, i=i: x[(*head, slice(i, i + 1))]) for i in range(self.shape[axis])]  # type: ignore[misc]

    def times(self, matrix: Array) -> "Link":
        """Each vector along the last axis, multiplied from the left by the matrix."""
        return _total([part * matrix[..., i, :] for i, part in enumerate(self.slices(-1))])


def compact(array: Array) -> Array:
    """Undo broadcasting, so that a scalar stays one number however many rows it meets."""
    return array[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides)]


def _total(links: Sequence[Link]) -> Link:
    terms: dict[tuple[Node, tuple[int, ...], bytes], Term] = {}
    for term in (term for link in links for term in link.terms):
        key = (term.atom, term.index.shape, term.index.tobytes())
        terms[key] = replace(term, coef=term.coef + terms[key].coef) if key in terms else term
    offsets = [link.offset for link in links if link.offset.any()] or [links[0].offset]
    return Link(np.broadcast_shapes(*(link.shape for link in links)), reduce(np.add, offsets), tuple(terms.values()))


class Linker:
    """Finds the link of any node. ``positive`` names the variables that cannot be negative."""

    def __init__(self, evaluate: Evaluator, positive: Collection[str] = ()) -> None:
        self.evaluate, self.positive = evaluate, positive
        self._links: dict[Node, Link] = {}

    def __call__(self, node: Node) -> Link:
        if node not in self._links:
            with np.errstate(all="ignore"):
                found = self._reduce(node) if node.free else Link.known(self.evaluate(node))
            self._links[node] = found or self.atom(node)
        return self._links[node]

    def _before_indexing(self, node: Node) -> tuple[Node, Array] | None:
        """A node such as f(a[group], b) as f(a, b) and the index, so that its atom does not grow with the rows."""
        if node.ndim != 1 or not node.free:
            return None
        indexes = node.kind == "AdvancedSubtensor" and node.args[0].ndim == 1
        if indexes and node.args[1].dtype == "int64" and not node.args[1].free:
            return node.args[0], self.evaluate(node.args[1])
        rows = [arg for arg in node.args if node.elementwise and self.evaluate.shape(arg) != (1,)]
        parts = [self._before_indexing(arg) for arg in rows]
        if not parts or None in parts:
            return None
        (first, index), *others = found = [part for part in parts if part]
        if index.shape[-1] > 1 or any(
            not np.array_equal(index, i) or self.evaluate.shape(x) != self.evaluate.shape(first) for x, i in others
        ):
            return None
        return substitute([node], {arg: x for arg, (x, _) in zip(rows, found, strict=True)})[0], index

    def atom(self, node: Node) -> Link:
        shape = self.evaluate.shape(node)
        if node.elementwise and (found := self._before_indexing(node)) and self.evaluate.shape(found[0]) < shape:
            return self.atom(found[0]).moved(lambda x: x[found[1][:, 0]])
        one = np.ones((1,) * (len(shape) + 1))
        return Link(shape, 0 * one, (Term(node, np.arange(np.prod(shape, dtype=int)).reshape(*shape, 1), one),))

    def affine(self, node: Node) -> Link:
        """The link, with any power taken as an atom."""
        link = self(node)
        if link.power == 1:
            return link
        return self._move(node, self.affine) if node.kind == "DimShuffle" else self.atom(node)

    def _reduce(self, node: Node) -> Link | None:
        kind, args = node.kind, node.args
        if kind in MOVES:
            count = MOVES[kind] or len(args)
            known = not any(arg.free or self.evaluate(arg).shape[-1] > 1 for arg in args[count:])
            return self._move(node, self if count == 1 else self.affine) if known and self._sets(node) else None
        match kind:
            case "add":
                return _total([self.affine(arg) for arg in args])
            case "sub":
                return self.affine(args[0]) - self.affine(args[1])
            case "neg":
                return self(args[0]) * -1.0
            case "cast" if node.dtype == "float64" and args[0].dtype == "int64":
                return self(args[0])
            case "second":
                return self(args[1]) * np.broadcast_to(1.0, self.evaluate(args[0]).shape)
            case "Check":
                return self(args[0])
            case "mul":
                return reduce(self._product, map(self, args))  # type: ignore[arg-type]
            case "truediv":
                return self._product(self(args[0]), self._power(self(args[1]), -1.0))
            case "pow" if not args[1].free and (exponents := np.unique(self.evaluate(args[1]))).size == 1:
                return self._power(self(args[0]), float(exponents[0]))
            case "sqrt" | "sqr" | "reciprocal":
                return self._power(self(args[0]), _POWERS[kind])
            case "abs" | "sign" if self._is_positive(link := self(args[0])):
                return link if kind == "abs" else Link(link.shape, np.ones_like(link.offset))
            case "MatrixInverse" if (link := self(args[0])).monomial and np.ptp(link.terms[0].index) == 0:
                term = link.terms[0]
                matrix = np.moveaxis(np.broadcast_to(term.coef, (*link.shape, term.coef.shape[-1])), -1, 0)
                inverse = replace(term, coef=np.moveaxis(np.linalg.pinv(matrix), 0, -1))
                return replace(link, terms=(inverse,), power=-link.power)
            case "Dot" | "Sum" | "CumOp":
                return self._contraction(node)
        return None

    def _sets(self, node: Node) -> bool:
        """False where an operation might add several elements into one."""
        return node.kind != "AdvancedIncSubtensor" or node.op.set_instead_of_inc

    def _move(self, node: Node, link_of: Callable[[Node], Link]) -> Link:
        count = MOVES[node.kind] or len(node.args)
        links, rest = [link_of(arg) for arg in node.args[:count]], [self.evaluate(arg) for arg in node.args[count:]]

        def placed(place: int) -> Link:
            def move(part: Array) -> Array:
                parts = [np.broadcast_to(part.dtype.type(0), (*link.shape, 1)) for link in links]
                parts[place] = part
                return implementation(replace(node, dtype=part.dtype.name))(*parts, *rest)

            return links[place].moved(move)

        return placed(0) if count == 1 else _total([placed(place) for place in range(count)])

    def _is_positive(self, link: Link) -> bool:
        if not link.monomial or not (link.terms[0].coef > 0).all():
            return False
        return is_positive(link.terms[0].atom, self.evaluate, self.positive)

    def _power(self, link: Link, exponent: float) -> Link | None:
        if not link.terms:
            return Link(link.shape, link.offset**exponent)
        if not link.monomial or not (link.power == 1 or exponent % 1 == 0 or self._is_positive(link)):
            return None
        term = replace(link.terms[0], coef=link.terms[0].coef ** exponent)
        return replace(link, terms=(term,), power=link.power * exponent) if np.isfinite(term.coef).all() else None

    def _product(self, a: Link | None, b: Link | None) -> Link | None:
        if a is None or b is None:
            return None
        if not a.terms or not b.terms:
            link, factor = (a, b) if a.terms else (b, a)
            return replace(link * factor.offset, shape=np.broadcast_shapes(a.shape, b.shape))
        first, second = a.terms[0], b.terms[0]
        if a.monomial and b.monomial and first.atom is second.atom and (first.index == second.index).all():
            return replace(a * second.coef, shape=np.broadcast_shapes(a.shape, b.shape), power=a.power + b.power)
        return None

    def _contraction(self, node: Node) -> Link | None:
        links = [self.affine(arg) for arg in node.args]
        if node.kind == "Dot":
            left, right = links
            if (left.terms and right.terms) or left.shape[-1] * len(left.terms + right.terms) > MAX_TERMS:
                return None
            return _total([self._product(a, b) for a, b in zip(left.slices(-1), right.slices(-2), strict=True)])  # type: ignore[misc]
        link, axes = links[0], reduced_axes(node)
        if not 0 < np.prod([link.shape[axis] for axis in axes]) * len(link.terms) <= MAX_TERMS:
            return None
        if node.kind == "CumOp":
            last_axis = axes == (node.ndim - 1,) and node.op.mode == "add"
            return link.times(np.tri(link.shape[-1])[..., None]) if last_axis else None
        for axis in axes:
            link = _total(link.slices(axis))
        return link.moved(lambda x: x.squeeze(axes))
