"""A straight sequence of loops and calls that add to buffers, and the sequence that gives its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayespe.compile.native.expressions import (
    FIRST,
    Buffer,
    Expr,
    Index,
    index_of,
    is_single,
    known,
    literal,
    places_of,
    pullback,
    read,
)
from bayespe.graph.nodes import walk
from bayespe.numbers import Array

#: Rows are merged from so many on, if no more than this share of them are distinct.
_MANY_ROWS, _DISTINCT = 200, 0.7


@dataclass(frozen=True, slots=True, eq=False)
class Write:
    """``buffer[index] += value``, in each turn of a loop."""

    buffer: Buffer
    index: Index
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """With an ``order``, 1 or -1, each turn may read what the turns before it wrote."""

    writes: Sequence[Write]
    count: int
    order: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """A C function that takes an address for each argument."""

    address: int
    args: Sequence[Buffer | Array]


def adjoint(buffer: Buffer) -> Buffer:
    buffer.adjoint = buffer.adjoint or Buffer(buffer.size)
    return buffer.adjoint


def expressions(roots: Sequence[Expr], descend: Callable[[Any], Any] = lambda x: True) -> list[Expr]:
    return walk(roots, descend)  # type: ignore[arg-type, return-value]


class Tape:
    """A buffer is read only once all that adds to it has run."""

    def __init__(self) -> None:
        self.steps: list[Loop | Call] = []
        self._pullbacks: list[tuple[list[Buffer], Callable[[], Any]]] = []

    def add(self, buffer: Buffer, index: Index, value: Expr, count: int) -> Buffer:
        self.loop([Write(buffer, index, value)], count)
        return buffer

    def loop(self, writes: Sequence[Write], count: int, order: int = 0) -> None:
        def pull() -> None:
            seeds = [(write.value, read(adjoint(write.buffer), write.index)) for write in writes]
            self._pull(self._pull(seeds, count, -order))

        if count:
            self.steps.append(Loop(writes, count, order))
            self._pullbacks.append(([write.buffer for write in writes], pull))

    def stored(self, value: Expr, count: int) -> Buffer:
        return self.add(Buffer(count), range(count), value, count)

    def on_reverse(self, result: Buffer, pull: Callable[[], Any]) -> None:
        """``pull`` passes on the adjoint of the result, if that has one."""
        self._pullbacks.append(([result], pull))

    def finish(self, terms: dict[int, Expr], total: Buffer) -> None:
        """Add up terms, given by the length of their loops, and differentiate the sum by every buffer.

        A term's derivatives come in the loop of its value, so its data are read once and nothing is stored for a row.
        """
        forward, scalars = list(self._pullbacks), []
        for count, term in terms.items():
            count, term, weight = _distinct_rows(term, count)
            scalars += self._pull([(term, weight)], count, also=Write(total, FIRST, term * weight))
        self._pull(scalars)
        for results, pull in reversed(forward):
            if any(result.adjoint for result in results):
                pull()

    def _pull(
        self, seeds: list[tuple[Expr, Expr]], count: int = 1, order: int = 0, also: Write | None = None
    ) -> list[tuple[Expr, Expr]]:
        """From values and their adjoints back to the buffers. Gives those that the loop shares, to follow after it."""
        adjoints: dict[Expr, Expr] = {}
        writes, shared, looped = [also] if also else [], [], count > 1

        def gain(x: Expr, part: Expr | None) -> None:
            if x.active and part is not None:
                adjoints[x] = adjoints[x] + part if x in adjoints else part

        for seed in seeds:
            gain(*seed)
        for x in reversed(expressions(list(adjoints), lambda x: x.active and (x.varies or not looped))):
            if x not in adjoints:
                continue
            if x.kind == "read":
                writes.append(Write(adjoint(x.payload[0]), x.payload[1], adjoints[x]))
            elif looped and not x.varies:
                writes.append(Write(Buffer(1), FIRST, adjoints[x]))
                shared.append((x, read(writes[-1].buffer)))
            else:
                for arg, part in zip(x.args, pullback(x, adjoints[x]), strict=True):
                    gain(arg, part)
        if writes:
            self.steps.append(Loop(_merged(writes), count, order))
        return shared


def _merged(writes: Sequence[Write]) -> list[Write]:
    found: dict[tuple[Buffer, Index], Write] = {}
    for write in writes:
        key = write.buffer, write.index
        found[key] = replace(write, value=found[key].value + write.value) if key in found else write
    return list(found.values())


def _distinct_rows(term: Expr, count: int) -> tuple[int, Expr, Expr]:
    """The term on one row of each kind: how many those are, the term, and how many rows each stands for."""
    if count < _MANY_ROWS or not term.varies:
        return count, term, literal(1)
    parts = [x for x in expressions([term], lambda x: x.varies) if x.varies]
    columns = {x: _column(*x.payload) for x in parts if x.kind == "read"}
    kinds = np.zeros(count, np.int64)
    for column in columns.values():
        values, own = np.unique(column, return_inverse=True)
        if len(values) <= _DISTINCT * count:
            values, first, kinds = np.unique(kinds * len(values) + own, return_index=True, return_inverse=True)
        if len(values) > _DISTINCT * count:
            return count, term, literal(1)
    new: dict[Expr, Expr] = {}
    for x in parts:
        if x.kind != "read":
            new[x] = Expr(x.kind, tuple(new.get(arg, arg) for arg in x.args))
        else:
            new[x] = read(x.payload[0], index_of(columns[x][first])) if x.active else known(columns[x][first])
    return len(first), new[term], known(np.bincount(kinds))


def _column(buffer: Buffer, index: Index) -> Array:
    """What tells the rows of a read apart: the data, or else the places."""
    assert not is_single(index)
    return buffer.values if isinstance(buffer.values, np.ndarray) else places_of(index)
