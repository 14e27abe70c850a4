"""Writes arrays as affine functions of a layer's unknowns, and a log density as a quadratic one.

The coefficients are constants times features: products of elements of arrays that depend on the top alone. So the data
can be summed once, whatever the top's value.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from bayespe.graph.evaluate import Evaluator
from bayespe.graph.importer import apply
from bayespe.graph.links import Linker
from bayespe.graph.nodes import MOVES, Node, constant, is_number, with_args
from bayespe.graph.operations import implementation, reduced_axes
from bayespe.layers.layer import NotALayer
from bayespe.numbers import Array

#: The most entries in one form, or pairs of them in a product.
MOST_ENTRIES = 4 * 10**7


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    """Element ``row`` has the term ``coef * features[feature] * z[column]``. Column -1 and feature 0 stand for 1."""

    size: int
    row: Array
    column: Array
    feature: Array
    coef: Array

    @classmethod
    def of(cls, size: int, column: Array | int, feature: Array | int, coef: Array | float) -> "Form":
        """With one term for each element."""
        form = cls(size, *np.broadcast_arrays(np.arange(size), column, feature, coef * 1.0))
        return form if form.coef.all() else form[np.flatnonzero(form.coef)]

    def __getitem__(self, entries: Array) -> "Form":
        return Form(self.size, self.row[entries], self.column[entries], self.feature[entries], self.coef[entries])

    def __add__(self, other: "Form") -> "Form":
        return Form(
            self.size, *(np.concatenate([getattr(x, name) for x in (self, other)]) for name in self.__slots__[1:])
        )

    def scaled(self, factor: Array | float) -> "Form":
        return replace(self, coef=self.coef * (factor[self.row] if isinstance(factor, np.ndarray) else factor))

    def meetings(self, rows: Array) -> tuple[Array, Array]:
        """Each place in ``rows``, once for each entry of that row; and those entries. Row -1 has none."""
        counts = np.append(np.bincount(self.row, minlength=self.size), 0)
        lengths = counts[rows]
        if lengths.sum() > MOST_ENTRIES:
            raise NotALayer
        places = np.repeat(np.arange(len(rows)), lengths)
        offsets = (np.cumsum(counts) - counts)[rows] - (np.cumsum(lengths) - lengths)
        return places, np.argsort(self.row, kind="stable")[offsets[places] + np.arange(len(places))]

    def taken(self, rows: Array) -> "Form":
        if len(rows) == self.size and np.array_equal(rows, np.arange(self.size)):
            return self
        places, entries = self.meetings(rows)
        return replace(self[entries], size=len(rows), row=places)

    def summed(self, into: Array, size: int) -> "Form":
        return replace(self, size=size, row=into[self.row])

    def shifted(self, centre: Array) -> "Form":
        """In terms of the unknowns less a centre."""
        moving = self[np.flatnonzero(self.column >= 0)]
        return self + replace(moving, column=0 * moving.column - 1, coef=moving.coef * centre[moving.column])

    def matrix(self, columns: int) -> tuple[sparse.csr_array, Array, Array]:
        """With like terms merged, and the column and feature of each kind of term. The constant comes last."""
        kinds, kind = np.unique(self.feature * (columns + 1) + self.column % (columns + 1), return_inverse=True)
        feature, column = np.divmod(kinds, columns + 1)
        return sparse.csr_array((self.coef, (self.row, kind)), (self.size, len(kinds))), column, feature


class Forms:
    """Finds the form of any node. ``first`` has the first column of each of the layer's variables."""

    def __init__(self, evaluate: Evaluator, linker: Linker, first: Mapping[str, int]) -> None:
        self.evaluate, self.linker, self.first = evaluate, linker, first
        self._forms: dict[Node, Form] = {}
        self._bases: dict[tuple[Node, float], int] = {}
        self._arrays = [constant([1.0])]
        #: For each feature, the elements of ``_arrays`` (end to end) of which it is the product.
        self._table, self._elements = np.zeros((1, 1), int), 1

    def unknowns(self, node: Node) -> frozenset[str]:
        return node.free.intersection(self.first)

    def features(self, wanted: Array) -> Node:
        arrays = [apply(lambda x: x.ravel() * 1.0 if x.ndim else x[None] * 1.0, array) for array in self._arrays]
        whole = apply(lambda *parts: pt.concatenate(parts), *arrays)
        columns = [column for column in np.sort(self._table[wanted], axis=1).T if column.any()] or [0 * wanted]
        return reduce(lambda a, b: apply(pt.mul, a, b), [apply(lambda x, i: x[i], whole, i) for i in columns])

    def __call__(self, node: Node, shape: tuple[int, ...] | None = None) -> Form:
        """The form of the node's flat elements, after broadcasting to a shape."""
        if node not in self._forms:
            self._forms[node] = self._affine(node) if self.unknowns(node) else self._known(node)
        own = self.evaluate.shape(node)
        return self._forms[node].taken(np.broadcast_to(labels(own), own if shape is None else shape).ravel())

    def _known(self, node: Node) -> Form:
        link, shape = self.linker(node), self.evaluate.shape(node)

        def flat(x: Array) -> Array:
            return np.broadcast_to(x, (*shape, 1)).ravel()

        size, form = int(np.prod(shape)), Form.of(int(np.prod(shape)), -1, 0, flat(link.offset))
        for term in link.terms:
            if (key := (term.atom, link.power)) not in self._bases:
                count = int(np.prod(self.evaluate.shape(term.atom)))
                self._bases[key] = self._register(self._elements + np.arange(count)[:, None])
                self._arrays.append(term.atom if link.power == 1 else apply(pt.pow, term.atom, link.power))
                self._elements += count
            coef = flat(term.coef)
            if (
                term.atom.kind == "Cholesky"
                and term.atom.ndim == 2
                and getattr(term.atom.op, "core_op", term.atom.op).lower
            ):
                coef = coef * np.tri(self.evaluate.shape(term.atom)[0]).ravel()[flat(term.index)]
            form += Form.of(size, -1, self._bases[key] + flat(term.index), coef)
        return form

    def _register(self, rows: Array) -> int:
        depth = max(self._table.shape[1], rows.shape[1])
        self._table = np.vstack([np.pad(x, ((0, 0), (depth - x.shape[1], 0))) for x in (self._table, rows)])
        return len(self._table) - len(rows)

    def times(self, a: Form, b: Form) -> Form:
        """Element by element. One of them must have no unknowns."""
        left, right = b.meetings(a.row)
        a, b = a[left], b[right]
        feature = a.feature + b.feature
        if (both := (a.feature > 0) & (b.feature > 0)).any():
            pairs, which = np.unique(a.feature[both] * len(self._table) + b.feature[both], return_inverse=True)
            rows = np.sort(np.hstack([self._table[x] for x in np.divmod(pairs, len(self._table))]), axis=1)
            feature[both] = self._register(rows[:, rows.any(axis=0)]) + which
        return Form(a.size, a.row, np.maximum(a.column, b.column), feature, a.coef * b.coef)

    def _require_one(self, args: Sequence[Node]) -> None:
        if sum(bool(self.unknowns(arg)) for arg in args) > 1:
            raise NotALayer(min((self.unknowns(arg) for arg in args if self.unknowns(arg)), key=self._count))

    def _count(self, names: frozenset[str]) -> int:
        return sum(self.evaluate.point[name].size for name in names)

    def _affine(self, node: Node) -> Form:
        kind, args, shape = node.kind, node.args, self.evaluate.shape(node)
        size, own = int(np.prod(shape)), [self.unknowns(arg) for arg in args]
        match kind:
            case "Free":
                return Form.of(size, self.first[node.payload] + np.arange(size), 0, 1.0)
            case "add":
                return reduce(Form.__add__, (self(arg, shape) for arg in args))
            case "sub":
                return self(args[0], shape) + self(args[1], shape).scaled(-1.0)
            case "neg":
                return self(args[0]).scaled(-1.0)
            case "second":
                return self(args[1], shape)
            case "Check" if not any(own[1:]):
                return self(args[0])
            case "mul":
                self._require_one(args)
                return reduce(self.times, (self(arg, shape) for arg in args))
            case "truediv" if not own[1]:
                return self.times(self(args[0], shape), self(apply(lambda x: 1.0 / x, args[1]), shape))
            case "switch" if not own[0]:
                shares = [apply(lambda c, side=side: pt.switch(c, side, 1.0 - side), args[0]) for side in (1.0, 0.0)]
                return reduce(
                    Form.__add__,
                    (self.times(self(x, shape), self(s, shape)) for x, s in zip(args[1:], shares, strict=True)),
                )
            case "Sum":
                return self(args[0]).summed(collapsed(self.evaluate.shape(args[0]), reduced_axes(node)), size)
            case "CumOp" if node.op.mode == "add" and size * shape[axis := node.op.axis or 0] <= MOST_ENTRIES:
                places = np.moveaxis(labels(shape), axis, -1)
                late, early = np.tril_indices(shape[axis])
                return self(args[0]).taken(places[..., early].ravel()).summed(places[..., late].ravel(), size)
            case "Dot":
                self._require_one(args)
                return self._dot(args[0], args[1], shape)
            case "SolveTriangular" if not own[0]:
                op = getattr(node.op, "core_op", node.op)
                inverse = apply(
                    lambda a: pt.linalg.solve_triangular(
                        a, pt.eye(a.shape[-1]), lower=op.lower, unit_diagonal=op.unit_diagonal, b_ndim=2
                    ),
                    args[0],
                )
                right = args[1] if op.b_ndim == 2 else apply(lambda b: b[..., None], args[1])
                return self._dot(inverse, right, shape + (1,) * (2 - op.b_ndim))
        if is_move(node):
            return reduce(Form.__add__, (self(arg).taken(source) for arg, source in sources(self.evaluate, node)))
        raise NotALayer(own[0] if kind == "switch" else own[1] if kind == "truediv" else self.unknowns(node))

    def _dot(self, a: Node, b: Node, shape: tuple[int, ...]) -> Form:
        whole = (*shape, self.evaluate.shape(a)[-1])
        if np.prod(whole) > MOST_ENTRIES:
            raise NotALayer
        left = np.broadcast_to(labels(self.evaluate.shape(a))[..., None, :], whole).ravel()
        right = np.broadcast_to(labels(self.evaluate.shape(b)).swapaxes(-1, -2)[..., None, :, :], whole).ravel()
        product = self.times(self(a).taken(left), self(b).taken(right))
        return product.summed(np.arange(product.size) // whole[-1], int(np.prod(shape)))

    def quadratic(self, node: Node, weight: Array, scale: Node | None = None) -> Iterator[tuple[Form, Form] | Node]:
        """The weighted sum of the node's elements, times a scalar: as products of forms, and terms of the top."""
        kind, args, shape = node.kind, node.args, self.evaluate.shape(node)
        own = [arg for arg in args if self.unknowns(arg)]

        def below(
            arg: Node, factor: Array | float = 1.0, scale: Node | None = scale
        ) -> Iterator[tuple[Form, Form] | Node]:
            places = np.broadcast_to(labels(self.evaluate.shape(arg)), shape).ravel()
            return self.quadratic(arg, np.bincount(places, weight * factor, places.max(initial=-1) + 1), scale)

        def flat(arg: Node) -> Array:
            return np.broadcast_to(self.evaluate(arg), (*shape, 1)).ravel()

        if not weight.any():
            return
        if not self.unknowns(node):
            used = np.flatnonzero(weight)
            term = apply(lambda x, at, w: (w * (x.ravel()[at] if x.ndim else x)).sum(), node, used, weight[used])
            yield term if scale is None else apply(lambda x, s: x * s.sum(), term, scale)
        elif kind in ("add", "sub", "neg"):
            for place, arg in enumerate(args):
                yield from below(arg, 1.0 if kind == "add" or (kind == "sub" and not place) else -1.0)
        elif kind == "Check":  # Its conditions on the unknowns are those of a transform, such as a sum of zero.
            yield from below(args[0])
            if conditions := [arg for arg in args[1:] if arg.free and not self.unknowns(arg)]:
                yield with_args(replace(node, ndim=0), [constant(0.0), *conditions])
        elif kind == "switch" and not args[0].free:
            yield from below(args[1], flat(args[0]) != 0)
            yield from below(args[2], flat(args[0]) == 0)
        elif kind == "switch" and not self.unknowns(args[0]) and any(is_number(arg, -np.inf) for arg in args[1:]):
            yield from below(own[0])
            yield apply(
                pt.sum, with_args(node, [constant(np.zeros((1,) * node.ndim)) if x is own[0] else x for x in args])
            )
        elif kind == "Sum":
            yield from self.quadratic(
                args[0], weight[collapsed(self.evaluate.shape(args[0]), reduced_axes(node))], scale
            )
        elif is_move(node):
            for arg, source in sources(self.evaluate, node):
                yield from self.quadratic(arg, np.bincount(source + 1, weight, self.evaluate.size(arg) + 1)[1:], scale)
        else:
            factors = _factors(node, self.unknowns)
            unknown = [arg for arg in factors if self.unknowns(arg)]
            known = [arg for arg in factors if arg.free and arg not in unknown]
            numbers = np.prod([flat(arg) for arg in factors if not arg.free], axis=0)
            known += [] if scale is None else [apply(lambda s: s.sum().dimshuffle(["x"] * node.ndim), scale)]
            if len(unknown) == 1 and unknown[0] is not node and all(self.evaluate.size(x) == 1 for x in known):
                yield from below(unknown[0], numbers, apply(pt.mul, *known, 1.0) if known else None)
            elif len(unknown) > 2:
                raise NotALayer(min(map(self.unknowns, unknown), key=self._count))
            else:
                first = reduce(self.times, [self(arg, shape) for arg in (unknown[0], *known)]).scaled(weight * numbers)
                yield first, self(unknown[1], shape) if unknown[1:] else Form.of(first.size, -1, 0, 1.0)


def _factors(node: Node, unknowns: Callable[[Node], frozenset[str]]) -> list[Node]:
    """The node as a product, with squares and quotients written out."""
    kind, args = node.kind, node.args
    if unknowns(node) and (kind == "sqr" or (kind == "pow" and is_number(args[1], 2))):
        return [args[0], args[0]]
    if unknowns(node) and kind == "mul":
        return [factor for arg in args for factor in _factors(arg, unknowns)]
    if kind == "truediv" and unknowns(node) and not unknowns(args[1]):
        return [*_factors(args[0], unknowns), apply(lambda x: 1.0 / x, args[1])]
    return [node]


def labels(shape: tuple[int, ...]) -> Array:
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def collapsed(shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    """The element of a sum over some axes to which each element goes."""
    return np.broadcast_to(labels(tuple(1 if axis in axes else n for axis, n in enumerate(shape))), shape).ravel()


def is_move(node: Node) -> bool:
    if node.kind not in MOVES or (node.kind == "AdvancedIncSubtensor" and not node.op.set_instead_of_inc):
        return False
    return not any(arg.free for arg in node.args[MOVES[node.kind] or len(node.args) :])


def sources(evaluate: Evaluator, node: Node) -> Iterator[tuple[Node, Array]]:
    """Each array that a move takes from, and the element of it that each element of the result holds, or -1."""
    count = MOVES[node.kind] or len(node.args)
    for place, arg in enumerate(node.args[:count]):
        parts = [np.zeros((*evaluate.shape(other), 1), int) for other in node.args[:count]]
        parts[place] = labels(evaluate.shape(arg))[..., None] + 1
        yield arg, implementation(replace(node, dtype="int64"))(*parts, *map(evaluate, node.args[count:])).ravel() - 1
