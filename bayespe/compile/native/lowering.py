"""Turns a graph into a tape.

Each node is asked for some of its elements. Whatever only moves elements changes the question and costs nothing, and a
short sum or product of matrices is written out term by term. So most likelihoods become one loop over their rows.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from bayespe.compile.native.expressions import (
    FIRST,
    LISTED,
    POWERS,
    Buffer,
    Expr,
    Index,
    Unlisted,
    call,
    index_of,
    known,
    length,
    literal,
    places_of,
    read,
    switch,
)
from bayespe.compile.native.matrices import Algebra, Matrix
from bayespe.compile.native.tape import Tape, Write
from bayespe.compile.pruning import Pruner
from bayespe.graph.evaluate import Evaluator
from bayespe.graph.nodes import MOVES, Node
from bayespe.graph.operations import fits, implementation, indices_of, reduced_axes
from bayespe.graph.recurrence import Recurrence, recurrence_of
from bayespe.numbers import Array

#: The longest axis that is written out: of a reduction, and of a product of matrices.
_SHORT, _NARROW = 8, 24
#: A node is stored, and no longer computed where it is used, once so many different parts of it have been asked for.
_MOST_PARTS = 16
#: A stack of more matrices would be too much code.
_MOST_MATRICES = 16
_REDUCTIONS = {"Sum": "add", "Prod": "mul", "Max": "maximum", "Min": "minimum", "All": "and", "Any": "or"}

#: A buffer, and the place in it of each element of a node, unless those are in order.
type Stored = tuple[Buffer, Array | None]


class Lowering:
    def __init__(self, tape: Tape, evaluate: Evaluator, leaves: Mapping[Node, Stored]) -> None:
        self.tape, self.evaluate, self.shape, self.size = tape, evaluate, evaluate.shape, evaluate.size
        self._pruner, self._algebra = Pruner(evaluate), Algebra(tape)
        self._stored = dict(leaves)
        self._parts: dict[tuple[Node, Index], Expr] = {}
        self._recurrences: dict[tuple[Any, tuple[Node, ...]], list[Buffer]] = {}
        self._asked = Counter[Node]()

    def whole(self, node: Node) -> Expr:
        return self.part(node, range(self.size(node)))

    def terms(self, nodes: Sequence[Node]) -> list[tuple[int, Expr]]:
        """Values that add up to the sum of all elements, each with the length of its loop."""
        found = []
        for node in map(self._pruner.simplest, nodes):
            if node.free and (node.kind == "Sum" or (node.kind == "add" and self.size(node) == 1)):
                found += self.terms(node.args)
            elif size := self.size(node):
                found.append((size, self.whole(node)) if node.free else (1, known(self.evaluate(node).sum().ravel())))
        return found

    def part(self, node: Node, index: Index) -> Expr:
        """Some elements of the node, one for each turn of a loop."""
        node = self._pruner.simplest(node)
        if (key := (node, index)) not in self._parts:
            self._parts[key] = self._part(node, index) if length(index) else literal(0)
        return self._parts[key]

    def _part(self, node: Node, index: Index) -> Expr:
        if not node.free or (node.kind in _REDUCTIONS and not self.size(node.args[0])):
            found = known(self._taken(self.evaluate(node), index))
            is_plain = found.kind == "number" and (node.dtype == "bool" or np.isinf(found.payload))
            return literal(found.payload) if is_plain else found
        if node not in self._stored:
            size, self._asked[node] = self.size(node), self._asked[node] + 1
            in_place = size / _SHORT <= length(index) <= size and self._asked[node] <= _MOST_PARTS
            if node.kind in MOVES and (found_moved := self._moved(node, index)):
                return found_moved
            if self._is_by_element(node):
                if in_place:
                    return self._by_element(node, index)
                self._stored[node] = self.tape.stored(self._by_element(node, range(size)), size), None
            else:
                self._stored[node] = self._computed(node)
        buffer, places = self._stored[node]
        return read(buffer, index if places is None else index_of(self._taken(places, index)))

    @staticmethod
    def _taken(values: Array, index: Index) -> Array:
        if isinstance(index, range) and index.step > 0:
            if values.shape == (len(index), index.step, 1):  # A column.
                return values[:, index.start, 0]
            return values.reshape(-1)[index.start : index.stop : index.step]
        return values.reshape(-1)[places_of(index)]

    def _labels(self, node: Node, start: int = 0) -> Array:
        return np.arange(start, start + self.size(node)).reshape(self.shape(node))

    def _spread(self, arg: Node, node: Node, index: Index) -> Expr:
        """The argument's elements that broadcast to some of the node's."""
        if self.size(arg) == self.size(node) or self.size(arg) == 1:
            return self.part(arg, index if self.size(arg) > 1 else FIRST)
        return self.part(arg, index_of(self._taken(np.broadcast_to(self._labels(arg), self.shape(node)), index)))

    def _is_by_element(self, node: Node) -> bool:
        if node.kind in _REDUCTIONS:
            return 1 < self.size(node) <= self.size(node.args[0]) <= _SHORT * self.size(node)
        if node.kind == "Dot":
            return self.size(node) > 1 and 0 < self.shape(node.args[0])[-1] <= _NARROW
        return node.elementwise or node.kind == "Check"

    def _by_element(self, node: Node, index: Index) -> Expr:
        kind, args = node.kind, node.args
        if kind in _REDUCTIONS:
            columns = self._lines(args[0], reduced_axes(node))[places_of(index)].T
            return reduce(_combiner(kind), [self.part(args[0], index_of(column)) for column in columns])
        if kind == "Dot":
            pairs = [[index_of(self._taken(x, index)) for x in pair] for pair in zip(*self._factors(node), strict=True)]
            return call("add", *(self.part(args[0], left) * self.part(args[1], right) for left, right in pairs))
        if kind == "Check":
            holds = [
                self._spread(x, node, index) if fits(self.shape(x), self.shape(node)) else self._everywhere(x)
                for x in self._pruner.conditions(node)
            ]
            return switch(call("and", *holds), self.part(args[0], index), -np.inf)
        if kind == "second":
            return self._spread(args[1], node, index)
        return _operation(node, *(self._spread(arg, node, index) for arg in args))

    def _everywhere(self, condition: Node) -> Expr:
        failures = self.tape.add(Buffer(1), FIRST, call("invert", self.whole(condition)), self.size(condition))
        return call("eq", read(failures), 0)

    def _lines(self, node: Node, axes: Sequence[int]) -> Array:
        """The places of the node's elements, in a row for each line along these axes."""
        count = prod(self.shape(node)[axis] for axis in axes)
        return np.moveaxis(self._labels(node), axes, range(-len(axes), 0)).reshape(-1, count)

    def _factors(self, node: Node) -> tuple[Array, Array]:
        """The places of the two factors in each term of each element of a product, with the terms first."""
        a, b = map(self._labels, node.args)
        a, b = np.broadcast_arrays(a[..., None], b[..., None, :, :])
        return np.moveaxis(a, -2, 0), np.moveaxis(b, -2, 0)

    def _known_arguments(self, node: Node, count: int) -> list[Array]:
        if any(arg.free for arg in node.args[count:]):
            raise Unlisted("an index that depends on a parameter")
        return [self.evaluate(arg) for arg in node.args[count:]]

    def _moved(self, node: Node, index: Index) -> Expr | None:
        """None if elements are added, or come from several arrays."""
        sources = node.args[: MOVES[node.kind]]
        if node.kind == "DimShuffle" and list(node.op.shuffle) == sorted(node.op.shuffle):
            return self.part(sources[0], index)
        if not getattr(node.op, "set_instead_of_inc", True):
            return None
        labels, starts = self._origins(node)
        labels = self._taken(labels, index)
        first, last = np.searchsorted(starts, [labels.min(), labels.max()], side="right") - 1
        return self.part(sources[first], index_of(labels - starts[first])) if first == last else None

    def _origins(self, node: Node) -> tuple[Array, Array]:
        """For each element its number among those of the sources end to end, and where each source starts."""
        sources = node.args[: MOVES[node.kind]]
        starts = np.cumsum([0, *map(self.size, sources)])
        labels = [self._labels(source, start)[..., None] for source, start in zip(sources, starts, strict=False)]
        return implementation(replace(node, dtype="int64"))(*labels, *self._known_arguments(node, len(sources))), starts

    def _computed(self, node: Node) -> Stored:
        kind, args, result = node.kind, node.args, Buffer(self.size(node))
        if hasattr(node.op, "on_tape"):
            return node.op.on_tape(self, node), None
        if (recurrence := recurrence_of(node)) is not None:
            return self._recurring(node, recurrence)
        if kind in MOVES:
            self._assemble(node, result)
        elif kind == "Sum":
            keep = [1 if axis in reduced_axes(node) else n for axis, n in enumerate(self.shape(args[0]))]
            places = np.broadcast_to(np.arange(result.size).reshape(keep), self.shape(args[0]))
            self._scatter(result, places, self.whole(args[0]))
        elif kind in _REDUCTIONS:
            lines = self._lines(args[0], reduced_axes(node))
            return self._running(args[0], lines, _combiner(kind)), np.arange(1, len(lines) + 1) * lines.shape[1]
        elif kind == "CumOp":
            lines = self._lines(args[0], [node.op.axis % node.ndim])
            return self._running(args[0], lines, lambda a, b: call(node.op.mode, a, b)), np.argsort(lines.ravel()) + 1
        elif kind == "Dot" and (result.size == 1 or prod(self.shape(node)[:-2]) > _MOST_MATRICES):
            a, b = self._factors(node)
            products = self.part(args[0], index_of(a)) * self.part(args[1], index_of(b)) if a.size else literal(0)
            self._scatter(result, np.broadcast_to(self._labels(node), a.shape), products)
        else:
            self._linear_algebra(node, result)
        return result, None

    def _scatter(self, result: Buffer, places: Array, value: Expr) -> None:
        if places.size:
            self.tape.add(result, index_of(places), value, places.size)

    def _assemble(self, node: Node, result: Buffer) -> None:
        if getattr(node.op, "set_instead_of_inc", True):
            labels, starts = self._origins(node)
            for source, start, end in zip(node.args, starts, starts[1:], strict=False):
                if len(places := np.flatnonzero((start <= labels) & (labels < end))):
                    self._scatter(result, places, self.part(source, index_of(labels.ravel()[places] - start)))
            return
        base, added = node.args[:2]
        self._scatter(result, self._labels(node), self.whole(base))
        places = self._labels(node)[indices_of(node, self._known_arguments(node, 2))]
        places, own = (x.ravel() for x in np.broadcast_arrays(places, self._labels(added)))
        if getattr(node.op, "ignore_duplicates", False):
            places, last = np.unique(places[::-1], return_index=True)
            own = own[::-1][last]
        if len(places):
            self._scatter(result, places, self.part(added, index_of(own)))

    def _running(self, node: Node, lines: Array, combine: Callable[[Expr, Expr], Expr]) -> Buffer:
        """The result so far along each line, with the lines end to end, from the buffer's second place on."""
        value, result = self.part(node, index_of(lines)), Buffer(lines.size + 1)
        begins = known(np.arange(lines.size) % lines.shape[1] == 0)
        step = switch(begins, value, combine(read(result, range(lines.size)), value))
        self.tape.loop([Write(result, range(1, lines.size + 1), step)], lines.size, order=1)
        return result

    def _recurring(self, node: Node, recurrence: Recurrence) -> Stored:
        if (node.op, node.args) not in self._recurrences:
            steps, sequences, initial, shared = recurrence.parts(node.args, lambda x: x)
            count = int(self.evaluate(steps).item())
            states = [Buffer(lead + count) for lead in recurrence.leads]
            for state, given, lead in zip(states, initial, recurrence.leads, strict=False):
                self.tape.add(state, range(lead), self.part(given, range(lead)), lead)
            inputs = [
                *(self.part(x, range(count)) for x in sequences),
                *(read(states[state], range(start, start + count)) for state, start in recurrence.taps),
                *map(self.whole, shared),
            ]
            values = recurrence.step(inputs, lambda x: partial(_operation, x), lambda x: literal(x.item()))
            ends = zip(states, recurrence.leads, values, strict=True)
            self.tape.loop([Write(state, range(lead, state.size), value) for state, lead, value in ends], count, 1)
            self._recurrences[node.op, node.args] = states
        return self._recurrences[node.op, node.args][recurrence.outputs[node.payload]], None

    def matrix(self, node: Node, places: Array) -> Matrix:
        """Of the node's elements at a table of places."""
        rows, columns = places.shape
        if not node.free:
            return Matrix(Buffer(places.size, self.evaluate(node).reshape(-1)[places.T.ravel()]), rows, columns)
        return Matrix(self.tape.stored(self.part(node, index_of(places.T)), places.size), rows, columns)

    def _linear_algebra(self, node: Node, result: Buffer) -> None:
        op, algebra = getattr(node.op, "core_op", node.op), self._algebra
        kind, tables = type(op).__name__, [self._labels(x) for x in (*node.args, node)]
        function: Callable[..., Matrix]
        match kind if node.kind in (kind, "Blockwise") else None:
            case "Dot":
                function = algebra.product
            case "Cholesky":
                function, tables = algebra.cholesky, tables if op.lower else [x.mT for x in tables]
            case "MatrixInverse":
                n = self.shape(node)[-1]
                function = lambda a: algebra.solve(a, Matrix(Buffer(n * n, np.eye(n).ravel()), n, n))  # noqa: E731
            case "Solve" | "SolveTriangular" if not getattr(op, "unit_diagonal", False):
                triangle = None if kind == "Solve" else "L" if op.lower else "U"
                function = lambda a, b: algebra.solve(a, b, triangle)  # noqa: E731
                tables[1:] = [x[..., None] if op.b_ndim == 1 else x for x in tables[1:]]
            case _:
                raise Unlisted(kind)
        if len(tables) == 3 and prod(tables[0].shape[:-2]) == 1:  # One matrix meets all the columns at once.
            tables = [tables[0].reshape(tables[0].shape[-2:]), *(_side_by_side(x) for x in tables[1:])]
        stack = tables[-1].shape[:-2]
        if prod(stack) > _MOST_MATRICES or not all(x.size for x in tables):
            raise Unlisted(kind)
        for member in np.ndindex(stack):
            *given, own = (np.broadcast_to(x, (*stack, *x.shape[-2:]))[member] for x in tables)
            self._scatter(result, own.T, function(*map(self.matrix, node.args, given)).elements())


def _operation(node: Node, *values: Expr) -> Expr:
    kind = node.kind
    if kind not in (*LISTED, "cast") or (kind in ("and", "or", "invert") and node.dtype != "bool"):
        raise Unlisted(kind)
    if kind == "pow" and values[1].kind == "number" and values[1].payload in POWERS:
        values = values[0], literal(values[1].payload)
    elif kind == "pow" and node.dtype != "float64":
        return call("roundhalftoeven", call(kind, *values))
    found = values[0] if kind == "cast" else call(kind, *values)
    if node.dtype == "bool" and kind in ("cast", "add"):
        return call("neq", found, 0)
    return call("trunc", found) if kind == "cast" and node.dtype == "int64" else found


def _side_by_side(stack: Array) -> Array:
    return np.moveaxis(stack, -2, 0).reshape(stack.shape[-2], -1)


def _combiner(kind: str) -> Callable[[Any, Any], Expr]:
    return lambda a, b: call(_REDUCTIONS[kind], a, b)
