"""A light, immutable copy of a PyTensor graph, with three data types and no static shapes.

The copy is what lets one reading of a model serve data of any length, and it never touches the user's graph.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.tensor.elemwise import Elemwise

SHAPE_ONLY = {"Shape", "Shape_i", "Zeros"}
#: Operations that only move the elements of their first arguments, and how many those are (None: all).
MOVES = {
    "DimShuffle": 1, "Subtensor": 1, "AdvancedSubtensor": 1, "Reshape": 1, "Alloc": 1, "ExtractDiag": 1, "Split": 1,
    "MakeVector": None, "Join": None, "IncSubtensor": 2, "AdvancedIncSubtensor": 2,
}  # fmt: skip
DTYPES = {"f": "float64", "i": "int64", "u": "int64", "b": "bool"}
#: The rows for each column from which a table is long.
_LONG = 1000


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """One array of a graph.

    ``kind`` is "Free", "Data" or "Constant" for a leaf, the lower-case name of an elementwise operation, or the
    class name of another of PyTensor's. It is "Opaque" for what only PyTensor can interpret. ``free`` and ``data``
    name the leaves on whose values the array depends. Its shape never depends on a free variable's value.
    """

    kind: str
    dtype: str
    ndim: int
    op: Any = None
    args: tuple["Node", ...] = ()
    payload: Any = None  # a leaf's name, a constant's value, or which output of the operation this is
    free: frozenset[str] = frozenset()
    data: frozenset[str] = frozenset()

    @property
    def elementwise(self) -> bool:
        return isinstance(self.op, Elemwise)


def plain(value: Any) -> Any:
    """The array in the widest type of its kind."""
    value = np.asarray(value)
    return value.astype(DTYPES[value.dtype.kind], copy=False)


def kept(value: Any) -> Any:
    """A copy, as the user may go on to change the array. A long table is kept by column, as compiled code reads it."""
    value = plain(value)
    return value.copy("F" if value.ndim == 2 and len(value) > _LONG * value.shape[1] else "C")


def constant(value: Any) -> Node:
    value = kept(value)
    return Node("Constant", value.dtype.name, value.ndim, payload=value[..., None])


def per_data_set(value: Any) -> Node:
    """A constant whose last axis runs over data sets."""
    value = plain(value)
    return Node("Constant", value.dtype.name, value.ndim - 1, payload=value)


def leaf(kind: str, name: str, dtype: str, ndim: int) -> Node:
    names, none = frozenset({name}), frozenset[str]()
    free, data = (names, none) if kind == "Free" else (none, names)
    return Node(kind, DTYPES[np.dtype(dtype).kind], ndim, payload=name, free=free, data=data)


def walk(roots: Iterable[Node], descend: Callable[[Node], Any] = lambda node: True) -> list[Node]:
    """The nodes under the roots, each after its arguments."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if node in order:
            continue
        if ready or not node.args or not descend(node):
            order[node] = None
        else:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(order)


def varying(roots: Iterable[Node]) -> list[Node]:
    """The nodes under the roots that depend on a free variable."""
    return [node for node in walk(roots, lambda node: node.free) if node.free]


def reads(root: Node, names: Iterable[str]) -> set[str]:
    """Those of the named data on whose values the node depends, and not only on their shapes."""
    wanted = root.data.intersection(names)
    nodes = walk([root], lambda node: node.kind not in SHAPE_ONLY and node.data & wanted)
    return {node.payload for node in nodes if node.kind == "Data" and node.payload in wanted}


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = dict(replacements)
    for node in walk(roots, lambda node: node not in replacements):
        if node not in new and any(arg in new for arg in node.args):
            args = tuple(new.get(arg, arg) for arg in node.args)
            new[node] = with_args(node, args)
    return [new.get(root, root) for root in roots]


def uncovered(node: Node) -> Node:
    """The node beneath any added or swapped axes."""
    while node.kind == "DimShuffle":
        node = node.args[0]
    return node


def is_number(node: Node, number: float) -> bool:
    node = uncovered(node)
    return node.kind == "Constant" and node.payload.size == 1 and node.payload.item() == number


def with_args(node: Node, args: Sequence[Node]) -> Node:
    return operation(node.kind, node.dtype, node.ndim, node.op, tuple(args), node.payload)


def operation(kind: str, dtype: str, ndim: int, op: Any, args: tuple[Node, ...], output: int = 0) -> Node:
    free = frozenset() if kind in SHAPE_ONLY else frozenset().union(*(arg.free for arg in args))
    return Node(kind, dtype, ndim, op, args, output, free, frozenset().union(*(arg.data for arg in args)))
